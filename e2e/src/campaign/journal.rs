//! The runs of a real cluster's tasks, from what they write themselves. `load/task.sh` is the other side.

use std::fs::File;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::recorder::now;
use crate::guarantees::{End, Run};

const LINES: &str = "lines";

pub(super) struct Journal {
    dir: PathBuf,
    /// Tasks tell the time since the machine's boot, which every shell can read.
    booted_at: u64,
    runs: Vec<Run>,
    lines_read: usize,
}

fn millis(seconds: &str) -> Option<u64> {
    seconds.parse().ok().map(|seconds: f64| (seconds * 1000.0).round() as u64)
}

impl Journal {
    /// Makes the folder, for tasks of any user.
    pub fn prepare(dir: &Path) -> std::io::Result<()> {
        std::fs::create_dir(dir)?;
        std::fs::set_permissions(dir, PermissionsExt::from_mode(0o777))?;
        File::create(dir.join(LINES))?.set_permissions(PermissionsExt::from_mode(0o666))
    }

    pub fn open(dir: PathBuf) -> Self {
        let booted_at = |_| {
            let uptime = std::fs::read_to_string("/proc/uptime").ok()?;
            Some(now() - millis(uptime.split(' ').next()?)?)
        };
        // A delay between the two readings can only make it later.
        let booted_at = (0..10).filter_map(booted_at).min().expect("the kernel tells its uptime");
        Self { dir, booted_at, runs: Vec::new(), lines_read: 0 }
    }

    pub fn update(&mut self) -> Vec<Run> {
        // Before the lines are read, so that one that has ended has had its last words.
        let time = now();
        for run in self.runs.iter_mut().filter(|run| run.end == End::Going) {
            // A pipe opens for writing only while something holds its other end.
            let pipe = File::options().write(true).custom_flags(nix::libc::O_NONBLOCK).open(self.dir.join(&run.id));
            if pipe.is_ok() { run.until = time } else { run.end = End::Vanished }
        }
        let text = std::fs::read_to_string(self.dir.join(LINES)).unwrap_or_default();
        for line in text.split_inclusive('\n').skip(self.lines_read).take_while(|line| line.ends_with('\n')) {
            self.lines_read += 1;
            self.take(&line.split_whitespace().collect::<Vec<_>>());
        }
        self.runs.clone()
    }

    fn take(&mut self, words: &[&str]) -> Option<()> {
        let [id, uptime, what @ ..] = words else { return None };
        let at = self.booted_at + millis(uptime)?;
        if let ["began", allocation, task, node, read @ ..] = what {
            let [id, allocation, task, node] = [id, allocation, task, node].map(|word| (*word).to_owned());
            let read = read.join(" ");
            self.runs.push(Run { id, allocation, task, node, began: at, until: at, read, ..Run::default() });
            return Some(());
        }
        let run = self.runs.iter_mut().rfind(|run| run.id == *id)?;
        match what {
            ["found", count] => run.entries_found = count.parse().ok(),
            ["stored"] => run.has_stored = true,
            ["printed", count] => run.printed = count.parse().ok()?,
            ["succeeded"] => (run.until, run.end) = (at, End::Succeeded),
            ["failed"] => (run.until, run.end) = (at, End::Failed),
            _ => (run.until, run.end) = (at, End::Signalled),
        }
        Some(())
    }
}
