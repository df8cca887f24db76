//! Which node an allocation gets, and whose room it may take.

use serde_json::{Value, json};

use crate::world::{Fate, World, is_in, job, name, tasks, with_spec};

/// Three nodes in zone `x`, and one each in `y` and `z`.
fn zones() -> World {
    let mut world = World::with_nodes(&[]);
    ["x1", "x2", "x3", "y1", "z1"].into_iter().for_each(|node| world.add_node(node, json!({"zone": node[..1]})));
    world
}

fn per_zone(world: &mut World) -> [usize; 3] {
    let nodes = world.converge().nodes();
    ["x", "y", "z"].map(|zone| nodes.iter().filter(|node| node.starts_with(zone)).count())
}

fn ranked(name: &str, priority: u32, preempt: bool, count: u32, cpu: &str) -> Value {
    with_spec(
        job(name, "service", json!({"count": count, "tasks": tasks(name, cpu)})),
        json!({"priority": priority, "preempt": preempt}),
    )
}

#[test]
fn the_spread_algorithm_takes_the_emptiest_node() {
    let mut world = World::with_nodes(&["a", "b", "c"]);
    for name in ["one", "three", "two"] {
        world.apply(job(name, "service", json!({"schedulerAlgorithm": "spread"})));
    }
    assert_eq!(world.settle().nodes(), ["a", "b", "c"]);
}

#[test]
fn a_spread_is_even_or_as_its_targets_say_and_stays_so_through_an_update() {
    let targets = json!([{"value": "y", "percent": 50}, {"value": "z", "percent": 20}]);
    for (spread, expected) in
        [(json!({"key": "zone"}), [4, 3, 3]), (json!({"key": "zone", "targets": targets}), [3, 5, 2])]
    {
        let mut world = zones();
        world.add_node("unlabelled", json!({}));
        for command in ["old", "new"] {
            let group =
                json!({"count": 10, "spreads": [spread], "update": {"maxSurge": 2}, "tasks": tasks(command, "10m")});
            world.apply(job("j", "service", group));
            assert_eq!(per_zone(&mut world), expected, "{command} {spread}");
        }
    }
}

#[test]
fn affinities_add_up_and_yield_to_a_lack_of_room() {
    let mut world = zones();
    let likes =
        |zones: &[&str], weight: i32| json!({"key": "zone", "operator": "In", "values": zones, "weight": weight});
    let group =
        json!({"count": 5, "affinities": [likes(&["y", "z"], 30), likes(&["z"], -50)], "tasks": tasks("run", "500m")});
    world.apply(job("j", "service", group));
    assert_eq!(per_zone(&mut world), [3, 2, 0]);
}

#[test]
fn distinct_hosts_holds_in_a_group_or_a_job_and_moves_what_shares_a_node_when_it_is_set() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(job("j", "service", json!({"count": 2})));
    world.converge().add_node("b", json!({}));
    let first = world.live().remove(0);
    world.apply(job("j", "service", json!({"count": 3, "distinctHosts": true})));
    world.converge().add_node("c", json!({}));
    let mut nodes = world.converge().nodes();
    nodes.sort();
    assert_eq!((nodes, name(&world.live()[0])), (vec!["a".into(), "b".into(), "c".into()], name(&first)));

    let mut pair = with_spec(job("pair", "service", json!({"count": 2})), json!({"distinctHosts": true}));
    pair["spec"]["groups"].as_array_mut().unwrap().push(json!({"name": "h", "count": 2, "tasks": tasks("run", "1m")}));
    world.apply(pair);
    let second = world.converge().job("pair").status.groups.remove(1);
    assert_eq!((second.unplaced, json!(second.ruled_out)), (1, json!({"distinctHosts": 3})));
}

