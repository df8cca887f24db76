//! Nodes: the machines that run allocations.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resource::{Rules, constructor, is_default, resource};
use crate::{Condition, Conditions, Cpu, Duration, IndexSet, Memory, Problem, Time};

/// The reason of the `Ready` condition after an agent's clean exit.
pub const AGENT_STOPPED: &str = "AgentStopped";
/// How long an agent that exited cleanly may stay away before its node counts as down.
pub const CLEAN_EXIT_GRACE: Duration = Duration::minutes(5);

resource! {
    /// A machine with an agent. Its labels hold the agent's facts, under `drover.dev/`, and the operator's own.
    Node, "nodes", ClusterResourceScope {
        /// What the operator asks of it.
        #[serde(default)]
        pub spec: NodeSpec,
        /// What its agent reports.
        #[serde(default)]
        pub status: NodeStatus,
    }
}
constructor!(Node, NodeSpec);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NodeSpec {
    /// Keeps new allocations away. Those that it has keep running.
    #[serde(skip_serializing_if = "is_default")]
    pub unschedulable: bool,
    /// Keeps new allocations away, and moves those that it has. It stays until it is removed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drain: Option<Drain>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Drain {
    /// After this long, what is left is stopped whatever its disruption budget. Default 1h.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Duration>,
    /// Leaves the allocations of system jobs running.
    #[serde(skip_serializing_if = "is_default")]
    pub ignore_system_jobs: bool,
    /// The node's agent asked for it as it shut down, and removes it when it starts again.
    #[serde(skip_serializing_if = "is_default")]
    pub by_agent: bool,
    /// From when the deadline counts. The server sets it, and anew when the deadline is changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Time>,
}

impl Drain {
    pub fn deadline(&self) -> Duration {
        self.deadline.unwrap_or(Duration::minutes(60))
    }

    pub fn ends_at(&self) -> Time {
        self.started_at.unwrap_or_default() + self.deadline()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    /// What allocations may reserve in all.
    pub capacity: Capacity,
    /// The drivers that the agent offers, by name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub drivers: BTreeMap<String, DriverStatus>,
    /// The CPUs that tasks may reserve as cores.
    #[serde(skip_serializing_if = "IndexSet::is_empty")]
    pub cores: IndexSet,
    /// The devices that tasks may claim, by the name that they share.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub devices: BTreeMap<String, Vec<String>>,
    /// Whether a group can have a network of each mode: `bridge`, `none` and `cni/NAME`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub network_modes: BTreeMap<String, DriverStatus>,
    /// The folders that the agent offers as volumes, by name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub host_volumes: BTreeMap<String, HostVolume>,
    /// The CSI plugins that run on it, by id.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub csi_plugins: BTreeMap<String, PluginStatus>,
    /// `Ready`, `Degraded` and `DiskPressure`; while they apply, `Exhausted`, `Lagging` and `Drained`.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// Rises each time the agent declares the node ready, so that an earlier silence cannot be held against it.
    pub session: u64,
    /// For a node that has fallen silent together with many others: its turn to count as down.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub down_at: Option<Time>,
    /// What the agent has found out about its machine.
    pub host: Host,
    /// The agent's release.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub agent_version: String,
    /// How new a spec its agent understands. It is given no allocation with fields of a higher level.
    #[serde(skip_serializing_if = "is_default")]
    pub spec_level: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Capacity {
    /// Cores, or thousandths of one.
    pub cpu: Cpu,
    /// An amount with its unit.
    pub memory: Memory,
}

/// A node's machine. What could not be found out is left out, and the `Degraded` condition says why.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Host {
    /// The kernel's release.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub kernel: String,
    /// The ids of the CPUs that the agent may use.
    #[serde(skip_serializing_if = "IndexSet::is_empty")]
    pub cpus: IndexSet,
    /// Those CPUs by the id of their NUMA node.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub numa: BTreeMap<String, IndexSet>,
    /// The size of the file system that has the agent's data folder.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk: Option<Memory>,
    /// Its addresses, the advertised one first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<String>,
    /// Its address in each named host network.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub networks: BTreeMap<String, String>,
    /// `v1` or `v2` if the agent can make cgroups, or else why it cannot.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub cgroups: String,
    /// The version of Landlock's interface, or 0 where the kernel has none.
    pub landlock: u32,
}

/// A folder of the node that jobs may mount.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct HostVolume {
    /// Where it is on the node.
    pub path: String,
    /// Only for groups that ask for it as `readOnly`.
    #[serde(skip_serializing_if = "is_default")]
    pub read_only: bool,
}

/// What one CSI plugin can do on a node at present.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PluginStatus {
    /// It answers as a controller.
    pub controller: bool,
    /// It answers as a node plugin, and so can mount.
    pub node: bool,
    /// It says that it has a controller, here or elsewhere.
    #[serde(skip_serializing_if = "is_default")]
    pub needs_controller: bool,
    /// The plugin's own name and version.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub provider: String,
    /// What the storage system calls this node.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub node_id: String,
    /// Where the node is, in the storage system's terms.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub topology: BTreeMap<String, String>,
    /// How many of its volumes the node can have, or 0 for any number.
    #[serde(skip_serializing_if = "is_default")]
    pub max_volumes: u32,
    /// Why a task of it does not answer.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
}

/// Whether one driver, or one mode of network, works.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DriverStatus {
    /// Whether it can run tasks.
    pub healthy: bool,
    /// Why not.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
}

impl NodeStatus {
    pub fn is_ready(&self) -> bool {
        self.conditions.holds(Condition::READY)
    }
}

impl Rules for Node {
    // Deadlines count from these transitions, so they are on the server's clock and never on the node's.
    fn admit(&mut self, stored: Option<&Self>, now: Time, _: &mut Vec<Problem>) {
        let earlier = stored.and_then(|stored| stored.spec.drain.as_ref());
        if let Some(drain) = &mut self.spec.drain {
            let same = earlier.filter(|earlier| earlier.deadline() == drain.deadline());
            // The agent never changes a drain, so whoever has done so has made it their own.
            drain.by_agent &=
                earlier.is_none() || same.is_some_and(|it| it.ignore_system_jobs == drain.ignore_system_jobs);
            drain.started_at = same.and_then(|earlier| earlier.started_at).or(Some(now));
        }
        // What the controllers said of one drain must not pass for the outcome of another.
        if self.spec.drain.is_none() || self.spec.drain.as_ref() != earlier {
            self.status.conditions.remove(Condition::DRAINED);
        }
        for condition in &mut self.status.conditions.0 {
            let before = stored.and_then(|stored| stored.status.conditions.get(&condition.kind));
            let unchanged = before.filter(|before| before.status == condition.status);
            condition.last_transition_time = unchanged.map_or(now, |before| before.last_transition_time);
        }
    }
}
