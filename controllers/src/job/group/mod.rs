//! Brings the slots of one group to what the spec asks: records outcomes, stops, updates, places and replaces.

mod fill;
mod ledger;
mod replace;
mod report;
mod roster;
mod scaling;
mod slots;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::LazyLock;

use drover_schemas::{Duration, Group, GroupStatus, IndexSet, JobType};

use self::ledger::Ledger;
pub(super) use self::report::GroupReport;
use self::roster::Roster;
use self::slots::Slot;
use super::rollout::{Course, GroupCourse, Stage};
use super::{Cause, Context, ending};
use crate::Plan;
use crate::view::{AllocationRecord, NodeRecord, Template, Usages};

struct GroupPlanner<'a> {
    context: &'a Context<'a>,
    group: &'a Group,
    job_type: JobType,
    stage: Stage,
    /// Whether the newest version has a Deployment that has not ended.
    is_being_judged: bool,
    course: GroupCourse<'a>,
    stored: &'a GroupStatus,
    /// In the order of their serials.
    allocations: &'a [&'a AllocationRecord],
    roster: Roster<'a>,
    /// The slots that should be filled.
    wanted: IndexSet,
    /// Those of them that should have a canary.
    on_trial: IndexSet,
    ledger: Ledger<'a>,
    canary_ledger: Ledger<'a>,
    /// The names of the allocations that the newest spec would not have put where they are.
    misplaced: HashSet<&'a str>,
    /// Only those that have an allocation.
    slots: BTreeMap<u32, Slot<'a>>,
    /// The node and the spec of each allocation that this plan creates.
    created: Vec<(&'a str, &'a Template)>,
    plan: &'a mut Plan,
}

/// With a `hold`, nothing is placed.
pub(super) fn plan(
    context: &Context<'_>,
    course: &Course<'_>,
    position: usize,
    hold: Option<&Cause>,
    booked: &mut Usages,
    plan: &mut Plan,
) -> GroupReport {
    static UNKNOWN: LazyLock<GroupStatus> = LazyLock::new(GroupStatus::default);
    let is_being_judged = course.deployment.is_some_and(|deployment| !deployment.status.phase.is_final());
    let is_proven = course.deployment.is_some_and(|deployment| deployment.status.is_stable());
    let (spec, stage, course) = (context.job.spec(), course.stage, course.groups[position]);
    let group = &spec.groups[position];
    let stored = context.job.status.groups.iter().find(|status| status.name == group.name).unwrap_or(&UNKNOWN);
    let roster = match spec.job_type.is_per_node() {
        true => Roster::per_node(context, course, is_proven, &stored.history, plan),
        false => Roster::counted(context, group, course, stored),
    };
    let wanted = if spec.stop { IndexSet::default() } else { roster.desired.clone() };
    // Which slots go depends on what runs, so the choice is stored before it is acted on. That write brings the job back.
    let mut idle = Plan::full();
    let plan = if roster.uneven_slots() == stored.slots { plan } else { &mut idle };
    let mut planner = GroupPlanner {
        context,
        group,
        job_type: spec.job_type,
        stage,
        is_being_judged,
        course,
        stored,
        allocations: context.allocations_of(&group.name),
        on_trial: wanted.iter().take(course.canaries as usize).collect(),
        wanted,
        ledger: Ledger::open(context, course.target.template, roster.numbered(&stored.history)),
        canary_ledger: Ledger::open(context, course.newest.template, stored.canary_history.clone()),
        roster,
        misplaced: HashSet::new(),
        slots: BTreeMap::new(),
        created: Vec::new(),
        plan,
    };

    let released = planner.record_outcomes();
    planner.seat_allocations();
    planner.forgive_recovered();
    let vacancies = planner.fill(hold, booked);
    let trial = planner.fill_canaries(booked);
    let blocked = planner.replace(vacancies.unplaced, booked);
    let markers = planner.markers();
    for allocation in
        released.into_iter().filter(|it| markers.get(&planner.roster.index_of(it)) != Some(&it.spec.serial))
    {
        ending::release(allocation, planner.plan);
    }
    planner.report(vacancies, trial, blocked)
}

