//! What a running task does not get: CPU beyond its hard limit, a limit that its node cannot enforce, or its newest image.
//!
//! None of these keeps a job from being well, so they only add findings to a verdict.

use drover_schemas::why::Verdict::Well;
use drover_schemas::{Allocation, Kind, TaskEvent, TaskState, TaskStatus};

use super::glance::Glance;
use super::{Inquiry, Lead, MOST_READ, is_live, name_of};

const WARNINGS: [&str; 2] = [TaskEvent::DRIVER_WARNING, TaskEvent::PULL_FAILED];

impl Inquiry<'_> {
    /// One finding of each reason, for a job or an allocation.
    pub(super) fn limits(&self, kind: &Kind, namespace: &str, name: &str) -> Vec<Lead> {
        let allocations = match kind.name {
            "Job" => self.with_such_events(namespace, name),
            "Allocation" => Vec::from_iter(self.cache.typed(namespace, name)),
            _ => Vec::new(),
        };
        let mut leads: Vec<Lead> = Vec::new();
        for allocation in allocations.iter().filter(|it| !it.status.phase.is_final()) {
            for task in allocation.status.tasks.iter().filter(|task| task.state == TaskState::Running) {
                leads.extend(self.limits_of(allocation, task));
            }
        }
        leads.sort_by(|a, b| a.finding.reason.cmp(&b.finding.reason));
        leads.dedup_by(|a, b| a.finding.reason == b.finding.reason);
        leads
    }

    fn with_such_events(&self, namespace: &str, job: &str) -> Vec<Allocation> {
        let has_one = |it: Glance| WARNINGS.iter().chain([&TaskEvent::THROTTLED]).any(|kind| it.has_event(kind));
        let all = self.allocations_of(namespace, job);
        let live = all.iter().filter(|it| is_live(it) && Glance::at(it).is_some_and(has_one));
        live.take(MOST_READ).filter_map(|it| it.parse().ok()).collect()
    }

    fn limits_of(&self, allocation: &Allocation, task: &TaskStatus) -> Vec<Lead> {
        let about = format!("allocation/{}", name_of(&allocation.metadata));
        let lead = |event: &TaskEvent| {
            let text = format!("task {}, {}: {}", task.name, self.when(event.time), event.message);
            Lead::new(Well, &event.kind, &about, text)
        };
        let group = &allocation.spec.group;
        let advice =
            group.tasks.iter().find(|it| it.name == task.name).map(|it| match group.task_as_run(it).cpu_limit() {
                Some(limit) => format!("Raise the task's resources.cpu from {limit}, or remove its cpuHardLimit."),
                None => "The task has this limit from an earlier release. Restart it on an upgraded node.".into(),
            });
        let throttled = TaskEvent::throttling(&task.events).map(|event| lead(event).advise(advice));
        let warnings = TaskEvent::of_latest_run(&task.events).filter(|event| WARNINGS.contains(&&*event.kind));
        throttled.into_iter().chain(warnings.map(lead)).collect()
    }
}
