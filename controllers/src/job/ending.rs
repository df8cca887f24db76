//! The ways in which the controllers end an allocation, let go of it, and remove it.

use std::cmp::Reverse;

use drover_schemas::names::OUTCOME_FINALIZER;
use drover_schemas::protocol::Verb;
use drover_schemas::{AGENT_STOPPED, AllocationPhase, CLEAN_EXIT_GRACE, Condition, Desired, Duration, Time, reason};
use serde_json::json;

use crate::view::AllocationRecord;
use crate::{Now, Plan, View};

/// How many finished allocations one slot keeps, however young they are.
const KEPT_PER_SLOT: usize = 5;

pub(super) fn stop(allocation: &AllocationRecord, plan: &mut Plan) {
    if allocation.should_run() {
        plan.offer(|| allocation.handle.write(Verb::Patch, json!({"spec": {"desired": Desired::Stop}})));
    }
}

/// Ends a live allocation whose agent will not: it never acknowledged it, or its node is lost.
///
/// The write is a compare-and-swap, as the agent's acknowledgement is, so exactly one of the two wins.
pub(super) fn give_up_on(allocation: &AllocationRecord, view: &View, now: Now, plan: &mut Plan) {
    let node = &allocation.spec.node_name;
    let readiness = view.nodes.get(node).and_then(|node| node.status.conditions.get(Condition::READY));
    let down = readiness.filter(|ready| !ready.holds());
    let (deadline, phase, reason) = if !allocation.status.acknowledged {
        let deadline = allocation.status.deadline.filter(|_| readiness.is_some_and(Condition::holds));
        (deadline.unwrap_or_default(), AllocationPhase::Failed, reason::NOT_ACKNOWLEDGED)
    } else if readiness.is_some_and(Condition::holds) {
        return;
    } else {
        let lost_after = allocation.spec.group.group.disconnect.lost_after(allocation.spec.job_type);
        let grace = |down: &Condition| if down.reason == AGENT_STOPPED { CLEAN_EXIT_GRACE } else { Duration::ZERO };
        // A node that has been deleted is lost at once.
        let deadline = down.map_or(Time::default(), |down| down.last_transition_time + grace(down) + lost_after);
        (deadline, AllocationPhase::Lost, reason::NODE_LOST)
    };
    if plan.has_been_missed(deadline, view, now) {
        let what = if phase == AllocationPhase::Lost { "is lost" } else { "did not acknowledge it" };
        let status = json!({"phase": phase, "reason": reason, "message": format!("node {node} {what}")});
        plan.offer(|| allocation.handle.swap(Verb::PatchStatus, status));
    }
}

/// Lets a finished allocation be deleted. The caller has made sure that nothing more is to be learned from it.
pub(super) fn release(allocation: &AllocationRecord, plan: &mut Plan) {
    if !allocation.is_live() && allocation.handle.has_finalizer(OUTCOME_FINALIZER) {
        plan.offer(|| allocation.handle.release(OUTCOME_FINALIZER));
    }
}

/// Deletes released allocations by age and by count.
pub(super) fn collect(mut allocations: Vec<&AllocationRecord>, after: Duration, now: Now, plan: &mut Plan) {
    fn slot<'a>(allocation: &&'a AllocationRecord) -> (&'a str, u32) {
        (&allocation.spec.group.group.name, allocation.spec.index)
    }
    allocations.retain(|it| !it.is_live() && !it.handle.deleting && !it.handle.has_finalizer(OUTCOME_FINALIZER));
    allocations.sort_by_key(|allocation| (slot(allocation), Reverse(allocation.spec.serial)));
    for newest_first in allocations.chunk_by(|a, b| slot(a) == slot(b)) {
        for (rank, allocation) in newest_first.iter().enumerate() {
            if rank >= KEPT_PER_SLOT || plan.has_passed(allocation.status.finished_at.unwrap_or_default() + after, now)
            {
                plan.offer(|| allocation.handle.swap(Verb::Delete, ()));
            }
        }
    }
}
