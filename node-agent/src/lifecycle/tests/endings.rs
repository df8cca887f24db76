//! Every way of ending a task takes one path.

use super::*;

/// A proxy, and a leader with a `shutdownDelay` of 4 s that has a sibling.
fn proxied(job_type: JobType, group: Value, mut main: Value) -> Story {
    (main["shutdownDelay"], main["leader"]) = (json!("4s"), json!(true));
    let mut story = story(job_type, group, &[("proxy", hook("prestart", true)), ("main", main), ("other", json!({}))]);
    story.begin().start("proxy").start("main").start("other");
    story
}

impl Story {
    pub(super) fn ask_to_restart(&mut self) -> &mut Self {
        self.spec.restart_requests += 1;
        self.step(Input::Tick)
    }

    /// What it reads has changed since its launch, and it is given its turn.
    pub(super) fn change(&mut self, task: &str) -> &mut Self {
        let run = self.run_of(task).0;
        self.step(Input::Launching { task: task.into(), run, revision: run.to_string() });
        self.step(Input::Supplied { task: task.into(), revision: (run + 1).to_string() });
        self.spec.refreshes = self.status().refreshes + 1;
        self.step(Input::Tick)
    }

    pub(super) fn trip_check(&mut self) -> &mut Self {
        self.find(Verdict::Failing { message: "no".into(), restarts: Some("main".into()) });
        self
    }

    pub(super) fn fail_script(&mut self) -> &mut Self {
        let fails = Some(self.run_of("main").0);
        self.step(Input::Noted { task: "main".into(), kind: "ScriptFailed".into(), message: "no".into(), fails })
    }
}

#[test]
fn a_task_has_its_shutdown_delay_and_its_sidecar_whatever_ends_it() {
    type Cause = fn(&mut Story) -> &mut Story;
    let causes: [(&str, Cause); 8] = [
        ("a stop", Story::stop),
        ("a command", Story::ask_to_restart),
        ("a template", |story| story.change("proxy").change("main")),
        ("a check", Story::trip_check),
        ("a script", Story::fail_script),
        ("a sibling's failure", |story| story.exit("other", 1)),
        ("the loss of its network", |story| story.step(Input::Failed(Failure::new("NetworkLost", "")))),
        ("being cut off", |story| story.step(Input::CutOff)),
    ];
    let services = json!([{"name": "s", "checks": [{"name": "c", "type": "script", "command": "test"}]}]);
    let group = json!({"services": services, "restart": {"attempts": 0}, "disconnect": {"replace": false}});
    for (name, cause) in causes {
        let mut story = proxied(JobType::Service, group.clone(), json!({}));
        story.find(Verdict::Passing);
        cause(story.wait("1m")).step(Input::Parted);
        assert!(story.status().services.is_empty(), "{name}");
        let is_signalled =
            |story: &mut Story| [story.run_of("main").1 != Order::Run, story.run_of("proxy").1 != Order::Run];
        assert_eq!(is_signalled(story.wait("3999ms")), [false, false], "{name}");
        assert_eq!(is_signalled(story.wait("1ms")), [true, false], "{name}");
        assert_eq!(is_signalled(story.wait("1m")), [true, false], "{name}");
    }
}

#[test]
fn a_timeout_and_a_leaders_exit_wait_for_the_shutdown_delay() {
    let mut story = proxied(JobType::Batch, json!({}), json!({"timeout": "10s"}));
    assert_eq!(story.wait("13999ms").runs(), "proxy main other");
    assert_eq!(story.wait("1ms").runs(), "proxy main! other");

    let mut story = proxied(JobType::Batch, json!({}), json!({}));
    story.spec.group.tasks[2].shutdown_delay = Some(Duration::seconds(2));
    assert_eq!(story.exit("main", 0).wait("1999ms").runs(), "proxy other");
    assert_eq!(story.wait("1ms").runs(), "proxy other!");
    assert_eq!(story.exit("other", 0).runs(), "proxy!");
}

#[test]
fn a_restart_stops_and_starts_the_tasks_in_their_order() {
    let tasks = [
        ("proxy", hook("prestart", true)),
        ("main", json!({"leader": true})),
        ("other", json!({})),
        ("logs", hook("poststart", true)),
    ];
    let mut story = story(JobType::Service, json!({"restart": {"attempts": 0}}), &tasks);
    story.begin().start("proxy").start("main").start("other").start("logs").wait("1h");
    assert_eq!(story.ask_to_restart().runs(), "proxy main! other logs");
    assert_eq!(story.exit("main", 0).runs(), "proxy other! logs");
    assert_eq!(story.exit("other", 0).runs(), "proxy! logs!");
    let waiting = story.status();
    assert_eq!(
        (&*waiting.message, waiting.deadline),
        ("waiting for task logs to stop", Some(story.now + Duration::seconds(5)))
    );
    assert_eq!(story.exit("logs", 0).exit("proxy", 0).runs(), "proxy");
    assert_eq!(story.start("proxy").runs(), "proxy main other");
    assert_eq!(story.start("main").start("other").runs(), "proxy main other logs");
}

#[test]
fn a_sidecar_outlasts_the_hooks_that_use_it() {
    let tasks = [("proxy", hook("prestart", true)), ("init", hook("prestart", false)), ("main", json!({}))];
    let mut early = story(JobType::Service, json!({}), &tasks);
    assert_eq!(early.begin().start("proxy").start("init").stop().runs(), "proxy init!");

    let tasks = [("proxy", hook("prestart", true)), ("main", json!({})), ("after", hook("poststart", false))];
    let mut late = story(JobType::Batch, json!({}), &tasks);
    assert_eq!(late.begin().start("proxy").start("main").start("after").exit("main", 0).runs(), "proxy after");
    assert_eq!(late.stop().runs(), "proxy after!", "work that has finished can still be stopped");
    assert_eq!(late.exit("after", 1).runs(), "proxy!");
    assert!(late.exit("proxy", 0).status().succeeded);
}

#[test]
fn a_listed_task_is_signalled_only_once_it_has_left_or_waited_long_enough() {
    let listed = || {
        let mut story = lone(JobType::Service, json!({"services": [{"name": "s"}]}), json!({"shutdownDelay": "2s"}));
        story.start("main");
        story
    };
    let mut story = listed();
    assert_eq!(story.machine.status(&story.spec).services.len(), 1);
    assert_eq!(story.stop().wait("3s").step(Input::Parted).wait("1999ms").runs(), "main");
    assert!(story.machine.status(&story.spec).services.is_empty());
    assert_eq!(story.wait("1ms").runs(), "main!");

    assert_eq!(listed().stop().wait("6999ms").runs(), "main");
    assert_eq!(listed().stop().wait("7s").runs(), "main!");
    assert_eq!(listed().stop().step(Input::Kill).runs(), "main!");
}
