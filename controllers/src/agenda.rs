//! What a leader has to plan, and when: its view, the keys that are due, their timers and their back-off. No I/O.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use drover_schemas::protocol::{Write, WriteResult, version_number};

use crate::due::{DueKeys, rank};
use crate::events::{Note, Recorder};
use crate::pace::Pace;
use crate::{Config, Key, Now, Observed, Round, View};

const PLANS_AT_ONCE: usize = 4096;
/// Deadlines are stored as times of day, so a long sleep is cut short in case the clock is set meanwhile.
const LONGEST_SLEEP: Duration = Duration::from_secs(600);
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(200);
const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

/// It takes turns: [`Agenda::plan`], send the batch, [`Agenda::account`] for it. Changes can be observed at any time.
pub struct Agenda {
    config: Config,
    view: View,
    /// False while the view is being listed.
    is_whole: bool,
    must_reach: u64,
    due: DueKeys,
    timers: Timers,
    pace: Pace,
    /// The jobs that are due once they have rested.
    resting: Timers,
    failures: HashMap<Key, u32>,
    recorder: Recorder,
}

/// The writes of one round.
#[derive(Default)]
pub struct Batch {
    pub writes: Vec<Write>,
    /// In the order of the writes. Those of Events come last, and have no part.
    parts: Vec<Part>,
}

struct Part {
    key: Key,
    writes: usize,
    notes: Vec<(usize, Note)>,
}

/// One for each key.
#[derive(Default)]
struct Timers {
    order: BTreeSet<(Instant, Key)>,
    by_key: HashMap<Key, Instant>,
}

impl Timers {
    /// The earliest request wins.
    fn set(&mut self, key: &Key, at: Instant) {
        let at = self.clear(key).map_or(at, |earlier| earlier.min(at));
        self.by_key.insert(key.clone(), at);
        self.order.insert((at, key.clone()));
    }

    /// For a key whose time, if it has one, stays.
    fn postpone(&mut self, key: Key, at: Instant) {
        if !self.by_key.contains_key(&key) {
            self.set(&key, at);
        }
    }

    fn first(&self) -> Option<Instant> {
        self.order.first().map(|(at, _)| *at)
    }

    fn clear(&mut self, key: &Key) -> Option<Instant> {
        let (key, at) = self.by_key.remove_entry(key)?;
        self.order.remove(&(at, key));
        Some(at)
    }

    fn pop(&mut self, now: Instant) -> Option<Key> {
        let (_, key) = self.order.first().filter(|(at, _)| *at <= now)?.clone();
        self.clear(&key).map(|_| key)
    }
}

impl Agenda {
    pub fn new(config: Config) -> Self {
        let (view, must_reach, due, timers, pace, resting, failures, recorder) = Default::default();
        Self { config, view, is_whole: false, must_reach, due, timers, pace, resting, failures, recorder }
    }

    /// Forgets the view. Nothing is planned until [`Agenda::end_list`].
    pub fn begin_list(&mut self) {
        (self.view, self.is_whole) = (View::default(), false);
    }

    pub fn end_list(&mut self) {
        self.is_whole = true;
    }

    pub fn observe(&mut self, object: &Observed, exists: bool, now: Instant) {
        let mut keys = Vec::new();
        self.view.apply(object, exists, now, &mut |key| keys.push(key));
        let jobs = || keys.iter().filter(|key| matches!(key, Key::Job(_)));
        let (is_alone, lowest) = (jobs().count() == 1, jobs().map(|key| rank(key, &self.view)).min());
        for key in keys {
            let rest = match &key {
                // One that rested could lose its room to another: to any if room was freed, or else to a lower one.
                Key::Job(job) if (is_alone && object.is_of_job(job)) || object.kind == "Node" => {
                    self.pace.rests_until(&self.view, job, now).filter(|_| Some(rank(&key, &self.view)) == lowest)
                }
                _ => None,
            };
            match rest {
                Some(end) => {
                    self.due.keep_place(&key, &self.view);
                    self.resting.postpone(key, end);
                }
                None => self.due.push(key, &self.view),
            }
        }
    }

    /// When the first job that has been woken has rested.
    pub fn end_of_rest(&self) -> Option<Instant> {
        self.resting.first()
    }

    /// Nothing is planned until the view has this version.
    pub fn await_version(&mut self, version: u64) {
        self.must_reach = self.must_reach.max(version);
    }

