//! The checkers of the guarantees that the controllers own.

use std::collections::{BTreeMap, HashSet};

use drover_schemas::{Allocation, Desired};
use serde_json::json;

use crate::world::{World, job, name, tasks};

/// One holder: a slot has one allocation that is meant to run, and besides at most a canary and a surge.
pub fn one_holder(live: &[Allocation]) -> Result<(), String> {
    let mut slots: BTreeMap<_, Vec<&Allocation>> = BTreeMap::new();
    for it in live {
        slots
            .entry((&it.metadata.owner_references.as_ref().unwrap()[0].uid, &it.spec.group.name, it.spec.slot()))
            .or_default()
            .push(it);
    }
    let is_sound = |slot: &&Vec<&Allocation>| {
        let count = |test: fn(&Allocation) -> bool| slot.iter().filter(|it| it.should_run() && test(it)).count();
        let may_overlap = slot[0].spec.job_type == drover_schemas::JobType::Service;
        count(|it| !it.spec.canary && !it.spec.surge) <= 1
            && count(|it| !it.spec.canary) <= 2
            && count(|it| it.spec.canary) <= 1
            && (may_overlap || count(|_| true) <= 1)
    };
    slots.values().find(|slot| !is_sound(slot)).map_or(Ok(()), |slot| Err(format!("a slot has {:#?}", slot)))
}

/// No overcommit, on nodes of one core.
pub fn no_overcommit(live: &[Allocation]) -> Result<(), String> {
    let (mut ports, mut cpu) = (HashSet::new(), BTreeMap::<&str, u64>::new());
    for it in live {
        let used = cpu.entry(&it.spec.node_name).or_default();
        *used += it.spec.group.resources().cpu.0;
        if *used > 1000 || !it.spec.ports.values().all(|port| ports.insert((&it.spec.node_name, port))) {
            return Err(format!("{} is too much for node {}", name(it), it.spec.node_name));
        }
    }
    Ok(())
}

/// Convergence: a leader that plans everything afresh finds nothing to do. So no wake-up was missed either.
pub fn is_at_rest(world: &mut World) -> Result<(), String> {
    let (writes, jobs) = (world.writes, world.all("Job").cloned().collect::<Vec<_>>());
    world.change_leader();
    if world.settle().writes == writes {
        return Ok(());
    }
    let changes: Vec<_> = jobs.iter().zip(world.all("Job")).filter(|(old, new)| old != new).collect();
    Err(format!(
        "it went on to write {:.200?}, and these jobs changed: {}",
        world.last_write.as_ref().map(|it| &it.name),
        json!(changes)
    ))
}

#[test]
fn each_checker_notices_a_breach() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(job("j", "service", json!({"tasks": tasks("run", "600m")})));
    assert!(is_at_rest(&mut world).is_err() && is_at_rest(&mut world).is_ok());
    let mut twice = [world.live(), world.live()].concat();
    assert!(one_holder(&twice).is_err() && no_overcommit(&twice).is_err());
    twice[0].spec.desired = Desired::Stop;
    assert!(one_holder(&twice).is_ok() && no_overcommit(&twice).is_err() && no_overcommit(&twice[1..]).is_ok());
}
