//! How a group's allocations are distributed over the values of labels, and what one more would do to that.

use std::collections::HashMap;

use drover_schemas::Spread;

use crate::view::NodeRecord;

/// Scores count hundredths of a weight, since shares are percentages.
pub(super) const SCALE: i64 = 100;
/// Beyond what any imbalance and all affinities come to.
const UNLABELLED: i64 = -(1 << 40);

/// A node's place under one spread.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Bucket<'a> {
    Unlabelled,
    Value(&'a str),
    /// Any value that the targets do not name.
    Rest,
}

/// Nodes of one class have the same bucket under every spread, and so always the same score.
pub(super) type Class<'a> = Vec<Bucket<'a>>;

pub(super) struct Distribution<'a> {
    spreads: &'a [Spread],
    /// For each spread.
    counts: Vec<HashMap<Bucket<'a>, i64>>,
    total: i64,
}

impl<'a> Distribution<'a> {
    pub fn new(spreads: &'a [Spread]) -> Self {
        Self { spreads, counts: vec![HashMap::new(); spreads.len()], total: 0 }
    }

    pub fn class_of(&self, node: &'a NodeRecord) -> Class<'a> {
        let bucket = |spread: &Spread| match node.labels.get(&spread.key) {
            None => Bucket::Unlabelled,
            Some(value) if spread.targets.is_empty() || spread.targets.iter().any(|it| it.value.0 == *value) => {
                Bucket::Value(value)
            }
            Some(_) => Bucket::Rest,
        };
        self.spreads.iter().map(bucket).collect()
    }

    pub fn add(&mut self, class: &Class<'a>, copies: u32) {
        self.total += i64::from(copies);
        for (counts, bucket) in self.counts.iter_mut().zip(class) {
            *counts.entry(*bucket).or_default() += i64::from(copies);
        }
    }

    pub fn remove_one(&mut self, class: &Class<'a>) {
        self.total -= 1;
        for (counts, bucket) in self.counts.iter_mut().zip(class) {
            *counts.entry(*bucket).or_default() -= 1;
        }
    }

    /// The weight for each allocation that the class is short of its share, counting the next one.
    pub fn score(&self, class: &Class<'a>) -> i64 {
        self.score_without(class, 0)
    }

    /// The score that the class would have with this many allocations less.
    pub fn score_without(&self, class: &Class<'a>, fewer: i64) -> i64 {
        let of_spread = |((spread, counts), bucket): ((&Spread, &HashMap<Bucket<'a>, i64>), &Bucket<'a>)| {
            let percent = match bucket {
                Bucket::Unlabelled => return UNLABELLED,
                Bucket::Value(value) => {
                    spread.targets.iter().find(|it| it.value.0 == *value).map_or(0, |it| it.percent)
                }
                Bucket::Rest => 100u32.saturating_sub(spread.targeted_percent()),
            };
            let short =
                i64::from(percent) * (self.total + 1 - fewer) - SCALE * (counts.get(bucket).unwrap_or(&0) - fewer);
            i64::from(spread.weight()) * short
        };
        self.spreads.iter().zip(&self.counts).zip(class).map(of_spread).sum()
    }
}
