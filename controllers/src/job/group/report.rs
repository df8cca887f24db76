//! Counts a group's slots, and names what holds it back.

use drover_schemas::{AllocationPhase, GroupStatus, IndexSet, SlotHistory, reason};

use super::fill::Vacancies;
use super::ledger::Ledger;
use super::slots::Slot;
use super::{GroupPlanner, scaling};
use crate::job::Cause;
use crate::view::AllocationRecord;

/// One failure can be a bad node. A version that fails twice in one slot is at fault itself.
const FAILURES_OF_A_BAD_VERSION: u32 = 2;

pub(in crate::job) struct GroupReport {
    pub status: GroupStatus,
    /// Slots with an allocation of the present spec.
    pub placed: u32,
    pub unhealthy: u32,
    /// Allocations of the present spec that run on a ready node and are not healthy.
    pub ailing: u32,
    /// How many canaries are healthy, and how many there should be.
    pub canaries: (u32, u32),
    /// Why the present spec is taken to be broken.
    pub broken: Option<String>,
    /// Allocations that the job waits for, to become healthy or to end.
    pub live: u32,
    /// An allocation has yet to restart for a changed template.
    pub is_outdated: bool,
}

fn count<T>(items: impl Iterator<Item = T>) -> u32 {
    items.count().try_into().unwrap_or(u32::MAX)
}

impl<'a> GroupPlanner<'a> {
    fn wanted_slots(&self) -> impl Iterator<Item = (u32, &Slot<'a>)> {
        self.slots.iter().map(|(index, slot)| (*index, slot)).filter(|(index, _)| self.wanted.contains(*index))
    }

    /// The slot's allocation of the newest version, in whatever role.
    fn newest_in(&self, slot: &Slot<'a>) -> Option<&'a AllocationRecord> {
        [slot.holder, slot.successor, slot.canary].into_iter().flatten().find(|it| self.is_newest(it))
    }

    fn ledger_of_newest(&self) -> Option<&Ledger<'a>> {
        let is_target = self.course.target.template.behaves_as(self.course.newest.template);
        if self.course.canaries > 0 { Some(&self.canary_ledger) } else { is_target.then_some(&self.ledger) }
    }

    /// The slots in which the newest version has failed this often, and is not healthy now.
    fn failing(&self, attempts: u32) -> impl Iterator<Item = u32> {
        let failed = self.ledger_of_newest().into_iter().flat_map(move |Ledger { history, .. }| {
            let retried = history.retries.iter().filter(move |retry| retry.attempts >= attempts);
            retried.map(|retry| retry.index).chain(history.exhausted.iter())
        });
        let has_recovered = |index: &u32| {
            self.slots.get(index).and_then(|slot| self.newest_in(slot)).is_some_and(AllocationRecord::is_healthy)
        };
        failed
            .take_while(|_| !self.job_type.is_finite())
            .filter(move |index| self.wanted.contains(*index) && !has_recovered(index))
    }

    fn late(&self) -> impl Iterator<Item = (u32, &'a AllocationRecord)> {
        let newest = self.wanted_slots().filter_map(|(index, slot)| Some((index, self.newest_in(slot)?)));
        let deadline = self.group.update.healthy_deadline();
        newest.filter(move |(_, it)| {
            it.health() == Some(false) && it.status.missed_deadline.is_none_or(|missed| missed == deadline)
        })
    }

    pub(super) fn broken(&self) -> Option<String> {
        // Processes and checks that have been promoted before are not on trial.
        if self.course.earlier.is_some_and(|earlier| earlier.template.behaves_as(self.course.newest.template)) {
            return None;
        }
        let failure = self.failing(FAILURES_OF_A_BAD_VERSION).next().and(self.ledger_of_newest());
        failure.map(|ledger| ledger.history.last_failure.clone()).or_else(|| {
            let (_, AllocationRecord { handle, status, .. }) = self.late().next()?;
            let why = if status.message.is_empty() { String::new() } else { format!(": {}", status.message) };
            Some(format!("{} was not healthy by its healthyDeadline{why}", handle.name))
        })
    }

