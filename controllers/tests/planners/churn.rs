//! Generated histories, with lost writes and changes of leader.

use std::collections::{BTreeMap, HashSet};

use drover_schemas::{Allocation, Condition, Duration};
use serde_json::json;

use crate::world::{World, job, name, tasks};

const NODES: [&str; 3] = ["a", "b", "c"];

fn assert_one_holder_and_no_overcommit(live: &[Allocation]) {
    let (mut slots, mut ports, mut cpu) = (HashSet::new(), HashSet::new(), BTreeMap::<&str, u64>::new());
    for it in live {
        assert!(slots.insert((&it.metadata.owner_references.as_ref().unwrap()[0].uid, it.spec.index)), "{}", name(it));
        assert!(it.spec.ports.values().all(|port| ports.insert((&it.spec.node_name, port))), "{}", name(it));
        *cpu.entry(&it.spec.node_name).or_default() += it.spec.group.resources().cpu.0;
    }
    assert!(cpu.values().all(|used| *used <= 1000), "{cpu:?}");
}

fn play(seed: u64) {
    let (mut world, mut random) = (World::with_nodes(&NODES), fastrand::Rng::with_seed(seed));
    let mut losses = random.fork();
    (world.loses, world.gc_after) = (Box::new(move || losses.u8(..5) == 0), Duration::ZERO);
    let service = |count: u32, command: &str| {
        job(
            "web",
            "service",
            json!({"count": count, "tasks": tasks(command, "300m"), "ports": [{"name": "p", "static": 80}]}),
        )
    };
    let batch = |count: u32| {
        job("sums", "batch", json!({"count": count, "tasks": tasks("add", "400m"), "reschedule": {"attempts": 999}}))
    };
    let mut succeeded = HashSet::new();
    let mut check = |world: &mut World, finished: Option<&Allocation>| {
        let live = world.live();
        assert_one_holder_and_no_overcommit(&live);
        for it in live.iter().filter(|it| it.job_name() == "sums") {
            assert!(!succeeded.contains(&it.spec.index), "slot {} runs again", it.spec.index);
        }
        if let Some(allocation) = finished.filter(|it| it.job_name() == "sums" && it.should_run()) {
            world.report(allocation, json!({"phase": "Complete", "succeeded": true}));
            succeeded.insert(allocation.spec.index);
        }
    };

    world.apply(batch(4));
    for _ in 0..80 {
        let some = random.choice(world.live());
        match (random.u8(..20), &some) {
            (0, _) => world.apply(service(random.u32(..4), random.choice(["one", "two"]).unwrap())),
            (1, _) => world.apply(batch(random.u32(..7))),
            (2, _) => world.merge("Job", "sums", json!({"spec": {"stop": random.bool()}})),
            (3, _) => world.delete("Job", "web"),
            (4, _) => world.set_ready(random.choice(NODES).unwrap(), random.bool()),
            (5, _) => world.change_leader(),
            (6, _) => _ = world.pass(random.choice(["1s", "20s", "6m"]).unwrap()),
            (7, Some(it)) => world.delete("Allocation", name(it)),
            (8, Some(it)) => _ = world.report(it, json!({"phase": "Failed"})),
            (9 | 10, Some(it)) => world.obey(it),
            (11, Some(it)) => check(&mut world, Some(it)),
            _ => world.round(),
        }
        check(&mut world, None);
    }

    world.loses = Box::new(|| false);
    NODES.iter().for_each(|node| world.set_ready(node, true));
    world.apply(service(3, "last"));
    world.apply(batch(6));
    world.merge("Job", "sums", json!({"spec": {"stop": false}}));
    for _ in 0..20 {
        world.obey_all().live().iter().for_each(|it| check(&mut world, Some(it)));
        world.obey_all().obey_all().pass("5m");
    }
    assert!(world.settle().job("web").status.conditions.holds(Condition::READY), "{:?}", world.job("web").status);
    assert!(world.job("sums").status.conditions.holds(Condition::COMPLETE), "{:?}", world.job("sums").status);
    assert_eq!(succeeded.len(), 6);

    let writes = world.writes;
    world.change_leader();
    assert_eq!(world.settle().pass("1h").settle().writes, writes, "a converged cluster is left alone");
}

#[test]
fn no_history_doubles_a_slot_overcommits_a_node_or_repeats_finished_work_and_each_converges() {
    for seed in 0..60 {
        println!("seed {seed}");
        play(seed);
    }
}
