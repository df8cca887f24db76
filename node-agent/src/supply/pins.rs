//! Keeps current the single files that containers have mounted.
//!
//! A mount holds on to a file, not to its name, so a container would never see a file that has been replaced. Docker is
//! given a pin: a second name of the file, in the allocation's folder of runs. Whoever replaces a file also writes the
//! new content into its pins.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;

use crate::mounts;

const PIN: &str = "mount";
/// A link beside a pin, to the file that it is of.
const SOURCE: &str = "source";

/// For the mount at `position` among those of a task.
pub(crate) fn path(runs: &Path, task: &str, position: usize) -> PathBuf {
    runs.join(format!("{task}.{position}.{PIN}"))
}

pub(crate) fn remove(pin: &Path) {
    let _ = std::fs::remove_file(pin.with_extension(SOURCE));
    mounts::detach(pin);
    let _ = std::fs::remove_file(pin).or_else(|_| std::fs::remove_dir(pin));
}

/// From now on, `pin` gets whatever the agent writes to `file`.
pub(crate) fn follow(pin: &Path, file: &Path) -> io::Result<()> {
    symlink(file, pin.with_extension(SOURCE))
}

/// The pins of one allocation that follow a file, each with that file.
pub(crate) struct Pins(Vec<(PathBuf, PathBuf)>);

impl Pins {
    /// To be listed after the files have been replaced. A pin that is made later is of the new file.
    pub fn of(runs: &Path) -> io::Result<Self> {
        let mut pins = Vec::new();
        for entry in runs.read_dir()? {
            let link = entry?.path();
            let file = link.extension().filter(|it| *it == SOURCE).and_then(|_| link.read_link().ok());
            pins.extend(file.map(|file| (link.with_extension(PIN), file)));
        }
        Ok(Self(pins))
    }

    pub fn update(&self, file: &Path, content: &[u8]) -> io::Result<()> {
        for (pin, _) in self.0.iter().filter(|(_, source)| source == file) {
            match overwrite(pin, file, content) {
                // Its container is being started again.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// A pin would keep a secret after its file has gone.
    pub fn remove_all(self) {
        self.0.iter().for_each(|(pin, _)| remove(pin));
    }
}

fn overwrite(pin: &Path, file: &Path, content: &[u8]) -> io::Result<()> {
    let open = || File::options().write(true).custom_flags(OFlag::O_NOFOLLOW.bits()).open(pin);
    let pinned = match open() {
        // Without root, even its owner cannot write a file of a mode such as 400.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            let rights = pin.metadata()?.permissions();
            std::fs::set_permissions(pin, Permissions::from_mode(rights.mode() | 0o200))?;
            let pinned = open();
            std::fs::set_permissions(pin, rights).and(pinned)?
        }
        other => other?,
    };
    // After a boot, the pin of a file in memory is an empty file on the disk, where no secret belongs.
    if pinned.metadata()?.dev() != file.symlink_metadata()?.dev() {
        return Ok(());
    }
    pinned.write_all_at(content, 0)?;
    pinned.set_len(content.len() as u64)
}
