//! A request whose sender is known, and the part of the sender's share that it takes up for as long as it lives.

use std::sync::Arc;

use drover_schemas::{Kind, Time};
use http::Method;
use http::header::AUTHORIZATION;
use http::request::Parts;
use tokio::sync::SemaphorePermit;

use super::query::Query;
use super::route::{PodRoute, Route, TaskService};
use super::{Api, body};
use crate::access::{Identity, Vetting};
use crate::audit::{Entry, Pending};
use crate::error::ApiError;
use crate::limits::{BYTES_PER_REQUEST, Counted, Share, Taken};
use crate::listen::Remote;

const LONGEST_QUERY: usize = 16 << 10;
/// A client that ignores `Retry-After` would otherwise fill the run queue with requests that are only refused.
const REFUSE_AFTER: std::time::Duration = std::time::Duration::from_secs(2);

pub(super) struct Request {
    pub api: Arc<Api>,
    pub identity: Identity,
    pub head: Parts,
    pub route: Route,
    pub query: Query,
    /// The controllers have no limits.
    share: Option<Arc<Share>>,
    _seat: Option<Taken>,
}

pub(super) fn authorization(head: &Parts) -> Option<&str> {
    head.headers.get(AUTHORIZATION).and_then(|header| header.to_str().ok())
}

impl Request {
    /// A stranger learns nothing of the routes, so a failure to find one counts only after the credential.
    pub async fn admit(
        api: Arc<Api>,
        identity: Option<Identity>,
        head: Parts,
        route: Result<Route, ApiError>,
        body_bytes: Option<u64>,
    ) -> Result<Self, ApiError> {
        let identity = match identity {
            Some(identity) => identity,
            None => api.gate.authenticate(authorization(&head)).await?,
        };
        let share = (identity != Identity::Controllers).then(|| api.shares.of(&identity.name()));
        if let Some((remote, share)) = head.extensions.get::<Arc<Remote>>().zip(share.as_ref()) {
            remote.recognize(share)?;
        }
        // Ignoring it would do the thing with the sender's own rights. kubectl would hide a refusal of discovery.
        if !matches!(route, Ok(Route::Discovery(_)))
            && head.headers.keys().any(|name| name.as_str().starts_with("impersonate-"))
        {
            return Err(ApiError::forbidden("impersonation is not supported; use a token of that user"));
        }
        if head.uri.query().is_some_and(|query| query.len() > LONGEST_QUERY) {
            return Err(ApiError::too_large(format!("the query is longer than {LONGEST_QUERY} bytes")));
        }
        let (route, query) = (route?, Query::parse(&head.uri)?);
        let (counted, amount) = seat_for(&identity, &head.method, &route, &query, body_bytes);
        let seat = share.as_ref().map(|share| share.take(counted, amount)).transpose();
        if seat.is_err() {
            tokio::time::sleep(REFUSE_AFTER).await;
        }
        Ok(Self { api, identity, head, route, query, share, _seat: seat? })
    }

    /// To be held over work that does not wait.
    pub async fn turn(&self) -> Option<SemaphorePermit<'_>> {
        self.share.as_ref()?.turn().await
    }

    pub async fn room_to_write(
        &self,
        (kind, namespace, name): (&'static Kind, &str, &str),
    ) -> Result<Option<SemaphorePermit<'_>>, ApiError> {
        let Some(share) = &self.share else { return Ok(None) };
        let bytes = self.api.storage.cache.get(kind, namespace, name).map_or(0, |it| it.weight());
        share.room_to_write(bytes).await.map(Some)
    }

    /// Puts a further question to a user's rights. Other identities have none.
    pub fn vet(
        &self,
        namespace: &str,
        check: impl FnOnce(Vetting<'_>) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        let Identity::User(user) = &self.identity else { return Ok(()) };
        check(Vetting { policy: &self.api.gate.policy(), user, namespace })
    }

    pub fn audit(&self, deed: Entry) -> Pending<'_> {
        let source = self.head.extensions.get::<Arc<Remote>>().map(|remote| remote.address);
        self.api.audit.begin(Entry { time: Time::now(), user: self.identity.name(), source, ..deed })
    }
}

fn seat_for(
    identity: &Identity,
    method: &Method,
    route: &Route,
    query: &Query,
    body_bytes: Option<u64>,
) -> (Counted, usize) {
    match route {
        // A node's other watches span all namespaces.
        Route::Collection(scope)
            if matches!(identity, Identity::Node(_)) && scope.namespace.is_some() && query.watches() =>
        {
            (Counted::Sources, 1)
        }
        Route::Collection(_) | Route::Pods(PodRoute::List(_)) if method == Method::GET && query.watches() => {
            (Counted::Streams, 1)
        }
        Route::Changes
        | Route::CallAnswer { .. }
        | Route::Task(_, TaskService::Log | TaskService::Exec)
        | Route::Pods(PodRoute::Log(_) | PodRoute::Exec(_)) => (Counted::Streams, 1),
        // Apart from the node's other requests, so that none of them can cost it its life.
        Route::Heartbeat { .. } => (Counted::Heartbeats, 1),
        _ => {
            let limit = if matches!(route, Route::Writes) { body::MAX_BATCH_BYTES } else { body::MAX_BYTES };
            let stated = body_bytes.and_then(|bytes| usize::try_from(bytes).ok());
            (Counted::Requests, 1 + stated.unwrap_or(limit).min(limit) / BYTES_PER_REQUEST)
        }
    }
}
