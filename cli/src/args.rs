//! The command line.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use drover_client::ServerUrl;
use drover_schemas::{Cpu, Driver, Duration, Memory, names};

use crate::connect::Target;

/// Runs services and batch jobs on a fleet of Linux machines.
#[derive(Parser)]
#[command(name = "drover", version, after_help = "To begin: drover dev -f manifests/web.yaml")]
pub(crate) struct Cli {
    #[command(flatten)]
    pub target: Target,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run a server and an agent in one process. Ctrl-C stops its tasks too
    Dev(DevArgs),
    /// Run the API server and the controllers
    Server(ServerArgs),
    /// Run a node's agent. Its tasks keep running when it exits
    Agent(AgentArgs),
    /// Create or update the objects in manifests
    #[command(after_help = "Examples:\n  drover apply -f web.yaml --wait\n  drover apply -f jobs/")]
    Apply(ApplyArgs),
    /// Check manifests, without a server
    Validate(Input),
    /// List objects
    #[command(
        after_help = "Examples:\n  drover get jobs\n  drover get allocs -l drover.dev/job=web -w\n  drover get job web -o yaml"
    )]
    Get(GetArgs),
    /// Show objects in detail, with what belongs to them
    #[command(after_help = "Examples:\n  drover describe job web\n  drover describe alloc/web-api-0-1f3a9c2e")]
    Describe(Selection),
    /// Print the output of a job's tasks
    #[command(after_help = "Examples:\n  drover logs web -f\n  drover logs alloc/web-api-0-1f3a9c2e --tail 20")]
    Logs(LogsArgs),
    /// Run a command beside a running task
    #[command(
        after_help = "Examples:\n  drover exec web -- sh\n  drover exec alloc/web-api-0-1f3a9c2e --task proxy -- cat local/proxy.conf"
    )]
    Exec(ExecArgs),
    /// Replace a service's allocations, run a batch job again, or restart one allocation's tasks in place
    Restart(SubjectArgs),
    /// Print what is in an agent's data folder, damaged or not
    AgentState {
        #[arg(value_name = "DIR")]
        data_dir: PathBuf,
    },
    /// Change how many copies of a group run
    #[command(override_usage = "drover scale [OPTIONS] <JOB> [GROUP] <COUNT>")]
    Scale(ScaleArgs),
    /// Stop a job until it is applied again, or have one allocation replaced
    Stop(SubjectArgs),
    /// Delete objects, and wait until they and their processes are gone
    #[command(after_help = "Examples:\n  drover delete job web\n  drover delete -f web.yaml")]
    Delete(DeleteArgs),
}

#[derive(Args)]
pub(crate) struct StoreArgs {
    /// The address to listen on. Port 0 takes a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7646", value_parser = listen_address)]
    pub listen: SocketAddr,
    /// Keep the cluster in this etcd instead of the embedded store
    #[arg(long, value_name = "URLS", value_delimiter = ',')]
    pub etcd: Vec<String>,
    /// The cluster's key [default: cluster-key in the data folder]
    #[arg(long, value_name = "FILE")]
    pub key_file: Option<PathBuf>,
    /// How long a node may be silent before it is not ready
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = node_timeout)]
    pub node_timeout: Duration,
    /// How long finished allocations, and their logs, are kept
    #[arg(long, value_name = "DURATION", default_value = "1h")]
    pub gc_after: Duration,
}

#[derive(Args)]
pub(crate) struct NodeArgs {
    /// The node's name [default: the host's]
    #[arg(long, value_parser = checked(names::node_name))]
    pub name: Option<String>,
    /// A label for the node, set when it first joins
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
    pub labels: Vec<(String, String)>,
    /// The CPU to offer, such as 4 or 1500m [default: 95% of the host's]
    #[arg(long)]
    pub cpu: Option<Cpu>,
    /// The memory to offer, such as 8Gi [default: 95% of the host's]
    #[arg(long)]
    pub memory: Option<Memory>,
    /// The value of the label drover.dev/datacenter
    #[arg(long, default_value = "dc1", value_parser = checked(names::label_value))]
    pub datacenter: String,
    /// The node's address, or the interface that has it [default: that of the default route]
    #[arg(long, value_name = "ADDR|INTERFACE")]
    pub advertise: Option<String>,
    /// Make the tasks' cgroups beneath this one, such as /drover [default: beneath the agent's own]
    #[arg(long, value_name = "PATH", value_parser = cgroup_path)]
    pub cgroup_parent: Option<PathBuf>,
    /// Allow privileged containers, and capabilities beyond Docker's default set
    #[arg(long)]
    pub allow_privileged: bool,
    /// Allow containers to mount the host's paths and Docker's volumes
    #[arg(long)]
    pub allow_host_paths: bool,
    /// How long to keep the folders and logs of finished allocations, and unused images
    #[arg(long, value_name = "DURATION", default_value = "24h")]
    pub keep_for: Duration,
    /// How many finished allocations keep their folders and logs
    #[arg(long, value_name = "COUNT", default_value = "1000")]
    pub keep_allocs: usize,
    /// How many unused images to keep, of those that the agent has pulled
    #[arg(long, value_name = "COUNT", default_value = "20")]
    pub keep_images: usize,
    /// With less free disk, the node takes no new work and keeps less [default: 5% of the disk, up to 5Gi]
    #[arg(long, value_name = "AMOUNT")]
    pub min_free_disk: Option<Memory>,
    /// Read /proc and /sys below this folder, to rehearse an odd host
    #[arg(long, hide = true)]
    pub host_root: Option<PathBuf>,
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
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<String>,
}

