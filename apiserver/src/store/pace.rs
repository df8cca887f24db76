//! How long the store's commits take, so that a slow store is told from one that has stopped.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{StoreError, Version};
use crate::metrics;

/// A commit on a healthy disk takes milliseconds.
const SLOW: Duration = Duration::from_millis(900);

type Outcome = Result<Vec<Option<Version>>, StoreError>;

#[derive(Default)]
pub(crate) struct Pace(Mutex<Readings>);

#[derive(Default)]
struct Readings {
    /// Of the last two commits that were made.
    durations: [Duration; 2],
    last_made_at: Option<Instant>,
    under_way_since: Option<Instant>,
}

impl Pace {
    pub async fn time(&self, commit: impl Future<Output = Outcome>) -> Outcome {
        let began = Instant::now();
        self.0.lock().under_way_since = Some(began);
        let outcome = commit.await;
        let (took, mut readings) = (began.elapsed(), self.0.lock());
        metrics::COMMIT_SECONDS.observe(took.as_secs_f64());
        metrics::SLOW_COMMITS.inc_by((took >= SLOW).into());
        readings.under_way_since = None;
        // A commit whose conditions have all failed touches no disk.
        if outcome.as_ref().is_ok_and(|versions| versions.iter().any(Option::is_some)) {
            readings.durations = [readings.durations[1], took];
            readings.last_made_at = Some(Instant::now());
        }
        outcome
    }

    /// What a commit takes at present. One that was held up by chance does not count.
    pub fn usual(&self) -> Duration {
        let [earlier, later] = self.0.lock().durations;
        earlier.min(later)
    }

    /// What a commit takes, if that is long, or else how long the present one has hung.
    pub fn slowness(&self) -> Option<Duration> {
        let hang = self.0.lock().under_way_since.map(|since| since.elapsed()).filter(|hang| *hang >= 4 * SLOW);
        hang.max(Some(self.usual()).filter(|usual| *usual >= SLOW))
    }

    pub fn has_moved_since(&self, moment: Instant) -> bool {
        self.0.lock().last_made_at > Some(moment)
    }
}
