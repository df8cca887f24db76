//! Periodic and parameterized jobs, and jobs that come after others.

use drover_schemas::protocol::Verb;
use drover_schemas::{Dispatch, JobPhase};
use serde_json::{Value, json};

use crate::world::{Fate, World, job, tasks, with, with_spec};

/// The world begins on the hour.
fn every_minute(more: Value) -> World {
    let mut world = World::with_nodes(&["a"]);
    world.apply(with_spec(
        job("cron", "batch", json!({"tasks": tasks("run", "1m")})),
        json!({"periodic": with(json!({"cron": "* * * * *"}), more)}),
    ));
    world.settle();
    world
}

/// The minutes of the runs that exist.
fn runs(world: &mut World) -> Vec<i64> {
    let seconds =
        world.settle().names("Job").into_iter().filter_map(|name| name.strip_prefix("cron-")?.parse::<i64>().ok());
    seconds.map(|seconds| (seconds - 1_893_456_000) / 60).collect()
}

fn finish(world: &mut World) -> &mut World {
    world.settle().live().iter().for_each(|it| _ = world.report(it, json!({"phase": "Complete", "succeeded": true})));
    world.settle()
}

/// Nomad 5410.
#[test]
fn an_instant_is_launched_once_however_the_clock_is_set() {
    let mut world = every_minute(json!({"historyLimit": 0}));
    let start = world.time();
    (0..3).for_each(|_| _ = finish(world.pass("1m")));
    assert_eq!((runs(&mut world), world.created.len()), (vec![], 3));
    world.now.time = start;
    world.change_leader();
    (0..3).for_each(|_| _ = finish(world.pass("1m")));
    assert_eq!(world.created.len(), 3, "those minutes have had their runs");
    assert_eq!(runs(world.pass("1m")), [4]);
    finish(&mut world).now.time = start + "8760h".parse().unwrap();
    assert_eq!(runs(world.pass("1m")), [525_601], "a year at a stroke is one run");
}

/// Nomad 11052.
#[test]
fn a_change_of_leader_at_any_moment_neither_overlaps_runs_nor_repeats_one() {
    for rounds in 0..4 {
        let mut world = every_minute(json!({"prohibitOverlap": true}));
        // The schedule's own record is the write that gets lost.
        world.fate =
            Box::new(
                |write| if write.name == "cron" && write.verb == Verb::SetStatus { Fate::Lost } else { Fate::Made },
            );
        world.pass("1m");
        (0..rounds).for_each(|_| world.round());
        world.change_leader();
        world.round();
        world.pass("1m").change_leader();
        assert_eq!(runs(world.obey_all()), [1]);

        world.delete("Job", "cron-1893456060");
        assert_eq!(runs(&mut world), [1], "it still has a process");
        assert_eq!(runs(world.obey_all()), [1, 2], "it is kept until the schedule is stored");
        world.fate = Box::new(|_| Fate::Made);
        assert_eq!((runs(world.pass("30s")), world.created.len()), (vec![2], 2));
    }
}

/// Kubernetes 42649.
#[test]
fn after_many_missed_instants_the_latest_are_made_up_for_and_the_schedule_goes_on() {
    for (catch_up, expected) in [(3, vec![598, 599, 600, 601]), (0, vec![600, 601])] {
        let mut world = every_minute(json!({"catchUp": catch_up}));
        world.pass("10h").change_leader();
        assert_eq!(runs(world.settle().pass("1m")), expected);
        assert_eq!(world.events("RunSkipped").len(), 1);
    }
}

