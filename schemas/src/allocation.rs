//! Allocations: one slot of one group, placed on one node.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resource::{Rules, constructor, is_default, resource};
use crate::{DeliveryStatus, Duration, FieldPath, Grants, Group, JobType, Problem, Time, names};

/// How long an agent has to acknowledge an allocation before it is withdrawn.
pub const ACKNOWLEDGE_WITHIN: Duration = Duration::seconds(15);

/// How long a task keeps running, once it is to stop, while its Services still list it.
pub const LEAVE_WITHIN: Duration = Duration::seconds(5);
/// The same for a CSI plugin, while the volumes of allocations that are ending still need it.
pub const PLUGIN_LEAVES_WITHIN: Duration = Duration::minutes(2);

/// The values of `status.reason` that other components act on.
pub mod reason {
    pub const AWAITING_AGENT: &str = "AwaitingAgent";
    /// Acknowledged a moment ago. If the start takes longer, its step takes this reason's place.
    pub const STARTING: &str = "Starting";
    pub const NOT_ACKNOWLEDGED: &str = "NotAcknowledged";
    pub const NODE_LOST: &str = "NodeLost";
    pub const OUTCOME_UNKNOWN: &str = "OutcomeUnknown";
    pub const PORT_IN_USE: &str = "PortInUse";
    pub const STOPPED: &str = "Stopped";
    pub const CHECK_FAILING: &str = "CheckFailing";
    pub const RESTARTING: &str = "Restarting";
    /// Its templates or its checks restart its tasks again and again.
    pub const RESTART_LOOP: &str = "RestartLoop";
    /// Its agent may have been declared lost, and launches no batch task until a server says otherwise.
    pub const AWAITING_SERVER: &str = "AwaitingServer";
    /// Its node has run out of something that a start takes. As a failure, this costs no attempt.
    pub const NODE_EXHAUSTED: &str = "NodeExhausted";
}

resource! {
    /// One copy of a group's tasks, on one node. The controllers create it, and the node's agent reports on it.
    Allocation, "allocations", NamespaceResourceScope {
        /// What runs, and where.
        pub spec: AllocationSpec,
        /// What the agent has observed.
        #[serde(default)]
        pub status: AllocationStatus,
    }
}
constructor!(Allocation, AllocationSpec);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AllocationSpec<G = Group> {
    /// The node that runs it.
    pub node_name: String,
    /// The slot within the group, from 0. In a system or sysbatch job the node is the slot, and this is 0.
    pub index: u32,
    /// Orders the allocations of one slot. It only rises.
    pub serial: u64,
    /// Whether it should run. `Stop` is final.
    pub desired: Desired,
    /// It tries a version that has not been promoted, beside the holder of its slot.
    #[serde(default, skip_serializing_if = "is_default")]
    pub canary: bool,
    /// It runs beside the holder of its slot, and takes over once it is healthy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub surge: bool,
    /// It was stopped for a rollout or a drain. Its slot counts against the disruption budget until it is filled again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub displaced: bool,
    /// A job of higher priority needs its room.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preemption: Option<Preemption>,
    /// The controllers raise it to take back a `Lost` allocation that its agent still runs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub revivals: u32,
    /// Raising it restarts the running main tasks and sidecars where they are.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restart_requests: u32,
    /// The controllers raise it when the disruption budget lets the tasks restart that are `outdated`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub refreshes: u32,
    /// The type of its job.
    pub job_type: JobType,
    /// The version of the job that `group` comes from.
    pub job_version: u32,
    /// The number of each of the group's ports.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub ports: BTreeMap<String, u16>,
    /// The cores and devices that each task has to itself.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub grants: Grants,
    /// Those labels of its node that its group refers to, as they were when it was placed.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_labels: BTreeMap<String, String>,
    /// Main tasks that succeeded in an earlier allocation of this batch slot, and are not launched again.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub done_tasks: BTreeSet<String>,
    /// The group's spec, with the job's constraints.
    pub group: G,
}

impl<G> AllocationSpec<G> {
    pub fn with_group<H>(self, group: H) -> AllocationSpec<H> {
        AllocationSpec {
            node_name: self.node_name,
            index: self.index,
            serial: self.serial,
            desired: self.desired,
            canary: self.canary,
            surge: self.surge,
            displaced: self.displaced,
            preemption: self.preemption,
            revivals: self.revivals,
            restart_requests: self.restart_requests,
            refreshes: self.refreshes,
            job_type: self.job_type,
            job_version: self.job_version,
            ports: self.ports,
            grants: self.grants,
            node_labels: self.node_labels,
            done_tasks: self.done_tasks,
            group,
        }
    }

