mod endings;
mod loops;
mod recovery;
mod shortages;

use std::collections::{BTreeMap, BTreeSet};

use drover_schemas::{AllocationPhase, AllocationStatus, Group, Hook, JobType};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;
use crate::driver::{Exit, ExitStatus};

struct Story {
    spec: AllocationSpec,
    machine: Machine,
    now: Time,
    boot: String,
    shortage: Option<Shortage>,
}

/// Each task is a name and the fields that it has besides.
fn story(job_type: JobType, mut group: Value, tasks: &[(&str, Value)]) -> Story {
    let task = |(name, fields): &(&str, Value)| {
        let mut task = fields.clone();
        (task["name"], task["driver"], task["config"]) = (json!(name), json!("raw_exec"), json!({"command": "run"}));
        task
    };
    (group["name"], group["tasks"]) = (json!("g"), tasks.iter().map(task).collect());
    let spec = AllocationSpec {
        job_type,
        group: serde_json::from_value::<Group>(group).unwrap(),
        ..AllocationSpec::default()
    };
    let (now, boot) = (Time::default(), "boot".to_owned());
    Story {
        machine: Machine::new(World { spec: &spec, boot: &boot, now, shortage: None }),
        spec,
        now,
        boot,
        shortage: None,
    }
}

fn lone(job_type: JobType, group: Value, task: Value) -> Story {
    let mut story = story(job_type, group, &[("main", task)]);
    story.begin();
    story
}

fn last_run(number: u32, is_of_this_boot: bool) -> LastRun {
    LastRun { number, boot: if is_of_this_boot { Boot::This } else { Boot::Earlier }, revision: None }
}

fn hook(hook: &str, sidecar: bool) -> Value {
    json!({"lifecycle": {"hook": hook, "sidecar": sidecar}})
}

impl Story {
    fn step(&mut self, input: Input) -> &mut Self {
        self.machine
            .step(input, World { spec: &self.spec, boot: &self.boot, now: self.now, shortage: self.shortage.as_ref() });
        self
    }

    fn begin(&mut self) -> &mut Self {
        self.step(Input::Acknowledged).step(Input::Prepared(Ok(())))
    }

    fn next_wake(&self) -> Option<Time> {
        self.machine.next_wake(World {
            spec: &self.spec,
            boot: &self.boot,
            now: self.now,
            shortage: self.shortage.as_ref(),
        })
    }

    /// Ticks only when the machine has asked to be woken.
    fn wait(&mut self, span: &str) -> &mut Self {
        let end = self.now + span.parse().unwrap();
        while let Some(wake) = self.next_wake().filter(|wake| *wake <= end) {
            self.now = wake;
            self.step(Input::Tick);
        }
        self.now = end;
        self
    }

    fn run_of(&self, task: &str) -> (u32, Order) {
        self.machine.runs(&self.spec).find(|run| run.task.name == task).map(|run| (run.number, run.order)).unwrap()
    }

    fn progress(&mut self, task: &str, progress: Progress) -> &mut Self {
        self.step(Input::Progress { task: task.into(), run: self.run_of(task).0, progress })
    }

    fn start(&mut self, task: &str) -> &mut Self {
        self.progress(task, Progress::Started { pid: 7, at: self.now })
    }

    fn end(&mut self, task: &str, outcome: Outcome) -> &mut Self {
        self.step(Input::Ended { task: task.into(), run: self.run_of(task).0, outcome })
    }

    fn exited(&self, task: &str, code: i32) -> Outcome {
        Outcome::Exited(Exit {
            status: ExitStatus::Code(code),
            stopped: self.run_of(task).1 != Order::Run,
            at: self.now,
            out_of_memory: false,
        })
    }

    fn exit(&mut self, task: &str, code: i32) -> &mut Self {
        self.end(task, self.exited(task, code))
    }

    fn stop(&mut self) -> &mut Self {
        self.step(Input::Stop("told".into()))
    }

    /// The runs that should exist. One that is told to stop has a `!`.
    fn runs(&self) -> String {
        let show = |run: WantedRun<'_>| format!("{}{}", run.task.name, if run.order == Order::Run { "" } else { "!" });
        self.machine.runs(&self.spec).map(show).collect::<Vec<_>>().join(" ")
    }

    fn status(&self) -> AllocationStatus {
        self.machine.status(&self.spec)
    }

    fn summary(&self) -> String {
        let status = self.status();
        format!("{:?} {}", status.phase, status.reason).trim().into()
    }
}

