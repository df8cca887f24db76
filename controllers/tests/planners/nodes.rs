//! Nodes that lag, fall silent and come back.

use drover_schemas::{AllocationPhase, Condition, JobPhase};
use serde_json::json;

use crate::world::{Fate, World, job, name, version};

#[test]
fn what_is_not_acknowledged_goes_elsewhere_at_no_cost_and_its_node_gets_no_more_until_it_catches_up() {
    let mut world = World::with_nodes(&["a", "b"]);
    world.apply(job("j", "batch", json!({"reschedule": {"attempts": 0}})));
    assert_eq!(world.settle().pass("14s").settle().nodes(), ["a"]);
    assert_eq!(world.pass("1s").settle().nodes(), ["b"]);
    let [withdrawn, replacement] = world.allocations().try_into().unwrap();
    assert!(
        withdrawn.status.reason == "NotAcknowledged" && world.node("a").status.conditions.holds(Condition::LAGGING)
    );

    world.obey(&replacement);
    world.apply(job("pair", "batch", json!({"count": 2, "distinctHosts": true})));
    let only = world.settle().live_of("pair").remove(0);
    world.obey(&only);
    world.pass("30m").change_leader();
    assert_eq!(
        json!(world.settle().job("pair").status.groups[0].ruled_out),
        json!({"a lagging agent": 1, "distinctHosts": 1})
    );
    world.obey(&withdrawn);
    assert_eq!(world.settle().nodes(), ["b", "b", "a"]);
    assert!(world.node("a").status.conditions.get(Condition::LAGGING).is_none());
}

#[test]
fn when_a_node_returns_the_original_stays_unless_its_replacement_is_healthy() {
    for (replacement_is_healthy, survivor) in [(false, "a"), (true, "b")] {
        let mut world = World::with_nodes(&["a", "b"]);
        world.apply(version("v", 1, json!({})));
        let original = world.converge().pass("5s").live().remove(0);
        world.set_ready("a", false);
        let replacement = world.settle().live().remove(0);
        world.report(&replacement, json!({"phase": "Running", "healthy": replacement_is_healthy.then_some(true)}));
        world.settle().set_ready("a", true);
        world.settle().obey(&original);
        assert_eq!(world.settle().converge().nodes(), [survivor]);
        assert_eq!(world.created.len(), 2);
        assert!(world.holds("j", "Ready"));
    }
}

#[test]
fn a_returning_batch_allocation_stays_even_where_its_slot_had_been_given_up() {
    for replace in [true, false] {
        let mut world = World::with_nodes(&["a", "b"]);
        world.apply(job("j", "batch", json!({"disconnect": {"replace": replace}})));
        let original = world.converge().live().remove(0);
        world.set_ready("a", false);
        assert_eq!(
            world.pass("5m").converge().job("j").status.phase,
            if replace { JobPhase::Running } else { JobPhase::Failed }
        );
        world.set_ready("a", true);
        assert_eq!(
            (world.converge().live().iter().map(name).collect::<Vec<_>>(), world.reason("j")),
            (vec![name(&original)], String::new())
        );
        world.report(&original, json!({"phase": "Failed"})).settle();
        assert_eq!(world.pass("5s").settle().live().len(), 1, "it has its attempts as before");
    }
}

#[test]
fn a_returning_node_is_not_given_the_room_of_what_it_still_runs() {
    let mut world = World::with_nodes(&["a"]);
    let whole = |name| job(name, "service", json!({"tasks": crate::world::tasks(name, "1")}));
    world.apply(whole("first"));
    world.converge().pass("5s").set_ready("a", false);
    world.apply(whole("second"));
    world.settle().set_ready("a", true);
    assert_eq!((world.settle().picture(), world.reason("first")), (String::new(), "Reconnecting".into()));
    assert_eq!(world.converge().picture(), "0first");
}

#[test]
fn a_node_that_is_back_and_says_nothing_does_not_hold_the_slot_for_ever() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(version("v", 1, json!({})));
    world.converge().pass("5s").set_ready("a", false);
    world.settle().set_ready("a", true);
    assert_eq!(world.settle().pass("14s").settle().created.len(), 1);
    assert_eq!(world.pass("1s").settle().created.len(), 2);
}