    /// Tells the slots of one group apart, whatever the type of the job.
    pub fn slot(&self) -> (u32, &str) {
        (self.index, if self.job_type.is_per_node() { &self.node_name } else { "" })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Preemption {
    /// The job that needs the room, as `NAMESPACE/NAME`.
    pub job: String,
    /// That job's priority. Until the room is free, the node takes nothing of a lower one.
    pub priority: u32,
    /// When the allocation is stopped even if its group's disruption budget is used up.
    pub deadline: Time,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Desired {
    #[default]
    Run,
    Stop,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct AllocationStatus {
    /// `Complete` and `Failed` are final, and so is `Lost` once `desired` is `Stop`. An allocation that was stopped is
    /// `Complete` and not `succeeded`.
    pub phase: AllocationPhase,
    /// The phase that its agent has reported since the controllers gave it up as lost or unacknowledged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub late_phase: Option<AllocationPhase>,
    /// What it waits for or why it ended, in one word.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// What it waits for or why it ended, for people.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// When the present wait ends, one way or the other.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Time>,
    /// Whether the agent has taken it on. Nothing is launched before.
    #[serde(skip_serializing_if = "is_default")]
    pub acknowledged: bool,
    /// True once its tasks have run and its checks passed for `minHealthyTime`, false if `healthyDeadline` came first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub healthy: Option<bool>,
    /// While `healthy` is false: the `healthyDeadline` that it has missed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub missed_deadline: Option<Duration>,
    /// Identifies the checks by which `healthy` was judged.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub checks_hash: String,
    /// The checks that have had a result since its tasks started.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<CheckStatus>,
    /// The services that it offers at present.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<InstanceStatus>,
    /// A task waits for its turn to restart, since its templates or its environment have changed.
    #[serde(skip_serializing_if = "is_default")]
    pub outdated: bool,
    /// While `outdated` tasks back off from a loop of restarts: when they may have their turn, by the node's clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restart_after: Option<Time>,
    /// How many of `spec.refreshes` its agent has acted on.
    #[serde(skip_serializing_if = "is_default")]
    pub refreshes: u32,
    /// The versions of the Secrets and ConfigMaps that its tasks have been given.
    #[serde(skip_serializing_if = "is_default")]
    pub delivery: DeliveryStatus,
    /// Whether the work of a batch allocation is done. It can still become true after the phase `Lost`.
    #[serde(skip_serializing_if = "is_default")]
    pub succeeded: bool,
    /// When it reached its final phase, by the server's clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Time>,
    /// The state of each task.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tasks: Vec<TaskStatus>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum AllocationPhase {
    #[default]
    Pending,
    Running,
    Complete,
    Failed,
    Lost,
}

impl AllocationPhase {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }
}

/// One service of an allocation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct InstanceStatus {
    /// The service's name.
    pub name: String,
    /// `ADDRESS:PORT`. The port of a service that has none is 0.
    pub endpoint: String,
    /// Whether all of that service's checks pass.
    pub healthy: bool,
    /// It was healthy until Drover restarted it in place, and its checks have yet to pass again.
    #[serde(skip_serializing_if = "is_default")]
    pub restarting: bool,
}

/// The state of one check.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CheckStatus {
    /// `SERVICE/CHECK`.
    pub name: String,
    /// Whether its last test passed.
    pub passing: bool,
    /// Since when that has been so, by the node's clock.
    pub since: Time,
    /// How the first of its failures in a row came about.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
}

/// The state of one task.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TaskStatus {
    /// The task's name.
    pub name: String,
    /// `Succeeded`, `Failed` and `Stopped` are final.
    pub state: TaskState,
    /// How often it has been started again.
    pub restarts: u32,
    /// The id of its main process, while that runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    /// How its last run ended: the exit code, or 128 plus the number of a signal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    /// Its latest events, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<TaskEvent>,
    /// The end of its output, if it failed the allocation. It outlasts the node and its logs.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub last_output: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum TaskState {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    Stopped,
}

/// Something that happened to a task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TaskEvent {
    /// When, by the node's clock.
    pub time: Time,
    /// What, in one word.
    #[serde(rename = "type")]
    pub kind: String,
    /// What, for people.
    pub message: String,
}

impl Allocation {
    pub fn job_name(&self) -> &str {
        names::label(&self.metadata, names::JOB_LABEL)
    }

    /// False once anything at all has asked it to end.
    pub fn should_run(&self) -> bool {
        self.spec.desired == Desired::Run && self.metadata.deletion_timestamp.is_none() && !self.status.phase.is_final()
    }

    fn revive(&mut self, now: Time, problems: &mut Vec<Problem>) {
        let is_wanted = self.status.phase == AllocationPhase::Lost && self.spec.desired == Desired::Run;
        let Some(phase) = self.status.late_phase.filter(|phase| is_wanted && !phase.is_final()) else {
            return problems
                .push(FieldPath::of("spec.revivals").problem("it is not lost, or its agent does not run it"));
        };
        let (reason, message, late_phase, finished_at) = Default::default();
        self.status = AllocationStatus { phase, reason, message, late_phase, finished_at, ..self.status.clone() };
        // What it waits for was not kept while it was lost. Its agent says so again when it sees this.
        if phase == AllocationPhase::Pending {
            self.status.await_agent(format!("waiting for node {} to report on it", self.spec.node_name), now);
        }
    }
}

