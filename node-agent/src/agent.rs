//! Starts an agent from its data folder, and ends it with or without its tasks.

use std::collections::BTreeMap;
use std::fs::File;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use drover_client::files::{self, FileError};
use drover_client::{JoinToken, ServerUrl};
use drover_schemas::{Driver, HostVolume};
use futures::future::join_all;
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;

use crate::addresses::Addresses;
use crate::artifacts::{ArtifactLimits, Artifacts};
use crate::credential::Credential;
use crate::driver::{Docker, Drivers, Permissions, Processes, Spawner};
use crate::fingerprint::Overrides;
use crate::health::Health;
use crate::housekeeping::{self, Retention};
use crate::identity::{self, Identity};
use crate::network::{NetworkSettings, Networks};
use crate::reporter::Reporter;
use crate::runner::{Host, Mode, Pressure, Published};
use crate::session::Session;
use crate::state::DataDir;
use crate::sync::Allocations;
use crate::volumes::{self, Volumes};
use crate::{cores, dns, environment, fingerprint};

/// How long an exiting agent waits for the server.
const FAREWELL_WITHIN: Duration = Duration::from_secs(2);

pub struct Config {
    pub data_dir: PathBuf,
    pub servers: Vec<ServerUrl>,
    pub token: JoinToken,
    /// Default: the name that the data folder has joined with, or else the host's.
    pub name: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub overrides: Overrides,
    pub drivers: Vec<Driver>,
    pub permissions: Permissions,
    pub retention: Retention,
    pub artifacts: ArtifactLimits,
    pub host_volumes: BTreeMap<String, HostVolume>,
    pub networks: NetworkSettings,
    /// By name. Each is a path, or several that are joined by `+`.
    pub devices: BTreeMap<String, Vec<String>>,
    /// Where to serve DNS, if anywhere.
    pub dns: Vec<SocketAddr>,
    /// Files and folders that isolated tasks must not see, besides the data folder.
    pub hidden: Vec<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Client(#[from] drover_client::Error),
    #[error("{0}")]
    Refused(String),
}

/// A running agent. However it ends, its tasks go on, unless [`Agent::halt`] has stopped them.
pub struct Agent {
    session: Arc<Session>,
    host: Arc<Host>,
    spawner: Arc<Spawner>,
    heartbeats: AbortHandle,
    _parts: JoinSet<()>,
    _lock: File,
}

impl Agent {
    /// The server need not be up.
    pub async fn start(config: Config) -> Result<Self, StartError> {
        let lock = files::lock_data_dir(&config.data_dir, "agent")?;
        let dir = config.data_dir.canonicalize().map_err(files::failed("find", &config.data_dir))?;
        if dir.to_str().is_none() {
            return Err(StartError::Refused(format!("the path of the data folder {} is not UTF-8", dir.display())));
        }
        let dir = DataDir(dir);
        let identity = Identity::establish(&dir, config.name.as_deref(), &config.token)?;
        let mut restored = dir.restore();

        identity::note_servers(&dir, &config.servers);
        let credential = Credential::new(dir.0.clone(), identity.clone(), &config.servers, config.token.token.clone())?;
        let client = credential.client.clone();
        let (reporter, reporting) = Reporter::new(client.clone());
        let spawner = Arc::new(Spawner::new(dir.0.clone()));
        let mut found = fingerprint::take(&config.overrides, &identity.name, &dir.0).await;
        // After the cgroups, since on v2 the agent may have to leave its own, with all that it has started.
        spawner.warm_up().await;
        let hidden = config.hidden.iter().chain([&dir.0]).flat_map(|path| path.canonicalize()).collect();
        let raw_exec = Processes {
            isolated: false,
            hidden,
            cgroups: Arc::new(found.cgroups),
            spawner: spawner.clone(),
            boot: found.boot.clone(),
            node: identity.fingerprint(),
        };
        let docker = Docker::new(
            dir.images(),
            identity.fingerprint(),
            found.boot.clone(),
            config.permissions,
            config.dns.clone(),
            spawner.clone(),
        );
        let (drivers, disk) = (Drivers::new(raw_exec, docker, config.drivers), Arc::new(dir.clone()));
        let (inherited, mode) = (environment::inherited(), watch::Sender::new(Mode::Working));
        found.profile.status.host_volumes = present(config.host_volumes, &mut found.profile.complaints).await;
        volumes::record_declared(&dir, &found.profile.status.host_volumes).await;
        found.profile.status.devices = present_devices(config.devices, &mut found.profile.complaints).await;
        let host = Arc::new(Host {
            credential,
            dir,
            disk,
            drivers,
            boot: found.boot,
            inherited,
            reporter,
            mode,
            addresses: Addresses::of(&found.profile.status.host),
            sources: Default::default(),
            artifacts: Artifacts::new(config.artifacts),
            volumes: Volumes::new(found.profile.status.host_volumes.clone()),
            networks: Networks::new(config.networks, config.dns.clone()),
            cores: Default::default(),
            devices: found.profile.status.devices.values().flatten().cloned().collect(),
            complaints: Default::default(),
            contact: Default::default(),
            pressure: Pressure::new(found.gauge),
        });

        found.profile.complaints.append(&mut restored.complaints);
        let allocations = Allocations::restore(host.clone(), restored);
        let health = Health::first_look(host.clone(), found.profile, config.retention).await;
        let (first_labels, ready, profile) = (config.labels, watch::Sender::new(false), health.profile());
        let housekeeping = housekeeping::keep(host.clone(), allocations.clone(), config.retention, profile.clone());
        let is_leaving = false.into();
        let session =
            Arc::new(Session { client, first_labels, profile, allocations, host: host.clone(), ready, is_leaving });

        drover_telemetry::Bundle::include("agent", &session, crate::insight::state);
        let mut parts = JoinSet::new();
        parts.spawn(reporting);
        parts.spawn(health.keep());
        parts.spawn(housekeeping);
        parts.spawn(cores::keep(host.clone(), session.allocations.clone()));
        parts.spawn(volumes::keep(host.clone(), session.allocations.clone()));
        parts.spawn(crate::network::keep_firewall(host.clone()));
        parts.spawn(crate::network::sweep(host.clone(), session.allocations.clone()));
        if !config.dns.is_empty() {
            parts.spawn(dns::serve(host.clone(), config.dns));
        }
        let heartbeats = parts.spawn(session.clone().keep());
        parts.spawn(session.clone().follow_allocations());
        Ok(Self { session, host, spawner, heartbeats, _parts: parts, _lock: lock })
    }

