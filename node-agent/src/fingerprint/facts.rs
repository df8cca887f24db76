//! The labels in which an agent states what it has found. Jobs from Nomad know them as attributes.

use std::collections::BTreeMap;

use drover_schemas::{Driver, NodeStatus, attributes, names};

use super::Overrides;
use crate::driver::Permissions;

/// What the Node's status does not hold.
pub(super) struct Extras<'a> {
    pub name: &'a str,
    pub os_release: &'a str,
    pub bytes: Option<u64>,
    pub free_disk: Option<u64>,
}

/// What is unknown, or does not fit in a label, is left out.
pub(super) fn of(status: &NodeStatus, given: &Overrides, extras: Extras<'_>) -> BTreeMap<String, String> {
    let arch = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let released = |key: &str| {
        let value = extras.os_release.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
        value.unwrap_or_default().trim_matches(['"', '\'']).to_owned()
    };
    let number = |value: Option<u64>| value.filter(|it| *it > 0).map(|it| it.to_string()).unwrap_or_default();
    let (host, capacity) = (&status.host, status.capacity);
    let cores = if host.cpus.is_empty() { capacity.cpu.0.div_ceil(1000) } else { host.cpus.len().into() };
    labels([
        ("name", extras.name.to_owned()),
        ("arch", arch.into()),
        ("machine", std::env::consts::ARCH.into()),
        ("os", "linux".into()),
        ("kernel", host.kernel.clone()),
        ("distribution", released("ID")),
        ("distribution-version", released("VERSION_ID")),
        ("hostname", crate::network::node_hostname()),
        ("address", host.addresses.first().cloned().unwrap_or_default()),
        ("datacenter", given.datacenter.clone()),
        ("pool", given.pool.clone()),
        ("class", given.class.clone().unwrap_or_default()),
        ("cores", number(Some(cores))),
        ("millicores", number(Some(capacity.cpu.0))),
        ("memory-bytes", number(extras.bytes.filter(|it| *it > 0).or(Some(capacity.memory.0)))),
        ("disk-bytes", number(host.disk.map(|size| size.0))),
        // In whole gibibytes, so that a restart of the agent seldom changes it.
        ("free-disk-bytes", number(extras.free_disk.map(|bytes| bytes >> 30 << 30))),
    ])
}

pub(crate) fn of_drivers(status: &NodeStatus, permissions: Permissions) -> BTreeMap<String, String> {
    let works = |driver: &Driver| status.drivers.get(driver.name()).is_some_and(|it| it.healthy);
    let names = Vec::from_iter(Driver::ALL.iter().filter(|it| works(it)).map(|it| attributes::driver_fact(*it)));
    let allowed = [("allows-privileged", permissions.privileged), ("allows-host-paths", permissions.host_paths)];
    let allowed = allowed.into_iter().filter(|(_, is_allowed)| *is_allowed).map(|(name, _)| (name, "true".to_owned()));
    labels(names.iter().map(|name| (&**name, "1".to_owned())).chain(allowed))
}

fn labels<'a>(facts: impl IntoIterator<Item = (&'a str, String)>) -> BTreeMap<String, String> {
    let facts = facts.into_iter().filter(|(_, value)| !value.is_empty() && names::label_value(value).is_ok());
    facts.map(|(key, value)| (format!("{}{key}", names::FACT_PREFIX), value)).collect()
}
