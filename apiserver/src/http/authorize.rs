//! What each identity may do. The matches name every route, so a new one has to be decided on.

use drover_schemas::names::is_nodes_own_label;
use drover_schemas::{Allocation, Kind, Node};
use http::Method;
use serde_json::Value;

use super::Api;
use super::query::Query;
use super::route::Route;
use crate::auth::Identity;
use crate::cache::{Cache, NODE_FIELD};
use crate::error::ApiError;
use crate::mutation::{Action, Intent, Part};

/// Whether the request may be handled. Each write in it is then put to [`write`].
pub(super) fn request(identity: &Identity, method: &Method, route: &Route, query: &Query) -> Result<(), ApiError> {
    let is_operator = matches!(identity, Identity::Administrator | Identity::Controllers);
    let node = if let Identity::Node(name) = identity { Some(name.as_str()) } else { None };
    let node_writes = node.is_some() && method != Method::GET;
    let allowed = match route {
        Route::Liveness | Route::Readiness => true,
        Route::Join => *identity == Identity::Joiner,
        Route::Heartbeat { .. } if method == Method::GET => is_operator,
        Route::Heartbeat { node: name } | Route::CallAnswer { node: name, .. } => node == Some(name),
        Route::Changes | Route::Task(..) | Route::Dispatch(_) | Route::Pods(_) => is_operator,
        Route::Discovery(_) | Route::Writes => is_operator || node.is_some(),
        Route::Object(target, _) => {
            is_operator || node_writes || (target.kind == Kind::of::<Node>() && node == Some(&target.name))
        }
        Route::Collection(_) if method == Method::DELETE => is_operator,
        Route::Collection(scope) => {
            let own_allocations = || Ok::<_, ApiError>(query.filter(scope)?.fields.pinned(NODE_FIELD) == node);
            is_operator
                || node_writes
                || (node.is_some() && scope.kind == Kind::of::<Allocation>() && own_allocations()?)
        }
    };
    if allowed { Ok(()) } else { Err(refusal(identity)) }
}

pub(super) fn write(identity: &Identity, intent: &Intent, api: &Api) -> Result<(), ApiError> {
    let cache = &api.storage.cache;
    let allowed = match (identity, &intent.action) {
        (Identity::Controllers, _) => true,
        (Identity::Administrator, Action::Create(_)) if intent.kind.managed => {
            return Err(ApiError::forbidden(format!("only the controllers create {}", intent.kind.plural)));
        }
        (Identity::Administrator, Action::Apply { .. }) if intent.kind.managed => {
            return Err(ApiError::forbidden(format!(
                "only the controllers create {}, so they cannot be applied; patch them",
                intent.kind.plural
            )));
        }
        (Identity::Administrator, _) => true,
        (Identity::Joiner, _) => false,
        (Identity::Node(node), action) if intent.kind == Kind::of::<Node>() && intent.name == *node => match action {
            Action::Create(_) | Action::Replace(Part::Status, _) => true,
            Action::Patch(Part::Main, patch) if patch.get("spec").is_some() => sets_own_drain(patch, node, cache),
            Action::Patch(Part::Main, patch) => return check_labels(patch, identity, &api.node_label_prefixes),
            _ => false,
        },
        (Identity::Node(node), Action::Replace(Part::Status, _)) if intent.kind == Kind::of::<Allocation>() => {
            let allocation = cache.get(intent.kind, &intent.namespace, &intent.name);
            let allocation = allocation.ok_or_else(|| ApiError::not_found(intent.kind, &intent.name))?;
            allocation.field(NODE_FIELD) == Some(node)
        }
        (Identity::Node(_), _) => false,
    };
    if allowed { Ok(()) } else { Err(refusal(identity)) }
}

fn has_only(object: &Value, fields: &[&str]) -> bool {
    object.as_object().is_some_and(|object| object.keys().all(|key| fields.contains(&key.as_str())))
}

/// A node may set its facts, and the labels that the operator has left to it.
fn check_labels(patch: &Value, identity: &Identity, prefixes: &[String]) -> Result<(), ApiError> {
    let is_of_labels = has_only(patch, &["metadata"]) && has_only(&patch["metadata"], &["labels"]);
    let labels = patch["metadata"]["labels"].as_object().filter(|_| is_of_labels).ok_or_else(|| refusal(identity))?;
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

fn refusal(identity: &Identity) -> ApiError {
    ApiError::forbidden(match identity {
        Identity::Joiner => "the join token is good for joining and nothing else".into(),
        Identity::Node(name) => format!("node {name} may use only its own Node and its own allocations"),
        Identity::Administrator | Identity::Controllers => "this route is for agents".to_owned(),
    })
}
