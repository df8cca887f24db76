//! What an allocation's network has joined. Every function blocks.
//!
//! It is stored with the allocation's runs, and once more beside the machine's leases. That copy lasts as long as the
//! leases and the firewall's rules do, so they can be taken back when the first is damaged or lost.

use std::io;
use std::path::{Path, PathBuf};

use drover_client::chain;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::cni::Attachment;
use crate::state::file;

/// The agents of one machine share it. A boot clears it.
const COPIES: &str = "/run/drover/networks";

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Record {
    pub boot: String,
    pub is_complete: bool,
    pub attachments: Vec<Attachment>,
}

#[derive(Serialize, Deserialize)]
struct Spare {
    /// The fingerprint of the node that it belongs to.
    node: String,
    record: Record,
}

pub(super) fn path(runs: &Path) -> PathBuf {
    runs.join("network.json")
}

/// The folder of an allocation's runs is named after its uid.
fn copy_path(runs: &Path) -> PathBuf {
    Path::new(COPIES).join(runs.file_name().unwrap_or_default())
}

/// It fails only if the agent has run out of something, which says nothing about the file.
fn sound<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    Ok(file::unless_starved(file::read::<T>(path))?.ok().flatten())
}

pub(super) fn read(runs: &Path) -> io::Result<Option<Record>> {
    match sound(&path(runs))? {
        None => Ok(sound::<Spare>(&copy_path(runs))?.map(|copy| copy.record)),
        found => Ok(found),
    }
}

pub(super) fn write(runs: &Path, node: &str, record: &Record) -> Result<(), String> {
    write_copy(runs, node, record)?;
    file::write_durably(&path(runs), record).map_err(|error| chain(&error))
}

pub(super) fn write_copy(runs: &Path, node: &str, record: &Record) -> Result<(), String> {
    std::fs::create_dir_all(COPIES).map_err(|error| format!("cannot create {COPIES}: {error}"))?;
    let copy = Spare { node: node.into(), record: record.clone() };
    file::write_atomically(&copy_path(runs), &copy).map_err(|error| chain(&error))
}

/// If so, the network was built in this boot and still has its address.
pub(super) fn has_copy(runs: &Path) -> bool {
    copy_path(runs).exists()
}

pub(super) fn remove(runs: &Path) {
    [copy_path(runs), path(runs)].iter().for_each(|path| drop(std::fs::remove_file(path)));
}

/// The uids of the allocations that have a network on this machine, whichever agent has built it.
pub(super) fn copied() -> Vec<String> {
    let entries = std::fs::read_dir(COPIES).into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    names.filter(|name| crate::state::is_safe_uid(name)).collect()
}

pub(super) fn belongs_to(runs: &Path, node: &str) -> bool {
    sound::<Spare>(&copy_path(runs)).is_ok_and(|copy| copy.is_some_and(|copy| copy.node == node))
}
