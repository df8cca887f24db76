//! Tells when a run's hard limit on CPU holds it back. A run without one costs nothing here.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use drover_schemas::Cpu;
use tokio::time::sleep;

use super::{Progress, Report};
use crate::state::blocking;
use crate::supervisor::protocol::RunFiles;

/// The pause between two looks doubles from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const THROTTLED_FROM_PERCENT: u8 = 25;
/// Each change is a write to the server, so a task that works in bursts must not change with each.
const OVER_AFTER: Duration = Duration::from_secs(120);

/// The share of the kernel's periods in which a task was held back, between two readings of their count.
pub(crate) fn percent(before: u64, after: u64, elapsed: Duration) -> u8 {
    let held = after.saturating_sub(before) as f64 * Cpu::PERIOD as f64 / 1e6;
    (100.0 * held / elapsed.as_secs_f64()).round().min(100.0) as u8
}

/// Does `work`, and meanwhile keeps the watch, if there is one.
pub(super) async fn beside<T>(work: impl Future<Output = T>, watch: Option<impl Future<Output = Infallible>>) -> T {
    tokio::select! {
        outcome = work => outcome,
        Some(never) = futures::future::OptionFuture::from(watch) => match never {},
    }
}

/// `periods` reads how often the run has been held back so far.
pub(super) async fn watch<F: Future<Output = Option<u64>>>(periods: impl Fn() -> F, report: Report<'_>) -> Infallible {
    let (mut pause, mut last, mut calm_since) = (FIRST_PAUSE, None, Some(Instant::now()));
    loop {
        let reading = periods().await.map(|count| (count, Instant::now()));
        if let Some(((before, then), (after, now))) = last.zip(reading) {
            let share = percent(before, after, now - then);
            if share >= THROTTLED_FROM_PERCENT {
                calm_since = Some(now);
                report(Progress::Throttled(Some(share)));
            } else if calm_since.take_if(|since| since.elapsed() >= OVER_AFTER).is_some() {
                report(Progress::Throttled(None));
            }
        }
        last = reading;
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// It goes by the run's own cgroup, since an earlier agent may have launched it with other limits.
pub(super) async fn watch_process(files: &RunFiles, report: Report<'_>) -> Infallible {
    let main = loop {
        sleep(FIRST_PAUSE).await;
        let files = files.clone();
        if let Ok(Some(main)) = blocking(move || files.main_process()).await {
            break main;
        }
    };
    let Some(cgroup) = main.cgroup.filter(|cgroup| cgroup.cpu_quota().is_some()) else {
        return std::future::pending().await;
    };
    let periods = || {
        let cgroup = cgroup.clone();
        async { blocking(move || cgroup.throttled_periods()).await.ok().flatten() }
    };
    watch(periods, report).await
}