    pub(super) fn report(self, vacancies: Vacancies, trial: Vacancies, blocked: Option<Cause>) -> GroupReport {
        let (desired, history) = (&self.roster.desired, &self.ledger.history);
        let is_sound = |allocation: &AllocationRecord| self.is_newest(allocation) && allocation.is_healthy();
        let held: IndexSet =
            self.slots.iter().filter(|(_, slot)| slot.holder.is_some()).map(|(index, _)| *index).collect();
        let among_desired = |slots: &IndexSet| desired.len() - desired.without(slots).len();
        let failed = among_desired(&history.exhausted.without(&held));
        let (reason, message) = self.hindrance([&vacancies, &trial], failed, blocked).unwrap_or_default();
        // A job is no less ready for a parked allocation, or for one that is handing over to its like.
        let is_aside = |allocation: &AllocationRecord| {
            let index = self.roster.index_of(allocation);
            let holder = self.slots.get(&index).and_then(|slot| slot.holder);
            holder.is_some_and(|holder| match holder.handle.uid == allocation.handle.uid {
                true => self.roster.parked.contains(index) && !self.misplaced.contains(&*allocation.handle.name),
                false => is_sound(holder) && self.is_newest(allocation) && !self.job_type.is_finite(),
            })
        };
        let is_ailing = |it: &&AllocationRecord| {
            it.status.phase == AllocationPhase::Running && self.is_reachable(it) && !it.is_healthy()
        };
        let canaries = self.wanted_slots().filter_map(|(_, slot)| slot.canary);
        let has_no_node = self.job_type.is_per_node() && desired.is_empty();
        let target = self.course.target.template;
        let (ruled_out, nearest_miss) = match &self.roster.ruled_out {
            all if has_no_node => (all.counts(target), all.nearest_miss(self.context.view, target)),
            _ if vacancies.unplaced > 0 => (vacancies.ruled_out, vacancies.nearest_miss),
            _ => (trial.ruled_out, trial.nearest_miss),
        };
        let is_outdated = self.wanted_slots().filter_map(|(_, slot)| slot.holder).any(|it| it.status.outdated);
        let mut report = GroupReport {
            placed: count(self.wanted_slots().filter_map(|(_, slot)| self.newest_in(slot))),
            unhealthy: self.failing(1).chain(self.late().map(|(index, _)| index)).collect::<IndexSet>().len(),
            ailing: count(self.wanted_slots().filter_map(|(_, slot)| self.newest_in(slot)).filter(is_ailing)),
            canaries: (count(canaries.filter(|it| is_sound(it) && self.is_serving(it))), self.course.canaries),
            broken: self.broken(),
            live: count(self.allocations.iter().filter(|it| it.is_live() && !is_aside(it))),
            is_outdated,
            status: GroupStatus {
                name: self.group.name.clone(),
                desired: desired.len(),
                running: count(self.allocations.iter().filter(|it| it.status.phase == AllocationPhase::Running)),
                healthy: count(self.wanted_slots().filter(|(_, slot)| slot.holder.is_some_and(is_sound))),
                complete: among_desired(&history.completed),
                failed,
                unplaced: vacancies.unplaced + trial.unplaced,
                reason,
                message,
                ruled_out,
                nearest_miss,
                reservation: vacancies.reservation.or(trial.reservation),
                rescale: scaling::rescale(self.context, self.group, self.stored),
                slots: self.roster.uneven_slots(),
                history: SlotHistory::default(),
                canary_history: if self.course.canaries > 0 {
                    self.canary_ledger.history
                } else {
                    SlotHistory::default()
                },
            },
        };
        report.status.history = self.roster.named(self.ledger.history, &self.stored.history, self.context);
        report
    }

    fn hindrance(&self, vacancies: [&Vacancies; 2], failed: u32, blocked: Option<Cause>) -> Option<(String, String)> {
        let target = self.course.target.template;
        let has_no_node =
            self.job_type.is_per_node() && self.roster.desired.is_empty() && !self.context.job.spec().stop;
        let backing_off = vacancies.iter().zip([&self.ledger, &self.canary_ledger]).find_map(|(vacancies, ledger)| {
            Some((
                "BackingOff",
                format!("{}; the next attempt is at {}", ledger.history.last_failure, vacancies.next_retry?),
            ))
        });
        let causes = [
            has_no_node.then(|| ("NoEligibleNode", self.roster.ruled_out.message(target))),
            vacancies.iter().find_map(|vacancies| vacancies.cause.clone()),
            backing_off,
            (failed > 0).then(|| ("Failed", format!("{}; no attempt is left", self.ledger.history.last_failure))),
            blocked,
        ];
        let own = causes.into_iter().flatten().next().map(|(reason, message)| (reason.to_owned(), message));
        // One that waits its turn is held by another.
        own.or_else(|| {
            self.wanted_slots()
                .filter_map(|(_, slot)| wait_of(slot))
                .min_by_key(|(why, _)| (why != reason::RESTART_LOOP, why == "Outdated"))
        })
    }
}

fn wait_of(slot: &Slot<'_>) -> Option<(String, String)> {
    // Every allocation waits for a moment as it starts, which is not worth a write of the job.
    let is_held = |AllocationRecord { status, .. }: &&AllocationRecord| match status.phase {
        AllocationPhase::Pending => !["", reason::AWAITING_AGENT, reason::STARTING].contains(&&*status.reason),
        _ => [reason::CHECK_FAILING, reason::RESTART_LOOP, reason::NODE_EXHAUSTED].contains(&&*status.reason),
    };
    let of_node = |reason: &str, it: &AllocationRecord, what: &str| {
        (reason.to_owned(), format!("waiting for node {} to {what} {}", it.spec.node_name, it.handle.name))
    };
    let held = [slot.holder, slot.successor, slot.canary].into_iter().flatten().find(is_held);
    match (held, slot.holder, slot.returning, slot.vacating) {
        (Some(it), ..) => Some((it.status.reason.clone(), format!("{}: {}", it.handle.name, it.status.message))),
        (_, Some(it), ..) if it.status.outdated => Some((
            "Outdated".into(),
            format!("{} has yet to restart for a changed template or variable", it.handle.name),
        )),
        (_, None, Some(it), _) => Some(of_node("Reconnecting", it, "report on")),
        (_, None, _, Some(it)) => Some(of_node("Stopping", it, "stop")),
        _ => None,
    }
}
