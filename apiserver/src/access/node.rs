//! What a node may write: its own facts, and its part of the status of itself, its allocations and its volumes. And
//! which Secrets and ConfigMaps it may read: those that its work names.

use drover_schemas::names::{NAME_LABEL, is_nodes_own_label};
use drover_schemas::selector::Selector;
use drover_schemas::template::{Source, SourceKind};
use drover_schemas::{Allocation, AllocationStatus, Kind, Node, Volume, VolumeStatus};
use serde::Deserialize;
use serde_json::Value;

use super::Identity;
use crate::cache::{Cache, Filter, NODE_FIELD, Object};
use crate::error::ApiError;
use crate::mutation::{Action, Intent, Part};

/// `prefixes` are those under which it may set labels.
pub(crate) fn check_write(node: &str, intent: &Intent, cache: &Cache, prefixes: &[String]) -> Result<(), ApiError> {
    let identity = Identity::Node(node.into());
    let allowed = match &intent.action {
        action if intent.kind == Kind::of::<Node>() && intent.name == node => match action {
            Action::Create(new) => {
                let is_unbound = ["finalizers", "ownerReferences"].iter().all(|field| new["metadata"][field].is_null());
                is_unbound && keeps_own_name(new, node)
            }
            Action::Replace(Part::Status, _) => true,
            Action::Patch(Part::Main, patch) if patch.get("spec").is_some() => sets_own_drain(patch, node, cache),
            Action::Patch(Part::Main, patch) if keeps_own_name(patch, node) => {
                return check_labels(patch, &identity, prefixes);
            }
            _ => false,
        },
        Action::Replace(Part::Status, _) if intent.kind == Kind::of::<Allocation>() => {
            let allocation = cache.get(intent.kind, &intent.namespace, &intent.name);
            let allocation = allocation.ok_or_else(|| ApiError::not_found(intent.kind, &intent.name))?;
            is_on_node(&allocation, node)
        }
        Action::Replace(Part::Status, new) if intent.kind == Kind::of::<Volume>() && intent.version.is_some() => {
            let stored = cache.typed::<Volume>(&intent.namespace, &intent.name);
            let Volume { metadata, status, .. } =
                stored.ok_or_else(|| ApiError::not_found(intent.kind, &intent.name))?;
            // The write holds only for the version that is judged here.
            if metadata.resource_version != intent.version {
                return Err(ApiError::conflict(intent.kind, &intent.name, "has been modified"));
            }
            VolumeStatus::deserialize(&new["status"]).is_ok_and(|new| status.may_become(&new, node))
        }
        _ => false,
    };
    if allowed { Ok(()) } else { Err(identity.refusal()) }
}

pub(crate) fn reads(node: &str, kind: &Kind, namespace: &str, name: &str, cache: &Cache) -> bool {
    let Some(kind) = [SourceKind::Secret, SourceKind::ConfigMap].into_iter().find(|it| it.kind() == kind) else {
        return false;
    };
    let (source, allocations) = (Source { kind, name: name.into() }, Kind::of::<Allocation>());
    let within = |kind| Filter { namespace: Some(namespace.into()), ..Filter::of_kind(kind) };
    let Ok(fields) = Selector::fields(&format!("{NODE_FIELD}={node}"), allocations) else { return false };
    let is_reader = |status: AllocationStatus| {
        // A lost one may be back before the controllers know.
        let phase = status.late_phase.or((!status.was_given_up()).then_some(status.phase));
        !phase.is_some_and(|phase| phase.is_final()) && status.acknowledged
    };
    let is_credential = |it: Volume| it.spec.secret_name.as_deref() == Some(name) && it.status.involves(node);
    let (on_node, _) = cache.list(&Filter { fields, ..within(allocations) });
    let naming = on_node.iter().filter(|it| it.reads().is_some_and(|reads| reads.covers(&source)));
    naming.filter_map(|it| serde_json::from_str(it.status()?).ok()).any(is_reader)
        || (kind == SourceKind::Secret
            && cache.list(&within(Kind::of::<Volume>())).0.iter().flat_map(|it| it.parse()).any(is_credential))
}

pub(crate) fn is_on_node(allocation: &Object, node: &str) -> bool {
    allocation.field(NODE_FIELD) == Some(node)
}

/// Jobs are tied to a node by this label.
fn keeps_own_name(object: &Value, node: &str) -> bool {
    let label = &object["metadata"]["labels"][NAME_LABEL];
    label.is_null() || label == node
}

fn has_only(object: &Value, fields: &[&str]) -> bool {
    object.as_object().is_some_and(|object| object.keys().all(|key| fields.contains(&key.as_str())))
}

/// A node may set its facts, and the labels that the operator has left to it.
fn check_labels(patch: &Value, identity: &Identity, prefixes: &[String]) -> Result<(), ApiError> {
    let is_of_labels = has_only(patch, &["metadata"]) && has_only(&patch["metadata"], &["labels"]);
    let labels = patch["metadata"]["labels"].as_object().filter(|_| is_of_labels).ok_or_else(|| identity.refusal())?;
    let Some(key) = labels.keys().find(|key| !is_nodes_own_label(key, prefixes)) else { return Ok(()) };
    let allowed = if prefixes.is_empty() { "none".into() } else { prefixes.join(", ") };
    Err(ApiError::forbidden(format!(
        "a node may not set the label {key:?}; the server's --node-label-prefixes are: {allowed}"
    )))
}

/// A node may ask for a drain and lift that again, but not touch an operator's. The patch names the version that is
/// judged here, so the write fails if an operator gets in between.
fn sets_own_drain(patch: &Value, node: &str, cache: &Cache) -> bool {
    let Some(stored) = cache.get(Kind::of::<Node>(), "", node) else { return false };
    let is_operators = stored.parse::<Node>().map_or(true, |node| node.spec.drain.is_some_and(|drain| !drain.by_agent));
    let drain = &patch["spec"]["drain"];
    has_only(patch, &["metadata", "spec"])
        && patch["metadata"] == serde_json::json!({"resourceVersion": stored.version.to_string()})
        && has_only(&patch["spec"], &["drain"])
        && (drain.is_null() || drain["byAgent"] == true)
        && !is_operators
}
