//! The routes between agents and the server: joining, heartbeats, and the calls by which logs and exec pass through.

use std::time::{Duration, Instant};

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use drover_schemas::Allocation;
use drover_schemas::protocol::{CallOutcome, CallRequest, ExecOptions, HeartbeatReply};
use futures::StreamExt;
use http::Uri;
use http::header::CONTENT_TYPE;
use http::request::Parts;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::query::{Query, parameters};
use super::route::{Target, TaskService};
use super::{Api, body};
use crate::auth;
use crate::error::ApiError;
use crate::peers::{ADDRESSEE_HEADER, Peer};

const RECONNECT_WITHIN: Duration = Duration::from_secs(4);
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(100);

pub(super) async fn join(api: &Api, body: Body) -> Result<Response, ApiError> {
    auth::join(&api.storage, &body::json(&body::bytes(body, 4096).await?)?).await?;
    Ok(Json(json!({})).into_response())
}

pub(super) async fn heartbeat(api: &Api, node: &str) -> Result<Response, ApiError> {
    let ready = api.heartbeats.hear(node);
    api.storage.check_in_touch()?;
    // An agent that has only just got through learns so at once, since `stopOnClientAfter` may be running out.
    let hold = if ready && api.calls.holds(node) { api.heartbeats.interval() } else { Duration::ZERO };
    Ok(Json(HeartbeatReply { ready, calls: api.calls.collect(node, hold).await }).into_response())
}

/// Answers the agent with the client's input, or else once the client has read all of its body, or has left.
pub(super) async fn answer(api: &Api, node: &str, id: &str, uri: &Uri, body: Body) -> Result<Response, ApiError> {
    let CallOutcome { error } = parameters(uri)?;
    let done = CancellationToken::new();
    let guard = done.clone().drop_guard();
    let body = Body::from_stream(body.into_data_stream().inspect(move |_| {
        let _held_until_dropped = &guard;
    }));
    if let Some(input) = api.calls.answer(node, id, error.map_or(Ok(body), Err))? {
        return Ok(input.into_response());
    }
    done.cancelled().await;
    Ok(Json(json!({})).into_response())
}

pub(super) async fn call(
    api: &Api,
    target: &Target,
    service: TaskService,
    query: &Query,
    head: &Parts,
    body: Body,
) -> Result<Response, ApiError> {
    let (request, content_type) = match service {
        TaskService::Log => (CallRequest::Logs(parameters(&head.uri)?), "text/plain; charset=utf-8"),
        TaskService::Usage => (CallRequest::Usage, "application/json"),
        TaskService::Exec => (CallRequest::Exec(exec_options(&head.uri)?), "application/octet-stream"),
    };
    api.storage.catch_up().await?;
    let object = api.storage.cache.get(target.kind, &target.namespace, &target.name);
    let object = object.ok_or_else(|| ApiError::not_found(target.kind, &target.name))?;
    let Allocation { metadata, spec, .. } = object.parse().map_err(ApiError::internal)?;
    let names: Vec<&str> = spec.group.tasks.iter().map(|task| &*task.name).collect();
    let task = match (query.task.as_deref(), &names[..]) {
        (None, [only]) => only,
        (Some(task), _) if names.contains(&task) => task,
        _ => return Err(ApiError::bad_request(format!("name one of the allocation's tasks: {}", names.join(", ")))),
    };
    let is_passed_on = head.headers.contains_key(ADDRESSEE_HEADER);
    let body = match if is_passed_on { None } else { find_holder(api, &spec.node_name).await? } {
        Some(peer) => peer.pass_on(head, body).await?,
        None => {
            let input = (service == TaskService::Exec).then_some(body);
            api.calls.place(&spec.node_name, metadata.uid.unwrap_or_default(), task.to_owned(), request, input).await?
        }
    };
    Ok(([(CONTENT_TYPE, content_type)], body).into_response())
}

/// The server to which the node's agent is connected. `None` is this one.
async fn find_holder(api: &Api, node: &str) -> Result<Option<Peer>, ApiError> {
    let give_up_at = Instant::now() + RECONNECT_WITHIN;
    while !api.calls.holds(node) {
        if let Some(peer) = api.peers.holder_of(node, &api.heartbeats.lease_name, &api.storage.cache).await {
            return Ok(Some(peer));
        }
        if Instant::now() >= give_up_at {
            let cause = "it is down, or connected to a server that this one cannot reach";
            return Err(ApiError::unavailable(format!(
                "the agent of node {node} did not answer within {RECONNECT_WITHIN:?}; {cause}"
            )));
        }
        tokio::time::sleep(LOOK_AGAIN_AFTER).await;
    }
    Ok(None)
}

/// Another server's question whether the node's agent is connected to this one.
pub(super) fn is_held(api: &Api, node: &str) -> Result<Response, ApiError> {
    let held = api.calls.holds(node).then(|| Json(json!({})).into_response());
    held.ok_or_else(|| ApiError::missing(format!("the agent of node {node} is not connected to this server")))
}

fn exec_options(uri: &Uri) -> Result<ExecOptions, ApiError> {
    let pairs: Vec<(String, String)> = parameters(uri)?;
    let tty = pairs.iter().any(|(name, value)| name == "tty" && value == "true");
    let command: Vec<String> = pairs.into_iter().filter(|(name, _)| name == "command").map(|(_, word)| word).collect();
    if command.is_empty() {
        Err(ApiError::bad_request("give the command, as command=WORD for each word"))
    } else {
        Ok(ExecOptions { command, tty })
    }
}