#[test]
fn a_replacement_waits_until_a_cut_off_agent_has_stopped_its_copy() {
    let mut world = World::with_nodes(&["a", "b"]);
    world.apply(job("j", "service", json!({"disconnect": {"stopOnClientAfter": "1m"}})));
    world.converge().set_ready("a", false);
    assert_eq!(world.settle().pass("1m4s").settle().nodes(), ["a"]);
    assert_eq!(world.pass("1s").settle().nodes(), ["b"], "after its killTimeout too");
}

#[test]
fn nodes_that_fall_silent_together_are_lost_a_few_at_a_time_and_no_sooner_when_some_return() {
    let names = ["a", "b", "c", "d", "e", "f", "g", "h"];
    let mut world = World::with_nodes(&names);
    world.apply(version("v", 8, json!({})));
    world.converge().pass("5s").publish("server", &names.map(|name| format!("{name}:0"))[1..].join(","));
    let lost = |world: &mut World| {
        world.settle().allocations().iter().filter(|it| it.status.phase == AllocationPhase::Lost).count()
    };
    assert_eq!(lost(&mut world), 3);
    assert!(names[1..].iter().all(|name| !world.node(name).status.is_ready()), "none of them gets new work");
    world.publish("server", "");
    ["b", "c", "d"].into_iter().for_each(|name| world.set_ready(name, true));
    world.settle().converge().change_leader();
    let before = lost(world.pass("29s"));
    assert_eq!(world.nodes().iter().filter(|node| node.as_str() >= "e").count(), 4);
    assert_eq!((lost(world.pass("1s")) - before, lost(world.converge().pass("30s")) - before), (3, 4));
}

#[test]
fn an_agent_that_exits_cleanly_gets_its_grace_and_no_new_work() {
    let mut world = World::with_nodes(&["a", "b"]);
    world.apply(version("v", 1, json!({})));
    let mut conditions = world.converge().node("a").status.conditions;
    conditions.set(Condition::READY, false, drover_schemas::AGENT_STOPPED, "", world.time());
    world.merge("Node", "a", json!({"status": {"conditions": conditions}}));
    world.apply(version("v", 3, json!({})));
    assert_eq!(world.converge().pass("4m59s").converge().nodes(), ["a", "b", "b"]);
    assert_eq!(world.pass("1s").converge().nodes(), ["b"; 3]);
}

#[test]
fn an_original_is_taken_back_only_once_the_stop_of_its_replacement_is_stored() {
    let mut world = World::with_nodes(&["a", "b"]);
    world.apply(version("v", 1, json!({})));
    let original = world.converge().pass("5s").live().remove(0);
    world.set_ready("a", false);
    let replacement = name(&world.settle().live()[0]).to_owned();
    world.fate = Box::new(move |write| if write.name == replacement { Fate::Lost } else { Fate::Made });
    world.set_ready("a", true);
    world.obey(&original);
    assert_eq!(world.settle().nodes(), ["b"]);
    world.fate = Box::new(|_| Fate::Made);
    assert_eq!(world.pass("1s").settle().picture(), "0v 0v-");
}

#[test]
fn one_that_is_taken_back_between_two_runs_has_a_reason_and_a_deadline() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(job("j", "system", json!({})));
    let original = world.converge().live().remove(0);
    world.set_ready("a", false);
    world.pass("5s").settle().set_ready("a", true);
    let status = world.report(&original, json!({"phase": "Pending"})).settle().live().remove(0).status;
    assert_eq!((&*status.reason, status.deadline > Some(world.time())), ("AwaitingAgent", true));
}

#[test]
fn a_dead_servers_lease_delays_no_later_leaders_verdict_and_is_collected() {
    let mut world = World::with_nodes(&["a", "b"]);
    world.publish("server-dead", "");
    world.settle().pass("10s").publish("server-live", "");
    world.settle().change_leader();
    world.publish("server-live", "a:0");
    assert!(!world.settle().node("a").status.is_ready());

    world.publish("server-dead", "");
    world.publish("server-live", "b:0");
    assert!(world.settle().node("b").status.is_ready(), "a server that returns has its say again");
    world.pass("1h").publish("server-live", "");
    assert_eq!(world.settle().names("Lease"), ["server-live"]);
}
