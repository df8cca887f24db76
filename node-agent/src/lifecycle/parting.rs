//! Keeps a task from being signalled while others still count on it: the clients of its services, or the volumes of
//! its plugin.

use drover_schemas::{AllocationSpec, InstanceStatus, LEAVE_WITHIN, PLUGIN_LEAVES_WITHIN, Task, Time};
use serde::{Deserialize, Serialize};

use super::task::StopCause;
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

    fn is_steady(&self, spec: &AllocationSpec) -> bool {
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

    pub(super) fn follow_parting(&mut self, World { spec, now, .. }: World<'_>) {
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
        for task in spec.group.tasks.iter().filter(|task| !task.is_finite(spec.job_type)) {
            let is_held = self.held_until(task).is_some_and(|until| now < until);
            self.tasks.iter_mut().filter(|it| it.name == task.name).for_each(|it| it.hold(is_held));
        }
    }

    pub(super) fn held_until(&self, task: &Task) -> Option<Time> {
        let cause = self.tasks.iter().find(|it| it.name == task.name)?.stopping();
        let is_orderly = cause == Some(StopCause::Restart) || matches!(self.ending, Some(Ending::Stopped { .. }));
        match self.parting {
            Parting::Leaving { until } => Some(until),
            Parting::Left { at } if is_orderly => Some(at + task.shutdown_delay?),
            _ => None,
        }
    }
}
