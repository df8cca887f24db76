//! Task logs: `TASK.N.log`, rotated and bounded, in the format of the Container Runtime Interface.
//!
//! One file holds both streams in the order in which they were read, and common log shippers parse it as it is. A log has
//! one writer at a time, which outlives the agent: a task's supervisor, or the process in `attach` for a container. The
//! agent reads (`read`), and keeps the logs of collected allocations (`kept`).

pub(crate) mod attach;
mod files;
pub(crate) mod kept;
mod lines;
mod read;
mod record;
mod runs;
mod seek;
#[cfg(test)]
mod tests;
mod write;

use std::path::{Path, PathBuf};

pub(crate) use self::files::LogFiles;
pub(crate) use self::read::{Reader, RunState, last_lines};
pub(crate) use self::record::{STREAMS, Tag, index_of};
pub(crate) use self::write::{LogWriter, begin_run};

/// The files of all the tasks' logs in the folder of an allocation's runs.
fn files_in(dir: &Path) -> Vec<PathBuf> {
    let files = std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    files.filter(|path| path.extension().is_some_and(|ending| ending == "log" || ending == runs::SUFFIX)).collect()
}

pub(crate) fn remove_all(dir: &Path) {
    files_in(dir).into_iter().for_each(|path| drop(std::fs::remove_file(path)));
}
