//! What an agent has left running, found from its data folder alone. A local cluster ends it to switch a node off.

use std::ffi::OsStr;
use std::path::Path;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::{Process, all_processes};

use crate::driver::{container_label, strays};
use crate::state::DataDir;
use crate::supervisor::protocol::{OWNER_VARIABLE, RunFiles};

/// Its supervisors, and the process from which they are forked.
pub fn supervisors(data_dir: &Path) -> Vec<i32> {
    let Ok(dir) = data_dir.canonicalize() else { return Vec::new() };
    let is_ours = |process: &Process| {
        process.environ().is_ok_and(|env| env.get(OsStr::new(OWNER_VARIABLE)).is_some_and(|owner| dir == *owner))
    };
    all_processes().into_iter().flatten().flatten().filter(is_ours).map(|process| process.pid).collect()
}

/// Kills its supervisors, so that they record nothing, and then its tasks, and removes its mounts. The agent itself must be gone.
pub fn end(data_dir: &Path) {
    let kill_each =
        |pids: Vec<i32>| pids.into_iter().filter(|pid| kill(Pid::from_raw(*pid), Signal::SIGKILL).is_ok()).count();
    while kill_each(supervisors(data_dir)) > 0 {
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    let dir = DataDir(data_dir.into());
    for uid in dir.uids() {
        for (task, number) in RunFiles::latest_in(&dir.runs(&uid)).unwrap_or_default() {
            let files = RunFiles::new(&dir.runs(&uid), &task, number);
            if files.ended().exists() {
                continue;
            }
            let main = files.main_process();
            // One of an earlier release does not name its agent.
            let parent = main.as_ref().and_then(|main| Process::new(main.find()?.stat().ok()?.ppid).ok()?.stat().ok());
            kill_each(parent.filter(|it| it.comm == "task-supervisor").map(|it| it.pid).into_iter().collect());
            let boot = main.as_ref().map_or("", |main| &main.boot);
            strays::kill_all(&format!("{uid}/{task}"), main.as_ref(), boot, false);
        }
        let _ = crate::network::dismantle(&dir.runs(&uid));
    }
    let _ = crate::mounts::unmount_below(data_dir);
}

/// The label of its containers, as `KEY=VALUE`.
pub fn containers(data_dir: &Path) -> Option<String> {
    Some(format!("{}={}", container_label("node"), crate::identity::stored_fingerprint(data_dir)?))
}
