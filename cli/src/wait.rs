//! `--wait`: follows the version that a command left, until it has arrived or cannot.

use std::collections::{BTreeSet, HashMap};
use std::future::pending;

use anyhow::{Result, anyhow, bail};
use drover_client::Client;
use drover_schemas::names::REVERTED_ANNOTATION;
use drover_schemas::{Condition, Deployment, DeploymentStatus, Duration, Job, JobPhase, Kind};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use kube::api::DynamicObject;
use kube::runtime::watcher::Event;
use tokio::time::{Instant, sleep, sleep_until};

use crate::args::Waiting;
use crate::delivery::{self, Applied};
use crate::objects::{Scope, typed};
use crate::progress::Progress;
use crate::{Exit, why};

/// The exit status when nothing has failed, and a version waits for `rollout promote`.
const AWAITING_PROMOTION: u8 = 5;

/// `--timeout`, which counts from the start of the first of a command's waits.
#[derive(Clone, Copy)]
pub(crate) struct Limit(Option<(Duration, Instant)>);

impl Limit {
    /// Completes at the limit, or never.
    pub async fn expiry(self) -> Duration {
        let Some((timeout, at)) = self.0 else { return pending().await };
        sleep_until(at).await;
        timeout
    }
}

/// How a wait has ended that has not failed.
#[derive(Clone, Copy, PartialEq)]
enum Arrival {
    /// In the job's own word for it.
    There(&'static str),
    AwaitingPromotion,
}

pub(crate) async fn for_jobs(client: &Client, jobs: &[Job], waiting: &Waiting) -> Result<()> {
    for_applied(client, jobs, &[], waiting).await
}

/// The jobs come first, since the allocations that they replace need not work with the new Secrets and ConfigMaps.
pub(crate) async fn for_applied(client: &Client, jobs: &[Job], sources: &[Applied], waiting: &Waiting) -> Result<()> {
    if !waiting.wait {
        return Ok(());
    }
    let limit = Limit(waiting.timeout.map(|timeout| (timeout, Instant::now() + timeout.into())));
    follow_all(client, &Vec::from_iter(jobs), limit).await?;
    if delivery::follow(client, sources, limit).await? {
        // The restarts have taken their readiness away for a while.
        follow_all(client, &Vec::from_iter(jobs.iter().filter(|job| !job.spec.job_type.is_finite())), limit).await?;
    }
    Ok(())
}

async fn follow_all(client: &Client, jobs: &[&Job], limit: Limit) -> Result<()> {
    let progress = Progress::new();
    let mut waits: FuturesUnordered<_> = jobs.iter().map(|job| follow(client, job, limit, &progress)).collect();
    let (mut failures, mut awaits_promotion) = (0, false);
    while let Some(outcome) = waits.next().await {
        match outcome {
            Err(error) if jobs.len() == 1 => return Err(error),
            // At once, since another job may take much longer.
            Err(error) => {
                progress.note(&format!("error: {error}"));
                failures += 1;
            }
            Ok(arrival) => awaits_promotion |= arrival == Arrival::AwaitingPromotion,
        }
    }
    match failures {
        0 if awaits_promotion => Err(Exit(AWAITING_PROMOTION).into()),
        0 => Ok(()),
        _ => bail!("{failures} of {} jobs did not get there", jobs.len()),
    }
}

/// Completes after `timeout`, or never.
pub(crate) async fn expiry(timeout: Option<Duration>) -> Duration {
    let Some(timeout) = timeout else { return pending().await };
    sleep(timeout.into()).await;
    timeout
}

async fn follow(client: &Client, applied: &Job, limit: Limit, progress: &Progress) -> Result<Arrival> {
    let name = applied.metadata.name.as_deref().unwrap_or_default();
    let scope = Scope::one(Kind::of::<Job>(), applied.metadata.namespace.as_deref().unwrap_or_default(), name);
    let (mut events, mut expiry) = (scope.watch(client), std::pin::pin!(limit.expiry()));
    let mut rollouts = match applied.spec.groups.iter().any(|group| group.update.canary > 0) {
        true => scope.children(Kind::of::<Deployment>()).watch(client),
        false => futures::stream::empty().boxed(),
    };
    let (mut unpromoted, mut has_rollouts) = (BTreeSet::new(), true);
    let (mut latest, mut is_listed) = (applied.clone(), false);
    // By group. A rollout keeps this deadline itself, but a batch job or a change of count has none.
    let mut place_by: HashMap<String, Instant> = HashMap::new();
    let verdict = loop {
        if is_observed(applied, &latest) && !applied.spec.stop && unpromoted.contains(&latest.status.version) {
            break Ok(Arrival::AwaitingPromotion);
        }
        let first_due = place_by.values().min().copied();
        let event = tokio::select! {
            Some(event) = events.next() => event?,
            event = rollouts.next(), if has_rollouts => {
                match event {
                    Some(Ok(event)) => note_rollout(&mut unpromoted, event)?,
                    // Whoever may not read Deployments can still follow the job.
                    Some(Err(_)) | None => has_rollouts = false,
                }
                continue;
            }
            timeout = &mut expiry => break Err(format!("has not got there within {timeout}{}", held_by(&latest))),
            () = sleep_until(first_due.unwrap_or_else(Instant::now)), if first_due.is_some() => {
                break Err(format!("is still unplaced at its progress deadline{}", held_by(&latest)));
            }
        };
        match event {
            Event::Init => is_listed = false,
            Event::InitDone if is_listed => {}
            Event::InitDone | Event::Delete(_) => break Err("has been deleted".into()),
            Event::InitApply(object) | Event::Apply(object) => {
                let before = std::mem::replace(&mut latest, typed(&object)?);
                is_listed = true;
                if let Some(message) = hold(&latest).filter(|message| hold(&before) != Some(*message)) {
                    progress.note(&format!("  {name}: {message}"));
                }
                // A batch job that is larger than the cluster has unplaced slots for as long as it makes progress.
                if settled(&latest) > settled(&before) {
                    place_by.clear();
                }
                if is_observed(applied, &latest) {
                    progress.show(&latest);
                    // A system job with no node to run on has no slot to count.
                    let has_nowhere =
                        latest.spec.job_type.is_per_node() && latest.status.groups.iter().all(|it| it.desired == 0);
                    let is_unplaced = |name: &str| {
                        latest.status.groups.iter().any(|it| it.name == name && (it.unplaced > 0 || has_nowhere))
                    };
                    place_by.retain(|name, _| is_unplaced(name));
                    for group in latest.spec.groups.iter().filter(|group| is_unplaced(&group.name)) {
                        place_by
                            .entry(group.name.clone())
                            .or_insert(Instant::now() + group.update.progress_deadline().into());
                    }
                }
                if let Some(verdict) = judge(applied, &latest) {
                    break verdict.map(Arrival::There);
                }
            }
        }
    };
    progress.finish(name);
    // A job that has gone has nothing to say about this wait.
    let is_ours = latest.metadata.uid == applied.metadata.uid && latest.metadata.deletion_timestamp.is_none();
    if verdict.is_err()
        && is_ours
        && let Ok(diagnosis) = why::fetch(client, &scope).await
        && !diagnosis.findings.is_empty()
    {
        progress.note(&format!("\n{}", why::render(&diagnosis)));
    }
    let arrival = verdict.map_err(|cause| anyhow!("{} {cause}", scope.title()))?;
    progress.note(&match arrival {
        Arrival::There(state) => format!("{} is {state}", scope.title()),
        Arrival::AwaitingPromotion => {
            format!(
                "{} awaits promotion: its canaries are healthy; to go on: drover rollout promote {name}",
                scope.title()
            )
        }
    });
    Ok(arrival)
}

/// Keeps the versions whose canaries are healthy, and about which no operator has spoken yet.
fn note_rollout(unpromoted: &mut BTreeSet<u32>, event: Event<DynamicObject>) -> Result<()> {
    let (Event::InitApply(object) | Event::Apply(object)) = event else { return Ok(()) };
    let Deployment { spec, status, .. } = typed(&object)?;
    if status.reason == DeploymentStatus::AWAITING_PROMOTION && !spec.promoted && !spec.cancelled {
        unpromoted.insert(spec.version);
    } else {
        unpromoted.remove(&spec.version);
    }
    Ok(())
}

fn settled(job: &Job) -> u64 {
    job.status.groups.iter().map(|group| u64::from(group.complete) + u64::from(group.failed)).sum()
}

pub(crate) fn is_observed(applied: &Job, latest: &Job) -> bool {
    Some(latest.status.observed_generation) >= applied.metadata.generation
}

/// `None` while it is still on its way.
fn judge(applied: &Job, latest: &Job) -> Option<Result<&'static str, String>> {
    let status = &latest.status;
    if latest.metadata.uid != applied.metadata.uid || latest.metadata.deletion_timestamp.is_some() {
        return Some(Err("has been deleted".into()));
    }
    if latest.spec.versioned() != applied.spec.versioned() {
        let [before, now] = [applied, latest].map(|job| job.metadata.annotations.as_ref()?.get(REVERTED_ANNOTATION));
        let reverted = now.filter(|_| now != before).map(|why| format!("has been reverted: {why}"));
        return Some(Err(reverted.unwrap_or_else(|| "has been superseded by a later version".into())));
    }
    if latest.spec.stop != applied.spec.stop {
        return Some(Err(if latest.spec.stop { "has been stopped" } else { "has been started again" }.into()));
    }
    let failure = status.conditions.get(Condition::FAILED).filter(|failed| failed.holds());
    let is_ready = status.conditions.holds(Condition::READY);
    match failure {
        _ if !is_observed(applied, latest) => None,
        _ if applied.spec.stop => (status.phase == JobPhase::Stopped).then_some(Ok("stopped")),
        Some(failure) => Some(Err(format!("has failed: {}", failure.message))),
        None if applied.spec.periodic.is_some() => is_ready.then_some(Ok("scheduled")),
        None if applied.spec.is_launcher() || !applied.spec.job_type.is_finite() => is_ready.then_some(Ok("ready")),
        None => status.conditions.holds(Condition::COMPLETE).then_some(Ok("complete")),
    }
}

fn hold(job: &Job) -> Option<&str> {
    job.status.conditions.get(Condition::HELD).map(|held| &*held.message)
}

pub(crate) fn held_by(job: &Job) -> String {
    if let Some(message) = hold(job) {
        return format!("; {message}");
    }
    let held = job.status.groups.iter().filter(|group| !group.message.is_empty());
    held.map(|group| format!("; group {}: {}", group.name, group.message)).collect()
}
