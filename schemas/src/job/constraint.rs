//! Requirements on labels. Constraints on nodes and label selectors share this meaning.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Text;

/// A requirement on one label of a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Constraint {
    /// The label's key.
    pub key: String,
    /// How the label is tested. `NotIn` also admits a node without the label.
    pub operator: Operator,
    /// The values for `In` and `NotIn`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<Text>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl Constraint {
    pub fn admits(&self, labels: &BTreeMap<String, String>) -> bool {
        self.admits_value(labels.get(&self.key).map(String::as_str))
    }

    pub fn admits_value(&self, value: Option<&str>) -> bool {
        let listed = || value.is_some_and(|value| self.values.iter().any(|listed| listed.0 == value));
        match self.operator {
            Operator::In => listed(),
            Operator::NotIn => !listed(),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
        }
    }
}

impl fmt::Display for Constraint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {:?}", self.key, self.operator)?;
        if !self.values.is_empty() {
            write!(out, " [{}]", self.values.iter().map(|value| &**value).collect::<Vec<&str>>().join(", "))?;
        }
        Ok(())
    }
}