    pub fn name(&self) -> &str {
        &self.host.credential.node
    }

    /// Waits until the node has joined and is ready.
    pub async fn ready(&self) {
        let _ = self.session.ready.subscribe().wait_for(|ready| *ready).await;
    }

    /// Has the node drained, and waits for that. The drain is lifted when an agent next starts on it.
    pub async fn drain(&self, deadline: drover_schemas::Duration) -> Result<(), String> {
        crate::shutdown::drain(&self.session, deadline).await
    }

    /// Tells the server that the agent is about to exit. Its tasks keep running.
    pub async fn leave(&self) {
        self.heartbeats.abort();
        if !matches!(timeout(FAREWELL_WITHIN, self.session.leave()).await, Ok(Ok(()))) {
            tracing::debug!("the server could not be told that this agent exits");
        }
    }

    /// Leaves, and stops every task. Once `impatient` completes, what is left is killed.
    pub async fn halt(&self, impatient: impl Future<Output = ()>) {
        self.leave().await;
        self.host.mode.send_replace(Mode::Halting);
        let all_ended = || self.all(|published| published.status.phase.is_final());
        tokio::select! {
            () = all_ended() => {}
            () = impatient => {
                self.host.mode.send_replace(Mode::Killing);
                all_ended().await;
            }
        }
        let _ = timeout(FAREWELL_WITHIN, self.all(|published| published.is_reported)).await;
        let _ = timeout(FAREWELL_WITHIN, self.spawner.close()).await;
    }

    async fn all(&self, test: fn(&Published) -> bool) {
        let waits = self.session.allocations.all_published().into_values().map(|mut published| async move {
            let _ = published.wait_for(test).await;
        });
        join_all(waits).await;
    }
}

/// One whose folder is missing is not offered, since a disk that failed to mount would look like an empty volume.
async fn present(declared: BTreeMap<String, HostVolume>, complaints: &mut Vec<String>) -> BTreeMap<String, HostVolume> {
    let mut present = BTreeMap::new();
    for (name, volume) in declared {
        match look_at(vec![volume.path.clone()]).await {
            Ok(()) => drop(present.insert(name, volume)),
            Err(cause) => complaints.push(format!("the host volume {name} is not offered ({}: {cause})", volume.path)),
        }
    }
    present
}

async fn present_devices(
    declared: BTreeMap<String, Vec<String>>,
    complaints: &mut Vec<String>,
) -> BTreeMap<String, Vec<String>> {
    let mut present: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for (name, device) in declared.iter().flat_map(|(name, all)| all.iter().map(move |device| (name, device))) {
        match look_at(device.split('+').map(String::from).collect()).await {
            Ok(()) => present.entry(name.clone()).or_default().push(device.clone()),
            Err(cause) => complaints.push(format!("a device {name} is not offered ({device}: {cause})")),
        }
    }
    present
}

async fn look_at(paths: Vec<String>) -> Result<(), String> {
    let look = move || paths.iter().try_for_each(|path| std::fs::metadata(path).map(drop));
    fingerprint::probe(move || look().map_err(|error| error.to_string())).await
}
