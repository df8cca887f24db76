//! Starts a server from its data folder, and runs its parts.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use drover_client::files::{self, FileError};
use drover_client::{Access, Client, JoinToken, ServerUrl, random_secret};
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;

use crate::auth::Identity;
use crate::calls::Calls;
use crate::cluster::Cluster;
use crate::error::ApiError;
use crate::heartbeats::Heartbeats;
use crate::http::{Api, router};
use crate::peers::{self, Peers};
use crate::seal::ClusterKey;
use crate::storage::{Stopped, Storage};
use crate::store::{Embedded, Etcd, FORMAT, Store, StoreError};
use crate::writer::Writer;

/// A whole fleet connects at once after a restart.
const BACKLOG: u32 = 4096;
/// For reading the whole store into the cache.
const LOAD_WITHIN: Duration = Duration::from_secs(120);

pub struct Config {
    pub data_dir: PathBuf,
    pub listen: SocketAddr,
    /// The URLs by which clients reach it. They go into its certificate, and the first into its kubeconfig.
    pub advertise: Vec<ServerUrl>,
    /// Empty for the embedded store.
    pub etcd: Vec<String>,
    /// Default: `cluster-key` in the data folder.
    pub key_file: Option<PathBuf>,
    pub node_timeout: Duration,
    /// Under which a node may set its own labels.
    pub node_label_prefixes: Vec<String>,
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
    _lock: File,
}

/// `server.json`: written once the folder belongs to a cluster.
#[derive(Serialize, Deserialize)]
struct Membership {
    format: u64,
    id: String,
    etcd: bool,
}

