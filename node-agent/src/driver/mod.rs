//! The contract between an allocation's runner and the ways of running a task.

mod docker;
mod enter;
pub(crate) mod layers;
mod process;
pub(crate) mod shell;
mod spawner;
pub(crate) mod strays;
pub(crate) mod throttling;
pub(crate) mod usage;

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use drover_client::Frame;
use drover_schemas::protocol::{ExecOptions, Usage};
use drover_schemas::{Duration, IndexSet, Signal, Task, Time};
use futures::stream::BoxStream;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};

pub use self::docker::Permissions;
pub(crate) use self::docker::{Docker, label as container_label};
pub(crate) use self::process::Processes;
pub(crate) use self::spawner::Spawner;
use crate::lifecycle::Resource;
use crate::network::Joined;
use crate::supervisor::protocol::RunFiles;

/// Names one run of one task, for as long as the node keeps the allocation.
#[derive(Clone, Debug)]
pub(crate) struct RunId {
    /// The allocation's uid.
    pub allocation: String,
    pub task: String,
    pub number: u32,
    /// The folder of the allocation's runs and logs.
    pub dir: PathBuf,
}

impl RunId {
    pub fn files(&self) -> RunFiles {
        RunFiles::new(&self.dir, &self.task, self.number)
    }
}

/// All that launching a run takes, with every variable replaced.
#[derive(Clone)]
pub(crate) struct RunSpec {
    pub task: Task,
    /// The task's entrypoint, command and arguments, for a driver that puts an image's entrypoint before them.
    pub command_line: Vec<shell::Expanded>,
    pub env: BTreeMap<String, String>,
    /// The task's own folder on the host. The allocation's shared one is beside it.
    pub work_dir: PathBuf,
    /// Each of the group's ports that leads into the task: its address if it has its own, its number on the node, and inside.
    pub port_map: Vec<(Option<IpAddr>, u16, u16)>,
    pub binds: Vec<Bind>,
    pub network: Option<Joined>,
    /// Those to which it is held, if it is.
    pub cpus: Option<IndexSet>,
    /// Those that it has been granted.
    pub devices: Vec<PathBuf>,
    pub is_like_nomad: bool,
}

/// A path of the host that the agent gives to an isolated task.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Bind {
    pub source: PathBuf,
    pub target: PathBuf,
    pub read_only: bool,
    /// What the task mounts within it appears on the host.
    pub is_shared: bool,
}

/// The client's side of an exec session.
pub(crate) struct Terminal {
    pub options: ExecOptions,
    /// Ends when the client leaves.
    pub input: BoxStream<'static, Frame>,
    pub output: mpsc::Sender<Frame>,
}

pub(crate) type Report<'a> = &'a (dyn Fn(Progress) + Send + Sync);

#[async_trait::async_trait]
pub(crate) trait Driver: Send + Sync {
    /// Sees one run to its end, and returns once none of its processes is left.
    ///
    /// It may be called again for the same run after a crash, and never launches it twice: it adopts a run that is
    /// going, and returns the outcome of one that has ended. Without `spec` it launches nothing. Dropping the future
    /// leaves the run alone.
    async fn run(
        &self,
        id: RunId,
        spec: Option<RunSpec>,
        orders: watch::Receiver<Order>,
        report: Report<'_>,
    ) -> Outcome;

    /// Says why tasks cannot be run at present, if they cannot.
    async fn probe(&self) -> Result<(), String>;

    /// Runs a command beside a run that is going, with the same surroundings and rights. Returns its exit code.
    async fn exec(&self, id: RunId, spec: RunSpec, terminal: Terminal) -> Result<i32, String>;

    async fn usage(&self, id: RunId) -> Result<Usage, String>;

    /// To the main process of a run that is going.
    async fn signal(&self, id: RunId, signal: Signal) -> Result<(), String>;

    /// Holds a run that is going to these CPUs.
    async fn confine(&self, id: RunId, cpus: &IndexSet) -> Result<(), String>;
}

/// Every driver is there, offered or not, since runs that an earlier agent launched must be adopted.
pub(crate) struct Drivers {
    pub raw_exec: Arc<Processes>,
    pub exec: Arc<Processes>,
    pub docker: Arc<Docker>,
    pub offered: Vec<drover_schemas::Driver>,
    /// On a simulated node it takes the place of all the others.
    pub stand_in: Option<Arc<dyn Driver>>,
}

