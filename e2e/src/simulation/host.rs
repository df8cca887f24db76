//! What lies beneath a node's agent: its disk, and its processes with their supervisors.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use drover_node_agent::steward::{Boot, Exit, ExitStatus, Input, LastRun, Order, Outcome, Progress, Record, SetupStep};
use drover_schemas::{Allocation, Task};

use super::{Event, Simulation};
use crate::guarantees::{End, Run};
use crate::load::FOR_EVER;

/// An allocation's uid, its task, and the run's number.
pub(super) type RunKey = (String, String, u32);

#[derive(Default)]
pub(super) struct Host {
    pub boots: u32,
    pub clock_offset: i64,
    /// How many faults fill its disk, and make set-up hang.
    pub full: u32,
    pub hanging: u32,
    /// By uid: as it is, and as it would be after a power cut.
    pub records: BTreeMap<String, (Record, Option<Record>)>,
    /// The allocations that have a folder of runs.
    pub prepared: BTreeSet<String>,
    pub traces: BTreeMap<RunKey, Trace>,
    /// The traces that have outlasted a boot.
    pub of_earlier_boots: BTreeSet<RunKey>,
    /// The processes that live, by their place among the chronicle's runs.
    pub processes: BTreeMap<usize, RunKey>,
    /// What each task's template has last rendered in this boot, by the allocation's uid and the task.
    pub delivered: BTreeMap<(String, String), String>,
    /// How many entries the load's volume has here.
    pub entries: usize,
}

/// What a run shows to an agent that looks for it.
pub(super) enum Trace {
    SettingUp,
    Supervised {
        run: usize,
        started: Progress,
        is_stopping: bool,
        /// Of the supplies that it was given.
        revision: String,
    },
    /// Its supervisor is gone, and has recorded no end.
    Abandoned,
    Ended(Option<Progress>, Outcome),
}

impl Trace {
    fn revision(&self) -> Option<&String> {
        if let Self::Supervised { revision, .. } = self { Some(revision) } else { None }
    }
}

impl Host {
    pub fn boot(&self) -> String {
        self.boots.to_string()
    }

    pub fn latest_runs(&self, uid: &str) -> Option<BTreeMap<String, LastRun>> {
        let own = self.traces.iter().filter(|((own, ..), _)| own == uid).map(|(key @ (_, task, number), trace)| {
            let boot = match trace {
                _ if self.of_earlier_boots.contains(key) => Boot::Earlier,
                Trace::SettingUp | Trace::Supervised { .. } => Boot::This,
                Trace::Abandoned | Trace::Ended(..) => Boot::Unknown,
            };
            (task.clone(), LastRun { number: *number, boot, revision: trace.revision().cloned() })
        });
        self.prepared.contains(uid).then(|| own.collect())
    }

    /// What an agent says that it gives a run. Of one that an earlier agent has launched, it says what that has noted.
    pub fn launching(&self, key @ (uid, task, run): &RunKey) -> Option<Input> {
        let (trace, latest) = (self.traces.get(key)?, self.delivered.get(&(uid.clone(), task.clone()))?);
        let revision = trace.revision().unwrap_or(latest).clone();
        Some(Input::Launching { task: task.clone(), run: *run, revision })
    }

    pub fn remove_files(&mut self, uid: &str) {
        self.records.remove(uid);
        self.prepared.remove(uid);
        self.delivered.retain(|(own, _), _| own != uid);
        self.traces.retain(|(own, ..), _| own != uid);
    }
}

/// What a driver is asked to launch, if it finds no trace of the run.
pub(super) struct Launch {
    pub allocation: Arc<Allocation>,
    pub task: Task,
}

