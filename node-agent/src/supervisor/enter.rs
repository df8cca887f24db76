//! The process that runs a command beside a task: in its cgroup and namespaces, and with its rights.

use std::io;
use std::process::Command;

use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::unistd::setsid;

use super::protocol::Entry;
use super::rights::Account;
use super::sys::{self, SingleThreaded};
use super::{ENTRY_VARIABLE, child};
use crate::driver::{Exit, NOT_RUNNING};

/// Exits with the command's code. SIGTERM, which the agent's death also brings, kills the command.
pub(super) fn run(process: &SingleThreaded) -> io::Result<()> {
    let Entry { launch, task, tty } = serde_json::from_str(&std::env::var(ENTRY_VARIABLE).map_err(io::Error::other)?)?;
    let _ = setsid();
    nix::sys::prctl::set_pdeathsig(Signal::SIGTERM)?;
    let mut account =
        launch.user.as_deref().map(|user| Account::find(user, || ())).transpose().map_err(io::Error::other)?;
    account.iter_mut().for_each(|account| account.admit_to(&launch.devices));
    let main = task.find().ok_or_else(|| io::Error::other(NOT_RUNNING))?;
    if let Some(cgroup) = &task.cgroup {
        cgroup.join().or_else(|error| if cgroup.has_limits() { Err(error) } else { Ok(()) })?;
    }
    child::take_place(&launch).map_err(io::Error::other)?;
    if launch.isolation.is_some() {
        let namespaces = ["ns/ipc", "ns/uts", "ns/pid", "ns/mnt"].map(|name| main.open_relative(name));
        for namespace in namespaces {
            setns(namespace.map_err(io::Error::other)?, CloneFlags::empty())?;
        }
    }
    drop(main);
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGCHLD]);
    signals.thread_block()?;
    let Some(command) = process.fork()? else {
        setsid()?;
        if tty {
            sys::take_terminal()?;
        }
        let Err(cause) = child::exec(&launch, account.as_ref(), Command::new(child::program(&launch)));
        let _ = io::Write::write_all(&mut io::stderr(), format!("{cause}\n").as_bytes());
        sys::exit_at_once(127)
    };
    loop {
        if signals.wait()? == Signal::SIGTERM {
            let _ = killpg(command, Signal::SIGKILL).or_else(|_| kill(command, Signal::SIGKILL));
        }
        if let Some((_, status)) = sys::reap()? {
            sys::exit_at_once(Exit::code_of(status));
        }
    }
}
