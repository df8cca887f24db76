//! Conditions, in the shape that `kubectl wait` reads.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ConditionStatus {
    True,
    False,
}

/// One aspect of an object's state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// The aspect, such as `Ready`.
    #[serde(rename = "type")]
    pub kind: String,
    /// Whether it holds.
    pub status: ConditionStatus,
    /// Why, in one word.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// Why, for people.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// When `status` last changed.
    pub last_transition_time: Time,
}

impl Condition {
    pub const READY: &str = "Ready";
    pub const COMPLETE: &str = "Complete";
    pub const FAILED: &str = "Failed";
    pub const DISK_PRESSURE: &str = "DiskPressure";
    pub const EXHAUSTED: &str = "Exhausted";
    pub const DEGRADED: &str = "Degraded";
    pub const LAGGING: &str = "Lagging";
    pub const HELD: &str = "Held";
    pub const DRAINED: &str = "Drained";

    pub fn holds(&self) -> bool {
        self.status == ConditionStatus::True
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Conditions(pub Vec<Condition>);

impl Conditions {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, kind: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.kind == kind)
    }

    pub fn holds(&self, kind: &str) -> bool {
        self.get(kind).is_some_and(Condition::holds)
    }

    pub fn remove(&mut self, kind: &str) {
        self.0.retain(|condition| condition.kind != kind);
    }

    /// Sets a condition, and moves its transition time only if its status changes.
    pub fn set(&mut self, kind: &str, holds: bool, reason: &str, message: &str, now: Time) {
        let unchanged = self.get(kind).filter(|condition| condition.holds() == holds);
        let new = Condition {
            kind: kind.to_owned(),
            status: if holds { ConditionStatus::True } else { ConditionStatus::False },
            reason: reason.to_owned(),
            message: message.to_owned(),
            last_transition_time: unchanged.map_or(now, |condition| condition.last_transition_time),
        };
        match self.0.iter_mut().find(|condition| condition.kind == kind) {
            Some(condition) => *condition = new,
            None => self.0.push(new),
        }
    }
}
