//! What only someone on a server's own host can ask for: a new cluster key, authority or administrator's token.

use std::time::{Duration, Instant};

use axum::response::Response;
use drover_schemas::protocol::{KEYS_ANNOTATION, PEER_URLS_ANNOTATION};

use super::{Api, success};
use crate::cluster::Cluster;
use crate::error::ApiError;
use crate::peers::Announcement;

/// Servers announce their keys when they renew their Leases.
const ANNOUNCED_WITHIN: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Rotation {
    Key,
    Authority,
    AdminToken,
}

impl Rotation {
    pub const ALL: [(&str, Self); 3] =
        [("key", Self::Key), ("authority", Self::Authority), ("admin-token", Self::AdminToken)];

    pub fn name(self) -> &'static str {
        Self::ALL.into_iter().find(|(_, what)| *what == self).map_or("", |(name, _)| name)
    }
}

pub(super) async fn rotate(api: &Api, what: Rotation) -> Result<Response, ApiError> {
    match what {
        Rotation::Key => rotate_key(api).await?,
        Rotation::Authority => Cluster::rotate_authority(&api.storage).await?,
        Rotation::AdminToken => Cluster::replace_administrator_token(&api.writer).await?,
    }
    api.credentials.refresh(&api.gate).map_err(ApiError::internal)?;
    Ok(success())
}

/// Adds a key to the file unless one there is waiting, and takes it into use once every running server has it.
async fn rotate_key(api: &Api) -> Result<(), ApiError> {
    let (storage, keys) = (&api.storage, &api.storage.keys);
    storage.catch_up().await?;
    let text = keys.reload().map_err(ApiError::not_yet)?;
    let is_new = keys.newest() == storage.key_in_use();
    if is_new {
        let by_hand = |cause| format!("{cause}; add a line of 64 random hexadecimal digits to it, and run this again");
        keys.add_after(&text).map_err(|cause| ApiError::not_yet(by_hand(cause)))?;
    }
    let (id, give_up_at) = (keys.newest(), Instant::now() + ANNOUNCED_WITHIN);
    loop {
        let lacks_it = |server: &Announcement| {
            server.name() != api.heartbeats.lease_name && !server.says(KEYS_ANNOTATION).contains(&hex::encode(id))
        };
        let lacking = Announcement::live(&storage.cache).filter(lacks_it);
        let lacking: Vec<String> = lacking.map(|server| server.says(PEER_URLS_ANNOTATION).to_owned()).collect();
        if lacking.is_empty() {
            return storage.adopt_key(id).await;
        }
        if Instant::now() >= give_up_at {
            return Err(ApiError::not_yet(format!(
                "the new key is not in use yet; copy {} over the key file of each other server ({}), and run this again",
                keys.path.display(),
                lacking.join("; ")
            )));
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
