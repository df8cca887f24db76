//! Folds the outcomes of allocations into the history that is stored with their job.
//!
//! Recording an allocation twice changes nothing the second time. That is how the planner knows that the stored
//! history has it, and that the allocation may go.

use drover_schemas::{AllocationPhase, Group, JobType, SlotHistory, SlotRetry, Time, reason};

use crate::view::AllocationRecord;

pub(super) fn retry_of(history: &SlotHistory, index: u32) -> Option<&SlotRetry> {
    history.retries.binary_search_by_key(&index, |retry| retry.index).ok().map(|at| &history.retries[at])
}

/// Whether the slot gets no further allocation in this run.
pub(super) fn is_settled(history: &SlotHistory, index: u32) -> bool {
    history.completed.contains(index) || history.exhausted.contains(index)
}

pub(super) fn forget_retry(history: &mut SlotHistory, index: u32) {
    if let Ok(at) = history.retries.binary_search_by_key(&index, |retry| retry.index) {
        history.retries.remove(at);
    }
}

/// Returns whether this was news. A success counts whenever it is reported, even of an allocation that was lost.
pub(super) fn record_success(history: &mut SlotHistory, index: u32) -> bool {
    forget_retry(history, index);
    history.exhausted.remove(index);
    history.completed.insert(index)
}

/// Returns whether this was news. As a slot's success, that of one of its tasks counts whenever it is reported.
pub(super) fn record_done_tasks(history: &mut SlotHistory, index: u32, tasks: &[String]) -> bool {
    if tasks.is_empty() || is_settled(history, index) {
        return false;
    }
    let at = history.retries.binary_search_by_key(&index, |retry| retry.index).unwrap_or_else(|at| {
        history.retries.insert(at, SlotRetry { index, ..SlotRetry::default() });
        at
    });
    let done = &mut history.retries[at].done_tasks;
    let known = done.len();
    done.extend(tasks.iter().cloned());
    done.len() > known
}

/// Returns whether this was news.
pub(super) fn record_failure(
    history: &mut SlotHistory,
    allocation: &AllocationRecord,
    group: &Group,
    now: Time,
) -> bool {
    let AllocationRecord { spec, status, .. } = allocation;
    let lost = status.phase == AllocationPhase::Lost;
    let unknown = lost || status.reason == reason::OUTCOME_UNKNOWN;
    let is_final = unknown && !group.disconnect.replace();
    // A lost node is no fault of the slot's, and the node's timeout has been back-off enough.
    let counts = is_final || (status.phase == AllocationPhase::Failed && (unknown || !allocation.was_stopped()));
    let earlier = retry_of(history, spec.index).cloned().unwrap_or_default();
    if !counts || is_settled(history, spec.index) || earlier.serial >= spec.serial {
        return false;
    }

    let blameless = unknown || [reason::NOT_ACKNOWLEDGED, reason::PORT_IN_USE].contains(&&*status.reason);
    let policy = &group.reschedule;
    let retry = SlotRetry {
        index: spec.index,
        attempts: earlier.attempts.saturating_add((!blameless).into()),
        setbacks: earlier.setbacks.saturating_add(blameless.into()),
        serial: spec.serial,
        done_tasks: earlier.done_tasks.clone(),
        node: spec.node_name.clone(),
        retry_at: status.finished_at.unwrap_or(now)
            + policy.delay().backed_off(earlier.attempts.saturating_add(earlier.setbacks), policy.max_delay()),
    };
    history.last_failure = format!("{}: {:.400}", allocation.handle.name, status.message);
    forget_retry(history, spec.index);
    if is_final || policy.attempts(spec.job_type).is_some_and(|limit| retry.attempts > limit) {
        history.exhausted.insert(spec.index);
    } else {
        history.retries.insert(history.retries.partition_point(|other| other.index < spec.index), retry);
    }
    true
}

/// A service's slot starts afresh when it is scaled away or stopped. A batch slot's past holds for the whole run.
pub(super) fn remembered_slots(job_type: JobType, wanted: u32) -> u32 {
    if job_type == JobType::Service { wanted } else { u32::MAX }
}
