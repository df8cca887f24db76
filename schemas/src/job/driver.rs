//! Drivers, and what each takes in a task's `config`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resource::is_default;
use crate::{FieldPath, Group, HostDevice, Logging, Memory, Mount, Problem, RegistryAuth, Text};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Driver {
    #[default]
    RawExec,
    Exec,
    Docker,
    Java,
    Qemu,
}

impl Driver {
    pub const ALL: [Self; 5] = [Self::RawExec, Self::Exec, Self::Docker, Self::Java, Self::Qemu];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|driver| driver.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::RawExec => "raw_exec",
            Self::Exec => "exec",
            Self::Docker => "docker",
            Self::Java => "java",
            Self::Qemu => "qemu",
        }
    }

    /// Whether it is `exec`, or a layer over it.
    pub fn is_sandbox(self) -> bool {
        matches!(self, Self::Exec | Self::Java | Self::Qemu)
    }

    fn takes(self, field: &str) -> bool {
        match field {
            "args" => true,
            "command" => !matches!(self, Self::Java | Self::Qemu),
            "pidsLimit" | "cpuHardLimit" => self != Self::RawExec,
            "workDir" => self != Self::Qemu,
            "ports" => matches!(self, Self::Docker | Self::Qemu),
            "jarPath" | "class" | "classPath" | "jvmOptions" => self == Self::Java,
            "imagePath" | "driveInterface" | "emulator" | "machineType" | "accelerator" | "gracefulShutdown" => {
                self == Self::Qemu
            }
            _ => self == Self::Docker,
        }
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
    /// All but `raw_exec`: the most processes and threads that it may have. Default 4096.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 4_000_000))]
    pub pids_limit: Option<u32>,
    /// All but `raw_exec`: holds it to `resources.cpu` even on an idle node. Without it, that is its share of a busy one.
    /// Default false, but true for `docker` with `compatibility: nomad`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_hard_limit: Option<bool>,
    /// `docker`: the image. It is pulled if the node lacks it, or if its tag is `latest` or left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<Text>,
    /// `docker`: pulls the image before every run, which fails if the pull does.
    #[serde(default, skip_serializing_if = "is_default")]
    pub force_pull: bool,
    /// `docker`: the credentials for the image's registry. Whoever can read the job can read them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auth: Option<RegistryAuth>,
    /// `docker`: replaces the image's entrypoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entrypoint: Option<Vec<Text>>,
    /// All but `qemu`: the folder in which it starts, in place of its own or its image's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub work_dir: Option<Text>,
    /// `docker`: `bridge`, which is the default, `host`, `none`, or the name of a Docker network.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network_mode: Option<String>,
    /// `docker` and `qemu`: the group's ports that lead into this container or guest, by name.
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
    /// `docker`: binds as `SOURCE:TARGET` or `SOURCE:TARGET:ro`, as in `mounts` with `create`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<Text>,
    /// `docker`: an archive in `local`, as `docker save` writes it, from which the image is loaded.
    /// It needs the agent's `--allow-privileged`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load: Option<Text>,
    /// `docker`: the container's host name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hostname: Option<Text>,
    /// `docker`: the addresses of name servers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dns_servers: Vec<Text>,
    /// `docker`: the domains in which short names are looked up.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dns_search_domains: Vec<Text>,
    /// `docker`: options of the resolver.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dns_options: Vec<Text>,
    /// `docker`: entries for `/etc/hosts`, as `NAME:ADDRESS`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub extra_hosts: Vec<Text>,
    /// `docker`: its further names in the Docker network that `networkMode` names.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub network_aliases: Vec<Text>,
    /// `docker`: its address in that network.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ipv4_address: Option<Text>,
    /// `docker`: its IPv6 address in that network.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ipv6_address: Option<Text>,
    /// `docker`: its hardware address. It needs Docker 25 or later.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mac_address: Option<Text>,
    /// `docker`: devices of the host. They need the agent's `--allow-privileged`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<HostDevice>,
    /// `docker`: limits such as `nofile`, each as a number or as `SOFT:HARD`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub ulimit: BTreeMap<String, Text>,
    /// `docker`: the kernel's settings within its namespaces.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sysctl: BTreeMap<String, Text>,
    /// `docker`: the size of `/dev/shm`. Default 64Mi.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shm_size: Option<Memory>,
    /// `docker`: security options. All but `no-new-privileges` need the agent's `--allow-privileged`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub security_opt: Vec<Text>,
    /// `docker`: keeps it from writing to its image's files.
    #[serde(default, skip_serializing_if = "is_default")]
    pub readonly_rootfs: bool,
    /// `docker`: runs it under Docker's init, which reaps orphans and passes signals on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub init: bool,
    /// `docker`: keeps its standard input open.
    #[serde(default, skip_serializing_if = "is_default")]
    pub interactive: bool,
    /// `docker`: gives it a terminal, so that all its output is standard output.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tty: bool,
    /// `docker`: further groups of its user.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub group_add: Vec<Text>,
    /// `docker`: `host` shows it the host's processes. It needs the agent's `--allow-privileged`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid_mode: Option<String>,
    /// `docker`: `private`, `shareable`, `none`, or `host`, which needs the agent's `--allow-privileged`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ipc_mode: Option<String>,
    /// `docker`: `host` shares the host's name. It needs the agent's `--allow-privileged`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uts_mode: Option<String>,
    /// `docker`: `host` leaves its users unmapped. It needs the agent's `--allow-privileged`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub userns_mode: Option<String>,
    /// `docker`: `private`, or `host`, which needs the agent's `--allow-privileged`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cgroupns: Option<String>,
    /// `docker`: another runtime than Docker's default, such as `nvidia`. It needs the agent's `--allow-privileged`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime: Option<String>,
    /// `docker`: raises the chance that it is killed when the node runs out of memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 1000))]
    pub oom_score_adj: Option<u32>,
    /// `docker`: a logging driver of Docker's. All but `json-file`, `local` and `journald` need the agent's
    /// `--allow-privileged`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logging: Option<Logging>,
    /// `java`: the archive to run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub jar_path: Option<Text>,
    /// `java`: the class to run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub class: Option<Text>,
    /// `java`: where classes are found.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub class_path: Option<Text>,
    /// `java`: the options of the virtual machine.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub jvm_options: Vec<Text>,
    /// `qemu`: the guest's disk, such as `local/guest.img`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_path: Option<Text>,
    /// `qemu`: how that disk is attached. Default `ide`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drive_interface: Option<String>,
    /// `qemu`: the guest's architecture, as in `qemu-system-x86_64`, which is the default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub emulator: Option<String>,
    /// `qemu`: the kind of machine. Default `pc`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine_type: Option<String>,
    /// `qemu`: `tcg`, which is the default, or `kvm`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accelerator: Option<String>,
    /// `qemu`: stops the guest by its power button, and kills it only after `killTimeout`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub graceful_shutdown: bool,
}

