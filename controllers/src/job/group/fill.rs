//! Creates allocations for a group's empty slots, and its canaries.

use std::collections::{BTreeMap, HashMap};

use drover_schemas::names::{INHERITS_DISK_LABEL, PARENT_LABEL, of_allocation};
use drover_schemas::protocol::{Verb, Write};
use drover_schemas::{
    ACKNOWLEDGE_WITHIN, Allocation, AllocationSpec, Duration, IndexSet, Preemption, Reservation, Time, short_hash,
};
use serde_json::json;

use super::GroupPlanner;
use super::ledger::Ledger;
use super::slots::Slot;
use crate::Plan;
use crate::events::Note;
use crate::job::placement::{Leaning, Placement, Placer, Siblings};
use crate::job::rollout::{Edition, Stage};
use crate::job::{Cause, Context};
use crate::plan::ALLOCATIONS_PER_EXTRA_WRITE;
use crate::view::{AllocationRecord, Usages};

/// Placement slows down to the pace at which agents acknowledge, so that none misses its deadline in a queue. This many
/// allocations of one group may wait at all, and this many of the whole cluster for longer than a moment.
const MOST_UNACKNOWLEDGED: u32 = 2000;
const MOMENT: Duration = Duration::seconds(3);
/// A group that lacks no more than this is placed even so.
const FEW_SLOTS: u32 = 8;
/// How long a preempted allocation may wait for its group's disruption budget.
const YIELD_WITHIN: Duration = Duration::seconds(30);
/// A slot keeps its sticky disk through this many failures in a row. After that the node may be what makes it fail.
const STICKY_ATTEMPTS: u32 = 2;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Holder,
    Successor,
    Canary,
}

/// Why slots are still empty.
#[derive(Default)]
pub(super) struct Vacancies {
    pub unplaced: u32,
    pub cause: Option<Cause>,
    pub ruled_out: BTreeMap<String, u32>,
    pub nearest_miss: String,
    pub reservation: Option<Reservation>,
    pub next_retry: Option<Time>,
}

