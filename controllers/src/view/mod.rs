//! The cluster as the leader sees it: every kind up to one version, indexed for planning.
//!
//! Applying a change says which keys it makes due. The planners are never told why.

mod bounds;
mod family;
mod fleet;
mod interest;
mod nodes;
mod observed;
mod offers;
mod ownership;
mod queue;
mod servers;
mod storage;
mod template;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

use drover_schemas::names::SYSTEM_NAMESPACE;
use drover_schemas::protocol::RESTORE_LEASE;
use drover_schemas::{JobSpec, JobVersionSpec, Kind, Time, TokenSpec};

pub(crate) use self::bounds::{Hold, QuotaRecord};
pub(crate) use self::family::{AllocationRecord, DeploymentRecord, Family, JobRecord, VersionRecord};
pub use self::family::{JobKey, Named};
pub(crate) use self::fleet::{Claim, NodeRecord, Spent, Usage, Usages};
pub(crate) use self::interest::Interest;
use self::interest::Interests;
use self::nodes::Nodes;
pub use self::observed::Observed;
use self::offers::ServiceRecord;
pub use self::ownership::Uid;
pub(crate) use self::ownership::{Handle, Ownership};
pub(crate) use self::queue::{JobReservations, QueuePlace, Rank, Reservations, Waiter};
pub(crate) use self::servers::ServerRecord;
pub(crate) use self::storage::VolumeRecord;
use self::template::Templates;
pub(crate) use self::template::{Blueprint, Template};
use crate::Key;
use crate::events::{ALLOCATION_FAILED, EventId};

#[derive(Default)]
pub struct View {
    version: u64,
    began: Option<Instant>,
    pub(crate) families: HashMap<JobKey, Family>,
    pub(crate) nodes: Nodes,
    pub(crate) usages: Usages,
    pub(crate) reservations: Reservations,
    /// The servers that no leader has found dead, by the names of their Leases.
    pub(crate) servers: BTreeMap<String, ServerRecord>,
    /// The Leases of the others, each with its last renewal.
    pub(crate) dead_servers: BTreeMap<String, (Arc<Handle>, Time)>,
    pub(crate) events: HashMap<EventId, EventRecord>,
    pub(crate) ownership: Ownership,
    /// By namespace and name.
    pub(crate) quotas: HashMap<String, BTreeMap<String, QuotaRecord>>,
    pub(crate) services: HashMap<Named, ServiceRecord>,
    /// By service: how many live allocations of each job have it in their group.
    offers: HashMap<Named, HashMap<JobKey, u32>>,
    pub(crate) volumes: BTreeMap<Named, VolumeRecord>,
    /// By volume: the allocations that ask for it and may have processes, by name.
    claimants: HashMap<Named, BTreeMap<String, JobKey>>,
    pub(crate) hold: Option<Hold>,
    pub(crate) tokens: BTreeMap<Uid, TokenSpec>,
    /// Why the server refuses a job's writes, while it does.
    pub(crate) refusals: HashMap<JobKey, String>,
    pub(crate) interests: Interests,
    /// What a forecast adds to every disruption budget.
    pub(crate) haste: u32,
    /// By node: how many of its allocations show that it lags.
    lags: HashMap<String, u32>,
    /// How many allocations wait to be acknowledged, by their deadline for that.
    unacknowledged: BTreeMap<Time, u32>,
    templates: Templates,
}

pub(crate) struct EventRecord {
    pub handle: Arc<Handle>,
    pub count: i32,
    pub last: Time,
    pub seen_at: Instant,
    pub is_last_failure: bool,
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
            "Event" => {
                self.apply_event(change);
                Ok(())
            }
            "Service" => self.apply_service(change, due),
            "Volume" => self.apply_volume(change, due),
            "ResourceQuota" => self.apply_quota(change, due),
            "Namespace" => {
                let of_it = self.tokens.iter().filter(|(_, token)| token.namespace.as_deref() == Some(object.name()));
                of_it.for_each(|(uid, _)| due(Key::Object(uid.clone())));
                Ok(())
            }
            "Token" => self.apply_token(change, due),
            "Lease" if (object.namespace(), object.name()) == (SYSTEM_NAMESPACE, RESTORE_LEASE) => {
                self.apply_hold(change, due)
            }
            "Lease" if object.namespace() == SYSTEM_NAMESPACE => self.apply_server(change, due),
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

    pub(crate) fn job(&self, key: &JobKey) -> Option<&JobRecord> {
        self.families.get(key)?.job.as_ref()
    }

    pub(crate) fn priority(&self, key: &JobKey) -> u32 {
        self.job(key).map_or(JobSpec::USUAL_PRIORITY, |job| job.spec().priority())
    }

