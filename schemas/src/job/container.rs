//! The parts of a `config` that only a container has, and their rules.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resource::is_default;
use crate::{FieldPath, Group, Memory, Problem, TaskConfig, Text};

/// The prefix of the container labels that Drover sets itself.
pub const CONTAINER_LABEL_PREFIX: &str = "dev.drover.";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RegistryAuth {
    /// The account's name.
    pub username: Text,
    /// Its password or token.
    pub password: Text,
}

/// Something mounted in a container.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Mount {
    /// A `bind` mounts a file or folder, a `volume` one of Docker's volumes, and a `tmpfs` memory.
    #[serde(rename = "type")]
    pub kind: MountKind,
    /// A path within the task's folder or `../alloc`, such as `local/conf`. Any other path, one that is written with a
    /// closing slash, or a volume's name, reaches the host and needs the agent's `--allow-host-paths`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<Text>,
    /// The path in the container.
    pub target: Text,
    /// Keeps the container from writing to it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub readonly: bool,
    /// `bind`: makes a folder at `source` if nothing is there.
    #[serde(default, skip_serializing_if = "is_default")]
    pub create: bool,
    /// `bind`: whether later mounts below it pass from the host into the container, or both ways. Default `rprivate`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub propagation: Option<Propagation>,
    /// `tmpfs`: the most that it holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<Memory>,
    /// `volume`: the Docker plugin that provides it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver: Option<String>,
    /// `volume`: what that plugin is given.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub options: BTreeMap<String, Text>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum MountKind {
    #[default]
    Bind,
    Volume,
    Tmpfs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Propagation {
    Private,
    Rprivate,
    Slave,
    Rslave,
    Shared,
    Rshared,
}

/// A device of the host, which other tasks may have too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HostDevice {
    /// Its path on the node.
    pub host_path: Text,
    /// Its path in the container. Default: the same.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container_path: Option<Text>,
    /// Any of `r`, `w` and `m`. Default `rwm`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cgroup_permissions: Option<String>,
}

/// Where Docker sends a container's output. `drover logs` has it too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Logging {
    /// One of Docker's logging drivers, such as `journald`.
    #[serde(rename = "type")]
    pub kind: String,
    /// That driver's options.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub config: BTreeMap<String, Text>,
}

impl Mount {
    /// Reads `SOURCE:TARGET[:OPTIONS]`.
    pub fn of_volume(text: &str) -> Result<Self, String> {
        let mut parts = text.splitn(3, ':');
        let (Some(source), Some(target)) = (parts.next().filter(|it| !it.is_empty()), parts.next()) else {
            return Err("expected SOURCE:TARGET or SOURCE:TARGET:ro".into());
        };
        let mut mount = Self { source: Some(source.into()), target: target.into(), create: true, ..Self::default() };
        for option in parts.flat_map(|options| options.split(',')) {
            match (option, serde_json::from_value(option.into())) {
                ("ro" | "rw", _) => mount.readonly = option == "ro",
                (_, Ok(propagation)) => mount.propagation = Some(propagation),
                _ => return Err(format!("its option {option:?} is not ro, rw or a propagation such as rslave")),
            }
        }
        Ok(mount)
    }

    /// The field at fault, and the cause.
    fn faults(&self) -> impl Iterator<Item = (&'static str, &'static str)> + use<> {
        let (is_bind, is_memory) = (self.kind == MountKind::Bind, self.kind == MountKind::Tmpfs);
        let source = self.source.as_deref();
        let climbs = source.is_some_and(|it| it.trim_start_matches("../alloc").split('/').any(|part| part == ".."));
        let rules = [
            (is_memory && source.is_some(), "source", "a tmpfs has no source"),
            (!is_memory && source.is_none(), "source", "required field is missing"),
            (climbs, "source", "a relative path must stay within the task's folder or ../alloc"),
            (!self.target.starts_with(['/', '$']), "target", "must be an absolute path"),
            (!is_bind && self.create, "create", "only a bind has it"),
            (!is_bind && self.propagation.is_some(), "propagation", "only a bind has it"),
            (!is_memory && self.size.is_some(), "size", "only a tmpfs has it"),
            (self.kind != MountKind::Volume && self.driver.is_some(), "driver", "only a volume has it"),
            (self.kind != MountKind::Volume && !self.options.is_empty(), "options", "only a volume has them"),
        ];
        rules.into_iter().filter(|(is_broken, ..)| *is_broken).map(|(_, field, cause)| (field, cause))
    }
}

