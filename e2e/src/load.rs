//! The mixed load of the campaigns and the simulation: what an operator creates, and then changes at random.

mod jobs;

use drover_schemas::protocol::{Verb, Write};
use drover_schemas::{Capacity, Cpu, Job, Kind, Memory, Node, Secret, Volume};
use fastrand::Rng;
use serde_json::{Value, json};

/// How long a service's task lasts, in seconds.
pub const FOR_EVER: u32 = 1_000_000;
/// The host Volume that holds data.
pub const VOLUME: &str = "ledger";
/// The volume that every real node declares, with the journal in it.
pub const JOURNAL_VOLUME: &str = "journal";
const SECRET: &str = "password";

/// Where the load runs.
pub enum Setting {
    Simulated,
    Real {
        /// The folder in which the tasks say what they do.
        journal: String,
        image: String,
    },
}

/// What a load can have besides a service that never changes, batch jobs and drains.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    /// A service that is scaled, and rolled out in each style.
    Rollouts,
    System,
    /// Services and batch jobs of several tasks, with hooks and sidecars.
    Hooks,
    /// A service that reads its own list of instances.
    Peers,
    Volume,
    /// A job that waits for room among dispatches.
    Queue,
    /// Containers and a bridge network. Only a real cluster has these.
    Containers,
}

impl Part {
    pub const ALL: [Self; 7] =
        [Self::Rollouts, Self::System, Self::Hooks, Self::Peers, Self::Volume, Self::Queue, Self::Containers];
}

/// One thing that the operator does.
pub enum Step {
    Write(Write),
    Dispatch {
        job: &'static str,
        key: String,
    },
    Scale {
        job: &'static str,
        count: u8,
    },
    /// In milliseconds.
    Pause(u64),
}

/// What the node at this position offers. Five large tasks leave room for the small ones, and only the first node has
/// the memory for the queue.
pub fn capacity(node: usize) -> Capacity {
    Capacity { cpu: Cpu(1190), memory: Memory(if node == 0 { 3500 << 20 } else { 1 << 30 }) }
}

pub struct Load {
    random: Rng,
    setting: Setting,
    nodes: Vec<String>,
    parts: Vec<Part>,
    /// Numbers names and versions.
    made: u32,
    batches: Vec<String>,
}

impl Load {
    pub fn new(seed: u64, setting: Setting, nodes: Vec<String>, parts: Vec<Part>) -> Self {
        Self { random: Rng::with_seed(seed), setting, nodes, parts, made: 0, batches: Vec::new() }
    }

    /// `steady` is never changed, so nothing but a drain or a loss may end its tasks.
    pub fn first(&mut self) -> Vec<Step> {
        let steady = self.setting.plain("service", 0, &json!({"count": 2, "ports": [{"name": "http"}]}));
        let secret = create(Kind::of::<Secret>(), SECRET, json!({"stringData": {"value": "v0"}}));
        let mut steps = vec![secret, create_job("steady", steady), self.batch(false)];
        for part in self.parts.clone() {
            steps.extend(match part {
                Part::Rollouts => vec![create_job("web", self.web())],
                Part::System => vec![create_job("everywhere", self.setting.plain("system", 0, &json!({})))],
                Part::Hooks => vec![create_job("app", self.setting.app(0))],
                Part::Peers => vec![create_job("peers", self.setting.peers(self.random.u8(2..4)))],
                Part::Volume => vec![
                    create(Kind::of::<Volume>(), VOLUME, json!({"spec": {"type": "host"}})),
                    create_job("ledger", self.setting.ledger(0)),
                ],
                Part::Queue => Vec::new(),
                Part::Containers => {
                    vec![create_job("bridged", self.setting.bridged(0)), create_job("chatty", self.setting.chatty())]
                }
            });
        }
        steps
    }

    /// Dispatches fill the first node, `zulu` comes to wait for it, and more dispatches follow. They end in turns, so a
    /// `zulu` that needs both places never finds them free by chance.
    pub fn queue(&mut self) -> Vec<Step> {
        if !self.parts.contains(&Part::Queue) {
            return Vec::new();
        }
        let lasts = if matches!(self.setting, Setting::Simulated) { 60 } else { 1 };
        let mut mail = self.setting.queued(1, lasts);
        mail["parameterized"] = json!({});
        let dispatch = |number: u8| Step::Dispatch { job: "mail", key: number.to_string() };
        let zulu = create_job("zulu", self.setting.queued(self.random.u64(1..=2), 1));
        let mut steps = vec![create_job("mail", mail), dispatch(0), Step::Pause(u64::from(lasts) * 500), dispatch(1)];
        steps.extend([Step::Pause(100), zulu, Step::Pause(100)]);
        steps.extend((2..8).map(dispatch));
        steps
    }

