//! What a process task uses, summed over all that descends from its supervisor.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use drover_schemas::protocol::Usage;
use drover_schemas::{Cpu, Memory};
use procfs::process::{Process, Stat, all_processes};

use super::{RunId, throttling};
use crate::cgroups::Cgroup;
use crate::state::blocking;
use crate::supervisor::protocol::ProcessId;

pub(super) const SAMPLE: Duration = Duration::from_millis(500);

/// `None` for one that does not run. All share two looks at the host's processes.
pub(crate) async fn of_runs(runs: Vec<RunId>) -> Vec<Option<Usage>> {
    let find = |id: &RunId| {
        let main = id.files().main_process()?;
        Some((supervisor_of(&main)?, main.cgroup))
    };
    let measure = move || measure(&Vec::from_iter(runs.iter().map(find)));
    blocking(measure).await.unwrap_or_default()
}

fn supervisor_of(main: &ProcessId) -> Option<i32> {
    Some(main.find()?.stat().ok()?.ppid)
}

/// The ids of all the threads of a task. It blocks.
pub(super) fn threads(main: &ProcessId) -> Vec<i32> {
    let in_tree = || Some(descendants(&by_parent(), supervisor_of(main)?).iter().map(|stat| stat.pid).collect());
    let members = main.cgroup.as_ref().map(|cgroup| cgroup.members()).filter(|pids| !pids.is_empty());
    let processes = members.or_else(in_tree).unwrap_or_default().into_iter().flat_map(Process::new);
    processes.flat_map(|process| process.tasks()).flatten().flatten().map(|thread| thread.tid).collect()
}

/// Each run is given by its supervisor and its cgroup.
fn measure(runs: &[Option<(i32, Option<Cgroup>)>]) -> Vec<Option<Usage>> {
    if runs.iter().all(Option::is_none) {
        return vec![None; runs.len()];
    }
    // With the time of children that have been reaped, so that short-lived ones count.
    let ticks = |tree: &[&Stat]| {
        tree.iter().map(|it| it.utime + it.stime + (it.cutime + it.cstime).unsigned_abs()).sum::<u64>()
    };
    let periods = || Vec::from_iter(runs.iter().map(|run| run.as_ref()?.1.as_ref()?.throttled_periods()));
    let (before, periods_before, started) = (by_parent(), periods(), Instant::now());
    std::thread::sleep(SAMPLE);
    let (after, periods_after, elapsed) = (by_parent(), periods(), started.elapsed());
    // Proportional, so that pages which its processes share count once.
    let pss = |stat: &Stat| {
        let rollup = Process::new(stat.pid).ok()?.smaps_rollup().ok()?;
        rollup.memory_map_rollup.iter().next()?.extension.map.get("Pss").copied()
    };
    let of_tree = |supervisor: i32, throttled: u8| {
        let tree = descendants(&after, supervisor);
        let used = ticks(&tree).saturating_sub(ticks(&descendants(&before, supervisor)));
        let cpu = Cpu((used as f64 * 1000.0 / procfs::ticks_per_second() as f64 / elapsed.as_secs_f64()) as u64);
        Usage { cpu, memory: Memory(tree.into_iter().filter_map(pss).sum()), throttled }
    };
    let throttled = periods_before.into_iter().zip(periods_after).map(|(before, after)| {
        before.zip(after).map_or(0, |(before, after)| throttling::percent(before, after, elapsed))
    });
    runs.iter().zip(throttled).map(|(run, throttled)| Some(of_tree(run.as_ref()?.0, throttled))).collect()
}

fn by_parent() -> HashMap<i32, Vec<Stat>> {
    let mut children: HashMap<i32, Vec<Stat>> = HashMap::new();
    for stat in all_processes().into_iter().flatten().flatten().flat_map(|process| process.stat()) {
        children.entry(stat.ppid).or_default().push(stat);
    }
    children
}

fn descendants(children: &HashMap<i32, Vec<Stat>>, root: i32) -> Vec<&Stat> {
    // A pid that was used again during the look could make a cycle.
    let (mut found, mut parents, mut seen) = (Vec::new(), vec![root], HashSet::new());
    while let Some(parent) = parents.pop() {
        for child in children.get(&parent).filter(|_| seen.insert(parent)).into_iter().flatten() {
            parents.push(child.pid);
            found.push(child);
        }
    }
    found
}

/// Moves out of `others` all that descend from one of `family`, and adds their pids to it.
pub(super) fn take_descendants(family: &mut HashSet<i32>, others: &mut Vec<Stat>) -> Vec<Stat> {
    let mut found = Vec::new();
    loop {
        let children: Vec<Stat> = others.extract_if(.., |stat| family.contains(&stat.ppid)).collect();
        if children.is_empty() {
            return found;
        }
        family.extend(children.iter().map(|stat| stat.pid));
        found.extend(children);
    }
}
