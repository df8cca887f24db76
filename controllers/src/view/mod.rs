//! The cluster as the leader sees it: every kind up to one version, indexed for planning.
//!
//! Applying a change says which keys it makes due. The planners are never told why.

mod family;
mod fleet;
mod observed;
mod ownership;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use drover_schemas::names::{self, JOB_LABEL, SYSTEM_NAMESPACE};
use drover_schemas::{DeploymentSpec, JobVersionSpec, Kind};

pub use self::family::JobKey;
use self::family::Templates;
pub(crate) use self::family::{AllocationRecord, DeploymentRecord, Family, JobRecord, Template, VersionRecord};
pub(crate) use self::fleet::{Claim, NodeRecord, ServerRecord, Usage, Usages};
pub use self::observed::Observed;
pub use self::ownership::Uid;
pub(crate) use self::ownership::{Handle, Ownership};
use crate::Key;

#[derive(Default)]
pub struct View {
    version: u64,
    began: Option<Instant>,
    pub(crate) families: HashMap<JobKey, Family>,
    pub(crate) nodes: BTreeMap<String, NodeRecord>,
    pub(crate) usages: Usages,
    pub(crate) servers: BTreeMap<String, ServerRecord>,
    pub(crate) ownership: Ownership,
    /// Why the server refuses a job's writes, while it does.
    pub(crate) refusals: HashMap<JobKey, String>,
    templates: Templates,
    waiting_for_room: HashSet<JobKey>,
}

/// One change on its way into the view.
struct Change<'a> {
    object: &'a Observed,
    handle: Arc<Handle>,
    exists: bool,
    now: Instant,
}

impl View {
    /// The highest version seen. Everything before it has been seen too.
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn apply(&mut self, object: &Observed, exists: bool, now: Instant, due: &mut impl FnMut(Key)) {
        self.version = self.version.max(object.version());
        self.began.get_or_insert(now);
        let Some(kind) = Kind::named(&object.kind) else { return };
        let change = Change { object, handle: Arc::new(Handle::of(kind, object)), exists, now };
        self.ownership.apply(&change.handle, exists, due);
        let outcome = match kind.name {
            "Job" | "Allocation" | "Deployment" | "JobVersion" => self.apply_to_family(change, due),
            "Node" => self.apply_node(change, due),
            "Lease" if object.namespace() == SYSTEM_NAMESPACE => {
                set(&mut self.servers, object.name(), ServerRecord::of(object, now).filter(|_| exists));
                due(Key::Nodes);
                Ok(())
            }
            _ => Ok(()),
        };
        // Its last readable state stays, since forgetting it would free its slot and its reservation.
        if let Err(error) = outcome {
            tracing::error!("cannot read {} {}: {error}", kind.singular(), object.name());
        }
    }

    /// For how long this leader has been watching.
    pub(crate) fn age(&self, now: Instant) -> std::time::Duration {
        now.saturating_duration_since(self.began.unwrap_or(now))
    }

    /// Makes the job due at the next change that could give it room.
    pub fn wait_for_room(&mut self, key: &Key) {
        if let Key::Job(job) = key {
            self.waiting_for_room.insert(job.clone());
        }
    }

    /// For when a booking was made in vain: others may have been turned away because of it.
    pub(crate) fn take_waiting_for_room(&mut self) -> impl Iterator<Item = Key> {
        self.waiting_for_room.drain().map(Key::Job)
    }

    pub(crate) fn note_refusal(&mut self, key: &Key, refusal: Option<String>) {
        match (key, refusal) {
            (Key::Job(job), Some(message)) => drop(self.refusals.insert(job.clone(), message)),
            (Key::Job(job), None) => drop(self.refusals.remove(job)),
            _ => {}
        }
    }

    fn apply_to_family(&mut self, change: Change<'_>, due: &mut impl FnMut(Key)) -> serde_json::Result<()> {
        let Change { object, handle, exists, now } = change;
        let (name, kind) = (object.name(), handle.kind.name);
        let job_name = if kind == "Job" { name } else { names::label(&object.metadata, JOB_LABEL) };
        let key = JobKey { namespace: object.namespace().into(), name: job_name.into() };
        let family = self.families.entry(key.clone()).or_default();
        match kind {
            "Job" => {
                let generation = object.metadata.generation.unwrap_or(0);
                let job = JobRecord { handle, generation, spec: object.spec()?, status: object.status()? };
                family.job = exists.then_some(job);
            }
            "Deployment" => {
                let DeploymentSpec { version } = object.spec()?;
                let deployment = DeploymentRecord { handle, version, status: object.status()? };
                set(&mut family.deployments, name, exists.then_some(deployment));
            }
            "JobVersion" => {
                let JobVersionSpec { version, job } = object.spec()?;
                let version = VersionRecord { handle, version, hash: job.version_hash() };
                set(&mut family.versions, name, exists.then_some(version));
            }
            _ => {
                let mut after = AllocationRecord::of(handle, object, &mut self.templates, now)?;
                let before = family.allocations.get(name);
                let was_healthy = before.and_then(|before| before.healthy_since);
                after.healthy_since = after.healthy_since.map(|since| was_healthy.unwrap_or(since));
                match (before.and_then(|before| before.claim(&key)), after.claim(&key).filter(|_| exists)) {
                    (None, Some(claim)) => self.usages.reserve(claim),
                    (Some(claim), None) => {
                        self.usages.free(claim);
                        self.waiting_for_room.drain().map(Key::Job).for_each(&mut *due);
                    }
                    _ => {}
                }
                set(&mut family.allocations, name, exists.then_some(after));
            }
        }
        if family.is_empty() {
            self.families.remove(&key);
        }
        due(Key::Job(key));
        Ok(())
    }

    fn apply_node(&mut self, change: Change<'_>, due: &mut impl FnMut(Key)) -> serde_json::Result<()> {
        let Change { object, handle, exists, .. } = change;
        let labels = object.metadata.labels.clone().unwrap_or_default();
        let node = exists.then_some(NodeRecord { handle, labels, spec: object.spec()?, status: object.status()? });
        let is_ready = |node: Option<&NodeRecord>| node.is_some_and(|node| node.status.is_ready());
        // A node that stays ready changes nothing for the allocations that it has.
        if !(is_ready(self.nodes.get(object.name())) && is_ready(node.as_ref())) {
            self.usages.get(object.name()).into_iter().flat_map(Usage::jobs).for_each(|job| due(Key::Job(job.clone())));
        }
        set(&mut self.nodes, object.name(), node);
        self.waiting_for_room.drain().map(Key::Job).for_each(&mut *due);
        due(Key::Nodes);
        Ok(())
    }
}

fn set<R>(records: &mut BTreeMap<String, R>, name: &str, record: Option<R>) {
    match record {
        Some(record) => records.insert(name.to_owned(), record),
        None => records.remove(name),
    };
}
