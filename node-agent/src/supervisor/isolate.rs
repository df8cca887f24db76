//! The namespaces of an `exec` task, and the file system that it sees.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::Signal;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Pid, pivot_root};

use super::protocol::{Isolation, Launch};
use super::rights;
use super::sys::{self, SingleThreaded};
use crate::driver::Bind;
use crate::setup::{ISOLATED_WORK_DIR, LOCAL_DIR, SECRETS_DIR, SHARED_DIR};

/// What a task sees of the host, read-only.
const SYSTEM: [&str; 8] = ["/bin", "/sbin", "/lib", "/lib32", "/lib64", "/usr", "/etc", "/opt"];
const DEVICES: [&str; 6] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
const LINKS: [(&str, &str); 5] = [
    ("dev/ptmx", "pts/ptmx"),
    ("dev/fd", "/proc/self/fd"),
    ("dev/stdin", "/proc/self/fd/0"),
    ("dev/stdout", "/proc/self/fd/1"),
    ("dev/stderr", "/proc/self/fd/2"),
];
const HARMLESS: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV);
const READ_ONLY: MsFlags = MsFlags::MS_BIND.union(MsFlags::MS_REMOUNT).union(MsFlags::MS_RDONLY);
const NONE: Option<&str> = None;

/// Gives this process's later children a PID namespace, and starts its first process.
///
/// The task is not that one, because the kernel would keep from it every signal that it has no handler for.
pub(super) fn start_init(process: &SingleThreaded) -> io::Result<Pid> {
    unshare(CloneFlags::CLONE_NEWPID)?;
    if let Some(init) = process.fork()? {
        return Ok(init);
    }
    // The end of the supervisor, however it comes, is then the end of the whole namespace.
    if nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).is_ok() && sys::close_all_descriptors(process).is_ok() {
        sys::reap_children_automatically(true);
        loop {
            nix::unistd::pause();
        }
    }
    sys::exit_at_once(1)
}

/// Tries, in a process that then ends, each thing that a host may refuse.
pub(super) fn rehearse() -> io::Result<()> {
    unshare(CloneFlags::CLONE_NEWPID)?;
    leave_host_namespaces()?;
    memory(Path::new("/proc"), "mode=755")?;
    terminals(Path::new("/proc/pts"))?;
    move_into(Path::new("/proc"))?;
    make_read_only(Path::new("/"))?;
    rights::give_up(None, true)
}

fn leave_host_namespaces() -> io::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWIPC)?;
    Ok(mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?)
}

