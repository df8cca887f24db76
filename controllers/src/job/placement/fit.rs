//! Whether a node can take one allocation of a group, and what rules it out if not.

use drover_schemas::names::DEFAULT_POOL;
use drover_schemas::{Driver, Grants, Resources};

use super::grant::{self, Taken};
use super::volumes::Lack;
use crate::View;
use crate::view::{NodeRecord, Template, Usage};

/// The first thing that rules a node out.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::job) enum Obstacle {
    NotReady,
    Draining,
    Cordoned,
    Pool,
    /// By its position in the group's list.
    Constraint(usize),
    Driver(Driver),
    Network,
    /// By the position of the port.
    HostNetwork(usize),
    /// By the position of a volume that is not for this node.
    NoVolume(usize),
    DiskPressure,
    Exhausted,
    Lagging,
    /// Its agent does not know every field of the group.
    Outdated,
    Volume(usize, Lack),
    DistinctHosts,
    /// By its position in the group's list.
    DistinctProperty(usize),
    Promised,
    Cpu,
    Memory,
    Cores,
    /// By the positions of the task and of its request.
    Device(usize, usize),
    Port(u16),
    DynamicPorts,
    /// It has the room, but a job that is ahead in the queue waits for that.
    Reserved,
}

impl Obstacle {
    /// Whether it could end with another job's allocation.
    pub(super) fn is_lack_of_room(self) -> bool {
        self >= Self::Promised
    }

    pub(super) fn yields_to_preemption(self) -> bool {
        (Self::Cpu..Self::DynamicPorts).contains(&self)
    }

    /// Whether the node is one that the group is meant for, only not at present.
    pub fn is_passing(self) -> bool {
        self >= Self::DiskPressure
    }

    pub fn describe(self, Template { group, resources, .. }: &Template) -> String {
        match self {
            Self::NotReady => "not being ready".into(),
            Self::Draining => "a drain".into(),
            Self::Cordoned => "a cordon".into(),
            Self::Pool => format!("the node pool (needs {})", group.node_pool.as_deref().unwrap_or(DEFAULT_POOL)),
            Self::Network => format!("the network {}", group.network.as_ref().map_or("", |network| &network.mode)),
            Self::Cores => format!("cores (needs {})", group.tasks.iter().map(|it| it.resources.cores).sum::<u32>()),
            Self::Device(task, position) => {
                let request = &group.tasks[task].resources.devices[position];
                format!("the device {} (needs {})", request.name, request.count())
            }
            Self::Constraint(position) => format!("the constraint {:.200}", group.constraints[position].to_string()),
            Self::Driver(driver) => format!("the driver {}", driver.name()),
            Self::HostNetwork(position) => {
                format!("the host network {:?}", group.ports[position].host_network.as_deref().unwrap_or_default())
            }
            Self::NoVolume(position) => Lack::Elsewhere.describe(&group.volumes[position]),
            Self::Volume(position, lack) => lack.describe(&group.volumes[position]),
            Self::DiskPressure => "a nearly full disk".into(),
            Self::Exhausted => "exhausted resources".into(),
            Self::Lagging => "a lagging agent".into(),
            Self::Outdated => "an agent of too old a release".into(),
            Self::DistinctHosts => "distinctHosts".into(),
            Self::DistinctProperty(position) => {
                format!("distinctProperties ({})", group.distinct_properties[position].key)
            }
            Self::Promised => "a preemption by another job".into(),
            Self::Cpu => format!("cpu (needs {})", resources.cpu),
            Self::Memory => format!("memory (needs {})", resources.memory),
            Self::Port(port) => format!("port {port} (in use)"),
            Self::DynamicPorts => "a lack of free ports".into(),
            Self::Reserved => "a reservation".into(),
        }
    }
}

/// Whether the node could take the group if it were empty enough.
pub(in crate::job) fn suitability(view: &View, node: &NodeRecord, template: &Template) -> Result<(), Obstacle> {
    let refuse = |applies: bool, obstacle: Obstacle| if applies { Err(obstacle) } else { Ok(()) };
    refuse(!node.is_ready || node.handle.deleting, Obstacle::NotReady)?;
    refuse(node.is_closed(), if node.spec.drain.is_some() { Obstacle::Draining } else { Obstacle::Cordoned })?;
    refuse(!template.is_for_pool(&node.labels), Obstacle::Pool)?;
    template.broken_constraint(&node.labels).map_or(Ok(()), |position| Err(Obstacle::Constraint(position)))?;
    for driver in template.group.tasks.iter().map(|task| task.driver) {
        refuse(!node.status.drivers.get(driver.name()).is_some_and(|status| status.healthy), Obstacle::Driver(driver))?;
    }
    if let Some(network) = &template.group.network {
        refuse(!node.status.network_modes.get(&network.mode).is_some_and(|status| status.healthy), Obstacle::Network)?;
    }
    for (position, port) in template.group.ports.iter().enumerate() {
        let is_absent = port.host_network.as_ref().is_some_and(|name| !node.status.host.networks.contains_key(name));
        refuse(is_absent, Obstacle::HostNetwork(position))?;
    }
    refuse(node.is_short_of_disk, Obstacle::DiskPressure)?;
    refuse(node.is_exhausted, Obstacle::Exhausted)?;
    refuse(view.is_lagging(&node.handle.name), Obstacle::Lagging)?;
    refuse(node.status.spec_level < template.level, Obstacle::Outdated)
}

