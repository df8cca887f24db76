//! The answer of `jobs/NAME/why`, `allocations/NAME/why` and `nodes/NAME/why`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::resource::is_default;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Diagnosis {
    /// How the object stands, in a sentence.
    pub summary: String,
    pub verdict: Verdict,
    /// The most pressing first.
    pub findings: Vec<Finding>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Verdict {
    #[default]
    Well,
    /// It is on its way, or waits for something that is expected.
    Waiting,
    /// It is failing, or will not get there by itself.
    Troubled,
}

/// One cause, with the way to it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Finding {
    /// The cause in one word, as a status has it.
    pub reason: String,
    /// From the object that was asked about to the cause. Each step explains the one before.
    pub chain: Vec<Step>,
    /// How many nodes each cause rules out.
    #[serde(skip_serializing_if = "is_default")]
    pub ruled_out: BTreeMap<String, u32>,
    /// The task whose last lines belong to the cause.
    #[serde(skip_serializing_if = "is_default")]
    pub output: Option<Output>,
    /// What to do.
    pub advice: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Step {
    /// The object that it is about, as `job/web`, `allocation/NAME`, `deployment/NAME`, `volume/NAME` or `node/NAME`.
    pub about: String,
    pub text: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Output {
    pub namespace: String,
    pub allocation: String,
    pub task: String,
    /// Empty where only the task's log has them.
    pub lines: String,
}

/// `drover` with some words, for a namespace.
pub fn command(namespace: &str, words: impl std::fmt::Display) -> String {
    let is_default = ["", crate::names::DEFAULT_NAMESPACE].contains(&namespace);
    if is_default { format!("drover {words}") } else { format!("drover -n {namespace} {words}") }
}
