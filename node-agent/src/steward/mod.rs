//! All that a node decides about one allocation, without I/O: what to save, what to run and what to report.
//!
//! Each turn goes [`Steward::take_in`], save, [`Steward::runs`], [`Steward::report`]. The agent's `runner` takes those
//! turns with a real disk, drivers and server, and the simulation with its own.

mod contact;
mod report;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_schemas::protocol::{Write, WriteResult};
use drover_schemas::{
    Allocation, AllocationPhase, AllocationStatus, Desired, Hook, ObjectMeta, SHORTEST_CUT_OFF, Time, reason,
};
use serde::{Deserialize, Serialize};

pub use self::contact::{Confirmation, Contact, Moment};
use self::report::{Purpose, Report, has_heard_end};
pub use crate::driver::{Exit, ExitStatus, Order, Outcome, Progress, SetupStep};
use crate::lifecycle::World;
pub use crate::lifecycle::{Boot, Input, LastRun, Machine, Resource, Shortage, WantedRun};

/// How long a restored allocation launches nothing, so that the server can say first whether it is still wanted.
const CONFIRM_WITHIN: Duration = Duration::from_secs(5);
const ADOPT_WITHIN: drover_schemas::Duration = drover_schemas::Duration::seconds(2 * CONFIRM_WITHIN.as_secs());
/// How long the steps of a start go unreported.
const QUIET_START: Duration = Duration::from_secs(1);
/// A turn that comes later than this shows that the agent was frozen, or that its clock has jumped.
const LATEST_TURN: drover_schemas::Duration = drover_schemas::Duration::seconds(1);
const SAVE_AGAIN_AFTER: Duration = Duration::from_secs(1);
/// While a launch waits for a server. A heartbeat wakes no steward, since a node can have thousands.
const LOOK_AT_CONTACT_EVERY: Duration = Duration::from_millis(500);

/// What is saved.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    /// Without its status.
    pub allocation: Arc<Allocation>,
    pub machine: Machine,
    /// An end that could not be saved may have been reported, so nothing is launched until the server is heard.
    #[serde(default, rename = "isOutdated", skip_serializing_if = "std::ops::Not::not")]
    pub is_outdated: bool,
}

impl PartialEq for Record {
    /// Several times a turn, and the allocation is nearly always the very same.
    fn eq(&self, Self { allocation, machine, is_outdated }: &Self) -> bool {
        (&self.machine, &self.is_outdated) == (machine, is_outdated)
            && (Arc::ptr_eq(&self.allocation, allocation) || self.allocation == *allocation)
    }
}

impl Record {
    /// Before the acknowledgement it only has to outlast a crash of the agent, which would otherwise find an
    /// acknowledged allocation that it knows nothing of.
    pub fn must_be_synced(&self) -> bool {
        self.machine.is_acknowledged()
    }

    /// Whether an earlier record has to be marked if this one cannot be saved, since the end is reported all the same.
    pub fn outdates_earlier(&self) -> bool {
        self.machine.is_over()
    }

    /// The task and the number of each run that may or may not have been launched.
    pub fn launches(&self) -> Vec<(String, u32)> {
        let undecided = self.machine.runs(&self.allocation.spec).filter(|run| run.launch_in.is_some());
        undecided.map(|run| (run.task.name.clone(), run.number)).collect()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Working,
    /// Every allocation stops, as if it were no longer wanted.
    Halting,
    Killing,
}

/// What the server last said of an allocation.
#[derive(Clone)]
pub enum Assignment {
    /// Nothing yet, since the agent started.
    Unheard,
    Present(Arc<Allocation>),
    Gone,
}

/// How things stand during one turn.
pub struct Situation<'a> {
    pub assigned: Assignment,
    pub mode: Mode,
    pub boot: &'a str,
    pub contact: Contact,
    /// What the node has run out of.
    pub shortage: Option<Shortage>,
    pub time: Time,
    pub instant: Instant,
}

impl Situation<'_> {
    fn moment(&self) -> Moment {
        Moment { time: self.time, instant: self.instant }
    }

    fn is_lost(&self) -> bool {
        matches!(&self.assigned, Assignment::Present(allocation) if allocation.status.phase == AllocationPhase::Lost)
    }
}

