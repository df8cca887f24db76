//! Volumes on a node. The controllers decide who has one, in its status, and the agent does what follows from that.
//!
//! A runner `obtain`s its allocation's volumes before a launch. All else is a `chore`, which is found by comparing the
//! Volumes with what runs here, and so needs neither the allocation's record nor its runner. Every step can be repeated.
//!
//! ```text
//! volumes/NAMESPACE/NAME/                         a host volume that was made on demand
//! declared/NAME.json                              which folder a declared volume was
//! csi/sockets/ID/csi.sock                         one task's plugin
//! csi/held/VOLUME.ALLOCATION.json                 what it takes to unpublish, stored before publishing
//! csi/mounts/PLUGIN/VOLUME/staging
//! csi/mounts/PLUGIN/VOLUME/ALLOCATION/mount       nothing here is ever removed recursively
//! ```

mod chores;
mod controller;
mod host;
mod lookout;
mod messages;
mod node;
mod obtain;
mod plugins;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use drover_client::{WeakMap, files};
use drover_schemas::protocol::{Verb, Write, WriteResult};
use drover_schemas::{Allocation, FolderState, HostVolume, Secret, Volume, VolumeFolder, VolumeStatus, short_hash};
use kube::runtime::watcher::Config;
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, watch};

pub(crate) use self::chores::await_consumers;
use self::messages::Pairs;
pub(crate) use self::obtain::{await_seizure, mount_for, obtain_all};
pub(crate) use self::plugins::Plugins;
use crate::runner::Host;
use crate::state::{DataDir, blocking};
use crate::sync::Allocations;
use crate::{fingerprint, mirror, mounts, sources};

/// Held while the folder of a plugin's mounts is shared, or ceases to be.
static SHARING: Mutex<()> = Mutex::new(());

/// By namespace and name.
type View = BTreeMap<(String, String), Arc<Volume>>;

#[derive(Default)]
pub(crate) struct Volumes {
    declared: BTreeMap<String, HostVolume>,
    pub plugins: Plugins,
    /// Most nodes never have a volume, and so watch none.
    is_needed: watch::Sender<bool>,
    /// `None` until the server has been heard.
    view: watch::Sender<Option<View>>,
    /// By the uid of a volume, since a plugin takes one call about it at a time.
    turns: WeakMap<tokio::sync::Mutex<()>>,
    /// Says that an allocation has ended.
    endings: tokio::sync::Notify,
    /// Each volume of a plugin that this node has yet to give up, by the plugin's id. `None` until that is known.
    winding_down: watch::Sender<Option<Vec<String>>>,
}

impl Volumes {
    pub fn new(declared: BTreeMap<String, HostVolume>) -> Self {
        Self { declared, ..Self::default() }
    }

    /// For each turn of a runner whose group has volumes or plugins.
    pub fn attend(&self) {
        self.is_needed.send_if_modified(|is_needed| !std::mem::replace(is_needed, true));
        self.endings.notify_one();
    }

    async fn turn(&self, uid: &str) -> OwnedMutexGuard<()> {
        self.turns.of(uid).lock_owned().await
    }
}

/// Records which folder each declared volume is. A task that is adopted obtains nothing, so its volume would stay unknown.
pub(crate) async fn record_declared(dir: &DataDir, declared: &BTreeMap<String, HostVolume>) {
    for (name, volume) in declared {
        let (path, record) = (volume.path.clone(), dir.declared_volume(name));
        if let Err(cause) = fingerprint::probe(move || host::check_declared(&path, &record)).await {
            tracing::warn!("the host volume {name}: {cause}");
        }
    }
}

pub(crate) async fn keep(host: Arc<Host>, allocations: Arc<Allocations>) {
    let dir = host.dir.clone();
    if !blocking(move || dir.host_volumes().exists() || dir.csi().exists()).await.unwrap_or(false) {
        let _ = host.volumes.is_needed.subscribe().wait_for(|is_needed| *is_needed).await;
    }
    // So that the next agent follows them too, even if it has forgotten this allocation.
    let folder = host.dir.host_volumes();
    let _ = blocking(move || files::create_private_dir(&folder)).await;
    tokio::join!(follow(&host), chores::keep_doing(&host, &allocations), lookout::keep(&host));
}

async fn follow(host: &Host) {
    let key = |volume: &Volume| (volume.namespace().unwrap_or_default(), volume.name_any());
    mirror::keep((Api::all(host.credential.client.kube()), Config::default()), &host.volumes.view, key, Arc::new).await;
}

/// A folder in any other state would be made by looking for it.
fn has_existed(folder: &VolumeFolder) -> bool {
    matches!(folder.state, FolderState::Present | FolderState::Missing)
}

/// The folder that the controllers take to have existed on this node, unless its volume is being deleted.
fn recorded<'a>(volume: &'a Volume, node: &str) -> Option<&'a VolumeFolder> {
    let is_here = volume.status.node_name == node && volume.metadata.deletion_timestamp.is_none();
    volume.status.folder.as_ref().filter(|it| is_here && has_existed(it))
}

/// The write holds only if the Volume is still as it is given.
async fn report(host: &Host, volume: &Volume, status: VolumeStatus) -> Result<Vec<WriteResult>, String> {
    let write = Write::to(volume, Verb::SetStatus, status).if_version(volume.resource_version().unwrap_or_default());
    host.credential.client.report_all(&[write]).await.map_err(|error| error.to_string())
}

async fn credentials(host: &Host, volume: &Volume) -> Result<Pairs, String> {
    let Some(name) = &volume.spec.secret_name else { return Ok(Pairs::new()) };
    let path = format!("/api/v1/namespaces/{}/secrets/{name}", volume.namespace().unwrap_or_default());
    let secret = host.credential.client.get::<Secret>(&path).await;
    secret.map(sources::texts_of).map_err(|error| format!("its credentials: {error}"))
}

impl DataDir {
    fn host_volumes(&self) -> PathBuf {
        self.0.join("volumes")
    }

    fn host_volume(&self, volume: &Volume) -> Result<PathBuf, String> {
        let (namespace, name) = (volume.namespace().unwrap_or_default(), volume.name_any());
        [&namespace, &name].into_iter().try_for_each(|part| drover_schemas::names::long_name(part))?;
        Ok(self.host_volumes().join(namespace).join(name))
    }

    fn declared_volume(&self, name: &str) -> PathBuf {
        self.0.join("declared").join(format!("{name}.json"))
    }

    fn csi(&self) -> PathBuf {
        self.0.join("csi")
    }

    /// Short, since a process has to bind a socket in it by its whole path.
    pub(crate) fn plugin_socket(&self, uid: &str, task: &str) -> PathBuf {
        self.csi().join("sockets").join(&short_hash(&(uid, task))[..10])
    }

    fn plugin_mounts(&self, plugin: &str) -> PathBuf {
        self.csi().join("mounts").join(plugin)
    }
}

/// Removes what the plugins of an allocation that has ended were given. It blocks.
pub(crate) fn dismiss_plugins(host: &Host, allocation: &Allocation) {
    let uid = allocation.uid().unwrap_or_default();
    for task in allocation.spec.group.tasks.iter().filter(|task| task.csi_plugin.is_some()) {
        let _ = std::fs::remove_dir_all(host.dir.plugin_socket(&uid, &task.name));
    }
    // Any other plugin may be a container that has one of these, even if it has yet to answer.
    let _alone = SHARING.lock();
    if host.dir.csi().join("sockets").read_dir().is_ok_and(|mut left| left.next().is_none()) {
        host.dir
            .plugin_mounts("")
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .for_each(|it| mounts::unmount(&it.path()));
    }
}
