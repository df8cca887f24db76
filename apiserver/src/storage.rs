//! Joins a store, its group commit and its cache: writes go to the store, and come back through the cache.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use drover_schemas::Kind;
use drover_schemas::why::{Finding, Step};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use tokio::time::{sleep, timeout_at};

use crate::cache::{Cache, Encoded, Object, PRIVATE, SHARED, object_id};
use crate::error::ApiError;
use crate::seal::{KeyId, Keyring, Unsealed, is_sealed};
use crate::size;
use crate::store::group::Committer;
use crate::store::{Expect, Store, StoreError, Update, Version, Write};

/// How long a request waits for the store. Clients wait longer, so they hear the reason.
const STORE_WITHIN: Duration = Duration::from_secs(5);
/// For a store that is slow, and makes commits meanwhile.
const MOVING_STORE_WITHIN: Duration = Duration::from_millis(7500);
const TOUCH_EVERY: Duration = Duration::from_secs(1);
/// Well short of the time after which the other servers take this one for dead.
const OUT_OF_TOUCH_AFTER: Duration = Duration::from_secs(4);
const TIDY_EVERY: Duration = Duration::from_secs(5);
/// A compaction is a commit of its own, so a slow store makes at least this many others in between.
const COMMITS_PER_COMPACTION: u32 = 30;
/// Defragmenting is some twenty commits in a row, which only a store that is this quick makes within a request's wait.
const DEFRAGMENT_IF_COMMITS_WITHIN: Duration = Duration::from_millis(100);
const DEFRAGMENT_AGAIN_AFTER: Duration = Duration::from_secs(300);
/// The key that seals this record is the one that every server seals with.
const CLUSTER_KEY: &str = "private/cluster";

pub(crate) struct Storage {
    pub cache: Arc<Cache>,
    store: Arc<dyn Store>,
    committer: Committer,
    pub keys: Keyring,
    /// For each sealed value, the key that sealed it.
    sealed_by: Mutex<HashMap<String, KeyId>>,
    caught_up_at: Mutex<Instant>,
}

/// Why the cache has stopped following the store.
pub(crate) enum Stopped {
    OtherKey,
    Store(StoreError),
}

/// A key that must still be at a version for a write to be made.
pub(crate) type Fence = Option<(String, Version)>;

pub(crate) fn object_key(kind: &Kind, namespace: &str, name: &str) -> String {
    format!("{}/{}", kind.plural, object_id(namespace, name))
}

impl Storage {
    pub fn new(store: Arc<dyn Store>, keys: Keyring) -> Arc<Self> {
        Arc::new(Self {
            cache: Cache::new(),
            committer: Committer::start(store.clone()),
            store,
            keys,
            sealed_by: Mutex::default(),
            caught_up_at: Mutex::new(Instant::now()),
        })
    }

    /// Feeds the cache, and returns only when it must no longer be served.
    pub async fn follow(&self) -> Stopped {
        let mut updates = self.store.follow();
        loop {
            let outcome = match updates.next().await {
                Some(update) => update.map_err(Stopped::Store).and_then(|update| self.apply(update)),
                None => Err(self.damaged("its changes have ended".into())),
            };
            if let Err(stopped) = outcome {
                return stopped;
            }
        }
    }

    fn apply(&self, mut update: Update) -> Result<(), Stopped> {
        let mut sealed_by = self.sealed_by.lock();
        if update.is_snapshot {
            sealed_by.clear();
        }
        for change in update.changes.iter_mut().filter(|change| is_sealed(&change.key)) {
            let opened = change.value.as_ref().map(|sealed| self.keys.open(&change.key, sealed)).transpose();
            change.value = match opened {
                Ok(Some((id, value))) => {
                    sealed_by.insert(change.key.clone(), id);
                    Some(value.into())
                }
                Ok(None) => sealed_by.remove(&change.key).and(None),
                Err(Unsealed::OtherKey) => return Err(Stopped::OtherKey),
                Err(Unsealed::Damaged) => return Err(self.damaged(format!("{} cannot be decrypted", change.key))),
            };
        }
        drop(sealed_by);
        self.cache.apply(update).map_err(|key| self.damaged(format!("the value of {key} cannot be understood")))
    }

