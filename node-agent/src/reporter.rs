//! Sends the runners' writes: whatever queued during one request goes in the next.

use std::time::Duration;

use drover_client::{Client, retry_delay};
use drover_schemas::protocol::{Write, WriteResult};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

/// With the most events that an allocation's tasks usually have, this stays far below the server's limit.
const WRITES_AT_ONCE: usize = 200;
const BYTES_AT_ONCE: usize = 4 << 20;

/// A server that answers within this is not short of time.
const PROMPT: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A request with this many is full enough to need no pause.
const PLENTY: usize = 16;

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

/// A request costs a server more than the reports in it, so a busy one is sent fewer and fuller requests.
fn pause_after(writes: usize, answered_in: Duration) -> Duration {
    if writes >= PLENTY { Duration::ZERO } else { (4 * answered_in.saturating_sub(PROMPT)).min(LONGEST_PAUSE) }
}

/// The next request's writes. Until `pause_ends` it waits for plenty.
async fn gather(queue: &mut mpsc::UnboundedReceiver<Queued>, pause_ends: Instant) -> Option<Vec<Queued>> {
    let first = queue.recv().await?;
    let (mut bytes, mut batch) = (first.0.body.get().len(), vec![first]);
    while batch.len() < WRITES_AT_ONCE && bytes < BYTES_AT_ONCE {
        let next = match batch.len() < PLENTY && Instant::now() < pause_ends {
            true => timeout_at(pause_ends, queue.recv()).await.ok().flatten(),
            false => queue.try_recv().ok(),
        };
        let Some(next) = next else { break };
        bytes += next.0.body.get().len();
        batch.push(next);
    }
    Some(batch)
}

async fn send_all(client: Client, mut queue: mpsc::UnboundedReceiver<Queued>) {
    let (mut failures, mut pause_ends) = (0, Instant::now());
    while let Some(batch) = gather(&mut queue, pause_ends).await {
        let (writes, replies): (Vec<Write>, Vec<_>) = batch.into_iter().unzip();
        let sent = Instant::now();
        let results = client.report_all(&writes).await;
        let results = results.inspect_err(|error| tracing::debug!("a report is sent again: {error}"));
        let mut results = results.unwrap_or_default().into_iter();
        let mut unanswered = Vec::new();
        for reply in replies {
            match results.next().filter(|result| result.code < 500 && result.code != 429) {
                Some(result) => drop(reply.send(result)),
                None => unanswered.push(reply),
            }
        }
        failures = if unanswered.is_empty() { 0 } else { failures + 1 };
        pause_ends = Instant::now() + pause_after(writes.len(), sent.elapsed());
        if failures > 0 {
            tokio::time::sleep(retry_delay(failures)).await;
        }
    }
}
