//! The agent's handle on the spawner: the small process from which supervisors are forked.

use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::sync::Mutex;

use crate::supervisor::SUBCOMMAND;
use crate::supervisor::protocol::OWNER_VARIABLE;

/// The process is started when it is first needed and again if it dies. It ends when its socket closes.
pub(crate) struct Spawner {
    data_dir: PathBuf,
    process: Mutex<Option<(Child, UnixStream)>>,
}

impl Spawner {
    pub fn new(data_dir: PathBuf) -> Self {
        Self { data_dir, process: Mutex::default() }
    }

    /// Asks for a supervisor that serves `listener`.
    pub async fn spawn(&self, listener: BorrowedFd<'_>) -> io::Result<()> {
        let mut process = self.process.lock().await;
        if let Some((_, socket)) = &*process
            && hand_over(socket, listener).await.is_ok()
        {
            return Ok(());
        }
        hand_over(&process.insert(start(&self.data_dir)?).1, listener).await
    }

    /// Starts the process ahead of the first task. A failure shows when one is launched.
    pub async fn warm_up(&self) {
        let mut process = self.process.lock().await;
        *process = process.take().or_else(|| start(&self.data_dir).ok());
    }

    pub async fn close(&self) {
        if let Some((mut child, socket)) = self.process.lock().await.take() {
            drop(socket);
            let _ = child.wait().await;
        }
    }
}

/// This very binary, even if an upgrade has replaced its file, in one of the supervisor's roles.
pub(super) fn own_binary() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("drover").arg(SUBCOMMAND).env_clear().current_dir("/");
    command
}

fn start(data_dir: &Path) -> io::Result<(Child, UnixStream)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    let child = own_binary()
        .env(OWNER_VARIABLE, data_dir)
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    Ok((child, UnixStream::from_std(ours)?))
}

async fn hand_over(socket: &UnixStream, listener: BorrowedFd<'_>) -> io::Result<()> {
    let descriptors = [listener.as_raw_fd()];
    let rights = [ControlMessage::ScmRights(&descriptors)];
    let send = || Ok(sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(&[0])], &rights, MsgFlags::MSG_NOSIGNAL, None)?);
    socket.async_io(Interest::WRITABLE, send).await.map(drop)
}
