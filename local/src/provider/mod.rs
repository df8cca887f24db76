//! The two ways of running a member: as a process of this machine, or in a container of its own.

pub(crate) mod docker;
pub(crate) mod process;

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::sys::signal::Signal;

use crate::Cluster;
use crate::record::{Member, Role};
use crate::spec::Provider;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Running,
    Paused,
    Killed,
    /// It has ended by itself, or with the machine.
    Exited,
}

impl fmt::Display for State {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, out)
    }
}

impl Cluster {
    pub fn log(&self, member: &str) -> PathBuf {
        self.dir.join(format!("{member}.log"))
    }

    pub fn state(&self, member: &Member) -> State {
        let is_running = || match self.record.provider {
            Provider::Process => member.process.is_some_and(|process| process.is_alive()),
            Provider::Docker => docker::is_running(&self.record, member),
        };
        match () {
            () if member.is_killed => State::Killed,
            () if !is_running() => State::Exited,
            () if member.is_paused => State::Paused,
            () => State::Running,
        }
    }

    /// Of a process that was started through this very value.
    pub fn exit_status(&self, member: &str) -> Option<std::process::ExitStatus> {
        self.endings.get(member)?.get().copied()
    }

    /// Starts its program. What a node's last agent has left running goes on.
    pub(crate) fn start_member(&mut self, at: usize) -> Result<()> {
        let member = &self.record.members[at];
        let (invocation, log) = (self.record.invocation(member, &self.drover), self.log(&member.name));
        let process = match self.record.provider {
            Provider::Process => {
                let (process, ending) = process::spawn(&invocation, &self.record.id, &self.dir, &log)?;
                self.endings.insert(member.name.clone(), ending);
                Some(process)
            }
            Provider::Docker => docker::start(&self.record, member, &invocation, &self.dir).map(|()| None)?,
        };
        let member = &mut self.record.members[at];
        (member.process, member.is_killed, member.is_paused) = (process, false, false);
        // One that is not on record could never be ended.
        self.save().inspect_err(|_| process.iter().for_each(process::ProcessId::kill))
    }

    /// To its program alone. For `SIGKILL` it returns once that is gone.
    pub(crate) fn signal_member(&self, member: &Member, signal: Signal) -> Result<()> {
        match (self.record.provider, member.process) {
            (Provider::Docker, _) => return docker::signal(&self.record, member, signal),
            (Provider::Process, Some(process)) if signal == Signal::SIGKILL => process.kill(),
            (Provider::Process, process) => process.iter().for_each(|process| process.signal(signal)),
        }
        Ok(())
    }

    /// Ends its program and all that it runs, as a power cut would.
    pub(crate) fn switch_off(&self, member: &Member) -> Result<()> {
        if self.record.provider == Provider::Docker {
            return docker::remove(&self.record, member);
        }
        self.signal_member(member, Signal::SIGKILL)?;
        if member.role == Role::Node {
            end_tasks(&self.dir.join(&member.name));
        }
        Ok(())
    }
}

fn end_tasks(data_dir: &Path) {
    drover_node_agent::remains::end(data_dir);
    // Without a Docker to ask, the node has had none either.
    if let Some(label) = drover_node_agent::remains::containers(data_dir) {
        let _ = docker::remove_labelled(&label);
    }
}
