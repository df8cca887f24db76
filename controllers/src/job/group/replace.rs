//! Replaces allocations that still run: for a new version, a drain, a preemption or a changed template.
//!
//! All of these draw on the group's one disruption budget, and so does a slot that is out of service for any other
//! cause. Only a deadline overrides it.

use std::collections::BTreeMap;

use drover_schemas::protocol::Verb;
use drover_schemas::{Desired, IndexSet, JobType, Time};
use serde_json::json;

use super::GroupPlanner;
use super::fill::Role;
use super::slots::{refresh, update_in_place};
use crate::events::Note;
use crate::job::Cause;
use crate::job::placement::{Placer, suitability};
use crate::job::rollout::Stage;
use crate::view::{AllocationRecord, Usages};

/// The most pressing first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Motive {
    Preemption,
    Drain,
    NewProcess,
    /// It stays, but is not healthy again until the new checks have passed.
    NewChecks,
    /// It stays, and its agent restarts the tasks whose templates have changed.
    NewConfiguration,
}

struct Candidate<'a> {
    index: u32,
    holder: &'a AllocationRecord,
    motive: Motive,
    is_serving: bool,
    leaves_room: bool,
}

impl<'a> GroupPlanner<'a> {
    /// Why it must leave its node, and by when. A system job leaves a draining node when it is the last there.
    pub(super) fn eviction(&self, allocation: &AllocationRecord) -> Option<(Motive, Time)> {
        let preemption = allocation.spec.preemption.as_ref().map(|it| (Motive::Preemption, it.deadline));
        let drain = self.node_of(allocation).and_then(|node| node.spec.drain.as_ref());
        let drain = drain.filter(|_| self.job_type != JobType::System).map(|drain| (Motive::Drain, drain.ends_at()));
        preemption.into_iter().chain(drain).min_by_key(|(_, deadline)| *deadline)
    }

    /// Whether it must go now, whatever the budget.
    pub(super) fn is_overdue(&mut self, allocation: &AllocationRecord) -> bool {
        let Some(node) = self.node_of(allocation) else { return false };
        let is_last = || self.context.view.usages.get(&node.handle.name).is_none_or(|usage| usage.workloads == 0);
        let drain = node.spec.drain.as_ref().filter(|drain| !drain.ignore_system_jobs);
        let drain = drain.filter(|_| self.job_type == JobType::System && is_last());
        drain.is_some_and(|it| !self.serves_volumes(allocation) || self.plan.has_passed(it.ends_at(), self.context.now))
            || (self.job_type.is_finite() && allocation.spec.preemption.is_some())
            || self.eviction(allocation).is_some_and(|(_, deadline)| self.plan.has_passed(deadline, self.context.now))
    }

    /// Whether it is a plugin whose volumes its node still has. It is drained after their consumers.
    fn serves_volumes(&self, allocation: &AllocationRecord) -> bool {
        let mut plugins = allocation.template().group.plugins();
        plugins.any(|plugin| self.context.view.volumes_on(&allocation.spec.node_name, &plugin.id).next().is_some())
    }

    pub(super) fn motive(&self, holder: &AllocationRecord) -> Option<Motive> {
        let eviction = self.eviction(holder).map(|(motive, _)| motive);
        eviction.filter(|motive| *motive != Motive::Drain || !self.serves_volumes(holder)).or_else(|| match () {
            () if self.stage != Stage::Rolling || self.is_newest(holder) => {
                holder.awaits_refresh().then_some(Motive::NewConfiguration)
            }
            () if self.is_current(holder) => Some(Motive::NewChecks),
            () => Some(Motive::NewProcess),
        })
    }

    /// Stops it, and says why unless that is a rollout, which has its Deployment to tell.
    pub(super) fn evict(&mut self, allocation: &AllocationRecord) {
        let (job, name, node) = (&self.context.job.handle, &allocation.handle.name, &allocation.spec.node_name);
        // A preempted one is meant to find no room, and a batch job has no budget.
        let displaced = allocation.spec.preemption.is_none() && !self.job_type.is_finite();
        let stop = || {
            allocation.handle.write(Verb::Patch, json!({"spec": {"desired": Desired::Stop, "displaced": displaced}}))
        };
        let note = match &allocation.spec.preemption {
            Some(it) => Note::warning(job, "Preempted", format!("{name} makes room on node {node} for job {}", it.job)),
            None if self.node_of(allocation).is_some_and(|node| node.spec.drain.is_some()) => {
                Note::normal(job, "Evicted", format!("{name} leaves node {node}, which is being drained"))
            }
            None => return self.plan.offer(stop),
        };
        self.plan.offer_telling(|| (stop(), note));
    }

    /// By slot, the serial of the allocation whose replacement is not healthy yet. It is held until then.
    pub(super) fn markers(&self) -> BTreeMap<u32, u64> {
        let stopped = self.allocations.iter().filter(|it| it.spec.displaced && !it.is_live() && it.is_held());
        let is_out = |index: u32| {
            self.wanted.contains(index) && !self.holder_of(index).is_some_and(AllocationRecord::is_healthy)
        };
        stopped.map(|it| (self.roster.index_of(it), it.spec.serial)).filter(|(index, _)| is_out(*index)).collect()
    }

    /// The slots that a replacement has left empty.
    pub(super) fn displaced(&self) -> IndexSet {
        self.markers().into_keys().filter(|index| self.holder_of(*index).is_none()).collect()
    }

