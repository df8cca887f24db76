//! Snapshots: the whole cluster at one version, taken from a live server's cache and loaded into either store.

mod format;
mod restore;

use drover_schemas::Time;

pub use self::format::{Header, read};
pub use self::restore::Restore;
use crate::error::ApiError;
use crate::seal::is_sealed;
use crate::storage::Storage;
use crate::store::FORMAT;

/// The file, in pieces. What is sealed in the store is sealed in it too.
pub(crate) fn take(storage: &Storage, piece_bytes: usize) -> Result<impl Iterator<Item = Vec<u8>> + use<>, ApiError> {
    let ((mut entries, version), id) = (storage.cache.dump(), storage.key_in_use());
    for (key, value) in entries.iter_mut().filter(|(key, _)| is_sealed(key)) {
        *value = storage.keys.seal(id, key, value.to_vec()).map_err(ApiError::internal)?.into();
    }
    let header = Header { format: FORMAT, version, taken_at: Time::now(), entries: entries.len() };
    Ok(format::write(&header, entries, piece_bytes))
}
