//! What has been entrusted to the cluster: writes to its store, data in a volume, and the lines that tasks print.

use super::{Chronicle, FaultKind, Log, Run, require};

/// For how long after its disk was full an agent may go on removing logs, since it looks at the disk only now and then.
const PRESSURE_LASTS: u64 = 15_000;

pub fn nothing_lost(chronicle: &Chronicle) -> Result<(), String> {
    chronicle.writes.as_ref().map_or(Ok(()), crate::history::History::check)?;
    let mut stored = 0;
    for run in chronicle.writers() {
        require!(run.entries_found >= Some(stored), "the volume had {stored} entries, and fewer for {run:?}");
        stored += usize::from(run.has_stored);
    }
    for log in &chronicle.logs {
        let is_own = |run: &&Run| (&run.allocation, &run.task) == (&log.allocation, &log.task);
        for run in chronicle.runs.iter().filter(is_own).filter(|run| run.printed > 0 && run.began < log.read_at) {
            let spans = log.spans.iter().filter(|span| span.run == run.id);
            let spans: Vec<(u32, u32)> = spans.map(|span| (span.first, span.last)).collect();
            require!(
                spans == [(1, run.printed)] || may_lack_lines(chronicle, run, log),
                "the log of {run:?} has the lines {spans:?}"
            );
        }
    }
    Ok(())
}

/// Logs are not synced, they give way on a full disk, and what a supervisor has yet to write ends with it.
fn may_lack_lines(chronicle: &Chronicle, run: &Run, log: &Log) -> bool {
    let since = |from: u64| chronicle.faults_on(&run.node, from, log.read_at);
    since(run.began).any(|fault| fault.kind.hides_outcomes())
        || since(run.began.saturating_sub(PRESSURE_LASTS)).any(|fault| fault.kind == FaultKind::FullDisk)
}

impl Chronicle {
    /// The runs that have had the load's volume, in their order.
    pub(super) fn writers(&self) -> Vec<&Run> {
        let mut writers: Vec<&Run> = self.runs.iter().filter(|run| run.entries_found.is_some()).collect();
        writers.sort_by_key(|run| run.began);
        writers
    }
}
