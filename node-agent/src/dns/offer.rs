//! The name servers that a task is given: the agent's addresses, as far as it answers there and the task reaches them.
//! Finding out blocks.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::PORT;
use super::machine::name_servers;
use crate::addresses;

/// An address that has just come up, as a bridge's does with its first task, is bound well within this time.
const BOUND_WITHIN: Duration = Duration::from_secs(2);

/// Where this process answers.
static BOUND: Mutex<BTreeSet<SocketAddr>> = Mutex::new(BTreeSet::new());
static NEWLY_BOUND: Condvar = Condvar::new();

pub(super) fn note_bound(address: SocketAddr) {
    BOUND.lock().insert(address);
    NEWLY_BOUND.notify_all();
}

fn is_bound(address: &SocketAddr) -> bool {
    let (mut bound, deadline) = (BOUND.lock(), Instant::now() + BOUND_WITHIN);
    while !bound.contains(address) && !NEWLY_BOUND.wait_until(&mut bound, deadline).timed_out() {}
    bound.contains(address)
}

fn is_only_for_host(address: IpAddr) -> bool {
    address.is_loopback() || address.is_unspecified()
}

/// The agent's addresses that a container can ask. Without any, Docker decides.
pub(crate) fn resolvers(addresses: &[SocketAddr], is_on_host_network: bool) -> io::Result<Vec<String>> {
    if addresses.is_empty() {
        return Ok(Vec::new());
    }
    let machine = addresses::of_machine()?;
    let is_there = |it: IpAddr| if is_only_for_host(it) { is_on_host_network } else { machine.contains(&it) };
    let working = addresses.iter().filter(|it| it.port() == PORT && is_there(it.ip()) && is_bound(it));
    Ok(working.map(|it| it.ip().to_string()).collect())
}

/// For a task in its group's network: the agent, or else the host's servers. Never both, since musl asks all at once
/// and takes the first answer. `source` is the address from which the task reaches its host, if it does.
pub(crate) fn reachable_resolvers(addresses: &[SocketAddr], source: Option<IpAddr>) -> io::Result<Vec<String>> {
    let is_routed = |it: IpAddr| source.is_some_and(|source| source.is_ipv4() == it.is_ipv4());
    let own = resolvers(&Vec::from_iter(addresses.iter().copied().filter(|it| is_routed(it.ip()))), false)?;
    if !own.is_empty() {
        return Ok(own);
    }
    let machine = addresses::of_machine()?;
    let suits = |it: &IpAddr| {
        let is_agent = addresses.contains(&SocketAddr::new(*it, PORT));
        !is_only_for_host(*it) && !is_agent && (is_routed(*it) || !machine.contains(it))
    };
    Ok(name_servers(suits)?.iter().map(IpAddr::to_string).collect())
}
