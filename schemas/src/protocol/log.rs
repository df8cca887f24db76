//! Reading a task's log, and finding the logs that nodes keep of allocations that the server has collected.

use serde::{Deserialize, Serialize};

use crate::resource::is_default;
use crate::{Allocation, Time, names};

/// With `/NAMESPACE`. It takes a [`LogSearch`], and answers with [`FoundLogs`].
pub const LOGS_PATH: &str = "/drover/v1/logs";
/// On a log's response: the agent that serves it has understood all of [`LogOptions`].
pub const LOG_VERSION_HEADER: &str = "drover-log-version";
pub const LOG_VERSION: u32 = 2;

/// The query of `allocations/NAME/log`, besides `task` and `node`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LogOptions {
    #[serde(skip_serializing_if = "is_default")]
    pub follow: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tail_lines: Option<u64>,
    /// Omitted, the lines of both streams come in the order in which they ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stream: Option<LogStream>,
    /// By the node's clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since_seconds: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since_time: Option<Time>,
    #[serde(skip_serializing_if = "is_default")]
    pub timestamps: bool,
    /// Only the run that ended before the task's last restart.
    #[serde(skip_serializing_if = "is_default")]
    pub previous: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit_bytes: Option<u64>,
    /// The answer is a series of [`LogFrame`]s.
    #[serde(skip_serializing_if = "is_default")]
    pub framed: bool,
    /// From a [`LogFrame`] of a request with the same options. The answer goes on after that frame.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cursor: Option<String>,
}

impl LogOptions {
    /// An option that a server or an agent without [`LOG_VERSION`] would ignore, and so give other lines than asked for.
    pub fn first_versioned(&self) -> Option<&'static str> {
        let given = [
            ("sinceSeconds", self.since_seconds.is_some()),
            ("sinceTime", self.since_time.is_some()),
            ("timestamps", self.timestamps),
            ("previous", self.previous),
            ("limitBytes", self.limit_bytes.is_some()),
            ("cursor", self.cursor.is_some()),
        ];
        given.into_iter().find_map(|(name, is_given)| is_given.then_some(name))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LogStream {
    Stdout,
    Stderr,
}

/// A line of JSON, which `bytes` of the task's output follow.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LogFrame {
    pub bytes: usize,
    pub cursor: String,
    /// What is missing after this frame's output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gap: Option<LogGap>,
    /// All that was asked for has been sent.
    #[serde(skip_serializing_if = "is_default")]
    pub end: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogGap {
    pub reason: GapReason,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GapReason {
    /// The start of what was asked for had gone before the request came.
    Rotated,
    /// Output went before this reader had got to it.
    Overtaken,
    /// Output never reached the log, or has been damaged there.
    #[serde(other)]
    NotStored,
}

/// The query of [`LOGS_PATH`]. It needs `job` or `prefix`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LogSearch {
    /// The server takes it from the path.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// The allocation's job, or the job that launched that one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    /// The start of the allocation's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefix: Option<String>,
}

impl LogSearch {
    pub fn matches(&self, log: &AllocationLog) -> bool {
        log.namespace == self.namespace
            && self.job.as_ref().is_none_or(|job| log.job == *job || log.parent == *job)
            && self.prefix.as_ref().is_none_or(|prefix| log.name.starts_with(prefix))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FoundLogs {
    /// The newest first.
    pub items: Vec<AllocationLog>,
    /// Older ones have been left out.
    #[serde(skip_serializing_if = "is_default")]
    pub has_more: bool,
    /// The nodes that could not be asked.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unanswered: Vec<String>,
}

/// An allocation whose logs a node has. Agents store it, so add to it and change nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AllocationLog {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub node: String,
    pub job: String,
    pub job_uid: String,
    /// The job that launched its job, if one did.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub parent: String,
    pub group: String,
    /// Its index, or in a system or sysbatch job its node.
    pub slot: String,
    pub serial: u64,
    /// In a batch or sysbatch job: changes when the group runs anew.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub work_hash: String,
    pub tasks: Vec<String>,
    /// By the server's clock.
    pub created_at: Option<Time>,
    pub finished_at: Option<Time>,
}

impl From<&Allocation> for AllocationLog {
    fn from(allocation: &Allocation) -> Self {
        let Allocation { metadata, spec, status, .. } = allocation;
        let owner = metadata.owner_references.iter().flatten().next();
        Self {
            namespace: metadata.namespace.clone().unwrap_or_default(),
            name: metadata.name.clone().unwrap_or_default(),
            uid: metadata.uid.clone().unwrap_or_default(),
            node: spec.node_name.clone(),
            job: allocation.job_name().into(),
            job_uid: owner.map(|job| job.uid.clone()).unwrap_or_default(),
            parent: names::parent(metadata).unwrap_or_default().into(),
            group: spec.group.name.clone(),
            slot: if spec.job_type.is_per_node() { spec.node_name.clone() } else { spec.index.to_string() },
            serial: spec.serial,
            work_hash: if spec.job_type.is_finite() { spec.group.process_hash() } else { String::new() },
            tasks: spec.group.tasks.iter().map(|task| task.name.clone()).collect(),
            created_at: metadata.creation_timestamp.as_ref().map(|time| time.0.into()),
            finished_at: status.finished_at,
        }
    }
}