    /// When there is next something to plan, if no change comes. `None` also while the view is behind.
    pub fn next_turn(&self, now: Instant) -> Option<Instant> {
        let turns =
            [(!self.due.is_empty()).then_some(now), self.timers.first(), self.end_of_rest(), self.recorder.next_turn()];
        turns.into_iter().flatten().min().filter(|_| self.is_whole && self.view.version() >= self.must_reach)
    }

    pub(crate) fn backlog(&self) -> usize {
        self.due.len()
    }

    pub fn can_plan(&self, now: Instant) -> bool {
        self.next_turn(now).is_some_and(|turn| turn <= now)
    }

    pub fn plan(&mut self, now: Now) -> Batch {
        let mut batch = Batch::default();
        if !self.can_plan(now.instant) {
            return batch;
        }
        while let Some(key) = self.timers.pop(now.instant) {
            self.due.hasten(key, &self.view);
        }
        while let Some(key) = self.resting.pop(now.instant) {
            self.due.push(key, &self.view);
        }
        let (mut round, mut plans) = (Round::new(&self.view, &self.config, now), Vec::new());
        while !round.is_full()
            && plans.len() < PLANS_AT_ONCE
            && let Some(key) = self.due.pop(&self.view)
        {
            plans.push((round.plan(&key), key));
        }
        let had_backlogs = self.view.interests.backlogs().clone();
        for (plan, key) in plans {
            if let Key::Job(job) = &key {
                self.pace.note_plan(&self.view, job, plan.has_more(), now.instant);
                self.resting.clear(&key);
                self.view.interests.replace(job, plan.interest);
            }
            self.timers.clear(&key);
            if let Some(wait) = plan.wake_after {
                self.timers.set(&key, now.instant + wait.min(LONGEST_SLEEP));
            }
            if let (Key::Job(job), true) = (&key, plan.is_put_off) {
                let rested = self.pace.rests_until(&self.view, job, now.instant).unwrap_or(now.instant);
                self.timers.set(&key, rested.max(now.instant + LOOK_AGAIN_AFTER));
            }
            if plan.writes.is_empty() {
                self.recover(&key);
            } else {
                batch.parts.push(Part { key, writes: plan.writes.len(), notes: plan.notes });
                batch.writes.extend(plan.writes);
            }
        }
        // A backlog can begin and end between two plans of a job that it held back, so any change counts.
        if had_backlogs != *self.view.interests.backlogs() {
            self.offer_room();
        }
        batch.writes.extend(self.recorder.take(&self.view, now));
        batch
    }

    /// `results` is `None` where the outcomes are unknown. A key whose writes fail backs off alone.
    pub fn account(&mut self, batch: Batch, results: Option<&[WriteResult]>, now: Now) {
        let mut results = results.unwrap_or_default();
        self.await_version(results.iter().filter_map(|it| version_number(&it.resource_version)).max().unwrap_or(0));
        for Part { key, writes, notes } in batch.parts {
            let own = results.split_off(..writes).unwrap_or_default();
            for (_, note) in notes.into_iter().filter(|(at, _)| own.get(*at).is_some_and(WriteResult::succeeded)) {
                self.recorder.record(note, &self.view, now);
            }
            if !own.is_empty() && own.iter().all(WriteResult::succeeded) {
                self.recover(&key);
                continue;
            }
            let refusal = own.iter().find(|result| (400..500).contains(&result.code) && !result.is_outdated());
            if let Some(refusal) = refusal {
                tracing::warn!("a write of the controllers was refused: {}", refusal.message);
                // What the job has reserved is free for as long as that lasts.
                if matches!(&key, Key::Job(job) if !self.view.refusals.contains_key(job)) {
                    self.offer_room();
                }
            }
            self.view.note_refusal(&key, refusal.map(|refusal| refusal.message.clone()));
            let failures = self.failures.entry(key.clone()).or_default();
            let wait = FIRST_RETRY.saturating_mul(2u32.saturating_pow(*failures)).min(LONGEST_RETRY);
            *failures = failures.saturating_add(1);
            self.timers.set(&key, now.instant + wait);
        }
    }

    fn recover(&mut self, key: &Key) {
        if self.failures.remove(key).is_some() {
            self.view.note_refusal(key, None);
            self.due.push(key.clone(), &self.view);
            // Others may have been turned away because of a booking that was made in vain.
            self.offer_room();
        }
    }

    fn offer_room(&mut self) {
        let mut keys = Vec::new();
        self.view.interests.room_was_freed(&mut |key| keys.push(key));
        self.make_due(keys);
    }

    fn make_due(&mut self, keys: Vec<Key>) {
        keys.into_iter().for_each(|key| self.due.push(key, &self.view));
    }
}
