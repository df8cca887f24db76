//! What holds one allocation back, or has ended it.

use drover_schemas::template::SourceKind;
use drover_schemas::why::Output;
use drover_schemas::why::Verdict::{Troubled, Waiting};
use drover_schemas::{
    Allocation, AllocationPhase, Duration, FolderState, Job, Preemption, TaskEvent, TaskState, TaskStatus, Volume,
    VolumeStatus, reason,
};

use super::{Inquiry, Lead, advice, home_of, name_of};

/// The kinds of the events with which a run ends badly.
const MISHAPS: [&str; 6] = ["Exited", "OutOfMemory", "TimedOut", "StartFailed", "Unhealthy", "StartDeadline"];
/// Steps that every start passes through.
const USUAL_STEPS: [&str; 13] = [
    reason::AWAITING_AGENT,
    reason::STARTING,
    "Preparing",
    "Launching",
    "Networking",
    "Isolating",
    "LookingUpUser",
    "Rendering",
    "Downloading",
    "PullingImage",
    "MountingVolume",
    "Prestart",
    "Restarting",
];

/// Without a further mishap, for a task whose allocation does not say that it is healthy.
const RECOVERED_AFTER: Duration = Duration::minutes(2);

fn last_mishap(task: &TaskStatus) -> Option<&TaskEvent> {
    let event = task.events.iter().rfind(|event| MISHAPS.contains(&&*event.kind));
    event.filter(|_| task.state != TaskState::Succeeded)
}

pub(super) fn preemption_of(allocation: &Allocation) -> Option<String> {
    let Preemption { job, priority, .. } =
        allocation.spec.preemption.as_ref().filter(|_| !allocation.status.succeeded)?;
    let tense = if allocation.status.phase.is_final() { "was" } else { "is being" };
    Some(format!("{tense} preempted on {} by job {job}, whose priority is {priority}", allocation.spec.node_name))
}

