//! What planners take and return, and the round in which they run.

use std::time::Instant;

use drover_schemas::protocol::Write;
use drover_schemas::{Duration, Time};

use crate::view::{JobKey, Uid, Usages};
use crate::{Config, View, collector, job, node};

/// How much one plan may write, so that a large job takes turns with the others. Its own writes bring it back.
const PLAN_WEIGHT: usize = 400;
/// A round takes no further plan beyond this, which keeps it within one request.
const ROUND_WEIGHT: usize = 500;
/// A write weighs one, and one more for each of these in its body.
const BYTES_PER_WEIGHT: usize = 8 << 10;

/// How long after an outage an agent that is alive has reported.
const AGENTS_RETURN_WITHIN: std::time::Duration = std::time::Duration::from_secs(5);

/// Something to plan for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    /// A job, with all that carries its name: also what is left of an earlier job of that name.
    Job(JobKey),
    /// The health of the nodes.
    Nodes,
    /// Any object, as the collector sees it.
    Object(Uid),
}

#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// For deadlines that are stored.
    pub time: Time,
    /// For how long ago something was observed. It does not jump when the clock is set.
    pub instant: Instant,
}

impl Now {
    pub fn read() -> Self {
        Self { time: Time::now(), instant: Instant::now() }
    }
}

#[derive(Debug, Default)]
pub struct Plan {
    pub writes: Vec<Write>,
    /// When to plan again even if nothing changes.
    pub wake_after: Option<std::time::Duration>,
    /// More room on any node could change this plan.
    pub waits_for_room: bool,
    weight: usize,
}

impl Plan {
    pub(crate) fn push(&mut self, write: Write) {
        self.weight += 1 + write.body.get().len() / BYTES_PER_WEIGHT;
        self.writes.push(write);
    }

    /// Adds a write of which there can be many, unless the plan is full.
    pub(crate) fn offer(&mut self, write: impl FnOnce() -> Write) {
        if !self.is_full() {
            self.push(write());
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.weight >= PLAN_WEIGHT
    }

    /// The earliest request wins.
    pub(crate) fn wake_in(&mut self, wait: std::time::Duration) {
        self.wake_after = Some(self.wake_after.map_or(wait, |earlier| earlier.min(wait)));
    }

    /// Whether `deadline` has come. If not, the plan wakes for it.
    pub(crate) fn has_passed(&mut self, deadline: Time, now: Now) -> bool {
        let wait = deadline.since(now.time);
        if wait > Duration::ZERO {
            self.wake_in(wait.into());
        }
        wait == Duration::ZERO
    }

    /// As `has_passed`, for a deadline that an agent had to meet. It may have passed while no server was listening.
    pub(crate) fn has_been_missed(&mut self, deadline: Time, view: &View, now: Now) -> bool {
        let grace = AGENTS_RETURN_WITHIN.saturating_sub(view.age(now.instant));
        let has_passed = self.has_passed(deadline, now);
        if has_passed && !grace.is_zero() {
            self.wake_in(grace);
        }
        has_passed && grace.is_zero()
    }
}

/// Plans made from one view, whose writes are sent together. The view has them all before the next round begins, so
/// the only bookings that it can lack are those of the present round.
pub struct Round<'a> {
    view: &'a View,
    config: &'a Config,
    now: Now,
    booked: Usages,
    weight: usize,
}

impl<'a> Round<'a> {
    pub fn new(view: &'a View, config: &'a Config, now: Now) -> Self {
        Self { view, config, now, booked: Usages::default(), weight: 0 }
    }

    pub fn is_full(&self) -> bool {
        self.weight >= ROUND_WEIGHT
    }

    /// No key may be planned twice in one round.
    pub fn plan(&mut self, key: &Key) -> Plan {
        let plan = match key {
            Key::Job(key) => job::plan(self.view, key, &mut self.booked, self.config, self.now),
            Key::Nodes => node::plan(self.view, self.now),
            Key::Object(uid) => collector::plan(&self.view.ownership, uid),
        };
        self.weight += plan.weight;
        plan
    }
}
