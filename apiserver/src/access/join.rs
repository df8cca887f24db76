//! Nodes' credentials. An agent makes up its secret, and the store keeps the hash under the node's name.

use drover_schemas::protocol::Join;
use drover_schemas::{Kind, Node, names, secret_hash};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::removal::Removal;
use crate::error::ApiError;
use crate::storage::Storage;

pub(super) const NODE_ID: &str = "node";
const SHORTEST_SECRET: usize = 32;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Credential {
    pub identity: Value,
    /// Empty after a reset.
    pub hash: String,
    /// The hash that the last reset took away. That secret may have leaked, so it cannot join again.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub revoked: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub removal: Option<Removal>,
}

pub(super) fn record(node: &str) -> String {
    format!("credentials/{NODE_ID}.{node}")
}

pub(super) fn is_secret_of(storage: &Storage, node: &str, secret: &str) -> bool {
    storage.private::<Credential>(&record(node)).is_some_and(|(_, known)| known.hash == secret_hash(secret))
}

/// Gives an agent the credential of a node. A name stays with its first agent until the Node is deleted or reset.
pub(crate) async fn join(storage: &Storage, Join { name, secret }: &Join) -> Result<(), ApiError> {
    names::node_name(name).map_err(ApiError::bad_request)?;
    if secret.len() < SHORTEST_SECRET || !secret.chars().all(|c| c.is_ascii_alphanumeric()) {
        return Err(ApiError::bad_request(format!("a secret needs at least {SHORTEST_SECRET} letters and digits")));
    }
    let (nodes, hash) = (Kind::of::<Node>(), secret_hash(secret));
    update(storage, name, |known| {
        if known.hash == hash {
            Ok(None)
        } else if !known.hash.is_empty() && storage.cache.get(nodes, "", name).is_some() {
            let cure = format!("choose another --name, or if that agent is gone, run: drover node reset {name}");
            Err(ApiError::conflict(nodes, name, format!("belongs to another agent; {cure}")))
        } else if known.revoked == hash {
            Err(ApiError::secret_revoked())
        } else {
            Ok(Some(Credential { hash: hash.clone(), removal: None, ..known }))
        }
    })
    .await
}

/// Revokes a node's credential, and leaves its name to the next agent that joins with it.
pub(crate) async fn reset(storage: &Storage, name: &str) -> Result<(), ApiError> {
    let nodes = Kind::of::<Node>();
    update(storage, name, |known| match known.hash.is_empty() {
        true => storage.cache.get(nodes, "", name).map(|_| None).ok_or_else(|| ApiError::not_found(nodes, name)),
        false => Ok(Some(Credential { hash: String::new(), revoked: known.hash, ..known })),
    })
    .await
}

pub(super) async fn update(
    storage: &Storage,
    node: &str,
    decide: impl Fn(Credential) -> Result<Option<Credential>, ApiError>,
) -> Result<(), ApiError> {
    let record = record(node);
    let unknown = || Credential { identity: json!({"node": node}), ..Credential::default() };
    let attempts = async {
        loop {
            storage.catch_up().await?;
            let (version, known) = storage.private::<Credential>(&record).unzip();
            let Some(credential) = decide(known.unwrap_or_else(unknown))? else { return Ok(()) };
            if storage.swap_private(&record, version, &credential).await? {
                return Ok(());
            }
        }
    };
    storage.in_time(attempts).await
}
