//! A job that is nearly as large as the store allows still has a status.

use drover_schemas::JobPhase;
use drover_schemas::protocol::Verb;
use serde_json::{Value, json};

use crate::world::{Fate, World, job};

const ROOM: usize = 60 << 10;

/// It refuses a job's status that is larger than the room which `padded` leaves.
fn strict_world() -> World {
    let mut world = World::with_nodes(&["a"]);
    world.fate = Box::new(|write| {
        let is_too_large = write.verb == Verb::SetStatus && write.body.get().len() > ROOM;
        if is_too_large { Fate::Refused } else { Fate::Made }
    });
    world
}

/// With a group of no slots that takes it to the largest size which the server admits.
fn padded(mut job: Value) -> Value {
    let args = vec!["x".repeat(1 << 10); 1440 - (job.to_string().len() >> 10)];
    let task = json!({"name": "t", "driver": "raw_exec", "config": {"command": "run", "args": args}});
    job["spec"]["groups"].as_array_mut().unwrap().push(json!({"name": "pad", "count": 0, "tasks": [task]}));
    job
}

#[test]
fn a_huge_job_whose_every_slot_fails_tries_fewer_again_at_a_time_and_completes() {
    let mut world = strict_world();
    let tasks = json!([{"name": "t", "driver": "raw_exec", "config": {"command": "run"}, "resources": {"cpu": "1m", "memory": "8Mi"}}]);
    world.apply(padded(job("j", "batch", json!({"count": 700, "tasks": tasks}))));
    world.settle().live().iter().for_each(|it| _ = world.report(it, json!({"phase": "Failed"})));
    for _ in 0..15 {
        let retried = world.settle().pass("5s").settle().live();
        retried.iter().for_each(|it| _ = world.report(it, json!({"phase": "Complete", "succeeded": true})));
    }
    assert_eq!(world.settle().job("j").status.phase, JobPhase::Complete);
}

#[test]
fn a_huge_job_shortens_its_explanations_and_keeps_its_reasons() {
    let mut world = strict_world();
    let constraints =
        json!([{"key": "zone", "operator": "In", "values": Vec::from_iter((0..4).map(|n| format!("{n:x>60}")))}]);
    let mut many = job("j", "service", json!({"constraints": constraints}));
    let group =
        |number: usize| crate::world::with(many["spec"]["groups"][0].clone(), json!({"name": format!("g{number}")}));
    many["spec"]["groups"] = (0..99).map(group).collect();
    world.apply(padded(many));
    let groups = world.settle().job("j").status.groups;
    assert!(groups.len() == 100 && groups[..99].iter().all(|it| it.reason == "Unplaced" && !it.message.is_empty()));
}
