//! The order in which jobs get room, and the room that those which wait have reserved.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;
use std::sync::Arc;

use drover_schemas::{Group, JobPhase, JobStatus, Time};

use super::{JobKey, JobRecord, Template, View};

/// The priority, and whether a job has no choice of node. The higher goes first.
pub(crate) type Rank = (u32, bool);

/// The least goes first. Creation orders the jobs whose status has no `queueOrder`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct QueuePlace {
    pub rank: Reverse<Rank>,
    pub order: u64,
    created: Time,
}

impl JobRecord {
    /// A job keeps its place for repairs and rollouts, and while it waits. It goes to the back when it asks for more.
    pub fn queue_place(&self) -> QueuePlace {
        let is_new = !self.is_observed() && !self.is_waiting() && self.asks_for_more();
        QueuePlace {
            rank: Reverse((self.spec().priority(), self.spec().job_type.is_per_node())),
            order: if is_new { self.handle.version } else { self.status.queue_order },
            created: self.handle.created,
        }
    }

    /// Whether its last plan left slots without room.
    pub fn is_waiting(&self) -> bool {
        self.status.groups.iter().any(|group| group.unplaced > 0 || group.reservation.is_some())
    }

    /// Whether its next plan is likely to look for room.
    pub fn may_place(&self) -> bool {
        !self.is_observed() || self.status.groups.iter().any(|group| !group.reason.is_empty())
    }

    fn asks_for_more(&self) -> bool {
        let spec = self.spec();
        let has_grown = |(position, group): (usize, &Group)| {
            self.status.groups.iter().find(|stored| stored.name == group.name).is_none_or(|stored| {
                let is_same_run =
                    || stored.history.hash.starts_with(&self.blueprint.templates()[position].process_hash);
                group.count.is_some_and(|count| count > stored.desired) || (spec.job_type.is_finite() && !is_same_run())
            })
        };
        self.status.phase == JobPhase::Stopped || spec.groups.iter().enumerate().any(has_grown)
    }
}

/// A group that has a reservation.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Waiter {
    place: QueuePlace,
    pub job: JobKey,
    /// The group's position in the spec of this generation.
    group: usize,
    generation: i64,
}

impl Waiter {
    pub fn template<'a>(&self, view: &'a View) -> Option<&'a Template> {
        view.job(&self.job)?.blueprint.templates().get(self.group)
    }
}

/// The groups of one job that have a reservation, each with its nodes.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct JobReservations(Vec<(Waiter, Vec<String>)>);

impl JobReservations {
    pub fn of(key: &JobKey, job: &JobRecord, status: &JobStatus) -> Self {
        let reserving = status.groups.iter().filter(|_| !job.handle.deleting).filter_map(|group| {
            let nodes = group.reservation.as_ref()?.nodes.clone();
            let group = job.spec().groups.iter().position(|it| it.name == group.name)?;
            Some((Waiter { place: job.queue_place(), job: key.clone(), group, generation: job.generation }, nodes))
        });
        Self(reserving.collect())
    }

    fn has_nodes(&self) -> bool {
        self.0.iter().any(|(_, nodes)| !nodes.is_empty())
    }
}

/// All that the jobs' statuses reserve.
#[derive(Clone, Default)]
pub(crate) struct Reservations {
    by_job: HashMap<JobKey, JobReservations>,
    by_node: HashMap<String, BTreeSet<Waiter>>,
    by_namespace: HashMap<Arc<str>, BTreeSet<Waiter>>,
}

impl Reservations {
    pub fn has(&self, job: &JobKey, own: &JobReservations) -> bool {
        self.by_job.get(job).map_or(own.0.is_empty(), |known| known == own)
    }

    /// Returns whether the job had or has nodes.
    pub fn replace(&mut self, job: &JobKey, own: JobReservations) -> bool {
        let before = self.by_job.remove(job).unwrap_or_default();
        for (reservations, is_present) in [(&before, false), (&own, true)] {
            for (waiter, nodes) in &reservations.0 {
                list(&mut self.by_namespace, &job.namespace, waiter, is_present);
                nodes.iter().for_each(|node| list(&mut self.by_node, node, waiter, is_present));
            }
        }
        let concerns_nodes = before.has_nodes() || own.has_nodes();
        self.by_job.extend((!own.0.is_empty()).then(|| (job.clone(), own)));
        concerns_nodes
    }

    pub fn is_on_node(&self, node: &str) -> bool {
        self.by_node.contains_key(node)
    }

    pub fn is_in_namespace(&self, namespace: &str) -> bool {
        self.by_namespace.contains_key(namespace)
    }

    /// Those that have reserved the node and go before `place`, in their order.
    pub fn on_node<'a>(
        &'a self,
        view: &'a View,
        node: &str,
        place: QueuePlace,
    ) -> impl Iterator<Item = &'a Waiter> + use<'a> {
        ahead(view, self.by_node.get(node), place)
    }

    /// The first of the namespace, if it goes before `place`.
    pub fn first_in<'a>(&'a self, view: &'a View, namespace: &str, place: QueuePlace) -> Option<&'a Waiter> {
        ahead(view, self.by_namespace.get(namespace), place).next()
    }
}

fn ahead<'a>(
    view: &'a View,
    waiters: Option<&'a BTreeSet<Waiter>>,
    place: QueuePlace,
) -> impl Iterator<Item = &'a Waiter> {
    let earlier = waiters.into_iter().flatten().take_while(move |waiter| waiter.place < place);
    // A job whose writes are refused could never give its reservation up.
    earlier.filter(|waiter| !view.refusals.contains_key(&waiter.job))
}

fn list<K: Clone + Eq + Hash>(lists: &mut HashMap<K, BTreeSet<Waiter>>, key: &K, waiter: &Waiter, is_present: bool) {
    if is_present {
        lists.entry(key.clone()).or_default().insert(waiter.clone());
    } else if lists.get_mut(key).is_some_and(|list| list.remove(waiter) && list.is_empty()) {
        lists.remove(key);
    }
}
