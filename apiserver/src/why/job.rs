//! What holds a job back: its rollout, the placement of its groups, or its allocations.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use drover_schemas::names::{PARENT_LABEL, REVERTED_ANNOTATION};
use drover_schemas::selector::Selector;
use drover_schemas::why::Verdict::{Troubled, Waiting, Well};
use drover_schemas::{
    Allocation, Condition, Deployment, DeploymentPhase, DeploymentStatus, FolderState, GroupStatus, Job, JobPhase,
    Kind, Node, NodeStatus, Volume, VolumeRequest, VolumeType,
};

use super::glance::Glance;
use super::{Inquiry, Lead, MOST_READ, advice, command, home_of, is_live, name_of};
use crate::cache::{Filter, NODE_FIELD, Object, PHASE_FIELD};

/// What a group repeats of its rollout, which has a finding of its own.
const ROLLOUT_REASONS: [&str; 4] =
    ["Paused", DeploymentStatus::AWAITING_PROMOTION, "RolloutFailed", "RolloutCancelled"];
/// Of jobs that wait for each other.
const LONGEST_CHAIN: usize = 4;

/// The allocations of a job that may explain it, the latest first.
struct Suspects {
    /// Those that may not be well.
    live: Vec<Allocation>,
    failed: Vec<Allocation>,
    /// Only while a slot is unplaced.
    stopped: Vec<Allocation>,
}

