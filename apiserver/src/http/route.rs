//! What a path names. Nothing is served that is not in the one table here.

use std::sync::LazyLock;

use drover_schemas::protocol::{
    AUTHORITY_PATH, CHANGES_PATH, DEBUG_PATH, JOIN_PATH, LOG_LEVEL_PATH, LOGS_PATH, METRICS_PATH, PLAN_PATH,
    RESERVATIONS_PATH, ROTATE_PATH, SESSIONS_PATH, SNAPSHOT_PATH, TARGETS_PATH, TRAEFIK_PATH, WRITES_PATH,
};
use drover_schemas::rbac::ServiceAccount;
use drover_schemas::{Allocation, Job, KINDS, Kind, Node, Service};
use http::Method;

use super::discovery::{self, Document};
use super::host::Rotation;
use super::observe::Topic;
use super::review::Review;
use super::write::deletes_collections;
use crate::error::ApiError;

#[derive(Debug)]
pub(super) enum Route {
    Liveness,
    Readiness,
    Ui,
    Discovery(Document),
    Collection(Scope),
    Object(Target, Subresource),
    Task(Target, TaskService),
    /// The search for the logs that nodes keep. Its scope is of allocations.
    Logs(Scope),
    TaskToken(Target),
    AccountToken(Target),
    Dispatch(Target),
    Pods(PodRoute),
    Review(Review),
    /// Its scope is of services.
    Traefik(Scope),
    Why(Target),
    Plan,
    /// Its scope is of allocations.
    Reservations(Scope),
    /// Of a node's agent, or else of this server.
    Observe(Option<String>, Topic),
    Targets,
    Session,
    Changes,
    Writes,
    Join,
    Authority,
    Snapshot,
    Rotate(Rotation),
    Heartbeat {
        node: String,
    },
    Inventory {
        node: String,
    },
    Reset {
        node: String,
    },
    CallAnswer {
        node: String,
        id: String,
    },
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

#[derive(Clone, Debug)]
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

/// The parts of a path that vary.
struct Parts<'a>(&'a matchit::Params<'a, 'a>);

impl Parts<'_> {
    /// The colon of a role's name is the only letter of any name that clients escape.
    fn get(&self, part: &str) -> Option<String> {
        self.0.get(part).map(|text| text.replace("%3A", ":").replace("%3a", ":"))
    }

    fn name(&self) -> String {
        self.get("name").unwrap_or_default()
    }

    fn scope(&self, kind: &'static Kind) -> Scope {
        Scope { kind, namespace: self.get("namespace") }
    }

    fn target(&self, kind: &'static Kind) -> Target {
        Target { kind, namespace: self.get("namespace").unwrap_or_default(), name: self.name() }
    }
}

type Build = Box<dyn Fn(Parts<'_>) -> Route + Send + Sync>;

#[derive(Default)]
struct Table {
    entries: Vec<(String, &'static str, Build)>,
    paths: matchit::Router<usize>,
}

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    let mut table = Table::default();
    table.add("/livez", "GET HEAD", |_| Route::Liveness);
    table.add("/readyz", "GET HEAD", |_| Route::Readiness);
    ["/", "/ui", "/ui/{*file}"].into_iter().for_each(|path| table.add(path, "GET HEAD", |_| Route::Ui));
    table.add(CHANGES_PATH, "GET", |_| Route::Changes);
    table.add(WRITES_PATH, "POST", |_| Route::Writes);
    table.add(PLAN_PATH, "POST", |_| Route::Plan);
    table.add(SESSIONS_PATH, "POST", |_| Route::Session);
    table.add(RESERVATIONS_PATH, "GET", |parts| Route::Reservations(parts.scope(Kind::of::<Allocation>())));
    table.add(format!("{LOGS_PATH}/{{namespace}}"), "GET", |parts| Route::Logs(parts.scope(Kind::of::<Allocation>())));
    table.add(TARGETS_PATH, "GET", |_| Route::Targets);
    for (path, topic) in [(METRICS_PATH, Topic::Metrics), (DEBUG_PATH, Topic::Debug), (LOG_LEVEL_PATH, Topic::LogLevel)]
    {
        table.add(path, topic.methods(), move |_| Route::Observe(None, topic));
    }
    table.add(JOIN_PATH, "POST", |_| Route::Join);
    table.add(AUTHORITY_PATH, "GET", |_| Route::Authority);
    table.add(SNAPSHOT_PATH, "GET", |_| Route::Snapshot);
    for path in [TRAEFIK_PATH.to_owned(), format!("{TRAEFIK_PATH}/{{namespace}}")] {
        table.add(path, "GET", |parts| Route::Traefik(parts.scope(Kind::of::<Service>())));
    }
    for (name, what) in Rotation::ALL {
        table.add(format!("{ROTATE_PATH}/{name}"), "POST", move |_| Route::Rotate(what));
    }
    for (path, document) in discovery::documents() {
        table.add(path, "GET", move |_| Route::Discovery(document));
    }
    for review in Review::ALL {
        table
            .add(format!("/apis/{}/{}", review.api_version(), review.plural()), "POST", move |_| Route::Review(review));
    }
    KINDS.iter().for_each(|kind| table.add_kind(kind));
    table.add_pods();
    table
});

