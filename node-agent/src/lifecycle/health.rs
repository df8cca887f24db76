//! Judges whether an allocation is healthy: its lasting tasks run and its checks pass, and have for long enough.

use std::collections::BTreeSet;

use drover_schemas::{AllocationSpec, Check, CheckStatus, Time};
use serde::{Deserialize, Serialize};

use super::{Machine, World};

/// What a check has found.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    /// The one for which the check was started.
    pub epoch: Epoch,
    pub check: String,
    pub verdict: Verdict,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Passing,
    /// It has passed a test `minHealthyTime` after the first, and all in between.
    Steady,
    /// With the task to restart, once the check has failed as often as its `checkRestart` allows.
    Failing {
        message: String,
        restarts: Option<String>,
    },
}

/// A span in which the same checks test the same processes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Epoch {
    checks: String,
    runs: Vec<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Checks {
    pub hash: String,
    /// `None` while there is nothing to test.
    epoch: Option<Epoch>,
    pub results: Vec<CheckStatus>,
    /// The names of those that are steady.
    steady: BTreeSet<String>,
}

impl Machine {
    /// The checks are to run for as long as this stays the same.
    pub fn check_epoch(&self) -> Option<&Epoch> {
        self.checks.epoch.as_ref()
    }

    pub fn last_result(&self, check: &Check) -> Option<bool> {
        self.checks.results.iter().find(|known| Some(&known.name) == check.name.as_ref()).map(|known| known.passing)
    }

    pub(super) fn take_finding(&mut self, Finding { epoch, check, verdict }: Finding, world: World<'_>) {
        let now = world.now;
        if self.checks.epoch != Some(epoch) {
            return;
        }
        self.checks.steady.extend((verdict == Verdict::Steady).then(|| check.clone()));
        let mut failure = None;
        if let Verdict::Failing { message, restarts } = verdict {
            self.checks.steady.remove(&check);
            // A test that the agent had no means to run says nothing about the task.
            if let Some(task) = restarts.filter(|_| !world.shortage.is_some_and(|it| it.resource.fails_checks())) {
                self.restart_for_check(&task, format!("check {check}: {message}"), now);
            }
            failure = Some(message);
        }
        // Only a change is kept, since each is a write to the disk and to the server.
        let results = &mut self.checks.results;
        if let Some(known) = results.iter_mut().find(|it| it.name == check && it.passing == failure.is_none()) {
            known.message = failure.unwrap_or_default();
        } else {
            results.retain(|known| known.name != check);
            results.push(CheckStatus {
                name: check,
                passing: failure.is_none(),
                since: now,
                message: failure.unwrap_or_default(),
            });
            results.sort_by(|a, b| a.name.cmp(&b.name));
        }
    }

    /// New checks have yet to find it healthy, a new deadline counts from now, and new processes have yet to be tested.
    pub(super) fn follow_checks(&mut self, World { spec, now, .. }: World<'_>) {
        let hash = spec.group.checks_hash();
        let deadline = spec.group.update.healthy_deadline();
        let has_new_deadline = self.healthy_within.replace(deadline).is_some_and(|before| before != deadline);
        if hash != self.checks.hash || (has_new_deadline && self.healthy_by.is_some()) {
            (self.healthy, self.healthy_by) = (None, Some(now + deadline));
        }
        let lasting = self.pairs(spec).filter(|(_, task)| !task.is_finite(spec.job_type));
        let runs: Option<Vec<u32>> = lasting.map(|(machine, _)| machine.steady_run()).collect();
        let epoch =
            runs.filter(|_| !hash.is_empty() && self.ending.is_none()).map(|runs| Epoch { checks: hash.clone(), runs });
        if epoch != self.checks.epoch {
            self.checks = Checks::default();
        }
        (self.checks.hash, self.checks.epoch) = (hash, epoch);
    }

    /// When it counts as healthy, if all goes on as it is.
    pub(super) fn healthy_from(&self, spec: &AllocationSpec) -> Option<Time> {
        let lasting = self.pairs(spec).filter(|(_, task)| !task.is_finite(spec.job_type));
        let starts: Option<Vec<Time>> =
            lasting.map(|(machine, _)| machine.steady_run().and(machine.running_since())).collect();
        let checks: usize = spec.group.services.iter().map(|service| service.checks.len()).sum();
        Some(starts?.into_iter().max()? + spec.group.update.min_healthy_time())
            .filter(|_| self.checks.steady.len() == checks)
    }

    pub(super) fn judge_health(&mut self, World { spec, now, .. }: World<'_>) {
        if spec.job_type.is_finite() || self.ending.is_some() {
            (self.healthy, self.healthy_by) = (None, None);
        } else if self.healthy_from(spec).is_some_and(|from| now >= from || self.healthy == Some(true)) {
            (self.healthy, self.healthy_by) = (Some(true), None);
        } else {
            self.healthy = self.healthy_by.is_some_and(|deadline| now >= deadline).then_some(false);
        }
    }
}
