//! Which releases understand a group. Each agent and server states its level, and is given nothing of a higher one.

use crate::{
    AddressMode, Artifact, Check, CheckKind, Driver, Group, GroupService, JobSpec, Mount, Packing, RestartMode, Task,
};

/// Rises with each release that adds a field to a group.
pub const SPEC_LEVEL: u32 = 4;
/// All that a `config` could have before level 3.
const EARLY_CONFIG: [&str; 15] = [
    "command",
    "args",
    "pidsLimit",
    "image",
    "forcePull",
    "auth",
    "entrypoint",
    "workDir",
    "networkMode",
    "ports",
    "mounts",
    "capAdd",
    "capDrop",
    "privileged",
    "labels",
];

impl JobSpec {
    /// What a server must know to plan this group of it.
    pub fn level_with(&self, group: &Group) -> u32 {
        let has_crons = self.periodic.as_ref().is_some_and(|periodic| !periodic.crons.is_empty());
        let is_local = self.periodic.as_ref().is_some_and(|periodic| periodic.is_local());
        let has_meta = group.services.iter().any(|it| !(it.meta.is_empty() && it.canary_meta.is_empty()));
        self.template(group).level().max(if has_crons { 3 } else { 0 }).max(if is_local || has_meta { 4 } else { 0 })
    }
}

impl Group {
    /// The lowest level of an agent that can run this group.
    pub fn level(&self) -> u32 {
        // Only the controllers read a service's meta, so gaining some moves no allocation off an earlier agent.
        let without_meta = |service: &GroupService| GroupService {
            meta: Default::default(),
            canary_meta: Default::default(),
            ..service.clone()
        };
        if self.services.iter().any(|service| without_meta(service).needs_level_4(self))
            || self.tasks.iter().any(Task::has_tiny_default_share)
        {
            return 4;
        }
        if self.compatibility.is_some()
            || self.node_pool.is_some()
            || !self.distinct_properties.is_empty()
            || self.network.is_some()
            || !self.meta.is_empty()
            || self.restart.mode != RestartMode::Fail
            || self.tasks.iter().any(needs_level_3)
            || self.services.iter().any(|service| service.address_mode != AddressMode::Host)
            || self.services.iter().flat_map(|service| &service.checks).any(is_late_check)
        {
            return 3;
        }
        let is_supplied = |task: &Task| task.is_supplied() || !task.artifacts.is_empty() || task.csi_plugin.is_some();
        let is_discovered = |it: &GroupService| {
            it.checks.is_empty()
                || it.checks.iter().any(|check| check.kind == CheckKind::Grpc)
                || !it.tags.is_empty()
                || it.canary_tags.is_some()
        };
        if self.tasks.iter().any(is_supplied)
            || self.services.iter().any(is_discovered)
            || self.ports.iter().any(|port| port.host_network.is_some())
            || !self.volumes.is_empty()
            || self.ephemeral_disk.sticky
        {
            return 2;
        }
        u32::from(self.tasks.iter().any(|task| task.identity.is_some()))
    }
}

fn needs_level_3(task: &Task) -> bool {
    let is_late_mount = |it: &Mount| {
        // An earlier agent would take this for a path of the host.
        let place = it.source.as_deref().filter(|_| it.is_own()).and_then(|source| crate::Place::of(source).ok());
        let is_beside = place.is_some_and(|it| !it.is_shared && !matches!(it.parts[..], ["local" | "secrets", ..]));
        is_beside
            || it.create
            || it.propagation.is_some()
            || it.size.is_some()
            || it.driver.is_some()
            || !it.options.is_empty()
    };
    let is_late_artifact = |it: &Artifact| {
        it.writable
            || it.host_path().is_some()
            || it.options.checksum.as_ref().is_some_and(|sum| sum.starts_with("md5:"))
            || it.packing().is_ok_and(|packing| !Packing::EARLY.contains(&packing))
            || (it.mode == crate::ArtifactMode::File && it.packing().is_ok_and(Packing::is_archive))
    };
    matches!(task.driver, Driver::Java | Driver::Qemu)
        || task.needs_grant()
        || task.resources.memory_max.is_some()
        || task.restart.is_some()
        || !task.meta.is_empty()
        || (task.config.work_dir.is_some() && task.driver != Driver::Docker)
        || task.config.fields().any(|field| !EARLY_CONFIG.contains(&&*field))
        || task.config.mounts.iter().any(is_late_mount)
        || task.artifacts.iter().any(is_late_artifact)
        || task.templates.iter().any(|template| template.source.is_some())
}

fn is_late_check(check: &Check) -> bool {
    check.address_mode != AddressMode::Host
        || check.method.is_some()
        || check.body.is_some()
        || check.tls.is_some()
        || check.success_before_passing.is_some()
        || check.failures_before_critical.is_some()
}
