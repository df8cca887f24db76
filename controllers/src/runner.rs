//! The leader's loop: take in changes, plan what is due, write, and wait until the view has those writes.

use std::collections::{HashMap, HashSet, VecDeque};
use std::pin::pin;
use std::time::Duration;

use drover_client::{Client, Error};
use drover_schemas::protocol::{DEPOSED, Write, WriteResult};
use futures::channel::mpsc;
use futures::future::{BoxFuture, OptionFuture};
use futures::{FutureExt, StreamExt};
use kube::Api;
use kube::runtime::scheduler::{ScheduleRequest, scheduler};
use kube::runtime::watcher::{self, Event};
use tokio::time::Instant;

use crate::leader::Leadership;
use crate::{Config, Key, Now, Observed, Round, View};

/// How many changes are taken in before planning gets a turn.
const CHANGES_AT_ONCE: usize = 1024;
const PLANS_AT_ONCE: usize = 4096;
/// Deadlines are stored as times of day, so a long sleep is cut short in case the clock is set meanwhile.
const LONGEST_SLEEP: Duration = Duration::from_secs(600);
const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

/// What became of a round's writes.
struct Sent {
    keys: Vec<(Key, usize)>,
    /// `None` where the outcomes are unknown.
    results: Option<Vec<WriteResult>>,
    /// The version that the view must reach to show all that was written. `None` if this leader is deposed.
    settled_at: Option<u64>,
}

struct Runner<'a> {
    config: &'a Config,
    view: View,
    /// False while the view is being listed.
    is_whole: bool,
    must_reach: u64,
    due: DueKeys,
    failures: HashMap<Key, u32>,
    timers: mpsc::UnboundedSender<ScheduleRequest<Key>>,
}

/// First in, first out, and each key once.
#[derive(Default)]
struct DueKeys {
    order: VecDeque<Key>,
    members: HashSet<Key>,
}

impl DueKeys {
    fn push(&mut self, key: Key) {
        if self.members.insert(key.clone()) {
            self.order.push_back(key);
        }
    }

    fn pop(&mut self) -> Option<Key> {
        self.order.pop_front().inspect(|key| drop(self.members.take(key)))
    }
}

/// Returns when this leader is deposed.
pub(crate) async fn lead(client: &Client, config: &Config, leadership: &Leadership) {
    let changes = drover_client::watch(Api::<Observed>::all(client.kube()), watcher::Config::default());
    let mut changes = pin!(changes.ready_chunks(CHANGES_AT_ONCE));
    let (timers, requests) = mpsc::unbounded();
    let mut wakes = pin!(scheduler(requests).ready_chunks(PLANS_AT_ONCE));
    let (view, due, failures) = Default::default();
    let mut runner = Runner { config, view, is_whole: false, must_reach: leadership.term(), due, failures, timers };
    let mut sending: Option<BoxFuture<'_, Sent>> = None;
    while leadership.is_fresh() {
        if sending.is_none() && runner.can_plan() {
            let (keys, writes) = runner.plan();
            sending = (!writes.is_empty()).then(|| send(client, leadership, keys, writes).boxed());
        }
        tokio::select! {
            Some(events) = changes.next() => events.into_iter().for_each(|event| runner.observe(event)),
            Some(keys) = wakes.next() => keys.into_iter().for_each(|key| runner.due.push(key)),
            Some(sent) = OptionFuture::from(sending.as_mut()) => {
                sending = None;
                let Some(version) = sent.settled_at else { return };
                runner.must_reach = runner.must_reach.max(version);
                runner.account(sent);
            }
            () = tokio::task::yield_now(), if sending.is_none() && runner.can_plan() => {}
        }
    }
}

async fn send(client: &Client, leadership: &Leadership, keys: Vec<(Key, usize)>, writes: Vec<Write>) -> Sent {
    let results = client.write_all(&writes, Some(leadership.term())).await;
    let results = results.inspect_err(|error| tracing::warn!("the controllers cannot write: {error}")).ok();
    let settled_at = match &results {
        Some(results) if results.iter().any(|result| result.reason == DEPOSED) => None,
        Some(results) if results.iter().all(|result| result.code < 500) => {
            Some(results.iter().filter_map(|result| result.resource_version.as_ref()?.parse().ok()).max().unwrap_or(0))
        }
        // A write that timed out may still land, on capacity that the next round would take for free.
        _ => leadership.settle().await,
    };
    Sent { keys, results, settled_at }
}

impl Runner<'_> {
    fn can_plan(&self) -> bool {
        self.is_whole && self.view.version() >= self.must_reach && !self.due.order.is_empty()
    }

    fn observe(&mut self, event: Result<Event<Observed>, Error>) {
        let (object, exists) = match event {
            Ok(Event::InitApply(object) | Event::Apply(object)) => (object, true),
            Ok(Event::Delete(object)) => (object, false),
            Ok(Event::Init) => return (self.view, self.is_whole) = (View::default(), false),
            Ok(Event::InitDone) => return self.is_whole = true,
            Err(error) => return tracing::debug!("the controllers' watch starts again: {error}"),
        };
        self.view.apply(&object, exists, std::time::Instant::now(), &mut |key| self.due.push(key));
    }

    /// Returns the writes, and how many of them are for which key.
    fn plan(&mut self) -> (Vec<(Key, usize)>, Vec<Write>) {
        let mut round = Round::new(&self.view, self.config, Now::read());
        let mut plans = Vec::new();
        while !round.is_full()
            && plans.len() < PLANS_AT_ONCE
            && let Some(key) = self.due.pop()
        {
            plans.push((round.plan(&key), key));
        }
        let (mut keys, mut writes) = (Vec::new(), Vec::new());
        for (plan, key) in plans {
            if plan.waits_for_room {
                self.view.wait_for_room(&key);
            }
            if let Some(wait) = plan.wake_after {
                self.wake(key.clone(), wait);
            }
            if plan.writes.is_empty() {
                self.recover(&key);
            } else {
                keys.push((key, plan.writes.len()));
                writes.extend(plan.writes);
            }
        }
        (keys, writes)
    }

    /// A key whose writes fail backs off alone.
    fn account(&mut self, sent: Sent) {
        let mut results = sent.results.map(Vec::into_iter);
        for (key, count) in sent.keys {
            let own: Option<Vec<WriteResult>> = results.as_mut().map(|results| results.take(count).collect());
            if own.as_ref().is_some_and(|own| own.iter().all(WriteResult::succeeded)) {
                self.recover(&key);
                continue;
            }
            let is_refusal = |result: &WriteResult| (400..500).contains(&result.code) && !result.is_outdated();
            let refusal = own.into_iter().flatten().find(is_refusal).map(|result| result.message);
            if let Some(refusal) = &refusal {
                tracing::warn!("a write of the controllers was refused: {refusal}");
            }
            self.view.note_refusal(&key, refusal);
            let failures = self.failures.entry(key.clone()).or_default();
            let wait = FIRST_RETRY.saturating_mul(2u32.saturating_pow(*failures)).min(LONGEST_RETRY);
            *failures = failures.saturating_add(1);
            self.wake(key, wait);
        }
    }

    fn recover(&mut self, key: &Key) {
        if self.failures.remove(key).is_some() {
            self.view.note_refusal(key, None);
            self.due.push(key.clone());
            self.view.take_waiting_for_room().for_each(|key| self.due.push(key));
        }
    }

    fn wake(&self, message: Key, wait: Duration) {
        let _ =
            self.timers.unbounded_send(ScheduleRequest { message, run_at: Instant::now() + wait.min(LONGEST_SLEEP) });
    }
}
