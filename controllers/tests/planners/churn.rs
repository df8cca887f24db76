//! Generated clusters and histories, with a stale view, writes that fail or repeat, and changes of leader.
//!
//! `CHURN_SEEDS=FROM..TO` plays other histories than the usual ones.

use std::collections::HashSet;

use drover_schemas::Allocation;
use fastrand::Rng;
use serde_json::{Value, json};

use crate::guarantees::{is_at_rest, no_overcommit, one_holder};
use crate::world::{Fate, World, command, is_in, job, name, tasks, with_spec};

const NODES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];

fn for_each_seed(usual: u64, play: fn(Rng)) {
    let given = std::env::var("CHURN_SEEDS").ok();
    let (from, to) = given.as_ref().map_or((0, usual), |range| {
        range.split_once("..").map(|(a, b)| (a.parse().unwrap(), b.parse().unwrap())).unwrap()
    });
    for seed in from..to {
        assert!(std::panic::catch_unwind(|| play(Rng::with_seed(seed))).is_ok(), "with seed {seed}");
    }
}

fn faulty_cluster(random: &mut Rng, nodes: &[&str]) -> World {
    let mut world = World::with_nodes(&[]).collecting_after(random.choice(["0s", "1h"]).unwrap());
    nodes.iter().for_each(|node| world.add_node(node, json!({"pool": "on", "zone": random.choice(["x", "y"])})));
    // So that none is collected while it is down.
    nodes.iter().for_each(|node| world.label(node, json!({"cared-for": "yes"})));
    let mut fates = random.fork();
    world.fate = Box::new(move |_| {
        [Fate::Lost, Fate::Lost, Fate::Unconfirmed, Fate::Repeated]
            .get(fates.usize(..20))
            .copied()
            .unwrap_or(Fate::Made)
    });
    world
}

fn update_policy(random: &mut Rng) -> Value {
    let (canary, surge) = (random.choice([0, 0, 1, 9]).unwrap(), random.u32(..3));
    let parallel = random.u32(u32::from(surge == 0)..3);
    json!({"maxParallel": parallel, "maxSurge": surge, "canary": canary, "autoPromote": canary > 0 && random.bool(), "autoRevert": random.bool()})
}

fn service(random: &mut Rng, count: u32) -> Value {
    let checks = json!([{"name": "s", "checks": [{"type": "script", "command": random.choice(["one", "two"])}]}]);
    let group = json!({
        "count": count,
        "tasks": tasks(random.choice(["u", "v", "w"]).unwrap(), random.choice(["200m", "200m", "300m"]).unwrap()),
        "ports": random.bool().then(|| json!([{"name": "p", "static": 80}])),
        "constraints": is_in("pool", &["on"]),
        "distinctHosts": random.u8(..4) == 0,
        "spreads": [{"key": "zone"}],
        "services": random.bool().then_some(checks),
        "disconnect": {"replace": random.u8(..5) > 0},
        "update": update_policy(random),
    });
    job("web", "service", group)
}

fn system(command: &str) -> Value {
    job("daemon", "system", json!({"constraints": is_in("pool", &["on"]), "tasks": tasks(command, "100m")}))
}

fn batch(name: &str, count: Option<u32>) -> Value {
    let group =
        json!({"count": count, "parallelism": 3, "tasks": tasks("add", "300m"), "reschedule": {"attempts": 999}});
    job(name, if count.is_some() { "batch" } else { "sysbatch" }, group)
}

/// One step of the leader: it sees some changes, plans, or has its writes made. Anything can come in between.
fn lead(world: &mut World, random: &mut Rng, check: &mut dyn FnMut(&World)) {
    match random.u8(..4) {
        0 => world.deliver(random.usize(..6)),
        1 => world.plan(),
        2 => world.commit_checking(check),
        _ => {
            world.commit_checking(check);
            world.pass("100ms").deliver(usize::MAX);
            world.plan();
            world.commit_checking(check);
        }
    }
}

struct History {
    world: World,
    random: Rng,
    nodes: &'static [&'static str],
    succeeded: HashSet<(String, u32, String)>,
}

fn slot_of(allocation: &Allocation) -> (String, u32, String) {
    let (index, node) = allocation.spec.slot();
    (allocation.job_name().into(), index, node.into())
}

