//! Follows etcd: a snapshot, and then one watch that is replaced when it breaks or falls silent.

use bytes::Bytes;
use etcd_client::{Event, EventType, GetOptions, KeyValue, WatchOptions, WatchStream};
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::etcd::{Etcd, LAST_POSITION};
use super::etcd_members::{CALL_WITHIN, Repeat};
use super::{Change, Store, StoreError, Update, Version, record};

/// How much history a starting server replays. etcd sends old revisions at about this many a second.
const REPLAYED_REVISIONS: i64 = 10_000;
const PAGE: i64 = 500;

pub(super) fn follow(etcd: Etcd) -> BoxStream<'static, Result<Update, StoreError>> {
    let feed = Feed { etcd, next: Next::Start, version: 0, head: 0, watch: None };
    futures::stream::try_unfold(feed, |mut feed| async move { Ok(Some((feed.next_update().await?, feed))) }).boxed()
}

struct Feed {
    etcd: Etcd,
    next: Next,
    version: Version,
    /// The version of the head key, as last seen.
    head: Version,
    watch: Option<Watch>,
}

/// With the token that is cancelled when its connection is given up.
type Watch = (WatchStream, CancellationToken);

#[derive(Clone, Copy)]
enum Next {
    Start,
    /// A snapshot of the present, because the history cannot be followed.
    Snapshot,
    Changes,
}

