//! Numbers a job's specs, and records each as a JobVersion.

use drover_schemas::protocol::Write;
use drover_schemas::{JobVersion, JobVersionSpec};

use super::Context;
use crate::Plan;
use crate::view::{Family, JobRecord};

/// A JobVersion and the status are separate writes, so either may be the one that knows the latest number.
pub(super) fn current(family: &Family, job: &JobRecord) -> u32 {
    let kept = family.versions.values().filter(|kept| kept.handle.is_owned_by(&job.handle));
    let known = kept.map(|kept| (kept.version, &kept.blueprint.version_hash));
    let known = known.chain([(job.status.version, &job.status.version_hash)]);
    let latest = known.clone().map(|(version, _)| version).max().unwrap_or(0);
    let is_latest =
        known.filter(|(version, _)| *version == latest).all(|(_, hash)| *hash == job.blueprint.version_hash);
    if is_latest { latest } else { latest.saturating_add(1) }
}

/// The name of a version's JobVersion, and of its Deployment.
pub(super) fn name(context: &Context<'_>, version: u32) -> String {
    format!("{}-v{version}", context.job.handle.name)
}

pub(super) fn record(context: &Context<'_>, plan: &mut Plan) {
    let name = name(context, context.version);
    // An earlier job's object of this name is on its way out, and its going makes this job due again.
    if !context.family.versions.contains_key(&name) {
        let spec = JobVersionSpec { version: context.version, job: context.job.spec().versioned() };
        plan.push(Write::create(&JobVersion::new(context.child_metadata(name), spec)));
    }
}