impl History {
    fn operate(&mut self) {
        let (world, random) = (&mut self.world, &mut self.random);
        let (node, count) = (*random.choice(self.nodes).unwrap(), random.u32(..6));
        let has_web = world.get("Job", "web").is_some();
        match random.u8(..16) {
            0..=2 => world.apply(service(random, count)),
            3 | 4 if has_web => {
                let mut groups = json!(world.job("web").spec.groups);
                groups[0]["count"] = json!(count);
                world.merge("Job", "web", json!({"spec": {"groups": groups}}));
            }
            5 | 6 if has_web => {
                let field = random.choice(["promoted", "promoted", "paused", "cancelled"]).unwrap();
                let _refusal = world.steer("web", json!({field: field != "paused" || random.bool()}));
            }
            7 => world.apply(system(random.choice(["u", "v"]).unwrap())),
            8 => world.apply(batch("sums", Some(count))),
            9 => world.merge(
                "Job",
                random.choice(["sums", "sweep", "daemon"]).unwrap(),
                json!({"spec": {"stop": random.u8(..3) == 0}}),
            ),
            10 => world.delete("Job", random.choice(["web", "urgent", "urgent"]).unwrap()),
            11 => {
                let urgent = job("urgent", "service", json!({"count": random.u32(..3), "tasks": tasks("now", "700m")}));
                world.apply(with_spec(urgent, json!({"priority": 90, "preempt": true})));
            }
            12 | 13 => world.label(node, json!({"pool": random.choice(["on", "on", "off"])})),
            14 => world.merge("Node", node, json!({"spec": {"unschedulable": random.u8(..3) == 0}})),
            _ => world.drain(node, json!(random.bool().then(|| json!({"deadline": random.choice(["10s", "1h"])})))),
        }
    }

    fn upset(&mut self) {
        let (world, random) = (&mut self.world, &mut self.random);
        match (random.u8(..8), random.choice(world.live())) {
            (0..=2, _) => world.set_ready(random.choice(self.nodes).unwrap(), random.bool()),
            (3, _) => world.change_leader(),
            (4, Some(it)) => world.delete("Allocation", name(&it)),
            (5, Some(it)) => _ = world.report(&it, json!({"phase": "Failed"})),
            _ => _ = world.pass(random.choice(["1s", "6s", "20s", "6m"]).unwrap()),
        }
    }

    fn work(&mut self, allocation: &Allocation, finishes: bool) {
        if finishes && allocation.spec.job_type.is_finite() && allocation.should_run() && allocation.status.acknowledged
        {
            self.world.report(allocation, json!({"phase": "Complete", "succeeded": true}));
            assert!(self.succeeded.insert(slot_of(allocation)), "{} has run again", name(allocation));
        } else {
            self.world.obey(allocation);
        }
    }

    fn rest(&mut self) {
        for _ in 0..2 {
            self.world.settle().pass("30s");
        }
        self.world.settle();
    }
}

fn check_safety(world: &World) {
    let live = world.live();
    one_holder(&live).and(no_overcommit(&live)).unwrap();
}

fn play(mut random: Rng) {
    let nodes = &NODES[..random.usize(4..=6)];
    let mut history = History { world: faulty_cluster(&mut random, nodes), random, nodes, succeeded: HashSet::new() };
    for first in [service(&mut history.random, 3), system("u"), batch("sums", Some(4)), batch("sweep", None)] {
        history.world.apply(first);
    }
    for _ in 0..250 {
        match history.random.u8(..12) {
            0 => history.operate(),
            1 => history.upset(),
            2..=4 => {
                for allocation in history.random.choose_multiple(history.world.attended(), 4) {
                    let finishes = history.random.u8(..4) == 0;
                    history.work(&allocation, finishes);
                }
            }
            _ => lead(&mut history.world, &mut history.random, &mut check_safety),
        }
    }

    // Whatever state that has left, the controllers come to rest in it.
    history.world.fate = Box::new(|_| Fate::Made);
    history.rest();
    check_safety(&history.world);
    is_at_rest(&mut history.world).unwrap_or_else(|breach| panic!("{breach}"));

    let world = &mut history.world;
    for node in nodes {
        world.set_ready(node, true);
        world.merge(
            "Node",
            node,
            json!({"metadata": {"labels": {"pool": "on"}}, "spec": {"unschedulable": false, "drain": null}}),
        );
    }
    world.delete("Job", "urgent");
    let last = json!({"count": 3, "tasks": tasks("last", "200m"), "update": {"canary": 1, "autoPromote": true}});
    [job("web", "service", last), system("last"), batch("sums", Some(6)), batch("sweep", None)]
        .into_iter()
        .for_each(|job| world.apply(job));
    for _ in 0..30 {
        history.world.settle().attended().iter().for_each(|it| history.work(it, true));
        check_safety(history.world.settle().pass("12s"));
    }
    let world = history.world.converge();
    for (job, condition) in [("web", "Ready"), ("daemon", "Ready"), ("sums", "Complete"), ("sweep", "Complete")] {
        assert!(world.holds(job, condition), "{job}: {:#?}\n{}", world.job(job).status, world.picture());
    }
    assert_eq!(history.succeeded.len(), 6 + nodes.len());
    assert!(
        world.live().len() == 3 + nodes.len() && world.live().iter().all(|it| command(it) == "last"),
        "{}",
        world.picture()
    );
    is_at_rest(world.pass("2h").settle().pass("2h").settle()).unwrap();
    let writes = world.writes;
    assert_eq!(world.pass("24h").settle().writes, writes, "a converged cluster is left alone");
}

