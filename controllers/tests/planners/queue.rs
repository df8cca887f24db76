//! Which of the jobs that wait gets room, and what is kept for it meanwhile.

use drover_schemas::SPEC_LEVEL;
use serde_json::{Value, json};

use crate::guarantees::is_at_rest;
use crate::world::{World, job, tasks, with_spec};

fn sized(name: &str, job_type: &str, count: u32, cpu: &str) -> Value {
    job(name, job_type, json!({"count": count, "tasks": tasks(name, cpu)}))
}

fn submit(world: &mut World, name: &str, cpu: &str) {
    world.apply(sized(name, "batch", 1, cpu));
    world.converge();
}

/// One allocation of the job succeeds.
fn finish(world: &mut World, job: &str) {
    let allocation = world.live_of(job).remove(0);
    world.report(&allocation, json!({"phase": "Complete", "succeeded": true}));
}

fn reserved(world: &World, job: &str) -> Vec<String> {
    world.job(job).status.groups.remove(0).reservation.unwrap_or_default().nodes
}

/// A node with four small jobs, and a large one that waits for it.
fn crowded() -> World {
    let mut world = World::with_nodes(&["a"]);
    ["s0", "s1", "s2", "s3"].into_iter().for_each(|name| submit(&mut world, name, "250m"));
    submit(&mut world, "large", "1");
    world
}

#[test]
fn jobs_of_one_priority_get_room_in_the_order_in_which_they_came_under_any_leader() {
    let names = ["zulu", "mail-2", "mail-1", "alpha", "omega"];
    for changes_leader in [false, true] {
        let mut world = World::with_nodes(&["a"]);
        submit(&mut world, "first", "1");
        names[..2].iter().for_each(|name| submit(&mut world, name, "1"));
        // No leader sees these come.
        names[2..].iter().for_each(|name| world.apply(sized(name, "batch", 1, "1")));
        for (round, (leaving, next)) in ["first"].into_iter().chain(names).zip(names).enumerate() {
            // A newcomer is due before the room is free.
            world.apply(sized(&format!("late-{round}"), "batch", 1, "1"));
            finish(&mut world, leaving);
            if changes_leader {
                world.change_leader();
            }
            assert_eq!(world.converge().picture(), format!("0{next}"));
        }
    }
}

#[test]
fn a_new_leader_plans_by_priority_though_it_lists_allocations_first() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(with_spec(sized("low", "batch", 2, "500m"), json!({"priority": 10})));
    world.converge().apply(with_spec(sized("low", "batch", 3, "500m"), json!({"priority": 10})));
    world.converge().apply(with_spec(sized("high", "batch", 1, "500m"), json!({"priority": 20})));
    finish(world.converge(), "low");
    world.change_leader();
    assert_eq!(world.converge().picture(), "0high 1low");
}

#[test]
fn a_job_that_asks_for_more_goes_to_the_back_but_a_rollout_keeps_its_room() {
    let mut world = World::with_nodes(&["a"]);
    let web = |command, count: u32| job("web", "service", json!({"count": count, "tasks": tasks(command, "500m")}));
    world.apply(web("old", 1));
    submit(&mut world, "first", "500m");
    submit(&mut world, "second", "500m");
    world.apply(web("new", 1));
    assert_eq!(world.converge().picture(), "0first 0new");
    world.apply(web("new", 2));
    finish(world.converge(), "first");
    assert_eq!(world.converge().picture(), "0second 0new");
}

#[test]
fn a_large_job_is_not_passed_over_by_small_ones_which_say_that_they_wait_behind_it() {
    for priority in [50, 10] {
        let mut world = crowded();
        for number in 0..4 {
            finish(&mut world, &format!("s{number}"));
            let name = format!("later-{number}");
            world.apply(with_spec(sized(&name, "batch", 1, "250m"), json!({"priority": priority})));
            assert!(world.converge().live_of(&name).is_empty());
            if number < 3 {
                let group = world.job(&name).status.groups.remove(0);
                assert!(group.reason == "Queued" && group.message.contains("behind job large"), "{group:?}");
            }
            is_at_rest(&mut world).unwrap();
        }
        assert_eq!(world.picture(), "0large");
        finish(&mut world, "large");
        assert_eq!(world.converge().live().len(), 4);
    }
}

