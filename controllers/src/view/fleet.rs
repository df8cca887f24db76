//! The nodes, and what allocations have reserved on them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::Hash;
use std::sync::Arc;

use drover_schemas::names::{AWAITED_ANNOTATION, FIRST_LABELS_ANNOTATION};
use drover_schemas::{
    AGENT_STOPPED, CLEAN_EXIT_GRACE, Condition, Grant, Grants, NodeSpec, NodeStatus, Resources, Time,
};

use super::{Handle, JobKey, Observed};

pub(crate) struct NodeRecord {
    pub handle: Arc<Handle>,
    pub labels: BTreeMap<String, String>,
    /// Those with which its agent created it.
    pub first_labels: BTreeMap<String, String>,
    /// Its agent has not reported since a restore.
    pub is_awaited: bool,
    /// These three are what its conditions say, which plans ask too often to search for.
    pub is_ready: bool,
    pub is_short_of_disk: bool,
    pub is_exhausted: bool,
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

impl NodeRecord {
    pub(super) fn of(handle: Arc<Handle>, object: &Observed) -> serde_json::Result<Self> {
        let first = object.metadata.annotations.as_ref().and_then(|all| all.get(FIRST_LABELS_ANNOTATION));
        let status: NodeStatus = object.status()?;
        Ok(Self {
            handle,
            is_ready: status.is_ready(),
            is_short_of_disk: status.conditions.holds(Condition::DISK_PRESSURE),
            is_exhausted: status.conditions.holds(Condition::EXHAUSTED),
            labels: object.metadata.labels.clone().unwrap_or_default(),
            first_labels: first.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default(),
            is_awaited: object.metadata.annotations.as_ref().is_some_and(|all| all.contains_key(AWAITED_ANNOTATION)),
            spec: object.spec()?,
            status,
        })
    }

    pub fn is_closed(&self) -> bool {
        self.spec.unschedulable || self.spec.drain.is_some()
    }

    /// Whether its agent has exited on purpose, so that its tasks are known to have been left running.
    pub fn has_left(&self) -> bool {
        self.readiness().is_some_and(|ready| !ready.holds() && ready.reason == AGENT_STOPPED)
    }

    /// Whether what it last said of its tasks can be believed. A clean exit leaves them running.
    pub fn is_accounted_for(&self) -> bool {
        self.is_ready || self.has_left()
    }

    /// From when a node that is not ready counts as down. That may lie ahead.
    pub fn down_since(&self) -> Option<Time> {
        let since = self.readiness().filter(|ready| !ready.holds())?.last_transition_time;
        Some(if self.has_left() { since + CLEAN_EXIT_GRACE } else { self.status.down_at.unwrap_or(since).max(since) })
    }

    pub fn ready_since(&self) -> Option<Time> {
        self.readiness().filter(|ready| ready.holds()).map(|ready| ready.last_transition_time)
    }

    fn readiness(&self) -> Option<&Condition> {
        self.status.conditions.get(Condition::READY)
    }

    /// All that its own allocations depend on.
    pub(super) fn standing(&self) -> impl PartialEq {
        (self.ready_since(), self.down_since(), self.has_left(), &self.spec.drain)
    }

    /// All that decides what it can take, its labels aside.
    pub(super) fn offer(&self) -> impl PartialEq {
        let NodeStatus {
            capacity,
            drivers,
            spec_level,
            host,
            host_volumes,
            csi_plugins,
            cores,
            devices,
            network_modes,
            ..
        } = &self.status;
        let means = (capacity, drivers, &host.networks, host_volumes, csi_plugins, cores, devices, network_modes);
        (self.is_ready, self.handle.deleting, &self.spec, means, self.is_short_of_disk, self.is_exhausted, spec_level)
    }
}

#[derive(Default)]
pub(crate) struct Usage {
    pub millicores: u64,
    pub bytes: u64,
    /// How many of its allocations are neither a system job's nor a storage plugin.
    pub workloads: u32,
    pub grants: Vec<Grant>,
    ports: HashMap<u16, u32>,
    /// The priorities of the jobs that have preempted allocations here.
    promises: HashMap<u32, u32>,
    /// The names of its allocations.
    tenants: BTreeMap<JobKey, BTreeSet<String>>,
    lasting: Option<Box<Usage>>,
}

impl Usage {
    /// The part that stays once all batch work has ended, without the names of its allocations.
    pub fn lasting(&self) -> Option<&Self> {
        self.lasting.as_deref()
    }

    pub fn has_port(&self, port: u16) -> bool {
        self.ports.contains_key(&port)
    }

    pub fn has_job(&self, job: &JobKey) -> bool {
        self.tenants.contains_key(job)
    }

    pub fn count_of(&self, job: &JobKey) -> u32 {
        self.tenants.get(job).map_or(0, |names| names.len().try_into().unwrap_or(u32::MAX))
    }

    pub fn is_promised_above(&self, priority: u32) -> bool {
        self.promises.keys().any(|promised| *promised > priority)
    }

