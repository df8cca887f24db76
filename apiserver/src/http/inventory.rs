//! After a restore, agents hand back the allocations that were placed since the snapshot, so that none is placed twice.

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use drover_schemas::names::{AWAITED_ANNOTATION, SYSTEM_NAMESPACE, of_allocation};
use drover_schemas::protocol::{Inventory, InventoryReply, RESTORE_LEASE};
use drover_schemas::{Allocation, Job, Kind, Lease, Node};
use serde_json::json;

use super::{Api, body};
use crate::error::ApiError;
use crate::mutation::{Action, Intent, Part};

pub(super) async fn take(api: &Api, node: &str, body: Body) -> Result<Response, ApiError> {
    let Inventory { unlisted, has_more } = body::json_or_default(body).await?;
    api.storage.catch_up().await?;
    let cache = &api.storage.cache;
    let is_held = cache.get(Kind::of::<Lease>(), SYSTEM_NAMESPACE, RESTORE_LEASE).is_some();
    if is_held {
        let wanted = unlisted.into_iter().filter_map(|reported| {
            reinstated(node, &cache.typed(reported.metadata.namespace.as_deref()?, reported.job_name())?, reported)
        });
        for outcome in futures::future::join_all(wanted.map(|allocation| put_back(api, allocation))).await {
            forgiving(outcome)?;
        }
    }
    let annotations = cache.typed::<Node>("", node).and_then(|node| node.metadata.annotations);
    if !(is_held && has_more) && annotations.is_some_and(|all| all.contains_key(AWAITED_ANNOTATION)) {
        let heard = Action::Patch(Part::Main, json!({"metadata": {"annotations": {AWAITED_ANNOTATION: null}}}));
        forgiving(api.writer.write(&Intent::new(Kind::of::<Node>(), "", node, heard)).await.map(drop))?;
    }
    Ok(Json(InventoryReply { is_held }).into_response())
}

/// One allocation that cannot be taken back must not keep the others, or the whole cluster, waiting.
fn forgiving(outcome: Result<(), ApiError>) -> Result<(), ApiError> {
    match outcome {
        Err(error) if error.code.is_client_error() => {
            tracing::warn!("cannot take back all that an agent has reported: {error}");
            Ok(())
        }
        other => other,
    }
}

/// The allocation as the controllers would have made it. `None` unless it is of this very job, of the tasks that the
/// job has now, and later than all that the job's history covers. So a node cannot make up what is run.
fn reinstated(node: &str, job: &Job, mut reported: Allocation) -> Option<Allocation> {
    let owner = reported.metadata.owner_references.iter().flatten().next()?;
    let group = job.spec.template(job.spec.groups.iter().find(|group| group.name == reported.spec.group.name)?);
    let is_wanted = job.metadata.uid.as_ref() == Some(&owner.uid)
        && reported.spec.node_name == node
        && reported.spec.job_type == job.spec.job_type
        && (job.status.serial + 1..1 << 52).contains(&reported.spec.serial)
        && group.process_hash() == reported.spec.group.process_hash();
    let (name, uid) = (reported.metadata.name.take()?, uuid::Uuid::parse_str(reported.metadata.uid.as_ref()?).ok()?);
    let (namespace, job_uid) = (job.metadata.namespace.as_deref()?, job.metadata.uid.as_deref()?);
    reported.metadata = of_allocation(namespace, job.metadata.name.as_deref()?, job_uid, &group.name, name);
    reported.metadata.uid = Some(uid.to_string());
    reported.spec.group = group;
    is_wanted.then_some(reported)
}

async fn put_back(api: &Api, allocation: Allocation) -> Result<(), ApiError> {
    let metadata = &allocation.metadata;
    let [namespace, name] = [&metadata.namespace, &metadata.name].map(|text| text.as_deref().unwrap_or_default());
    let intent =
        |action| Intent { uid: metadata.uid.clone(), ..Intent::new(Kind::of::<Allocation>(), namespace, name, action) };
    api.writer.ensure(&intent(Action::Reinstate(json!(allocation)))).await?;
    api.writer.write(&intent(Action::Replace(Part::Status, json!({"status": allocation.status})))).await.map(drop)
}
