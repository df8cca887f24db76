//! Sums a job's groups up in its phase and conditions. It tells what is observed, never what is only planned.

use drover_schemas::{Condition, GroupStatus, JobPhase, JobStatus, JobType};

use super::Context;
use super::group::GroupReport;

/// `leftovers` says that a group that the spec no longer has still has live allocations.
pub(super) fn summarize(
    context: &Context<'_>,
    reports: Vec<GroupReport>,
    leftovers: bool,
    failed_rollout: Option<String>,
) -> JobStatus {
    let job = context.job;
    let live: u32 = reports.iter().map(|report| report.live).sum::<u32>() + u32::from(leftovers);
    let mut groups: Vec<GroupStatus> = reports.into_iter().map(|report| report.status).collect();
    let total = |count: fn(&GroupStatus) -> u32| groups.iter().map(count).sum::<u32>();
    let (desired, running, healthy) = (total(|g| g.desired), total(|g| g.running), total(|g| g.healthy));
    let (complete, failed) = (total(|g| g.complete), total(|g| g.failed));

    let is_batch = job.spec.job_type == JobType::Batch;
    let is_over = live == 0 && complete + failed == desired && (is_batch || failed > 0);
    let is_complete = is_over && failed == 0;
    let is_ready = !job.spec.stop && healthy + complete == desired && live == healthy;
    let phase = match () {
        () if job.spec.stop && live == 0 => JobPhase::Stopped,
        () if is_complete => JobPhase::Complete,
        () if is_over => JobPhase::Failed,
        () if running + complete + failed > 0 || is_ready => JobPhase::Running,
        () => JobPhase::Pending,
    };

    let exhausted = groups.iter().find(|group| group.failed > 0 && (is_over || !is_batch));
    let failure = match (exhausted, failed_rollout) {
        (Some(group), _) => {
            Some(("SlotsFailed", format!("{failed} of {desired} failed; {}", group.history.last_failure)))
        }
        (None, Some(message)) if !is_ready && !job.spec.stop => Some(("RolloutFailed", message)),
        (None, _) => None,
    };
    let (reason, message) = failure.clone().unwrap_or_default();
    let mut conditions = job.status.conditions.clone();
    conditions.set(Condition::READY, is_ready, "", "", context.now.time);
    conditions.set(Condition::COMPLETE, is_complete, "", "", context.now.time);
    conditions.set(Condition::FAILED, failure.is_some(), reason, &message, context.now.time);

    let job_wide = context.view.refusals.get(context.key).map(|refusal| ("WriteRefused", refusal.clone())).or(failure);
    if let Some((reason, message)) = job_wide {
        let is_short =
            |group: &&mut GroupStatus| group.reason.is_empty() && group.healthy + group.complete < group.desired;
        for group in groups.iter_mut().filter(is_short) {
            (group.reason, group.message) = (reason.into(), message.clone());
        }
    }
    JobStatus {
        phase,
        observed_generation: job.generation,
        version: context.version,
        version_hash: context.version_hash.clone(),
        serial: context.serial,
        conditions,
        groups,
    }
}
