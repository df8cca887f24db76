//! Writes the chronicle of a real cluster: its changes from a watch, its runs from the tasks' journal, and their logs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use drover_client::Access;
use drover_schemas::protocol::CHANGES_PATH;
use drover_schemas::{Allocation, Task};

use super::journal::Journal;
use super::logs;
use crate::Api;
use crate::guarantees::{Change, Chronicle, Log, Object};

const LOOK_EVERY: Duration = Duration::from_millis(100);

pub(super) fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |span| span.as_millis().try_into().unwrap_or(0))
}

/// Dropping it ends its threads.
pub(super) struct Recorder {
    shared: Arc<Shared>,
    api: Api,
}

#[derive(Default)]
struct Shared {
    chronicle: Mutex<Chronicle>,
    is_over: AtomicBool,
}

impl Shared {
    fn chronicle(&self) -> MutexGuard<'_, Chronicle> {
        self.chronicle.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    /// By name, those that exist and that an agent has taken on and still answers for.
    fn allocations(&self) -> BTreeMap<String, Arc<Allocation>> {
        let mut all = BTreeMap::new();
        for Change { exists, object, .. } in &self.chronicle().changes {
            let Object::Allocation(it) = object else { continue };
            let name = it.metadata.name.clone().unwrap_or_default();
            let is_there = *exists && it.metadata.deletion_timestamp.is_none();
            if is_there && it.status.acknowledged && !it.status.was_given_up() {
                all.insert(name, it.clone());
            } else {
                all.remove(&name);
            }
        }
        all
    }

    /// Reads each allocation's logs soon after its end, before a later fault can explain what they lack.
    fn keep_reading_logs(&self, api: &Api) {
        let mut done = BTreeSet::new();
        while !self.is_over.load(SeqCst) {
            for (name, allocation) in self.allocations().into_iter().filter(|(_, it)| it.status.phase.is_final()) {
                if !done.contains(&name)
                    && let Some(logs) = logs::read(api, &allocation)
                {
                    self.chronicle().logs.extend(logs);
                    done.insert(name);
                }
            }
            std::thread::sleep(5 * LOOK_EVERY);
        }
    }
}

impl Recorder {
    /// The cluster has its nodes, and no job yet.
    pub fn start(access: &Access, journal: PathBuf) -> Self {
        let (shared, api) = (Arc::<Shared>::default(), Api::new(access.clone()));
        let nodes = api.get("/apis/drover.dev/v1/nodes");
        let present = nodes["items"].as_array().into_iter().flatten().filter_map(Object::of);
        shared.chronicle().changes.extend(present.map(|object| Change { at: now(), exists: true, object }));
        let (watcher, reader, log_reader) = (shared.clone(), shared.clone(), shared.clone());
        let (own_api, log_api) = (api.clone(), Api::new(access.clone()));
        std::thread::spawn(move || log_reader.keep_reading_logs(&log_api));
        std::thread::spawn(move || {
            api.follow(CHANGES_PATH, crate::witnesses::version(&nodes), &watcher.is_over, |event| {
                let change = Object::of(&event["object"]).map(|object| Change {
                    at: now(),
                    exists: event["type"] != "DELETED",
                    object,
                });
                watcher.chronicle().changes.extend(change);
                event["type"] != "ERROR"
            });
        });
        std::thread::spawn(move || {
            let mut journal = Journal::open(journal);
            while !reader.is_over.load(SeqCst) {
                let runs = journal.update();
                reader.chronicle().runs = runs;
                std::thread::sleep(LOOK_EVERY);
            }
        });
        Self { shared, api: own_api }
    }

    pub fn chronicle(&self) -> MutexGuard<'_, Chronicle> {
        self.shared.chronicle()
    }

    /// For a cluster at rest. A log that cannot be read then counts as empty.
    pub fn read_all_logs(&self) -> Vec<Log> {
        let of_allocation = |(name, allocation): (String, Arc<Allocation>)| {
            logs::read(&self.api, &allocation).unwrap_or_else(|| {
                let empty = |task: &Task| Log {
                    allocation: name.clone(),
                    task: task.name.clone(),
                    read_at: now(),
                    spans: Vec::new(),
                };
                allocation.spec.group.tasks.iter().map(empty).collect()
            })
        };
        self.shared.allocations().into_iter().flat_map(of_allocation).collect()
    }

    pub fn so_far(&self) -> Chronicle {
        Chronicle { ended_at: now(), ..self.chronicle().clone() }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.shared.is_over.store(true, SeqCst);
    }
}
