//! What the host has. Each probe has a deadline and may fail alone; what it would have said is then a complaint.

mod facts;
mod headroom;
mod network;
#[cfg(test)]
mod tests;
mod tree;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use drover_schemas::{Capacity, Cpu, Host, IndexSet, Memory, NodeStatus};

pub(crate) use self::facts::of_drivers as facts_of_drivers;
pub(crate) use self::headroom::{Gauge, Headroom};
pub use self::network::Network;
use self::tree::Tree;
use crate::cgroups::Cgroups;
use crate::session::Profile;
use crate::state::blocking;

const PROBE_WITHIN: Duration = Duration::from_secs(2);
/// What is offered when a probe fails: little enough for nearly any machine.
const FALLBACK: Capacity = Capacity { cpu: Cpu(1000), memory: Memory(256 << 20) };
/// The host keeps a twentieth for itself, up to this.
const MOST_RESERVED: Capacity = Capacity { cpu: Cpu(500), memory: Memory(2 << 30) };
const MOST_BYTES: u64 = 1 << 52;

/// What the operator says about the host.
#[derive(Clone, Default)]
pub struct Overrides {
    /// These two are offered as they are, and skip their probes.
    pub cpu: Option<Cpu>,
    pub memory: Option<Memory>,
    /// An address, or an interface's name.
    pub advertise: Option<String>,
    /// By name.
    pub networks: Vec<(String, Network)>,
    pub datacenter: String,
    pub pool: String,
    pub class: Option<String>,
    /// The CPUs that tasks may reserve. Default: all that are found.
    pub cores: Option<IndexSet>,
    /// A path within the cgroup hierarchies.
    pub cgroup_parent: Option<PathBuf>,
    /// Stands in for `/` where `/proc` and `/sys` are read.
    pub host_root: Option<PathBuf>,
    /// Stands in for the kernel's, so that one node of a local cluster can restart.
    pub boot_id: Option<String>,
}

pub(crate) struct Found {
    pub profile: Profile,
    pub cgroups: Result<Cgroups, String>,
    /// Differs after every boot.
    pub boot: String,
    pub gauge: Option<Gauge>,
}

/// Runs blocking work where it can be abandoned.
pub(crate) async fn probe<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Result<T, String> {
    let outcome = tokio::time::timeout(PROBE_WITHIN, blocking(work))
        .await
        .map_err(|_| format!("no answer within {PROBE_WITHIN:?}"))?;
    outcome.map_err(|error| error.to_string())?
}

/// The size of the file system at `path`, and how much of it is free, in bytes.
pub(crate) async fn disk(path: PathBuf) -> Result<(u64, u64), String> {
    let stats = probe(move || nix::sys::statvfs::statvfs(&path).map_err(|error| error.to_string())).await?;
    Ok((
        stats.blocks().saturating_mul(stats.fragment_size()),
        stats.blocks_available().saturating_mul(stats.fragment_size()),
    ))
}

/// How many inodes the file system at `path` has, and how many are free. Some file systems count none.
pub(crate) async fn inodes(path: PathBuf) -> Result<(u64, u64), String> {
    let stats = probe(move || nix::sys::statvfs::statvfs(&path).map_err(|error| error.to_string())).await?;
    Ok((stats.files(), stats.files_available()))
}

