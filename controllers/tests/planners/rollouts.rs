//! Rolling updates, surges, canaries, reverts, and what an operator can do to them.

use drover_schemas::{Allocation, DeploymentPhase};
use serde_json::{Value, json};

use crate::world::{World, command, job, name, tasks, version, with_spec};

/// Three copies of `a` are healthy, and `b` has just been applied.
fn updating(update: Value) -> World {
    let mut world = World::with_nodes(&["x", "y", "z"]);
    world.apply(version("a", 3, update.clone()));
    world.converge().apply(version("b", 3, update));
    world.settle();
    world
}

fn first(world: &World, runs: &str) -> Allocation {
    world.live().into_iter().find(|it| command(it) == runs && it.should_run()).unwrap()
}

/// Lets `runs` fail wherever it starts, until the rollout has ended.
fn break_version(world: &mut World, runs: &str) {
    for _ in 0..10 {
        for allocation in world.settle().attended() {
            match command(&allocation) == runs && allocation.should_run() {
                true => _ = world.report(&allocation, json!({"phase": "Failed", "message": "boom"})),
                false => world.obey(&allocation),
            }
        }
        world.settle().pass("10s");
    }
}

#[test]
fn a_surge_starts_the_new_one_before_the_old_one_stops() {
    let mut world = updating(json!({"maxSurge": 1, "maxParallel": 0}));
    for expected in ["0a 0b+ 1a 2a", "0a- 0b 1a 2a", "0b 1a 1b+ 2a", "0b 1a- 1b 2a"] {
        assert_eq!(world.picture(), expected);
        world.obey_all();
    }
    assert_eq!(world.converge().deployment("j-v2").status.phase, DeploymentPhase::Successful);
    assert_eq!(world.job("j").status.stable_version, Some(2));
}

#[test]
fn without_room_for_a_surge_the_budget_decides() {
    for (budget, expected, reason) in [(1, "0b 1b", ""), (0, "0a 1a", "NoRoomToReplace")] {
        let mut world = World::with_nodes(&["x"]);
        for command in ["a", "b"] {
            let update = json!({"maxSurge": 1, "maxParallel": budget});
            world.apply(job("j", "service", json!({"count": 2, "update": update, "tasks": tasks(command, "500m")})));
            world.converge();
        }
        assert_eq!((world.picture(), world.reason("j")), (expected.into(), reason.into()));
        world.add_node("y", json!({}));
        assert_eq!(world.converge().picture(), "0b 1b");
    }
}

#[test]
fn canaries_wait_for_a_promotion_which_needs_them_healthy() {
    let mut world = updating(json!({"canary": 1}));
    assert!(world.steer("j", json!({"promoted": true})).unwrap_err().contains("only 0 of its 1 canaries are healthy"));
    assert_eq!(world.converge().pass("1h").converge().picture(), "0a 0b? 1a 2a", "waiting for an operator is not late");
    assert_eq!(world.reason("j"), "AwaitingPromotion");
    let canary = first(&world, "b");
    world.steer("j", json!({"promoted": true})).unwrap();
    assert_eq!(world.settle().picture(), "0a- 0b 1a- 2a");
    assert_eq!((world.converge().picture(), name(&world.live()[0])), ("0b 1b 2b".into(), name(&canary)));
    assert!(world.steer("j", json!({"paused": true})).unwrap_err().contains("it has ended as Successful"));
}

#[test]
fn blue_green_switches_all_slots_at_once_and_can_promote_itself() {
    let mut world = updating(json!({"canary": 9, "autoPromote": true}));
    let all_but_one = world.live().into_iter().filter(|it| it.spec.canary).skip(1);
    all_but_one.for_each(|it| world.obey(&it));
    assert_eq!(world.settle().picture(), "0a 0b? 1a 1b? 2a 2b?");
    assert_eq!(world.obey_all().picture(), "0a- 0b 1a- 1b 2a- 2b");
}

#[test]
fn a_group_without_canaries_waits_for_those_of_another() {
    let mut world = World::with_nodes(&["x"]);
    for command in ["a", "b"] {
        let mut both = version(command, 1, json!({"canary": 1}));
        both["spec"]["groups"]
            .as_array_mut()
            .unwrap()
            .push(json!({"name": "h", "tasks": tasks(&format!("h{command}"), "1m")}));
        world.apply(both);
        world.converge();
    }
    assert_eq!(world.pass("1h").converge().picture(), "0a 0ha 0b?");
    world.steer("j", json!({"promoted": true})).unwrap();
    assert_eq!(world.converge().picture(), "0b 0hb");
}

/// Nomad 8671.
#[test]
fn a_waiting_canary_does_not_suppress_repair() {
    let mut world = updating(json!({"canary": 1}));
    let canary = first(world.converge(), "b").spec.node_name;
    ["x", "y", "z"].into_iter().filter(|node| *node != canary).for_each(|node| world.set_ready(node, false));
    assert_eq!(world.pass("5s").converge().nodes(), [&*canary; 4]);
    assert_eq!(world.live().iter().map(command).filter(|it| *it == "a").count(), 3);
    assert_eq!(world.reason("j"), "AwaitingPromotion");
}

