//! The mixed load of the campaigns and the simulation: services, batch jobs, rollouts and drains.

use drover_schemas::protocol::{Verb, Write};
use drover_schemas::{Job, Kind, Node};
use fastrand::Rng;
use serde_json::{Value, json};

/// Each task says in `$JOURNAL` when it begins and how it ends. It lasts `$LASTS` seconds, and may be made to fail.
const SCRIPT: &str = r#"say() { echo "$1 $DROVER_ALLOC $DROVER_NODE $$ $(date +%s%3N)" >> "$JOURNAL"; }
trap 'say signalled; exit 143' TERM
say began
sleep "$LASTS" & wait $! || { say signalled; exit 143; }
if [ $(($$ % 100)) -lt "$FAILS" ]; then say failed; exit 1; fi
say succeeded"#;

/// How long a service's task lasts.
pub const FOR_EVER: u32 = 1_000_000;

pub struct Load {
    random: Rng,
    journal: String,
    nodes: Vec<String>,
    /// What a group has besides the usual.
    group: Value,
    made: u32,
    batches: Vec<String>,
}

impl Load {
    pub fn new(seed: u64, journal: &str, nodes: Vec<String>, group: Value) -> Self {
        Self { random: Rng::with_seed(seed), journal: journal.into(), nodes, group, made: 0, batches: Vec::new() }
    }

    /// `steady` is never changed, so nothing but a drain or a loss may end its tasks.
    pub fn first(&mut self) -> Vec<Write> {
        let ports = json!({"count": 2, "ports": [{"name": "http"}]});
        vec![
            create("steady", self.spec("service", FOR_EVER, ports)),
            create("web", self.web()),
            create("everywhere", self.spec("system", FOR_EVER, json!({}))),
            self.batch(false),
        ]
    }

    pub fn next_change(&mut self) -> Write {
        let change = |name: &str, verb: Verb, spec: Value| {
            Write::new(Kind::of::<Job>(), "default", name, verb, json!({"spec": spec}))
        };
        match self.random.u8(..12) {
            0..=1 => self.batch(false),
            2..=3 => self.batch(true),
            4..=6 => change("web", Verb::Patch, self.web()),
            7 => {
                self.made += 1;
                change("everywhere", Verb::Patch, self.spec("system", FOR_EVER + self.made, json!({})))
            }
            8 if self.batches.len() > 1 => change(&self.batches.remove(1), Verb::Delete, Value::Null),
            9 => {
                let deadline = format!("{}s", self.random.u8(2..12));
                drain(&self.nodes[self.random.usize(..self.nodes.len())], json!({"deadline": deadline}))
            }
            _ => drain(&self.nodes[self.random.usize(..self.nodes.len())], Value::Null),
        }
    }

    /// After these the spec holds still, and has room.
    pub fn last(&self) -> Vec<Write> {
        self.nodes.iter().map(|node| drain(node, Value::Null)).collect()
    }

    fn web(&mut self) -> Value {
        self.made += u32::from(self.random.u8(..4) > 0);
        let mut update = self
            .random
            .choice([json!({}), json!({"maxSurge": 1}), json!({"canary": 1, "autoPromote": true})])
            .unwrap_or_default();
        update["maxParallel"] = self.random.u8(1..3).into();
        let group = json!({"count": self.random.u8(1..4), "update": update});
        self.spec("service", FOR_EVER + self.made, group)
    }

    fn batch(&mut self, may_repeat: bool) -> Write {
        let name = format!("{}-{}", if may_repeat { "again" } else { "once" }, self.made + 1);
        self.made += 1;
        self.batches.push(name.clone());
        let group = json!({"count": self.random.u8(1..4), "disconnect": {"replace": may_repeat, "lostAfter": "2s"}});
        let lasts = self.random.u32(..4);
        let mut spec = self.spec("batch", lasts, group);
        spec["groups"][0]["tasks"][0]["env"]["FAILS"] = (if may_repeat { "30" } else { "0" }).into();
        create(&name, spec)
    }

    fn spec(&self, job_type: &str, lasts: u32, own: Value) -> Value {
        let task = json!({
            "name": "main",
            "driver": "raw_exec",
            "config": {"command": "sh", "args": ["-c", SCRIPT]},
            "env": {"JOURNAL": self.journal, "LASTS": lasts.to_string(), "FAILS": "0"},
            "resources": {"cpu": "200m", "memory": "64Mi"},
        });
        let mut group = json!({
            "name": "g",
            "update": {"minHealthyTime": "500ms"},
            "restart": {"attempts": 1, "delay": "500ms"},
            "reschedule": {"delay": "500ms", "maxDelay": "2s"},
            "tasks": [task],
        });
        [&self.group, &own].into_iter().for_each(|patch| json_patch::merge(&mut group, patch));
        if job_type == "batch" {
            json_patch::merge(&mut group, &json!({"update": null}));
        }
        json!({"type": job_type, "groups": [group]})
    }
}

fn create(name: &str, spec: Value) -> Write {
    let job = json!({"apiVersion": "drover.dev/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec});
    Write::new(Kind::of::<Job>(), "default", name, Verb::Create, job)
}

fn drain(node: &str, drain: Value) -> Write {
    Write::new(Kind::of::<Node>(), "", node, Verb::Patch, json!({"spec": {"drain": drain}}))
}
