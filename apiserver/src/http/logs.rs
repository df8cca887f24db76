//! Tasks' logs, which nodes keep for longer than the store keeps their allocations.
//!
//! Nothing is stored about such a log. It is found by asking the nodes, which costs each about as much as a heartbeat.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use drover_schemas::protocol::{
    AllocationLog, Call, CallRequest, FoundLogs, LOG_VERSION, LOG_VERSION_HEADER, LOGS_PATH, LogOptions, LogSearch,
};
use drover_schemas::{Allocation, Kind, Namespace, Node, Time};
use futures::{StreamExt, stream};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, Method, StatusCode, Uri};
use serde::Deserialize;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::leash::Leash;
use super::query::parameters;
use super::request::Request;
use super::route::{Scope, Target};
use super::{Api, body, nodes};
use crate::cache::Filter;
use crate::error::ApiError;
use crate::peers::{ADDRESSEE_HEADER, Peer};

/// A node that takes longer counts as one that has not answered.
const SEARCH_WITHIN: Duration = Duration::from_secs(4);
const PEERS_WITHIN: Duration = Duration::from_secs(6);
const NODES_AT_ONCE: usize = 256;
const SEARCHES_AT_ONCE: usize = 4;
const MOST_FOUND: usize = 10_000;

/// Besides [`LogOptions`] and `task`.
#[derive(Deserialize)]
struct Hint {
    /// The node of an allocation that may have been collected. Without it, all nodes are asked.
    node: Option<String>,
}

pub(super) async fn read(request: &Arc<Request>, target: &Target, uri: &Uri) -> Result<Response, ApiError> {
    let (api, mut options): (_, LogOptions) = (&request.api, parameters(uri)?);
    options.framed &= can_take_frames(&request.head.headers);
    if options.since_seconds.is_some() && options.since_time.is_some() {
        return Err(ApiError::bad_request("give either sinceSeconds or sinceTime"));
    }
    api.storage.catch_up().await?;
    let log = match api.storage.cache.typed::<Allocation>(&target.namespace, &target.name) {
        Some(allocation) => AllocationLog::from(&allocation),
        None => collected(request, target, parameters::<Hint>(uri)?.node).await?,
    };
    let task = nodes::task_among(uri, &log.tasks)?;
    let (is_versioned, body) = match nodes::holder_of(request, &log.node).await? {
        Some(peer) => {
            let answer = peer.exchange(Method::GET, uri, Body::empty()).await?;
            (answer.headers().contains_key(LOG_VERSION_HEADER), answer.into_body())
        }
        None => {
            let asked = CallRequest::Logs(options.clone());
            let call = Call { id: String::new(), allocation: log.uid, task, request: asked, search: None };
            let (outcome, body) = api.calls.ask(&log.node, call, None).await?;
            (outcome.log_version.is_some(), body)
        }
    };
    // The server that the client has asked gives the refusal, so that it keeps its code.
    if let Some(option) = options.first_versioned().filter(|_| !is_versioned && !is_from_peer(request)) {
        let mut refusal = ApiError::bad_request(format!(
            "{option} needs a later release of the agent of node {}, or of its server",
            log.node
        ));
        (refusal.code, refusal.reason) = (StatusCode::NOT_IMPLEMENTED, "NotImplemented");
        return Err(refusal);
    }
    let content_type =
        if options.framed && is_versioned { "application/octet-stream" } else { "text/plain; charset=utf-8" };
    let mut response = ([(CONTENT_TYPE, content_type)], Leash::new(request).on(body)).into_response();
    if is_versioned {
        response.headers_mut().insert(LOG_VERSION_HEADER, LOG_VERSION.into());
    }
    Ok(response)
}

/// A server that names no version drops it from the answer too, so its client would print the frames as output.
fn can_take_frames(headers: &HeaderMap) -> bool {
    !headers.contains_key(ADDRESSEE_HEADER) || headers.contains_key(LOG_VERSION_HEADER)
}

fn is_from_peer(request: &Request) -> bool {
    request.head.headers.contains_key(ADDRESSEE_HEADER)
}

async fn collected(request: &Request, target: &Target, node: Option<String>) -> Result<AllocationLog, ApiError> {
    let (api, Target { kind, namespace, name }) = (&request.api, target);
    let search = LogSearch { namespace: namespace.clone(), job: None, prefix: Some(name.clone()) };
    let found = match node {
        None => find(request, &search).await?.items,
        Some(node) if api.storage.cache.get(Kind::of::<Node>(), "", &node).is_none() => Vec::new(),
        Some(node) => match nodes::holder_of(request, &node).await? {
            Some(peer) => ask_peer(&peer, &search).await?.items,
            None => ask_node(api, &node, &search).await?,
        },
    };
    found.into_iter().find(|log| log.name == *name).ok_or_else(|| ApiError::not_found(kind, name))
}

pub(super) async fn search(request: &Request, scope: &Scope) -> Result<Response, ApiError> {
    let search = LogSearch { namespace: scope.namespace.clone().unwrap_or_default(), ..parameters(&request.head.uri)? };
    if search.job.is_none() && search.prefix.is_none() {
        return Err(ApiError::bad_request("give job, or the prefix of an allocation's name"));
    }
    request.api.storage.catch_up().await?;
    Ok(Json(find(request, &search).await?).into_response())
}

