//! The audit log: one line of JSON for each thing that someone changed, ran or was refused, and never a body.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use drover_schemas::Time;
use serde::Serialize;
use serde_json::json;
use tokio::sync::{mpsc, oneshot};

use crate::error::ApiError;

const FILE_BYTES: u64 = 64 << 20;
const EARLIER_FILES: u32 = 5;
const QUEUE_LENGTH: usize = 32_768;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Entry {
    pub time: Time,
    pub user: String,
    pub source: Option<IpAddr>,
    pub verb: &'static str,
    pub resource: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub command: Vec<String>,
    /// `None` if the client left before the outcome was known.
    pub code: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_version: Option<String>,
}

enum Message {
    Entry(Box<Entry>),
    Flush(oneshot::Sender<()>),
}

/// A disk that is slow or full costs entries and not requests. The log says how many, once it can.
pub(crate) struct Audit {
    queue: mpsc::Sender<Message>,
    lost: Arc<AtomicU64>,
}

/// An entry that is written when it is dropped, so that breaking off a request does not hide it.
pub(crate) struct Pending<'a> {
    audit: &'a Audit,
    pub entry: Entry,
}

impl Audit {
    pub fn start(path: PathBuf) -> io::Result<Self> {
        let ((queue, queued), lost) = (mpsc::channel(QUEUE_LENGTH), Arc::<AtomicU64>::default());
        let counter = lost.clone();
        std::thread::Builder::new().name("audit".into()).spawn(move || keep_writing(&path, queued, &counter))?;
        Ok(Self { queue, lost })
    }

    pub fn begin(&self, entry: Entry) -> Pending<'_> {
        Pending { audit: self, entry }
    }

    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        let _ = self.queue.send(Message::Flush(done)).await;
        let _ = flushed.await;
    }
}

impl Pending<'_> {
    pub fn end(mut self, outcome: Result<u16, &ApiError>) {
        self.entry.code = Some(outcome.unwrap_or_else(|error| error.code.as_u16()));
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if self.audit.queue.try_send(Message::Entry(std::mem::take(&mut self.entry).into())).is_err() {
            self.audit.lost.fetch_add(1, Ordering::Relaxed);
        }
    }
}

fn keep_writing(path: &Path, mut queue: mpsc::Receiver<Message>, lost: &AtomicU64) {
    let mut messages = Vec::new();
    while queue.blocking_recv_many(&mut messages, 1024) > 0 {
        let missed = lost.swap(0, Ordering::Relaxed);
        let mut lines: Vec<String> = Vec::new();
        let mut waiting = Vec::new();
        for message in messages.drain(..) {
            match message {
                Message::Entry(entry) => lines.push(format!("{}\n", json!(entry))),
                Message::Flush(done) => waiting.push(done),
            }
        }
        let notice =
            if missed > 0 { format!("{}\n", json!({"time": Time::now(), "lost": missed})) } else { String::new() };
        if let Err(error) = append(path, &(notice + &lines.concat()), FILE_BYTES) {
            if missed == 0 {
                tracing::warn!("cannot write the audit log {}: {error}", path.display());
            }
            lost.fetch_add(missed + lines.len() as u64, Ordering::Relaxed);
        }
        waiting.into_iter().for_each(|done| done.send(()).unwrap_or_default());
    }
}

/// Opens the file each time, so that it can be moved away at any moment.
fn append(path: &Path, text: &str, file_bytes: u64) -> io::Result<()> {
    if path.metadata().is_ok_and(|file| file.len() >= file_bytes) {
        let numbered = |number: u32| path.with_added_extension(number.to_string());
        (1..EARLIER_FILES).rev().for_each(|number| drop(std::fs::rename(numbered(number), numbered(number + 1))));
        std::fs::rename(path, numbered(1))?;
    }
    let mut file: File = OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
    let length = file.metadata()?.len();
    // Half a line would spoil the next one too.
    file.write_all(text.as_bytes()).inspect_err(|_| drop(file.set_len(length)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_file_is_put_aside_and_only_the_latest_are_kept() {
        let dir = tempfile::tempdir().unwrap();
        (0..20).for_each(|line| append(&dir.path().join("log"), &format!("{line:02}\n"), 6).unwrap());
        let read = |name: &str| std::fs::read_to_string(dir.path().join(name)).ok();
        let expected = [Some("18\n19\n".into()), Some("16\n17\n".into()), Some("08\n09\n".into()), None];
        assert_eq!(["log", "log.1", "log.5", "log.6"].map(read), expected);
    }
}
