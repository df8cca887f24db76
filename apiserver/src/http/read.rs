//! Get and list, from the cache.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures::stream;
use http::header::CONTENT_TYPE;
use serde_json::json;

use super::request::Request;
use super::route::{Scope, Subresource, Target};
use super::shape::Shape;
use super::{Api, json_response};
use crate::cache::Object;
use crate::error::ApiError;
use crate::store::Version;
use crate::why::Inquiry;
use crate::{offload, scale, snapshot};

/// The size of the pieces in which lists and watches are sent, so that a long one is never whole in memory.
pub(super) const PIECE_BYTES: usize = 64 << 10;

/// Makes the cache as fresh as the request asks. By default it has every write acknowledged before now.
pub(super) async fn freshen(api: &Api, at_least: Option<Version>) -> Result<(), ApiError> {
    if at_least.is_none_or(|version| version > api.storage.cache.version()) {
        api.storage.catch_up().await?;
    }
    Ok(())
}

pub(super) async fn get(
    request: &Request,
    target: &Target,
    part: Subresource,
    shape: Shape,
) -> Result<Response, ApiError> {
    let Request { api, query, .. } = request;
    if query.watches() {
        return Err(ApiError::bad_request("to watch one object, watch its list with fieldSelector=metadata.name=NAME"));
    }
    freshen(api, query.version()?).await?;
    let _turn = request.turn().await;
    let object = api.storage.cache.get(target.kind, &target.namespace, &target.name);
    let object = object.ok_or_else(|| ApiError::not_found(target.kind, &target.name))?;
    if part == Subresource::Scale {
        let job = object.parse().map_err(ApiError::internal)?;
        return Ok(Json(scale::view(&job, query.group.as_deref())?).into_response());
    }
    let mut json = Vec::new();
    shape.write_one(&object, object.version, &mut json);
    Ok(json_response(json))
}

/// Where a list goes on: the moment that its first page showed, and the last object of its latest.
struct Continuation {
    version: Version,
    /// How many objects follow. Only the first page has to count them.
    remaining: usize,
    after: String,
}

impl Continuation {
    fn token(&self) -> String {
        hex::encode(format!("{} {} {}", self.version, self.remaining, self.after))
    }

    fn of(token: &str) -> Option<Self> {
        let text = String::from_utf8(hex::decode(token).ok()?).ok()?;
        let mut parts = text.splitn(3, ' ');
        Some(Self {
            version: parts.next()?.parse().ok()?,
            remaining: parts.next()?.parse().ok()?,
            after: parts.next()?.into(),
        })
    }
}

/// One page, and how many objects follow it.
async fn select(request: &Request, scope: &Scope) -> Result<(Vec<Arc<Object>>, usize, Version), ApiError> {
    let Request { api, query, .. } = request;
    let (filter, asked) = (query.filter(scope)?, query.version()?);
    let limit = if query.limit == 0 { usize::MAX } else { query.limit };
    if !query.continue_token.is_empty() {
        let unknown = || ApiError::bad_request("the continue token is not one that this cluster gave");
        let Continuation { version, remaining, after } = Continuation::of(&query.continue_token).ok_or_else(unknown)?;
        freshen(api, Some(version)).await?;
        let _turn = request.turn().await;
        let objects =
            api.storage.cache.page_at(&filter, version, &after, limit).map_err(|_| ApiError::expired(version))?;
        let remaining = remaining.saturating_sub(objects.len());
        return Ok((objects, remaining, version));
    }
    freshen(api, asked).await?;
    let _turn = request.turn().await;
    let (objects, remaining, version) = api.storage.cache.first_page(&filter, limit);
    let exact = query.resource_version_match == "Exact";
    match asked.filter(|asked| *asked > version || (exact && *asked != version)) {
        Some(asked) => Err(ApiError::expired(asked)),
        None => Ok((objects, remaining, version)),
    }
}

