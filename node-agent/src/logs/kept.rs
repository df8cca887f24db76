//! The logs of allocations that the server has collected: `logs/UID/`, with `allocation.json` to say whose they are.
//!
//! A folder's modification time is when its allocation finished, so that housekeeping has no file to read.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use drover_client::files::create_private_dir;
use drover_schemas::Time;
use drover_schemas::protocol::{AllocationLog, LogSearch};
use jiff::Timestamp;

use crate::state::{DataDir, Record, file};

const FOLDER: &str = "logs";
const SUMMARY: &str = "allocation.json";

pub(crate) fn folder(dir: &DataDir, uid: &str) -> PathBuf {
    dir.0.join(FOLDER).join(uid)
}

/// Moves an allocation's logs out of its folder of runs, before that is removed. It can be repeated after a crash.
///
/// An allocation that has written nothing is kept too, or an earlier run would pass for the latest.
pub(crate) fn keep(dir: &DataDir, uid: &str) -> io::Result<()> {
    // Without its work folder it never started, or housekeeping has already taken its logs.
    let record = dir.work(uid).exists().then(|| file::read::<Record>(&dir.record(uid)).ok().flatten()).flatten();
    let Some(record) = record else { return Ok(()) };
    let (runs, kept) = (dir.runs(uid), folder(dir, uid));
    let last_written = entries(&runs).filter_map(|(time, _)| time).max().unwrap_or_else(Time::now);
    create_private_dir(&kept).map_err(io::Error::other)?;
    let summary = AllocationLog { finished_at: Some(last_written), ..AllocationLog::from(&*record.allocation) };
    file::write_atomically(&kept.join(SUMMARY), &summary).map_err(io::Error::other)?;
    for path in super::files_in(&runs) {
        std::fs::rename(&path, kept.join(path.file_name().unwrap_or_default()))?;
    }
    File::open(kept)?.set_modified(Timestamp::from(last_written).into())
}

/// The modification time and the name of each entry.
fn entries(dir: &Path) -> impl Iterator<Item = (Option<Time>, String)> + use<> {
    std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| {
        let modified = entry.metadata().and_then(|found| found.modified()).ok();
        let time = modified.and_then(|time| Timestamp::try_from(time).ok()).map(Time::from);
        (time, entry.file_name().to_string_lossy().into_owned())
    })
}

/// When each finished, and its uid.
pub(crate) fn all(dir: &DataDir) -> impl Iterator<Item = (Time, String)> + use<> {
    entries(&dir.0.join(FOLDER)).map(|(time, uid)| (time.unwrap_or_default(), uid))
}

pub(crate) fn search(dir: &DataDir, search: &LogSearch) -> Vec<AllocationLog> {
    let summaries =
        all(dir).filter_map(|(_, uid)| file::read::<AllocationLog>(&folder(dir, &uid).join(SUMMARY)).ok().flatten());
    summaries.filter(|summary| search.matches(summary)).collect()
}

pub(crate) fn remove(dir: &DataDir, uid: &str) -> io::Result<()> {
    std::fs::remove_dir_all(folder(dir, uid))
}
