//! What forwarding has to know of this machine: its name servers, and which clients are on it. Finding out blocks.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use nix::sys::socket::SockaddrStorage;

use super::PORT;
use crate::addresses::ip_of;
use crate::lifecycle::Resource;
use crate::runner::Host;

pub(super) struct Machine {
    pub upstreams: Vec<SocketAddr>,
    /// Each is an address and its mask, as IPv6.
    ranges: Vec<(u128, u128)>,
}

impl Machine {
    pub fn find(host: &Host) -> io::Result<Self> {
        let (settings, own) = (&host.networks.settings, &host.networks.dns);
        let listed = match &settings.dns_upstreams[..] {
            [] => name_servers(|address| !own.contains(&SocketAddr::new(*address, PORT)))?
                .iter()
                .map(|it| SocketAddr::new(*it, PORT))
                .collect(),
            given => given.to_vec(),
        };
        let ip = |it: Option<SockaddrStorage>| ip_of(&it?);
        let ranges = nix::ifaddrs::getifaddrs()?.filter_map(|interface| {
            let (name, address): (_, IpAddr) = (&*interface.interface_name, ip(interface.address)?);
            // Another interface's link-local addresses are in the same range.
            let is_ambiguous = matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local());
            let is_inner = Some(address) != host.addresses.advertised
                && !is_ambiguous
                && (name == settings.bridge || name == "docker0" || joins_only_containers(name));
            Some((bits(address), ip(interface.netmask).filter(|_| is_inner).map_or(u128::MAX, mask)))
        });
        Ok(Self { upstreams: listed.into_iter().filter(|it| !own.contains(it)).collect(), ranges: ranges.collect() })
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

/// Those of the host that `suits` takes. It fails if the agent lacks the means to read them.
pub(super) fn name_servers(suits: impl Fn(&IpAddr) -> bool) -> io::Result<Vec<IpAddr>> {
    // The second has the servers behind systemd's stub.
    for path in ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"] {
        let text = match std::fs::read_to_string(path) {
            Err(error) if Resource::lacking_in(&error).is_some() => return Err(error),
            read => read.unwrap_or_default(),
        };
        let named =
            text.lines().filter_map(|line| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok());
        let suitable: Vec<IpAddr> = named.filter(&suits).collect();
        if !suitable.is_empty() {
            return Ok(suitable);
        }
    }
    Ok(Vec::new())
}
