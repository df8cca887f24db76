//! A process of a test, with its output in a file: a member of its local cluster, or a command of its own.

use std::fs::File;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use nix::sys::signal::Signal;

use crate::cluster::Local;
use crate::{eventually, processes, until};

pub struct Daemon {
    process: Process,
    log: PathBuf,
    /// Where the present process's output begins.
    log_start: usize,
}

enum Process {
    Member(Local, String),
    Own(Box<Command>, Child),
}

impl Daemon {
    pub fn start(mut command: Command, log: PathBuf) -> Self {
        let file = || File::options().create(true).append(true).open(&log).expect("the log opens");
        let child = command.stdin(Stdio::null()).stdout(file()).stderr(file()).spawn();
        let program = command.get_program().display();
        let child = child
            .unwrap_or_else(|error| panic!("cannot start {program}: {error}; scripts/test installs what tests need"));
        Self { process: Process::Own(command.into(), child), log, log_start: 0 }
    }

    /// The member that `start` starts.
    pub(crate) fn member(
        local: &Local,
        name: &str,
        start: impl FnOnce(&mut drover_local::Cluster) -> anyhow::Result<()>,
    ) -> Self {
        let log = local.with(|it| it.log(name));
        let daemon = Self { process: Process::Member(local.clone(), name.into()), log_start: length(&log), log };
        local.with(start).unwrap_or_else(|error| panic!("cannot start {name}: {error:#}"));
        daemon
    }

    pub fn pid(&self) -> u32 {
        match &self.process {
            Process::Member(local, name) => {
                local.with(|it| it.pid(it.member(name).ok()?)).expect("it runs").cast_unsigned()
            }
            Process::Own(_, child) => child.id(),
        }
    }

    fn exit_status(&mut self) -> Option<ExitStatus> {
        match &mut self.process {
            Process::Member(local, name) => local.with(|it| it.exit_status(name)),
            Process::Own(_, child) => child.try_wait().ok()?,
        }
    }

    /// Standard output and standard error since the last start.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()[self.log_start..]).into_owned()
    }

    #[track_caller]
    pub fn await_output(&mut self, text: &str) {
        until(&format!("{} says {text:?}", self.log.display()), || {
            let has_ended = !self.is_running();
            let found = self.output().contains(text);
            assert!(found || !has_ended, "it ended without saying {text:?}");
            found
        });
    }

    pub fn is_running(&mut self) -> bool {
        match &self.process {
            Process::Member(local, name) => local.with(|it| it.pid(it.member(name).ok()?)).is_some(),
            Process::Own(..) => self.exit_status().is_none(),
        }
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            processes::send(self.pid(), signal);
        }
    }

    #[track_caller]
    pub fn await_exit(&mut self) -> ExitStatus {
        eventually(&format!("the process of {} exits", self.log.display()), || self.exit_status())
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        match &mut self.process {
            Process::Member(local, name) => drop(local.with(|it| it.crash(name))),
            Process::Own(_, child) => drop(child.kill().and_then(|()| child.wait())),
        }
    }

    /// Kills it if it still runs, and starts the same command again.
    pub fn restart(&mut self) {
        self.kill();
        self.log_start = length(&self.log);
        match &mut self.process {
            Process::Member(local, name) => local.with(|it| it.restart(name)).expect("it started before"),
            Process::Own(command, child) => *child = command.spawn().expect("it started before"),
        }
    }
}

fn length(log: &std::path::Path) -> usize {
    log.metadata().map_or(0, |found| found.len() as usize)
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let all = std::fs::read_to_string(&self.log).unwrap_or_default();
            let tail: Vec<&str> = all.lines().rev().take(30).collect();
            eprintln!("--- the end of {}", self.log.display());
            tail.iter().rev().for_each(|line| eprintln!("{line:.300}"));
        }
    }
}
