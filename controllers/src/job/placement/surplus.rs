//! Chooses the allocations that a group can best do without: placement in reverse.
//!
//! One after another, that allocation goes which placement would be least likely to put where it is, given the others.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use drover_schemas::SchedulerAlgorithm;

use super::fit;
use super::spread::{Class, Distribution, SCALE};
use crate::View;
use crate::view::{NodeRecord, Template};

/// The classes are ranked anew after each removal, or where there are many, after one for each of these.
const CLASSES_PER_REMOVAL: usize = 64;

/// A slot that has an allocation.
pub(in crate::job) struct Occupant<'a, S> {
    pub index: u32,
    pub node: &'a NodeRecord,
    /// It outweighs every preference. The least goes first.
    pub standing: S,
}

/// The next slot that one node would give up. The least goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Offer<'a, S> {
    standing: S,
    score: i64,
    siblings: Reverse<usize>,
    room: i128,
    index: Reverse<u32>,
    node: &'a str,
}

/// The indexes of the `count` slots that go.
pub(in crate::job) fn surplus<'a, S: Copy + Ord>(
    view: &'a View,
    template: &'a Template,
    mut occupants: Vec<Occupant<'a, S>>,
    count: usize,
) -> Vec<u32> {
    let mut distribution = Distribution::new(&template.group.spreads);
    // On each node the first to go is the last.
    occupants.sort_by_key(|it| (Reverse(it.standing), it.index));
    let mut by_node: BTreeMap<&'a str, Vec<Occupant<'a, S>>> = BTreeMap::new();
    for occupant in occupants {
        by_node.entry(&occupant.node.handle.name).or_default().push(occupant);
    }
    let offer_of = |remaining: &[Occupant<'a, S>]| {
        let &Occupant { index, node, standing } = remaining.last()?;
        let [cpu, memory] = fit::shares(node, fit::unreserved(node, [view.usages.get(&node.handle.name), None]));
        let is_packing = template.group.scheduler_algorithm == SchedulerAlgorithm::Binpack;
        Some(Offer {
            standing,
            score: SCALE * template.affinity(&node.labels),
            siblings: Reverse(remaining.len()),
            room: if is_packing { -(cpu + memory) } else { cpu + memory },
            index: Reverse(index),
            node: &node.handle.name,
        })
    };
    // Scored without the spreads, whose part is the same within a class.
    let mut classes: BTreeMap<Class<'a>, BTreeSet<Offer<'a, S>>> = BTreeMap::new();
    for of_node in by_node.values() {
        let class = distribution.class_of(of_node[0].node);
        distribution.add(&class, of_node.len().try_into().unwrap_or(u32::MAX));
        classes.entry(class).or_default().extend(offer_of(of_node));
    }

    let mut chosen = Vec::new();
    while chosen.len() < count {
        let at_once = (classes.len() / CLASSES_PER_REMOVAL).clamp(1, count - chosen.len());
        let heads = classes.iter_mut().filter_map(|(class, offers)| {
            let head = *offers.first()?;
            Some((Offer { score: head.score + distribution.score_without(class, 1), ..head }, class, offers))
        });
        let mut heads: Vec<_> = heads.collect();
        heads.sort_unstable_by_key(|(head, ..)| *head);
        let Some(lowest) = heads.first().map(|(head, ..)| head.standing) else { break };
        for (head, class, offers) in heads.into_iter().take(at_once).filter(|(head, ..)| head.standing == lowest) {
            let remaining = by_node.entry(head.node).or_default();
            chosen.extend(remaining.pop().map(|it| it.index));
            distribution.remove_one(class);
            offers.pop_first();
            offers.extend(offer_of(remaining));
        }
    }
    chosen
}
