//! Jobs: what should run. A job has groups, a group has `count` slots, and each slot runs all of the group's tasks.

mod admission;
mod artifact;
mod check;
mod constraint;
mod container;
mod dispatch;
mod driver;
mod env;
mod hash;
mod level;
mod network;
mod periodic;
mod policy;
mod preference;
mod reach;
mod resources;
mod revert;
mod rules;
mod service;
mod status;
mod storage;
mod task;
mod template;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::admission::LONGEST_LAUNCHER_NAME;
pub use self::artifact::*;
pub use self::check::*;
pub use self::constraint::*;
pub use self::container::*;
pub use self::dispatch::*;
pub use self::driver::*;
pub use self::env::*;
pub use self::hash::short_hash;
pub use self::level::SPEC_LEVEL;
pub use self::network::*;
pub use self::periodic::*;
pub use self::policy::*;
pub use self::preference::*;
pub use self::resources::*;
pub use self::rules::SHORTEST_CUT_OFF;
pub use self::service::*;
pub use self::status::*;
pub use self::storage::*;
pub use self::task::*;
pub use self::template::*;
use crate::names::{ANY_POOL, DEFAULT_POOL};
use crate::resource::{Rules, constructor, is_default, resource};
use crate::{Duration, Text, Time};

resource! {
    /// Work that Drover keeps running, or runs to completion.
    Job, "jobs", NamespaceResourceScope {
        /// What should run.
        pub spec: JobSpec,
        /// What the controllers have observed.
        #[serde(default)]
        pub status: JobStatus,
    }
}
constructor!(Job, JobSpec);

resource! {
    /// One version of a job's spec. The controllers make one for each change other than of `count` or `stop`.
    JobVersion, "jobversions", NamespaceResourceScope {
        /// The version's number and content.
        pub spec: JobVersionSpec,
    }
}
constructor!(JobVersion, JobVersionSpec);