#[test]
fn no_history_doubles_a_slot_overcommits_a_node_or_repeats_finished_work_and_each_converges() {
    for_each_seed(60, play);
}

/// No node fails here and no deadline comes, so every outage is the controllers' own doing.
fn play_within_budget(mut random: Rng) {
    let mut world = faulty_cluster(&mut random, &NODES);
    let (count, update) = (random.u32(2..6), update_policy(&mut random));
    let (budget, cpu) = (update["maxParallel"].as_u64().unwrap() as usize, random.choice(["100m", "1"]).unwrap());
    let version =
        |command: &str| job("web", "service", json!({"count": count, "update": update, "tasks": tasks(command, cpu)}));
    world.apply(version("first"));
    (0..20).for_each(|_| _ = world.pass("1s").converge());
    let mut check = |world: &World| {
        let live = world.live();
        let serving = live.iter().filter(|it| it.should_run() && it.status.healthy == Some(true));
        let slots: HashSet<u32> = serving.map(|it| it.spec.index).collect();
        assert!(slots.len() + budget >= count as usize, "{} with {update}", world.picture());
    };
    for _ in 0..300 {
        match random.u8(..30) {
            0 => world.apply(version(random.choice(["first", "u", "v"]).unwrap())),
            1 | 2 => world.drain(random.choice(NODES).unwrap(), json!(random.bool().then(|| json!({})))),
            3 | 4 => _ = world.steer("web", json!({"promoted": true})),
            5 => {
                _ = world
                    .steer("web", json!({random.choice(["paused", "paused", "cancelled"]).unwrap(): random.bool()}))
            }
            6 => world.change_leader(),
            7..=14 => random.choose_multiple(world.attended(), 3).iter().for_each(|it| world.obey(it)),
            _ => lead(&mut world, &mut random, &mut check),
        }
    }
}

#[test]
fn no_mix_of_updates_and_drains_takes_a_service_below_its_budget() {
    for_each_seed(60, play_within_budget);
}

#[test]
fn a_job_on_nearly_all_of_two_thousand_nodes_converges_while_their_labels_change() {
    let (mut world, mut random) = (World::with_nodes(&[]), Rng::with_seed(1));
    let nodes: Vec<String> = (0..2000).map(|number| format!("n{number}")).collect();
    nodes.iter().for_each(|node| world.add_node(node, json!({"pool": "on"})));
    let version = |count: u32, command: &str| {
        let group = json!({"count": count, "constraints": is_in("pool", &["on"]), "distinctHosts": true, "update": {"maxParallel": 400}, "tasks": tasks(command, "100m")});
        job("web", "service", group)
    };
    world.apply(version(1950, "first"));
    world.converge();
    for step in 0..9 {
        for node in random.choose_multiple(&nodes, 30) {
            world.label(node, json!({"pool": random.choice(["on", "on", "off"]), "load": step.to_string()}));
        }
        match step % 3 {
            0 => world.apply(version(random.u32(1900..2000), &format!("v{step}"))),
            1 => world.apply(version(random.u32(1900..2000), &format!("v{}", step - 1))),
            _ => world.steer("web", json!({"cancelled": true})).unwrap(),
        }
        check_safety(world.obey_all());
    }
    world.apply(version(1850, "last"));
    let live = world.converge().live();
    assert!(world.holds("web", "Ready") && live.iter().all(|it| command(it) == "last"));
    let hosts: HashSet<&String> = live.iter().map(|it| &it.spec.node_name).collect();
    assert_eq!((live.len(), hosts.len()), (1850, 1850));
    assert!(hosts.iter().all(|node| world.get("Node", node).unwrap()["metadata"]["labels"]["pool"] == "on"));
    is_at_rest(&mut world).unwrap();
}
