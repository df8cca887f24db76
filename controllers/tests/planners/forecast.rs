//! Forecasts of changes that are too large to follow one allocation at a time.

use drover_schemas::forecast::{Forecast, Stored};
use drover_schemas::{KINDS, Kind};
use serde_json::{Value, json};

use crate::world::*;

impl Stored for World {
    fn each(&self, visit: &mut dyn FnMut(&[u8])) {
        KINDS.iter().flat_map(|kind| self.all(kind.name)).for_each(|object| visit(object.to_string().as_bytes()));
    }

    fn get(&self, kind: &Kind, _: &str, name: &str) -> Option<Vec<u8>> {
        self.get(kind.name, name).map(|object| object.to_string().into())
    }
}

#[test]
fn a_large_rollout_is_foreseen_to_its_end_and_one_without_room_to_its_first_step() {
    let nodes: Vec<String> = (0..31).map(|n| format!("node-{n}")).collect();
    let mut world = World::with_nodes(&nodes.iter().map(String::as_str).collect::<Vec<_>>());
    world.apply(version("old", 300, json!({})));
    world.converge();
    let foresee = |tasks: Value| {
        let mut job = with(world.get("Job", "j").unwrap().clone(), json!({"metadata": {"generation": 2}}));
        job["spec"]["groups"][0]["tasks"] = tasks;
        let mut forecast = Forecast::default();
        drover_controllers::forecast(&world, &[job], &mut forecast);
        let group = &forecast.jobs[0].groups[0];
        (forecast.is_partial, [group.replace, group.stop, group.unplaced, group.unchanged])
    };
    assert_eq!(foresee(tasks("new", "100m")), (false, [300, 0, 0, 0]));
    assert_eq!(foresee(tasks("new", "2")), (false, [0, 1, 1, 299]));
}

#[test]
fn a_forecast_ends_when_a_lost_allocation_has_returned() {
    for has_reported in [true, false] {
        let mut world = World::with_nodes(&["a"]);
        world.apply(version("v", 1, json!({})));
        let original = world.converge().pass("5s").live().remove(0);
        world.set_ready("a", false);
        world.settle().set_ready("a", true);
        if has_reported {
            world.obey(&original);
        }
        let mut job = with(world.get("Job", "j").unwrap().clone(), json!({"metadata": {"generation": 2}}));
        job["spec"]["groups"][0]["count"] = json!(2);
        let mut forecast = Forecast::default();
        drover_controllers::forecast(&world, &[job], &mut forecast);
        let group = &forecast.jobs[0].groups[0];
        assert_eq!((forecast.is_partial, group.create, group.unchanged), (false, 1, 1));
    }
}
