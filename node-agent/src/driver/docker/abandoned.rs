//! Ends a command in a container when its caller has gone. Docker has no call for that, so the agent kills the processes.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::{Process, Stat, all_processes};

use super::Failure;
use crate::driver::usage::take_descendants;
use crate::state::blocking;

/// How often Docker is asked about a command that it has yet to start. That takes about five seconds.
const MOST_LOOKS: u32 = 12;
/// Each round kills what was forked during the one before.
const MOST_ROUNDS: usize = 20;

/// Dropping it ends the command, unless that has ended.
pub(super) struct Guard {
    pub docker: bollard::Docker,
    pub exec: String,
    pub has_ended: bool,
    /// Says that the last such command could not be ended, as when the agent is not root or cannot see Docker's processes.
    pub is_out_of_reach: Arc<AtomicBool>,
}

impl Guard {
    pub fn dismiss(&mut self) {
        self.has_ended = true;
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let Some(runtime) = tokio::runtime::Handle::try_current().ok().filter(|_| !self.has_ended) else { return };
        let (docker, exec, is_out_of_reach) = (self.docker.clone(), self.exec.clone(), self.is_out_of_reach.clone());
        runtime.spawn(async move {
            match end(&docker, &exec).await {
                Ok(Some(is_killed)) => is_out_of_reach.store(!is_killed, Ordering::Relaxed),
                Ok(None) => {}
                Err(failure) => tracing::debug!("cannot end the command {exec}: {failure}"),
            }
        });
    }
}

/// Returns whether the command could be killed, or `None` if it does not run.
async fn end(docker: &bollard::Docker, exec: &str) -> Result<Option<bool>, Failure> {
    let Some((pid, container)) = running(docker, exec).await? else { return Ok(None) };
    let main = docker.inspect_container(&container, None).await?.state.and_then(|state| state.pid);
    // A runtime that makes virtual machines names the same process for the container and for all that runs in it.
    let found = blocking(move || look_up(pid, &container)).await?.filter(|_| main != Some(pid.into()));
    // The command still runs after the look, so the pid was its own then.
    if running(docker, exec).await?.is_none() {
        return Ok(None);
    }
    Ok(Some(blocking(move || found.is_some_and(|leader| kill_family(&leader))).await?))
}

/// The command's pid on Docker's host, and the id of its container.
async fn running(docker: &bollard::Docker, exec: &str) -> Result<Option<(i32, String)>, Failure> {
    for looks in 0..MOST_LOOKS {
        let state = docker.inspect_exec(exec).await?;
        if state.exit_code.is_some() && state.running != Some(true) {
            break;
        }
        if let Some(pid) = state.pid.and_then(|pid| i32::try_from(pid).ok()).filter(|pid| *pid > 1) {
            return Ok(state.container_id.filter(|id| !id.is_empty()).map(|id| (pid, id)));
        }
        tokio::time::sleep(drover_client::retry_delay(looks)).await;
    }
    Ok(None)
}

/// In another PID namespace than Docker's the number is some other process's, so the process must be in the container.
fn look_up(pid: i32, container: &str) -> Option<Stat> {
    let process = Process::new(pid).ok()?;
    let is_inside = process.cgroups().ok()?.0.iter().any(|cgroup| cgroup.pathname.contains(container));
    process.stat().ok().filter(|_| is_inside)
}

/// Kills the leader, its session and their descendants. Returns false if the agent may not.
fn kill_family(leader: &Stat) -> bool {
    let mut killed = HashSet::new();
    for _ in 0..MOST_ROUNDS {
        let mut others: Vec<Stat> = all_processes().into_iter().flatten().flatten().flat_map(|it| it.stat()).collect();
        // The kernel gives out no pid that still names a session.
        if others.iter().any(|it| it.pid == leader.pid && it.starttime != leader.starttime) {
            break;
        }
        let members = others.extract_if(.., |it| it.pid == leader.pid || it.session == leader.pid);
        let mut family: HashSet<i32> = members.map(|it| it.pid).collect();
        take_descendants(&mut family, &mut others);
        family.retain(|pid| killed.insert(*pid));
        if family.is_empty() {
            break;
        }
        for pid in family {
            if kill(Pid::from_raw(pid), Signal::SIGKILL) == Err(Errno::EPERM) {
                return false;
            }
        }
    }
    true
}
