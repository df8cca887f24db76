//! The agent's side of a log: the output again, from some line on, across rotations, with every gap announced.

use std::io;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use drover_schemas::protocol::{GapReason, LogFrame, LogGap, LogOptions};
use futures::{Stream, TryStreamExt};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::files::{LogFiles, Position, Scanned, Scanner};
use super::lines::Lines;
use super::record::{Record, STREAMS, Tag, index_of};
use super::runs::Starts;
use super::seek;
use crate::state::blocking;

/// Looking again costs a few system calls while somebody follows, and needs none of the host's few inotify instances.
const FOLLOW_EVERY: Duration = Duration::from_millis(50);
const LAST_LINES: u64 = 20;
const LAST_BYTES: usize = 2048;

/// The end of a task's output, short enough to go into its status. It is empty if there is none.
pub(crate) async fn last_lines(dir: &Path, task: &str) -> String {
    let options = LogOptions { tail_lines: Some(LAST_LINES), ..LogOptions::default() };
    let pieces = Reader::at(LogFiles::new(dir, task), options, Origin::Range(Position::START, None)).stream(|| true);
    let keep_end = async |mut end: Vec<u8>, piece: Bytes| {
        end.extend_from_slice(&piece);
        Ok(end.split_off(end.len().saturating_sub(LAST_BYTES)))
    };
    String::from_utf8_lossy(&pieces.try_fold(Vec::new(), keep_end).await.unwrap_or_default()).into_owned()
}

/// What the agent knows of the task whose log is asked for.
#[derive(Clone, Copy)]
pub(crate) enum RunState {
    /// The task's latest run is going, or was its last.
    Current,
    /// The task has run, and waits to start again: with this run, once that has a number.
    Restarting(Option<u32>),
    /// Housekeeping has removed the log.
    Removed,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum BadRequest {
    #[error("the task has no previous run in this allocation")]
    NoPreviousRun,
    #[error("cursor is not one that a frame has given")]
    Cursor,
}

/// All that a reader needs to go on where another has stopped.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Cursor {
    /// All before it has been passed on, except the lines that are `held`.
    scanned: Position,
    held: [Option<Position>; 2],
    open: Option<usize>,
    since: Option<Timestamp>,
    /// `None` follows.
    end: Option<Position>,
}

impl Cursor {
    fn encode(&self) -> String {
        hex::encode(serde_json::to_vec(self).unwrap_or_default())
    }

    fn decode(text: &str) -> Option<Self> {
        serde_json::from_slice(&hex::decode(text).ok()?).ok()
    }
}

enum Origin {
    /// Before `tailLines` and the time narrow it.
    Range(Position, Option<Position>),
    Cursor(Cursor),
    Removed,
}

pub(crate) struct Reader {
    files: LogFiles,
    options: LogOptions,
    /// Taken at the first read, since a search for the start can take longer than a server waits for the answer to begin.
    origin: Option<Origin>,
    scanner: Scanner,
    lines: Lines,
    /// What a cursor has left: of the records before `scanned`, only those of the held lines are due.
    resumed: (Position, [Option<Position>; 2]),
    end: Option<Position>,
    has_ended: bool,
}

/// What came of one block.
#[derive(Default)]
struct Step {
    gap: Option<LogGap>,
    is_idle: bool,
}

impl Step {
    fn gap(reason: GapReason, message: impl Into<String>) -> Self {
        Self { gap: Some(LogGap { reason, message: message.into() }), is_idle: false }
    }
}

