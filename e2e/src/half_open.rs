//! Makes a connection go half open at a chosen byte: nothing more passes either way, and neither end is told.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    ToServer,
    ToClient,
}

/// The fault of one proxy or relay, which all of its connections share.
#[derive(Clone, Default)]
pub struct HalfOpen(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// How many more bytes may pass in a direction.
    armed: Option<(Direction, usize)>,
    /// The sockets of the connections that were struck. They stay open, so that their clients see no end.
    struck: Vec<OwnedFd>,
}

impl HalfOpen {
    /// Lets `bytes` more pass in `direction`, and strikes the one connection that carries the next. Others keep working.
    pub fn after(&self, direction: Direction, bytes: usize) {
        self.state().armed = Some((direction, bytes));
    }

    /// Calls off a fault that has not struck yet.
    pub fn disarm(&self) {
        self.state().armed = None;
    }

    /// How many connections have gone half open.
    pub fn count(&self) -> usize {
        self.state().struck.len()
    }

    /// Takes the socket that faces the client.
    pub(crate) fn wrap(&self, socket: TcpStream) -> Wire {
        Wire { socket, fault: self.clone(), is_struck: false }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no panic")
    }
}

impl State {
    fn allowance(&self, direction: Direction) -> usize {
        self.armed.filter(|(armed, _)| *armed == direction).map_or(usize::MAX, |(_, left)| left)
    }

    fn spend(&mut self, direction: Direction, bytes: usize) {
        self.armed.iter_mut().filter(|(armed, _)| *armed == direction).for_each(|(_, left)| *left -= bytes);
    }

    fn strike(&mut self, socket: &TcpStream) {
        self.armed = None;
        self.struck.push(socket.as_fd().try_clone_to_owned().expect("a free descriptor"));
    }
}

pub(crate) struct Wire {
    socket: TcpStream,
    fault: HalfOpen,
    is_struck: bool,
}

impl AsyncRead for Wire {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { socket, fault, is_struck } = self.get_mut();
        if *is_struck {
            return Poll::Pending;
        }
        let before = buffer.filled().len();
        ready!(Pin::new(&mut *socket).poll_read(context, buffer))?;
        let (read, mut state) = (buffer.filled().len() - before, fault.state());
        let passed = read.min(state.allowance(Direction::ToServer));
        state.spend(Direction::ToServer, passed);
        if passed < read {
            state.strike(socket);
            *is_struck = true;
            buffer.set_filled(before + passed);
        }
        if *is_struck && passed == 0 { Poll::Pending } else { Poll::Ready(Ok(())) }
    }
}

impl AsyncWrite for Wire {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let Self { socket, fault, is_struck } = self.get_mut();
        let mut state = fault.state();
        let allowed = bytes.len().min(state.allowance(Direction::ToClient));
        if !*is_struck && allowed == 0 && !bytes.is_empty() {
            state.strike(socket);
            *is_struck = true;
        }
        if *is_struck {
            return Poll::Ready(Ok(bytes.len()));
        }
        let written = ready!(Pin::new(socket).poll_write(context, &bytes[..allowed]))?;
        state.spend(Direction::ToClient, written);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.is_struck { Poll::Ready(Ok(())) } else { Pin::new(&mut self.socket).poll_shutdown(context) }
    }
}