#[test]
fn nothing_is_prepared_or_launched_before_the_acknowledgement_is_stored() {
    let mut story = story(JobType::Batch, json!({}), &[("main", json!({}))]);
    assert!(!story.step(Input::Tick).machine.needs_preparing());
    assert!(story.step(Input::Acknowledged).machine.needs_preparing() && story.runs().is_empty());
    assert_eq!(story.step(Input::Prepared(Ok(()))).runs(), "main");
}

#[test]
fn hooks_run_in_their_turn_and_sidecars_stop_last() {
    let tasks = [
        ("init", hook("prestart", false)),
        ("side", hook("prestart", true)),
        ("main", json!({})),
        ("after", hook("poststart", false)),
        ("clean", hook("poststop", false)),
    ];
    let mut story = story(JobType::Service, json!({}), &tasks);
    assert_eq!(story.begin().start("init").start("side").runs(), "init side");
    assert_eq!(story.summary(), "Pending Prestart");
    assert_eq!(story.exit("init", 0).runs(), "side main");
    assert_eq!(story.start("main").runs(), "side main after");
    assert_eq!(story.exit("after", 0).stop().runs(), "side main!");
    assert_eq!(story.exit("main", 0).runs(), "side!");
    assert_eq!(story.exit("side", 0).runs(), "clean");
    assert_eq!(story.exit("clean", 0).summary(), "Complete Stopped");
}

#[test]
fn the_end_of_a_leader_ends_the_others_and_is_the_allocations_success() {
    let mut story = story(JobType::Batch, json!({}), &[("lead", json!({"leader": true})), ("other", json!({}))]);
    assert_eq!(story.begin().start("lead").start("other").exit("lead", 0).runs(), "other!");
    assert!(story.exit("other", 1).status().succeeded);
}

#[test]
fn a_failing_poststop_task_does_not_make_finished_work_run_again() {
    let mut story = story(
        JobType::Batch,
        json!({"restart": {"attempts": 0}}),
        &[("main", json!({})), ("clean", hook("poststop", false))],
    );
    assert!(story.begin().exit("main", 0).status().succeeded);
    assert_eq!((story.exit("clean", 1).summary(), story.status().succeeded), ("Complete".into(), true));
}

#[test]
fn restarts_back_off_run_out_and_are_counted_afresh_after_the_interval() {
    let mut story = lone(JobType::Service, json!({}), json!({}));
    for then in ["30m", "1m"] {
        for almost in ["999ms", "1999ms"] {
            assert_eq!(story.start("main").exit("main", 0).wait(almost).summary(), "Pending Restarting");
            assert_eq!(story.wait("1ms").runs(), "main");
        }
        story.start("main").wait(then);
    }
    assert_eq!(story.exit("main", 1).summary(), "Failed TaskFailed");
    assert_eq!(story.status().tasks[0].events.len(), 10);
}

#[test]
fn a_hung_step_is_named_and_fails_at_the_deadline() {
    let mut story = lone(JobType::Service, json!({"startDeadline": "1m"}), json!({}));
    story.progress("main", Progress::Step(SetupStep::new("Slow", "a slow step"))).wait("59s");
    assert_eq!(
        (story.summary(), story.status().deadline),
        ("Pending Slow".into(), Some(story.now + Duration::seconds(1)))
    );
    assert_eq!(story.wait("1s").end("main", Outcome::cancelled()).summary(), "Failed StartDeadline");
    assert_eq!(story.status().message, "not running within 1m: task main: a slow step");
}

#[test]
fn a_tasks_own_policy_can_wait_for_the_next_interval_in_place_of_failing() {
    let own = json!({"restart": {"attempts": 1, "interval": "1m", "mode": "delay"}});
    let mut story = lone(JobType::Service, json!({"restart": {"attempts": 0}}), own);
    for _ in 0..2 {
        assert_eq!(story.start("main").exit("main", 1).wait("1s").runs(), "main");
        assert_eq!(story.start("main").exit("main", 1).wait("58s").summary(), "Pending Restarting");
        assert_eq!(story.wait("1s").runs(), "main");
    }
}

#[test]
fn a_run_past_its_timeout_is_stopped_and_has_failed_whatever_its_exit_code() {
    let mut story = lone(JobType::Batch, json!({"restart": {"attempts": 0}}), json!({"timeout": "10s"}));
    assert_eq!(story.start("main").wait("9s").runs(), "main");
    assert_eq!(story.wait("1s").exit("main", 0).status().message, "task main: ran past its timeout of 10s");
}

#[test]
fn a_shutdown_delay_runs_from_the_first_request() {
    let mut story = lone(JobType::Service, json!({}), json!({"shutdownDelay": "10s"}));
    assert_eq!(story.start("main").stop().wait("9s").stop().runs(), "main");
    assert_eq!(story.wait("1s").runs(), "main!");
}

