//! What each identity may do. The matches name every route, so a new one has to be decided on.

use drover_schemas::names::FACT_PREFIX;
use drover_schemas::{Allocation, Kind, Node};
use http::Method;
use serde_json::Value;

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
        Route::Liveness => true,
        Route::Join => *identity == Identity::Joiner,
        Route::Heartbeat { node: name } | Route::CallAnswer { node: name, .. } => node == Some(name),
        Route::Changes | Route::Task(..) => is_operator,
        Route::Discovery(_) | Route::Writes => is_operator || node.is_some(),
        Route::Object(target, _) => {
            is_operator || node_writes || (target.kind == Kind::of::<Node>() && node == Some(&target.name))
        }
        Route::Collection(scope) => {
            let own_allocations = || Ok::<_, ApiError>(query.filter(scope)?.fields.pinned(NODE_FIELD) == node);
            is_operator
                || node_writes
                || (node.is_some() && scope.kind == Kind::of::<Allocation>() && own_allocations()?)
        }
    };
    if allowed { Ok(()) } else { Err(refusal(identity)) }
}

pub(super) fn write(identity: &Identity, intent: &Intent, cache: &Cache) -> Result<(), ApiError> {
    let allowed = match (identity, &intent.action) {
        (Identity::Controllers, _) => true,
        (Identity::Administrator, Action::Create(_)) if intent.kind.managed => {
            return Err(ApiError::forbidden(format!("only the controllers create {}", intent.kind.plural)));
        }
        (Identity::Administrator, _) => true,
        (Identity::Joiner, _) => false,
        (Identity::Node(node), action) if intent.kind == Kind::of::<Node>() && intent.name == *node => match action {
            Action::Create(_) | Action::Replace(Part::Status, _) => true,
            Action::Patch(Part::Main, patch) => sets_only_facts(patch),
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

fn sets_only_facts(patch: &Value) -> bool {
    let only = |object: &Value, wanted: &dyn Fn(&str) -> bool| {
        object.as_object().is_some_and(|fields| fields.keys().all(|key| wanted(key)))
    };
    only(patch, &|key| key == "metadata")
        && only(&patch["metadata"], &|key| key == "labels")
        && only(&patch["metadata"]["labels"], &|key| key.starts_with(FACT_PREFIX))
}

fn refusal(identity: &Identity) -> ApiError {
    ApiError::forbidden(match identity {
        Identity::Joiner => "the join token is good for joining and nothing else".into(),
        Identity::Node(name) => format!("node {name} may use only its own Node and its own allocations"),
        Identity::Administrator | Identity::Controllers => "this route is for agents".to_owned(),
    })
}
