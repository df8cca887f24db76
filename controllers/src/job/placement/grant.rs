//! Chooses the cores and devices that each task of an allocation has to itself.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use drover_schemas::{Grant, Grants, Group, IndexSet, NodeStatus};

use super::Obstacle;

/// What is taken on one node.
#[derive(Clone, Default)]
pub(super) struct Taken {
    cores: BTreeSet<u32>,
    devices: BTreeSet<String>,
}

/// Its own file, without those that go with it.
fn identity(device: &str) -> &str {
    device.split('+').next().unwrap_or(device)
}

impl Taken {
    pub fn add<'a>(&mut self, grants: impl IntoIterator<Item = &'a Grant>) {
        for grant in grants {
            self.cores.extend(grant.cores.iter());
            self.devices.extend(grant.devices.iter().map(|device| identity(device).to_owned()));
        }
    }

    pub fn release<'a>(&mut self, grants: impl IntoIterator<Item = &'a Grant>) {
        for grant in grants {
            self.cores.retain(|core| !grant.cores.contains(*core));
            self.devices.retain(|device| grant.devices.iter().all(|held| identity(held) != device));
        }
    }
}

pub(super) fn choose(node: &NodeStatus, mut taken: Taken, group: &Group) -> Result<Grants, Obstacle> {
    let mut grants = Grants::new();
    // The largest first, since they are the hardest to keep within one NUMA node.
    let mut pinned: Vec<_> = group.tasks.iter().filter(|task| task.resources.cores > 0).collect();
    pinned.sort_by_key(|task| Reverse(task.resources.cores));
    for task in pinned {
        let cores = cores(node, &taken, task.resources.cores as usize).ok_or(Obstacle::Cores)?;
        taken.cores.extend(cores.iter());
        grants.entry(task.name.clone()).or_default().cores = cores;
    }
    // The most particular first, so that a request for any GPU does not take the only one of a model.
    let tasks = group.tasks.iter().enumerate();
    let mut requests: Vec<_> =
        tasks.flat_map(|(at, task)| task.resources.devices.iter().enumerate().map(move |it| (at, task, it))).collect();
    requests.sort_by_key(|(.., (_, request))| Reverse(request.name.matches('/').count()));
    for (at, task, (position, request)) in requests {
        let fitting = node.devices.iter().filter(|(name, _)| request.is_met_by(name)).flat_map(|(_, all)| all);
        let free = fitting.filter(|device| !taken.devices.contains(identity(device)));
        let chosen: Vec<String> = free.take(request.count() as usize).cloned().collect();
        if chosen.len() < request.count() as usize {
            return Err(Obstacle::Device(at, position));
        }
        taken.devices.extend(chosen.iter().map(|device| identity(device).to_owned()));
        grants.entry(task.name.clone()).or_default().devices.extend(chosen);
    }
    Ok(grants)
}

/// From the fullest NUMA node that has them all, or else from as few as will do.
fn cores(node: &NodeStatus, taken: &Taken, count: usize) -> Option<IndexSet> {
    // A node says what it likes of itself, so its ranges are not walked to their end.
    let free = node.cores.iter().take(MOST_CORES).filter(|core| !taken.cores.contains(core));
    let mut zones = vec![Vec::new(); node.host.numa.len() + 1];
    for core in free {
        zones[node.host.numa.values().position(|zone| zone.contains(core)).map_or(0, |at| at + 1)].push(core);
    }
    zones.sort_by_key(|zone| if zone.len() >= count { (0, zone.len()) } else { (1, MOST_CORES - zone.len()) });
    let chosen: IndexSet = zones.into_iter().flatten().take(count).collect();
    Some(chosen).filter(|chosen| chosen.len() as usize == count)
}

const MOST_CORES: usize = 8192;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn granted(taken: &str, resources: &[serde_json::Value]) -> Option<Vec<String>> {
        let node = json!({
            "cores": "0-7", "host": {"numa": {"0": "0-3", "1": "4-7"}},
            "devices": {"acme/gpu/a": ["/dev/a"], "acme/gpu/b": ["/dev/b"], "dongle": ["/dev/d"]},
        });
        let task = |(at, it)| json!({"name": format!("t{at}"), "driver": "exec", "config": {}, "resources": it});
        let group = json!({"name": "g", "tasks": Vec::from_iter(resources.iter().enumerate().map(task))});
        let taken = Taken { cores: taken.parse::<IndexSet>().unwrap().iter().collect(), ..Taken::default() };
        let grants = choose(&serde_json::from_value(node).unwrap(), taken, &serde_json::from_value(group).unwrap());
        Some(grants.ok()?.values().map(|it| format!("{}{}", it.cores, it.devices.join(","))).collect())
    }

    #[test]
    fn cores_stay_within_one_numa_node_where_they_fit() {
        let cores = |count: u32| json!({"cores": count});
        assert_eq!(granted("0-1", &[cores(3)]).unwrap(), ["4-6"]);
        assert_eq!(granted("4-5", &[cores(2)]).unwrap(), ["6-7"]);
        assert_eq!(granted("0", &[cores(3), cores(4)]).unwrap(), ["1-3", "4-7"]);
        assert_eq!(granted("0-2", &[cores(5)]).unwrap(), ["3-7"]);
        assert_eq!(granted("0-2", &[cores(3), cores(3)]), None);
    }

    #[test]
    fn a_general_request_leaves_the_particular_device_to_whoever_needs_it() {
        let device = |name: &str| json!({"devices": [{"name": name}]});
        let three = [device("gpu"), device("acme/gpu/a"), device("dongle")];
        assert_eq!(granted("0", &three).unwrap(), ["/dev/b", "/dev/a", "/dev/d"]);
        assert_eq!(granted("0", &[json!({"devices": [{"name": "acme/gpu", "count": 3}]})]), None);
        assert_eq!(granted("0", &[device("other/gpu")]), None);
    }
}
