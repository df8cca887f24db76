//! Task logs: `TASK.N.log`, rotated and bounded, in the format of the Container Runtime Interface.
//!
//! A record is `TIME stdout|stderr F|P TEXT` and a newline. `F` ends a line of output, and `P` is a part of one. One
//! file holds both streams in the order in which they were read, and common log shippers parse it as it is.

mod read;
mod write;

use std::path::{Path, PathBuf};

pub(crate) use self::read::{last_lines, stream};
pub(crate) use self::write::LogWriter;

/// Removes the logs of all the tasks in the folder of an allocation's runs.
pub(crate) fn remove_all(dir: &Path) {
    let files = std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    files
        .filter(|path| path.extension().is_some_and(|ending| ending == "log"))
        .for_each(|path| drop(std::fs::remove_file(path)));
}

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

#[cfg(test)]
mod tests {
    use drover_schemas::protocol::{LogOptions, LogStream};
    use futures::TryStreamExt;

    use super::*;

    async fn read(dir: &Path, tail_lines: Option<u64>) -> String {
        let pieces = stream(dir, "task", LogOptions { tail_lines, ..LogOptions::default() }, || true);
        String::from_utf8(pieces.map_ok(Vec::from).try_concat().await.unwrap()).unwrap()
    }

    #[tokio::test]
    async fn a_log_is_bounded_and_what_is_kept_has_no_gap() {
        let dir = tempfile::tempdir().unwrap();
        let line = |number: usize| format!("{number:0999}\n");
        // A new writer for each run of the task, and pieces that end in the middle of lines.
        for run in 0..12 {
            let mut writer = LogWriter::new(dir.path(), "task", Default::default());
            let output: String = (run * 10_000..(run + 1) * 10_000).map(line).collect();
            output.as_bytes().chunks(16_384).for_each(|piece| writer.append("now", LogStream::Stdout, piece));
        }
        let sizes: Vec<u64> =
            dir.path().read_dir().unwrap().map(|entry| entry.unwrap().metadata().unwrap().len()).collect();
        assert!(sizes.len() == 10 && sizes.iter().all(|size| *size <= 10 << 20), "{sizes:?}");
        assert!(read(dir.path(), Some(25_000)).await == (95_000..120_000).map(line).collect::<String>());
        assert_eq!(read(dir.path(), Some(0)).await, "");
    }
}
