//! What a process task uses, summed over all that descends from its supervisor.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use drover_schemas::protocol::Usage;
use drover_schemas::{Cpu, Memory};
use procfs::process::{Process, Stat, all_processes};

use super::NOT_RUNNING;
use crate::state::blocking;
use crate::supervisor::protocol::ProcessId;

pub(super) const SAMPLE: Duration = Duration::from_millis(500);

pub(super) async fn of_tree(main: ProcessId) -> Result<Usage, String> {
    blocking(move || measure(&main)).await.ok().flatten().ok_or_else(|| NOT_RUNNING.into())
}

fn measure(main: &ProcessId) -> Option<Usage> {
    let supervisor = main.find()?.stat().ok()?.ppid;
    // With the time of children that have been reaped, so that short-lived ones count.
    let ticks =
        |tree: &[Stat]| tree.iter().map(|it| it.utime + it.stime + (it.cutime + it.cstime).unsigned_abs()).sum::<u64>();
    let (before, started) = (ticks(&descendants(supervisor)), Instant::now());
    std::thread::sleep(SAMPLE);
    let tree = descendants(supervisor);
    let seconds = ticks(&tree).saturating_sub(before) as f64 / procfs::ticks_per_second() as f64;
    // Proportional, so that pages which its processes share count once.
    let pss = |stat: &Stat| {
        Process::new(stat.pid)
            .ok()?
            .smaps_rollup()
            .ok()?
            .memory_map_rollup
            .iter()
            .next()?
            .extension
            .map
            .get("Pss")
            .copied()
    };
    let cpu = Cpu((seconds * 1000.0 / started.elapsed().as_secs_f64()) as u64);
    Some(Usage { cpu, memory: Memory(tree.iter().filter_map(pss).sum()) })
}

fn descendants(root: i32) -> Vec<Stat> {
    let mut others = all_processes().into_iter().flatten().flatten().flat_map(|process| process.stat()).collect();
    take_descendants(&mut HashSet::from([root]), &mut others)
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
