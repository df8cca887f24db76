//! The HTTP API. Every request takes one way: authenticate, read the route, authorize, take a seat, and handle.

mod authorize;
mod batch;
pub(crate) mod body;
mod discovery;
mod dispatch;
mod host;
mod inventory;
mod leash;
mod logs;
mod nodes;
mod observe;
mod openapi;
mod plan;
mod pods;
mod protobuf;
mod query;
mod read;
mod request;
mod restarts;
mod review;
mod route;
mod shape;
mod tokens;
mod ui;
mod watch;
mod write;

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::body::{Body, HttpBody};
use axum::response::{IntoResponse, Response};
use drover_client::WeakMap;
use drover_schemas::forecast::Forecaster;
use drover_telemetry::Wait;
use drover_telemetry::metrics::Page;
use http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Method, StatusCode};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use self::request::Request;
pub use self::route::routes;
use self::route::{PodRoute, Route, Subresource};
use self::shape::Shape;
use crate::access::{Gate, Identity};
use crate::audit::Audit;
use crate::cache::{Filter, NODE_FIELD};
use crate::calls::Calls;
use crate::credentials::Credentials;
use crate::error::ApiError;
use crate::heartbeats::Heartbeats;
use crate::limits::Share;
use crate::metrics;
use crate::peers::{ADDRESSEE_HEADER, Peers};
use crate::storage::Storage;
use crate::writer::Writer;

const METHODS: [&str; 5] = ["GET", "POST", "PUT", "PATCH", "DELETE"];

pub(crate) struct Api {
    pub storage: Arc<Storage>,
    pub writer: Writer,
    pub gate: Gate,
    pub audit: Audit,
    pub credentials: Credentials,
    /// By the name of an identity.
    pub shares: WeakMap<Share>,
    pub heartbeats: Heartbeats,
    pub calls: Calls,
    pub peers: Peers,
    /// Under which a node may set its own labels.
    pub node_label_prefixes: Vec<String>,
    pub forecaster: Forecaster,
    pub more_metrics: fn(&mut Page),
    pub stopping: CancellationToken,
}

impl Api {
    /// Its part of a bundle.
    pub fn state(&self) -> Value {
        let cache = &self.storage.cache;
        let watches = cache.watchers(|filter, queued| {
            let (kind, node) = (filter.kind.map_or("every kind", |kind| kind.plural), filter.fields.pinned(NODE_FIELD));
            json!({"of": kind, "namespace": filter.namespace, "node": node, "eventsBehind": queued})
        });
        let silences = self.heartbeats.silences().into_iter().map(|(node, time)| (node, json!(time.as_secs_f64())));
        json!({
            "lease": self.heartbeats.lease_name,
            "store": self.storage.check_in_touch().map_or_else(|error| error.to_string(), |()| "in touch".into()),
            "resourceVersion": cache.version().to_string(),
            "oldestResumableVersion": cache.floor().to_string(),
            "servedWatches": watches,
            "nodesHeardSecondsAgo": silences.collect::<Value>(),
        })
    }
}

/// With an `identity`, every request has it and needs no token. Such a router is never put on a socket.
pub(crate) fn router(api: Arc<Api>, identity: Option<Identity>) -> Router {
    Router::new().fallback(move |request: axum::extract::Request| async move {
        let (head, body) = request.into_parts();
        let (route, began) = (Route::parse(&head.method, head.uri.path()), Instant::now());
        let method = METHODS.into_iter().find(|known| head.method == *known).unwrap_or("other");
        let subject = route.as_ref().map_or("other", Route::subject);
        // A heartbeat waits on purpose, and a fleet has thousands.
        let is_told = route.is_ok() && subject != "heartbeats";
        let _wait = is_told.then(|| Wait::begin("request", format!("{method} {:.300}", head.uri.path())));
        let mut response = handle(api, identity, head, route, body).await.into_response();
        count(method, subject, response.status(), began);
        response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        response
    })
}

fn count(method: &'static str, subject: &'static str, status: StatusCode, began: Instant) {
    let code = match status.as_u16() {
        ..400 => "2xx",
        429 => "429",
        400..500 => "4xx",
        _ => "5xx",
    };
    metrics::REQUESTS.get_or_create(&[("method", method), ("resource", subject), ("code", code)]).inc();
    if !["heartbeats", "calls", "plans"].contains(&subject) {
        metrics::REQUEST_SECONDS.get_or_create(&[("method", method)]).observe(began.elapsed().as_secs_f64());
    }
}