impl Reader {
    /// It blocks.
    pub fn open(files: LogFiles, options: LogOptions, state: RunState) -> Result<Self, BadRequest> {
        let origin = match &options.cursor {
            Some(text) => Origin::Cursor(Cursor::decode(text).ok_or(BadRequest::Cursor)?),
            None if matches!(state, RunState::Removed) => Origin::Removed,
            None if options.previous => match (Starts::of(&files), state) {
                (Starts { latest, .. }, RunState::Restarting(next)) if next != Some(latest.run) => {
                    Origin::Range(latest.at, None)
                }
                (Starts { previous, latest }, _) => {
                    Origin::Range(previous.ok_or(BadRequest::NoPreviousRun)?.at, Some(latest.at))
                }
            },
            None => Origin::Range(Position::START, None),
        };
        Ok(Self::at(files, options, origin))
    }

    fn at(files: LogFiles, options: LogOptions, origin: Origin) -> Self {
        let scanner = Scanner::new(files.clone(), Position::START);
        let (lines, resumed, end, has_ended) = Default::default();
        Self { files, options, origin: Some(origin), scanner, lines, resumed, end, has_ended }
    }

    /// With `follow`, the stream ends once `is_over` says that the task will write no more.
    pub fn stream(
        self,
        is_over: impl Fn() -> bool + Clone + Send + 'static,
    ) -> impl Stream<Item = io::Result<Bytes>> + Send + 'static {
        futures::stream::try_unfold(self, move |mut reader| {
            let is_over = is_over.clone();
            async move {
                while !reader.has_ended {
                    let is_last_look = is_over();
                    let piece;
                    (piece, reader) = blocking(move || (reader.next(is_last_look), reader)).await?;
                    match piece? {
                        Some(piece) if piece.is_empty() => {}
                        Some(piece) => return Ok(Some((piece.into(), reader))),
                        None => tokio::time::sleep(FOLLOW_EVERY).await,
                    }
                }
                Ok(None)
            }
        })
    }

    /// What one block adds to the answer, or `None` at the present end of a log that is followed.
    fn next(&mut self, is_last_look: bool) -> io::Result<Option<Vec<u8>>> {
        let is_first = self.origin.is_some();
        let Step { gap, is_idle } = match self.origin.take() {
            Some(origin) => self.begin(origin)?,
            None => self.step(is_last_look)?,
        };
        let mut output = std::mem::take(&mut self.lines.output);
        // As in Kubernetes, a log that has merely been rotated needs no word among its lines.
        if let Some(gap) = gap.as_ref().filter(|gap| !self.options.framed && gap.reason != GapReason::Rotated) {
            output.extend_from_slice(format!("[drover: {}]\n", gap.message).as_bytes());
        }
        if let Some(left) = &mut self.options.limit_bytes {
            output.truncate(usize::try_from(*left).unwrap_or(usize::MAX));
            *left -= output.len() as u64;
            self.has_ended |= *left == 0;
        }
        let has_news = is_first || self.has_ended || gap.is_some() || !output.is_empty();
        if !has_news || !self.options.framed {
            return Ok((has_news || !is_idle).then_some(output));
        }
        let frame = LogFrame { bytes: output.len(), cursor: self.cursor().encode(), gap, end: self.has_ended };
        Ok(Some([&serde_json::to_vec(&frame)?[..], b"\n", &output].concat()))
    }

    fn cursor(&self) -> Cursor {
        let ((scanned, due), at, held) = (self.resumed, self.scanner.at, self.lines.held());
        let still_due = |stream: usize| due[stream].filter(|_| at < scanned).map(|start| start.max(at));
        let held = [0, 1].map(|stream| held[stream].or_else(|| still_due(stream)));
        Cursor { scanned: scanned.max(at), held, open: self.lines.open, since: self.lines.since, end: self.end }
    }

    fn begin(&mut self, origin: Origin) -> io::Result<Step> {
        let (Cursor { scanned, held, open, since, end }, step) = match origin {
            Origin::Range(start, end) => self.seek(start, end)?,
            Origin::Cursor(cursor) => (cursor, Step::default()),
            Origin::Removed => {
                self.has_ended = true;
                return Ok(Step::gap(GapReason::Rotated, "its node no longer keeps it"));
            }
        };
        self.scanner.at = held.into_iter().flatten().fold(scanned, Position::min);
        (self.lines, self.resumed, self.end) = (Lines::new(open, since, self.options.timestamps), (scanned, held), end);
        Ok(step)
    }

    fn seek(&self, start: Position, end: Option<Position>) -> io::Result<(Cursor, Step)> {
        let (files, LogOptions { follow, previous, tail_lines, stream: only, .. }) = (&self.files, &self.options);
        let ago = |seconds| Timestamp::now().checked_sub(Duration::from_secs(seconds)).unwrap_or(Timestamp::MIN);
        let since = self.options.since_seconds.map(ago).or(self.options.since_time.map(Timestamp::from));
        let (follows, end) = (*follow && !previous, end.map_or_else(|| files.end(), Ok)?);
        let mut scanned = since.map_or(Ok(start), |since| seek::before(files, since))?.max(start).min(end);
        let mut wanted = STREAMS.map(|stream| only.is_none_or(|only| only == stream));
        if let Some(lines) = tail_lines {
            let seen;
            (scanned, seen) = seek::tail(files, scanned..end, *lines, *only)?;
            // A line that was begun before them is not among the last, unless its end is still to come.
            wanted = if follows { wanted } else { seen };
        }
        let held = seek::unfinished_lines(files, start..scanned, wanted)?;
        let mut step = Step::default();
        if let Some(first) = files.numbers()?.first().filter(|first| **first > scanned.file && scanned < end) {
            scanned = Position::start_of(*first);
            step = Step::gap(GapReason::Rotated, "its start has been rotated away");
        }
        Ok((Cursor { scanned, held, open: None, since, end: (!follows).then_some(end) }, step))
    }

    fn step(&mut self, is_last_look: bool) -> io::Result<Step> {
        let is_at_end = self.end.is_some_and(|end| self.scanner.at >= end);
        let step = match if is_at_end { Scanned::End } else { self.scanner.next()? } {
            Scanned::Lines(at, block) => self.take_in(at, &block),
            Scanned::Skipped(count) => Step::gap(
                GapReason::Overtaken,
                format!("output is missing here: {count} of its files were rotated away before they were read"),
            ),
            Scanned::End if self.end.is_some() || is_last_look => {
                self.has_ended = true;
                self.lines.flush();
                if !is_at_end && self.scanner.has_lost_its_log() {
                    Step::gap(GapReason::Overtaken, "the rest was removed before it was read")
                } else {
                    Step::default()
                }
            }
            Scanned::End => {
                // With one stream nothing can land inside a line, so a prompt or a progress bar need not wait for its end.
                if self.options.stream.is_some() {
                    self.lines.flush();
                }
                Step { gap: None, is_idle: true }
            }
        };
        if step.gap.is_some() {
            self.lines.break_off();
        }
        Ok(step)
    }

    /// Stops after a gap, and has the scanner go on from there.
    fn take_in(&mut self, mut next: Position, block: &[u8]) -> Step {
        let (scanned, due) = self.resumed;
        for line in block.split_inclusive(|byte| *byte == b'\n') {
            let at = next;
            next = at.after(line.len());
            if self.end.is_some_and(|end| at >= end) {
                break;
            }
            let message = match Record::parse(line) {
                Some(record) if record.tag != Tag::Gap => {
                    let is_due = at >= scanned || due[index_of(record.stream)].is_some_and(|start| at >= start);
                    if is_due && self.options.stream.is_none_or(|only| only == record.stream) {
                        self.lines.push(at, record);
                    }
                    continue;
                }
                _ if at < scanned => continue,
                Some(record) if !self.lines.includes(record.time) => continue,
                Some(record) => String::from_utf8_lossy(record.text).into_owned(),
                None => format!("{} bytes of its file are damaged here", line.len()),
            };
            self.scanner.at = next;
            return Step::gap(GapReason::NotStored, message);
        }
        Step::default()
    }
}