/// Nomad 5619.
#[test]
fn a_replacement_outside_a_rollout_has_the_last_promoted_version() {
    for update in [json!({}), json!({"canary": 1}), json!({"maxSurge": 1})] {
        let mut world = updating(update.clone());
        break_version(&mut world, "b");
        assert_eq!(world.deployment("j-v2").status.phase, DeploymentPhase::Failed, "{update}");
        world.pass("2h").converge().drain("y", json!({}));
        world.converge().change_leader();
        world.set_ready("z", false);
        world.apply(version("b", 4, update.clone()));
        assert_eq!(world.pass("5s").converge().picture(), "0a 1a 2a 3a", "{update}");
        assert_eq!((world.nodes(), world.reason("j")), (vec!["x".to_owned(); 4], "RolloutFailed".into()));
    }
}

/// Nomad 17842.
#[test]
fn the_replacement_of_a_drained_canary_is_a_canary() {
    let mut world = updating(json!({"canary": 1}));
    let canary = first(world.converge(), "b");
    world.drain(&canary.spec.node_name, json!({}));
    let replacement = first(world.converge(), "b");
    assert!(replacement.spec.canary && replacement.spec.node_name != canary.spec.node_name);
    world.steer("j", json!({"promoted": true})).unwrap();
    assert_eq!(world.converge().picture(), "0b 1b 2b");
}

/// Nomad 10465.
#[test]
fn a_canary_that_never_gets_healthy_is_reverted_by_a_new_leader_with_no_event() {
    let mut world = updating(json!({"canary": 1, "autoRevert": true}));
    let (canary, old) = (first(&world, "b"), first(&world, "a"));
    world.report(&canary, json!({"phase": "Running"})).settle().pass("5m").change_leader();
    assert_eq!(world.settle().pass("4m59s").settle().picture(), "0a 0b? 1a 2a");
    assert_eq!(world.pass("1s").settle().picture(), "0a 0b- 1a 2a");
    assert_eq!((world.converge().job("j").status.version, name(&world.live()[0])), (3, name(&old)));
    assert!(world.holds("j", "Ready") && world.events("Reverted")[0].1.starts_with("version 2 has failed"));
}

#[test]
fn a_revert_goes_to_the_last_good_version_and_its_count_and_happens_once() {
    let update = json!({"autoRevert": true});
    let mut world = updating(update.clone());
    let mut restarted = version("c", 2, update);
    restarted["spec"]["restartedAt"] = json!(world.time());
    world.apply(restarted);
    break_version(&mut world, "c");
    assert_eq!((world.picture(), world.job("j").status.version), ("0a 1a 2a".into(), 4), "b was never good");
    assert_eq!(world.job("j").spec.restarted_at, None);

    world.apply(version("d", 2, json!({"autoRevert": true})));
    world.obey_all();
    for _ in 0..40 {
        world.settle().live().iter().for_each(|it| _ = world.report(it, json!({"phase": "Failed"})));
        world.settle().pass("1m");
    }
    assert!(world.job("j").status.version <= 6 && world.holds("j", "Failed"), "{:?}", world.job("j").status);
}

#[test]
fn a_pause_holds_the_rollout_and_its_deadline_and_a_cancel_ends_it_where_it_is() {
    let mut world = updating(json!({}));
    world.obey_all().steer("j", json!({"paused": true})).unwrap();
    assert_eq!(world.converge().pass("1h").converge().picture(), "0b 1a 2a");
    assert_eq!((world.deployment("j-v2").status.phase, world.reason("j")), (DeploymentPhase::Paused, "Paused".into()));
    world.steer("j", json!({"paused": false})).unwrap();
    assert_eq!(world.settle().picture(), "0b 1a- 2a");
    world.steer("j", json!({"cancelled": true})).unwrap();
    assert_eq!((world.converge().picture(), world.reason("j")), ("0b 1a 2a".into(), "RolloutCancelled".into()));
    assert!(world.steer("j", json!({"promoted": true})).is_err());
}

#[test]
fn new_checks_restart_nothing_and_are_still_rolled_out_within_the_budget() {
    let mut world = World::with_nodes(&["x"]);
    let checked = |path: &str| {
        let services = json!([{"name": "s", "port": "p", "checks": [{"type": "http", "path": path}]}]);
        job(
            "j",
            "service",
            json!({"count": 3, "ports": [{"name": "p"}], "services": services, "update": {"autoRevert": true}}),
        )
    };
    let paths = |world: &mut World| {
        world.settle().live().iter().map(|it| it.spec.group.services[0].checks[0].path().to_owned()).collect::<String>()
    };
    world.apply(checked("/a"));
    world.converge().apply(checked("/b"));
    assert_eq!(paths(&mut world), "/b/a/a", "the verdict of the old checks does not count for the new");
    assert_eq!(paths(world.converge()), "/b/b/b");

    world.apply(checked("/c"));
    let tried = world.settle().live().remove(0);
    world.report(&tried, json!({"healthy": false, "checksHash": tried.spec.group.checks_hash()}));
    assert_eq!((paths(&mut world), world.converge().created.len()), ("/b/b/b".into(), 3));
}

