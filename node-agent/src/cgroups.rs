//! The cgroups of tasks, on v1 and v2. They are made only beneath the agent's own, or beneath a parent that it is given.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use drover_schemas::Task;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

pub(crate) const CONTROLLERS: [&str; 3] = ["pids", "memory", "cpu"];
/// On v2 a cgroup cannot have both processes and limited children, so the agent moves into this child of its own.
pub(crate) const AGENT_LEAF: &str = "drover-agent";

/// Where the agent may make cgroups.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Cgroups {
    /// One parent for each of `CONTROLLERS`.
    V1([PathBuf; 3]),
    V2(PathBuf),
}

/// One task's cgroup.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Cgroup {
    /// The file by which a process joins, in each of its folders.
    doors: Vec<PathBuf>,
    #[serde(default)]
    limits: Vec<(PathBuf, String)>,
    /// Has a line `oom_kill COUNT`.
    #[serde(default)]
    events: Option<PathBuf>,
}

fn write(path: &Path, value: &str) -> io::Result<()> {
    let written = std::fs::File::options()
        .write(true)
        .open(path)
        .and_then(|mut file| io::Write::write_all(&mut file, value.as_bytes()));
    written.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

fn make(dir: &Path) -> io::Result<()> {
    std::fs::create_dir_all(dir).map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", dir.display())))
}

/// A kernel that does not account for swap has no such file.
fn is_missing_swap_limit(file: &Path) -> bool {
    (file.ends_with("memory.memsw.limit_in_bytes") || file.ends_with("memory.swap.max")) && !file.exists()
}

fn members(dir: &Path) -> Vec<i32> {
    let listed = std::fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
    // A process outside our PID namespace is listed as 0, which to the kernel means ourselves.
    listed.lines().flat_map(str::parse).filter(|pid| *pid > 0).collect()
}

impl Cgroups {
    pub fn version(&self) -> &'static str {
        if matches!(self, Self::V1(_)) { "v1" } else { "v2" }
    }

    /// Makes the parents ready, and proves them with a trial. `is_own` allows moving the agent out of the way.
    pub fn claim(self, is_own: bool) -> io::Result<Self> {
        if let Self::V2(parent) = &self {
            make(parent)?;
            let enable = || write(&parent.join("cgroup.subtree_control"), "+pids +memory +cpu");
            match enable() {
                Err(error) if is_own && error.kind() == io::ErrorKind::ResourceBusy => {
                    let members = std::fs::read_to_string(parent.join("cgroup.procs"))?;
                    if members.trim() != std::process::id().to_string() {
                        return Err(io::Error::other(format!(
                            "{} has other processes; give --cgroup-parent",
                            parent.display()
                        )));
                    }
                    make(&parent.join(AGENT_LEAF))?;
                    write(&parent.join(AGENT_LEAF).join("cgroup.procs"), "0").and_then(|()| enable())?;
                }
                other => other?,
            }
        }
        let trial = self.limiting(&format!("drover-trial-{}", std::process::id()), &Task::default());
        let outcome = trial.create();
        trial.dirs().for_each(|dir| drop(std::fs::remove_dir(dir)));
        outcome.map(|()| self)
    }

    /// Only knows which processes are the task's.
    pub fn tracking(&self, name: &str) -> Cgroup {
        Cgroup { doors: self.doors(name).into_iter().take(1).collect(), limits: Vec::new(), events: None }
    }

    pub fn limiting(&self, name: &str, task: &Task) -> Cgroup {
        let (bytes, shares, pids) =
            (task.memory_limit().0.to_string(), task.reserved().cpu.shares(), task.config.pids_limit());
        let quota = |unlimited: &str| task.cpu_limit().map_or(unlimited.into(), |cpu| cpu.quota().to_string());
        let (limits, events) = match self {
            Self::V1([of_pids, memory, cpu]) => (
                vec![
                    (of_pids, "pids.max", pids.to_string()),
                    (memory, "memory.limit_in_bytes", bytes.clone()),
                    (memory, "memory.memsw.limit_in_bytes", bytes),
                    (cpu, "cpu.shares", shares.to_string()),
                    (cpu, "cpu.cfs_quota_us", quota("-1")),
                ],
                memory.join(name).join("memory.oom_control"),
            ),
            Self::V2(parent) => (
                vec![
                    (parent, "pids.max", pids.to_string()),
                    (parent, "memory.max", bytes),
                    (parent, "memory.swap.max", "0".into()),
                    (parent, "cpu.weight", (shares * 100 / 1024).clamp(1, 10_000).to_string()),
                    (parent, "cpu.max", format!("{} {}", quota("max"), drover_schemas::Cpu::PERIOD)),
                ],
                parent.join(name).join("memory.events"),
            ),
        };
        let limits = limits.into_iter().map(|(parent, file, value)| (parent.join(name).join(file), value)).collect();
        Cgroup { doors: self.doors(name), limits, events: Some(events) }
    }

    // On v1, moving one thread spares the kernel a global lock that takes milliseconds. Whoever joins has only one.
    fn doors(&self, name: &str) -> Vec<PathBuf> {
        match self {
            Self::V1(parents) => parents.iter().map(|parent| parent.join(name).join("tasks")).collect(),
            Self::V2(parent) => vec![parent.join(name).join("cgroup.procs")],
        }
    }
}

