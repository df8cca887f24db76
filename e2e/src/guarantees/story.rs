//! A chronicle for people: a line for each thing that happened, in the order of time.

use super::chronicle::name;
use super::{Chronicle, Object};

impl Chronicle {
    pub fn story(&self) -> String {
        let changes = self.changes.iter().map(|change| {
            (change.at, format!("{}{}", describe(&change.object), if change.exists { "" } else { " DELETED" }))
        });
        let faults = self.faults.iter().flat_map(|it| {
            [(it.from, "begins"), (it.until, "ends")]
                .map(|(at, what)| (at, format!("FAULT {:?} {:?} {what}", it.kind, it.members)))
        });
        let runs = self.runs.iter().flat_map(|it| {
            [
                (it.began, format!("RUN {}/{} began on {} {}", it.allocation, it.task, it.node, it.read)),
                (it.until, format!("RUN {}/{} {:?}", it.allocation, it.task, it.end)),
            ]
        });
        let mut lines: Vec<(u64, String)> = changes.chain(faults).chain(runs).collect();
        lines.sort_by_key(|(at, _)| *at);
        let start = lines.first().map_or(0, |(at, _)| *at);
        lines.into_iter().map(|(at, line)| format!("{:8.3} {line}\n", (at - start) as f64 / 1000.0)).collect()
    }
}

fn describe(object: &Object) -> String {
    match object {
        Object::Job(job) => {
            let groups = job
                .status
                .groups
                .iter()
                .map(|it| format!(" {}/{} {} {}", it.healthy + it.complete, it.desired, it.reason, it.message));
            let (name, generation) =
                (job.metadata.name.as_deref().unwrap_or_default(), job.metadata.generation.unwrap_or(0));
            format!("job {name} generation {generation} {:?}{}", job.status.phase, groups.collect::<String>())
        }
        Object::Node(node) => {
            let holding: Vec<&str> =
                node.status.conditions.0.iter().filter(|it| it.holds()).map(|it| &*it.kind).collect();
            format!(
                "node {} {holding:?}{}",
                node.metadata.name.as_deref().unwrap_or_default(),
                node.spec.drain.as_ref().map_or("", |_| " draining")
            )
        }
        Object::Secret(it) => format!("secret {}", it.metadata.name.as_deref().unwrap_or_default()),
        Object::Service(it) => {
            let listed: Vec<_> = it.spec.instances().map(|it| (it.endpoint, it.is_healthy)).collect();
            format!("service {} {listed:?}", it.metadata.name.as_deref().unwrap_or_default())
        }
        Object::Volume(it) => {
            let claims: Vec<_> = it.status.claims.iter().map(|claim| (&claim.allocation, claim.released)).collect();
            let name = it.metadata.name.as_deref().unwrap_or_default();
            format!("volume {name} on {} {claims:?} {}", it.status.node_name, it.status.failure)
        }
        Object::Allocation(it) => {
            let (spec, status) = (&it.spec, &it.status);
            let marks = [
                (spec.canary, " canary"),
                (spec.surge, " surge"),
                (it.metadata.deletion_timestamp.is_some(), " deleting"),
                (it.metadata.finalizers.is_none(), " released"),
                (status.acknowledged, " acknowledged"),
                (status.healthy == Some(true), " healthy"),
                (status.succeeded, " succeeded"),
                (status.outdated, " outdated"),
                (spec.refreshes > status.refreshes, " refreshing"),
            ];
            let marks: String = marks.iter().filter(|(holds, _)| *holds).map(|(_, mark)| *mark).collect();
            let tasks: String = status.tasks.iter().map(|task| format!(" {}:{:?}", task.name, task.state)).collect();
            let late = status.late_phase.map(|phase| format!("/{phase:?}")).unwrap_or_default();
            format!(
                "{} v{} on {} {:?} {:?}{late}{marks}{tasks} {} {}",
                name(it),
                spec.job_version,
                spec.node_name,
                spec.desired,
                status.phase,
                status.reason,
                status.message
            )
        }
    }
}
