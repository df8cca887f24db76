//! The server's metrics: what it counts as it goes, and what a scrape reads off the cache.

use std::sync::LazyLock;

use drover_schemas::{
    Allocation, AllocationStatus, Condition, Job, JobStatus, KINDS, Kind, Node, NodeStatus, ObjectMeta, Time, reason,
};
use drover_telemetry::metrics::{Counter, Counters, Histogram, Histograms, Page, durations, durations_by_label};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::cache::{Cache, Filter, NODE_FIELD, Object, PHASE_FIELD};
use crate::http::Api;

pub(crate) static REQUESTS: LazyLock<Counters<3>> = LazyLock::new(Counters::default);
pub(crate) static REQUEST_SECONDS: LazyLock<Histograms<1>> = LazyLock::new(durations_by_label);
pub(crate) static COMMIT_SECONDS: LazyLock<Histogram> = LazyLock::new(durations);
pub(crate) static WRITES: LazyLock<Counter> = LazyLock::new(Counter::default);
pub(crate) static FAILED_COMMITS: LazyLock<Counter> = LazyLock::new(Counter::default);
pub(crate) static SLOW_COMMITS: LazyLock<Counter> = LazyLock::new(Counter::default);
pub(crate) static STORE_TIMEOUTS: LazyLock<Counter> = LazyLock::new(Counter::default);
pub(crate) static WATCHES_CUT_OFF: LazyLock<Counter> = LazyLock::new(Counter::default);

pub(crate) fn page(api: &Api) -> Page {
    let (mut page, cache) = (Page::new(), &api.storage.cache);
    page.add("drover_api_requests", "Requests that have been answered", &*REQUESTS);
    page.add("drover_api_request_seconds", "Time to answer a request that waits for no agent", &*REQUEST_SECONDS);
    page.add("drover_store_commit_seconds", "Time to commit one group of writes", &*COMMIT_SECONDS);
    page.add("drover_store_writes", "Writes that were sent to the store", &*WRITES);
    page.add("drover_store_failed_commits", "Commits that failed", &*FAILED_COMMITS);
    page.add("drover_store_slow_commits", "Commits that took 0.9 s or longer", &*SLOW_COMMITS);
    page.add("drover_store_timeouts", "Waits for the store that were given up", &*STORE_TIMEOUTS);
    page.gauge("drover_store_in_touch", "Whether the store answers", api.storage.check_in_touch().is_ok().into());
    let count =
        |kind: &'static Kind| ([("kind", kind.name.into())], cache.first_page(&Filter::of_kind(kind), 0).1 as f64);
    page.gauges("drover_objects", "Stored objects", KINDS.iter().map(count));
    let queued: Vec<usize> = cache.watchers(|_, queued| queued);
    page.gauge("drover_watches", "Open watches", queued.len() as f64);
    let most = queued.into_iter().max().unwrap_or(0);
    page.gauge("drover_watch_backlog_events", "Events that the slowest watcher has yet to take", most as f64);
    page.add("drover_watches_cut_off", "Watches that were ended for falling behind", &*WATCHES_CUT_OFF);
    add_jobs(&mut page, cache);
    add_nodes(&mut page, cache);
    add_allocations(&mut page, cache);
    let silences = api.heartbeats.silences().into_iter().map(|(node, it)| ([("node", node)], it.as_secs_f64()));
    page.gauges("drover_agent_heartbeat_age_seconds", "Time since this server heard a ready node", silences);
    (api.more_metrics)(&mut page);
    page
}

fn all<R: k8s_openapi::Resource>(cache: &Cache) -> Vec<std::sync::Arc<Object>> {
    cache.list(&Filter::of_kind(Kind::of::<R>())).0
}

fn status<S: DeserializeOwned + Default>(object: &Object) -> S {
    object.status().and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
}