    /// Whether the node's agent has missed an acknowledgement, and has not caught up since.
    pub(crate) fn is_lagging(&self, node: &str) -> bool {
        self.lags.contains_key(node)
    }

    /// Whether more than `most` allocations must be acknowledged by `deadline`.
    pub(crate) fn awaits_more_than(&self, most: u32, deadline: Time) -> bool {
        let mut total: u32 = 0;
        self.unacknowledged.range(..=deadline).any(|(_, count)| {
            total = total.saturating_add(*count);
            total > most
        })
    }

    /// The allocations that have room reserved on a node.
    pub(crate) fn tenants(&self, node: &str) -> impl Iterator<Item = (&JobKey, &AllocationRecord)> {
        self.usages.get(node).into_iter().flat_map(Usage::tenants).flat_map(|(job, names)| {
            let family = self.families.get(job);
            names.iter().filter_map(move |name| Some((job, family?.allocations.get(name)?)))
        })
    }

    pub(crate) fn note_refusal(&mut self, key: &Key, refusal: Option<String>) {
        match (key, refusal) {
            (Key::Job(job), Some(message)) => drop(self.refusals.insert(job.clone(), message)),
            (Key::Job(job), None) => drop(self.refusals.remove(job)),
            _ => {}
        }
    }

    fn apply_to_family(&mut self, change: Change<'_>, due: &mut impl FnMut(Key)) -> serde_json::Result<()> {
        let (object, kind, exists) = (change.object, change.handle.kind.name, change.exists);
        let name = object.name();
        let key = JobKey { namespace: object.namespace().into(), name: object.job_name().into() };
        match kind {
            "Job" => self.apply_job(&key, change, due)?,
            "Deployment" => {
                let record = DeploymentRecord { handle: change.handle, spec: object.spec()?, status: object.status()? };
                set(&mut self.family(&key).deployments, name, exists.then_some(record));
            }
            "JobVersion" => {
                let JobVersionSpec { version, job } = object.spec()?;
                let record = VersionRecord { handle: change.handle, version, blueprint: Blueprint::new(job) };
                set(&mut self.family(&key).versions, name, exists.then_some(record));
            }
            _ => self.apply_allocation(&key, change, due)?,
        }
        self.touch(key, due);
        Ok(())
    }

    fn family(&mut self, key: &JobKey) -> &mut Family {
        self.families.entry(key.clone()).or_default()
    }

    fn touch(&mut self, key: JobKey, due: &mut impl FnMut(Key)) {
        if self.families.get(&key).is_some_and(Family::is_empty) {
            self.families.remove(&key);
        }
        due(Key::Job(key));
    }

    fn apply_job(&mut self, key: &JobKey, change: Change<'_>, due: &mut impl FnMut(Key)) -> serde_json::Result<()> {
        let Change { object, handle, exists, .. } = change;
        let before = self.job(key);
        let after = JobRecord::of(handle, object, key, before)?;
        let stage = |job: &JobRecord| (job.is_finished(), job.handle.deleting);
        let parent = after.parent.clone().filter(|_| !exists || before.map(stage) != Some(stage(&after)));
        // To a job that may preempt, the room of this one may have come within reach.
        if before.is_some_and(|before| before.spec().priority() > after.spec().priority()) {
            self.interests.room_was_freed(due);
        }
        let reserved = if exists { JobReservations::of(key, &after, &after.status) } else { Default::default() };
        if !self.reservations.has(key, &reserved)
            && (self.reservations.replace(key, reserved) || self.quotas.contains_key(&*key.namespace))
        {
            self.interests.room_was_freed(due);
        }
        self.family(key).job = exists.then_some(after);
        self.interests.job_has_changed(key, due);
        if let Some(parent) = parent {
            let children = &mut self.family(&parent).children;
            if exists {
                children.insert(key.clone())
            } else {
                children.remove(key)
            };
            self.touch(parent, due);
        }
        Ok(())
    }