impl TaskConfig {
    pub fn pids_limit(&self) -> u32 {
        self.pids_limit.unwrap_or(4096)
    }

    /// The words that its program is started with.
    pub fn command_line(&mut self) -> impl Iterator<Item = &mut Text> {
        self.entrypoint.iter_mut().flatten().chain(&mut self.command).chain(&mut self.args)
    }

    /// Every value in which `${NAME}` is replaced. Its `volumes` become `mounts` first, so that no value can add an option.
    pub fn texts(&mut self) -> impl Iterator<Item = &mut Text> {
        if !self.volumes.is_empty() {
            (self.mounts, self.volumes) = (self.all_mounts().collect(), Vec::new());
        }
        let single = [
            &mut self.command,
            &mut self.image,
            &mut self.work_dir,
            &mut self.load,
            &mut self.hostname,
            &mut self.ipv4_address,
            &mut self.ipv6_address,
            &mut self.mac_address,
            &mut self.jar_path,
            &mut self.class,
            &mut self.class_path,
            &mut self.image_path,
        ];
        let lists = [
            &mut self.args,
            &mut self.dns_servers,
            &mut self.dns_search_domains,
            &mut self.dns_options,
            &mut self.extra_hosts,
            &mut self.network_aliases,
            &mut self.group_add,
            &mut self.jvm_options,
        ];
        let maps =
            [&mut self.labels, &mut self.sysctl].into_iter().chain(self.logging.as_mut().map(|it| &mut it.config));
        let auth = self.auth.iter_mut().flat_map(|auth| [&mut auth.username, &mut auth.password]);
        let mounts = self
            .mounts
            .iter_mut()
            .flat_map(|it| it.source.iter_mut().chain([&mut it.target]).chain(it.options.values_mut()));
        let devices = self.devices.iter_mut().flat_map(|it| it.container_path.iter_mut().chain([&mut it.host_path]));
        let lists = lists.into_iter().chain(&mut self.entrypoint).flatten();
        single
            .into_iter()
            .flatten()
            .chain(lists)
            .chain(maps.flat_map(BTreeMap::values_mut))
            .chain(auth)
            .chain(mounts)
            .chain(devices)
    }

    pub(super) fn check(&self, driver: Driver, group: &Group, path: &FieldPath, problems: &mut Vec<Problem>) {
        let mut refuse =
            |broken: bool, path: FieldPath, cause: &str| problems.extend(broken.then(|| path.problem(cause)));
        for field in self.fields() {
            let cause = format!("the driver {} does not take this field", driver.name());
            refuse(!driver.takes(&field), path.field(&field), &cause);
        }
        let (field, value) = match driver {
            Driver::RawExec | Driver::Exec => ("command", &self.command),
            Driver::Docker => ("image", &self.image),
            Driver::Java if self.class.is_some() => ("class", &self.class),
            Driver::Java => ("jarPath", &self.jar_path),
            Driver::Qemu => ("imagePath", &self.image_path),
        };
        refuse(value.as_deref().unwrap_or_default().trim().is_empty(), path.field(field), "required field is missing");
        refuse(self.clone().texts().any(|text| text.contains('\0')), path.clone(), super::rules::HAS_NUL);
        let words = [
            ("driveInterface", &self.drive_interface),
            ("emulator", &self.emulator),
            ("machineType", &self.machine_type),
        ];
        for (field, word) in words {
            let is_odd = word.as_deref().is_some_and(|word| crate::names::file_name(word).is_err());
            refuse(is_odd, path.field(field), "give one word; further options belong in args");
        }
        let is_known = self.accelerator.as_deref().is_none_or(|it| ["tcg", "kvm"].contains(&it));
        refuse(!is_known, path.field("accelerator"), "expected tcg or kvm");
        self.check_container(group, path, problems);
    }

    /// The names of those that are set.
    pub(super) fn fields(&self) -> impl Iterator<Item = String> + use<> {
        let set = if let serde_json::Value::Object(set) = serde_json::json!(self) { set } else { Default::default() };
        set.into_iter().map(|(name, _)| name)
    }
}
