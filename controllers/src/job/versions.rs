//! Numbers a job's specs, and keeps the latest few as JobVersions.

use drover_schemas::protocol::{Verb, Write};
use drover_schemas::{JobVersion, JobVersionSpec};

use super::Context;
use crate::Plan;
use crate::view::{Family, Handle, JobRecord};

const KEPT_VERSIONS: u32 = 10;

/// A JobVersion and the status are separate writes, so either may be the one that knows the latest number.
pub(super) fn current(family: &Family, job: &JobRecord, hash: &str) -> u32 {
    let kept = family.versions.values().filter(|kept| kept.handle.is_owned_by(&job.handle));
    let known = kept.map(|kept| (kept.version, &*kept.hash)).chain([(job.status.version, &*job.status.version_hash)]);
    let latest = known.clone().map(|(version, _)| version).max().unwrap_or(0);
    let is_latest = known.filter(|(version, _)| *version == latest).all(|(_, known)| known == hash);
    if is_latest { latest } else { latest.saturating_add(1) }
}

/// The name of the current version's JobVersion, and of its Deployment.
pub(super) fn name(context: &Context<'_>) -> String {
    format!("{}-v{}", context.job.handle.name, context.version)
}

pub(super) fn plan(context: &Context<'_>, plan: &mut Plan) {
    let name = name(context);
    // An earlier job's object of this name is on its way out, and its going makes this job due again.
    if !context.family.versions.contains_key(&name) {
        let spec = JobVersionSpec { version: context.version, job: context.job.spec.versioned() };
        plan.push(Write::create(&JobVersion::new(context.child_metadata(name), spec)));
    }
    for kept in context.family.versions.values() {
        delete_if_old(context, &kept.handle, kept.version, plan);
    }
}

pub(super) fn delete_if_old(context: &Context<'_>, object: &Handle, version: u32, plan: &mut Plan) {
    if context.version.saturating_sub(version) >= KEPT_VERSIONS && !object.deleting {
        plan.offer(|| object.write(Verb::Delete, ()));
    }
}
