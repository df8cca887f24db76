//! Get and list, from the cache.

use std::convert::Infallible;

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures::stream;

use super::query::Query;
use super::route::{Scope, Subresource, Target};
use super::{Api, json_response};
use crate::error::ApiError;
use crate::scale;
use crate::store::Version;

/// The size of the pieces in which lists and watches are sent, so that a long one is never whole in memory.
pub(super) const PIECE_BYTES: usize = 64 << 10;

/// Makes the cache as fresh as the request asks. By default it has every write acknowledged before now.
pub(super) async fn freshen(api: &Api, at_least: Option<Version>) -> Result<(), ApiError> {
    if at_least.is_none_or(|version| version > api.storage.cache.version()) {
        api.storage.catch_up().await?;
    }
    Ok(())
}

pub(super) async fn get(api: &Api, target: &Target, part: Subresource, query: &Query) -> Result<Response, ApiError> {
    if query.watches() {
        return Err(ApiError::bad_request("to watch one object, watch its list with fieldSelector=metadata.name=NAME"));
    }
    freshen(api, query.version()?).await?;
    let object = api.storage.cache.get(target.kind, &target.namespace, &target.name);
    let object = object.ok_or_else(|| ApiError::not_found(target.kind, &target.name))?;
    if part == Subresource::Scale {
        let job = object.parse().map_err(ApiError::internal)?;
        return Ok(Json(scale::view(&job, query.group.as_deref())?).into_response());
    }
    Ok(json_response(object.to_json()))
}

pub(super) async fn list(api: &Api, scope: &Scope, query: &Query) -> Result<Response, ApiError> {
    if !query.continue_token.is_empty() {
        return Err(ApiError::bad_request("the continue token is not one that this server gave"));
    }
    let (filter, asked) = (query.filter(scope)?, query.version()?);
    freshen(api, asked).await?;
    let (objects, version) = api.storage.cache.list(&filter);
    let exact = query.resource_version_match == "Exact";
    if let Some(asked) = asked.filter(|asked| *asked > version || (exact && *asked != version)) {
        return Err(ApiError::expired(asked));
    }
    let (api_version, kind) = (scope.kind.api_version, scope.kind.name);
    let opening = format!(
        r#"{{"apiVersion":"{api_version}","kind":"{kind}List","metadata":{{"resourceVersion":"{version}"}},"items":["#
    );
    let (mut objects, mut next_piece) = (objects.into_iter(), Some(opening.into_bytes()));
    let pieces = std::iter::from_fn(move || {
        let mut piece = next_piece.take()?;
        while let Some(object) = objects.next() {
            object.write_json(object.version, &mut piece);
            if objects.len() > 0 {
                piece.push(b',');
                if piece.len() >= PIECE_BYTES {
                    next_piece = Some(Vec::new());
                    return Some(piece);
                }
            }
        }
        piece.extend_from_slice(b"]}\n");
        Some(piece)
    });
    Ok(json_response(Body::from_stream(stream::iter(pieces.map(Ok::<_, Infallible>)))))
}
