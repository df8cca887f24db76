//! What an agent can know, from its heartbeats alone, about whether it may have been declared lost.
//!
//! A node is marked not ready only after a silence as long as the node timeout, and an allocation is lost only
//! `lostAfter` later. So a confirmation that an allocation is this node's holds while the heartbeats go on unbroken.

use std::time::{Duration, Instant};

use drover_schemas::Time;

/// For a server that does not name its own.
const DEFAULT_NODE_TIMEOUT: Duration = Duration::from_secs(10);

/// A reading of both clocks. The monotonic one stands still while the machine is suspended, and the other can be set.
#[derive(Clone, Copy)]
pub struct Moment {
    pub time: Time,
    pub instant: Instant,
}

impl Moment {
    pub fn now() -> Self {
        Self { time: Time::now(), instant: Instant::now() }
    }

    fn since(self, earlier: Self) -> Duration {
        self.instant.saturating_duration_since(earlier.instant).max(self.time.since(earlier.time).into())
    }
}

/// A server's word that an allocation had not been given up.
#[derive(Clone, Copy)]
pub struct Confirmation {
    /// When it was asked for.
    pub at: Instant,
    pub lost_after: Duration,
}

#[derive(Clone, Copy, Default)]
pub struct Contact {
    heard_at: Option<Instant>,
    /// Since when the node is known to have been ready, and when the last heartbeat that shows so was sent.
    unbroken: Option<(Instant, Moment)>,
    /// As a server has last named it.
    pub node_timeout: Option<Duration>,
}

impl Contact {
    /// A server has answered a heartbeat, or stored the node's declaration. The answer may have lain unread through a
    /// freeze, so it proves nothing beyond the time at which the request was sent.
    pub fn hear(&mut self, sent: Moment, now: Moment, is_ready: bool) {
        let goes_on = self.unbroken.filter(|(_, last)| now.since(*last) < self.timeout());
        self.unbroken = is_ready.then(|| (goes_on.map_or(now.instant, |(since, _)| since), sent));
        self.heard_at = Some(now.instant);
    }

    /// When a server last answered.
    pub fn heard_at(&self) -> Option<Instant> {
        self.heard_at
    }

    /// Whether the allocation cannot have been declared lost since it was confirmed.
    pub fn upholds(&self, Confirmation { at, lost_after }: Confirmation, now: Moment) -> bool {
        self.unbroken.is_some_and(|(since, last)| since <= at && now.since(last) < self.timeout() + lost_after)
    }

    fn timeout(&self) -> Duration {
        self.node_timeout.unwrap_or(DEFAULT_NODE_TIMEOUT)
    }
}
