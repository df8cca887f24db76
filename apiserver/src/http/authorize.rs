//! What each identity may do. The matches name every route, so a new one has to be decided on.

use drover_schemas::rbac::{BUILT_IN_ROLES, ClusterRole};
use drover_schemas::selector::NAME_FIELD;
use drover_schemas::{Allocation, Kind, Node, Service, Volume};
use http::Method;

use super::Api;
use super::nodes::exec_options;
use super::observe::Topic;
use super::request::Request;
use super::route::{PodRoute, Route, Scope, Subresource, Target, TaskService};
use crate::access::{Ask, Identity, User, Vetting, check_node_write, node_reads};
use crate::audit::Entry;
use crate::cache::NODE_FIELD;
use crate::error::ApiError;
use crate::mutation::{Action, Intent, Part};

const OWN_GROUP: &str = "drover.dev";

/// What a request or a write is, in the words of roles and of the audit log.
pub(super) struct Deed {
    verb: &'static str,
    group: &'static str,
    resource: String,
    namespace: String,
    name: String,
}

impl Deed {
    fn of_cluster(verb: &'static str, group: &'static str, resource: &str, name: &str) -> Self {
        Self { verb, group, resource: resource.into(), namespace: String::new(), name: name.into() }
    }

    fn on(verb: &'static str, Target { kind, namespace, name }: &Target, part: &str) -> Self {
        let deed = Self::of_cluster(verb, kind.group(), &format!("{}{part}", kind.plural), name);
        Self { namespace: namespace.clone(), ..deed }
    }

    fn on_pods(self) -> Self {
        Self { group: "", resource: self.resource.replacen("allocations", "pods", 1), ..self }
    }

    pub fn of_write(Intent { kind, namespace, name, action, .. }: &Intent) -> Self {
        let (verb, part) = match action {
            Action::Create(_) | Action::Reinstate(_) => ("create", &Part::Main),
            Action::Delete(_) => ("delete", &Part::Main),
            Action::Apply { .. } => ("patch", &Part::Main),
            Action::Replace(part, _) => ("update", part),
            Action::Patch(part, _) | Action::JsonPatch(part, _) | Action::StrategicPatch(part, _) => ("patch", part),
        };
        let part = match part {
            Part::Main => "",
            Part::Status => "/status",
            Part::Scale(_) => "/scale",
        };
        Self::on(verb, &Target { kind, namespace: namespace.clone(), name: name.clone() }, part)
    }