impl Inquiry<'_> {
    pub(super) fn allocation(&self, allocation: &Allocation) -> (String, Vec<Lead>) {
        let Allocation { metadata, spec, status, .. } = allocation;
        let state = match status.phase {
            AllocationPhase::Running if status.healthy == Some(true) => "is running and healthy".into(),
            AllocationPhase::Complete if status.succeeded => "has done its work".into(),
            AllocationPhase::Complete => format!("was stopped{}", after_colon(&status.message)),
            AllocationPhase::Failed => "has failed".into(),
            phase => format!("is {phase:?}").to_lowercase(),
        };
        let lead = self.trouble_of(allocation).map(|lead| match self.sequel(allocation) {
            Some(sequel) => lead.then(&format!("job/{}", allocation.job_name()), sequel),
            None => lead,
        });
        (format!("allocation/{} on node {} {state}", name_of(metadata), spec.node_name), lead.into_iter().collect())
    }

    /// What has become of the slot of one that has ended.
    fn sequel(&self, allocation: &Allocation) -> Option<String> {
        let Allocation { metadata, spec, status, .. } = allocation;
        let job: Job =
            self.cache.typed(home_of(metadata), allocation.job_name()).filter(|_| status.phase.is_final())?;
        let group = job.status.groups.iter().find(|group| group.name == spec.group.name)?;
        let history = if spec.canary { &group.canary_history } else { &group.history };
        let retry = history.retries.iter().find(|it| it.serial == spec.serial && it.retry_at > self.now);
        let is_last = history.exhausted.contains(spec.index) || history.exhausted_nodes.contains(&spec.node_name);
        let next = retry.map(|retry| format!("the slot's next attempt comes {}", self.when(retry.retry_at)));
        next.or_else(|| is_last.then(|| "the slot has no attempt left".into()))
    }

    pub(super) fn trouble_of(&self, allocation: &Allocation) -> Option<Lead> {
        let Allocation { metadata, spec, status, .. } = allocation;
        let (about, node) = (format!("allocation/{}", name_of(metadata)), &spec.node_name);
        let is_unheard = !status.phase.is_final() || status.was_given_up();
        if let Some(lead) = self.absence_of(node).filter(|_| is_unheard) {
            let text = match status.phase.is_final() {
                true => format!("was given up: {}", status.message),
                false => format!("is on {node}, so nothing new is known of it"),
            };
            return Some(lead.explaining(&about, text));
        }
        let preempted = preemption_of(allocation).filter(|_| status.phase != AllocationPhase::Failed);
        let lead = preempted.map(|text| Lead::new(Waiting, "Preempted", &about, text));
        let lead = lead.or_else(|| self.failure_of(allocation, &about)).or_else(|| self.wait_of(allocation, &about))?;
        let advice = advice::for_allocation(&lead.finding.reason, home_of(metadata), name_of(metadata), node);
        Some(lead.advise(advice))
    }

    fn failure_of(&self, Allocation { metadata, spec, status, .. }: &Allocation, about: &str) -> Option<Lead> {
        let has_failed = matches!(status.phase, AllocationPhase::Failed | AllocationPhase::Lost);
        let is_shaky = |task: &&TaskStatus| match status.phase {
            AllocationPhase::Complete => false,
            AllocationPhase::Failed | AllocationPhase::Lost => task.state == TaskState::Failed,
            AllocationPhase::Running if task.state == TaskState::Running => {
                let is_fresh = last_mishap(task).is_some_and(|it| self.now.since(it.time) < RECOVERED_AFTER);
                is_fresh && status.healthy != Some(true) && status.reason.is_empty()
            }
            AllocationPhase::Running => task.state == TaskState::Pending,
            AllocationPhase::Pending => USUAL_STEPS.contains(&&*status.reason),
        };
        let mishaps = status.tasks.iter().filter(is_shaky).filter_map(|task| Some((task, last_mishap(task)?)));
        let Some((task, event)) = mishaps.max_by_key(|(_, event)| event.time) else {
            return has_failed
                .then(|| Lead::new(Troubled, &status.reason, about, format!("has failed: {}", status.message)));
        };
        let next = match status.deadline.filter(|_| status.reason == "Restarting") {
            _ if has_failed => "its restart policy allows no further attempt".into(),
            Some(time) if time > self.now => format!("it is started again {}", self.when(time)),
            _ if task.state == TaskState::Running => "it has been started again".into(),
            _ => "it is being started again".into(),
        };
        let restarts = match task.restarts {
            0 => String::new(),
            1 => ", restarted once".into(),
            times => format!(", restarted {times} times"),
        };
        let text = format!("task {}, {}{restarts}: {}; {next}", task.name, self.when(event.time), event.message);
        let mut lead = Lead::new(Troubled, if event.kind == "Exited" { "Crashing" } else { &event.kind }, about, text);
        let output = Output {
            namespace: home_of(metadata).into(),
            allocation: name_of(metadata).into(),
            task: task.name.clone(),
            lines: task.last_output.clone(),
        };
        // A client fills in missing lines from the log, in which no secret is masked.
        let reads_secrets = || spec.group.reads().has(SourceKind::Secret);
        lead.finding.output = task.exit_code.filter(|_| !output.lines.is_empty() || !reads_secrets()).map(|_| output);
        Some(lead)
    }

    fn wait_of(&self, allocation: &Allocation, about: &str) -> Option<Lead> {
        let Allocation { spec, status, .. } = allocation;
        if [reason::RESTART_LOOP, reason::AWAITING_SERVER].contains(&&*status.reason) {
            return Some(Lead::new(Troubled, &status.reason, about, &status.message));
        }
        if status.phase == AllocationPhase::Pending || status.deadline.is_some() {
            let end = status.deadline.map(|time| format!("; it fails {} unless that ends", self.when(time)));
            let verdict = if USUAL_STEPS.contains(&&*status.reason) { Waiting } else { Troubled };
            let text = format!("waits at the step {}: {}{}", status.reason, status.message, end.unwrap_or_default());
            return Some(self.with_volumes(Lead::new(verdict, &status.reason, about, text), allocation));
        }
        let failing = status.checks.iter().find(|check| !check.passing);
        Some(match failing {
            _ if status.phase.is_final() => return None,
            _ if !allocation.should_run() || status.reason == "Stopping" => {
                Lead::new(Waiting, "Stopping", about, "is stopping, within its tasks' shutdownDelay and killTimeout")
            }
            Some(check) => {
                let text =
                    format!("its check {} began to fail {}: {}", check.name, self.when(check.since), check.message);
                Lead::new(Troubled, reason::CHECK_FAILING, about, text)
            }
            None if !status.delivery.failed.is_empty() => {
                let text = format!("runs on what it had, and could not start again: {}", status.delivery.message);
                Lead::new(Troubled, "Undelivered", about, text)
            }
            None if status.outdated => {
                Lead::new(Waiting, "Outdated", about, "waits its turn to restart for a changed template or variable")
            }
            None if status.healthy == Some(true) || spec.job_type.is_finite() => return None,
            None if status.healthy == Some(false) => {
                Lead::new(Troubled, "Unhealthy", about, "was not healthy by its healthyDeadline")
            }
            None => {
                let text = format!(
                    "is healthy once its tasks and checks have held for {}",
                    spec.group.update.min_healthy_time()
                );
                Lead::new(Waiting, "NotYetHealthy", about, text)
            }
        })
    }

    fn with_volumes(&self, lead: Lead, Allocation { metadata, spec, status, .. }: &Allocation) -> Lead {
        let requests = spec.group.volumes.iter().filter(|_| status.reason.ends_with("Volume"));
        requests.fold(lead, |lead, request| self.with_volume(lead, home_of(metadata), &request.source_of(spec.index)))
    }

    /// An allocation that runs on a folder which has been given up. The next start of a task makes the new one.
    pub(super) fn left_behind(&self, namespace: &str, volume: &VolumeStatus) -> Option<String> {
        let is_running = |it: Allocation| it.status.phase == AllocationPhase::Running;
        let claims = volume.claims.iter().filter(|_| volume.folder_state() == Some(FolderState::Abandoned));
        claims
            .map(|claim| &claim.allocation)
            .find(|name| self.cache.typed(namespace, name).is_some_and(is_running))
            .cloned()
    }

    /// Adds what keeps a Volume from being used, if anything does.
    pub(super) fn with_volume(&self, lead: Lead, namespace: &str, name: &str) -> Lead {
        let Some(Volume { status, .. }) = self.cache.typed(namespace, name) else { return lead };
        let is_gone = |node: &str| self.absence_of(node).is_some();
        let about = format!("volume/{name}");
        match status.claims.iter().find(|claim| !claim.released && is_gone(&claim.node)) {
            Some(claim) => {
                let release = super::command(namespace, format!("volume release {name} --node {}", claim.node));
                lead.then(
                    &about,
                    format!("is claimed by {} on {}, which may still be writing", claim.allocation, claim.node),
                )
                .advise([format!("Once you know that it is not: {release}")])
            }
            None if status.folder_state() == Some(FolderState::Missing) => {
                let accept = super::command(namespace, format!("volume accept-empty {name}"));
                lead.then(&about, &status.message)
                    .advise([format!("Mount or restore its folder. To give its data up and start empty: {accept}")])
            }
            None if let Some(allocation) = self.left_behind(namespace, &status) => {
                let restart = super::command(namespace, format!("restart alloc/{allocation}"));
                lead.then(&about, format!("may start empty, but {allocation} has the lost folder until it restarts"))
                    .advise([format!("Give it the empty one: {restart}")])
            }
            None => [status.message, status.failure]
                .into_iter()
                .filter(|it| !it.is_empty())
                .fold(lead, |lead, it| lead.then(&about, it)),
        }
    }
}

fn after_colon(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!(": {text}") }
}

#[cfg(test)]
mod tests {
    use drover_schemas::{AllocationSpec, ObjectMeta, Time};

    use super::*;
    use crate::cache::Cache;

    #[test]
    fn joining_a_network_and_isolating_are_usual_steps_and_no_trouble() {
        let cache = Cache::new();
        let inquiry = Inquiry { cache: &cache, now: Time::default(), may_ask: &|_, _, _| true };
        let verdict_at = |step: &str| {
            let mut allocation = Allocation::new(ObjectMeta::default(), AllocationSpec::default());
            (allocation.status.phase, allocation.status.reason) = (AllocationPhase::Pending, step.into());
            inquiry.wait_of(&allocation, "it").unwrap().verdict
        };
        assert_eq!(["Networking", "Isolating", "MissingKey"].map(verdict_at), [Waiting, Waiting, Troubled]);
    }
}
