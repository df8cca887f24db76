//! What agents and supervisors say to each other, one JSON value a line, and the files of a run.
//!
//! A supervisor keeps running its old binary after an upgrade. So these are formats: add to them and change nothing.
//! Either side ignores a line that it does not understand. `Launch` and `Attach` always stay within one release.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use drover_schemas::{Duration, IndexSet, LogPolicy, Signal};
use procfs::process::Process;
use serde::{Deserialize, Serialize};

use crate::cgroups::Cgroup;
use crate::driver::{Bind, Outcome, Progress};
use crate::network::Joined;

/// In every task's environment, so that its processes can be found if its supervisor is killed.
pub(crate) const MARKER_VARIABLE: &str = "DROVER_TASK_ID";
/// In every task's environment, so that its processes can be found if its agent loses all files.
pub(crate) const NODE_VARIABLE: &str = "DROVER_NODE_ID";
/// In every supervisor's environment: the data folder of its agent.
pub(crate) const OWNER_VARIABLE: &str = "DROVER_AGENT_DIR";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Command {
    /// The first line of the first connection. A supervisor that does not get it ends without a trace.
    Launch(Box<Launch>),
    /// In place of `Launch`: the process only writes the log of a container.
    Attach(Box<crate::logs::attach::Attach>),
    Stop {
        signal: Signal,
        grace: Duration,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Launch {
    pub files: RunFiles,
    pub boot: String,
    pub command: String,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub work_dir: PathBuf,
    /// In place of `work_dir`, or within it.
    pub start_in: Option<PathBuf>,
    /// For `command`, in `local` and then in `work_dir`, before `PATH`.
    pub looks_in_own_folders: bool,
    pub network: Option<Joined>,
    pub cpus: Option<IndexSet>,
    /// It is given the groups that these belong to.
    pub devices: Vec<PathBuf>,
    /// Written to its standard input, which is then a socket, in place of a signal to stop.
    pub farewell: Option<String>,
    /// A name, a uid, or `uid:gid`.
    pub user: Option<String>,
    pub logs: LogPolicy,
    pub cgroup: Option<Cgroup>,
    pub isolation: Option<Isolation>,
    /// For what the task leaves running when it exits.
    pub kill_signal: Signal,
    pub kill_timeout: Duration,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Isolation {
    pub hidden: Vec<PathBuf>,
    pub binds: Vec<Bind>,
}

/// A command to run beside a task. `launch` is the task's, with that command in it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Entry {
    pub launch: Launch,
    pub task: ProcessId,
    pub tty: bool,
}

/// A new connection is first told how far the run has got.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Message {
    Progress(Progress),
    /// None of the run's processes is left.
    Ended(Outcome),
}

pub(crate) fn line(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).unwrap_or_default();
    line.push(b'\n');
    line
}

/// The content of a run's `launched` file: its main process, which writes it before it runs any of the task's code.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ProcessId {
    pub boot: String,
    pub pid: i32,
    /// In clock ticks after the boot.
    pub start_time: u64,
    #[serde(default)]
    pub cgroup: Option<Cgroup>,
}

impl ProcessId {
    /// `None` if it has ended, even if another process has its pid now.
    pub fn find(&self) -> Option<Process> {
        Process::new(self.pid).ok().filter(|process| process.stat().is_ok_and(|stat| stat.starttime == self.start_time))
    }
}

/// The content of a run's `ended` file.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct End {
    pub started: Option<Progress>,
    pub outcome: Outcome,
}

/// `TASK.NUMBER.sock`, `.launched`, `.stopping`, `.copied` and `.ended`, in the folder of an allocation's runs.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RunFiles {
    pub dir: PathBuf,
    pub task: String,
    pub number: u32,
}

impl RunFiles {
    const SUFFIXES: [&str; 5] = ["sock", "launched", "stopping", "copied", "ended"];

    pub fn new(dir: &Path, task: &str, number: u32) -> Self {
        Self { dir: dir.into(), task: task.into(), number }
    }

    /// The latest run of each task that has files in `dir`.
    pub fn latest_in(dir: &Path) -> io::Result<BTreeMap<String, u32>> {
        let mut latest = BTreeMap::new();
        for entry in std::fs::read_dir(dir)? {
            if let [task, number, suffix] = entry?.file_name().to_string_lossy().split('.').collect::<Vec<_>>()[..]
                && let (true, Ok(number)) = (Self::SUFFIXES.contains(&suffix), number.parse::<u32>())
            {
                let known: &mut u32 = latest.entry(task.to_owned()).or_default();
                *known = number.max(*known);
            }
        }
        Ok(latest)
    }

    pub fn socket(&self) -> PathBuf {
        self.path("sock")
    }

    pub fn launched(&self) -> PathBuf {
        self.path("launched")
    }

    /// It blocks.
    pub fn main_process(&self) -> Option<ProcessId> {
        crate::state::file::read(&self.launched()).ok().flatten()
    }

    /// For a container, which cannot remember that it was told to stop.
    pub fn stopping(&self) -> PathBuf {
        self.path("stopping")
    }

    /// For a container: how far the process that is attached to it has copied its output.
    pub fn copied(&self) -> PathBuf {
        self.path("copied")
    }

    pub fn ended(&self) -> PathBuf {
        self.path("ended")
    }

    /// A socket's path can have only 107 bytes, so it is reached through a descriptor of its folder.
    pub fn with_short_socket_path<T>(&self, work: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        let dir = File::open(&self.dir)?;
        work(&Self { dir: format!("/proc/self/fd/{}", dir.as_raw_fd()).into(), ..self.clone() }.socket())
    }

    /// The agent has recorded this run, and with it the end of the one before.
    pub fn remove_earlier(&self) {
        if self.number > 1 {
            let earlier = Self { number: self.number - 1, ..self.clone() };
            Self::SUFFIXES.iter().for_each(|suffix| drop(std::fs::remove_file(earlier.path(suffix))));
        }
    }

    fn path(&self, suffix: &str) -> PathBuf {
        self.dir.join(format!("{}.{}.{suffix}", self.task, self.number))
    }
}
