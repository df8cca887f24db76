//! The messages of the routes that Drover adds to the Kubernetes API, for its own controllers and agents.

mod log;

use k8s_openapi::Metadata;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

pub use self::log::*;
use crate::resource::is_default;
use crate::{Allocation, Cpu, Duration, Kind, Memory, ObjectMeta};

/// A watch on every kind at once, in one order.
pub const CHANGES_PATH: &str = "/drover/v1/changes";
/// Takes a list of [`Write`]s and answers with a list of [`WriteResult`]s.
pub const WRITES_PATH: &str = "/drover/v1/writes";
/// Trades the join token and a [`Join`] for a node's credential.
pub const JOIN_PATH: &str = "/drover/v1/join";
/// Answers with an [`Authority`].
pub const AUTHORITY_PATH: &str = "/drover/v1/authority";
/// Answers with a snapshot of the whole cluster.
pub const SNAPSHOT_PATH: &str = "/drover/v1/snapshot";
/// Answers with Traefik's dynamic configuration for every namespace, or with `/NAMESPACE` for one.
pub const TRAEFIK_PATH: &str = "/drover/v1/traefik";
/// With `/key`, `/authority` or `/admin-token`. They take only the credential that a server keeps in its data folder.
pub const ROTATE_PATH: &str = "/drover/v1/rotate";
/// The query with which an agent writes, since it may be newer than its server.
pub const LENIENTLY: &str = "?fieldValidation=Ignore";
pub const MAX_WRITES_PER_REQUEST: usize = 1000;

/// Carries a controller's term: the `resourceVersion` that the Lease [`TERM_LEASE`] must still have.
pub const TERM_HEADER: &str = "drover-term";
/// The Lease that is written only when leadership changes hands.
pub const TERM_LEASE: &str = "controllers-term";
/// The Lease that the leading controllers renew.
pub const LEADER_LEASE: &str = "controllers";
/// The Lease that a restore leaves. While it exists, the controllers place and stop nothing.
pub const RESTORE_LEASE: &str = "restore";
/// The `reason` with which a write of an earlier term is refused.
pub const DEPOSED: &str = "Deposed";

/// On each server's Lease: the ready nodes that the server does not hear, as `name:session,...`.
pub const SILENT_NODES_ANNOTATION: &str = "drover.dev/silent-nodes";

/// On each server's Lease: the URLs at which the other servers may reach it, separated by commas.
pub const PEER_URLS_ANNOTATION: &str = "drover.dev/peer-urls";

/// On each server's Lease: its release, the highest level of spec that it knows, and the ids of the keys in its file.
pub const VERSION_ANNOTATION: &str = "drover.dev/version";
pub const SPEC_LEVEL_ANNOTATION: &str = "drover.dev/spec-level";
pub const KEYS_ANNOTATION: &str = "drover.dev/keys";
/// What the name of each server's Lease starts with.
pub const SERVER_LEASE_PREFIX: &str = "server-";
/// The `reason` with which a join is refused whose secret was revoked by a reset. The agent makes up another.
pub const SECRET_REVOKED: &str = "SecretRevoked";
/// In a server's data folder: the kubeconfig for [`ROTATE_PATH`].
pub const HOST_KUBECONFIG: &str = "host-kubeconfig";

/// The pace of bookmarks on a watch that allows them. It tells an idle stream from a dead one.
pub const BOOKMARK_INTERVAL: Duration = Duration::millis(1500);
/// The longest that a server holds a heartbeat before it answers.
pub const LONGEST_HEARTBEAT: Duration = Duration::seconds(2);

/// A name in every server's certificate. Agents verify it, so that a server's address can change.
pub const SERVER_NAME: &str = "server.drover.internal";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Verb {
    /// The body is the object.
    Create,
    /// The body is a merge patch.
    Patch,
    /// The body is the whole new `status`.
    SetStatus,
    /// The body is a merge patch of `status`.
    PatchStatus,
    Delete,
}