    fn of(Request { route, head, query, .. }: &Request) -> Self {
        let verb = match head.method {
            Method::POST => "create",
            Method::PUT => "update",
            Method::PATCH => "patch",
            Method::DELETE => "delete",
            _ => "get",
        };
        let on_list = |scope: &Scope| {
            let verb = match verb {
                "get" if query.watches() => "watch",
                "get" => "list",
                "delete" => "deletecollection",
                other => other,
            };
            // As in Kubernetes, a right to one object covers the list that is narrowed to it.
            let filter = query.filter(scope).ok().filter(|_| head.method == Method::GET);
            let name = filter.and_then(|filter| filter.fields.pinned(NAME_FIELD).map(String::from)).unwrap_or_default();
            Self::on(
                verb,
                &Target { kind: scope.kind, namespace: scope.namespace.clone().unwrap_or_default(), name },
                "",
            )
        };
        let own = |resource: &str, name: &str| Self::of_cluster(verb, OWN_GROUP, resource, name);
        match route {
            Route::Collection(scope) | Route::Traefik(scope) => on_list(scope),
            Route::Reservations(scope) => Self { name: String::new(), verb: "list", ..on_list(scope) },
            Route::Logs(scope) => {
                Self { resource: "allocations/log".into(), name: String::new(), verb, ..on_list(scope) }
            }
            Route::Why(target) => Self::on(verb, target, "/why"),
            Route::Observe(Some(node), topic) => own(&format!("nodes/{}", topic.name()), node),
            Route::Observe(None, topic) => own(topic.name(), ""),
            Route::Targets => own("nodes/metrics", ""),
            Route::Session => own("sessions", ""),
            Route::Object(target, Subresource::None) => Self::on(verb, target, ""),
            Route::Object(target, Subresource::Status) => Self::on(verb, target, "/status"),
            Route::Object(target, Subresource::Scale) => Self::on(verb, target, "/scale"),
            Route::Task(target, TaskService::Log) => Self::on(verb, target, "/log"),
            Route::Task(target, TaskService::Usage) => Self::on(verb, target, "/usage"),
            Route::Task(target, TaskService::Exec) => Self::on(verb, target, "/exec"),
            Route::TaskToken(target) | Route::AccountToken(target) => Self::on(verb, target, "/token"),
            Route::Dispatch(target) => Self::on(verb, target, "/dispatch"),
            Route::Pods(PodRoute::List(scope)) => on_list(scope).on_pods(),
            Route::Pods(PodRoute::One(target)) => Self::on(verb, target, "").on_pods(),
            Route::Pods(PodRoute::Log(target)) => Self::on(verb, target, "/log").on_pods(),
            // A WebSocket begins with a GET, and must not pass for a read.
            Route::Pods(PodRoute::Exec(target)) => Self::on("create", target, "/exec").on_pods(),
            Route::Changes => Self::of_cluster("watch", "*", "*", ""),
            Route::Snapshot => own("snapshots", ""),
            Route::Reset { node } => own("nodes/reset", node),
            Route::Heartbeat { node } => own("nodes/heartbeat", node),
            Route::Inventory { node } => own("nodes/inventory", node),
            Route::CallAnswer { node, .. } => own("nodes/calls", node),
            Route::Rotate(what) => own("rotations", what.name()),
            Route::Join => own("nodes/join", ""),
            Route::Liveness
            | Route::Readiness
            | Route::Ui
            | Route::Discovery(_)
            | Route::Review(_)
            | Route::Writes
            | Route::Plan
            | Route::Authority => own(head.uri.path(), ""),
        }
    }

    fn check(&self, user: &User, api: &Api) -> Result<(), ApiError> {
        // As in Kubernetes, a right to create cannot be narrowed to names.
        let name = if self.verb == "create" && !self.resource.contains('/') { "" } else { &self.name };
        let ask =
            Ask { verb: self.verb, group: self.group, resource: &self.resource, namespace: &self.namespace, name };
        let outcome = api.gate.policy().rights(user).check(ask);
        outcome.map_err(|lacking| ApiError::forbidden(format!("user {:?} cannot {lacking}", user.name)))
    }

    pub fn entry(self) -> Entry {
        let [resource, namespace, name] = [self.resource, self.namespace, self.name].map(|text| format!("{text:.253}"));
        Entry { verb: self.verb, resource, namespace, name, ..Entry::default() }
    }
}

pub(super) fn deed(request: &Request) -> Entry {
    let is_exec = matches!(request.route, Route::Task(_, TaskService::Exec) | Route::Pods(PodRoute::Exec(_)));
    let command = exec_options(&request.head.uri).ok().filter(|_| is_exec).map(|options| options.command);
    Entry { command: command.unwrap_or_default(), ..Deed::of(request).entry() }
}

/// Whether the audit log has the request itself. Writes and joins are recorded one by one, where they are made.
pub(super) fn is_of_note(Request { identity, route, head, .. }: &Request) -> bool {
    !matches!(identity, Identity::Controllers | Identity::Peer)
        && match route {
            Route::Collection(Scope { kind, .. }) | Route::Object(Target { kind, .. }, _) => {
                kind.sealed && head.method == Method::GET
            }
            Route::Task(_, service) => *service != TaskService::Usage,
            Route::Pods(route) => matches!(route, PodRoute::Log(_) | PodRoute::Exec(_)),
            Route::TaskToken(_) | Route::AccountToken(_) | Route::Reset { .. } | Route::Rotate(_) => true,
            Route::Changes | Route::Snapshot | Route::Session => true,
            Route::Observe(_, topic) => *topic == Topic::Debug || head.method == Method::PUT,
            Route::Why(_) | Route::Plan | Route::Reservations(_) | Route::Targets | Route::Logs(_) => false,
            Route::Liveness
            | Route::Readiness
            | Route::Ui
            | Route::Discovery(_)
            | Route::Review(_)
            | Route::Authority => false,
            Route::Dispatch(_) | Route::Traefik(_) | Route::Writes | Route::Join => false,
            Route::Heartbeat { .. } | Route::Inventory { .. } | Route::CallAnswer { .. } => false,
        }
}

