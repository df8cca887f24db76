//! How an allocation goes on after its node has restarted, or after its record has been lost.

use std::collections::BTreeMap;

use drover_schemas::{AllocationSpec, AllocationStatus, Hook, Task, TaskState, Time};

use super::order::{is_init, is_poststop};
use super::parting::Parting;
use super::task::{Phase, StopCause, TaskMachine};
use super::{Ending, Machine, World, is_main, unknown_outcome};

pub(super) const AFTER_BOOT: &str = "the node has restarted";

/// In which of the node's boots a run was launched, going by its files.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Boot {
    This,
    Earlier,
    /// Its files are damaged.
    Unknown,
}

/// The latest run of a task that has left files.
#[derive(Clone, Debug, PartialEq)]
pub struct LastRun {
    pub number: u32,
    pub boot: Boot,
    /// Of the supplies that it was given, if that is still known.
    pub revision: Option<String>,
}

/// Whether the turn of `task` can only have come after this run of `other` was launched.
fn follows(task: &Task, other: &Task, run: &LastRun) -> bool {
    match (task.hook(), other.hook()) {
        (Some(Hook::Poststop), earlier) => earlier != Some(Hook::Poststop),
        (None | Some(Hook::Poststart), Some(Hook::Prestart)) => !other.is_sidecar() || run.number == 1,
        (Some(Hook::Poststart), None) => run.number == 1,
        _ => false,
    }
}

/// A hook that had succeeded before the boot is due again.
fn repeat_success(machine: &mut TaskMachine, now: Time) {
    if machine.phase == Phase::Over(TaskState::Succeeded) {
        (machine.phase, machine.started) = (Phase::BackingOff { until: now }, false);
        machine.note("Restarting", AFTER_BOOT.into(), now);
    }
}

impl Machine {
    /// For an acknowledged allocation whose record is gone. `runs` is `None` if the files of its runs are gone too.
    /// Nothing that may have run is launched on that account.
    pub fn recovered(world: World<'_>, reported: &AllocationStatus, runs: Option<&BTreeMap<String, LastRun>>) -> Self {
        let (spec, last_run) = (world.spec, |task: &Task| runs?.get(&task.name));
        let mut machine = Self { acknowledged: true, ..Self::new(world) };
        let known = |name: &str| reported.tasks.iter().find(|known| known.name == name);
        for task in machine.tasks.iter_mut().filter(|task| !task.is_over()) {
            let number = runs.map_or(Some(1), |runs| Some(runs.get(&task.name)?.number));
            task.recover(known(&task.name), number, world);
        }
        // A restart may have been due. So a run whose supplies are not known counts as outdated.
        for task in spec.group.tasks.iter().filter(|task| task.is_supplied() && !task.is_finite(spec.job_type)) {
            if let Some((machine, run)) = machine.named(&task.name).zip(last_run(task)) {
                machine.launch_with(run.revision.clone().unwrap_or_default());
            }
        }
        // The files of a launch are not synced, so a power cut can leave no trace of one. That a run has none proves
        // that it was never launched only if it cannot have been due before this boot.
        let is_in_doubt = |task: &Task| {
            let comes_before =
                |other: &Task| last_run(other).is_some_and(|run| run.boot == Boot::This && follows(task, other, run));
            match last_run(task) {
                Some(own) => own.boot != Boot::This,
                None => machine.is_in_turn(task, spec) || !spec.group.tasks.iter().any(comes_before),
            }
        };
        let runs_once = |task: &&Task| spec.job_type.is_finite() || is_poststop(task);
        let doubted: Vec<&Task> = spec.group.tasks.iter().filter(runs_once).filter(|task| is_in_doubt(task)).collect();
        for spec in doubted {
            let Some(task) = machine.named(&spec.name) else { continue };
            match task.phase {
                // A poststop task waits for its turn, so that the doubt stops nothing that runs.
                Phase::Waiting if !is_poststop(spec) => task.recover(known(&spec.name), Some(1), world),
                _ => task.is_next_run_in_doubt = !spec.is_sidecar(),
            }
        }
        machine.prepared = runs.is_some_and(|runs| !runs.is_empty());
        machine.parting = if reported.services.is_empty() { Parting::Free } else { Parting::CountedOn };
        machine.infer_boot(Some(runs.unwrap_or(&BTreeMap::new())), world.boot);
        if let Some(runs) = runs.filter(|_| machine.boot.as_deref() == Some(world.boot)) {
            machine.resume_starting_over(runs, world);
        }
        machine
    }

