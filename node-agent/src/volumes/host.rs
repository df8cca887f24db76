//! The folder of a host volume. One that has existed is never made again in silence, and an empty folder in its place
//! is not taken for it. Everything here blocks.

use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::UNIX_EPOCH;

use drover_client::{chain, files};
use drover_schemas::{FolderState, VolumeFolder};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use serde::{Deserialize, Serialize};

use crate::state::file;

/// For whichever user a task has. Only a mount gets past the private folders above.
const OPEN: u32 = 0o777;
/// A file system that has only this has never been written to.
const MADE_BY_MKFS: &str = "lost+found";

/// What is at a volume's path.
#[derive(Debug)]
struct Found {
    id: String,
    is_empty: bool,
}

/// The inode and its time of birth. Unlike the number of the device, they outlast a boot.
pub(super) fn id_of(path: &Path) -> io::Result<String> {
    let found = path.metadata()?;
    let born = found.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
    Ok(format!("{}-{}", found.ino(), born.as_nanos()))
}

fn look(path: &Path) -> Result<Option<Found>, String> {
    let look = || {
        let id = id_of(path)?;
        let is_empty = path.is_dir()
            && match path.read_dir() {
                // A task's user has narrowed its rights, so it has been used.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => false,
                entries => entries?.all(|entry| entry.is_ok_and(|entry| entry.file_name() == MADE_BY_MKFS)),
            };
        io::Result::Ok(Found { id, is_empty })
    };
    match look() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        found => found.map(Some).map_err(|error| format!("{}: {error}", path.display())),
    }
}

/// Another folder with data in it has been restored or moved there by someone, and becomes the volume.
fn judge(known_id: &str, found: Option<Found>) -> VolumeFolder {
    match found {
        Some(Found { id, is_empty }) if !is_empty || known_id.is_empty() || id == known_id => {
            VolumeFolder { state: FolderState::Present, id }
        }
        _ => VolumeFolder { state: FolderState::Missing, id: known_id.into() },
    }
}

/// How the folder of a Volume stands, after making it if it may be made.
pub(super) fn provide(path: &Path, known: &VolumeFolder) -> Result<VolumeFolder, String> {
    match known.state {
        FolderState::New | FolderState::Abandoned => {
            make_open(path)?;
            // Otherwise a power cut could take a folder that the server has been told of.
            let synced = path.ancestors().take(3).try_for_each(files::sync_parent);
            synced.map_err(|error| format!("{}: {error}", path.display()))?;
            let found = look(path)?;
            // An empty one that was there, such as a mount point, is for any user too. Only its owner or root can see to that.
            if found.as_ref().is_some_and(|it| it.is_empty) {
                let _ = std::fs::set_permissions(path, PermissionsExt::from_mode(OPEN));
            }
            Ok(judge("", found))
        }
        FolderState::Present => Ok(judge(&known.id, look(path)?)),
        // Whatever its id was, it was not that of an empty folder which has appeared since.
        FolderState::Missing => Ok(judge(&known.id, look(path)?.filter(|it| !it.is_empty || it.id == known.id))),
    }
}

pub(super) fn make_open(folder: &Path) -> Result<(), String> {
    // Its user may have narrowed the rights of one that exists.
    if folder.exists() {
        return Ok(());
    }
    let open = |()| {
        std::fs::set_permissions(folder, PermissionsExt::from_mode(OPEN)).map_err(files::failed("open up", folder))
    };
    files::create_private_dir(folder).and_then(open).map_err(|error| chain(&error))
}

/// What the agent last found at a path that it was told to offer.
#[derive(PartialEq, Serialize, Deserialize)]
struct Declared {
    path: String,
    id: String,
}

/// A declared volume has no object, so the agent keeps the folder's id itself, in the file `record`.
pub(super) fn check_declared(path: &str, record: &Path) -> Result<(), String> {
    let known = file::read::<Declared>(record).ok().flatten().filter(|known| known.path == path);
    let VolumeFolder { state, id } = judge(known.as_ref().map_or("", |known| &known.id), look(path.as_ref())?);
    if state == FolderState::Missing {
        let accept = format!("to start with an empty one, remove {}", record.display());
        return Err(format!("{path} is not the folder that it was, and has no data; mount or restore it, or {accept}"));
    }
    let found = Declared { path: path.into(), id };
    // Nobody expects a folder in memory to outlast a boot.
    let is_lasting = statfs(path).is_ok_and(|it| it.filesystem_type() != TMPFS_MAGIC);
    if is_lasting && known.as_ref() != Some(&found) {
        let kept = record.parent().map_or(Ok(()), files::create_private_dir);
        kept.and_then(|()| file::write_durably(record, &found)).map_err(|error| chain(&error))?;
    }
    Ok(())
}
