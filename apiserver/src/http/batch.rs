//! Many writes in one request. They queue together, so they usually share one commit. Each has its own result.

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use drover_schemas::protocol::{MAX_WRITES_PER_REQUEST, Verb, Write, WriteResult};
use drover_schemas::{Allocation, Kind, Time};
use tokio::sync::Semaphore;

use super::body;
use super::request::Request;
use super::write::{drop_unknown_fields, options, perform};
use crate::access::{Identity, is_on_node};
use crate::cache::Object;
use crate::error::ApiError;
use crate::mutation::new_uid;
use crate::rules::intent_of;
use crate::shortcut::Shortcut;
use crate::store::Version;
use crate::writer::Options;
use crate::{earlier, offload};

/// How much of one request is held as JSON trees, which take many times the memory of their text.
const PARSED_AT_ONCE: usize = 512 << 10;

pub(super) async fn serve(request: &Request, body: Body) -> Result<Response, ApiError> {
    let bytes = body::bytes(body, body::MAX_BATCH_BYTES).await?;
    let writes: Vec<Write> = offload::run(bytes.len() > PARSED_AT_ONCE, move || body::json(&bytes)).await?;
    if writes.len() > MAX_WRITES_PER_REQUEST {
        return Err(ApiError::too_large(format!("a request holds at most {MAX_WRITES_PER_REQUEST} writes")));
    }
    let (options, shortcut) = (options(request)?, &Shortcut::default());
    let room = &Semaphore::new(PARSED_AT_ONCE);
    let is_restricted = earlier::restricts(Kind::of::<Allocation>(), &request.api.writer.storage.cache);
    let results = writes.iter().map(|write| async move {
        // Only the long way leaves out what a server of the last release would refuse.
        let short = if is_restricted { Ok(None) } else { the_short_way(request, write, options, shortcut).await };
        let outcome = match short {
            // Boxed, so that the writes that do without it do not carry its size.
            Ok(None) => Box::pin(the_long_way(request, write, options, room)).await,
            decided => decided,
        };
        outcome.map_or_else(WriteResult::from, |version| WriteResult {
            code: 200,
            resource_version: version.map(|version| version.to_string()),
            ..WriteResult::default()
        })
    });
    Ok(Json(futures::future::join_all(results).await).into_response())
}

/// `None` if nothing has changed.
async fn the_long_way(
    request: &Request,
    write: &Write,
    options: Options,
    room: &Semaphore,
) -> Result<Option<Version>, ApiError> {
    let bytes = write.body.get().len();
    let counted = if request.identity == Identity::Controllers { 0 } else { bytes.min(PARSED_AT_ONCE) };
    let _room = room.acquire_many(counted.try_into().unwrap_or_default()).await;
    let read = || intent_of(write, |kind, content| drop(drop_unknown_fields(kind, content, &request.query)));
    let intent = offload::run(bytes > offload::SMALL_BYTES, read).await?;
    Ok(perform(request, &intent, options).await?.version)
}

/// Only for the controllers and for nodes' reports, which need no vetting and are not in the audit log.
async fn the_short_way(
    request: &Request,
    write: &Write,
    options: Options,
    shortcut: &Shortcut,
) -> Result<Option<Version>, ApiError> {
    let kind = Kind::of::<Allocation>();
    let node = match (&request.identity, write.verb) {
        _ if write.resource != kind.plural || options.dry_run => return Ok(None),
        (Identity::Controllers, Verb::Create | Verb::SetStatus) => None,
        (Identity::Node(node), Verb::SetStatus) => Some(node),
        _ => return Ok(None),
    };
    let _room = request.room_to_write((kind, &write.namespace, &write.name)).await?;
    let decide = |before: Option<&Object>| {
        let may = node.is_none_or(|node| before.is_some_and(|allocation| is_on_node(allocation, node)));
        may.then(|| shortcut.decide(write, before, Time::now(), new_uid))?
    };
    request.api.writer.write_encoded((kind, &write.namespace, &write.name), options.term, decide).await
}
