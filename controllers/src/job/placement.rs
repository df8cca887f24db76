//! Chooses nodes for the slots of one group.
//!
//! The nodes are ranked once, and each placement then takes the best and puts it back. The best has the fewest
//! allocations of this group, so that one machine's loss costs least, and among those the least room left, so that
//! whole machines stay free for large work.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::ops::Range;

use drover_schemas::{Condition, Driver, Group, short_hash};

use crate::View;
use crate::view::{Claim, JobKey, NodeRecord, Template, Usage, Usages};

/// Below Linux's ephemeral range, from which outgoing connections take their ports.
const DYNAMIC_PORTS: Range<u16> = 20_000..32_000;

pub(super) struct Placement {
    pub node: String,
    pub ports: BTreeMap<String, u16>,
}

/// The first thing that rules a node out.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Obstacle {
    NotReady,
    Cordoned,
    DiskPressure,
    /// By its position in the group's list.
    Constraint(usize),
    Driver(Driver),
    Cpu,
    Memory,
    Port(u16),
    DynamicPorts,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate<'a> {
    siblings: u32,
    /// The thousandths of its CPU and of its memory that would be left.
    room: u128,
    name: &'a str,
}

pub(super) struct Placer<'a> {
    view: &'a View,
    job: &'a JobKey,
    template: &'a Template,
    booked: &'a mut Usages,
    candidates: BinaryHeap<Reverse<Candidate<'a>>>,
    ruled_out: BTreeMap<Obstacle, usize>,
}

impl<'a> Placer<'a> {
    pub fn new(
        view: &'a View,
        job: &'a JobKey,
        template: &'a Template,
        siblings: &HashMap<&str, u32>,
        booked: &'a mut Usages,
    ) -> Self {
        let mut placer =
            Self { view, job, template, booked, candidates: BinaryHeap::new(), ruled_out: BTreeMap::new() };
        for (name, node) in &view.nodes {
            placer.consider(name, node, siblings.get(&**name).copied().unwrap_or(0));
        }
        placer
    }

    /// Books a node: `avoid` only if no other will do.
    pub fn place(&mut self, allocation: &str, avoid: Option<&str>) -> Option<Placement> {
        loop {
            let Reverse(mut best) = self.candidates.pop()?;
            if Some(best.name) == avoid
                && let Some(Reverse(second)) = self.candidates.pop()
            {
                self.candidates.push(Reverse(std::mem::replace(&mut best, second)));
            }
            let Some(ports) = self.choose_ports(best.name, allocation) else {
                *self.ruled_out.entry(Obstacle::DynamicPorts).or_default() += 1;
                continue;
            };
            self.booked.reserve(Claim {
                job: self.job,
                node: best.name,
                resources: self.template.resources,
                ports: &ports,
            });
            self.consider(best.name, self.view.nodes.get(best.name)?, best.siblings + 1);
            return Some(Placement { node: best.name.to_owned(), ports });
        }
    }

    /// Why no node is left, with how many nodes each cause rules out.
    pub fn obstacles(&self) -> String {
        let Template { group, resources, .. } = self.template;
        let describe = |(obstacle, nodes): (&Obstacle, &usize)| {
            let cause = match obstacle {
                Obstacle::NotReady => "not being ready".into(),
                Obstacle::Cordoned => "a cordon".into(),
                Obstacle::DiskPressure => "a nearly full disk".into(),
                Obstacle::Constraint(position) => format!("the constraint {}", group.constraints[*position]),
                Obstacle::Driver(driver) => format!("the driver {}", driver.name()),
                Obstacle::Cpu => format!("cpu (needs {})", resources.cpu),
                Obstacle::Memory => format!("memory (needs {})", resources.memory),
                Obstacle::Port(port) => format!("port {port} (in use)"),
                Obstacle::DynamicPorts => "a lack of free ports".to_owned(),
            };
            format!("{cause} rules out {nodes}")
        };
        let causes: Vec<String> = self.ruled_out.iter().map(describe).collect();
        match self.view.nodes.len() {
            0 => "no node has joined the cluster".into(),
            1 => format!("the only node does not fit: {}", causes.join(", ")),
            total => format!("none of {total} nodes fits: {}", causes.join(", ")),
        }
    }