#[derive(Args)]
pub(crate) struct DevArgs {
    /// Where to keep its data [default: ~/.local/state/drover/dev]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// A manifest, or a folder of them, to apply once it is up
    #[arg(short = 'f', long = "filename", value_name = "FILE")]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    pub store: StoreArgs,
    #[command(flatten)]
    pub node: NodeArgs,
}

#[derive(Args)]
pub(crate) struct ServerArgs {
    /// Where to keep its data. It writes kubeconfig and join-token there
    #[arg(long, value_name = "DIR")]
    pub data_dir: PathBuf,
    /// The URLs by which clients reach it, for its certificate and its kubeconfig
    #[arg(long, value_name = "URLS", value_delimiter = ',')]
    pub advertise: Vec<ServerUrl>,
    #[command(flatten)]
    pub store: StoreArgs,
}

#[derive(Args)]
pub(crate) struct AgentArgs {
    /// Where to keep its state, and its tasks' folders and logs
    #[arg(long, value_name = "DIR")]
    pub data_dir: PathBuf,
    /// The servers to dial
    #[arg(long = "server", value_name = "URLS", value_delimiter = ',', required = true)]
    pub servers: Vec<ServerUrl>,
    /// A copy of join-token from a server's data folder
    #[arg(long, value_name = "FILE")]
    pub token_file: PathBuf,
    /// The drivers to offer. raw_exec gives jobs the agent's own rights, so it is off unless it is named here
    #[arg(long, value_delimiter = ',', value_parser = driver, default_value = "exec,docker")]
    pub drivers: Vec<Driver>,
    #[command(flatten)]
    pub node: NodeArgs,
}

#[derive(Args)]
pub(crate) struct Input {
    /// A YAML or JSON file, a folder of them, or - for standard input
    #[arg(short = 'f', long = "filename", value_name = "FILE|DIR|-", required = true)]
    pub files: Vec<PathBuf>,
}

#[derive(Args)]
pub(crate) struct Waiting {
    /// Follow the job until it is ready, complete or stopped, and fail if it cannot get there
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

fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let spelled = text.strip_prefix("localhost:").map_or_else(|| text.to_owned(), |port| format!("127.0.0.1:{port}"));
    spelled.parse().map_err(|_| "give an IP address and a port, such as 0.0.0.0:7646 or [::]:7646".into())
}

fn node_timeout(text: &str) -> Result<Duration, String> {
    let timeout: Duration = text.parse()?;
    if timeout >= Duration::seconds(1) { Ok(timeout) } else { Err("it must be at least 1s".into()) }
}

fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    names::label_key(key).and_then(|()| names::label_value(value))?;
    if key.starts_with(names::FACT_PREFIX) {
        return Err(format!("labels under {} are the agent's own facts", names::FACT_PREFIX));
    }
    Ok((key.to_owned(), value.to_owned()))
}

fn driver(text: &str) -> Result<Driver, String> {
    let known = Driver::ALL.map(Driver::name).join(", ");
    Driver::ALL.into_iter().find(|driver| driver.name() == text).ok_or_else(|| format!("the drivers are: {known}"))
}

fn cgroup_path(text: &str) -> Result<PathBuf, String> {
    let is_plain = text.starts_with('/') && !text.split('/').any(|part| part == "..") && !text.starts_with("/sys/");
    if is_plain { Ok(text.into()) } else { Err("give it as /proc/self/cgroup does, such as /drover".into()) }
}
