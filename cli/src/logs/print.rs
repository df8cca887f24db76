//! Prints the log of one task. Where the stream breaks, it asks again for what follows the last frame.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use drover_client::{Client, Deadlines, Error, Response, retry_delay};
use drover_schemas::protocol::{GapReason, LOG_VERSION_HEADER, LogFrame, LogOptions};
use drover_schemas::{Allocation, AllocationPhase, Kind};
use futures::TryStreamExt;
use http::Method;
use http_body_util::BodyExt;

use super::choose::Source;
use crate::objects::Scope;
use crate::output;

/// A longer line is broken, so that a task without newlines cannot fill the memory.
const LONGEST_LINE: usize = 1 << 20;
/// How long a log that has broken off is asked for again, once nothing says that its node will be back.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct NoPreviousRun(String);

pub(super) struct Printer<'a> {
    pub client: &'a Client,
    pub with_source: bool,
    /// The job or the allocation that is followed has ended.
    pub has_ended: Cell<bool>,
}

/// One log on its way to standard output.
struct Reading {
    name: String,
    with_source: bool,
    options: LogOptions,
    /// A line that waits for its end, to be printed after its source.
    partial: Vec<u8>,
    has_printed: bool,
    was_overtaken: bool,
    /// When it broke off, unless a frame has come since.
    broken_at: Option<Instant>,
}

impl Printer<'_> {
    pub async fn print(&self, source: Source, task: String, options: LogOptions) -> Result<()> {
        let Source { log, allocation } = &source;
        let name = if log.tasks.len() > 1 { format!("{}/{task}", log.name) } else { log.name.clone() };
        let is_whole = LogOptions { follow: false, ..options.clone() } == LogOptions::default();
        let status = allocation.iter().flat_map(|it| &it.status.tasks).find(|it| it.name == task);
        let last_lines = status.map(|it| &*it.last_output).filter(|lines| is_whole && !lines.is_empty());
        let is_going = options.follow && allocation.as_ref().is_some_and(|it| !it.status.phase.is_final());
        let path = Scope::one(Kind::of::<Allocation>(), &log.namespace, &log.name).path();
        let mut reading = Reading::new(name, self.with_source, options);
        for failures in 0.. {
            let query = serde_urlencoded::to_string(&reading.options)?;
            let asked = format!("{path}/log?task={task}&node={}&{query}", log.node);
            let error = match reading.read(self.client, &asked).await {
                Ok(()) => break,
                Err(error) => error.downcast::<Error>()?,
            };
            let has_begun = reading.options.cursor.is_some();
            // Without frames there is no place from which to go on.
            let can_go_on = has_begun || (is_going && !reading.has_printed);
            if can_go_on && is_passing(&error) && self.keeps_trying(&mut reading, &path, &error).await {
                tokio::time::sleep(retry_delay(failures)).await;
                continue;
            }
            return match last_lines.filter(|_| !reading.has_printed) {
                Some(lines) => reading.print_instead(lines, &error.to_string()),
                None if reading.options.previous && error.code() == Some(400) => {
                    bail!(NoPreviousRun(format!("{}: {error}", reading.name)))
                }
                None => reading.end_line().and(Err(error).context(format!("cannot read the log of {}", reading.name))),
            };
        }
        if let Some(lines) = last_lines.filter(|_| !reading.has_printed) {
            return reading.print_instead(lines, "its node has removed the rest");
        }
        reading.end_line()?;
        if reading.was_overtaken { bail!("a part of the log of {} was missed", reading.name) } else { Ok(()) }
    }

    async fn keeps_trying(&self, reading: &mut Reading, path: &str, error: &Error) -> bool {
        let broken_at = *reading.broken_at.get_or_insert_with(|| {
            note!("the log of {} has broken off at its agent or a server: {error} (still trying)", reading.name);
            Instant::now()
        });
        if broken_at.elapsed() < PATIENCE || !reading.options.follow {
            return broken_at.elapsed() < PATIENCE;
        }
        match self.client.get::<Allocation>(path).await {
            Ok(it) if it.status.phase == AllocationPhase::Lost => !self.has_ended.get(),
            Ok(it) => !it.status.phase.is_final(),
            Err(error) => is_passing(&error),
        }
    }
}

