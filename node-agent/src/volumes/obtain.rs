//! Gets an allocation its volumes, and says what it waits for meanwhile.

use std::path::{Path, PathBuf};

use drover_client::{chain, files, retry_delay};
use drover_schemas::{
    Allocation, AttachmentState, Driver, FolderState, Task, Volume, VolumeClaim, VolumeFolder, VolumePhase,
    VolumeRequest, VolumeStatus, VolumeType,
};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::host::{self, make_open};
use super::plugins::SOCKET;
use super::{View, node};
use crate::driver::{Bind, RunSpec, SetupStep};
use crate::folder::Folder;
use crate::lifecycle::Failure;
use crate::mounts;
use crate::runner::Host;
use crate::state::{blocking, file};

const LONGEST_SOCKET_PATH: usize = 107;

/// With it a task can restart while neither the server nor the plugin answers.
#[derive(Clone, Serialize, Deserialize)]
struct Obtained {
    boot: String,
    path: PathBuf,
    is_mount: bool,
    /// It is the agent's own, whatever Volume has come to have its name.
    is_declared: bool,
    /// The id of the folder, which may be removed or unmounted between two runs.
    #[serde(default)]
    id: Option<String>,
}

impl Obtained {
    /// It blocks.
    fn holds(&self, boot: &str) -> bool {
        let is_same = host::id_of(&self.path).is_ok_and(|id| self.id.as_ref().is_none_or(|known| *known == id));
        self.boot == boot && is_same && (!self.is_mount || mounts::is_mount(&self.path))
    }
}

fn note_of(host: &Host, allocation: &Allocation, request: &VolumeRequest) -> PathBuf {
    host.dir.runs(&allocation.uid().unwrap_or_default()).join(format!("{}.volume", request.name))
}

pub(crate) async fn obtain_all(host: &Host, allocation: &Allocation, say: &(dyn Fn(SetupStep) + Sync)) {
    for request in &allocation.spec.group.volumes {
        obtain(host, allocation, request, say).await;
    }
}

/// Adds to a launch its volumes, and what a plugin needs.
pub(crate) async fn mount_for(
    host: &Host,
    allocation: &Allocation,
    spec: &mut RunSpec,
    say: &(dyn Fn(SetupStep) + Sync),
) -> Result<(), String> {
    for mount in spec.task.volume_mounts.clone() {
        let request = allocation.spec.group.volumes.iter().find(|request| request.name == mount.volume);
        let request = request.ok_or_else(|| format!("the group has no volume {:?}", mount.volume))?;
        let source = obtain(host, allocation, request, say).await;
        if spec.task.driver == Driver::RawExec {
            let task_dir = spec.work_dir.clone();
            let linked = blocking(move || Folder::open(&task_dir)?.link(&mount.destination, &source)).await.flatten();
            linked.map_err(|error| format!("cannot link the volume {}: {error}", request.name))?;
        } else {
            let read_only = mount.read_only || request.read_only;
            spec.binds.push(Bind { source, target: mount.destination.into(), read_only, is_shared: false });
        }
    }
    equip_plugin(host, allocation, spec).await.map_err(|cause| format!("cannot set up its plugin: {cause}"))
}

/// A container has the folder of its mounts at the same path as the host, so no path of a call needs translating.
async fn equip_plugin(host: &Host, allocation: &Allocation, spec: &mut RunSpec) -> Result<(), String> {
    let Task { name, driver, csi_plugin: Some(plugin), .. } = &spec.task else { return Ok(()) };
    let (socket, stage) =
        (host.dir.plugin_socket(&allocation.uid().unwrap_or_default(), name), host.dir.plugin_mounts(&plugin.id));
    let shared = (*driver == Driver::Docker && plugin.mounts()).then_some(stage);
    let seen =
        if *driver == Driver::RawExec { socket.join(SOCKET) } else { Path::new(plugin.mount_dir()).join(SOCKET) };
    if seen.as_os_str().len() > LONGEST_SOCKET_PATH {
        return Err(format!("{} is too long for a socket", seen.display()));
    }
    spec.env.entry("CSI_ENDPOINT".into()).or_insert_with(|| format!("unix://{}", seen.display()));
    if *driver != Driver::RawExec {
        spec.binds.push(Bind {
            source: socket.clone(),
            target: plugin.mount_dir().into(),
            read_only: false,
            is_shared: false,
        });
    }
    spec.binds.extend(shared.iter().map(|it| Bind {
        source: it.clone(),
        target: it.clone(),
        read_only: false,
        is_shared: true,
    }));
    let make = move || {
        make_open(&socket)?;
        let Some(shared) = shared else { return Ok(()) };
        files::create_private_dir(&shared).map_err(|error| chain(&error))?;
        let _alone = super::SHARING.lock();
        mounts::share(&shared).map_err(|error| format!("cannot share {}: {error}", shared.display()))
    };
    blocking(make).await.map_err(|error| error.to_string())?
}

