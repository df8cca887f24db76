//! The flags of `cluster`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use drover_local::Provider;
use drover_schemas::{Cpu, Memory, names};

use super::{checked, label};

#[derive(Args)]
pub(crate) struct ClusterArgs {
    /// The cluster [default: the current one, and for up, default]
    #[arg(long, global = true, value_parser = checked(names::short_name))]
    pub name: Option<String>,
    #[command(subcommand)]
    pub command: ClusterCommand,
}

#[derive(Subcommand)]
pub(crate) enum ClusterCommand {
    /// Start a cluster, wait until every node is ready, and make it the current one
    Up(UpArgs),
    /// End a cluster with all its tasks, and remove its data
    Down,
    /// List the clusters
    List,
    /// List a cluster's members
    Status,
    /// Print a cluster's kubeconfig
    Kubeconfig,
    /// Make a cluster the current one
    Use {
        #[arg(value_name = "NAME", value_parser = checked(names::short_name))]
        cluster: String,
    },
    /// Add a node
    Add(AddArgs),
    /// Switch nodes off for good, and delete their Nodes
    Remove(Members),
    /// Switch members off, as a power cut would
    Kill {
        #[command(flatten)]
        which: Members,
        /// Kill only a node's agent
        #[arg(long)]
        keep_tasks: bool,
    },
    /// Start members again, after killing their programs if they run. A node's tasks go on
    Restart(Members),
    /// Freeze the programs of members
    Pause(Members),
    /// Let paused members go on
    Resume(Members),
    /// Cut a member off from the others
    Cut(CutArgs),
    /// End the cuts and pauses of members, and start those that do not run
    Heal {
        /// [default: all]
        #[arg(value_name = "MEMBER")]
        members: Vec<String>,
    },
}

#[derive(Args)]
pub(crate) struct Members {
    /// Such as node-1, server-2 or etcd-3
    #[arg(value_name = "MEMBER", required = true)]
    pub members: Vec<String>,
}

#[derive(Args)]
pub(crate) struct UpArgs {
    /// A cluster file. --name, --servers and --provider override it
    #[arg(short = 'f', long = "filename", value_name = "FILE")]
    pub file: Option<PathBuf>,
    /// With more than one, they share an etcd of three members [default: 1]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=5))]
    pub servers: Option<u32>,
    /// How many nodes it has [default: 2]
    #[arg(long, value_name = "COUNT", conflicts_with = "file", value_parser = clap::value_parser!(u8).range(..=200))]
    pub agents: Option<u8>,
    /// process, or docker for a container and an address for each member [default: process]
    #[arg(long, value_parser = provider)]
    pub provider: Option<Provider>,
}

#[derive(Args)]
pub(crate) struct AddArgs {
    /// [default: the next of node-1, node-2 and so on]
    #[arg(value_parser = checked(names::short_name))]
    pub node: Option<String>,
    /// A label for the node
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
    pub labels: Vec<(String, String)>,
    /// The CPU that it offers [default: 95% of the machine's]
    #[arg(long)]
    pub cpu: Option<Cpu>,
    /// The memory that it offers [default: 95% of the machine's]
    #[arg(long)]
    pub memory: Option<Memory>,
    /// The value of its label drover.dev/datacenter
    #[arg(long, value_parser = checked(names::label_value))]
    pub datacenter: Option<String>,
}

#[derive(Args)]
pub(crate) struct CutArgs {
    pub member: String,
    /// Only from these members
    #[arg(long, value_name = "MEMBERS", value_delimiter = ',')]
    pub from: Vec<String>,
    /// Hold back only what it sends
    #[arg(long)]
    pub one_way: bool,
    /// Instead, silence its present connections for good without closing them. New ones work
    #[arg(long, conflicts_with_all = ["from", "one_way"])]
    pub half_open: bool,
}

fn provider(text: &str) -> Result<Provider, String> {
    serde_json::from_value(text.into()).map_err(|_| "the providers are: process, docker".into())
}
