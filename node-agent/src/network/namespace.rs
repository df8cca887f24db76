//! Builds and dismantles the network namespace of one allocation. Both block, and both can be repeated after a crash.
//!
//! In the folder of the allocation's runs, `netns` is a mount that keeps the namespace, and `network.json` says what it
//! has joined. That record is written before any plugin is called, so that whatever one has done can be undone.

use std::fs::File;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use drover_client::chain;
use nix::sched::{CloneFlags, unshare};
use serde::{Deserialize, Serialize};

use super::cni::Attachment;
use crate::mounts;
use crate::state::file;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    boot: String,
    is_complete: bool,
    attachments: Vec<Attachment>,
}

pub(super) struct Wanted {
    pub boot: String,
    /// The namespace of the container that the group's containers join, if it has any.
    pub anchor: Option<PathBuf>,
    /// Whether a process may be in the present namespace.
    pub has_processes: bool,
}

pub(crate) fn path(runs: &Path) -> PathBuf {
    runs.join("netns")
}

fn record_path(runs: &Path) -> PathBuf {
    runs.join("network.json")
}

fn record(runs: &Path) -> Option<Record> {
    file::read(&record_path(runs)).ok().flatten()
}

/// A caller may have been abandoned, and still be at work.
fn lock(runs: &Path) -> Result<File, String> {
    let locked = File::open(runs).and_then(|folder| folder.lock().map(|()| folder));
    locked.map_err(|error| format!("cannot lock {}: {error}", runs.display()))
}

pub(super) fn address(runs: &Path) -> Option<IpAddr> {
    record(runs)?.attachments.iter().filter_map(Attachment::address).find(|address| !address.is_loopback())
}

pub(super) fn build(
    runs: &Path,
    Wanted { boot, anchor, has_processes }: Wanted,
    attachments: impl FnOnce() -> Result<Vec<Attachment>, String>,
) -> Result<(), String> {
    let (_lock, namespace) = (lock(runs)?, path(runs));
    let identity = |path: &Path| path.metadata().map(|it| (it.dev(), it.ino())).ok();
    let known = record(runs);
    // Without its record, a namespace that is there may well be in use.
    let is_built = known.as_ref().is_none_or(|it| it.is_complete && it.boot == boot) && mounts::is_mount(&namespace);
    match is_built {
        true if anchor.as_deref().is_none_or(|anchor| identity(anchor) == identity(&namespace)) => return Ok(()),
        true if has_processes => return Err("Docker has lost the network that the group's other tasks are in".into()),
        _ => undo(runs, known)?,
    }
    let mut record = Record { boot, is_complete: false, attachments: attachments()? };
    let save = |record: &Record| file::write_durably(&record_path(runs), record).map_err(|error| chain(&error));
    save(&record)?;
    keep_namespace(anchor, &namespace).map_err(|error| format!("cannot keep a network namespace: {error}"))?;
    record.attachments.iter_mut().try_for_each(|attachment| attachment.add(&namespace))?;
    save(&Record { is_complete: true, ..record })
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

/// It costs one look at a file for an allocation that has no network.
pub(crate) fn dismantle(runs: &Path) -> Result<(), String> {
    if !record_path(runs).exists() {
        return Ok(());
    }
    lock(runs).and_then(|_lock| undo(runs, record(runs)))
}

fn undo(runs: &Path, record: Option<Record>) -> Result<(), String> {
    let namespace = path(runs);
    let present = mounts::is_mount(&namespace).then_some(&*namespace);
    record.iter().flat_map(|it| it.attachments.iter().rev()).try_for_each(|attachment| attachment.delete(present))?;
    mounts::detach(&namespace);
    [namespace, record_path(runs)].iter().for_each(|path| drop(std::fs::remove_file(path)));
    Ok(())
}