fn volume_of<'a>(
    view: &'a View,
    allocation: &Allocation,
    request: &VolumeRequest,
) -> Option<&'a std::sync::Arc<Volume>> {
    view.get(&(allocation.namespace().unwrap_or_default(), request.source_of(allocation.spec.index)))
}

async fn obtain(
    host: &Host,
    allocation: &Allocation,
    request: &VolumeRequest,
    say: &(dyn Fn(SetupStep) + Sync),
) -> PathBuf {
    let note = note_of(host, allocation, request);
    let (path, boot) = (note.clone(), host.boot.clone());
    let holds = move |it: &Obtained| it.holds(&boot);
    if let Ok(Some(obtained)) = blocking(move || file::read(&path).ok().flatten().filter(holds)).await {
        return obtained.path;
    }
    let source = request.source_of(allocation.spec.index);
    let say = |reason: &str, cause: &str| say(SetupStep::new(reason, format!("volume {source}: {cause}")));
    let (mut view, mut failures) = (host.volumes.view.subscribe(), 0);
    let (path, is_declared) = loop {
        let volume = view.borrow_and_update().as_ref().map(|view| volume_of(view, allocation, request).cloned());
        let is_declared = matches!(volume, Some(None));
        let outcome = match volume {
            None => Err("waiting for the server".into()),
            Some(None) => declared(host, request, &source).await,
            Some(Some(volume)) => {
                // A failure stays in view while it is tried again.
                claimed(host, allocation, &volume, || {
                    (failures == 0).then(|| say("MountingVolume", "its plugin is mounting it"))
                })
                .await
                .inspect_err(|_| {
                    failures += u32::from(awaited(&volume, allocation).is_none());
                })
            }
        };
        match outcome {
            Ok(path) => break (path, is_declared),
            Err(cause) => say("AwaitingVolume", &cause),
        }
        let _ = timeout(2 * retry_delay(failures + 2), view.changed()).await;
    };
    let (obtained, boot) = (path.clone(), host.boot.clone());
    let keep = move || {
        let (is_mount, id) = (mounts::is_mount(&obtained), host::id_of(&obtained).ok());
        file::write_atomically(&note, &Obtained { boot, is_mount, path: obtained, is_declared, id })
    };
    let _ = blocking(keep).await;
    path
}

async fn declared(host: &Host, request: &VolumeRequest, name: &str) -> Result<PathBuf, String> {
    let declared = host.volumes.declared.get(name).filter(|_| request.kind == VolumeType::Host);
    let declared = declared
        .filter(|it| request.read_only || !it.read_only)
        .ok_or("there is none of this name that it may have")?;
    let (path, record) = (declared.path.clone(), host.dir.declared_volume(name));
    // Allocations that start together would write one record.
    let _turn = host.volumes.turn(name).await;
    let check = move || {
        let real = std::fs::canonicalize(&path).map_err(|error| format!("{path}: {error}"))?;
        host::check_declared(&path, &record).map(|()| real)
    };
    blocking(check).await.map_err(|error| error.to_string())?
}

