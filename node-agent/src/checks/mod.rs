//! Repeats an allocation's checks, and says what they find. The state machine decides what follows from that.

mod probe;

use std::sync::Arc;
use std::time::Duration;

use drover_schemas::Check;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

pub(crate) use self::probe::Probe;
use crate::lifecycle::{Epoch, Finding, Input};
use crate::runner::Host;

/// Until a check first passes it is tried sooner, so that a start does not cost a whole interval.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_MESSAGE: usize = 300;

/// The checks of one epoch. Dropping it ends them.
pub(crate) struct Checker {
    pub epoch: Epoch,
    _checks: JoinSet<()>,
}

impl Checker {
    pub fn start(
        host: &Arc<Host>,
        epoch: Epoch,
        checks: impl Iterator<Item = (Check, Result<Probe, String>)>,
        findings: &mpsc::UnboundedSender<Input>,
    ) -> Self {
        let repeats = checks.map(|(check, probe)| repeat(host.clone(), epoch.clone(), check, probe, findings.clone()));
        Self { _checks: repeats.collect(), epoch }
    }
}

async fn repeat(
    host: Arc<Host>,
    epoch: Epoch,
    check: Check,
    probe: Result<Probe, String>,
    findings: mpsc::UnboundedSender<Input>,
) {
    let (began, interval) = (Instant::now(), Duration::from(check.interval()));
    let (mut pause, mut was_passing, mut failures) = (FIRST_PAUSE, None, 0u32);
    loop {
        let test = async { probe.as_ref().map_err(String::clone)?.run(&host).await };
        let outcome = timeout(check.timeout().into(), test).await;
        let failure = outcome.unwrap_or_else(|_| Err(format!("no answer within {}", check.timeout()))).err();
        // Failures within the first interval are the task starting up.
        if failure.is_some() && was_passing.is_none() && began.elapsed() < interval {
            sleep(pause.min(interval.saturating_sub(began.elapsed()))).await;
            pause = pause.mul_f32(1.5);
            continue;
        }
        let policy = check.check_restart.filter(|policy| failure.is_some() && began.elapsed() >= policy.grace().into());
        failures = if policy.is_some() { failures.saturating_add(1) } else { 0 };
        let restarts = policy.filter(|policy| failures >= policy.limit).and(check.task.clone());
        if was_passing.replace(failure.is_none()) != Some(failure.is_none()) || restarts.is_some() {
            let failure = failure.map(|message| format!("{message:.LONGEST_MESSAGE$}"));
            let check = check.name.clone().unwrap_or_default();
            let _ = findings.send(Input::Checked(Finding { epoch: epoch.clone(), check, failure, restarts }));
        }
        sleep(interval).await;
    }
}
