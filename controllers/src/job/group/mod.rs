//! Brings the slots of one group to what the spec asks: records outcomes, stops, updates, replaces and places.

mod fill;
mod report;

use std::collections::HashSet;

use drover_schemas::names::OUTCOME_FINALIZER;
use drover_schemas::protocol::{Verb, Write, replacing};
use drover_schemas::{AllocationPhase, Group, JobType, SlotHistory};
use serde_json::json;

pub(super) use self::report::GroupReport;
use super::{Context, ending, history, placement, rollout};
use crate::Plan;
use crate::view::{AllocationRecord, Template, Usages};

/// Keeps a job's status within the size of an object. Further slots that fail wait for their turn to be tried again.
const MOST_RETRIES: usize = 4000;

#[derive(Clone, Copy)]
enum Slot<'a> {
    Empty,
    /// Its allocation has been told to end. The next waits for that, since it may need the same ports.
    Vacating,
    Current(&'a AllocationRecord),
    Outdated(&'a AllocationRecord),
}

struct GroupPlanner<'a> {
    context: &'a Context<'a>,
    template: Template,
    job_type: JobType,
    history: SlotHistory,
    /// In the order of their serials.
    allocations: Vec<&'a AllocationRecord>,
    /// One for each slot that should be filled.
    slots: Vec<Slot<'a>>,
    /// Slots whose failure the history has no room for yet. Their allocations stay held.
    deferred: HashSet<u32>,
    plan: &'a mut Plan,
}

pub(super) fn plan(
    context: &Context<'_>,
    group: &Group,
    mut allocations: Vec<&AllocationRecord>,
    booked: &mut Usages,
    plan: &mut Plan,
) -> GroupReport {
    let job = context.job;
    let template = Template::new(job.spec.template(group));
    let stored = job.status.groups.iter().find(|status| status.name == group.name).map(|status| &status.history);
    // Counted from the stored serial, so that the run is the same one if its first status write is lost.
    let history =
        stored.filter(|stored| stored.hash == template.process_hash).cloned().unwrap_or_else(|| SlotHistory {
            hash: template.process_hash.clone(),
            first_serial: job.status.serial.saturating_add(1),
            ..SlotHistory::default()
        });
    allocations.sort_by_key(|allocation| allocation.spec.serial);
    let slots = vec![Slot::Empty; if job.spec.stop { 0 } else { group.count() as usize }];
    let mut planner = GroupPlanner {
        context,
        template,
        job_type: job.spec.job_type,
        history,
        allocations,
        slots,
        deferred: HashSet::new(),
        plan,
    };

    let released = planner.record_outcomes();
    planner.assign_slots();
    planner.forgive_recovered();
    let vacancies = planner.fill(booked);
    planner.roll(vacancies.unplaced as usize);
    // Last, so that in a full plan tidying up waits and work does not.
    released.into_iter().for_each(|allocation| ending::release(allocation, planner.plan));
    planner.report(group.count(), vacancies)
}

impl<'a> GroupPlanner<'a> {
    fn wanted(&self) -> u32 {
        u32::try_from(self.slots.len()).unwrap_or(u32::MAX)
    }

    /// A batch allocation must be of this very run: going back to earlier tasks does not revive their completions.
    fn is_of_this_run(&self, allocation: &AllocationRecord) -> bool {
        allocation.spec.group.process_hash == self.template.process_hash
            && (self.job_type == JobType::Service || allocation.spec.serial >= self.history.first_serial)
    }

    fn is_healthy(&self, allocation: &AllocationRecord) -> bool {
        let status = &allocation.status;
        status.phase == AllocationPhase::Running && (self.job_type == JobType::Batch || status.healthy == Some(true))
    }

