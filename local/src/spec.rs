//! What a cluster is to be: the content of a cluster file.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, anyhow};
use drover_client::files;
use drover_schemas::{Cpu, FieldPath, Memory, Problem, Text, manifest, names};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Each member has an address of its own, within one /24.
pub(crate) const MOST_NODES: usize = 200;

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Spec {
    pub name: Option<String>,
    pub provider: Provider,
    /// 1 unless it is given.
    pub servers: Option<u32>,
    /// Two unless they are given.
    pub nodes: Option<Vec<NodeSpec>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    #[default]
    Process,
    Docker,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NodeSpec {
    pub name: Option<String>,
    pub labels: BTreeMap<String, Text>,
    pub cpu: Option<Cpu>,
    pub memory: Option<Memory>,
    pub datacenter: Option<Text>,
}

impl Spec {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).map_err(files::failed("read", path))?;
        manifest::read_settings(&bytes, Self::problems).map_err(|findings| {
            let lines: Vec<String> = findings.iter().map(|finding| format!("{}:{finding}", path.display())).collect();
            anyhow!(lines.join("\n"))
        })
    }

    pub(crate) fn problems(&self) -> Vec<Problem> {
        let mut problems = Vec::new();
        let mut note =
            |path: FieldPath, outcome: Result<(), String>| problems.extend(outcome.err().map(|it| path.problem(it)));
        let require = |holds: bool, cause: String| if holds { Ok(()) } else { Err(cause) };
        let nodes = self.nodes.as_deref().unwrap_or_default();
        note(FieldPath::of("name"), self.name.as_deref().map_or(Ok(()), names::short_name));
        note(
            FieldPath::of("servers"),
            require((1..=5).contains(&self.servers.unwrap_or(1)), "must be from 1 to 5".into()),
        );
        note(
            FieldPath::of("nodes"),
            require(nodes.len() <= MOST_NODES, format!("can have at most {MOST_NODES} entries")),
        );
        for (index, node) in nodes.iter().enumerate() {
            let path = FieldPath::of("nodes").item(index);
            let is_new = node.name.is_none() || nodes[..index].iter().all(|earlier| earlier.name != node.name);
            note(path.field("name"), require(is_new, "another node has this name".into()));
            note(path.field("name"), node.name.as_deref().map_or(Ok(()), node_name));
            note(path.field("datacenter"), node.datacenter.as_deref().map_or(Ok(()), names::label_value));
            for (key, value) in &node.labels {
                let is_fact = key.starts_with(names::FACT_PREFIX);
                let own = require(!is_fact, format!("labels under {} are the agent's own facts", names::FACT_PREFIX));
                note(path.field("labels").field(key), own.and(names::label_key(key)).and(names::label_value(value)));
            }
        }
        problems
    }
}

/// It also names a folder and a host, beside those of the other members.
pub(crate) fn node_name(name: &str) -> Result<(), String> {
    if name.starts_with("server-") || name.starts_with("etcd-") {
        return Err("names that start with server- or etcd- are those of other members".into());
    }
    names::short_name(name)
}