impl Drivers {
    pub fn new(raw_exec: Processes, mut docker: Docker, offered: Vec<drover_schemas::Driver>) -> Self {
        docker.is_offered = offered.contains(&drover_schemas::Driver::Docker);
        let exec = Arc::new(Processes { isolated: true, ..raw_exec.clone() });
        Self { raw_exec: Arc::new(raw_exec), exec, docker: Arc::new(docker), offered, stand_in: None }
    }

    pub fn get(&self, name: drover_schemas::Driver) -> Arc<dyn Driver> {
        match name {
            _ if let Some(stand_in) = &self.stand_in => stand_in.clone(),
            drover_schemas::Driver::RawExec => self.raw_exec.clone(),
            drover_schemas::Driver::Exec | drover_schemas::Driver::Java | drover_schemas::Driver::Qemu => {
                self.exec.clone()
            }
            drover_schemas::Driver::Docker => self.docker.clone(),
        }
    }
}

/// For a question about a run that is not going.
pub(crate) const NOT_RUNNING: &str = "the task is not running";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Run,
    /// Signal it, and kill what is left after the grace. A repeated order can only shorten the grace.
    Stop {
        /// Without one, it is that of the task's image, or else SIGTERM.
        signal: Option<Signal>,
        grace: Duration,
    },
}

impl Order {
    pub const KILL: Self = Self::Stop { signal: Some(Signal::Sigkill), grace: Duration::ZERO };

    pub fn stop(task: &Task) -> Self {
        Self::Stop { signal: task.kill_signal, grace: task.kill_timeout() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Progress {
    Step(SetupStep),
    Started {
        pid: u32,
        at: Time,
    },
    /// Becomes an event of the task.
    Notice {
        kind: String,
        message: String,
    },
    /// For what percentage of the time its CPU limit holds it back, or `None` if it does not. It is repeated.
    Throttled(Option<u8>),
}

impl Progress {
    pub(crate) fn notice(kind: &str, message: impl Into<String>) -> Self {
        Self::Notice { kind: kind.into(), message: message.into() }
    }
}

/// What a run that has not started yet is waiting for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SetupStep {
    pub reason: String,
    pub message: String,
}

impl SetupStep {
    pub fn new(reason: &str, message: impl Into<String>) -> Self {
        Self { reason: reason.into(), message: message.into() }
    }

    pub fn launching() -> Self {
        Self::new("Launching", "launching its process")
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    Exited(Exit),
    /// None of the task's own code ran.
    NotStarted(String),
    /// As `NotStarted`, because the node has run out of this.
    Starved(Resource, String),
    /// It may have run, and may even have succeeded.
    Unknown(String),
}

impl Outcome {
    pub fn cancelled() -> Self {
        Self::NotStarted("stopped before it started".into())
    }

    /// For an error that has kept the agent or a supervisor from doing `what`, on the way to a launch.
    pub(crate) fn cannot(what: &str, error: &std::io::Error) -> Self {
        let cause = format!("cannot {what}: {error}");
        match Resource::lacking_in(error) {
            Some(resource) => Self::Starved(resource, cause),
            None => Self::NotStarted(cause),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Exit {
    pub status: ExitStatus,
    /// It had been signalled to stop, by the agent or from outside, so even exit code 0 does not mean that its work is done.
    pub stopped: bool,
    pub at: Time,
    /// The kernel has killed one of its processes for want of memory.
    #[serde(default)]
    pub out_of_memory: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ExitStatus {
    Code(i32),
    Signal(i32),
}

impl Exit {
    pub fn code(&self) -> i32 {
        Self::code_of(self.status)
    }

    /// As a shell would report it.
    pub fn code_of(status: ExitStatus) -> i32 {
        match status {
            ExitStatus::Code(code) => code,
            ExitStatus::Signal(signal) => signal.saturating_add(128),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(Exit { status: ExitStatus::Code(code), .. }) => write!(out, "exited with code {code}"),
            Self::Exited(Exit { status: ExitStatus::Signal(number), .. }) => {
                match nix::sys::signal::Signal::try_from(*number) {
                    Ok(signal) => write!(out, "ended by {signal}"),
                    Err(_) => write!(out, "ended by signal {number}"),
                }
            }
            Self::NotStarted(cause) | Self::Starved(_, cause) => out.write_str(cause),
            Self::Unknown(cause) => write!(out, "its outcome is unknown: {cause}"),
        }
    }
}
