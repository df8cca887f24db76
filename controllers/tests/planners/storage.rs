//! Claims on volumes, the size of a Service, and restarts for changed templates.

use drover_schemas::names::INHERITS_DISK_LABEL;
use drover_schemas::{Allocation, Volume, VolumeStatus};
use serde_json::{Value, json};

use crate::world::*;

fn world(nodes: &[&str]) -> World {
    let mut world = World::with_nodes(nodes);
    let plugins = json!({"p": {"node": true, "nodeId": "id"}});
    nodes.iter().for_each(|node| world.merge("Node", node, json!({"status": {"specLevel": 2, "csiPlugins": plugins}})));
    world
}

fn add_volume(world: &mut World, name: &str, mode: &str) {
    world.merge(
        "Volume",
        name,
        json!({"spec": {"type": "csi", "pluginId": "p", "externalId": name, "accessMode": mode}}),
    );
}

fn user(name: &str, count: u32, request: Value) -> Value {
    job(
        name,
        "service",
        json!({"count": count, "volumes": [with(json!({"name": "v", "type": "csi", "source": "v"}), request)]}),
    )
}

fn status(world: &World, name: &str) -> VolumeStatus {
    serde_json::from_value::<Volume>(world.get("Volume", name).unwrap().clone()).unwrap().status
}

#[test]
fn each_access_mode_admits_its_writers_readers_and_nodes() {
    for (mode, expected) in [
        ("single-node-reader-only", (0, 2, 1)),
        ("single-node-writer", (1, 2, 1)),
        ("single-node-single-writer", (1, 0, 1)),
        ("single-node-multi-writer", (2, 2, 1)),
        ("multi-node-reader-only", (0, 2, 2)),
        ("multi-node-single-writer", (1, 2, 2)),
        ("multi-node-multi-writer", (2, 2, 2)),
    ] {
        let mut world = world(&["a", "b"]);
        add_volume(&mut world, "v", mode);
        world.apply(user("writers", 2, json!({})));
        world.converge().apply(user("readers", 2, json!({"readOnly": true})));
        let claims = status(world.converge(), "v").claims;
        let nodes: std::collections::BTreeSet<&String> = claims.iter().map(|claim| &claim.node).collect();
        let [writers, readers] = [false, true].map(|reads| claims.iter().filter(|it| it.read_only == reads).count());
        assert_eq!(((writers, readers, nodes.len()), world.live().len()), (expected, claims.len()), "{mode}");
    }
}

#[test]
fn of_two_writers_that_are_placed_at_once_one_gets_the_claim_and_keeps_it_when_lost() {
    let mut world = world(&["a", "b"]);
    add_volume(&mut world, "v", "multi-node-single-writer");
    world.settle();
    for (name, node) in [("one", "a"), ("two", "b")] {
        world.apply(with_spec(user(name, 1, json!({})), json!({"constraints": is_in("name", &[node])})));
    }
    let claims = status(world.converge(), "v").claims;
    assert_eq!(claims.len(), 1);
    world.set_ready(&claims[0].node, false);
    world.pass("1h").change_leader();
    world.delete("Node", &claims[0].node);
    assert_eq!(status(world.converge().pass("2h").settle(), "v").claims, claims);
}

#[test]
fn a_node_controls_a_volume_only_while_it_runs_the_plugin() {
    let mut world = world(&["a"]);
    world.merge("Node", "a", json!({"status": {"csiPlugins": {"p": {"controller": true, "needsController": true}}}}));
    add_volume(&mut world, "v", "single-node-writer");
    assert_eq!(status(world.converge(), "v").controller_node, "");
    let task = with(tasks("plugin", "100m")[0].clone(), json!({"csiPlugin": {"id": "p", "type": "controller"}}));
    world.apply(job("plugin", "service", json!({"tasks": [task]})));
    assert_eq!(status(world.converge(), "v").controller_node, "a");
}

#[test]
fn the_credentials_of_a_volume_outlast_it_when_their_namespace_goes() {
    let mut world = world(&["a"]);
    world.merge("Secret", "login", json!({}));
    add_volume(&mut world, "v", "single-node-writer");
    world.merge("Volume", "v", json!({"spec": {"secretName": "login"}}));
    world.apply(user("j", 1, json!({})));
    world.converge().delete("Namespace", "default");
    assert_eq!(world.converge().pass("1m").settle().names("Secret"), ["login"]);
    let claim = with(json!(status(&world, "v").claims[0]), json!({"released": true}));
    world.merge("Volume", "v", json!({"status": {"claims": [claim]}}));
    assert!(world.settle().pass("1m").settle().names("Secret").is_empty());
}

#[test]
fn a_slot_without_its_own_volume_holds_up_no_other() {
    let mut world = world(&["a"]);
    ["v-0", "v-2"].iter().for_each(|name| add_volume(&mut world, name, "single-node-writer"));
    world.apply(user("j", 3, json!({"perAlloc": true})));
    assert_eq!(world.converge().picture(), "0run 2run");
    assert!(world.job("j").status.groups[0].message.contains("there is no such Volume"));
    add_volume(&mut world, "v-1", "single-node-writer");
    assert_eq!(world.converge().picture(), "0run 1run 2run");
}

