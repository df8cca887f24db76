//! Where an allocation's ports are reached.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use drover_schemas::{AddressMode, Allocation, AllocationSpec, Driver, Group, GroupService, InstanceStatus, Task};
use nix::sys::socket::SockaddrStorage;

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
        let number = port.and_then(|port| spec.ports.get(port).copied().or_else(|| port.parse().ok()));
        SocketAddr::new(address.unwrap_or(Ipv4Addr::LOCALHOST.into()), number.unwrap_or(0))
    }
}

/// Those of all the machine's interfaces, at present.
pub(crate) fn of_machine() -> std::io::Result<Vec<IpAddr>> {
    Ok(nix::ifaddrs::getifaddrs()?.filter_map(|interface| ip_of(&interface.address?)).collect())
}

pub(crate) fn ip_of(address: &SockaddrStorage) -> Option<IpAddr> {
    let v4 = address.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
    v4.or_else(|| address.as_sockaddr_in6().map(|it| it.ip().into()))
}

/// The task at whose container's address a service is listed.
pub(crate) fn container_of<'a>(service: &GroupService, group: &'a Group) -> Option<&'a Task> {
    service.task_in(group).filter(|it| it.driver == Driver::Docker && service.address_mode == AddressMode::Driver)
}

impl Host {
    /// Within the group's network, or the task's container, only once that has an address.
    pub fn endpoint_of(
        &self,
        allocation: &Allocation,
        port: Option<&str>,
        mode: AddressMode,
        task: &str,
    ) -> SocketAddr {
        let (spec, outer) = (&allocation.spec, self.addresses.endpoint(&allocation.spec, port));
        let inside = spec.group.ports.iter().find(|it| Some(&*it.name) == port).and_then(|named| named.to);
        match mode {
            AddressMode::Host => outer,
            AddressMode::Alloc => self
                .networks
                .address(allocation)
                .map_or(outer, |it| SocketAddr::new(it, inside.unwrap_or(outer.port()))),
            AddressMode::Driver => {
                let located = self.networks.containers.of(allocation.metadata.uid.as_deref().unwrap_or_default(), task);
                SocketAddr::new(located.and_then(|(_, it)| it).unwrap_or(outer.ip()), inside.unwrap_or(outer.port()))
            }
        }
    }

    pub fn endpoint_of_service(&self, allocation: &Allocation, service: &GroupService) -> SocketAddr {
        let task = service.task_in(&allocation.spec.group).map_or("", |task| &task.name);
        self.endpoint_of(allocation, service.port.as_deref(), service.address_mode, task)
    }

    /// Gives each instance its endpoint. That stays empty, which lists nothing, while a container's address is not known.
    pub fn fill_endpoints(&self, allocation: &Allocation, instances: &mut [InstanceStatus]) {
        let (group, uid) = (&allocation.spec.group, allocation.metadata.uid.as_deref().unwrap_or_default());
        for instance in instances {
            let Some(service) = group.services.iter().find(|service| service.name == instance.name) else { continue };
            instance.endpoint.clear();
            if container_of(service, group).is_some_and(|task| self.networks.containers.of(uid, &task.name).is_none()) {
                continue;
            }
            instance.endpoint = self.endpoint_of_service(allocation, service).to_string();
        }
    }
}
