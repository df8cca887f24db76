//! Measures how much is left of each thing that a start takes. A limit that cannot be read is taken not to bind.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit};

use super::tree::Tree;
use crate::lifecycle::{Resource, Shortage};

/// With fewer descriptors or processes than these to spare, a burst of launches could use up the reserve.
const AMPLE: u64 = 1024;
const MOST_MEMORY_RESERVED: u64 = 100 << 20;
/// Enough for the records and folders of a few allocations. `DiskPressure` comes long before.
const BYTES_RESERVED: u64 = 1 << 20;
const INODES_RESERVED: u64 = 32;
/// A supervisor, its task and the first of that task's children.
const TRIAL_THREADS: usize = 8;

/// Knows where the limits are that bind the agent and its tasks.
pub(crate) struct Gauge {
    tree: Tree,
    pid_cgroups: BTreeSet<PathBuf>,
    memory_cgroups: BTreeSet<PathBuf>,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Headroom {
    pub shortage: Option<Shortage>,
    /// Launches have to go one at a time, if the reserve is to be kept.
    pub is_tight: bool,
}

/// How things stand with one limit.
struct Reading {
    resource: Resource,
    /// For people.
    limit: String,
    free: u64,
    /// What is kept for the work that already runs: its records, checks, logs and restarts.
    reserve: u64,
}

impl Reading {
    /// Of descriptors or processes.
    fn of_count(resource: Resource, name: &str, limit: u64, used: u64) -> Self {
        let reserve = (limit / 8).clamp(8, 256);
        Self { resource, limit: format!("{name} is {limit}"), free: limit.saturating_sub(used), reserve }
    }

    fn of_memory(limit: String, total: u64, free: u64) -> Self {
        Self { resource: Resource::Memory, limit, free, reserve: (total / 50).min(MOST_MEMORY_RESERVED) }
    }
}

impl Gauge {
    /// `parent` is the cgroup beneath which tasks run, if that is not the agent's own. It blocks.
    pub(super) fn new(tree: Tree, parent: Option<&Path>) -> Self {
        let [pid_cgroups, memory_cgroups] = ["pids", "memory"].map(|name| tree.binding_cgroups(name, parent));
        Self { tree, pid_cgroups, memory_cgroups }
    }

    /// After a failure or during a shortage it `is_strict`, and asks for more than the bare reserve. So a passing peak
    /// is still seen, and the verdict does not flicker. It blocks.
    pub fn measure(&self, disks: &[PathBuf], is_strict: bool) -> Headroom {
        let own = descriptors().into_iter().chain(disks.iter().flat_map(|path| disk(path)).flatten());
        let mut headroom = judge(own.chain(self.of_host()), is_strict);
        // This finds the limits that have no file, such as that on a user's processes.
        if headroom.shortage.is_none() && !can_start_threads(if is_strict { TRIAL_THREADS } else { 1 }) {
            headroom.shortage = Some(Shortage::new(Resource::Processes, "the agent cannot start a thread"));
        }
        headroom
    }

    fn number(&self, path: impl AsRef<Path>) -> Option<u64> {
        self.tree.read(path)?.parse().ok()
    }

    fn of_host(&self) -> impl Iterator<Item = Reading> {
        let pids = self.pid_cgroups.iter().filter_map(|dir| {
            let (limit, used) = (self.number(dir.join("pids.max"))?, self.number(dir.join("pids.current"))?);
            Some(Reading::of_count(Resource::Processes, &format!("/{}", dir.join("pids.max").display()), limit, used))
        });
        let memory = self.memory_cgroups.iter().filter_map(|dir| self.cgroup_memory(dir));
        [self.open_files(), self.threads(), self.memory()].into_iter().flatten().chain(pids).chain(memory)
    }

    fn open_files(&self) -> Option<Reading> {
        let counts: Vec<u64> = self.tree.read("proc/sys/fs/file-nr")?.split_whitespace().flat_map(str::parse).collect();
        let [used, _, limit] = counts[..] else { return None };
        Some(Reading::of_count(Resource::Descriptors, "fs.file-max", limit, used))
    }

    fn threads(&self) -> Option<Reading> {
        let load = self.tree.read("proc/loadavg")?;
        let used = load.split_once('/')?.1.split(' ').next()?.parse().ok()?;
        let limit_of = |name| Some((self.number(format!("proc/sys/kernel/{name}"))?, name));
        let (limit, name) = ["pid_max", "threads-max"].into_iter().filter_map(limit_of).min()?;
        Some(Reading::of_count(Resource::Processes, &format!("kernel.{name}"), limit, used))
    }

    fn memory(&self) -> Option<Reading> {
        let bytes =
            |name| self.tree.entry("proc/meminfo", name)?.strip_suffix(" kB")?.parse::<u64>().ok()?.checked_mul(1024);
        Some(Reading::of_memory(
            "hardly any is available on the host".into(),
            bytes("MemTotal")?,
            bytes("MemAvailable")?,
        ))
    }