pub(super) async fn list(request: &Arc<Request>, scope: &Scope, shape: Shape) -> Result<Response, ApiError> {
    let (objects, remaining, version) = select(request, scope).await?;
    let mut metadata = json!({"resourceVersion": version.to_string()});
    if let Some(last) = objects.last().filter(|_| remaining > 0) {
        metadata["remainingItemCount"] = remaining.into();
        metadata["continue"] = Continuation { version, remaining, after: last.id.to_string() }.token().into();
    }
    let opening = shape.opening(scope.kind, metadata);
    let (mut objects, mut next_piece) = (objects.into_iter(), Some(opening));
    let pieces = std::iter::from_fn(move || {
        let (mut piece, mut effort) = (next_piece.take()?, 0);
        while let Some(object) = objects.next() {
            shape.write_item(&object, object.version, &mut piece);
            effort += shape.effort(&object);
            if objects.len() > 0 {
                piece.push(b',');
                if piece.len().max(effort) >= PIECE_BYTES {
                    next_piece = Some(Vec::new());
                    return Some(piece);
                }
            }
        }
        piece.extend_from_slice(b"]}\n");
        Some(piece)
    });
    Ok(json_response(in_turns(request, pieces)))
}

pub(super) async fn snapshot(request: &Arc<Request>) -> Result<Response, ApiError> {
    request.api.storage.catch_up().await?;
    let _turn = request.turn().await;
    let pieces = snapshot::take(&request.api.storage, PIECE_BYTES)?;
    Ok(([(CONTENT_TYPE, "application/octet-stream")], in_turns(request, pieces)).into_response())
}

/// Makes each piece only when the client is ready for it, and has a turn.
fn in_turns(request: &Arc<Request>, pieces: impl Iterator<Item = Vec<u8>> + Send + 'static) -> Body {
    Body::from_stream(stream::unfold((request.clone(), pieces), async |(request, mut pieces)| {
        let turn = request.turn().await;
        let piece = pieces.next()?;
        drop(turn);
        Some((Ok::<_, Infallible>(piece), (request, pieces)))
    }))
}

pub(super) async fn why(request: &Request, Target { kind, namespace, name }: &Target) -> Result<Response, ApiError> {
    request.api.storage.catch_up().await?;
    let _turn = request.turn().await;
    let may_ask = |kind, namespace: &str, name: &str| {
        super::authorize::read(request, &Target { kind, namespace: namespace.into(), name: name.into() }, "/why")
            .is_ok()
    };
    let inquiry = Inquiry { cache: &request.api.storage.cache, now: drover_schemas::Time::now(), may_ask: &may_ask };
    let diagnosis = offload::run(true, || inquiry.about(kind, namespace, name)).await;
    let mut diagnosis = diagnosis.ok_or_else(|| ApiError::not_found(kind, name))?;
    diagnosis.findings.extend(request.api.storage.slowness());
    Ok(Json(diagnosis).into_response())
}

pub(super) async fn traefik(request: &Request, scope: &Scope) -> Result<Response, ApiError> {
    let Request { api, query, .. } = request;
    api.storage.catch_up().await?;
    let _turn = request.turn().await;
    let (objects, _) = api.storage.cache.list(&query.filter(scope)?);
    let configure = || {
        let services: Vec<drover_schemas::Service> = objects.iter().flat_map(|object| object.parse()).collect();
        drover_schemas::traefik::configuration(&services).to_string()
    };
    let is_long = objects.iter().map(|object| object.size()).sum::<usize>() > offload::SMALL_BYTES;
    Ok(json_response(offload::run(is_long, configure).await))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]
        #[test]
        fn a_continue_token_reads_back_and_no_other_text_passes_for_one(version: u64, remaining: usize, after: String, other in "[^2]*") {
            let read = Continuation::of(&Continuation { version, remaining, after: after.clone() }.token());
            prop_assert_eq!(read.map(|it| (it.version, it.remaining, it.after)), Some((version, remaining, after)));
            prop_assert!(Continuation::of(&other).is_none());
        }
    }
}
