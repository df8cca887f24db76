//! The task's main process, between its fork and its exec.
//!
//! Whatever can hang happens here, where the supervisor can kill it.

use std::io::{self, PipeWriter, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::unistd::setsid;
use procfs::process::Process;

use super::protocol::{Launch, Message, ProcessId, line};
use super::sys;
use crate::driver::Outcome;
use crate::state::file;

/// The child's ends of its pipes. `setup` closes at the exec, which tells the supervisor that the task has started.
pub(super) struct Pipes {
    pub setup: PipeWriter,
    pub stdout: PipeWriter,
    pub stderr: PipeWriter,
}

pub(super) fn become_task(launch: &Launch, Pipes { mut setup, stdout, stderr }: Pipes) -> ! {
    let Err(cause) = exec(launch, stdout, stderr);
    let _ = setup.write_all(&line(&Message::Ended(Outcome::NotStarted(cause))));
    sys::exit_at_once(127)
}

fn exec(launch: &Launch, stdout: PipeWriter, stderr: PipeWriter) -> Result<std::convert::Infallible, String> {
    let Launch { command, work_dir, .. } = launch;
    setsid().map_err(|error| format!("cannot start a session: {error}"))?;
    let stat =
        Process::myself().and_then(|process| process.stat()).map_err(|error| format!("cannot read /proc: {error}"))?;
    let id = ProcessId { boot: launch.boot.clone(), pid: stat.pid, start_time: stat.starttime };
    // Not synced: after a power cut the boot differs, and then a missing file is not taken for proof.
    file::write_atomically(&launch.files.launched(), &id).map_err(|error| drover_client::chain(&error))?;
    std::env::set_current_dir(work_dir).map_err(|error| format!("cannot enter {}: {error}", work_dir.display()))?;
    sys::reset_signals();
    let mut task = Command::new(command);
    let error =
        task.args(&launch.args).env_clear().envs(&launch.env).stdin(Stdio::null()).stdout(stdout).stderr(stderr).exec();
    Err(match error.kind() {
        io::ErrorKind::NotFound if command.contains(' ') => {
            format!("command {command:?} not found; its arguments belong in args, since no shell reads it")
        }
        io::ErrorKind::NotFound => format!("command {command:?} not found"),
        _ => format!("cannot run {command:?}: {error}"),
    })
}
