//! Keeps a Deployment for each version of a service: its counts, its deadline and its verdict.

use drover_schemas::protocol::{Verb, Write};
use drover_schemas::{Deployment, DeploymentPhase, DeploymentSpec, DeploymentStatus, GroupProgress};

use super::group::GroupReport;
use super::{Context, versions};
use crate::Plan;
use crate::view::DeploymentRecord;

const UNHEALTHY: &str = "Unhealthy";

fn own<'a>(context: &'a Context<'_>) -> impl Iterator<Item = &'a DeploymentRecord> {
    context.family.deployments.values().filter(|deployment| deployment.handle.is_owned_by(&context.job.handle))
}

/// A version that has proved unhealthy replaces no further allocation. One that was merely late, as for want of nodes,
/// goes on within its budget once it can.
pub(super) fn is_halted(context: &Context<'_>) -> bool {
    own(context).any(|it| it.version == context.version && it.status.reason == UNHEALTHY)
}

/// Returns why the current version's rollout has failed, if it has.
pub(super) fn plan(context: &Context<'_>, reports: &[GroupReport], plan: &mut Plan) -> Option<String> {
    let name = versions::name(context);
    if !context.job.spec.stop && !context.family.deployments.contains_key(&name) {
        plan.push(Write::create(&Deployment::new(
            context.child_metadata(name),
            DeploymentSpec { version: context.version },
        )));
    }
    let mut failure = None;
    for DeploymentRecord { handle, version, status: stored } in own(context) {
        let status = match stored.phase {
            DeploymentPhase::Running if *version != context.version => {
                let message = format!("version {} has taken its place", context.version);
                end(stored.groups.clone(), DeploymentPhase::Cancelled, "Superseded", message)
            }
            DeploymentPhase::Running if context.job.spec.stop => {
                end(stored.groups.clone(), DeploymentPhase::Cancelled, "Stopped", "the job was stopped".into())
            }
            DeploymentPhase::Running => advance(context, stored, reports, plan),
            _ => stored.clone(),
        };
        if status != *stored {
            plan.push(handle.write(Verb::SetStatus, &status));
        }
        if *version == context.version && status.phase == DeploymentPhase::Failed {
            failure = Some(status.message);
        }
        versions::delete_if_old(context, handle, *version, plan);
    }
    failure
}

fn advance(
    context: &Context<'_>,
    stored: &DeploymentStatus,
    reports: &[GroupReport],
    plan: &mut Plan,
) -> DeploymentStatus {
    let (mut groups, mut failure) = (Vec::new(), None);
    for (group, report) in context.job.spec.groups.iter().zip(reports) {
        let (desired, healthy, limit) =
            (report.status.desired, report.status.healthy, group.update.progress_deadline());
        let before = stored.groups.iter().find(|before| before.name == group.name);
        let standing =
            before.filter(|before| healthy <= before.peak_healthy).and_then(|before| before.progress_deadline);
        let progress_deadline = (healthy < desired).then(|| standing.unwrap_or(context.now.time + limit));
        if let Some(cause) = &report.broken {
            failure = Some((UNHEALTHY, format!("group {}: {cause}", group.name)));
        } else if failure.is_none()
            && progress_deadline.is_some_and(|deadline| plan.has_been_missed(deadline, context.view, context.now))
        {
            let held_by =
                if report.status.message.is_empty() { String::new() } else { format!(": {}", report.status.message) };
            failure = Some(("ProgressDeadline", format!("group {} made no progress for {limit}{held_by}", group.name)));
        }
        groups.push(GroupProgress {
            name: group.name.clone(),
            desired,
            placed: report.placed,
            healthy,
            unhealthy: report.unhealthy,
            peak_healthy: before.map_or(0, |before| before.peak_healthy).max(healthy).min(desired),
            progress_deadline,
        });
    }
    match failure {
        Some((reason, message)) => end(groups, DeploymentPhase::Failed, reason, message),
        None if groups.iter().all(|group| group.healthy == group.desired) => {
            end(groups, DeploymentPhase::Successful, "", String::new())
        }
        None => DeploymentStatus { groups, ..DeploymentStatus::default() },
    }
}

fn end(mut groups: Vec<GroupProgress>, phase: DeploymentPhase, reason: &str, message: String) -> DeploymentStatus {
    groups.iter_mut().for_each(|group| group.progress_deadline = None);
    DeploymentStatus { phase, reason: reason.into(), message, groups }
}
