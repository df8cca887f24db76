//! What the host has.

use std::collections::BTreeMap;

use drover_schemas::{Capacity, Cpu, Memory};

pub(crate) fn capacity(cpu: Option<Cpu>, memory: Option<Memory>) -> Capacity {
    let cores = || Cpu(std::thread::available_parallelism().map_or(1, usize::from) as u64 * 1000);
    let bytes = || Memory(nix::sys::sysinfo::sysinfo().map_or(1 << 30, |info| info.ram_total()) >> 20 << 20);
    Capacity { cpu: cpu.unwrap_or_else(cores), memory: memory.unwrap_or_else(bytes) }
}

pub(crate) fn facts(name: &str) -> BTreeMap<String, String> {
    let arch = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let facts = [("name", name), ("arch", arch), ("os", "linux")];
    facts.into_iter().map(|(key, value)| (format!("drover.dev/{key}"), value.to_owned())).collect()
}

/// Differs after every boot. Without the kernel's, each start of the agent counts as one, which is the safe side.
pub(crate) fn boot_id() -> String {
    let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
    id.map_or_else(|_| format!("unknown-{}", fastrand::u64(..)), |id| id.trim().to_owned())
}
