//! A cluster on virtual time: the real planners, the real rules of the server, and the agents' real stewards.
//!
//! What is simulated is only what lies between and beneath them: the network, the disks, the processes and the clocks.
//! Everything follows from the seed, so a history replays exactly.

mod agent;
mod faults;
mod host;
mod leader;
mod store;
mod supply;
mod volumes;

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Instant;

use drover_schemas::protocol::{Write, WriteResult};
use drover_schemas::{Duration, Time};
use fastrand::Rng;

use self::agent::{AgentEvent, Node};
use self::leader::{Leader, LeaderEvent};
use self::store::Store;
use crate::guarantees::{Chronicle, End, FaultKind, QUIET_FOR};
use crate::load::{Load, Part, Setting, Step};

const NODES: usize = 3;
/// In milliseconds: 2030 begins.
const START: u64 = 1_893_456_000_000;
const FAULTS_LAST: u64 = 60_000;
/// Longer than any wait of the load's, with the clocks as wrong as they get.
const AT_REST_AFTER: u64 = 2 * faults::LONGEST_JUMP + 60_000 + QUIET_FOR;
const CONVERGE_WITHIN: u64 = 3_600_000;
/// Far more than a sound history has. One that goes round in circles ends here, and has not converged.
const MOST_EVENTS: u64 = 100_000;
const MOST_CHANGES: usize = 5000;

enum Event {
    Operator(Step),
    Leader(u32, LeaderEvent),
    /// For one start of one node's agent.
    Agent(usize, u32, AgentEvent),
    /// A report on its way to the server, which does not care whether its sender still lives.
    Report {
        node: usize,
        start: u32,
        uid: String,
        write: Write,
        is_answered: bool,
    },
    ProcessEnds {
        node: usize,
        run: usize,
        end: End,
    },
    ServerTick,
    Strike(FaultKind),
    Heal(usize),
}

struct Simulation {
    random: Rng,
    now: u64,
    queue: BTreeMap<(u64, u64), Event>,
    scheduled: u64,
    store: Store,
    leader: Leader,
    nodes: Vec<Node>,
    /// While above 0, messages are lost, late and repeated, and any step may be a crash.
    unreliable: u32,
    chronicle: Chronicle,
}

fn parts() -> impl Iterator<Item = Part> {
    Part::ALL.into_iter().filter(|part| *part != Part::Containers)
}

/// One history, with faults.
pub fn run(seed: u64) -> Chronicle {
    // Each history has only some parts of the load, which keeps it short and lets them meet in every combination.
    let mut random = Rng::with_seed(!seed);
    let mut simulation = Simulation::new(seed, parts().filter(|_| random.u8(..3) == 0).collect());
    simulation.plan_faults();
    simulation.run()
}

/// Runs these seeds on every core, and returns each violation with its seed.
pub fn judge(seeds: std::ops::Range<u64>) -> Vec<(u64, String)> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let verdicts = |seed: u64| {
        let found = std::panic::catch_unwind(|| crate::guarantees::violations(&run(seed)));
        found.unwrap_or_else(|_| vec!["it panics".into()]).into_iter().map(move |violation| (seed, violation))
    };
    let share = |core: usize| seeds.clone().skip(core).step_by(cores).flat_map(verdicts).collect::<Vec<_>>();
    let mut all: Vec<_> = std::thread::scope(|threads| {
        let shares: Vec<_> = (0..cores).map(|core| threads.spawn(move || share(core))).collect();
        shares.into_iter().flat_map(|share| share.join().expect("a panic is caught")).collect()
    });
    all.sort();
    all
}

#[cfg(test)]
pub(crate) fn run_calmly(seed: u64) -> Chronicle {
    Simulation::new(seed, parts().collect()).run()
}

