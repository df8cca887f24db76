//! All that is recorded of one run of a cluster, real or simulated. Times are true milliseconds, whatever any member's
//! clock says.

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_schemas::template::{Content, Source, SourceKind};
use drover_schemas::{
    Allocation, AllocationPhase, Desired, Job, Node, ObjectMeta, Secret, Service, Task, Volume, reason,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::history::History;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Chronicle {
    /// In the order of the store.
    pub changes: Vec<Change>,
    /// From the tasks themselves.
    pub runs: Vec<Run>,
    /// What the API has given as the tasks' logs, where those are real.
    pub logs: Vec<Log>,
    pub faults: Vec<Fault>,
    /// Each time that an agent ended by itself, or never came up.
    pub failed_starts: Vec<String>,
    /// Of writers and watchers beside the load, where the store is a real one.
    pub writes: Option<History>,
    /// The most by which any clock has been wrong.
    pub skew: u64,
    pub ended_at: u64,
    /// It was ended because it went round in circles.
    pub was_cut_short: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Change {
    /// When it was seen, which during a fault may be well after it was made.
    pub at: u64,
    pub exists: bool,
    pub object: Object,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Object {
    Job(Arc<Job>),
    Allocation(Arc<Allocation>),
    Node(Arc<Node>),
    Secret(Arc<Secret>),
    Service(Arc<Service>),
    Volume(Arc<Volume>),
}

impl Object {
    /// `None` for any other kind.
    pub fn of(object: &Value) -> Option<Self> {
        Some(match object["kind"].as_str()? {
            "Job" => Self::Job(Deserialize::deserialize(object).ok()?),
            "Allocation" => Self::Allocation(Deserialize::deserialize(object).ok()?),
            "Node" => Self::Node(Deserialize::deserialize(object).ok()?),
            "Secret" => Self::Secret(Deserialize::deserialize(object).ok()?),
            "Service" => Self::Service(Deserialize::deserialize(object).ok()?),
            "Volume" => Self::Volume(Deserialize::deserialize(object).ok()?),
            _ => return None,
        })
    }

    /// What templates call it and read of it, if they can.
    pub fn as_source(&self) -> Option<(Source, Content)> {
        let source = |kind, metadata: &ObjectMeta| Source { kind, name: metadata.name.clone().unwrap_or_default() };
        match self {
            Self::Secret(it) => {
                let texts =
                    it.data.iter().flatten().map(|(key, it)| (key.clone(), String::from_utf8_lossy(&it.0).into()));
                Some((source(SourceKind::Secret, &it.metadata), Content::Items(Arc::new(texts.collect()))))
            }
            Self::Service(it) => {
                Some((source(SourceKind::Service, &it.metadata), Content::Service(it.spec.clone().into())))
            }
            _ => None,
        }
    }
}

/// One process of one task.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Run {
    pub id: String,
    pub allocation: String,
    pub task: String,
    pub node: String,
    pub began: u64,
    /// Its end, or when it was last seen alive.
    pub until: u64,
    pub end: End,
    /// What its template had rendered when it began.
    pub read: String,
    /// How many entries it found in the load's volume, if it has that.
    pub entries_found: Option<usize>,
    /// It has added an entry to the volume, and synced it.
    pub has_stored: bool,
    /// How many numbered lines it has printed, once it has printed all.
    pub printed: u32,
}

/// One reading of a task's log, when the task had nothing more to print.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Log {
    pub allocation: String,
    pub task: String,
    pub read_at: u64,
    pub spans: Vec<Span>,
}

/// Lines of one run that follow each other in a log, by their numbers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Span {
    pub run: String,
    pub first: u32,
    pub last: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum End {
    #[default]
    Going,
    Succeeded,
    Failed,
    /// It was asked to end.
    Signalled,
    /// It is gone, and has not said so.
    Vanished,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    pub kind: FaultKind,
    /// Each member that it is done to.
    pub members: Vec<String>,
    pub from: u64,
    pub until: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FaultKind {
    KillAgent,
    PauseAgent,
    KillSupervisor,
    PauseSupervisor,
    KillServer,
    PauseServer,
    KillEtcd,
    PauseEtcd,
    LoseQuorum,
    Partition,
    OneWayPartition,
    HalfOpen,
    StallStream,
    ClockJump,
    FullDisk,
    DamageState,
    Reboot,
    PowerLoss,
    /// A node boots without the folder of its volume, as with a disk that is not mounted.
    LoseVolume,
    Upgrade,
    /// These three are only simulated.
    UnreliableMessages,
    HangSetUp,
    WipeState,
}

impl FaultKind {
    /// On the node that it is done to.
    pub fn ends_tasks(self) -> bool {
        self.reboots() || matches!(self, Self::KillSupervisor | Self::WipeState)
    }

    pub fn reboots(self) -> bool {
        matches!(self, Self::Reboot | Self::PowerLoss | Self::LoseVolume)
    }

    pub fn hides_outcomes(self) -> bool {
        self.ends_tasks() || self == Self::DamageState
    }
}

impl Fault {
    pub fn is_on(&self, member: &str) -> bool {
        self.members.iter().any(|own| own == member)
    }

    /// A server or etcd that is merely gone costs no node its standing.
    pub fn can_silence(&self, node: &str) -> bool {
        use FaultKind::{
            ClockJump, FullDisk, HalfOpen, HangSetUp, KillSupervisor, OneWayPartition, Partition, PauseServer,
            PauseSupervisor, StallStream,
        };
        let is_on_the_way = matches!(self.kind, Partition | OneWayPartition | HalfOpen | PauseServer)
            && self.members.iter().any(|member| member.starts_with("server"));
        let spares_heartbeats =
            matches!(self.kind, KillSupervisor | PauseSupervisor | ClockJump | FullDisk | StallStream | HangSetUp);
        is_on_the_way || (self.is_on(node) && !spares_heartbeats)
    }
}

/// Between a fault's being noted and its effect's being seen.
const SLACK: u64 = 500;

/// A slot: its job's uid, its group, and its index or node.
pub(super) type Slot<'a> = (&'a str, &'a str, (u32, &'a str));