impl<'a> GroupPlanner<'a> {
    pub(super) fn fill(&mut self, hold: Option<&Cause>, booked: &mut Usages) -> Vacancies {
        let is_taken = |slot: &Slot<'_>| {
            let is_promoted = slot.canary.is_some() && self.stage == Stage::Rolling;
            slot.holder.or(slot.vacating).or(slot.returning).is_some() || is_promoted
        };
        let taken = self.slots.iter().filter(|(_, slot)| is_taken(slot)).map(|(index, _)| *index).collect();
        let (due, next_retry) = due(self.wanted.without(&taken), &self.ledger, self.context, self.plan);
        let live = self.allocations.iter().filter(|allocation| allocation.is_live()).count();
        let limit = self.group.parallelism.unwrap_or(u32::MAX);
        let count = due.len().min(limit.saturating_sub(live.try_into().unwrap_or(u32::MAX)));
        let mut vacancies = match hold.filter(|_| !due.is_empty()) {
            Some(hold) => Vacancies { cause: Some(hold.clone()), ..Vacancies::default() },
            None => self.place(&due, count, Role::Holder, booked),
        };
        if count < due.len() {
            vacancies.cause.get_or_insert_with(|| {
                ("Parallelism", format!("further slots wait, since at most {limit} run at once"))
            });
        }
        Vacancies { next_retry, ..vacancies }
    }

    pub(super) fn fill_canaries(&mut self, booked: &mut Usages) -> Vacancies {
        if self.stage != Stage::Trial {
            return Vacancies::default();
        }
        // Also one that is only now being stopped, since that write may fail.
        let taken =
            self.allocations.iter().filter(|it| it.spec.canary && it.should_run()).map(|it| it.spec.index).collect();
        let (due, next_retry) = due(self.on_trial.without(&taken), &self.canary_ledger, self.context, self.plan);
        Vacancies { next_retry, ..self.place(&due, due.len(), Role::Canary, booked) }
    }

    /// Places the first `count` of the slots that are `due`.
    fn place(&mut self, due: &IndexSet, count: u32, role: Role, booked: &mut Usages) -> Vacancies {
        if count == 0 {
            return Vacancies::default();
        }
        // A group that does not get to look for room keeps what it has reserved.
        let mut put_off = Vacancies { reservation: self.stored.reservation.clone(), ..Vacancies::default() };
        if self.context.is_outranked {
            self.plan.interest.room = true;
            return Vacancies {
                cause: Some(("Outranked", "jobs of higher priority are being placed".into())),
                ..put_off
            };
        }
        let waited_a_moment =
            self.context.now.time + Duration::millis(ACKNOWLEDGE_WITHIN.as_millis() - MOMENT.as_millis());
        if count > FEW_SLOTS && self.context.view.awaits_more_than(MOST_UNACKNOWLEDGED, waited_a_moment) {
            self.plan.interest.backlog = Some(self.context.job.spec().priority());
            self.plan.is_put_off = true;
            let cause = ("AwaitingAgents", "the agents have yet to acknowledge what was placed before".into());
            return Vacancies { cause: Some(cause), ..put_off };
        }
        let unacknowledged = self.allocations.iter().filter(|it| it.is_live() && !it.status.acknowledged).count();
        let most = MOST_UNACKNOWLEDGED as usize + self.allocations.len() / ALLOCATIONS_PER_EXTRA_WRITE;
        let (mut placer, mut unplaced, mut placed) = (self.placer(role, booked), 0, 0);
        // The room that a replacement has left goes to its own slot, which the budget is waiting for.
        let others = due.without(&self.displaced());
        for index in due.without(&others).iter().chain(others.iter()) {
            if placed == count {
                break;
            }
            if self.plan.is_full() || unacknowledged + self.created.len() >= most {
                self.plan.interest.backlog = Some(self.context.job.spec().priority());
                break;
            }
            let own_node = self.roster.node_of(index).and_then(|name| self.context.view.nodes.get(name));
            own_node.into_iter().for_each(|node| placer.consider(node));
            if self.create(&mut placer, index, role) {
                placed += 1;
            } else if self.job_type.is_per_node() || self.group.volumes.iter().any(|volume| volume.per_alloc) {
                unplaced += 1;
            } else {
                unplaced = count - placed;
                break;
            }
        }
        put_off.reservation.take_if(|_| placed == count);
        if unplaced == 0 { put_off } else { self.without_room(placer, unplaced.min(count), role) }
    }

    fn without_room(&mut self, mut placer: Placer<'_>, unplaced: u32, role: Role) -> Vacancies {
        let (Context { job, now, .. }, template) = (self.context, self.edition(role).template);
        placer.ruled_out.await_change(template, self.plan);
        let is_over_quota = placer.ruled_out.quota.is_some();
        let (promised, victims) =
            if job.spec().preempt && !is_over_quota { placer.preempt(unplaced) } else { Default::default() };
        for victim in victims {
            let name = format!("{}/{}", job.handle.namespace, job.handle.name);
            let preemption =
                Preemption { job: name, priority: job.spec().priority(), deadline: now.time + YIELD_WITHIN };
            self.plan.offer_telling(|| {
                let message = format!(
                    "{}/{} makes room on node {}",
                    victim.handle.namespace, victim.handle.name, victim.spec.node_name
                );
                let patch = json!({"spec": {"preemption": preemption}});
                (victim.handle.write(Verb::Patch, patch), Note::normal(&job.handle, "Preempting", message))
            });
        }
        let cause = match promised == unplaced {
            true => ("Preempting", "allocations that are to go are making room".into()),
            false if placer.ruled_out.behind.is_some() => ("Queued", placer.ruled_out.message(template)),
            false if is_over_quota => ("QuotaExceeded", placer.ruled_out.message(template)),
            false => ("Unplaced", placer.ruled_out.message(template)),
        };
        let (ruled_out, nearest_miss) =
            (placer.ruled_out.counts(template), placer.ruled_out.nearest_miss(self.context.view, template));
        // Other jobs judge a reservation by what the newest version needs.
        let reservation = (promised < unplaced && template.resources == self.course.newest.template.resources)
            .then(|| placer.reserve(unplaced - promised, self.stored.reservation.as_ref(), self.plan))
            .flatten();
        Vacancies { unplaced, cause: Some(cause), ruled_out, nearest_miss, reservation, next_retry: None }
    }

    fn edition(&self, role: Role) -> Edition<'a> {
        if role == Role::Canary { self.course.newest } else { self.course.target }
    }

    /// For a system or sysbatch job it knows no node yet.
    pub(super) fn placer<'b>(&self, role: Role, booked: &'b mut Usages) -> Placer<'b>
    where
        'a: 'b,
    {
        let template = self.edition(role).template;
        let stays = |it: &AllocationRecord| {
            it.should_run() && it.template().process_hash == template.process_hash && self.eviction(it).is_none()
        };
        let stored = self
            .allocations
            .iter()
            .filter(|it| it.is_live() || it.is_missing())
            .map(|it| (&*it.spec.node_name, stays(it)));
        let created = self.created.iter().map(|(node, other)| (*node, other.process_hash == template.process_hash));
        let mut siblings: HashMap<&str, Siblings> = HashMap::new();
        for (node, stays) in stored.chain(created).filter(|_| !self.job_type.is_per_node()) {
            let Siblings { staying, all } = siblings.entry(node).or_default();
            (*staying, *all) = (*staying + u32::from(stays), *all + 1);
        }
        let replaces = role == Role::Successor || (role == Role::Holder && !self.displaced().is_empty());
        let mut placer = Placer::new(self.context, template, siblings, replaces, booked);
        self.context
            .view
            .nodes
            .values()
            .take_while(|_| !self.job_type.is_per_node())
            .for_each(|node| placer.consider(node));
        placer
    }

    /// The allocation that has the slot's sticky disk. A canary that was never promoted has had none.
    fn holder_of_disk(&self, index: u32) -> Option<&'a AllocationRecord> {
        let mut latest_first = self.allocations.iter().copied().rev();
        latest_first.find(|it| it.status.acknowledged && !it.spec.canary && self.roster.index_of(it) == index)
    }

    /// Returns whether there was room.
    pub(super) fn create(&mut self, placer: &mut Placer<'_>, index: u32, role: Role) -> bool {
        let (Edition { template, version }, context) = (self.edition(role), self.context);
        let (job, group, serial) = (&context.job.handle, &template.group, context.serial.saturating_add(1));
        let own_node = self.roster.node_of(index);
        // The name follows from the state alone, so that a repeated create collides instead of doubling.
        let slot = own_node.map_or_else(|| index.to_string(), String::from);
        let hash = short_hash(&(&job.uid, &group.name, &slot, serial, role == Role::Canary));
        let name = format!("{}-{}-{slot}-{hash:.8}", job.name, group.name);
        let retry = if role == Role::Canary { &self.canary_ledger } else { &self.ledger }.retry_of(index);
        let earlier = group.ephemeral_disk.sticky.then(|| self.holder_of_disk(index)).flatten();
        let disk = earlier.filter(|_| own_node.is_none()).map(|it| &*it.spec.node_name);
        let leaning = match (retry, disk) {
            (Some(retry), Some(node)) if retry.attempts.saturating_add(retry.setbacks) <= STICKY_ATTEMPTS => {
                Leaning::Toward(node)
            }
            (Some(retry), _) => Leaning::AwayFrom(&retry.node),
            (None, Some(node)) => Leaning::Toward(node),
            (None, None) => Leaning::None,
        };
        let Some(Placement { node, ports, grants }) = placer.place(&name, index, leaning) else { return false };

        let host = context.view.nodes.get(&node);
        self.created.extend(host.map(|node| (&*node.handle.name, template)));
        let mut metadata = of_allocation(&job.namespace, &job.name, &job.uid, &group.name, name);
        let parent = context.job.parent.as_ref().map(|parent| (PARENT_LABEL.into(), parent.name.to_string()));
        metadata.labels.get_or_insert_default().extend(parent);
        let inherits = role != Role::Canary && earlier.is_some_and(|it| it.template().group.ephemeral_disk.sticky);
        metadata.labels.get_or_insert_default().extend(inherits.then(|| (INHERITS_DISK_LABEL.into(), "true".into())));
        let spec = AllocationSpec {
            node_name: node,
            index: if own_node.is_some() { 0 } else { index },
            serial,
            canary: role == Role::Canary,
            surge: role == Role::Successor,
            job_type: self.job_type,
            job_version: version,
            ports,
            grants,
            node_labels: host.map(|node| template.mentioned(&node.labels)).unwrap_or_default(),
            done_tasks: retry.map(|retry| retry.done_tasks.clone()).unwrap_or_default(),
            group: group.clone(),
            ..AllocationSpec::default()
        };
        let emptied = disk.filter(|node| spec.canary || *node != spec.node_name).map(|node| {
            let (name, host) = (metadata.name.as_deref().unwrap_or_default(), &spec.node_name);
            let why = if spec.canary { ", as a canary does" } else { "" };
            let message = format!(
                "{name} starts with an empty disk on node {host}{why}; slot {index} had its data on node {node}"
            );
            Note::warning(job, "StickyDiskEmpty", message).on(&format!("{}/{index}", group.name))
        });
        self.plan.push(Write::create(&Allocation::new(metadata, spec)));
        emptied.into_iter().for_each(|note| self.plan.tell(note));
        true
    }
}

/// Those of the empty slots that their history lets be filled now, and when the first of those that back off may be.
fn due(empty: IndexSet, ledger: &Ledger<'_>, context: &Context<'_>, plan: &mut Plan) -> (IndexSet, Option<Time>) {
    let history = &ledger.history;
    let open = empty
        .without(&history.completed)
        .without(&history.exhausted)
        .without(&ledger.deferred.iter().copied().collect());
    let resting = history.retries.iter().filter(|retry| open.contains(retry.index));
    let resting: Vec<_> = resting.filter(|retry| !plan.has_passed(retry.retry_at, context.now)).collect();
    (open.without(&resting.iter().map(|retry| retry.index).collect()), resting.iter().map(|retry| retry.retry_at).min())
}
