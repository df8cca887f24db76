//! Chooses nodes for the slots of one group.
//!
//! The nodes are ranked once, from the totals that the view keeps for each, and a placement takes the best and puts it
//! back. The best has the highest score from affinities and spreads. Then it has the fewest allocations of this group,
//! so that one machine's loss costs least. Then the least room left, so that whole machines stay free for large work,
//! or the most if the group asks for that.

mod distinct;
mod fit;
mod grant;
mod preempt;
mod reserve;
mod ruled_out;
mod spread;
mod surplus;
mod volumes;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, HashMap};
use std::ops::Range;

use drover_schemas::{Grants, JobType, SchedulerAlgorithm, short_hash};

pub(super) use self::distinct::Tally;
use self::fit::Reserved;
pub(super) use self::fit::{Obstacle, suitability};
use self::preempt::Prospect;
pub(super) use self::ruled_out::RuledOut;
use self::spread::{Class, Distribution, SCALE};
pub(super) use self::surplus::{Occupant, surplus};
use self::volumes::Needs;
pub(super) use self::volumes::lacking_host_volume;
use super::Context;
use crate::quota;
use crate::view::{AllocationRecord, Claim, NodeRecord, QueuePlace, Template, Usages};

/// Below Linux's ephemeral range, from which outgoing connections take their ports.
const DYNAMIC_PORTS: Range<u16> = 20_000..32_000;

pub(super) struct Placement {
    pub node: String,
    pub ports: BTreeMap<String, u16>,
    pub grants: Grants,
}

/// It outweighs every score, and no obstacle.
#[derive(Clone, Copy)]
pub(super) enum Leaning<'a> {
    None,
    AwayFrom(&'a str),
    Toward(&'a str),
}

/// The allocations of the group on one node.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Siblings {
    /// Those that are not about to be replaced.
    pub staying: u32,
    pub all: u32,
}

/// The best is the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Candidate<'a> {
    score: Reverse<i64>,
    siblings: Siblings,
    room: i64,
    /// It orders as the name does, and mostly saves reading that.
    name_start: u128,
    name: &'a str,
}

fn start_of(name: &str) -> u128 {
    let mut start = [0; 16];
    start.iter_mut().zip(name.bytes()).for_each(|(place, byte)| *place = byte);
    u128::from_be_bytes(start)
}

pub(super) struct Placer<'a> {
    context: &'a Context<'a>,
    template: &'a Template,
    booked: &'a mut Usages,
    siblings: HashMap<&'a str, Siblings>,
    distribution: Distribution<'a>,
    /// Scored without the spreads, whose part is the same within a class.
    classes: BTreeMap<Class<'a>, BTreeSet<Candidate<'a>>>,
    /// The nodes that lack only the room.
    cramped: Vec<&'a NodeRecord>,
    needs: Needs<'a>,
    tally: Tally<'a>,
    /// The job's, unless what is placed passes all reservations.
    queue_place: Option<QueuePlace>,
    pub ruled_out: RuledOut,
}

impl<'a> Placer<'a> {
    /// It knows no node until it is told to `consider` one. What `replaces` a running allocation waits in no queue.
    pub fn new(
        context: &'a Context<'a>,
        template: &'a Template,
        siblings: HashMap<&'a str, Siblings>,
        replaces: bool,
        booked: &'a mut Usages,
    ) -> Self {
        let mut distribution = Distribution::new(&template.group.spreads);
        for (name, copies) in siblings.iter().filter(|_| !template.group.spreads.is_empty()) {
            if let Some(node) = context.view.nodes.get(name) {
                distribution.add(&distribution.class_of(node), copies.staying);
            }
        }
        let (classes, cramped, ruled_out) = Default::default();
        let needs = Needs::new(context.view, context.key, template);
        let mut tally = Tally::new(&template.group.distinct_properties);
        for node in context.view.nodes.values().take_while(|_| !template.group.distinct_properties.is_empty()) {
            let name = &*node.handle.name;
            let of_job = [context.view.usages.get(name), booked.get(name)]
                .into_iter()
                .flatten()
                .map(|it| it.count_of(context.key));
            let (of_job, of_group) = (of_job.sum(), siblings.get(name).map_or(0, |it| it.all));
            tally.add(
                node,
                |property| if context.job.spec().distinct_properties.contains(property) { of_job } else { of_group },
            );
        }
        let queue_place = (!replaces).then(|| context.job.queue_place());
        Self {
            context,
            template,
            booked,
            siblings,
            distribution,
            classes,
            cramped,
            needs,
            tally,
            queue_place,
            ruled_out,
        }
    }