async fn claimed(
    host: &Host,
    allocation: &Allocation,
    volume: &Volume,
    begin: impl FnOnce() -> Option<()>,
) -> Result<PathBuf, String> {
    awaited(volume, allocation).map_or(Ok(()), Err)?;
    let _turn = host.volumes.turn(&volume.uid().unwrap_or_default()).await;
    if let Some(claim) = claim_of(volume, allocation).filter(|_| volume.spec.kind == VolumeType::Csi) {
        begin();
        return node::publish(host, volume, claim).await;
    }
    let path = host.dir.host_volume(volume)?;
    // The controllers record the folder as soon as they have seen the Volume, unless they are of an earlier release.
    let found = provide_folder(host, volume, &volume.status.folder.clone().unwrap_or_default()).await?;
    // The server has to know of the folder before a task writes to it.
    if volume.status.folder.as_ref().is_some_and(|known| *known != found) {
        let status = VolumeStatus { folder: Some(found.clone()), ..volume.status.clone() };
        if let Some(refusal) = super::report(host, volume, status).await?.into_iter().find(|it| !it.succeeded()) {
            return Err(format!("recording its folder: {}", refusal.message));
        }
    }
    if found.state == FolderState::Missing {
        let accept = format!("to start with an empty one: drover volume accept-empty {}", volume.name_any());
        return Err(format!("its data is not in {}; mount or restore it, or {accept}", path.display()));
    }
    Ok(path)
}

pub(super) async fn provide_folder(host: &Host, volume: &Volume, known: &VolumeFolder) -> Result<VolumeFolder, String> {
    let (path, known) = (host.dir.host_volume(volume)?, known.clone());
    blocking(move || host::provide(&path, &known)).await.map_err(|error| error.to_string())?
}

fn claim_of<'a>(volume: &'a Volume, allocation: &Allocation) -> Option<&'a VolumeClaim> {
    volume.status.claims.iter().find(|claim| Some(&claim.uid) == allocation.metadata.uid.as_ref())
}

/// Another's claim that cannot go on beside this allocation's use.
fn rival<'a>(volume: &'a Volume, allocation: &Allocation) -> Option<&'a VolumeClaim> {
    let Allocation { metadata, spec, .. } = allocation;
    let request = spec.group.volumes.iter().find(|it| it.source_of(spec.index) == volume.name_any())?;
    let is_allowed = |it: &VolumeClaim| {
        volume.spec.access_mode.allows((&spec.node_name, !request.read_only), (&it.node, !it.read_only))
    };
    volume.status.claims.iter().find(|it| Some(&it.uid) != metadata.uid.as_ref() && !is_allowed(it))
}

/// What has to happen before this node may mount it.
fn awaited(volume: &Volume, allocation: &Allocation) -> Option<String> {
    let (status, node) = (&volume.status, &allocation.spec.node_name);
    let is_attached =
        !status.attaches || status.attachment(node).is_some_and(|it| it.state == AttachmentState::Attached);
    let wait = match claim_of(volume, allocation) {
        Some(claim) if claim.released => "an operator has released its claim".into(),
        Some(_) if is_attached => return None,
        Some(_) => "waiting for it to be attached".into(),
        None if status.phase != VolumePhase::Ready => "it is not ready".into(),
        None if let Some(rival) = rival(volume, allocation) => {
            format!("{} on node {} has it", rival.allocation, rival.node)
        }
        None if !status.node_name.is_empty() && status.node_name != *node => {
            format!("it is on node {}", status.node_name)
        }
        None => "waiting for its claim".into(),
    };
    let causes = [&wait, &status.message, &status.failure].map(String::as_str);
    Some(causes.into_iter().filter(|cause| !cause.is_empty()).collect::<Vec<_>>().join("; "))
}

/// Returns once a volume that the allocation has obtained is no longer its own. A claim that is merely missing, as after
/// a restore, is granted again.
pub(crate) async fn await_seizure(host: &Host, allocation: &Allocation) -> Failure {
    let is_seized = |volume: &Volume| {
        claim_of(volume, allocation).map_or_else(|| rival(volume, allocation).is_some(), |it| it.released)
    };
    let mut view = host.volumes.view.subscribe();
    loop {
        let seized = view.borrow_and_update().as_ref().and_then(|view| {
            let is_declared = |request| {
                file::read::<Obtained>(&note_of(host, allocation, request))
                    .ok()
                    .flatten()
                    .is_some_and(|it| it.is_declared)
            };
            allocation.spec.group.volumes.iter().find_map(|request| {
                volume_of(view, allocation, request)
                    .filter(|it| is_seized(it) && !is_declared(request))
                    .map(|it| it.name_any())
            })
        });
        if let Some(name) = seized {
            return Failure::new("VolumeReleased", format!("its claim on the volume {name} has been taken from it"));
        }
        let _ = view.changed().await;
    }
}
