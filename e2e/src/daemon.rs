//! A process that a test started, with its output in a file.

use std::fs::File;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{eventually, until};

pub struct Daemon {
    command: Command,
    child: Child,
    log: PathBuf,
    /// Where the present process's output begins.
    log_start: usize,
}

impl Daemon {
    pub fn start(mut command: Command, log: PathBuf) -> Self {
        let file = || File::options().create(true).append(true).open(&log).expect("the log opens");
        let child = command.stdin(Stdio::null()).stdout(file()).stderr(file()).spawn();
        let program = command.get_program().display();
        let child = child
            .unwrap_or_else(|error| panic!("cannot start {program}: {error}; scripts/test installs what tests need"));
        Self { command, child, log, log_start: 0 }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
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
        matches!(self.child.try_wait(), Ok(None))
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            kill(Pid::from_raw(self.pid().cast_signed()), signal).expect("a child can be signalled");
        }
    }

    #[track_caller]
    pub fn await_exit(&mut self) -> ExitStatus {
        eventually(&format!("the process of {} exits", self.log.display()), || self.child.try_wait().ok()?)
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// Kills it if it still runs, and starts the same command again.
    pub fn restart(&mut self) {
        self.kill();
        self.log_start += std::fs::read(&self.log).map_or(0, |all| all.len() - self.log_start);
        self.child = self.command.spawn().expect("it started before");
    }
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
