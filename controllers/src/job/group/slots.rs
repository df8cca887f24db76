//! Gives each slot its holder, and beside that at most a canary or a successor. Whatever gets no seat is stopped.

use std::collections::{BTreeMap, HashMap};

use drover_schemas::ACKNOWLEDGE_WITHIN;
use drover_schemas::protocol::{Verb, Write, replacing};
use serde_json::json;

use super::GroupPlanner;
use crate::events::Note;
use crate::job::ending;
use crate::job::placement::Tally;
use crate::job::rollout::{Edition, Stage};
use crate::view::AllocationRecord;

#[derive(Clone, Copy, Default)]
pub(super) struct Slot<'a> {
    pub holder: Option<&'a AllocationRecord>,
    /// It takes over once it is healthy.
    pub successor: Option<&'a AllocationRecord>,
    pub canary: Option<&'a AllocationRecord>,
    /// One that has been told to end. The next waits for that, since it may need the same ports.
    pub vacating: Option<&'a AllocationRecord>,
    /// A lost one whose node is back. The slot waits to hear whether it still runs, and then takes it back.
    pub returning: Option<&'a AllocationRecord>,
    /// Whether this plan stops one, canaries aside. That write may fail, so nothing may be built on it yet.
    is_unsettled: bool,
}

impl<'a> Slot<'a> {
    fn vacate(&mut self, allocation: &'a AllocationRecord) {
        if !allocation.spec.canary {
            self.vacating = Some(allocation);
            self.is_unsettled |= allocation.should_run();
        }
    }

    /// Whether a further allocation could be made for it.
    pub fn is_calm(&self) -> bool {
        self.successor.is_none() && self.returning.is_none() && !self.is_unsettled
    }
}

impl<'a> GroupPlanner<'a> {
    pub(super) fn seat_allocations(&mut self) {
        self.find_misplaced();
        self.find_crowded();
        let mut by_slot: BTreeMap<u32, Vec<&'a AllocationRecord>> = BTreeMap::new();
        for allocation in self.allocations.iter().filter(|it| it.is_live() || it.is_missing()) {
            by_slot.entry(self.roster.index_of(allocation)).or_default().push(allocation);
        }
        for (index, allocations) in by_slot {
            let mut slot = self.seat(index, &allocations);
            for missing in allocations.iter().filter(|allocation| allocation.is_missing()) {
                self.settle_missing(index, missing, &mut slot);
            }
            self.tend(&slot);
            self.slots.insert(index, slot);
        }
    }

    /// Whether a lost allocation's agent is back, and has said that it still runs.
    pub(super) fn has_returned(&self, allocation: &AllocationRecord) -> bool {
        allocation.may_return() && allocation.status.late_phase.is_some() && self.is_reachable(allocation)
    }

    /// Whether it can be counted on. Nothing is known of one on a silent node, but a clean exit leaves tasks running.
    pub(super) fn is_serving(&self, allocation: &AllocationRecord) -> bool {
        allocation.is_healthy() && self.node_of(allocation).is_some_and(|node| node.is_accounted_for())
    }

    pub(super) fn is_reachable(&self, allocation: &AllocationRecord) -> bool {
        self.node_of(allocation).is_some_and(|node| node.is_ready)
    }

    /// A change of a node's labels moves nothing, but a change of what the job asks of its nodes does.
    fn find_misplaced(&mut self) {
        let (context, newest) = (self.context, self.course.newest.template);
        if self.job_type.is_finite() {
            return;
        }
        for allocation in self.allocations.iter().filter(|it| it.should_run()) {
            let own = &allocation.template().group;
            if (&own.constraints, &own.node_pool) != (&newest.group.constraints, &newest.group.node_pool)
                && self.node_of(allocation).is_some_and(|node| !newest.admits(&node.labels))
            {
                self.misplaced.insert(&allocation.handle.name);
                self.plan.interest.labels.extend(newest.constrained_labels());
            }
            // Or else a change in place would hand its agent a field that it does not know.
            if allocation.template().level < newest.level
                && self.node_of(allocation).is_some_and(|node| node.status.spec_level < newest.level)
            {
                self.misplaced.insert(&allocation.handle.name);
                self.plan.interest.nodes = true;
            }
        }
        if newest.group.distinct_hosts && !self.job_type.is_per_node() {
            let is_rival = |group: &str| context.job.spec().distinct_hosts || group == self.group.name;
            let rivals = context.allocations.iter().filter(|(group, _)| is_rival(group)).flat_map(|(_, all)| all);
            let mut first_on: HashMap<&str, &str> = HashMap::new();
            // One that has the rule already stays, and of the others a healthy one.
            let mut rivals = Vec::from_iter(rivals.filter(|rival| rival.should_run()));
            rivals.sort_by_key(|it| (!it.template().group.distinct_hosts, !it.is_healthy()));
            for rival in rivals {
                if *first_on.entry(&rival.spec.node_name).or_insert(&rival.handle.name) != rival.handle.name {
                    self.misplaced.insert(&rival.handle.name);
                }
            }
        }
    }