/// The soft and the hard limit in `1024` or `1024:4096`.
pub fn ulimit(text: &str) -> Option<(i64, i64)> {
    let (soft, hard) = text.split_once(':').unwrap_or((text, text));
    soft.parse().ok().zip(hard.parse().ok())
}

impl TaskConfig {
    /// Its `mounts`, and then its `volumes`.
    pub fn all_mounts(&self) -> impl Iterator<Item = Mount> + '_ {
        self.mounts.iter().cloned().chain(self.volumes.iter().flat_map(|text| Mount::of_volume(text)))
    }

    pub(super) fn check_container(&self, group: &Group, path: &FieldPath, problems: &mut Vec<Problem>) {
        let mut refuse =
            |broken: bool, path: FieldPath, cause: &str| problems.extend(broken.then(|| path.problem(cause)));
        let network = self.network_mode.as_deref().unwrap_or("bridge");
        let is_name = !network.is_empty() && network.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        refuse(!is_name, path.field("networkMode"), "expected bridge, host, none or the name of a network");
        for (index, name) in self.ports.iter().enumerate() {
            let (port, at) = (group.ports.iter().find(|port| port.name == *name), path.field("ports").item(index));
            refuse(port.is_none(), at.clone(), &format!("the group has no port {name:?}"));
            let is_unmappable = network == "none" || (network == "host" && port.is_some_and(|port| port.to.is_some()));
            refuse(is_unmappable, at, &format!("networkMode {network} cannot map a port"));
        }
        let of_own_network = [
            ("networkMode", self.network_mode.is_some()),
            ("ports", !self.ports.is_empty() && self.image_path.is_none()),
            ("hostname", self.hostname.is_some()),
            ("networkAliases", !self.network_aliases.is_empty()),
            ("ipv4Address", self.ipv4_address.is_some()),
            ("ipv6Address", self.ipv6_address.is_some()),
            ("macAddress", self.mac_address.is_some()),
        ];
        for (field, is_set) in of_own_network {
            refuse(is_set && group.network.is_some(), path.field(field), "the task is in its group's network");
        }
        for (index, mount) in self.mounts.iter().enumerate() {
            mount
                .faults()
                .for_each(|(field, cause)| refuse(true, path.field("mounts").item(index).field(field), cause));
        }
        for (index, text) in self.volumes.iter().enumerate() {
            let fault = |mount: Mount| mount.faults().next().map(|(field, cause)| format!("its {field}: {cause}"));
            let cause = Mount::of_volume(text).map_or_else(Some, fault);
            cause.into_iter().for_each(|cause| refuse(true, path.field("volumes").item(index), &cause));
        }
        for key in self.labels.keys() {
            let at = path.field("labels").field(key);
            refuse(key.starts_with(CONTAINER_LABEL_PREFIX), at, "Drover sets these labels itself");
        }
        for (name, limits) in &self.ulimit {
            refuse(ulimit(limits).is_none(), path.field("ulimit").field(name), "expected a number, or SOFT:HARD");
        }
        for (index, host) in self.extra_hosts.iter().enumerate() {
            refuse(!host.contains(':'), path.field("extraHosts").item(index), "expected NAME:ADDRESS");
        }
        let modes = [
            ("pidMode", &self.pid_mode, &["host"][..]),
            ("ipcMode", &self.ipc_mode, &["host", "private", "shareable", "none"]),
            ("utsMode", &self.uts_mode, &["host"]),
            ("usernsMode", &self.userns_mode, &["host"]),
            ("cgroupns", &self.cgroupns, &["host", "private"]),
        ];
        for (field, mode, known) in modes {
            let is_unknown = mode.as_deref().is_some_and(|mode| !known.contains(&mode));
            refuse(is_unknown, path.field(field), &format!("expected one of: {}", known.join(", ")));
        }
    }
}
