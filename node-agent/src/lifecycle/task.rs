//! One task's part of the machine: its runs, its restart policy and its events.

use drover_schemas::{Hook, RestartMode, Task, TaskEvent, TaskState, TaskStatus, Time};
use serde::{Deserialize, Serialize};

use super::{Failure, WantedRun, World, unknown_outcome};
use crate::driver::{Order, Outcome, Progress, SetupStep};

const KEPT_EVENTS: usize = 10;
const LONGEST_MESSAGE: usize = 500;
const FAILURES: [&str; 2] = ["CheckFailed", "ScriptFailed"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub(super) enum Phase {
    /// For its first turn.
    Waiting,
    BackingOff {
        until: Time,
    },
    /// `launch_in` is the boot in which this run was decided on. In any other, its lack of files proves nothing.
    Starting {
        launch_in: Option<String>,
        deadline: Time,
        step: SetupStep,
    },
    Running {
        pid: u32,
        since: Time,
    },
    Over(TaskState),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum StopCause {
    Unwanted,
    SlowStart,
    Timeout,
    Restart,
    Unhealthy,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct TaskMachine {
    pub name: String,
    pub phase: Phase,
    /// The number of its latest run, from 1.
    run: u32,
    /// Why the latest run has been told to stop.
    stopping: Option<StopCause>,
    started: bool,
    restarts: u32,
    /// When the present interval of the restart policy began, and the restarts within it.
    attempts: Option<(Time, u32)>,
    exit_code: Option<i32>,
    events: Vec<TaskEvent>,
    /// Its order to stop is kept back.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_held: bool,
    /// The revisions of its supplies: the newest, and that of its run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    supplied: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    launched_with: Option<String>,
}

impl TaskMachine {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            phase: Phase::Waiting,
            run: 0,
            stopping: None,
            started: false,
            restarts: 0,
            attempts: None,
            exit_code: None,
            events: Vec::new(),
            is_held: false,
            supplied: None,
            launched_with: None,
        }
    }

    /// Takes up what the server was last told, and the run `number` if the task may have one.
    pub fn recover(&mut self, reported: Option<&TaskStatus>, number: Option<u32>, world: World<'_>) {
        let reported = reported.cloned().unwrap_or_default();
        (self.restarts, self.exit_code, self.events) = (reported.restarts, reported.exit_code, reported.events);
        self.run = number.unwrap_or(0);
        self.started = reported.state != TaskState::Pending;
        match reported.state {
            TaskState::Succeeded => self.phase = Phase::Over(TaskState::Succeeded),
            TaskState::Pending if number.is_none() => {}
            _ => {
                self.run = self.run.max(1);
                self.phase = starting(None, world);
            }
        }
    }

    pub fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Over(_))
    }

    /// Whether a launch was ever decided on.
    pub fn has_run(&self) -> bool {
        self.run > 0
    }

    pub fn has_started(&self) -> bool {
        self.started || self.phase == Phase::Over(TaskState::Succeeded)
    }

    pub fn is_in_run(&self, run: u32) -> bool {
        self.run == run && matches!(self.phase, Phase::Starting { .. } | Phase::Running { .. })
    }

    pub fn running_since(&self) -> Option<Time> {
        if let Phase::Running { since, .. } = self.phase { Some(since) } else { None }
    }

    /// The number of its run, if that is going and has not been told to stop.
    pub fn steady_run(&self) -> Option<u32> {
        self.running_since().filter(|_| self.stopping.is_none()).map(|_| self.run)
    }

    pub fn stopping(&self) -> Option<StopCause> {
        self.stopping
    }

    pub fn hold(&mut self, is_held: bool) {
        self.is_held = is_held && self.running_since().is_some();
    }

    /// A run of which the record has been lost is taken to have what was last delivered.
    pub fn supply(&mut self, revision: String) {
        if self.running_since().is_some() {
            self.launch_with(revision.clone());
        }
        self.supplied = Some(revision);
    }

    pub fn launch_with(&mut self, revision: String) {
        self.launched_with.get_or_insert(revision);
    }

    pub fn is_outdated(&self) -> bool {
        self.steady_run().is_some()
            && self.launched_with.is_some()
            && self.supplied.is_some()
            && self.launched_with != self.supplied
    }

    pub fn fail(&mut self, kind: &str, why: String, now: Time) {
        self.note(kind, why, now);
        self.stop(StopCause::Unhealthy, now);
    }

    pub fn wanted<'a>(&'a self, task: &'a Task, killing: bool) -> Option<WantedRun<'a>> {
        let launch_in = match &self.phase {
            Phase::Starting { launch_in, .. } => launch_in.as_deref(),
            Phase::Running { .. } => None,
            _ => return None,
        };
        let order = match self.stopping {
            None => Order::Run,
            Some(_) if killing => Order::KILL,
            Some(_) if self.is_held => Order::Run,
            Some(_) => Order::stop(task),
        };
        Some(WantedRun { task, number: self.run, launch_in, order })
    }

    pub fn next_wake(&self, task: &Task) -> Option<Time> {
        match self.phase {
            Phase::BackingOff { until: time } | Phase::Starting { deadline: time, .. } => Some(time),
            Phase::Running { since, .. } => Some(since + task.timeout?),
            Phase::Waiting | Phase::Over(_) => None,
        }
    }

    pub fn advance(&mut self, task: &Task, may_start: bool, prepared: bool, world: World<'_>) {
        let is_due = self.next_wake(task).is_some_and(|time| world.now >= time);
        match self.phase {
            Phase::Waiting if may_start => self.launch(world),
            Phase::BackingOff { .. } if is_due && prepared => {
                self.restarts = self.restarts.saturating_add(1);
                self.launch(world);
            }
            Phase::Starting { .. } if is_due => self.stop(StopCause::SlowStart, world.now),
            Phase::Running { .. } if is_due => self.stop(StopCause::Timeout, world.now),
            _ => {}
        }
    }

    fn launch(&mut self, world: World<'_>) {
        self.run = self.run.wrapping_add(1).max(1);
        self.launched_with = None;
        self.phase = starting(Some(world.boot.into()), world);
    }

    pub fn stop(&mut self, cause: StopCause, now: Time) {
        match self.phase {
            Phase::Waiting => self.end(TaskState::Stopped, "Skipped", "the allocation ended before its turn", now),
            Phase::BackingOff { .. } => self.end(TaskState::Stopped, "Stopped", "it was waiting to restart", now),
            Phase::Starting { .. } | Phase::Running { .. } => drop(self.stopping.get_or_insert(cause)),
            Phase::Over(_) => {}
        }
    }

    pub fn restart(&mut self, now: Time) {
        match &mut self.phase {
            Phase::BackingOff { until } => *until = now,
            Phase::Running { .. } => self.stop(StopCause::Restart, now),
            _ => {}
        }
    }

    pub fn progress(&mut self, progress: Progress, now: Time) {
        match (&mut self.phase, progress) {
            (Phase::Starting { step, .. }, Progress::Step(next)) => *step = next,
            (Phase::Starting { .. }, Progress::Started { pid, at }) => {
                self.phase = Phase::Running { pid, since: at };
                self.started = true;
                // A run that is adopted may have started long before its deadline.
                self.stopping.take_if(|cause| *cause == StopCause::SlowStart);
                self.note("Started", format!("pid {pid}"), at);
            }
            (_, Progress::Notice { kind, message }) => self.note(&kind, message, now),
            (_, Progress::Throttled(share)) if share.is_some() != TaskEvent::throttling(&self.events).is_some() => {
                let (kind, extent) = match share {
                    Some(percent) => (TaskEvent::THROTTLED, format!("holds it back {percent}% of the time")),
                    None => (TaskEvent::UNTHROTTLED, "no longer holds it back".into()),
                };
                self.note(kind, format!("its hard limit on CPU {extent}"), now);
            }
            _ => {}
        }
    }

    /// Returns the failure of the whole allocation, if this is one.
    pub fn ended(&mut self, outcome: Outcome, task: &Task, world: World<'_>) -> Option<Failure> {
        let World { spec, now, .. } = world;
        let (stopping, is_finite) = (self.stopping.take(), task.is_finite(spec.job_type));
        if let Outcome::Exited(exit) = &outcome {
            (self.exit_code, self.started) = (Some(exit.code()), true);
        }
        let outcome = match outcome {
            // Docker or the host has signalled it, so it may have finished its work or have given it up.
            Outcome::Exited(exit) if is_finite && exit.code() == 0 && exit.stopped && stopping.is_none() => {
                Outcome::Unknown("it exited with code 0, but may have been stopped from outside Drover".into())
            }
            other => other,
        };
        let how = outcome.to_string();
        let (kind, how) = match (&outcome, stopping) {
            // It ended by itself, even if it was about to be stopped.
            (Outcome::Exited(exit), _) if is_finite && exit.code() == 0 && !exit.stopped => {
                self.end(TaskState::Succeeded, "Exited", &how, exit.at);
                return None;
            }
            // Only the controllers know whether the slot has been run elsewhere since.
            (Outcome::Unknown(_), _)
                if (is_finite && task.hook() != Some(Hook::Prestart)) || !spec.group.disconnect.replace() =>
            {
                self.end(TaskState::Failed, "OutcomeUnknown", &how, now);
                return Some(unknown_outcome(format!("task {}: {how}", self.name)));
            }
            (_, Some(StopCause::Unwanted)) => {
                self.end(TaskState::Stopped, "Stopped", &how, now);
                return None;
            }
            (_, Some(StopCause::Restart)) => {
                self.note("Stopped", how, now);
                self.note("Restarting", "it was asked to".into(), now);
                self.phase = Phase::BackingOff { until: now };
                return None;
            }
            (Outcome::Unknown(_), _) => ("OutcomeUnknown", how),
            (Outcome::Exited(exit), None) if exit.out_of_memory => {
                ("OutOfMemory", format!("out of memory at its limit of {}, and {how}", task.memory_limit()))
            }
            (_, Some(StopCause::Timeout)) => {
                ("TimedOut", format!("ran past its timeout of {}", task.timeout.unwrap_or_default()))
            }
            (_, Some(StopCause::Unhealthy)) => {
                let check = self
                    .events
                    .iter()
                    .rfind(|event| FAILURES.contains(&&*event.kind))
                    .map_or("", |event| &event.message);
                ("Unhealthy", format!("stopped as unhealthy; {check}"))
            }
            (_, Some(StopCause::SlowStart)) => {
                let step = if let Phase::Starting { step, .. } = &self.phase { step.message.as_str() } else { "" };
                let how = format!("not running within {}: {step}", spec.group.start_deadline());
                // Further attempts would keep its allocation, and with that its slot and its volumes.
                if task.hook() == Some(Hook::Poststop) {
                    self.end(TaskState::Stopped, "Skipped", &how, now);
                    return None;
                }
                ("StartDeadline", how)
            }
            (Outcome::Exited(exit), None) if exit.code() == 0 && !is_finite => {
                ("Exited", format!("{how}, but should keep running"))
            }
            (Outcome::Exited(_), None) => ("Exited", how),
            (Outcome::NotStarted(_), None) => ("StartFailed", how),
        };
        self.note(kind, how.clone(), now);
        if self.back_off(task, world) {
            return None;
        }
        self.end(TaskState::Failed, "NotRestarting", "the restart policy allows no further attempt", now);
        let message = format!("task {}: {how}", self.name);
        Some(if matches!(outcome, Outcome::Unknown(_)) {
            unknown_outcome(message)
        } else {
            Failure::new("TaskFailed", message)
        })
    }

    /// Returns whether the restart policy allows another run.
    fn back_off(&mut self, task: &Task, World { spec, now, .. }: World<'_>) -> bool {
        let policy = task.restart.as_ref().unwrap_or(&spec.group.restart);
        let (since, used) = self.attempts.filter(|(since, _)| now < *since + policy.interval()).unwrap_or((now, 0));
        if used >= policy.attempts() {
            // A poststop task that never gave up would keep its allocation for good.
            let is_patient = policy.mode == RestartMode::Delay && task.hook() != Some(Hook::Poststop);
            if is_patient {
                let until = since + policy.interval();
                self.phase = Phase::BackingOff { until };
                self.note("Restarting", format!("in {}, when its attempts start afresh", until.since(now)), now);
            }
            return is_patient;
        }
        let delay = policy.delay().backed_off(used, policy.max_delay());
        self.attempts = Some((since, used + 1));
        self.phase = Phase::BackingOff { until: now + delay };
        self.note("Restarting", format!("in {delay}, attempt {} of {}", used + 1, policy.attempts()), now);
        true
    }

    pub fn end(&mut self, state: TaskState, kind: &str, message: &str, now: Time) {
        self.phase = Phase::Over(state);
        self.note(kind, message.into(), now);
    }

    pub fn note(&mut self, kind: &str, mut message: String, time: Time) {
        message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
        let event = TaskEvent { time, kind: kind.into(), message };
        // A recovered task is told again that it started.
        if self.events.last() != Some(&event) {
            self.events.push(event);
        }
        self.events.drain(..self.events.len().saturating_sub(KEPT_EVENTS));
    }

    /// What made it back off.
    pub fn last_failure(&self) -> &str {
        self.events.iter().rev().nth(1).map_or("", |event| &event.message)
    }

    pub fn status(&self) -> TaskStatus {
        let (state, pid) = match self.phase {
            Phase::Running { pid, .. } => (TaskState::Running, Some(pid)),
            Phase::Over(state) => (state, None),
            _ => (TaskState::Pending, None),
        };
        let Self { name, restarts, exit_code, events, .. } = self.clone();
        TaskStatus { name, state, restarts, pid, exit_code, events, last_output: String::new() }
    }
}

fn starting(launch_in: Option<String>, world: World<'_>) -> Phase {
    Phase::Starting { launch_in, deadline: world.now + world.spec.group.start_deadline(), step: SetupStep::launching() }
}
