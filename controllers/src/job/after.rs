//! Holds a job until the jobs that it comes after are complete or ready.
//!
//! Once released, a run stays so: what it waited for may fail later, and it is still repaired.

use std::collections::{BTreeMap, VecDeque};

use drover_schemas::{Condition, short_hash};

use super::{Cause, Context};
use crate::Plan;
use crate::view::{JobKey, JobRecord};

pub(super) const WAITING: &str = "AwaitingDependency";

#[derive(Default)]
pub(super) struct Gate {
    /// For the job's status.
    pub released_run: String,
    pub hold: Option<Cause>,
}

pub(super) fn gate(context: &Context<'_>, plan: &mut Plan) -> Gate {
    let (job, spec) = (context.job, context.job.spec());
    if spec.after.is_empty() || spec.stop {
        return Gate::default();
    }
    let is_finite = spec.job_type.is_finite();
    let tasks: Vec<&str> = job.blueprint.templates().iter().filter(|_| is_finite).map(|it| &*it.process_hash).collect();
    let run = short_hash(&tasks);
    let is_running = || !is_finite && context.allocations.values().flatten().any(|it| it.should_run());
    let unmet = unmet(context, job);
    if job.status.released_run == run || unmet.is_empty() || is_running() {
        return Gate { released_run: run, hold: None };
    }
    let has_failed = |other: &JobRecord| other.is_observed() && other.status.conditions.holds(Condition::FAILED);
    let hold = if let Some(cycle) = find_cycle(context, plan) {
        ("DependencyCycle", format!("these jobs wait for each other: {}", cycle.join(" after ")))
    } else if let Some(failed) = unmet.iter().find(|other| context.view.job(other).is_some_and(has_failed)) {
        ("DependencyFailed", format!("it waits for job {}, which has failed", failed.name))
    } else {
        let describe = |other: &JobKey| match context.view.job(other) {
            Some(job) => format!("job {} to be {}", other.name, job.spec().awaited_condition().to_lowercase()),
            None => format!("job {}, which does not exist", other.name),
        };
        (WAITING, format!("it waits for {}", unmet.iter().map(describe).collect::<Vec<_>>().join(", and for ")))
    };
    plan.interest.jobs.extend(spec.after.iter().map(|name| context.key.neighbour(name)));
    Gate { released_run: String::new(), hold: Some(hold) }
}

fn unmet(context: &Context<'_>, job: &JobRecord) -> Vec<JobKey> {
    let is_met = |other: &JobRecord| {
        other.is_observed() && !other.handle.deleting && other.status.conditions.holds(other.spec().awaited_condition())
    };
    let others = job.spec().after.iter().map(|name| context.key.neighbour(name));
    others.filter(|other| !context.view.job(other).is_some_and(is_met)).collect()
}

/// The shortest way from this job back to itself, through jobs that are held.
fn find_cycle(context: &Context<'_>, plan: &mut Plan) -> Option<Vec<String>> {
    let (mut reached_from, mut queue) = (BTreeMap::new(), VecDeque::from([context.key.clone()]));
    while let Some(key) = queue.pop_front().filter(|_| !reached_from.contains_key(context.key)) {
        let job = context.view.job(&key).filter(|job| key == *context.key || job.status.released_run.is_empty());
        for other in job.map(|job| unmet(context, job)).unwrap_or_default() {
            if !reached_from.contains_key(&other) {
                reached_from.insert(other.clone(), key.clone());
                queue.push_back(other);
            }
        }
    }
    plan.interest.jobs.extend(reached_from.keys().cloned());
    let back = std::iter::successors(Some(reached_from.get(context.key)?), |key| {
        reached_from.get(key).filter(|_| *key != context.key)
    });
    let mut names: Vec<String> = [context.key].into_iter().chain(back).map(|key| key.name.to_string()).collect();
    names.reverse();
    Some(names)
}