#[test]
fn a_task_that_finishes_by_itself_as_it_is_told_to_stop_has_succeeded() {
    let mut story = lone(JobType::Batch, json!({}), json!({}));
    let finished = story.start("main").exited("main", 0);
    assert!(story.stop().end("main", finished).status().succeeded);
}

#[test]
fn an_unknown_outcome_restarts_only_a_service_that_allows_it() {
    for (job_type, replace, expected) in [
        (JobType::Service, true, "Pending Restarting"),
        (JobType::Service, false, "Failed OutcomeUnknown"),
        (JobType::Batch, true, "Failed OutcomeUnknown"),
    ] {
        let mut story = lone(job_type, json!({"disconnect": {"replace": replace}}), json!({}));
        assert_eq!(story.start("main").end("main", Outcome::Unknown("a reboot".into())).summary(), expected);
    }
}

#[test]
fn health_needs_an_unbroken_run_before_its_deadline() {
    let mut story = lone(JobType::Service, json!({"update": {"healthyDeadline": "8s"}}), json!({}));
    assert_eq!(
        story.start("main").wait("4s").exit("main", 1).wait("1s").start("main").wait("2s").status().healthy,
        None
    );
    assert_eq!(story.wait("1s").status().healthy, Some(false));
    assert_eq!(story.wait("2s").status().healthy, Some(true));
    assert_eq!(story.exit("main", 1).status().healthy, None);
}

/// A node under the machine: it keeps what drivers keep, and follows their contract.
#[derive(Default)]
struct Node {
    /// The runs that have left files, with their outcome once they have one.
    runs: BTreeMap<(String, u32), Option<Outcome>>,
    ever_launched: BTreeSet<(String, u32)>,
    /// Each task with the boot in which it has succeeded, if it is to run again in another.
    succeeded: BTreeSet<(String, Option<String>)>,
    this_boot: BTreeSet<(String, u32)>,
}