#[test]
fn a_service_of_two_thousand_instances_is_small_and_a_silent_node_is_unhealthy() {
    let nodes: Vec<String> = (0..200).map(|n| format!("node-{n}")).collect();
    let mut world = world(&nodes.iter().map(String::as_str).collect::<Vec<_>>());
    let services = json!([{"name": "web", "tags": ["a tag that every instance has"]}]);
    world.apply(job("j", "service", json!({"count": 2000, "services": services, "disconnect": {"lostAfter": "1h"}})));
    for allocation in world.settle().live() {
        let instance = json!({"name": "web", "endpoint": format!("192.168.100.100:{}", 20_000 + allocation.spec.index), "healthy": true});
        world.report(&allocation, json!({"phase": "Running", "services": [instance]}));
    }
    world.set_ready("node-7", false);
    let service = world.settle().pass("2s").settle().get("Service", "web").unwrap().clone();
    let spec: drover_schemas::ServiceSpec = serde_json::from_value(service["spec"].clone()).unwrap();
    assert_eq!((spec.instances().count(), spec.instances().filter(|it| !it.is_healthy).count()), (2000, 10));
    assert!(service.to_string().len() < 64 << 10, "{}", service.to_string().len());
}

#[test]
fn restarts_for_a_changed_template_share_the_budget_and_stop_at_one_that_stays_unhealthy() {
    let mut world = world(&["a"]);
    world.apply(version("run", 4, json!({"maxParallel": 2})));
    world.converge().live().iter().for_each(|it| _ = world.report(it, json!({"outdated": true})));
    let turns = |world: &mut World| {
        world.settle().pass("1h").settle().live().iter().map(|it| it.spec.refreshes.to_string()).collect::<String>()
    };
    assert_eq!(turns(&mut world), "1100");
    assert_eq!((world.holds("j", "Ready"), &*world.reason("j")), (false, "Outdated"));
    let live = world.live();
    world.report(&live[0], json!({"outdated": false, "refreshes": 1, "healthy": false}));
    world.report(&live[1], json!({"outdated": false, "refreshes": 1}));
    assert_eq!(turns(&mut world), "1110");
    // The change that mends it does not wait for the budget that it takes up.
    world.report(&live[0], json!({"outdated": true}));
    assert_eq!(turns(&mut world), "2110");
}

#[test]
fn a_sticky_disk_outlasts_a_failure_and_an_event_says_when_it_starts_empty() {
    let mut world = world(&["a", "b"]);
    world.apply(job("j", "service", json!({"ephemeralDisk": {"sticky": true}})));
    for node in ["a", "a", "b"] {
        assert!(world.events("StickyDiskEmpty").is_empty());
        let failing = world.converge().live().remove(0);
        world.report(&failing, json!({"phase": "Failed"})).settle();
        assert_eq!(world.pass("20s").converge().nodes(), [node]);
    }
    let [(_, message)] = world.events("StickyDiskEmpty").try_into().unwrap();
    assert!(message.ends_with("an empty disk on node b; slot 0 had its data on node a"), "{message}");
}

#[test]
fn a_successor_that_ends_before_any_launch_does_not_cost_a_slot_its_sticky_disk() {
    let mut world = world(&["a"]);
    let sticky = job("j", "service", json!({"ephemeralDisk": {"sticky": true}}));
    let stopped = |stop: bool| with_spec(sticky.clone(), json!({"stop": stop}));
    world.apply(stopped(false));
    let first = world.converge().live().remove(0);
    world.apply(stopped(true));
    world.converge();
    world.apply(stopped(false));
    let second = world.settle().live().remove(0);
    world.report(&second, json!({"acknowledged": true})).settle();
    world.apply(stopped(true));
    let tasks = json!([{"name": "main", "state": "Stopped"}]);
    world.settle().report(&second, json!({"acknowledged": true, "phase": "Complete", "tasks": tasks})).settle();
    let kept = world.pass("2h").settle().allocations();
    assert!([first, second].iter().all(|it| kept.iter().any(|kept| name(kept) == name(it))), "{kept:?}");
}

#[test]
fn the_allocation_with_a_sticky_disk_stays_until_its_successor_runs() {
    let mut world = world(&["a"]);
    let sticky = job("j", "service", json!({"ephemeralDisk": {"sticky": true}}));
    world.apply(sticky.clone());
    let first = world.converge().live().remove(0);
    world.apply(with_spec(sticky.clone(), json!({"stop": true})));
    assert!(world.converge().live().is_empty());
    assert_eq!(world.pass("2h").settle().names("Allocation"), [name(&first)]);

    world.apply(with_spec(sticky, json!({"stop": false})));
    let second = world.settle().live().remove(0);
    let inherits = |it: &Allocation| it.metadata.labels.as_ref().unwrap().contains_key(INHERITS_DISK_LABEL);
    assert_eq!([inherits(&first), inherits(&second)], [false, true]);
    assert_eq!(world.report(&second, json!({"acknowledged": true})).settle().allocations().len(), 2);
    assert_eq!(world.converge().names("Allocation"), [name(&second)]);
}
