//! Jobs: what should run. A job has groups, a group has `count` slots, and each slot runs all of the group's tasks.

mod constraint;
mod driver;
mod hash;
mod policy;
mod rules;
mod status;
mod task;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::constraint::*;
pub use self::driver::*;
pub use self::hash::short_hash;
pub use self::policy::*;
pub use self::status::*;
pub use self::task::*;
use crate::resource::{Rules, constructor, is_default, resource};
use crate::{Cpu, Duration, Memory, Time};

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
    /// A `service` is kept running; a `batch` job runs each slot to completion once. It cannot be changed.
    #[serde(default, rename = "type")]
    pub job_type: JobType,
    /// Stops the job's allocations and keeps the job.
    #[serde(default)]
    pub stop: bool,
    /// `drover restart` sets it. A change replaces a service's allocations, and begins a new run of a batch job.
    /// Omitted, it stays as it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restarted_at: Option<Time>,
    /// What the labels of a node must satisfy, for every group.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub constraints: Vec<Constraint>,
    /// Sets of tasks that run together on one node.
    #[schemars(length(min = 1, max = 100))]
    pub groups: Vec<Group>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum JobType {
    #[default]
    Service,
    Batch,
}

/// Tasks that run together on one node, and share a folder and ports.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Group {
    /// Unique within the job.
    pub name: String,
    /// How many copies run. Omitted, it is 1 at first and then stays as it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 100_000))]
    pub count: Option<u32>,
    /// What the labels of a node must satisfy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub constraints: Vec<Constraint>,
    /// How long an allocation may take until its tasks run. Default 5m.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_deadline: Option<Duration>,
    /// Ports to reserve on the node. Tasks read each from `DROVER_PORT_<name>`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub ports: Vec<Port>,
    /// How a failed task is started again on the same node.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restart: RestartPolicy,
    /// How a failed allocation is replaced, on another node where there is one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reschedule: ReschedulePolicy,
    /// What happens when the outcome of an allocation cannot be known.
    #[serde(default, skip_serializing_if = "is_default")]
    pub disconnect: DisconnectPolicy,
    /// How a changed service replaces its allocations.
    #[serde(default, skip_serializing_if = "is_default")]
    pub update: UpdatePolicy,
    /// Only in an Allocation: its job's `restartedAt`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restarted_at: Option<Time>,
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

    /// What one allocation reserves.
    pub fn resources(&self) -> Resources {
        let tasks = || self.tasks.iter().map(|task| task.resources);
        Resources {
            cpu: Cpu(tasks().map(|task| task.cpu.0).sum()),
            memory: Memory(tasks().map(|task| task.memory.0).sum()),
        }
    }
}

impl JobSpec {
    /// The group as an allocation carries it: with the job's constraints, and the same for any count.
    pub fn template(&self, group: &Group) -> Group {
        Group {
            count: None,
            restarted_at: self.restarted_at,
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

/// A port on the node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Port {
    /// Unique within the group.
    pub name: String,
    /// Pins the port's number. Omitted, Drover picks one from 20000 to 31999.
    #[serde(rename = "static", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub fixed: Option<u16>,
    /// The port within a container to which it leads. Omitted, it is the same number.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub to: Option<u16>,
}
