//! Turns the planners' notes into Events: one for each object, reason and topic, with a count, at a bounded pace.
//!
//! Events are for people. No planner reads them, and one that is lost changes nothing.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_schemas::names::{self, DEFAULT_NAMESPACE, JOB_LABEL};
use drover_schemas::protocol::{Verb, Write};
use drover_schemas::{Event, Kind, ObjectMeta, Time, short_hash};
use serde_json::json;

use crate::view::Handle;
use crate::{Now, View};

/// The Event of this reason stays for as long as its job.
pub(crate) const ALLOCATION_FAILED: &str = "AllocationFailed";

/// Keeps Events out of the commits that a start is waiting for.
const FLUSH_EVERY: Duration = Duration::from_millis(250);
const WRITES_PER_FLUSH: usize = 25;
/// How often one Event is written at most.
const REPEAT_EVERY: Duration = Duration::from_secs(2);
/// Further notes are dropped, unless they merge with one that waits.
const MOST_WAITING: usize = 10_000;

/// Something that was decided about an object.
#[derive(Debug)]
pub(crate) struct Note {
    about: Arc<Handle>,
    /// The job with which it is listed and deleted.
    job: Option<Arc<Handle>>,
    is_warning: bool,
    reason: String,
    /// Keeps notes of one reason apart, as those of different groups.
    topic: String,
    message: String,
}

impl Note {
    pub fn normal(about: &Arc<Handle>, reason: &str, message: impl Into<String>) -> Self {
        let (job, topic) = ((about.kind.name == "Job").then(|| about.clone()), String::new());
        Self { about: about.clone(), job, is_warning: false, reason: reason.into(), topic, message: message.into() }
    }

    pub fn warning(about: &Arc<Handle>, reason: &str, message: impl Into<String>) -> Self {
        Self { is_warning: true, ..Self::normal(about, reason, message) }
    }

    pub fn on(self, topic: &str) -> Self {
        Self { topic: topic.into(), ..self }
    }

    pub fn of_job(self, job: &Arc<Handle>) -> Self {
        Self { job: Some(job.clone()), ..self }
    }

    fn id(&self) -> EventId {
        let Handle { namespace, name, uid, .. } = &*self.about;
        let namespace = if namespace.is_empty() { DEFAULT_NAMESPACE } else { namespace };
        (namespace.into(), format!("{name}.{}", short_hash(&(uid, &self.reason, &self.topic))))
    }
}

/// A namespace and a name.
pub(crate) type EventId = (String, String);

struct Waiting {
    latest: Note,
    count: i32,
    first: Time,
    last: Time,
}

#[derive(Default)]
pub(crate) struct Recorder {
    waiting: HashMap<EventId, Waiting>,
    /// By when each may be written, and then in the order of arrival.
    queue: BTreeMap<(Instant, u64), EventId>,
    arrivals: u64,
    flushed_at: Option<Instant>,
}

impl Recorder {
    pub fn record(&mut self, note: Note, view: &View, now: Now) {
        let id = note.id();
        if let Some(waiting) = self.waiting.get_mut(&id) {
            (waiting.latest, waiting.count, waiting.last) = (note, waiting.count.saturating_add(1), now.time);
        } else if self.waiting.len() < MOST_WAITING {
            let rested = view.events.get(&id).map_or(now.instant, |stored| stored.seen_at + REPEAT_EVERY);
            self.arrivals += 1;
            self.queue.insert((rested.max(now.instant + FLUSH_EVERY), self.arrivals), id.clone());
            self.waiting.insert(id, Waiting { latest: note, count: 1, first: now.time, last: now.time });
        }
    }

    pub fn next_turn(&self) -> Option<Instant> {
        let ((at, _), _) = self.queue.first_key_value()?;
        Some(self.flushed_at.map_or(*at, |flushed| (flushed + FLUSH_EVERY).max(*at)))
    }

    pub fn take(&mut self, view: &View, now: Now) -> Vec<Write> {
        if self.next_turn().is_none_or(|turn| turn > now.instant) {
            return Vec::new();
        }
        self.flushed_at = Some(now.instant);
        let due = self.queue.extract_if(..=(now.instant, u64::MAX), |_, _| true);
        let waiting = due.filter_map(|(_, id)| self.waiting.remove_entry(&id));
        waiting.filter_map(|(id, waiting)| waiting.write(&id, view)).take(WRITES_PER_FLUSH).collect()
    }
}

impl Waiting {
    /// `None` if its job is going.
    fn write(self, id: &EventId, view: &View) -> Option<Write> {
        let (Note { about, job, is_warning, reason, message, .. }, (namespace, name)) = (self.latest, id);
        if job.as_ref().is_some_and(|job| view.ownership.get(&job.uid).is_none_or(|job| job.deleting)) {
            return None;
        }
        let (stored, message) = (view.events.get(id), format!("{message:.1000}"));
        if let Some(stored) = stored {
            let count = stored.count.saturating_add(self.count);
            return Some(
                stored
                    .handle
                    .write(Verb::Patch, json!({"count": count, "lastTimestamp": self.last, "message": message})),
            );
        }
        let owned = job.map(|job| names::owned_by_job(namespace, &job.name, &job.uid, JOB_LABEL, name.clone()));
        let plain =
            || ObjectMeta { name: Some(name.clone()), namespace: Some(namespace.clone()), ..ObjectMeta::default() };
        let event = json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": owned.unwrap_or_else(plain),
            "involvedObject": {
                "apiVersion": about.kind.api_version,
                "kind": about.kind.name,
                "namespace": about.kind.namespaced.then_some(&about.namespace),
                "name": about.name,
                "uid": about.uid,
            },
            "type": if is_warning { "Warning" } else { "Normal" },
            "reason": reason,
            "message": message,
            "source": {"component": "drover-controllers"},
            "count": self.count,
            "firstTimestamp": self.first,
            "lastTimestamp": self.last,
        });
        Some(Write::new(Kind::of::<Event>(), namespace, name, Verb::Create, event))
    }
}