    /// Those that were placed under the present `distinctProperties` stay, and the others while there is room beside them.
    fn find_crowded(&mut self) {
        let (context, properties) = (self.context, &self.course.newest.template.group.distinct_properties);
        let is_settled = |it: &AllocationRecord| it.template().group.distinct_properties == *properties;
        if properties.is_empty() || self.job_type.is_finite() || self.allocations.iter().all(|it| is_settled(it)) {
            return;
        }
        let mut rivals = Vec::from_iter(context.allocations.values().flatten().filter(|it| it.should_run()));
        rivals.sort_by_key(|it| (!is_settled(it), !self.is_serving(it)));
        let mut tally = Tally::new(properties);
        for (rival, node) in rivals.into_iter().filter_map(|it| Some((it, context.view.nodes.get(&it.spec.node_name)?)))
        {
            let is_own = rival.group_name() == self.group.name;
            if is_own && !is_settled(rival) && tally.exhausted(node).is_some() {
                self.misplaced.insert(&rival.handle.name);
            } else {
                tally
                    .add(node, |property| (is_own || context.job.spec().distinct_properties.contains(property)).into());
            }
        }
    }

    fn is_open(&self, index: u32) -> bool {
        let is_parked = self.roster.parked.contains(index) && !self.context.job.spec().stop;
        (self.wanted.contains(index) || is_parked) && !self.ledger.history.completed.contains(index)
    }

    fn is_obsolete(&self, allocation: &AllocationRecord) -> bool {
        self.job_type.is_finite() && !self.ledger.covers(allocation)
    }

