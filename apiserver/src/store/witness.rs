//! A second account of how far the embedded store has got.
//!
//! One bit of redb's header, outside every checksum, chooses between its last two commits. If it flips, the file is
//! intact and one commit short. The witness is written after each commit and never synced: it may lag, but never leads.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::{Version, record};

pub(super) struct Witness(File);

impl Witness {
    pub fn path(store: &Path) -> PathBuf {
        store.with_added_extension("head")
    }

    pub fn open(store: &Path) -> io::Result<Self> {
        OpenOptions::new().read(true).write(true).create(true).truncate(false).open(Self::path(store)).map(Self)
    }

    pub fn version(&self) -> Option<Version> {
        let mut bytes = [0; 12];
        self.0.read_exact_at(&mut bytes, 0).ok()?;
        Some(Version::from_be_bytes(record::unwrap(b"head", &bytes)?.try_into().ok()?))
    }

    pub fn record(&self, version: Version) {
        let _ = self.0.write_all_at(&record::wrap(b"head", &[&version.to_be_bytes()]), 0);
    }
}