#[test]
fn a_reservation_yields_to_a_higher_priority_and_ends_with_its_job_or_its_prospects() {
    let ends: [fn(&mut World); 3] = [
        |world| world.delete("Job", "large"),
        |world| world.merge("Job", "large", json!({"spec": {"stop": true}})),
        |world| world.apply(with_spec(sized("web", "service", 1, "10m"), json!({"priority": 60}))),
    ];
    for end in ends {
        let mut world = crowded();
        finish(&mut world, "s0");
        submit(&mut world, "later", "100m");
        assert_eq!(world.reason("later"), "Queued");
        end(&mut world);
        assert_eq!(world.converge().live_of("later").len(), 1);
    }
}

#[test]
fn a_job_that_the_end_of_all_batch_work_would_not_help_holds_no_other_back() {
    for cpu in ["2", "900m"] {
        let mut world = World::with_nodes(&["a"]);
        world.apply(sized("web", "service", 1, "200m"));
        for (name, cpu) in [("early", "200m"), ("large", cpu), ("later", "600m")] {
            submit(&mut world, name, cpu);
        }
        assert_eq!((world.picture(), world.reason("large")), ("0early 0later 0web".into(), "Unplaced".into()));
    }
}

#[test]
fn later_jobs_use_the_room_that_the_waiting_one_will_not_need() {
    let mut world = World::with_nodes(&["a"]);
    for (name, cpu) in [("early", "600m"), ("large", "800m"), ("wide", "300m"), ("slim", "200m")] {
        submit(&mut world, name, cpu);
    }
    assert_eq!((world.picture(), world.reason("wide")), ("0early 0slim".into(), "Unplaced".into()));
    finish(&mut world, "early");
    assert_eq!(world.converge().picture(), "0large 0slim");
}

#[test]
fn a_job_reserves_the_node_that_is_nearest_to_fitting_and_more_as_its_wait_grows() {
    let mut world = World::with_nodes(&["a", "b", "c"]);
    for (name, cpu) in [("x", "800m"), ("y", "600m"), ("z", "700m"), ("large", "1"), ("later", "300m")] {
        submit(&mut world, name, cpu);
    }
    assert_eq!((reserved(&world, "large"), &*world.live_of("later")[0].spec.node_name), (vec!["b".into()], "c"));
    world.pass("10s").change_leader();
    assert_eq!(reserved(world.settle().pass("5s").settle(), "large"), ["a", "b"]);
}

#[test]
fn a_large_job_is_not_passed_over_within_a_quota_unless_it_can_never_fit() {
    for (cpu, next) in [("500m", "0large"), ("600m", "0later")] {
        let mut world = World::with_nodes(&["a"]);
        world.merge("ResourceQuota", "q", json!({"spec": {"hard": {"cpu": "500m"}}}));
        for (name, cpu) in [("s0", "250m"), ("s1", "250m"), ("large", cpu), ("later", "250m")] {
            submit(&mut world, name, cpu);
        }
        for name in ["s0", "s1"] {
            finish(world.converge(), name);
        }
        assert_eq!(world.converge().picture(), next);
    }
}

#[test]
fn a_status_has_no_field_that_a_running_server_of_an_earlier_release_would_refuse() {
    let mut world = World::with_nodes(&["a"]);
    world.publish("server-old", "");
    let level = json!({"drover.dev/spec-level": (SPEC_LEVEL - 1).to_string()});
    world.merge("Lease", "server-old", json!({"metadata": {"annotations": level}}));
    ["first", "second"].into_iter().for_each(|name| submit(&mut world, name, "1"));
    let status = world.get("Job", "second").unwrap()["status"].to_string();
    assert!(!status.contains("queueOrder") && !status.contains("reservation"), "{status}");
}
