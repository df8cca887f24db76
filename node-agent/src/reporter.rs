//! Sends the runners' writes: whatever queued during one request goes in the next.

use drover_client::{Client, retry_delay};
use drover_schemas::protocol::{Write, WriteResult};
use tokio::sync::{mpsc, oneshot};

/// With the most events that an allocation's tasks usually have, this stays far below the server's limit.
const WRITES_AT_ONCE: usize = 200;
const BYTES_AT_ONCE: usize = 4 << 20;

type Queued = (Write, oneshot::Sender<WriteResult>);

/// The queue is unbounded, but a runner has at most one write in it.
#[derive(Clone)]
pub(crate) struct Reporter(mpsc::UnboundedSender<Queued>);

impl Reporter {
    /// The future does the sending.
    pub fn new(client: Client) -> (Self, impl Future<Output = ()>) {
        let (sender, queue) = mpsc::unbounded_channel();
        (Self(sender), send_all(client, queue))
    }

    /// The answer is an error, after a pause, where the outcome is unknown. The runner then sends what is newest.
    pub fn submit(&self, write: Write) -> oneshot::Receiver<WriteResult> {
        let (reply, result) = oneshot::channel();
        let _ = self.0.send((write, reply));
        result
    }
}

async fn send_all(client: Client, mut queue: mpsc::UnboundedReceiver<Queued>) {
    let mut failures = 0;
    while let Some(first) = queue.recv().await {
        let mut bytes = first.0.body.get().len();
        let mut batch = vec![first];
        while batch.len() < WRITES_AT_ONCE
            && bytes < BYTES_AT_ONCE
            && let Ok(next) = queue.try_recv()
        {
            bytes += next.0.body.get().len();
            batch.push(next);
        }
        let (writes, replies): (Vec<Write>, Vec<_>) = batch.into_iter().unzip();
        let mut results = client.report_all(&writes).await.unwrap_or_default().into_iter();
        let mut unanswered = Vec::new();
        for reply in replies {
            match results.next().filter(|result| result.code < 500 && result.code != 429) {
                Some(result) => drop(reply.send(result)),
                None => unanswered.push(reply),
            }
        }
        failures = if unanswered.is_empty() { 0 } else { failures + 1 };
        if failures > 0 {
            tokio::time::sleep(retry_delay(failures)).await;
        }
    }
}