impl Server {
    pub async fn start(config: Config) -> Result<Self, StartError> {
        let dir = &config.data_dir;
        let lock = files::lock_data_dir(dir, "server")?;
        let listener = bind(config.listen).map_err(|error| StartError::Listen(config.listen, error))?;
        let address = listener.local_addr().map_err(|error| StartError::Listen(config.listen, error))?;

        let membership = Membership::read(&config)?;
        let store = open_store(&config, membership.is_some()).await?;
        let head = store.head().await?;
        let key_path = config.key_file.clone().unwrap_or_else(|| dir.join("cluster-key"));
        let storage = Storage::new(store.clone(), read_key(&key_path, head == 0 && config.key_file.is_none())?);

        let mut parts = JoinSet::new();
        let followed = storage.clone();
        parts.spawn(async move {
            match followed.follow().await {
                Stopped::Store(error) => error.into(),
                Stopped::OtherKey => StartError::Refused(format!(
                    "{} is not the key of the cluster in {}; copy cluster-key from the first server",
                    key_path.display(),
                    store.name()
                )),
            }
        });

        let id =
            membership.as_ref().map_or_else(|| uuid::Uuid::new_v4().simple().to_string(), |known| known.id.clone());
        let local_url = ServerUrl::from(local_address(address));
        let urls = peers::own_urls(address, &local_url, &config.advertise, &config.etcd);
        let api = Arc::new(Api {
            writer: Writer::new(storage.clone()),
            heartbeats: Heartbeats::new(&id, &urls, config.node_timeout),
            calls: Calls::default(),
            peers: Peers::default(),
            node_label_prefixes: config.node_label_prefixes.clone(),
            storage,
        });
        let cluster = tokio::select! {
            stopped = first_stop(&mut parts) => return Err(stopped),
            cluster = enter_cluster(&api, head) => cluster?,
        };

        let hosts = config.advertise.iter().chain([&local_url]).map(|url| url.host.clone());
        let certificate = |cause| StartError::Refused(format!("cannot make the server's certificate: {cause}"));
        let (tls, join_token) = (cluster.tls(hosts).map_err(certificate)?, cluster.join_token().map_err(certificate)?);
        api.peers.trust(join_token.authority_hash, cluster.administrator_token.clone());
        if membership.is_none() {
            Membership { format: FORMAT, id: id.clone(), etcd: !config.etcd.is_empty() }.write(dir)?;
        }
        let kubeconfig = write_credentials(dir, config.advertise.first().unwrap_or(&local_url), &cluster, &join_token)?;

        let [touched, tidied, rolled, published, served] = [(); 5].map(|()| api.clone());
        parts.spawn(async move { touched.storage.keep_in_touch().await });
        parts.spawn(async move { tidied.storage.tidy().await });
        parts.spawn(async move { rolled.heartbeats.keep_roll(&rolled.storage).await });
        parts.spawn(async move { published.heartbeats.keep_published(&published.writer).await });
        parts.spawn(async move { crate::listen::serve(listener, tls, router(served, None)).await });
        Ok(Self { id, address, local_url, kubeconfig, join_token, api, parts, _lock: lock })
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

async fn enter_cluster(api: &Api, head: u64) -> Result<Cluster, StartError> {
    let late = |_| StartError::Refused(format!("the store could not be read within {LOAD_WITHIN:?}"));
    tokio::time::timeout(LOAD_WITHIN, api.storage.cache.reach(head)).await.map_err(late)?;
    let cluster = Cluster::establish(&api.storage, &api.writer).await?;
    // Before it hears any agent, so that the controllers never judge a node without asking this server.
    api.heartbeats.publish(&api.writer, "").await?;
    Ok(cluster)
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

impl Membership {
    const FILE: &str = "server.json";

    fn read(config: &Config) -> Result<Option<Self>, StartError> {
        let path = config.data_dir.join(Self::FILE);
        let Some(json) = files::read_if_present(&path)? else { return Ok(None) };
        let refuse = |cause: String| Err(StartError::Refused(format!("{} {cause}", path.display())));
        let format = serde_json::from_slice::<serde_json::Value>(&json).ok().and_then(|file| file["format"].as_u64());
        if let Some(found) = format.filter(|found| *found > FORMAT) {
            return Err(StoreError::Newer { store: path.display().to_string(), found }.into());
        }
        match serde_json::from_slice::<Self>(&json) {
            Ok(known) if known.etcd != config.etcd.is_empty() => Ok(Some(known)),
            Ok(Self { etcd: true, .. }) => refuse("says that this server's cluster is on etcd; give --etcd".into()),
            Ok(_) => refuse("says that this server's cluster is in the embedded store; leave out --etcd".into()),
            Err(error) => refuse(format!("is damaged ({error}); remove it, and the server writes a new one")),
        }
    }

    fn write(&self, dir: &Path) -> Result<(), FileError> {
        files::write_durably(&dir.join(Self::FILE), &serde_json::to_vec(self).unwrap_or_default())
    }
}

async fn open_store(config: &Config, has_cluster: bool) -> Result<Arc<dyn Store>, StartError> {
    let store: Arc<dyn Store> = if config.etcd.is_empty() {
        Arc::new(Embedded::open(&config.data_dir.join("store.redb")).await?)
    } else {
        Arc::new(Etcd::connect(&config.etcd).await?)
    };
    if has_cluster && store.head().await? == 0 {
        let (store, dir) = (store.name(), config.data_dir.display());
        return Err(StartError::Refused(format!(
            "{store} is empty, but {dir} belongs to a cluster; bring its data back, or use a new data folder"
        )));
    }
    Ok(store)
}

fn read_key(path: &Path, may_create: bool) -> Result<ClusterKey, StartError> {
    let refuse = |cause: &str| StartError::Refused(format!("the cluster key {} {cause}", path.display()));
    let text = match files::read_if_present(path)? {
        Some(text) => drover_schemas::yaml::decode_text(&text).unwrap_or_default(),
        None if may_create => {
            let text = random_secret().map_err(files::failed("create", path))? + "\n";
            files::write_durably(path, text.as_bytes())?;
            text
        }
        None => return Err(refuse("is missing; copy cluster-key from the first server, or name it with --key-file")),
    };
    ClusterKey::parse(&text).ok_or_else(|| refuse("is not 64 hexadecimal digits"))
}

/// Returns the kubeconfig's path. It is written last, so whoever waits for it finds the other files too.
fn write_credentials(dir: &Path, url: &ServerUrl, cluster: &Cluster, join: &JoinToken) -> Result<PathBuf, StartError> {
    let Cluster { authority_certificate, administrator_token, .. } = cluster;
    let kubeconfig = Access::kubeconfig(url, authority_certificate, "admin", administrator_token);
    let kubeconfig = drover_schemas::yaml::to_string(&kubeconfig).map_err(ApiError::internal)?;
    for (name, content) in [
        ("ca.crt", authority_certificate.clone()),
        ("admin-token", format!("{administrator_token}\n")),
        ("join-token", format!("{join}\n")),
        ("kubeconfig", kubeconfig),
    ] {
        let path = dir.join(name);
        if std::fs::read(&path).ok().as_deref() != Some(content.as_bytes()) {
            files::write_atomically(&path, content.as_bytes())?;
        }
    }
    Ok(dir.join("kubeconfig"))
}
