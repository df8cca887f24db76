//! System and sysbatch jobs.

use drover_schemas::JobPhase;
use serde_json::json;

use crate::world::{World, command, is_in, job, tasks};

#[test]
fn a_system_job_follows_nodes_as_they_join_change_labels_drain_and_return() {
    let mut world = World::with_nodes(&["plain"]);
    world.apply(job("j", "system", json!({"constraints": is_in("pool", &["on"])})));
    assert_eq!(
        (world.converge().job("j").status.phase, world.reason("j")),
        (JobPhase::Pending, "NoEligibleNode".into())
    );
    ["a", "b"].into_iter().for_each(|node| world.add_node(node, json!({"pool": "on"})));
    assert_eq!(world.converge().nodes(), ["a", "b"]);
    world.label("plain", json!({"pool": "on"}));
    world.label("a", json!({"pool": "off"}));
    assert_eq!(world.converge().nodes(), ["b", "plain"]);
    world.drain("b", json!({}));
    assert_eq!(world.converge().nodes(), ["plain"]);
    world.drain("b", json!(null));
    world.pass("5s").set_ready("plain", false);
    assert_eq!((world.converge().nodes(), world.holds("j", "Ready")), (vec!["b".into()], true));
    world.set_ready("plain", true);
    assert_eq!((world.converge().nodes(), world.created.len()), (vec!["b".into(), "plain".into()], 4));
}

/// The dead stream: the agent sees nothing while its node is drained, re-enabled, lost and registered again.
#[test]
fn a_node_whose_agent_sees_nothing_never_gets_a_second_system_allocation() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(job("j", "system", json!({})));
    world.converge();
    for command in ["one", "two", "three"] {
        world.drain("a", json!({"deadline": "1s"}));
        world.settle().pass("1m").settle().drain("a", json!(null));
        world.apply(job("j", "system", json!({"tasks": tasks(command, "100m")})));
        world.settle().set_ready("a", false);
        world.settle().pass("1m").settle().set_ready("a", true);
        assert_eq!((world.settle().pass("1m").settle().created.len(), world.reason("j")), (1, "Stopping".into()));
    }
    assert_eq!((world.converge().picture(), world.created.len()), ("0three".into(), 2));
}

#[test]
fn a_system_job_is_updated_within_its_budget_and_not_where_it_could_not_come_back() {
    let mut world = World::with_nodes(&["a", "b", "c"]);
    let version = |command| job("j", "system", json!({"tasks": tasks(command, "100m")}));
    world.apply(version("v"));
    world.converge().merge("Node", "a", json!({"spec": {"unschedulable": true}}));
    world.apply(version("w"));
    assert_eq!(world.settle().picture(), "0v 0v- 0v");
    assert_eq!((world.converge().picture(), world.holds("j", "Ready")), ("0v 0w 0w".into(), true));
    world.merge("Node", "a", json!({"spec": {"unschedulable": false}}));
    assert!(world.converge().live().iter().all(|it| command(it) == "w"));
}

#[test]
fn a_system_slot_backs_off_on_its_own_node_and_one_without_room_says_so() {
    let mut world = World::with_nodes(&["a", "b", "c"]);
    world.apply(job("filler", "batch", json!({"constraints": is_in("name", &["a"]), "tasks": tasks("fill", "1")})));
    world.converge().apply(job("j", "system", json!({})));
    let on_c = world.converge().live_of("j").remove(1);
    assert_eq!(json!(world.job("j").status.groups[0].ruled_out), json!({"cpu (needs 100m)": 1}));
    world.report(&on_c, json!({"phase": "Failed"})).settle().add_node("aa", json!({}));
    assert_eq!(world.converge().pass("4s").converge().nodes(), ["a", "aa", "b"]);
    assert_eq!(world.pass("1s").converge().nodes(), ["a", "aa", "b", "c"]);
}

#[test]
fn a_sysbatch_job_runs_once_on_each_node_even_one_that_was_removed_and_is_back() {
    let mut world = World::with_nodes(&["b", "c"]).collecting_after("1m");
    let finish = |world: &mut World| {
        let ran = world.converge().nodes();
        world.live().iter().for_each(|it| _ = world.report(it, json!({"phase": "Complete", "succeeded": true})));
        assert_eq!(world.settle().job("j").status.phase, JobPhase::Complete);
        ran
    };
    world.apply(job("j", "sysbatch", json!({})));
    assert_eq!(finish(&mut world), ["b", "c"]);
    world.set_ready("b", false);
    world.pass("2m").settle();
    assert_eq!((world.names("Node"), world.allocations().len()), (vec!["c"], 0));
    ["a", "b"].into_iter().for_each(|node| world.add_node(node, json!({})));
    assert_eq!(finish(&mut world), ["a"]);
    world.merge("Job", "j", json!({"spec": {"restartedAt": world.time()}}));
    assert_eq!(finish(&mut world), ["a", "b", "c"]);
}

#[test]
fn a_new_constraint_takes_a_system_job_off_nodes_only_once_its_version_runs_somewhere() {
    let mut world = World::with_nodes(&["a", "b"]);
    let on = |names: &[&str]| {
        job("j", "system", json!({"constraints": is_in("name", names), "update": {"autoRevert": true}}))
    };
    world.apply(on(&["a", "b"]));
    world.converge().apply(on(&["mistyped"]));
    assert_eq!((world.converge().nodes().len(), world.reason("j")), (2, "NoEligibleNode".into()));
    assert_eq!((world.pass("10m").converge().job("j").status.version, world.created.len()), (3, 2));
    world.apply(on(&["b"]));
    assert_eq!((world.converge().nodes(), world.holds("j", "Ready")), (vec!["b".into()], true));
}

#[test]
fn a_sysbatch_job_does_not_wait_for_a_node_that_has_died_in_mid_run() {
    let mut world = World::with_nodes(&["a", "b"]);
    world.apply(job("j", "sysbatch", json!({})));
    let on_a = world.converge().live().remove(0);
    world.report(&on_a, json!({"phase": "Complete", "succeeded": true})).set_ready("b", false);
    assert_eq!(world.settle().pass("5m").settle().job("j").status.phase, JobPhase::Complete);
    world.set_ready("b", true);
    assert_eq!((world.converge().nodes(), world.created.len()), (vec!["b".into()], 2));
}

#[test]
fn a_system_job_gets_the_room_that_its_update_has_left_before_a_service_that_waits() {
    let mut world = World::with_nodes(&["a"]);
    let version = |command| job("j", "system", json!({"tasks": tasks(command, "1")}));
    world.apply(version("v"));
    world.converge().apply(job("hungry", "service", json!({})));
    world.converge().apply(version("w"));
    assert_eq!(world.converge().picture(), "0w");
}
