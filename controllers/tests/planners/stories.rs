//! One behaviour each.

use drover_schemas::{AllocationPhase, JobPhase};
use serde_json::json;

use crate::world::{Fate, World, job, name, tasks};

#[test]
fn copies_spread_and_different_jobs_pack() {
    let mut world = World::with_nodes(&["a", "b", "c"]);
    world.apply(job("one", "service", json!({"count": 2})));
    world.apply(job("two", "service", json!({})));
    assert_eq!(world.settle().nodes(), ["a", "b", "a"]);
}

#[test]
fn ports_are_reserved_until_their_process_is_seen_gone() {
    let mut world = World::with_nodes(&["a"]);
    let ports = json!({"ports": [{"name": "fixed", "static": 80}, {"name": "any"}]});
    world.apply(job("first", "service", ports.clone()));
    world.apply(job("second", "service", ports));
    let first = world.obey_all().live().remove(0);
    assert!((20_000..32_000).contains(&first.spec.ports["any"]));
    assert_eq!(
        world.job("second").status.groups[0].message,
        "the only node does not fit: port 80 (in use) rules out 1"
    );
    world.delete("Job", "first");
    assert_eq!(world.settle().live().len(), 1, "it has only been told to stop");
    assert_eq!(world.obey_all().live()[0].job_name(), "second");
}

#[test]
fn back_off_doubles_to_its_limit_survives_a_new_leader_and_is_forgiven() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(job("j", "service", json!({"reschedule": {"delay": "2s", "maxDelay": "5s"}})));
    let fail_and_wait = |world: &mut World, almost: &str| {
        let allocation = world.settle().live().remove(0);
        world.report(&allocation, json!({"phase": "Failed", "message": "boom"})).settle().change_leader();
        assert!(world.settle().pass(almost).settle().live().is_empty());
        assert!(world.job("j").status.groups[0].message.contains("boom; the next attempt is at"));
        assert_eq!(world.pass("1s").settle().live().len(), 1);
    };
    ["1s", "3s", "4s", "4s"].into_iter().for_each(|almost| fail_and_wait(&mut world, almost));
    world.obey_all().pass("5s").settle();
    fail_and_wait(&mut world, "1s");
    fail_and_wait(&mut world, "3s");
    assert_eq!(world.allocations().len(), 6, "a slot keeps five that have finished");
}

#[test]
fn a_lost_batch_slot_runs_again_only_if_its_group_allows() {
    for (replace, expected) in [(true, vec!["b"]), (false, vec![])] {
        let mut world = World::with_nodes(&["a", "b"]);
        world.apply(job("j", "batch", json!({"disconnect": {"replace": replace}})));
        let lost = world.obey_all().live().remove(0);
        world.set_ready("a", false);
        assert_eq!(world.settle().pass("4m59s").settle().nodes(), ["a"]);
        assert_eq!(world.pass("1s").settle().nodes(), expected);
        assert_eq!(world.job("j").status.phase == JobPhase::Failed, !replace);

        world.report(&lost, json!({"phase": "Complete", "succeeded": true})).obey_all();
        assert_eq!(world.allocations()[0].status.phase, AllocationPhase::Lost, "a final phase never changes");
        assert_eq!(world.job("j").status.phase, JobPhase::Complete, "a late success counts, and ends the replacement");
    }
}

#[test]
fn a_deleted_allocation_stays_until_its_outcome_is_stored() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(job("j", "batch", json!({})));
    let allocation = world.obey_all().live().remove(0);
    world.delete("Allocation", name(&allocation));
    world.settle().report(&allocation, json!({"phase": "Complete", "succeeded": true})).round();
    assert_eq!(world.allocations().len(), 1);
    assert!(world.settle().allocations().is_empty());
    assert_eq!(world.job("j").status.phase, JobPhase::Complete);
}

