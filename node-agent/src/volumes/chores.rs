//! What this node owes to each volume: giving it up for allocations that have ended, the calls of a controller plugin,
//! and identifying or deleting a host volume's folder.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use drover_schemas::{
    Allocation, AttachmentState, FolderState, Volume, VolumeFolder, VolumePhase, VolumeStatus, VolumeType,
};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use tokio::time::sleep;

use super::controller::Call;
use super::node::{self, Holding};
use super::{has_existed, recorded};
use crate::runner::Host;
use crate::state::{blocking, remove_tree};
use crate::sync::Allocations;

/// For what nothing announces, such as the first list of the allocations.
const LOOK_EVERY: Duration = Duration::from_secs(1);
const FIRST_PAUSE: drover_schemas::Duration = drover_schemas::Duration::millis(100);
const LONGEST_PAUSE: drover_schemas::Duration = drover_schemas::Duration::seconds(5);

#[derive(Default)]
struct Chore {
    volume: Option<Arc<Volume>>,
    to_unpublish: Vec<Holding>,
    /// The uids of the allocations whose claims can go after that.
    to_release: Vec<String>,
}

fn is_to_be_erased(volume: &Volume, node: &str) -> bool {
    let VolumeStatus { node_name, claims, phase, .. } = &volume.status;
    Volume::is_doomed(&volume.metadata) && node_name == node && claims.is_empty() && *phase != VolumePhase::Deleted
}

/// The folder that the controllers take to have existed on this node, if its id is yet to be recorded.
fn unidentified<'a>(volume: &'a Volume, node: &str) -> Option<&'a VolumeFolder> {
    recorded(volume, node).filter(|it| it.state == FolderState::Present && it.id.is_empty())
}

fn calls_due(volume: &Volume, node: &str) -> Vec<Call> {
    if volume.status.controller_node == node { Call::due(volume) } else { Vec::new() }
}

/// By the uid of the volume.
fn chores(
    volumes: &[Arc<Volume>],
    held: Vec<Holding>,
    node: &str,
    has_ended: impl Fn(&str) -> bool,
) -> BTreeMap<String, Chore> {
    let mut chores: BTreeMap<String, Chore> = BTreeMap::new();
    for holding in held.into_iter().filter(|holding| has_ended(&holding.allocation)) {
        chores.entry(holding.volume.clone()).or_default().to_unpublish.push(holding);
    }
    for volume in volumes {
        let (uid, claims) = (volume.uid().unwrap_or_default(), volume.status.claims.iter());
        let ended: Vec<_> = claims.filter(|it| it.node == node && !it.released && has_ended(&it.uid)).collect();
        let is_folder_due = is_to_be_erased(volume, node) || unidentified(volume, node).is_some();
        if ended.is_empty() && calls_due(volume, node).is_empty() && !is_folder_due {
            continue;
        }
        let chore = chores.entry(uid).or_default();
        // Also without its record, which may have been lost.
        let holdings = ended.iter().filter(|_| volume.spec.kind == VolumeType::Csi).map(|it| Holding::of(volume, it));
        chore.to_unpublish.extend(holdings);
        (chore.volume, chore.to_release) = (Some(volume.clone()), ended.iter().map(|it| it.uid.clone()).collect());
    }
    chores
}

/// The plugins that this node still needs for allocations that are ending or have ended.
fn winding_down(volumes: &[Arc<Volume>], node: &str, is_ending: impl Fn(&str) -> bool) -> Vec<String> {
    let is_going = |Volume { status, .. }: &Volume| {
        let is_detaching = status.controller_node == node
            && status.attachments.iter().any(|it| it.state == AttachmentState::Detaching);
        // A claim that is released stays until the volume is detached, which may be another node's work.
        let is_ours = |released: bool| !released || status.controller_node == node;
        is_detaching || status.claims.iter().any(|it| it.node == node && is_ours(it.released) && is_ending(&it.uid))
    };
    volumes.iter().filter(|volume| is_going(volume)).map(|volume| volume.spec.plugin().to_owned()).collect()
}

/// Returns once the allocation's plugins can stop without stranding a volume.
pub(crate) async fn await_consumers(host: &Host, allocation: &Allocation) {
    let mut needed = host.volumes.winding_down.subscribe();
    for plugin in allocation.spec.group.plugins() {
        // Those that were told to stop together with it have had a moment to hear so.
        sleep(LOOK_EVERY / 4).await;
        host.volumes.attend();
        let _ = needed.changed().await;
        let _ = needed.wait_for(|needed| needed.as_ref().is_none_or(|needed| !needed.contains(&plugin.id))).await;
    }
}