    fn damaged(&self, cause: String) -> Stopped {
        Stopped::Store(StoreError::Damaged { store: self.store.name().into(), cause })
    }

    pub fn key_in_use(&self) -> KeyId {
        self.sealed_by.lock().get(CLUSTER_KEY).copied().unwrap_or_else(|| self.keys.newest())
    }

    /// Makes every server seal with this key, and leaves nothing in the store that needs an earlier one.
    pub async fn adopt_key(&self, id: KeyId) -> Result<(), ApiError> {
        while self.key_in_use() != id {
            self.reseal(CLUSTER_KEY.into(), id).await?;
            self.catch_up().await?;
        }
        while self.reseal_rest().await? > 0 {
            self.catch_up().await?;
        }
        Ok(self.store.compact(self.cache.version()).await?)
    }

    /// Returns how many values it found sealed by another key than the one in use.
    async fn reseal_rest(&self) -> Result<usize, ApiError> {
        let id = self.key_in_use();
        let is_stale = |(key, by): &(&String, &KeyId)| **by != id && *key != CLUSTER_KEY;
        let stale: Vec<String> = self.sealed_by.lock().iter().filter(is_stale).map(|(key, _)| key.clone()).collect();
        let count = stale.len();
        futures::stream::iter(stale).map(|key| self.reseal(key, id)).buffer_unordered(32).try_collect::<()>().await?;
        Ok(count)
    }

    async fn reseal(&self, key: String, id: KeyId) -> Result<(), ApiError> {
        let Some((version, value)) = self.cache.stored(&key) else { return Ok(()) };
        let value = Some(self.keys.seal(id, &key, value.into()).map_err(ApiError::internal)?.into());
        let write = Write { key, expect: Expect::At(version), value, fence: None };
        self.in_time(async { Ok(self.committer.commit(write, None).await.map(drop)?) }).await
    }

    /// Keeps the store's history as short as the cache's, removes the shared values that nothing uses, and finishes
    /// a change of key.
    pub async fn tidy(&self) -> ! {
        let (mut compacted, mut failed_at) = (self.cache.floor(), None::<Instant>);
        loop {
            sleep(TIDY_EVERY.max(self.committer.pace.usual() * COMMITS_PER_COMPACTION)).await;
            let floor = self.cache.floor();
            if floor > compacted {
                match self.store.compact(floor).await {
                    Ok(()) => {
                        tracing::debug!("compacted the history up to version {floor}");
                        compacted = floor;
                    }
                    Err(error) => tracing::warn!("cannot compact the history: {error}"),
                }
            }
            if self.committer.pace.usual() <= DEFRAGMENT_IF_COMMITS_WITHIN
                && failed_at.is_none_or(|at| at.elapsed() >= DEFRAGMENT_AGAIN_AFTER)
                && let Err(error) = self.store.defragment().await
            {
                tracing::warn!("cannot give free space back: {error}");
                failed_at = Some(Instant::now());
            }
            // Whoever starts to use a value puts it again, which makes this deletion fail.
            let deletions = self.cache.unused_shared().into_iter().map(|(hash, version)| {
                let key = format!("{SHARED}/{hash}");
                self.committer.commit(Write { key, expect: Expect::At(version), value: None, fence: None }, None)
            });
            futures::future::join_all(deletions).await;
            if let Err(error) = self.reseal_rest().await {
                tracing::warn!("cannot encrypt every Secret with the key in use: {error}");
            }
        }
    }

    pub async fn keep_in_touch(&self) -> ! {
        loop {
            if self.catch_up().await.is_ok() {
                *self.caught_up_at.lock() = Instant::now();
            }
            sleep(TOUCH_EVERY).await;
        }
    }

    /// Fails if the cache may be far behind. Clients are then not reassured, so that they try another server.
    pub fn check_in_touch(&self) -> Result<(), StoreError> {
        let lost = || StoreError::Unavailable { store: self.store.name().into(), cause: "it does not answer".into() };
        (self.caught_up_at.lock().elapsed() < OUT_OF_TOUCH_AFTER).then_some(()).ok_or_else(lost)
    }

