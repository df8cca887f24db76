//! The writing side of a log.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::Path;

use drover_schemas::LogPolicy;
use drover_schemas::protocol::LogStream;

use super::LogFiles;

pub(crate) struct LogWriter {
    files: LogFiles,
    policy: LogPolicy,
    /// The newest file, with its number and its length. It is opened at the first output.
    open: Option<(File, u64, u64)>,
}

impl LogWriter {
    pub fn new(dir: &Path, task: &str, policy: LogPolicy) -> Self {
        Self { files: LogFiles::new(dir, task), policy, open: None }
    }

    /// Output that cannot be written, as on a full disk, is dropped: the task must go on.
    pub fn append(&mut self, time: &str, stream: LogStream, output: &[u8]) {
        let prefix = format!("{time} {} ", if stream == LogStream::Stdout { "stdout" } else { "stderr" });
        let mut records = Vec::with_capacity(output.len() + 64);
        for piece in output.split_inclusive(|byte| *byte == b'\n') {
            let (tag, text) = piece.strip_suffix(b"\n").map_or((b"P ", piece), |text| (b"F ", text));
            [prefix.as_bytes(), tag, text, b"\n"].iter().for_each(|part| records.extend_from_slice(part));
        }
        let _ = self.write(&records);
    }

    /// For standard output and standard error, the time of the last record and how many records have that time.
    pub fn last_times(&self) -> [Option<(String, usize)>; 2] {
        let newest = self.files.numbers().into_iter().rev().take(2);
        let texts: Vec<String> = newest
            .flat_map(|number| std::fs::read(self.files.path(number)))
            .map(|bytes| String::from_utf8_lossy(&bytes).into())
            .collect();
        let records = || texts.iter().flat_map(|text| text.lines().rev()).filter_map(|record| record.split_once(' '));
        ["stdout", "stderr"].map(|stream| {
            let mut times = records().filter(|(_, rest)| rest.starts_with(stream)).map(|(time, _)| time);
            times.next().map(|last| (last.to_owned(), 1 + times.take_while(|time| *time == last).count()))
        })
    }

    fn write(&mut self, records: &[u8]) -> io::Result<()> {
        let (mut file, mut number, mut length) = match self.open.take() {
            Some(open) => open,
            None => self.open(self.files.numbers().last().copied().unwrap_or(0))?,
        };
        if length > 0 && length + records.len() as u64 > self.policy.max_file_size().0 {
            (file, number, length) = self.open(number.saturating_add(1))?;
            let old = self
                .files
                .numbers()
                .into_iter()
                .filter(|old| old.saturating_add(self.policy.max_files().into()) <= number);
            old.for_each(|old| drop(std::fs::remove_file(self.files.path(old))));
        }
        // Half a record would run into the next.
        file.write_all(records).inspect_err(|_| drop(file.set_len(length)))?;
        self.open = Some((file, number, length + records.len() as u64));
        Ok(())
    }

    fn open(&self, number: u64) -> io::Result<(File, u64, u64)> {
        let file = OpenOptions::new().create(true).append(true).open(self.files.path(number))?;
        let length = file.metadata()?.len();
        Ok((file, number, length))
    }
}
