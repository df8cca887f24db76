//! Starts a server from its data folder, and runs its parts.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use drover_client::WeakMap;
use drover_client::files::{self, FileError};
use drover_client::{Client, JoinToken, ServerUrl, random_secret};
use drover_schemas::forecast::Forecaster;
use drover_telemetry::Bundle;
use drover_telemetry::metrics::Page;
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::access::{Gate, Identity, collect_credentials};
use crate::audit::Audit;
use crate::calls::Calls;
use crate::certificates::Certificates;
use crate::cluster::Cluster;
use crate::credentials::{Credentials, KUBECONFIG};
use crate::data_dir::{Membership, key_path, open_store};
use crate::error::ApiError;
use crate::heartbeats::Heartbeats;
use crate::http::{Api, router};
use crate::peers::{self, Peers};
use crate::seal::Keyring;
use crate::storage::{Stopped, Storage};
use crate::store::{EtcdAccess, StoreError};
use crate::writer::Writer;

/// A whole fleet connects at once after a restart.
const BACKLOG: u32 = 4096;
/// For reading the whole store into the cache.
const LOAD_WITHIN: Duration = Duration::from_secs(120);
/// For the requests under way at a shutdown. It is longer than any of them waits for the store.
const FINISH_WITHIN: Duration = Duration::from_secs(8);

pub struct Config {
    pub data_dir: PathBuf,
    pub listen: SocketAddr,
    /// The URLs by which clients reach it. They go into its certificate, and the first into its kubeconfig.
    pub advertise: Vec<ServerUrl>,
    /// Further names and addresses for its certificate.
    pub tls_names: Vec<String>,
    /// The files of the operator's own certificate and of its key.
    pub own_certificate: Option<(PathBuf, PathBuf)>,
    pub certificate_lifetime: Duration,
    /// Without URLs, the embedded store is used.
    pub etcd: EtcdAccess,
    /// Default: `cluster-key` in the data folder.
    pub key_file: Option<PathBuf>,
    pub node_timeout: Duration,
    /// How long the credential of a Node that an operator has deleted is kept.
    pub gc_after: drover_schemas::Duration,
    /// Under which a node may set its own labels.
    pub node_label_prefixes: Vec<String>,
    /// These two are the controllers', which the server otherwise knows only as a client.
    pub forecaster: Forecaster,
    pub more_metrics: fn(&mut Page),
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("cannot listen on {0}")]
    Listen(SocketAddr, #[source] std::io::Error),
    #[error("{0}")]
    Refused(String),
}

impl From<ApiError> for StartError {
    fn from(error: ApiError) -> Self {
        Self::Refused(error.message)
    }
}

/// A running server. Dropping it stops it.
pub struct Server {
    /// Stays the same for one data folder.
    pub id: String,
    pub address: SocketAddr,
    /// How this machine reaches it.
    pub local_url: ServerUrl,
    pub kubeconfig: PathBuf,
    pub join_token: JoinToken,
    api: Arc<Api>,
    parts: JoinSet<StartError>,
    /// Every connection has ended.
    drained: CancellationToken,
    _lock: File,
}

impl Server {
    pub async fn start(config: Config) -> Result<Self, StartError> {
        let dir = &config.data_dir;
        let lock = files::lock_data_dir(dir, "server")?;
        let listener = bind(config.listen).map_err(|error| StartError::Listen(config.listen, error))?;
        let address = listener.local_addr().map_err(|error| StartError::Listen(config.listen, error))?;
        let local_url = ServerUrl::from(local_address(address));
        let credentials = credentials(&config, &local_url)?;

        let known = Membership::read(&config)?;
        let (is_new, mut parts) = (known.is_none(), JoinSet::new());
        let (storage, head) = open_storage(&config, !is_new, &mut parts).await?;
        let membership = known.unwrap_or_else(|| Membership::new(!config.etcd.urls.is_empty()));
        let urls = peers::own_urls(address, &local_url, &config.advertise, &config.etcd.urls);
        let api = Arc::new(Api {
            writer: Writer::new(storage.clone()),
            gate: Gate::new(storage.clone(), &random_secret().map_err(ApiError::internal)?),
            audit: Audit::start(dir.join("audit.log")).map_err(ApiError::internal)?,
            credentials,
            shares: WeakMap::default(),
            heartbeats: Heartbeats::new(&membership.id, &urls, config.node_timeout),
            calls: Calls::default(),
            peers: Peers::default(),
            node_label_prefixes: config.node_label_prefixes.clone(),
            forecaster: config.forecaster,
            more_metrics: config.more_metrics,
            stopping: CancellationToken::new(),
            storage,
        });
        Bundle::include("server", &api, Api::state);
        tokio::select! {
            stopped = first_stop(&mut parts) => return Err(stopped),
            entered = enter_cluster(&api, head) => entered?,
        }
        if is_new {
            membership.write(dir)?;
        }
        api.credentials.refresh(&api.gate).map_err(StartError::Refused)?;
        let tls = api.credentials.certificates.clone().tls().map_err(ApiError::internal)?;

        let drained = CancellationToken::new();
        let [touched, tidied, rolled, published, renewed, served] = [(); 6].map(|()| api.clone());
        parts.spawn(async move { touched.storage.keep_in_touch().await });
        parts.spawn(async move { tidied.storage.tidy().await });
        parts.spawn(async move { rolled.heartbeats.keep_roll(&rolled.storage).await });
        parts.spawn(async move { published.heartbeats.keep_published(&published.writer).await });
        parts.spawn(async move { renewed.credentials.keep_current(&renewed.gate).await });
        let (swept, gc_after) = (api.storage.clone(), config.gc_after);
        parts.spawn(async move { collect_credentials(&swept, gc_after).await });
        let (stopping, on_drained) = (api.stopping.clone(), drained.clone());
        parts.spawn(async move {
            crate::listen::serve(listener, tls, router(served, None), stopping).await;
            on_drained.cancel();
            std::future::pending().await
        });
        let (kubeconfig, join_token) = (dir.join(KUBECONFIG), api.gate.cluster()?.join_token());
        Ok(Self { id: membership.id, address, local_url, kubeconfig, join_token, api, parts, drained, _lock: lock })
    }