#[test]
fn a_job_that_is_stopped_in_a_rollout_gets_a_new_one_when_it_starts() {
    let mut world = updating(json!({"canary": 1}));
    world.merge("Job", "j", json!({"spec": {"stop": true}}));
    assert_eq!(world.converge().deployment("j-v2").status.phase, DeploymentPhase::Cancelled);
    world.merge("Job", "j", json!({"spec": {"stop": false}}));
    assert_eq!((world.converge().picture(), world.job("j").status.stable_version), ("0b 1b 2b".into(), Some(2)));
}

#[test]
fn a_rollout_whose_room_is_taken_by_another_job_gives_up_no_more_than_its_budget() {
    let mut world = World::with_nodes(&["x"]).collecting_after("0s");
    let filling = |command| job("j", "service", json!({"count": 4, "tasks": tasks(command, "250m")}));
    world.apply(filling("a"));
    world.converge().apply(with_spec(
        job("queue", "batch", json!({"count": 9, "tasks": tasks("q", "250m")})),
        json!({"priority": 60}),
    ));
    world.converge().apply(filling("b"));
    assert_eq!(world.converge().pass("1h").converge().picture(), "1a 2a 3a 0q");
}

#[test]
fn a_rollout_that_was_only_late_goes_on_unless_it_is_cancelled() {
    for (is_cancelled, expected) in [(false, "0b 1b 2b"), (true, "0a 1a 2a")] {
        let mut world = updating(json!({}));
        assert_eq!(world.pass("10m").settle().deployment("j-v2").status.phase, DeploymentPhase::Failed);
        world.steer("j", json!({"cancelled": is_cancelled})).unwrap();
        assert_eq!(world.converge().picture(), expected);
        assert_eq!(world.job("j").status.stable_version, Some(if is_cancelled { 1 } else { 2 }));
    }
}

#[test]
fn a_version_that_fits_nowhere_gives_its_slot_back_at_the_progress_deadline() {
    let mut world = World::with_nodes(&["x"]);
    for (command, cpu) in [("a", "100m"), ("b", "2")] {
        world.apply(job("j", "service", json!({"count": 2, "tasks": tasks(command, cpu)})));
        world.converge();
    }
    assert_eq!((world.picture(), world.pass("10m").converge().picture()), ("1a".into(), "0a 1a".into()));
}

#[test]
fn scaling_away_its_failures_does_not_clear_a_rejected_version() {
    for is_cancelled in [false, true] {
        let mut world = updating(json!({}));
        let second = world.obey_all().obey_all().obey_all().live().remove(1);
        match is_cancelled {
            true => world.steer("j", json!({"cancelled": true})).unwrap(),
            false => _ = world.report(&second, json!({"phase": "Running", "healthy": false})),
        }
        // Or else scaling down would keep this one.
        let good = world.settle().live().remove(2);
        world.report(&good, json!({"healthy": false}));
        [1, 3]
            .into_iter()
            .for_each(|count| _ = (world.settle().apply(version("b", count, json!({}))), world.converge()));
        assert_eq!((world.picture(), world.job("j").status.stable_version), ("0b 1a 2a".into(), Some(1)));
    }
}

#[test]
fn failures_from_before_are_not_held_against_a_version_that_changes_no_process() {
    let mut world = World::with_nodes(&["x", "y", "z"]);
    let good = version("a", 1, json!({"autoRevert": true}));
    world.apply(good.clone());
    for _ in 0..2 {
        let failing = first(world.pass("10s").converge(), "a");
        world.report(&failing, json!({"phase": "Failed"})).settle();
    }
    world.apply(with_spec(good, json!({"constraints": crate::world::is_in("name", &["z"])})));
    assert_eq!((world.settle().pass("10s").converge().nodes(), world.job("j").status.version), (vec!["z".into()], 2));
}

#[test]
fn a_replacement_that_loses_its_room_still_counts_against_the_budget() {
    let mut world = World::with_nodes(&["x"]);
    let filling = |command| job("j", "service", json!({"count": 2, "tasks": tasks(command, "500m")}));
    world.apply(filling("a"));
    world.converge().apply(filling("b"));
    let replacement = first(world.obey_all(), "b");
    world.apply(job("queue", "batch", json!({"tasks": tasks("q", "500m")})));
    world.settle().report(&replacement, json!({"phase": "Failed"}));
    assert_eq!(world.converge().pass("5s").converge().picture(), "1a 0q");
}
