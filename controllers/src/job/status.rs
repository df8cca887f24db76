//! Sums a job's groups up in its phase and conditions. It tells what is observed, never what is only planned.

use drover_schemas::protocol::Verb;
use drover_schemas::{Condition, DeploymentPhase, DeploymentStatus, GroupStatus, JobPhase, JobStatus};

use super::after::{self, Gate};
use super::group::GroupReport;
use super::{Cause, Context, rollout, size};
use crate::Plan;
use crate::events::{ALLOCATION_FAILED, Note};
use crate::view::JobReservations;

/// What every job's status has.
pub(super) fn bare(context: &Context<'_>) -> JobStatus {
    let job = context.job;
    let mut conditions = job.status.conditions.clone();
    conditions.remove(Condition::HELD);
    JobStatus {
        observed_generation: job.generation,
        version: context.version,
        version_hash: job.blueprint.version_hash.clone(),
        serial: context.serial,
        conditions,
        ..JobStatus::default()
    }
}

pub(super) fn refusal(context: &Context<'_>) -> Option<Cause> {
    context.view.refusals.get(context.key).map(|refusal| ("WriteRefused", refusal.clone()))
}

/// `leftovers` says that a group that the spec no longer has still has live allocations.
pub(super) fn summarize(
    context: &Context<'_>,
    reports: Vec<GroupReport>,
    leftovers: bool,
    gate: Gate,
    deployment: Option<DeploymentStatus>,
) -> JobStatus {
    let (spec, now) = (context.job.spec(), context.now.time);
    let live: u32 = reports.iter().map(|report| report.live).sum::<u32>() + u32::from(leftovers);
    let has_nowhere = context.has_nowhere_to_run(&reports);
    let is_outdated = !spec.job_type.is_finite() && reports.iter().any(|report| report.is_outdated);
    let mut groups: Vec<GroupStatus> = reports.into_iter().map(|report| report.status).collect();
    let total = |count: fn(&GroupStatus) -> u32| groups.iter().map(count).sum::<u32>();
    let (desired, running, healthy) = (total(|g| g.desired), total(|g| g.running), total(|g| g.healthy));
    let (complete, failed) = (total(|g| g.complete), total(|g| g.failed));

    let is_finite = spec.job_type.is_finite();
    let is_over = live == 0 && complete + failed == desired && (is_finite || failed > 0) && !has_nowhere;
    let is_complete = is_over && failed == 0;
    let is_ready = !spec.stop && healthy + complete == desired && live == healthy && !has_nowhere && !is_outdated;
    let phase = match () {
        () if spec.stop && live == 0 => JobPhase::Stopped,
        () if is_complete => JobPhase::Complete,
        () if is_over => JobPhase::Failed,
        () if running + complete + failed > 0 || is_ready => JobPhase::Running,
        () => JobPhase::Pending,
    };

    let exhausted = groups.iter().find(|group| group.failed > 0 && (is_over || !is_finite));
    let exhausted =
        exhausted.map(|it| ("SlotsFailed", format!("{failed} of {desired} failed; {}", it.history.last_failure)));
    let blocked =
        gate.hold.filter(|(reason, _)| *reason != after::WAITING && groups.iter().any(|it| it.reason == *reason));
    let unsettled = deployment.as_ref().filter(|it| !is_ready && !spec.stop && !it.is_stable());
    let rejected = unsettled.and_then(|it| match it.phase {
        DeploymentPhase::Failed => Some(("RolloutFailed", it.message.clone())),
        DeploymentPhase::Cancelled => {
            Some(("RolloutCancelled", format!("the rollout of version {} was cancelled", context.version)))
        }
        _ => None,
    });
    let failure = exhausted.or(blocked).or(rejected);
    let mut status = bare(context);
    let ((reason, message), (hindrance, detail)) =
        (failure.clone().unwrap_or_default(), refusal(context).unwrap_or_default());
    status.conditions.set(Condition::READY, is_ready, hindrance, &detail, now);
    status.conditions.set(Condition::COMPLETE, is_complete, "", "", now);
    status.conditions.set(Condition::FAILED, failure.is_some(), reason, &message, now);

    let waiting = unsettled.map(|it| (&*it.reason, it.message.clone()));
    if let Some((reason, message)) = refusal(context).or(failure).or(waiting) {
        let is_short =
            |group: &&mut GroupStatus| group.reason.is_empty() && group.healthy + group.complete < group.desired;
        for group in groups.iter_mut().filter(is_short) {
            (group.reason, group.message) = (reason.into(), message.clone());
        }
    }
    let own = deployment.filter(DeploymentStatus::is_stable).map(|_| context.version);
    let stable_version = own.or(rollout::last_stable(context).map(|stable| stable.version));
    let mut queue_order = context.job.queue_place().order;
    // Such a server would refuse every change to a job whose status has a field that it does not know.
    if context.view.has_earlier_server() {
        queue_order = 0;
        groups.iter_mut().for_each(|group| (group.reservation, group.rescale) = (None, None));
    }
    JobStatus { phase, groups, stable_version, released_run: gate.released_run, queue_order, ..status }
}

/// Returns whether it differs from the stored one.
pub(super) fn store(context: &Context<'_>, mut status: JobStatus, plan: &mut Plan) -> bool {
    let job = context.job;
    size::fit(context, &mut status);
    if status == job.status {
        return false;
    }
    plan.reservations = Some(JobReservations::of(context.key, job, &status));
    plan.push(job.handle.write(Verb::SetStatus, &status));
    let failure = || status.conditions.get(Condition::FAILED).map(|it| it.message.clone()).unwrap_or_default();
    match status.phase {
        _ if status.phase == job.status.phase => {}
        JobPhase::Complete => plan.tell(Note::normal(&job.handle, "Completed", "every slot has succeeded")),
        JobPhase::Failed => plan.tell(Note::warning(&job.handle, "Failed", failure())),
        JobPhase::Stopped => plan.tell(Note::normal(&job.handle, "Stopped", "nothing of it runs")),
        JobPhase::Pending | JobPhase::Running => {}
    }
    for group in &status.groups {
        let before = job.status.groups.iter().find(|before| before.name == group.name);
        group_news(context, before, group).into_iter().for_each(|note| plan.tell(note.on(&group.name)));
    }
    true
}

fn group_news(context: &Context<'_>, before: Option<&GroupStatus>, after: &GroupStatus) -> Vec<Note> {
    let (job, name, mut notes) = (&context.job.handle, &after.name, Vec::new());
    if let Some(before) = before.filter(|before| before.desired != after.desired) {
        notes.push(Note::normal(
            job,
            "Scaled",
            format!("group {name}: from {} to {} slots", before.desired, after.desired),
        ));
    }
    let failures = |group: &'_ GroupStatus| [&group.history, &group.canary_history].map(|it| it.last_failure.clone());
    for (old, new) in before.map(failures).unwrap_or_default().into_iter().zip(failures(after)) {
        notes.extend((old != new && !new.is_empty()).then(|| Note::warning(job, ALLOCATION_FAILED, new)));
    }
    let is_worth_telling =
        ["Unplaced", "QuotaExceeded", "NoEligibleNode", "NoRoomToReplace", "DependencyCycle", "DependencyFailed"]
            .contains(&&*after.reason)
            || after.reason == drover_schemas::reason::RESTART_LOOP;
    if is_worth_telling && before.is_none_or(|before| before.reason != after.reason) {
        notes.push(Note::warning(job, &after.reason, format!("group {name}: {}", after.message)));
    }
    notes
}
