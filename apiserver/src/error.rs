//! Failures as Kubernetes clients expect them: a `Status` with a code, a reason and the causes.

use std::fmt::Display;

use axum::Json;
use axum::response::{IntoResponse, Response};
use drover_schemas::protocol::{DEPOSED, SECRET_REVOKED};
use drover_schemas::{Kind, Problem};
use http::header::RETRY_AFTER;
use http::{HeaderValue, StatusCode};
use serde_json::{Value, json};

use crate::store::StoreError;

const STORE_FULL: &str = "StoreFull";

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub code: StatusCode,
    pub reason: &'static str,
    pub message: String,
    details: Option<Box<Value>>,
}

impl ApiError {
    fn new(code: StatusCode, reason: &'static str, message: impl Display) -> Self {
        Self { code, reason, message: message.to_string(), details: None }
    }

    fn about(mut self, kind: &Kind, name: &str) -> Self {
        self.details = Some(Box::new(json!({"group": kind.group(), "kind": kind.plural, "name": name})));
        self
    }

    /// Names the field that a refusal is about.
    pub fn at(self, field: &str) -> Self {
        let cause = json!({"reason": "FieldValueForbidden", "field": field, "message": self.message});
        Self { details: Some(Box::new(json!({"causes": [cause]}))), ..self }
    }

    /// The first field that it is about, if any.
    pub fn field(&self) -> &str {
        self.details.as_ref().and_then(|details| details["causes"][0]["field"].as_str()).unwrap_or_default()
    }

    pub fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "BadRequest", message)
    }

    pub fn unauthorized(message: impl Display) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "Unauthorized", message)
    }

    pub fn forbidden(message: impl Display) -> Self {
        Self::new(StatusCode::FORBIDDEN, "Forbidden", message)
    }

    pub fn deposed() -> Self {
        Self::new(StatusCode::FORBIDDEN, DEPOSED, "another leader has taken over since this term began")
    }

    pub fn secret_revoked() -> Self {
        Self::new(StatusCode::FORBIDDEN, SECRET_REVOKED, "the node has been reset, and needs a new secret")
    }

    pub fn not_yet(message: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, "Conflict", message)
    }

    pub fn past_limit(message: impl Display) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, "Invalid", message)
    }

    pub fn too_many(message: impl Display) -> Self {
        let details = Some(Box::new(json!({"retryAfterSeconds": 1})));
        Self { details, ..Self::new(StatusCode::TOO_MANY_REQUESTS, "TooManyRequests", message) }
    }

    pub fn is_of_full_store(&self) -> bool {
        self.reason == STORE_FULL
    }

    pub fn missing(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, "NotFound", message)
    }

    pub fn not_found(kind: &Kind, name: &str) -> Self {
        Self::missing(format!("{} {name:?} not found", kind.singular())).about(kind, name)
    }

    pub fn misdirected() -> Self {
        Self::new(StatusCode::MISDIRECTED_REQUEST, "Misdirected", "this request is for another server")
    }

    pub fn method_not_allowed(method: impl Display, taken: &str) -> Self {
        let message = format!("{method} is not supported on this path; it takes {}", taken.replace(' ', ", "));
        Self::new(StatusCode::METHOD_NOT_ALLOWED, "MethodNotAllowed", message)
    }

    pub fn request_timeout(message: impl Display) -> Self {
        Self::new(StatusCode::REQUEST_TIMEOUT, "Timeout", message)
    }

    pub fn already_exists(kind: &Kind, name: &str) -> Self {
        let message = format!("{} {name:?} already exists", kind.singular());
        Self::new(StatusCode::CONFLICT, "AlreadyExists", message).about(kind, name)
    }

    pub fn conflict(kind: &Kind, name: &str, cause: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, "Conflict", format!("{} {name:?} {cause}", kind.singular())).about(kind, name)
    }

    pub fn bad_patch(cause: impl Display) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, "Invalid", format!("the patch cannot be applied: {cause}"))
    }

    /// Each conflict is a manager and a field.
    pub fn owned_by_others(conflicts: &[(String, String)]) -> Self {
        let shown = || conflicts.iter().take(50).map(|(manager, field)| (format!("conflict with {manager:?}"), field));
        let listed: Vec<String> = shown().map(|(conflict, field)| format!("{conflict}: {field}")).collect();
        let causes: Value = shown()
            .map(|(message, field)| json!({"reason": "FieldManagerConflict", "message": message, "field": field}))
            .collect();
        let message = format!("Apply failed with {} conflicts: {}", conflicts.len(), listed.join("; "));
        Self {
            details: Some(Box::new(json!({"causes": causes}))),
            ..Self::new(StatusCode::CONFLICT, "Conflict", message)
        }
    }

    pub fn expired(version: impl Display) -> Self {
        Self::new(StatusCode::GONE, "Expired", format!("resource version {version} is not in the history; list again"))
    }

    pub fn too_large(message: impl Display) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "RequestEntityTooLarge", message)
    }

    pub fn unsupported_media_type(found: &str, accepted: &str) -> Self {
        let message = format!("the Content-Type {found:?} is not supported here; send {accepted}");
        Self::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "UnsupportedMediaType", message)
    }

    pub fn invalid(kind: &Kind, name: &str, problems: &[Problem]) -> Self {
        Self::with_causes(kind, name, "is invalid", problems)
    }

    pub fn not_dispatchable(kind: &Kind, name: &str, problems: &[Problem]) -> Self {
        Self::with_causes(kind, name, "cannot be dispatched", problems)
    }

    fn with_causes(kind: &Kind, name: &str, verdict: &str, problems: &[Problem]) -> Self {
        let listed: Vec<String> = problems.iter().map(Problem::to_string).collect();
        let message = format!("{} {name:?} {verdict}: {}", kind.singular(), listed.join("; "));
        let cause =
            |p: &Problem| json!({"reason": "FieldValueInvalid", "field": p.path.to_string(), "message": p.cause});
        let causes: Value = problems.iter().map(cause).collect();
        let details = json!({"group": kind.group(), "kind": kind.name, "name": name, "causes": causes});
        Self { details: Some(Box::new(details)), ..Self::new(StatusCode::UNPROCESSABLE_ENTITY, "Invalid", message) }
    }

    pub fn internal(cause: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "InternalError", cause)
    }

    pub fn unavailable(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailable", message)
    }

    pub fn status(&self) -> Value {
        let mut status = json!({
            "apiVersion": "v1",
            "kind": "Status",
            "metadata": {},
            "status": "Failure",
            "message": self.message,
            "reason": self.reason,
            "code": self.code.as_u16(),
        });
        if let Some(details) = &self.details {
            status["details"] = Value::clone(details);
        }
        status
    }
}

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Full { .. } => Self { reason: STORE_FULL, ..Self::unavailable(error) },
            _ => Self::unavailable(error),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.code, Json(self.status())).into_response();
        if self.code == StatusCode::TOO_MANY_REQUESTS {
            response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}
