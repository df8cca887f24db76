//! What forwarding has to know of this machine: its name servers, and which clients are on it. Finding out blocks.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use nix::sys::socket::SockaddrStorage;

use super::PORT;
use crate::runner::Host;

#[derive(Default)]
pub(super) struct Machine {
    pub upstreams: Vec<SocketAddr>,
    /// Each is an address and its mask, as IPv6.
    ranges: Vec<(u128, u128)>,
}

impl Machine {
    pub fn find(host: &Host) -> Self {
        let (settings, own) = (&host.networks.settings, &host.networks.dns);
        let listed = match &settings.dns_upstreams[..] {
            [] => name_servers(|address| !own.contains(&SocketAddr::new(*address, PORT)))
                .iter()
                .map(|it| SocketAddr::new(*it, PORT))
                .collect(),
            given => given.to_vec(),
        };
        let ip = |it: Option<SockaddrStorage>| {
            let (v4, v6) =
                (it?.as_sockaddr_in().map(|it| it.ip().into()), it?.as_sockaddr_in6().map(|it| it.ip().into()));
            v4.or(v6)
        };
        let ranges = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|interface| {
            let (name, address): (_, IpAddr) = (&*interface.interface_name, ip(interface.address)?);
            // Another interface's link-local addresses are in the same range.
            let is_ambiguous = matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local());
            let is_inner = Some(address) != host.addresses.advertised
                && !is_ambiguous
                && (name == settings.bridge || name == "docker0" || joins_only_containers(name));
            Some((bits(address), ip(interface.netmask).filter(|_| is_inner).map_or(u128::MAX, mask)))
        });
        Self { upstreams: listed.into_iter().filter(|it| !own.contains(it)).collect(), ranges: ranges.collect() }
    }

    /// Whether it is the machine itself, or on one of its bridges for containers.
    pub fn has(&self, client: IpAddr) -> bool {
        client.is_loopback() || self.ranges.iter().any(|(address, mask)| (bits(client) ^ address) & mask == 0)
    }
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().to_bits(),
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

fn mask(mask: IpAddr) -> u128 {
    if mask.is_ipv4() { bits(mask) | (u128::MAX << 32) } else { bits(mask) }
}

/// Docker and CNI call each port of their bridges `veth...`. A bridge with any other port leads to other machines.
fn joins_only_containers(interface: &str) -> bool {
    let ports = Path::new("/sys/class/net").join(interface).join("brif").read_dir();
    ports.is_ok_and(|ports| ports.flatten().all(|port| port.file_name().as_encoded_bytes().starts_with(b"veth")))
}

/// Those of the host that `suits` takes.
pub(super) fn name_servers(suits: impl Fn(&IpAddr) -> bool) -> Vec<IpAddr> {
    let named_in = |path: &str| {
        let text = std::fs::read_to_string(path).unwrap_or_default();
        let named =
            text.lines().filter_map(|line| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok());
        Some(Vec::from_iter(named.filter(&suits))).filter(|all| !all.is_empty())
    };
    // The second has the servers behind systemd's stub.
    ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"].into_iter().find_map(named_in).unwrap_or_default()
}
