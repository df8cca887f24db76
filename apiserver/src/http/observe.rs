//! The routes that show what a server or an agent is doing: usage, metrics, bundles and the log level.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use drover_schemas::protocol::{CallRequest, LogLevel, Reservation, Share};
use drover_schemas::{Allocation, Kind, Node, Resources, names};
use drover_telemetry::{Bundle, log, metrics};
use http::Method;
use http::header::{CONTENT_TYPE, HOST};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::query::parameters;
use super::request::Request;
use super::{json_response, nodes};
use crate::cache::{Cache, Filter, NODE_FIELD, PHASE_FIELD};
use crate::error::ApiError;
use crate::offload;

const JOBS_PER_NODE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Topic {
    Usage,
    Metrics,
    Debug,
    LogLevel,
}

impl Topic {
    pub fn name(self) -> &'static str {
        match self {
            Self::Usage => "usage",
            Self::Metrics => "metrics",
            Self::Debug => "debug",
            Self::LogLevel => "log-level",
        }
    }

    pub fn methods(self) -> &'static str {
        if self == Self::LogLevel { "GET PUT" } else { "GET" }
    }
}

/// Only a PUT changes it, since reading is another right.
fn wanted_level(Request { head, .. }: &Request) -> Result<LogLevel, ApiError> {
    let LogLevel { level } =
        if head.method == Method::PUT { parameters(&head.uri)? } else { return Ok(LogLevel::default()) };
    let level = level.filter(|name| name.parse::<log::Level>().is_ok());
    let refusal = || ApiError::bad_request("give level=error, warn, info, debug or trace");
    Ok(LogLevel { level: Some(level.ok_or_else(refusal)?) })
}

pub(super) async fn of_server(request: &Request, topic: Topic) -> Result<Response, ApiError> {
    Ok(match topic {
        Topic::Debug => json_response(Bundle::of_process().to_json()),
        Topic::LogLevel => {
            let level = log::adjust(wanted_level(request)?.level.as_deref()).map_err(ApiError::bad_request)?;
            Json(LogLevel { level: Some(level) }).into_response()
        }
        Topic::Metrics | Topic::Usage => {
            // In an outage it reads every allocation.
            static TURN: Semaphore = Semaphore::const_new(1);
            let (turn, api) = (TURN.acquire().await, request.api.clone());
            let text = tokio::task::spawn_blocking(move || (crate::metrics::page(&api).text(), turn).0).await;
            ([(CONTENT_TYPE, metrics::CONTENT_TYPE)], text.map_err(ApiError::internal)?).into_response()
        }
    })
}

pub(super) async fn of_node(request: &Arc<Request>, node: &str, topic: Topic) -> Result<Response, ApiError> {
    let (storage, kind) = (&request.api.storage, Kind::of::<Node>());
    if storage.cache.get(kind, "", node).is_none() {
        storage.catch_up().await?;
        storage.cache.get(kind, "", node).ok_or_else(|| ApiError::not_found(kind, node))?;
    }
    let (asked, content_type) = match topic {
        Topic::Usage => (CallRequest::NodeUsage, "application/json"),
        Topic::Metrics => (CallRequest::Metrics, metrics::CONTENT_TYPE),
        Topic::Debug => (CallRequest::Debug, "application/json"),
        Topic::LogLevel => (CallRequest::LogLevel(wanted_level(request)?), "application/json"),
    };
    let body = match nodes::holder_of(request, node).await? {
        Some(peer) => peer.pass_on(request.head.method.clone(), &request.head.uri, Body::empty()).await?,
        None => request.api.calls.place(node, String::new(), String::new(), asked, None).await?,
    };
    Ok(([(CONTENT_TYPE, content_type)], body).into_response())
}

/// Each agent is scraped at the address at which this request came in.
pub(super) fn targets(Request { api, head, .. }: &Request) -> Response {
    let host = head.uri.authority().map(|it| it.as_str()).or_else(|| head.headers.get(HOST)?.to_str().ok());
    let target = |node: &Arc<crate::cache::Object>| {
        let path = format!("{}/nodes/{}/metrics", node.kind.api_root(), node.name());
        json!({"targets": [host], "labels": {"__metrics_path__": path, "instance": node.name()}})
    };
    Json(api.storage.cache.list(&Filter::of_kind(Kind::of::<Node>())).0.iter().map(target).collect::<Value>())
        .into_response()
}

pub(super) async fn reservations(request: &Request) -> Result<Response, ApiError> {
    request.api.storage.catch_up().await?;
    let _turn = request.turn().await;
    Ok(offload::run(true, || add_up_reservations(&request.api.storage.cache)).await)
}

fn add_up_reservations(cache: &Cache) -> Response {
    let (allocations, _) = cache.list(&Filter::of_kind(Kind::of::<Allocation>()));
    let mut sizes: HashMap<Option<&str>, Resources> = HashMap::new();
    let mut nodes: BTreeMap<&str, HashMap<(&str, &str), Share>> = BTreeMap::new();
    for it in allocations.iter().filter(|it| matches!(it.field(PHASE_FIELD), Some("Pending" | "Running"))) {
        let read = || it.parse::<Allocation>().map(|whole| whole.spec.group.resources()).unwrap_or_default();
        let Resources { cpu, memory } = *sizes.entry(it.shared_hash()).or_insert_with(read);
        let job = (it.namespace(), it.label(names::JOB_LABEL).unwrap_or_default());
        let share = nodes.entry(it.field(NODE_FIELD).unwrap_or_default()).or_default().entry(job).or_default();
        *share = add(*share, Share { allocations: 1, millicores: cpu.0, bytes: memory.0 });
    }
    let of_node = |(node, jobs): (_, HashMap<(&str, &str), Share>)| {
        let mut jobs = Vec::from_iter(jobs);
        jobs.sort_unstable_by_key(|(job, share)| (std::cmp::Reverse(share.bytes), *job));
        let largest = jobs.iter().take(JOBS_PER_NODE).map(|((home, name), share)| (format!("{home}/{name}"), *share));
        (node, Reservation { jobs: largest.collect(), total: jobs.iter().map(|it| it.1).fold(Share::default(), add) })
    };
    Json(nodes.into_iter().map(of_node).collect::<BTreeMap<&str, _>>()).into_response()
}

fn add(a: Share, b: Share) -> Share {
    Share {
        allocations: a.allocations.saturating_add(b.allocations),
        millicores: a.millicores.saturating_add(b.millicores),
        bytes: a.bytes.saturating_add(b.bytes),
    }
}