pub(crate) async fn take(overrides: &Overrides, name: &str, data_dir: &Path) -> Found {
    let Overrides { cpu, memory, advertise, networks, cores, cgroup_parent, host_root, boot_id, .. } =
        overrides.clone();
    let tree = Tree(host_root.unwrap_or_else(|| "/".into()));
    let [of_cpu, of_numa, of_memory, of_cgroups, of_kernel, of_boot, of_release] = [(); 7].map(|()| tree.clone());
    let (of_gauge, task_parent) = (tree.clone(), cgroup_parent.clone());
    let file = |tree: Tree, path: &str| {
        tree.read(path).filter(|text| !text.is_empty()).ok_or_else(|| format!("/{path} cannot be read"))
    };
    let skips_numa = cpu.is_some() && cores.is_none();
    let (cpus, numa, bytes, cgroups, kernel, boot, disk, addresses, release) = tokio::join!(
        probe(move || if cpu.is_some() { Ok(Default::default()) } else { Ok((of_cpu.cpus()?, of_cpu.cpu_quota())) }),
        probe(move || Ok(if skips_numa {
            Default::default()
        } else {
            of_numa.numa(&of_numa.cpus().unwrap_or_default())
        })),
        probe(move || if memory.is_some() { Ok(0) } else { of_memory.memory() }),
        probe(move || of_cgroups
            .cgroups(cgroup_parent.as_deref())?
            .claim(cgroup_parent.is_none())
            .map_err(|error| error.to_string())),
        probe(move || file(of_kernel, "proc/sys/kernel/osrelease")),
        probe(move || boot_id.map_or_else(|| file(of_boot, "proc/sys/kernel/random/boot_id"), Ok)),
        disk(data_dir.to_owned()),
        probe(move || network::addresses(advertise.as_deref())),
        probe(move || file(of_release, "etc/os-release")),
    );

    // After the cgroups, since the agent may have moved to another.
    let gauge = probe(move || Ok(Gauge::new(of_gauge, task_parent.as_deref()))).await;

    let mut complaints = Complaints::default();
    let gauge = complaints.note("how much it has left to start work with", gauge);
    let (cpus, quota) = complaints.note("its CPUs, and offers one; give --cpu", cpus).unzip();
    let millicores = cpus.as_ref().map(|cpus| (cpus.len() as u64 * 1000).min(quota.flatten().unwrap_or(u64::MAX)));
    let bytes =
        complaints.note("its memory, and offers 256Mi; give --memory", bytes).map(|bytes| bytes.min(MOST_BYTES));
    let unreserved = |total: u64, most: u64| total - (total / 20).min(most);
    let capacity = Capacity {
        cpu: cpu.or(millicores.map(|total| Cpu(unreserved(total, MOST_RESERVED.cpu.0)))).unwrap_or(FALLBACK.cpu),
        memory: memory
            .or(bytes.map(|total| whole_mebibytes(unreserved(total, MOST_RESERVED.memory.0))))
            .unwrap_or(FALLBACK.memory),
    };
    let numa = complaints.note("its NUMA layout", numa).unwrap_or_default();
    let mut in_networks = std::collections::BTreeMap::new();
    for (name, network) in networks {
        let address =
            complaints.note(&format!("its address in the host network {name}"), probe(move || network.address()).await);
        in_networks.extend(address.map(|address| (name, address.to_string())));
    }
    let free_disk = disk.as_ref().ok().map(|(_, free)| *free);
    let host = Host {
        networks: in_networks,
        kernel: complaints.note("its kernel", kernel).unwrap_or_default().chars().take(100).collect(),
        cpus: index_set(cpus.unwrap_or_default()),
        numa: numa.into_iter().map(|(id, cpus)| (id, index_set(cpus))).collect(),
        disk: complaints.note("its disk", disk).map(|(size, _)| whole_mebibytes(size.min(MOST_BYTES))),
        addresses: complaints.note("its addresses", addresses).unwrap_or_default(),
        cgroups: cgroups
            .as_ref()
            .map_or_else(|cause| format!("unavailable: {cause}"), |cgroups| cgroups.version().into()),
        landlock: crate::supervisor::landlock_version(),
    };
    // Without the kernel's, each start of the agent counts as a boot, which is the safe side.
    let boot = complaints.note("its boot id", boot).unwrap_or_else(|| format!("unknown-{}", fastrand::u64(..)));

    let status = NodeStatus {
        capacity,
        cores: cores.unwrap_or_else(|| host.cpus.clone()),
        host,
        agent_version: env!("CARGO_PKG_VERSION").into(),
        spec_level: drover_schemas::SPEC_LEVEL,
        ..NodeStatus::default()
    };
    let extras = facts::Extras { name, os_release: &release.unwrap_or_default(), bytes, free_disk };
    let facts = facts::of(&status, overrides, extras);
    let profile = Profile { facts, status, complaints: complaints.0, disk_pressure: None, shortage: None };
    Found { profile, cgroups, boot, gauge }
}

#[derive(Default)]
struct Complaints(Vec<String>);

impl Complaints {
    fn note<T>(&mut self, what: &str, outcome: Result<T, String>) -> Option<T> {
        outcome.map_err(|cause| self.0.push(format!("the agent does not know {what} ({cause})"))).ok()
    }
}

fn whole_mebibytes(bytes: u64) -> Memory {
    Memory(if bytes >> 20 == 0 { bytes } else { bytes >> 20 << 20 })
}

fn index_set(ids: BTreeSet<u32>) -> IndexSet {
    let mut set = IndexSet::default();
    ids.into_iter().for_each(|id| _ = set.insert(id));
    set
}
