//! The agent's data folder. Each allocation has one file of its own, so that damage stays local.
//!
//! ```text
//! state/UID.json   the allocation and its state machine
//! runs/UID/        the supervisors' sockets and files, and the logs
//! logs/UID/        the logs, once the server has collected the allocation
//! allocs/UID/      what the tasks work in
//! artifacts/       downloads that have a checksum
//! volumes/, csi/   see `volumes`
//! damaged/         files that could not be read; nothing here is ever deleted
//! ```

mod blocking;
mod disk;
mod dump;
pub(crate) mod file;
mod runs;

use std::collections::{BTreeSet, HashSet};
use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use drover_client::files::{self, FileError};
use drover_schemas::Time;

pub(crate) use self::blocking::blocking;
pub(crate) use self::disk::Disk;
pub use self::dump::dump;
use self::file::Unreadable;
pub(crate) use self::runs::{last_runs, note_revision};
pub(crate) use crate::steward::Record;

#[derive(Default)]
pub(crate) struct Restored {
    pub records: Vec<Record>,
    /// The allocations whose records a later release wrote. They are left exactly as they are.
    pub newer: HashSet<String>,
    /// What the Node should show.
    pub complaints: Vec<String>,
}

#[derive(Clone)]
pub(crate) struct DataDir(pub PathBuf);

/// Whether a uid from the server can name a file.
pub(crate) fn is_safe_uid(uid: &str) -> bool {
    drover_schemas::names::part_name(uid).is_ok()
}

impl DataDir {
    pub fn record(&self, uid: &str) -> PathBuf {
        self.0.join("state").join(format!("{uid}.json"))
    }

    pub fn runs(&self, uid: &str) -> PathBuf {
        self.0.join("runs").join(uid)
    }

    pub fn work(&self, uid: &str) -> PathBuf {
        self.0.join("allocs").join(uid)
    }

    pub fn restore(&self) -> Restored {
        let mut restored = Restored::default();
        // `damaged` too, since on a full disk it could not be made when it is needed.
        for folder in ["damaged", "state", "runs", "allocs"].map(|name| self.0.join(name)) {
            if folder.symlink_metadata().is_ok() && !folder.is_dir() {
                self.set_aside(&folder, "it is not a folder");
            }
            restored
                .complaints
                .extend(files::create_private_dir(&folder).err().map(|error| drover_client::chain(&error)));
        }
        let _ = std::fs::set_permissions(self.0.join("allocs"), Permissions::from_mode(crate::setup::PASSABLE));
        for uid in self.names_in("state").filter_map(|name| name.strip_suffix(".json").map(String::from)) {
            let path = self.record(&uid);
            match file::read::<Record>(&path) {
                Ok(Some(record)) if record.allocation.metadata.uid.as_ref() == Some(&uid) => restored
                    .records
                    .push(Record { is_outdated: record.is_outdated || file::is_marked(&path), ..record }),
                Ok(Some(_)) => self.set_aside(&path, "it is of another allocation"),
                // The server's copy and the files of its runs take its place.
                Err(Unreadable::Starved(cause)) => tracing::warn!("cannot read {}: {cause}", path.display()),
                Ok(None) => {}
                Err(Unreadable::Damaged(cause)) => self.set_aside(&path, &cause),
                Err(newer) => {
                    restored.complaints.push(format!("{} is left alone: {newer}", path.display()));
                    restored.newer.insert(uid);
                }
            }
        }
        self.keep_other_damage();
        restored
    }

    /// A run's file stays where it is too, since even garbled it proves that the run was launched.
    fn keep_other_damage(&self) {
        let damage = |path: &Path| {
            file::read::<serde::de::IgnoredAny>(path).err().filter(|it| matches!(it, Unreadable::Damaged(_)))
        };
        if let Some(cause) = damage(&self.images()) {
            self.set_aside(&self.images(), &cause.to_string());
        }
        for uid in self.names_in("runs") {
            for name in self.run_records(&uid).into_iter().filter(|name| damage(&self.runs(&uid).join(name)).is_some())
            {
                let _ = std::fs::hard_link(
                    self.runs(&uid).join(&name),
                    self.0.join("damaged").join(format!("{uid}.{name}")),
                );
            }
        }
    }

