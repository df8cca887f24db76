//! What a server's data folder holds, and which store it belongs with.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use drover_client::files::{self, FileError};
use serde::{Deserialize, Serialize};

use crate::server::{Config, StartError};
use crate::store::{Embedded, Etcd, FORMAT, Store, StoreError};

pub(crate) fn store_path(dir: &Path) -> PathBuf {
    dir.join("store.redb")
}

pub(crate) fn key_path(dir: &Path, named: Option<&Path>) -> PathBuf {
    named.map_or_else(|| dir.join("cluster-key"), Path::to_owned)
}

/// `server.json`: written once the folder belongs to a cluster.
#[derive(Serialize, Deserialize)]
pub(crate) struct Membership {
    format: u64,
    pub id: String,
    etcd: bool,
}

impl Membership {
    const FILE: &str = "server.json";

    pub fn new(etcd: bool) -> Self {
        Self { format: FORMAT, id: uuid::Uuid::new_v4().simple().to_string(), etcd }
    }

    pub fn read(config: &Config) -> Result<Option<Self>, StartError> {
        let path = config.data_dir.join(Self::FILE);
        let Some(json) = files::read_if_present(&path)? else { return Ok(None) };
        let refuse = |cause: String| Err(StartError::Refused(format!("{} {cause}", path.display())));
        let format = serde_json::from_slice::<serde_json::Value>(&json).ok().and_then(|file| file["format"].as_u64());
        if let Some(found) = format.filter(|found| *found > FORMAT) {
            return Err(StoreError::Newer { store: path.display().to_string(), found }.into());
        }
        match serde_json::from_slice::<Self>(&json) {
            Ok(known) if known.etcd != config.etcd.urls.is_empty() => Ok(Some(known)),
            Ok(Self { etcd: true, .. }) => refuse("says that this server's cluster is on etcd; give --etcd".into()),
            Ok(_) => refuse("says that this server's cluster is in the embedded store; leave out --etcd".into()),
            Err(error) => refuse(format!("is damaged ({error}); remove it, and the server writes a new one")),
        }
    }

    pub fn write(&self, dir: &Path) -> Result<(), FileError> {
        files::write_durably(&dir.join(Self::FILE), &serde_json::to_vec(self).unwrap_or_default())
    }
}

pub(crate) async fn open_store(config: &Config, has_cluster: bool) -> Result<Arc<dyn Store>, StartError> {
    let store: Arc<dyn Store> = if config.etcd.urls.is_empty() {
        Arc::new(Embedded::open(&store_path(&config.data_dir)).await?)
    } else {
        Arc::new(Etcd::open(&config.etcd).await?)
    };
    if has_cluster && store.head().await? == 0 {
        let (store, dir) = (store.name(), config.data_dir.display());
        return Err(StartError::Refused(format!(
            "{store} is empty, but {dir} belongs to a cluster; bring its data back, restore a snapshot, or use a new data folder"
        )));
    }
    Ok(store)
}
