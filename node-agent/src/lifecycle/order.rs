//! The order of a group's tasks. Prestart tasks start before the main tasks, and those before poststart tasks. The leader
//! stops first, then the other tasks, then the sidecars. A restart keeps both orders.

use drover_schemas::{AllocationSpec, Hook, Task};

use super::task::{Phase, StopCause, TaskMachine};
use super::{Ending, Machine, is_main};

pub(super) fn is_poststop(task: &Task) -> bool {
    task.hook() == Some(Hook::Poststop)
}

/// Whether it has to end before the main tasks start.
pub(super) fn is_init(task: &Task) -> bool {
    task.hook() == Some(Hook::Prestart) && !task.is_sidecar()
}

/// The lower stops first.
fn rank(task: &Task) -> (bool, bool) {
    (task.is_sidecar(), !task.leader)
}

impl Machine {
    /// Whether the tasks that come before it are where they have to be for a run of it to begin.
    pub(super) fn is_in_turn(&self, task: &Task, spec: &AllocationSpec) -> bool {
        let is_prestart = |task: &Task| task.hook() == Some(Hook::Prestart);
        // All that restarts together is gone before any of it starts again.
        let is_clear = || {
            let is_in_the_way = |(machine, other): (&TaskMachine, &Task)| {
                machine.stopping().is_some_and(|cause| cause.is_restart() || other.is_sidecar())
            };
            self.ending.is_some() || !self.pairs(spec).any(is_in_the_way)
        };
        match task.hook() {
            // A task that is stopping may still need its sidecar, unless it has ended with an earlier boot.
            Some(Hook::Prestart) if task.is_sidecar() => {
                self.tasks.iter().all(|it| it.stopping() != Some(StopCause::Boot))
            }
            Some(Hook::Prestart) => is_clear(),
            None => {
                self.all(spec, |it| is_prestart(it) && it.is_sidecar(), TaskMachine::has_started)
                    && self.all(spec, is_init, TaskMachine::is_over)
                    && is_clear()
            }
            Some(Hook::Poststart) => self.all(spec, is_main, TaskMachine::has_started) && is_clear(),
            Some(Hook::Poststop) => {
                self.ending.is_some() && self.all(spec, |it| !is_poststop(it), TaskMachine::is_over)
            }
        }
    }

    pub(super) fn is_about_to_launch(&self, spec: &AllocationSpec) -> bool {
        self.pairs(spec).any(|(machine, task)| match machine.phase {
            Phase::Waiting => self.is_in_turn(task, spec),
            Phase::BackingOff { .. } => true,
            _ => false,
        })
    }

    /// Whether the allocation's end is the task's end. Poststop tasks follow if anything has run.
    pub(super) fn must_stop(&self, task: &Task, spec: &AllocationSpec) -> bool {
        let Some(ending) = &self.ending else { return false };
        match task.hook() {
            _ if self.killing => true,
            Some(Hook::Poststop) => {
                self.tasks.iter().any(|own| own.name == task.name && !own.has_run())
                    && !(self.prepared && self.tasks.iter().any(TaskMachine::has_run))
            }
            // A main task that ends quickly does not cheat a poststart task of its run.
            Some(Hook::Poststart) if *ending == Ending::Finished && !task.is_sidecar() && !self.is_unwanted => {
                !(self.prepared && self.is_in_turn(task, spec))
            }
            _ => true,
        }
    }

    /// Whether a task that stops before this one is on its way out, and has yet to be gone.
    pub(super) fn is_needed(&self, task: &Task, spec: &AllocationSpec) -> bool {
        let is_going = |it: &TaskMachine| it.stopping().is_some() || (self.ending.is_some() && !it.is_over());
        !self.all(spec, |other| rank(other) < rank(task) && !is_poststop(other), |it| !is_going(it))
    }
}
