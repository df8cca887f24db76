//! The life of one allocation, as a state machine with no I/O.
//!
//! The machine returns no effects. Its state says which runs should exist and what they are to do ([`Machine::runs`]),
//! and the runner saves that state before it acts on it. So after a crash the saved state says what is owed.

mod health;
mod loops;
mod membership;
mod order;
mod outcome;
mod parting;
mod recovery;
mod shortage;
mod status;
mod task;
#[cfg(test)]
mod tests;

use drover_schemas::{AllocationSpec, Duration, Task, TaskState, Time, reason};
use serde::{Deserialize, Serialize};

use self::health::Checks;
pub(crate) use self::health::{Epoch, Finding, Verdict};
use self::loops::Streak;
use self::membership::Membership;
use self::order::is_init;
use self::parting::Parting;
pub use self::recovery::{Boot, LastRun};
pub use self::shortage::{Resource, Shortage};
use self::task::{Phase, StopCause, TaskMachine};
use crate::driver::{Order, Outcome, Progress, SetupStep};

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// The server has stored the acknowledgement.
    Acknowledged,
    /// Why its preparation takes longer.
    Hindered(Failure),
    Prepared(Result<(), Failure>),
    /// The allocation cannot go on. Its tasks are stopped as they are for any other cause.
    Failed(Failure),
    /// The allocation is no longer wanted.
    Stop(String),
    /// As `Stop`, without delays, grace or poststop tasks.
    Kill,
    /// Its `stopOnClientAfter` has run out.
    CutOff,
    Progress {
        task: String,
        run: u32,
        progress: Progress,
    },
    Ended {
        task: String,
        run: u32,
        outcome: Outcome,
    },
    Checked(Finding),
    /// Its Services no longer list it, and no volume needs its plugins.
    Parted,
    /// As `Kill`, since a volume of it may have another writer.
    Seized(Failure),
    /// What a launch of the task would be given now.
    Supplied {
        task: String,
        revision: String,
    },
    /// What this run is given.
    Launching {
        task: String,
        run: u32,
        revision: String,
    },
    /// An event of a task. With `fails`, that run is stopped as failed.
    Noted {
        task: String,
        kind: String,
        message: String,
        fails: Option<u32>,
    },
    Tick,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub reason: String,
    pub message: String,
}