pub(super) fn name(allocation: &Allocation) -> &str {
    allocation.metadata.name.as_deref().unwrap_or_default()
}

pub(super) fn slot(allocation: &Allocation) -> Slot<'_> {
    let owner = allocation.metadata.owner_references.iter().flatten().next();
    (owner.map_or("", |owner| &owner.uid), &allocation.spec.group.name, allocation.spec.slot())
}

pub(super) fn is_lost(allocation: &Allocation) -> bool {
    allocation.status.phase == AllocationPhase::Lost
}

pub(super) fn is_unknown(allocation: &Allocation) -> bool {
    allocation.status.tasks.iter().flat_map(|task| &task.events).any(|event| event.kind == reason::OUTCOME_UNKNOWN)
}

pub(super) fn ever(life: &[Stage<'_>], test: impl Fn(&Allocation) -> bool) -> bool {
    life.iter().any(|stage| test(stage.it))
}

pub(super) fn was_told_to_stop(life: &[Stage<'_>]) -> bool {
    life.iter().any(|stage| {
        !stage.exists || stage.it.spec.desired == Desired::Stop || stage.it.metadata.deletion_timestamp.is_some()
    })
}

pub(super) fn task_of<'a>(allocation: &'a Allocation, run: &Run) -> &'a Task {
    allocation.spec.group.tasks.iter().find(|task| task.name == run.task).expect("a run is of a task of its allocation")
}

/// One state of an allocation.
#[derive(Clone, Copy)]
pub(super) struct Stage<'a> {
    /// Its place among all changes.
    pub position: usize,
    pub at: u64,
    pub exists: bool,
    pub it: &'a Allocation,
}

impl Stage<'_> {
    pub fn should_run(&self) -> bool {
        self.exists && self.it.should_run()
    }
}

impl Chronicle {
    pub(super) fn stages(&self) -> impl Iterator<Item = Stage<'_>> {
        self.changes.iter().enumerate().filter_map(|(position, Change { at, exists, object })| match object {
            Object::Allocation(it) => Some(Stage { position, at: *at, exists: *exists, it }),
            _ => None,
        })
    }

    /// By the allocation's name.
    pub(super) fn lives(&self) -> BTreeMap<&str, Vec<Stage<'_>>> {
        let mut lives: BTreeMap<&str, Vec<Stage<'_>>> = BTreeMap::new();
        self.stages().for_each(|stage| lives.entry(name(stage.it)).or_default().push(stage));
        lives
    }

    /// The runs of each slot in their order, each with its allocation's life.
    pub(super) fn runs_by_slot<'a>(
        &'a self,
        lives: &'a BTreeMap<&str, Vec<Stage<'a>>>,
    ) -> BTreeMap<Slot<'a>, Vec<(&'a Run, &'a [Stage<'a>])>> {
        let mut slots: BTreeMap<_, Vec<(&Run, &[Stage<'_>])>> = BTreeMap::new();
        for (run, life) in self.runs.iter().filter_map(|run| Some((run, lives.get(&*run.allocation)?))) {
            slots.entry(slot(life[0].it)).or_default().push((run, life));
        }
        slots.values_mut().for_each(|runs| runs.sort_by_key(|(run, _)| run.began));
        slots
    }

    /// The faults of a member that have overlapped a span.
    pub(super) fn faults_on(&self, member: &str, from: u64, until: u64) -> impl Iterator<Item = &Fault> {
        let overlaps = move |it: &&Fault| it.from <= until + SLACK && from <= it.until.saturating_add(SLACK);
        self.faults.iter().filter(overlaps).filter(move |fault| fault.is_on(member))
    }

    /// How much of a span was free of faults.
    pub(super) fn calm_within(&self, from: u64, until: u64) -> u64 {
        let mut spans: Vec<(u64, u64)> = self.faults.iter().map(|fault| (fault.from, fault.until)).collect();
        spans.sort_unstable();
        let (mut calm, mut reached) = (0, from);
        for (start, end) in spans.into_iter().chain([(until, until)]) {
            calm += start.min(until).saturating_sub(reached);
            reached = reached.max(end);
        }
        calm
    }

    /// The objects that exist at the end.
    pub(super) fn last<'a, T>(
        &'a self,
        pick: impl Fn(&'a Object) -> Option<(&'a Option<String>, &'a T)>,
    ) -> Vec<&'a T> {
        let all = self
            .changes
            .iter()
            .filter_map(|change| pick(&change.object).map(|(name, it)| (name, change.exists.then_some(it))));
        all.collect::<BTreeMap<_, _>>().into_values().flatten().collect()
    }

    pub(super) fn last_jobs(&self) -> Vec<&Job> {
        self.last(|object| if let Object::Job(it) = object { Some((&it.metadata.name, &**it)) } else { None })
    }

    pub(super) fn last_nodes(&self) -> Vec<&Node> {
        self.last(|object| if let Object::Node(it) = object { Some((&it.metadata.name, &**it)) } else { None })
    }

    pub(super) fn last_allocations(&self) -> Vec<&Allocation> {
        self.last(|object| if let Object::Allocation(it) = object { Some((&it.metadata.name, &**it)) } else { None })
    }
}
