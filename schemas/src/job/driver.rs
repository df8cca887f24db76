//! Drivers, and what each takes in a task's `config`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resource::is_default;
use crate::{FieldPath, Group, Problem, Text};

/// The prefix of the container labels that Drover sets itself.
pub const CONTAINER_LABEL_PREFIX: &str = "dev.drover.";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Driver {
    #[default]
    RawExec,
    Exec,
    Docker,
}

impl Driver {
    pub const ALL: [Self; 3] = [Self::RawExec, Self::Exec, Self::Docker];

    pub fn name(self) -> &'static str {
        match self {
            Self::RawExec => "raw_exec",
            Self::Exec => "exec",
            Self::Docker => "docker",
        }
    }

    fn takes(self, field: &str) -> bool {
        matches!((self, field), (_, "command" | "args") | (Self::Exec, "pidsLimit") | (Self::Docker, _))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TaskConfig {
    /// The program: a path, or a name to look up in `PATH`. No shell reads it. For `docker`, it replaces the image's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<Text>,
    /// The program's arguments.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<Text>,
    /// `exec` and `docker`: the most processes and threads that it may have. Default 4096.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 4_000_000))]
    pub pids_limit: Option<u32>,
    /// `docker`: the image. It is pulled if the node lacks it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<Text>,
    /// `docker`: pulls the image before every run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub force_pull: bool,
    /// `docker`: the credentials for the image's registry. Whoever can read the job can read them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auth: Option<RegistryAuth>,
    /// `docker`: replaces the image's entrypoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entrypoint: Option<Vec<Text>>,
    /// `docker`: replaces the image's working folder.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub work_dir: Option<Text>,
    /// `docker`: `bridge`, which is the default, `host`, `none`, or the name of a Docker network.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network_mode: Option<String>,
    /// `docker`: the group's ports that lead into this container, by name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<String>,
    /// `docker`: what is mounted in the container, besides `/alloc`, `/local` and `/secrets`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<Mount>,
    /// `docker`: capabilities to add. Those beyond Docker's default set need the agent's `--allow-privileged`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cap_add: Vec<String>,
    /// `docker`: capabilities to drop, or `ALL`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cap_drop: Vec<String>,
    /// `docker`: gives the container the whole host. It needs the agent's `--allow-privileged`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub privileged: bool,
    /// `docker`: labels for the container.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, Text>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RegistryAuth {
    /// The account's name.
    pub username: Text,
    /// Its password or token.
    pub password: Text,
}

/// Something mounted in a container.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Mount {
    /// A `bind` mounts a file or folder, a `volume` one of Docker's volumes, and a `tmpfs` memory.
    #[serde(rename = "type")]
    pub kind: MountKind,
    /// `local`, `secrets`, `../alloc`, or a file in one of them. Any other path, a folder within those (written
    /// with a closing slash), or a volume's name, reaches the host and needs the agent's `--allow-host-paths`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<Text>,
    /// The path in the container.
    pub target: Text,
    /// Keeps the container from writing to it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub readonly: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum MountKind {
    Bind,
    Volume,
    Tmpfs,
}

impl TaskConfig {
    pub fn pids_limit(&self) -> u32 {
        self.pids_limit.unwrap_or(4096)
    }

    /// Every value in which `${NAME}` is replaced.
    pub fn texts(&mut self) -> impl Iterator<Item = &mut Text> {
        let single = [&mut self.command, &mut self.image, &mut self.work_dir].into_iter().flatten();
        let auth = self.auth.iter_mut().flat_map(|auth| [&mut auth.username, &mut auth.password]);
        let mounts = self.mounts.iter_mut().flat_map(|mount| mount.source.iter_mut().chain([&mut mount.target]));
        single
            .chain(&mut self.args)
            .chain(self.entrypoint.iter_mut().flatten())
            .chain(auth)
            .chain(mounts)
            .chain(self.labels.values_mut())
    }

    pub(super) fn check(&self, driver: Driver, group: &Group, path: &FieldPath, problems: &mut Vec<Problem>) {
        let mut refuse =
            |broken: bool, path: FieldPath, cause: &str| problems.extend(broken.then(|| path.problem(cause)));
        for field in serde_json::json!(self).as_object().into_iter().flat_map(|fields| fields.keys()) {
            refuse(
                !driver.takes(field),
                path.field(field),
                &format!("the driver {} does not take this field", driver.name()),
            );
        }
        let (field, value) = if driver == Driver::Docker { ("image", &self.image) } else { ("command", &self.command) };
        refuse(value.as_deref().unwrap_or_default().trim().is_empty(), path.field(field), "required field is missing");
        refuse(self.clone().texts().any(|text| text.contains('\0')), path.clone(), super::rules::HAS_NUL);

        let network = self.network_mode.as_deref().unwrap_or("bridge");
        let is_name = !network.is_empty() && network.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        refuse(!is_name, path.field("networkMode"), "expected bridge, host, none or the name of a network");
        for (index, name) in self.ports.iter().enumerate() {
            let (port, at) = (group.ports.iter().find(|port| port.name == *name), path.field("ports").item(index));
            refuse(port.is_none(), at.clone(), &format!("the group has no port {name:?}"));
            let is_unmappable = network == "none" || (network == "host" && port.is_some_and(|port| port.to.is_some()));
            refuse(is_unmappable, at, &format!("networkMode {network} cannot map a port"));
        }
        for (index, mount) in self.mounts.iter().enumerate() {
            let (at, is_memory) = (path.field("mounts").item(index), mount.kind == MountKind::Tmpfs);
            let cause = if is_memory { "a tmpfs has no source" } else { "required field is missing" };
            refuse(mount.source.is_some() == is_memory, at.field("source"), cause);
            let climbs = mount
                .source
                .as_deref()
                .is_some_and(|source| source.trim_start_matches("../alloc").split('/').any(|part| part == ".."));
            refuse(climbs, at.field("source"), "a relative path must stay within the task's folder or ../alloc");
            refuse(!mount.target.starts_with(['/', '$']), at.field("target"), "must be an absolute path");
        }
        for key in self.labels.keys() {
            refuse(
                key.starts_with(CONTAINER_LABEL_PREFIX),
                path.field("labels").field(key),
                "Drover sets these labels itself",
            );
        }
    }
}
