//! Builds and dismantles the network namespace of one allocation. Both block, and both can be repeated after a crash.
//!
//! In the folder of the allocation's runs, `netns` is a mount that keeps the namespace, and `network.json` says what it
//! has joined. That record is written before any plugin is called, so that whatever one has done can be undone.

use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::statfs::{NSFS_MAGIC, statfs};

use super::cni::Attachment;
use super::firewall;
use super::record::{self, Record};
use crate::mounts;

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Standing {
    pub address: Option<IpAddr>,
    /// The address for which the firewall needs rules.
    pub forwarded: Option<Ipv4Addr>,
    pub reaches_host: bool,
}

pub(super) struct Wanted {
    /// The node's fingerprint.
    pub node: String,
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

/// It is there once the allocation is over.
fn closing_path(runs: &Path) -> PathBuf {
    runs.join("network.closed")
}

/// A boot leaves only the file on which it was mounted.
fn is_kept(runs: &Path) -> io::Result<bool> {
    match statfs(&path(runs)) {
        Err(Errno::ENOENT) => Ok(false),
        found => found.map(|it| it.filesystem_type() == NSFS_MAGIC).map_err(io::Error::from),
    }
}

fn unreadable(error: io::Error) -> String {
    format!("cannot tell what has been built: {error}")
}

/// A caller may have been abandoned, and still be at work.
fn lock(runs: &Path) -> Result<File, String> {
    let locked = File::open(runs).and_then(|folder| folder.lock().map(|()| folder));
    locked.map_err(|error| format!("cannot lock {}: {error}", runs.display()))
}

/// `None` unless the network stands. Without its record, one that is there may well be in use.
pub(super) fn standing(runs: &Path, boot: &str) -> io::Result<Option<Standing>> {
    let record = record::read(runs)?;
    let stands = record.as_ref().is_none_or(|it| it.is_complete && it.boot == boot) && is_kept(runs)?;
    let mut addresses = record.iter().flat_map(|it| &it.attachments).filter_map(Attachment::address);
    let forwarded = record.iter().flat_map(|it| &it.attachments).find_map(Attachment::forwarded);
    let reaches_host = !record.iter().flat_map(|it| &it.attachments).any(Attachment::hides_host);
    Ok(stands.then(|| Standing { address: addresses.find(|address| !address.is_loopback()), forwarded, reaches_host }))
}

/// An earlier release has kept no copy of the record of a network that stands.
pub(super) fn adopt(runs: &Path, node: &str) -> Result<(), String> {
    if record::has_copy(runs) {
        return Ok(());
    }
    let _lock = lock(runs)?;
    record::read(runs).map_err(unreadable)?.map_or(Ok(()), |found| record::write_copy(runs, node, &found))
}

/// Gives a network that stands the rules that the firewall lacks for it.
pub(super) fn open_firewall(runs: &Path, uid: &str, boot: &str) -> Result<(), String> {
    if !record::path(runs).exists() {
        return Ok(());
    }
    let _lock = lock(runs)?;
    let standing = standing(runs, boot).map_err(unreadable)?.filter(|_| !closing_path(runs).exists());
    standing.and_then(|it| it.forwarded).map_or(Ok(()), |address| firewall::open(uid, address))
}

pub(super) fn build(
    runs: &Path,
    Wanted { node, boot, anchor, is_in_use }: Wanted,
    attachments: impl FnOnce() -> Result<Vec<Attachment>, String>,
) -> Result<(), Setback> {
    let (_lock, namespace) = (lock(runs)?, path(runs));
    let identity = |path: &Path| path.metadata().map(|it| (it.dev(), it.ino())).ok();
    match standing(runs, &boot).map_err(unreadable)? {
        _ if closing_path(runs).exists() => return Err(Setback::Failed("the allocation is over".into())),
        Some(_) if anchor.as_deref().is_none_or(|anchor| identity(anchor) == identity(&namespace)) => return Ok(()),
        Some(_) if is_in_use => return Err(Setback::Split),
        _ => undo(runs)?,
    }
    let mut record = Record { boot, is_complete: false, attachments: attachments()? };
    let save = |record: &Record| record::write(runs, &node, record);
    save(&record)?;
    keep_namespace(anchor, &namespace).map_err(|error| format!("cannot keep a network namespace: {error}"))?;
    record.attachments.iter_mut().try_for_each(|attachment| attachment.add(&namespace))?;
    Ok(save(&Record { is_complete: true, ..record })?)
}

fn keep_namespace(existing: Option<PathBuf>, at: &Path) -> std::io::Result<()> {
    let fresh = || {
        unshare(CloneFlags::CLONE_NEWNET)?;
        // Every port there is the group's own, as in a container. An agent in a container may not be let to say so.
        let _ = std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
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
    let _lock = runs.exists().then(|| lock(runs)).transpose()?;
    let _ = File::create(closing_path(runs));
    undo(runs)
}

/// It costs one look at a file for an allocation that has no network.
pub(crate) fn dismantle(runs: &Path) -> Result<(), String> {
    if record::path(runs).exists() { lock(runs).and_then(|_lock| undo(runs)) } else { Ok(()) }
}

/// For an allocation that is over or forgotten. Its folder may be gone.
pub(super) fn sweep(runs: &Path) -> Result<(), String> {
    let _lock = runs.exists().then(|| lock(runs)).transpose()?;
    undo(runs)
}

/// Its mount, which goes along when the data folder is moved aside.
fn find_namespace(runs: &Path) -> io::Result<Option<PathBuf>> {
    if is_kept(runs)? {
        return Ok(Some(path(runs)));
    }
    if record::path(runs).exists() || !record::has_copy(runs) {
        return Ok(None);
    }
    let end = path(&Path::new("runs").join(runs.file_name().unwrap_or_default()));
    Ok(mounts::below(Path::new("/"))?.into_iter().find(|point| point.ends_with(&end)))
}

fn undo(runs: &Path) -> Result<(), String> {
    let (present, record) = (find_namespace(runs).map_err(unreadable)?, record::read(runs).map_err(unreadable)?);
    let has_address = present.is_some() || record::has_copy(runs);
    record.iter().flat_map(|it| it.attachments.iter().rev()).try_for_each(|attachment| {
        attachment.forwarded().map_or(Ok(()), |address| firewall::close(&attachment.container, address))?;
        if has_address && present.is_none() && attachment.masquerades() {
            firewall::end_masquerading(&attachment.container)?;
        }
        // Last, since it frees the address, after which a repetition could remove another's rules.
        attachment.delete(present.as_deref(), has_address)
    })?;
    let namespace = present.unwrap_or_else(|| path(runs));
    mounts::detach(&namespace);
    let _ = std::fs::remove_file(namespace);
    record::remove(runs);
    Ok(())
}
