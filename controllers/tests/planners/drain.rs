//! Drains.

use drover_schemas::Condition;
use serde_json::json;

use crate::world::{World, is_in, job, tasks, version};

fn is_drained(world: &mut World, node: &str) -> bool {
    world.settle().node(node).status.conditions.holds(Condition::DRAINED)
}

/// Nomad 14293.
#[test]
fn a_replacement_comes_first_and_a_drain_is_done_only_when_the_process_is_seen_gone() {
    let mut world = World::with_nodes(&["a", "b"]);
    world.apply(version("v", 1, json!({})));
    world.converge().drain("a", json!({}));
    assert_eq!((world.settle().picture(), world.nodes()), ("0v 0v+".into(), vec!["a".into(), "b".into()]));
    assert!(world.holds("j", "Ready"));
    assert_eq!(world.obey_all().picture(), "0v- 0v");
    assert!(!is_drained(world.pass("2h"), "a"), "not at its deadline either");
    assert!(is_drained(world.obey_all(), "a"));
    assert_eq!(world.job("j").status.version, 1);

    world.drain("a", json!(null));
    assert!(!is_drained(&mut world, "a"));
}

/// Nomad 6667.
#[test]
fn two_drains_and_an_update_share_one_budget() {
    let mut world = World::with_nodes(&["a", "b", "c"]);
    let full = |command| job("j", "service", json!({"count": 3, "tasks": tasks(command, "1")}));
    world.apply(full("v"));
    world.converge().apply(full("w"));
    ["a", "b"].into_iter().for_each(|node| world.drain(node, json!({})));
    assert_eq!(world.settle().picture(), "0v- 1v 2v");
    assert_eq!(world.converge().pass("9m").converge().picture(), "1v 2v", "there is no room, so the budget stays used");
    world.add_node("d", json!({}));
    assert_eq!(world.settle().picture(), "0w 1v 2v");
    assert_eq!(world.converge().picture(), "0w 2v");
}

#[test]
fn at_the_deadline_what_is_left_goes_and_system_jobs_go_last() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(job("batch", "batch", json!({"count": 2, "tasks": tasks("b", "100m")})));
    world.apply(job("service", "service", json!({"count": 2, "tasks": tasks("s", "100m")})));
    world.apply(job("system", "system", json!({"tasks": tasks("y", "100m")})));
    world.converge().drain("a", json!({"deadline": "10m"}));
    let finishing = world.live().remove(0);
    assert_eq!(world.converge().picture(), "0b 1b 1s 0y");
    world.report(&finishing, json!({"phase": "Complete", "succeeded": true})).pass("9m").change_leader();
    assert_eq!(world.settle().pass("1m").settle().picture(), "1b- 1s- 0y");
    assert_eq!(world.obey_all().picture(), "0y-");
    assert!(is_drained(world.obey_all(), "a"));

    world.drain("a", json!(null));
    assert_eq!(world.converge().picture(), "1b 0s 1s 0y", "what was stopped runs again, and what finished does not");
}

#[test]
fn a_drain_that_is_cancelled_keeps_the_original_and_one_can_spare_system_jobs() {
    let mut world = World::with_nodes(&["a", "b"]);
    world.apply(version("v", 1, json!({})));
    world.apply(job("system", "system", json!({"constraints": is_in("name", &["a"])})));
    world.converge().drain("a", json!({}));
    world.settle().drain("a", json!(null));
    assert_eq!(world.settle().converge().nodes(), ["a", "a"]);
    world.drain("a", json!({"ignoreSystemJobs": true}));
    assert_eq!(world.converge().nodes(), ["b", "a"]);
    assert!(is_drained(&mut world, "a"));
}

#[test]
fn a_replacement_that_keeps_failing_backs_off_and_the_original_goes_on() {
    let mut world = World::with_nodes(&["a", "b"]);
    world.apply(version("v", 1, json!({})));
    world.converge().pass("1h").drain("a", json!({}));
    for _ in 0..60 {
        world.settle().live().iter().skip(1).for_each(|it| _ = world.report(it, json!({"phase": "Failed"})));
        world.settle().pass("1s");
    }
    assert_eq!((world.picture(), world.created.len()), ("0v".into(), 5));
}

#[test]
fn replacements_that_run_out_of_attempts_do_not_cost_the_slot_its_original() {
    let mut world = World::with_nodes(&["a", "b"]);
    world.apply(job("j", "service", json!({"reschedule": {"attempts": 0}})));
    world.converge().drain("a", json!({}));
    let successor = world.settle().live().remove(1);
    assert_eq!(world.report(&successor, json!({"phase": "Failed"})).converge().nodes(), ["a"]);
    world.drain("a", json!(null));
    world.converge().drain("a", json!({}));
    assert_eq!(world.converge().nodes(), ["b"], "the next drain has its own attempts");
}
