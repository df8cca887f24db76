//! The first process of a member's container. It lets the member's program be killed, paused and restarted while its
//! tasks go on, and reaps what that program leaves.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

/// It is followed by the log's path, the program and its arguments.
pub const SUBCOMMAND: &str = "cluster-init";
pub(crate) const START: Signal = Signal::SIGUSR2;
const KILL: Signal = Signal::SIGUSR1;
const PAUSE: Signal = Signal::SIGTSTP;

/// The signal that has it send `signal` to the program.
pub(crate) fn order_for(signal: Signal) -> Signal {
    match signal {
        Signal::SIGKILL => KILL,
        Signal::SIGSTOP => PAUSE,
        other => other,
    }
}

/// Must be called before any thread is started. It ends when the program ends by itself.
pub fn run() -> Result<()> {
    let words: Vec<_> = std::env::args_os().skip(2).collect();
    let [log, program, args @ ..] = &words[..] else { bail!("{SUBCOMMAND} is for drover cluster") };
    let signals: SigSet = [Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGCONT, START, KILL, PAUSE].into_iter().collect();
    let start = || {
        let log = File::options().create(true).append(true).mode(0o600).open(log)?;
        // The program would inherit the mask. A signal that comes meanwhile is lost, so the caller looks for ends.
        signals.thread_unblock()?;
        let child = Command::new(program).args(args).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn();
        signals.thread_block()?;
        anyhow::Ok(Pid::from_raw(child.context("cannot start the member")?.id().cast_signed()))
    };
    let mut child = Some(start()?);
    loop {
        while let Some(pid) = waitpid(None, Some(WaitPidFlag::WNOHANG)).ok().as_ref().and_then(WaitStatus::pid) {
            if child == Some(pid) {
                return Ok(());
            }
        }
        match (signals.wait()?, child) {
            (order @ (START | KILL), _) => {
                if let Some(pid) = child.take() {
                    kill(pid, Signal::SIGKILL)?;
                    waitpid(pid, None)?;
                }
                child = (order == START).then(start).transpose()?;
            }
            (PAUSE, Some(pid)) => kill(pid, Signal::SIGSTOP)?,
            (Signal::SIGCONT, Some(pid)) => kill(pid, Signal::SIGCONT)?,
            (Signal::SIGTERM, _) => return Ok(()),
            _ => {}
        }
    }
}
