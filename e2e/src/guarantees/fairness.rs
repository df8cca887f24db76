//! A job that waits for room gets its turn, however many others come after it.

use std::collections::{BTreeMap, BTreeSet};

use drover_schemas::{Allocation, Capacity, Job};

use super::chronicle::{name, slot};
use super::safety::fit;
use super::{Chronicle, Object, require};

/// So many later jobs may go first, since the write that places an earlier one can fail, or cross with theirs.
const MOST_OVERTAKERS: usize = 3;

struct Standing<'a> {
    job: &'a Job,
    /// The positions, among the changes, of its creation and of the last change of its spec.
    created: usize,
    changed: usize,
    /// The allocations of later batch jobs that have been placed while it has had unplaced slots.
    overtakers: Vec<&'a Allocation>,
}

impl Standing<'_> {
    fn waits(&self) -> bool {
        self.job.status.groups.iter().any(|group| group.unplaced > 0)
    }
}

/// A wait is judged when it ends, which shows a node that the job could have had. One that never ends is no convergence.
pub(super) fn each_gets_its_turn(chronicle: &Chronicle) -> Result<(), String> {
    let (mut jobs, mut placed): (BTreeMap<&str, Standing<'_>>, BTreeSet<&str>) = Default::default();
    let mut capacities: BTreeMap<&str, Capacity> = BTreeMap::new();
    for (position, change) in chronicle.changes.iter().enumerate() {
        match &change.object {
            Object::Node(node) => {
                capacities.insert(node.metadata.name.as_deref().unwrap_or_default(), node.status.capacity);
            }
            Object::Job(job) => {
                let new = Standing { job, created: position, changed: position, overtakers: Vec::new() };
                let standing = jobs.entry(job.metadata.uid.as_deref().unwrap_or_default()).or_insert(new);
                if std::mem::replace(&mut standing.job, job).metadata.generation != job.metadata.generation {
                    standing.changed = position;
                }
                if !standing.waits() {
                    standing.overtakers.clear();
                }
            }
            Object::Allocation(it) if placed.insert(name(it)) => {
                let Some(own) = jobs.get_mut(slot(it).0) else { continue };
                let (overtakers, capacity) = (std::mem::take(&mut own.overtakers), capacities.get(&*it.spec.node_name));
                judge_wait(it, &overtakers, &capacity.copied().unwrap_or_default())?;
                let (created, priority) = (own.created, own.job.spec.priority());
                for other in jobs.values_mut().filter(|other| other.waits() && it.spec.job_type.is_finite()) {
                    if other.changed < created && other.job.spec.priority() >= priority {
                        other.overtakers.push(it);
                    }
                }
            }
            _ => {}
        }
    }
    Ok(())
}

fn judge_wait(placed: &Allocation, overtakers: &[&Allocation], capacity: &Capacity) -> Result<(), String> {
    // It may have waited for its volume, and not for room.
    if placed.spec.group.volumes.iter().any(|it| it.source == crate::load::VOLUME) {
        return Ok(());
    }
    let needs = placed.spec.group.resources();
    // Either it would have fitted in the other's place, or the node could never have had both.
    let has_taken_its_room = |other: &Allocation| {
        let taken = other.spec.group.resources();
        (taken.cpu >= needs.cpu && taken.memory >= needs.memory) || !fit([placed, other].into_iter(), capacity)
    };
    let rivals = overtakers.iter().filter(|it| it.spec.node_name == placed.spec.node_name && has_taken_its_room(it));
    let jobs: BTreeSet<&str> = rivals.map(|it| it.job_name()).collect();
    require!(jobs.len() <= MOST_OVERTAKERS, "{} is passed over for the later jobs {jobs:?}", name(placed));
    Ok(())
}
