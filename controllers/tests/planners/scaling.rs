//! Which allocations go when there are too many, or their room is needed.

use serde_json::{Value, json};

use crate::world::{World, is_in, job, name, tasks, version, with, with_spec};

fn sized(count: u32, group: &Value) -> Value {
    job("j", "service", with(json!({"count": count, "tasks": tasks("v", "10m")}), group.clone()))
}

fn sicken(world: &mut World, position: usize) {
    let allocation = world.converge().live().remove(position);
    world.merge("Allocation", name(&allocation), json!({"status": {"healthy": null, "reason": "CheckFailing"}}));
    world.settle();
}

#[test]
fn scaling_down_takes_empty_slots_then_failing_then_unproven_allocations_before_a_healthy_one() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(version("v", 5, json!({})));
    sicken(&mut world, 2);
    let live = world.live();
    world.merge("Allocation", name(&live[1]), json!({"status": {"healthy": null}}));
    world.report(&live[0], json!({"phase": "Failed"})).settle();
    for (count, picture) in [(4, "1v 2v 3v 4v"), (3, "1v 2v- 3v 4v"), (2, "1v- 2v- 3v 4v"), (1, "1v- 2v- 3v 4v-")] {
        world.apply(version("v", count, json!({})));
        assert_eq!(world.settle().picture(), picture);
    }
}

#[test]
fn scaling_down_keeps_what_every_preference_of_placement_would_choose() {
    let mut fast = is_in("zone", &["y"]);
    fast[0]["weight"] = json!(50);
    let shares = json!([{"key": "zone", "targets": [{"value": "y", "percent": 75}]}]);
    for (group, count, expected) in [
        (json!({}), 3, "x1 x2 y1"),
        (json!({"affinities": fast}), 2, "y1 y1"),
        (json!({"spreads": [{"key": "zone"}]}), 4, "x1 x2 y1 y1"),
        (json!({"spreads": shares}), 3, "x1 y1 y1"),
    ] {
        // The highest slots are on the node that comes last.
        let mut world = World::with_nodes(&[]);
        for (node, count) in [("x1", 2), ("x2", 4), ("y1", 6)] {
            world.add_node(node, json!({"zone": node[..1]}));
            world.apply(sized(count, &json!({})));
            world.converge();
        }
        world.apply(sized(count, &group));
        assert_eq!(world.converge().nodes().join(" "), expected, "{group}");
    }
}

#[test]
fn scaling_down_frees_the_emptiest_node_or_with_the_spread_algorithm_the_fullest() {
    for (algorithm, kept) in [("binpack", "b"), ("spread", "a")] {
        let (mut world, group) = (World::with_nodes(&["a", "b"]), json!({"schedulerAlgorithm": algorithm}));
        world.apply(sized(2, &group));
        world.converge().apply(job("other", "service", json!({"constraints": is_in("name", &["b"])})));
        world.converge().apply(sized(1, &group));
        assert_eq!(world.converge().live_of("j")[0].spec.node_name, kept);
    }
}

#[test]
fn scaling_down_in_a_rollout_takes_what_would_have_to_be_replaced() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(version("a", 2, json!({})));
    sicken(&mut world, 1);
    world.apply(version("b", 2, json!({})));
    let updated = world.obey_all().live().remove(1);
    world.obey(&updated);
    world.apply(version("b", 1, json!({})));
    assert_eq!(world.settle().picture(), "0a- 1b");
}

#[test]
fn preemption_takes_a_sick_allocation_before_a_healthy_one_and_the_youngest_batch_work() {
    let urgent = with_spec(
        job("urgent", "batch", json!({"tasks": tasks("u", "500m")})),
        json!({"priority": 90, "preempt": true}),
    );
    for (nodes, cpu) in [(&["a"][..], "500m"), (&["a", "b"], "1")] {
        for sick in 0..2 {
            let mut world = World::with_nodes(nodes);
            world.apply(job("j", "service", json!({"count": 2, "tasks": tasks("v", cpu)})));
            sicken(&mut world, sick);
            world.apply(urgent.clone());
            assert_eq!(world.settle().picture(), ["0v- 1v", "0v 1v-"][sick]);
        }
    }
    let mut world = World::with_nodes(&["a"]);
    for name in ["early", "late"] {
        world.pass("1m").apply(job(name, "batch", json!({"tasks": tasks(name, "500m")})));
        world.converge();
    }
    world.apply(urgent);
    assert_eq!(world.converge().picture(), "0early 0u");
}

#[test]
fn of_copies_that_may_no_longer_share_a_node_the_healthy_one_stays() {
    for rule in [json!({"distinctHosts": true}), json!({"distinctProperties": [{"key": "name"}]})] {
        let mut world = World::with_nodes(&["a"]);
        world.merge("Node", "a", json!({"status": {"specLevel": drover_schemas::SPEC_LEVEL}}));
        world.apply(sized(2, &json!({})));
        sicken(&mut world, 0);
        let healthy = world.live().remove(1);
        world.apply(sized(2, &rule));
        assert_eq!(Vec::from_iter(world.converge().live().iter().map(name)), [name(&healthy)], "{rule}");
    }
}
