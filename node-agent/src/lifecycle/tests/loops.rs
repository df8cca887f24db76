//! Restarts that Drover causes, and what is shown of them.

use super::*;

#[test]
fn an_outdated_task_restarts_when_it_is_given_its_turn_and_is_not_healthy_meanwhile() {
    let mut story = lone(JobType::Service, json!({}), json!({}));
    let supplied = |revision: &str| Input::Supplied { task: "main".into(), revision: revision.into() };
    let state = |story: &mut Story| {
        let status = story.machine.status(&story.spec);
        (story.runs(), status.outdated, status.healthy)
    };
    story.step(Input::Launching { task: "main".into(), run: 1, revision: "a".into() }).step(supplied("a"));
    assert_eq!(state(story.start("main").wait("1m").step(supplied("b"))), ("main".into(), true, Some(true)));
    assert_eq!(state(story.step(supplied("a"))), ("main".into(), false, Some(true)));
    story.step(supplied("c")).spec.refreshes = 1;
    assert_eq!(state(story.step(Input::Tick)), ("main!".into(), false, None));
    story.exit("main", 0).step(Input::Launching { task: "main".into(), run: 2, revision: "c".into() });
    assert_eq!(state(story.start("main").wait("5s")), ("main".into(), false, Some(true)));
}

#[test]
fn a_change_during_a_start_is_not_undone_by_changing_back() {
    let supplied = |revision: &str| Input::Supplied { task: "main".into(), revision: revision.into() };
    let launching = Input::Launching { task: "main".into(), run: 1, revision: "a".into() };
    let started =
        Input::Progress { task: "main".into(), run: 1, progress: Progress::Started { pid: 1, at: Time::default() } };
    for position in 0..3 {
        let mut story = lone(JobType::Service, json!({"update": {"minHealthyTime": "30s"}}), json!({}));
        let mut inputs = vec![launching.clone(), started.clone()];
        inputs.insert(position, supplied("b"));
        inputs.into_iter().fold(story.step(supplied("a")), Story::step);
        assert!(story.wait("1m").step(supplied("a")).status().outdated, "{position}");
    }
}

impl Story {
    /// For how many seconds the restart that `ask` asks for is put off. The task then runs anew.
    fn delay_of(&mut self, ask: impl Fn(&mut Story) -> &mut Story) -> u64 {
        let began = self.now;
        while ask(self).step(Input::Parted).runs() == "main" {
            assert_eq!(self.status().reason, reason::RESTART_LOOP);
            self.wait("1s");
        }
        let delay = self.now.since(began).as_millis() / 1000;
        self.exit("main", 0).start("main");
        delay
    }
}

#[test]
fn a_loop_of_restarts_backs_off_and_says_so_whatever_drives_it() {
    type Cause = fn(&mut Story) -> &mut Story;
    let causes: [Cause; 3] = [
        |story| story.change("main"),
        Story::trip_check,
        |story| if story.machine.tasks[0].stopping().is_none() { story.fail_script() } else { story },
    ];
    for cause in causes {
        let mut story = checked(json!({}));
        story.spec.group.restart = serde_json::from_value(json!({"attempts": 1000, "delay": "0s"})).unwrap();
        let delays = [(); 11].map(|()| story.delay_of(cause));
        assert_eq!(delays, [0, 0, 0, 2, 4, 8, 16, 32, 64, 120, 120]);
        story.find(Verdict::Steady);
        assert_eq!(story.wait("15m").summary(), "Running");
        assert_eq!([(); 3].map(|()| story.delay_of(cause)), [0; 3], "a calm spell ends the loop");
    }
}

#[test]
fn a_task_that_backs_off_asks_for_no_turn_and_a_stop_does_not_wait_for_it() {
    let mut story = lone(JobType::Service, json!({}), json!({}));
    for _ in 0..3 {
        story.start("main").change("main").exit("main", 0);
    }
    let held = story.start("main").change("main").status();
    assert_eq!((held.outdated, held.restart_after), (true, Some(story.now + Duration::seconds(2))));
    assert!(held.message.starts_with("restarted 3 times in a row for changed templates"), "{held:?}");
    assert_eq!(story.fail_script().stop().runs(), "main!");
}

#[test]
fn changes_that_are_far_apart_are_no_loop() {
    let mut story = lone(JobType::Service, json!({}), json!({}));
    story.start("main");
    assert_eq!([(); 20].map(|()| story.wait("61s").delay_of(|story| story.change("main"))), [0; 20]);
}

#[test]
fn a_crash_is_still_shown_after_any_number_of_other_events() {
    let mut story = lone(JobType::Service, json!({}), json!({}));
    story.start("main").exit("main", 3);
    for number in 0..20 {
        let (kind, message) = ("TemplateFailed".into(), number.to_string());
        story.step(Input::Noted { task: "main".into(), kind, message, fails: None });
    }
    let status = story.status();
    assert_eq!(status.message, "task main: exited with code 3");
    assert_eq!((status.tasks[0].events.len(), &*status.tasks[0].events[0].kind), (10, "Exited"));
}
