//! The files of one task's log, and the two ways through them. Either holds one block in memory at a time.

use std::fs::File;
use std::io;
use std::ops::{ControlFlow, Range};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::record::Record;

/// Twice the longest record.
pub(super) const BLOCK: usize = 128 << 10;

/// The start of a record, or the end of the last. It holds for as long as the log exists, since no file is renumbered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Position {
    pub file: u64,
    pub offset: u64,
}

impl Position {
    pub const START: Self = Self::start_of(0);

    pub const fn start_of(file: u64) -> Self {
        Self { file, offset: 0 }
    }

    pub fn after(self, bytes: usize) -> Self {
        Self { offset: self.offset.saturating_add(bytes as u64), ..self }
    }
}

#[derive(Clone)]
pub(crate) struct LogFiles {
    dir: PathBuf,
    /// Where the files move when their allocation is collected, which can happen under a reader.
    kept: Option<PathBuf>,
    task: String,
}

impl LogFiles {
    pub fn new(dir: &Path, task: &str) -> Self {
        Self { dir: dir.into(), kept: None, task: task.into() }
    }

    pub fn or_kept_in(self, dir: PathBuf) -> Self {
        Self { kept: Some(dir), ..self }
    }

    fn dirs(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.dir].into_iter().chain(&self.kept)
    }

    /// The places of `TASK.SUFFIX`, in the order in which to look.
    pub(super) fn paths(&self, suffix: &str) -> impl Iterator<Item = PathBuf> {
        let name = format!("{}.{suffix}", self.task);
        self.dirs().map(move |dir| dir.join(&name))
    }

    /// Where a writer puts `TASK.SUFFIX`.
    pub(super) fn path(&self, suffix: &str) -> PathBuf {
        self.dir.join(format!("{}.{suffix}", self.task))
    }

    /// The numbers of the files that exist, oldest first.
    pub(super) fn numbers(&self) -> io::Result<Vec<u64>> {
        let number =
            |name: &str| name.strip_prefix(&self.task)?.strip_prefix('.')?.strip_suffix(".log")?.parse::<u64>().ok();
        let mut numbers: Vec<u64> = Vec::new();
        for dir in self.dirs() {
            let entries = unless_missing(std::fs::read_dir(dir))?.into_iter().flatten().flatten();
            numbers.extend(entries.filter_map(|entry| number(entry.file_name().to_str()?)));
        }
        numbers.sort_unstable();
        numbers.dedup();
        Ok(numbers)
    }

    pub(super) fn open(&self, number: u64) -> io::Result<Option<File>> {
        self.paths(&format!("{number}.log")).find_map(|path| unless_missing(File::open(path)).transpose()).transpose()
    }

    /// Just after the last whole record.
    pub(super) fn end(&self) -> io::Result<Position> {
        let Some(last) = self.numbers()?.pop() else { return Ok(Position::START) };
        // It has been rotated away this very moment.
        let Some(file) = self.open(last)? else { return Ok(Position::start_of(last.saturating_add(1))) };
        let offset = file.metadata()?.len().saturating_sub(BLOCK as u64);
        Ok(Position { file: last, offset }.after(read_lines(&file, offset)?.len()))
    }

    /// Shows each record of `range` with its own place, the last first.
    pub(super) fn scan_back(
        &self,
        range: Range<Position>,
        mut visit: impl FnMut(Range<Position>, Record<'_>) -> ControlFlow<()>,
    ) -> io::Result<()> {
        let numbers = self.numbers()?.into_iter().rev();
        for number in numbers.filter(|number| (range.start.file..=range.end.file).contains(number)) {
            let Some(file) = self.open(number)? else { break };
            let low = if number == range.start.file { range.start.offset } else { 0 };
            let mut high =
                file.metadata()?.len().min(if number == range.end.file { range.end.offset } else { u64::MAX });
            while high > low {
                let start = Position { file: number, offset: high.saturating_sub(BLOCK as u64).max(low) };
                let mut block = vec![0; (high - start.offset) as usize];
                file.read_exact_at(&mut block, start.offset)?;
                // The block's first line may have begun before it.
                let cut = first_line(&block).filter(|cut| start.offset > low && *cut < block.len()).unwrap_or(0);
                let mut end = block.len();
                for line in block[cut..].split_inclusive(|byte| *byte == b'\n').rev() {
                    let place = start.after(end - line.len())..start.after(end);
                    end -= line.len();
                    if Record::parse(line).is_some_and(|record| visit(place, record).is_break()) {
                        return Ok(());
                    }
                }
                high = start.after(cut).offset;
            }
        }
        Ok(())
    }

    /// Shows the newest records, the last first, until `visit` has seen enough or `limit` bytes have been read.
    pub fn scan_newest(&self, limit: u64, mut visit: impl FnMut(Record<'_>) -> ControlFlow<()>) -> io::Result<()> {
        let mut read = 0;
        self.scan_back(Position::START..self.end()?, |place, record| {
            read += place.end.offset - place.start.offset;
            if read > limit { ControlFlow::Break(()) } else { visit(record) }
        })
    }
}

fn unless_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
        other => other.map(Some),
    }
}

/// The length of the first line, with its newline.
pub(super) fn first_line(bytes: &[u8]) -> Option<usize> {
    bytes.iter().position(|byte| *byte == b'\n').map(|at| at + 1)
}

/// The length of the whole lines.
pub(super) fn whole_lines(bytes: &[u8]) -> usize {
    bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1)
}

/// The whole lines of one block. A full block without a newline is damage, and is returned too.
pub(super) fn read_lines(file: &File, offset: u64) -> io::Result<Vec<u8>> {
    let mut block = vec![0; BLOCK];
    let length = file.read_at(&mut block, offset)?;
    let whole = whole_lines(&block[..length]);
    block.truncate(if whole == 0 && length == BLOCK { length } else { whole });
    Ok(block)
}

/// Reads onwards, across rotations.
pub(super) struct Scanner {
    files: LogFiles,
    pub at: Position,
    /// An open file can be read to its end even if it is rotated away.
    open: Option<File>,
}

pub(super) enum Scanned {
    Lines(Position, Vec<u8>),
    /// So many files had gone.
    Skipped(u64),
    /// There is no more at present.
    End,
}

impl Scanner {
    pub fn new(files: LogFiles, at: Position) -> Self {
        Self { files, at, open: None }
    }

    /// After `Scanned::End`: whether the whole log has been removed before this scanner could open its place.
    pub fn has_lost_its_log(&self) -> bool {
        self.open.is_none() && self.at != Position::START
    }

    pub fn next(&mut self) -> io::Result<Scanned> {
        let mut is_complete = false;
        loop {
            if self.open.is_none() {
                self.open = self.files.open(self.at.file)?;
            }
            let Some(file) = &self.open else {
                let next = self.files.numbers()?.into_iter().find(|number| *number >= self.at.file);
                let Some(next) = next.filter(|next| *next > self.at.file) else { return Ok(Scanned::End) };
                return Ok(Scanned::Skipped(next - std::mem::replace(&mut self.at, Position::start_of(next)).file));
            };
            let (start, lines) = (self.at, read_lines(file, self.at.offset)?);
            if !lines.is_empty() {
                self.at = start.after(lines.len());
                return Ok(Scanned::Lines(start, lines));
            }
            if std::mem::take(&mut is_complete) {
                (self.open, self.at) = (None, Position::start_of(self.at.file + 1));
            } else if self.files.numbers()?.last().is_some_and(|last| *last > self.at.file) {
                // This file no longer grows, but it may have since it was read.
                is_complete = true;
            } else {
                return Ok(Scanned::End);
            }
        }
    }
}
