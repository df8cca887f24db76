//! What a group asks of storage: its volumes, its tasks' mounts of them, and the plugins that it provides.

use std::collections::HashSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rules::check_names;
use crate::resource::is_default;
use crate::{Driver, FieldPath, Group, JobType, Problem, Task, VolumeType, names};

/// A volume that a group needs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VolumeRequest {
    /// What its tasks' `volumeMounts` call it.
    pub name: String,
    /// Default `host`.
    #[serde(default, rename = "type")]
    pub kind: VolumeType,
    /// A Volume of the job's namespace. For `host`, if there is none of this name, an agent's `--host-volume`.
    pub source: String,
    /// Claims it as a reader.
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
    /// Each slot has a volume of its own: `SOURCE-0`, `SOURCE-1` and so on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub per_alloc: bool,
}

impl VolumeRequest {
    pub fn source_of(&self, index: u32) -> String {
        if self.per_alloc { format!("{}-{index}", self.source) } else { self.source.clone() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VolumeMount {
    /// One of the group's `volumes`, by name.
    pub volume: String,
    /// An absolute path. For `raw_exec`, which has no mounts of its own, the name of a link in its working folder.
    pub destination: String,
    /// Keeps this task from writing to it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct EphemeralDisk {
    /// A slot's next allocation prefers the same node, and there takes over `alloc/data` and each task's `local`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sticky: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CsiPlugin {
    /// What Volumes call it, in every namespace.
    pub id: String,
    /// A `controller` creates and attaches volumes, a `node` plugin mounts them, and a `monolith` does both.
    #[serde(rename = "type")]
    pub kind: PluginType,
    /// `exec` and `docker`: the folder in which it creates `csi.sock`. Default `/csi`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mount_dir: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PluginType {
    Controller,
    Node,
    Monolith,
}

impl CsiPlugin {
    pub fn mount_dir(&self) -> &str {
        self.mount_dir.as_deref().unwrap_or("/csi")
    }

    pub fn controls(&self) -> bool {
        self.kind != PluginType::Node
    }

    pub fn mounts(&self) -> bool {
        self.kind != PluginType::Controller
    }
}

fn absolute(path: &str) -> Result<(), String> {
    let parts = path.strip_prefix('/').and_then(|rest| names::inner_path(rest).ok());
    parts.filter(|parts| !parts.is_empty()).map(drop).ok_or_else(|| "give an absolute path, such as /data".into())
}

impl Group {
    pub fn plugins(&self) -> impl Iterator<Item = &CsiPlugin> {
        self.tasks.iter().filter_map(|task| task.csi_plugin.as_ref())
    }

    pub(super) fn check_storage(&self, job_type: JobType, path: &FieldPath, problems: &mut Vec<Problem>) {
        let (volumes, mut sources) = (path.field("volumes"), HashSet::new());
        check_names(self.volumes.iter().map(|it| &*it.name), names::part_name, "volume", &volumes, problems);
        let mut refuse =
            |broken: bool, path: FieldPath, cause: &str| problems.extend(broken.then(|| path.problem(cause)));
        for (index, volume) in self.volumes.iter().enumerate() {
            let (at, name) = (volumes.item(index), names::long_name(&volume.source));
            refuse(name.is_err(), at.field("source"), &name.err().unwrap_or_default());
            refuse(!sources.insert(&volume.source), at.field("source"), "the group has this volume already");
            refuse(volume.per_alloc && job_type.is_per_node(), at.field("perAlloc"), "the slots of this job are nodes");
        }
        let surge = path.field("update").field("maxSurge");
        refuse(
            self.ephemeral_disk.sticky && self.update.max_surge > 0,
            surge,
            "a sticky disk has one holder at a time",
        );
        for (index, task) in self.tasks.iter().enumerate() {
            self.check_mounts(task, &path.field("tasks").item(index), problems);
            check_plugin(task, job_type, &path.field("tasks").item(index).field("csiPlugin"), problems);
        }
    }

    fn check_mounts(&self, task: &Task, path: &FieldPath, problems: &mut Vec<Problem>) {
        let (mut destinations, is_raw) = (HashSet::new(), task.driver == Driver::RawExec);
        for (index, mount) in task.volume_mounts.iter().enumerate() {
            let at = path.field("volumeMounts").item(index);
            let mut refuse = |broken: bool, field: &str, cause: &str| {
                problems.extend(broken.then(|| at.field(field).problem(cause)));
            };
            let request = self.volumes.iter().find(|volume| volume.name == mount.volume);
            refuse(request.is_none(), "volume", &format!("the group has no volume named {:?}", mount.volume));
            let place = match &*mount.destination {
                "local" | "secrets" if is_raw => Err("the task has a folder of this name".into()),
                name if is_raw => names::file_name(name).map_err(|cause| format!("raw_exec gets a link, and {cause}")),
                path => absolute(path),
            };
            refuse(place.is_err(), "destination", &place.err().unwrap_or_default());
            refuse(!destinations.insert(&mount.destination), "destination", "another volume is mounted there");
            // A plugin can publish read-only. For the rest, only a mount can.
            let needs_mount = request.is_some_and(|it| match it.read_only {
                true => it.kind == VolumeType::Host,
                false => mount.read_only,
            });
            refuse(is_raw && needs_mount, "volume", "raw_exec cannot be kept from writing to it; use exec");
            refuse(is_raw && task.user.is_some(), "volume", "with raw_exec only the agent's user reaches it; use exec");
        }
    }
}

fn check_plugin(task: &Task, job_type: JobType, path: &FieldPath, problems: &mut Vec<Problem>) {
    let Some(plugin) = &task.csi_plugin else { return };
    problems.extend(names::long_name(&plugin.id).err().map(|cause| path.field("id").problem(cause)));
    problems.extend(absolute(plugin.mount_dir()).err().map(|cause| path.field("mountDir").problem(cause)));
    let refusal = match task.driver {
        _ if task.is_finite(job_type) || job_type.is_finite() => "a plugin keeps running, in a service or a system job",
        Driver::RawExec if plugin.mount_dir.is_some() => "raw_exec has no mountDir; it reads CSI_ENDPOINT",
        Driver::RawExec if task.user.is_some() => "with raw_exec a plugin runs as the agent's user",
        driver if driver.is_sandbox() && plugin.mounts() => "an exec task cannot mount; use docker or raw_exec",
        Driver::Docker if plugin.mounts() && !task.config.can_mount() => {
            "to mount, it needs config.privileged, or SYS_ADMIN in config.capAdd"
        }
        _ => return,
    };
    problems.push(path.problem(refusal));
}