impl Rules for Allocation {
    fn admit(&mut self, stored: Option<&Self>, now: Time, problems: &mut Vec<Problem>) {
        if stored.is_none_or(|stored| stored.spec.group != self.spec.group) {
            self.spec.group.check(self.spec.job_type, &FieldPath::of("spec.group"), problems);
        }
        let Some(stored) = stored else {
            self.status = AllocationStatus::of_new(&self.spec.node_name, now);
            return;
        };
        check_spec_change(&stored.spec, &self.spec, problems);
        if self.spec.revivals > stored.spec.revivals {
            return self.revive(now, problems);
        }
        self.status.keep_what_is_final(&stored.status, now);
    }
}

fn check_spec_change(old: &AllocationSpec, new: &AllocationSpec, problems: &mut Vec<Problem>) {
    let forbidden = [
        ("nodeName", old.node_name != new.node_name),
        ("index", old.index != new.index),
        ("serial", old.serial != new.serial),
        ("jobType", old.job_type != new.job_type),
        ("ports", old.ports != new.ports),
        ("grants", old.grants != new.grants),
        ("nodeLabels", old.node_labels != new.node_labels),
        ("doneTasks", old.done_tasks != new.done_tasks),
        ("desired", old.desired == Desired::Stop && new.desired == Desired::Run),
        ("group", old.group != new.group && old.group.process_hash() != new.group.process_hash()),
    ];
    for (field, _) in forbidden.into_iter().filter(|(_, changed)| *changed) {
        problems.push(FieldPath::of("spec").field(field).problem("this change needs a new allocation"));
    }
}

impl AllocationStatus {
    /// Whether the controllers ended it, and not its agent.
    pub fn was_given_up(&self) -> bool {
        self.phase == AllocationPhase::Lost || (self.phase.is_final() && self.reason == reason::NOT_ACKNOWLEDGED)
    }

    pub(crate) fn of_new(node: &str, now: Time) -> Self {
        let mut status = Self::default();
        status.await_agent(format!("waiting for node {node} to acknowledge it"), now);
        status
    }

    fn await_agent(&mut self, message: String, now: Time) {
        (self.reason, self.message) = (reason::AWAITING_AGENT.into(), message);
        self.deadline = Some(now + ACKNOWLEDGE_WITHIN);
    }

    /// A late report adds the tasks' true outcome, but cannot take back an ending.
    pub(crate) fn keep_what_is_final(&mut self, stored: &Self, now: Time) {
        self.acknowledged |= stored.acknowledged;
        self.succeeded |= stored.succeeded;
        let is_late = stored.was_given_up() && !self.was_given_up();
        let has_ended = stored.late_phase.is_some_and(AllocationPhase::is_final);
        self.late_phase = if is_late && !has_ended { Some(self.phase) } else { stored.late_phase };
        if stored.phase.is_final() {
            // A report that timed out can land after the last one. The slot's next attempt is told what has succeeded.
            let is_overtaken = !self.phase.is_final() && (has_ended || !stored.was_given_up());
            for (task, earlier) in self.tasks.iter_mut().zip(&stored.tasks) {
                if is_overtaken || (earlier.state == TaskState::Succeeded && task.state != earlier.state) {
                    task.clone_from(earlier);
                }
            }
            self.phase = stored.phase;
            self.reason.clone_from(&stored.reason);
            self.message.clone_from(&stored.message);
            // An agent that has removed the logs since would report none.
            for (task, earlier) in
                self.tasks.iter_mut().zip(&stored.tasks).filter(|(task, _)| task.last_output.is_empty())
            {
                task.last_output.clone_from(&earlier.last_output);
            }
        }
        self.finished_at = self.phase.is_final().then(|| stored.finished_at.unwrap_or(now));
        if self.phase.is_final() {
            self.deadline = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_that_was_overtaken_takes_back_no_tasks_success() {
        use AllocationPhase::{Failed, Lost, Pending, Running};
        let status = |phase, states: [TaskState; 2]| {
            let tasks = states.map(|state| TaskStatus { state, ..TaskStatus::default() }).into();
            AllocationStatus { phase, tasks, ..AllocationStatus::default() }
        };
        let (ended, going) = ([TaskState::Failed, TaskState::Succeeded], [TaskState::Running, TaskState::Succeeded]);
        for (stored, mut report, expected) in [
            (status(Failed, ended), status(Pending, [TaskState::Pending; 2]), ended),
            (status(Lost, going), status(Running, [TaskState::Running; 2]), going),
            (status(Lost, going), status(Failed, ended), ended),
        ] {
            report.keep_what_is_final(&stored, Time::default());
            assert_eq!(Vec::from_iter(report.tasks.iter().map(|task| task.state)), expected);
        }
    }
}
