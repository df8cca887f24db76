//! `drover apply`: makes each object have the fields of its manifest, and lose those that the manifest has lost.

use std::collections::HashSet;

use anyhow::{Result, anyhow, bail};
use drover_client::{Client, Error};
use drover_schemas::apply::{order, patch, prerequisite, settings, wanted};
use drover_schemas::{Job, Kind};
use http::Method;
use serde_json::Value;

use crate::args::Waiting;
use crate::delivery::Applied;
use crate::input::Manifest;
use crate::objects::Scope;
use crate::wait;

const UNCHANGED: &str = "unchanged";

pub(crate) async fn run(client: &Client, manifests: &[Manifest], waiting: &Waiting) -> Result<()> {
    let order = order(&Vec::from_iter(manifests.iter().map(|it| &it.document.object)), client.namespace());
    let ordered = || order.iter().map(|position| &manifests[*position]);
    if manifests.len() > 1 {
        rehearse(client, ordered()).await?;
    }
    let (mut jobs, mut sources) = (Vec::new(), Vec::new());
    for manifest in ordered() {
        let (object, verb) = submit(client, manifest, "").await.map_err(|error| locate(error, manifest))?;
        // A reader that has left must not leave the manifests half applied.
        let _ = say!("{} {verb}", Scope::of(manifest.kind(), &object).title());
        sources.extend(Applied::of(manifest.kind(), &object, verb != UNCHANGED));
        if manifest.kind() == Kind::of::<Job>() {
            jobs.push(serde_json::from_value(object)?);
        }
    }
    wait::for_applied(client, &jobs, &sources, waiting).await
}

/// Some rules need the stored object, so the server tries all manifests before it stores any.
async fn rehearse(client: &Client, manifests: impl Iterator<Item = &Manifest>) -> Result<()> {
    let mut changing = HashSet::new();
    for manifest in manifests {
        let needed = |error: &anyhow::Error| {
            let Some(Error::Refused(status)) = error.downcast_ref() else { return None };
            let cause = status.details.as_ref().and_then(|details| details.causes.first());
            let refusal = (status.code, cause.map_or("", |cause| &*cause.field));
            prerequisite(&manifest.document.object, client.namespace(), refusal)
        };
        match submit(client, manifest, "?dryRun=All").await {
            Err(error)
                if !needed(&error).is_some_and(|(kind, home, name)| changing.contains(&(kind.name, home, name))) =>
            {
                return Err(locate(error, manifest));
            }
            Ok((_, UNCHANGED)) => {}
            _ => {
                let namespace = if manifest.kind().namespaced { manifest.namespace(client) } else { "" };
                changing.insert((manifest.kind().name, namespace, manifest.name()));
            }
        }
    }
    Ok(())
}

fn locate(error: anyhow::Error, manifest: &Manifest) -> anyhow::Error {
    let Some(Error::Refused(status)) = error.downcast_ref() else { return error };
    let cause = status.details.as_ref().and_then(|details| details.causes.first());
    match status.code {
        401 | 500.. => error,
        _ => anyhow!("{}: {}", manifest.place(cause.map(|cause| &*cause.field)), status.message),
    }
}

/// Returns the object as it is stored, and what was done to it.
async fn submit(client: &Client, manifest: &Manifest, query: &str) -> Result<(Value, &'static str)> {
    let scope = Scope::one(manifest.kind(), manifest.namespace(client), manifest.name());
    let wanted = wanted(manifest.kind(), &manifest.document.object);
    if manifest.name().is_empty()
        || client.get::<Value>(&scope.path()).await.is_err_and(|error| error.code() == Some(404))
    {
        match client.call(Method::POST, &format!("{}{query}", scope.collection_path()), &wanted).await {
            Err(error) if error.code() == Some(409) && !manifest.name().is_empty() => {}
            created => return Ok((created?, "created")),
        }
    }
    let live: Value = client.get(&scope.path()).await?;
    if !live["metadata"]["deletionTimestamp"].is_null() {
        bail!("{} is being deleted; apply it again once it is gone", scope.title());
    }
    let patch = patch(&wanted, &live);
    let stored: Value = client.call(Method::PATCH, &format!("{}{query}", scope.path()), &patch).await?;
    let verb = if settings(&stored) == settings(&live) { UNCHANGED } else { "configured" };
    Ok((stored, verb))
}
