//! `drover apply`: makes each object have the fields of its manifest, and lose those that the manifest has lost.

use anyhow::{Result, anyhow, bail};
use drover_client::{Client, Error};
use drover_schemas::names::REVERTED_ANNOTATION;
use drover_schemas::{Job, Kind, Namespace, Secret, Time};
use http::Method;
use serde_json::{Map, Value, json};

use crate::args::Waiting;
use crate::input::Manifest;
use crate::objects::Scope;
use crate::wait;

/// The fields that the last `apply` set, without their values, which may be large or secret.
const APPLIED_FIELDS: &str = "drover.dev/applied-fields";
/// What `get -o yaml` prints and a manifest cannot set.
const SERVER_METADATA: [&str; 6] =
    ["uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp", "managedFields"];

pub(crate) async fn run(client: &Client, manifests: &[Manifest], waiting: &Waiting) -> Result<()> {
    let (namespaces, others): (Vec<&Manifest>, Vec<&Manifest>) =
        manifests.iter().partition(|it| it.kind() == Kind::of::<Namespace>());
    let others = dependencies_first(others, client);
    let ordered = || namespaces.iter().chain(&others).copied();
    // Some rules need the stored object, so the server tries them all before it stores any.
    for manifest in ordered().take_while(|_| manifests.len() > 1) {
        let will_have_home = namespaces.iter().any(|namespace| namespace.name() == manifest.namespace(client));
        match submit(client, manifest, "?dryRun=All").await {
            Err(error) if will_have_home && error.downcast_ref().and_then(Error::code) == Some(404) => {}
            Err(error) => return Err(locate(error, manifest)),
            Ok(_) => {}
        }
    }
    let mut jobs = Vec::new();
    for manifest in ordered() {
        let (object, verb) = submit(client, manifest, "").await.map_err(|error| locate(error, manifest))?;
        // A reader that has left must not leave the manifests half applied.
        let _ = say!("{} {verb}", Scope::of(manifest.kind(), &object).title());
        if manifest.kind() == Kind::of::<Job>() {
            jobs.push(serde_json::from_value(object)?);
        }
    }
    wait::for_jobs(client, &jobs, waiting).await
}

/// So that a job does not take the earlier run of one that it comes `after` for the one that is being applied with it.
fn dependencies_first<'a>(mut left: Vec<&'a Manifest>, client: &Client) -> Vec<&'a Manifest> {
    let waits_for = |job: &Manifest, other: &Manifest| {
        let mut names = job.document.object["spec"]["after"].as_array().into_iter().flatten();
        names.any(|name| name == other.name())
            && other.kind() == job.kind()
            && other.namespace(client) == job.namespace(client)
    };
    let mut ordered = Vec::new();
    while !left.is_empty() {
        let is_free = |job: &&Manifest| {
            job.document.object["spec"]["after"].is_null() || !left.iter().any(|other| waits_for(job, other))
        };
        // In a cycle none is free, and the controllers say so.
        ordered.push(left.remove(left.iter().position(is_free).unwrap_or(0)));
    }
    ordered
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
    let wanted = wanted(manifest);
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
    let patch = three_way(&applied_fields(&live), &wanted, &live);
    let stored: Value = client.call(Method::PATCH, &format!("{}{query}", scope.path()), &patch).await?;
    let verb = if settings(&stored) == settings(&live) { "unchanged" } else { "configured" };
    Ok((stored, verb))
}

fn applied_fields(live: &Value) -> Value {
    let annotations = &live["metadata"]["annotations"];
    let recorded: Option<Map<String, Value>> =
        annotations[APPLIED_FIELDS].as_str().and_then(|text| serde_json::from_str(text).ok());
    let mut applied = recorded.unwrap_or_default();
    // A revert has brought back what an earlier manifest set. That goes again, unless this one has it too.
    if annotations[REVERTED_ANNOTATION].is_string() {
        let mut marks = applied.get("metadata").filter(|it| it["annotations"].is_object()).cloned().unwrap_or_default();
        marks["annotations"][REVERTED_ANNOTATION] = json!(0);
        applied.extend([("metadata".into(), marks), ("spec".into(), map_leaves(&live["spec"], &|_| json!(0)))]);
    }
    applied.into()
}

/// An object without what changes by itself.
fn settings(object: &Value) -> Value {
    let mut settings = object.clone();
    if let Some(fields) = settings.as_object_mut() {
        fields.remove("status");
    }
    if let Some(metadata) = settings["metadata"].as_object_mut() {
        metadata.retain(|name, _| !SERVER_METADATA.contains(&&**name));
    }
    settings
}

fn wanted(manifest: &Manifest) -> Value {
    let (kind, mut object) = (manifest.kind(), settings(&manifest.document.object));
    if kind == Kind::of::<Secret>() {
        // So that a key that leaves `stringData` leaves `data`, where it is stored.
        object["data"] = kind.admit(object.clone(), None, Time::default()).unwrap_or_default()["data"].take();
        object["stringData"] = Value::Null;
    }
    if kind == Kind::of::<Job>() && object["spec"]["stop"].is_null() {
        // To apply a job is to ask for it to run, also after `drover stop`.
        object["spec"]["stop"] = json!(false);
    }
    object["metadata"]["annotations"][APPLIED_FIELDS] = json!("");
    let mut object = map_leaves(&object, &Value::clone);
    object["metadata"]["annotations"][APPLIED_FIELDS] = json!(map_leaves(&object, &|_| json!(0)).to_string());
    object
}

/// Leaves out the fields that are null. A list is a leaf, since a merge patch replaces it whole.
fn map_leaves(value: &Value, leaf: &dyn Fn(&Value) -> Value) -> Value {
    let Some(fields) = value.as_object() else { return leaf(value) };
    fields
        .iter()
        .filter(|(_, field)| !field.is_null())
        .map(|(name, field)| (name.clone(), map_leaves(field, leaf)))
        .collect()
}

/// The merge patch that sets `wanted`, and removes what only the last `apply` set. Other writers' fields stay.
fn three_way(applied: &Value, wanted: &Value, live: &Value) -> Value {
    let Some(live_fields) = live.as_object().filter(|_| applied.is_object()) else { return wanted.clone() };
    let mut patch = match wanted {
        Value::Object(fields) => fields.clone(),
        Value::Null if live_fields.keys().any(|name| applied.get(name).is_none()) => Map::new(),
        other => return other.clone(),
    };
    for (name, earlier) in applied.as_object().into_iter().flatten() {
        patch.insert(name.clone(), three_way(earlier, &wanted[name], &live[name]));
    }
    Value::Object(patch)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_removes_what_the_manifest_has_lost_and_spares_other_writers() {
        let applied = json!({"labels": {"ours": 0}, "notes": {"ours": 0}, "spec": {"gone": 0, "kept": 0}});
        let live = json!({"labels": {"ours": 1, "theirs": 1}, "notes": {"ours": 1}, "spec": {"gone": 1, "kept": 1, "theirs": 1}});
        let patch = three_way(&applied, &json!({"spec": {"kept": 2, "new": 2}}), &live);
        assert_eq!(
            patch,
            json!({"labels": {"ours": null}, "notes": null, "spec": {"gone": null, "kept": 2, "new": 2}})
        );
    }
}
