//! Repeats an allocation's checks, and says what they find. The state machine decides what follows from that.

mod probe;
mod request;

use std::mem::discriminant;
use std::sync::Arc;
use std::time::Duration;

use drover_schemas::Check;
use futures::FutureExt;
use futures::channel::mpsc;
use futures::future::BoxFuture;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

pub(crate) use self::probe::Probe;
use crate::lifecycle::{Epoch, Finding, Input, Verdict};
use crate::runner::Host;

/// Until a check first passes it is tried sooner, so that a start does not cost a whole interval.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_MESSAGE: usize = 300;
/// Of one spell of failures. Each is a write, and a script's output may differ every time.
const MOST_CAUSES: usize = 8;

/// The checks of one epoch. Dropping it ends them.
pub(crate) struct Checker {
    pub epoch: Epoch,
    _checks: JoinSet<()>,
}

impl Checker {
    pub fn start(epoch: Epoch, checks: impl Iterator<Item = Repeat>) -> Self {
        Self { epoch, _checks: checks.map(Repeat::run).collect() }
    }
}

/// One check, with all that repeating it takes.
pub(crate) struct Repeat {
    pub host: Arc<Host>,
    pub epoch: Epoch,
    pub check: Check,
    pub probe: Result<Probe, String>,
    /// Whether it passed, if an earlier agent has had a result of it in this epoch.
    pub last_result: Option<bool>,
    pub steady_after: Duration,
    pub findings: mpsc::UnboundedSender<Input>,
}

/// Keeps a check from changing its verdict before enough tests in a row agree.
#[derive(Default)]
struct Streak {
    is_passing: bool,
    /// The tests in a row that went against the verdict.
    against: u32,
}

impl Streak {
    /// Returns the failure that stands.
    fn judge(&mut self, check: &Check, failure: Option<String>) -> Option<String> {
        let is_passing = &mut self.is_passing;
        let needed = if *is_passing { check.failures_before_critical } else { check.success_before_passing };
        self.against = if failure.is_none() == *is_passing { 0 } else { self.against + 1 };
        if self.against >= needed.unwrap_or(1) {
            (*is_passing, self.against) = (!*is_passing, 0);
        }
        (!*is_passing)
            .then(|| failure.unwrap_or_else(|| format!("it has yet to pass {} tests in a row", needed.unwrap_or(1))))
    }
}

/// What has been told of a check.
#[derive(Default)]
struct Told {
    verdict: Option<Verdict>,
    causes: usize,
}

impl Told {
    /// Returns whether it is news: another verdict, or another cause than the one that a start has shown.
    fn take(&mut self, verdict: &Verdict) -> bool {
        let is_same_kind = self.verdict.as_ref().map(discriminant) == Some(discriminant(verdict));
        if is_same_kind && (self.verdict.as_ref() == Some(verdict) || self.causes == MOST_CAUSES) {
            return false;
        }
        *self = Self { verdict: Some(verdict.clone()), causes: if is_same_kind { self.causes + 1 } else { 1 } };
        true
    }
}

impl Repeat {
    async fn run(self) {
        let (check, began, interval) = (&self.check, Instant::now(), Duration::from(self.check.interval()));
        let (mut first_pause, mut failures, mut passing_since) =
            (self.last_result.is_none().then_some(FIRST_PAUSE), 0u32, None);
        let (mut told, mut test, mut streak) =
            (Told::default(), None, Streak { is_passing: self.last_result == Some(true), against: 0 });
        loop {
            let failure = self.test(&mut test).await.err();
            // Failures within the first interval are the task starting up.
            if let Some(pause) = first_pause.take().filter(|_| failure.is_some() && began.elapsed() < interval) {
                sleep(pause.min(interval.saturating_sub(began.elapsed()))).await;
                first_pause = Some(pause.mul_f32(1.5));
                continue;
            }
            let failure = streak.judge(check, failure);
            let policy =
                check.check_restart.filter(|policy| failure.is_some() && began.elapsed() >= policy.grace().into());
            failures = if policy.is_some() { failures.saturating_add(1) } else { 0 };
            let restarts = policy.filter(|policy| failures >= policy.limit).and(check.task.clone());
            passing_since = failure.is_none().then(|| passing_since.unwrap_or_else(Instant::now));
            let until_steady = passing_since.map(|since: Instant| self.steady_after.saturating_sub(since.elapsed()));
            let until_steady = until_steady.filter(|left| !left.is_zero());
            let is_urgent = restarts.is_some();
            let verdict = match failure {
                Some(message) => Verdict::Failing { message: format!("{message:.LONGEST_MESSAGE$}"), restarts },
                None if until_steady.is_some() => Verdict::Passing,
                None => Verdict::Steady,
            };
            if told.take(&verdict) || is_urgent {
                let (epoch, check) = (self.epoch.clone(), check.name.clone().unwrap_or_default());
                let _ = self.findings.unbounded_send(Input::Checked(Finding { epoch, check, verdict }));
            }
            sleep(until_steady.map_or(interval, |left| left.min(interval))).await;
        }
    }

    /// A test that has timed out and cannot be ended stays in `going`, and is waited for again in place of a new one.
    async fn test<'a>(&'a self, going: &mut Option<BoxFuture<'a, Result<(), String>>>) -> Result<(), String> {
        let (probe, limit) = (self.probe.as_ref().map_err(String::clone)?, self.check.timeout());
        let is_late = going.is_some();
        let mut test = going.take().unwrap_or_else(|| probe.run(&self.host).boxed());
        let outcome = timeout(limit.into(), &mut test).await;
        *going = (outcome.is_err() && probe.outlives_its_caller(&self.host)).then_some(test);
        outcome.ok().filter(|_| !is_late).unwrap_or_else(|| Err(format!("no answer within {limit}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_cause_is_told_but_not_without_end() {
        let failing = |cause: usize| Verdict::Failing { message: cause.to_string(), restarts: None };
        let mut told = Told::default();
        assert_eq!([0, 0, 1, 1].map(|cause| told.take(&failing(cause))), [true, false, true, false]);
        assert_eq!((2..100).filter(|cause| told.take(&failing(*cause))).count(), MOST_CAUSES - 2);
        assert!(told.take(&Verdict::Passing) && told.take(&failing(0)) && told.take(&failing(1)));
    }

    #[test]
    fn a_verdict_changes_only_after_enough_tests_in_a_row() {
        let check =
            serde_json::from_str(r#"{"type": "tcp", "successBeforePassing": 2, "failuresBeforeCritical": 3}"#).unwrap();
        let mut streak = Streak::default();
        let mut judge =
            |test: char| if streak.judge(&check, (test == '-').then(String::new)).is_some() { '-' } else { '+' };
        assert_eq!(String::from_iter("+-++--+---++".chars().map(&mut judge)), "---++++++--+");
    }
}
