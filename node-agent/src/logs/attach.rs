//! The process that writes a container's log. It is forked as a supervisor is, and outlives the agent as one does.
//!
//! It attaches to the container before that starts, and so gets the output as it was written, whatever logging driver
//! Docker has. It serves the run's socket: a connection is greeted once the process is attached, and closes when it ends.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::Duration;

use drover_schemas::protocol::LogStream;
use drover_schemas::{LogPolicy, Time};
use jiff::Timestamp;
use nix::poll::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};

use super::LogWriter;
use crate::state::file;
use crate::supervisor::protocol::RunFiles;

const ANSWER_WITHIN: Duration = Duration::from_secs(20);
const LONGEST_HEAD: usize = 4096;
/// Docker may never close the stream of a container that it did not start, so the run's files are looked at this often.
const CHECK_EVERY_MILLIS: u16 = 2000;
const READ_BYTES: usize = 32 << 10;

#[derive(Serialize, Deserialize)]
pub(crate) struct Attach {
    pub files: RunFiles,
    pub logs: LogPolicy,
    /// Docker's socket.
    pub docker: PathBuf,
    pub container: String,
    /// With a terminal, Docker sends one plain stream.
    pub tty: bool,
}

/// The content of a run's `copied` file, which exists once the process has attached.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Copied {
    /// When the stream ended. The log has all that Docker had read by then.
    pub until: Option<Timestamp>,
}

/// `agent` is the connection that has brought the order. Anything that an agent sends after that is an order to stop.
pub(crate) fn run(order: &Attach, listener: &UnixListener, agent: &impl AsFd) -> io::Result<()> {
    let files = &order.files;
    let mut docker = connect(order)?;
    file::write_atomically(&files.copied(), &Copied { until: None }).map_err(io::Error::other)?;
    let greet = |mut agent: File| agent.write_all(b"\n").is_ok().then_some(agent);
    let mut agents = Vec::from_iter(greet(agent.as_fd().try_clone_to_owned()?.into()));
    let (mut log, mut frames) = (LogWriter::new(&files.dir, &files.task, order.logs), Frames::default());
    let mut buffer = vec![0; READ_BYTES];
    loop {
        let sockets = [docker.as_fd(), listener.as_fd()].into_iter().chain(agents.iter().map(File::as_fd));
        let mut polled: Vec<PollFd<'_>> = sockets.map(|socket| PollFd::new(socket, PollFlags::POLLIN)).collect();
        if poll(&mut polled, CHECK_EVERY_MILLIS) == Ok(0) && (files.ended().exists() || !files.socket().exists()) {
            return Ok(());
        }
        let ready: Vec<bool> = polled.iter().map(|socket| socket.any() == Some(true)).collect();
        for index in (0..agents.len()).rev().filter(|index| ready[index + 2]) {
            if agents.swap_remove(index).read(&mut [0]).is_ok_and(|length| length > 0) {
                return Ok(());
            }
        }
        if ready[1] {
            agents
                .extend(listener.accept().ok().and_then(|(agent, _)| greet(std::os::fd::OwnedFd::from(agent).into())));
        }
        if ready[0] {
            let Ok(length @ 1..) = docker.read(&mut buffer) else { break };
            let time = Time::now().to_string();
            match order.tty {
                true => log.append(&time, LogStream::Stdout, &buffer[..length]),
                false => frames.split(&buffer[..length], |stream, output| log.append(&time, stream, output)),
            }
        }
    }
    let copied = Copied { until: Some(Timestamp::now()) };
    drop(log);
    file::write_atomically(&files.copied(), &copied).map_err(io::Error::other)
}

/// Docker has attached the streams by the time that it answers.
fn connect(Attach { docker, container, .. }: &Attach) -> io::Result<UnixStream> {
    let mut connection = UnixStream::connect(docker)?;
    connection.set_read_timeout(Some(ANSWER_WITHIN))?;
    let request = format!(
        "POST /containers/{container}/attach?stream=1&stdout=1&stderr=1 HTTP/1.1\r\n\
         Host: docker\r\nConnection: Upgrade\r\nUpgrade: tcp\r\nContent-Length: 0\r\n\r\n"
    );
    connection.write_all(request.as_bytes())?;
    // Byte by byte, since the output follows at once.
    let (mut head, mut byte) = (Vec::new(), [0]);
    while !head.ends_with(b"\r\n\r\n") && head.len() < LONGEST_HEAD {
        connection.read_exact(&mut byte)?;
        head.extend(byte);
    }
    match head.split(|byte| *byte == b' ').nth(1) {
        Some(b"101" | b"200") => Ok(connection),
        _ => Err(io::Error::other("Docker has refused to attach")),
    }
}

/// Takes Docker's stream apart. A frame's head has the number of its stream, three zeros, and a length of four bytes.
#[derive(Default)]
pub(super) struct Frames {
    head: Vec<u8>,
    is_stdout: bool,
    /// Of the present frame's content.
    left: usize,
}

impl Frames {
    pub fn split(&mut self, mut bytes: &[u8], mut take: impl FnMut(LogStream, &[u8])) {
        while !bytes.is_empty() {
            let wanted = if self.left > 0 { self.left } else { 8 - self.head.len() };
            let part;
            (part, bytes) = bytes.split_at(wanted.min(bytes.len()));
            if self.left > 0 {
                self.left -= part.len();
                take(if self.is_stdout { LogStream::Stdout } else { LogStream::Stderr }, part);
                continue;
            }
            self.head.extend_from_slice(part);
            if let [stream, _, _, _, a, b, c, d] = self.head[..] {
                (self.is_stdout, self.left) = (stream == 1, u32::from_be_bytes([a, b, c, d]) as usize);
                self.head.clear();
            }
        }
    }
}