/// Each word has a value, so that a rule can tell none from unknown.
fn tally<'a>(
    label: &'static str,
    words: &'a str,
    found: impl Iterator<Item = &'a str>,
) -> Vec<([(&'static str, String); 1], f64)> {
    let mut counts: Vec<(&str, f64)> = words.split(' ').map(|word| (word, 0.0)).collect();
    found.for_each(|word| counts.iter_mut().filter(|(known, _)| *known == word).for_each(|(_, count)| *count += 1.0));
    counts.into_iter().map(|(word, count)| ([(label, word.into())], count)).collect()
}

fn add_jobs(page: &mut Page, cache: &Cache) {
    let jobs = all::<Job>(cache);
    let phases = jobs.iter().filter_map(|job| job.field(PHASE_FIELD));
    page.gauges("drover_jobs", "Jobs", tally("phase", "Pending Running Complete Failed Stopped", phases));
    let statuses: Vec<(_, JobStatus)> =
        jobs.iter().map(|it| ([("namespace", it.namespace().into())], status(it))).collect();
    let by_namespace =
        |value: fn(&JobStatus) -> f64| statuses.iter().map(move |(home, status)| (home.clone(), value(status)));
    let unplaced = by_namespace(|status| status.groups.iter().map(|group| f64::from(group.unplaced)).sum());
    page.gauges("drover_unplaced_slots", "Slots for which no node has room", unplaced);
    let failing = by_namespace(|status| status.conditions.holds(Condition::FAILED).into());
    page.gauges("drover_failing_jobs", "Jobs whose rollout, slots or dependency have failed", failing);
}

fn add_nodes(page: &mut Page, cache: &Cache) {
    let statuses: Vec<NodeStatus> = all::<Node>(cache).iter().map(|node| status(node)).collect();
    let holding = statuses.iter().flat_map(|status| {
        let conditions = status.conditions.0.iter().filter(|it| it.holds()).map(|it| &*it.kind);
        conditions.chain((!status.is_ready()).then_some("NotReady"))
    });
    page.gauges(
        "drover_nodes",
        "Nodes",
        tally("condition", "Ready NotReady Degraded DiskPressure Exhausted Lagging", holding),
    );
}

fn add_allocations(page: &mut Page, cache: &Cache) {
    #[derive(Deserialize)]
    struct Brief {
        metadata: ObjectMeta,
        status: AllocationStatus,
    }
    let (allocations, now, mut oldest) = (all::<Allocation>(cache), Time::now(), 0.0f64);
    let phases = allocations.iter().filter_map(|it| it.field(PHASE_FIELD));
    page.gauges("drover_allocations", "Allocations", tally("phase", "Pending Running Complete Failed Lost", phases));
    let nodes = all::<Node>(cache);
    let mut lags: std::collections::HashMap<&str, f64> = nodes.iter().map(|node| (node.name(), 0.0)).collect();
    let waits = |it: &&std::sync::Arc<Object>| match it.field(PHASE_FIELD) {
        Some("Failed") => it.status().is_some_and(|json| json.contains(reason::NOT_ACKNOWLEDGED)),
        phase => phase == Some("Pending"),
    };
    for object in allocations.iter().filter(waits) {
        let Ok(Brief { metadata, status }) = serde_json::from_slice(&object.stored()) else { continue };
        let age = |since: Time| now.since(since).as_millis() as f64 / 1000.0;
        let created = metadata.creation_timestamp.and_then(|time| time.0.to_string().parse().ok()).unwrap_or(now);
        // One that waits to restart has been pending since its task last ran.
        let started = status
            .tasks
            .iter()
            .flat_map(|task| &task.events)
            .filter(|it| it.kind != "StartFailed")
            .map(|it| it.time)
            .max();
        oldest = if status.phase.is_final() { oldest } else { oldest.max(age(started.unwrap_or(created))) };
        let is_unanswered = !status.acknowledged && status.late_phase.is_none();
        if let Some(lag) = object.field(NODE_FIELD).and_then(|node| lags.get_mut(node)).filter(|_| is_unanswered) {
            *lag = lag.max(age(created));
        }
    }
    page.gauge("drover_oldest_pending_allocation_seconds", "The longest that a pending allocation has waited", oldest);
    let lags = lags.into_iter().map(|(node, lag)| ([("node", node.to_owned())], lag));
    page.gauges("drover_agent_lag_seconds", "Age of the oldest allocation that the agent has not answered", lags);
}
