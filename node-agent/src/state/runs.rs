//! What the files of an allocation's runs say where its record cannot.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use serde::Deserialize;

use super::file;
use crate::lifecycle::LastRun;
use crate::supervisor::protocol::RunFiles;

/// What the `launched` files of all drivers have in common.
#[derive(Deserialize)]
struct Launched {
    boot: String,
}

/// By task. It blocks.
pub(crate) fn last_runs(dir: &Path, boot: &str) -> io::Result<BTreeMap<String, LastRun>> {
    let describe = |(task, number): (String, u32)| {
        let launched = file::unless_starved(file::read::<Launched>(&RunFiles::new(dir, &task, number).launched()))?;
        let is_of_this_boot = launched.ok().flatten().is_some_and(|launched| launched.boot == boot);
        Ok((task, LastRun { number, is_of_this_boot }))
    };
    RunFiles::latest_in(dir)?.into_iter().map(describe).collect()
}
