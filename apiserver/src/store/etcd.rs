//! The store on etcd: one transaction per group, with a nested transaction for each write.
//!
//! etcd gives a whole transaction one revision, and each change needs a version of its own. So a version is
//! `revision × 256 + position`. A put stores its position in its value, and a deletion takes the position after the
//! previous change of its revision. Every transaction ends by putting the head key. After a restore, revisions are
//! shifted by a constant, so that every version is above those of the cluster before.

use std::sync::Arc;
use std::time::Instant;

use etcd_client::{Compare, CompareOp, GetOptions, GetResponse, KeyValue, Txn, TxnOp, TxnOpResponse, TxnResponse};
use futures::stream::BoxStream;
use tokio::sync::Mutex;

use super::etcd_members::{EtcdAccess, Members, Repeat};
use super::{Expect, FORMAT, Store, StoreError, Update, Version, Write, record};

pub(super) const POSITIONS: u64 = 256;
pub(super) const LAST_POSITION: u8 = 255;
/// What the format key holds until a restore is whole.
pub(super) const RESTORING: &str = "restoring";

#[derive(Clone)]
pub struct Etcd {
    pub(super) members: Arc<Members>,
    pub(super) keys: Arc<Keys>,
    /// Added to a revision to make its version.
    shift: i64,
    /// No revision before this one holds a whole store.
    pub(super) first_revision: i64,
    compacts: bool,
    last_head: Arc<Mutex<Option<Reading>>>,
}

/// When a reading of the head began, and what came of it.
type Reading = (Instant, Result<Version, StoreError>);

pub(super) struct Keys {
    pub format: String,
    /// Holds the version of its own revision. Only a restore writes it.
    pub base: String,
    /// What every other key starts with.
    pub data: String,
    pub head: String,
}

impl Keys {
    fn under(prefix: &str) -> Self {
        let key = |name: &str| format!("{}/{name}", prefix.trim_end_matches('/'));
        Self { format: key("format"), base: key("base"), data: key("data/"), head: key("data/head") }
    }
}

impl Etcd {
    /// As [`Self::open`], with no more than URLs.
    pub async fn connect(urls: &[String]) -> Result<Self, StoreError> {
        Self::open(&EtcdAccess { urls: urls.into(), ..EtcdAccess::default() }).await
    }

    /// Connects, and claims the key prefix for this format if it is new.
    pub async fn open(access: &EtcdAccess) -> Result<Self, StoreError> {
        let mut store = Self::unchecked(access)?;
        store.first_revision = store.check_format().await?;
        if let Some(entry) = store.entry(&store.keys.base).await? {
            let base = entry.value_str().ok().and_then(|text| text.parse::<i64>().ok());
            let base = base.ok_or_else(|| store.damaged(format!("{} is not a number", store.keys.base)))?;
            store.shift = (base / POSITIONS.cast_signed()).saturating_sub(entry.mod_revision());
        }
        Ok(store)
    }

    pub(super) fn unchecked(access: &EtcdAccess) -> Result<Self, StoreError> {
        let members = Members::new(access)?;
        let prefix = access.prefix.as_deref().unwrap_or("/drover");
        // Within another cluster's data, its keys would be taken for that cluster's own.
        if !prefix.starts_with('/') || prefix.split('/').any(|segment| segment == "data") {
            let cause = format!("the prefix {prefix:?} must start with a slash, and have no segment \"data\"");
            return Err(StoreError::Refused { store: members.name, cause });
        }
        Ok(Self {
            members: members.into(),
            keys: Keys::under(prefix).into(),
            shift: 0,
            first_revision: 1,
            compacts: !access.leaves_history,
            last_head: Arc::default(),
        })
    }

    /// Returns the revision at which the format was written.
    async fn check_format(&self) -> Result<i64, StoreError> {
        let (key, store) = (&*self.keys.format, self.name().into());
        // An etcd that is full refuses even a put whose condition does not hold.
        if self.entry(key).await?.is_none() {
            let claim = Txn::new().when([Compare::version(key, CompareOp::Equal, 0)]);
            self.transact(Repeat::Always, claim.and_then([TxnOp::put(key, FORMAT.to_string(), None)])).await?;
        }
        let stated = self.entry(key).await?;
        let text = stated.as_ref().and_then(|entry| entry.value_str().ok()).unwrap_or_default();
        match text.parse() {
            Ok(found) if found > FORMAT => Err(StoreError::Newer { store, found }),
            Ok(_) => Ok(stated.map_or(1, |entry| entry.mod_revision())),
            Err(_) if text == RESTORING => {
                Err(StoreError::Refused { store, cause: "a restore into it has not finished; run it again".into() })
            }
            Err(_) => Err(self.damaged(format!("{key} is not a number"))),
        }
    }