pub struct Steward {
    record: Record,
    saved: Option<Record>,
    save_error: Option<String>,
    report: Report,
    began: Instant,
    /// The runs that an earlier agent has launched, though the record does not say so yet.
    found: Vec<(String, u32)>,
    /// When the machine is to be woken.
    due: Option<Time>,
    /// Only one absence is excused, so that a slow agent cannot put a deadline off for ever.
    was_absent: bool,
    /// Whether it was still starting at the last report.
    is_starting: bool,
}

/// What of an allocation is worth saving: the rest changes with every report.
fn essence(allocation: &Allocation) -> Arc<Allocation> {
    let ObjectMeta { name, namespace, uid, labels, owner_references, creation_timestamp, .. } =
        allocation.metadata.clone();
    Allocation::new(
        ObjectMeta { name, namespace, uid, labels, owner_references, creation_timestamp, ..ObjectMeta::default() },
        allocation.spec.clone(),
    )
    .into()
}

fn why_unwanted(allocation: &Allocation) -> Option<&'static str> {
    match allocation.status.phase {
        _ if allocation.spec.desired == Desired::Stop => Some("it was told to stop"),
        _ if allocation.metadata.deletion_timestamp.is_some() => Some("it was deleted"),
        // The controllers decide between it and its replacement once they hear that it still runs.
        AllocationPhase::Lost => None,
        phase => phase.is_final().then_some("the server has ended it"),
    }
}

impl Steward {
    /// `found` are those of the record's [`Record::launches`] that have left a trace of their launch.
    pub fn restored(mut record: Record, found: Vec<(String, u32)>, time: Time, instant: Instant) -> Self {
        let saved = Some(record.clone());
        record.machine.excuse(time + ADOPT_WITHIN);
        Self { saved, found, ..Self::new(record, instant) }
    }

    /// For an allocation of which there is no record. `None` if it is over and has left nothing here.
    ///
    /// `runs` has each task's latest run, if the allocation's folder of runs is there.
    pub fn assigned(
        allocation: &Allocation,
        runs: Option<&BTreeMap<String, LastRun>>,
        boot: &str,
        time: Time,
        instant: Instant,
    ) -> Option<Self> {
        let (world, status) = (World { spec: &allocation.spec, boot, now: time, shortage: None }, &allocation.status);
        let is_over = has_heard_end(status);
        let machine = match status.acknowledged {
            true => (!is_over || runs.is_some()).then(|| Machine::recovered(world, status, runs)),
            false => (!is_over).then(|| Machine::new(world)),
        };
        Some(Self::new(Record { allocation: essence(allocation), machine: machine?, is_outdated: false }, instant))
    }