/// Whether the request may be handled. Each write in it is then put to [`write`].
pub(super) async fn request(request: &Request) -> Result<(), ApiError> {
    freshly(&request.api, || check(&request.identity, request)).await
}

/// A refusal can rest on an object that another server has only just changed.
pub(super) async fn freshly(api: &Api, decide: impl Fn() -> Result<(), ApiError>) -> Result<(), ApiError> {
    if decide().is_ok() {
        return Ok(());
    }
    api.storage.catch_up().await?;
    decide()
}

pub(super) fn check(identity: &Identity, request: &Request) -> Result<(), ApiError> {
    let Request { route, head, .. } = request;
    let is_get = head.method == Method::GET;
    let allowed = match identity {
        Identity::Joiner(_) => matches!(route, Route::Join),
        Identity::Host => matches!(route, Route::Rotate(_)),
        Identity::Peer => {
            matches!(route, Route::Task(..) | Route::Logs(_) | Route::Observe(Some(_), _))
                || (is_get && matches!(route, Route::Heartbeat { .. }))
        }
        Identity::Node(node) => node_may(node, request)?,
        Identity::Controllers | Identity::User(_) => match route {
            Route::Liveness
            | Route::Readiness
            | Route::Ui
            | Route::Discovery(_)
            | Route::Review(_)
            | Route::Authority => true,
            // Each object in them is judged by itself.
            Route::Writes | Route::Plan => true,
            Route::Session => matches!(identity, Identity::User(_)),
            Route::Heartbeat { .. } if !is_get => false,
            Route::Join
            | Route::Rotate(_)
            | Route::TaskToken(_)
            | Route::Inventory { .. }
            | Route::CallAnswer { .. } => false,
            Route::Collection(_)
            | Route::Object(..)
            | Route::Task(..)
            | Route::Logs(_)
            | Route::AccountToken(_)
            | Route::Dispatch(_)
            | Route::Pods(_)
            | Route::Traefik(_)
            | Route::Why(_)
            | Route::Reservations(_)
            | Route::Observe(..)
            | Route::Targets
            | Route::Changes
            | Route::Snapshot
            | Route::Heartbeat { .. }
            | Route::Reset { .. } => {
                return if let Identity::User(user) = identity { user_may(user, request) } else { Ok(()) };
            }
        },
    };
    if allowed { Ok(()) } else { Err(identity.refusal()) }
}

fn user_may(user: &User, request: &Request) -> Result<(), ApiError> {
    let Request { api, route, .. } = request;
    Deed::of(request).check(user, api)?;
    // A command has the rights of the tasks beside it.
    if let Route::Task(Target { namespace, name, .. }, TaskService::Exec)
    | Route::Pods(PodRoute::Exec(Target { namespace, name, .. })) = route
        && let Some(allocation) = api.storage.cache.typed(namespace, name)
    {
        Vetting { policy: &api.gate.policy(), user, namespace }.allocation(&allocation)?;
    }
    Ok(())
}