    pub(super) fn version_of(&self, revision: i64, position: u8) -> Version {
        let shifted = u64::try_from(revision.saturating_add(self.shift)).unwrap_or(0);
        shifted.saturating_mul(POSITIONS).saturating_add(position.into())
    }

    pub(super) fn revision_of(&self, version: Version) -> i64 {
        (version / POSITIONS).cast_signed().saturating_sub(self.shift)
    }

    pub(super) async fn get(&self, key: Vec<u8>, options: GetOptions) -> Result<GetResponse, StoreError> {
        let get = |client: etcd_client::Client| {
            let (key, options) = (key.clone(), options.clone());
            async move { client.kv_client().max_decoding_message_size(usize::MAX).get(key, Some(options)).await }
        };
        self.members.call(Repeat::Always, get).await
    }

    pub(super) async fn entry(&self, key: &str) -> Result<Option<KeyValue>, StoreError> {
        Ok(self.get(key.into(), GetOptions::new()).await?.take_kvs().pop())
    }

    pub(super) async fn transact(&self, repeat: Repeat, transaction: Txn) -> Result<TxnResponse, StoreError> {
        let send = |mut client: etcd_client::Client| {
            let transaction = transaction.clone();
            async move { client.txn(transaction).await }
        };
        self.members.call(repeat, send).await
    }

    pub(super) fn damaged(&self, cause: String) -> StoreError {
        StoreError::Damaged { store: self.name().into(), cause }
    }

    fn guarded(&self, write: &Write, position: u8) -> TxnOp {
        let key = format!("{}{}", self.keys.data, write.key);
        // Revision 0 would match a key that is absent. No key has revision 1.
        let at = |key: &str, version| Compare::mod_revision(key, CompareOp::Equal, self.revision_of(version).max(1));
        let expected = match write.expect {
            Expect::Anything => None,
            Expect::Absent => Some(Compare::mod_revision(&*key, CompareOp::Equal, 0)),
            Expect::At(version) => Some(at(&key, version)),
        };
        let fence = write.fence.as_ref().map(|(fence, version)| at(&format!("{}{fence}", self.keys.data), *version));
        // Deleting nothing makes no event, and so could have no version.
        let exists = write.value.is_none().then(|| Compare::mod_revision(&*key, CompareOp::Greater, 0));
        let conditions: Vec<Compare> = [expected, fence, exists].into_iter().flatten().collect();
        let operation =
            write.value.as_ref().map_or_else(|| TxnOp::delete(&*key, None), |value| put(&key, position, value));
        TxnOp::txn(Txn::new().when(conditions).and_then([operation]))
    }
}

pub(super) fn put(key: &str, position: u8, value: &[u8]) -> TxnOp {
    TxnOp::put(key, record::wrap(key.as_bytes(), &[&[position], value]), None)
}

#[async_trait::async_trait]
impl Store for Etcd {
    fn name(&self) -> &str {
        &self.members.name
    }

    // By default etcd takes 128 operations, nested ones included, and 1.5 MiB.
    fn group_limits(&self) -> (usize, usize) {
        (120, 1 << 20)
    }

    async fn commit(&self, writes: Vec<Write>) -> Result<Vec<Option<Version>>, StoreError> {
        let positioned = || writes.iter().zip(0..LAST_POSITION);
        let mut operations: Vec<TxnOp> = positioned().map(|(write, position)| self.guarded(write, position)).collect();
        operations.push(put(&self.keys.head, LAST_POSITION, &[]));
        let response = self.transact(Repeat::IfUnsent, Txn::new().and_then(operations)).await?;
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
                self.version_of(revision, position)
            })
        });
        Ok(versions.collect())
    }

    // One reading serves all who asked before it began, so a flood of reads does not reach etcd.
    async fn head(&self) -> Result<Version, StoreError> {
        let asked = Instant::now();
        let mut last = self.last_head.lock().await;
        if let Some((_, head)) = last.as_ref().filter(|(began, _)| *began > asked) {
            return head.clone();
        }
        let began = Instant::now();
        let entry = self.entry(&self.keys.head).await;
        let head = entry.map(|entry| entry.map_or(0, |entry| self.version_of(entry.mod_revision(), LAST_POSITION)));
        *last = Some((began, head.clone()));
        head
    }

    fn follow(&self) -> BoxStream<'static, Result<Update, StoreError>> {
        super::etcd_feed::follow(self.clone())
    }

    async fn compact(&self, version: Version) -> Result<(), StoreError> {
        // The revision of `version` may hold later changes too, so it has to stay in the history.
        let revision = self.revision_of(version.saturating_add(1)) - 1;
        let compact = |mut client: etcd_client::Client| async move {
            match client.compact(revision, None).await {
                Err(etcd_client::Error::GRpcStatus(status)) if status.message().contains("been compacted") => Ok(()),
                other => other.map(drop),
            }
        };
        if self.compacts { self.members.call(Repeat::Always, compact).await } else { Ok(()) }
    }
}
