//! What follows for an allocation when its node has run out of something. That is never the job's fault: a launch
//! that fails for it costs no attempt, and work that cannot start is given back, to be placed elsewhere.

use std::io;

use drover_schemas::{AllocationSpec, Duration, Time, reason};
use nix::errno::Errno;

use super::task::TaskMachine;
use super::{Ending, Failure, Machine, World, is_main};

/// Long enough for a burst to pass, and as long as a node has to acknowledge its work.
const GIVE_BACK_AFTER: Duration = drover_schemas::ACKNOWLEDGE_WITHIN;

/// What a start takes of a node, besides what the allocation has reserved.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Resource {
    Descriptors,
    Processes,
    Memory,
    Disk,
    Inodes,
}

impl Resource {
    /// What a call that opens, creates or forks has lacked, if that is why it failed.
    pub fn lacking_in(error: &io::Error) -> Option<Self> {
        match Errno::from_raw(error.raw_os_error()?) {
            Errno::EMFILE | Errno::ENFILE | Errno::ETOOMANYREFS => Some(Self::Descriptors),
            Errno::EAGAIN => Some(Self::Processes),
            Errno::ENOMEM | Errno::ENOBUFS => Some(Self::Memory),
            Errno::ENOSPC | Errno::EDQUOT => Some(Self::Disk),
            _ => None,
        }
    }

    /// Whether the agent cannot run a check or a probe without it.
    pub fn fails_checks(self) -> bool {
        matches!(self, Self::Descriptors | Self::Processes)
    }

    /// As the reason of the Node's condition.
    pub fn name(self) -> &'static str {
        match self {
            Self::Descriptors => "Descriptors",
            Self::Processes => "Processes",
            Self::Memory => "Memory",
            Self::Disk => "Disk",
            Self::Inodes => "Inodes",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Shortage {
    pub resource: Resource,
    /// It has no figure that changes while the shortage lasts, since each change is a write.
    pub message: String,
}

impl Shortage {
    /// `limit` says which limit has been reached.
    pub fn new(resource: Resource, limit: &str) -> Self {
        let what = match resource {
            Resource::Descriptors => "file descriptors",
            Resource::Processes => "processes and threads",
            Resource::Memory => "memory",
            Resource::Disk => "disk space",
            Resource::Inodes => "inodes",
        };
        Self { resource, message: format!("the node has run out of {what} ({limit})") }
    }
}

impl Failure {
    /// A start that fails during a shortage is put down to that.
    pub(super) fn or_shortage(self, world: World<'_>) -> Self {
        match world.shortage {
            Some(it) => Self::new(reason::NODE_EXHAUSTED, format!("{}; {}", it.message, self.message)),
            None => self,
        }
    }
}

impl Machine {
    /// Whether any of its tasks has run on this node.
    pub fn has_begun_work(&self) -> bool {
        self.tasks.iter().any(has_worked)
    }

    /// Batch work that is under way would be lost with the allocation, so that waits as long as any start may.
    pub(super) fn give_back_at(&self, spec: &AllocationSpec) -> Option<Time> {
        let since = self.tasks.iter().filter(|task| !task.is_over()).filter_map(|task| task.starved_since).min()?;
        let is_under_way = spec.job_type.is_finite() && !self.all(spec, is_main, |it| !has_worked(it));
        Some(since + if is_under_way { spec.group.start_deadline() } else { GIVE_BACK_AFTER })
    }

    pub(super) fn give_back_if_starved(&mut self, World { spec, now, shortage, .. }: World<'_>) {
        if let Some(shortage) = shortage.filter(|_| self.give_back_at(spec).is_some_and(|time| now >= time)) {
            self.end(Ending::Failed(Failure::new(reason::NODE_EXHAUSTED, &shortage.message)));
        }
    }
}

fn has_worked(task: &TaskMachine) -> bool {
    task.started || task.exit_code.is_some()
}
