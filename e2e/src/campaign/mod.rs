//! A fault campaign: a real cluster under a mixed load, faults that overlap, healing, and then every checker.

mod containers;
mod disk;
mod faults;
mod journal;
mod logs;
mod operator;
mod recorder;
mod rig;

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;
use drover_client::Access;
use drover_local::{Role, State};
use fastrand::Rng;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use self::faults::Cure;
pub use self::faults::KINDS;
use self::recorder::{Recorder, now};
use self::rig::Rig;
use crate::docker::has_docker;
use crate::guarantees::{self, Chronicle, Fault, FaultKind};
use crate::history::History;
use crate::load::{Load, Part, Step};
use crate::{Api, Witnesses, has, repository, until};

const STEP: Duration = Duration::from_millis(50);
const MOST_AT_ONCE: usize = 3;
/// In milliseconds. It allows for deadlines that a clock has set while it was ahead.
const CONVERGE_WITHIN: u64 = 150_000;

#[derive(Clone)]
pub struct Plan {
    pub seed: u64,
    /// With 1, the store is the embedded one.
    pub servers: u32,
    pub faults: usize,
    /// Each has its turn before any has another.
    pub kinds: Vec<FaultKind>,
    /// The binary that the members begin with, and are upgraded from.
    pub earlier: Option<PathBuf>,
    faketime: PathBuf,
}

pub struct Verdict {
    pub faults: BTreeMap<FaultKind, usize>,
    pub runs: usize,
    pub violations: Vec<String>,
    /// Where its history and logs are, if it has failed.
    pub kept_in: Option<PathBuf>,
}

impl Plan {
    /// `None`, and said loudly, if this machine cannot run it.
    pub fn new(seed: u64, servers: u32, faults: usize) -> Option<Self> {
        let faketime = PathBuf::from(std::env::var_os("FAKETIME_LIBRARY").unwrap_or_default());
        let is_of_etcd =
            |kind: &FaultKind| matches!(kind, FaultKind::KillEtcd | FaultKind::PauseEtcd | FaultKind::LoseQuorum);
        let kinds = KINDS.into_iter().filter(|kind| servers > 1 || !is_of_etcd(kind)).collect();
        let can_run = has_docker()
            && has("the CNI plugins", Path::new("/usr/lib/cni").exists())
            && has("libfaketime, named in FAKETIME_LIBRARY", faketime.is_file());
        can_run.then_some(Self { seed, servers, faults, kinds, earlier: None, faketime })
    }

    /// On a thread with mounts of its own, so that they cannot outlast it.
    pub fn run(&self) -> Verdict {
        let apart = || {
            unshare(CloneFlags::CLONE_NEWNS)?;
            mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)?;
            self.run_here()
        };
        let outcome = std::thread::scope(|threads| threads.spawn(apart).join().expect("the campaign runs to its end"));
        outcome
            .unwrap_or_else(|error: anyhow::Error| panic!("the campaign of seed {} cannot go on: {error:#}", self.seed))
    }

    fn run_here(&self) -> Result<Verdict> {
        let mut rig = Rig::create(self)?;
        let chronicle = match rig.start(self) {
            Ok(access) => Campaign::new(self, &mut rig, &access).run(&access)?,
            Err(error) if error.to_string().starts_with("node-") => {
                Chronicle { failed_starts: vec![error.to_string()], ..Chronicle::default() }
            }
            Err(error) => return Err(error),
        };
        let (violations, mut faults) = (guarantees::violations(&chronicle), BTreeMap::new());
        chronicle.faults.iter().for_each(|fault| *faults.entry(fault.kind).or_default() += 1);
        let kept_in = (!violations.is_empty())
            .then(|| repository().join(format!("target/campaigns/{}-{}", self.seed, self.servers)));
        if let Some(dir) = &kept_in {
            std::fs::create_dir_all(dir)?;
            let verdict = format!(
                "seed {}, {} servers, {} faults\n{}\n",
                self.seed,
                self.servers,
                self.faults,
                violations.join("\n")
            );
            for (name, content) in [
                ("verdict.txt", verdict),
                ("story.txt", chronicle.story()),
                ("history.json", serde_json::to_string(&chronicle)?),
            ] {
                std::fs::write(dir.join(name), content)?;
            }
            rig.keep_logs(dir)?;
        }
        Ok(Verdict { faults, runs: chronicle.runs.len(), violations, kept_in })
    }
}

struct Campaign<'a> {
    plan: &'a Plan,
    rig: &'a mut Rig,
    random: Rng,
    recorder: Recorder,
    /// Each with its place among the chronicle's faults, and when it is due.
    cures: Vec<(usize, u64, Cure)>,
}

impl<'a> Campaign<'a> {
    fn new(plan: &'a Plan, rig: &'a mut Rig, access: &Access) -> Self {
        let recorder = Recorder::start(access, rig.journal());
        recorder.chronicle().skew = faults::LONGEST_JUMP_SECONDS.unsigned_abs() * 1000;
        Self { plan, rig, random: Rng::with_seed(plan.seed), recorder, cures: Vec::new() }
    }

