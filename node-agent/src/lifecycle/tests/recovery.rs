//! Going on after an agent's absence, a boot, or the loss of a record.

use super::*;

#[test]
fn a_task_that_started_while_the_agent_was_away_is_not_late() {
    let mut story = lone(JobType::Batch, json!({"startDeadline": "30s"}), json!({}));
    story.now = story.now + Duration::minutes(1);
    story.machine.excuse(story.now + Duration::seconds(10));
    assert_eq!(story.step(Input::Tick).start("main").wait("1h").runs(), "main");
}

#[test]
fn a_service_that_has_lost_all_its_files_gets_new_folders_before_it_runs_again() {
    let mut story = story(JobType::Service, json!({}), &[("main", json!({}))]);
    story.machine = Machine::recovered(
        World { spec: &story.spec, boot: "", now: story.now, shortage: None },
        &AllocationStatus::default(),
        None,
    );
    assert_eq!(story.end("main", Outcome::Unknown("no files".into())).wait("1s").runs(), "");
    assert!(story.machine.needs_preparing());
    assert_eq!(story.step(Input::Prepared(Ok(()))).runs(), "main");
}

#[test]
fn batch_work_without_a_record_is_not_launched_because_it_has_left_no_files() {
    let mut story = lone(JobType::Batch, json!({"disconnect": {"replace": false}}), json!({}));
    let world = World { spec: &story.spec, boot: "", now: story.now, shortage: None };
    story.machine = Machine::recovered(world, &AllocationStatus::default(), Some(&BTreeMap::new()));
    story.step(Input::Prepared(Ok(())));
    assert!(story.machine.runs(&story.spec).all(|run| run.launch_in.is_none()));
    assert_eq!(story.end("main", Outcome::Unknown("no files".into())).status().reason, reason::OUTCOME_UNKNOWN);
}

#[test]
fn a_restart_that_was_due_is_not_lost_with_the_record() {
    for (given, is_outdated) in [(Some("old"), true), (Some("new"), false), (None, true)] {
        let templates = json!({"templates": [{"data": "", "destination": "local/a"}]});
        let mut story = story(JobType::Service, json!({}), &[("main", templates)]);
        let run = LastRun { revision: given.map(String::from), ..last_run(1, true) };
        let world = World { spec: &story.spec, boot: &story.boot, now: story.now, shortage: None };
        story.machine = Machine::recovered(world, &AllocationStatus::default(), Some(&[("main".into(), run)].into()));
        story.start("main").step(Input::Supplied { task: "main".into(), revision: "new".into() });
        assert_eq!(story.machine.tasks[0].is_outdated(), is_outdated, "{given:?}");
    }
}

fn hooked(job_type: JobType) -> Story {
    let tasks = [
        ("init", hook("prestart", false)),
        ("proxy", hook("prestart", true)),
        ("main", json!({})),
        ("after", hook("poststart", false)),
        ("clean", hook("poststop", false)),
    ];
    let mut story = story(job_type, json!({"restart": {"attempts": 0}}), &tasks);
    story.begin().start("init").start("proxy");
    story
}

#[test]
fn hooks_that_a_boot_has_made_due_are_not_lost_with_the_record() {
    let mut story = hooked(JobType::Service);
    let reported = story.exit("init", 0).start("main").exit("after", 0).status();
    for (of_this_boot, expected) in [
        (&["proxy"][..], [false, false]),
        (&["proxy", "init", "main"], [true, false]),
        (&["proxy", "init", "main", "after"], [true, true]),
    ] {
        let runs = ["init", "proxy", "main", "after"].map(|it| (it.into(), last_run(1, of_this_boot.contains(&it))));
        let world = World { spec: &story.spec, boot: &story.boot, now: story.now, shortage: None };
        let mut machine = Machine::recovered(world, &reported, Some(&runs.into()));
        assert_eq!(["init", "after"].map(|it| machine.named(it).unwrap().is_over()), expected, "{of_this_boot:?}");
    }
}

fn cut_short() -> Outcome {
    Outcome::Unknown("the node restarted while it ran".into())
}

