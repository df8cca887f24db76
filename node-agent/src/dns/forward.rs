//! Passes a query on to the host's name servers, and brings their answer back as it is.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use hickory_proto::op::{Query, ResponseCode};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};
use parking_lot::Mutex;
use ring::rand::SystemRandom;
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::{sleep, timeout};

use super::answer::Transport;
use super::{read_message, write_message};

/// Less than the 5 s for which a client waits, so that it hears of the failure.
const ANSWER_WITHIN: Duration = Duration::from_secs(4);
/// After this long the next server is asked too.
const ASK_NEXT_AFTER: Duration = Duration::from_millis(500);
const HEADER_BYTES: usize = 12;
/// Each query holds a socket for each server that it asks.
const MOST_QUERIES: usize = 512;
/// So that neither one task nor a loop of forwarders takes all the turns.
const MOST_QUERIES_OF_A_CLIENT: usize = 128;

/// Counts the queries that are under way, by their client.
#[derive(Clone, Default)]
pub(super) struct Turns(Arc<Mutex<HashMap<IpAddr, usize>>>);

pub(super) struct Turn(Turns, IpAddr);

impl Turns {
    pub fn take(&self, client: IpAddr) -> Option<Turn> {
        let mut counts = self.0.lock();
        let has_room = counts.values().sum::<usize>() < MOST_QUERIES
            && counts.get(&client).is_none_or(|own| *own < MOST_QUERIES_OF_A_CLIENT);
        has_room.then(|| {
            *counts.entry(client).or_default() += 1;
            Turn(self.clone(), client)
        })
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut counts = self.0.0.lock();
        if let Some(count @ 2..) = counts.remove(&self.1) {
            counts.insert(self.1, count - 1);
        }
    }
}

/// `None` if no server has an answer in time.
pub(super) async fn forward(query: &[u8], servers: &[SocketAddr], transport: Transport) -> Option<Vec<u8>> {
    // The client's id may be easy to guess.
    let id: [u8; 2] = ring::rand::generate(&SystemRandom::new()).ok()?.expose();
    let own = [&id[..], query.get(2..)?].concat();
    let in_turn = async {
        let (mut waiting, mut asked) = (servers.iter(), FuturesUnordered::new());
        loop {
            asked.extend(waiting.next().map(|server| ask(*server, &own, transport)));
            tokio::select! {
                reply = asked.next() => if let Some(reply) = reply?.filter(|reply| !is_failure(reply)) {
                    return Some(reply);
                },
                () = sleep(ASK_NEXT_AFTER) => {}
            }
        }
    };
    let reply = timeout(ANSWER_WITHIN, in_turn).await.ok()??;
    Some([&query[..2], &reply[2..]].concat())
}

async fn ask(server: SocketAddr, query: &[u8], transport: Transport) -> Option<Vec<u8>> {
    if transport == Transport::Tcp {
        let mut stream = TcpStream::connect(server).await.ok()?;
        write_message(&mut stream, query).await?;
        return read_message(&mut stream).await.filter(|reply| answers(reply, query));
    }
    // A socket of its own has a port that cannot be guessed, and hears only that server.
    let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await.ok()?;
    socket.connect(server).await.ok()?;
    socket.send(query).await.ok()?;
    loop {
        let mut reply = Vec::with_capacity(u16::MAX.into());
        socket.recv_buf(&mut reply).await.ok()?;
        if answers(&reply, query) {
            return Some(reply);
        }
    }
}

fn answers(reply: &[u8], query: &[u8]) -> bool {
    let question = |message: &[u8]| {
        let mut decoder = BinDecoder::new(message);
        decoder.read_slice(HEADER_BYTES).ok()?;
        Query::read(&mut decoder).ok()
    };
    let is_response = reply.len() >= HEADER_BYTES && reply[..2] == query[..2] && reply[2] & 0x80 != 0;
    // A server that does not understand a query may leave the question out.
    is_response && (reply.len() == HEADER_BYTES || question(reply) == question(query))
}

/// Another server may do better.
fn is_failure(reply: &[u8]) -> bool {
    [ResponseCode::ServFail, ResponseCode::Refused, ResponseCode::NotImp]
        .iter()
        .any(|code| code.low() == reply[3] & 0xf)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_client_cannot_take_all_the_turns() {
        let (turns, [greedy, other]) = (Turns::default(), [[10, 0, 0, 1], [10, 0, 0, 2]].map(IpAddr::from));
        let taken = Vec::from_iter(std::iter::from_fn(|| turns.take(greedy)));
        assert!(taken.len() == MOST_QUERIES_OF_A_CLIENT && turns.take(other).is_some());
        drop(taken);
        assert!(turns.0.lock().is_empty());
    }
}
