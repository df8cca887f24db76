//! Finds the least that jobs of lower priority must give up for one more allocation to fit on a node.
//!
//! Room that is already being vacated is counted first, so planning again while it is preempts nothing more.

use std::cmp::Reverse;

use super::fit::{Reserved, amounts, shifted, unreserved};
use super::grant::{self, Taken};
use crate::View;
use crate::view::{AllocationRecord, NodeRecord, Template};

/// A node that suits the group but for its room.
pub(super) struct Prospect<'a> {
    pub node: &'a NodeRecord,
    /// The millicores and bytes that are free, once all that is leaving has left.
    free: [i128; 2],
    /// With their priorities: the lowest first. Of one priority the unhealthy, then the largest, then the youngest.
    candidates: Vec<(u32, &'a AllocationRecord)>,
    /// Each of the group's static ports that is taken, and stays so.
    taken_ports: Vec<u16>,
    /// The cores and devices that are taken, and stay so.
    taken: Taken,
}

/// The highest priority that suffers, how many healthy allocations do, and how many in all.
pub(super) type Cost = (u32, usize, usize);

fn holds(allocation: &AllocationRecord, port: u16) -> bool {
    allocation.spec.ports.values().any(|held| *held == port)
}

impl<'a> Prospect<'a> {
    pub fn new(
        view: &'a View,
        node: &'a NodeRecord,
        reserved: Reserved<'_>,
        template: &Template,
        priority: u32,
    ) -> Self {
        let mut free = unreserved(node, reserved);
        let fixed = template.group.ports.iter().filter_map(|port| port.fixed);
        let mut taken_ports: Vec<u16> = fixed.filter(|port| super::fit::has_port(reserved, *port)).collect();
        let (mut candidates, mut taken) = (Vec::new(), super::fit::taken(reserved));
        for (job, tenant) in view.tenants(&node.handle.name) {
            if tenant.was_stopped() || tenant.spec.preemption.is_some() {
                free = shifted(free, tenant.template().resources, 1);
                taken_ports.retain(|port| !holds(tenant, *port));
                taken.release(tenant.spec.grants.values());
            } else if tenant.is_live() && view.priority(job) < priority {
                candidates.push((view.priority(job), tenant));
            }
        }
        candidates.sort_by_key(|(priority, it)| {
            (*priority, it.is_healthy(), Reverse((amounts(it.template().resources), it.handle.created)))
        });
        Self { node, free, candidates, taken_ports, taken }
    }

    /// `None` if even all the candidates would not make the room.
    pub fn cost(&self, template: &Template) -> Option<Cost> {
        let chosen = self.choose(template)?;
        let victims = || chosen.iter().map(|at| self.candidates[*at]);
        let highest = victims().map(|(priority, _)| priority).max().unwrap_or(0);
        Some((highest, victims().filter(|(_, it)| it.is_healthy()).count(), chosen.len()))
    }

    /// Takes the room for one allocation, and returns whose it was.
    pub fn take(&mut self, template: &Template) -> Vec<&'a AllocationRecord> {
        let chosen = self.choose(template).unwrap_or_default();
        let victims: Vec<&AllocationRecord> = chosen.into_iter().rev().map(|at| self.candidates.remove(at).1).collect();
        let freed = victims.iter().fold(self.free, |free, victim| shifted(free, victim.template().resources, 1));
        self.free = shifted(freed, template.resources, -1);
        self.taken_ports = template.group.ports.iter().filter_map(|port| port.fixed).collect();
        self.taken.release(victims.iter().flat_map(|victim| victim.spec.grants.values()));
        let own = grant::choose(&self.node.status, self.taken.clone(), &template.group).unwrap_or_default();
        self.taken.add(own.values());
        victims
    }

    /// Rising positions among the candidates. It starts from all, and spares each that it can, the most precious first.
    fn choose(&self, template: &Template) -> Option<Vec<usize>> {
        let is_enough = |free: [i128; 2]| shifted(free, template.resources, -1).iter().all(|left| *left >= 0);
        let all = || self.candidates.iter().map(|(_, candidate)| *candidate);
        let mut free = all().fold(self.free, |free, candidate| shifted(free, candidate.template().resources, 1));
        if !is_enough(free) || !self.taken_ports.iter().all(|port| all().any(|candidate| holds(candidate, *port))) {
            return None;
        }
        // Whether the cores and devices would do, with the first candidates gone and those that are chosen.
        let can_grant = |first: usize, chosen: &[usize]| {
            let (mut taken, gone) = (self.taken.clone(), (0..first).chain(chosen.iter().copied()));
            taken.release(gone.flat_map(|at| self.candidates[at].1.spec.grants.values()));
            grant::choose(&self.node.status, taken, &template.group).is_ok()
        };
        let mut chosen = Vec::new();
        if template.needs_grants && !can_grant(self.candidates.len(), &chosen) {
            return None;
        }
        for (at, candidate) in all().enumerate().rev() {
            let without = shifted(free, candidate.template().resources, -1);
            let is_in_the_way = self.taken_ports.iter().any(|port| holds(candidate, *port))
                || (template.needs_grants && !can_grant(at, &chosen));
            if is_enough(without) && !is_in_the_way {
                free = without;
            } else {
                chosen.push(at);
            }
        }
        chosen.reverse();
        Some(chosen)
    }
}