    /// The cache of files does not count, since the kernel gives it up.
    fn cgroup_memory(&self, dir: &Path) -> Option<Reading> {
        let versions =
            [("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")];
        versions.into_iter().find_map(|(limit_file, usage_file, prefix)| {
            let (limit, usage) = (self.number(dir.join(limit_file))?, self.number(dir.join(usage_file))?);
            let stat = (usage > limit / 2).then(|| self.tree.read(dir.join("memory.stat")))??;
            let entries = stat.lines().filter_map(|line| line.strip_prefix(prefix)?.split_once(' '));
            let cache = entries.filter(|(name, _)| ["active_file", "inactive_file", "slab_reclaimable"].contains(name));
            let used = cache.flat_map(|(_, bytes)| bytes.parse()).fold(usage, u64::saturating_sub);
            let name = format!("/{} is {limit}", dir.join(limit_file).display());
            Some(Reading::of_memory(name, limit, limit.saturating_sub(used)))
        })
    }
}

fn judge(readings: impl Iterator<Item = Reading>, is_strict: bool) -> Headroom {
    let mut headroom = Headroom::default();
    for Reading { resource, limit, free, reserve } in readings {
        headroom.is_tight |= free < reserve + AMPLE;
        if free < if is_strict { reserve + reserve / 2 } else { reserve } {
            headroom.shortage.get_or_insert_with(|| Shortage::new(resource, &limit));
        }
    }
    headroom
}

fn descriptors() -> Option<Reading> {
    const OPEN: &str = "/proc/self/fd";
    let (limit, _) = getrlimit(RLIMIT_NOFILE).ok()?;
    // Since Linux 6.2 the folder's size is their number.
    let used = match std::fs::read_dir(OPEN) {
        Ok(all) => {
            std::fs::metadata(OPEN).map(|it| it.len()).ok().filter(|it| *it > 0).unwrap_or_else(|| all.count() as u64)
        }
        Err(error) => (Resource::lacking_in(&error) == Some(Resource::Descriptors)).then_some(limit)?,
    };
    let reading = Reading::of_count(Resource::Descriptors, "the agent's limit on open files", limit, used);
    // The agent works on up to 16 files at a time.
    Some(Reading { reserve: reading.reserve.max(16), ..reading })
}

fn disk(path: &Path) -> Option<Vec<Reading>> {
    let stats = nix::sys::statvfs::statvfs(path).ok()?;
    let blocks = if nix::unistd::geteuid().is_root() { stats.blocks_free() } else { stats.blocks_available() };
    // A file system that does not count one of the two gives its total as 0.
    let kinds = [
        (stats.blocks(), Resource::Disk, blocks.saturating_mul(stats.fragment_size()), BYTES_RESERVED),
        (stats.files(), Resource::Inodes, stats.files_available(), INODES_RESERVED),
    ];
    let reading =
        |(_, resource, free, reserve)| Reading { resource, limit: format!("in {}", path.display()), free, reserve };
    Some(kinds.into_iter().filter(|(total, ..)| *total > 0).map(reading).collect())
}

/// Whether so many more can exist at once.
fn can_start_threads(count: usize) -> bool {
    let gate = parking_lot::RwLock::new(());
    std::thread::scope(|scope| {
        let _closed = gate.write();
        let start = || std::thread::Builder::new().stack_size(128 << 10).spawn_scoped(scope, || drop(gate.read()));
        (0..count).all(|_| start().is_ok())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shortage_on(files: &[(&str, &str)], is_strict: bool) -> Option<String> {
        let root = tempfile::tempdir().unwrap();
        let cgroups =
            [("proc/self/cgroup", "0::/slice/agent"), ("proc/self/mountinfo", "1 0 0:1 / /cg rw - cgroup2 cgroup2 rw")];
        for (path, content) in cgroups.iter().chain(files) {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, content)).unwrap();
        }
        let gauge = Gauge::new(Tree(root.path().into()), Some("/tasks".as_ref()));
        judge(gauge.of_host(), is_strict).shortage.map(|shortage| shortage.message)
    }

    #[test]
    fn each_limit_that_binds_the_agent_or_its_tasks_is_named() {
        let memory =
            |stat| vec![("cg/memory.max", "1000000"), ("cg/memory.current", "999000"), ("cg/memory.stat", stat)];
        let cases = [
            (vec![("cg/slice/pids.max", "100"), ("cg/slice/pids.current", "95")], Some("/cg/slice/pids.max is 100")),
            (vec![("cg/tasks/pids.max", "100"), ("cg/tasks/pids.current", "200")], Some("/cg/tasks/pids.max is 100")),
            (vec![("cg/slice/pids.max", "max"), ("cg/slice/pids.current", "95")], None),
            (vec![("proc/loadavg", "1 1 1 2/32700 9"), ("proc/sys/kernel/pid_max", "32768")], Some("kernel.pid_max")),
            (vec![("proc/sys/fs/file-nr", "9990\t0\t10000")], Some("fs.file-max is 10000")),
            (vec![("proc/meminfo", "MemTotal: 8000000 kB\nMemAvailable: 9000 kB")], Some("out of memory")),
            (vec![("proc/meminfo", "MemTotal: 8000000 kB\nMemAvailable: 900000 kB")], None),
            (memory("anon 990000\ninactive_file 9000"), Some("/cg/memory.max is 1000000")),
            (memory("anon 9000\ninactive_file 990000"), None),
            (vec![("proc/loadavg", "/"), ("proc/sys/fs/file-nr", "many"), ("proc/meminfo", "MemTotal: -1 kB")], None),
        ];
        for (files, expected) in cases {
            let found = shortage_on(&files, false);
            assert_eq!(
                found.as_ref().map(|it| it.contains(expected.unwrap_or("?"))),
                expected.map(|_| true),
                "{found:?}"
            );
        }
    }

    #[test]
    fn a_shortage_ends_later_than_it_begins() {
        let files = [("cg/pids.max", "800"), ("cg/pids.current", "680")];
        assert_eq!([false, true].map(|is_strict| shortage_on(&files, is_strict).is_some()), [false, true]);
    }
}
