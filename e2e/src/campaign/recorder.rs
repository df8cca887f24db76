//! Writes the chronicle of a real cluster: its changes from a watch, and its runs from the tasks' journal.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use drover_client::Access;
use drover_schemas::protocol::CHANGES_PATH;

use crate::guarantees::{Change, Chronicle, End, Object, Run};
use crate::{Api, processes};

const LOOK_EVERY: Duration = Duration::from_millis(100);

pub(super) fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |span| span.as_millis().try_into().unwrap_or(0))
}

/// Dropping it ends its threads.
pub(super) struct Recorder(Arc<Shared>);

#[derive(Default)]
struct Shared {
    chronicle: Mutex<Chronicle>,
    is_over: AtomicBool,
}

impl Shared {
    fn chronicle(&self) -> MutexGuard<'_, Chronicle> {
        self.chronicle.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

impl Recorder {
    /// The cluster has its nodes, and no job yet.
    pub fn start(access: &Access, journal: PathBuf) -> Self {
        let (shared, api) = (Arc::<Shared>::default(), Api::new(access.clone()));
        let nodes = api.get("/apis/drover.dev/v1/nodes");
        let present = nodes["items"].as_array().into_iter().flatten().filter_map(Object::of);
        shared.chronicle().changes.extend(present.map(|object| Change { at: now(), exists: true, object }));
        let (watcher, reader) = (shared.clone(), shared.clone());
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
            let mut log = RunLog::default();
            while !reader.is_over.load(SeqCst) {
                reader.chronicle().runs = log.update(&journal);
                std::thread::sleep(LOOK_EVERY);
            }
        });
        Self(shared)
    }

    pub fn chronicle(&self) -> MutexGuard<'_, Chronicle> {
        self.0.chronicle()
    }

    pub fn so_far(&self) -> Chronicle {
        Chronicle { ended_at: now(), ..self.chronicle().clone() }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.0.is_over.store(true, SeqCst);
    }
}

#[derive(Default)]
struct RunLog {
    /// Each with its pid.
    runs: Vec<(Run, u32)>,
    lines_read: usize,
}

impl RunLog {
    fn update(&mut self, journal: &std::path::Path) -> Vec<Run> {
        // Before the journal is read, so that one that has ended has had its last words.
        let time = now();
        for (run, pid) in self.runs.iter_mut().filter(|(run, _)| run.end == End::Going) {
            if processes::is_alive(*pid) { run.until = time } else { run.end = End::Vanished }
        }
        let text = std::fs::read_to_string(journal).unwrap_or_default();
        for line in text.split_inclusive('\n').skip(self.lines_read).take_while(|line| line.ends_with('\n')) {
            self.lines_read += 1;
            self.take(&line.split_whitespace().collect::<Vec<_>>());
        }
        self.runs.iter().map(|(run, _)| run.clone()).collect()
    }

    fn take(&mut self, words: &[&str]) -> Option<()> {
        let (what, allocation, node, pid) =
            (*words.first()?, *words.get(1)?, *words.get(2)?, words.get(3)?.parse().ok()?);
        // The signal may have ended the `date` that was to give the time.
        let at = words.get(4).and_then(|word| word.parse().ok());
        let end = match what {
            "began" => {
                self.runs.push((
                    Run { allocation: allocation.into(), node: node.into(), began: at?, until: at?, end: End::Going },
                    pid,
                ));
                return None;
            }
            "succeeded" => End::Succeeded,
            "failed" => End::Failed,
            _ => End::Signalled,
        };
        let (run, _) = self.runs.iter_mut().rfind(|(run, own)| (&*run.allocation, *own) == (allocation, pid))?;
        (run.until, run.end) = (at.unwrap_or(run.until), end);
        Some(())
    }
}