impl Table {
    /// `methods` are separated by spaces.
    fn add(
        &mut self,
        path: impl Into<String>,
        methods: &'static str,
        build: impl Fn(Parts<'_>) -> Route + Send + Sync + 'static,
    ) {
        let path = path.into();
        let added = self.paths.insert(&path, self.entries.len());
        debug_assert!(added.is_ok(), "{path}: {added:?}");
        self.entries.push((path, methods, Box::new(build)));
    }

    fn add_kind(&mut self, kind: &'static Kind) {
        let (root, plural) = (kind.api_root(), kind.plural);
        let collection = move |parts: Parts<'_>| Route::Collection(parts.scope(kind));
        let mut list = format!("{root}/{plural}");
        if kind.namespaced {
            self.add(list, "GET", collection);
            list = format!("{root}/namespaces/{{namespace}}/{plural}");
        }
        self.add(&list, if deletes_collections(kind) { "GET POST DELETE" } else { "GET POST" }, collection);
        let below = |rest: &str| format!("{list}/{{name}}{rest}");
        let parts = [
            (true, "", "GET PUT PATCH DELETE", Subresource::None),
            (kind.has_status, "/status", "GET PUT PATCH", Subresource::Status),
            (kind.scalable, "/scale", "GET PUT PATCH", Subresource::Scale),
        ];
        for (_, rest, methods, part) in parts.into_iter().filter(|(has, ..)| *has) {
            self.add(below(rest), methods, move |parts| Route::Object(parts.target(kind), part));
        }
        if [Kind::of::<Job>(), Kind::of::<Allocation>(), Kind::of::<Node>()].contains(&kind) {
            self.add(below("/why"), "GET", move |parts| Route::Why(parts.target(kind)));
        }
        if kind == Kind::of::<Job>() {
            self.add(below("/dispatch"), "POST", move |parts| Route::Dispatch(parts.target(kind)));
        } else if kind == Kind::of::<ServiceAccount>() {
            self.add(below("/token"), "POST", move |parts| Route::AccountToken(parts.target(kind)));
        } else if kind == Kind::of::<Allocation>() {
            self.add(below("/token"), "POST", move |parts| Route::TaskToken(parts.target(kind)));
            self.add(below("/log"), "GET", move |parts| Route::Task(parts.target(kind), TaskService::Log));
            self.add(below("/usage"), "GET", move |parts| Route::Task(parts.target(kind), TaskService::Usage));
            self.add(below("/exec"), "POST", move |parts| Route::Task(parts.target(kind), TaskService::Exec));
        } else if kind == Kind::of::<Node>() {
            for topic in [Topic::Usage, Topic::Metrics, Topic::Debug, Topic::LogLevel] {
                let path = below(&format!("/{}", topic.name()));
                self.add(path, topic.methods(), move |parts| Route::Observe(Some(parts.name()), topic));
            }
            self.add(below("/heartbeat"), "GET POST", |parts| Route::Heartbeat { node: parts.name() });
            self.add(below("/inventory"), "POST", |parts| Route::Inventory { node: parts.name() });
            self.add(below("/reset"), "POST", |parts| Route::Reset { node: parts.name() });
            self.add(below("/calls/{id}"), "POST", |parts| Route::CallAnswer {
                node: parts.name(),
                id: parts.get("id").unwrap_or_default(),
            });
        }
    }

    fn add_pods(&mut self) {
        let (kind, list) = (Kind::of::<Allocation>(), "/api/v1/namespaces/{namespace}/pods");
        for path in ["/api/v1/pods", list] {
            self.add(path, "GET", move |parts| Route::Pods(PodRoute::List(parts.scope(kind))));
        }
        self.add(format!("{list}/{{name}}"), "GET", move |parts| Route::Pods(PodRoute::One(parts.target(kind))));
        self.add(format!("{list}/{{name}}/log"), "GET", move |parts| Route::Pods(PodRoute::Log(parts.target(kind))));
        self.add(format!("{list}/{{name}}/exec"), "GET POST", move |parts| {
            Route::Pods(PodRoute::Exec(parts.target(kind)))
        });
    }
}

/// Every method and path that a server answers. A path has `{namespace}`, `{name}` and `{id}` where it varies.
pub fn routes() -> impl Iterator<Item = (&'static str, &'static str)> {
    TABLE.entries.iter().flat_map(|(path, methods, _)| methods.split(' ').map(|method| (method, path.as_str())))
}

impl Route {
    /// For the label of a metric.
    pub fn subject(&self) -> &'static str {
        match self {
            Self::Collection(Scope { kind, .. }) | Self::Object(Target { kind, .. }, _) => kind.plural,
            Self::Pods(PodRoute::List(_) | PodRoute::One(_)) => "pods",
            Self::Writes => "writes",
            Self::Heartbeat { .. } => "heartbeats",
            Self::Task(..) | Self::Pods(_) | Self::Observe(Some(_), _) | Self::CallAnswer { .. } => "calls",
            Self::Logs(_) => "calls",
            Self::Plan => "plans",
            _ => "other",
        }
    }

    pub fn parse(method: &Method, path: &str) -> Result<Self, ApiError> {
        let found = TABLE.paths.at(path.strip_suffix('/').filter(|rest| !rest.is_empty()).unwrap_or(path)).ok();
        let found = found.filter(|found| found.params.iter().all(|(_, part)| !part.is_empty()));
        let found = found.ok_or_else(|| ApiError::missing(format!("nothing is served at {path:?}")))?;
        let (_, methods, build) = &TABLE.entries[*found.value];
        if !methods.split(' ').any(|known| known == method) {
            return Err(ApiError::method_not_allowed(method, methods));
        }
        Ok(build(Parts(&found.params)))
    }
}
