//! Who is asking. A token is `ID.SECRET`, and the store keeps the secret's hash under the id.

use drover_schemas::protocol::Join;
use drover_schemas::{Kind, Node, names};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::error::ApiError;
use crate::storage::Storage;

const SHORTEST_SECRET: usize = 32;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Identity {
    Administrator,
    /// The controllers in this process. No token has this identity.
    #[serde(skip)]
    Controllers,
    /// The bearer of the join token.
    Joiner,
    Node(String),
}

#[derive(Serialize, Deserialize)]
struct Credential {
    identity: Identity,
    hash: String,
}

/// The name of a token's record, and the hash of its secret.
fn split(token: &str) -> Option<(String, String)> {
    let (id, secret) = token.rsplit_once('.')?;
    Some((format!("credentials/{id}"), hex::encode(digest(&SHA256, secret.as_bytes()))))
}

pub(crate) async fn authenticate(storage: &Storage, authorization: Option<&str>) -> Result<Identity, ApiError> {
    let bearer = authorization.and_then(|header| header.split_once(' '));
    let (_, token) = bearer
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .ok_or_else(|| ApiError::unauthorized("send a token in the header Authorization: Bearer TOKEN"))?;
    let invalid = || ApiError::unauthorized("the token is not valid in this cluster");
    let (record, hash) = split(token.trim()).ok_or_else(invalid)?;
    let find = || storage.private::<Credential>(&record).filter(|(_, known)| known.hash == hash);
    if find().is_none() {
        // Another server may have issued it a moment ago.
        storage.catch_up().await?;
    }
    find().map(|(_, known)| known.identity).ok_or_else(invalid)
}

/// Makes `token` valid, unless its id already has a secret.
pub(crate) async fn issue(storage: &Storage, token: &str, identity: Identity) -> Result<(), ApiError> {
    let (record, hash) = split(token).ok_or_else(|| ApiError::internal("a token needs an id"))?;
    if storage.cache.private(&record).is_none() {
        storage.swap_private(&record, None, &Credential { identity, hash }).await?;
    }
    Ok(())
}

/// Gives an agent the credential of a node. A name stays with its first agent for as long as the Node exists.
pub(crate) async fn join(storage: &Storage, join: &Join) -> Result<(), ApiError> {
    names::node_name(&join.name).map_err(ApiError::bad_request)?;
    let strong = join.secret.len() >= SHORTEST_SECRET && join.secret.chars().all(|c| c.is_ascii_alphanumeric());
    let weak = || ApiError::bad_request(format!("a secret needs at least {SHORTEST_SECRET} letters and digits"));
    let (record, hash) = split(&join.token()).filter(|_| strong).ok_or_else(weak)?;
    let credential = Credential { identity: Identity::Node(join.name.clone()), hash };
    let nodes = Kind::of::<Node>();
    let attempts = async {
        loop {
            storage.catch_up().await?;
            let known = storage.private::<Credential>(&record);
            if known.as_ref().is_some_and(|(_, known)| known.hash == credential.hash) {
                return Ok(());
            }
            if known.is_some() && storage.cache.get(nodes, "", &join.name).is_some() {
                let cure =
                    format!("choose another --name, or stop that agent and run: drover delete node {}", join.name);
                return Err(ApiError::conflict(nodes, &join.name, format!("belongs to another agent; {cure}")));
            }
            if storage.swap_private(&record, known.map(|(version, _)| version), &credential).await? {
                return Ok(());
            }
        }
    };
    storage.in_time(attempts).await
}
