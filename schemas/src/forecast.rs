//! The answer of `POST /drover/v1/plan`: what applying some manifests would do.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::resource::is_default;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Forecast {
    /// In the order in which they are applied. Empty if there are problems.
    pub objects: Vec<ObjectChange>,
    /// The jobs among them, and any others that would lose allocations to those.
    pub jobs: Vec<JobChange>,
    /// The running allocations that would restart for the Secrets and ConfigMaps among them.
    #[serde(skip_serializing_if = "is_default")]
    pub restarts: Vec<crate::Restarts>,
    /// Why the manifests would be refused.
    #[serde(skip_serializing_if = "is_default")]
    pub problems: Vec<Refusal>,
    /// The planners ran out of time, so `jobs` has only the beginning.
    #[serde(skip_serializing_if = "is_default")]
    pub is_partial: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Refusal {
    /// The position of the object among those that were sent, if they could all be read.
    pub object: Option<usize>,
    pub line: usize,
    /// Empty if it is about the whole object.
    pub field: String,
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ObjectChange {
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub action: Action,
    /// Empty for a new object.
    pub fields: Vec<FieldChange>,
    /// The request that makes the change.
    #[serde(skip_serializing_if = "is_default")]
    pub request: Option<ApplyRequest>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Action {
    Create,
    Update,
    #[default]
    Unchanged,
}

/// A `POST` of JSON, or a `PATCH` with a merge patch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ApplyRequest {
    pub method: String,
    pub path: String,
    pub body: Value,
}

/// A side that lacks the field is null. A Secret's values are not shown.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FieldChange {
    /// Such as `spec.groups[web].tasks[main].env.MODE`.
    pub path: String,
    pub before: Value,
    pub after: Value,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct JobChange {
    pub namespace: String,
    pub name: String,
    /// The number of the version that it would be at.
    pub version: u32,
    pub groups: Vec<GroupChange>,
}

/// What becomes of a group's slots, if all that is started turns healthy and its canaries are promoted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupChange {
    pub name: String,
    pub create: u32,
    pub replace: u32,
    pub in_place: u32,
    pub stop: u32,
    pub unchanged: u32,
    pub unplaced: u32,
    /// How many of the new allocations begin as canaries.
    pub canaries: u32,
    /// How many new allocations each node gets.
    pub nodes: BTreeMap<String, u32>,
    /// What would hold the group back in the end.
    pub reason: String,
    pub message: String,
    pub nearest_miss: String,
}

/// The objects of a cluster at one moment, as JSON.
pub trait Stored {
    fn each(&self, visit: &mut dyn FnMut(&[u8]));
    fn get(&self, kind: &crate::Kind, namespace: &str, name: &str) -> Option<Vec<u8>>;
}

/// Fills in the `jobs` of a forecast, from the objects as they are and those that would be stored.
pub type Forecaster = fn(&dyn Stored, &[Value], &mut Forecast);
