//! Where in a task's log its last two runs begin: `TASK.starts`. A task that has run only once needs no such file.

use serde::{Deserialize, Serialize};

use super::files::{LogFiles, Position};
use crate::state::file;

pub(super) const SUFFIX: &str = "starts";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Start {
    pub run: u32,
    pub at: Position,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Starts {
    pub previous: Option<Start>,
    pub latest: Start,
}

impl Starts {
    pub fn of(files: &LogFiles) -> Self {
        let recorded = files.paths(SUFFIX).find_map(|path| file::read(&path).ok().flatten());
        recorded.unwrap_or(Self { previous: None, latest: Start { run: 1, at: Position::START } })
    }

    /// On a full disk the new run counts as a part of the one before.
    pub fn add(self, files: &LogFiles, latest: Start) {
        let _ = file::write_atomically(&files.path(SUFFIX), &Self { previous: Some(self.latest), latest });
    }
}