impl Node {
    /// One move of one wanted run. `code` is its exit code if this move is its end.
    fn advance(&mut self, story: &mut Story, choice: usize, code: i32) {
        let wanted: Vec<_> = story.machine.runs(&story.spec).collect();
        let Some(run) = wanted.get(choice % wanted.len().max(1)) else { return };
        let (task, is_finite) = (run.task.name.clone(), run.task.is_finite(story.spec.job_type));
        let key = (task.clone(), run.number);
        let is_per_boot = !story.spec.job_type.is_finite() && run.task.hook() != Some(Hook::Poststop);
        let success = (task.clone(), is_per_boot.then(|| story.boot.clone()));
        let is_announced = story.status().tasks.iter().any(|it| it.name == task && it.pid.is_some());
        match self.runs.get(&key).cloned() {
            Some(Some(outcome)) => _ = story.end(&task, outcome),
            Some(None) if !is_announced => _ = story.start(&task),
            Some(None) => {
                if is_finite && code == 0 && run.order == Order::Run {
                    self.succeeded.insert(success);
                }
                self.runs.insert(key, Some(story.exited(&task, code)));
            }
            None if run.launch_in != Some(&story.boot) => _ = story.end(&task, Outcome::Unknown("no files".into())),
            None if run.order != Order::Run => _ = story.end(&task, Outcome::cancelled()),
            None => {
                assert!(!self.succeeded.contains(&success), "{task} is launched after its success");
                assert!(self.ever_launched.insert(key.clone()), "{key:?} is launched twice");
                assert!(
                    self.runs.iter().all(|((other, _), end)| *other != task || end.is_some()),
                    "{task} runs twice at once"
                );
                self.this_boot.insert(key.clone());
                self.runs.insert(key, None);
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn with_a_crash_between_any_two_steps_nothing_runs_twice_or_waits_in_silence(
        is_batch: bool,
        roles in prop::collection::vec(0..7usize, 0..4),
        moves in prop::collection::vec((0..24u8, 0..8usize), 0..70),
    ) {
        let kinds = [
            json!({}), json!({"leader": true}), hook("prestart", false), hook("prestart", true),
            hook("poststart", false), hook("poststart", true), hook("poststop", false),
        ];
        let tasks: Vec<_> = ["main", "a", "b", "c"].into_iter().zip([0].iter().chain(&roles).map(|role| kinds[*role].clone())).collect();
        let mut story = story(if is_batch { JobType::Batch } else { JobType::Service }, json!({}), &tasks);
        let (mut node, mut saved) = (Node::default(), json!(story.begin().machine));
        let mut reported = story.status();
        for (what, choice) in moves {
            match what {
                0 => _ = story.stop(),
                8 => story.spec.restart_requests += 1,
                1 | 2 => _ = story.wait(["1s", "3s", "6m"][choice % 3]),
                // The agent dies, and what it has not saved dies with it.
                3..=5 => story.machine = serde_json::from_value(saved.clone()).unwrap(),
                // The node restarts. Files that were not synced are lost.
                6 => {
                    story.machine = serde_json::from_value(saved.clone()).unwrap();
                    story.boot += "+";
                    node.runs.retain(|_, outcome| outcome.is_some());
                    node.this_boot.clear();
                }
                // The record is lost.
                7 => {
                    let describe = |run: &(String, u32)| {
                        (run.0.clone(), last_run(run.1, node.this_boot.contains(run)))
                    };
                    let latest: BTreeMap<String, LastRun> = node.runs.keys().map(describe).collect();
                    // Only what may run again can do so under a number that nobody remembers.
                    let may_repeat = |name: &str| {
                        let hook = story.spec.group.tasks.iter().find(|it| it.name == name).unwrap().lifecycle;
                        hook.map_or(!is_batch, |it| it.sidecar || it.hook == Hook::Prestart || (it.hook == Hook::Poststart && !is_batch))
                    };
                    node.ever_launched.retain(|run| node.runs.contains_key(run) || !may_repeat(&run.0));
                    let world = World { spec: &story.spec, boot: &story.boot, now: story.now, shortage: None };
                    story.machine = Machine::recovered(world, &reported, Some(&latest));
                    saved = json!(story.begin().machine);
                }
                _ => {
                    (saved, reported) = (json!(story.machine), story.status());
                    node.advance(&mut story, choice, (what % 3 == 0).into());
                }
            }
            let status = story.step(Input::Tick).status();
            if status.phase == AllocationPhase::Pending {
                prop_assert!(!status.reason.is_empty() && status.deadline.is_some(), "{status:?}");
            }
        }
        for _ in 0..40 {
            node.advance(story.stop(), 0, 0);
            story.wait("3s");
        }
        prop_assert!(story.status().phase.is_final(), "{:?}", story.status());
        prop_assert!(node.runs.values().all(Option::is_some), "a process outlives its allocation");
    }
}

fn checked(update: Value) -> Story {
    let services = json!([{"name": "s", "checks": [{"name": "c", "type": "script", "command": "test"}]}]);
    let mut story = lone(JobType::Service, json!({"services": services, "update": update}), json!({}));
    story.start("main");
    story
}

impl Story {
    fn finding(&self, verdict: Verdict) -> Input {
        Input::Checked(Finding { epoch: self.machine.check_epoch().unwrap().clone(), check: "s/c".into(), verdict })
    }

    fn find(&mut self, verdict: Verdict) -> Option<bool> {
        self.step(self.finding(verdict)).status().healthy
    }
}

#[test]
fn one_passing_test_is_not_health_and_one_failing_test_ends_it() {
    let mut story = checked(json!({}));
    story.find(Verdict::Passing);
    assert_eq!(story.wait("1m").status().healthy, None);
    assert_eq!([Verdict::Steady, Verdict::Passing].map(|verdict| story.find(verdict)), [Some(true); 2]);
    assert_eq!(story.find(Verdict::Failing { message: "no".into(), restarts: None }), None);
    assert_eq!((story.status().message, story.find(Verdict::Passing)), ("check s/c: no".into(), None));
}

#[test]
fn new_checks_start_afresh_with_their_own_deadline_and_take_no_finding_of_the_old() {
    let mut story = checked(json!({"healthyDeadline": "1m"}));
    assert_eq!(story.wait("10s").find(Verdict::Steady), Some(true));
    let stale = story.wait("1h").finding(Verdict::Steady);
    story.spec.group.services[0].checks[0].command = Some("other".into());
    assert_eq!(story.step(stale).wait("59s").status().healthy, None);
    assert_eq!((story.wait("1s").status().healthy, story.runs()), (Some(false), "main".into()));
    story.spec.group.update.healthy_deadline = Some(Duration::minutes(9));
    assert_eq!(story.step(Input::Tick).status().healthy, None);
    assert_eq!(story.wait("9m").status().missed_deadline, Some(Duration::minutes(9)));
}

#[test]
fn work_that_is_stopped_for_being_cut_off_runs_again_only_if_its_group_allows() {
    for (replace, expected) in [(true, reason::STOPPED), (false, reason::OUTCOME_UNKNOWN)] {
        let mut story = lone(JobType::Batch, json!({"disconnect": {"replace": replace}}), json!({}));
        assert_eq!(story.start("main").step(Input::CutOff).exit("main", 143).status().reason, expected);
    }
}