#[test]
fn an_unplaced_slot_counts_the_nodes_by_cause_and_is_tried_again_only_when_that_could_help() {
    let mut world = zones();
    world.merge("Node", "x1", json!({"spec": {"unschedulable": true}}));
    world.merge("Node", "x2", json!({"status": {"drivers": {"raw_exec": {"healthy": false}}}}));
    world.set_ready("x3", false);
    world.apply(job("j", "batch", json!({"constraints": is_in("zone", &["x"])})));
    let counts =
        json!({"a cordon": 1, "not being ready": 1, "the constraint zone In [x]": 2, "the driver raw_exec": 1});
    assert_eq!(json!(world.settle().job("j").status.groups[0].ruled_out), counts);
    assert_eq!(world.events("Unplaced").len(), 1);

    world.label("y1", json!({"zone": "x"}));
    assert_eq!(world.settle().nodes(), ["y1"]);
}

#[test]
fn freed_room_goes_to_the_highest_priority_whoever_waited_longer() {
    let mut world = World::with_nodes(&["a"]);
    for (name, priority) in [("first", 50), ("low", 10), ("high", 90), ("usual", 50)] {
        world.apply(ranked(name, priority, false, 1, "1"));
        world.converge();
    }
    for (leaving, next) in [("first", "0high"), ("high", "0usual"), ("usual", "0low")] {
        world.delete("Job", leaving);
        assert_eq!(world.converge().picture(), next);
    }
}

#[test]
fn a_job_too_large_for_one_plan_still_goes_before_a_lower_priority() {
    let mut world = World::with_nodes(&["a"]);
    world.merge("Node", "a", json!({"status": {"capacity": {"memory": "1Ti"}}}));
    world.apply(ranked("low", 10, false, 5, "1m"));
    world.apply(ranked("high", 90, false, 998, "1m"));
    assert_eq!((world.settle().live_of("high").len(), world.live_of("low").len()), (998, 2));
}

#[test]
fn only_a_job_that_may_preempt_does_and_it_takes_the_least_from_the_lowest() {
    let mut world = World::with_nodes(&["a"]);
    [("least", 10, "200m"), ("low", 20, "400m"), ("peer", 90, "400m")]
        .into_iter()
        .for_each(|(name, priority, cpu)| world.apply(ranked(name, priority, false, 1, cpu)));
    world.converge().apply(ranked("high", 90, false, 1, "400m"));
    assert_eq!((world.converge().picture(), world.reason("high")), ("0least 0low 0peer".into(), "Unplaced".into()));
    world.apply(ranked("high", 90, true, 1, "700m"));
    assert_eq!(world.converge().picture(), "0least 0low 0peer", "nothing goes for room that would not be enough");
    world.apply(ranked("high", 90, true, 1, "400m"));
    assert_eq!((world.settle().picture(), world.reason("high")), ("0least 0low- 0peer".into(), "Preempting".into()));
    assert_eq!(world.converge().picture(), "0high 0least 0peer");
    assert!(world.events("Preempted")[0].1.ends_with("on node a for job default/high"));
}

#[test]
fn preemption_keeps_to_the_victims_budget_until_its_deadline_and_nothing_slips_into_the_room() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(ranked("low", 10, false, 3, "300m"));
    world.converge().apply(ranked("high", 90, true, 1, "1"));
    assert_eq!(world.settle().picture(), "0low- 1low 2low");
    assert_eq!(world.obey_all().picture(), "1low- 2low", "a slot that finds no room does not hold it up");
    assert_eq!(world.pass("30s").settle().picture(), "1low- 2low-");
    assert_eq!(world.converge().picture(), "0high");
}