/// What is reserved on a node: in the view, and by the present round.
pub(super) type Reserved<'a> = [Option<&'a Usage>; 2];

pub(super) fn has_port(reserved: Reserved<'_>, port: u16) -> bool {
    reserved.into_iter().flatten().any(|usage| usage.has_port(port))
}

pub(super) fn taken(reserved: Reserved<'_>) -> Taken {
    let mut taken = Taken::default();
    taken.add(reserved.into_iter().flatten().flat_map(|usage| &usage.grants));
    taken
}

pub(super) fn grants(node: &NodeRecord, reserved: Reserved<'_>, template: &Template) -> Result<Grants, Obstacle> {
    if template.needs_grants {
        grant::choose(&node.status, taken(reserved), &template.group)
    } else {
        Ok(Grants::new())
    }
}

/// The thousandths of its CPU and of its memory that would be left, added up.
pub(super) fn room_left(node: &NodeRecord, reserved: Reserved<'_>, template: &Template) -> Result<i64, Obstacle> {
    let share_left = |capacity: u64, needed: u64, used: fn(&Usage) -> u64| {
        let left = reserved.into_iter().flatten().map(used).chain([needed]).try_fold(capacity, u64::checked_sub)?;
        i64::try_from(u128::from(left) * 1000 / u128::from(capacity.max(1))).ok()
    };
    let (capacity, needs) = (node.status.capacity, template.resources);
    let cpu = share_left(capacity.cpu.0, needs.cpu.0, |usage| usage.millicores).ok_or(Obstacle::Cpu)?;
    let memory = share_left(capacity.memory.0, needs.memory.0, |usage| usage.bytes).ok_or(Obstacle::Memory)?;
    grants(node, reserved, template)?;
    match template.group.ports.iter().filter_map(|port| port.fixed).find(|port| has_port(reserved, *port)) {
        Some(port) => Err(Obstacle::Port(port)),
        None => Ok(cpu + memory),
    }
}

/// The millicores and bytes that are free. They are negative on a node that has shrunk.
pub(super) fn unreserved(node: &NodeRecord, reserved: Reserved<'_>) -> [i128; 2] {
    reserved.into_iter().flatten().fold(capacity(node), |[cpu, memory], usage| {
        [cpu - i128::from(usage.millicores), memory - i128::from(usage.bytes)]
    })
}

fn capacity(node: &NodeRecord) -> [i128; 2] {
    [node.status.capacity.cpu.0.into(), node.status.capacity.memory.0.into()]
}

pub(super) fn amounts(resources: Resources) -> [i128; 2] {
    [resources.cpu.0.into(), resources.memory.0.into()]
}

pub(super) fn shifted([cpu, memory]: [i128; 2], by: Resources, sign: i128) -> [i128; 2] {
    let [more_cpu, more_memory] = amounts(by);
    [cpu + sign * more_cpu, memory + sign * more_memory]
}

/// Millicores and bytes, each as thousandths of what the node has.
pub(super) fn shares(node: &NodeRecord, [cpu, memory]: [i128; 2]) -> [i128; 2] {
    let [all_cpu, all_memory] = capacity(node);
    [cpu * 1000 / all_cpu.max(1), memory * 1000 / all_memory.max(1)]
}

/// How much the node has left of what it lacks.
pub(super) fn free(node: &NodeRecord, reserved: Reserved<'_>, obstacle: Obstacle) -> u64 {
    let reserved = reserved.into_iter().flatten();
    match obstacle {
        Obstacle::Cpu => reserved.map(|usage| usage.millicores).fold(node.status.capacity.cpu.0, u64::saturating_sub),
        Obstacle::Memory => reserved.map(|usage| usage.bytes).fold(node.status.capacity.memory.0, u64::saturating_sub),
        _ => 0,
    }
}