    fn holder_of(&self, index: u32) -> Option<&'a AllocationRecord> {
        self.slots.get(&index)?.holder
    }

    /// Returns what keeps a replacement from being made, if that is a lack of room.
    pub(super) fn replace(&mut self, unplaced: u32, booked: &mut Usages) -> Option<Cause> {
        let (candidates, mut changing, mut surging) = self.take_stock();
        let (mut policy, target) = (self.group.update, self.course.target.template);
        let hurried = |limit: u32| limit.saturating_add(if limit > 0 { self.context.view.haste } else { 0 });
        (policy.max_parallel, policy.max_surge) = (Some(hurried(policy.max_parallel())), hurried(policy.max_surge));
        let (mut booked, mut placer): (_, Option<Placer<'_>>) = (Some(booked), None);
        let (displaced, mut has_room, mut is_stuck) = (self.displaced().len(), true, false);
        let must_stay = policy.max_parallel() == 0
            && candidates.iter().any(|it| it.motive == Motive::NewConfiguration)
            && crate::service::replacement_feeds_back(self.context.view, self.context.key, self.group);
        for Candidate { index, holder, motive, is_serving, leaves_room } in candidates {
            if self.plan.is_full() {
                break;
            }
            // A group that asks for more than there is room for must still be able to change. So slots without room are
            // excused if this replacement would not add to them, and no earlier one has emptied them.
            let used = changing.saturating_sub(match motive {
                Motive::Preemption => unplaced,
                _ if leaves_room => unplaced.saturating_sub(displaced),
                _ => 0,
            });
            changing += u32::from(!is_serving);
            // Nothing would take its place.
            if is_serving && motive == Motive::Drain && self.ledger.is_settled(index) {
                continue;
            }
            let surge = match motive {
                _ if self.job_type.is_per_node() || self.ledger.is_settled(index) => 0,
                Motive::NewChecks => 0,
                Motive::NewConfiguration if policy.max_parallel() > 0 || must_stay => 0,
                Motive::Drain => policy.max_surge.max(policy.max_parallel()),
                Motive::NewProcess | Motive::NewConfiguration | Motive::Preemption => policy.max_surge,
            };
            if surge > 0 {
                if surging >= surge || !self.may_try_now(index) {
                    continue;
                }
                placer = placer.or_else(|| Some(self.placer(Role::Successor, booked.take()?)));
                has_room =
                    has_room && placer.as_mut().is_some_and(|placer| self.create(placer, index, Role::Successor));
                if has_room {
                    surging += 1;
                    continue;
                }
                // A handover that is under way may be about to free some.
                if surging > 0 {
                    continue;
                }
            }
            // Even a budget of 0 lets through what takes no process out of service.
            let is_refresh = motive == Motive::NewConfiguration;
            let least = u32::from(!is_serving || motive == Motive::NewChecks || (is_refresh && must_stay));
            // Peers whose checks need a quorum pass only once several of them have the new list.
            if used < policy.max_parallel().max(least) || (is_refresh && crate::service::is_failing(holder)) {
                changing += u32::from(is_serving);
                match motive {
                    Motive::NewChecks => self.plan.push(update_in_place(holder, self.course.newest)),
                    Motive::NewConfiguration => self.plan.push(refresh(holder)),
                    _ => self.evict(holder),
                }
            } else {
                is_stuck |= surge > 0;
            }
        }
        let ruled_out = placer.filter(|_| !has_room)?.ruled_out;
        ruled_out.await_change(target, self.plan);
        is_stuck.then(|| ("NoRoomToReplace", ruled_out.message(target)))
    }

    /// The holders to replace, in their order; how many other slots are out of service; and how many run two.
    fn take_stock(&self) -> (Vec<Candidate<'a>>, u32, u32) {
        let (mut candidates, mut changing, mut surging) = (Vec::new(), self.wanted.len(), 0);
        // A version that is about to be rejected goes no further.
        let is_broken = self.is_being_judged && self.broken().is_some();
        for (index, slot) in
            self.slots.iter().filter(|(index, _)| self.wanted.contains(**index) && !self.job_type.is_finite())
        {
            let Some(holder) = slot.holder else { continue };
            let is_promoted = slot.canary.is_some() && self.stage == Stage::Rolling;
            let is_held_back = |motive: Motive| is_broken && matches!(motive, Motive::NewProcess | Motive::NewChecks);
            let motive = self.motive(holder).filter(|it| slot.is_calm() && !is_promoted && !is_held_back(*it));
            let is_serving = self.is_serving(holder);
            surging += u32::from(is_promoted || slot.successor.or(slot.vacating).is_some());
            changing -= u32::from(is_serving || motive.is_some());
            let leaves_room = motive.is_some() && self.leaves_room_for_successor(holder);
            candidates.extend(motive.map(|motive| Candidate {
                index: *index,
                holder,
                motive,
                is_serving,
                leaves_room,
            }));
        }
        // The sick go first: a sound one is stopped only when all of those fit in the budget too.
        candidates
            .sort_by_key(|it| (it.is_serving, !self.is_reachable(it.holder), it.motive, !it.leaves_room, it.index));
        (candidates, changing, surging)
    }

    fn may_try_now(&mut self, index: u32) -> bool {
        self.plan.interest.room |= self.context.is_outranked;
        let retry_at = self.ledger.retry_of(index).map(|retry| retry.retry_at);
        !self.context.is_outranked
            && !self.ledger.deferred.contains(&index)
            && retry_at.is_none_or(|time| self.plan.has_passed(time, self.context.now))
    }

    fn leaves_room_for_successor(&self, allocation: &AllocationRecord) -> bool {
        let (old, new) = (allocation.template(), self.course.target.template);
        self.node_of(allocation).is_some_and(|node| suitability(self.context.view, node, new).is_ok())
            && !self.misplaced.contains(&*allocation.handle.name)
            && new.fits_within(old)
    }
}