fn is_passing(error: &Error) -> bool {
    matches!(error, Error::Unreachable(_) | Error::Timeout(_) | Error::Broken(_))
        || matches!(error.code(), Some(429 | 503))
}

impl Reading {
    fn new(name: String, with_source: bool, options: LogOptions) -> Self {
        let (partial, has_printed, was_overtaken, broken_at) = Default::default();
        let options = LogOptions { framed: true, ..options };
        Self { name, with_source, options, partial, has_printed, was_overtaken, broken_at }
    }

    /// A failure of the request is a client's [`Error`].
    async fn read(&mut self, client: &Client, path: &str) -> Result<()> {
        let mut request = Client::request(Method::GET, path, None::<&()>)?;
        request.extensions_mut().insert(Deadlines::QUIET);
        let response = client.send(request).await?;
        if response.headers().contains_key(LOG_VERSION_HEADER) {
            return self.read_frames(response).await;
        }
        if let Some(option) = self.options.first_versioned() {
            bail!("cannot read the log of {}: {option} needs a later release of the server", self.name);
        }
        let mut pieces = response.into_body().into_data_stream();
        while let Some(piece) = pieces.try_next().await? {
            self.write(&piece)?;
        }
        Ok(())
    }

    /// A frame counts only once all of it has come, so that its cursor and its output go together.
    async fn read_frames(&mut self, response: Response) -> Result<()> {
        let (mut pieces, mut received) = (response.into_body().into_data_stream(), Vec::new());
        while let Some(piece) = pieces.try_next().await? {
            received.extend_from_slice(&piece);
            while let Some(head) = received.iter().position(|byte| *byte == b'\n') {
                let LogFrame { bytes, cursor, gap, end } =
                    serde_json::from_slice(&received[..head]).map_err(Error::from)?;
                let Some(output) = received[head + 1..].get(..bytes) else { break };
                self.write(output)?;
                received.drain(..head + 1 + bytes);
                (self.options.cursor, self.broken_at) = (Some(cursor), None);
                if let Some(gap) = gap {
                    note!("the log of {} has a gap: {}", self.name, gap.message);
                    self.was_overtaken |= gap.reason == GapReason::Overtaken;
                }
                if end {
                    return Ok(());
                }
            }
        }
        bail!(Error::Broken("the log ended early".into()))
    }

    fn write(&mut self, text: &[u8]) -> Result<()> {
        self.has_printed |= !text.is_empty();
        if !self.with_source {
            return output::write(text);
        }
        self.partial.extend_from_slice(text);
        let whole = self.partial.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
        let is_too_long = self.partial.len() - whole > LONGEST_LINE;
        let rest = self.partial.split_off(if is_too_long { self.partial.len() } else { whole });
        self.end_line()?;
        self.partial = rest;
        Ok(())
    }

    /// Prints what waits, with the source before each line.
    fn end_line(&mut self) -> Result<()> {
        let (text, name) = (std::mem::take(&mut self.partial), self.name.as_bytes());
        let lines = text.split_inclusive(|byte| *byte == b'\n').map(|line| line.strip_suffix(b"\n").unwrap_or(line));
        output::write(&lines.flat_map(|line| [b"[", name, b"] ", line, b"\n"]).collect::<Vec<_>>().concat())
    }

    /// The end of a failed task's output, which its status has.
    fn print_instead(&mut self, last_lines: &str, why: &str) -> Result<()> {
        note!("only the last lines of the log of {} are left: {why}", self.name);
        self.write(last_lines.as_bytes()).and_then(|()| self.end_line())
    }
}