#[test]
fn a_run_that_is_held_back_starts_when_the_last_has_finished_and_the_history_is_bounded() {
    let mut world = every_minute(json!({"prohibitOverlap": true, "historyLimit": 2}));
    (0..5).for_each(|_| _ = world.pass("1m").converge());
    assert_eq!((runs(&mut world), world.job("cron").status.conditions.0.remove(0).reason), (vec![1], "Overlap".into()));
    assert_eq!(runs(finish(&mut world)), [1, 5]);
    (0..4).for_each(|_| _ = finish(finish(&mut world).pass("1m")));
    assert_eq!(runs(&mut world), [8, 9]);

    world.merge("Job", "cron", json!({"spec": {"stop": true}}));
    world.settle().pass("10m").settle().merge("Job", "cron", json!({"spec": {"stop": false}}));
    assert_eq!(runs(&mut world), [8, 9], "nothing is made up for from while it was stopped");
    world.pass("1m").converge().delete("Job", "cron");
    assert!(world.converge().names("Job").is_empty() && world.allocations().is_empty());
}

#[test]
fn a_finished_run_of_a_periodic_sysbatch_job_does_not_follow_a_new_node() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(with_spec(job("cron", "sysbatch", json!({})), json!({"periodic": {"cron": "@hourly"}})));
    finish(world.settle().pass("1h")).add_node("b", json!({}));
    assert!(world.settle().live().is_empty());
    assert_eq!(world.pass("1h").settle().nodes(), ["a", "b"]);
}

#[test]
fn a_dispatched_job_is_collected_but_its_idempotency_key_holds_for_a_day() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(with_spec(job("task", "batch", json!({})), json!({"parameterized": {}})));
    for key in [None, Some("once".to_owned())] {
        let launched =
            world.job("task").dispatched(&Dispatch { idempotency_key: key, ..Dispatch::default() }, "nonce").unwrap();
        world.merge("Job", launched.metadata.name.as_ref().unwrap(), json!(launched));
    }
    assert_eq!(finish(&mut world).pass("23h").settle().names("Job").len(), 2);
    assert_eq!(world.pass("1h").settle().names("Job"), ["task"]);
}

fn after(name: &str, job_type: &str, others: &[&str]) -> Value {
    with_spec(
        job(name, job_type, json!({"tasks": tasks(name, "100m"), "reschedule": {"attempts": 0}})),
        json!({"after": others}),
    )
}

#[test]
fn a_job_waits_for_others_to_be_complete_or_ready_and_is_repaired_without_them() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(with_spec(job("web", "service", json!({})), json!({"after": ["db", "migrate"]})));
    world.apply(after("migrate", "batch", &["db"]));
    let message = "it waits for job db, which does not exist, and for job migrate to be complete";
    assert_eq!(world.converge().pass("1h").converge().job("web").status.groups[0].message, message);
    world.apply(after("db", "service", &[]));
    assert_eq!((world.settle().picture(), world.obey_all().picture()), ("0db".into(), "0db 0migrate".into()));
    let migration = world.live_of("migrate").remove(0);
    world.report(&migration, json!({"phase": "Complete", "succeeded": true}));
    assert!(world.converge().holds("web", "Ready"));

    world.live().iter().for_each(|it| _ = world.report(it, json!({"phase": "Failed"})));
    assert_eq!(world.settle().pass("5s").converge().picture(), "0run");
    world.merge("Job", "migrate", json!({"spec": {"restartedAt": world.time()}}));
    assert_eq!(world.converge().reason("migrate"), "DependencyFailed", "a new run waits anew");
}

#[test]
fn a_cycle_shows_on_its_jobs_until_it_is_broken() {
    let mut world = World::with_nodes(&["a"]);
    [("x", "y"), ("y", "z"), ("z", "x"), ("outside", "x")]
        .into_iter()
        .for_each(|(name, other)| world.apply(after(name, "batch", &[other])));
    let x = world.settle().job("x").status;
    assert_eq!(
        (x.phase, &*x.groups[0].message),
        (JobPhase::Pending, "these jobs wait for each other: x after y after z after x")
    );
    assert!(world.holds("x", "Failed") && world.reason("outside") == "DependencyFailed");
    world.apply(after("z", "batch", &[]));
    assert!(!world.settle().holds("outside", "Failed"));
    (0..4).for_each(|_| _ = finish(&mut world));
    assert!(world.holds("outside", "Complete"));
}
