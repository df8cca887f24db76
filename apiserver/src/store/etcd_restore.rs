//! Loads a snapshot into etcd. That takes many transactions, so the format key says when all of them are in.

use etcd_client::{Compare, CompareOp, DeleteOptions, Txn, TxnOp};

use super::etcd::{Etcd, LAST_POSITION, RESTORING, put};
use super::etcd_members::{EtcdAccess, Repeat};
use super::{Entry, FORMAT, Store, StoreError, Version};

impl Etcd {
    /// Fills a prefix that holds no cluster with these entries, at versions above `base`, and with no history.
    pub async fn restore(access: &EtcdAccess, base: Version, entries: Vec<Entry>) -> Result<(), StoreError> {
        let etcd = Self::unchecked(access)?;
        let keys = &etcd.keys;
        let refused = |cause: String| StoreError::Refused { store: etcd.name().into(), cause };
        let stated = etcd.entry(&keys.format).await?.and_then(|entry| entry.value_str().ok()?.parse().ok());
        if let Some(found) = stated.filter(|found| *found > FORMAT) {
            return Err(StoreError::Newer { store: etcd.name().into(), found });
        }
        // Every commit puts the head. Keys without it are what an earlier attempt has left.
        let is_unused = || Compare::version(&*keys.head, CompareOp::Equal, 0);
        let claim = Txn::new().when([is_unused()]).and_then([
            TxnOp::put(&*keys.format, RESTORING, None),
            TxnOp::put(&*keys.base, base.to_string(), None),
            TxnOp::delete(&*keys.data, Some(DeleteOptions::new().with_prefix())),
        ]);
        let claimed = etcd.transact(Repeat::IfUnsent, claim).await?;
        if !claimed.succeeded() {
            return Err(refused(format!("it holds a cluster under {}; restore under a new --etcd-prefix", keys.data)));
        }
        let revision = claimed.header().map_or(0, |header| header.revision());
        let step = async |operations: Vec<TxnOp>| {
            let is_ours = Compare::mod_revision(&*keys.format, CompareOp::Equal, revision);
            let transaction = Txn::new().when([is_ours, is_unused()]).and_then(operations);
            let is_made = etcd.transact(Repeat::IfUnsent, transaction).await?.succeeded();
            is_made.then_some(()).ok_or_else(|| refused("something else has begun to write to it".into()))
        };
        let (most_writes, most_bytes) = etcd.group_limits();
        let (mut entries, size) = (entries.into_iter().peekable(), |(key, value): &Entry| key.len() + value.len());
        while entries.peek().is_some() {
            let (mut operations, mut bytes) = (Vec::new(), 0);
            for position in (0..LAST_POSITION).take(most_writes) {
                let Some(entry) = entries.next_if(|it| position == 0 || bytes + size(it) <= most_bytes) else { break };
                bytes += size(&entry);
                operations.push(put(&format!("{}{}", keys.data, entry.0), position, &entry.1));
            }
            step(operations).await?;
        }
        step(vec![TxnOp::put(&*keys.format, FORMAT.to_string(), None), put(&keys.head, LAST_POSITION, &[])]).await
    }
}
