//! The one path from the decision to end a run to its signal, whatever the cause.
//!
//! The allocation leaves its Services, and a plugin outlasts its volumes. Then the task's `shutdownDelay` passes, and
//! the tasks that stop before it are seen gone. Only a kill skips these.

use drover_schemas::{AllocationSpec, InstanceStatus, LEAVE_WITHIN, PLUGIN_LEAVES_WITHIN, Task, Time};
use serde::{Deserialize, Serialize};

use super::task::TaskMachine;
use super::{Ending, Machine, World};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Parting {
    #[default]
    Free,
    CountedOn,
    Leaving {
        until: Time,
    },
    /// A task's `shutdownDelay` counts from here.
    Left {
        at: Time,
    },
}

impl Machine {
    /// Whether it waits for [`super::Input::Parted`].
    pub fn is_leaving(&self) -> bool {
        matches!(self.parting, Parting::Leaving { .. })
    }

    pub(super) fn is_steady(&self, spec: &AllocationSpec) -> bool {
        self.ending.is_none() && self.all(spec, |it| !it.is_finite(spec.job_type), |it| it.steady_run().is_some())
    }

    /// Its services whose checks all have a result. The runner knows their endpoints.
    pub(super) fn instances(&self, spec: &AllocationSpec) -> Vec<InstanceStatus> {
        let services = spec.group.services.iter().filter(|_| self.is_steady(spec));
        let instances = services.filter_map(|service| {
            let own = || self.checks.results.iter().filter(|it| it.name.split('/').next() == Some(&service.name));
            (own().count() == service.checks.len()).then(|| InstanceStatus {
                name: service.name.clone(),
                healthy: own().all(|check| check.passing),
                ..InstanceStatus::default()
            })
        });
        instances.collect()
    }

    /// Releases the orders to stop that need be held no longer.
    pub(super) fn follow_parting(&mut self, world: World<'_>) {
        let World { spec, now, .. } = world;
        self.follow_listing(world);
        for task in &spec.group.tasks {
            let Some(at) = self.tasks.iter().position(|it| it.name == task.name && it.is_held) else { continue };
            let machine = &self.tasks[at];
            let waits = self.held_until(machine, task).is_some_and(|until| now < until) || self.is_needed(task, spec);
            if self.killing || !machine.may_be_at_work() || !waits {
                self.tasks[at].release(now);
            }
        }
    }

    fn follow_listing(&mut self, World { spec, now, .. }: World<'_>) {
        let is_plugin = spec.group.plugins().next().is_some();
        if !is_plugin && spec.group.services.is_empty() && self.parting == Parting::Free {
            return;
        }
        let is_stopping = self.ending.is_some() || self.tasks.iter().any(|task| task.stopping().is_some());
        self.parting = match self.parting {
            _ if self.killing || self.is_over() => Parting::Free,
            _ if !self.instances(spec).is_empty() || (is_plugin && self.is_steady(spec)) => Parting::CountedOn,
            Parting::CountedOn if is_stopping => {
                Parting::Leaving { until: now + if is_plugin { PLUGIN_LEAVES_WITHIN } else { LEAVE_WITHIN } }
            }
            Parting::CountedOn => Parting::Free,
            Parting::Leaving { until } if now >= until => Parting::Left { at: now },
            same => same,
        };
    }

    /// When the task has left its Services and its `shutdownDelay` is over. `None` unless its order is held.
    pub(super) fn held_until(&self, machine: &TaskMachine, task: &Task) -> Option<Time> {
        let asked = machine.is_held.then_some(machine.stop_since.unwrap_or_default())?;
        let asked = if let Some(Ending::Stopped { since, .. }) = self.ending { asked.min(since) } else { asked };
        let delay = task.shutdown_delay.unwrap_or_default();
        Some(match self.parting {
            Parting::Leaving { until } => until,
            Parting::Left { at } => asked.max(at) + delay,
            Parting::Free | Parting::CountedOn => asked + delay,
        })
    }
}