impl Failure {
    pub fn new(reason: &str, message: impl Into<String>) -> Self {
        Self { reason: reason.into(), message: message.into() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Ending {
    /// The main tasks have done their work.
    Finished,
    Stopped {
        since: Time,
        why: String,
    },
    Failed(Failure),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Machine {
    acknowledged: bool,
    prepared: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    hindrance: Option<Failure>,
    /// Set until every main task has run once.
    start_by: Option<Time>,
    /// Set until it has been healthy once.
    healthy_by: Option<Time>,
    /// The `healthyDeadline` from which that was set.
    healthy_within: Option<Duration>,
    healthy: Option<bool>,
    checks: Checks,
    #[serde(skip_serializing_if = "Membership::is_empty")]
    membership: Membership,
    ending: Option<Ending>,
    /// It has been told to stop, which may come after another ending.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_unwanted: bool,
    killing: bool,
    /// The boot in which its hooks and sidecars were last given their turn.
    boot: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    streak: Option<Streak>,
    /// How many of the spec's requests for a restart have been acted on.
    restart_requests: u32,
    /// The same of its `refreshes`.
    refreshes: u32,
    parting: Parting,
    tasks: Vec<TaskMachine>,
}

/// A run that should exist.
#[derive(Clone, Debug, PartialEq)]
pub struct WantedRun<'a> {
    pub task: &'a Task,
    pub number: u32,
    /// The boot in which it may be launched, if it never was. `None` once it is known to have been.
    pub launch_in: Option<&'a str>,
    pub order: Order,
}

/// What a step is given besides its input.
#[derive(Clone, Copy)]
pub struct World<'a> {
    pub spec: &'a AllocationSpec,
    pub boot: &'a str,
    pub now: Time,
    /// What the node has run out of at present.
    pub shortage: Option<&'a Shortage>,
}

fn is_main(task: &Task) -> bool {
    task.lifecycle.is_none()
}

impl Machine {
    pub fn new(world: World<'_>) -> Self {
        let World { spec, now, .. } = world;
        let task = |task: &Task| {
            let mut machine = TaskMachine::new(&task.name);
            if spec.done_tasks.contains(&task.name) {
                machine.end(TaskState::Succeeded, "Skipped", "it succeeded in an earlier allocation", now);
            }
            machine
        };
        Self {
            start_by: Some(now + spec.group.start_deadline()),
            healthy_by: Some(now + spec.group.update.healthy_deadline()),
            restart_requests: spec.restart_requests,
            refreshes: spec.refreshes,
            boot: Some(world.boot.into()),
            tasks: spec.group.tasks.iter().map(task).collect(),
            ..Self::default()
        }
    }

    pub fn step(&mut self, input: Input, world: World<'_>) {
        let now = world.now;
        // Before a finding is taken, since the spec may have brought other checks.
        self.follow_checks(world);
        self.end_membership_on_exit(&input, world.spec);
        self.forget_calm_streak(now);
        match input {
            Input::Acknowledged => self.acknowledged = true,
            Input::Hindered(cause) => self.hindrance = Some(cause),
            Input::Prepared(Ok(())) => (self.prepared, self.hindrance) = (true, None),
            Input::Prepared(Err(failure)) | Input::Failed(failure) => {
                self.end(Ending::Failed(failure.or_shortage(world)));
            }
            Input::Stop(why) => {
                self.is_unwanted |= !self.is_over();
                self.end(Ending::Stopped { since: now, why });
            }
            Input::CutOff => {
                let why = "its agent reached no server within stopOnClientAfter".to_owned();
                // Nobody would hear of its leaving.
                self.parting = Parting::Free;
                self.is_unwanted |= !self.is_over();
                // What is merely stopped would be placed again.
                let may_run_again = world.spec.group.disconnect.replace();
                self.end(if may_run_again {
                    Ending::Stopped { since: now, why }
                } else {
                    Ending::Failed(unknown_outcome(why))
                });
            }
            Input::Kill => {
                self.killing = true;
                self.end(Ending::Stopped { since: now, why: "it was killed".into() });
            }
            Input::Progress { task, run, progress } => {
                self.running(&task, run).into_iter().for_each(|task| task.progress(progress.clone(), now));
            }
            Input::Ended { task, run, outcome } => {
                self.start_over_after_boot(world);
                let spec = world.spec.group.tasks.iter().find(|spec| spec.name == task);
                let failure =
                    self.running(&task, run).zip(spec).and_then(|(task, spec)| task.ended(outcome, spec, world));
                // As merely stopped or failed, work that may have been done would be placed again.
                let is_final = |failure: &Failure| {
                    failure.reason == reason::OUTCOME_UNKNOWN
                        && world.spec.job_type.is_finite()
                        && !world.spec.group.disconnect.replace()
                };
                self.ending.take_if(|ending| *ending != Ending::Finished && failure.as_ref().is_some_and(is_final));
                failure.into_iter().for_each(|failure| self.end(Ending::Failed(failure)));
            }
            Input::Checked(finding) => self.take_finding(finding, world),
            Input::Parted if self.is_leaving() => self.parting = Parting::Left { at: now },
            Input::Seized(failure) => {
                self.killing = true;
                self.end(Ending::Failed(failure));
            }
            Input::Supplied { task, revision } => {
                self.named(&task).into_iter().for_each(|it| it.supply(revision.clone()))
            }
            Input::Launching { task, run, revision } => {
                self.running(&task, run).into_iter().for_each(|it| it.launch_with(revision.clone()));
            }
            Input::Noted { task, kind, message, fails: Some(run) } if self.running(&task, run).is_some() => {
                self.restart_for_script(&task, &kind, &message, world);
            }
            Input::Noted { task, kind, message, .. } => {
                self.named(&task).into_iter().for_each(|task| task.note(&kind, message.clone(), now));
            }
            Input::Parted | Input::Tick => {}
        }
        self.doubt_unfinished_starts();
        self.restart_if_asked(world);
        self.refresh_if_allowed(world);
        if self.is_about_to_launch(world.spec) {
            self.start_over_after_boot(world);
        }
        // One task's end can be the next one's cue.
        while self.advance(world) {}
        self.follow_checks(world);
        self.follow_membership(world);
        self.judge_health(world);
        self.follow_parting(world);
    }

    /// After an agent's absence no start is late before `until`, since it may have happened meanwhile.
    pub fn excuse(&mut self, until: Time) {
        self.start_by = self.start_by.map(|deadline| deadline.max(until));
        self.healthy_by =
            self.healthy_by.map(|deadline| if self.healthy.is_some() { deadline } else { deadline.max(until) });
        for task in &mut self.tasks {
            if let Phase::Starting { deadline, .. } = &mut task.phase {
                *deadline = until.max(*deadline);
            }
        }
    }

    /// `tasks` are those that may not be launched until a server confirms the allocation. An outage is no fault of
    /// theirs, so their deadlines are put off, in steps that are large enough to cost few writes.
    pub fn await_server(&mut self, tasks: &[String], World { spec, now, .. }: World<'_>) {
        let span = spec.group.start_deadline();
        let put_off = |deadline: &mut Time| {
            if deadline.since(now).as_millis() <= span.as_millis() / 2 {
                *deadline = now + span;
            }
        };
        self.start_by.iter_mut().filter(|_| !tasks.is_empty()).for_each(put_off);
        for task in &mut self.tasks {
            let Phase::Starting { deadline, step, .. } = &mut task.phase else { continue };
            if tasks.contains(&task.name) {
                put_off(deadline);
                if *step == SetupStep::launching() {
                    let message = "waiting for a server to confirm that the allocation was not given up as lost";
                    *step = SetupStep::new(reason::AWAITING_SERVER, message);
                }
            } else if step.reason == reason::AWAITING_SERVER {
                *step = SetupStep::launching();
            }
        }
    }

    pub fn is_acknowledged(&self) -> bool {
        self.acknowledged
    }

    /// Whether the allocation's folders are to be made and its ports probed.
    pub fn is_prepared(&self) -> bool {
        self.prepared
    }

    pub fn needs_preparing(&self) -> bool {
        self.acknowledged && !self.prepared && self.ending.is_none()
    }

    pub fn is_ending(&self) -> bool {
        self.ending.is_some()
    }

    pub fn is_over(&self) -> bool {
        self.ending.is_some() && self.tasks.iter().all(TaskMachine::is_over)
    }

    pub fn runs<'a>(&'a self, spec: &'a AllocationSpec) -> impl Iterator<Item = WantedRun<'a>> {
        self.pairs(spec).filter_map(|(machine, task)| machine.wanted(task, self.killing))
    }

    /// When a `Tick` would next change something.
    pub fn next_wake(&self, world: World<'_>) -> Option<Time> {
        let of_tasks = self
            .pairs(world.spec)
            .flat_map(|(machine, task)| [machine.next_wake(task), self.held_until(machine, task)]);
        let of_allocation = [
            self.start_by,
            self.healthy_by,
            self.healthy_from(world.spec),
            self.refresh_after(),
            self.give_back_at(world.spec),
            self.membership_ends_at(world.spec),
        ];
        let all = of_tasks.chain(of_allocation.into_iter().filter(|_| self.ending.is_none()));
        all.flatten().filter(|time| *time > world.now && !self.is_over()).min()
    }

    fn restart_if_asked(&mut self, World { spec, now, .. }: World<'_>) {
        if std::mem::replace(&mut self.restart_requests, spec.restart_requests) < spec.restart_requests
            && self.ending.is_none()
        {
            let lasts = |name: &str| {
                spec.group.tasks.iter().any(|task| task.name == name && (is_main(task) || task.is_sidecar()))
            };
            self.tasks
                .iter_mut()
                .filter(|task| lasts(&task.name))
                .for_each(|task| task.restart(StopCause::Restart, now));
        }
    }

    fn named(&mut self, task: &str) -> Option<&mut TaskMachine> {
        self.tasks.iter_mut().find(|machine| machine.name == task)
    }

    /// The first cause stands.
    fn end(&mut self, ending: Ending) {
        self.ending.get_or_insert(ending);
    }

    fn running(&mut self, task: &str, run: u32) -> Option<&mut TaskMachine> {
        self.tasks.iter_mut().find(|machine| machine.name == task && machine.is_in_run(run))
    }

    /// By name, since an update in place may reorder the spec's tasks.
    fn pairs<'a>(&'a self, spec: &'a AllocationSpec) -> impl Iterator<Item = (&'a TaskMachine, &'a Task)> {
        let find = |name: &str| spec.group.tasks.iter().find(|task| task.name == name);
        self.tasks.iter().filter_map(move |machine| Some((machine, find(&machine.name)?)))
    }

    fn all(&self, spec: &AllocationSpec, which: impl Fn(&Task) -> bool, test: impl Fn(&TaskMachine) -> bool) -> bool {
        self.pairs(spec).all(|(machine, task)| !which(task) || test(machine))
    }

    fn has_succeeded(&self, spec: &AllocationSpec) -> bool {
        let succeeded = |machine: &TaskMachine| machine.phase == Phase::Over(TaskState::Succeeded);
        self.pairs(spec).any(|(machine, task)| task.leader && succeeded(machine)) || self.all(spec, is_main, succeeded)
    }

    /// Returns whether anything changed.
    fn advance(&mut self, world: World<'_>) -> bool {
        let World { spec, now, .. } = world;
        if self.has_succeeded(spec) {
            self.end(Ending::Finished);
        }
        if self.all(spec, is_main, TaskMachine::has_started) && self.all(spec, is_init, TaskMachine::is_over) {
            self.start_by = None;
        }
        if self.ending.is_none() && self.start_by.is_some_and(|deadline| now >= deadline) {
            let (_, waiting_for, _) = self.waiting_for(spec);
            let message = format!("not running within {}: {waiting_for}", spec.group.start_deadline());
            self.end(Ending::Failed(Failure::new("StartDeadline", message).or_shortage(world)));
        }
        self.give_back_if_starved(world);
        self.end_if_cleaned_up(spec);
        let mut changed = false;
        for task in &spec.group.tasks {
            let (must_stop, may_launch) = (self.must_stop(task, spec), self.prepared && self.is_in_turn(task, spec));
            let Some(machine) = self.tasks.iter_mut().find(|machine| machine.name == task.name) else { continue };
            let before = machine.phase.clone();
            if must_stop {
                machine.stop(StopCause::Unwanted, now);
            } else {
                machine.advance(task, may_launch && self.acknowledged, world);
            }
            changed |= machine.phase != before;
        }
        changed
    }
}

/// The failure of a task of which nobody can say how it ended.
fn unknown_outcome(message: String) -> Failure {
    Failure::new(reason::OUTCOME_UNKNOWN, message)
}
