//! What planners take and return, and the round in which they run.

use std::borrow::Cow;
use std::collections::HashMap;
use std::time::Instant;

use drover_schemas::protocol::Write;
use drover_schemas::{Duration, Time};

use crate::events::Note;
use crate::view::{Interest, JobKey, JobReservations, Named, Reservations, Uid, Usages};
use crate::{Config, View, collector, hold, job, node, pace, quota, service, volume};

/// How much one plan may write, so that a large job takes turns with the others. Its own writes bring it back.
const PLAN_WEIGHT: usize = 400;
/// Besides that, how many finished objects it may release or delete. Each creation leads to one of each, so a job that
/// never stops placing still keeps up.
const TIDYING_PER_PLAN: usize = 2 * PLAN_WEIGHT;
/// A plan may write one more for each of these that its job has, or else a huge job would take quadratic time.
pub(crate) const ALLOCATIONS_PER_EXTRA_WRITE: usize = 25;
/// A round takes no further plan beyond this.
const ROUND_WEIGHT: usize = 500;
/// Nor once it has gone through this many allocations of large jobs, so that new changes are soon taken in.
const ROUND_EFFORT: usize = 2000;
/// A write weighs one, and one more for each of these in its body.
const BYTES_PER_WEIGHT: usize = 8 << 10;

/// How long after an outage an agent that is alive has reported.
const AGENTS_RETURN_WITHIN: std::time::Duration = std::time::Duration::from_secs(5);

/// Something to plan for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Key {
    /// A job, with all that carries its name: also what is left of an earlier job of that name.
    Job(JobKey),
    /// The health of the nodes and the servers, and the hold that waits for them after a restore.
    Nodes,
    /// One node's drain, conditions and end.
    Node(String),
    /// A Service, whether or not it exists yet.
    Service(Named),
    /// A Volume's claims, attachments and end.
    Volume(Named),
    /// Any object, as the collector sees it, and the status of one that is a quota.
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
    /// What else could change this plan, besides the job's own objects and the nodes that it runs on.
    pub(crate) interest: Interest,
    /// Each with the position of the write whose success makes it true.
    pub(crate) notes: Vec<(usize, Note)>,
    /// It has slots to place once the agents have caught up, which no change of its own tells.
    pub(crate) is_put_off: bool,
    /// What the job's status reserves, if this plan writes that.
    pub(crate) reservations: Option<JobReservations>,
    weight: usize,
    tidying: usize,
    /// Beyond the usual limits of both.
    extra: usize,
}

impl Plan {
    pub(crate) fn for_allocations(count: usize) -> Self {
        Self { extra: count / ALLOCATIONS_PER_EXTRA_WRITE, ..Self::default() }
    }

    /// One that takes no offer, for counting without acting.
    pub(crate) fn full() -> Self {
        Self { weight: PLAN_WEIGHT, tidying: TIDYING_PER_PLAN, ..Self::default() }
    }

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

    /// As `offer`, for releasing or deleting what has finished.
    pub(crate) fn tidy(&mut self, write: impl FnOnce() -> Write) {
        if self.may_tidy() {
            self.tidying += 1;
            self.writes.push(write());
        }
    }

    /// As `offer`, for a write that operators should hear of.
    pub(crate) fn offer_telling(&mut self, both: impl FnOnce() -> (Write, Note)) {
        if !self.is_full() {
            let (write, note) = both();
            self.push(write);
            self.tell(note);
        }
    }

    /// Makes an Event of `note` if the write that was pushed last succeeds.
    pub(crate) fn tell(&mut self, note: Note) {
        self.notes.extend(self.writes.len().checked_sub(1).map(|position| (position, note)));
    }

    pub(crate) fn is_full(&self) -> bool {
        self.weight >= PLAN_WEIGHT + self.extra
    }

    fn may_tidy(&self) -> bool {
        self.tidying < TIDYING_PER_PLAN + 2 * self.extra
    }

    /// Whether it may have left writes out.
    pub(crate) fn has_more(&self) -> bool {
        self.is_full() || !self.may_tidy()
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
    /// Those of the view, as the plans of this round have changed them.
    reservations: Cow<'a, Reservations>,
    /// The priorities of the jobs that have more slots to place than one plan takes.
    backlogs: HashMap<JobKey, u32>,
    weight: usize,
    effort: usize,
}

impl<'a> Round<'a> {
    pub fn new(view: &'a View, config: &'a Config, now: Now) -> Self {
        let backlogs = view.interests.backlogs().clone();
        let reservations = Cow::Borrowed(&view.reservations);
        Self { view, config, now, booked: Usages::default(), reservations, backlogs, weight: 0, effort: 0 }
    }

    pub fn is_full(&self) -> bool {
        self.weight >= ROUND_WEIGHT || self.effort >= ROUND_EFFORT
    }

    /// No key may be planned twice in one round.
    pub fn plan(&mut self, key: &Key) -> Plan {
        let (view, now) = (self.view, self.now);
        let plan = match (key, &view.hold) {
            (Key::Nodes, hold) => {
                let mut plan = node::silence::plan(view, now);
                node::servers::collect(view, self.config, now, &mut plan);
                hold.iter().for_each(|hold| hold::keep(view, hold, now, &mut plan));
                plan
            }
            (Key::Job(key), Some(hold)) => hold::tell(view, hold, key, now),
            (Key::Service(name), _) => service::plan(view, name, now),
            (Key::Node(_) | Key::Volume(_) | Key::Object(_), Some(_)) => Plan::default(),
            (Key::Volume(name), None) => volume::plan(view, name),
            (Key::Job(key), None) => self.plan_job(key),
            (Key::Node(name), None) => node::upkeep::plan(view, name, self.config, now),
            (Key::Object(uid), None) => {
                let mut plan = collector::plan(view, uid, self.config, now);
                if plan.writes.is_empty() {
                    quota::report(view, uid, &mut plan);
                }
                plan
            }
        };
        self.weight += plan.weight + plan.tidying;
        self.effort += pace::effort(key, view);
        plan
    }

    fn plan_job(&mut self, key: &JobKey) -> Plan {
        self.backlogs.remove(key);
        let is_outranked = self.backlogs.values().any(|other| *other > self.view.priority(key));
        let mut plan =
            job::plan(self.view, key, &mut self.booked, &self.reservations, is_outranked, self.config, self.now);
        if let Some(own) = plan.reservations.take().filter(|own| !self.reservations.has(key, own)) {
            self.reservations.to_mut().replace(key, own);
        }
        // A job whose writes are refused would hold the others back for ever.
        plan.interest.backlog.take_if(|_| self.view.refusals.contains_key(key));
        self.backlogs.extend(plan.interest.backlog.map(|priority| (key.clone(), priority)));
        plan
    }
}
