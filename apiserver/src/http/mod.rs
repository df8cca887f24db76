//! The HTTP API. Every request takes one way: authenticate, read the route, authorize, and handle.

mod authorize;
mod body;
mod discovery;
mod dispatch;
mod nodes;
mod openapi;
mod pods;
mod protobuf;
mod query;
mod read;
mod route;
mod shape;
mod watch;
mod write;

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use http::header::{AUTHORIZATION, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Method};

use self::query::Query;
use self::route::{PodRoute, Route, Subresource, TaskService};
use self::shape::Shape;
use crate::auth::{self, Identity};
use crate::calls::Calls;
use crate::error::ApiError;
use crate::heartbeats::Heartbeats;
use crate::peers::{ADDRESSEE_HEADER, Peers};
use crate::storage::Storage;
use crate::writer::Writer;

pub(crate) struct Api {
    pub storage: Arc<Storage>,
    pub writer: Writer,
    pub heartbeats: Heartbeats,
    pub calls: Calls,
    pub peers: Peers,
    /// Under which a node may set its own labels.
    pub node_label_prefixes: Vec<String>,
}

/// With an `identity`, every request has it and needs no token. Such a router is never put on a socket.
pub(crate) fn router(api: Arc<Api>, identity: Option<Identity>) -> Router {
    Router::new().fallback(move |request: Request| async move {
        let mut response = handle(&api, identity, request).await.into_response();
        response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        response
    })
}

async fn handle(api: &Arc<Api>, identity: Option<Identity>, request: Request) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let route = Route::parse(head.uri.path());
    if matches!(route, Ok(Route::Readiness)) {
        // The cause would name the store to whoever asks.
        api.storage
            .check_in_touch()
            .map_err(|_| ApiError::unavailable("this server is out of touch with its store"))?;
    }
    if matches!(route, Ok(Route::Liveness | Route::Readiness)) {
        return Ok("ok\n".into_response());
    }
    let authorization = head.headers.get(AUTHORIZATION).and_then(|header| header.to_str().ok());
    let identity = match identity {
        Some(identity) => identity,
        None => auth::authenticate(&api.storage, authorization).await?,
    };
    let (route, query) = (route?, Query::parse(&head.uri)?);
    authorize::request(&identity, &head.method, &route, &query)?;
    if head.headers.get(ADDRESSEE_HEADER).is_some_and(|name| *name != api.heartbeats.lease_name) {
        return Err(ApiError::misdirected());
    }
    let shape = Shape::asked(&head.headers, &query, matches!(route, Route::Pods(_)));
    match (head.method.clone(), route) {
        (Method::GET, Route::Discovery(document)) => Ok(discovery::serve(document)),
        (Method::GET, Route::Changes) => {
            watch::serve(api, crate::cache::Filter::default(), &query, Shape::default()).await
        }
        (Method::GET, Route::Collection(scope) | Route::Pods(PodRoute::List(scope))) => match query.watches() {
            true => watch::serve(api, query.filter(&scope)?, &query, shape).await,
            false => read::list(api, &scope, &query, shape).await,
        },
        (Method::GET, Route::Object(target, part)) => read::get(api, &target, part, &query, shape).await,
        (Method::GET, Route::Pods(PodRoute::One(target))) => {
            read::get(api, &target, Subresource::None, &query, shape).await
        }
        (Method::GET, Route::Pods(PodRoute::Log(target))) => pods::log(api, &target, head).await,
        (Method::GET | Method::POST, Route::Pods(PodRoute::Exec(target))) => {
            pods::exec(api.clone(), target, head).await
        }
        (Method::DELETE, Route::Collection(scope)) => {
            write::delete_all(api, &identity, &scope, &query, &head, body).await
        }
        (Method::GET, Route::Task(target, service @ (TaskService::Log | TaskService::Usage)))
        | (Method::POST, Route::Task(target, service @ TaskService::Exec)) => {
            nodes::call(api, &target, service, &query, &head, body).await
        }
        (Method::POST, Route::Collection(scope)) => write::create(api, &identity, &scope, &query, &head, body).await,
        (Method::PUT | Method::PATCH | Method::DELETE, Route::Object(target, part)) => {
            write::change(api, &identity, &target, part, &query, &head, body).await
        }
        (Method::POST, Route::Dispatch(target)) => dispatch::serve(api, &identity, &target, &query, &head, body).await,
        (Method::GET, Route::Heartbeat { node }) => nodes::is_held(api, &node),
        (Method::POST, Route::Writes) => write::many(api, &identity, &query, &head, body).await,
        (Method::POST, Route::Join) => nodes::join(api, body).await,
        (Method::POST, Route::Heartbeat { node }) => nodes::heartbeat(api, &node).await,
        (Method::POST, Route::CallAnswer { node, id }) => nodes::answer(api, &node, &id, &head.uri, body).await,
        (method, _) => Err(ApiError::method_not_allowed(method)),
    }
}

fn json_response(body: impl Into<axum::body::Body>) -> Response {
    ([(CONTENT_TYPE, "application/json")], body.into()).into_response()
}