#[test]
fn a_rollout_keeps_to_max_parallel_and_fails_at_its_deadline_under_a_new_leader() {
    let mut world = World::with_nodes(&["a", "b"]);
    let version = |command| {
        job("j", "service", json!({"count": 5, "update": {"maxParallel": 2}, "tasks": tasks(command, "100m")}))
    };
    let stopping = |world: &mut World| world.settle().live().iter().filter(|it| !it.should_run()).count();
    world.apply(version("old"));
    world.obey_all().apply(version("new"));
    assert_eq!(stopping(&mut world), 2);
    assert_eq!(stopping(world.obey_all()), 0, "their successors are not healthy yet");

    let (first, second) = (world.live().remove(0), world.live().remove(1));
    world.report(&second, json!({"phase": "Running"})).settle().pass("10s").obey(&first);
    assert_eq!(stopping(&mut world), 1);
    world.change_leader();
    let phase = |world: &mut World| world.settle().get("Deployment", "j-v2").unwrap()["status"]["phase"].clone();
    assert_eq!(phase(world.settle().pass("9m59s")), "Running");
    assert_eq!(phase(world.pass("1s")), "Failed");
    assert_eq!(
        world.converge().picture(),
        "0new 1new 2old 3old 4old",
        "one of its allocations ran and was not healthy"
    );
}

#[test]
fn a_version_that_has_proved_unhealthy_goes_no_further_even_if_it_recovers() {
    let mut world = World::with_nodes(&["a"]);
    let version = |command| job("j", "service", json!({"count": 2, "tasks": tasks(command, "100m")}));
    world.apply(version("old"));
    world.obey_all().apply(version("new"));
    let first = world.obey_all().live().remove(0);
    world.report(&first, json!({"phase": "Running", "healthy": false})).obey_all();
    assert!(world.live().iter().all(|it| it.should_run()));
    assert!(world.job("j").status.groups[0].message.contains("was not healthy by its healthyDeadline"));
}

#[test]
fn changed_constraints_move_only_what_no_longer_fits_and_changed_labels_move_nothing() {
    let mut world = World::with_nodes(&["a", "b"]);
    world.apply(job("j", "service", json!({"count": 2})));
    let on_b = world.obey_all().live().remove(1);
    world.apply(job("j", "service", json!({"constraints": [{"key": "name", "operator": "In", "values": ["b"]}]})));
    assert_eq!(world.obey_all().obey_all().nodes(), ["b", "b"]);
    assert_eq!(name(&world.live()[1]), name(&on_b));
    world.merge("Node", "b", json!({"metadata": {"labels": {"name": "renamed"}}}));
    world.change_leader();
    assert!(world.settle().live().iter().all(|it| it.should_run()));
}

#[test]
fn a_node_is_down_only_when_every_live_server_misses_its_present_session() {
    let mut world = World::with_nodes(&["a", "b", "c"]);
    let down = |world: &mut World| -> Vec<&str> {
        world.settle();
        ["a", "b", "c"]
            .into_iter()
            .filter(|node| world.get("Node", node).unwrap()["status"]["conditions"][0]["status"] == "False")
            .collect()
    };
    world.merge("Node", "c", json!({"status": {"session": 1}}));
    world.publish("one", "a:0,b:0,c:0");
    world.publish("two", "a:0,c:0");
    assert_eq!(down(&mut world), ["a"]);
    world.pass("9s").publish("one", "b:0,c:0");
    assert_eq!(down(&mut world), ["a"]);
    assert_eq!(down(world.pass("1s")), ["a", "b"], "the server that heard b is dead");
}

#[test]
fn a_deadline_that_passed_while_no_server_listened_waits_for_the_agents() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(job("j", "batch", json!({})));
    world.obey_all().set_ready("a", false);
    world.settle().pass("1h").change_leader();
    assert_eq!(world.settle().pass("4s").settle().nodes(), ["a"]);
    assert!(world.pass("1s").settle().live().is_empty());
}

