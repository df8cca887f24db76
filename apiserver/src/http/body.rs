//! Reads request bodies, within limits of size, time and memory.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use drover_schemas::Kind;
use drover_schemas::manifest::{self, Finding, MOST_VALUES};
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::protobuf;
use crate::error::ApiError;
use crate::offload::{self, SMALL_BYTES};
use crate::unambiguous::Unambiguous;

pub(super) const MAX_BYTES: usize = 3 << 20;
pub(super) const MAX_BATCH_BYTES: usize = 16 << 20;
const YAML: &str = "application/yaml";
const BODY_WITHIN: Duration = Duration::from_secs(30);

pub(super) async fn bytes(body: Body, limit: usize) -> Result<Bytes, ApiError> {
    let too_long = || ApiError::too_large(format!("the body is longer than {limit} bytes"));
    if body.size_hint().lower() > limit as u64 {
        return Err(too_long());
    }
    match tokio::time::timeout(BODY_WITHIN, Limited::new(body, limit).collect()).await {
        Ok(Ok(collected)) => Ok(collected.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_long()),
        Ok(Err(error)) => Err(ApiError::bad_request(format!("the body broke off: {error}"))),
        Err(_) => Err(ApiError::request_timeout(format!("the body did not arrive within {BODY_WITHIN:?}"))),
    }
}

pub(super) fn json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, ApiError> {
    serde_json::from_slice(bytes).map_err(|error| match error.to_string() {
        cause if cause.starts_with("recursion limit") => {
            ApiError::past_limit("the body is nested 128 levels deep or more")
        }
        cause => ApiError::bad_request(format!("cannot read the body as JSON: {cause}")),
    })
}

/// For a request whose body may be left out.
pub(super) async fn json_or_default<T: DeserializeOwned + Default>(body: Body) -> Result<T, ApiError> {
    let bytes = bytes(body, MAX_BYTES).await?;
    if bytes.is_empty() { Ok(T::default()) } else { offload::run(bytes.len() > SMALL_BYTES, || json(&bytes)).await }
}

pub(crate) fn value(bytes: &[u8]) -> Result<Value, ApiError> {
    // This bound is much quicker to find than the count.
    let at_most = 1 + bytes.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count();
    if at_most > MOST_VALUES && count_values(bytes) > MOST_VALUES {
        return Err(ApiError::past_limit("the body has more than 131,072 values"));
    }
    json(bytes).map(|Unambiguous(value)| value)
}

/// Without building any. Each value but the outermost is the first of its list or object, or follows a comma.
fn count_values(json: &[u8]) -> usize {
    let (mut count, mut is_in_text, mut has_just_opened) = (1, false, false);
    let mut bytes = json.iter().filter(|byte| !byte.is_ascii_whitespace());
    while let Some(byte) = bytes.next() {
        count += usize::from(std::mem::take(&mut has_just_opened) && !matches!(byte, b']' | b'}'));
        match (byte, is_in_text) {
            (b'"', _) => is_in_text = !is_in_text,
            (b'\\', true) => _ = bytes.next(),
            (b',', false) => count += 1,
            (b'[' | b'{', false) => has_just_opened = true,
            _ => {}
        }
    }
    count
}

/// Aliases can make much of a little YAML.
async fn decode<T>(bytes: &[u8], is_yaml: bool, read: impl FnOnce() -> T) -> T {
    offload::run(bytes.len() > SMALL_BYTES || (is_yaml && bytes.contains(&b'*')), read).await
}

fn media_type(headers: &HeaderMap) -> &str {
    let header = headers.get(CONTENT_TYPE).and_then(|header| header.to_str().ok());
    header.and_then(|header| header.split(';').next()).unwrap_or_default().trim()
}

pub(super) async fn object(headers: &HeaderMap, body: Body, kind: &Kind) -> Result<Value, ApiError> {
    let bytes = bytes(body, MAX_BYTES).await?;
    let sent = media_type(headers);
    let read = || match sent {
        // `kubectl scale` sends no type.
        "" | "application/json" => value(&bytes).map(|mut object| {
            if bytes.len() > SMALL_BYTES {
                kind.empty_misplaced(&mut object);
            }
            object
        }),
        YAML => yaml(&bytes, kind),
        protobuf::MEDIA_TYPE if let Some(object) = protobuf::object(&bytes, kind.name) => object,
        other => Err(ApiError::unsupported_media_type(other, "application/json or application/yaml")),
    };
    decode(&bytes, sent == YAML, read).await
}

/// The `spec` of a kind that is answered and not stored.
pub(super) async fn spec<T: DeserializeOwned>(headers: &HeaderMap, body: Body, kind: &str) -> Result<T, ApiError> {
    let bytes = bytes(body, MAX_BYTES).await?;
    let read = || match media_type(headers) {
        "" | "application/json" => value(&bytes),
        protobuf::MEDIA_TYPE if let Some(object) = protobuf::object(&bytes, kind) => object,
        other => Err(ApiError::unsupported_media_type(other, "application/json")),
    };
    let mut object = decode(&bytes, false, read).await?;
    let spec =
        object.get_mut("spec").filter(|spec| !spec.is_null()).map(Value::take).unwrap_or(Value::Object(Map::new()));
    T::deserialize(spec).map_err(|error| ApiError::bad_request(format!("cannot read the spec of the {kind}: {error}")))
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum PatchType {
    Merge,
    Json,
    Strategic,
    Apply,
}

pub(super) const MERGE_PATCH: &str = "application/merge-patch+json";
pub(super) const JSON_PATCH: &str = "application/json-patch+json";
pub(super) const APPLY_PATCH: &str = "application/apply-patch+yaml";
const PATCH_TYPES: [(&str, PatchType); 4] = [
    (MERGE_PATCH, PatchType::Merge),
    (JSON_PATCH, PatchType::Json),
    ("application/strategic-merge-patch+json", PatchType::Strategic),
    (APPLY_PATCH, PatchType::Apply),
];

pub(super) async fn patch(headers: &HeaderMap, body: Body, kind: &Kind) -> Result<(PatchType, Value), ApiError> {
    let sent = media_type(headers);
    let unsupported = || ApiError::unsupported_media_type(sent, &PATCH_TYPES.map(|(name, _)| name).join(", "));
    let (_, patch_type) = PATCH_TYPES.into_iter().find(|(name, _)| *name == sent).ok_or_else(unsupported)?;
    let bytes = bytes(body, MAX_BYTES).await?;
    let is_yaml = patch_type == PatchType::Apply;
    Ok((patch_type, decode(&bytes, is_yaml, || if is_yaml { yaml(&bytes, kind) } else { value(&bytes) }).await?))
}

fn yaml(bytes: &[u8], kind: &Kind) -> Result<Value, ApiError> {
    manifest::read_unchecked(bytes, kind).map_err(|findings| {
        let listed: Vec<String> = findings.iter().map(|finding| format!("line {finding}")).collect();
        let refuse =
            if findings.iter().any(Finding::is_past_limit) { ApiError::past_limit } else { ApiError::bad_request };
        refuse(listed.join("; "))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn values_are_counted_and_not_what_looks_like_them_in_text() {
        for (json, count) in [("7", 1), ("[ ]", 1), (r#"{"a": [1, {}], "b,[": "\",{\\"}"#, 5)] {
            assert_eq!(super::count_values(json.as_bytes()), count, "{json}");
        }
    }
}
