//! What a path names.

use drover_schemas::protocol::{CHANGES_PATH, JOIN_PATH, WRITES_PATH};
use drover_schemas::{Allocation, Job, KINDS, Kind, Node};

use super::discovery::Document;
use crate::error::ApiError;

#[derive(Debug)]
pub(super) enum Route {
    Liveness,
    Readiness,
    Discovery(Document),
    Collection(Scope),
    Object(Target, Subresource),
    Task(Target, TaskService),
    Dispatch(Target),
    Pods(PodRoute),
    Changes,
    Writes,
    Join,
    Heartbeat { node: String },
    CallAnswer { node: String, id: String },
}

/// Its scope or target is of allocations.
#[derive(Debug)]
pub(super) enum PodRoute {
    List(Scope),
    One(Target),
    Log(Target),
    Exec(Target),
}

#[derive(Debug)]
pub(super) struct Scope {
    pub kind: &'static Kind,
    /// `None` is every namespace, or a cluster-wide kind.
    pub namespace: Option<String>,
}

#[derive(Debug)]
pub(super) struct Target {
    pub kind: &'static Kind,
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Subresource {
    None,
    Status,
    Scale,
}

/// What an allocation's agent serves for each of its tasks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum TaskService {
    Log,
    Exec,
    Usage,
}

impl Route {
    pub fn parse(path: &str) -> Result<Self, ApiError> {
        let path = path.strip_suffix('/').unwrap_or(path);
        let segments: Vec<&str> = path.split('/').skip(1).collect();
        let route = match (path, &segments[..]) {
            ("/livez", _) => Some(Self::Liveness),
            ("/readyz", _) => Some(Self::Readiness),
            (CHANGES_PATH, _) => Some(Self::Changes),
            (WRITES_PATH, _) => Some(Self::Writes),
            (JOIN_PATH, _) => Some(Self::Join),
            (_, ["version"]) => Some(Self::Discovery(Document::Version)),
            (_, ["api"]) => Some(Self::Discovery(Document::CoreVersions)),
            (_, ["apis"]) => Some(Self::Discovery(Document::Groups)),
            (_, ["openapi", "v3"]) => Some(Self::Discovery(Document::OpenApiIndex)),
            (_, ["openapi", "v3", ..]) => {
                let kind = KINDS.iter().find(|kind| path.strip_prefix("/openapi/v3") == Some(&kind.api_root()));
                kind.map(|kind| Self::Discovery(Document::OpenApi(kind.api_version)))
            }
            (_, ["api", "v1", "pods"]) => Self::of_pods(None, &[]),
            (_, ["api", "v1", "namespaces", namespace, "pods", rest @ ..]) => Self::of_pods(Some(namespace), rest),
            (_, ["api", version, rest @ ..]) => Self::within(version, rest),
            (_, ["apis", group, version, rest @ ..]) => Self::within(&format!("{group}/{version}"), rest),
            _ => None,
        };
        route.ok_or_else(|| ApiError::missing(format!("nothing is served at {path:?}")))
    }

    fn of_pods(namespace: Option<&str>, segments: &[&str]) -> Option<Self> {
        let kind = Kind::of::<Allocation>();
        let target = |name: &str| Target { kind, namespace: namespace.unwrap_or_default().into(), name: name.into() };
        Some(Self::Pods(match segments {
            [] => PodRoute::List(Scope { kind, namespace: namespace.map(String::from) }),
            [name] => PodRoute::One(target(name)),
            [name, "log"] => PodRoute::Log(target(name)),
            [name, "exec"] => PodRoute::Exec(target(name)),
            _ => return None,
        }))
    }

    fn within(api_version: &str, segments: &[&str]) -> Option<Self> {
        let served = || KINDS.iter().filter(|kind| kind.api_version == api_version);
        let (namespace, plural, rest) = match segments {
            [] => return served().next().map(|kind| Self::Discovery(Document::Resources(kind.api_version))),
            ["namespaces", namespace, plural, rest @ ..] if *plural != "status" => (Some(*namespace), plural, rest),
            [plural, rest @ ..] => (None, plural, rest),
        };
        let kind = served().find(|kind| kind.plural == *plural && (kind.namespaced || namespace.is_none()))?;
        let Some((name, rest)) = rest.split_first() else {
            return Some(Self::Collection(Scope { kind, namespace: namespace.map(String::from) }));
        };
        let namespace = if kind.namespaced { namespace?.to_owned() } else { String::new() };
        let target = Target { kind, namespace, name: (*name).to_owned() };
        let (is_node, is_allocation) = (kind == Kind::of::<Node>(), kind == Kind::of::<Allocation>());
        match rest {
            [] => Some(Self::Object(target, Subresource::None)),
            ["status"] if kind.has_status => Some(Self::Object(target, Subresource::Status)),
            ["scale"] if kind.scalable => Some(Self::Object(target, Subresource::Scale)),
            ["dispatch"] if kind == Kind::of::<Job>() => Some(Self::Dispatch(target)),
            ["log"] if is_allocation => Some(Self::Task(target, TaskService::Log)),
            ["exec"] if is_allocation => Some(Self::Task(target, TaskService::Exec)),
            ["usage"] if is_allocation => Some(Self::Task(target, TaskService::Usage)),
            ["heartbeat"] if is_node => Some(Self::Heartbeat { node: target.name }),
            ["calls", id] if is_node => Some(Self::CallAnswer { node: target.name, id: (*id).to_owned() }),
            _ => None,
        }
    }
}
