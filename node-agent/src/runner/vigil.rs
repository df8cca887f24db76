//! What a runner looks after besides its processes: its checks, and what it adds to or hides from its reports.

use std::collections::BTreeMap;
use std::time::Duration;

use drover_schemas::{AddressMode, AllocationPhase, AllocationStatus, Check, TaskState, scrub};
use futures::channel::mpsc;
use futures::future::join_all;
use tokio::time::timeout;

use super::Runner;
use crate::addresses::container_of;
use crate::checks::{Checker, Probe, Repeat};
use crate::driver::{NOT_RUNNING, Outcome, Progress, RunId, SetupStep};
use crate::lifecycle::{Epoch, Finding, Input, Verdict};
use crate::state::Record;
use crate::{logs, network};

/// A disk that hangs does not keep a failure from being reported.
const READ_WITHIN: Duration = Duration::from_secs(2);
const MOST_QUOTED_TASKS: usize = 3;

impl Runner {
    pub(super) fn keep_checking(&mut self, findings: &mpsc::UnboundedSender<Input>) {
        self.keep_locating(findings);
        let Record { allocation, machine, .. } = self.steward.record();
        if self.checker.as_ref().map(|checker| &checker.epoch) == machine.check_epoch() {
            return;
        }
        let probe = |check: &Check| {
            let run = machine.runs(&allocation.spec).find(|run| Some(&run.task.name) == check.task.as_ref());
            let run = run.ok_or(NOT_RUNNING)?;
            let supplied = self.supplies().map(|supplies| supplies.env_of(&run.task.name)).unwrap_or_default();
            Probe::new(&self.host, allocation, check, run.task, self.id_of(&run), &supplied)
        };
        let repeats = |epoch: &Epoch| {
            let repeat = |check: Check| Repeat {
                host: self.host.clone(),
                epoch: epoch.clone(),
                probe: probe(&check),
                last_result: machine.last_result(&check),
                steady_after: allocation.spec.group.update.min_healthy_time().into(),
                findings: findings.clone(),
                check,
            };
            Checker::start(epoch.clone(), allocation.spec.group.checks().map(repeat))
        };
        self.checker = machine.check_epoch().map(repeats);
    }

    fn keep_locating(&self, wake: &mpsc::UnboundedSender<Input>) {
        match self.listed_containers() {
            Some(runs) => network::keep_locating(&self.host, &self.uid, runs, wake),
            None => self.host.networks.containers.forget(&self.uid),
        }
    }

    /// The running containers at whose addresses its services are listed. `None` without such services, or without runs.
    fn listed_containers(&self) -> Option<Vec<RunId>> {
        let Record { allocation, machine, .. } = self.steward.record();
        let group = &allocation.spec.group;
        // Checks find containers too, and theirs are kept for as long.
        let has_driver_mode = group.services.iter().any(|service| {
            service.address_mode == AddressMode::Driver
                || service.checks.iter().any(|check| check.address_mode == AddressMode::Driver)
        });
        machine.runs(&allocation.spec).next().filter(|_| has_driver_mode)?;
        let listed = Vec::from_iter(group.services.iter().filter_map(|service| container_of(service, group)));
        let tasks = self.steward.status().tasks;
        let runs = machine.runs(&allocation.spec).filter(|run| {
            listed.iter().any(|task| task.name == run.task.name)
                && tasks.iter().any(|task| task.name == run.task.name && task.state == TaskState::Running)
        });
        Some(runs.map(|run| self.id_of(&run)).collect())
    }

    /// Before they are stored, since the record outlasts the knowledge of what was secret.
    pub(super) fn scrub(&self, inputs: &mut [Input]) {
        let Some(supplies) = self.supplies() else { return };
        for input in inputs {
            if let Input::Noted { message, .. }
            | Input::Checked(Finding { verdict: Verdict::Failing { message, .. }, .. })
            | Input::Progress { progress: Progress::Step(SetupStep { message, .. }), .. }
            | Input::Ended { outcome: Outcome::NotStarted(message) | Outcome::Unknown(message), .. } = input
            {
                scrub(message, &supplies.secrets);
            }
        }
    }

    /// The status of the machine, with the end of the output of what has failed.
    pub(super) async fn status(&mut self) -> AllocationStatus {
        let mut status = self.steward.status();
        if status.phase == AllocationPhase::Failed && self.last_output.is_none() {
            let has_culprit = status.tasks.iter().any(|task| task.state == TaskState::Failed);
            let suspects = status.tasks.iter().filter(|task| task.state == TaskState::Failed || !has_culprit);
            let (runs, mut outputs) = (self.host.dir.runs(&self.uid), BTreeMap::new());
            for task in suspects.take(MOST_QUOTED_TASKS) {
                outputs.insert(
                    task.name.clone(),
                    timeout(READ_WITHIN, logs::last_lines(&runs, &task.name)).await.unwrap_or_default(),
                );
            }
            self.last_output = Some(outputs);
        }
        for task in &mut status.tasks {
            task.last_output =
                self.last_output.as_ref().and_then(|all| all.get(&task.name)).cloned().unwrap_or_default();
        }
        // Only the first report waits for Docker, so that an agent's restart takes no instance off its list.
        let unheard = self.listed_containers().filter(|_| self.host.networks.containers.is_first_report(&self.uid));
        if let Some(runs) = unheard {
            let host = self.host.clone();
            let searches = Vec::from_iter(runs.iter().map(|run| network::locate(&host, run)));
            join_all(searches).await;
        }
        self.host.fill_endpoints(&self.steward.record().allocation, &mut status.services);
        if let Some(supplies) = self.supplies() {
            if !status.phase.is_final() {
                status.delivery = supplies.delivery.clone();
            }
            let of_tasks = status
                .tasks
                .iter_mut()
                .flat_map(|task| task.events.iter_mut().map(|event| &mut event.message).chain([&mut task.last_output]));
            let texts = of_tasks.chain(status.checks.iter_mut().map(|check| &mut check.message));
            texts.chain([&mut status.message]).for_each(|text| scrub(text, &supplies.secrets));
        }
        status
    }
}
