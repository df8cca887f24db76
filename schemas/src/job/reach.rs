//! What in a group reaches the host of its node, and so needs a permission of its own.

use super::service::is_port_number;
use crate::{AddressMode, Artifact, Check, CheckKind, Driver, Group, Mount, MountKind, Place, Task, TaskConfig, Text};

/// What Docker grants anyway.
const USUAL_CAPABILITIES: [&str; 14] = [
    "AUDIT_WRITE",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "MKNOD",
    "NET_BIND_SERVICE",
    "NET_RAW",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
];

const LOCAL_LOGGING: [&str; 3] = ["json-file", "local", "journald"];

/// Lower ids belong to root and to the host's own services.
const FIRST_PLAIN_ID: u32 = 1000;

impl Group {
    /// The first thing in it that reaches the host, for people.
    pub fn host_reach(&self) -> Option<String> {
        let of_check = |check: Check| {
            let port = self.unreserved_port(&check)?;
            Some(format!("check {} dials port {port} of the node", check.name.unwrap_or_default()))
        };
        let of_task = self.tasks.iter().find_map(|task| Some(format!("task {} has {}", task.name, task.host_reach()?)));
        of_task.or_else(|| self.checks().find_map(of_check))
    }

    /// The port of the node that a check dials, if the group has not reserved it. Any program may listen there.
    fn unreserved_port(&self, check: &Check) -> Option<String> {
        let port = check.port.as_deref().filter(|_| check.kind != CheckKind::Script)?;
        let is_container =
            self.tasks.iter().any(|task| Some(&task.name) == check.task.as_ref() && task.driver == Driver::Docker);
        match (check.address_mode, self.ports.iter().find(|it| it.name == port)) {
            (AddressMode::Alloc, _) | (AddressMode::Host, Some(_)) => None,
            (AddressMode::Driver, _) if is_container => None,
            (AddressMode::Driver, Some(named)) => named.to.map(|number| number.to_string()),
            (_, None) => is_port_number(port).then(|| port.to_owned()),
        }
    }
}

impl Task {
    fn host_reach(&self) -> Option<String> {
        let config = &self.config;
        let user = self.user.as_deref().filter(|user| is_trusted_user(self.driver, user));
        let mount = config.all_mounts().find(|mount| !mount.is_own()).and_then(|mount| mount.source);
        let file = self.artifacts.iter().find_map(Artifact::host_path);
        let findings = [
            (self.driver == Driver::RawExec).then(|| "the driver raw_exec".to_owned()),
            user.map(|user| format!("the user {user:?}")),
            self.csi_plugin.as_ref().map(|plugin| format!("the CSI plugin {:?}", plugin.id)),
            config.privilege(),
            config.network_mode.as_deref().is_some_and(may_be_hosts_network).then(|| "the host's network".to_owned()),
            mount.map(|source| format!("a mount of {:?}", source.0)),
            file.map(|path| format!("an artifact from {path:?}")),
        ];
        findings.into_iter().flatten().next()
    }
}

/// Docker also takes a network's id, or the beginning of it, and the host's has one too.
fn may_be_hosts_network(mode: &str) -> bool {
    mode == "host" || mode.chars().all(|c| c.is_ascii_hexdigit())
}

/// Only the node knows what a name stands for.
fn is_trusted_user(driver: Driver, user: &str) -> bool {
    let least = if driver == Driver::Docker { 1 } else { FIRST_PLAIN_ID };
    user.split(':').any(|part| match part.parse::<i64>() {
        Ok(id) => id < least.into(),
        Err(_) if driver == Driver::Docker => part == "root",
        Err(_) => part != "nobody",
    })
}

impl TaskConfig {
    /// What gives a container more than Docker does by default, if anything does.
    pub fn privilege(&self) -> Option<String> {
        let is_usual = |name: &&String| USUAL_CAPABILITIES.contains(&name.to_uppercase().trim_start_matches("CAP_"));
        let special = self.cap_add.iter().find(|name| !is_usual(name)).map(|name| format!("the capability {name}"));
        let shares = |mode: &Option<String>| mode.as_deref() == Some("host");
        let is_tight = |option: &Text| {
            ["no-new-privileges", "no-new-privileges:true", "no-new-privileges=true"].contains(&&**option)
        };
        let modes = [&self.pid_mode, &self.ipc_mode, &self.uts_mode, &self.userns_mode, &self.cgroupns];
        let others = [
            (self.privileged, "a privileged container"),
            (!self.devices.is_empty(), "a device of the host"),
            (!self.security_opt.iter().all(is_tight), "a security option"),
            (modes.into_iter().any(shares), "a namespace of the host"),
            (["rtprio", "nice"].iter().any(|name| self.ulimit.contains_key(*name)), "a raised priority"),
            (self.runtime.is_some(), "another runtime"),
            // The archive names its images itself, and so can replace those of other jobs.
            (self.load.is_some(), "an image from an archive"),
            // Docker connects to wherever its options say.
            (self.logging.as_ref().is_some_and(|it| !LOCAL_LOGGING.contains(&&*it.kind)), "a logging driver"),
        ];
        others.into_iter().find(|(applies, _)| *applies).map(|(_, what)| what.into()).or(special)
    }

    pub(super) fn can_mount(&self) -> bool {
        let suffices = |name: &String| matches!(name.to_uppercase().trim_start_matches("CAP_"), "SYS_ADMIN" | "ALL");
        self.privileged || self.cap_add.iter().any(suffices)
    }
}

impl Mount {
    /// Whether it is memory, or within the task's folder or the shared one. The agent holds it to that.
    pub fn is_own(&self) -> bool {
        let Some(source) = self.source.as_deref() else { return true };
        let Ok(place) = Place::of(source) else { return false };
        let is_root = matches!((place.is_shared, &place.parts[..]), (true, []) | (false, ["local" | "secrets"]));
        // With the task's whole folder, a container could put a link in the place of `local`.
        let is_within = is_root || (!place.parts.is_empty() && !source.ends_with('/'));
        self.kind == MountKind::Bind && self.propagation.is_none() && !source.contains('$') && is_within
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_check_reaches_the_host_if_it_dials_a_port_there_that_is_not_reserved() {
        for (driver, mode, port, dialled) in [
            ("docker", "host", "2379", Some(2379)),
            ("exec", "driver", "2379", Some(2379)),
            ("exec", "driver", "http", Some(80)),
            ("docker", "host", "http", None),
            ("docker", "driver", "2379", None),
            ("exec", "alloc", "2379", None),
        ] {
            let services = json!([{"name": "s", "port": port, "checks": [{"type": "http", "addressMode": mode}]}]);
            let tasks = json!([{"name": "t", "driver": driver, "config": {}}]);
            let group =
                json!({"name": "g", "ports": [{"name": "http", "to": 80}], "services": services, "tasks": tasks});
            assert_eq!(
                serde_json::from_value::<Group>(group).unwrap().host_reach(),
                dialled.map(|number: u16| format!("check s/http-1 dials port {number} of the node")),
                "{driver} {mode} {port}"
            );
        }
    }
}
