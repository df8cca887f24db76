//! What a job goes back to, and that it is still there.

use serde_json::{Value, json};

use crate::world::{World, command, version};

fn release(command: &str, count: u32) -> Value {
    version(command, count, json!({"autoRevert": true, "canary": 1, "autoPromote": true}))
}

fn restart(world: &mut World) {
    let time = world.pass("1s").time();
    world.merge("Job", "j", json!({"spec": {"restartedAt": time}}));
}

/// The canary misses its deadline.
fn reject(world: &mut World) {
    let canary = world.settle().live().into_iter().find(|it| it.spec.canary && it.should_run()).unwrap();
    let checks = canary.spec.group.checks_hash();
    world.report(&canary, json!({"phase": "Running", "healthy": false, "checksHash": checks})).settle();
}

fn outcome(world: &mut World) -> String {
    world.converge().live().iter().map(command).collect()
}

#[test]
fn the_last_good_release_that_differs_is_kept_through_any_number_of_restarts_and_a_revert() {
    let mut world = World::with_nodes(&["a"]);
    for command in ["good", "buggy"] {
        world.apply(release(command, 1));
        world.converge();
    }
    (0..11).for_each(|_| restart(world.converge()));
    assert_eq!(world.converge().pass("2h").settle().names("JobVersion"), ["j-v1", "j-v12", "j-v13"]);
    world.apply(release("broken", 1));
    reject(&mut world);
    assert!(world.converge().pass("2h").settle().names("JobVersion").contains(&"j-v1"));
}

#[test]
fn a_release_that_fails_its_restart_is_reverted_to_another_if_there_is_one() {
    for (releases, expected) in [("ab", "a"), ("b", "b")] {
        let mut world = World::with_nodes(&["x"]);
        for command in releases.chars() {
            world.apply(release(&command.to_string(), 1));
            world.converge();
        }
        restart(&mut world);
        reject(&mut world);
        assert_eq!((outcome(&mut world), world.holds("j", "Ready")), (expected.into(), true));
    }
}

#[test]
fn a_reverted_version_takes_its_count_with_it_unless_something_else_has_scaled_the_group() {
    let stories: [(&[(&str, u32)], usize); 6] = [
        (&[("b", 2)], 5),
        (&[("b", 7)], 5),
        (&[("b", 2), ("c", 3)], 5),
        (&[("a", 4), ("b", 2)], 4),
        (&[("b", 2), ("b", 3)], 3),
        (&[("b", 2), ("b", 3), ("b", 2)], 2),
    ];
    for (changes, count) in stories {
        let mut world = World::with_nodes(&["x"]);
        world.apply(release("a", 5));
        world.converge();
        for (command, count) in changes {
            world.apply(release(command, *count));
            world.settle().change_leader();
            // The agent ends what is stopped, and gives no verdict on a canary yet.
            world.live().iter().filter(|it| !it.should_run()).for_each(|it| world.obey(it));
        }
        reject(&mut world);
        assert_eq!(outcome(&mut world), "a".repeat(count), "{changes:?}");
    }
}
