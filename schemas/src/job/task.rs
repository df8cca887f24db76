//! Tasks: the single processes of a group.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resource::is_default;
use crate::{
    Artifact, CsiPlugin, DispatchPayload, Driver, Duration, EnvValue, Memory, RestartPolicy, TaskConfig, TaskResources,
    TaskTemplate, Text, VolumeMount,
};

/// One process, with all that it starts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Task {
    /// Unique within the group.
    pub name: String,
    /// How the task runs. `raw_exec` is a plain process on the host, `exec` an isolated one, and `docker` a container.
    /// `java` and `qemu` are `exec` with a virtual machine.
    pub driver: Driver,
    /// What the driver runs. `${NAME}` stands for one of Drover's variables or an entry of `env`.
    pub config: TaskConfig,
    /// Environment variables, with `${NAME}` replaced as in `config`. A value can also be a key of a Secret or ConfigMap.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, EnvValue>,
    /// Adds to the group's `meta`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub meta: BTreeMap<String, Text>,
    /// Files and variables that are made from ConfigMaps, Secrets and Services, and kept current.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 50))]
    pub templates: Vec<TaskTemplate>,
    /// What is downloaded into its folder before any task of the group runs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 50))]
    pub artifacts: Vec<Artifact>,
    /// Where it sees the group's volumes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 50))]
    pub volume_mounts: Vec<VolumeMount>,
    /// Makes it a storage plugin, which serves the socket in `CSI_ENDPOINT`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub csi_plugin: Option<CsiPlugin>,
    /// What to reserve on the node. For all but `raw_exec`, memory is also a limit, and CPU a share.
    #[serde(default)]
    pub resources: TaskResources,
    /// Whom it runs as: a name, or `uid:gid`. Default: the agent's user for `raw_exec`, the image's for `docker`, and
    /// 65534:65534 for the others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<Text>,
    /// Gives it a token of its own for Drover's API, in `secrets/token`, with `ca.crt` and `kubeconfig` beside it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub identity: Option<TaskIdentity>,
    /// How much of its output is kept.
    #[serde(default, skip_serializing_if = "is_default")]
    pub logs: LogPolicy,
    /// For a parameterized job: where the task finds the payload.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dispatch_payload: Option<DispatchPayload>,
    /// When the task runs, relative to the group's main tasks. Omitted, it is a main task.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lifecycle: Option<Lifecycle>,
    /// Takes the place of the group's `restart`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restart: Option<RestartPolicy>,
    /// Stops the group's other tasks when this one ends.
    #[serde(default, skip_serializing_if = "is_default")]
    pub leader: bool,
    /// The signal that asks the task to stop. Default: its image's `STOPSIGNAL`, or else SIGTERM.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kill_signal: Option<Signal>,
    /// How long the task has after `killSignal` before it is killed. Default 5s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kill_timeout: Option<Duration>,
    /// How long the task keeps running after its allocation is told to stop. Default 0s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shutdown_delay: Option<Duration>,
    /// How long one run of a task that is meant to end may take before it is stopped and counts as failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Duration>,
}

impl Task {
    pub fn kill_timeout(&self) -> Duration {
        self.kill_timeout.unwrap_or(Duration::seconds(5))
    }

    pub fn hook(&self) -> Option<Hook> {
        self.lifecycle.map(|lifecycle| lifecycle.hook)
    }

    pub fn is_sidecar(&self) -> bool {
        self.lifecycle.is_some_and(|lifecycle| lifecycle.sidecar)
    }

    /// Whether exit code 0 is this task's success. Any other task should keep running, and any exit is a failure.
    pub fn is_finite(&self, job_type: super::JobType) -> bool {
        self.lifecycle.map_or(job_type.is_finite(), |lifecycle| !lifecycle.sidecar)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TaskIdentity {
    /// The ServiceAccount, of the job's namespace, whose rights the token has.
    pub service_account: String,
    /// How long one token is valid, from 10s to 24h. The agent replaces it half way. Default 1h.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl: Option<Duration>,
    /// For programs that read no file again: sets `DROVER_TOKEN`, which lasts as long as the allocation, and
    /// `DROVER_SERVER`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: bool,
}

impl TaskIdentity {
    pub const TTL_RANGE: std::ops::RangeInclusive<Duration> = Duration::seconds(10)..=Duration::minutes(24 * 60);

    pub fn ttl(&self) -> Duration {
        self.ttl.unwrap_or(Duration::minutes(60))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LogPolicy {
    /// How many files are kept. Default 10.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1000))]
    pub max_files: Option<u32>,
    /// The size at which a new file is begun. Default 10Mi.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_file_size: Option<Memory>,
}

impl LogPolicy {
    pub fn max_files(&self) -> u32 {
        self.max_files.unwrap_or(10)
    }

    pub fn max_file_size(&self) -> Memory {
        self.max_file_size.unwrap_or(Memory(10 << 20))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Lifecycle {
    /// `prestart` runs before the main tasks, `poststart` once they run, and `poststop` after they have ended.
    pub hook: Hook,
    /// Keeps a `prestart` or `poststart` task running for as long as the main tasks.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sidecar: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Hook {
    Prestart,
    Poststart,
    Poststop,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum Signal {
    #[default]
    Sigterm,
    Sigint,
    Sighup,
    Sigquit,
    Sigabrt,
    Sigusr1,
    Sigusr2,
    Sigwinch,
    Sigkill,
}

impl Signal {
    pub fn name(self) -> String {
        format!("{self:?}").to_uppercase()
    }
}
