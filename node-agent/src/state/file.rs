//! The form of every state file: `{"format": 1, "crc32": N, "content": ...}`, replaced in one step.

use std::path::Path;

use drover_client::files::{self, FileError};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use crate::lifecycle::Resource;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    format: u32,
    /// Of the format and the content, so that damage does not pass for a newer format.
    crc32: u32,
    #[serde(borrow)]
    content: &'a RawValue,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Unreadable {
    #[error("{0}")]
    Damaged(String),
    #[error("it has format {0}, and this release reads up to {FORMAT}")]
    Newer(u32),
    /// The agent has run out of something, which says nothing about the file.
    #[error("{0}")]
    Starved(std::io::Error),
}

/// Sets apart the failure of a read that is worth another try.
pub(crate) fn unless_starved<T>(read: Result<T, Unreadable>) -> std::io::Result<Result<T, Unreadable>> {
    match read {
        Err(Unreadable::Starved(cause)) => Err(cause),
        other => Ok(other),
    }
}

fn checksum(format: u32, content: &RawValue) -> u32 {
    crc32fast::hash(format!("{format}{}", content.get()).as_bytes())
}

fn encode(content: &impl Serialize) -> Vec<u8> {
    let content = to_raw_value(content).unwrap_or_default();
    let envelope = Envelope { format: FORMAT, crc32: checksum(FORMAT, &content), content: &content };
    serde_json::to_vec(&envelope).unwrap_or_default()
}

pub(crate) fn write_durably(path: &Path, content: &impl Serialize) -> Result<(), FileError> {
    files::write_durably(path, &encode(content))
}

pub(crate) fn write_atomically(path: &Path, content: &impl Serialize) -> Result<(), FileError> {
    files::write_atomically(path, &encode(content))
}

/// One bit that takes no room on the disk, and lasts until the file is written again.
pub(crate) fn mark(path: &Path) -> std::io::Result<()> {
    let file = std::fs::File::open(path)?;
    file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o400)).and_then(|()| file.sync_all())
}

pub(crate) fn is_marked(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| found.permissions().readonly())
}

/// `None` if there is no such file.
pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Unreadable> {
    #[derive(Deserialize)]
    struct Format {
        format: u32,
    }
    let damaged = |error: serde_json::Error| Unreadable::Damaged(error.to_string());
    let bytes = files::read_if_present(path).map_err(|FileError { cause, .. }| match Resource::lacking_in(&cause) {
        Some(_) => Unreadable::Starved(cause),
        None => Unreadable::Damaged(cause.to_string()),
    })?;
    let Some(bytes) = bytes else { return Ok(None) };
    let Format { format } = serde_json::from_slice(&bytes).map_err(damaged)?;
    match serde_json::from_slice::<Envelope>(&bytes) {
        Ok(Envelope { crc32, content, .. }) if crc32 != checksum(format, content) => {
            Err(Unreadable::Damaged("its checksum is wrong".into()))
        }
        _ if format > FORMAT => Err(Unreadable::Newer(format)),
        envelope => {
            envelope.and_then(|envelope| serde_json::from_str(envelope.content.get())).map(Some).map_err(damaged)
        }
    }
}
