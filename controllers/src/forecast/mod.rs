//! Says what a change would lead to, by running the planners on a copy of the cluster.

mod rehearsal;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use drover_schemas::forecast::{Forecast, GroupChange, JobChange, Stored};
use serde_json::Value;

use self::rehearsal::Rehearsal;
use crate::View;
use crate::view::{AllocationRecord, JobKey, Uid};

/// A client waits for the answer meanwhile.
const THINK_FOR: Duration = Duration::from_secs(20);

/// By group, index, and the node where that is the slot.
type Holders = BTreeMap<(String, u32, String), Holder>;

struct Holder {
    uid: Uid,
    node: String,
    version: u32,
}

pub fn forecast(stored: &dyn Stored, changed: &[Value], forecast: &mut Forecast) {
    let (give_up_at, mut rehearsal) = (Instant::now() + THINK_FOR, Rehearsal::of(stored));
    changed.iter().for_each(|object| rehearsal.apply(object.clone()));
    while !forecast.is_partial && rehearsal.step() {
        forecast.is_partial = Instant::now() > give_up_at;
    }
    forecast.jobs = rehearsal.jobs.iter().map(|(job, before)| change_of(&rehearsal, job, before)).collect();
}

fn holders(view: &View, job: &JobKey) -> Holders {
    let all = view.families.get(job).into_iter().flat_map(|family| family.allocations.values());
    let is_back = |it: &AllocationRecord| view.nodes.get(&it.spec.node_name).is_some_and(|node| node.is_ready);
    let mut running: Vec<_> = all.filter(|it| it.should_run() || (it.may_return() && is_back(it))).collect();
    // One that is lost or only on trial counts where its slot has no other.
    running.sort_by_key(|it| (it.is_live(), !(it.spec.canary || it.spec.surge)));
    let entries = running.into_iter().map(|it| {
        let ((index, slot_node), node) = (it.spec.slot(), it.spec.node_name.clone());
        let holder = Holder { uid: it.handle.uid.clone(), node, version: it.spec.job_version };
        ((it.group_name().to_owned(), index, slot_node.to_owned()), holder)
    });
    entries.collect()
}

fn change_of(rehearsal: &Rehearsal<'_>, job: &JobKey, before: &Holders) -> JobChange {
    let (after, status) = (holders(&rehearsal.view, job), rehearsal.view.job(job).map(|it| &it.status));
    let mut groups: indexmap::IndexMap<&str, GroupChange> = indexmap::IndexMap::new();
    for group in status.into_iter().flat_map(|status| &status.groups) {
        let change = GroupChange {
            unplaced: group.unplaced,
            canaries: rehearsal.canaries.get(&(job.clone(), group.name.clone())).copied().unwrap_or(0),
            reason: group.reason.clone(),
            message: group.message.clone(),
            nearest_miss: group.nearest_miss.clone(),
            ..GroupChange::default()
        };
        groups.insert(&group.name, change);
    }
    for slot in before.keys().filter(|slot| !after.contains_key(*slot)) {
        groups.entry(&slot.0).or_default().stop += 1;
    }
    for (slot, new) in &after {
        let (group, old) = (groups.entry(&slot.0).or_default(), before.get(slot));
        *match old {
            None => &mut group.create,
            Some(old) if old.uid != new.uid => &mut group.replace,
            Some(old) if old.version != new.version => &mut group.in_place,
            Some(_) => &mut group.unchanged,
        } += 1;
        if old.is_none_or(|old| old.uid != new.uid) {
            *group.nodes.entry(new.node.clone()).or_default() += 1;
        }
    }
    JobChange {
        namespace: job.namespace.to_string(),
        name: job.name.to_string(),
        version: status.map_or(0, |status| status.version),
        groups: groups.into_iter().map(|(name, group)| GroupChange { name: name.into(), ..group }).collect(),
    }
}
