//! Where an allocation's ports are reached.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use drover_schemas::{AddressMode, Allocation, AllocationSpec};

use crate::runner::Host;

#[derive(Clone, Default)]
pub(crate) struct Addresses {
    pub advertised: Option<IpAddr>,
    pub networks: BTreeMap<String, IpAddr>,
}

impl Addresses {
    pub fn of(host: &drover_schemas::Host) -> Self {
        let networks = host.networks.iter().filter_map(|(name, address)| Some((name.clone(), address.parse().ok()?)));
        Self {
            advertised: host.addresses.first().and_then(|address| address.parse().ok()),
            networks: networks.collect(),
        }
    }

    /// `None` for a port that names no host network.
    pub fn chosen(&self, spec: &AllocationSpec, port: &str) -> Option<IpAddr> {
        let network = spec.group.ports.iter().find(|it| it.name == port)?.host_network.as_ref()?;
        // If the node has lost that network, the port must not appear on a more public one.
        Some(self.networks.get(network).copied().unwrap_or(Ipv4Addr::LOCALHOST.into()))
    }

    /// Without a port, its number is 0.
    pub fn endpoint(&self, spec: &AllocationSpec, port: Option<&str>) -> SocketAddr {
        let address = port.and_then(|port| self.chosen(spec, port)).or(self.advertised);
        let number = port.and_then(|port| spec.ports.get(port)).copied();
        SocketAddr::new(address.unwrap_or(Ipv4Addr::LOCALHOST.into()), number.unwrap_or(0))
    }
}

impl Host {
    /// Within the group's network only once the allocation has an address there.
    pub fn endpoint_of(&self, allocation: &Allocation, port: Option<&str>, mode: AddressMode) -> SocketAddr {
        let (spec, outer) = (&allocation.spec, self.addresses.endpoint(&allocation.spec, port));
        let named = spec.group.ports.iter().find(|it| Some(&*it.name) == port);
        let inside = || named.map_or_else(|| port?.parse().ok(), |named| named.to);
        let inner = self.networks.address(allocation).filter(|_| mode == AddressMode::Alloc);
        inner.map_or(outer, |address| SocketAddr::new(address, inside().unwrap_or(outer.port())))
    }
}
