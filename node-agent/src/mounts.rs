//! The mounts that an agent makes on its host, all of them below its data folder.
//!
//! The kernel's table of mounts grows with the node's tasks, and has to be read whole. So what concerns one allocation
//! asks about its own paths, and the table is the fallback for large folders and for kernels before 5.6.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat2};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::stat::Mode;

use crate::folder::Folder;

const NONE: Option<&str> = None;
/// Memory is taken only as it is used.
const MEMORY_SIZE: &str = "64m";
/// Looking at this many entries of a folder takes about as long as reading the table of a full node.
const MOST_WALKED: usize = 5000;
const ONLY_PATH: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);
const DETACH: MntFlags = MntFlags::MNT_DETACH.union(MntFlags::UMOUNT_NOFOLLOW);

/// Each mount point, in the order in which they were made, and whether it passes mounts on to its peers.
fn table() -> io::Result<Vec<(PathBuf, bool)>> {
    let unescaped =
        |point: &str| point.replace("\\040", " ").replace("\\011", "\t").replace("\\012", "\n").replace("\\134", "\\");
    let listed = String::from_utf8_lossy(&std::fs::read("/proc/self/mountinfo")?).into_owned();
    let entry = |line: &str| Some((unescaped(line.split(' ').nth(4)?).into(), line.contains(" shared:")));
    Ok(listed.lines().filter_map(entry).collect())
}

pub(crate) fn below(root: &Path) -> io::Result<Vec<PathBuf>> {
    Ok(table()?.into_iter().map(|(point, _)| point).filter(|point| point.starts_with(root) && point != root).collect())
}

pub(crate) fn is_mount(path: &Path) -> bool {
    let asked = path.parent().zip(path.file_name()).map(|(parent, name)| {
        open(parent, ONLY_PATH | OFlag::O_DIRECTORY, Mode::empty()).and_then(|parent| is_mount_in(&parent, name))
    });
    match asked {
        Some(Ok(is_mount)) => is_mount,
        Some(Err(Errno::ENOENT)) => false,
        _ => table().is_ok_and(|all| all.iter().any(|(point, _)| point == path)),
    }
}

/// It does not enter the mount, which may hang.
fn is_mount_in(folder: impl AsFd, name: &OsStr) -> nix::Result<bool> {
    let how = OpenHow::new().flags(ONLY_PATH | OFlag::O_NOFOLLOW).resolve(ResolveFlag::RESOLVE_NO_XDEV);
    match openat2(folder, name, how) {
        Ok(_) | Err(Errno::ENOENT) => Ok(false),
        Err(Errno::EXDEV) => Ok(true),
        Err(error) => Err(error),
    }
}

/// Fails unless it has looked at every entry below `root`. It follows no link, also none that appears meanwhile.
fn unmount_by_walking(root: &Path) -> io::Result<()> {
    let root = open(root, ONLY_PATH | OFlag::O_DIRECTORY, Mode::empty())?;
    let within = ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_NO_SYMLINKS | ResolveFlag::RESOLVE_NO_XDEV;
    let (mut folders, mut left) = (vec![PathBuf::from(".")], MOST_WALKED);
    while let Some(path) = folders.pop() {
        let folder = openat2(&root, &path, OpenHow::new().flags(ONLY_PATH | OFlag::O_DIRECTORY).resolve(within))?;
        for entry in std::fs::read_dir(format!("/proc/self/fd/{}", folder.as_raw_fd()))? {
            let entry = entry?;
            left = left.checked_sub(1).ok_or_else(|| io::Error::other("the folder is too large to walk"))?;
            // Mounts can be stacked. Each takes those below it along.
            while is_mount_in(&folder, &entry.file_name())? {
                umount2(&entry.path(), DETACH)?;
            }
            folders.extend(entry.file_type()?.is_dir().then(|| path.join(entry.file_name())));
        }
    }
    Ok(())
}

/// What is mounted stays as it is, only out of the way of whoever deletes `root`.
pub fn unmount_below(root: &Path) -> io::Result<()> {
    let Ok(root) = root.canonicalize() else { return Ok(()) };
    if unmount_by_walking(&root).is_ok() {
        return Ok(());
    }
    let points = below(&root)?;
    if points.is_empty() {
        return Ok(());
    }
    points.iter().rev().for_each(|point| detach(point));
    below(&root)?.first().map_or(Ok(()), |point| Err(io::Error::other(format!("{} is mounted", point.display()))))
}

pub(crate) fn detach(point: &Path) {
    let _ = umount2(point, DETACH);
}

/// Puts memory in the place of an empty folder.
pub(crate) fn put_in_memory(path: &Path) -> io::Result<()> {
    use std::os::unix::fs::MetadataExt;
    let folder = Folder::open(path)?;
    if is_mount(path) || folder.path().read_dir()?.next().is_some() {
        return Ok(());
    }
    let options = format!("size={MEMORY_SIZE},mode={:o}", folder.path().metadata()?.mode() & 0o777);
    Ok(mount(Some("tmpfs"), &folder.path(), Some("tmpfs"), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, Some(&*options))?)
}

/// Makes a file or a folder appear at a second path, across file systems.
pub(crate) fn pin(file: &Path, at: &Path) -> io::Result<()> {
    if file.is_dir() { std::fs::create_dir_all(at) } else { std::fs::File::create(at).map(drop) }?;
    Ok(mount(Some(file), at, NONE, MsFlags::MS_BIND, NONE)?)
}

/// Lets what a container mounts within the folder appear on the host.
pub(crate) fn share(folder: &Path) -> io::Result<()> {
    let holders = table()?.into_iter().filter(|(point, _)| folder.starts_with(point));
    if holders.max_by_key(|(point, _)| point.as_os_str().len()).is_some_and(|(_, is_shared)| is_shared) {
        return Ok(());
    }
    mount(Some(folder), folder, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)?;
    Ok(mount(NONE, folder, NONE, MsFlags::MS_SHARED | MsFlags::MS_REC, NONE)?)
}

/// It stays if anything is mounted below it.
pub(crate) fn unmount(point: &Path) {
    let _ = umount2(point, MntFlags::UMOUNT_NOFOLLOW);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_mount_below_a_folder_goes_and_none_that_a_link_leads_to() {
        if !nix::unistd::geteuid().is_root() {
            return eprintln!("skipped, since it needs root");
        }
        for files in [0, MOST_WALKED] {
            let dir = tempfile::tempdir().unwrap();
            let [own, outside] = ["own", "outside"].map(|name| dir.path().join(name));
            let [memory, stacked, file] = ["deep/memory", "stacked", "file"].map(|name| own.join(name));
            [&memory, &outside.join("kept")].iter().for_each(|it| std::fs::create_dir_all(it).unwrap());
            (0..files).for_each(|number| std::fs::write(own.join(number.to_string()), "").unwrap());
            std::os::unix::fs::symlink(&outside, own.join("link")).unwrap();
            [&memory, &outside.join("kept")].iter().for_each(|it| put_in_memory(it).unwrap());
            std::fs::write(memory.join("secret"), "").unwrap();
            for (source, at) in [(&outside, &stacked), (&outside, &stacked), (&memory.join("secret"), &file)] {
                pin(source, at).unwrap();
            }
            assert_eq!([&memory, &stacked, &file, &own].map(|it| is_mount(it)), [true, true, true, false]);

            unmount_below(&own).unwrap();
            let left = below(dir.path()).unwrap();
            unmount_below(dir.path()).unwrap();
            assert_eq!(left, [outside.join("kept")]);
        }
    }
}
