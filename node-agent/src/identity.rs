//! Which node of which cluster this data folder is. Nothing can rebuild it, so it is kept twice.

use drover_client::{JoinToken, files, random_secret};
use drover_schemas::protocol::Join;
use serde::{Deserialize, Serialize};

use crate::StartError;
use crate::state::DataDir;
use crate::state::file::{self, Unreadable};

const COPIES: [&str; 2] = ["identity.json", "identity.copy.json"];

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

    pub fn join(&self) -> Join {
        Join { name: self.name.clone(), secret: self.secret.clone() }
    }
}

/// The host's name, made into a valid one.
fn host_name() -> String {
    let host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().to_lowercase();
    let valid = |name: &String| drover_schemas::names::node_name(name).is_ok();
    let first_label = host.split('.').next().unwrap_or_default().chars().take(63);
    let plain: String = first_label.map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
    [host, plain.trim_matches('-').to_owned()].into_iter().find(valid).unwrap_or_else(|| "node".into())
}
