//! Which of the nodes that qualify a group would rather have.

use std::collections::HashSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Constraint, FieldPath, Operator, Problem, Text, names};

const USUAL_WEIGHT: i32 = 50;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SchedulerAlgorithm {
    #[default]
    Binpack,
    Spread,
}

/// A liking for nodes with some label, or a dislike of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Affinity {
    /// The label's key.
    pub key: String,
    /// How the label is tested, as in a constraint.
    pub operator: Operator,
    /// What it is tested against, as in a constraint.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<Text>,
    /// What a node that passes the test gains, or below 0 loses. Default 50.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = -100, max = 100))]
    pub weight: Option<i32>,
}

impl Affinity {
    pub fn weight(&self) -> i32 {
        self.weight.unwrap_or(USUAL_WEIGHT)
    }

    pub fn constraint(&self) -> Constraint {
        Constraint { key: self.key.clone(), operator: self.operator, values: self.values.clone() }
    }

    pub(super) fn check(&self, path: &FieldPath, problems: &mut Vec<Problem>) {
        self.constraint().check(path, problems);
        problems.extend((self.weight() == 0).then(|| path.field("weight").problem("0 would have no effect")));
    }
}

/// A wish to distribute a group's allocations over the values of a label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Spread {
    /// The label's key. Nodes without it are taken last.
    pub key: String,
    /// What a node loses for each allocation that its value already has. Default 50.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 100))]
    pub weight: Option<i32>,
    /// The share of some values. The others get the rest between them. Omitted, the spread is even.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub targets: Vec<SpreadTarget>,
}

/// The share of one value of a label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SpreadTarget {
    /// The label's value.
    pub value: Text,
    /// Its share of the allocations.
    #[schemars(range(max = 100))]
    pub percent: u32,
}

impl Spread {
    pub fn weight(&self) -> i32 {
        self.weight.unwrap_or(USUAL_WEIGHT)
    }

    /// What the targets add up to.
    pub fn targeted_percent(&self) -> u32 {
        self.targets.iter().map(|target| target.percent).fold(0, u32::saturating_add)
    }

    pub(super) fn check(&self, path: &FieldPath, problems: &mut Vec<Problem>) {
        problems.extend(names::label_key(&self.key).err().map(|cause| path.field("key").problem(cause)));
        let (targets, mut seen) = (path.field("targets"), HashSet::new());
        for (index, SpreadTarget { value, .. }) in self.targets.iter().enumerate() {
            let outcome = if seen.insert(&**value) { names::label_value(value) } else { Err("is listed twice".into()) };
            problems.extend(outcome.err().map(|cause| targets.item(index).field("value").problem(cause)));
        }
        let total = self.targeted_percent();
        problems.extend((total > 100).then(|| targets.problem(format!("the percentages add up to {total}"))));
    }
}

/// A bound on the allocations whose nodes have the same value of a label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DistinctProperty {
    /// The label's key. A node without it is not taken.
    pub key: String,
    /// How many may share a value. Default 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub limit: Option<u32>,
}

impl DistinctProperty {
    pub fn limit(&self) -> u32 {
        self.limit.unwrap_or(1)
    }

    pub(super) fn check_all(all: &[Self], parent: &FieldPath, problems: &mut Vec<Problem>) {
        for (index, Self { key, .. }) in all.iter().enumerate() {
            let path = parent.field("distinctProperties").item(index).field("key");
            problems.extend(names::label_key(key).err().map(|cause| path.problem(cause)));
        }
    }
}