    fn consider(&mut self, name: &'a str, node: &NodeRecord, siblings: u32) {
        match self.room_left(name, node) {
            Ok(room) => self.candidates.push(Reverse(Candidate { siblings, room, name })),
            Err(obstacle) => *self.ruled_out.entry(obstacle).or_default() += 1,
        }
    }

    fn room_left(&self, name: &str, node: &NodeRecord) -> Result<u128, Obstacle> {
        let Template { group, resources, .. } = self.template;
        check_suitability(node, group)?;
        let share_left = |capacity: u64, needed: u64, used: fn(&Usage) -> u64| {
            let left = self.usages(name).map(used).chain([needed]).try_fold(capacity, u64::checked_sub)?;
            Some(u128::from(left) * 1000 / u128::from(capacity.max(1)))
        };
        let capacity = node.status.capacity;
        let cpu = share_left(capacity.cpu.0, resources.cpu.0, |usage| usage.millicores).ok_or(Obstacle::Cpu)?;
        let memory = share_left(capacity.memory.0, resources.memory.0, |usage| usage.bytes).ok_or(Obstacle::Memory)?;
        match group.ports.iter().filter_map(|port| port.fixed).find(|port| self.is_taken(name, *port)) {
            Some(port) => Err(Obstacle::Port(port)),
            None => Ok(cpu + memory),
        }
    }

    fn usages(&self, node: &str) -> impl Iterator<Item = &Usage> {
        self.view.usages.get(node).into_iter().chain(self.booked.get(node))
    }

    fn is_taken(&self, node: &str, port: u16) -> bool {
        self.usages(node).any(|usage| usage.has_port(port))
    }

    /// Starts from a point that follows from the allocation's name, so that a retry meets other ports.
    fn choose_ports(&self, node: &str, allocation: &str) -> Option<BTreeMap<String, u16>> {
        let wanted = &self.template.group.ports;
        let seed = || usize::from_str_radix(&short_hash(&allocation)[..6], 16).unwrap_or(0);
        let start = if wanted.is_empty() { 0 } else { seed() % DYNAMIC_PORTS.len() };
        let is_free =
            |number: &u16| !self.is_taken(node, *number) && wanted.iter().all(|port| port.fixed != Some(*number));
        let mut free = DYNAMIC_PORTS.skip(start).chain(DYNAMIC_PORTS.take(start)).filter(is_free);
        wanted.iter().map(|port| Some((port.name.clone(), port.fixed.or_else(|| free.next())?))).collect()
    }
}

/// Whether the node could take the group if it had the room.
pub(super) fn suits(node: &NodeRecord, group: &Group) -> bool {
    check_suitability(node, group).is_ok()
}

fn check_suitability(node: &NodeRecord, group: &Group) -> Result<(), Obstacle> {
    if !node.status.is_ready() || node.handle.deleting {
        return Err(Obstacle::NotReady);
    }
    if node.spec.unschedulable {
        return Err(Obstacle::Cordoned);
    }
    if node.status.conditions.holds(Condition::DISK_PRESSURE) {
        return Err(Obstacle::DiskPressure);
    }
    if let Some(position) = group.constraints.iter().position(|constraint| !constraint.admits(&node.labels)) {
        return Err(Obstacle::Constraint(position));
    }
    let works = |driver: &Driver| node.status.drivers.get(driver.name()).is_some_and(|status| status.healthy);
    if let Some(driver) = group.tasks.iter().map(|task| task.driver).find(|driver| !works(driver)) {
        return Err(Obstacle::Driver(driver));
    }
    Ok(())
}
