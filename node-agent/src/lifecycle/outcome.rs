//! What the end of a run means for its task: success, another run under the restart policy, or failure.

use drover_schemas::{Duration, Hook, RestartMode, Task, TaskState, reason};

use super::recovery::AFTER_BOOT;
use super::task::{Phase, StopCause, TaskMachine};
use super::{Failure, World, unknown_outcome};
use crate::driver::Outcome;

/// Between launches that fail because the node has run out of something.
const STARVED_DELAY: Duration = Duration::seconds(2);

impl TaskMachine {
    /// Returns the failure of the whole allocation, if this is one.
    pub fn ended(&mut self, outcome: Outcome, task: &Task, world: World<'_>) -> Option<Failure> {
        let World { spec, now, .. } = world;
        let (stopping, is_finite) = (self.call_off_stop(), task.is_finite(spec.job_type));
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
        // The hooks of a service run again whenever its tasks start afresh, so a second run does no harm.
        let may_repeat = match task.hook() {
            Some(Hook::Prestart) => true,
            Some(Hook::Poststart) => !spec.job_type.is_finite(),
            _ => false,
        };
        let is_of_this_boot = stopping != Some(StopCause::Boot);
        let (kind, how) = match (&outcome, stopping) {
            // It ended by itself, even if it was about to be stopped.
            (Outcome::Exited(exit), _) if is_finite && is_of_this_boot && exit.code() == 0 && !exit.stopped => {
                self.end(TaskState::Succeeded, "Exited", &how, exit.at);
                return None;
            }
            // Only the controllers know whether the slot has been run elsewhere since.
            (Outcome::Unknown(_), _) if (is_finite && !may_repeat) || !spec.group.disconnect.replace() => {
                self.end(TaskState::Failed, "OutcomeUnknown", &how, now);
                return Some(unknown_outcome(format!("task {}: {how}", self.name)));
            }
            (_, Some(StopCause::Unwanted)) => {
                self.end(TaskState::Stopped, "Stopped", &how, now);
                return None;
            }
            (_, Some(StopCause::Restart | StopCause::Boot)) => {
                self.note("Stopped", how, now);
                self.note("Restarting", if is_of_this_boot { "it was asked to" } else { AFTER_BOOT }.into(), now);
                (self.phase, self.started, self.mishap) = (Phase::BackingOff { until: now }, false, None);
                return None;
            }
            (Outcome::Unknown(_), _) => ("OutcomeUnknown", how),
            (Outcome::Exited(exit), None) if exit.out_of_memory => {
                ("OutOfMemory", format!("out of memory at its limit of {}, and {how}", task.memory_limit()))
            }
            (_, Some(StopCause::Timeout)) => {
                ("TimedOut", format!("ran past its timeout of {}", task.timeout.unwrap_or_default()))
            }
            (_, Some(StopCause::Unhealthy)) => ("Unhealthy", format!("stopped as unhealthy; {}", self.last_failure())),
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
            (Outcome::NotStarted(_) | Outcome::Starved(..), None) => ("StartFailed", how),
        };
        let never_ran = matches!(outcome, Outcome::NotStarted(_) | Outcome::Starved(..));
        if never_ran && self.wait_for_means(&how, task, world) {
            return None;
        }
        self.starved_since = None;
        self.note_mishap(kind, how.clone(), now);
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

    /// Returns whether the launch failed on a node that has run out of something. That costs no attempt.
    fn wait_for_means(&mut self, how: &str, task: &Task, World { spec, now, shortage, .. }: World<'_>) -> bool {
        let Some(shortage) = shortage else { return false };
        let since = *self.starved_since.get_or_insert(now);
        // These can follow the allocation's end, and would then keep it for as long as the shortage lasts.
        let can_come_last = matches!(task.hook(), Some(Hook::Poststart | Hook::Poststop));
        if can_come_last && now > since + spec.group.start_deadline() {
            return false;
        }
        self.note_mishap(reason::NODE_EXHAUSTED, format!("{}; {how}", shortage.message), now);
        self.phase = Phase::BackingOff { until: now + STARVED_DELAY };
        true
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
}