#[test]
fn a_late_report_of_one_tasks_success_keeps_it_out_of_the_replacement() {
    let mut world = World::with_nodes(&["a"]);
    let task = |name| json!({"name": name, "driver": "raw_exec", "config": {"command": "run"}});
    world.apply(job("j", "batch", json!({"tasks": [task("first"), task("second")]})));
    let lost = world.obey_all().live().remove(0);
    world.set_ready("a", false);
    world
        .settle()
        .pass("5m")
        .settle()
        .report(&lost, json!({"phase": "Failed", "tasks": [{"name": "first", "state": "Succeeded"}]}))
        .set_ready("a", true);
    assert_eq!(json!(world.settle().live()[0].spec.done_tasks), json!(["first"]));
}

#[test]
fn a_slot_without_room_holds_up_only_a_rollout_that_needs_more() {
    for (cpu, expected) in [("300m", 3), ("2", 0)] {
        let mut world = World::with_nodes(&["a"]);
        world.apply(job("j", "service", json!({"count": 3, "tasks": tasks("run", "500m")})));
        world.obey_all().apply(job("j", "service", json!({"tasks": tasks("run", cpu)})));
        (0..8).for_each(|_| _ = world.obey_all());
        assert_eq!((world.job("j").status.groups[0].healthy, world.live().len()), (expected, expected.max(2) as usize));
    }
}

/// A hundred groups share the room for failing slots, so each has forty entries.
fn wide(count: u32) -> serde_json::Value {
    let mut wide = job("j", "batch", json!({"count": count, "tasks": tasks("run", "1m")}));
    let idle = (1..100).map(|n| json!({"name": format!("idle-{n}"), "count": 0, "tasks": tasks("run", "1m")}));
    wide["spec"]["groups"].as_array_mut().unwrap().extend(idle);
    wide
}

#[test]
fn failing_slots_take_turns_when_the_status_has_no_room_for_them_all() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(wide(50));
    world.settle().live().iter().for_each(|it| _ = world.report(it, json!({"phase": "Failed"})));
    assert_eq!(world.settle().job("j").status.groups[0].history.retries.len(), 40);
    for expected in [40, 10] {
        let live = world.pass("5s").settle().live();
        assert_eq!(live.len(), expected);
        live.iter().for_each(|it| _ = world.report(it, json!({"phase": "Complete", "succeeded": true})));
    }
    assert_eq!(world.settle().job("j").status.phase, JobPhase::Complete);
}

#[test]
fn slots_that_have_been_scaled_away_take_no_turn_from_those_that_fail_later() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(wide(50));
    let all = world.settle().live();
    all[10..].iter().for_each(|it| _ = world.report(it, json!({"phase": "Failed"})));
    world.settle().apply(wide(1));
    world.converge().report(&all[0], json!({"phase": "Failed"})).settle();
    assert_eq!(world.pass("5s").settle().live().len(), 1);
}

#[test]
fn a_late_success_is_stored_before_its_allocation_is_collected() {
    let mut world = World::with_nodes(&["a"]);
    let sized = |count: u32| job("j", "batch", json!({"count": count}));
    world.apply(sized(1));
    let lost = world.converge().live().remove(0);
    world.merge("Node", "a", json!({"spec": {"unschedulable": true}}));
    world.set_ready("a", false);
    world.pass("5m").settle().apply(sized(0));
    world.settle().pass("1h").report(&lost, json!({"phase": "Complete", "succeeded": true}));
    world.fate = Box::new(|write| if write.resource == "jobs" { Fate::Lost } else { Fate::Made });
    world.settle().fate = Box::new(|_| Fate::Made);
    world.apply(sized(1));
    assert_eq!(world.settle().job("j").status.phase, JobPhase::Complete);
}