/// One of many writes in a request. Each succeeds or fails alone.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Write {
    pub verb: Verb,
    /// The plural of the kind.
    pub resource: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    pub name: String,
    /// The uid that the object must have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<String>,
    /// The version that the object must have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_version: Option<String>,
    #[serde(default)]
    pub body: Box<RawValue>,
}

impl Write {
    pub fn new(kind: &Kind, namespace: &str, name: &str, verb: Verb, body: impl Serialize) -> Self {
        let (resource, body) = (kind.plural.to_owned(), to_raw_value(&body).unwrap_or_default());
        Self { verb, resource, namespace: namespace.into(), name: name.into(), uid: None, resource_version: None, body }
    }

    /// A write to `object` that holds only while the object of that name has its uid.
    pub fn to<R: Metadata<Ty = ObjectMeta>>(object: &R, verb: Verb, body: impl Serialize) -> Self {
        let ObjectMeta { namespace, name, uid, .. } = object.metadata();
        let (namespace, name) = (namespace.as_deref().unwrap_or_default(), name.as_deref().unwrap_or_default());
        Self { uid: uid.clone(), ..Self::new(Kind::of::<R>(), namespace, name, verb, body) }
    }

    pub fn create<R: Metadata<Ty = ObjectMeta> + Serialize>(object: &R) -> Self {
        Self::to(object, Verb::Create, object)
    }

    /// Makes the write a compare-and-swap.
    pub fn if_version(self, version: impl ToString) -> Self {
        Self { resource_version: Some(version.to_string()), ..self }
    }
}

/// A `resourceVersion` as the number that it is here.
pub fn version_number(text: &Option<String>) -> Option<u64> {
    text.as_deref()?.parse().ok()
}

/// The merge patch that sets every field of `new`, and removes the fields that only `old` has.
pub fn replacing(old: &Value, new: &Value) -> Value {
    let (Value::Object(old), Value::Object(new)) = (old, new) else { return new.clone() };
    let set = new.iter().map(|(name, field)| (name.clone(), replacing(old.get(name).unwrap_or(&Value::Null), field)));
    set.chain(old.keys().filter(|name| !new.contains_key(*name)).map(|name| (name.clone(), Value::Null))).collect()
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WriteResult {
    /// The HTTP status that the write would have had alone.
    pub code: u16,
    /// The version of the change, where one was made.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_version: Option<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
}

impl WriteResult {
    pub fn succeeded(&self) -> bool {
        (200..300).contains(&self.code)
    }

    /// The object has changed or gone, and the writer's watch is about to say so.
    pub fn is_outdated(&self) -> bool {
        matches!(self.code, 404 | 409)
    }
}

/// The agent makes up its secret and stores it first, so a join whose answer is lost can be repeated.
#[derive(Clone, Serialize, Deserialize)]
pub struct Join {
    pub name: String,
    pub secret: String,
}

impl Join {
    /// The bearer token that a successful join makes valid.
    pub fn token(&self) -> String {
        format!("node.{}.{}", self.name, self.secret)
    }
}

/// The certificate by which clients know the cluster.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Authority {
    /// In PEM.
    pub certificate: String,
}

/// The answer of `allocations/NAME/token?task=TASK`.
#[derive(Clone, Serialize, Deserialize)]
pub struct TaskToken {
    pub token: String,
    /// For an identity with `env`: one that ends only with the allocation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lasting: Option<String>,
    pub authority: Authority,
}

/// What an agent posts to `nodes/NAME/inventory`, after each list of its allocations.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Inventory {
    /// Those that it has and the list did not.
    pub unlisted: Vec<Allocation>,
    /// A further request brings the rest.
    pub has_more: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct InventoryReply {
    /// The cluster has just been restored, so an allocation that the server lacks may still be wanted.
    pub is_held: bool,
}

/// The query of a heartbeat.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Heartbeat {
    /// The hash of the authority that the agent trusts, in hexadecimal.
    pub authority: String,
}

/// The answer to a heartbeat. The server holds it back until it has something to say or the next one is due.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HeartbeatReply {
    /// Whether the Node is marked ready. If not, the agent declares it ready again.
    pub ready: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub calls: Vec<Call>,
    /// The hash of the cluster's authority, if the agent has named one that this has replaced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authority: Option<String>,
    /// For how long the node may be silent. The agent knows by this when it may have been declared lost.
    #[serde(rename = "nodeTimeout", skip_serializing_if = "Option::is_none")]
    pub node_timeout: Option<Duration>,
}

