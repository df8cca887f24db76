//! Task logs: `TASK.N.log`, rotated and bounded, in the format of the Container Runtime Interface.
//!
//! A record is `TIME stdout|stderr F|P TEXT` and a newline. `F` ends a line of output, and `P` is a part of one. One
//! file holds both streams in the order in which they were read, and common log shippers parse it as it is.

mod read;
mod write;

use std::path::{Path, PathBuf};

pub(crate) use self::read::stream;
pub(crate) use self::write::LogWriter;

#[derive(Clone)]
struct LogFiles {
    dir: PathBuf,
    task: String,
}

impl LogFiles {
    fn new(dir: &Path, task: &str) -> Self {
        Self { dir: dir.into(), task: task.into() }
    }

    fn path(&self, number: u64) -> PathBuf {
        self.dir.join(format!("{}.{number}.log", self.task))
    }

    /// The numbers of the files that exist, oldest first.
    fn numbers(&self) -> Vec<u64> {
        let names = std::fs::read_dir(&self.dir).into_iter().flatten().flatten().map(|entry| entry.file_name());
        let number = |name: &str| name.strip_prefix(&self.task)?.strip_prefix('.')?.strip_suffix(".log")?.parse().ok();
        let mut numbers: Vec<u64> = names.filter_map(|name| number(name.to_str()?)).collect();
        numbers.sort_unstable();
        numbers
    }
}