/// Nomad 12147.
#[test]
fn attempts_belong_to_the_slot_and_outlive_its_allocations_an_update_and_a_leader() {
    let mut world = World::with_nodes(&["a", "b"]).collecting_after("0s");
    let policy = |delay| job("j", "service", json!({"reschedule": {"attempts": 2, "delay": delay}}));
    let mut places = Vec::new();
    for delay in ["1s", "2s", "3s"] {
        world.apply(policy(delay));
        let allocation = world.pass("1m").settle().live().remove(0);
        world.report(&allocation, json!({"phase": "Failed"})).settle().delete("Allocation", name(&allocation));
        world.settle().change_leader();
        places.push(allocation.spec.node_name);
    }
    assert_eq!(places, ["a", "b", "a"], "each attempt avoids the node of the last");
    assert!(world.pass("1h").settle().allocations().is_empty());
    assert_eq!(world.job("j").status.phase, JobPhase::Failed);
}

/// Kubernetes 72593.
#[test]
fn work_that_a_node_rejects_at_once_is_not_made_again_in_a_tight_loop() {
    for reason in ["PortInUse", "SetupFailed", "OutcomeUnknown"] {
        let mut world = World::with_nodes(&["a"]);
        world.apply(job("j", "service", json!({})));
        for _ in 0..600 {
            world
                .settle()
                .live()
                .iter()
                .for_each(|it| _ = world.report(it, json!({"phase": "Failed", "reason": reason})));
            world.settle().pass("1s");
        }
        assert_eq!(world.created.len(), 7, "{reason}: after 0, 5, 15, 35, 75, 155 and 315 seconds");
    }
}

#[test]
fn a_job_whose_writes_are_refused_backs_off_alone_and_says_so() {
    let mut world = World::with_nodes(&["a"]);
    let tries = std::rc::Rc::new(std::cell::Cell::new(0));
    let counted = tries.clone();
    world.fate = Box::new(move |write| {
        let is_refused = write.name.starts_with("bad-g-");
        counted.set(counted.get() + u32::from(is_refused));
        if is_refused { Fate::Refused } else { Fate::Made }
    });
    world.apply(crate::world::with_spec(job("bad", "service", json!({})), json!({"priority": 90})));
    world.apply(job("good", "service", json!({})));
    (0..120).for_each(|_| _ = world.obey_all().pass("1s"));
    assert!(world.holds("good", "Ready"));
    assert_eq!(
        (world.reason("bad"), world.job("bad").status.groups.remove(0).message),
        ("WriteRefused".into(), "no way".into())
    );
    assert!(tries.get() < 20, "{} tries in two minutes", tries.get());

    world.fate = Box::new(|_| Fate::Made);
    assert_eq!(world.pass("30s").converge().reason("bad"), "");
    assert!(world.holds("bad", "Ready"));
}

#[test]
fn a_batch_job_runs_no_more_slots_at_once_than_its_parallelism() {
    let mut world = World::with_nodes(&["a", "b"]);
    world.apply(job("j", "batch", json!({"count": 5, "parallelism": 2})));
    assert_eq!((world.obey_all().picture(), world.reason("j")), ("0run 1run".into(), "Parallelism".into()));
    for expected in ["1run 2run", "2run 3run", "3run 4run", "4run", ""] {
        let first = world.live().remove(0);
        assert_eq!(
            world.report(&first, json!({"phase": "Complete", "succeeded": true})).obey_all().picture(),
            expected
        );
    }
    assert_eq!(world.job("j").status.phase, JobPhase::Complete);
}

#[test]
fn events_are_merged_and_none_is_made_for_a_placement() {
    let mut world = World::with_nodes(&["a", "b"]);
    let sized = |count: u32| job("j", "service", json!({"count": count, "tasks": tasks("run", "1m")}));
    (1..=40).for_each(|count| _ = (world.apply(sized(count)), world.obey_all()));
    assert_eq!(world.events("Scaled"), [(39, "group g: from 39 to 40 slots".into())]);
    world.set_ready("b", false);
    assert_eq!(world.pass("5s").converge().events("NodeLost")[0].0, 20);
    assert_eq!(world.names("Event").len(), 4, "those two, and the start and the success of the rollout");
    world.delete("Job", "j");
    assert!(world.converge().names("Event").is_empty());
}
