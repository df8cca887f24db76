//! Which node of which cluster this data folder is. Nothing can rebuild it, so it is kept twice.

use std::path::Path;

use drover_client::{Access, JoinToken, ServerUrl, Trust, files, random_secret};
use drover_schemas::names::DEFAULT_NAMESPACE;
use drover_schemas::protocol::Join;
use serde::{Deserialize, Serialize};

use crate::StartError;
use crate::state::DataDir;
use crate::state::file::{self, Unreadable};

const COPIES: [&str; 2] = ["identity.json", "identity.copy.json"];
/// The URLs that the agent was last started with.
const SERVERS: &str = "servers.json";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Identity {
    pub name: String,
    secret: String,
    pub authority_hash: [u8; 32],
}

impl Identity {
    /// Loads the identity, or makes one. It is on disk before any server hears of it.
    pub fn establish(dir: &DataDir, name: Option<&str>, token: &JoinToken) -> Result<Self, StartError> {
        let mut copies = Vec::new();
        for path in COPIES.map(|name| dir.0.join(name)) {
            let copy = match file::read::<Self>(&path) {
                Ok(copy) => copy,
                Err(Unreadable::Damaged(cause)) => {
                    dir.set_aside(&path, &cause);
                    None
                }
                Err(newer) => {
                    return Err(StartError::Refused(format!("{}: {newer}; use a newer release", path.display())));
                }
            };
            copies.push((path, copy));
        }
        let stored = copies.iter().find_map(|(_, copy)| copy.clone());
        let wanted = |stored: &Self| {
            stored.authority_hash == token.authority_hash && name.is_none_or(|name| name == stored.name)
        };
        let identity = match stored {
            Some(stored) if wanted(&stored) => stored,
            // As another node it would find none of these allocations on the server, and stop them all.
            Some(stored) if !dir.uids().is_empty() => {
                let other = if stored.authority_hash == token.authority_hash { "" } else { " in another cluster" };
                let (dir, name) = (dir.0.display(), stored.name);
                return Err(StartError::Refused(format!(
                    "{dir} holds the allocations of node {name}{other}; start it as that node, or use a new data folder"
                )));
            }
            _ => Self {
                // As another node it would stop the tasks that it has.
                name: dir.recorded_node().or(name.map(String::from)).unwrap_or_else(host_name),
                secret: random_secret().map_err(files::failed("create", &copies[0].0))?,
                authority_hash: token.authority_hash,
            },
        };
        let is_stored = |copy: &Option<Self>| copy.as_ref() == Some(&identity);
        let outcomes = copies
            .iter()
            .map(|(path, copy)| if is_stored(copy) { Ok(()) } else { file::write_durably(path, &identity) });
        outcomes.reduce(Result::or).transpose()?;
        Ok(identity)
    }

    /// Tells this node apart from any other on the same machine, and gives nothing away.
    pub fn fingerprint(&self) -> String {
        drover_schemas::short_hash(&(self.authority_hash, &self.name))
    }

    pub fn access(&self, servers: Vec<ServerUrl>, token: String) -> Access {
        Access { servers, trust: Trust::Pinned(self.authority_hash), token, namespace: DEFAULT_NAMESPACE.into() }
    }

    pub fn join(&self) -> Join {
        Join { name: self.name.clone(), secret: self.secret.clone() }
    }
}

/// Leaves word for [`node_access`]. The agent does not need it, so a failure is only logged.
pub(crate) fn note_servers(dir: &DataDir, servers: &[ServerUrl]) {
    let urls: Vec<String> = servers.iter().map(ToString::to_string).collect();
    if let Err(error) = file::write_atomically(&dir.0.join(SERVERS), &urls) {
        tracing::warn!("{}", drover_client::chain(&error));
    }
}

/// The name of the node whose agent has this data folder, and the way to its cluster with the node's own credential.
pub fn node_access(data_dir: &Path) -> Result<(String, Access), String> {
    fn read<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T, String> {
        let content = file::read(path).map_err(|cause| format!("{}: {cause}", path.display()))?;
        content.ok_or_else(|| format!("{} is missing; no agent has been started with this data folder", path.display()))
    }
    let [first, second] = COPIES.map(|name| read::<Identity>(&data_dir.join(name)));
    let identity = second.or(first)?;
    let servers =
        read::<Vec<String>>(&data_dir.join(SERVERS))?.iter().map(|url| url.parse()).collect::<Result<_, _>>()?;
    Ok((identity.name.clone(), identity.access(servers, identity.join().token())))
}

/// The host's name, made into a valid one.
fn host_name() -> String {
    let host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().to_lowercase();
    let valid = |name: &String| drover_schemas::names::node_name(name).is_ok();
    let first_label = host.split('.').next().unwrap_or_default().chars().take(63);
    let plain: String = first_label.map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
    [host, plain.trim_matches('-').to_owned()].into_iter().find(valid).unwrap_or_else(|| "node".into())
}