impl Inquiry<'_> {
    pub(super) fn job(&self, job: &Job, depth: usize) -> (String, Vec<Lead>) {
        let (Job { metadata, status, .. }, about) = (job, format!("job/{}", name_of(&job.metadata)));
        let summary = format!("{about} {}", self.state_of(job));
        if let Some(held) = status.conditions.get(Condition::HELD).filter(|it| it.holds()) {
            let advice = "Start the agents that are missing, or delete their Nodes.".to_owned();
            return (summary, vec![Lead::new(Waiting, &held.reason, &about, &held.message).advise([advice])]);
        }
        if Some(status.observed_generation) < metadata.generation && metadata.deletion_timestamp.is_none() {
            let advice = "If that lasts, see whether a server leads: drover -n drover-system get leases".to_owned();
            let lead = Lead::new(Waiting, "NotObserved", &about, "the controllers have yet to see its latest change");
            return (summary, vec![lead.advise([advice])]);
        }
        let rollout =
            self.cache.typed::<Deployment>(home_of(metadata), &format!("{}-v{}", name_of(metadata), status.version));
        let rollout = rollout
            .filter(|it| !it.status.is_stable() && it.status.phase != DeploymentPhase::Successful && !job.spec.stop);
        let Suspects { live, failed, stopped } = self.suspects_of(job);
        let mut leads = Vec::from_iter(self.latest_run(job, depth));
        let is_removed = |it: &&Allocation| status.groups.iter().all(|group| group.name != it.spec.group.name);
        leads.extend(live.iter().filter(is_removed).find_map(|it| self.trouble_of(it)));
        // All groups wait for the same jobs, so one speaks for them.
        let first_waiting = status.groups.iter().position(awaits_jobs);
        for (_, group) in
            status.groups.iter().enumerate().filter(|(at, it)| !awaits_jobs(it) || first_waiting == Some(*at))
        {
            let [live, failed] =
                [&live, &failed].map(|all| Vec::from_iter(all.iter().filter(|it| it.spec.group.name == group.name)));
            let own = self.group(job, group, &live, failed.first().copied(), depth).into_iter();
            let own = own.map(|lead| after_preemption(lead, group, &stopped));
            let own = own.map(|lead| rollout.iter().fold(lead, |lead, rollout| self.holding(lead, rollout, group)));
            leads.extend(
                own.map(|lead| lead.explaining(&about, format!("group {}: {}", group.name, counts(job, group)))),
            );
        }
        // The allocations of a version that is rejected are not tried again, so no group may speak of them.
        if let Some(Deployment { metadata, .. }) =
            rollout.as_ref().filter(|it| it.status.phase == DeploymentPhase::Failed)
            && leads.iter().all(|lead| lead.verdict != Troubled)
        {
            let cause =
                failed.iter().find(|it| it.spec.job_version == status.version).and_then(|it| self.trouble_of(it));
            let (about, text) = (
                format!("deployment/{}", name_of(metadata)),
                format!("the rollout of version {} has failed", status.version),
            );
            leads.extend(cause.map(|lead| lead.explaining(&about, text)));
        }
        if leads.iter().all(|lead| lead.verdict != Troubled) {
            leads.extend(self.lost_volume(job, &about));
        }
        leads.extend(rollout.and_then(|rollout| steering(job, &rollout)));
        let ready = status.conditions.get(Condition::READY).filter(|it| !it.reason.is_empty() && leads.is_empty());
        leads.extend(
            ready.map(|it| Lead::new(if it.holds() { Waiting } else { Troubled }, &it.reason, &about, &it.message)),
        );
        if let Some(why) = metadata.annotations.as_ref().and_then(|all| all.get(REVERTED_ANNOTATION)) {
            let of_other =
                failed.iter().find(|it| it.spec.job_version != status.version).and_then(|it| self.trouble_of(it));
            let mut lead = Lead::new(Well, "Reverted", &about, why);
            // That version is gone, so what ailed it calls for nothing now.
            if let Some(Lead { finding, .. }) = of_other {
                lead.finding.chain.extend(finding.chain);
                lead.finding.output = finding.output;
            }
            leads.push(lead);
        }
        (summary, leads)
    }

    /// A task that runs has not noticed, and may be writing to a folder that is gone.
    fn lost_volume(&self, Job { metadata, spec, status, .. }: &Job, about: &str) -> Option<Lead> {
        let groups = spec.groups.iter().filter(|_| status.phase == JobPhase::Running);
        let mut names = groups.flat_map(|group| group.volumes.iter().flat_map(|it| sources_of(it, group.count())));
        let is_lost = |it: Volume| {
            it.status.folder_state() == Some(FolderState::Missing)
                || self.left_behind(home_of(metadata), &it.status).is_some()
        };
        let name = names.find(|name| self.cache.typed(home_of(metadata), name).is_some_and(is_lost))?;
        let lead = Lead::new(Troubled, "VolumeLost", about, format!("uses the volume {name}"));
        Some(self.with_volume(lead, home_of(metadata), &name))
    }

    fn state_of(&self, Job { metadata, spec, status, .. }: &Job) -> String {
        let next = status.schedule.as_ref().and_then(|schedule| schedule.next);
        match status.phase {
            _ if metadata.deletion_timestamp.is_some() => "is being deleted".into(),
            JobPhase::Stopped => "is stopped, until it is applied again".into(),
            _ if spec.stop => "is stopping".into(),
            _ if spec.is_launcher() && status.conditions.get(Condition::READY).is_some_and(|it| !it.holds()) => {
                "is not ready to launch runs".into()
            }
            _ if let Some(next) = next => format!("launches its next run {}", self.when(next)),
            _ if spec.parameterized.is_some() => "runs when it is dispatched".into(),
            JobPhase::Complete => "is complete".into(),
            JobPhase::Failed => "has failed".into(),
            JobPhase::Running if spec.job_type.is_finite() => "is running".into(),
            _ if status.conditions.holds(Condition::READY) => format!("is ready, at version {}", status.version),
            _ => "is not ready".into(),
        }
    }

    fn suspects_of(&self, job: &Job) -> Suspects {
        let mut all = self.allocations_of(home_of(&job.metadata), name_of(&job.metadata));
        all.sort_by_key(|it| std::cmp::Reverse(it.version));
        let mut absences = std::collections::HashMap::new();
        let mut is_suspect = |it: &Object| {
            let node = it.field(NODE_FIELD).unwrap_or_default();
            Glance::at(it).is_some_and(|it| it.may_be_unwell(job.spec.job_type.is_finite()))
                || *absences.entry(node.to_owned()).or_insert_with(|| self.absence_of(node).is_some())
        };
        let live = all.iter().filter(|it| is_live(it) && is_suspect(it));
        let failed = all.iter().filter(|it| matches!(it.field(PHASE_FIELD), Some("Failed" | "Lost")));
        let is_own = |it: &Allocation| {
            it.metadata.owner_references.iter().flatten().any(|it| Some(&it.uid) == job.metadata.uid.as_ref())
        };
        let read = |object: &std::sync::Arc<Object>| object.parse().ok().filter(is_own);
        let mut failed: Vec<Allocation> = failed.take(MOST_READ).filter_map(read).collect();
        failed.sort_by_key(|it| std::cmp::Reverse(it.spec.serial));
        let is_unplaced = job.status.groups.iter().any(|group| group.unplaced > 0);
        let stopped = all.iter().filter(|it| is_unplaced && it.field(PHASE_FIELD) == Some("Complete"));
        Suspects {
            live: live.take(MOST_READ).filter_map(read).collect(),
            failed,
            stopped: stopped.take(MOST_READ).filter_map(read).collect(),
        }
    }

    fn group(
        &self,
        job: &Job,
        group: &GroupStatus,
        live: &[&Allocation],
        failed: Option<&Allocation>,
        depth: usize,
    ) -> Vec<Lead> {
        let (namespace, name) = (home_of(&job.metadata), name_of(&job.metadata));
        let (about, reason) = (format!("job/{name}"), &*group.reason);
        let failure = || failed.and_then(|it| self.trouble_of(it));
        let plain = |verdict| Lead::new(verdict, reason, &about, &group.message);
        let own = match reason {
            "Unplaced" | "NoEligibleNode" => Some(self.placement(plain(Troubled), job, group)),
            "QuotaExceeded" | "NoRoomToReplace" | "DependencyCycle" | "WriteRefused" => Some(plain(Troubled)),
            "Preempting" | "Outranked" | "AwaitingAgents" | "Parallelism" | "Reconnecting" => Some(plain(Waiting)),
            "BackingOff" | "Failed" => {
                let retries = [&group.history, &group.canary_history].into_iter().flat_map(|it| &it.retries);
                let text = match retries.map(|it| it.retry_at).filter(|at| *at > self.now && reason != "Failed").min() {
                    Some(next) => format!("a slot has failed, and its next attempt comes {}", self.when(next)),
                    None if reason == "Failed" => "a slot has failed, and has no attempt left".into(),
                    None => "a slot has failed, and its next attempt is due".into(),
                };
                Some(failure().map_or_else(|| plain(Troubled), |lead| lead.explaining(&about, text)))
            }
            _ if awaits_jobs(group) => {
                Some(self.dependency(plain(if reason == "DependencyFailed" { Troubled } else { Waiting }), job, depth))
            }
            _ => None,
        };
        let mut leads = Vec::from_iter(own.map(|lead| lead.advise(advice::for_group(reason, namespace, name))));
        let mut alike: Vec<(Lead, usize)> = Vec::new();
        for lead in live.iter().filter_map(|it| self.trouble_of(it)) {
            match alike.iter_mut().find(|(known, _)| known.finding.reason == lead.finding.reason) {
                Some((_, more)) => *more += 1,
                None => alike.push((lead, 0)),
            }
        }
        leads.extend(alike.into_iter().map(|(mut lead, more)| {
            let least = if live.len() == MOST_READ { "at least " } else { "" };
            lead.finding
                .chain
                .iter_mut()
                .take(more.min(1))
                .for_each(|step| step.text += &format!(" (and {least}{more} more like it)"));
            lead
        }));
        // Between two failures, the next attempt may look like any other start.
        let is_retrying = [&group.history, &group.canary_history].iter().any(|it| !it.last_failure.is_empty());
        if is_retrying
            && group.healthy + group.complete < group.desired
            && leads.iter().all(|it| it.verdict != Troubled)
            && !job.spec.stop
        {
            leads.extend(failure().map(|lead| lead.explaining(&about, "a slot has failed, and is being tried again")));
        }
        leads.extend(
            (leads.is_empty() && !reason.is_empty() && !ROLLOUT_REASONS.contains(&reason)).then(|| plain(Waiting)),
        );
        leads
    }

    /// Of a periodic or parameterized job, if that run is in trouble.
    fn latest_run(&self, job: &Job, depth: usize) -> Option<Lead> {
        let name = Some(name_of(&job.metadata)).filter(|_| job.spec.is_launcher() && depth < LONGEST_CHAIN)?;
        let labels = Selector::labels(&format!("{PARENT_LABEL}={name}")).ok()?;
        let filter = Filter { namespace: job.metadata.namespace.clone(), labels, ..Filter::of_kind(Kind::of::<Job>()) };
        let runs = self.cache.list(&filter).0.into_iter().filter_map(|run| run.parse::<Job>().ok());
        let run = runs.max_by(|a, b| a.metadata.creation_timestamp.cmp(&b.metadata.creation_timestamp))?;
        let may_ask = (self.may_ask)(Kind::of::<Job>(), home_of(&run.metadata), name_of(&run.metadata));
        let lead = may_ask.then(|| self.job(&run, depth + 1).1)?.into_iter().find(|lead| lead.verdict == Troubled)?;
        Some(lead.explaining(&format!("job/{name}"), "its latest run is in trouble"))
    }

    fn placement(&self, mut lead: Lead, job: &Job, group: &GroupStatus) -> Lead {
        if !group.nearest_miss.is_empty() {
            lead = lead.then(
                &format!("job/{}", name_of(&job.metadata)),
                format!("the nearest miss is {}", group.nearest_miss),
            );
        }
        lead.finding.ruled_out.clone_from(&group.ruled_out);
        let requests = job.spec.groups.iter().filter(|it| it.name == group.name).flat_map(|it| &it.volumes);
        let declared = LazyCell::new(|| self.declared_volumes());
        for request in requests.filter(|_| group.ruled_out.keys().any(|cause| cause.starts_with("the volume"))) {
            let namespace = home_of(&job.metadata);
            let (existing, missing): (Vec<String>, Vec<String>) = sources_of(request, group.desired)
                .partition(|name| self.cache.get(Kind::of::<Volume>(), namespace, name).is_some());
            let missing = missing.iter().filter(|name| request.kind != VolumeType::Host || !declared.contains(*name));
            let missing = Vec::from_iter(missing.take(3));
            lead = missing.iter().fold(lead, |lead, name| lead.then(&format!("volume/{name}"), "does not exist"));
            lead = existing.iter().take(3).fold(lead, |lead, name| self.with_volume(lead, namespace, name));
            let advice = advice::for_volume(namespace, missing.first().copied(), existing.first());
            lead = lead.advise([advice]);
        }
        lead.advise(advice::for_placement(group.ruled_out.keys()))
    }

    /// The names of the host volumes that some agent offers.
    fn declared_volumes(&self) -> BTreeSet<String> {
        let (nodes, _) = self.cache.list(&Filter::of_kind(Kind::of::<Node>()));
        let statuses = nodes.iter().filter_map(|node| serde_json::from_str::<NodeStatus>(node.status()?).ok());
        statuses.flat_map(|status| status.host_volumes.into_keys()).collect()
    }

    /// Goes on to one of the jobs that it comes after: one that has failed, or else one that is held back.
    fn dependency(&self, lead: Lead, job: &Job, depth: usize) -> Lead {
        let namespace = home_of(&job.metadata);
        let others = Vec::from_iter(job.spec.after.iter().map(|name| self.cache.typed::<Job>(namespace, name)));
        let is_hopeless = others.iter().any(|other| other.as_ref().is_none_or(|other| other.spec.stop));
        let verdict = if is_hopeless { Troubled } else { lead.verdict };
        let is_unmet = |it: &&Job| {
            let is_current = Some(it.status.observed_generation) >= it.metadata.generation;
            !is_current
                || it.metadata.deletion_timestamp.is_some()
                || !it.status.conditions.holds(it.spec.awaited_condition())
        };
        let gravity = |it: &&Job| {
            (
                it.status.conditions.holds(Condition::FAILED),
                it.status.groups.iter().any(|group| !group.reason.is_empty()),
            )
        };
        let gravest = others.iter().flatten().filter(is_unmet).max_by_key(gravity);
        let gravest = gravest
            .filter(|it| depth < LONGEST_CHAIN && (self.may_ask)(Kind::of::<Job>(), namespace, name_of(&it.metadata)));
        let cause = gravest.and_then(|other| self.job(other, depth + 1).1.into_iter().max_by_key(|it| it.verdict));
        match (cause, lead.finding.chain.first()) {
            (Some(cause), Some(step)) => {
                Lead { verdict: cause.verdict.max(verdict), ..cause.explaining(&step.about, &step.text) }
            }
            _ => Lead { verdict, ..lead }.advise(["Apply that job or let it finish, or take it out of after.".into()]),
        }
    }

    fn holding(&self, lead: Lead, Deployment { metadata, spec, status, .. }: &Deployment, group: &GroupStatus) -> Lead {
        let deadline = status.groups.iter().find(|it| it.name == group.name).and_then(|it| it.progress_deadline);
        let text = match deadline {
            _ if status.phase == DeploymentPhase::Failed => "has failed".into(),
            Some(time) => {
                // An allocation that fails, or misses its healthyDeadline, ends it sooner.
                format!("waits, and without progress it fails {} at the latest", self.when(time))
            }
            None => return lead,
        };
        lead.explaining(
            &format!("deployment/{}", name_of(metadata)),
            format!("the rollout of version {} {text}", spec.version),
        )
    }
}

