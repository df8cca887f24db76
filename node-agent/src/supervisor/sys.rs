//! The supervisor's system calls that Rust cannot check.

use std::io::{self, IoSliceMut};
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use nix::unistd::{ForkResult, Pid};

use crate::driver::ExitStatus;

/// Proof that this process has one thread. Nothing in the supervisor's modules starts another.
pub(super) struct SingleThreaded(PhantomData<*const ()>);

impl SingleThreaded {
    pub fn check() -> io::Result<Self> {
        match std::fs::read_dir("/proc/self/task")?.count() {
            1 => Ok(Self(PhantomData)),
            _ => Err(io::Error::other("the spawner must start before any thread")),
        }
    }

    /// The child's pid in the parent, and `None` in the child.
    pub fn fork(&self) -> io::Result<Option<Pid>> {
        // SAFETY: with one thread, no lock can be held by a thread that the child lacks, so the child may run any code.
        Ok(match unsafe { nix::unistd::fork() }? {
            ForkResult::Parent { child } => Some(child),
            ForkResult::Child => None,
        })
    }
}

/// Closes all but the standard three. It is for a process that has opened nothing yet, or that never returns to the
/// code that did.
pub(super) fn close_all_descriptors(process: &SingleThreaded) -> io::Result<()> {
    let names = std::fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let open: Vec<RawFd> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    open.into_iter()
        .filter(|descriptor| *descriptor > libc::STDERR_FILENO)
        .for_each(|descriptor| close_parents(process, descriptor));
    Ok(())
}

/// Closes a descriptor that only code which this process never returns to has a value for.
pub(super) fn close_parents(_: &SingleThreaded, descriptor: RawFd) {
    // SAFETY: no value that owns it is used or dropped again. If it is closed already, nothing happens.
    unsafe { libc::close(descriptor) };
}

/// `None` when the socket has closed, and `Some(None)` if a message's descriptor was lost to a limit.
pub(super) fn receive_descriptor(socket: &impl AsRawFd) -> io::Result<Option<Option<OwnedFd>>> {
    let (mut byte, mut space) = ([0], nix::cmsg_space!(RawFd));
    let mut parts = [IoSliceMut::new(&mut byte)];
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut parts, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let received = message.cmsgs().into_iter().flatten().find_map(|control| match control {
        ControlMessageOwned::ScmRights(descriptors) => descriptors.first().copied(),
        _ => None,
    });
    // SAFETY: the kernel has just made this descriptor for us, and nothing else knows of it.
    Ok((message.bytes > 0).then(|| received.map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) })))
}

/// Undoes the ignoring and blocking of signals, both of which survive an exec.
pub(super) fn reset_signals() {
    // All zeros is the default disposition, and larger than the kernel's structure on every architecture.
    let default = [0u64; 8];
    for number in 1..=64 {
        // SAFETY: the call only reads `default`, and the default disposition runs no code of ours. It is made directly
        // because libc refuses to touch the two signals that its own `posix_spawn` leaves ignored.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, number, default.as_ptr(), std::ptr::null::<u64>(), 8usize) };
    }
    let _ = SigSet::empty().thread_set_mask();
}

pub(super) fn reap_children_automatically(automatically: bool) {
    // SAFETY: neither disposition runs code of ours.
    let _ = unsafe { signal(Signal::SIGCHLD, if automatically { SigHandler::SigIgn } else { SigHandler::SigDfl }) };
}

/// Reaps a child that has ended, if there is one. Fails with `ECHILD` when none is left at all.
///
/// nix's own wrapper reaps a child that a real-time signal killed, and then fails without saying which it was.
pub(super) fn reap() -> Result<Option<(Pid, ExitStatus)>, Errno> {
    let mut status = 0;
    // SAFETY: `status` is a valid place for the call to write to.
    let pid = Errno::result(unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG | libc::__WALL) })?;
    let status = if libc::WIFEXITED(status) {
        ExitStatus::Code(libc::WEXITSTATUS(status))
    } else {
        ExitStatus::Signal(libc::WTERMSIG(status))
    };
    Ok((pid > 0).then(|| (Pid::from_raw(pid), status)))
}

/// Ends a forked process without running what belongs to its parent's exit.
pub(super) fn exit_at_once(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

/// Takes every capability out of the bounding set, so that even a task of uid 0 has none after its exec.
pub(super) fn drop_all_capabilities() -> io::Result<()> {
    for capability in 0..64 {
        // SAFETY: this option takes only numbers.
        match Errno::result(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability as libc::c_ulong, 0, 0, 0) }) {
            Ok(_) | Err(Errno::EINVAL) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Empties the sets that would carry a capability across an exec despite the bounding set.
pub(super) fn clear_capabilities() -> io::Result<()> {
    // The header names version 3 and this process.
    let (header, sets) = ([0x2008_0522u32, 0], [0u32; 6]);
    // SAFETY: both arrays have the size and layout that version 3 of the call reads.
    Errno::result(unsafe { libc::syscall(libc::SYS_capset, header.as_ptr(), sets.as_ptr()) })
        .map(drop)
        .map_err(Into::into)
}

/// Makes standard input the controlling terminal of this session.
pub(super) fn take_terminal() -> io::Result<()> {
    // SAFETY: this request takes only a number.
    Errno::result(unsafe { libc::ioctl(libc::STDIN_FILENO, libc::TIOCSCTTY, 0) }).map(drop).map_err(Into::into)
}

pub(crate) fn resize_terminal(terminal: &impl AsRawFd, columns: u16, rows: u16) {
    let size = libc::winsize { ws_col: columns, ws_row: rows, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: this request reads one `winsize`.
    unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSWINSZ, &raw const size) };
}

/// 0 where the kernel has no Landlock.
pub(crate) fn landlock_version() -> u32 {
    const ASK_FOR_VERSION: u32 = 1;
    // SAFETY: with this flag the call reads no memory and makes no descriptor.
    let version =
        unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, std::ptr::null::<u8>(), 0usize, ASK_FOR_VERSION) };
    u32::try_from(version).unwrap_or(0)
}
