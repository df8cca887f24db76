//! Folds the outcomes of allocations into the history that is stored with their job.
//!
//! Recording an allocation twice changes nothing the second time. That is how the planner knows that the stored
//! history has it, and that the allocation may go.

use std::collections::BTreeSet;

use drover_schemas::{AllocationPhase, Duration, IndexSet, SlotHistory, SlotRetry, reason};

use crate::job::{Context, size};
use crate::view::{AllocationRecord, Template};

/// The history of the allocations of one template.
pub(super) struct Ledger<'a> {
    context: &'a Context<'a>,
    template: &'a Template,
    pub history: SlotHistory,
    /// Slots whose failure the history has no room for yet. Their allocations stay held.
    pub deferred: BTreeSet<u32>,
    /// Slots of which the stored history does not say the same.
    pub news: BTreeSet<u32>,
    /// The slots that are asked for, and how many entries others have. Those take no turn away.
    desired: IndexSet,
    dormant: usize,
    most_retries: usize,
}

impl<'a> Ledger<'a> {
    pub fn open(context: &'a Context<'a>, template: &'a Template, stored: SlotHistory) -> Self {
        let hash = format!("{}{}", template.process_hash, template.checks_hash);
        // Counted from the stored serial, so that the run is the same one if its first status write is lost.
        let first_serial = context.job.status.serial.saturating_add(1);
        let history =
            if stored.hash == hash { stored } else { SlotHistory { hash, first_serial, ..SlotHistory::default() } };
        Self {
            context,
            template,
            history,
            deferred: BTreeSet::new(),
            news: BTreeSet::new(),
            desired: IndexSet::below(u32::MAX),
            dormant: 0,
            most_retries: size::most_retries(context, &template.group),
        }
    }

    /// A batch allocation must be of this very run: going back to earlier tasks does not revive their completions.
    pub fn covers(&self, allocation: &AllocationRecord) -> bool {
        allocation.template().behaves_as(self.template)
            && (!allocation.spec.job_type.is_finite() || allocation.spec.serial >= self.history.first_serial)
    }

    pub fn retry_of(&self, index: u32) -> Option<&SlotRetry> {
        self.position(index).ok().map(|at| &self.history.retries[at])
    }

    /// Whether the slot gets no further allocation in this run.
    pub fn is_settled(&self, index: u32) -> bool {
        self.history.completed.contains(index) || self.history.exhausted.contains(index)
    }

    pub fn is_crowded(&self) -> bool {
        self.history.retries.len().saturating_sub(self.dormant) >= self.most_retries
    }

    pub fn set_aside_all_but(&mut self, desired: &IndexSet) {
        self.dormant = self.history.retries.iter().filter(|retry| !desired.contains(retry.index)).count();
        self.desired = desired.clone();
    }

    /// The other slots start afresh if they come back.
    pub fn keep_only(&mut self, slots: &IndexSet) {
        let SlotHistory { retries, exhausted, .. } = &mut self.history;
        retries.retain(|retry| slots.contains(retry.index));
        *exhausted = exhausted.without(&exhausted.without(slots));
    }

    /// For a slot that was given up, and whose lost allocation turns out to be running.
    pub fn reopen(&mut self, index: u32) {
        self.news.extend(self.history.exhausted.contains(index).then_some(index));
        self.history.exhausted.remove(index);
    }

    pub fn record(&mut self, index: u32, allocation: &AllocationRecord) {
        let is_full = if self.desired.contains(index) {
            self.is_crowded()
        } else {
            self.history.retries.len() >= self.most_retries
        };
        let needs_entry = allocation.status.phase == AllocationPhase::Failed || !allocation.done_tasks.is_empty();
        let has_no_room = is_full && self.retry_of(index).is_none() && !self.is_settled(index);
        let is_news = if allocation.status.succeeded {
            self.record_success(index)
        } else if has_no_room && needs_entry && allocation.is_held() {
            self.deferred.insert(index);
            true
        } else {
            self.record_done_tasks(index, &allocation.done_tasks)
                | (allocation.is_held() && self.record_failure(index, allocation))
        };
        self.news.extend(is_news.then_some(index));
    }

    fn position(&self, index: u32) -> Result<usize, usize> {
        self.history.retries.binary_search_by_key(&index, |retry| retry.index)
    }

    fn forget_retry(&mut self, index: u32) {
        if let Ok(at) = self.position(index) {
            self.history.retries.remove(at);
        }
    }

    fn entry(&mut self, index: u32) -> &mut SlotRetry {
        let at = self.position(index).unwrap_or_else(|at| {
            self.history.retries.insert(at, SlotRetry { index, ..SlotRetry::default() });
            at
        });
        &mut self.history.retries[at]
    }

    /// Returns whether this was news. A success counts whenever it is reported, even of an allocation that was lost.
    fn record_success(&mut self, index: u32) -> bool {
        self.forget_retry(index);
        self.history.exhausted.remove(index);
        self.history.completed.insert(index)
    }

    /// Returns whether this was news. As a slot's success, that of one of its tasks counts whenever it is reported.
    fn record_done_tasks(&mut self, index: u32, tasks: &[String]) -> bool {
        if tasks.is_empty() || self.is_settled(index) {
            return false;
        }
        let done = &mut self.entry(index).done_tasks;
        let known = done.len();
        done.extend(tasks.iter().cloned());
        done.len() > known
    }

    /// Returns whether this was news.
    fn record_failure(&mut self, index: u32, allocation: &AllocationRecord) -> bool {
        let (AllocationRecord { spec, status, .. }, group) = (allocation, &self.template.group);
        let unknown = status.phase == AllocationPhase::Lost || status.reason == reason::OUTCOME_UNKNOWN;
        let is_final = unknown && !group.disconnect.replace();
        // A lost node is no fault of the slot's, and the node's timeout has been back-off enough.
        let counts = is_final || (status.phase == AllocationPhase::Failed && (unknown || !allocation.was_stopped()));
        if !counts
            || self.is_settled(index)
            || self.retry_of(index).is_some_and(|earlier| earlier.serial >= spec.serial)
        {
            return false;
        }

        let is_withdrawn = [reason::NOT_ACKNOWLEDGED, reason::NODE_EXHAUSTED].contains(&&*status.reason);
        let blameless = unknown || is_withdrawn || status.reason == reason::PORT_IN_USE;
        let (policy, ended_at) = (&group.reschedule, status.finished_at.unwrap_or(self.context.now.time));
        let retry = self.entry(index);
        let delay = match retry.attempts.saturating_add(retry.setbacks) {
            // It has waited already, and its node gets no more.
            0 if is_withdrawn => Duration::ZERO,
            earlier => policy.delay().backed_off(earlier, policy.max_delay()),
        };
        retry.attempts = retry.attempts.saturating_add((!blameless).into());
        retry.setbacks = retry.setbacks.saturating_add(blameless.into());
        (retry.serial, retry.node, retry.retry_at) = (spec.serial, spec.node_name.clone(), ended_at + delay);
        if is_final || policy.attempts(spec.job_type).is_some_and(|limit| retry.attempts > limit) {
            self.forget_retry(index);
            self.history.exhausted.insert(index);
        }
        self.history.last_failure = format!("{}: {:.400}", allocation.handle.name, status.message);
        true
    }
}
