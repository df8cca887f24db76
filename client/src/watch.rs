//! kube's watcher, paced for a fleet: it tries again at once, and never waits more than a second.

use std::fmt::Debug;
use std::time::Duration;

use futures::{Stream, StreamExt};
use kube::runtime::WatchStreamExt;
use kube::runtime::utils::Backoff;
use kube::runtime::watcher::{Config, Event, watcher};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;

use crate::Error;

/// The wait after `failures` failures in a row. It is jittered, so that a fleet does not return in step.
pub fn retry_delay(failures: u32) -> Duration {
    let longest = (25u64 << failures.min(6)).min(1000);
    Duration::from_millis(fastrand::u64(longest / 2..=longest))
}

/// The objects that `config` selects, and then their changes, for ever. It goes on after an error.
pub fn watch<K>(api: Api<K>, config: Config) -> impl Stream<Item = Result<Event<K>, Error>> + Send
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    watcher(api, config.streaming_lists()).backoff(Pace(0)).map(|event| event.map_err(Error::from))
}

struct Pace(u32);

impl Iterator for Pace {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        self.0 = self.0.saturating_add(1);
        Some(retry_delay(self.0))
    }
}

impl Backoff for Pace {
    fn reset(&mut self) {
        self.0 = 0;
    }
}
