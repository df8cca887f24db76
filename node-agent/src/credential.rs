//! The node's way to its cluster. Its secret changes when the node is reset, and its trust when the authority does.

use std::path::PathBuf;
use std::sync::{Arc, Weak};

use drover_client::{Client, Error, ServerUrl, Trust, chain};
use drover_schemas::protocol::{JOIN_PATH, SECRET_REVOKED};
use http::Method;
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use tokio::sync::{Semaphore, watch};

use crate::identity::{Authorities, Identity};
use crate::state::blocking;

/// A server takes 1,024 streams on a connection. The rest of the first one's are for heartbeats, reports, logs and exec.
const WATCHES_PER_CONNECTION: usize = 500;
/// Thousands of watches that began together, as after a lost connection, would miss their deadlines in each other's way
/// again and again.
const STARTING_AT_ONCE: usize = 32;

pub(crate) struct Credential {
    pub node: String,
    pub client: Client,
    /// On the connection of `client`. Each watch that is there holds it.
    first_for_watches: Arc<Client>,
    /// Each has a connection of its own, which closes with its last watch.
    further_for_watches: Mutex<Vec<Weak<Client>>>,
    watch_starts: Arc<Semaphore>,
    servers: Vec<ServerUrl>,
    join_token: String,
    dir: PathBuf,
    identity: Mutex<Identity>,
    pub authorities: watch::Sender<Authorities>,
}

impl Credential {
    pub fn new(dir: PathBuf, identity: Identity, servers: &[ServerUrl], join_token: String) -> Result<Self, Error> {
        let authorities = Authorities::read(&dir, &identity);
        let client = Client::new(authorities.access(servers.into(), identity.join().token()))?;
        let (node, authorities) = (identity.name.clone(), watch::Sender::new(authorities));
        let watch_starts = Arc::new(Semaphore::new(STARTING_AT_ONCE));
        Ok(Self {
            node,
            first_for_watches: client.in_turns(watch_starts.clone()).into(),
            further_for_watches: Mutex::default(),
            watch_starts,
            client,
            servers: servers.into(),
            join_token,
            dir,
            identity: identity.into(),
            authorities,
        })
    }

    /// A client whose connection has room for one more watch, for as long as it is held.
    pub fn client_for_watch(&self) -> Arc<Client> {
        let mut further = self.further_for_watches.lock();
        further.retain(|client| client.strong_count() > 0);
        let mut all = [self.first_for_watches.clone()].into_iter().chain(further.iter().filter_map(Weak::upgrade));
        if let Some(client) = all.find(|client| Arc::strong_count(client) <= WATCHES_PER_CONNECTION) {
            return client;
        }
        let access = self.authorities.borrow().access(self.servers.clone(), self.identity.lock().join().token());
        // The first client was made from the same, so this does not fail.
        let Ok(client) = Client::new(access) else { return self.first_for_watches.clone() };
        let client = Arc::new(client.in_turns(self.watch_starts.clone()));
        further.push(Arc::downgrade(&client));
        client
    }

    /// After the identity or the authorities have changed, so that a client that is made meanwhile has the new ones.
    fn update_further_clients(&self, update: impl Fn(&Client) -> Result<(), Error>) -> Result<(), Error> {
        self.further_for_watches.lock().iter().filter_map(Weak::upgrade).try_for_each(|client| update(&client))
    }

    pub fn path(&self, rest: &str) -> String {
        format!("/apis/drover.dev/v1/nodes/{}{rest}", self.node)
    }

    pub async fn join(&self) -> Result<(), Error> {
        let (identity, dir) = (self.identity.lock().clone(), self.dir.clone());
        match self.offer(&identity).await {
            Err(Error::Refused(status)) if status.reason == SECRET_REVOKED => {
                let renewed = blocking(move || identity.renewed(&dir).map_err(|error| chain(&error))).await;
                let renewed = renewed.map_err(|error| error.to_string()).flatten().map_err(Error::Malformed)?;
                self.client.set_token(&renewed.join().token())?;
                self.identity.lock().clone_from(&renewed);
                self.update_further_clients(|client| client.set_token(&renewed.join().token()))?;
                self.offer(&renewed).await
            }
            other => other,
        }
    }

    async fn offer(&self, identity: &Identity) -> Result<(), Error> {
        // Its connection closes with it. Those of a whole fleet would use up the share of the join token.
        let joiner = Client::new(self.authorities.borrow().access(self.servers.clone(), self.join_token.clone()))?;
        match joiner.call::<IgnoredAny>(Method::POST, JOIN_PATH, &identity.join()).await {
            Err(Error::Refused(mut status)) if status.code == 401 => {
                status.message = format!(
                    "node {} has no valid credential, and cannot join: {}; start its agent with a token from: \
                     drover token create NAME --join",
                    self.node, status.message
                );
                Err(Error::Refused(status))
            }
            other => other.map(drop),
        }
    }

    /// Trusts the authority that a trusted server has named, and from now on no earlier one.
    pub fn learn(&self, hash: &str) -> Result<(), Error> {
        let hash = hex::decode(hash).ok().and_then(|bytes| bytes.try_into().ok());
        let hash =
            hash.ok_or_else(|| Error::Malformed("the server names an authority by something else than a hash".into()))?;
        self.client.set_trust(Trust::Pinned(hash))?;
        self.authorities.send_modify(|known| known.0.push(hash));
        self.update_further_clients(|client| client.set_trust(Trust::Pinned(hash)))?;
        tracing::info!("the cluster has a new certificate authority");
        let (known, dir) = (self.authorities.borrow().clone(), self.dir.clone());
        // Off the heartbeats' path, since a disk can hang.
        tokio::spawn(blocking(move || known.write(&dir).unwrap_or_else(|error| tracing::warn!("{}", chain(&error)))));
        Ok(())
    }
}