/// Each server asks the nodes that are connected to it.
async fn find(request: &Request, search: &LogSearch) -> Result<FoundLogs, ApiError> {
    let (api, give_up_at) = (&request.api, Instant::now() + PEERS_WITHIN);
    let cluster = api.gate.cluster()?;
    let of_peers = async {
        if is_from_peer(request) {
            return Vec::new();
        }
        let peers = api.peers.reachable(&api.heartbeats.lease_name, &api.storage.cache, &cluster).await;
        futures::future::join_all(peers.iter().map(|peer| timeout_at(give_up_at, ask_peer(peer, search)))).await
    };
    let (own, of_peers) = tokio::join!(ask_own_nodes(api, search), of_peers);
    let mut found = own?;
    for FoundLogs { items, has_more, unanswered } in of_peers.into_iter().flatten().flatten() {
        let unanswered: HashSet<String> = unanswered.into_iter().collect();
        found.unanswered.retain(|node| unanswered.contains(node));
        found.items.extend(items);
        found.has_more |= has_more;
    }
    keep_newest(&mut found);
    Ok(found)
}

fn keep_newest(found: &mut FoundLogs) {
    found.items.sort_by(|a, b| {
        (Reverse((a.created_at, a.serial)), &a.uid, Reverse(a.finished_at)).cmp(&(
            Reverse((b.created_at, b.serial)),
            &b.uid,
            Reverse(b.finished_at),
        ))
    });
    found.items.dedup_by(|a, b| a.uid == b.uid);
    found.has_more |= found.items.len() > MOST_FOUND;
    found.items.truncate(MOST_FOUND);
}

async fn ask_own_nodes(api: &Api, search: &LogSearch) -> Result<FoundLogs, ApiError> {
    // A search calls on every node, so a flood of them must not reach the fleet.
    static TURNS: Semaphore = Semaphore::const_new(SEARCHES_AT_ONCE);
    let give_up_at = Instant::now() + SEARCH_WITHIN;
    let turn = timeout_at(give_up_at - SEARCH_WITHIN / 2, TURNS.acquire()).await;
    let _turn = turn.map_err(|_| ApiError::too_many("too many searches for logs are under way"))?;
    let (all, _) = api.storage.cache.list(&Filter::of_kind(Kind::of::<Node>()));
    let mut unanswered: BTreeSet<String> = all.iter().map(|node| node.name().to_owned()).collect();
    let mut asks = Vec::new();
    for node in unanswered.iter().filter(|node| api.calls.has_just_held(node)).cloned() {
        asks.push(async move { (ask_node(api, &node, search).await, node) });
    }
    let mut answers =
        std::pin::pin!(stream::iter(asks).buffer_unordered(NODES_AT_ONCE).take_until(sleep_until(give_up_at)));
    let mut found = FoundLogs::default();
    while let Some((answer, node)) = answers.next().await {
        let Ok(logs) = answer else { continue };
        unanswered.remove(&node);
        found.items.extend(logs);
        if found.items.len() > 2 * MOST_FOUND {
            keep_newest(&mut found);
        }
    }
    Ok(FoundLogs { unanswered: unanswered.into_iter().collect(), ..found })
}

async fn ask_node(api: &Api, node: &str, search: &LogSearch) -> Result<Vec<AllocationLog>, ApiError> {
    let Some(namespace) = api.storage.cache.typed::<Namespace>("", &search.namespace) else { return Ok(Vec::new()) };
    let (id, allocation, task) = Default::default();
    let call =
        Call { id, allocation, task, request: CallRequest::Logs(LogOptions::default()), search: Some(search.clone()) };
    let answer = match api.calls.ask(node, call, None).await {
        // An agent that keeps no such logs takes the search for a call about an allocation that it lacks.
        Err(error) if error.code == StatusCode::NOT_FOUND => return Ok(Vec::new()),
        answer => answer?.1,
    };
    let logs: Vec<AllocationLog> = body::json(&body::bytes(answer, body::MAX_BATCH_BYTES).await?)?;
    // A namespace of the same name that has been deleted may have been another team's.
    let founded = namespace.metadata.creation_timestamp.map(|time| Time::from(time.0));
    let own = logs.into_iter().filter(|log| search.matches(log) && log.created_at.or(log.finished_at) >= founded);
    Ok(own.map(|log| AllocationLog { node: node.into(), ..log }).collect())
}

async fn ask_peer(peer: &Peer, search: &LogSearch) -> Result<FoundLogs, ApiError> {
    let query = serde_urlencoded::to_string(search).map_err(ApiError::bad_request)?;
    let uri: Uri = format!("{LOGS_PATH}/{}?{query}", search.namespace).parse().map_err(ApiError::bad_request)?;
    body::json(&body::bytes(peer.pass_on(Method::GET, &uri, Body::empty()).await?, body::MAX_BATCH_BYTES).await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_gets_frames_only_if_it_names_its_version() {
        let mut headers = HeaderMap::new();
        assert!(can_take_frames(&headers));
        headers.insert(ADDRESSEE_HEADER, http::HeaderValue::from_static("server"));
        assert!(!can_take_frames(&headers));
        headers.insert(LOG_VERSION_HEADER, LOG_VERSION.into());
        assert!(can_take_frames(&headers));
    }
}
