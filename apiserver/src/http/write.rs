//! Turns requests into intents: create, replace, patch and delete, and many of them at once.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use drover_schemas::protocol::TERM_HEADER;
use drover_schemas::{FieldPath, Kind, Namespace, Node};
use futures::{StreamExt, TryStreamExt};
use http::header::{USER_AGENT, WARNING};
use http::request::Parts;
use http::{HeaderValue, Method, StatusCode};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Preconditions;
use serde::Deserialize;
use serde_json::{Value, json};

use super::authorize::Deed;
use super::body::PatchType;
use super::query::{DryRun, FieldValidation, Query};
use super::request::Request;
use super::route::{Route, Scope, Subresource, Target};
use super::{authorize, body, success};
use crate::access::{Identity, check_levels};
use crate::cache::Object;
use crate::error::ApiError;
use crate::mutation::{Action, Intent, Part, Propagation};
use crate::writer::{Options, Written};
use crate::{scale, size};

const MAX_WARNINGS: usize = 20;
const DELETIONS_AT_ONCE: usize = 128;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DeleteOptions {
    propagation_policy: Option<Propagation>,
    preconditions: Option<Preconditions>,
    dry_run: Option<Vec<DryRun>>,
}

pub(super) async fn create(request: &Request, scope: &Scope, body: Body) -> Result<Response, ApiError> {
    let Request { query, head, .. } = request;
    let mut object = body::object(&head.headers, body, scope.kind).await?;
    let dropped = drop_unknown_fields(scope.kind, &mut object, query);
    let given = |field: &str| object["metadata"][field].as_str().filter(|text| !text.is_empty());
    let generated = || given("generateName").map(|prefix| format!("{prefix}{:.8}", uuid::Uuid::new_v4().to_string()));
    let name = given("name").map(String::from).or_else(generated).unwrap_or_default();
    let intent = Intent::new(scope.kind, scope.namespace.as_deref().unwrap_or_default(), &name, Action::Create(object));
    let written = perform(request, &intent, options(request)?).await?;
    Ok(respond(StatusCode::CREATED, written.object, &dropped))
}

pub(super) async fn change(
    request: &Request,
    target: &Target,
    subresource: Subresource,
    body: Body,
) -> Result<Response, ApiError> {
    let (Request { query, head, .. }, options) = (request, options(request)?);
    let intent = |action| Intent {
        manager: manager(query, head),
        ..Intent::new(target.kind, &target.namespace, &target.name, action)
    };
    if head.method == Method::DELETE {
        let (action, Preconditions { uid, resource_version: version }, options) =
            deletion(query, body, options).await?;
        let deletes_data = query.delete_data.0;
        let written = perform(request, &Intent { uid, version, deletes_data, ..intent(action) }, options).await?;
        return Ok(Json(written.object).into_response());
    }

    let (patch_type, mut content) = match head.method {
        Method::PATCH => {
            body::patch(&head.headers, body, target.kind).await.map(|(kind, patch)| (Some(kind), patch))?
        }
        _ => (None, body::object(&head.headers, body, target.kind).await?),
    };
    let part = match subresource {
        Subresource::None => Part::Main,
        Subresource::Status => Part::Status,
        Subresource::Scale => Part::Scale(query.group.clone()),
    };
    let has_objects_shape =
        subresource != Subresource::Scale && !matches!(patch_type, Some(PatchType::Json | PatchType::Strategic));
    let dropped = if has_objects_shape { drop_unknown_fields(target.kind, &mut content, query) } else { Vec::new() };
    let action = match patch_type {
        None => Action::Replace(part, content),
        Some(PatchType::Merge) => Action::Patch(part, content),
        Some(PatchType::Json) => Action::JsonPatch(part, content),
        Some(PatchType::Strategic) => Action::StrategicPatch(part, content),
        Some(PatchType::Apply) if part != Part::Main => {
            return Err(ApiError::bad_request("a subresource cannot be applied; patch it"));
        }
        Some(PatchType::Apply) if query.field_manager.is_empty() => {
            return Err(ApiError::bad_request("an apply needs a fieldManager"));
        }
        Some(PatchType::Apply) => Action::Apply { object: content, force: query.force.0 },
    };
    let Written { mut object, is_new, .. } = perform(request, &intent(action), options).await?;
    if subresource == Subresource::Scale {
        object = scale::view(&object, query.group.as_deref())?;
    }
    Ok(respond(if is_new { StatusCode::CREATED } else { StatusCode::OK }, object, &dropped))
}

/// Deletes what the selectors match. It stops at the first object that cannot be deleted.
pub(super) async fn delete_all(request: &Request, scope: &Scope, body: Body) -> Result<Response, ApiError> {
    let Request { api, query, head, .. } = request;
    let (action, preconditions, options) = deletion(query, body, options(request)?).await?;
    // A script whose variable for the name is empty means one object, and so does a precondition.
    if head.uri.path().ends_with('/')
        || preconditions != Preconditions::default()
        || query.limit > 0
        || !query.continue_token.is_empty()
    {
        return Err(ApiError::bad_request(
            "a whole list is deleted without a closing slash, preconditions, limit or continue",
        ));
    }
    api.storage.catch_up().await?;
    let (objects, _) = api.storage.cache.list(&query.filter(scope)?);
    let delete = |object: Arc<Object>| {
        let intent = Intent::new(scope.kind, object.namespace(), object.name(), action.clone());
        async move {
            let uid = object.uid().map(String::from);
            match perform(request, &Intent { uid, ..intent }, options).await {
                Err(error) if ![StatusCode::NOT_FOUND, StatusCode::CONFLICT].contains(&error.code) => Err(error),
                _ => Ok(()),
            }
        }
    };
    futures::stream::iter(objects).map(delete).buffer_unordered(DELETIONS_AT_ONCE).try_collect::<()>().await?;
    Ok(success())
}