impl Cgroup {
    fn dirs(&self) -> impl Iterator<Item = &Path> {
        self.doors.iter().filter_map(|door| door.parent())
    }

    pub fn members(&self) -> Vec<i32> {
        self.dirs().next().map(members).unwrap_or_default()
    }

    pub fn has_limits(&self) -> bool {
        !self.limits.is_empty()
    }

    pub fn create(&self) -> io::Result<()> {
        self.dirs().try_for_each(make)?;
        let mut limits = self.limits.iter().filter(|(file, _)| !is_missing_swap_limit(file));
        limits.try_for_each(|(file, value)| write(file, value))
    }

    /// Whether the host has swap that its kernel cannot keep from this cgroup, which must exist.
    pub fn can_swap(&self) -> bool {
        self.limits.iter().any(|(file, _)| is_missing_swap_limit(file))
            && std::fs::read_to_string("/proc/swaps").is_ok_and(|table| table.lines().count() > 1)
    }

    /// The file that sets its hard limit on CPU, if it has one.
    pub fn cpu_quota(&self) -> Option<&Path> {
        let is_quota = |file: &Path| file.ends_with("cpu.cfs_quota_us") || file.ends_with("cpu.max");
        let (file, value) = self.limits.iter().find(|(file, _)| is_quota(file))?;
        value.starts_with(|first: char| first.is_ascii_digit()).then_some(file.as_path())
    }

    /// In how many of the kernel's periods its hard limit has held it back.
    pub fn throttled_periods(&self) -> Option<u64> {
        let counts = std::fs::read_to_string(self.cpu_quota()?.with_file_name("cpu.stat")).ok()?;
        counts.lines().find_map(|line| line.strip_prefix("nr_throttled ")?.parse().ok())
    }

    /// Moves the calling process in.
    pub fn join(&self) -> io::Result<()> {
        self.doors.iter().try_for_each(|door| write(door, "0"))
    }

    pub fn ran_out_of_memory(&self) -> bool {
        let events = self.events.iter().flat_map(std::fs::read_to_string).collect::<String>();
        events.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0"))
    }

    /// Kills what is left in it and removes it. It gives up on a process that is stuck in the kernel.
    pub fn destroy(&self) {
        for dir in self.dirs() {
            for _ in 0..200 {
                if !std::fs::remove_dir(dir).is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy) {
                    break;
                }
                members(dir).into_iter().for_each(|pid| _ = kill(Pid::from_raw(pid), Signal::SIGKILL));
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    }
}