/// Builds the task's root in memory and moves into it. Nothing else of the host stays reachable.
pub(super) fn enclose(launch: &Launch, isolation: &Isolation) -> io::Result<()> {
    leave_host_namespaces()?;
    if let Some(name) = launch.network.as_ref().and_then(|network| network.hostname.as_ref()) {
        unshare(CloneFlags::CLONE_NEWUTS).and_then(|()| nix::unistd::sethostname(name))?;
    }
    let mask = umask(Mode::S_IWGRP | Mode::S_IWOTH);
    // Only this namespace sees the mount, so the tasks of an allocation can share the folder.
    let root = &launch.files.dir.join("root");
    let inside = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
    memory(root, "mode=755")?;
    for path in SYSTEM.map(Path::new) {
        match fs::read_link(path) {
            Ok(target) => symlink(target, inside(path))?,
            Err(_) if path.is_dir() => bind(path, &inside(path))?,
            Err(_) => {}
        }
    }
    // It is often a link into /run.
    if let Some(resolver) = fs::canonicalize("/etc/resolv.conf").ok().filter(|real| !inside(real).exists()) {
        bind(&resolver, &inside(&resolver))?;
    }
    for hidden in isolation.hidden.iter().map(|path| inside(path)) {
        if hidden.is_dir() {
            memory(&hidden, "mode=0")?;
        } else if hidden.exists() {
            bind(Path::new("/dev/null"), &hidden)?;
        }
    }
    for point in mounts_below(root)? {
        // A mount that a later one covers cannot be reached, by us or by the task.
        make_read_only(&point).or_else(|error| if point.exists() { Err(error) } else { Ok(()) })?;
    }

    for device in DEVICES.map(Path::new).into_iter().filter(|device| device.exists()) {
        bind(device, &inside(device))?;
        // It can still be written to, but its owner cannot change the host's node.
        mount(NONE, &inside(device), NONE, READ_ONLY, NONE)?;
    }
    terminals(&root.join("dev/pts"))?;
    LINKS.into_iter().try_for_each(|(link, target)| symlink(target, root.join(link)))?;
    ["tmp", "dev/shm"].into_iter().try_for_each(|name| memory(&root.join(name), "mode=1777"))?;
    fs::create_dir(root.join("proc"))?;
    mount(Some("proc"), &root.join("proc"), Some("proc"), HARMLESS | MsFlags::MS_NOEXEC | MsFlags::MS_RDONLY, NONE)?;
    bind(&launch.work_dir, &inside(ISOLATED_WORK_DIR.as_ref()))?;
    bind(&launch.work_dir.with_file_name(SHARED_DIR), &root.join(SHARED_DIR))?;
    [LOCAL_DIR, SECRETS_DIR]
        .into_iter()
        .try_for_each(|name| symlink(Path::new(ISOLATED_WORK_DIR).join(name), root.join(name)))?;

    let parked = |position: usize| PathBuf::from(format!("/.volume-{position}"));
    isolation.binds.iter().enumerate().try_for_each(|(at, it)| bind(&it.source, &inside(&parked(at))))?;
    move_into(root)?;
    // Only now, when no link in a target's path can lead to the host. In /proc one still would.
    memory(Path::new("/proc"), "mode=0")?;
    let mut closed = Vec::new();
    for (at, Bind { target, read_only, .. }) in isolation.binds.iter().enumerate() {
        let in_target = |error: io::Error| io::Error::other(format!("cannot mount {}: {error}", target.display()));
        let real = place(&parked(at), target).map_err(in_target)?;
        closed.extend(read_only.then_some(real));
    }
    umount2("/proc", MntFlags::MNT_DETACH)?;
    closed.iter().try_for_each(|target| close(target))?;
    umask(mask);
    make_read_only(Path::new("/"))
}

/// Returns where the target really is.
fn place(parked: &Path, target: &Path) -> io::Result<PathBuf> {
    bind(parked, target)?;
    umount2(parked, MntFlags::MNT_DETACH)?;
    fs::remove_dir(parked).or_else(|_| fs::remove_file(parked))?;
    let real = Some(target.canonicalize()?).filter(|real| !real.starts_with("/proc"));
    real.ok_or_else(|| io::Error::other("nothing can be mounted in /proc"))
}

fn close(volume: &Path) -> io::Result<()> {
    crate::mounts::below(volume)?.iter().try_for_each(|point| make_read_only(point))?;
    // Without `HARMLESS`, which would make a block device unusable.
    Ok(mount(NONE, volume, NONE, READ_ONLY | MsFlags::MS_NOSUID, NONE)?)
}

fn move_into(root: &Path) -> io::Result<()> {
    std::env::set_current_dir(root)?;
    pivot_root(".", ".")?;
    Ok(umount2(".", MntFlags::MNT_DETACH)?)
}

fn memory(at: &Path, options: &str) -> io::Result<()> {
    fs::create_dir_all(at)?;
    Ok(mount(Some("tmpfs"), at, Some("tmpfs"), HARMLESS, Some(options))?)
}

/// Pseudo-terminals of the task's own. Their number is bounded, since the whole host has only a few thousand.
fn terminals(at: &Path) -> io::Result<()> {
    fs::create_dir_all(at)?;
    let (flags, options) = (MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC, "newinstance,ptmxmode=0666,mode=0600,max=256");
    Ok(mount(Some("devpts"), at, Some("devpts"), flags, Some(options))?)
}

fn bind(source: &Path, at: &Path) -> io::Result<()> {
    fs::create_dir_all(if source.is_dir() { at } else { at.parent().unwrap_or(at) })?;
    if !at.exists() {
        fs::File::create(at)?;
    }
    Ok(mount(Some(source), at, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)?)
}

fn make_read_only(point: &Path) -> io::Result<()> {
    Ok(mount(NONE, point, NONE, HARMLESS | READ_ONLY, NONE)?)
}

fn mounts_below(root: &Path) -> io::Result<Vec<PathBuf>> {
    let below = crate::mounts::below(root)?;
    if below.is_empty() { Err(io::Error::other("its mounts are not listed")) } else { Ok(below) }
}