impl<'a> GroupPlanner<'a> {
    fn node_of(&self, allocation: &AllocationRecord) -> Option<&'a NodeRecord> {
        self.context.view.nodes.get(&allocation.spec.node_name)
    }

    /// Whether it needs no new process to be of the newest version.
    fn is_current(&self, allocation: &AllocationRecord) -> bool {
        allocation.template().process_hash == self.course.newest.template.process_hash
            && !self.misplaced.contains(&*allocation.handle.name)
    }

    /// Whether it is current, and judged by the newest checks too.
    fn is_newest(&self, allocation: &AllocationRecord) -> bool {
        self.is_current(allocation) && allocation.template().behaves_as(self.course.newest.template)
    }

    /// Returns the allocations whose outcome the stored history already has.
    fn record_outcomes(&mut self) -> Vec<&'a AllocationRecord> {
        // A service's slot starts afresh when it is scaled away or stopped. A batch slot's past holds for the whole run.
        let remembered = match &self.roster.nodes {
            _ if self.job_type.is_finite() => IndexSet::below(u32::MAX),
            Some(_) if !self.context.job.spec().stop => IndexSet::below(u32::MAX),
            _ => self.wanted.clone(),
        };
        if !self.job_type.is_finite() {
            self.ledger.keep_only(&remembered);
        }
        self.ledger.set_aside_all_but(&self.roster.desired);
        self.canary_ledger.keep_only(&self.on_trial);
        let returning = self.allocations.iter().filter(|it| self.has_returned(it) && self.ledger.covers(it));
        let returning: BTreeSet<u32> = returning.map(|it| self.roster.index_of(it)).collect();
        returning.iter().for_each(|index| self.ledger.reopen(*index));

        let mut held = Vec::new();
        for allocation in self.allocations.iter().copied().filter(|allocation| !allocation.is_live()) {
            let index = self.roster.index_of(allocation);
            held.extend(allocation.is_held().then_some((index, allocation)));
            let (ledger, slots) = match allocation.spec.canary && self.course.canaries > 0 {
                true => (&mut self.canary_ledger, &self.on_trial),
                false => (&mut self.ledger, &remembered),
            };
            if ledger.covers(allocation)
                && slots.contains(index)
                && (allocation.status.succeeded || !returning.contains(&index))
            {
                ledger.record(index, allocation);
            }
        }
        // By slot, since another of its allocations may have brought the same news just now, which is not stored yet.
        let is_stored = |index: &u32| !self.ledger.news.contains(index) && !self.canary_ledger.news.contains(index);
        held.into_iter()
            .filter(|(index, it)| is_stored(index) && self.context.status_covers(it))
            .map(|(_, it)| it)
            .collect()
    }

    fn forgive_recovered(&mut self) {
        let probation = if self.ledger.is_crowded() { Duration::ZERO } else { self.group.reschedule.max_delay() };
        // Without its entry, a failure that is still held would be counted again.
        let held = self.allocations.iter().filter(|it| !it.is_live() && it.is_held());
        let held: HashSet<u32> = held.map(|it| self.roster.index_of(it)).collect();
        let mut retries = std::mem::take(&mut self.ledger.history.retries);
        retries.retain(|retry| {
            // The health of a holder that is to be replaced says nothing about its successors.
            let holder = self.slots.get(&retry.index).and_then(|slot| slot.holder);
            let holder = holder.filter(|it| self.ledger.covers(it) && self.motive(it).is_none());
            let Some(since) = holder.and_then(|holder| holder.healthy_since) else { return true };
            let left = (since + probation.into()).saturating_duration_since(self.context.now.instant);
            if !left.is_zero() {
                self.plan.wake_in(left);
            }
            !left.is_zero() || held.contains(&retry.index)
        });
        // It is its successors that have run out of attempts, and they are no longer needed.
        let is_sound = |it: &AllocationRecord| it.is_healthy() && self.ledger.covers(it) && self.motive(it).is_none();
        let sound = self.slots.iter().filter(|(index, slot)| {
            !self.job_type.is_finite() && !held.contains(index) && slot.holder.is_some_and(is_sound)
        });
        let sound: IndexSet = sound.map(|(index, _)| *index).collect();
        let history = &mut self.ledger.history;
        (history.retries, history.exhausted) = (retries, history.exhausted.without(&sound));
        if history.retries.is_empty() && history.exhausted.is_empty() {
            history.last_failure.clear();
        }
    }
}