impl Feed {
    async fn next_update(&mut self) -> Result<Update, StoreError> {
        let mut failures = 0;
        loop {
            let step = match self.next {
                Next::Start => self.start().await,
                Next::Snapshot => self.snapshot(0).await.map(Some),
                Next::Changes => self.changes().await,
            };
            match step {
                Ok(Some(update)) => {
                    (self.next, self.version) = (Next::Changes, update.version);
                    return Ok(update);
                }
                Ok(None) => {}
                Err(error) if error.may_pass() => {
                    if failures == 0 {
                        tracing::warn!("{error}; trying again");
                    }
                    failures += 1;
                    sleep(drover_client::retry_delay(failures)).await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Starts in the past, so that watches can resume across a server's restart.
    async fn start(&mut self) -> Result<Option<Update>, StoreError> {
        let head = self.etcd.head().await?;
        self.next = Next::Snapshot;
        if head == 0 {
            return Ok(None);
        }
        let mut oldest = (self.etcd.revision_of(head) - REPLAYED_REVISIONS).max(self.etcd.first_revision);
        if let Ok(update) = self.snapshot(oldest).await {
            return Ok(Some(update));
        }
        // Only a refused watch tells how far etcd is compacted.
        let (mut probe, _) = self.watch_from(oldest).await?;
        for _created_then_refused in 0..2 {
            if let Ok(Ok(Some(response))) = timeout(CALL_WITHIN, probe.message()).await {
                oldest = oldest.max(response.compact_revision());
            }
        }
        Ok(self.snapshot(oldest).await.ok())
    }

    /// Revision 0 is the present.
    async fn snapshot(&mut self, mut revision: i64) -> Result<Update, StoreError> {
        let keys = self.etcd.keys.clone();
        let end = format!("{}0", keys.data.trim_end_matches('/'));
        let (mut changes, mut from, mut head) = (Vec::new(), keys.data.as_bytes().to_vec(), 0);
        loop {
            let options = GetOptions::new().with_range(&*end).with_revision(revision).with_limit(PAGE);
            let page = self.etcd.get(from, options).await?;
            if revision == 0 {
                revision = page.header().map_or(0, |header| header.revision());
            }
            for entry in page.kvs() {
                let key = String::from_utf8_lossy(entry.key());
                let (_, change) = put(&self.etcd, entry)
                    .ok_or_else(|| self.etcd.damaged(format!("the checksum of {key} is wrong")))?;
                if key == keys.head { head = change.version } else { changes.push(change) }
            }
            match page.kvs().last().filter(|_| page.more()) {
                Some(last) => from = [last.key(), &[0]].concat(),
                None => break,
            }
        }
        self.advance_head(head)?;
        self.watch = None;
        Ok(Update { is_snapshot: true, changes, version: self.etcd.version_of(revision, LAST_POSITION) })
    }

    async fn watch_from(&self, revision: i64) -> Result<Watch, StoreError> {
        let options = WatchOptions::new().with_prefix().with_start_revision(revision);
        let open = |client: etcd_client::Client| {
            let (prefix, options) = (self.etcd.keys.data.clone(), Some(options.clone()));
            async move { client.watch_client().max_decoding_message_size(usize::MAX).watch(prefix, options).await }
        };
        self.etcd.members.open(Repeat::Always, open).await
    }

    async fn changes(&mut self) -> Result<Option<Update>, StoreError> {
        let (mut watch, given_up) = match self.watch.take() {
            Some(watch) => watch,
            // From the revision that it already has: on etcd 3.4, a watch that starts exactly where the history was
            // compacted misses that revision's deletions. This way such a watch is refused.
            None => self.watch_from(self.etcd.revision_of(self.version)).await?,
        };
        let response = match timeout(CALL_WITHIN, given_up.run_until_cancelled(watch.message())).await {
            Ok(Some(Ok(Some(response)))) => response,
            Ok(None) => return Err(self.unavailable("its connection has fallen silent")),
            Ok(_) => return Err(self.unavailable("its watch ended")),
            Err(_silence) => {
                let head = self.etcd.head().await?;
                if head <= self.head {
                    self.advance_head(head)?;
                    self.watch = Some((watch, given_up));
                }
                return Ok(None);
            }
        };
        if response.compact_revision() > 0 {
            self.next = Next::Snapshot;
            return Ok(None);
        }
        if response.canceled() {
            return Err(self.unavailable(response.cancel_reason()));
        }
        self.watch = Some((watch, given_up));
        let events = response.events();
        let fresh = &events[events.partition_point(|event| revision(event) <= self.etcd.revision_of(self.version))..];
        let Some(last) = fresh.last() else { return Ok(None) };
        let Some(changes) = commits(&self.etcd, fresh) else {
            tracing::warn!(
                "something other than Drover has changed keys under {}; reading them all again",
                self.etcd.keys.data
            );
            self.next = Next::Snapshot;
            return Ok(None);
        };
        self.advance_head(self.etcd.version_of(revision(last), LAST_POSITION))?;
        Ok(Some(Update { is_snapshot: false, changes, version: self.head }))
    }

    fn advance_head(&mut self, head: Version) -> Result<(), StoreError> {
        if head < self.head {
            return Err(self.etcd.damaged("it has lost writes that it had acknowledged; was it emptied?".into()));
        }
        self.head = head;
        Ok(())
    }

    fn unavailable(&self, cause: &str) -> StoreError {
        StoreError::Unavailable { store: self.etcd.name().into(), cause: cause.into() }
    }
}

fn revision(event: &Event) -> i64 {
    event.kv().map_or(0, KeyValue::mod_revision)
}

/// The changes of whole revisions. `None` unless each of them is an intact commit of ours.
fn commits(etcd: &Etcd, events: &[Event]) -> Option<Vec<Change>> {
    let mut changes = Vec::new();
    for commit in events.chunk_by(|a, b| revision(a) == revision(b)) {
        let (head, events) = commit.split_last()?;
        head.kv().filter(|entry| entry.key() == etcd.keys.head.as_bytes() && head.event_type() == EventType::Put)?;
        let mut next_position = 0;
        for event in events {
            let (position, change) = match event.event_type() {
                EventType::Put => put(etcd, event.kv()?)?,
                EventType::Delete => (next_position, change(etcd, event.kv()?, next_position, None)?),
            };
            next_position = position.checked_add(1)?;
            changes.push(change);
        }
    }
    Some(changes)
}

fn put(etcd: &Etcd, entry: &KeyValue) -> Option<(u8, Change)> {
    let (position, value) = record::unwrap(entry.key(), entry.value())?.split_first()?;
    Some((*position, change(etcd, entry, *position, Some(Bytes::copy_from_slice(value)))?))
}

fn change(etcd: &Etcd, entry: &KeyValue, position: u8, value: Option<Bytes>) -> Option<Change> {
    let key = entry.key_str().ok()?.strip_prefix(&etcd.keys.data)?.to_owned();
    Some(Change { key, version: etcd.version_of(entry.mod_revision(), position), value })
}