impl Story {
    /// Each of `traced` has left the files of its first run, in this boot or an earlier one.
    fn lose_record(&mut self, reported: &AllocationStatus, traced: &[&str], is_of_this_boot: bool) -> &mut Self {
        let runs = traced.iter().map(|task| (task.to_string(), last_run(1, is_of_this_boot))).collect();
        let world = World { spec: &self.spec, boot: &self.boot, now: self.now, shortage: None };
        self.machine = Machine::recovered(world, reported, Some(&runs));
        self.step(Input::Tick)
    }

    /// The runs that may be launched, and not only adopted.
    fn launches(&self) -> Vec<&str> {
        let runs = self.machine.runs(&self.spec);
        runs.filter(|run| run.launch_in == Some(&self.boot)).map(|run| &*run.task.name).collect()
    }
}

#[test]
fn after_a_boot_a_service_starts_as_it_did_at_first_and_at_no_cost() {
    for (first, second) in [("main", "proxy"), ("proxy", "main")] {
        let mut story = hooked(JobType::Service);
        story.exit("init", 0).start("main").exit("after", 0).wait("1h").boot = "next".into();
        assert_eq!(story.step(Input::Tick).runs(), "proxy main", "nothing is disturbed that may still run");
        assert!(story.end(first, cut_short()).launches().is_empty());
        assert_eq!(story.end(second, cut_short()).start("proxy").start("init").runs(), "init proxy");
        assert_eq!(story.status().deadline, Some(story.now + story.spec.group.start_deadline()));
        assert_eq!(story.exit("init", 0).runs(), "proxy main");
        assert_eq!(story.start("main").runs(), "proxy main after");
        assert_eq!(story.exit("after", 0).wait("1h").summary(), "Running");
    }
}

#[test]
fn after_a_boot_a_batch_job_repeats_no_hook_and_waits_for_its_sidecar() {
    let mut story = hooked(JobType::Batch);
    story.spec.group.restart.attempts = Some(1);
    story.exit("init", 0).start("main").exit("after", 0).exit("main", 1).boot = "next".into();
    assert_eq!(story.wait("1s").end("proxy", cut_short()).launches(), ["proxy"]);
    assert_eq!(story.start("proxy").start("main").runs(), "proxy main");
}

#[test]
fn a_main_task_that_a_power_cut_has_left_no_trace_of_is_not_launched_again() {
    for (is_of_this_boot, launches) in [(true, 1), (false, 0)] {
        let mut story = hooked(JobType::Batch);
        let reported = story.status();
        story.lose_record(&reported, &["init", "proxy"], is_of_this_boot).start("proxy").exit("init", 0);
        assert_eq!((story.runs().contains("main"), story.launches().len()), (true, launches));
    }
}

#[test]
fn a_poststop_task_that_a_power_cut_has_left_no_trace_of_is_not_launched_again() {
    for (is_of_this_boot, launches) in [(true, 1), (false, 0)] {
        let mut story = story(JobType::Service, json!({}), &[("main", json!({})), ("clean", hook("poststop", false))]);
        let reported = story.begin().start("main").status();
        story.lose_record(&reported, &["main"], is_of_this_boot).stop().exit("main", 0);
        assert_eq!((story.runs(), story.launches().len()), ("clean".into(), launches));
    }
}

#[test]
fn a_retry_that_may_have_been_made_before_a_power_cut_is_not_made_again() {
    let mut story = lone(JobType::Batch, json!({}), json!({}));
    let reported = story.start("main").status();
    assert_eq!(story.lose_record(&reported, &["main"], false).exit("main", 1).wait("1s").runs(), "main");
    assert!(story.launches().is_empty());
}

#[test]
fn nothing_starts_again_after_its_poststop_task() {
    let mut story = story(JobType::Service, json!({}), &[("main", json!({})), ("clean", hook("poststop", false))]);
    let reported = story.begin().start("main").status();
    story.lose_record(&reported, &["main", "clean"], true).exit("main", 1).exit("clean", 0);
    assert_eq!(story.wait("1m").summary(), "Failed OutcomeUnknown");
}

#[test]
fn tasks_that_have_yet_to_be_adopted_stop_in_their_order() {
    let mut story = hooked(JobType::Service);
    let reported = story.exit("init", 0).start("main").exit("after", 0).status();
    assert_eq!(story.lose_record(&reported, &["proxy", "main"], true).stop().runs(), "proxy main!");
}