async fn handle(
    api: Arc<Api>,
    identity: Option<Identity>,
    head: http::request::Parts,
    route: Result<Route, ApiError>,
    body: Body,
) -> Result<Response, ApiError> {
    let route = match route {
        Ok(Route::Liveness) => return Ok("ok\n".into_response()),
        Ok(Route::Readiness) => return readiness(&api),
        Ok(Route::Ui) => return ui::serve(head.uri.path(), &head.headers),
        route => route,
    };
    let request = Arc::new(Request::admit(api, identity, head, route, body.size_hint().upper()).await?);
    if let Err(refusal) = authorize::request(&request).await {
        if refusal.code == StatusCode::FORBIDDEN {
            request.audit(authorize::deed(&request)).end(Err(&refusal));
        }
        return Err(refusal);
    }
    if request.head.headers.get(ADDRESSEE_HEADER).is_some_and(|name| *name != request.api.heartbeats.lease_name) {
        return Err(ApiError::misdirected());
    }
    let Some(entry) = authorize::is_of_note(&request).then(|| request.audit(authorize::deed(&request))) else {
        return serve(&request, body).await;
    };
    let response = serve(&request, body).await;
    entry.end(response.as_ref().map(|response| response.status().as_u16()));
    response
}

fn readiness(api: &Api) -> Result<Response, ApiError> {
    if api.stopping.is_cancelled() {
        return Err(ApiError::unavailable("this server is shutting down"));
    }
    // The cause would name the store to whoever asks.
    api.storage.check_in_touch().map_err(|_| ApiError::unavailable("this server is out of touch with its store"))?;
    Ok("ok\n".into_response())
}

/// The table of routes has already refused the methods that a route lacks.
async fn serve(request: &Arc<Request>, body: Body) -> Result<Response, ApiError> {
    let Request { api, route, head, query, .. } = &**request;
    let shape = Shape::asked(&head.headers, query, matches!(route, Route::Pods(_)));
    match (&head.method, route) {
        (_, Route::Liveness | Route::Readiness) => readiness(api),
        (_, Route::Ui) => ui::serve(head.uri.path(), &head.headers),
        (_, Route::Discovery(document)) => Ok(discovery::serve(*document)),
        (_, Route::Changes) => watch::serve(request, Filter::default(), Shape::default()).await,
        (&Method::POST, Route::Collection(scope)) => write::create(request, scope, body).await,
        (&Method::DELETE, Route::Collection(scope)) => write::delete_all(request, scope, body).await,
        (_, Route::Collection(scope) | Route::Pods(PodRoute::List(scope))) => match query.watches() {
            true => watch::serve(request, query.filter(scope)?, shape).await,
            false => read::list(request, scope, shape).await,
        },
        (&Method::GET, Route::Object(target, part)) => read::get(request, target, *part, shape).await,
        (_, Route::Object(target, part)) => write::change(request, target, *part, body).await,
        (_, Route::Pods(PodRoute::One(target))) => read::get(request, target, Subresource::None, shape).await,
        (_, Route::Pods(PodRoute::Log(target))) => pods::log(request, target).await,
        (_, Route::Pods(PodRoute::Exec(target))) => pods::exec(request.clone(), target.clone()).await,
        (_, Route::Task(target, service)) => nodes::call(request, target, *service, &head.uri, body).await,
        (_, Route::Logs(scope)) => logs::search(request, scope).await,
        (_, Route::TaskToken(target)) => tokens::for_task(request, target).await,
        (_, Route::AccountToken(target)) => tokens::for_account(request, target, body).await,
        (_, Route::Dispatch(target)) => dispatch::serve(request, target, body).await,
        (_, Route::Review(review)) => review::serve(request, *review, body).await,
        (_, Route::Traefik(scope)) => read::traefik(request, scope).await,
        (_, Route::Why(target)) => read::why(request, target).await,
        (_, Route::Plan) => plan::serve(request, body).await,
        (_, Route::Reservations(_)) => observe::reservations(request).await,
        (_, Route::Observe(Some(node), topic)) => observe::of_node(request, node, *topic).await,
        (_, Route::Observe(None, topic)) => observe::of_server(request, *topic).await,
        (_, Route::Targets) => Ok(observe::targets(request)),
        (_, Route::Session) => tokens::session(request),
        (_, Route::Writes) => batch::serve(request, body).await,
        (_, Route::Join) => nodes::join(request, body).await,
        (_, Route::Reset { node }) => nodes::reset(request, node).await,
        (_, Route::Inventory { node }) => inventory::take(api, node, body).await,
        (&Method::GET, Route::Heartbeat { node }) => nodes::is_held(api, node),
        (_, Route::Heartbeat { node }) => nodes::heartbeat(api, node, &head.uri).await,
        (_, Route::CallAnswer { node, id }) => nodes::answer(request, node, id, body).await,
        (_, Route::Authority) => Ok(axum::Json(tokens::authority(api)?).into_response()),
        (_, Route::Snapshot) => read::snapshot(request).await,
        (_, Route::Rotate(what)) => host::rotate(api, *what).await,
    }
}

fn json_response(body: impl Into<Body>) -> Response {
    ([(CONTENT_TYPE, "application/json")], body.into()).into_response()
}

fn success() -> Response {
    axum::Json(json!({"apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Success"})).into_response()
}
