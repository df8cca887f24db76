//! Frees the disk of what has served its purpose: the folders and logs of finished allocations, and unused images and artifacts.

use std::sync::Arc;

use drover_schemas::{Driver, Duration, Memory, Time};
use tokio::sync::watch;

use crate::logs::kept;
use crate::runner::Host;
use crate::session::Profile;
use crate::state::blocking;
use crate::sync::Allocations;

const SWEEP_EVERY: std::time::Duration = std::time::Duration::from_secs(3);
const KEPT_ARTIFACTS: usize = 100;
const MOST_KEPT_FREE: u64 = 5 << 30;

#[derive(Clone, Copy)]
pub struct Retention {
    pub age: Duration,
    pub allocations: usize,
    pub images: usize,
    /// Default: a twentieth of the disk, up to 5 GiB.
    pub least_free: Option<Memory>,
}

impl Retention {
    pub(crate) fn least_free(&self, disk: u64) -> u64 {
        self.least_free.map_or(((disk / 20) >> 10 << 10).min(MOST_KEPT_FREE), |least| least.0)
    }
}

/// Which of the things that have been unused since some time are to go.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    age: Duration,
    count: usize,
    is_pressed: bool,
    now: Time,
}

impl Limits {
    /// Under pressure the older half goes at each sweep, so that the newest go only if they have to.
    pub fn surplus(self, mut unused: Vec<(Time, String)>) -> Vec<String> {
        unused.sort();
        let kept = if self.is_pressed { unused.len() / 2 } else { unused.len() }.min(self.count);
        let expired = unused.partition_point(|(since, _)| *since + self.age <= self.now);
        unused.truncate(expired.max(unused.len() - kept));
        unused.into_iter().map(|(_, name)| name).collect()
    }
}

pub(crate) async fn keep(
    host: Arc<Host>,
    allocations: Arc<Allocations>,
    retention: Retention,
    profile: watch::Receiver<Profile>,
) {
    let limits = |count| Limits {
        age: retention.age,
        count,
        is_pressed: profile.borrow().disk_pressure.is_some(),
        now: Time::now(),
    };
    let folders = async {
        loop {
            tokio::time::sleep(SWEEP_EVERY).await;
            empty_finished(&host, &allocations, limits(retention.allocations)).await;
            let (dir, limits) = (host.dir.clone(), limits(KEPT_ARTIFACTS));
            let _ = blocking(move || crate::artifacts::sweep(&dir, limits)).await;
        }
    };
    // Apart, so that a Docker that hangs does not keep the disk full.
    let containers = async {
        while host.drivers.offered.contains(&Driver::Docker) {
            tokio::time::sleep(SWEEP_EVERY).await;
            if let Err(error) =
                host.drivers.docker.sweep(&|uid| allocations.may_be_running(uid), limits(retention.images)).await
            {
                tracing::debug!("cannot tidy up Docker: {error}");
            }
        }
    };
    tokio::join!(folders, containers);
}

async fn empty_finished(host: &Host, allocations: &Allocations, limits: Limits) {
    let finished = allocations.all_published().into_iter().filter_map(|(uid, published)| {
        let status = &published.borrow().status;
        let last_event = status.tasks.iter().flat_map(|task| &task.events).map(|event| event.time).max();
        status.phase.is_final().then(|| (last_event.unwrap_or_default(), uid))
    });
    let (mut finished, dir): (Vec<(Time, String)>, _) = (finished.collect(), host.dir.clone());
    let empty = move || {
        let with_folders = dir.with_folders();
        finished.retain(|(_, uid)| with_folders.contains(uid));
        // The logs of collected allocations count with those that the server still has.
        finished.extend(kept::all(&dir).filter(|(_, uid)| !with_folders.contains(uid)));
        for uid in limits.surplus(finished) {
            let outcome = match with_folders.contains(&uid) {
                true => dir.empty(&uid).map_err(|error| drover_client::chain(&error)),
                false => kept::remove(&dir, &uid).map_err(|error| error.to_string()),
            };
            if let Err(cause) = outcome {
                tracing::debug!("cannot remove the files of allocation {uid}: {cause}");
            }
        }
    };
    let _ = blocking(empty).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_go_by_age_count_and_pressure() {
        let at = |minutes| Time::default() + Duration::minutes(minutes);
        let surplus = |age, count, is_pressed| {
            let unused = [(3, "c"), (1, "a"), (2, "b")].map(|(minute, name)| (at(minute), name.to_owned()));
            Limits { age: Duration::minutes(age), count, is_pressed, now: at(10) }.surplus(unused.into()).concat()
        };
        assert_eq!(
            [surplus(60, 9, false), surplus(9, 9, false), surplus(60, 1, false), surplus(60, 9, true)],
            ["", "a", "ab", "ab"]
        );
    }
}
