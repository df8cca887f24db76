//! Which allocations' logs are the latest of a job, and which came before. No I/O.

use std::collections::{BTreeMap, HashMap, HashSet};

use drover_schemas::protocol::AllocationLog;
use drover_schemas::{Allocation, AllocationPhase, Job, Time};

/// An allocation that has started, whether or not the server still has it.
#[derive(Clone)]
pub(super) struct Source {
    pub log: AllocationLog,
    pub allocation: Option<Allocation>,
}

impl From<Allocation> for Source {
    fn from(allocation: Allocation) -> Self {
        Self { log: AllocationLog::from(&allocation), allocation: Some(allocation) }
    }
}

impl Source {
    fn is(&self, test: impl FnOnce(&Allocation) -> bool) -> bool {
        self.allocation.as_ref().is_some_and(test)
    }

    /// Orders the allocations of one slot. One that was given up and has succeeded after all outranks its successor.
    fn rank(&self) -> (bool, bool, u64) {
        let is_redeemed = self.is(|it| it.status.succeeded && (it.status.was_given_up() || it.spec.revivals > 0));
        (self.is(Allocation::should_run), is_redeemed, self.log.serial)
    }
}

/// Adds the logs that nodes keep of other allocations than these.
pub(super) fn add_kept(sources: &mut Vec<Source>, kept: Vec<AllocationLog>) {
    let known: HashSet<String> = sources.iter().map(|source| source.log.uid.clone()).collect();
    sources
        .extend(kept.into_iter().filter(|log| !known.contains(&log.uid)).map(|log| Source { log, allocation: None }));
}

/// The uid of the latest of the jobs that these belong to: launched ones, or deleted ones of one name.
pub(super) fn latest_job(sources: &[Source]) -> Option<&str> {
    let mut times: HashMap<&str, (Option<Time>, bool, Option<Time>)> = HashMap::new();
    for Source { log, .. } in sources {
        let (begun, is_going, ended) = times.entry(&log.job_uid).or_insert((log.created_at, false, None));
        (*begun, *ended) = (log.created_at.min(*begun), log.finished_at.max(*ended));
        *is_going |= log.finished_at.is_none();
    }
    times.into_iter().max_by_key(|(uid, times)| (*times, *uid)).map(|(uid, _)| uid)
}

/// The latest of each slot of the job with this uid. `job` is that job, if it still exists.
pub(super) fn latest<'a>(sources: &'a [Source], uid: &str, job: Option<&Job>) -> Vec<&'a Source> {
    let mut own: Vec<&Source> = sources.iter().filter(|source| source.log.job_uid == uid).collect();
    own.sort_by_key(|source| source.log.serial);
    // A batch group that runs anew leaves all of its earlier run behind, also in slots that have not started yet.
    let work: HashMap<&str, &str> = own.iter().map(|source| (&*source.log.group, &*source.log.work_hash)).collect();
    own.retain(|source| work.get(&*source.log.group) == Some(&&*source.log.work_hash));
    let mut going: HashMap<&str, u32> = HashMap::new();
    for source in own.iter().filter(|source| source.is(|it| it.should_run() && !it.spec.canary && !it.spec.surge)) {
        *going.entry(&source.log.group).or_default() += 1;
    }
    let is_current =
        |source: &&Source| source.is(Allocation::should_run) || job.is_none_or(|job| has_slot(job, source, &going));
    if own.iter().any(is_current) {
        own.retain(is_current);
    }
    own.sort_by_key(|source| source.rank());
    let place = |source: &'a Source| {
        let is_beside = source.is(|it| (it.spec.canary || it.spec.surge) && it.should_run());
        (&source.log.group, source.log.slot.parse::<u32>().ok(), &source.log.slot, is_beside)
    };
    own.into_iter().map(|source| (place(source), source)).collect::<BTreeMap<_, _>>().into_values().collect()
}

/// For one that has ended. Scaling down can keep any slot, so a group that has its count `going` has no other.
fn has_slot(job: &Job, Source { log, .. }: &Source, going: &HashMap<&str, u32>) -> bool {
    let is_open = |count| going.get(&*log.group).is_none_or(|going| *going < count);
    let is_within = |count| {
        job.spec.job_type.is_per_node() || (is_open(count) && log.slot.parse().is_ok_and(|index: u32| index < count))
    };
    job.spec.groups.iter().any(|group| group.name == log.group && is_within(group.count()))
}

/// Whether the server may have collected an allocation that is later than these, so that the nodes have to be asked.
///
/// It collects a job's allocations in the order in which they ended, except for a group's last failure and lost ones.
/// `starting` is how many of its allocations no agent has taken on yet.
pub(super) fn may_lack_later(latest: &[&Source], starting: usize, job: &Job) -> bool {
    if job.spec.is_launcher() || job.status.serial == 0 {
        return job.spec.is_launcher();
    }
    let (placed, is_going) = (latest.len() + starting, |source: &&Source| source.is(Allocation::should_run));
    let lacks_slots = match job.spec.job_type.is_per_node() {
        true => placed == 0 || !latest.iter().all(is_going),
        false => placed < job.spec.groups.iter().map(|group| group.count() as usize).sum::<usize>().max(1),
    };
    let outlasts = |it: &Allocation| matches!(it.status.phase, AllocationPhase::Failed | AllocationPhase::Lost);
    lacks_slots || latest.iter().any(|source| source.is(outlasts) && source.log.serial < job.status.serial)
}

/// The allocation that had the same slot before this one, in the same job or else in an earlier one.
pub(super) fn before<'a>(sources: &'a [Source], later: &Source) -> Option<&'a Source> {
    let later = &later.log;
    let is_earlier = |log: &AllocationLog| match log.job_uid == later.job_uid {
        true => log.serial < later.serial,
        false => log.created_at <= later.created_at,
    };
    let of_slot = sources.iter().filter(|it| (&it.log.group, &it.log.slot) == (&later.group, &later.slot));
    of_slot.filter(|it| is_earlier(&it.log)).max_by_key(|Source { log, .. }| {
        (
            log.job_uid == later.job_uid,
            log.created_at,
            log.finished_at.filter(|_| log.job_uid != later.job_uid),
            log.serial,
        )
    })
}
