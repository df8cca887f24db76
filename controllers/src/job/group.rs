//! Brings the slots of one group to what the spec asks: records outcomes, stops, updates, replaces and places.

use std::collections::{HashMap, HashSet};

use drover_schemas::names::{GROUP_LABEL, OUTCOME_FINALIZER};
use drover_schemas::protocol::{Verb, Write, replacing};
use drover_schemas::{
    Allocation, AllocationPhase, AllocationSpec, AllocationStatus, Desired, Group, GroupStatus, JobType, SlotHistory,
    Time, reason, short_hash,
};
use serde_json::json;

use super::placement::{self, Placement, Placer};
use super::{Context, ending, history, rollout};
use crate::Plan;
use crate::view::{AllocationRecord, Template, Usages};

/// Placement slows down to the pace at which agents acknowledge, so that none misses its deadline in a queue.
const MOST_UNACKNOWLEDGED: usize = 2000;
/// Keeps a job's status within the size of an object. Further slots that fail wait for their turn to be tried again.
const MOST_RETRIES: usize = 4000;
/// One failure can be a bad node. A version that fails twice in one slot is at fault itself.
const FAILURES_OF_A_BAD_VERSION: u32 = 2;

pub(super) struct GroupReport {
    pub status: GroupStatus,
    /// Slots with an allocation of the present spec.
    pub placed: u32,
    pub unhealthy: u32,
    /// Why the present spec is taken to be broken.
    pub broken: Option<String>,
    /// Allocations that may still have processes.
    pub live: u32,
}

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

/// Why slots are still empty.
#[derive(Default)]
struct Vacancies {
    unplaced: u32,
    obstacles: String,
    next_retry: Option<Time>,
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

    fn fill(&mut self, booked: &mut Usages) -> Vacancies {
        let mut vacancies = Vacancies::default();
        let mut due = Vec::new();
        for (index, _) in (0..).zip(&self.slots).filter(|(_, slot)| matches!(slot, Slot::Empty)) {
            match history::retry_of(&self.history, index) {
                _ if history::is_settled(&self.history, index) || self.deferred.contains(&index) => {}
                Some(retry) if !self.plan.has_passed(retry.retry_at, self.context.now) => {
                    vacancies.next_retry = Some(vacancies.next_retry.unwrap_or(retry.retry_at).min(retry.retry_at));
                }
                retry => due.push((index, retry.map(|retry| &*retry.node))),
            }
        }
        if due.is_empty() {
            return vacancies;
        }

        let live = || self.allocations.iter().filter(|allocation| allocation.is_live());
        let allowance = MOST_UNACKNOWLEDGED.saturating_sub(live().filter(|it| !it.status.acknowledged).count());
        let mut siblings: HashMap<&str, u32> = HashMap::new();
        live().for_each(|allocation| *siblings.entry(&allocation.spec.node_name).or_default() += 1);
        let mut placer = Placer::new(self.context.view, self.context.key, &self.template, &siblings, booked);
        for (done, (index, avoid)) in due.iter().enumerate().take(allowance) {
            if self.plan.is_full() {
                break;
            }
            let name = self.allocation_name(*index);
            let Some(placement) = placer.place(&name, *avoid) else {
                self.plan.waits_for_room = true;
                vacancies.unplaced = u32::try_from(due.len() - done).unwrap_or(u32::MAX);
                vacancies.obstacles = placer.obstacles();
                break;
            };
            self.plan.push(self.creation(name, *index, placement));
        }
        vacancies
    }

    /// Follows from the state alone, so that a repeated create collides instead of doubling.
    fn allocation_name(&self, index: u32) -> String {
        let (job, group) = (&self.context.job.handle, &self.template.group.name);
        format!("{}-{group}-{index}-{:.8}", job.name, short_hash(&(&job.uid, group, index, self.next_serial())))
    }

    fn next_serial(&self) -> u64 {
        self.context.serial.saturating_add(1)
    }

