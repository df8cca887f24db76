//! The mounts that an agent makes on its host, all of them below its data folder.

use std::io;
use std::path::{Path, PathBuf};

use nix::mount::{MntFlags, MsFlags, mount, umount2};

use crate::folder::Folder;

const NONE: Option<&str> = None;
/// Memory is taken only as it is used.
const MEMORY_SIZE: &str = "64m";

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
    table().is_ok_and(|all| all.iter().any(|(point, _)| point == path))
}

/// What is mounted stays as it is, only out of the way of whoever deletes `root`.
pub fn unmount_below(root: &Path) -> io::Result<()> {
    let Ok(root) = root.canonicalize() else { return Ok(()) };
    let points = below(&root)?;
    if points.is_empty() {
        return Ok(());
    }
    points.iter().rev().for_each(|point| detach(point));
    below(&root)?.first().map_or(Ok(()), |point| Err(io::Error::other(format!("{} is mounted", point.display()))))
}

pub(crate) fn detach(point: &Path) {
    let _ = umount2(point, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW);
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