#[test]
fn scaling_down_removes_what_no_longer_matches_first_and_scaling_up_fills_the_gap() {
    let mut world = World::with_nodes(&[]);
    ["a", "b", "c", "d"].into_iter().for_each(|node| world.add_node(node, json!({"pool": "on"})));
    let sized = |count: u32, command: &str| {
        job(
            "j",
            "service",
            json!({"count": count, "constraints": is_in("pool", &["on"]), "tasks": tasks(command, "100m")}),
        )
    };
    world.apply(sized(4, "v"));
    world.converge().label("b", json!({"pool": null}));
    assert_eq!(world.converge().nodes(), ["a", "b", "c", "d"], "a change of labels stops nothing");
    world.apply(sized(3, "v"));
    world.fate = Box::new(|write| if write.resource == "jobs" { Fate::Lost } else { Fate::Made });
    assert_eq!(
        world.converge().picture(),
        "0v 1v 2v 3v",
        "a choice that is not stored would be made anew, and take another"
    );
    world.fate = Box::new(|_| Fate::Made);
    world.pass("1s").converge().change_leader();
    assert_eq!((world.converge().picture(), world.holds("j", "Ready")), ("0v 2v 3v".into(), true));
    world.apply(sized(2, "v"));
    assert_eq!(world.converge().picture(), "0v 2v");
    world.apply(sized(3, "v"));
    assert_eq!(world.converge().picture(), "0v 1v 2v");
}

fn upgraded(mut world: World) -> World {
    for node in Vec::from_iter(world.names("Node").into_iter().map(String::from)) {
        world.merge("Node", &node, json!({"status": {"specLevel": drover_schemas::SPEC_LEVEL}}));
    }
    world
}

#[test]
fn a_labels_value_takes_no_more_than_its_limit_and_a_new_limit_moves_the_surplus() {
    let limited =
        |count: u32, limit: u32| json!({"count": count, "distinctProperties": [{"key": "zone", "limit": limit}]});
    let mut world = zones();
    world.add_node("unlabelled", json!({}));
    let mut world = upgraded(world);
    world.apply(job("j", "service", limited(7, 2)));
    assert_eq!(per_zone(&mut world), [2, 2, 2]);
    assert!(world.job("j").status.groups[0].message.contains("distinctProperties (zone) rules out 6"));

    let mut world = upgraded(zones());
    world.apply(job("j", "service", json!({"count": 3})));
    assert_eq!(per_zone(&mut world), [3, 0, 0]);
    world.apply(job("j", "service", limited(3, 1)));
    assert_eq!(per_zone(&mut world), [1, 1, 1]);
}

#[test]
fn a_node_of_a_pool_takes_only_the_jobs_that_ask_for_it() {
    let mut world = World::with_nodes(&["plain"]);
    world.add_node("pooled", json!({"drover.dev/pool": "gpu"}));
    let mut world = upgraded(world);
    for (pool, nodes) in
        [(json!(null), &["plain"][..]), (json!("gpu"), &["pooled"]), (json!("all"), &["plain", "pooled"])]
    {
        world.apply(with_spec(job("j", "system", json!({})), json!({"nodePool": pool})));
        assert_eq!(world.converge().nodes(), nodes, "{pool}");
    }
}

#[test]
fn a_core_or_a_device_has_one_holder_until_it_is_gone_and_can_be_preempted() {
    for resources in [json!({"cores": 1}), json!({"devices": [{"name": "gpu"}]})] {
        let mut world = upgraded(World::with_nodes(&["a"]));
        let offer = json!({"cores": "2-3", "devices": {"acme/gpu": ["/dev/x", "/dev/y"]}, "capacity": {"cpu": "8"}});
        world.merge("Node", "a", json!({"status": offer}));
        let claiming = |name: &str, priority: u32, count: u32| {
            let mut job = ranked(name, priority, true, count, "100m");
            job["spec"]["groups"][0]["tasks"][0]["resources"] = resources.clone();
            job
        };
        let held = |world: &World| Vec::from_iter(world.live().iter().map(|it| json!(it.spec.grants).to_string()));
        world.apply(claiming("low", 10, 3));
        let before = held(world.converge());
        assert!(before.len() == 2 && before[0] != before[1], "{before:?}");
        assert!(world.job("low").status.groups[0].message.contains("(needs 1)"));
        world.apply(claiming("high", 90, 1));
        let after = held(world.converge());
        assert_eq!([world.live_of("high").len(), world.live_of("low").len()], [1, 1]);
        assert!(after[0] != after[1] && after.iter().all(|it| before.contains(it)), "{after:?}");
    }
}
