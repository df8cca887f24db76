//! `drover volume`: release, accept-empty and delete.

use anyhow::{Result, bail};
use drover_client::Client;
use drover_schemas::{
    Allocation, AllocationPhase, AttachmentState, FolderState, Kind, Volume, VolumeClaim, VolumeFolder, VolumePhase,
};
use futures::TryStreamExt;
use http::Method;
use kube::runtime::watcher::Event;
use serde_json::{Value, json};

use crate::args::VolumeCommand;
use crate::connect::Target;
use crate::objects::{Scope, checked_name, typed};

pub(crate) async fn run(target: &Target, command: VolumeCommand) -> Result<()> {
    let (VolumeCommand::Release { volume, .. }
    | VolumeCommand::AcceptEmpty { volume }
    | VolumeCommand::Delete { volume }) = &command;
    checked_name(volume)?;
    let client = target.connect()?;
    let scope = Scope::one(Kind::of::<Volume>(), client.namespace(), volume).resolve_to_change(&client).await?;
    match command {
        VolumeCommand::Release { node, force, .. } => {
            past_conflicts(|| release(&client, &scope, node.as_deref(), force)).await
        }
        VolumeCommand::AcceptEmpty { .. } => past_conflicts(|| accept_empty(&client, &scope)).await,
        VolumeCommand::Delete { .. } => delete(&client, &scope).await,
    }
}

async fn past_conflicts<F: Future<Output = Result<()>>>(change: impl Fn() -> F) -> Result<()> {
    loop {
        match change().await {
            Err(error) if error.downcast_ref().is_some_and(|it: &drover_client::Error| it.code() == Some(409)) => {}
            other => return other,
        }
    }
}

async fn accept_empty(client: &Client, scope: &Scope) -> Result<()> {
    let mut volume: Volume = client.get(&scope.path()).await?;
    if !matches!(volume.status.folder_state(), Some(FolderState::Missing | FolderState::Abandoned)) {
        bail!("{} is not a host volume whose folder has been found missing", scope.title());
    }
    volume.status.folder = Some(VolumeFolder { state: FolderState::Abandoned, id: String::new() });
    client.call::<Value>(Method::PUT, &format!("{}/status", scope.path()), &volume).await?;
    say!("{} may start empty on node {}", scope.title(), volume.status.node_name)?;
    for claim in &volume.status.claims {
        // Accepting needs no right to read allocations.
        if claimant(client, claim).await.ok().flatten().is_some_and(|it| it.status.phase == AllocationPhase::Running) {
            let restart =
                drover_schemas::why::command(client.namespace(), format!("restart alloc/{}", claim.allocation));
            say!("{} has the lost folder until it restarts: {restart}", claim.allocation)?;
        }
    }
    Ok(())
}

async fn claimant(client: &Client, claim: &VolumeClaim) -> Result<Option<Allocation>> {
    match client
        .get::<Allocation>(&Scope::one(Kind::of::<Allocation>(), client.namespace(), &claim.allocation).path())
        .await
    {
        Err(error) if error.code() == Some(404) => Ok(None),
        found => Ok(Some(found?).filter(|it| it.metadata.uid.as_ref() == Some(&claim.uid))),
    }
}

async fn is_live(client: &Client, claim: &VolumeClaim) -> Result<bool> {
    Ok(claimant(client, claim).await?.is_some_and(|it| !it.status.phase.is_final()))
}

async fn release(client: &Client, scope: &Scope, node: Option<&str>, force: bool) -> Result<()> {
    let mut volume: Volume = client.get(&scope.path()).await?;
    let (mut released, mut kept) = (Vec::new(), Vec::new());
    for claim in volume.status.claims.iter_mut().filter(|claim| node.is_none_or(|node| node == claim.node)) {
        claim.released |= !is_live(client, claim).await?;
        if claim.released { &mut released } else { &mut kept }.push(claim.clone());
    }
    match (released.is_empty(), kept.first()) {
        (true, None) => {
            bail!("{} has no claim{}", scope.title(), node.map(|node| format!(" on node {node}")).unwrap_or_default())
        }
        (true, Some(VolumeClaim { allocation, node, .. })) => {
            bail!(
                "{allocation} on node {node} has not ended and is not lost; stop it, or wait until its node is given up"
            )
        }
        (false, _) => {}
    }
    let is_left = |node: &str| released.iter().any(|it| it.node == node) && kept.iter().all(|it| it.node != node);
    for attachment in volume.status.attachments.iter_mut().filter(|it| force && is_left(&it.node)) {
        attachment.state = AttachmentState::Detached;
    }
    client.call::<Value>(Method::PUT, &format!("{}/status", scope.path()), &volume).await?;
    released.iter().try_for_each(|it| say!("{} released from {} on node {}", scope.title(), it.allocation, it.node))
}

async fn delete(client: &Client, scope: &Scope) -> Result<()> {
    let Volume { metadata, mut status, .. } = client.get(&scope.path()).await?;
    for claim in status.claims.iter().filter(|claim| !claim.released) {
        if is_live(client, claim).await? {
            bail!("{} is in use by {}; stop or delete its job first", scope.title(), claim.allocation);
        }
    }
    // First, so that its last state is not missed.
    let mut events = scope.watch(client);
    while !matches!(events.try_next().await?, Some(Event::InitDone) | None) {}
    let (path, options) =
        (format!("{}?deleteData=true", scope.path()), json!({"preconditions": {"uid": metadata.uid}}));
    client.call::<Value>(Method::DELETE, &path, &options).await?;
    let (mut is_listed, mut said) = (true, String::new());
    loop {
        match events.try_next().await? {
            Some(Event::Init) => is_listed = false,
            Some(Event::InitDone) if is_listed => {}
            Some(Event::InitApply(latest) | Event::Apply(latest)) if latest.metadata.uid == metadata.uid => {
                status = typed::<Volume>(&latest)?.status;
                let wait = if status.failure.is_empty() { &status.message } else { &status.failure };
                if !wait.is_empty() && *wait != said {
                    note!("{}", drover_schemas::printable(wait));
                }
                (is_listed, said) = (true, wait.clone());
            }
            _ => break,
        }
    }
    let data = match status.phase {
        VolumePhase::Deleted if status.folder_state() == Some(FolderState::Missing) => format!(
            "; its data was not deleted, since its folder is missing on node {}, as when a disk is not mounted",
            status.node_name
        ),
        VolumePhase::Deleted => ", with its data".into(),
        _ if status.node_name.is_empty() => "; it was never in use, so no data was touched".into(),
        _ => format!("; its node {} is gone, and still has the data", status.node_name),
    };
    say!("{} deleted{data}", scope.title())
}
