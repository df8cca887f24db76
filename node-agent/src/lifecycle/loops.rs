//! The restarts that Drover causes itself, for a changed template or a failing check. Each can bring on the next, so
//! those in a row back off and raise a warning. The task keeps running while its restart is put off.

use drover_schemas::{AllocationSpec, Duration, Time, reason};
use serde::{Deserialize, Serialize};

use super::task::{StopCause, TaskMachine};
use super::{Machine, World};

/// So many in a row are everyday, as when a list of peers fills up.
const FREE_RESTARTS: u32 = 3;
const FIRST_DELAY: Duration = Duration::seconds(2);
const LONGEST_DELAY: Duration = Duration::minutes(2);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Trigger {
    Template,
    Check,
}

/// Restarts that have followed each other closely.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Streak {
    restarts: u32,
    /// These two are of the latest.
    at: Time,
    trigger: Trigger,
    /// An outdated task waits for the delay to pass.
    holds_refresh: bool,
}

impl Streak {
    fn next_allowed(&self) -> Time {
        let beyond = self.restarts.checked_sub(FREE_RESTARTS);
        self.at + beyond.map_or(Duration::ZERO, |times| FIRST_DELAY.backed_off(times, LONGEST_DELAY))
    }

    /// It is over if no restart is asked for by then. A check takes its grace and several tests to ask.
    fn ends_at(&self) -> Time {
        self.next_allowed() + Duration::minutes(if self.trigger == Trigger::Check { 10 } else { 1 })
    }
}

impl Machine {
    fn has_outdated_task(&self) -> bool {
        self.ending.is_none() && self.tasks.iter().any(TaskMachine::is_outdated)
    }

    /// A task reads its files at some point of its start, so until it is healthy it may get any that are written.
    pub(super) fn doubt_unfinished_starts(&mut self) {
        let is_starting = |task: &&mut TaskMachine| self.healthy != Some(true) || task.running_since().is_none();
        self.tasks.iter_mut().filter(is_starting).for_each(TaskMachine::doubt_what_it_read);
    }

    pub(super) fn forget_calm_streak(&mut self, now: Time) {
        let is_calm = !self.has_outdated_task();
        // A streak that lies ahead by more than any delay is from before the clock was set back.
        self.streak.take_if(|it| (is_calm && now >= it.ends_at()) || it.at > now + LONGEST_DELAY);
    }

    /// `None` if a further restart may come now.
    fn held_back_until(&self, now: Time) -> Option<Time> {
        self.streak.filter(|it| it.restarts >= FREE_RESTARTS).map(|it| it.next_allowed()).filter(|time| now < *time)
    }

    fn count_restart(&mut self, trigger: Trigger, at: Time) {
        let restarts = self.streak.map_or(0, |streak| streak.restarts).saturating_add(1);
        self.streak = Some(Streak { restarts, at, trigger, holds_refresh: false });
    }

    /// Until when its outdated tasks back off.
    pub(super) fn refresh_after(&self) -> Option<Time> {
        self.streak.filter(|streak| streak.holds_refresh && self.has_outdated_task()).map(|it| it.next_allowed())
    }

    /// The sidecars of a batch job have no disruption budget to wait for.
    pub(super) fn refresh_if_allowed(&mut self, World { spec, now, .. }: World<'_>) {
        let is_held = self.has_outdated_task() && self.held_back_until(now).is_some();
        self.streak.iter_mut().for_each(|streak| streak.holds_refresh = is_held);
        // A turn that has been given meanwhile is kept for later.
        if is_held {
            return;
        }
        let has_turn = std::mem::replace(&mut self.refreshes, spec.refreshes) < spec.refreshes;
        if (has_turn || spec.job_type.is_finite()) && self.has_outdated_task() {
            self.count_restart(Trigger::Template, now);
            for task in self.tasks.iter_mut().filter(|task| task.is_outdated()) {
                task.note("Outdated", "its templates or its environment have changed".into(), now);
                task.restart(StopCause::Restart, now);
            }
        }
    }

    /// A check that still fails asks again after each test, so one that is turned down needs no record.
    pub(super) fn restart_for_check(&mut self, task: &str, why: String, now: Time) {
        if self.held_back_until(now).is_none()
            && let Some(task) = self.named(task).filter(|task| task.steady_run().is_some())
        {
            task.fail("CheckFailed", why, now, now);
            self.count_restart(Trigger::Check, now);
        }
    }

    /// A template's script is not run again, so the back-off puts off the signal and not the decision.
    pub(super) fn restart_for_script(&mut self, task: &str, kind: &str, why: &str, world: World<'_>) {
        let (now, from) = (world.now, self.held_back_until(world.now).unwrap_or(world.now));
        self.count_restart(Trigger::Template, from);
        let Some(task) = self.named(task) else { return };
        if world.shortage.is_some_and(|it| it.resource.fails_checks()) {
            // The agent had no means to run the script, which must not cost the task an attempt.
            task.note(kind, why.into(), now);
            task.restart(StopCause::Restart, from);
        } else {
            task.fail(kind, why.into(), now, from);
        }
    }

    /// The reason and the message that take the place of the usual ones, while the loop goes on.
    pub(super) fn loop_warning(&self, usual: &str, detail: &str, spec: &AllocationSpec) -> Option<(String, String)> {
        let streak = self.streak.filter(|streak| streak.restarts >= FREE_RESTARTS && self.ending.is_none())?;
        let is_asked_again = match streak.trigger {
            Trigger::Template => self.has_outdated_task(),
            Trigger::Check => usual == reason::CHECK_FAILING || streak.holds_refresh,
        };
        let has_settled = if spec.job_type.is_finite() { self.is_steady(spec) } else { self.healthy == Some(true) };
        let goes_on = is_asked_again || (streak.restarts > FREE_RESTARTS && !has_settled);
        (goes_on && ["", reason::RESTARTING, reason::CHECK_FAILING].contains(&usual)).then(|| {
            let cause = match streak.trigger {
                Trigger::Template => "changed templates or variables",
                Trigger::Check => "a failing check",
            };
            let (times, next) = (streak.restarts, streak.next_allowed());
            let detail = if detail.is_empty() { String::new() } else { format!("; {detail}") };
            let message = format!("restarted {times} times in a row for {cause}, and not again before {next}{detail}");
            (reason::RESTART_LOOP.into(), message)
        })
    }
}
