//! Whether the node has the means to start work. `health` measures that all the time and shows it on the Node, a
//! runner has it measured when a start fails, and new work waits here while the means are lacking.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use drover_schemas::reason;
use tokio::sync::{Mutex, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::Host;
use crate::driver::{Outcome, SetupStep};
use crate::fingerprint::{self, Gauge, Headroom};
use crate::lifecycle::{Finding, Input, Shortage, Verdict};

/// A shortage is taken to last this long after it was last seen, so that it covers the failures that it has caused.
const SHORTEST_SHORTAGE: Duration = Duration::from_secs(3);
/// A launch that takes longer goes on beside the next.
const LONGEST_TURN: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Pressure {
    /// A simulated node has none, and never runs out.
    gauge: Option<Arc<Gauge>>,
    shortage: watch::Sender<Option<Shortage>>,
    seen_at: parking_lot::Mutex<Option<Instant>>,
    is_tight: AtomicBool,
    /// When the last strict measurement began. One is made at a time.
    measuring: Mutex<Option<Instant>>,
    launching: Arc<Mutex<()>>,
}

impl Pressure {
    pub fn new(gauge: Option<Gauge>) -> Self {
        Self { gauge: gauge.map(Arc::new), ..Self::default() }
    }

    pub fn shortage(&self) -> Option<Shortage> {
        self.shortage.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Option<Shortage>> {
        self.shortage.subscribe()
    }

    /// Puts a launch that has failed for want of means down to the node, even if no measurement shows the want.
    pub fn take_blame(&self, outcome: Outcome) -> Outcome {
        let Outcome::Starved(resource, cause) = outcome else { return outcome };
        self.note(self.shortage().or_else(|| Some(Shortage::new(resource, "a launch has just failed for that"))));
        Outcome::NotStarted(cause)
    }

    fn note(&self, found: Option<Shortage>) {
        let mut seen_at = self.seen_at.lock();
        if found.is_some() {
            *seen_at = Some(Instant::now());
        } else if seen_at.is_some_and(|at| at.elapsed() < SHORTEST_SHORTAGE) {
            return;
        }
        self.shortage.send_if_modified(|shown| {
            match (&*shown, &found) {
                (None, Some(shortage)) => tracing::warn!("{}, and takes no new work", shortage.message),
                (Some(_), None) => tracing::info!("the node can start work again"),
                _ => {}
            }
            std::mem::replace(shown, found) != *shown
        });
    }
}

impl Host {
    /// If the measurement hangs, as on a dead disk, the last verdict stands.
    pub async fn measure(&self, after_failure: bool) {
        let (Some(gauge), asked_at) = (self.pressure.gauge.clone(), Instant::now()) else { return };
        let mut began = self.pressure.measuring.lock().await;
        if began.is_some_and(|began| began >= asked_at) {
            return;
        }
        let is_strict = after_failure || self.pressure.shortage().is_some();
        *began = is_strict.then(Instant::now);
        let disks = Vec::from_iter([&self.dir.0].into_iter().chain(self.drivers.docker.root.get()).cloned());
        if let Ok(Headroom { shortage, is_tight }) =
            fingerprint::probe(move || Ok(gauge.measure(&disks, is_strict))).await
        {
            self.pressure.is_tight.store(is_tight, Ordering::Relaxed);
            self.pressure.note(shortage);
        }
    }

    /// Before a job is charged with a failure, finds out whether the node has caused it.
    pub(super) async fn look_into(&self, inputs: &[Input]) {
        let may_be_ours = |input: &Input| match input {
            Input::Ended { outcome: outcome @ Outcome::NotStarted(_), .. } => *outcome != Outcome::cancelled(),
            Input::Checked(Finding { verdict: Verdict::Failing { restarts, .. }, .. }) => restarts.is_some(),
            other => matches!(other, Input::Prepared(Err(_)) | Input::Failed(_) | Input::Noted { fails: Some(_), .. }),
        };
        if inputs.iter().any(may_be_ours) && self.pressure.shortage().is_none() {
            self.measure(true).await;
        }
    }

    /// Waits until the node can take on the first task of an allocation. Near a limit these are launched one at a
    /// time, each until it has `started`, so that a burst leaves the reserve to the work that already runs.
    pub(super) async fn admit(&self, started: &CancellationToken, say: impl Fn(SetupStep)) {
        let mut shortages = self.pressure.subscribe();
        loop {
            let shortage = shortages.borrow_and_update().clone();
            if let Some(shortage) = shortage {
                say(SetupStep::new(reason::NODE_EXHAUSTED, shortage.message));
                let _ = shortages.changed().await;
                say(SetupStep::launching());
            } else if self.pressure.is_tight.load(Ordering::Relaxed) {
                let turn = self.pressure.launching.clone().lock_owned().await;
                if self.pressure.shortage().is_none() {
                    self.measure(false).await;
                }
                if self.pressure.shortage().is_none() {
                    let started = started.clone();
                    tokio::spawn(async move { drop((timeout(LONGEST_TURN, started.cancelled()).await, turn)) });
                    return;
                }
            } else {
                return;
            }
        }
    }
}
