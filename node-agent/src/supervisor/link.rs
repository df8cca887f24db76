//! A stream of JSON lines that never blocks the supervisor.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use serde::de::DeserializeOwned;

use super::protocol::{Message, line};

pub(super) struct Link {
    stream: File,
    partial: Vec<u8>,
    pub is_open: bool,
}

pub(super) fn nonblocking(descriptor: impl Into<OwnedFd>) -> io::Result<File> {
    let descriptor = descriptor.into();
    fcntl(&descriptor, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(descriptor.into())
}

impl Link {
    pub fn new(descriptor: impl Into<OwnedFd>) -> io::Result<Self> {
        Ok(Self { stream: nonblocking(descriptor)?, partial: Vec::new(), is_open: true })
    }

    /// The whole lines that have arrived.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Vec<T> {
        let outcome = self.stream.read_to_end(&mut self.partial);
        self.is_open &= outcome.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        let rest = self.partial.split_off(self.partial.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1));
        let whole = std::mem::replace(&mut self.partial, rest);
        whole.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()).collect()
    }

    /// An agent that does not read loses its connection, and makes another.
    pub fn send(&mut self, message: &Message) {
        self.is_open &= self.stream.write_all(&line(message)).is_ok();
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