    fn run(mut self, access: &Access) -> Result<Chronicle> {
        let witnesses = Witnesses::start(access, 2, Duration::from_millis(40), self.plan.seed);
        let nodes = self.rig.cluster().names_of(Role::Node);
        let mut load = Load::new(self.random.u64(..), self.rig.setting(), nodes, Part::ALL.into());
        let (api, (changes, pending)) = (Api::new(access.clone()), mpsc::sync_channel::<Step>(2));
        for step in load.first().iter().chain(&load.queue()) {
            assert!(operator::take(&api, step), "a sound cluster takes the load");
        }
        // Then there is data to lose, and one long log is judged whatever the faults go on to excuse.
        until("the load has written to its volume, and a container's log is read", || {
            let Chronicle { runs, logs, .. } = &*self.recorder.chronicle();
            runs.iter().any(|run| run.has_stored) && logs.iter().any(|log| log.allocation.starts_with("chatty"))
        });
        let own_api = api.clone();
        let operator = std::thread::spawn(move || pending.iter().for_each(|step| _ = operator::take(&own_api, &step)));

        let (mut turns, mut struck, mut due) = (VecDeque::new(), 0, now());
        while struck < self.plan.faults || !self.cures.is_empty() {
            self.tend()?;
            if struck == self.plan.faults || now() < due || self.cures.len() >= MOST_AT_ONCE {
                continue;
            }
            if turns.is_empty() {
                turns.extend(&self.plan.kinds);
                self.random.shuffle(turns.make_contiguous());
            }
            let Some(kind) = turns.pop_front() else { break };
            // A fault hits hardest just as something changes.
            let _ = changes.try_send(load.next_change());
            std::thread::sleep(Duration::from_millis(self.random.u64(..120)));
            if self.strike(kind)? {
                struck += 1
            } else {
                turns.push_back(kind)
            }
            due = now() + self.random.u64(100..1200);
        }
        drop(changes);
        operator.join().expect("the load is taken");

        let (give_up_at, mut last) = (now() + CONVERGE_WITHIN, load.last());
        while now() < give_up_at && (!last.is_empty() || guarantees::convergence(&self.recorder.so_far()).is_err()) {
            self.tend()?;
            last.retain(|step| !operator::take(&api, step));
            std::thread::sleep(4 * STEP);
        }
        let mut chronicle = self.recorder.so_far();
        if guarantees::convergence(&chronicle).is_ok() {
            chronicle.logs.extend(self.recorder.read_all_logs());
        }
        let is_served = api.try_call(http::Method::GET, "jobs", &serde_json::Value::Null).is_ok();
        let writes = if is_served { witnesses.finish(|| ()) } else { History::default() };
        Ok(Chronicle { writes: Some(writes), ..chronicle })
    }

    /// Returns whether there were members to do it to.
    fn strike(&mut self, kind: FaultKind) -> Result<bool> {
        let busy = self.busy();
        let free = |name: &str| !busy.iter().any(|it| it == name);
        let Some(members) = faults::choose(kind, self.rig, &free, &mut self.random) else { return Ok(false) };
        // One in six outlasts the node timeout.
        let lasts = if self.random.u8(..6) == 0 { self.random.u64(11_000..16_000) } else { self.random.u64(100..3000) };
        // An agent has to start, and come to the task that needs the volume.
        let (from, lasts) = (now(), if kind == FaultKind::LoseVolume { lasts.max(3000) } else { lasts });
        let cure = faults::inflict(kind, &members, self.rig, &mut self.random)?;
        let mut chronicle = self.recorder.chronicle();
        self.cures.push((chronicle.faults.len(), now() + lasts, cure));
        chronicle.faults.push(Fault { kind, members, from, until: u64::MAX });
        Ok(true)
    }

    fn busy(&self) -> Vec<String> {
        let chronicle = self.recorder.chronicle();
        self.cures.iter().flat_map(|(fault, ..)| chronicle.faults[*fault].members.clone()).collect()
    }

    /// Cures what is due, and starts again what has ended by itself, as a service manager would.
    fn tend(&mut self) -> Result<()> {
        std::thread::sleep(STEP);
        for (fault, _, cure) in self.cures.extract_if(.., |(_, due, _)| *due <= now()) {
            cure(self.rig)?;
            self.recorder.chronicle().faults[fault].until = now();
        }
        let cluster = self.rig.cluster();
        for member in
            cluster.members().iter().filter(|it| cluster.state(it) == State::Exited).cloned().collect::<Vec<_>>()
        {
            if member.role == Role::Node {
                self.recorder.chronicle().failed_starts.push(format!(
                    "{} has exited: {}",
                    member.name,
                    cluster.last_words(&member)
                ));
            }
            cluster.restart(&member.name)?;
        }
        Ok(())
    }
}
