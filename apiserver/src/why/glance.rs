//! The few fields of an allocation that say whether it is worth reading whole, since a job may have thousands.

use drover_schemas::{Desired, Preemption};
use serde::Deserialize;

use crate::cache::Object;

#[derive(Deserialize)]
pub(super) struct Glance {
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Deserialize)]
struct Spec {
    desired: Desired,
    preemption: Option<Preemption>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    reason: String,
    healthy: Option<bool>,
    outdated: bool,
    delivery: Delivery,
    tasks: Vec<Task>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Delivery {
    failed: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Task {
    restarts: u32,
    events: Vec<Event>,
}

#[derive(Deserialize)]
struct Event {
    #[serde(rename = "type")]
    kind: String,
}

impl Glance {
    pub(super) fn at(allocation: &Object) -> Option<Self> {
        serde_json::from_slice(&allocation.stored()).ok()
    }

    /// For a live allocation, given whether its job is one that comes to an end.
    pub(super) fn may_be_unwell(&self, is_finite: bool) -> bool {
        let Self { spec, status } = self;
        !status.reason.is_empty()
            || spec.desired == Desired::Stop
            || spec.preemption.is_some()
            || status.outdated
            || !status.delivery.failed.is_empty()
            || if is_finite { status.tasks.iter().any(|task| task.restarts > 0) } else { status.healthy != Some(true) }
    }

    pub(super) fn has_event(&self, kind: &str) -> bool {
        self.status.tasks.iter().flat_map(|task| &task.events).any(|event| event.kind == kind)
    }
}

#[cfg(test)]
mod tests {
    use drover_schemas::{Allocation, AllocationSpec, ObjectMeta, TaskEvent, TaskStatus, Time};

    use super::*;

    fn glance_after(change: fn(&mut Allocation)) -> Glance {
        let mut allocation = Allocation::new(ObjectMeta::default(), AllocationSpec::default());
        (allocation.spec.desired, allocation.status.healthy) = (Desired::Run, Some(true));
        allocation.status.tasks.push(TaskStatus::default());
        change(&mut allocation);
        serde_json::from_slice(&serde_json::to_vec(&allocation).unwrap()).unwrap()
    }

    #[test]
    fn each_sign_of_trouble_is_read_from_a_whole_allocation() {
        let signs = |change: fn(&mut Allocation)| [false, true].map(|it| glance_after(change).may_be_unwell(it));
        assert_eq!(signs(|_| {}), [false, false]);
        assert_eq!(signs(|it| it.status.reason = "Restarting".into()), [true, true]);
        assert_eq!(signs(|it| it.spec.desired = Desired::Stop), [true, true]);
        assert_eq!(signs(|it| it.status.outdated = true), [true, true]);
        assert_eq!(signs(|it| it.status.delivery.failed = ["secret/key".to_owned()].into()), [true, true]);
        assert_eq!(signs(|it| it.status.healthy = None), [true, false]);
        assert_eq!(signs(|it| it.status.tasks[0].restarts = 1), [false, true]);
    }

    #[test]
    fn an_event_is_known_by_its_kind_and_not_by_its_message() {
        let glance = glance_after(|it| {
            let event = TaskEvent { time: Time::default(), kind: "Exited".into(), message: "Throttled".into() };
            it.status.tasks[0].events.push(event);
        });
        assert!(glance.has_event("Exited") && !glance.has_event("Throttled"));
    }
}
