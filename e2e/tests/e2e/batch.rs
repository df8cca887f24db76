//! Batch jobs: each slot succeeds once.

use drover_e2e::{Cluster, Store, until};
use drover_schemas::{AllocationPhase, JobPhase};
use serde_json::json;

use crate::manifests::*;

on_both_stores!(a_completed_slot_never_runs_again);

fn a_completed_slot_never_runs_again(store: Store) {
    let mut cluster = Cluster::start_with(store, 2, &["--gc-after", "0s"]);
    let job = batch("once", 3, "echo $DROVER_ALLOC_INDEX >> $JOURNAL");
    cluster.apply_and_wait(&job);
    until("its allocations are collected", || cluster.api.allocations("once").is_empty());

    cluster.restart_server();
    cluster.apply_and_wait(&job);
    cluster.run(&["stop", "once", "--wait"]).succeeds();
    cluster.apply_and_wait(&job.clone().with_group(json!({"count": 1})));
    cluster.apply_and_wait(&job.clone().with_group(json!({"count": 4, "restart": {"attempts": 1}})));
    assert_eq!(cluster.journal.sorted(), ["0", "1", "2", "3"]);

    cluster.apply_and_wait(&batch("once", 1, "echo changed >> $JOURNAL"));
    cluster.apply_and_wait(&job.with_group(json!({"count": 1})));
    assert_eq!(cluster.journal.lines()[4..], ["changed", "0"], "changing the tasks begins a new run, each time");
}

#[test]
fn a_failing_slot_restarts_then_moves_with_back_off_then_gives_up() {
    let cluster = Cluster::start(Store::Embedded, 2);
    let policies =
        json!({"restart": {"attempts": 1, "delay": "10ms"}, "reschedule": {"attempts": 2, "delay": "300ms"}});
    let job = batch("fails", 1, "echo $DROVER_NODE >> $JOURNAL; exit 3").with_group(policies);
    cluster.try_apply(&job, &["--wait"]).fails_with("exited with code 3");
    assert_eq!(cluster.journal.lines(), ["a", "a", "b", "b", "a", "a"]);
    assert_eq!(cluster.api.job("fails").status.phase, JobPhase::Failed);

    let attempts = cluster.api.allocations("fails");
    for (pair, least) in attempts.windows(2).zip([300, 600]) {
        let waited = pair[1].status.finished_at.unwrap().since(pair[0].status.finished_at.unwrap());
        assert!(waited.as_millis() >= least, "{waited}");
    }
    let last = &attempts[2].status;
    assert_eq!((last.phase, last.tasks[0].exit_code, last.tasks[0].restarts), (AllocationPhase::Failed, Some(3), 1));
}

#[test]
fn a_task_that_succeeded_is_left_out_when_its_slot_is_tried_again() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let flaky = format!("{}; echo flaky >> $JOURNAL; mkdir $SANDBOX/tried && exit 1; exit 0", gate("go"));
    let tasks = [task("steady", "echo steady >> $JOURNAL"), task("flaky", &flaky)];
    let policies = json!({"restart": {"attempts": 0}, "reschedule": {"delay": "100ms"}});
    cluster.apply(&job("pair", "batch", 1, &tasks).with_group(policies));
    cluster.api.await_allocation("pair", "is half done", |it| {
        it.status.tasks.first().is_some_and(|task| task.exit_code == Some(0))
    });
    cluster.open_gate("go");
    cluster.api.await_phase("pair", JobPhase::Complete);
    assert_eq!(cluster.journal.lines(), ["steady", "flaky", "flaky"]);
}

#[test]
fn a_task_that_exits_cleanly_because_it_was_stopped_has_not_completed() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let job = batch("long", 1, &format!("trap 'exit 0' TERM; echo started >> $JOURNAL; {}", gate("finish")));
    cluster.apply(&job);
    cluster.journal.await_lines(1);
    cluster.run(&["stop", "long", "--wait"]).succeeds();
    assert_eq!(cluster.api.job("long").status.groups[0].complete, 0);
    cluster.open_gate("finish");
    cluster.apply_and_wait(&job);
    assert_eq!(cluster.journal.lines().len(), 2);
}

#[test]
fn slots_take_turns_on_a_node_that_is_too_small_for_all() {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    cluster.add_agent("a", &["--cpu", "100m"]);
    let script = "mkdir $SANDBOX/only-one || echo overlap >> $JOURNAL; sleep 0.05; rmdir $SANDBOX/only-one; echo ran >> $JOURNAL";
    cluster.apply_and_wait(&batch("queue", 8, script));
    assert_eq!(cluster.journal.lines(), ["ran"; 8]);
}
