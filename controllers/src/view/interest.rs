//! Which jobs wait for which changes, so that a change wakes only those that it could help.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;

use super::JobKey;
use crate::Key;

/// What a job's latest plan depends on.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Interest {
    /// Any node joining, going, or changing in what it can take.
    pub nodes: bool,
    /// These labels changing on any node.
    pub labels: BTreeSet<String>,
    /// A reservation ending on any node.
    pub room: bool,
    /// These jobs changing.
    pub jobs: BTreeSet<JobKey>,
    /// Its priority, if it has slots to place that did not fit in the plan. Jobs of a lower one wait.
    pub backlog: Option<u32>,
}

/// A job that has been woken is struck off that list, until its next plan.
#[derive(Default)]
pub(crate) struct Interests {
    by_job: HashMap<JobKey, Interest>,
    in_nodes: BTreeSet<JobKey>,
    in_room: BTreeSet<JobKey>,
    in_label: Lists<String>,
    in_job: Lists<JobKey>,
    backlogs: HashMap<JobKey, u32>,
}

type Lists<K> = HashMap<K, BTreeSet<JobKey>>;

impl Interests {
    pub fn backlogs(&self) -> &HashMap<JobKey, u32> {
        &self.backlogs
    }

    pub fn replace(&mut self, job: &JobKey, interest: Interest) {
        if let Some(before) = self.by_job.remove(job) {
            self.in_nodes.remove(job);
            self.in_room.remove(job);
            self.backlogs.remove(job);
            before.labels.iter().for_each(|key| strike_off(&mut self.in_label, key, job));
            before.jobs.iter().for_each(|other| strike_off(&mut self.in_job, other, job));
        }
        if interest == Interest::default() {
            return;
        }
        self.in_nodes.extend(interest.nodes.then(|| job.clone()));
        self.in_room.extend(interest.room.then(|| job.clone()));
        self.backlogs.extend(interest.backlog.map(|priority| (job.clone(), priority)));
        interest.labels.iter().for_each(|key| self.in_label.entry(key.clone()).or_default().extend([job.clone()]));
        interest.jobs.iter().for_each(|other| self.in_job.entry(other.clone()).or_default().extend([job.clone()]));
        self.by_job.insert(job.clone(), interest);
    }

    pub fn room_was_freed(&mut self, due: &mut impl FnMut(Key)) {
        std::mem::take(&mut self.in_room).into_iter().map(Key::Job).for_each(due);
    }

    pub(super) fn node_has_changed(&mut self, due: &mut impl FnMut(Key)) {
        std::mem::take(&mut self.in_nodes).into_iter().map(Key::Job).for_each(due);
    }

    pub(super) fn label_has_changed(&mut self, key: &str, due: &mut impl FnMut(Key)) {
        self.in_label.remove(key).into_iter().flatten().map(Key::Job).for_each(due);
    }

    pub(super) fn job_has_changed(&mut self, job: &JobKey, due: &mut impl FnMut(Key)) {
        self.in_job.remove(job).into_iter().flatten().map(Key::Job).for_each(due);
    }
}

fn strike_off<K: Eq + Hash>(lists: &mut Lists<K>, key: &K, job: &JobKey) {
    if lists.get_mut(key).is_some_and(|list| list.remove(job) && list.is_empty()) {
        lists.remove(key);
    }
}
