//! Which version each group of a job is to run at present, as its Deployments have it.

use drover_schemas::{DeploymentPhase, Group, JobSpec, KeptVersion};

use super::{STOPPED, own};
use crate::job::{Context, versions};
use crate::view::{AllocationRecord, DeploymentRecord, Template, VersionRecord};

/// A group's spec in one version.
#[derive(Clone, Copy)]
pub(in crate::job) struct Edition<'a> {
    pub template: &'a Template,
    pub version: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub(in crate::job) enum Stage {
    /// Outdated allocations are being replaced, if there are any.
    Rolling,
    /// The version waits for its promotion.
    Trial,
    Paused,
    /// The version has been rejected.
    Halted,
}

pub(in crate::job) struct Course<'a> {
    /// That of the current version.
    pub deployment: Option<&'a DeploymentRecord>,
    pub stage: Stage,
    /// In the order of the spec.
    pub groups: Vec<GroupCourse<'a>>,
}

#[derive(Clone, Copy)]
pub(in crate::job) struct GroupCourse<'a> {
    pub newest: Edition<'a>,
    /// What an empty slot gets: the newest only while that is rolling, and otherwise the last that was promoted.
    pub target: Edition<'a>,
    /// That one, if there is any.
    pub earlier: Option<Edition<'a>>,
    pub canaries: u32,
}

impl<'a> Course<'a> {
    pub fn of(context: &Context<'a>) -> Self {
        let job = context.job;
        // One that a stop has cancelled makes way for a new one.
        let deployment = own(context).find(|it| it.spec.version == context.version && it.status.reason != STOPPED);
        let is_promoted = deployment.is_some_and(|it| it.spec.promoted || has_passed(it));
        let promoted = last_promoted(context);
        let mut groups: Vec<GroupCourse<'a>> = Vec::new();
        for (group, template) in job.spec().groups.iter().zip(job.blueprint.templates()) {
            let newest = Edition { template, version: context.version };
            let earlier = fallback(context, promoted, newest);
            let is_on_trial =
                !is_promoted && earlier.is_some_and(|it| needs_trial(context, deployment, group, newest, it));
            let canaries = if is_on_trial { group.update.canary.min(group.count()) } else { 0 };
            groups.push(GroupCourse { newest, target: earlier.unwrap_or(newest), earlier, canaries });
        }
        let has_canaries = groups.iter().any(|group| group.canaries > 0);
        let stage = match deployment {
            Some(it) if it.status.is_stable() => Stage::Rolling,
            Some(it) if is_rejected(it, has_canaries) => Stage::Halted,
            Some(it) if it.spec.paused && it.status.phase != DeploymentPhase::Successful => Stage::Paused,
            _ if has_canaries => Stage::Trial,
            _ => Stage::Rolling,
        };
        for group in &mut groups {
            match stage {
                Stage::Rolling => group.target = group.newest,
                Stage::Halted => group.canaries = 0,
                Stage::Trial | Stage::Paused => {}
            }
        }
        Self { deployment, stage, groups }
    }

    pub fn has_canaries(&self) -> bool {
        self.groups.iter().any(|group| group.canaries > 0)
    }
}

fn has_passed(deployment: &DeploymentRecord) -> bool {
    deployment.status.promoted
        || deployment.status.is_stable()
        || deployment.status.phase == DeploymentPhase::Successful
}

fn is_rejected(deployment: &DeploymentRecord, has_canaries: bool) -> bool {
    match deployment.status.phase {
        DeploymentPhase::Running | DeploymentPhase::Paused => deployment.spec.cancelled,
        DeploymentPhase::Cancelled => true,
        DeploymentPhase::Failed => !deployment.status.is_only_late() || has_canaries || deployment.spec.cancelled,
        DeploymentPhase::Successful => false,
    }
}

/// The latest earlier version whose Deployment passes `test`.
fn latest<'a>(context: &Context<'a>, test: impl Fn(&DeploymentRecord) -> bool) -> Option<&'a VersionRecord> {
    let passing = own(context).filter(|it| it.spec.version < context.version && test(it));
    let kept = passing.filter_map(|it| context.family.versions.get(&versions::name(context, it.spec.version)));
    kept.filter(|kept| kept.handle.is_owned_by(&context.job.handle)).max_by_key(|kept| kept.version)
}

pub(in crate::job) fn last_stable<'a>(context: &Context<'a>) -> Option<&'a VersionRecord> {
    latest(context, |it| it.status.is_stable())
}

/// Where `drover rollout undo` would take the job, if its current version had this spec.
pub(in crate::job) fn undo_target<'a>(context: &Context<'a>, from: &JobSpec) -> Option<&'a VersionRecord> {
    let mut versions = context.family.versions.values().filter(|kept| kept.handle.is_owned_by(&context.job.handle));
    let kept: Vec<KeptVersion<'a>> = versions.clone().map(|record| as_kept(context, record)).collect();
    let target = from.undo_target(context.version, &kept)?;
    versions.find(|record| record.version == target.number)
}

pub(super) fn as_kept<'a>(context: &Context<'a>, record: &'a VersionRecord) -> KeptVersion<'a> {
    let is_stable = own(context).any(|it| it.spec.version == record.version && it.status.is_stable());
    KeptVersion { number: record.version, spec: &record.blueprint.spec, is_stable }
}

/// A promotion counts unless the version was rejected afterwards.
pub(in crate::job) fn last_promoted<'a>(context: &Context<'a>) -> Option<&'a VersionRecord> {
    let was_overtaken = |it: &DeploymentRecord| it.status.phase != DeploymentPhase::Failed && !it.spec.cancelled;
    latest(context, |it| it.status.is_stable() || ((it.spec.promoted || it.status.promoted) && was_overtaken(it)))
}

/// Where no version has been promoted yet, it is the one that serves.
fn fallback<'a>(
    context: &Context<'a>,
    promoted: Option<&'a VersionRecord>,
    newest: Edition<'a>,
) -> Option<Edition<'a>> {
    let name = &newest.template.group.name;
    let recorded = promoted.and_then(|kept| {
        let template = kept.blueprint.templates().iter().find(|template| template.group.name == *name)?;
        Some(Edition { template, version: kept.version })
    });
    let serves = |it: &&&AllocationRecord| {
        it.should_run() && it.is_healthy() && !it.spec.canary && !it.template().behaves_as(newest.template)
    };
    recorded.or_else(|| {
        let serving = *context.allocations_of(name).iter().rev().find(serves)?;
        Some(Edition { template: serving.template(), version: serving.spec.job_version })
    })
}

/// Canaries protect what runs. Once a trial has begun it goes on, even if all of that is lost meanwhile.
fn needs_trial(
    context: &Context<'_>,
    deployment: Option<&DeploymentRecord>,
    group: &Group,
    newest: Edition<'_>,
    earlier: Edition<'_>,
) -> bool {
    let differs = |template: &Template| template.process_hash != newest.template.process_hash;
    let has_begun = || {
        let mut progress = deployment.into_iter().flat_map(|deployment| &deployment.status.groups);
        progress.any(|progress| progress.name == group.name && progress.desired_canaries > 0)
    };
    let is_at_stake =
        |it: &&AllocationRecord| (it.should_run() || it.may_return()) && (it.spec.canary || differs(it.template()));
    group.update.canary > 0
        && !context.job.spec().stop
        && differs(earlier.template)
        && (has_begun() || context.allocations_of(&group.name).iter().any(is_at_stake))
}
