//! Which slots a service keeps when its count changes, and whose doing that count is.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use drover_schemas::{AllocationPhase, Group, GroupStatus, IndexSet, Rescale, reason};

use crate::job::Context;
use crate::job::placement::{Occupant, suitability, surplus};
use crate::view::{AllocationRecord, NodeRecord, Template};

/// How much speaks for keeping an allocation, before the preferences of placement. The least goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Standing {
    health: Health,
    tenure: Tenure,
    /// Whether it needs no replacement to be of the version that empty slots get.
    is_up_to_date: bool,
    has_canary: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Health {
    Failing,
    Pending,
    Unproven,
    Serving,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tenure {
    /// Its node no longer satisfies the constraints.
    Misplaced,
    /// It is being drained or preempted.
    Leaving,
    /// Its node takes no such work at present.
    Tolerated,
    Welcome,
}

/// Scaling up fills the gaps that scaling down has left first.
pub(super) fn resized(context: &Context<'_>, group: &Group, target: &Template, stored: &GroupStatus) -> IndexSet {
    let mut slots = if stored.slots.is_empty() { IndexSet::below(stored.desired) } else { stored.slots.clone() };
    let count = group.count();
    if slots.len() > count {
        let occupants = occupants(context, context.allocations_of(&group.name), target, &slots);
        let mut empty = Vec::from_iter(slots.without(&occupants.iter().map(|it| it.index).collect()).iter());
        let retried: HashSet<u32> = stored.history.retries.iter().map(|retry| retry.index).collect();
        empty
            .sort_by_key(|index| Reverse((stored.history.exhausted.contains(*index), retried.contains(index), *index)));
        let (excess, mut going) = ((slots.len() - count) as usize, empty);
        going.truncate(excess);
        going.extend(surplus(context.view, target, occupants, excess - going.len()));
        going.sort_unstable();
        slots = slots.without(&going.into_iter().collect());
    }
    let gaps = IndexSet::below(count).without(&slots);
    slots.union(&gaps.iter().take(count.saturating_sub(slots.len()) as usize).collect())
}

/// By rising index. A slot that is being handed over counts as the better of its two allocations.
fn occupants<'a>(
    context: &Context<'a>,
    allocations: &[&AllocationRecord],
    target: &Template,
    slots: &IndexSet,
) -> Vec<Occupant<'a, Standing>> {
    let running = || allocations.iter().filter(|it| it.should_run() && slots.contains(it.spec.index));
    let on_trial: HashSet<u32> = running().filter(|it| it.spec.canary).map(|it| it.spec.index).collect();
    let mut best: BTreeMap<u32, Occupant<'a, Standing>> = BTreeMap::new();
    for allocation in running().filter(|it| !it.spec.canary) {
        let (index, Some(node)) = (allocation.spec.index, context.view.nodes.get(&allocation.spec.node_name)) else {
            continue;
        };
        let standing = Standing {
            health: health(allocation, node),
            tenure: match () {
                () if !target.admits(&node.labels) => Tenure::Misplaced,
                () if node.spec.drain.is_some() || allocation.spec.preemption.is_some() => Tenure::Leaving,
                () if suitability(context.view, node, allocation.template()).is_err() => Tenure::Tolerated,
                () => Tenure::Welcome,
            },
            is_up_to_date: allocation.template().process_hash == target.process_hash,
            has_canary: on_trial.contains(&index),
        };
        if best.get(&index).is_none_or(|other| other.standing < standing) {
            best.insert(index, Occupant { index, node, standing });
        }
    }
    best.into_values().collect()
}

fn health(allocation: &AllocationRecord, node: &NodeRecord) -> Health {
    match () {
        () if !node.is_accounted_for() => Health::Failing,
        () if allocation.is_healthy() => Health::Serving,
        () if allocation.health() == Some(false) || allocation.status.reason == reason::CHECK_FAILING => {
            Health::Failing
        }
        () if allocation.status.phase == AllocationPhase::Pending => Health::Pending,
        () => Health::Unproven,
    }
}

/// For the group's status. A count that changes without a new version is an operator's or an autoscaler's, and stays.
pub(super) fn rescale(context: &Context<'_>, group: &Group, stored: &GroupStatus) -> Option<Rescale> {
    let status = &context.job.status;
    let count = group.count.filter(|_| stored.name == group.name)?;
    if count == stored.desired {
        return stored.rescale;
    }
    // A revert passes over the versions that were never good, and so over their counts.
    let has_passed_over =
        |earlier: &Rescale| Some(earlier.version) > status.stable_version && !context.job.spec().job_type.is_finite();
    let rescale =
        stored.rescale.filter(has_passed_over).unwrap_or(Rescale { version: context.version, from: stored.desired });
    Some(rescale).filter(|it| context.version != status.version && it.from != count)
}