/// One slip would take everything with the namespaces.
pub(super) fn deletes_collections(kind: &Kind) -> bool {
    kind != Kind::of::<Namespace>()
}

async fn deletion(
    query: &Query,
    body: Body,
    mut options: Options,
) -> Result<(Action, Preconditions, Options), ApiError> {
    let asked: DeleteOptions = body::json_or_default(body).await?;
    options.dry_run |= asked.dry_run.is_some_and(|modes| !modes.is_empty());
    let action = Action::Delete(asked.propagation_policy.or(query.propagation_policy).unwrap_or_default());
    Ok((action, asked.preconditions.unwrap_or_default(), options))
}

/// As Kubernetes names it: by the parameter, or else by the client's product.
fn manager(query: &Query, head: &Parts) -> String {
    let product = || head.headers.get(USER_AGENT)?.to_str().ok()?.split('/').next();
    format!(
        "{:.128}",
        Some(&*query.field_manager).filter(|name| !name.is_empty()).or_else(product).unwrap_or("unknown")
    )
}

/// Authorizes one write, makes it, and puts it in the audit log.
pub(super) async fn perform(request: &Request, intent: &Intent, options: Options) -> Result<Written, ApiError> {
    let api = &request.api;
    if request.identity == Identity::Controllers {
        return api.writer.write_vetted(intent, options, &|_, _| Ok(())).await;
    }
    let audit = || request.audit(Deed::of_write(intent).entry());
    // What agents report would drown the rest, and a dry run changes nothing.
    let is_report =
        matches!((&request.identity, &intent.action), (Identity::Node(_), Action::Replace(Part::Status, _)));
    let entry = (!is_report && !options.dry_run).then(audit);
    let outcome = checked(request, intent, options).await;
    let is_refused = outcome.as_ref().is_err_and(|error| error.code == StatusCode::FORBIDDEN);
    if let Some(mut entry) = entry.or_else(|| is_refused.then(audit)) {
        entry.entry.resource_version = outcome.as_ref().ok().and_then(|written| Some(written.version?.to_string()));
        entry.end(outcome.as_ref().map(|written| if written.is_new { 201 } else { 200 }));
    }
    let deletes_node = intent.kind == Kind::of::<Node>() && matches!(intent.action, Action::Delete(_));
    if deletes_node && outcome.is_ok() && !options.dry_run {
        crate::access::note_deletion(&api.storage, &intent.name).await;
    }
    outcome
}

async fn checked(request: &Request, intent: &Intent, options: Options) -> Result<Written, ApiError> {
    let (api, Intent { kind, namespace, name, .. }) = (&request.api, intent);
    authorize::freshly(api, || authorize::write(request, intent)).await?;
    let _room = request.room_to_write((kind, namespace, name)).await?;
    let parent = if let Route::Dispatch(parent) = &request.route { Some(&parent.name) } else { None };
    let vet = |before: Option<&Object>, after: &Value| {
        if before.is_none() {
            authorize::creation(request, intent)?;
        }
        if intent.action.writes_settings() {
            size::check_admitted(kind, before, after, parent.is_some())?;
        }
        request.vet(namespace, |vetting| vetting.write(kind, parent.unwrap_or(name), before, after))?;
        match (kind.name, after["spec"]["namespace"].as_str()) {
            _ if !after["metadata"]["deletionTimestamp"].is_null() => Ok(()),
            ("Job", _) => check_levels(name, after, &api.storage.cache),
            ("Token", Some(home)) => api.writer.check_namespace(home),
            _ => Ok(()),
        }
    };
    api.writer.write_vetted(intent, options, &vet).await
}

pub(super) fn options(Request { query, head, .. }: &Request) -> Result<Options, ApiError> {
    let term = head.headers.get(TERM_HEADER).map(|header| header.to_str().ok().and_then(|text| text.parse().ok()));
    let term = term.map(|term| term.ok_or_else(|| ApiError::bad_request(format!("{TERM_HEADER} is not a number"))));
    Ok(Options { term: term.transpose()?, dry_run: query.dry_run.is_some() })
}

/// Returns the fields to warn of.
pub(super) fn drop_unknown_fields(kind: &Kind, object: &mut Value, query: &Query) -> Vec<FieldPath> {
    if query.field_validation == FieldValidation::Strict {
        return Vec::new();
    }
    let dropped = kind.drop_unknown_fields(object);
    if query.field_validation == FieldValidation::Warn { dropped } else { Vec::new() }
}

fn respond(code: StatusCode, object: Value, dropped: &[FieldPath]) -> Response {
    let mut response = (code, Json(object)).into_response();
    for path in dropped.iter().take(MAX_WARNINGS) {
        let text = json!(format!("unknown field {:.200}", path.to_string()));
        if let Ok(warning) = HeaderValue::try_from(format!("299 - {text}")) {
            response.headers_mut().append(WARNING, warning);
        }
    }
    response
}