    fn seat(&mut self, index: u32, allocations: &[&'a AllocationRecord]) -> Slot<'a> {
        let mut contenders: Vec<&'a AllocationRecord> = Vec::new();
        let mut slot = Slot::default();
        for allocation in allocations.iter().copied().filter(|allocation| allocation.is_live()) {
            if !allocation.should_run() || !self.is_open(index) || self.is_obsolete(allocation) {
                self.dismiss(allocation, &mut slot);
            } else if self.is_overdue(allocation) {
                self.evict(allocation);
                slot.vacate(allocation);
            } else {
                contenders.push(allocation);
            }
        }
        // Of several holders, as a restore can leave them, the newest that serves stays.
        contenders.sort_by_key(|it| !it.spec.canary && !it.spec.surge && self.is_serving(it));
        let mut take = |is_meant: &dyn Fn(&AllocationRecord) -> bool| {
            contenders.iter().rposition(|contender| is_meant(contender)).map(|at| contenders.remove(at))
        };
        let is_on_trial = self.stage != Stage::Halted && (self.course.canaries == 0 || self.on_trial.contains(index));
        slot.canary = take(&|it| it.spec.canary && is_on_trial && self.is_current(it) && self.eviction(it).is_none());
        let (plain, newer, older) =
            (take(&|it| !it.spec.canary && !it.spec.surge), take(&|it| it.spec.surge), take(&|it| it.spec.surge));
        let mut in_line = [plain, older, newer].into_iter().flatten();
        (slot.holder, slot.successor) = (in_line.next(), in_line.next_back());
        contenders.extend(in_line);
        if let Some((holder, successor)) = slot.holder.zip(slot.successor) {
            if !self.may_succeed(successor, holder) {
                contenders.extend(slot.successor.take());
            } else if self.is_serving(successor) {
                slot.holder = slot.successor.take();
                slot.vacate(holder);
                self.evict(holder);
            }
        }
        contenders.into_iter().for_each(|allocation| self.dismiss(allocation, &mut slot));
        slot
    }

    /// A handover that has begun is finished during a pause too.
    fn may_succeed(&self, successor: &AllocationRecord, holder: &AllocationRecord) -> bool {
        let is_welcome = self.is_current(successor) && matches!(self.stage, Stage::Rolling | Stage::Paused);
        self.eviction(successor).is_none()
            && match self.eviction(holder) {
                Some(_) => is_welcome || self.ledger.covers(successor),
                None if holder.awaits_refresh() && self.is_current(holder) => self.ledger.covers(successor),
                None => is_welcome && !self.is_current(holder),
            }
    }

    fn dismiss(&mut self, allocation: &'a AllocationRecord, slot: &mut Slot<'a>) {
        ending::stop(allocation, self.plan);
        slot.vacate(allocation);
    }

    /// The original stays, unless its replacement is healthy or complete. That is stopped before the original is taken
    /// back, so that the slot never has two that are meant to run.
    fn settle_missing(&mut self, index: u32, missing: &'a AllocationRecord, slot: &mut Slot<'a>) {
        let (job, node) = (&self.context.job.handle, self.node_of(missing));
        let ready_since = node.and_then(|node| node.ready_since());
        let is_replaced = slot.holder.is_some_and(|holder| {
            holder.spec.serial < missing.spec.serial || (!self.job_type.is_finite() && holder.is_healthy())
        });
        let is_unwanted = !self.is_open(index) || self.is_obsolete(missing) || missing.spec.canary || node.is_none();
        // A system job has no other node to turn to.
        let is_unheard = missing.status.late_phase.is_none()
            && !self.job_type.is_per_node()
            && ready_since.is_some_and(|since| {
                missing.may_return()
                    && self.plan.has_been_missed(since + ACKNOWLEDGE_WITHIN, self.context.view, self.context.now)
            });
        if !missing.may_return() || is_replaced || is_unwanted || is_unheard || slot.returning.is_some() {
            ending::stop(missing, self.plan);
            slot.vacating = slot.vacating.or(Some(missing).filter(|_| self.job_type.is_per_node()));
            return;
        }
        slot.returning = ready_since.map(|_| missing);
        if !self.has_returned(missing) {
            return;
        }
        [slot.holder.take(), slot.successor.take()].into_iter().flatten().for_each(|rival| self.dismiss(rival, slot));
        if !slot.is_unsettled && !self.ledger.news.contains(&index) {
            self.plan.offer_telling(|| {
                let patch = json!({"spec": {"revivals": missing.spec.revivals.saturating_add(1), "surge": false}});
                let message = format!("node {} is back, and {} stays", missing.spec.node_name, missing.handle.name);
                (missing.handle.swap(Verb::Patch, patch), Note::normal(job, "Reconnected", message))
            });
        }
    }

    /// The changes that take no turn: of a role, and of fields that need neither a new process nor a new verdict.
    fn tend(&mut self, slot: &Slot<'a>) {
        let newest = self.course.newest;
        for allocation in [slot.holder, slot.successor, slot.canary].into_iter().flatten() {
            let is_free = self.is_newest(allocation) || (allocation.spec.canary && self.is_current(allocation));
            if is_free && allocation.template().content_hash != newest.template.content_hash {
                self.plan.offer(|| update_in_place(allocation, newest));
            }
        }
        for extra in [slot.successor, slot.canary].into_iter().flatten().filter(|it| it.awaits_refresh()) {
            self.plan.offer(|| refresh(extra));
        }
        if let Some(canary) = slot.canary.filter(|_| self.stage == Stage::Rolling && slot.is_calm()) {
            self.plan.offer(|| canary.handle.write(Verb::Patch, json!({"spec": {"canary": false, "surge": true}})));
        }
        if let Some(holder) = slot.holder.filter(|it| it.spec.surge && !slot.is_unsettled) {
            self.plan.offer(|| holder.handle.write(Verb::Patch, json!({"spec": {"surge": false}})));
        }
    }
}

pub(super) fn refresh(allocation: &AllocationRecord) -> Write {
    allocation.handle.write(Verb::Patch, json!({"spec": {"refreshes": allocation.status.refreshes.saturating_add(1)}}))
}

pub(super) fn update_in_place(allocation: &AllocationRecord, Edition { template, version }: Edition<'_>) -> Write {
    let group = replacing(&json!(allocation.template().group), &json!(template.group));
    allocation.handle.write(Verb::Patch, json!({"spec": {"group": group, "jobVersion": version}}))
}