    pub(super) fn tenants(&self) -> impl Iterator<Item = (&JobKey, &BTreeSet<String>)> {
        self.tenants.iter()
    }

    fn change(&mut self, claim: Claim<'_>, sign: i32) {
        self.millicores = stepped(self.millicores, claim.resources.cpu.0, sign);
        self.bytes = stepped(self.bytes, claim.resources.memory.0, sign);
        self.workloads = self.workloads.saturating_add_signed(if claim.is_system { 0 } else { sign });
        claim.ports.values().for_each(|port| _ = count(&mut self.ports, *port, sign));
        for grant in claim.grants.values() {
            match self.grants.iter().position(|held| held == grant) {
                _ if sign > 0 => self.grants.push(grant.clone()),
                found => drop(found.map(|at| self.grants.swap_remove(at))),
            }
        }
        claim.promised_to.into_iter().for_each(|priority| _ = count(&mut self.promises, priority, sign));
    }
}

/// What a namespace's live allocations reserve. One that is lost does not count, so that it can be replaced.
#[derive(Clone, Copy, Default)]
pub(crate) struct Spent {
    pub millicores: u64,
    pub bytes: u64,
    pub count: u64,
}

impl Spent {
    pub fn by_one(Resources { cpu, memory }: Resources) -> Self {
        Self { millicores: cpu.0, bytes: memory.0, count: 1 }
    }

    pub fn plus(self, other: Self) -> Self {
        self.with(other, u64::saturating_add)
    }

    fn with(self, other: Self, step: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            millicores: step(self.millicores, other.millicores),
            bytes: step(self.bytes, other.bytes),
            count: step(self.count, other.count),
        }
    }
}

#[derive(Default)]
pub(crate) struct Usages {
    /// A node need not exist to have allocations.
    by_node: HashMap<String, Usage>,
    by_namespace: HashMap<String, Spent>,
    /// The same without batch work.
    lasting: HashMap<String, Spent>,
}

/// What one allocation reserves.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Claim<'a> {
    pub job: &'a JobKey,
    pub allocation: &'a str,
    pub node: &'a str,
    pub resources: Resources,
    pub ports: &'a BTreeMap<String, u16>,
    pub grants: &'a Grants,
    pub is_system: bool,
    pub is_live: bool,
    /// Whether it ends by itself.
    pub is_finite: bool,
    /// The priority of the job that has preempted it.
    pub promised_to: Option<u32>,
}

impl Usages {
    pub fn get(&self, node: &str) -> Option<&Usage> {
        self.by_node.get(node)
    }

    pub fn spent(&self, namespace: &str) -> Spent {
        self.by_namespace.get(namespace).copied().unwrap_or_default()
    }

    pub fn spent_lastingly(&self, namespace: &str) -> Spent {
        self.lasting.get(namespace).copied().unwrap_or_default()
    }

    pub fn reserve(&mut self, claim: Claim<'_>) {
        let usage = self.change(claim, 1);
        usage.tenants.entry(claim.job.clone()).or_default().insert(claim.allocation.into());
    }

    /// Keeps jobs of a lower priority off the node.
    pub fn promise(&mut self, node: &str, priority: u32) {
        count(&mut self.by_node.entry(node.to_owned()).or_default().promises, priority, 1);
    }

    pub(super) fn free(&mut self, claim: Claim<'_>) {
        let tenants = &mut self.change(claim, -1).tenants;
        if tenants.get_mut(claim.job).is_some_and(|names| names.remove(claim.allocation) && names.is_empty()) {
            tenants.remove(claim.job);
        }
        if tenants.is_empty() {
            self.by_node.remove(claim.node);
        }
    }

    fn change(&mut self, claim: Claim<'_>, sign: i32) -> &mut Usage {
        let (namespace, own) = (&*claim.job.namespace, Spent::by_one(claim.resources));
        let counts_in =
            [(&mut self.by_namespace, claim.is_live), (&mut self.lasting, claim.is_live && !claim.is_finite)];
        for (totals, _) in counts_in.into_iter().filter(|(_, counts)| *counts) {
            let before = totals.get(namespace).copied().unwrap_or_default();
            match before.with(own, |total, amount| stepped(total, amount, sign)) {
                Spent { count: 0, .. } => totals.remove(namespace),
                spent => totals.insert(namespace.into(), spent),
            };
        }
        let usage = self.by_node.entry(claim.node.to_owned()).or_default();
        usage.change(claim, sign);
        if !claim.is_finite {
            usage.lasting.get_or_insert_default().change(claim, sign);
        }
        usage
    }
}

fn stepped(total: u64, amount: u64, sign: i32) -> u64 {
    if sign > 0 { total.saturating_add(amount) } else { total.saturating_sub(amount) }
}

/// Returns whether the key has come or gone.
pub(super) fn count<K: Eq + Hash>(counts: &mut HashMap<K, u32>, key: K, step: i32) -> bool {
    match counts.get(&key).unwrap_or(&0).saturating_add_signed(step) {
        0 => counts.remove(&key).is_some(),
        total => counts.insert(key, total).is_none(),
    }
}
