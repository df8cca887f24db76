//! Files that hold credentials and state: written whole or not at all, and private to their owner.

use std::fs::{DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}", path.display())]
pub struct FileError {
    action: &'static str,
    path: PathBuf,
    #[source]
    pub cause: io::Error,
}

/// For `map_err`: says what was being done to which file.
pub fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> FileError {
    move |cause| FileError { action, path: path.to_owned(), cause }
}

/// Replaces a file in one step, and returns once the change would survive a power cut.
pub fn write_durably(path: &Path, content: &[u8]) -> Result<(), FileError> {
    replace(path, content, true).and_then(|()| sync_parent(path)).map_err(failed("write", path))
}

/// Replaces a file in one step. The change survives a crash of this process, but perhaps not a power cut.
pub fn write_atomically(path: &Path, content: &[u8]) -> Result<(), FileError> {
    replace(path, content, false).map_err(failed("write", path))
}

fn replace(path: &Path, content: &[u8], sync: bool) -> io::Result<()> {
    let draft = path.with_added_extension("new");
    let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    let mut fill = || {
        file.write_all(content)?;
        if sync {
            file.sync_data()?;
        }
        std::fs::rename(&draft, path)
    };
    fill().inspect_err(|_| drop(std::fs::remove_file(&draft)))
}

/// Takes away what others than its owner may do with a file, as a copy may have allowed them.
pub fn make_private(path: &Path) -> Result<(), FileError> {
    let narrow = || match std::fs::metadata(path)?.permissions().mode() {
        mode if mode & 0o077 == 0 => Ok(()),
        mode => std::fs::set_permissions(path, std::fs::Permissions::from_mode(mode & 0o700)),
    };
    narrow().map_err(failed("keep others from reading", path))
}

/// Makes the name `path` durable.
pub fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new(".")))?.sync_all()
}

/// `None` if the file does not exist.
pub fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>, FileError> {
    match std::fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some).map_err(failed("read", path)),
    }
}

pub fn create_private_dir(path: &Path) -> Result<(), FileError> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(failed("create the folder", path))
}

/// Claims a data folder for one `role` until the returned file is closed, however the process ends.
pub fn lock_data_dir(dir: &Path, role: &str) -> Result<File, FileError> {
    std::fs::create_dir_all(dir).map_err(failed("create the data folder", dir))?;
    let path = dir.join(format!("{role}.lock"));
    let mut options = OpenOptions::new();
    let mut file = options.create(true).truncate(false).write(true).open(&path).map_err(failed("open", &path))?;
    match file.try_lock() {
        Ok(()) => {
            // The pid only improves the message below, so a full disk must not stand in the way.
            let _ = file.set_len(0).and_then(|()| write!(file, "{}", std::process::id()));
            Ok(file)
        }
        Err(TryLockError::WouldBlock) => {
            let holder = std::fs::read_to_string(&path).ok().and_then(|text| text.parse::<u32>().ok());
            let holder = holder.map(|pid| format!(" (pid {pid})")).unwrap_or_default();
            let cause = io::Error::other(format!("it is already in use by another Drover {role}{holder}"));
            Err(failed("use the data folder", dir)(cause))
        }
        Err(TryLockError::Error(cause)) => Err(failed("lock", &path)(cause)),
    }
}