    /// Returns the allocations whose outcome the stored history already has.
    fn record_outcomes(&mut self) -> Vec<&'a AllocationRecord> {
        let remembered = history::remembered_slots(self.job_type, self.wanted());
        self.history.retries.retain(|retry| retry.index < remembered);
        self.history.exhausted.truncate(remembered);
        let (mut held, mut with_news) = (Vec::new(), HashSet::new());
        for allocation in self.allocations.iter().copied().filter(|allocation| !allocation.is_live()) {
            let (index, is_held) = (allocation.spec.index, allocation.handle.has_finalizer(OUTCOME_FINALIZER));
            held.extend(is_held.then_some(allocation));
            if !self.is_of_this_run(allocation) || index >= remembered {
                continue;
            }
            let has_no_room = self.is_crowded() && history::retry_of(&self.history, index).is_none();
            let (history, group, now) = (&mut self.history, &self.template.group, self.context.now.time);
            let is_news = if allocation.status.succeeded {
                history::record_success(history, index)
            } else if has_no_room
                && is_held
                && allocation.status.phase == AllocationPhase::Failed
                && !history::is_settled(history, index)
            {
                self.deferred.insert(index);
                true
            } else {
                history::record_done_tasks(history, index, &allocation.done_tasks)
                    | (is_held && history::record_failure(history, allocation, group, now))
            };
            with_news.extend(is_news.then_some(index));
        }
        // By slot, since another of its allocations may have brought the same news just now, which is not stored yet.
        held.retain(|allocation| !with_news.contains(&allocation.spec.index) && self.context.status_covers(allocation));
        held
    }

    fn is_crowded(&self) -> bool {
        self.history.retries.len() * self.context.job.spec.groups.len() >= MOST_RETRIES
    }

    /// Gives each slot its allocation, and stops the live ones that get none.
    fn assign_slots(&mut self) {
        for allocation in self.allocations.iter().copied().rev().filter(|allocation| allocation.is_live()) {
            let index = allocation.spec.index;
            let is_free = matches!(self.slots.get(index as usize), Some(Slot::Empty | Slot::Vacating));
            let is_obsolete = self.job_type == JobType::Batch && !self.is_of_this_run(allocation);
            let slot =
                if !is_free || is_obsolete || !allocation.should_run() || history::is_settled(&self.history, index) {
                    ending::stop(allocation, self.plan);
                    Slot::Vacating
                } else if self.job_type == JobType::Service && !self.can_stay(allocation) {
                    Slot::Outdated(allocation)
                } else {
                    if allocation.spec.group.content_hash != self.template.content_hash {
                        self.plan.offer(|| update_in_place(allocation, &self.template, self.context.version));
                    }
                    Slot::Current(allocation)
                };
            if is_free {
                self.slots[index as usize] = slot;
            }
        }
    }

    /// A change of a node's labels moves nothing, but a change of the job's constraints does.
    fn can_stay(&self, allocation: &AllocationRecord) -> bool {
        let constraints = &self.template.group.constraints;
        let node_fits = || {
            let node = self.context.view.nodes.get(&allocation.spec.node_name);
            node.is_none_or(|node| constraints.iter().all(|constraint| constraint.admits(&node.labels)))
        };
        self.is_of_this_run(allocation) && (allocation.spec.group.group.constraints == *constraints || node_fits())
    }

    fn forgive_recovered(&mut self) {
        let probation = if self.is_crowded() { Default::default() } else { self.template.group.reschedule.max_delay() };
        let probation = std::time::Duration::from(probation);
        // Without its entry, a failure that is still held would be counted again.
        let is_held = |it: &&AllocationRecord| !it.is_live() && it.handle.has_finalizer(OUTCOME_FINALIZER);
        let held: HashSet<u32> = self.allocations.iter().copied().filter(is_held).map(|it| it.spec.index).collect();
        self.history.retries.retain(|retry| {
            let Some(Slot::Current(AllocationRecord { healthy_since: Some(since), .. })) =
                self.slots.get(retry.index as usize)
            else {
                return true;
            };
            let left = probation.saturating_sub(self.context.now.instant.saturating_duration_since(*since));
            if !left.is_zero() {
                self.plan.wake_in(left);
            }
            !left.is_zero() || held.contains(&retry.index)
        });
        if self.history.retries.is_empty() && self.history.exhausted.is_empty() {
            self.history.last_failure.clear();
        }
    }

    /// Stops outdated allocations, so that at most `maxParallel` slots are changing over at once.
    fn roll(&mut self, unplaced: usize) {
        if rollout::is_halted(self.context) {
            return;
        }
        let (mut changing, mut sick, mut sound) = (0usize, Vec::new(), Vec::new());
        for slot in &self.slots {
            match *slot {
                Slot::Current(allocation) if self.is_healthy(allocation) => {}
                Slot::Outdated(allocation) if self.is_healthy(allocation) => sound.push(allocation),
                Slot::Outdated(allocation) => sick.push(allocation),
                Slot::Empty | Slot::Vacating | Slot::Current(_) => changing += 1,
            }
        }
        // The sick go first: a sound one is stopped only when all of those fit in the budget too.
        let budget = self.template.group.update.max_parallel() as usize;
        for allocation in sick.into_iter().chain(sound) {
            // Slots without room hold a rollout up only if it could add to them.
            let excused = if unplaced > 0 && self.leaves_room_for_successor(allocation) { unplaced } else { 0 };
            if changing.saturating_sub(excused) >= budget {
                return;
            }
            ending::stop(allocation, self.plan);
            changing += 1;
        }
    }

    fn leaves_room_for_successor(&self, allocation: &AllocationRecord) -> bool {
        let (old, new) = (&*allocation.spec.group, &self.template);
        let node = self.context.view.nodes.get(&allocation.spec.node_name);
        node.is_some_and(|node| placement::suits(node, &new.group))
            && new.resources.cpu <= old.resources.cpu
            && new.resources.memory <= old.resources.memory
            && new.group.ports == old.group.ports
    }
}

fn update_in_place(allocation: &AllocationRecord, template: &Template, version: u32) -> Write {
    let group = replacing(&json!(allocation.spec.group.group), &json!(template.group));
    allocation.handle.write(Verb::Patch, json!({"spec": {"group": group, "jobVersion": version}}))
}
