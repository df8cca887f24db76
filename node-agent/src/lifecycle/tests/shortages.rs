//! A node that has run out of something.

use super::*;

fn starved(job_type: JobType) -> Story {
    let mut story = lone(job_type, json!({"restart": {"attempts": 0}}), json!({}));
    story.shortage = Some(Shortage::new(Resource::Descriptors, "a limit"));
    story
}

fn failure() -> Outcome {
    Outcome::NotStarted("too many open files".into())
}

#[test]
fn a_launch_that_fails_for_want_of_means_is_tried_again_at_no_cost() {
    let mut story = starved(JobType::Batch);
    for _ in 0..5 {
        assert_eq!(story.end("main", failure()).summary(), "Pending NodeExhausted");
        assert_eq!(story.wait("2s").runs(), "main");
    }
    story.shortage = None;
    let status = story.start("main").wait("1h").status();
    assert_eq!((status.phase, status.tasks[0].restarts), (AllocationPhase::Running, 0));
    assert_eq!(story.exit("main", 1).summary(), "Failed TaskFailed");
}

#[test]
fn work_that_cannot_start_is_given_back_as_no_fault_of_its_own() {
    let mut waiting = starved(JobType::Batch);
    waiting.progress("main", Progress::Step(SetupStep::new(reason::NODE_EXHAUSTED, "")));
    assert_eq!(waiting.wait("14s").runs(), "main");
    assert_eq!(waiting.wait("1s").end("main", Outcome::cancelled()).summary(), "Failed NodeExhausted");

    let mut late = starved(JobType::Service);
    assert_eq!(late.wait("1h").end("main", Outcome::cancelled()).summary(), "Failed NodeExhausted");

    let mut unprepared = story(JobType::Batch, json!({}), &[("main", json!({}))]);
    unprepared.shortage = late.shortage;
    unprepared.step(Input::Acknowledged).step(Input::Prepared(Err(Failure::new("SetupFailed", "no room"))));
    assert_eq!(unprepared.summary(), "Failed NodeExhausted");
}

#[test]
fn a_check_that_the_agent_cannot_run_restarts_nothing() {
    let mut story = checked(json!({}));
    story.shortage = starved(JobType::Service).shortage;
    assert_eq!(story.trip_check().wait("1m").runs(), "main");
    story.shortage = None;
    assert_eq!(story.trip_check().wait("1m").runs(), "main!");
}
