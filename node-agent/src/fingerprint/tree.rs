//! Reads a host's facts from `/proc` and `/sys`, or from a tree that stands in for them. Any file may be missing or odd.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::cgroups::{AGENT_LEAF, CONTROLLERS, Cgroups};

/// Far above the most CPUs that Linux supports.
const HIGHEST_CPU: u32 = 1 << 16;

#[derive(Clone)]
pub(super) struct Tree(pub PathBuf);

/// Where one cgroup hierarchy is mounted, and the agent's place within that.
struct Hierarchy {
    mount: PathBuf,
    own: PathBuf,
}

/// A list such as `0-3,8`. Ids are names, not positions: they can be sparse, and exceed the number of CPUs.
fn cpu_list(text: &str) -> Option<BTreeSet<u32>> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<u32>().ok()?..=last.parse::<u32>().ok()?.min(HIGHEST_CPU))
    };
    let ranges: Option<Vec<_>> = text.trim().split(',').map(range).collect();
    Some(ranges?.into_iter().flatten().collect::<BTreeSet<u32>>()).filter(|ids| !ids.is_empty())
}

impl Tree {
    pub fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        Some(String::from_utf8_lossy(&std::fs::read(self.0.join(path)).ok()?).trim().to_owned())
    }

    /// The value of a line `NAME: VALUE`.
    pub fn entry(&self, path: &str, name: &str) -> Option<String> {
        self.read(path)?.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
    }

    /// The CPUs that are online and within the agent's affinity.
    pub fn cpus(&self) -> Result<BTreeSet<u32>, String> {
        let online = self.read("sys/devices/system/cpu/online").and_then(|text| cpu_list(&text));
        let allowed = self.entry("proc/self/status", "Cpus_allowed_list").and_then(|text| cpu_list(&text));
        match (online, allowed) {
            // In a container the two may be numbered differently, and then only their sizes mean anything.
            (Some(online), Some(allowed)) if online.is_disjoint(&allowed) => {
                Ok(allowed.into_iter().take(online.len()).collect())
            }
            (Some(online), Some(allowed)) => Ok(&online & &allowed),
            (online, allowed) => online.or(allowed).ok_or_else(|| "no list of CPUs can be read".into()),
        }
    }

    pub fn numa(&self, cpus: &BTreeSet<u32>) -> BTreeMap<String, BTreeSet<u32>> {
        let node = |entry: std::fs::DirEntry| {
            let id: u32 = entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()?;
            let own = &cpu_list(&std::fs::read_to_string(entry.path().join("cpulist")).ok()?)? & cpus;
            (!own.is_empty()).then(|| (id.to_string(), own))
        };
        std::fs::read_dir(self.0.join("sys/devices/system/node"))
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(node)
            .collect()
    }

    /// The tightest quota of the agent's cgroup and its ancestors, in millicores.
    pub fn cpu_quota(&self) -> Option<u64> {
        self.tightest("cpu", |dir| {
            let v1 = || {
                Some(format!(
                    "{} {}",
                    self.read(dir.join("cpu.cfs_quota_us"))?,
                    self.read(dir.join("cpu.cfs_period_us"))?
                ))
            };
            let text = self.read(dir.join("cpu.max")).or_else(v1)?;
            let (quota, period) = text.split_once(' ')?;
            quota.parse::<u64>().ok()?.saturating_mul(1000).checked_div(period.parse().ok()?)
        })
    }

    /// In bytes, within the limits of the agent's cgroup and its ancestors.
    pub fn memory(&self) -> Result<u64, String> {
        let kibibytes =
            self.entry("proc/meminfo", "MemTotal").and_then(|text| text.strip_suffix(" kB")?.parse::<u64>().ok());
        let limit = |dir: &Path| {
            self.read(dir.join("memory.max")).or_else(|| self.read(dir.join("memory.limit_in_bytes")))?.parse().ok()
        };
        let total = kibibytes.filter(|total| *total > 0).ok_or("/proc/meminfo has no MemTotal")?.saturating_mul(1024);
        Ok(total.min(self.tightest("memory", limit).unwrap_or(u64::MAX)))
    }

    fn tightest(&self, controller: &str, limit: impl Fn(&Path) -> Option<u64>) -> Option<u64> {
        let Hierarchy { mount, own } = self.hierarchy(Some(controller)).or_else(|| self.hierarchy(None))?;
        own.ancestors().filter_map(|dir| limit(&mount.join(dir))).map(|limit| limit.max(1)).min()
    }

    /// The cgroups whose limits bind the agent or its tasks: its own, `parent`, and the ancestors of both.
    pub fn binding_cgroups(&self, controller: &str, parent: Option<&Path>) -> BTreeSet<PathBuf> {
        let Some(Hierarchy { mount, own }) = self.hierarchy(Some(controller)).or_else(|| self.hierarchy(None)) else {
            return BTreeSet::new();
        };
        let parent = parent.map(|parent| parent.strip_prefix("/").unwrap_or(parent));
        [&*own].into_iter().chain(parent).flat_map(Path::ancestors).map(|dir| mount.join(dir)).collect()
    }

    /// The v1 hierarchy of a controller, or without one the v2 hierarchy. Its paths are relative to the tree.
    fn hierarchy(&self, controller: Option<&str>) -> Option<Hierarchy> {
        let has = |list: &str| controller.map_or(list.is_empty(), |name| list.split(',').any(|listed| listed == name));
        let memberships = self.read("proc/self/cgroup")?;
        let own = memberships
            .lines()
            .find_map(|line| line.split_once(':')?.1.split_once(':').filter(|(list, _)| has(list)))?
            .1;
        self.read("proc/self/mountinfo")?.lines().find_map(|line| {
            let (mount, source) = line.split_once(" - ")?;
            let (mount, source): (Vec<&str>, Vec<&str>) = (mount.split(' ').collect(), source.split(' ').collect());
            let is_it = match (controller, &source[..]) {
                (Some(_), ["cgroup", _, options, ..]) => has(options),
                (None, ["cgroup2", ..]) => true,
                _ => false,
            };
            let own = Path::new(own).strip_prefix(mount.get(3)?).ok().filter(|own| is_it && !own.starts_with(".."))?;
            Some(Hierarchy { mount: mount.get(4)?.trim_start_matches('/').into(), own: own.into() })
        })
    }

    /// Where cgroups would go: beneath `parent` if there is one, or else beneath the agent's own.
    pub fn cgroups(&self, parent: Option<&Path>) -> Result<Cgroups, String> {
        let place = |Hierarchy { mount, own }: Hierarchy| {
            let own = if own.ends_with(AGENT_LEAF) { own.parent().unwrap_or(&own) } else { &own };
            self.0.join(mount).join(parent.map_or(own, |parent| parent.strip_prefix("/").unwrap_or(parent)))
        };
        match (CONTROLLERS.map(|name| self.hierarchy(Some(name))), self.hierarchy(None)) {
            ([Some(pids), Some(memory), Some(cpu)], _) => Ok(Cgroups::V1([pids, memory, cpu].map(place))),
            ([None, None, None], Some(unified)) => Ok(Cgroups::V2(place(unified))),
            _ => Err("the controllers pids, memory and cpu are not all mounted in one version".into()),
        }
    }
}
