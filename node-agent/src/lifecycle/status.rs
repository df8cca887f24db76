//! What the machine's state looks like from outside. Whatever neither runs nor has ended has a reason and a deadline.

use drover_schemas::{AllocationPhase, AllocationSpec, AllocationStatus, Time, reason};

use super::order::is_init;
use super::task::{Phase, TaskMachine};
use super::{Ending, Machine};
use crate::driver::SetupStep;

impl Machine {
    pub fn status(&self, spec: &AllocationSpec) -> AllocationStatus {
        let succeeded = self.has_succeeded(spec);
        let is_running = self.pairs(spec).any(|(machine, task)| {
            machine.running_since().is_some() && (task.lifecycle.is_none() || self.ending.is_some())
        });
        let (phase, (reason, message, deadline)) = match &self.ending {
            Some(ending) if self.is_over() => {
                let (phase, reason, message) = match ending {
                    Ending::Stopped { why, .. } if !succeeded => (AllocationPhase::Complete, reason::STOPPED, &**why),
                    Ending::Failed(failure) if !succeeded => {
                        (AllocationPhase::Failed, &*failure.reason, &*failure.message)
                    }
                    _ => (AllocationPhase::Complete, "", ""),
                };
                (phase, (reason.into(), message.into(), None))
            }
            Some(_) if is_running => (AllocationPhase::Running, ("Stopping".into(), String::new(), None)),
            None if is_running => {
                let failing = self.checks.results.iter().find(|check| !check.passing);
                let why = failing
                    .map(|it| (reason::CHECK_FAILING.into(), format!("check {}: {}", it.name, it.message), None));
                // Every task is launched, which is not worth a report.
                let is_slow = |it: &TaskMachine| matches!(&it.phase, Phase::Starting { step, .. } if *step != SetupStep::launching());
                let wait = || self.tasks.iter().any(is_slow).then(|| self.waiting_for(spec));
                (AllocationPhase::Running, why.or_else(wait).unwrap_or_default())
            }
            _ => (AllocationPhase::Pending, self.waiting_for(spec)),
        };
        let (reason, message) = self.loop_warning(&reason, &message, spec).unwrap_or((reason, message));
        AllocationStatus {
            phase,
            reason,
            message,
            deadline,
            acknowledged: self.acknowledged,
            healthy: self.healthy,
            late_phase: None,
            missed_deadline: self.healthy_within.filter(|_| self.healthy == Some(false)),
            checks_hash: self.checks.hash.clone(),
            checks: self.checks.results.clone(),
            services: self.listed_instances(spec),
            delivery: Default::default(),
            outdated: self.ending.is_none() && self.tasks.iter().any(TaskMachine::is_outdated),
            restart_after: self.refresh_after(),
            refreshes: self.refreshes,
            succeeded,
            finished_at: None,
            tasks: self.tasks.iter().map(TaskMachine::status).collect(),
        }
    }

    /// The reason, the message and the deadline of the present wait.
    pub(super) fn waiting_for(&self, spec: &AllocationSpec) -> (String, String, Option<Time>) {
        let by = |own: Time| Some(self.start_by.filter(|_| self.ending.is_none()).map_or(own, |first| first.min(own)));
        let of_task = self.pairs(spec).find_map(|(machine, task)| match &machine.phase {
            Phase::Starting { step, deadline, .. } => {
                Some((step.reason.clone(), format!("task {}: {}", task.name, step.message), by(*deadline)))
            }
            Phase::BackingOff { until } if self.is_in_turn(task, spec) => {
                let reason = if machine.starved_since.is_some() { reason::NODE_EXHAUSTED } else { reason::RESTARTING };
                Some((reason.into(), format!("task {}: {}", task.name, machine.last_failure()), by(*until)))
            }
            Phase::Running { .. } if is_init(task) => {
                Some(("Prestart".into(), format!("waiting for task {} to finish", task.name), self.start_by))
            }
            _ => None,
        });
        // Of the tasks that stop before the others start again, the one that is due to be gone first.
        let to_be_gone = self.pairs(spec).filter_map(|(machine, task)| {
            let signalled = self.held_until(machine, task).or(machine.stop_since)?;
            Some((machine.is_held && self.is_needed(task, spec), signalled + task.kill_timeout(), &task.name))
        });
        let of_stop = || {
            let (_, gone_by, name) = to_be_gone.min()?;
            Some((reason::RESTARTING.into(), format!("waiting for task {name} to stop"), by(gone_by)))
        };
        let or_given_back = |(reason, message, deadline): (String, String, Option<Time>)| {
            let given_back =
                self.give_back_at(spec).filter(|_| reason == reason::NODE_EXHAUSTED && self.ending.is_none());
            (reason, message, deadline.into_iter().chain(given_back).min())
        };
        of_task
            .map(or_given_back)
            .or_else(of_stop)
            .or_else(|| self.hindrance.clone().map(|it| (it.reason, it.message, self.start_by)))
            .unwrap_or_else(|| ("Preparing".into(), "making its folders and probing its ports".into(), self.start_by))
    }
}
