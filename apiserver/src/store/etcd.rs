//! The store on etcd: one transaction per group, with a nested transaction for each write.
//!
//! etcd gives a whole transaction one revision, and each change needs a version of its own. So a version is
//! `revision × 256 + position`. A put stores its position in its value, and a deletion takes the position after the
//! previous change of its revision. Every transaction ends by putting the head key.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use etcd_client::{
    Client, Compare, CompareOp, ConnectOptions, GetOptions, GetResponse, KvClient, Txn, TxnOp, TxnOpResponse,
};
use futures::stream::BoxStream;

use super::{Expect, FORMAT, Store, StoreError, Update, Version, Write, record};

const FORMAT_KEY: &str = "/drover/format";
pub(super) const DATA_PREFIX: &str = "/drover/data/";
pub(super) const HEAD_KEY: &str = "/drover/data/head";
pub(super) const POSITIONS: u64 = 256;
pub(super) const LAST_POSITION: u8 = 255;
pub(super) const CALL_WITHIN: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Etcd(Arc<Members>);

struct Members {
    name: String,
    clients: Vec<Client>,
    /// The member in use. A failed call moves it on.
    current: AtomicUsize,
}

pub(super) fn version_of(revision: i64, position: u8) -> Version {
    revision.unsigned_abs().saturating_mul(POSITIONS).saturating_add(position.into())
}

pub(super) fn revision_of(version: Version) -> i64 {
    i64::try_from(version / POSITIONS).unwrap_or(i64::MAX)
}

impl Etcd {
    /// Connects, and claims the key prefix for this format if it is new.
    pub async fn connect(urls: &[String]) -> Result<Self, StoreError> {
        let name = format!("etcd at {}", urls.join(","));
        let unavailable = |cause: String| StoreError::Unavailable { store: name.clone(), cause };
        if urls.is_empty() || urls.iter().any(|url| url.starts_with("https://")) {
            return Err(unavailable("give URLs such as http://127.0.0.1:2379; TLS to etcd is not supported".into()));
        }
        let options = ConnectOptions::new()
            .with_connect_timeout(CALL_WITHIN)
            .with_keep_alive(Duration::from_secs(10), CALL_WITHIN)
            .with_keep_alive_while_idle(false);
        let mut clients = Vec::new();
        for url in urls {
            let client = Client::connect([url], Some(options.clone())).await;
            clients.push(client.map_err(|error| unavailable(describe(&error)))?);
        }
        let store = Self(Arc::new(Members { name, clients, current: 0.into() }));
        store.check_format().await?;
        Ok(store)
    }

    async fn check_format(&self) -> Result<(), StoreError> {
        let claim = Txn::new().when([Compare::version(FORMAT_KEY, CompareOp::Equal, 0)]).and_then([TxnOp::put(
            FORMAT_KEY,
            FORMAT.to_string(),
            None,
        )]);
        self.on_any_member(|mut kv| {
            let claim = claim.clone();
            async move { kv.txn(claim).await }
        })
        .await?;
        let stated = self.get(FORMAT_KEY.into(), GetOptions::new()).await?;
        match stated.kvs().first().and_then(|entry| entry.value_str().ok()?.parse().ok()) {
            Some(found) if found > FORMAT => Err(StoreError::Newer { store: self.0.name.clone(), found }),
            Some(_) => Ok(()),
            None => Err(self.damaged(format!("{FORMAT_KEY} is not a number"))),
        }
    }

    /// Runs one call on the member in use, within the deadline.
    pub(super) async fn call<T, F>(&self, call: impl FnOnce(Client) -> F) -> Result<T, StoreError>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        let Members { name, clients, current } = &*self.0;
        let used = current.load(Ordering::Relaxed);
        let cause = match tokio::time::timeout(CALL_WITHIN, call(clients[used].clone())).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(error)) => describe(&error),
            Err(_) => format!("no answer within {CALL_WITHIN:?}"),
        };
        let _ = current.compare_exchange(used, (used + 1) % clients.len(), Ordering::Relaxed, Ordering::Relaxed);
        Err(StoreError::Unavailable { store: name.clone(), cause })
    }

    /// For a call that is safe to repeat.
    async fn on_any_member<T, F>(&self, call: impl Fn(KvClient) -> F) -> Result<T, StoreError>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        let mut untried = self.0.clients.len();
        loop {
            let outcome = self.call(|client| call(client.kv_client().max_decoding_message_size(usize::MAX))).await;
            untried -= 1;
            if outcome.is_ok() || untried == 0 {
                return outcome;
            }
        }
    }

    pub(super) async fn get(&self, key: Vec<u8>, options: GetOptions) -> Result<GetResponse, StoreError> {
        self.on_any_member(|mut kv| {
            let (key, options) = (key.clone(), options.clone());
            async move { kv.get(key, Some(options)).await }
        })
        .await
    }

    pub(super) fn damaged(&self, cause: String) -> StoreError {
        StoreError::Damaged { store: self.0.name.clone(), cause }
    }
}

