//! A task's processes. The supervisor is their subreaper, so one that loses its parent becomes the supervisor's child,
//! and the tree is gone exactly when the supervisor has no children.
//!
//! Only children that have not been reaped are ever signalled, since only their pids cannot have been reused.

use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getpgid, getpid};

use super::sys;
use crate::driver::ExitStatus;

/// A process that is handed to us brings no signal of its own, so killing is repeated.
const KILL_AGAIN_AFTER: Duration = Duration::from_millis(100);
/// Nothing shows that a task was signalled. But a shutdown signals every process, the supervisor among them. If the
/// sender is not init, as with a stray `pkill`, the task is taken to have had the signal too only if it ends this soon.
const ENDS_AFTER_SIGNAL_WITHIN: Duration = Duration::from_secs(10);

pub(super) struct Tree {
    main: Pid,
    /// The first process of an isolated task's PID namespace. Its end is the end of all the others.
    init: Option<Pid>,
    /// How the main process ended, and whether it had been signalled by then.
    pub exit: Option<(ExitStatus, bool)>,
    stop: Option<Stop>,
    /// When the supervisor last had a SIGTERM, and whether init has sent one.
    terminated_at: Option<Instant>,
    is_shut_down: bool,
}

struct Stop {
    /// `None` if it has been asked in another way.
    signal: Option<Signal>,
    kill_at: Instant,
    signalled_groups: Vec<Pid>,
}

impl Tree {
    pub fn new(main: Pid, init: Option<Pid>) -> Self {
        Self { main, init, exit: None, stop: None, terminated_at: None, is_shut_down: false }
    }

    /// What [`Tree::reap`] reads. These signals must be blocked.
    pub fn signals() -> nix::Result<SignalFd> {
        let signals = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM]);
        SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)
    }

    fn read_signals(&mut self, signals: &SignalFd) {
        while let Ok(Some(signal)) = signals.read_signal() {
            if signal.ssi_signo == Signal::SIGTERM as u32 {
                self.terminated_at = Some(Instant::now());
                self.is_shut_down |= signal.ssi_pid == 1;
            }
        }
    }

    fn has_been_signalled(&self) -> bool {
        self.stop.as_ref().is_some_and(|stop| !stop.signalled_groups.is_empty())
            || self.is_shut_down
            || self.terminated_at.is_some_and(|at| at.elapsed() < ENDS_AFTER_SIGNAL_WITHIN)
    }

    pub fn main(&self) -> Pid {
        self.main
    }

    pub fn stop(&mut self, signal: drover_schemas::Signal, grace: drover_schemas::Duration) {
        let kill_at = Instant::now() + grace.into();
        let signal = Some(signal.name().parse().unwrap_or(Signal::SIGTERM));
        let stop = self.stop.get_or_insert(Stop { signal, kill_at, signalled_groups: Vec::new() });
        stop.kill_at = stop.kill_at.min(kill_at);
    }

    pub fn spare_the_signal(&mut self) {
        self.stop.iter_mut().for_each(|stop| stop.signal = None);
    }

    /// Reaps what has ended. Returns whether any process is left.
    pub fn reap(&mut self, signals: &SignalFd) -> bool {
        self.read_signals(signals);
        loop {
            match sys::reap() {
                Ok(Some((pid, status))) if pid == self.main && self.exit.is_none() => {
                    self.read_signals(signals);
                    self.exit = Some((status, self.has_been_signalled()));
                }
                Ok(Some((pid, _))) => self.init = self.init.filter(|init| *init != pid),
                Ok(None) => {
                    self.init
                        .filter(|_| self.exit.is_some())
                        .into_iter()
                        .for_each(|init| _ = kill(init, Signal::SIGKILL));
                    return true;
                }
                Err(_) => return false,
            }
        }
    }

    /// Carries a stop forward: each process group is asked once, and at the deadline everything is killed. Returns
    /// when to do so again.
    pub fn enforce(&mut self) -> Option<Duration> {
        let stop = self.stop.as_mut()?;
        let grace_left = stop.kill_at.saturating_duration_since(Instant::now());
        for child in children() {
            // A child that has not left our own group yet must not take us with it.
            let group = getpgid(Some(child)).ok().filter(|group| *group != getpid());
            let is_new = !stop.signalled_groups.contains(&group.unwrap_or(child));
            if is_new {
                stop.signalled_groups.push(group.unwrap_or(child));
            }
            if is_new || grace_left.is_zero() {
                let signal = if grace_left.is_zero() { Some(Signal::SIGKILL) } else { stop.signal };
                let _ = group.map_or_else(|| kill(child, signal), |group| killpg(group, signal));
            }
        }
        Some(if grace_left.is_zero() { KILL_AGAIN_AFTER } else { grace_left })
    }
}

fn children() -> Vec<Pid> {
    let me = getpid().as_raw();
    let pids: Vec<i32> = match std::fs::read_to_string(format!("/proc/self/task/{me}/children")) {
        Ok(listed) => listed.split_whitespace().filter_map(|pid| pid.parse().ok()).collect(),
        // Not every kernel has that file.
        Err(_) => {
            let all =
                procfs::process::all_processes().into_iter().flatten().flatten().flat_map(|process| process.stat());
            all.filter(|stat| stat.ppid == me).map(|stat| stat.pid).collect()
        }
    };
    pids.into_iter().map(Pid::from_raw).collect()
}
