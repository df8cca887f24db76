//! What is removed, and what stays.

use drover_schemas::JobPhase;
use serde_json::json;

use crate::world::{World, job, tasks, version};

#[test]
fn the_last_failure_of_each_group_stays_with_its_event() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(job("j", "batch", json!({"count": 3, "reschedule": {"attempts": 0}})));
    for (allocation, outcome) in world.converge().live().iter().zip(["Failed", "Failed", "Complete"]) {
        let tasks = json!([{"name": "t", "lastOutput": format!("slot {}", allocation.spec.index)}]);
        world
            .pass("1s")
            .report(allocation, json!({"phase": outcome, "succeeded": outcome == "Complete", "tasks": tasks}))
            .settle();
    }
    assert_eq!(world.pass("59m").settle().allocations().len(), 3);
    let [kept] = world.pass("2h").settle().allocations().try_into().unwrap();
    assert_eq!((&*kept.status.tasks[0].last_output, world.names("Event").len()), ("slot 1", 1));
    assert_eq!(world.events("AllocationFailed").len(), 1);
    world.delete("Job", "j");
    assert!(world.settle().allocations().is_empty() && world.names("Event").is_empty());
}

#[test]
fn versions_go_by_count_and_by_age_but_not_the_last_good_one() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(version("good", 1, json!({})));
    world.converge();
    (2..=15).for_each(|number| _ = (world.apply(version(&format!("v{number}"), 1, json!({}))), world.settle()));
    assert_eq!((world.names("JobVersion").len(), world.names("Deployment").len()), (11, 11));
    world.converge().pass("1h").settle();
    assert_eq!([world.names("JobVersion"), world.names("Deployment")], [["j-v1", "j-v15"]; 2]);
}

#[test]
fn a_dead_node_goes_unless_an_operator_has_cordoned_drained_or_labelled_it() {
    let names = ["alive", "cordoned", "drained", "labelled", "plain", "self-drained", "self-labelled", "unlabelled"];
    let mut world = World::with_nodes(&names);
    world.merge("Node", "cordoned", json!({"spec": {"unschedulable": true}}));
    world.drain("drained", json!({}));
    world.drain("self-drained", json!({"byAgent": true}));
    world.label("labelled", json!({"rack": "7"}));
    world.label("self-labelled", json!({"own/load": "7"}));
    world.label("unlabelled", json!({"name": null}));
    names[1..].iter().for_each(|name| world.set_ready(name, false));
    assert_eq!(world.settle().pass("59m").settle().names("Node"), names);
    assert_eq!(world.pass("1m").settle().names("Node"), ["alive", "cordoned", "drained", "labelled", "unlabelled"]);
}

#[test]
fn a_dead_node_stays_while_its_work_is_within_lost_after() {
    let mut world = World::with_nodes(&["a"]).collecting_after("0s");
    world.apply(job("j", "batch", json!({})));
    world.converge().set_ready("a", false);
    assert_eq!(world.settle().pass("4m").settle().nodes(), ["a"]);
    assert!(world.pass("1m").settle().names("Node").is_empty() && world.allocations().is_empty());
}

#[test]
fn collection_makes_none_of_a_hundred_thousand_slots_run_again_when_every_other_fails() {
    const SLOTS: usize = 100_000;
    let mut world = World::with_nodes(&["a"]);
    world.apply(job("j", "batch", json!({"count": SLOTS, "reschedule": {"attempts": 0}, "tasks": tasks("run", "1m")})));
    world.merge("Node", "a", json!({"status": {"capacity": {"memory": "1Ti"}}}));
    let (mut runs, mut most_kept) = (vec![0; SLOTS], 0);
    for round in 1.. {
        world.round();
        for name in std::mem::take(&mut world.created) {
            let index = world.get("Allocation", &name).unwrap()["spec"]["index"].as_u64().unwrap() as usize;
            runs[index] += 1;
            let status = json!({"phase": (["Complete", "Failed"][index % 2]), "succeeded": index.is_multiple_of(2), "acknowledged": true});
            world.merge("Allocation", &name, json!({"status": status}));
        }
        most_kept = most_kept.max(world.all("Allocation").count());
        if round % 200 == 0 {
            world.change_leader();
        }
        if !world.is_busy() {
            break;
        }
    }
    assert!(runs.iter().all(|runs| *runs == 1));
    assert!(most_kept < 5000, "{most_kept} allocations were stored at once");
    let status = world.job("j").status;
    assert_eq!((status.phase, status.groups[0].complete, status.groups[0].failed), (JobPhase::Failed, 50_000, 50_000));
    assert!(json!(status).to_string().len() < 40_000);

    assert_eq!(world.pass("2h").settle().allocations().len(), 1);
    world.change_leader();
    assert!(world.settle().created.is_empty());
}
