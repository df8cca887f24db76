//! `drover`: the server, the agent and the client commands in one binary.

#[macro_use]
mod output;

mod apply;
mod args;
mod change;
mod cluster;
mod connect;
mod daemon;
mod debug;
mod delivery;
mod describe;
mod dispatch;
mod exec;
mod get;
mod init;
mod input;
mod logs;
mod manual;
mod node;
mod objects;
mod plan;
mod prefix;
mod progress;
mod rollout;
mod rotate;
mod snapshot;
mod table;
mod token;
mod top;
mod ui;
mod volume;
mod wait;
mod why;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use drover_node_agent::supervisor;

use crate::args::{Cli, Command};

/// Writes and watches are mostly small allocations that another thread frees, which is glibc's slowest case.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Abandoned file operations each keep a thread, and must not use up the pool.
const BLOCKING_THREADS: usize = 4096;
/// Each keeps a heap of its own, which costs more than starting it again.
const IDLE_THREADS_END_AFTER: Duration = Duration::from_millis(500);

/// A mistake in the command line that only shows after parsing.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Usage(pub String);

/// The command has said all there is to say, and ends with this status.
#[derive(Debug, thiserror::Error)]
#[error("exit status {0}")]
pub(crate) struct Exit(pub u8);

fn main() -> ExitCode {
    let outcome = match std::env::args_os().nth(1) {
        Some(word) if word == supervisor::SUBCOMMAND => supervisor::run().map_err(Into::into),
        Some(word) if word == drover_local::init::SUBCOMMAND => drover_local::init::run(),
        Some(word) if word == drover_local::relay::SUBCOMMAND => drover_local::relay::run(),
        _ => start(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<output::ReaderLeft>() => ExitCode::SUCCESS,
        Err(error) => {
            if let Some(Exit(code)) = error.downcast_ref() {
                return ExitCode::from(*code);
            }
            output::error(&error);
            ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
        }
    }
}

// Kept out of `main`, so that supervisors do not carry its stack frame.
#[inline(never)]
fn start() -> Result<()> {
    let cli = args::parse()?;
    let is_daemon = matches!(cli.command, Command::Dev(_) | Command::Server(_) | Command::Agent(_));
    let mut builder = if is_daemon {
        tokio::runtime::Builder::new_multi_thread()
    } else {
        tokio::runtime::Builder::new_current_thread()
    };
    // Tasks that overflow a busy worker's own queue go to the shared one, where by default they wait for seconds.
    builder.global_queue_interval(2);
    builder.max_blocking_threads(BLOCKING_THREADS).thread_keep_alive(IDLE_THREADS_END_AFTER);
    let runtime = builder.enable_all().build().context("cannot start")?;
    let outcome = runtime.block_on(run(cli));
    // Waiting for the runtime would be waiting for whatever was abandoned.
    runtime.shutdown_background();
    outcome
}

async fn run(Cli { target, command }: Cli) -> Result<()> {
    match command {
        Command::Dev(args) => daemon::dev(*args).await,
        Command::Server(args) => daemon::server(*args).await,
        Command::Agent(args) => daemon::agent(*args).await,
        Command::Cluster(args) => cluster::run(args).await,
        Command::Init(args) => init::run(args),
        Command::Completion { shell } => manual::completion(shell),
        Command::Man { dir } => manual::pages(&dir),
        Command::Validate(args) => input::validate(&args, target.namespace.as_deref()),
        Command::Convert(args) => input::convert(&args),
        Command::Apply(args) => {
            let manifests = input::read(&args.input.files, &args.input.job_files, target.namespace.as_deref())?;
            apply::run(&target.connect()?, &manifests, &args.waiting).await
        }
        Command::Plan(args) => plan::run(&target, args).await,
        Command::Why(args) => why::run(&target, args).await,
        Command::Top(args) => top::run(&target, args).await,
        Command::Ui(args) => ui::run(&target, args).await,
        Command::Debug(args) => debug::run(&target, args).await,
        Command::LogLevel(args) => debug::log_level(&target, args).await,
        Command::Get(args) => get::run(&target, args).await,
        Command::Describe(args) => describe::run(&target, args).await,
        Command::Logs(args) => logs::run(&target, args).await,
        Command::Exec(args) => exec::run(&target, args).await,
        Command::Restart(args) => change::restart(&target, args).await,
        Command::AgentState { data_dir } => {
            output::write(drover_schemas::yaml::to_string(&drover_node_agent::dump_state(&data_dir)?)?.as_bytes())
        }
        Command::Scale(args) => change::scale(&target, args).await,
        Command::Stop(args) => change::stop(&target, args).await,
        Command::Rollout(command) => rollout::run(&target, command).await,
        Command::Node(command) => node::run(&target, command).await,
        Command::Volume(command) => volume::run(&target, command).await,
        Command::Dispatch(args) => dispatch::run(&target, args).await,
        Command::Delete(args) => change::delete(&target, args).await,
        Command::Token(command) => token::run(&target, command).await,
        Command::Snapshot(command) => snapshot::run(&target, command).await,
        Command::Rotate(args) => rotate::run(args).await,
    }
}