    pub fn next_change(&mut self) -> Step {
        let turn = self.random.usize(..self.parts.len() + 3);
        if let Some(step) = self.parts.get(turn).copied().and_then(|part| self.change_of(part)) {
            return step;
        }
        let node = self.nodes[self.random.usize(..self.nodes.len())].clone();
        match self.random.u8(..8) {
            0..=1 => self.batch(false),
            2..=3 => self.batch(true),
            4 if self.batches.len() > 1 => {
                Step::Write(Write::new(Kind::of::<Job>(), "default", &self.batches.remove(1), Verb::Delete, ()))
            }
            5 => drain(&node, &json!({"deadline": format!("{}s", self.random.u8(2..12))})),
            _ => drain(&node, &Value::Null),
        }
    }

    /// After these the spec holds still, and has room.
    pub fn last(&self) -> Vec<Step> {
        self.nodes.iter().map(|node| drain(node, &Value::Null)).collect()
    }

    fn change_of(&mut self, part: Part) -> Option<Step> {
        let change = |name: &str, spec: Value| {
            Step::Write(Write::new(Kind::of::<Job>(), "default", name, Verb::Patch, json!({"spec": spec})))
        };
        self.made += 1;
        Some(match (part, self.random.u8(..4)) {
            (Part::Rollouts, 0) => Step::Scale { job: "web", count: self.random.u8(1..4) },
            (Part::Rollouts, _) => change("web", self.web()),
            (Part::System, _) => change("everywhere", self.setting.plain("system", self.made, &json!({}))),
            (Part::Hooks | Part::Peers | Part::Containers, 0) => {
                let patch = json!({"stringData": {"value": format!("v{}", self.made)}});
                Step::Write(Write::new(Kind::of::<Secret>(), "default", SECRET, Verb::Patch, patch))
            }
            (Part::Hooks, 1) => Step::Scale { job: "app", count: self.random.u8(..3) },
            (Part::Hooks, 2) => change("app", self.setting.app(self.made)),
            (Part::Peers, _) => Step::Scale { job: "peers", count: self.random.u8(1..4) },
            (Part::Volume, _) => change("ledger", self.setting.ledger(self.made)),
            (Part::Containers, 1) => create_job(&format!("chatty-{}", self.made), self.setting.chatty()),
            (Part::Containers, _) => change("bridged", self.setting.bridged(self.made)),
            (Part::Hooks | Part::Queue, _) => return None,
        })
    }

    fn web(&mut self) -> Value {
        let mut update = self
            .random
            .choice([json!({}), json!({"maxSurge": 1}), json!({"canary": 1, "autoPromote": true})])
            .unwrap_or_default();
        update["maxParallel"] = self.random.u8(1..3).into();
        // Some changes return to the first version's tasks, or keep them.
        let version = if self.random.u8(..4) == 0 { 0 } else { self.made };
        self.setting.plain("service", version, &json!({"count": self.random.u8(1..4), "update": update}))
    }

    fn batch(&mut self, may_repeat: bool) -> Step {
        self.made += 1;
        let name = format!("{}-{}", if may_repeat { "again" } else { "once" }, self.made);
        self.batches.push(name.clone());
        let has_hooks = self.parts.contains(&Part::Hooks) && self.random.bool();
        let count = self.random.u8(1..if has_hooks { 3 } else { 4 });
        create_job(&name, self.setting.batch(count, self.random.u32(..4), may_repeat, has_hooks))
    }
}

fn create(kind: &Kind, name: &str, mut object: Value) -> Step {
    json_patch::merge(
        &mut object,
        &json!({"apiVersion": kind.api_version, "kind": kind.name, "metadata": {"name": name}}),
    );
    Step::Write(Write::new(kind, "default", name, Verb::Create, object))
}

fn create_job(name: &str, spec: Value) -> Step {
    create(Kind::of::<Job>(), name, json!({"spec": spec}))
}

fn drain(node: &str, drain: &Value) -> Step {
    Step::Write(Write::new(Kind::of::<Node>(), "", node, Verb::Patch, json!({"spec": {"drain": drain}})))
}
