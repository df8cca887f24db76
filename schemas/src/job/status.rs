//! What the controllers report about a job, and the slot history that they keep with it.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resource::is_default;
use crate::{Conditions, IndexSet, Time};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct JobStatus {
    /// Where the job stands as a whole.
    pub phase: JobPhase,
    /// The `metadata.generation` that this status describes.
    pub observed_generation: i64,
    /// The number of the current version.
    pub version: u32,
    /// Identifies the content of the current version.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub version_hash: String,
    /// The highest serial given to an allocation so far.
    pub serial: u64,
    /// The last version of which every slot has been healthy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stable_version: Option<u32>,
    /// Identifies the run for which the jobs of `spec.after` have been waited for.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub released_run: String,
    /// Orders the jobs of one priority that wait for room, the lowest first. It is the `resourceVersion` at which the
    /// job last asked for more.
    #[serde(skip_serializing_if = "is_default")]
    pub queue_order: u64,
    /// Where a periodic job stands in its schedule.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schedule: Option<ScheduleStatus>,
    /// `Ready`, `Complete` and `Failed`, and `Held` while the controllers wait after a restore.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// The state of each group.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<GroupStatus>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum JobPhase {
    #[default]
    Pending,
    Running,
    Complete,
    Failed,
    Stopped,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ScheduleStatus {
    /// Identifies the cron line and the time zone.
    pub hash: String,
    /// Every instant up to this one has been launched or passed over. It never goes back.
    pub through: Time,
    /// The next instant.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<Time>,
}

/// The state of one group's slots.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupStatus {
    /// The group's name.
    pub name: String,
    /// The slots that the spec asks for.
    pub desired: u32,
    /// Allocations whose tasks run, of any version.
    pub running: u32,
    /// Slots with a healthy allocation of the current version.
    pub healthy: u32,
    /// Batch slots that have succeeded.
    pub complete: u32,
    /// Slots that have failed and get no further attempt.
    pub failed: u32,
    /// Slots for which no node has room.
    pub unplaced: u32,
    /// What holds the group back, in one word.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// What holds the group back, for people.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// While slots find no node: how many nodes each cause rules out.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub ruled_out: BTreeMap<String, u32>,
    /// While slots find no node: the one that comes nearest, and what it lacks.
    #[serde(skip_serializing_if = "is_default")]
    pub nearest_miss: String,
    /// While slots wait for room that batch work will free: what later jobs must leave to them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reservation: Option<Reservation>,
    /// Set while the count is one that came with a version. Going back to an earlier version takes it back too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rescale: Option<Rescale>,
    /// The slots of a service, where scaling down has left gaps between them.
    #[serde(skip_serializing_if = "IndexSet::is_empty")]
    pub slots: IndexSet,
    /// The outcomes of the current run. They outlive the allocations.
    pub history: SlotHistory,
    /// The failures of canaries.
    #[serde(skip_serializing_if = "is_default")]
    pub canary_history: SlotHistory,
}

/// Room for one allocation, on each of some nodes and in the quota of its namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Reservation {
    /// When the group began to wait.
    pub since: Time,
    /// The nodes on which room is kept as it becomes free.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
}

/// A change of a group's count that was part of a new version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Rescale {
    /// The version that changed the count.
    pub version: u32,
    /// The count before that version.
    pub from: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SlotHistory {
    /// Identifies the tasks and ports of this run. When they change, a new run begins.
    pub hash: String,
    /// The lowest serial of an allocation of this run.
    pub first_serial: u64,
    /// The slots that have succeeded, as ranges such as `0-4,7`. Thousands of ranges become `bits:` and a bitmap in
    /// base64, with slot 0 in the lowest bit of the first byte.
    #[serde(skip_serializing_if = "IndexSet::is_empty")]
    pub completed: IndexSet,
    /// The slots that get no further attempt.
    #[serde(skip_serializing_if = "IndexSet::is_empty")]
    pub exhausted: IndexSet,
    /// In place of `completed`, for a sysbatch job: the nodes, in the order of their success.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub completed_nodes: Vec<String>,
    /// In place of `exhausted`, for a system or sysbatch job.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub exhausted_nodes: Vec<String>,
    /// The slots that have failed and are being tried again, by rising index.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub retries: Vec<SlotRetry>,
    /// The cause of the latest failure.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub last_failure: String,
}

/// The failures of one slot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SlotRetry {
    /// The slot.
    pub index: u32,
    /// Failures of its tasks. They count against `reschedule.attempts`.
    pub attempts: u32,
    /// Failures that were not the tasks' doing. They only lengthen the delay.
    #[serde(skip_serializing_if = "is_default")]
    pub setbacks: u32,
    /// The serial of the last allocation counted.
    pub serial: u64,
    /// The node that the next attempt avoids, or in a system or sysbatch job the slot itself.
    pub node: String,
    /// When the next attempt may be placed.
    pub retry_at: Time,
    /// The main tasks that have succeeded all the same. The next attempt leaves them out.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub done_tasks: BTreeSet<String>,
}
