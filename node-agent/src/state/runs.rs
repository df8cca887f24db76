//! What the files of an allocation's runs say where its record cannot.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::file;
use crate::lifecycle::{Boot, LastRun};
use crate::supervisor::protocol::RunFiles;

/// What the `launched` files of all drivers have in common.
#[derive(Deserialize)]
struct Launched {
    boot: String,
}

/// The revision of the supplies that a task's latest run was given.
#[derive(Serialize, Deserialize)]
struct Given {
    run: u32,
    revision: String,
}

fn given_path(files: &RunFiles) -> PathBuf {
    files.dir.join(format!("{}.given", files.task))
}

fn revision_of(files: &RunFiles) -> io::Result<Option<String>> {
    let given = file::unless_starved(file::read::<Given>(&given_path(files)))?;
    Ok(given.ok().flatten().filter(|given| given.run == files.number).map(|given| given.revision))
}

/// Returns the revision that the run has, which is another if an earlier agent has launched it. It blocks.
pub(crate) fn note_revision(files: &RunFiles, revision: String) -> String {
    if files.launched().exists() {
        return revision_of(files).ok().flatten().unwrap_or(revision);
    }
    let given = Given { run: files.number, revision };
    // Without the note, a loss of the record costs the task a restart.
    let _ = file::write_atomically(&given_path(files), &given);
    given.revision
}

/// By task. It blocks.
pub(crate) fn last_runs(dir: &Path, boot: &str) -> io::Result<BTreeMap<String, LastRun>> {
    let describe = |(task, number): (String, u32)| {
        let files = RunFiles::new(dir, &task, number);
        let launched = file::unless_starved(file::read::<Launched>(&files.launched()))?;
        let boot = match launched {
            Ok(Some(launched)) if launched.boot == boot => Boot::This,
            Ok(Some(_)) => Boot::Earlier,
            _ => Boot::Unknown,
        };
        Ok((task, LastRun { number, boot, revision: revision_of(&files)? }))
    };
    RunFiles::latest_in(dir)?.into_iter().map(describe).collect()
}