/// A client's request that only a node can serve. The agent answers by posting to `nodes/NAME/calls/ID`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub id: String,
    /// The allocation's uid.
    pub allocation: String,
    pub task: String,
    pub request: CallRequest,
    /// With `Logs` and no allocation. The answer is a list of [`AllocationLog`]s. It is no request of its own, since an
    /// agent that does not know a request fails its whole heartbeat.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub search: Option<LogSearch>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum CallRequest {
    Logs(LogOptions),
    /// Both ways the bodies are frames. The answer to the agent's post carries the client's input.
    Exec(ExecOptions),
    /// The answer is a [`Usage`].
    Usage,
    /// This and the rest are about the whole node, and name no allocation. The answer is a [`NodeUsage`].
    NodeUsage,
    Metrics,
    Debug,
    LogLevel(LogLevel),
}

/// The query of `allocations/NAME/exec`, besides `task`. There `command` is repeated for each word.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ExecOptions {
    pub command: Vec<String>,
    pub tty: bool,
}

/// What one task's processes use at present.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub cpu: Cpu,
    pub memory: Memory,
    /// The percentage of the time in which its hard limit on CPU holds it back. A sum has the highest.
    #[serde(default, skip_serializing_if = "is_default")]
    pub throttled: u8,
}

/// The query of `nodes/NAME/calls/ID`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CallOutcome {
    /// Why the agent cannot serve the call. Without it, the request's body is the answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The error lies in what was asked, and not in something that the node lacks.
    #[serde(skip_serializing_if = "is_default")]
    pub is_bad_request: bool,
    /// With a log: the agent's [`LOG_VERSION`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log_version: Option<u32>,
}

/// Takes manifests, and `namespace` for those that name none. It answers with a [`crate::forecast::Forecast`].
pub const PLAN_PATH: &str = "/drover/v1/plan";
/// Answers with the [`Reservation`] of each node that has one, by its name.
pub const RESERVATIONS_PATH: &str = "/drover/v1/reservations";
/// Trades a user's token for a [`Session`]. It takes `ttl`.
pub const SESSIONS_PATH: &str = "/drover/v1/sessions";

/// What the allocations of one node have reserved.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    #[serde(flatten)]
    pub total: Share,
    /// By `NAMESPACE/JOB`: the few that have the most memory.
    pub jobs: std::collections::BTreeMap<String, Share>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub allocations: u32,
    pub millicores: u64,
    pub bytes: u64,
}

/// A token with the rights of the one that it was made from. It ends with that one, if not before.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Session {
    pub token: String,
    pub expires_at: crate::Time,
}

/// The server's own metrics, bundle and log level. An agent's are below its Node.
pub const METRICS_PATH: &str = "/metrics";
pub const DEBUG_PATH: &str = "/drover/v1/debug";
pub const LOG_LEVEL_PATH: &str = "/drover/v1/log-level";
/// Lists the agents' metrics, in the format of Prometheus's HTTP service discovery.
pub const TARGETS_PATH: &str = "/drover/v1/targets";

/// The answer of `nodes/NAME/usage`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeUsage {
    /// Of all its tasks.
    #[serde(flatten)]
    pub total: Usage,
    pub tasks: Vec<TaskUsage>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskUsage {
    pub namespace: String,
    pub job: String,
    pub group: String,
    pub allocation: String,
    pub task: String,
    #[serde(flatten)]
    pub usage: Usage,
    pub reserved: Usage,
}

impl std::iter::Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, it| Self {
            cpu: Cpu(sum.cpu.0.saturating_add(it.cpu.0)),
            memory: Memory(sum.memory.0.saturating_add(it.memory.0)),
            throttled: sum.throttled.max(it.throttled),
        })
    }
}

/// The query and the answer of `log-level`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LogLevel {
    pub level: Option<String>,
}