    /// Waits until the cache has every write that any server has acknowledged.
    pub async fn catch_up(&self) -> Result<(), ApiError> {
        self.in_time(async {
            self.cache.reach(self.store.head().await?).await;
            Ok(())
        })
        .await
    }

    /// Fails `work` with a 503 if the store keeps it waiting.
    pub async fn in_time<T>(&self, work: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
        let (began, mut work, mut limit) = (tokio::time::Instant::now(), std::pin::pin!(work), STORE_WITHIN);
        loop {
            match timeout_at(began + limit, &mut work).await {
                Ok(outcome) => return outcome,
                Err(_) if limit < MOVING_STORE_WITHIN && self.committer.pace.has_moved_since(began) => {
                    limit = MOVING_STORE_WITHIN;
                }
                Err(_) => break,
            }
        }
        crate::metrics::STORE_TIMEOUTS.inc();
        let slowness =
            self.committer.pace.slowness().map(|took| format!("; a commit takes {took:.1?}")).unwrap_or_default();
        let cause = format!("no answer within {limit:?}{slowness}");
        Err(StoreError::Unavailable { store: self.store.name().into(), cause }.into())
    }

    /// For every diagnosis, while commits are slow.
    pub fn slowness(&self) -> Option<Finding> {
        let (took, store) = (self.committer.pace.slowness()?, self.store.name());
        let text =
            format!("the disk of {store} is slow: a commit takes {took:.1?}, and every change waits for several");
        let advice = "move the store to a disk that syncs within milliseconds, or stop what else keeps its disk busy";
        let chain = vec![Step { about: "server".into(), text }];
        Some(Finding { reason: "SlowDisk".into(), chain, advice: vec![advice.into()], ..Finding::default() })
    }

    /// Replaces `before` by `after`. `None` if the store no longer has `before`, or the fence has moved.
    pub async fn swap(
        &self,
        key: String,
        before: Option<&Object>,
        after: Option<Encoded>,
        fence: Fence,
    ) -> Result<Option<Version>, ApiError> {
        after.as_ref().map_or(Ok(()), |object| size::check_stored(object.size()))?;
        let (json, shared) = after.map(|Encoded { json, shared }| (json, shared)).unzip();
        let shared = shared.flatten();
        let newly_used = shared.filter(|shared| before.and_then(Object::shared_hash) != Some(&shared.hash));
        let companion = newly_used.map(|shared| (format!("{SHARED}/{}", shared.hash), shared.json.clone()));
        self.commit(key, before.map(|object| object.version), json, fence, companion).await
    }

    pub fn private<T: DeserializeOwned>(&self, name: &str) -> Option<(Version, T)> {
        let (version, json) = self.cache.private(name)?;
        Some((version, serde_json::from_slice(&json).ok()?))
    }

    /// Writes one of the server's own records. False if it is no longer at the version `before`.
    pub async fn swap_private(
        &self,
        name: &str,
        before: Option<Version>,
        record: &impl Serialize,
    ) -> Result<bool, ApiError> {
        let json = serde_json::to_vec(record).map_err(ApiError::internal)?;
        Ok(self.in_time(self.commit(format!("{PRIVATE}/{name}"), before, Some(json), None, None)).await?.is_some())
    }

    /// Removes one of the server's own records, if it is still at this version.
    pub async fn remove_private(&self, name: &str, version: Version) -> Result<(), ApiError> {
        self.in_time(self.commit(format!("{PRIVATE}/{name}"), Some(version), None, None, None)).await.map(drop)
    }

    async fn commit(
        &self,
        key: String,
        before: Option<Version>,
        mut value: Option<Vec<u8>>,
        fence: Fence,
        companion: Option<(String, Bytes)>,
    ) -> Result<Option<Version>, ApiError> {
        if is_sealed(&key) {
            value = value
                .map(|value| self.keys.seal(self.key_in_use(), &key, value))
                .transpose()
                .map_err(ApiError::internal)?;
        }
        let value = value.map(|value| Bytes::from(value.into_boxed_slice()));
        let write = Write { key, expect: before.map_or(Expect::Absent, Expect::At), value, fence };
        let version = self.committer.commit(write, companion).await?;
        // The next write to this object then starts from what this one left.
        self.cache.reach(version.unwrap_or(0)).await;
        Ok(version)
    }
}
