//! Data goes to standard output and progress to standard error. Neither panics when its reader has left.

use std::io::{self, Write};

use anyhow::Result;
use drover_schemas::printable;

/// Writes a line of data.
macro_rules! say {
    ($($format:tt)*) => {
        crate::output::write(format!("{}\n", format_args!($($format)*)).as_bytes())
    };
}

/// Writes a line of progress.
macro_rules! note {
    ($($format:tt)*) => {
        crate::output::note(&format!($($format)*))
    };
}

/// Standard output is a pipe that has been closed, as by `head`. That is no failure.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub(crate) struct ReaderLeft;

pub(crate) fn write(data: &[u8]) -> Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(data).and_then(|()| out.flush()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => ReaderLeft.into(),
        _ => anyhow::Error::new(error).context("cannot write to standard output"),
    })
}

pub(crate) fn note(text: &str) {
    let lines: String = text.split('\n').map(|line| printable(line) + "\n").collect();
    let _ = io::stderr().write_all(lines.as_bytes());
}

pub(crate) fn error(error: &anyhow::Error) {
    note!("error: {}", drover_client::chain(error.as_ref()));
}