    pub fn consider(&mut self, node: &'a NodeRecord) {
        let name = &*node.handle.name;
        let siblings = self.siblings.get(name).copied().unwrap_or_default();
        match self.room_left(node, siblings).and_then(|room| self.respect_reservations(node).map(|()| room)) {
            Ok(room) => {
                let is_packing = self.template.group.scheduler_algorithm == SchedulerAlgorithm::Binpack;
                let score = Reverse(SCALE * self.template.affinity(&node.labels));
                let candidate = Candidate {
                    score,
                    siblings,
                    room: if is_packing { room } else { -room },
                    name_start: start_of(name),
                    name,
                };
                self.classes.entry(self.distribution.class_of(node)).or_default().insert(candidate);
            }
            Err(obstacle) => {
                self.cramped.extend(obstacle.yields_to_preemption().then_some(node));
                self.ruled_out.add(node, obstacle, fit::free(node, self.reserved(name), obstacle));
            }
        }
    }

    /// Books a node for the slot `index`.
    pub fn place(&mut self, allocation: &str, index: u32, leaning: Leaning<'_>) -> Option<Placement> {
        let (Context { view, key, job, .. }, resources) = (self.context, self.template.resources);
        self.needs.turn_to(index);
        self.ruled_out.quota = quota::refusal(view, self.booked, &key.namespace, resources);
        if self.ruled_out.quota.is_some() {
            self.ruled_out.behind = None;
            return None;
        }
        if self.is_quota_reserved() {
            return None;
        }
        loop {
            let (class, best) = self.take_best(leaning)?;
            let Some(ports) = self.choose_ports(best.name, allocation) else {
                self.ruled_out.add(view.nodes.get(best.name)?, Obstacle::DynamicPorts, 0);
                continue;
            };
            let (node, is_system) = (best.name, job.spec().job_type == JobType::System);
            let grants = fit::grants(view.nodes.get(node)?, self.reserved(node), self.template).ok()?;
            self.booked.reserve(Claim {
                job: key,
                allocation,
                node,
                resources,
                ports: &ports,
                grants: &grants,
                is_system,
                is_live: true,
                is_finite: job.spec().job_type.is_finite(),
                promised_to: None,
            });
            self.siblings.insert(node, Siblings { staying: best.siblings.staying + 1, all: best.siblings.all + 1 });
            self.distribution.add(&class, 1);
            self.needs.book(node);
            self.tally.add(view.nodes.get(node)?, |_| 1);
            if !job.spec().job_type.is_per_node() {
                self.consider(view.nodes.get(node)?);
            }
            return Some(Placement { node: node.to_owned(), ports, grants });
        }
    }