/// Adds that the slot had a place, if the last allocation that was stopped was preempted.
fn after_preemption(lead: Lead, group: &GroupStatus, stopped: &[Allocation]) -> Lead {
    let is_unplaced = group.unplaced > 0 && lead.finding.reason == group.reason;
    let last = stopped.iter().find(|it| is_unplaced && it.spec.group.name == group.name && !it.status.succeeded);
    match last.and_then(|it| Some((it, super::allocation::preemption_of(it)?))) {
        Some((allocation, text)) => lead.then(&format!("allocation/{}", name_of(&allocation.metadata)), text),
        None => lead,
    }
}

fn awaits_jobs(group: &GroupStatus) -> bool {
    ["AwaitingDependency", "DependencyFailed"].contains(&&*group.reason)
}

/// The names of the volumes that a request means in a group of `count` slots.
fn sources_of(request: &VolumeRequest, count: u32) -> impl Iterator<Item = String> {
    let slots = if request.per_alloc { count.min(MOST_READ as u32) } else { 1 };
    (0..slots).map(move |index| request.source_of(index))
}

/// What a rollout needs of an operator.
fn steering(job: &Job, Deployment { metadata, spec, status, .. }: &Deployment) -> Option<Lead> {
    let run = |verb: &str| command(home_of(metadata), format!("rollout {verb} {}", name_of(&job.metadata)));
    let undo = job.status.stable_version.map(|version| format!("Go back to version {version}: {}", run("undo")));
    let (verdict, reason, text, advice) = match status.phase {
        DeploymentPhase::Paused => (Waiting, "Paused", "is paused".into(), format!("Let it go on: {}", run("resume"))),
        DeploymentPhase::Running if status.reason == DeploymentStatus::AWAITING_PROMOTION => {
            let text = "has passed its canaries' checks, and waits to be promoted".into();
            (Waiting, DeploymentStatus::AWAITING_PROMOTION, text, format!("Let it go on: {}", run("promote")))
        }
        DeploymentPhase::Failed => {
            (Troubled, "RolloutFailed", format!("has failed: {}", status.message), "Apply a mended version.".into())
        }
        DeploymentPhase::Cancelled => {
            (Troubled, "RolloutCancelled", "was cancelled".into(), "Apply another version.".into())
        }
        DeploymentPhase::Running | DeploymentPhase::Successful => return None,
    };
    let text = format!("the rollout of version {} {text}", spec.version);
    Some(
        Lead::new(verdict, reason, &format!("deployment/{}", name_of(metadata)), text)
            .advise([advice].into_iter().chain(undo)),
    )
}

fn counts(job: &Job, GroupStatus { desired, running, healthy, complete, unplaced, .. }: &GroupStatus) -> String {
    let reached = match job.spec.job_type.is_finite() {
        true => format!("{complete} of {desired} complete"),
        false => format!("{healthy} of {desired} healthy at version {}", job.status.version),
    };
    let unplaced = if *unplaced > 0 { format!(", {unplaced} unplaced") } else { String::new() };
    format!("{reached}, {running} running{unplaced}")
}