    fn run_records(&self, uid: &str) -> BTreeSet<String> {
        self.names_in(&format!("runs/{uid}"))
            .filter(|name| name.ends_with(".launched") || name.ends_with(".ended"))
            .collect()
    }

    pub fn images(&self) -> PathBuf {
        self.0.join("images.json")
    }

    /// The node to which the recorded allocations belong.
    pub fn recorded_node(&self) -> Option<String> {
        self.uids()
            .iter()
            .find_map(|uid| file::read::<Record>(&self.record(uid)).ok()?)
            .map(|record| record.allocation.spec.node_name.clone())
    }

    pub fn set_aside(&self, path: &Path, cause: &str) {
        let folder = self.0.join("damaged");
        let name = format!("{}.{}", path.file_name().unwrap_or_default().display(), Time::now());
        match std::fs::create_dir_all(&folder).and_then(|()| std::fs::rename(path, folder.join(name))) {
            Ok(()) => {
                tracing::warn!("{} is damaged ({cause}) and has been moved to {}", path.display(), folder.display())
            }
            Err(error) => tracing::warn!("{} is damaged ({cause}) and cannot be set aside: {error}", path.display()),
        }
    }

    /// What the Node should show for as long as an operator has not dealt with it.
    pub fn damage(&self) -> Option<String> {
        let count = self.names_in("damaged").count();
        (count > 0)
            .then(|| format!("damaged state files are set aside in {}: {count}", self.0.join("damaged").display()))
    }

    /// The uids of all the allocations that have files.
    pub fn uids(&self) -> BTreeSet<String> {
        self.names_in("runs").chain(self.names_in("allocs")).filter(|name| is_safe_uid(name)).collect()
    }

    /// Removes what takes space. The records stay, since they are what keeps finished work from running again.
    pub fn empty(&self, uid: &str) -> Result<(), FileError> {
        crate::logs::remove_all(&self.runs(uid));
        remove_tree(&self.work(uid)).map_err(files::failed("remove", &self.work(uid)))
    }

    /// The uids of the allocations that have not been emptied.
    pub fn with_folders(&self) -> HashSet<String> {
        self.names_in("allocs").collect()
    }

    /// The record goes last, so that a removal that is cut short is taken up again.
    pub fn remove(&self, uid: &str) -> Result<(), FileError> {
        if let Err(cause) = crate::network::dismantle(&self.runs(uid)) {
            tracing::warn!("the network of allocation {uid} is left as it is: {cause}");
        }
        if let Err(cause) = crate::logs::kept::keep(self, uid) {
            tracing::warn!("the logs of allocation {uid} cannot be kept: {}", drover_client::chain(&cause));
        }
        for folder in [self.work(uid), self.runs(uid)] {
            remove_tree(&folder).map_err(files::failed("remove", &folder))?;
        }
        let record = self.record(uid);
        ignoring_absence(std::fs::remove_file(&record)).map_err(files::failed("remove", &record))
    }

    fn names_in(&self, folder: &str) -> impl Iterator<Item = String> + use<> {
        std::fs::read_dir(self.0.join(folder))
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok())
    }
}

fn ignoring_absence(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Also removes the read-only folders that tasks leave, which stop an agent without root. It never descends into a mount.
pub(crate) fn remove_tree(root: &Path) -> io::Result<()> {
    crate::mounts::unmount_below(root)?;
    ignoring_absence(std::fs::remove_dir_all(root)).or_else(|_| {
        let mut folders = vec![root.to_owned()];
        while let Some(folder) = folders.pop() {
            std::fs::set_permissions(&folder, Permissions::from_mode(0o700))?;
            let entries = std::fs::read_dir(&folder)?.flatten();
            folders.extend(
                entries.filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir())).map(|entry| entry.path()),
            );
        }
        std::fs::remove_dir_all(root)
    })
}