    /// The record may have been lost while a service started over, and the server then has its hooks' earlier successes.
    fn resume_starting_over(&mut self, runs: &BTreeMap<String, LastRun>, World { spec, now, .. }: World<'_>) {
        let run_of = |task: &Task| runs.get(&task.name);
        let has_main_run =
            spec.group.tasks.iter().any(|it| is_main(it) && run_of(it).is_some_and(|run| run.boot != Boot::Earlier));
        let is_owed = |task: &&Task| {
            let comes_again = (is_init(task) && !has_main_run) || task.hook() == Some(Hook::Poststart);
            comes_again
                && !spec.job_type.is_finite()
                && run_of(task).map_or(!has_main_run, |run| run.boot == Boot::Earlier)
        };
        for task in spec.group.tasks.iter().filter(is_owed) {
            self.named(&task.name).into_iter().for_each(|machine| repeat_success(machine, now));
        }
    }

    /// Whether its record leaves it to [`Machine::infer_boot`] to tell if the node has restarted.
    pub fn lacks_boot(&self) -> bool {
        self.boot.is_none() && self.ending.is_none()
    }

    /// `runs` is `None` if they could not be looked at.
    pub fn infer_boot(&mut self, runs: Option<&BTreeMap<String, LastRun>>, boot: &str) {
        let is_same = runs.is_none_or(|runs| runs.values().any(|run| run.boot == Boot::This));
        self.boot = Some(if is_same { boot.into() } else { String::new() });
    }

    /// What hooks have set up may not outlast a boot, so a service then starts as it did at first. A batch job's
    /// sidecars start again too, and what has succeeded there stays done.
    ///
    /// This waits for a run to end or to be due, since an agent that knows no boot id takes each of its starts for one.
    pub(super) fn start_over_after_boot(&mut self, World { spec, boot, now, .. }: World<'_>) {
        if self.ending.is_some() || self.boot.as_ref().is_none_or(|known| known == boot) {
            return;
        }
        self.boot = Some(boot.into());
        let starts_over = |task: &&Task| task.is_sidecar() || !(spec.job_type.is_finite() || is_poststop(task));
        for task in spec.group.tasks.iter().filter(starts_over) {
            let Some(machine) = self.named(&task.name) else { continue };
            repeat_success(machine, now);
            machine.started = false;
            // Whatever it was being stopped for, it has ended with that boot.
            machine.call_off_stop();
            machine.restart(StopCause::Boot, now);
            if is_init(task) {
                self.start_by = Some(now + spec.group.start_deadline());
            }
        }
    }

    /// A lost record may have held the allocation's end. Nothing runs again after a poststop task has.
    pub(super) fn end_if_cleaned_up(&mut self, spec: &AllocationSpec) {
        let is_cleaned_up = !self.all(spec, is_poststop, |it| !it.has_run() && !it.is_over());
        let is_due = |it: &TaskMachine| matches!(it.phase, Phase::Waiting | Phase::BackingOff { .. });
        if self.ending.is_none()
            && is_cleaned_up
            && !self.all(spec, |it| is_main(it) || it.is_sidecar(), |it| !is_due(it))
        {
            self.end(Ending::Failed(unknown_outcome("its record was lost while it ended".into())));
        }
    }
}