impl Simulation {
    /// The drivers' contract. Returns what the agent is told at once; what happens later makes it ask again.
    pub(super) fn drive(&mut self, node: usize, key: &RunKey, launch: Option<&Launch>, order: Order) -> Vec<Input> {
        let (_, task, run) = key.clone();
        let progress = |progress: Progress| Input::Progress { task: task.clone(), run, progress };
        let ended = |outcome: Outcome| Input::Ended { task: task.clone(), run, outcome };
        let host = &mut self.nodes[node].host;
        match (host.traces.get_mut(key), launch) {
            (Some(Trace::Ended(started, outcome)), _) => {
                started.clone().map(progress).into_iter().chain([ended(outcome.clone())]).collect()
            }
            (Some(Trace::SettingUp), _) if order == Order::Run => {
                vec![progress(Progress::Step(SetupStep::new("LookingUpUser", "it hangs")))]
            }
            (Some(trace @ Trace::SettingUp), _) => {
                *trace = Trace::Ended(None, Outcome::cancelled());
                vec![ended(Outcome::cancelled())]
            }
            (Some(Trace::Supervised { run, started, is_stopping, .. }), _) => {
                let (run, started) = (*run, started.clone());
                if let Order::Stop { grace, .. } = order
                    && !std::mem::replace(is_stopping, true)
                {
                    let delay = if self.random.u8(..8) == 0 { grace.as_millis() } else { self.random.u64(..50) };
                    self.after(delay, Event::ProcessEnds { node, run, end: End::Signalled });
                }
                vec![progress(started)]
            }
            (None, Some(_)) if order != Order::Run => vec![ended(Outcome::cancelled())],
            (None, Some(_)) if host.full > 0 => vec![ended(Outcome::NotStarted("the disk is full".into()))],
            (None, Some(launch)) => {
                let read = host.delivered.get(&(key.0.clone(), task.clone())).cloned();
                let unrendered = (launch.task.is_supplied() && read.is_none())
                    .then(|| SetupStep::new("Rendering", "rendering its templates"));
                if let Some(wait) = unrendered.or_else(|| self.awaited_volume(node, &launch.allocation)) {
                    return vec![progress(Progress::Step(wait))];
                }
                self.launch(node, key, launch, read.unwrap_or_default());
                self.drive(node, key, None, order)
            }
            (Some(Trace::Abandoned) | None, _) => {
                self.kill_processes(node, |(uid, task, _)| (uid, task) == (&key.0, &key.1));
                vec![ended(Outcome::Unknown("it has left no record of its end".into()))]
            }
        }
    }

    fn launch(&mut self, node: usize, key: &RunKey, Launch { allocation, task }: &Launch, read: String) {
        let (run, time) = (self.chronicle.runs.len(), self.time(self.nodes[node].host.clock_offset));
        let super::Node { name, host, .. } = &mut self.nodes[node];
        host.traces.retain(|(uid, task, number), _| (uid, task, number + 1) != (&key.0, &key.1, key.2));
        host.of_earlier_boots.remove(key);
        if host.hanging > 0 {
            host.traces.insert(key.clone(), Trace::SettingUp);
            return;
        }
        let started = Progress::Started { pid: u32::try_from(run).unwrap_or(0), at: time };
        host.traces.insert(key.clone(), Trace::Supervised { run, started, is_stopping: false, revision: read.clone() });
        host.processes.insert(run, key.clone());
        let entries_found = (!task.volume_mounts.is_empty()).then_some(host.entries);
        host.entries += usize::from(entries_found.is_some());
        self.chronicle.runs.push(Run {
            id: run.to_string(),
            allocation: allocation.metadata.name.clone().unwrap_or_default(),
            task: task.name.clone(),
            node: name.clone(),
            began: self.now,
            until: self.now,
            read,
            entries_found,
            has_stored: entries_found.is_some(),
            ..Run::default()
        });
        let [lasts, fails] = ["LASTS", "FAILS"].map(|name| {
            task.env[name].text().and_then(|text| text.parse::<u32>().ok()).expect("the load gives numbers")
        });
        if lasts < FOR_EVER {
            let end = if self.random.u32(..100) < fails { End::Failed } else { End::Succeeded };
            self.after(u64::from(lasts) * 1000 + 1, Event::ProcessEnds { node, run, end });
        }
    }

    pub(super) fn end_process(&mut self, node: usize, run: usize, end: End) {
        let at = self.time(self.nodes[node].host.clock_offset);
        let host = &mut self.nodes[node].host;
        let Some(key) = host.processes.remove(&run) else { return };
        // One that has been signalled runs its trap, and not its last line.
        let is_stopping = matches!(host.traces.get(&key), Some(Trace::Supervised { is_stopping: true, .. }));
        let end = if is_stopping && end != End::Vanished { End::Signalled } else { end };
        (self.chronicle.runs[run].until, self.chronicle.runs[run].end) = (self.now, end);
        if let Some(trace) = host.traces.get_mut(&key)
            && let Trace::Supervised { started, .. } = trace
        {
            let status = ExitStatus::Code(i32::from(end != End::Succeeded));
            *trace = Trace::Ended(
                Some(started.clone()),
                Outcome::Exited(Exit { status, stopped: is_stopping, at, out_of_memory: false }),
            );
            self.wake_steward(node, &key.0);
        }
    }

    pub(super) fn kill_processes(&mut self, node: usize, is_meant: impl Fn(&RunKey) -> bool) {
        let meant = self.nodes[node].host.processes.iter().filter(|(_, key)| is_meant(key));
        for run in meant.map(|(run, _)| *run).collect::<Vec<_>>() {
            self.end_process(node, run, End::Vanished);
        }
    }
}
