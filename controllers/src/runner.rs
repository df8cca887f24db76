//! The leader's loop: take in changes, plan what is due, and write.

use std::pin::pin;
use std::time::Instant;

use drover_client::{Client, Error};
use drover_schemas::protocol::{DEPOSED, MAX_WRITES_PER_REQUEST, WriteResult};
use futures::future::{BoxFuture, OptionFuture};
use futures::{FutureExt, StreamExt};
use kube::Api;
use kube::runtime::watcher::{self, Event};

use crate::leader::Leadership;
use crate::{Agenda, Batch, Config, Now, Observed};

/// How many changes are taken in before planning gets a turn.
const CHANGES_AT_ONCE: usize = 1024;

/// What became of a round's writes.
struct Sent {
    batch: Batch,
    /// `None` where the outcomes are unknown.
    results: Option<Vec<WriteResult>>,
    /// The term in which they are settled. `None` if this leader is deposed.
    term: Option<u64>,
}

/// Returns when this leader is deposed.
pub(crate) async fn lead(client: &Client, config: &Config, leadership: &Leadership) {
    let changes = drover_client::watch(Api::<Observed>::all(client.kube()), watcher::Config::default());
    let mut changes = pin!(changes.ready_chunks(CHANGES_AT_ONCE));
    let mut agenda = Agenda::new(config.clone());
    agenda.await_version(leadership.term());
    let mut sending: Option<BoxFuture<'_, Sent>> = None;
    while leadership.is_fresh() {
        if sending.is_none() {
            let batch = agenda.plan(Now::read());
            sending = (!batch.writes.is_empty()).then(|| send(client, leadership, batch).boxed());
        }
        let turn = agenda.next_turn(Instant::now()).filter(|_| sending.is_none());
        tokio::select! {
            Some(events) = changes.next() => events.into_iter().for_each(|event| observe(&mut agenda, event)),
            Some(Sent { batch, results, term }) = OptionFuture::from(sending.as_mut()) => {
                sending = None;
                let Some(term) = term else { return };
                agenda.await_version(term);
                agenda.account(batch, results.as_deref(), Now::read());
            }
            Some(()) = OptionFuture::from(turn.map(|turn| tokio::time::sleep_until(turn.into()))) => {}
        }
    }
}

async fn send(client: &Client, leadership: &Leadership, batch: Batch) -> Sent {
    let results = async {
        let mut results = Vec::new();
        for writes in batch.writes.chunks(MAX_WRITES_PER_REQUEST) {
            results.extend(client.write_all(writes, Some(leadership.term())).await?);
        }
        Ok::<_, Error>(results)
    }
    .await;
    let results = results.inspect_err(|error| tracing::warn!("the controllers cannot write: {error}")).ok();
    let term = match &results {
        Some(results) if results.iter().any(|result| result.reason == DEPOSED) => None,
        Some(results) if results.iter().all(|result| result.code < 500) => Some(leadership.term()),
        // A write that timed out may still land, on capacity that the next round would take for free.
        _ => leadership.settle().await,
    };
    Sent { batch, results, term }
}

fn observe(agenda: &mut Agenda, event: Result<Event<Observed>, Error>) {
    match event {
        Ok(Event::InitApply(object) | Event::Apply(object)) => agenda.observe(&object, true, Instant::now()),
        Ok(Event::Delete(object)) => agenda.observe(&object, false, Instant::now()),
        Ok(Event::Init) => agenda.begin_list(),
        Ok(Event::InitDone) => agenda.end_list(),
        Err(error) => tracing::debug!("the controllers' watch starts again: {error}"),
    }
}
