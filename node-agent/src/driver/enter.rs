//! The agent's side of a command that runs beside a process task: its pipes or its terminal.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Stdio;
use std::time::Duration;

use bytes::Bytes;
use drover_client::Frame;
use futures::StreamExt;
use nix::fcntl::OFlag;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::process::Child;
use tokio::sync::mpsc;

use super::Terminal;
use super::spawner::own_binary;
use crate::supervisor::protocol::{Entry, Launch, ProcessId};
use crate::supervisor::{ENTER, ENTRY_VARIABLE, TRY_ISOLATION, resize_terminal};

/// Once the command has ended, a silence this long ends its output, which something that it left may hold open.
const LAST_OUTPUT_WITHIN: Duration = Duration::from_millis(100);

pub(super) async fn try_isolation() -> Result<(), String> {
    let output = own_binary()
        .arg(TRY_ISOLATION)
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output()
        .await
        .map_err(|error| error.to_string())?;
    let cause = String::from_utf8_lossy(&output.stderr);
    output
        .status
        .success()
        .then_some(())
        .ok_or_else(|| format!("this host cannot isolate: {}", cause.trim().trim_start_matches("error: ")))
}

/// Ends the command if the session is given up.
struct Session(Child);

impl Drop for Session {
    fn drop(&mut self) {
        // It has an id only until it is reaped.
        if let Some(pid) = self.0.id() {
            let _ = kill(Pid::from_raw(pid.cast_signed()), Signal::SIGTERM);
        }
    }
}

pub(super) async fn run(mut launch: Launch, task: ProcessId, terminal: Terminal) -> Result<i32, String> {
    let Terminal { options, mut input, output } = terminal;
    let mut words = options.command.into_iter();
    (launch.command, launch.args) = (words.next().unwrap_or_default(), words.collect());
    launch.env.extend(options.tty.then(|| ("TERM".into(), "xterm".into())));
    let (mut session, stdin, [stdout, stderr]) =
        start(&Entry { launch, task, tty: options.tty }).map_err(|error| format!("cannot start it: {error}"))?;

    let feed = async {
        let mut stdin = Some(stdin);
        while let Some(frame) = input.next().await {
            match (frame, &mut stdin) {
                (Frame::Stdin(data), Some(stdin)) => drop(stdin.write_all(&data).await),
                (Frame::Resize(columns, rows), Some(stdin)) => resize_terminal(stdin, columns, rows),
                (Frame::StdinClosed, Some(stdin)) if options.tty => drop(stdin.write_all(b"\x04").await),
                (Frame::StdinClosed, _) => stdin = None,
                _ => {}
            }
        }
    };
    let ended = tokio_util::sync::CancellationToken::new();
    let wait = async {
        let status = session.0.wait().await;
        ended.cancel();
        status.map_err(|error| error.to_string())?.code().ok_or_else(|| "it was killed".to_owned())
    };
    let work = async {
        tokio::join!(wait, copy(stdout, Frame::Stdout, &output, &ended), copy(stderr, Frame::Stderr, &output, &ended)).0
    };
    tokio::select! {
        outcome = work => outcome,
        () = feed => Err("the client has left".into()),
    }
}

async fn copy(
    from: Option<pipe::Receiver>,
    frame: fn(Bytes) -> Frame,
    to: &mpsc::Sender<Frame>,
    ended: &tokio_util::sync::CancellationToken,
) {
    let Some(mut from) = from else { return };
    loop {
        let mut piece = Vec::with_capacity(32 << 10);
        let silence = async {
            ended.cancelled().await;
            tokio::time::sleep(LAST_OUTPUT_WITHIN).await;
        };
        let length = tokio::select! {
            biased;
            length = from.read_buf(&mut piece) => length.unwrap_or(0),
            () = silence => 0,
        };
        if length == 0 || to.send(frame(piece.into())).await.is_err() {
            return;
        }
    }
}

/// A terminal has one output, and pipes have two.
fn start(entry: &Entry) -> io::Result<(Session, pipe::Sender, [Option<pipe::Receiver>; 2])> {
    let mut command = own_binary();
    command.arg(ENTER).env(ENTRY_VARIABLE, serde_json::to_string(entry)?);
    let (stdin, outputs) = if entry.tty {
        let ours = nix::pty::posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        nix::pty::grantpt(&ours).and_then(|()| nix::pty::unlockpt(&ours))?;
        let theirs = std::fs::File::options()
            .read(true)
            .write(true)
            .custom_flags(OFlag::O_NOCTTY.bits())
            .open(nix::pty::ptsname_r(&ours)?)?;
        command.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs);
        let ours = OwnedFd::from(ours);
        (
            pipe::Sender::from_owned_fd_unchecked(ours.try_clone()?)?,
            [Some(pipe::Receiver::from_owned_fd_unchecked(ours)?), None],
        )
    } else {
        let ((their_in, stdin), (stdout, their_out), (stderr, their_err)) = (io::pipe()?, io::pipe()?, io::pipe()?);
        command.stdin(their_in).stdout(their_out).stderr(their_err);
        let receiver = |pipe: io::PipeReader| pipe::Receiver::from_owned_fd(pipe.into()).map(Some);
        (pipe::Sender::from_owned_fd(stdin.into())?, [receiver(stdout)?, receiver(stderr)?])
    };
    Ok((Session(command.spawn()?), stdin, outputs))
}