    fn creation(&self, name: String, index: u32, Placement { node, ports }: Placement) -> Write {
        let group = self.template.group.clone();
        let mut metadata = self.context.child_metadata(name);
        metadata.labels.get_or_insert_default().insert(GROUP_LABEL.into(), group.name.clone());
        metadata.finalizers = Some(vec![OUTCOME_FINALIZER.into()]);
        let (serial, job_type, job_version) = (self.next_serial(), self.job_type, self.context.version);
        let done_tasks =
            history::retry_of(&self.history, index).map(|retry| retry.done_tasks.clone()).unwrap_or_default();
        let spec = AllocationSpec {
            node_name: node,
            index,
            serial,
            desired: Desired::Run,
            restart_requests: 0,
            job_type,
            job_version,
            ports,
            done_tasks,
            group,
        };
        Write::create(&Allocation::new(metadata, spec))
    }

    fn report(self, desired: u32, vacancies: Vacancies) -> GroupReport {
        let count = |matches: &dyn Fn(u32) -> bool| (0..desired).map(|index| u32::from(matches(index))).sum::<u32>();
        let current = |index: u32| match self.slots.get(index as usize) {
            Some(Slot::Current(allocation)) => Some(*allocation),
            _ => None,
        };
        let history = &self.history;
        let is_healthy = |index: u32| current(index).is_some_and(|allocation| self.is_healthy(allocation));
        let failures = |index: u32| match history::retry_of(history, index) {
            _ if is_healthy(index) => 0,
            _ if history.exhausted.contains(index) => u32::MAX,
            retry => retry.map_or(0, |retry| retry.attempts),
        };
        let is_late = |index: u32| current(index).is_some_and(|allocation| allocation.status.healthy == Some(false));
        let broken = (0..self.wanted()).find_map(|index| match current(index) {
            _ if failures(index) >= FAILURES_OF_A_BAD_VERSION => Some(history.last_failure.clone()),
            Some(late) if is_late(index) => {
                Some(format!("{} was not healthy by its healthyDeadline", late.handle.name))
            }
            _ => None,
        });

        let failed = count(&|index| history.exhausted.contains(index));
        // Every allocation waits for a moment as it starts, which is not worth a write of the job.
        let is_held = |status: &AllocationStatus| {
            status.phase == AllocationPhase::Pending && status.acknowledged && status.reason != reason::STARTING
        };
        let waiting = (0..self.wanted()).filter_map(current).find(|allocation| is_held(&allocation.status));
        let (reason, message) = match (vacancies.next_retry, waiting) {
            _ if vacancies.unplaced > 0 => ("Unplaced".into(), vacancies.obstacles),
            (Some(at), _) => ("BackingOff".into(), format!("{}; the next attempt is at {at}", history.last_failure)),
            _ if failed > 0 => ("Failed".into(), format!("{}; no attempt is left", history.last_failure)),
            (_, Some(it)) => (it.status.reason.clone(), format!("{}: {}", it.handle.name, it.status.message)),
            _ => Default::default(),
        };
        let among_allocations =
            |matches: fn(&AllocationRecord) -> bool| self.allocations.iter().map(|it| u32::from(matches(it))).sum();
        GroupReport {
            placed: count(&|index| current(index).is_some()),
            unhealthy: count(&|index| failures(index) > 0 || is_late(index)),
            broken,
            live: among_allocations(AllocationRecord::is_live),
            status: GroupStatus {
                name: self.template.group.name.clone(),
                desired,
                running: among_allocations(|allocation| allocation.status.phase == AllocationPhase::Running),
                healthy: count(&is_healthy),
                complete: count(&|index| history.completed.contains(index)),
                failed,
                unplaced: vacancies.unplaced,
                reason,
                message,
                history: history.clone(),
            },
        }
    }
}

fn update_in_place(allocation: &AllocationRecord, template: &Template, version: u32) -> Write {
    let group = replacing(&json!(allocation.spec.group.group), &json!(template.group));
    allocation.handle.write(Verb::Patch, json!({"spec": {"group": group, "jobVersion": version}}))
}