fn node_may(node: &str, Request { api, route, head, query, .. }: &Request) -> Result<bool, ApiError> {
    let (nodes, allocations) = (Kind::of::<Node>(), Kind::of::<Allocation>());
    let is_own = |Target { kind, namespace, name }: &Target| {
        let runs_it =
            || api.storage.cache.get(kind, namespace, name).is_some_and(|it| it.field(NODE_FIELD) == Some(node));
        (*kind == nodes && name == node) || (*kind == allocations && runs_it())
    };
    Ok(match route {
        Route::Liveness | Route::Readiness | Route::Ui | Route::Discovery(_) | Route::Authority | Route::Writes => true,
        Route::Heartbeat { node: name } | Route::Inventory { node: name } | Route::CallAnswer { node: name, .. } => {
            name == node && head.method == Method::POST
        }
        Route::Object(Target { kind, namespace, name }, _) if kind.sealed && head.method == Method::GET => {
            node_reads(node, kind, namespace, name, &api.storage.cache)
        }
        Route::Object(target, _) | Route::TaskToken(target) => is_own(target),
        Route::Collection(scope) => match head.method {
            Method::GET if scope.kind == allocations => query.filter(scope)?.fields.pinned(NODE_FIELD) == Some(node),
            Method::GET if [Kind::of::<Service>(), Kind::of::<Volume>()].contains(&scope.kind) => true,
            // A template's `tree` lists them. Only a group that may read any of them covers the empty name.
            Method::GET if scope.kind == Kind::of::<drover_schemas::ConfigMap>() => {
                let filter = query.filter(scope)?;
                let name = filter.fields.pinned(NAME_FIELD).unwrap_or_default();
                scope.namespace.as_deref().is_some_and(|it| node_reads(node, scope.kind, it, name, &api.storage.cache))
            }
            Method::GET => (scope.namespace.as_deref().zip(query.filter(scope)?.fields.pinned(NAME_FIELD)))
                .is_some_and(|(namespace, name)| node_reads(node, scope.kind, namespace, name, &api.storage.cache)),
            Method::POST => scope.kind == nodes,
            _ => false,
        },
        Route::Task(..) | Route::AccountToken(_) | Route::Dispatch(_) | Route::Pods(_) | Route::Review(_) => false,
        Route::Changes | Route::Join | Route::Snapshot | Route::Rotate(_) | Route::Reset { .. } => false,
        Route::Traefik(_) | Route::Why(_) | Route::Plan | Route::Reservations(_) => false,
        Route::Observe(..) | Route::Targets | Route::Session | Route::Logs(_) => false,
    })
}

/// For a route that reads more than its path names.
pub(super) fn read(Request { api, identity, .. }: &Request, target: &Target, part: &str) -> Result<(), ApiError> {
    match identity {
        Identity::User(user) => Deed::on("get", target, part).check(user, api),
        Identity::Controllers => Ok(()),
        _ => Err(identity.refusal()),
    }
}

pub(super) fn write(Request { api, identity, route, .. }: &Request, intent: &Intent) -> Result<(), ApiError> {
    let user = match identity {
        Identity::Controllers => return Ok(()),
        Identity::Node(node) => return check_node_write(node, intent, &api.storage.cache, &api.node_label_prefixes),
        Identity::User(user) => user,
        Identity::Peer | Identity::Host | Identity::Joiner(_) => return Err(identity.refusal()),
    };
    if matches!(route, Route::Writes | Route::Plan) {
        Deed::of_write(intent).check(user, api)?;
    }
    let (kind, plural) = (intent.kind, intent.kind.plural);
    Err(ApiError::forbidden(match intent.action {
        Action::Create(_) if kind.managed => format!("only the controllers create {plural}"),
        Action::Apply { .. } if kind.managed => {
            format!("only the controllers create {plural}, so they cannot be applied; patch them")
        }
        _ if kind == Kind::of::<ClusterRole>() && BUILT_IN_ROLES.contains(&&*intent.name) => {
            format!("the role {:?} is built in; make one of another name", intent.name)
        }
        _ => return Ok(()),
    }))
}

/// A server-side apply is a patch that can create.
pub(super) fn creation(request: &Request, intent: &Intent) -> Result<(), ApiError> {
    let (Identity::User(user), Action::Apply { .. }) = (&request.identity, &intent.action) else { return Ok(()) };
    Deed { verb: "create", ..Deed::of_write(intent) }.check(user, &request.api)
}