    /// For slots that have found no node: how many of them can have room, and whose room has yet to be asked for.
    pub fn preempt(&mut self, slots: u32) -> (u32, Vec<&'a AllocationRecord>) {
        let (view, spec, template) = (self.context.view, self.context.job.spec(), self.template);
        let prospect = |node: &&'a NodeRecord| {
            Prospect::new(view, node, self.reserved(&node.handle.name), template, spec.priority())
        };
        let mut prospects: Vec<Prospect<'a>> =
            self.cramped.iter().filter(|node| self.slot_obstacle(node).is_none()).map(prospect).collect();
        let offer = |at: usize, it: &Prospect<'_>, taken: u32| Some(Reverse((it.cost(template)?, taken, at)));
        let mut offers: BinaryHeap<_> = prospects.iter().enumerate().filter_map(|(at, it)| offer(at, it, 0)).collect();
        let (mut served, mut victims) = (0, Vec::new());
        while served < slots
            && let Some(Reverse((_, taken, at))) = offers.pop()
        {
            if self.tally.exhausted(prospects[at].node).is_some() {
                continue;
            }
            self.tally.add(prospects[at].node, |_| 1);
            served += 1;
            let chosen = prospects[at].take(template);
            if !chosen.is_empty() {
                self.booked.promise(&prospects[at].node.handle.name, spec.priority());
            }
            victims.extend(chosen);
            if !template.group.distinct_hosts && !spec.job_type.is_per_node() {
                offers.extend(offer(at, &prospects[at], taken + 1));
            }
        }
        (served, victims)
    }

    /// What depends on the slot, or on the slots before it.
    fn slot_obstacle(&self, node: &NodeRecord) -> Option<Obstacle> {
        self.needs.obstacle(node).or_else(|| self.tally.exhausted(node).map(Obstacle::DistinctProperty))
    }

    /// The best of those that this slot can go to.
    fn take_best(&mut self, leaning: Leaning<'_>) -> Option<(Class<'a>, Candidate<'a>)> {
        let view = self.context.view;
        let obstacle = |name: &str| self.slot_obstacle(view.nodes.get(name)?);
        let is_plain = self.template.group.volumes.is_empty() && self.template.group.distinct_properties.is_empty();
        let can = |name: &str| is_plain || obstacle(name).is_none();
        let favourite = match leaning {
            Leaning::None => None,
            Leaning::AwayFrom(node) => self.best(|name| name != node && can(name)),
            Leaning::Toward(node) => self.best(|name| name == node && can(name)),
        };
        let Some((class, best)) = favourite.or_else(|| self.best(can)) else {
            // They are counted anew, since they stay candidates for the other slots.
            self.ruled_out.forget_passed_over();
            for node in self.classes.values().flatten().filter_map(|it| view.nodes.get(it.name)) {
                self.slot_obstacle(node).into_iter().for_each(|obstacle| self.ruled_out.add(node, obstacle, 0));
            }
            return None;
        };
        self.classes.get_mut(&class)?.remove(&best);
        Some((class, best))
    }

    fn best(&self, is_eligible: impl Fn(&str) -> bool) -> Option<(Class<'a>, Candidate<'a>)> {
        let heads = self.classes.iter().filter_map(|(class, candidates)| {
            Some((class, *candidates.iter().find(|candidate| is_eligible(candidate.name))?))
        });
        let in_full = |(class, head): &(&Class<'a>, Candidate<'a>)| Candidate {
            score: Reverse(head.score.0 + self.distribution.score(class)),
            ..*head
        };
        heads.min_by_key(in_full).map(|(class, head)| (class.clone(), head))
    }

    fn room_left(&self, node: &NodeRecord, siblings: Siblings) -> Result<i64, Obstacle> {
        let Context { view, key, job, .. } = self.context;
        suitability(view, node, self.template)?;
        let reserved = self.reserved(&node.handle.name);
        let has_relative =
            || job.spec().distinct_hosts && reserved.into_iter().flatten().any(|usage| usage.has_job(key));
        if self.template.group.distinct_hosts && (siblings.all > 0 || has_relative()) {
            return Err(Obstacle::DistinctHosts);
        }
        if reserved.into_iter().flatten().any(|usage| usage.is_promised_above(job.spec().priority())) {
            return Err(Obstacle::Promised);
        }
        fit::room_left(node, reserved, self.template)
    }

    fn reserved(&self, node: &str) -> Reserved<'_> {
        [self.context.view.usages.get(node), self.booked.get(node)]
    }

    /// Starts from a point that follows from the allocation's name, so that a retry meets other ports.
    fn choose_ports(&self, node: &str, allocation: &str) -> Option<BTreeMap<String, u16>> {
        let (wanted, reserved) = (&self.template.group.ports, self.reserved(node));
        let seed = || usize::from_str_radix(&short_hash(&allocation)[..6], 16).unwrap_or(0);
        let start = if wanted.is_empty() { 0 } else { seed() % DYNAMIC_PORTS.len() };
        let is_free =
            |number: &u16| !fit::has_port(reserved, *number) && wanted.iter().all(|port| port.fixed != Some(*number));
        let mut free = DYNAMIC_PORTS.skip(start).chain(DYNAMIC_PORTS.take(start)).filter(is_free);
        wanted.iter().map(|port| Some((port.name.clone(), port.fixed.or_else(|| free.next())?))).collect()
    }
}
