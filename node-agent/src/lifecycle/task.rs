//! One task's part of the machine: its runs and its events.

use drover_schemas::{Task, TaskEvent, TaskState, TaskStatus, Time, reason};
use serde::{Deserialize, Serialize};

use super::{WantedRun, World};
use crate::driver::{Order, Progress, SetupStep};

const KEPT_EVENTS: usize = 10;
const LONGEST_MESSAGE: usize = 500;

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
    /// The run is of an earlier boot, and so has ended, though its driver may not have said so yet.
    Boot,
}

impl StopCause {
    /// Whether the task runs again at no cost in attempts.
    pub fn is_restart(self) -> bool {
        matches!(self, Self::Restart | Self::Boot)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct TaskMachine {
    pub name: String,
    pub phase: Phase,
    /// The number of its latest run, from 1.
    run: u32,
    /// Why the latest run is to stop.
    pub stopping: Option<StopCause>,
    /// While its order to stop is held, when that was asked for. Then, when the order was given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop_since: Option<Time>,
    /// Whether the tasks that start after it may count on it.
    pub started: bool,
    restarts: u32,
    /// When the present interval of the restart policy began, and the restarts within it.
    pub attempts: Option<(Time, u32)>,
    pub exit_code: Option<i32>,
    events: Vec<TaskEvent>,
    /// The event of its latest failure, which later events do not push out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mishap: Option<TaskEvent>,
    /// Since when its node has lacked the means to start it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub starved_since: Option<Time>,
    /// Its next run may have been launched under a record that is lost, so that run can only be adopted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_next_run_in_doubt: bool,
    /// Its order to stop is kept back.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_held: bool,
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
            stop_since: None,
            started: false,
            restarts: 0,
            attempts: None,
            exit_code: None,
            events: Vec::new(),
            mishap: None,
            starved_since: None,
            is_next_run_in_doubt: false,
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
        (self.started && self.stopping != Some(StopCause::Boot)) || self.phase == Phase::Over(TaskState::Succeeded)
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

    /// Whether a process of it may be at work. That is so of a run that has yet to be adopted.
    pub fn may_be_at_work(&self) -> bool {
        match &self.phase {
            Phase::Starting { launch_in, .. } => launch_in.is_none() && self.stopping != Some(StopCause::SlowStart),
            phase => matches!(phase, Phase::Running { .. }),
        }
    }

    /// Gives the order to stop that was held.
    pub fn release(&mut self, now: Time) {
        (self.is_held, self.stop_since) = (false, Some(now));
    }

    /// Returns why the run was to stop.
    pub fn call_off_stop(&mut self) -> Option<StopCause> {
        (self.is_held, self.stop_since) = (false, None);
        self.stopping.take()
    }

    /// A run that was adopted before its revision was recorded is taken to have what was last delivered.
    pub fn supply(&mut self, revision: String) {
        if self.running_since().is_some() {
            self.launch_with(revision.clone());
        }
        self.supplied = Some(revision);
    }

    pub fn launch_with(&mut self, revision: String) {
        self.launched_with.get_or_insert(revision);
    }

    fn has_other_supplies(&self) -> bool {
        self.launched_with.is_some() && self.supplied.is_some() && self.launched_with != self.supplied
    }

    pub fn is_outdated(&self) -> bool {
        self.steady_run().is_some() && self.has_other_supplies()
    }

    /// If its supplies have changed since its launch, it stays outdated even when they change back.
    pub fn doubt_what_it_read(&mut self) {
        if self.has_other_supplies() {
            self.launched_with = Some(String::new());
        }
    }

    /// The run is stopped as unhealthy, `from` that time on.
    pub fn fail(&mut self, kind: &str, why: String, now: Time, from: Time) {
        self.note_mishap(kind, why, now);
        self.stop(StopCause::Unhealthy, from);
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

    pub fn advance(&mut self, task: &Task, may_launch: bool, world: World<'_>) {
        let is_due = self.next_wake(task).is_some_and(|time| world.now >= time);
        match self.phase {
            Phase::Waiting if may_launch => self.launch(world),
            Phase::BackingOff { .. } if is_due && may_launch => {
                self.restarts = self.restarts.saturating_add(self.starved_since.is_none().into());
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
        let is_in_doubt = std::mem::take(&mut self.is_next_run_in_doubt);
        self.phase = starting((!is_in_doubt).then(|| world.boot.into()), world);
    }

    /// Every way of ending a run comes through here. The order is held until `parting` releases it.
    pub fn stop(&mut self, cause: StopCause, now: Time) {
        match self.phase {
            Phase::Waiting => self.end(TaskState::Stopped, "Skipped", "the allocation ended before its turn", now),
            Phase::BackingOff { .. } => self.end(TaskState::Stopped, "Stopped", "it was waiting to restart", now),
            Phase::Over(_) => {}
            _ if self.stopping.is_none() => {
                (self.stopping, self.stop_since, self.is_held) = (Some(cause), Some(now), true)
            }
            _ => self.stop_since = Some(self.stop_since.map_or(now, |since| since.min(now))),
        }
    }

    pub fn restart(&mut self, cause: StopCause, now: Time) {
        match &mut self.phase {
            Phase::BackingOff { until } => *until = now,
            Phase::Running { .. } => self.stop(cause, now),
            Phase::Starting { .. } if cause == StopCause::Boot => self.stop(cause, now),
            _ => {}
        }
    }

    pub fn progress(&mut self, progress: Progress, now: Time) {
        match (&mut self.phase, progress) {
            (Phase::Starting { step, .. }, Progress::Step(next)) => {
                self.starved_since = self.starved_since.or((next.reason == reason::NODE_EXHAUSTED).then_some(now));
                *step = next;
            }
            (Phase::Starting { .. }, Progress::Started { pid, at }) => {
                self.phase = Phase::Running { pid, since: at };
                (self.started, self.starved_since) = (true, None);
                // A run that is adopted may have started long before its deadline.
                if self.stopping == Some(StopCause::SlowStart) {
                    self.call_off_stop();
                }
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
        while self.events.len() > KEPT_EVENTS {
            self.events.remove((self.events.first() == self.mishap.as_ref()).into());
        }
    }

    pub fn note_mishap(&mut self, kind: &str, message: String, time: Time) {
        self.note(kind, message, time);
        self.mishap = self.events.last().cloned();
    }

    /// What made it back off. Where that was no failure, it is the end of its last run.
    pub fn last_failure(&self) -> &str {
        self.mishap.as_ref().or(self.events.iter().rev().nth(1)).map_or("", |event| &event.message)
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