    /// Takes no more requests, ends the streams, and lets the other requests finish.
    pub async fn shut_down(self) {
        self.api.stopping.cancel();
        let _ = timeout(FINISH_WITHIN, self.drained.cancelled()).await;
        let _ = timeout(Duration::from_secs(1), self.api.audit.flush()).await;
    }

    /// The client of the controllers in this process.
    pub fn controllers_client(&self) -> Client {
        Client::local(router(self.api.clone(), Some(Identity::Controllers)))
    }

    /// Returns when the server can no longer serve.
    pub async fn failure(&mut self) -> StartError {
        first_stop(&mut self.parts).await
    }
}

async fn first_stop(parts: &mut JoinSet<StartError>) -> StartError {
    let stopped = parts.join_next().await.and_then(Result::ok);
    parts.abort_all();
    stopped.unwrap_or_else(|| StartError::Refused("a part of the server has stopped unexpectedly".into()))
}

fn credentials(config: &Config, local_url: &ServerUrl) -> Result<Credentials, StartError> {
    let hosts = config.advertise.iter().chain([local_url]).map(|url| url.host.clone()).chain(config.tls_names.clone());
    let certificates = Certificates::new(hosts, config.certificate_lifetime, config.own_certificate.clone());
    certificates.reload_own().map_err(StartError::Refused)?;
    Ok(Credentials {
        dir: config.data_dir.clone(),
        advertised_url: config.advertise.first().unwrap_or(local_url).clone(),
        local_url: local_url.clone(),
        certificates: certificates.into(),
        written: None.into(),
    })
}

/// Returns with the version that the cache has to reach, and with the part that feeds it started.
async fn open_storage(
    config: &Config,
    has_cluster: bool,
    parts: &mut JoinSet<StartError>,
) -> Result<(Arc<Storage>, u64), StartError> {
    let store = open_store(config, has_cluster).await?;
    let (head, path) = (store.head().await?, key_path(&config.data_dir, config.key_file.as_deref()));
    let keys = Keyring::read(&path, head == 0 && config.key_file.is_none()).map_err(StartError::Refused)?;
    // One that is named may be shared with a group on purpose.
    if config.key_file.is_none()
        && let Err(error) = files::make_private(&path)
    {
        tracing::warn!("{}", drover_client::chain(&error));
    }
    let storage = Storage::new(store.clone(), keys);
    let followed = storage.clone();
    parts.spawn(async move {
        match followed.follow().await {
            Stopped::Store(error) => error.into(),
            Stopped::OtherKey => StartError::Refused(format!(
                "{} is not the key of the cluster in {}; copy cluster-key from the first server, or from the one that last rotated it",
                path.display(),
                store.name()
            )),
        }
    });
    Ok((storage, head))
}

async fn enter_cluster(api: &Api, head: u64) -> Result<(), StartError> {
    let late = |_| StartError::Refused(format!("the store could not be read within {LOAD_WITHIN:?}"));
    timeout(LOAD_WITHIN, api.storage.cache.reach(head)).await.map_err(late)?;
    let enter = async {
        Cluster::establish(&api.writer).await?;
        // Before it hears any agent, so that the controllers never judge a node without asking this server.
        api.heartbeats.publish(&api.writer, "").await
    };
    match enter.await {
        Err(error) if error.is_of_full_store() && api.gate.cluster().is_ok() => tracing::warn!("{error}"),
        other => other?,
    }
    Ok(())
}

fn bind(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

fn local_address(mut address: SocketAddr) -> SocketAddr {
    match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    address
}