    fn new(record: Record, began: Instant) -> Self {
        let (saved, save_error, report, found, due, was_absent, is_starting) = Default::default();
        Self { record, saved, save_error, report, began, found, due, was_absent, is_starting }
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    pub fn take_in(&mut self, at: &Situation<'_>, results: Vec<Input>) {
        if !self.was_absent && self.due.is_some_and(|due| at.time > due + LATEST_TURN) {
            self.was_absent = true;
            self.record.machine.excuse(at.time + ADOPT_WITHIN);
        }
        self.record.is_outdated &= matches!(at.assigned, Assignment::Unheard);
        // Every step looks at the deadlines, so a start that has happened is heard of first.
        let (mut inputs, results): (Vec<Input>, Vec<Input>) =
            results.into_iter().partition(|input| matches!(input, Input::Progress { .. }));
        match &at.assigned {
            Assignment::Present(allocation) => {
                let known = &self.record.allocation;
                if (&allocation.spec, &allocation.metadata.owner_references)
                    != (&known.spec, &known.metadata.owner_references)
                {
                    self.record.allocation = essence(allocation);
                }
                inputs.extend(why_unwanted(allocation).map(|why| Input::Stop(why.into())));
                inputs.extend(allocation.status.acknowledged.then_some(Input::Acknowledged));
                // An earlier agent has reported an end that it could not save. The slot and the volumes may be another's
                // by now, so not even a poststop task follows.
                inputs.extend(
                    (has_heard_end(&allocation.status) && !self.record.machine.is_over()).then_some(Input::Kill),
                );
            }
            Assignment::Gone => inputs.push(Input::Stop("it was deleted".into())),
            Assignment::Unheard => {}
        }
        if self.cut_off_at(at).is_some_and(|time| time <= at.instant) {
            inputs.push(Input::CutOff);
        }
        match at.mode {
            Mode::Working => {}
            Mode::Halting => inputs.push(Input::Stop("its node was shut down".into())),
            Mode::Killing => inputs.push(Input::Kill),
        }
        if at.is_lost() {
            self.report.confirmed_at = None;
        }
        let allocation = self.record.allocation.clone();
        let world = World { spec: &allocation.spec, boot: at.boot, now: at.time, shortage: at.shortage.as_ref() };
        self.await_server(at, world);
        inputs.into_iter().chain(results).chain([Input::Tick]).for_each(|input| self.record.machine.step(input, world));
        // A lost one that is ending is never taken back, so its poststart tasks would wait for good.
        if at.is_lost() && self.record.machine.is_ending() && self.unconfirmed(at).next().is_some() {
            self.record.machine.step(Input::Stop("it was given up as lost".into()), world);
        }
        self.await_server(at, world);
        self.due = self.record.machine.next_wake(world);
    }

    fn await_server(&mut self, at: &Situation<'_>, world: World<'_>) {
        // The answer to an acknowledgement is a confirmation, and the watch is often a moment ahead of it.
        let is_waiting = !self.report.is_acknowledging() && !self.report.was_refused();
        let tasks: Vec<String> = self.unconfirmed(at).filter(|_| is_waiting).map(|run| run.task.name.clone()).collect();
        self.record.machine.await_server(&tasks, world);
    }

    /// Batch work must not be launched once its slot may have gone to another node. A poststop task is exempt: it
    /// follows this node's copy whatever the server would say.
    fn needs_confirmation(&self, run: &WantedRun<'_>, boot: &str) -> bool {
        self.record.allocation.spec.job_type.is_finite()
            && run.task.hook() != Some(Hook::Poststop)
            && (run.launch_in, run.order) == (Some(boot), Order::Run)
    }

    /// What has to hold until the run has started, if its launch depends on the allocation not being lost.
    pub fn confirmation_for(&self, run: &WantedRun<'_>, boot: &str) -> Option<Confirmation> {
        self.report.confirmed_at.filter(|_| self.needs_confirmation(run, boot)).map(|at| self.confirmation(at))
    }

    fn confirmation(&self, at: Instant) -> Confirmation {
        let spec = &self.record.allocation.spec;
        Confirmation { at, lost_after: spec.group.disconnect.lost_after(spec.job_type).into() }
    }

    fn lacks_confirmation(&self, run: &WantedRun<'_>, at: &Situation<'_>) -> bool {
        self.needs_confirmation(run, at.boot)
            && !self.confirmation_for(run, at.boot).is_some_and(|it| at.contact.upholds(it, at.moment()))
    }

    /// The runs whose launch waits for a server.
    fn unconfirmed(&self, at: &Situation<'_>) -> impl Iterator<Item = WantedRun<'_>> {
        let runs = self.record.machine.runs(&self.record.allocation.spec);
        runs.filter(move |run| self.lacks_confirmation(run, at) && !self.was_found(run))
    }

    fn was_found(&self, run: &WantedRun<'_>) -> bool {
        self.found.iter().any(|(task, number)| (task, *number) == (&run.task.name, run.number))
    }

    /// Whether the present state is on disk.
    pub fn is_saved(&self) -> bool {
        self.saved.as_ref() == Some(&self.record)
    }

    /// What the disk now has, or why that is not known.
    pub fn note_save(&mut self, outcome: Result<Record, String>) {
        self.save_error = outcome.as_ref().err().cloned();
        self.saved = outcome.ok();
    }

    /// Whether it is gone from the server and none of its processes is left.
    pub fn is_done(&self, at: &Situation<'_>) -> bool {
        matches!(at.assigned, Assignment::Gone) && self.record.machine.is_over()
    }

    /// The runs that a driver is to see to, given those that one does already. Nothing is launched that is not on disk.
    pub fn runs(&self, at: &Situation<'_>, is_seen_to: impl Fn(&WantedRun<'_>) -> bool) -> Vec<WantedRun<'_>> {
        let Record { allocation, machine, is_outdated } = &self.record;
        let may_be_done = matches!(at.assigned, Assignment::Unheard) && *is_outdated;
        // While its slot may be another's, only its poststop tasks are launched.
        let may_launch =
            self.is_saved() && self.confirm_by(at).is_none() && !may_be_done && (!at.is_lost() || machine.is_ending());
        let is_launch = |run: &WantedRun<'_>| run.launch_in.is_some() && run.order == Order::Run && !is_seen_to(run);
        let is_allowed = |run: &WantedRun<'_>| !is_launch(run) || (may_launch && !self.lacks_confirmation(run, at));
        let is_found = |run: &WantedRun<'_>| self.confirm_by(at).is_none() && self.was_found(run);
        let allowed = machine.runs(&allocation.spec).filter_map(|run| match is_allowed(&run) {
            true => Some(run),
            // Or else it would be stopped at the deadline of its start, however long it has run.
            false => is_found(&run).then_some(WantedRun { launch_in: None, ..run }),
        });
        allowed.collect()
    }

