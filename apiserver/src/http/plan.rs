//! `POST /drover/v1/plan`: tries each manifest as a dry run with the sender's rights, and asks the planners what follows.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use drover_schemas::forecast::{self, ApplyRequest, Forecast, GroupChange, JobChange, ObjectChange, Refusal, Stored};
use drover_schemas::names::{self, DEFAULT_NAMESPACE};
use drover_schemas::{FieldPath, Job, Kind, Time, apply, manifest};
use http::StatusCode;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::request::Request;
use super::route::Target;
use super::{authorize, body, restarts, write};
use crate::cache::{Filter, Object, object_id};
use crate::error::ApiError;
use crate::mutation::{Action, Intent, Part};
use crate::offload;
use crate::writer::Options;

/// For a job that would be preempted, and that the sender may not read.
pub(super) const HIDDEN: &str = "(hidden)";
const MOST_OBJECTS: usize = 1000;
/// All that the placement of a job depends on.
const PLANNED_FROM: [&str; 8] =
    ["Namespace", "Node", "Job", "JobVersion", "Deployment", "Allocation", "Volume", "ResourceQuota"];

type Manifest = (&'static Kind, Value);

pub(super) async fn serve(request: &Request, body: Body) -> Result<Response, ApiError> {
    let namespace = request.query.namespace.as_deref().unwrap_or(DEFAULT_NAMESPACE);
    names::short_name(namespace).map_err(|cause| ApiError::bad_request(format!("namespace: {cause}")))?;
    let (text, mut forecast) = (body::bytes(body, body::MAX_BYTES).await?, Forecast::default());
    let read = || manifest::read_body(&text).map(|all| Vec::from_iter(all.into_iter().map(|it| (it.kind, it.object))));
    match offload::run(true, read).await {
        Ok(documents) if documents.len() > MOST_OBJECTS => {
            return Err(ApiError::too_large(format!("a plan takes up to {MOST_OBJECTS} objects")));
        }
        Ok(documents) if documents.is_empty() => {
            forecast.problems.push(Refusal { line: 1, message: "there is no object".into(), ..Refusal::default() });
        }
        Ok(documents) => forecast = of(request, &documents, namespace).await?,
        Err(findings) => forecast.problems.extend(findings.into_iter().map(|it| Refusal {
            object: None,
            line: it.line,
            field: it.problem.path.to_string(),
            message: it.problem.cause,
        })),
    }
    // A document cannot be kept over a wait, so its lines are looked up afresh.
    let is_refused = forecast.problems.iter().any(|problem| problem.object.is_some());
    let locate = || {
        let documents = is_refused.then(|| manifest::read_body(&text).ok()).flatten().unwrap_or_default();
        for problem in &mut forecast.problems {
            let document = problem.object.and_then(|position| documents.get(position));
            problem.line = document.map_or(problem.line, |it| it.line_of(&FieldPath::of(&problem.field)));
        }
    };
    offload::run(is_refused, locate).await;
    Ok(Json(forecast).into_response())
}

async fn of(request: &Request, documents: &[Manifest], namespace: &str) -> Result<Forecast, ApiError> {
    request.api.storage.catch_up().await?;
    let (mut forecast, mut changed) = (Forecast::default(), Vec::new());
    let order = apply::order(&Vec::from_iter(documents.iter().map(|(_, object)| object)), namespace);
    for position in order {
        let document = &documents[position];
        match rehearse(request, document, namespace, &forecast.objects).await {
            Ok((change, object)) => {
                forecast.objects.push(change);
                changed.push(object);
            }
            Err(error) if error.code.is_client_error() && error.code != StatusCode::TOO_MANY_REQUESTS => {
                let field = error.field().to_owned();
                forecast.problems.push(Refusal { object: Some(position), line: 0, field, message: error.message });
            }
            Err(error) => return Err(error),
        }
    }
    if !forecast.problems.is_empty() {
        return Ok(Forecast { problems: forecast.problems, ..Forecast::default() });
    }
    forecast.restarts = restarts::foresee(request, &changed).await?;
    if documents.iter().all(|(kind, _)| *kind != Kind::of::<Job>()) {
        return Ok(forecast);
    }
    // Each takes as much memory as the leader's view.
    static TURN: Semaphore = Semaphore::const_new(1);
    let (turn, api) = (TURN.acquire().await, request.api.clone());
    let think = move || {
        let (_turn, (objects, _)) = (turn, api.storage.cache.list(&Filter::default()));
        let objects = objects.into_iter().filter(|it| PLANNED_FROM.contains(&it.kind.name));
        (api.forecaster)(
            &Moment(objects.map(|it| ((it.kind.name, it.id.clone()), it)).collect()),
            &changed,
            &mut forecast,
        );
        forecast
    };
    let mut forecast = tokio::task::spawn_blocking(think).await.map_err(ApiError::internal)?;
    restarts::spare_the_replaced(&mut forecast);
    for job in &mut forecast.jobs {
        let target = Target { kind: Kind::of::<Job>(), namespace: job.namespace.clone(), name: job.name.clone() };
        if authorize::read(request, &target, "").is_err() {
            let stop = job.groups.iter().map(|group| group.stop + group.replace).sum();
            let groups = vec![GroupChange { name: HIDDEN.into(), stop, ..GroupChange::default() }];
            *job = JobChange { name: HIDDEN.into(), groups, ..JobChange::default() };
        }
    }
    Ok(forecast)
}

/// Returns the object as it would be stored too.
async fn rehearse(
    request: &Request,
    (kind, object): &Manifest,
    namespace: &str,
    earlier: &[ObjectChange],
) -> Result<(ObjectChange, Value), ApiError> {
    let given = |field: &str| object["metadata"][field].as_str();
    let namespace = if kind.namespaced { given("namespace").unwrap_or(namespace) } else { "" };
    let name = given("name")
        .map_or_else(|| format!("{}{:x>8}", given("generateName").unwrap_or_default(), earlier.len()), String::from);
    if given("name").is_some()
        && earlier.iter().any(|it| (&*it.kind, &*it.namespace, &it.name) == (kind.name, namespace, &name))
    {
        return Err(ApiError::bad_request(format!("{} {name:?} is defined twice", kind.singular())));
    }
    authorize::read(request, &Target { kind, namespace: namespace.into(), name: name.clone() }, "")?;
    let live: Option<Value> = request.api.storage.cache.get(kind, namespace, &name).and_then(|it| it.parse().ok());
    let (wanted, list) = (apply::wanted(kind, object), kind.collection_path(Some(namespace)));
    let (action, method, path, body) = match &live {
        Some(live) if !live["metadata"]["deletionTimestamp"].is_null() => {
            return Err(ApiError::conflict(kind, &name, "is being deleted; apply it again once it is gone"));
        }
        Some(live) => {
            let patch = apply::patch(&wanted, live);
            (Action::Patch(Part::Main, patch.clone()), "PATCH", format!("{list}/{name}"), patch)
        }
        None => (Action::Create(wanted.clone()), "POST", list, wanted.clone()),
    };
    let is_premature = |error: &ApiError| {
        let needed = apply::prerequisite(object, namespace, (error.code.as_u16(), error.field()));
        let mut changing = earlier.iter().filter(|it| it.action != forecast::Action::Unchanged);
        needed.is_some_and(|(kind, home, name)| {
            changing.any(|it| it.kind == kind.name && it.namespace == home && it.name == name)
        })
    };
    let dry_run = Options { term: None, dry_run: true };
    let stored = match write::perform(request, &Intent::new(kind, namespace, &name, action), dry_run).await {
        Err(error) if is_premature(&error) => {
            let mut admitted =
                kind.admit(wanted, None, Time::now()).map_err(|it| ApiError::invalid(kind, &name, &it))?;
            json_patch::merge(&mut admitted, &json!({"metadata": {"namespace": namespace, "name": name}}));
            admitted
        }
        other => other?.object,
    };
    let action = match &live {
        None => forecast::Action::Create,
        Some(live) if apply::settings(live) == apply::settings(&stored) => forecast::Action::Unchanged,
        Some(_) => forecast::Action::Update,
    };
    let change = ObjectChange {
        kind: kind.name.into(),
        namespace: namespace.into(),
        fields: live.map(|live| apply::changes(kind, &live, &stored)).unwrap_or_default(),
        request: (action != forecast::Action::Unchanged).then(|| ApplyRequest { method: method.into(), path, body }),
        name,
        action,
    };
    Ok((change, stored))
}

struct Moment(HashMap<(&'static str, Arc<str>), Arc<Object>>);

impl Stored for Moment {
    fn each(&self, visit: &mut dyn FnMut(&[u8])) {
        self.0.values().for_each(|object| visit(&object.to_json()));
    }

    fn get(&self, kind: &Kind, namespace: &str, name: &str) -> Option<Vec<u8>> {
        self.0.get(&(kind.name, object_id(namespace, name).into())).map(|object| object.to_json())
    }
}
