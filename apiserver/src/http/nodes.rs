//! The routes between agents and the server: joining, heartbeats, and the calls by which logs and exec pass through.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use drover_schemas::Allocation;
use drover_schemas::protocol::{CallOutcome, CallRequest, ExecOptions, Heartbeat, HeartbeatReply, Join};
use futures::StreamExt;
use http::header::CONTENT_TYPE;
use http::{Method, Uri};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::leash::Leash;
use super::query::{Query, parameters};
use super::request::Request;
use super::route::{Target, TaskService};
use super::{Api, authorize, body, logs, success};
use crate::access;
use crate::audit::Entry;
use crate::error::ApiError;
use crate::peers::{ADDRESSEE_HEADER, Peer};

const RECONNECT_WITHIN: Duration = Duration::from_secs(4);
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(100);

pub(super) async fn join(request: &Request, body: Body) -> Result<Response, ApiError> {
    let join: Join = body::json(&body::bytes(body, 4096).await?)?;
    let entry = request.audit(Entry { name: format!("{:.253}", join.name), ..authorize::deed(request) });
    let outcome = access::join(&request.api.storage, &join).await;
    entry.end(outcome.as_ref().map(|()| 200));
    outcome.map(|()| success())
}

pub(super) async fn reset(request: &Request, node: &str) -> Result<Response, ApiError> {
    if request.query.dry_run.is_some() {
        return Err(ApiError::bad_request("a reset has no dry run"));
    }
    access::reset(&request.api.storage, node).await.map(|()| success())
}

pub(super) async fn heartbeat(api: &Api, node: &str, uri: &Uri) -> Result<Response, ApiError> {
    let Heartbeat { authority: trusted } = parameters(uri)?;
    let ready = api.heartbeats.hear(node);
    api.storage.check_in_touch()?;
    let hold = if ready { api.heartbeats.interval() } else { Duration::ZERO };
    let calls = api.stopping.run_until_cancelled(api.calls.collect(node, hold)).await.unwrap_or_default();
    // Only forwards, so that a server that lags cannot lead an agent back to an authority that has been replaced.
    let cluster = api.gate.cluster()?;
    let is_outdated = cluster.earlier_hashes.iter().any(|hash| hex::encode(hash) == trusted);
    let authority = is_outdated.then(|| hex::encode(cluster.authority_hash));
    let node_timeout = api.heartbeats.timeout.as_millis().try_into().ok().map(drover_schemas::Duration::millis);
    Ok(Json(HeartbeatReply { ready, calls, authority, node_timeout }).into_response())
}

/// Answers the agent with the client's input, or else once the client has read all of its body, or has left.
pub(super) async fn answer(request: &Arc<Request>, node: &str, id: &str, body: Body) -> Result<Response, ApiError> {
    let outcome: CallOutcome = parameters(&request.head.uri)?;
    let done = CancellationToken::new();
    let guard = done.clone().drop_guard();
    let body = Body::from_stream(body.into_data_stream().inspect(move |_| {
        let _held_until_dropped = &guard;
    }));
    if let Some(input) = request.api.calls.answer(node, id, (outcome, body))? {
        return Ok(Leash::new(request).on(input).into_response());
    }
    Leash::new(request).hold(done.cancelled()).await?;
    Ok(Json(json!({})).into_response())
}

/// `uri` is that of the allocation's own route, whichever the request has come by.
pub(super) async fn call(
    request: &Arc<Request>,
    target: &Target,
    service: TaskService,
    uri: &Uri,
    body: Body,
) -> Result<Response, ApiError> {
    let api = &request.api;
    let (asked, content_type) = match service {
        TaskService::Log => return logs::read(request, target, uri).await,
        TaskService::Usage => (CallRequest::Usage, "application/json"),
        TaskService::Exec => (CallRequest::Exec(exec_options(uri)?), "application/octet-stream"),
    };
    let Allocation { metadata, spec, .. } = {
        api.storage.catch_up().await?;
        // The allocation may not have been in the cache when the request was first judged.
        authorize::check(&request.identity, request)?;
        let found = api.storage.cache.typed(&target.namespace, &target.name);
        found.ok_or_else(|| ApiError::not_found(target.kind, &target.name))?
    };
    let task = task_among(uri, &Vec::from_iter(spec.group.tasks.into_iter().map(|task| task.name)))?;
    let input = (service == TaskService::Exec).then(|| Leash::new(request).on(body));
    let body = match holder_of(request, &spec.node_name).await? {
        Some(peer) => {
            let method = if input.is_some() { Method::POST } else { Method::GET };
            peer.pass_on(method, uri, input.unwrap_or_default()).await?
        }
        None => api.calls.place(&spec.node_name, metadata.uid.unwrap_or_default(), task, asked, input).await?,
    };
    Ok(([(CONTENT_TYPE, content_type)], Leash::new(request).on(body)).into_response())
}

/// The task that the query names, or the only one.
pub(super) fn task_among(uri: &Uri, names: &[String]) -> Result<String, ApiError> {
    match (Query::parse(uri)?.task, names) {
        (None, [only]) => Ok(only.clone()),
        (Some(task), _) if names.contains(&task) => Ok(task),
        _ => Err(ApiError::bad_request(format!("name one of the allocation's tasks: {}", names.join(", ")))),
    }
}

/// The server to which the node's agent is connected. `None` is this one.
pub(super) async fn holder_of(Request { api, head, .. }: &Request, node: &str) -> Result<Option<Peer>, ApiError> {
    let give_up_at = Instant::now() + RECONNECT_WITHIN;
    while !api.calls.holds(node) && !head.headers.contains_key(ADDRESSEE_HEADER) {
        if let Some(peer) =
            api.peers.holder_of(node, &api.heartbeats.lease_name, &api.storage.cache, &*api.gate.cluster()?).await
        {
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

pub(super) fn exec_options(uri: &Uri) -> Result<ExecOptions, ApiError> {
    let pairs: Vec<(String, String)> = parameters(uri)?;
    let tty = pairs.iter().any(|(name, value)| name == "tty" && value == "true");
    let command: Vec<String> = pairs.into_iter().filter(|(name, _)| name == "command").map(|(_, word)| word).collect();
    if command.is_empty() {
        Err(ApiError::bad_request("give the command, as command=WORD for each word"))
    } else {
        Ok(ExecOptions { command, tty })
    }
}
