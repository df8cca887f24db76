//! The agent's side of a log: the output again, from some line on, across rotations.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use drover_schemas::protocol::{LogOptions, LogStream};
use futures::{Stream, TryStreamExt};

use super::LogFiles;
use crate::state::blocking;

/// Longer than any record.
const READ_BYTES: usize = 128 << 10;
/// Looking again costs a few system calls while somebody follows, and needs none of the host's few inotify instances.
const FOLLOW_EVERY: Duration = Duration::from_millis(50);
const LAST_LINES: u64 = 20;
const LAST_BYTES: usize = 2048;

/// The end of a task's output, short enough to go into its status. It is empty if there is none.
pub(crate) async fn last_lines(dir: &Path, task: &str) -> String {
    let pieces = stream(dir, task, LogOptions { tail_lines: Some(LAST_LINES), ..LogOptions::default() }, || true);
    let keep_end = async |mut end: Vec<u8>, piece: Bytes| {
        end.extend_from_slice(&piece);
        Ok(end.split_off(end.len().saturating_sub(LAST_BYTES)))
    };
    String::from_utf8_lossy(&pieces.try_fold(Vec::new(), keep_end).await.unwrap_or_default()).into_owned()
}

/// With `follow`, the stream ends once `is_over` says that the task will write no more.
pub(crate) fn stream(
    dir: &Path,
    task: &str,
    options: LogOptions,
    is_over: impl Fn() -> bool + Clone + Send + 'static,
) -> impl Stream<Item = io::Result<Bytes>> + Send + 'static {
    let reader = Reader { files: LogFiles::new(dir, task), options, open: None, number: 0, offset: 0 };
    futures::stream::try_unfold(reader, move |mut reader| {
        let is_over = is_over.clone();
        async move {
            loop {
                let is_last_look = !reader.options.follow || is_over();
                let output;
                (output, reader) = blocking(move || (reader.next(), reader)).await?;
                match output? {
                    Some(output) => return Ok(Some((output.into(), reader))),
                    None if is_last_look => return Ok(None),
                    None => tokio::time::sleep(FOLLOW_EVERY).await,
                }
            }
        }
    })
}

struct Reader {
    files: LogFiles,
    options: LogOptions,
    open: Option<File>,
    number: u64,
    offset: u64,
}

impl Reader {
    /// The next piece of output, or `None` at the present end.
    fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        if let Some(lines) = self.options.tail_lines.take() {
            (self.number, self.offset) = self.start_of_tail(lines);
        }
        loop {
            // Asked before reading: once a later file exists, this one no longer grows.
            let numbers = self.files.numbers();
            let Some(file) = &self.open else {
                let Some(first) = numbers.into_iter().find(|number| *number >= self.number) else { return Ok(None) };
                if first != self.number {
                    (self.number, self.offset) = (first, 0);
                }
                match File::open(self.files.path(first)) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => self.number += 1,
                    opened => self.open = Some(opened?),
                }
                continue;
            };
            let mut buffer = vec![0; READ_BYTES];
            let length = file.read_at(&mut buffer, self.offset)?;
            let whole = buffer[..length].iter().rposition(|byte| *byte == b'\n').map(|at| at + 1);
            match whole.or((length == READ_BYTES).then_some(length)) {
                Some(whole) => {
                    self.offset += whole as u64;
                    let records = buffer[..whole].split_inclusive(|byte| *byte == b'\n');
                    let output: Vec<u8> = records.filter_map(|record| self.output(record)).flatten().copied().collect();
                    if !output.is_empty() {
                        return Ok(Some(output));
                    }
                }
                None if numbers.last().is_some_and(|last| *last > self.number) => {
                    (self.open, self.number, self.offset) = (None, self.number + 1, 0);
                }
                None => return Ok(None),
            }
        }
    }

    /// What the task wrote, if the record is whole and of a stream that was asked for.
    fn output<'a>(&self, record: &'a [u8]) -> Option<&'a [u8]> {
        let mut fields = record.splitn(4, |byte| *byte == b' ').skip(1);
        let stream = if fields.next()? == b"stderr" { LogStream::Stderr } else { LogStream::Stdout };
        let (tag, text) = (fields.next()?, fields.next()?);
        let without_newline = text.strip_suffix(b"\n")?;
        self.options.stream.is_none_or(|only| only == stream).then_some(if tag == b"F" {
            text
        } else {
            without_newline
        })
    }

    /// The file and the offset just after the line that precedes the last `lines`.
    fn start_of_tail(&self, lines: u64) -> (u64, u64) {
        let (mut left, mut is_last) = (lines, true);
        for number in self.files.numbers().into_iter().rev() {
            let content = std::fs::read(self.files.path(number)).unwrap_or_default();
            let mut end = content.len();
            for record in content.split_inclusive(|byte| *byte == b'\n').rev() {
                // The newest line counts even if it has not ended yet.
                if self.output(record).is_some_and(|text| std::mem::take(&mut is_last) || text.ends_with(b"\n")) {
                    let Some(fewer) = left.checked_sub(1) else { return (number, end as u64) };
                    left = fewer;
                }
                end -= record.len();
            }
        }
        (0, 0)
    }
}
