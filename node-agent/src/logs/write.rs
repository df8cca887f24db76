//! The writing side of a log.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use drover_schemas::protocol::LogStream;
use drover_schemas::{LogPolicy, Time};

use super::files::{LogFiles, Position, first_line, whole_lines};
use super::record::{LONGEST_TEXT, Record, STREAMS, Tag};
use super::runs::{Start, Starts};
use super::seek;
use crate::supervisor::protocol::RunFiles;

pub(crate) struct LogWriter {
    files: LogFiles,
    policy: LogPolicy,
    /// The newest file, and its end. It is opened at the first output.
    open: Option<(File, Position)>,
    /// How many bytes of output could not be written since the log last said so, and why.
    dropped: Option<(usize, io::Error)>,
}

/// Notes where a run's output will begin, and ends the lines that the run before has left unfinished. It can be repeated.
pub(crate) fn begin_run(run: &RunFiles, policy: LogPolicy) {
    if run.number <= 1 {
        return;
    }
    let mut log = LogWriter::new(&run.dir, &run.task, policy);
    let starts = Starts::of(&log.files);
    if starts.latest.run == run.number {
        return;
    }
    let mut begin = || {
        let unfinished = seek::unfinished_lines(&log.files, starts.latest.at..log.files.end()?, [true; 2])?;
        for (stream, _) in STREAMS.into_iter().zip(unfinished).filter(|(_, start)| start.is_some()) {
            log.append(&Time::now().to_string(), stream, b"\n");
        }
        Ok::<_, io::Error>(log.newest()?.1)
    };
    if let Ok(at) = begin() {
        starts.add(&log.files, Start { run: run.number, at });
    }
}

impl LogWriter {
    pub fn new(dir: &Path, task: &str, policy: LogPolicy) -> Self {
        Self { files: LogFiles::new(dir, task), policy, open: None, dropped: None }
    }

    /// Output that cannot be written, as on a full disk, is dropped, since the task must go on. The log says so later.
    pub fn append(&mut self, time: &str, stream: LogStream, output: &[u8]) {
        let mut records = Vec::with_capacity(output.len() + 64);
        for line in output.split_inclusive(|byte| *byte == b'\n') {
            for piece in line.chunks(LONGEST_TEXT) {
                let (tag, text) = piece.strip_suffix(b"\n").map_or((Tag::Partial, piece), |text| (Tag::Full, text));
                Record { time: time.as_bytes(), stream, tag, text }.encode(&mut records);
            }
        }
        let mut unwritten = &records[..];
        if let Err(cause) = self.announce_dropped(time).and_then(|()| self.write(&mut unwritten)) {
            let records = unwritten.split_inclusive(|byte| *byte == b'\n').filter_map(Record::parse);
            let bytes: usize = records.map(|record| record.text.len() + usize::from(record.tag == Tag::Full)).sum();
            self.dropped = Some((bytes + self.dropped.as_ref().map_or(0, |(earlier, _)| *earlier), cause));
        }
    }

    /// Says in the log that output is missing at this point.
    pub fn announce_gap(&mut self, time: &str, message: &str) -> io::Result<()> {
        let mut record = Vec::new();
        Record { time: time.as_bytes(), stream: LogStream::Stderr, tag: Tag::Gap, text: message.as_bytes() }
            .encode(&mut record);
        self.write(&mut &record[..])
    }

    fn announce_dropped(&mut self, time: &str) -> io::Result<()> {
        let Some((bytes, cause)) = &self.dropped else { return Ok(()) };
        self.announce_gap(time, &format!("{bytes} bytes of output could not be stored: {cause}"))?;
        self.dropped = None;
        Ok(())
    }

    /// Leaves in `records` those that have not been written.
    fn write(&mut self, records: &mut &[u8]) -> io::Result<()> {
        let limit = self.policy.max_file_size().0;
        while !records.is_empty() {
            let (file, end) = self.newest()?;
            let room = usize::try_from(limit.saturating_sub(end.offset)).unwrap_or(usize::MAX);
            let length = match whole_lines(&records[..room.min(records.len())]) {
                0 if end.offset == 0 => first_line(records).unwrap_or(records.len()),
                0 => {
                    let next = end.file.saturating_add(1);
                    self.rotate(next)?;
                    continue;
                }
                fitting => fitting,
            };
            let outcome = file.write_all(&records[..length]);
            let mut written = length;
            if outcome.is_err() {
                // Half a record would run into the next. Whole ones stay, since a reader may have seen them.
                let grown = file.metadata().map_or(0, |found| found.len().saturating_sub(end.offset));
                written = whole_lines(&records[..length.min(grown as usize)]);
                let _ = file.set_len(end.after(written).offset);
            }
            (*end, *records) = (end.after(written), &records[written..]);
            outcome?;
        }
        Ok(())
    }

    fn newest(&mut self) -> io::Result<&mut (File, Position)> {
        let open = match self.open.take() {
            Some(open) => open,
            None => self.open(self.files.numbers()?.last().copied().unwrap_or(0))?,
        };
        Ok(self.open.insert(open))
    }

    fn rotate(&mut self, number: u64) -> io::Result<()> {
        self.open = Some(self.open(number)?);
        let kept = u64::from(self.policy.max_files());
        for old in self.files.numbers()?.into_iter().filter(|old| old.saturating_add(kept) <= number) {
            let _ = std::fs::remove_file(self.files.path(&format!("{old}.log")));
        }
        Ok(())
    }

    fn open(&self, number: u64) -> io::Result<(File, Position)> {
        let path = self.files.path(&format!("{number}.log"));
        let mut file = OpenOptions::new().create(true).read(true).append(true).open(path)?;
        let (mut end, mut last) = (Position { file: number, offset: file.metadata()?.len() }, [0]);
        // A power cut can leave half a record.
        if end.offset > 0 && file.read_at(&mut last, end.offset - 1)? == 1 && last != *b"\n" {
            file.write_all(b"\n")?;
            end = end.after(1);
        }
        Ok((file, end))
    }
}

impl Drop for LogWriter {
    fn drop(&mut self) {
        let _ = self.announce_dropped(&Time::now().to_string());
    }
}
