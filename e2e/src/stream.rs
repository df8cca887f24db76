//! A watch that is read only when a test asks for its next event.

use drover_client::{Body, Client, Error};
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
