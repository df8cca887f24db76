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

/// Closes what the agent itself was given by whoever started it. It must run before the spawner opens anything.
pub(super) fn close_inherited_descriptors(_: &SingleThreaded) -> io::Result<()> {
    let names = std::fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let open: Vec<RawFd> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|descriptor| *descriptor > libc::STDERR_FILENO) {
        // SAFETY: no value in this process owns a descriptor yet. The listing's own is closed already, which is harmless.
        unsafe { libc::close(descriptor) };
    }
    Ok(())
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