impl Simulation {
    fn new(seed: u64, parts: Vec<Part>) -> Self {
        let nodes: Vec<Node> = (1..=NODES).map(|number| Node::new(format!("node-{number}"))).collect();
        let (queue, scheduled, store, leader, unreliable, chronicle) = Default::default();
        let mut this = Self {
            random: Rng::with_seed(seed),
            now: START,
            queue,
            scheduled,
            store,
            leader,
            nodes,
            unreliable,
            chronicle,
        };
        this.found_cluster();
        this.elect();
        (0..NODES).for_each(|node| this.start_agent(node));
        let names = this.nodes.iter().map(|node| node.name.clone()).collect();
        let mut load = Load::new(this.random.u64(..), Setting::Simulated, names, parts);
        this.schedule(100, load.first());
        this.schedule(200, load.queue());
        for _ in 0..this.random.u8(2..7) {
            let delay = this.random.u64(1000..FAULTS_LAST);
            this.schedule(delay, vec![load.next_change()]);
        }
        this.schedule(FAULTS_LAST, load.last());
        this.after(0, Event::ServerTick);
        this
    }

    fn schedule(&mut self, mut delay: u64, steps: Vec<Step>) {
        for step in steps {
            match step {
                Step::Pause(millis) => delay += millis,
                step => self.after(delay, Event::Operator(step)),
            }
        }
    }

    fn run(mut self) -> Chronicle {
        while let Some(((at, _), event)) = self.queue.pop_first() {
            self.now = at;
            let busy_until = self.chronicle.changes.last().map_or(0, |change| change.at).max(START + 2 * FAULTS_LAST);
            if self.scheduled > MOST_EVENTS || self.store.log.len() > MOST_CHANGES {
                self.chronicle.was_cut_short = true;
                break;
            }
            if at > busy_until + AT_REST_AFTER || at > START + CONVERGE_WITHIN {
                break;
            }
            match event {
                Event::Operator(step) => self.operate(step),
                Event::Leader(term, event) => self.lead(term, event),
                Event::Agent(node, start, event) => self.act(node, start, event),
                Event::Report { node, start, uid, write, is_answered } => {
                    self.take_report(node, start, uid, &write, is_answered)
                }
                Event::ProcessEnds { node, run, end } => self.end_process(node, run, end),
                Event::ServerTick => self.tick(),
                Event::Strike(kind) => self.strike(kind),
                Event::Heal(fault) => self.heal(fault),
            }
        }
        self.chronicle.runs.iter_mut().filter(|run| run.end == End::Going).for_each(|run| run.until = self.now);
        Chronicle { ended_at: self.now, ..self.chronicle }
    }

    fn after(&mut self, delay: u64, event: Event) {
        self.scheduled += 1;
        self.queue.insert((self.now + delay, self.scheduled), event);
    }

    /// True once in so many times, while things are unreliable.
    fn mishap(&mut self, once_in: u32) -> bool {
        self.unreliable > 0 && self.random.u32(..once_in) == 0
    }

    /// How long a message takes.
    fn latency(&mut self) -> u64 {
        if self.mishap(5) { self.random.u64(..4000) } else { self.random.u64(1..20) }
    }

    /// By a clock that is off by `offset`.
    fn time(&self, offset: i64) -> Time {
        Time::default() + Duration::millis(self.now.saturating_add_signed(offset))
    }

    fn instant(&self) -> Instant {
        static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
        *ORIGIN + std::time::Duration::from_millis(self.now - START)
    }

    fn until(&self, instant: Instant) -> u64 {
        u64::try_from(instant.saturating_duration_since(self.instant()).as_micros().div_ceil(1000))
            .unwrap_or(u64::MAX / 2)
    }
}

fn unavailable() -> WriteResult {
    WriteResult { code: 503, ..WriteResult::default() }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::json;

    use super::*;

    #[test]
    fn three_hundred_histories_keep_every_guarantee() {
        assert_eq!(judge(0..300), [], "scripts/simulate SEED 1 tells the story of one");
    }

    #[test]
    fn rare_histories_keep_every_guarantee() {
        // A record is lost while a restart is due, or after a boot. A stale report lands after an allocation's end.
        // An end that a full disk kept off the record is forgotten in a crash, and a poststop task is still due.
        assert_eq!([394, 27445, 59913, 74840].map(|seed| judge(seed..seed + 1)).concat(), []);
    }

    #[test]
    fn a_seed_replays_exactly_and_seeds_differ() {
        let record = |seed| json!(run(seed)).to_string();
        assert!((0..5).all(|seed| record(seed) == record(seed)));
        assert_eq!((0..5).map(record).collect::<BTreeSet<_>>().len(), 5);
    }
}