fn describe(error: &etcd_client::Error) -> String {
    let etcd_client::Error::GRpcStatus(status) = error else { return error.to_string() };
    let causes = std::iter::successors(std::error::Error::source(status), |cause| cause.source());
    causes.last().map_or_else(|| status.message().to_owned(), ToString::to_string)
}

fn put(key: &str, position: u8, value: &[u8]) -> TxnOp {
    TxnOp::put(key, record::wrap(key.as_bytes(), &[&[position], value]), None)
}

fn guarded(write: &Write, position: u8) -> TxnOp {
    let key = format!("{DATA_PREFIX}{}", write.key);
    // Revision 0 would match a key that is absent. No key has revision 1.
    let at = |key: &str, version: Version| Compare::mod_revision(key, CompareOp::Equal, revision_of(version).max(1));
    let expected = match write.expect {
        Expect::Anything => None,
        Expect::Absent => Some(Compare::mod_revision(&*key, CompareOp::Equal, 0)),
        Expect::At(version) => Some(at(&key, version)),
    };
    let fence = write.fence.as_ref().map(|(fence, version)| at(&format!("{DATA_PREFIX}{fence}"), *version));
    // Deleting nothing makes no event, and so could have no version.
    let exists = write.value.is_none().then(|| Compare::mod_revision(&*key, CompareOp::Greater, 0));
    let conditions: Vec<Compare> = [expected, fence, exists].into_iter().flatten().collect();
    let operation = write.value.as_ref().map_or_else(|| TxnOp::delete(&*key, None), |value| put(&key, position, value));
    TxnOp::txn(Txn::new().when(conditions).and_then([operation]))
}

#[async_trait::async_trait]
impl Store for Etcd {
    fn name(&self) -> &str {
        &self.0.name
    }

    // By default etcd takes 128 operations, nested ones included, and 1.5 MiB.
    fn group_limits(&self) -> (usize, usize) {
        (120, 1 << 20)
    }

    async fn commit(&self, writes: Vec<Write>) -> Result<Vec<Option<Version>>, StoreError> {
        let positioned = || writes.iter().zip(0..LAST_POSITION);
        let mut operations: Vec<TxnOp> = positioned().map(|(write, position)| guarded(write, position)).collect();
        operations.push(put(HEAD_KEY, LAST_POSITION, &[]));
        let response = self.call(|mut client| async move { client.txn(Txn::new().and_then(operations)).await }).await?;
        let revision = response.header().map_or(0, |header| header.revision());
        let results = response.op_responses();
        if results.len() != writes.len() + 1 {
            return Err(self.damaged(format!("it answered {} of {} writes", results.len(), writes.len())));
        }
        let mut next_position = 0;
        let versions = positioned().zip(results).map(|((write, position), result)| {
            matches!(result, TxnOpResponse::Txn(nested) if nested.succeeded()).then(|| {
                let position = if write.value.is_some() { position } else { next_position };
                next_position = position + 1;
                version_of(revision, position)
            })
        });
        Ok(versions.collect())
    }

    async fn head(&self) -> Result<Version, StoreError> {
        let head = self.get(HEAD_KEY.into(), GetOptions::new().with_keys_only()).await?;
        Ok(head.kvs().first().map_or(0, |entry| version_of(entry.mod_revision(), LAST_POSITION)))
    }

    fn follow(&self) -> BoxStream<'static, Result<Update, StoreError>> {
        super::etcd_feed::follow(self.clone())
    }

    async fn compact(&self, version: Version) -> Result<(), StoreError> {
        // The revision of `version` may hold later changes too, so it has to stay in the history.
        let revision = revision_of(version.saturating_add(1)) - 1;
        self.call(|mut client| async move {
            match client.compact(revision, None).await {
                Err(etcd_client::Error::GRpcStatus(status)) if status.message().contains("been compacted") => Ok(()),
                other => other.map(drop),
            }
        })
        .await
    }
}
