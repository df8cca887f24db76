//! A watch that is read only when a test asks for its next event.

use std::sync::atomic::{AtomicBool, Ordering};

use drover_client::{Body, Client, Error, retry_delay};
use http::Method;
use http_body_util::BodyExt;
use serde_json::Value;

use crate::api::RUNTIME;
use crate::{Api, PATIENCE};

/// It ends when the watch does, and leaves out a line that was broken off.
pub struct Events {
    body: Body,
    unread: Vec<u8>,
}

impl Api {
    pub fn watch(&self, path: &str) -> Result<Events, Error> {
        let response = self.block_on(self.client.send(Client::request(Method::GET, path, None::<&()>)?))?;
        Ok(Events { body: response.into_body(), unread: Vec::new() })
    }

    /// Hands each event after `cursor` to `take`, until that returns false or `is_over` is set. It resumes on whichever
    /// server answers, from the last event or bookmark.
    pub fn follow(&self, list: &str, mut cursor: u64, is_over: &AtomicBool, mut take: impl FnMut(&Value) -> bool) {
        let goes_on = || !is_over.load(Ordering::SeqCst);
        while goes_on() {
            let events = self.watch(&format!("{list}?watch=true&allowWatchBookmarks=true&resourceVersion={cursor}"));
            for event in events.into_iter().flatten().take_while(|_| goes_on()) {
                if event["type"] != "BOOKMARK" && !take(&event) {
                    return;
                }
                cursor = crate::witnesses::version(&event["object"]);
            }
            std::thread::sleep(retry_delay(1));
        }
    }
}

impl Iterator for Events {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        let mut searched = 0;
        loop {
            if let Some(end) = self.unread[searched..].iter().position(|byte| *byte == b'\n') {
                let line: Vec<u8> = self.unread.drain(..=searched + end).collect();
                return Some(serde_json::from_slice(&line).expect("each line of a watch is JSON"));
            }
            searched = self.unread.len();
            let frame = RUNTIME.block_on(async { tokio::time::timeout(PATIENCE, self.body.frame()).await });
            self.unread.extend_from_slice(frame.expect("the watch speaks or ends")?.ok()?.data_ref()?);
        }
    }
}