    pub fn status(&self) -> AllocationStatus {
        self.record.machine.status(&self.record.allocation.spec)
    }

    /// Completes `status`, and returns the write to send if one is due. Its result goes to [`Steward::answered`].
    pub fn report(&mut self, status: &mut AllocationStatus, at: &Situation<'_>) -> Option<Write> {
        let machine = &self.record.machine;
        if let Some(error) = self.save_error.as_ref().filter(|_| status.phase == AllocationPhase::Pending) {
            (status.reason, status.message) = ("RecordingState".into(), error.clone());
        }
        let is_offered = !machine.is_acknowledged() && !machine.is_over();
        // Without a record, the next agent could not tell that nothing was launched.
        let is_acknowledgement = is_offered && self.is_saved();
        if is_acknowledgement {
            (status.acknowledged, status.reason, status.message) = (true, reason::STARTING.into(), String::new());
        }
        let can_be_confirmed = || {
            matches!(&at.assigned, Assignment::Present(seen) if seen.should_run())
                && at.contact.upholds(self.confirmation(at.instant), at.moment())
        };
        let purpose = match self.unconfirmed(at).next() {
            _ if is_acknowledgement => Purpose::Acknowledgement,
            Some(_) if can_be_confirmed() => Purpose::Confirmation,
            _ => Purpose::Status,
        };
        // Most steps of a start take a moment, and each report is a durable write.
        let is_passing =
            status.phase == AllocationPhase::Pending && purpose == Purpose::Status && self.quiet_until(at).is_some();
        self.is_starting = status.phase == AllocationPhase::Pending;
        // A lost one that is on its way out must not pass for one that the controllers could take back.
        let is_fading = at.is_lost() && machine.is_ending() && !machine.is_over();
        let (Assignment::Present(seen), false) = (&at.assigned, is_passing || is_fading) else { return None };
        if is_offered && !is_acknowledgement {
            // It is withdrawn as one that has had no answer, and goes to a node that can record it.
            status.deadline = seen.status.deadline;
        }
        self.report.offer(seen, status, purpose, at.instant)
    }

    /// `None` if the outcome is unknown.
    pub fn answered(&mut self, result: Option<&WriteResult>) -> Option<Input> {
        self.report.answer(result).then_some(Input::Acknowledged)
    }

    /// When the next turn is due, if nothing else happens.
    pub fn next_wake(&self, at: &Situation<'_>) -> Option<Instant> {
        let wakes = [
            self.due.map(|time| at.instant + time.since(at.time).into()),
            (!self.is_saved()).then(|| at.instant + SAVE_AGAIN_AFTER),
            self.cut_off_at(at).filter(|_| !self.record.machine.is_ending()),
            self.confirm_by(at),
            self.unconfirmed(at).next().map(|_| at.instant + LOOK_AT_CONTACT_EVERY),
            self.quiet_until(at).filter(|_| self.is_starting),
        ];
        wakes.into_iter().flatten().min()
    }

    fn confirm_by(&self, at: &Situation<'_>) -> Option<Instant> {
        Some(self.began + CONFIRM_WITHIN).filter(|end| at.instant < *end && matches!(at.assigned, Assignment::Unheard))
    }

    fn quiet_until(&self, at: &Situation<'_>) -> Option<Instant> {
        Some(self.began + QUIET_START).filter(|end| at.instant < *end)
    }

    /// When `stopOnClientAfter` runs out, unless a server is heard before.
    fn cut_off_at(&self, at: &Situation<'_>) -> Option<Instant> {
        let patience = self.record.allocation.spec.group.disconnect.stop_on_client_after?;
        // An agent that has just started cannot tell for how long it has been cut off.
        let due = at.contact.heard_at().map_or(self.began, |heard_at| heard_at + patience.into());
        Some(due.max(self.began + SHORTEST_CUT_OFF.into()))
    }
}
