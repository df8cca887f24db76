//! Writes into a folder that a task or an archive may have filled with links. None is ever followed.

use std::fs::{File, Permissions};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use drover_schemas::Place;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, open, openat, renameat};
use nix::sys::stat::{Mode, fchmod, mkdirat};
use nix::unistd::{UnlinkatFlags, linkat, symlinkat, unlinkat};

use crate::setup::SHARED_DIR;

const NO_LINK: OFlag = OFlag::O_DIRECTORY.union(OFlag::O_NOFOLLOW).union(OFlag::O_CLOEXEC);
const OPEN_FOLDER: Mode = Mode::from_bits_truncate(0o755);

pub(crate) struct Folder(OwnedFd);

/// An entry under a passing name. It is removed unless it is put in its place.
pub(crate) struct Draft {
    folder: OwnedFd,
    passing_name: String,
    name: String,
}

#[derive(Clone, Copy)]
pub(crate) struct Rights {
    pub mode: u32,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

impl Rights {
    /// For whichever user the task has. Its folder keeps others out.
    pub const READABLE: Self = Self::of(0o644);

    pub const fn of(mode: u32) -> Self {
        Self { mode, uid: None, gid: None }
    }
}

impl Folder {
    /// Only the last part of `path` may be within a task's reach.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(open(path, NO_LINK, Mode::empty())?))
    }

    /// The folder from which the parts of `place` start.
    pub fn root_of(place: &Place<'_>, task_dir: &Path) -> io::Result<Self> {
        Self::open(&if place.is_shared { task_dir.with_file_name(SHARED_DIR) } else { task_dir.into() })
    }

    /// A path to this very folder, for as long as it is open.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }

    /// Makes those that do not exist.
    pub fn descend(&self, parts: &[&str]) -> io::Result<Self> {
        self.descend_making(parts, OPEN_FOLDER)
    }

    /// The same, with new folders in which any user can write.
    pub fn descend_openly(&self, parts: &[&str]) -> io::Result<Self> {
        self.descend_making(parts, Mode::from_bits_truncate(0o777))
    }

    fn descend_making(&self, parts: &[&str], mode: Mode) -> io::Result<Self> {
        parts.iter().try_fold(Self(self.0.try_clone()?), |parent, part| {
            let is_new = mkdirat(&parent.0, *part, OPEN_FOLDER)
                .map(|()| true)
                .or_else(|error| if error == Errno::EEXIST { Ok(false) } else { Err(error) })?;
            let folder = openat(&parent.0, *part, NO_LINK, Mode::empty()).map_err(|error| match error {
                Errno::ENOTDIR | Errno::ELOOP => io::Error::other(format!("{part:?} is a link or a file")),
                other => other.into(),
            })?;
            if is_new {
                fchmod(&folder, mode)?;
            }
            Ok(Self(folder))
        })
    }

    /// The folder of the file at `parts`, and its name.
    pub fn holder_of<'a>(&self, parts: &[&'a str]) -> io::Result<(Self, &'a str)> {
        let (name, folders) = parts.split_last().ok_or_else(|| io::Error::other("a file has no name"))?;
        Ok((self.descend(folders)?, name))
    }

    /// The text of a plain file.
    pub fn read(&self, name: &str, most_bytes: u64) -> io::Result<String> {
        let flags = OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
        let file = File::from(openat(&self.0, name, flags, Mode::empty())?);
        match file.metadata()? {
            found if found.is_file() && found.len() <= most_bytes => io::read_to_string(file.take(most_bytes)),
            _ => Err(io::Error::other(format!("it is no plain file of up to {most_bytes} bytes"))),
        }
    }

    /// A reader sees the old file or the new one, and never a part.
    pub fn write(&self, name: &str, rights: Rights, content: impl Read) -> io::Result<()> {
        self.draft(name, rights, content)?.put_in_place()
    }

    pub fn draft(&self, name: &str, Rights { mode, uid, gid }: Rights, mut content: impl Read) -> io::Result<Draft> {
        self.prepare(name, |draft| {
            let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
            let mut file = File::from(openat(&self.0, draft, flags, Mode::empty())?);
            io::copy(&mut content, &mut file)?;
            fchown(&file, uid, gid)?;
            file.set_permissions(Permissions::from_mode(mode & 0o777))
        })
    }

    /// For files that are written once, and that a task may need after a power cut.
    pub fn sync_file_system(&self) -> io::Result<()> {
        Ok(nix::unistd::syncfs(&self.0)?)
    }

    pub fn sync(&self, name: &str) -> io::Result<()> {
        File::from(openat(&self.0, name, OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC, Mode::empty())?).sync_all()
    }

    pub fn link(&self, name: &str, target: &Path) -> io::Result<()> {
        self.draft_link(name, target)?.put_in_place()
    }

    pub fn draft_link(&self, name: &str, target: &Path) -> io::Result<Draft> {
        self.prepare(name, |draft| Ok(symlinkat(target, &self.0, draft)?))
    }

    pub fn hard_link(&self, name: &str, (folder, original): (Self, &str)) -> io::Result<()> {
        self.prepare(name, |draft| Ok(linkat(&folder.0, original, &self.0, draft, AtFlags::empty())?))?.put_in_place()
    }

    fn prepare(&self, name: &str, make: impl FnOnce(&str) -> io::Result<()>) -> io::Result<Draft> {
        let passing_name = format!(".{}.new", &name[..name.floor_char_boundary(200)]);
        let draft = Draft { folder: self.0.try_clone()?, passing_name, name: name.into() };
        draft.discard();
        make(&draft.passing_name).map(|()| draft)
    }
}

impl Draft {
    pub fn put_in_place(self) -> io::Result<()> {
        Ok(renameat(&self.folder, &*self.passing_name, &self.folder, &*self.name)?)
    }

    fn discard(&self) {
        let _ = unlinkat(&self.folder, &*self.passing_name, UnlinkatFlags::NoRemoveDir);
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.discard();
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_link_that_a_task_has_planted_is_followed() {
        let dir = tempfile::tempdir().unwrap();
        let [secrets, outside, swapped] = ["secrets", "outside", "swapped"].map(|name| dir.path().join(name));
        [&secrets, &outside].iter().for_each(|folder| std::fs::create_dir(folder).unwrap());
        ["token", ".token.new"].iter().for_each(|name| symlink(outside.join("victim"), secrets.join(name)).unwrap());
        symlink(&outside, &swapped).unwrap();

        Folder::open(&secrets).unwrap().write("token", Rights::READABLE, &b"new"[..]).unwrap();
        assert_eq!(std::fs::read_to_string(secrets.join("token")).unwrap(), "new");
        assert!(Folder::open(&swapped).is_err());
        assert!(Folder::open(dir.path()).unwrap().descend(&["swapped", "below"]).is_err());
        assert_eq!(std::fs::read_dir(&outside).unwrap().count(), 0);
    }
}
