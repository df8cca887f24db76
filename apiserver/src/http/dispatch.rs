//! `POST jobs/NAME/dispatch`: launches a parameterized job. It is one create, so a repeated key collides.

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use drover_schemas::{Dispatch, Job};
use http::StatusCode;
use serde_json::{Value, json};

use super::request::Request;
use super::route::Target;
use super::{body, write};
use crate::error::ApiError;
use crate::mutation::{Action, Intent};

/// Answers with the launched job: 201 if it is new, and 200 if an earlier request had the same idempotency key.
pub(super) async fn serve(
    request: &Request,
    Target { kind, namespace, name }: &Target,
    body: Body,
) -> Result<Response, ApiError> {
    let (api, asked): (_, Dispatch) = (&request.api, body::json_or_default(body).await?);
    let read = |name: &str| -> Result<Job, ApiError> {
        let object = api.storage.cache.get(kind, namespace, name).ok_or_else(|| ApiError::not_found(kind, name))?;
        object.parse().map_err(ApiError::internal)
    };
    api.storage.catch_up().await?;
    let launched = read(name)?.dispatched(&asked, &uuid::Uuid::new_v4().to_string());
    let launched = launched.map_err(|problems| ApiError::not_dispatchable(kind, name, &problems))?;
    let launched_name = launched.metadata.name.clone().unwrap_or_default();
    let intent = Intent::new(kind, namespace, &launched_name, Action::Create(json!(launched)));
    let (code, job): (_, Value) = match write::perform(request, &intent, write::options(request)?).await {
        Ok(written) => (StatusCode::CREATED, written.object),
        Err(error) if error.code == StatusCode::CONFLICT && asked.idempotency_key.is_some() => {
            let earlier = read(&launched_name)?;
            if earlier.spec.dispatch != launched.spec.dispatch {
                return Err(ApiError::conflict(
                    kind,
                    &launched_name,
                    "has this idempotency key, with other metadata or another payload",
                ));
            }
            (StatusCode::OK, json!(earlier))
        }
        Err(error) => return Err(error),
    };
    Ok((code, Json(job)).into_response())
}