pub(super) async fn keep_doing(host: &Host, allocations: &Allocations) {
    let (mut view, mut doing, node) = (host.volumes.view.subscribe(), FuturesUnordered::new(), &host.credential.node);
    // By volume: how often its chore has failed in a row, and whether it is under way.
    let mut attempts: HashMap<String, (u32, bool)> = HashMap::new();
    loop {
        let dir = host.dir.clone();
        let held = blocking(move || Holding::all_in(&dir)).await.unwrap_or_default();
        let volumes: Option<Vec<_>> = view
            .borrow_and_update()
            .as_ref()
            .map(|all| all.values().filter(|it| it.status.involves(node)).cloned().collect());
        host.volumes
            .winding_down
            .send_replace(volumes.as_ref().map(|all| winding_down(all, node, |uid| allocations.is_ending(uid))));
        let due = chores(&volumes.unwrap_or_default(), held, node, |uid| !allocations.may_be_running(uid));
        attempts.retain(|uid, (_, is_busy)| *is_busy || due.contains_key(uid));
        for (uid, chore) in due {
            let (failures, is_busy) = attempts.entry(uid.clone()).or_default();
            if !std::mem::replace(is_busy, true) {
                doing.push(attempt(host, allocations, uid, chore, *failures));
            }
        }
        tokio::select! {
            Some((uid, failures)) = doing.next() => drop(attempts.insert(uid, (failures, false))),
            _ = view.changed() => {}
            () = host.volumes.endings.notified() => {}
            () = sleep(LOOK_EVERY) => {}
        }
    }
}

/// Returns the volume, and its failures in a row.
async fn attempt(host: &Host, allocations: &Allocations, uid: String, chore: Chore, failures: u32) -> (String, u32) {
    let mut view = host.volumes.view.subscribe();
    let outcome = async {
        futures::future::try_join_all(chore.to_release.iter().map(|holder| allocations.ensure_gone(holder))).await?;
        carry_out(host, &uid, chore).await
    };
    let outcome = outcome.await;
    let pause = FIRST_PAUSE.backed_off(failures, LONGEST_PAUSE).into();
    match &outcome {
        // Until the watch has brought the report, the chore would look undone.
        Ok(()) => drop(tokio::time::timeout(pause, view.changed()).await),
        Err(cause) => {
            tracing::debug!("the volume {uid} is tried again: {cause}");
            let _ = tokio::time::timeout(pause, host.volumes.plugins.changed()).await;
        }
    }
    (uid, if outcome.is_ok() { 0 } else { failures.saturating_add(1) })
}

async fn carry_out(
    host: &Host,
    uid: &str,
    Chore { volume, to_unpublish, mut to_release }: Chore,
) -> Result<(), String> {
    let (_turn, node, mut failure) = (host.volumes.turn(uid).await, &host.credential.node, None);
    for holding in &to_unpublish {
        if let Err(cause) = node::unpublish(host, holding).await {
            to_release.retain(|allocation| *allocation != holding.allocation);
            failure = Some(cause);
        }
    }
    // As it is now, since a node that has been cut off must not act on what it last heard.
    let Some(volume) = futures::future::OptionFuture::from(volume.as_deref().map(|it| read_again(host, it)))
        .await
        .transpose()?
        .flatten()
    else {
        return failure.map_or(Ok(()), Err);
    };
    let mut status = volume.status.clone();
    status.claims.iter_mut().filter(|it| to_release.contains(&it.uid)).for_each(|claim| claim.released = true);
    for call in calls_due(&volume, node) {
        failure = call.make(host, &volume, &mut status).await.err().or(failure);
    }
    if let Some(known) = unidentified(&volume, node) {
        match super::obtain::provide_folder(host, &volume, known).await {
            Ok(found) => status.folder = Some(found),
            Err(cause) => failure = Some(cause),
        }
    }
    if is_to_be_erased(&volume, node) {
        let erased = erase(host, &volume, &mut status).await;
        failure = erased.err().map(|cause| format!("cannot delete its data: {cause}")).or(failure);
    }
    status.failure = failure.as_ref().map(|cause| format!("node {node}: {cause}")).unwrap_or_default();
    if status != volume.status {
        let results = super::report(host, &volume, status).await?;
        failure = failure.or(results.into_iter().find(|it| !it.succeeded() && !it.is_outdated()).map(|it| it.message));
    }
    failure.map_or(Ok(()), Err)
}

/// Takes one step. A folder is reported as given up before it is removed, or a repeated removal would take it for lost.
async fn erase(host: &Host, volume: &Volume, status: &mut VolumeStatus) -> Result<(), String> {
    let Some(known) = volume.status.folder.as_ref().filter(|it| has_existed(it)) else {
        let folder = host.dir.host_volume(volume)?;
        blocking(move || remove_tree(&folder)).await.flatten().map_err(|error| error.to_string())?;
        status.phase = VolumePhase::Deleted;
        return Ok(());
    };
    let mut found = super::obtain::provide_folder(host, volume, known).await?;
    if found.state == FolderState::Missing {
        status.phase = VolumePhase::Deleted;
    } else {
        found.state = FolderState::Abandoned;
    }
    status.folder = Some(found);
    Ok(())
}

async fn read_again(host: &Host, volume: &Volume) -> Result<Option<Volume>, String> {
    let api = Api::<Volume>::namespaced(host.credential.client.kube(), &volume.namespace().unwrap_or_default());
    let listed = api.list(&ListParams::default().fields(&format!("metadata.name={}", volume.name_any()))).await;
    let listed = listed.map_err(|error| drover_client::Error::from(error).to_string())?;
    Ok(listed.into_iter().find(|found| found.metadata.uid == volume.metadata.uid))
}
