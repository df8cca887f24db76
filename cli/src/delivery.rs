//! `apply --wait`: follows Secrets and ConfigMaps until they have reached the tasks that read them.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::{Result, bail};
use drover_client::Client;
use drover_schemas::template::Source;
use drover_schemas::{Allocation, AllocationPhase, Duration, Kind, Reach, printable, reason};
use futures::StreamExt;
use futures::future::try_join_all;
use kube::runtime::watcher::Event;
use serde_json::Value;
use tokio::time::{Instant, sleep_until};

use crate::objects::{Scope, typed};
use crate::wait::Limit;

/// A Secret or a ConfigMap, as `apply` has left it.
pub(crate) struct Applied {
    namespace: String,
    source: Source,
    version: u64,
    is_changed: bool,
}

impl Applied {
    /// `None` for an object of another kind.
    pub fn of(kind: &Kind, object: &Value, is_changed: bool) -> Option<Self> {
        let field = |name: &str| object["metadata"][name].as_str();
        let (source, version) = (Source::of_configuration(kind.name, field("name")?)?, field("resourceVersion")?);
        Some(Self { namespace: field("namespace")?.into(), source, version: version.parse().ok()?, is_changed })
    }
}

#[derive(Debug, PartialEq)]
enum Standing {
    Unconcerned,
    /// It names one of them, and its agent is too old to say what it has delivered.
    Unknown,
    Waiting(&'static str),
    Failed(String),
    Reached,
}

/// Returns whether there was anything to wait for.
pub(crate) async fn follow(client: &Client, applied: &[Applied], limit: Limit) -> Result<bool> {
    let mut by_namespace: BTreeMap<&str, Vec<&Applied>> = BTreeMap::new();
    applied.iter().for_each(|it| by_namespace.entry(&it.namespace).or_default().push(it));
    let waits = by_namespace.iter().map(|(namespace, applied)| follow_in(client, namespace, applied, limit));
    Ok(try_join_all(waits).await?.contains(&true))
}

/// Only the allocations that exist at first are awaited. A later one starts with the new content.
async fn follow_in(client: &Client, namespace: &str, applied: &[&Applied], limit: Limit) -> Result<bool> {
    let subject = match applied {
        [only] => only.source.title(),
        _ => format!("the configuration of namespace {namespace}"),
    };
    let mut events = Scope::all(Kind::of::<Allocation>(), Some(namespace)).watch(client);
    let (mut readers, mut listed, mut has_list) = (Readers::default(), HashSet::new(), false);
    let (mut shown, mut progress_at) = (0, Instant::now());
    while !has_list || !readers.awaited.is_empty() {
        let event = tokio::select! {
            Some(event) = events.next() => event,
            timeout = limit.expiry() => bail!("{subject} has not reached its tasks within {timeout}{}", readers.held_by()),
            () = sleep_until(progress_at + readers.patience.into()), if has_list => {
                bail!("{subject} has reached no further task for {}{}", readers.patience, readers.held_by());
            }
        };
        match event {
            Err(error) if error.code() == Some(403) && !has_list => {
                note!("warning: not waiting for {subject} to reach its tasks: {error}");
                return Ok(false);
            }
            Err(error) => return Err(error.into()),
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitDone) => {
                readers.awaited.retain(|name, _| listed.contains(name));
                has_list = true;
            }
            Ok(Event::Delete(object)) => drop(readers.awaited.remove(&object.metadata.name.unwrap_or_default())),
            Ok(Event::InitApply(object) | Event::Apply(object)) => {
                let name = object.metadata.name.clone().unwrap_or_default();
                if !has_list || readers.awaited.contains_key(&name) {
                    listed.insert(name.clone());
                    if let Err(cause) = readers.take(&name, &typed(&object)?, applied) {
                        bail!("{subject} has not reached alloc/{name}: {}", printable(&cause));
                    }
                }
            }
        }
        if has_list && readers.awaited.len() != shown {
            (shown, progress_at) = (readers.awaited.len(), Instant::now());
            if shown > 0 {
                note!("  {subject}: {} to go", allocations(shown));
            }
        }
    }
    if !readers.unknown.is_empty() {
        let nodes = Vec::from_iter(readers.unknown).join(", ");
        note!("warning: the agents of these nodes are too old to say whether {subject} has reached them: {nodes}");
    }
    if readers.reached > 0 {
        note!("{subject} has reached {}", allocations(readers.reached));
    }
    Ok(readers.patience > Duration::ZERO)
}

