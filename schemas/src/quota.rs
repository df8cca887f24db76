//! Quotas: how much the allocations of a namespace may reserve in all.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resource::{Rules, constructor, is_default, resource};
use crate::text::formatted_string;
use crate::{Cpu, FieldPath, Memory, Problem, Time};

resource! {
    /// A limit on what the allocations of its namespace reserve. Slots beyond it stay unplaced, and their job says so.
    ResourceQuota, "", "v1", "resourcequotas", NamespaceResourceScope {
        /// The limits.
        pub spec: QuotaSpec,
        /// What the controllers enforce, and what is in use.
        #[serde(default)]
        pub status: QuotaStatus,
    }
}
constructor!(ResourceQuota, QuotaSpec);

impl Rules for ResourceQuota {
    fn admit(&mut self, _: Option<&Self>, _: Time, problems: &mut Vec<Problem>) {
        if self.spec.hard.memory.is_some_and(|limit| limit != limit.as_quantity()) {
            problems.push(FieldPath::of("spec.hard.memory").problem("must be a whole number of Ki or k"));
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct QuotaSpec {
    /// The most that may be reserved.
    pub hard: Amounts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct QuotaStatus {
    /// The limits in force.
    #[serde(skip_serializing_if = "is_default")]
    pub hard: Amounts,
    /// What is reserved of each.
    #[serde(skip_serializing_if = "is_default")]
    pub used: Amounts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Amounts {
    /// Cores, or thousandths of one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Cpu>,
    /// An amount with its unit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Memory>,
    /// The number of allocations that have not ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pods: Option<Count>,
}

/// A whole number, spelled as a Kubernetes quantity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count(pub u64);

formatted_string!(Count, "count", ["string", "integer"]);

impl FromStr for Count {
    type Err = String;

    // kubectl writes 2000 as 2k.
    fn from_str(text: &str) -> Result<Self, String> {
        let scaled =
            [("k", 1000), ("M", 1_000_000)].into_iter().find_map(|(unit, by)| Some((text.strip_suffix(unit)?, by)));
        let (digits, by) = scaled.unwrap_or((text, 1));
        let number = digits.parse::<u64>().ok().and_then(|number| number.checked_mul(by));
        number.map(Self).ok_or_else(|| format!("{text:?} is not a whole number, 0 or more"))
    }
}

impl fmt::Display for Count {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}
