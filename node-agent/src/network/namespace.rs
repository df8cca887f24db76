//! Builds and dismantles the network namespace of one allocation. Both block, and both can be repeated after a crash.
//!
//! In the folder of the allocation's runs, `netns` is a mount that keeps the namespace, and `network.json` says what it
//! has joined. That record is written before any plugin is called, so that whatever one has done can be undone.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use drover_client::chain;
use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::statfs::{NSFS_MAGIC, statfs};
use serde::{Deserialize, Serialize};

use super::cni::Attachment;
use super::firewall;
use crate::mounts;
use crate::state::file;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    boot: String,
    is_complete: bool,
    attachments: Vec<Attachment>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Standing {
    pub address: Option<IpAddr>,
    /// The address for which the firewall needs rules.
    pub forwarded: Option<Ipv4Addr>,
    pub reaches_host: bool,
}

pub(super) struct Wanted {
    pub boot: String,
    /// The namespace of the container that the group's containers join, if it has any.
    pub anchor: Option<PathBuf>,
    /// Whether another task runs in the present namespace.
    pub is_in_use: bool,
}

pub(crate) enum Setback {
    /// The tasks that run are in a network that no other can join any more.
    Split,
    Failed(String),
}

impl From<String> for Setback {
    fn from(cause: String) -> Self {
        Self::Failed(cause)
    }
}

pub(super) fn path(runs: &Path) -> PathBuf {
    runs.join("netns")
}

fn record_path(runs: &Path) -> PathBuf {
    runs.join("network.json")
}

/// It is there once the allocation is over.
fn closing_path(runs: &Path) -> PathBuf {
    runs.join("network.closed")
}

/// A boot leaves only the file on which it was mounted.
fn is_kept(runs: &Path) -> Result<bool, String> {
    match statfs(&path(runs)) {
        Err(Errno::ENOENT) => Ok(false),
        found => found.map(|it| it.filesystem_type() == NSFS_MAGIC).map_err(|error| error.to_string()),
    }
}

fn record(runs: &Path) -> Option<Record> {
    file::read(&record_path(runs)).ok().flatten()
}

/// A caller may have been abandoned, and still be at work.
fn lock(runs: &Path) -> Result<File, String> {
    let locked = File::open(runs).and_then(|folder| folder.lock().map(|()| folder));
    locked.map_err(|error| format!("cannot lock {}: {error}", runs.display()))
}

/// `None` unless the network stands. Without its record, one that is there may well be in use.
pub(super) fn standing(runs: &Path, boot: &str) -> Result<Option<Standing>, String> {
    let record = record(runs);
    let stands = record.as_ref().is_none_or(|it| it.is_complete && it.boot == boot) && is_kept(runs)?;
    let mut addresses = record.iter().flat_map(|it| &it.attachments).filter_map(Attachment::address);
    let forwarded = record.iter().flat_map(|it| &it.attachments).find_map(Attachment::forwarded);
    let reaches_host = !record.iter().flat_map(|it| &it.attachments).any(Attachment::hides_host);
    Ok(stands.then(|| Standing { address: addresses.find(|address| !address.is_loopback()), forwarded, reaches_host }))
}

/// Gives a network that stands the rules that the firewall lacks for it.
pub(super) fn open_firewall(runs: &Path, uid: &str, boot: &str) -> Result<(), String> {
    if !record_path(runs).exists() {
        return Ok(());
    }
    let _lock = lock(runs)?;
    let standing = standing(runs, boot)?.filter(|_| !closing_path(runs).exists());
    standing.and_then(|it| it.forwarded).map_or(Ok(()), |address| firewall::open(uid, address))
}

pub(super) fn build(
    runs: &Path,
    Wanted { boot, anchor, is_in_use }: Wanted,
    attachments: impl FnOnce() -> Result<Vec<Attachment>, String>,
) -> Result<(), Setback> {
    let (_lock, namespace) = (lock(runs)?, path(runs));
    let identity = |path: &Path| path.metadata().map(|it| (it.dev(), it.ino())).ok();
    match standing(runs, &boot)? {
        _ if closing_path(runs).exists() => return Err(Setback::Failed("the allocation is over".into())),
        Some(_) if anchor.as_deref().is_none_or(|anchor| identity(anchor) == identity(&namespace)) => return Ok(()),
        Some(_) if is_in_use => return Err(Setback::Split),
        _ => undo(runs)?,
    }
    let mut record = Record { boot, is_complete: false, attachments: attachments()? };
    let save = |record: &Record| file::write_durably(&record_path(runs), record).map_err(|error| chain(&error));
    save(&record)?;
    keep_namespace(anchor, &namespace).map_err(|error| format!("cannot keep a network namespace: {error}"))?;
    record.attachments.iter_mut().try_for_each(|attachment| attachment.add(&namespace))?;
    Ok(save(&Record { is_complete: true, ..record })?)
}

fn keep_namespace(existing: Option<PathBuf>, at: &Path) -> std::io::Result<()> {
    let fresh = || {
        unshare(CloneFlags::CLONE_NEWNET)?;
        mounts::pin("/proc/thread-self/ns/net".as_ref(), at)
    };
    match existing {
        Some(existing) => mounts::pin(&existing, at),
        // On a thread that then ends, since it cannot be used for anything else.
        None => std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, fresh)?;
            thread.join().unwrap_or_else(|_| Err(std::io::Error::other("its thread has failed")))
        }),
    }
}

/// For good: a build that was abandoned, and has yet to begin, then does nothing.
pub(super) fn close(runs: &Path) -> Result<(), String> {
    let _lock = lock(runs)?;
    let _ = File::create(closing_path(runs));
    undo(runs)
}

/// It costs one look at a file for an allocation that has no network.
pub(crate) fn dismantle(runs: &Path) -> Result<(), String> {
    if record_path(runs).exists() { lock(runs).and_then(|_lock| undo(runs)) } else { Ok(()) }
}

fn undo(runs: &Path) -> Result<(), String> {
    let namespace = path(runs);
    let present = is_kept(runs)?.then_some(&*namespace);
    record(runs).iter().flat_map(|it| it.attachments.iter().rev()).try_for_each(|attachment| {
        attachment.forwarded().map_or(Ok(()), |address| firewall::close(&attachment.container, address))?;
        attachment.delete(present)
    })?;
    mounts::detach(&namespace);
    [namespace, record_path(runs)].iter().for_each(|path| drop(std::fs::remove_file(path)));
    Ok(())
}
