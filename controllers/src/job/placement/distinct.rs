//! Counts allocations by the values of their nodes' labels, for `distinctProperties`.

use std::collections::HashMap;

use drover_schemas::DistinctProperty;

use crate::view::NodeRecord;

/// For each property of a group, how many allocations each value has.
pub(in crate::job) struct Tally<'a>(Vec<(&'a DistinctProperty, HashMap<&'a str, u32>)>);

impl<'a> Tally<'a> {
    pub fn new(properties: &'a [DistinctProperty]) -> Self {
        Self(properties.iter().map(|property| (property, HashMap::new())).collect())
    }

    /// `count` says how many of the node's allocations count for a property.
    pub fn add(&mut self, node: &'a NodeRecord, count: impl Fn(&DistinctProperty) -> u32) {
        for (property, counts) in &mut self.0 {
            node.labels
                .get(&property.key)
                .into_iter()
                .for_each(|value| *counts.entry(value).or_default() += count(property));
        }
    }

    /// The position of the first property that allows no further allocation on the node.
    pub fn exhausted(&self, node: &NodeRecord) -> Option<usize> {
        self.0.iter().position(|(property, counts)| {
            node.labels
                .get(&property.key)
                .is_none_or(|value| counts.get(&**value).is_some_and(|it| *it >= property.limit()))
        })
    }
}