impl Rules for JobVersion {
    fn admit(&mut self, stored: Option<&Self>, _: crate::Time, problems: &mut Vec<crate::Problem>) {
        if stored.is_some_and(|stored| stored.spec != self.spec) {
            problems.push(crate::FieldPath::of("spec").problem("a job version cannot be changed"));
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobVersionSpec {
    /// The version's number, from 1.
    pub version: u32,
    /// The job's spec, without its counts.
    pub job: JobSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct JobSpec {
    /// A `service` is kept running, and a `batch` job runs each slot to completion once. `system` and `sysbatch` do the
    /// same with one slot on every node that qualifies. It cannot be changed.
    #[serde(default, rename = "type")]
    pub job_type: JobType,
    /// A job of higher priority is placed first. Default 50.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 100))]
    pub priority: Option<u32>,
    /// Lets it take the room of jobs of lower priority when no node has enough.
    #[serde(default, skip_serializing_if = "is_default")]
    pub preempt: bool,
    /// Stops the job's allocations and keeps the job.
    #[serde(default)]
    pub stop: bool,
    /// `drover restart` sets it. A change replaces a service's allocations, and begins a new run of a batch job.
    /// Omitted, it stays as it is. `1970-01-01T00:00:00Z` removes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restarted_at: Option<Time>,
    /// `nomad` gives its tasks Nomad's variables and folders too, and `${attr.NAME}`, `${node.NAME}` and `${meta.NAME}`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compatibility: Option<Compatibility>,
    /// Tasks read each entry from `DROVER_META_<key>`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub meta: BTreeMap<String, Text>,
    /// It runs only on the nodes of this `--node-pool`, or with `all` on any. Default: on those that are in none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_pool: Option<String>,
    /// What the labels of a node must satisfy, for every group.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub constraints: Vec<Constraint>,
    /// The nodes that every group would rather have or avoid.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 50))]
    pub affinities: Vec<Affinity>,
    /// The labels over whose values each group is distributed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 10))]
    pub spreads: Vec<Spread>,
    /// No two of its allocations share a node, whatever their groups.
    #[serde(default, skip_serializing_if = "is_default")]
    pub distinct_hosts: bool,
    /// Bounds how many of its allocations share a label's value, whatever their groups.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 10))]
    pub distinct_properties: Vec<DistinctProperty>,
    /// Jobs of its namespace that must be complete, or ready if they keep running, before this one starts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub after: Vec<String>,
    /// Makes a batch or sysbatch job launch a copy of itself on a schedule, and run nothing itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub periodic: Option<Periodic>,
    /// Makes a batch or sysbatch job launch a copy of itself for each `drover dispatch`, and run nothing itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parameterized: Option<Parameterized>,
    /// In a job that was dispatched: what it was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dispatch: Option<Dispatch>,
    /// Sets of tasks that run together on one node.
    #[schemars(length(min = 1, max = 100))]
    pub groups: Vec<Group>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Compatibility {
    Nomad,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum JobType {
    #[default]
    Service,
    Batch,
    System,
    Sysbatch,
}

impl JobType {
    /// Whether its slots run to completion. Otherwise they are kept running, and its versions are rolled out.
    pub fn is_finite(self) -> bool {
        matches!(self, Self::Batch | Self::Sysbatch)
    }

    /// Whether its slots are the nodes that qualify. Otherwise `count` says how many there are.
    pub fn is_per_node(self) -> bool {
        matches!(self, Self::System | Self::Sysbatch)
    }
}

/// Tasks that run together on one node, and share a folder and ports.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Group {
    /// Unique within the job.
    pub name: String,
    /// How many copies run. Omitted, it is 1 at first and then stays as it is. System and sysbatch jobs have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 100_000))]
    pub count: Option<u32>,
    /// For a batch or sysbatch job: how many of its slots may run at once. Default: all.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub parallelism: Option<u32>,
    /// What the labels of a node must satisfy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub constraints: Vec<Constraint>,
    /// The nodes that it would rather have or avoid.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub affinities: Vec<Affinity>,
    /// The labels over whose values it is distributed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 20))]
    pub spreads: Vec<Spread>,
    /// No two of its allocations share a node.
    #[serde(default, skip_serializing_if = "is_default")]
    pub distinct_hosts: bool,
    /// Bounds how many of its allocations share a label's value.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 20))]
    pub distinct_properties: Vec<DistinctProperty>,
    /// Among nodes that are otherwise as good, `binpack` takes the fullest and `spread` the emptiest. Default `binpack`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scheduler_algorithm: SchedulerAlgorithm,
    /// How long an allocation may take until its tasks run. Default 5m.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_deadline: Option<Duration>,
    /// Adds to the job's `meta`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub meta: BTreeMap<String, Text>,
    /// A network that its tasks share, and its ports lead into. Omitted, they use the node's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<Network>,
    /// Ports to reserve on the node. Tasks read each from `DROVER_PORT_<name>`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub ports: Vec<Port>,
    /// What it offers, with the checks that decide whether an allocation is healthy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 20))]
    pub services: Vec<GroupService>,
    /// The volumes that its tasks may mount. It runs only on nodes that can have them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 20))]
    pub volumes: Vec<VolumeRequest>,
    /// What becomes of an allocation's own folders when it is replaced.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ephemeral_disk: EphemeralDisk,
    /// How a failed task is started again on the same node.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restart: RestartPolicy,
    /// How a failed allocation is replaced, on another node where there is one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reschedule: ReschedulePolicy,
    /// What happens when the outcome of an allocation cannot be known.
    #[serde(default, skip_serializing_if = "is_default")]
    pub disconnect: DisconnectPolicy,
    /// How a service or system job replaces its allocations, for a new version or for any other cause.
    #[serde(default, skip_serializing_if = "is_default")]
    pub update: UpdatePolicy,
    /// Only in an Allocation: its job's `restartedAt`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restarted_at: Option<Time>,
    /// Only in an Allocation: its job's `dispatch`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dispatch: Option<Dispatch>,
    /// Only in an Allocation: its job's `compatibility`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compatibility: Option<Compatibility>,
    /// Only in an Allocation: its job's `nodePool`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_pool: Option<String>,
    /// The processes of one allocation.
    #[schemars(length(min = 1, max = 100))]
    pub tasks: Vec<Task>,
}

impl Group {
    pub fn count(&self) -> u32 {
        self.count.unwrap_or(1)
    }

    pub fn start_deadline(&self) -> Duration {
        self.start_deadline.unwrap_or(Duration::minutes(5))
    }

    pub fn is_like_nomad(&self) -> bool {
        self.compatibility == Some(Compatibility::Nomad)
    }

    /// `pool` is that of a node, if it is in one.
    pub fn may_run_in(&self, pool: Option<&str>) -> bool {
        let wanted = self.node_pool.as_deref().unwrap_or(DEFAULT_POOL);
        wanted == ANY_POOL || wanted == pool.unwrap_or(DEFAULT_POOL)
    }
}

impl JobSpec {
    pub const USUAL_PRIORITY: u32 = 50;

    pub fn priority(&self) -> u32 {
        self.priority.unwrap_or(Self::USUAL_PRIORITY)
    }

    /// Whether it launches other jobs, and has no allocations of its own.
    pub fn is_launcher(&self) -> bool {
        self.periodic.is_some() || self.parameterized.is_some()
    }

    /// The condition that a job waits for which names this one in `after`.
    pub fn awaited_condition(&self) -> &'static str {
        if self.job_type.is_finite() && !self.is_launcher() {
            crate::Condition::COMPLETE
        } else {
            crate::Condition::READY
        }
    }

    /// The spec of a job that it launches.
    pub fn launched(&self) -> Self {
        Self { periodic: None, parameterized: None, restarted_at: None, ..self.clone() }
    }

    /// The group as an allocation carries it: with what the job says for all groups, and the same for any count.
    pub fn template(&self, group: &Group) -> Group {
        Group {
            count: None,
            parallelism: None,
            restarted_at: self.restarted_at,
            dispatch: self.dispatch.clone(),
            compatibility: self.compatibility,
            node_pool: self.node_pool.clone(),
            meta: self.meta.clone().into_iter().chain(group.meta.clone()).collect(),
            distinct_hosts: self.distinct_hosts || group.distinct_hosts,
            distinct_properties: [&self.distinct_properties[..], &group.distinct_properties].concat(),
            affinities: [&self.affinities[..], &group.affinities].concat(),
            spreads: [&self.spreads[..], &group.spreads].concat(),
            constraints: [&self.constraints[..], &group.constraints].concat(),
            ..group.clone()
        }
    }

    /// The spec without what scaling and stopping change: the content of a job version.
    pub fn versioned(&self) -> Self {
        let groups = self.groups.iter().map(|group| Group { count: None, ..group.clone() }).collect();
        Self { stop: false, groups, ..self.clone() }
    }
}
