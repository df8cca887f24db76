//! The command line.

mod care;
mod cluster;
mod daemons;
mod examples;
mod insight;
mod parse;
mod settings;
mod steering;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use drover_schemas::{Duration, names};

pub(crate) use self::care::*;
pub(crate) use self::cluster::*;
pub(crate) use self::daemons::*;
pub(crate) use self::insight::*;
pub(crate) use self::parse::{command, parse};
pub(crate) use self::steering::*;
use crate::connect::Target;

/// Runs services and batch jobs on a fleet of Linux machines.
#[derive(Parser)]
#[command(name = "drover", version)]
pub(crate) struct Cli {
    #[command(flatten)]
    pub target: Target,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run a server and an agent in one process. Ctrl-C stops its tasks too
    Dev(Box<DevArgs>),
    /// Run the API server and the controllers
    Server(Box<ServerArgs>),
    /// Run a node's agent. Its tasks keep running when it exits
    Agent(Box<AgentArgs>),
    /// Run a cluster of several nodes on this machine, and make its members fail
    Cluster(ClusterArgs),
    /// Write a commented manifest to start from. It overwrites nothing
    Init(InitArgs),
    /// Create or update the objects in manifests
    Apply(ApplyArgs),
    /// Show what applying manifests would do, and change nothing
    Plan(PlanArgs),
    /// Check manifests, without a server
    Validate(Input),
    /// Print Nomad job files as manifests, without a server
    Convert(Input),
    /// List objects
    Get(GetArgs),
    /// Show objects in detail, with what belongs to them
    Describe(Selection),
    /// Say what holds a job, an allocation or a node back, and what to do
    Why(WhyArgs),
    /// Show the CPU and memory that nodes and jobs use
    Top(TopArgs),
    /// Open the web UI, signed in
    Ui(crate::ui::UiArgs),
    /// Print the output of a job's tasks
    Logs(LogsArgs),
    /// Run a command beside a running task
    Exec(ExecArgs),
    /// Replace a service's allocations, run a batch job again, or restart one allocation's tasks in place
    Restart(SubjectArgs),
    /// Print what is in an agent's data folder, damaged or not
    AgentState {
        /// The agent's data folder
        #[arg(value_name = "DIR")]
        data_dir: PathBuf,
    },
    /// Change how many copies of a group run
    #[command(override_usage = "drover scale [OPTIONS] <JOB> [GROUP] <COUNT>")]
    Scale(ScaleArgs),
    /// Stop a job until it is applied again, or have one allocation replaced
    Stop(SubjectArgs),
    /// Follow, steer or undo the rollout of a job's version
    #[command(subcommand)]
    Rollout(RolloutCommand),
    /// Cordon, drain, label or reset nodes
    #[command(subcommand)]
    Node(NodeCommand),
    /// Take a volume from a lost node, accept an empty one, or delete one with its data
    #[command(subcommand)]
    Volume(VolumeCommand),
    /// Launch a parameterized job
    Dispatch(DispatchArgs),
    /// Delete objects, and wait until they and their processes are gone
    Delete(DeleteArgs),
    /// Create, list or revoke tokens
    #[command(subcommand)]
    Token(TokenCommand),
    /// Back the cluster up, or restore it
    #[command(subcommand)]
    Snapshot(SnapshotCommand),
    /// On a running server's host, replace one of the cluster's own secrets
    Rotate(RotateArgs),
    /// Write a bundle of what a server or an agent is waiting for and has logged
    Debug(DebugArgs),
    /// Show or change how much a running server or agent logs
    LogLevel(LogLevelArgs),
    /// Print a script that completes commands and flags in a shell
    Completion {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write a man page for each command
    Man {
        /// The folder for them, which is made if it is missing
        dir: PathBuf,
    },
}

#[derive(Args)]
pub(crate) struct InitArgs {
    /// The job's name
    #[arg(default_value = "hello", value_parser = checked(names::short_name))]
    pub name: String,
    /// Where to write it, or - for standard output [default: NAME.yaml]
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct ExecArgs {
    /// A job, for its first running allocation, or alloc/NAME
    #[arg(value_name = "JOB")]
    pub subject: String,
    /// The task [default: the first main task]
    #[arg(long)]
    pub task: Option<String>,
    /// Only an allocation of this group
    #[arg(long)]
    pub group: Option<String>,
    /// Give it a terminal, as is the default when there is one here
    #[arg(short, long)]
    pub tty: bool,
    /// Give it no terminal
    #[arg(short = 'T', long, conflicts_with = "tty")]
    pub no_tty: bool,
    /// Standard input is always passed on. This is for fingers that know kubectl
    #[arg(short, hide = true)]
    interactive: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<String>,
}

#[derive(Args)]
pub(crate) struct Input {
    /// A manifest in YAML or JSON, a Nomad job file, a folder of them, or - for standard input
    #[arg(short = 'f', long = "filename", value_name = "FILE|DIR|-", required = true)]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    pub job_files: JobFileArgs,
}

#[derive(Args)]
pub(crate) struct JobFileArgs {
    /// A variable of Nomad job files. NOMAD_VAR_NAME in the environment sets one too
    #[arg(long = "var", value_name = "NAME=VALUE", value_parser = variable)]
    pub variables: Vec<(String, String)>,
    /// A file of such variables, in HCL or JSON
    #[arg(long = "var-file", value_name = "FILE")]
    pub variable_files: Vec<PathBuf>,
    /// How many MHz of a Nomad job file are one core
    #[arg(long, value_name = "MHZ", default_value_t = drover_jobspec::Options::USUAL_MHZ_PER_CORE)]
    pub mhz_per_core: std::num::NonZeroU32,
}

fn variable(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("give it as NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

#[derive(Args)]
pub(crate) struct Waiting {
    /// Follow the job until it is ready, complete or stopped, and fail if it cannot get there. `apply` also follows
    /// Secrets and ConfigMaps to their tasks. The exit status is 5 if healthy canaries await promotion
    #[arg(long)]
    pub wait: bool,
    /// Give up waiting after this long
    #[arg(long, value_name = "DURATION", requires = "wait")]
    pub timeout: Option<Duration>,
}

#[derive(Args)]
pub(crate) struct ApplyArgs {
    #[command(flatten)]
    pub input: Input,
    #[command(flatten)]
    pub waiting: Waiting,
}

#[derive(Args)]
pub(crate) struct Selection {
    /// KIND [NAME...], or KIND/NAME...
    #[arg(value_name = "KIND [NAME]")]
    pub words: Vec<String>,
    /// Only objects with these labels, such as a=b,c!=d
    #[arg(short = 'l', long, value_name = "LABELS")]
    pub selector: Option<String>,
    /// Only objects with these fields, such as status.phase=Running
    #[arg(long, value_name = "FIELDS")]
    pub field_selector: Option<String>,
    /// Look in every namespace
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Output {
    Json,
    Yaml,
    Wide,
    Name,
}

#[derive(Args)]
pub(crate) struct GetArgs {
    #[command(flatten)]
    pub selection: Selection,
    /// How to print them [default: a table]
    #[arg(short, long, value_name = "FORMAT")]
    pub output: Option<Output>,
    /// Go on to print each change
    #[arg(short, long)]
    pub watch: bool,
}

#[derive(Args)]
pub(crate) struct LogsArgs {
    /// A job, for the latest allocation of each of its slots, or alloc/NAME
    #[arg(value_name = "JOB")]
    pub subject: String,
    /// Only this task
    #[arg(long)]
    pub task: Option<String>,
    /// Only this group
    #[arg(long)]
    pub group: Option<String>,
    /// Go on printing until the job or allocation has ended
    #[arg(short, long)]
    pub follow: bool,
    /// Start this many lines before the end
    #[arg(long, value_name = "LINES")]
    pub tail: Option<u64>,
    /// Only the lines of this last span, such as 10m, or from this time on, such as 2026-01-31T12:00:00Z
    #[arg(long, value_name = "DURATION|TIME")]
    pub since: Option<crate::logs::Since>,
    /// Put its time before each line
    #[arg(long)]
    pub timestamps: bool,
    /// The run before the task's last restart, or else the slot's allocation before this one
    #[arg(short, long, conflicts_with = "follow")]
    pub previous: bool,
    /// List the allocations that have logs, collected ones too
    #[arg(long, conflicts_with_all = ["follow", "tail", "since", "timestamps", "previous", "stdout", "stderr"])]
    pub list: bool,
    /// Only standard output
    #[arg(long, conflicts_with = "stderr")]
    pub stdout: bool,
    /// Only standard error
    #[arg(long)]
    pub stderr: bool,
}

#[derive(Args)]
pub(crate) struct ScaleArgs {
    /// The job
    pub job: String,
    /// The new count, after the group's name if the job has several
    #[arg(value_name = "COUNT", num_args = 1..=2, required = true, allow_negative_numbers = true)]
    pub group_and_count: Vec<String>,
    #[command(flatten)]
    pub waiting: Waiting,
}

#[derive(Args)]
pub(crate) struct SubjectArgs {
    /// A job, or alloc/NAME
    #[arg(value_name = "JOB")]
    pub subject: String,
    #[command(flatten)]
    pub waiting: Waiting,
}

#[derive(Args)]
pub(crate) struct DeleteArgs {
    #[command(flatten)]
    pub selection: Selection,
    /// Delete the objects that these manifests name
    #[arg(short = 'f', long = "filename", value_name = "FILE|DIR|-", conflicts_with_all = ["words", "selector", "field_selector"])]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    pub job_files: JobFileArgs,
    /// Return once the deletion is stored
    #[arg(long)]
    pub no_wait: bool,
    /// Give up waiting after this long
    #[arg(long, value_name = "DURATION", conflicts_with = "no_wait")]
    pub timeout: Option<Duration>,
}

pub(crate) fn checked(rule: names::NameRule) -> impl Fn(&str) -> Result<String, String> + Clone {
    move |text| rule(text).map(|()| text.to_owned())
}

pub(crate) fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    names::label_key(key).and_then(|()| names::label_value(value))?;
    if key.starts_with(names::FACT_PREFIX) {
        return Err(format!("labels under {} are the agent's own facts", names::FACT_PREFIX));
    }
    Ok((key.to_owned(), value.to_owned()))
}
