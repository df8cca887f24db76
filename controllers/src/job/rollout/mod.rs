//! Keeps a Deployment for each version of a job that keeps running, and takes the job back when one fails.

mod course;
mod progress;

use drover_schemas::protocol::{Verb, Write};
use drover_schemas::{Deployment, DeploymentPhase, DeploymentSpec, DeploymentStatus};

pub(super) use self::course::{Course, Edition, GroupCourse, Stage, last_promoted, last_stable, undo_target};
use super::group::GroupReport;
use super::{Cause, Context, versions};
use crate::Plan;
use crate::events::Note;
use crate::view::{DeploymentRecord, VersionRecord};

const UNHEALTHY: &str = "Unhealthy";
const STOPPED: &str = "Stopped";
/// In characters. The cause of a failure quotes an agent, and a revert copies it into the job.
const LONGEST_MESSAGE: usize = 1000;

fn own<'a>(context: &Context<'a>) -> impl Iterator<Item = &'a DeploymentRecord> + use<'a> {
    let job = context.job;
    context.family.deployments.values().filter(move |deployment| deployment.handle.is_owned_by(&job.handle))
}

/// Returns the status of the current version's Deployment.
pub(super) fn plan(
    context: &Context<'_>,
    course: &Course<'_>,
    reports: &[GroupReport],
    plan: &mut Plan,
) -> Option<DeploymentStatus> {
    let (name, is_stopped) = (versions::name(context, context.version), context.job.spec().stop);
    if !is_stopped && !context.family.deployments.contains_key(&name) {
        let spec = DeploymentSpec { version: context.version, ..DeploymentSpec::default() };
        plan.push(Write::create(&Deployment::new(context.child_metadata(name), spec)));
    }
    let mut current = None;
    for deployment in own(context) {
        let DeploymentRecord { handle, spec, status: stored } = deployment;
        let is_current = spec.version == context.version;
        if is_current && stored.reason == STOPPED && !is_stopped {
            plan.offer(|| handle.write(Verb::Delete, ()));
            continue;
        }
        let cancelled = |reason: &'static str, message: String| {
            ended(stored.clone(), DeploymentPhase::Cancelled, (reason, message))
        };
        let mut status = match () {
            () if stored.phase.is_final() => stored.clone(),
            () if spec.cancelled => cancelled("Cancelled", "an operator has cancelled it".into()),
            () if !is_current => cancelled("Superseded", format!("version {} has taken its place", context.version)),
            () if is_stopped => cancelled(STOPPED, "the job was stopped".into()),
            () => progress::advance(context, course, deployment, reports, plan),
        };
        if is_current {
            status.rejected |= status.is_only_late() && reports.iter().any(|report| report.broken.is_some());
            status.stable |= !spec.cancelled && has_proved_itself(&status, reports);
        }
        if status != *stored {
            plan.push(handle.write(Verb::SetStatus, &status));
            news(deployment, &status).into_iter().for_each(|note| plan.tell(note.of_job(&context.job.handle)));
        }
        if is_current {
            current = Some(status);
        }
    }
    if let Some(failed) = current.as_mut().filter(|status| status.phase == DeploymentPhase::Failed && !status.stable)
        && let Some(good) = way_back(context, failed)
    {
        failed.message += &format!("; the job goes back to version {}", good.version);
    }
    current
}

/// Whether every slot is healthy after its end. A rejected version is not cleared by scaling its failures away.
fn has_proved_itself(status: &DeploymentStatus, reports: &[GroupReport]) -> bool {
    let total = |count: fn(&GroupReport) -> u32| reports.iter().map(count).sum::<u32>();
    let (healthy, desired) = (total(|it| it.status.healthy), total(|it| it.status.desired));
    let least = match status.phase {
        DeploymentPhase::Failed if !status.is_only_late() => {
            status.groups.iter().map(|it| it.desired).fold(0, u32::saturating_add)
        }
        DeploymentPhase::Failed | DeploymentPhase::Successful => 0,
        _ => return false,
    };
    healthy == desired && healthy >= least.max(1)
}

/// The version to which a failure of the current one takes the job.
fn way_back<'a>(context: &Context<'a>, failed: &DeploymentStatus) -> Option<&'a VersionRecord> {
    let (job, spec) = (context.job, context.job.spec());
    let is_wanted = !spec.stop && spec.groups.iter().any(|group| group.update.auto_revert);
    // A job that fails as its last good version stays there, or else it could go back and forth for ever.
    let last =
        last_stable(context).filter(|good| is_wanted && good.blueprint.version_hash != job.blueprint.version_hash)?;
    // A restart that was only late is nothing to hold against its release.
    if failed.is_only_late() { Some(last) } else { undo_target(context, spec) }
}

/// It comes before the job's status in the plan, since it holds only for the job as it was seen.
pub(super) fn revert(context: &Context<'_>, course: &Course<'_>, plan: &mut Plan) {
    let failed = course.deployment.filter(|it| it.status.phase == DeploymentPhase::Failed && !it.status.stable);
    let Some((failed, good)) = failed.and_then(|it| Some((it, way_back(context, &it.status)?))) else { return };
    let why = format!(
        "version {} has failed, and the job is back at version {}: {}",
        context.version, good.version, failed.status.message
    );
    let rollout = own(context).find(|it| it.spec.version == good.version).map(|it| &it.status.groups[..]);
    let (job, earlier) = (context.job, course::as_kept(context, good));
    let patch = job.spec().reverting_to(&job.status, earlier, rollout.unwrap_or_default(), &why);
    plan.push(context.job.handle.swap(Verb::Patch, patch));
    plan.tell(Note::warning(&context.job.handle, "Reverted", why));
}

fn ended(mut status: DeploymentStatus, phase: DeploymentPhase, (reason, message): Cause) -> DeploymentStatus {
    let message = format!("{message:.LONGEST_MESSAGE$}");
    status.groups.iter_mut().for_each(|group| group.progress_deadline = None);
    DeploymentStatus { phase, reason: reason.into(), message, ..status }
}

fn news(DeploymentRecord { handle, spec, status: before }: &DeploymentRecord, after: &DeploymentStatus) -> Vec<Note> {
    let normal = |reason: &str, what: &str| Note::normal(handle, reason, format!("version {}{what}", spec.version));
    let cause = format!(": {}", after.message);
    let phase = match after.phase {
        _ if after.phase == before.phase => None,
        DeploymentPhase::Running => Some(normal("RolloutResumed", " goes on")),
        DeploymentPhase::Paused => Some(normal("RolloutPaused", " is paused")),
        DeploymentPhase::Successful => Some(normal("RolloutSucceeded", " is healthy in every slot")),
        DeploymentPhase::Cancelled => Some(normal("RolloutCancelled", &cause)),
        DeploymentPhase::Failed => {
            Some(Note::warning(handle, "RolloutFailed", format!("version {}{cause}", spec.version)))
        }
    };
    let started = (before.groups.is_empty() && !after.groups.is_empty())
        .then(|| normal("RolloutStarted", " is being rolled out"));
    let waits = after.reason == DeploymentStatus::AWAITING_PROMOTION && before.reason != after.reason;
    let promoted = (after.promoted && !before.promoted).then(|| normal("Promoted", " has passed its canaries"));
    [started, waits.then(|| normal(DeploymentStatus::AWAITING_PROMOTION, &cause)), promoted, phase]
        .into_iter()
        .flatten()
        .collect()
}