    fn apply_allocation(
        &mut self,
        key: &JobKey,
        change: Change<'_>,
        due: &mut impl FnMut(Key),
    ) -> serde_json::Result<()> {
        let Change { object, handle, exists, now } = change;
        let mut after = AllocationRecord::of(handle, object, &mut self.templates, now)?;
        let (name, before) = self.family(key).allocations.swap_remove_entry(object.name()).unzip();
        let was_healthy = before.as_ref().and_then(|before| before.healthy_since);
        after.healthy_since = after.healthy_since.map(|since| was_healthy.unwrap_or(since));
        let (node, states) = (&after.spec.node_name, [before.as_ref(), exists.then_some(&after)]);

        self.follow_offers(key, states, due);
        self.follow_claimants(key, states, due);
        let [old, new] = states.map(|state| state?.claim(key));
        if old != new {
            old.into_iter().for_each(|claim| self.usages.free(claim));
            new.into_iter().for_each(|claim| self.usages.reserve(claim));
            // What is added can end the hopes of a job that waits, or change what it can spare.
            let is_lasting = new.is_some_and(|it| !it.is_finite) && self.reservations.is_in_namespace(&key.namespace);
            self.wake_quotas(&key.namespace, is_lasting || old.is_some_and(|claim| claim.is_live), due);
            if self.reservations.is_on_node(node) {
                self.interests.room_was_freed(due);
            }
        }
        let record = self.nodes.get(node);
        if old.is_some() && new.is_none() {
            self.interests.room_was_freed(due);
            // The system jobs of a draining node wait for the rest to be gone.
            if record.is_some_and(|it| it.spec.drain.is_some())
                && self.usages.get(node).is_some_and(|it| it.workloads == 0)
            {
                self.wake_tenants(node, due);
            }
        }
        let [was_live, is_live] = states.map(|state| state.is_some_and(AllocationRecord::is_live));
        if (old != new || was_live != is_live) && record.is_some_and(|it| it.spec.drain.is_some() || !it.is_ready) {
            due(Key::Node(node.clone()));
        }
        for (deadline, step) in
            states.into_iter().zip([-1, 1]).filter_map(|(it, step)| Some((it?.acknowledge_by()?, step)))
        {
            match self.unacknowledged.get(&deadline).unwrap_or(&0).saturating_add_signed(step) {
                0 => self.unacknowledged.remove(&deadline),
                count => self.unacknowledged.insert(deadline, count),
            };
        }
        let [lagged, lags] = states.map(|state| i32::from(state.is_some_and(AllocationRecord::shows_lag)));
        if lagged != lags && fleet::count(&mut self.lags, node.clone(), lags - lagged) {
            self.interests.node_has_changed(due);
            due(Key::Node(node.clone()));
        }
        // A launched job that is being deleted is kept by its parent until its processes are gone.
        let parent =
            self.job(key).filter(|job| job.handle.deleting && was_live && !is_live).and_then(|job| job.parent.clone());
        parent.into_iter().map(Key::Job).for_each(due);
        if exists {
            self.family(key).allocations.insert(name.unwrap_or_else(|| object.name().into()), after);
        }
        Ok(())
    }

    fn apply_node(&mut self, change: Change<'_>, due: &mut impl FnMut(Key)) -> serde_json::Result<()> {
        let Change { object, handle, exists, .. } = change;
        let (name, after) = (object.name(), exists.then_some(NodeRecord::of(handle, object)?));
        let states = [self.nodes.get(name), after.as_ref()];
        let [old, new] = states;
        if old.map(NodeRecord::standing) != new.map(NodeRecord::standing) {
            self.wake_tenants(name, due);
            self.tenants(name).for_each(|(job, it)| it.offers(job).map(Key::Service).for_each(&mut *due));
        }
        let has_plugins = states.into_iter().flatten().any(|node| !node.status.csi_plugins.is_empty());
        if new.is_none() || (has_plugins && old.map(NodeRecord::offer) != new.map(NodeRecord::offer)) {
            self.volumes.keys().cloned().map(Key::Volume).for_each(&mut *due);
        }
        if old.map(NodeRecord::offer) != new.map(NodeRecord::offer) {
            self.interests.node_has_changed(due);
        }
        for key in states.into_iter().flatten().flat_map(|node| node.labels.keys()) {
            if old.and_then(|node| node.labels.get(key)) != new.and_then(|node| node.labels.get(key)) {
                self.interests.label_has_changed(key, due);
            }
        }
        self.nodes.set(name, after);
        due(Key::Nodes);
        due(Key::Node(name.into()));
        Ok(())
    }

    fn wake_tenants(&self, node: &str, due: &mut impl FnMut(Key)) {
        self.usages.get(node).into_iter().flat_map(Usage::tenants).for_each(|(job, _)| due(Key::Job(job.clone())));
    }

    fn apply_event(&mut self, Change { object, handle, exists, now }: Change<'_>) {
        let id = (object.namespace().to_owned(), object.name().to_owned());
        let event = EventRecord {
            count: object.count.unwrap_or(1),
            last: object.last_timestamp.unwrap_or_default().max(handle.created),
            seen_at: now,
            is_last_failure: object.reason.as_deref() == Some(ALLOCATION_FAILED) && !handle.owners.is_empty(),
            handle,
        };
        if exists {
            self.events.insert(id, event)
        } else {
            self.events.remove(&id)
        };
    }
}

fn set<R>(records: &mut BTreeMap<String, R>, name: &str, record: Option<R>) {
    match record {
        Some(record) => records.insert(name.to_owned(), record),
        None => records.remove(name),
    };
}
