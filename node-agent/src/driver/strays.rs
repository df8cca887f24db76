//! Ends the processes of a task whose supervisor was killed.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::{Process, Stat, all_processes};

use crate::supervisor::protocol::{MARKER_VARIABLE, ProcessId};

const RECHECK: Duration = Duration::from_millis(20);

/// Returns once none is left. A process is the task's if it is in its cgroup, has the task's marker in its environment, is in the session
/// of its `main` process, or descends from one that is. `witnessed` says that the supervisor was alive a moment ago.
pub(crate) fn kill_all(marker: &str, main: Option<&ProcessId>, boot: &str, witnessed: bool) {
    main.and_then(|main| main.cgroup.as_ref()).into_iter().for_each(|cgroup| cgroup.destroy());
    // A pid alone identifies nothing. The session is the task's only while its leader still is, or was just now.
    let session = main.filter(|main| main.boot == boot).filter(|main| {
        Process::new(main.pid)
            .and_then(|process| process.stat())
            .map_or(witnessed, |stat| stat.starttime == main.start_time)
    });
    loop {
        let strays = find(marker, session.map(|main| main.pid));
        let signalled = strays.into_iter().filter(|pid| kill(Pid::from_raw(*pid), Signal::SIGKILL).is_ok()).count();
        if signalled == 0 {
            return;
        }
        std::thread::sleep(RECHECK);
    }
}

fn find(marker: &str, session: Option<i32>) -> HashSet<i32> {
    let is_marked = |process: &Process| {
        process.environ().is_ok_and(|env| env.get(OsStr::new(MARKER_VARIABLE)).is_some_and(|value| value == marker))
    };
    let (mut strays, mut others): (HashSet<i32>, Vec<Stat>) = Default::default();
    for process in all_processes().into_iter().flatten().flatten() {
        match process.stat() {
            Ok(stat) if stat.state == 'Z' && stat.num_threads <= 1 => {}
            Ok(stat) if Some(stat.session) == session || is_marked(&process) => drop(strays.insert(stat.pid)),
            Ok(stat) => others.push(stat),
            Err(_) => {}
        }
    }
    super::usage::take_descendants(&mut strays, &mut others);
    strays
}
