//! The flags of `rollout`, `node` and `dispatch`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use drover_schemas::{Duration, names};

use super::Waiting;
use crate::prefix;

#[derive(Subcommand)]
pub(crate) enum RolloutCommand {
    /// Follow the latest rollout until it ends or waits for you, and fail if it fails
    Status {
        #[command(flatten)]
        subject: JobArg,
        /// Show where it stands, and return
        #[arg(long)]
        no_wait: bool,
        /// Give up waiting after this long
        #[arg(long, value_name = "DURATION", conflicts_with = "no_wait")]
        timeout: Option<Duration>,
    },
    /// List the versions that are kept, with what each changed
    History(JobArg),
    /// Let a version go on from its canaries
    Promote(FollowedJob),
    /// Replace no further allocation for now
    Pause(JobArg),
    /// Go on after a pause
    Resume(FollowedJob),
    /// End the rollout where it is, and stop its canaries
    Cancel(JobArg),
    /// Take the job back to the last good version that differs by more than a restart
    Undo {
        #[command(flatten)]
        followed: FollowedJob,
        /// Go back to this version instead
        #[arg(long, value_name = "NUMBER")]
        to_version: Option<u32>,
    },
}

#[derive(Args)]
pub(crate) struct JobArg {
    /// The job
    pub job: String,
}

#[derive(Args)]
pub(crate) struct FollowedJob {
    #[command(flatten)]
    pub subject: JobArg,
    #[command(flatten)]
    pub waiting: Waiting,
}

#[derive(Subcommand)]
pub(crate) enum NodeCommand {
    /// Keep new allocations away from nodes
    Cordon(NodeNames),
    /// Open nodes to allocations again, and end their drains
    Uncordon(NodeNames),
    /// Move the allocations off a node, and follow that
    Drain(DrainArgs),
    /// Set or remove labels of a node
    #[command(
        override_usage = "drover node label <NODE> <KEY=VALUE|KEY->...\n       drover node label --data-dir <DIR> <KEY=VALUE|KEY->..."
    )]
    Label(LabelArgs),
    /// Revoke the credentials of nodes, so that a rebuilt machine can join under its old name
    Reset(NodeNames),
}

#[derive(Args)]
pub(crate) struct NodeNames {
    #[arg(value_name = "NODE", required = true, value_parser = prefix::of(names::node_name))]
    pub nodes: Vec<String>,
}

#[derive(Args)]
pub(crate) struct DrainArgs {
    #[arg(value_parser = prefix::of(names::node_name))]
    pub node: String,
    /// After this long, what is left is stopped whatever its disruption budget [default: 1h]
    #[arg(long, value_name = "DURATION")]
    pub deadline: Option<Duration>,
    /// Leave the allocations of system jobs running
    #[arg(long)]
    pub ignore_system_jobs: bool,
    /// Return once the drain is stored
    #[arg(long)]
    pub no_wait: bool,
}

#[derive(Args)]
pub(crate) struct LabelArgs {
    /// The node, and then KEY=VALUE to set a label or KEY- to remove it
    #[arg(value_name = "NODE KEY=VALUE|KEY-", required = true)]
    pub words: Vec<String>,
    /// The data folder of this machine's agent. Its node is labelled, with its own credential
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct DispatchArgs {
    /// A parameterized job
    pub job: String,
    /// An entry that its tasks read from DROVER_META_<KEY>
    #[arg(long, value_name = "KEY=VALUE", value_parser = entry)]
    pub meta: Vec<(String, String)>,
    /// A file, or - for standard input, to give to the tasks that have dispatchPayload
    #[arg(long, value_name = "FILE|-")]
    pub payload: Option<PathBuf>,
    /// Repeating a dispatch with the same key finds the first one's job, and launches none
    #[arg(long, value_name = "KEY")]
    pub idempotency_key: Option<String>,
    #[command(flatten)]
    pub waiting: Waiting,
}

fn entry(text: &str) -> Result<(String, String), String> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or_else(|| "write it as KEY=VALUE".into())
}

#[derive(Subcommand)]
pub(crate) enum VolumeCommand {
    /// Give up the claims of allocations that are lost or gone. Make sure first that their node writes no more
    Release {
        volume: String,
        /// Only the claims on this node
        #[arg(long)]
        node: Option<String>,
        /// Do not wait for its controller plugin to detach it
        #[arg(long)]
        force: bool,
    },
    /// Give up the data of a host volume whose folder is missing, and let its tasks start with an empty one
    AcceptEmpty { volume: String },
    /// Delete a volume and its data, for good. `drover delete volume` keeps the data
    Delete { volume: String },
}
