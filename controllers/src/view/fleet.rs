//! The nodes, and what allocations have reserved on them.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_schemas::protocol::SILENT_NODES_ANNOTATION;
use drover_schemas::{LeaseSpec, NodeSpec, NodeStatus, Resources};

use super::{Handle, JobKey, Observed};

pub(crate) struct NodeRecord {
    pub handle: Arc<Handle>,
    pub labels: BTreeMap<String, String>,
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

/// What one server last said about the nodes that it does not hear.
pub(crate) struct ServerRecord {
    /// The session of each, by its name.
    pub silent: BTreeMap<String, u64>,
    /// By our own clock, since the server's may differ.
    pub expires: Instant,
}

impl ServerRecord {
    /// `None` for any other Lease.
    pub(super) fn of(lease: &Observed, now: Instant) -> Option<Self> {
        let listed = lease.metadata.annotations.as_ref()?.get(SILENT_NODES_ANNOTATION)?;
        let entry =
            |text: &str| text.split_once(':').and_then(|(name, session)| Some((name.into(), session.parse().ok()?)));
        let seconds = lease.spec::<LeaseSpec>().ok()?.lease_duration_seconds?;
        let expires = now + Duration::from_secs(seconds.unsigned_abs().into());
        Some(Self { silent: listed.split(',').filter_map(entry).collect(), expires })
    }
}

#[derive(Default)]
pub(crate) struct Usage {
    pub millicores: u64,
    pub bytes: u64,
    ports: HashMap<u16, u32>,
    jobs: HashMap<JobKey, u32>,
}

impl Usage {
    pub fn has_port(&self, port: u16) -> bool {
        self.ports.contains_key(&port)
    }

    pub fn jobs(&self) -> impl Iterator<Item = &JobKey> {
        self.jobs.keys()
    }
}

/// By node name. A node need not exist to have allocations.
#[derive(Default)]
pub(crate) struct Usages(HashMap<String, Usage>);

/// What one allocation reserves.
#[derive(Clone, Copy)]
pub(crate) struct Claim<'a> {
    pub job: &'a JobKey,
    pub node: &'a str,
    pub resources: Resources,
    pub ports: &'a BTreeMap<String, u16>,
}

impl Usages {
    pub fn get(&self, node: &str) -> Option<&Usage> {
        self.0.get(node)
    }

    pub fn reserve(&mut self, claim: Claim<'_>) {
        self.change(claim, 1);
    }

    pub(super) fn free(&mut self, claim: Claim<'_>) {
        self.change(claim, -1);
    }

    fn change(&mut self, claim: Claim<'_>, sign: i32) {
        let usage = self.0.entry(claim.node.to_owned()).or_default();
        let step = |total: u64, amount: u64| {
            if sign > 0 { total.saturating_add(amount) } else { total.saturating_sub(amount) }
        };
        usage.millicores = step(usage.millicores, claim.resources.cpu.0);
        usage.bytes = step(usage.bytes, claim.resources.memory.0);
        claim.ports.values().for_each(|port| count(&mut usage.ports, port, sign));
        count(&mut usage.jobs, claim.job, sign);
        if usage.jobs.is_empty() {
            self.0.remove(claim.node);
        }
    }
}

fn count<K: Clone + Eq + Hash>(counts: &mut HashMap<K, u32>, key: &K, step: i32) {
    match counts.get(key).unwrap_or(&0).saturating_add_signed(step) {
        0 => counts.remove(key),
        total => counts.insert(key.clone(), total),
    };
}