fn allocations(count: usize) -> String {
    format!("{count} allocation{}", if count == 1 { "" } else { "s" })
}

#[derive(Default)]
struct Readers {
    /// What each waits for, by its name.
    awaited: BTreeMap<String, &'static str>,
    reached: usize,
    /// Names of nodes.
    unknown: BTreeSet<String>,
    /// The longest `progressDeadline` of those that have been awaited.
    patience: Duration,
}

impl Readers {
    fn take(&mut self, name: &str, allocation: &Allocation, applied: &[&Applied]) -> Result<(), String> {
        let was_awaited = self.awaited.remove(name).is_some();
        match judge(allocation, applied, was_awaited) {
            Standing::Unconcerned => {}
            Standing::Unknown => drop(self.unknown.insert(allocation.spec.node_name.clone())),
            Standing::Reached => self.reached += 1,
            Standing::Failed(cause) => return Err(cause),
            Standing::Waiting(what) => {
                self.patience = self.patience.max(allocation.spec.group.update.progress_deadline());
                self.awaited.insert(name.into(), what);
            }
        }
        Ok(())
    }

    /// One that waits for its turn is held up by another.
    fn held_by(&self) -> String {
        let first = self.awaited.iter().min_by_key(|(_, what)| **what == AWAITS_TURN);
        first.map(|(name, what)| format!("; alloc/{name} {what}")).unwrap_or_default()
    }
}

const AWAITS_TURN: &str = "waits for its turn to restart";

fn judge(allocation: &Allocation, applied: &[&Applied], was_awaited: bool) -> Standing {
    let Allocation { spec, status, .. } = allocation;
    let (is_finite, is_starting) = (spec.job_type.is_finite(), status.phase == AllocationPhase::Pending);
    if was_awaited && !is_finite && status.phase == AllocationPhase::Failed {
        return Standing::Failed(format!("it has failed: {}", status.message));
    }
    if !allocation.should_run() {
        return Standing::Unconcerned;
    }
    if status.delivery.versions.is_empty() {
        let named = spec.group.reads().named;
        return match () {
            () if !applied.iter().any(|it| named.contains(&it.source)) => Standing::Unconcerned,
            () if !is_starting => Standing::Unknown,
            // The first steps of a start go unreported, so it may have rendered from the old content.
            () if status.reason == reason::STARTING => Standing::Waiting("is not running yet"),
            () => Standing::Unconcerned,
        };
    }
    let reaches = applied.iter().map(|it| (allocation.reach_of(&it.source, it.version), it.is_changed));
    let reaches: Vec<(Reach, bool)> = reaches.filter(|(reach, _)| *reach != Reach::Unread).collect();
    let any = |wanted: Reach| reaches.iter().any(|(reach, _)| *reach == wanted);
    // The health of one that this change has not touched is not the business of this wait.
    let is_touched = was_awaited || reaches.iter().any(|(_, is_changed)| *is_changed);
    match () {
        () if reaches.is_empty() => Standing::Unconcerned,
        () if any(Reach::Behind) => Standing::Waiting("has yet to hear of it"),
        // It has nothing stale, and what it still lacks may be applied next.
        () if any(Reach::Failed) && is_starting => Standing::Unconcerned,
        () if any(Reach::Failed) => Standing::Failed(status.delivery.message.clone()),
        () if status.delivery.pending => Standing::Waiting("has a task that is yet to be told"),
        () if is_finite => Standing::Reached,
        () if status.outdated || spec.refreshes > status.refreshes => Standing::Waiting(AWAITS_TURN),
        () if is_touched && is_starting => Standing::Waiting("is not running yet"),
        () if is_touched && status.refreshes > 0 && status.healthy != Some(true) => {
            Standing::Waiting("is not healthy since its restart")
        }
        () => Standing::Reached,
    }
}
