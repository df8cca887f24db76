//! Removes what a job no longer needs: finished allocations, and old versions with their Deployments.

use std::cell::LazyCell;
use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use drover_schemas::protocol::Verb;
use drover_schemas::{AllocationPhase, Duration, Group};

use super::{Context, rollout};
use crate::Plan;
use crate::view::{AllocationRecord, Handle, VersionRecord};

/// How many finished allocations one slot and one group keep, however young they are.
const KEPT_PER_SLOT: usize = 5;
const KEPT_PER_GROUP: usize = 1000;
const KEPT_VERSIONS: u32 = 10;
/// A withdrawn allocation is all that shows that its node lags, and all that the agent can answer.
const LAG_REMEMBERED_FOR: Duration = Duration::minutes(60);

/// `has_news` says that the job's status is only now being written.
pub(super) fn plan(context: &Context<'_>, has_news: bool, plan: &mut Plan) {
    for (group, allocations) in &context.allocations {
        let group = context.job.spec().groups.iter().find(|it| it.name == *group);
        collect_allocations(context, allocations, group, has_news, plan);
    }
    collect_versions(context, plan);
}

/// The names of the ended allocations that have their slots' sticky disks. An agent removes a disk with its allocation.
fn holders_of_disks<'a>(
    context: &Context<'_>,
    allocations: &[&'a AllocationRecord],
    group: &Group,
) -> HashSet<&'a str> {
    let job_type = context.job.spec().job_type;
    let slots = match () {
        () if job_type.is_per_node() => context.view.nodes.names().count(),
        () if job_type.is_finite() => 0,
        () => group.count() as usize,
    };
    // One that is still pending may have yet to take the disk over.
    let has_had_disk = |it: &&AllocationRecord| {
        it.status.acknowledged && !it.spec.canary && (!it.is_live() || it.status.phase == AllocationPhase::Running)
    };
    // One that has ended before any launch may have taken the disk or not, so the last that surely has stays too.
    let (mut seen, mut settled) = (HashSet::new(), HashSet::new());
    let latest = allocations.iter().copied().rev().filter(has_had_disk).filter(|&it| {
        let is_latest = seen.insert(it.spec.slot());
        (!it.is_unlaunched && settled.insert(it.spec.slot())) || is_latest
    });
    latest.filter(|it| !it.is_live()).take(2 * slots.max(KEPT_PER_GROUP)).map(|it| it.handle.name.as_str()).collect()
}

/// `group` is `None` once it has left the spec.
fn collect_allocations(
    context: &Context<'_>,
    allocations: &[&AllocationRecord],
    group: Option<&Group>,
    has_news: bool,
    plan: &mut Plan,
) {
    let is_released = |it: &&AllocationRecord| !(it.is_live() || it.may_return() || it.is_held() || it.handle.deleting);
    let mut latest_first: Vec<&AllocationRecord> = allocations.iter().copied().filter(is_released).collect();
    latest_first.sort_by_key(|allocation| Reverse((allocation.status.finished_at, allocation.spec.serial)));
    let has_failed = |it: &&AllocationRecord| it.status.phase == AllocationPhase::Failed && !it.status.was_given_up();
    let last_failure = latest_first.iter().position(has_failed).filter(|_| group.is_some());
    let sticky = group.filter(|group| group.ephemeral_disk.sticky);
    let with_disks = sticky.map(|group| holders_of_disks(context, allocations, group)).unwrap_or_default();
    let mut ranks: HashMap<(u32, &str), usize> = HashMap::new();
    for (position, allocation) in latest_first.into_iter().enumerate() {
        let rank = ranks.entry(allocation.spec.slot()).and_modify(|rank| *rank += 1).or_default();
        let kept_for = match () {
            () if Some(position) == last_failure || with_disks.contains(allocation.handle.name.as_str()) => continue,
            // It can report a success after it has been released.
            () if has_news
                && allocation.status.phase == AllocationPhase::Lost
                && allocation.status.late_phase.is_some() =>
            {
                continue;
            }
            () if allocation.shows_lag() => context.config.gc_after.max(LAG_REMEMBERED_FOR),
            () if *rank >= KEPT_PER_SLOT || position >= KEPT_PER_GROUP => Duration::ZERO,
            () => context.config.gc_after,
        };
        if plan.has_passed(allocation.status.finished_at.unwrap_or_default() + kept_for, context.now) {
            plan.tidy(|| allocation.handle.swap(Verb::Delete, ()));
        }
    }
}

/// Those stay that the job could still go back to: to fill a slot, to revert, or for `drover rollout undo`.
fn collect_versions(context: &Context<'_>, plan: &mut Plan) {
    let Context { family, version: current, .. } = *context;
    let (stable, promoted) = (rollout::last_stable(context), rollout::last_promoted(context));
    // These compare whole specs, which most plans can do without.
    let undo_targets = LazyCell::new(|| {
        let after_revert = stable.filter(|_| context.job.status.stable_version != Some(current));
        let specs = [Some(context.job.spec()), after_revert.map(|good| &good.blueprint.spec)];
        specs.map(|spec| rollout::undo_target(context, spec?))
    });
    let mut collect = |object: &Handle, version: u32| {
        let is_among = |needed: [Option<&VersionRecord>; 2]| needed.iter().flatten().any(|it| it.version == version);
        if version >= current || object.deleting || is_among([stable, promoted]) {
            return;
        }
        let superseded_at =
            family.versions.values().filter(|it| it.version > version).map(|it| it.handle.created).min();
        let is_old = current - version >= KEPT_VERSIONS
            || superseded_at.is_some_and(|time| plan.has_passed(time + context.config.gc_after, context.now));
        if is_old && !is_among(*undo_targets) {
            plan.tidy(|| object.write(Verb::Delete, ()));
        }
    };
    family.versions.values().for_each(|kept| collect(&kept.handle, kept.version));
    let ended = family.deployments.values().filter(|deployment| deployment.status.phase.is_final());
    ended.for_each(|deployment| collect(&deployment.handle, deployment.spec.version));
}
