//! Ends the processes of a task whose supervisor was killed, or of which all files are gone.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::{Process, Stat, all_processes};

use crate::supervisor::protocol::{MARKER_VARIABLE, NODE_VARIABLE, ProcessId};

const RECHECK: Duration = Duration::from_millis(20);

type Environment = HashMap<OsString, OsString>;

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
    kill_marked(&|env| variable(env, MARKER_VARIABLE) == Some(marker), session.map(|main| main.pid));
}

/// Ends this node's tasks of each allocation whose uid `is_forgotten`.
pub(crate) fn kill_forgotten(node: &str, is_forgotten: impl Fn(&str) -> bool) {
    let is_marked = |env: &Environment| {
        let marker = variable(env, MARKER_VARIABLE).and_then(|marker| marker.split_once('/'));
        variable(env, NODE_VARIABLE) == Some(node) && marker.is_some_and(|(uid, _)| is_forgotten(uid))
    };
    kill_marked(&is_marked, None);
}

fn variable<'a>(env: &'a Environment, name: &str) -> Option<&'a str> {
    env.get(OsStr::new(name))?.to_str()
}

fn kill_marked(is_marked: &dyn Fn(&Environment) -> bool, session: Option<i32>) {
    loop {
        let strays = find(is_marked, session);
        let signalled = strays.into_iter().filter(|pid| kill(Pid::from_raw(*pid), Signal::SIGKILL).is_ok()).count();
        if signalled == 0 {
            return;
        }
        std::thread::sleep(RECHECK);
    }
}

fn find(is_marked: &dyn Fn(&Environment) -> bool, session: Option<i32>) -> HashSet<i32> {
    let is_marked = |process: &Process| process.environ().is_ok_and(|env| is_marked(&env));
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
