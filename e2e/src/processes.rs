//! What the kernel says about tasks, whatever Drover reports.

use std::ffi::OsStr;
use std::path::Path;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::{Process, all_processes};

/// The live processes of the tasks that have a path below `dir` in their environment.
pub fn of_tasks_in(dir: &Path) -> Vec<u32> {
    let is_task = |process: &Process| {
        let env = process.environ().unwrap_or_default();
        env.contains_key(OsStr::new("DROVER_TASK")) && env.values().any(|value| Path::new(value).starts_with(dir))
    };
    all_processes().into_iter().flatten().flatten().filter(is_task).map(|process| process.pid.cast_unsigned()).collect()
}

/// A zombie is not alive.
pub fn is_alive(pid: u32) -> bool {
    Process::new(pid.cast_signed()).and_then(|process| process.stat()).is_ok_and(|stat| stat.state != 'Z')
}

pub fn parent(pid: u32) -> Option<u32> {
    Some(Process::new(pid.cast_signed()).ok()?.stat().ok()?.ppid.cast_unsigned())
}

pub fn children(pid: u32) -> Vec<u32> {
    let all = all_processes().into_iter().flatten().flatten().flat_map(|process| process.stat());
    all.filter(|stat| stat.ppid.cast_unsigned() == pid).map(|stat| stat.pid.cast_unsigned()).collect()
}

pub fn is_supervisor(pid: u32) -> bool {
    Process::new(pid.cast_signed()).and_then(|process| process.stat()).is_ok_and(|stat| stat.comm == "task-supervisor")
}

pub fn send(pid: u32, signal: Signal) {
    let _ = kill(Pid::from_raw(pid.cast_signed()), signal);
}

/// The proportional set size, in bytes.
pub fn pss(pid: u32) -> u64 {
    let rollup = Process::new(pid.cast_signed()).and_then(|process| process.smaps_rollup());
    rollup.map_or(0, |rollup| rollup.memory_map_rollup.iter().filter_map(|map| map.extension.map.get("Pss")).sum())
}
