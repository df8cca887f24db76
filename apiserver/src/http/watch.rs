//! Watches: one JSON event a line, in order and without gaps, until the client leaves or falls too far behind.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use drover_schemas::protocol::BOOKMARK_INTERVAL;
use drover_schemas::{ConfigMap, Kind};
use futures::stream;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::leash::Leash;
use super::query::Flag;
use super::read::{PIECE_BYTES, freshen};
use super::request::Request;
use super::shape::Shape;
use super::{authorize, json_response};
use crate::access::Identity;
use crate::cache::{Event, EventType, Expired, Filter, Subscription};
use crate::error::ApiError;
use crate::store::Version;

pub(super) async fn serve(request: &Arc<Request>, filter: Filter, shape: Shape) -> Result<Response, ApiError> {
    let Request { api, query, .. } = &**request;
    let asked = query.version()?.filter(|version| *version > 0);
    let wants_initial = query.send_initial_events.map_or(asked.is_none(), |flag| flag.0);
    // Even version 0 starts from the present, so that no client's view goes backwards when it changes servers.
    freshen(api, asked.filter(|_| !wants_initial)).await?;
    let _turn = request.turn().await;
    let since = (!wants_initial).then(|| asked.unwrap_or_else(|| api.storage.cache.version()));
    let kind = filter.kind;
    let subscription = match api.storage.cache.watch(filter, since) {
        Ok(subscription) => subscription,
        Err(Expired) => return Ok(json_response(line("ERROR", ApiError::expired(since.unwrap_or(0)).status()))),
    };
    let watch = Watch {
        subscription,
        request: request.clone(),
        kind,
        shape,
        owes_initial_end: query.send_initial_events == Some(Flag(true)),
        bookmarks: query.allow_watch_bookmarks.0,
        ends_at: query.timeout_seconds.filter(|s| *s > 0).map(|s| Instant::now() + Duration::from_secs(s.into())),
    };
    // It ends as any watch may, and the client learns the cause when it comes back.
    let pieces = stream::unfold((watch, Leash::new(request)), async |(mut watch, mut leash)| {
        let piece = leash.hold(watch.next_piece()).await.ok()??;
        Some((Ok::<_, Infallible>(piece), (watch, leash)))
    });
    Ok(json_response(Body::from_stream(pieces)))
}

struct Watch {
    subscription: Subscription,
    request: Arc<Request>,
    kind: Option<&'static Kind>,
    shape: Shape,
    owes_initial_end: bool,
    bookmarks: bool,
    ends_at: Option<Instant>,
}

impl Watch {
    async fn next_piece(&mut self) -> Option<Vec<u8>> {
        if !self.subscription.backlog.is_empty() {
            let _turn = self.request.turn().await;
            return Some(piece(self.shape, || self.subscription.backlog.pop_front()));
        }
        if std::mem::take(&mut self.owes_initial_end) {
            return Some(self.bookmark(self.subscription.started_at, true));
        }
        loop {
            let now = Instant::now();
            if self.ends_at.is_some_and(|end| now >= end) {
                return None;
            }
            let wake = self.ends_at.into_iter().fold(crate::beat::within(BOOKMARK_INTERVAL.into()), Instant::min);
            let live = &self.subscription.live;
            if let Ok(first) = timeout_at(wake, live.next()).await {
                let mut first = Some(first.filter(|_| self.may_go_on())?);
                let _turn = self.request.turn().await;
                return Some(piece(self.shape, || first.take().or_else(|| live.pop())));
            }
            if let Some(version) = self
                .subscription
                .caught_up_to()
                .filter(|_| self.bookmarks && self.request.api.storage.check_in_touch().is_ok())
            {
                return Some(self.bookmark(version, false));
            }
        }
    }

    /// A node's right to a Secret or a ConfigMap ends with the allocation that reads it.
    fn may_go_on(&self) -> bool {
        let Request { identity, .. } = &*self.request;
        let is_lent = self.kind.is_some_and(|kind| kind.sealed || kind == Kind::of::<ConfigMap>());
        !(is_lent && matches!(identity, Identity::Node(_))) || authorize::check(identity, &self.request).is_ok()
    }

    fn bookmark(&self, version: Version, ends_initial_events: bool) -> Vec<u8> {
        let (api_version, kind) = self.kind.map_or(("drover.dev/v1", "Change"), |kind| self.shape.type_of(kind));
        let end = if ends_initial_events { r#","annotations":{"k8s.io/initial-events-end":"true"}"# } else { "" };
        // Spelled out, since every node gets one at every interval. None of its parts needs escaping.
        let metadata = format!(r#"{{"resourceVersion":"{version}"{end}}}"#);
        let object = format!(r#"{{"apiVersion":"{api_version}","kind":"{kind}","metadata":{metadata}}}"#);
        format!("{{\"type\":\"BOOKMARK\",\"object\":{object}}}\n").into_bytes()
    }
}

fn line(event_type: &str, object: Value) -> Vec<u8> {
    format!("{}\n", json!({"type": event_type, "object": object})).into_bytes()
}

fn piece(shape: Shape, mut next: impl FnMut() -> Option<Event>) -> Vec<u8> {
    let (mut piece, mut effort) = (Vec::with_capacity(2048), 0);
    while piece.len().max(effort) < PIECE_BYTES
        && let Some(event) = next()
    {
        piece.extend_from_slice(match event.kind {
            EventType::Added => br#"{"type":"ADDED","object":"#,
            EventType::Modified => br#"{"type":"MODIFIED","object":"#,
            EventType::Deleted => br#"{"type":"DELETED","object":"#,
        });
        effort += shape.effort(&event.object);
        shape.write_one(&event.object, event.version, &mut piece);
        piece.extend_from_slice(b"}\n");
    }
    piece
}
