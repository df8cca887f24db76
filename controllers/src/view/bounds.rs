//! What bounds the controllers' work: quotas, the hold after a restore, and the ends of tokens.

use std::sync::Arc;

use drover_schemas::{Amounts, Duration, LeaseSpec, QuotaSpec, QuotaStatus, Time};

use super::{Change, Handle, View, set};
use crate::Key;

pub(crate) struct QuotaRecord {
    pub handle: Arc<Handle>,
    pub hard: Amounts,
    pub status: QuotaStatus,
}

/// The Lease that a restore leaves.
pub(crate) struct Hold {
    pub handle: Arc<Handle>,
    pub since: Option<Time>,
    pub duration: Duration,
}

impl View {
    pub(super) fn apply_quota(&mut self, change: Change<'_>, due: &mut impl FnMut(Key)) -> serde_json::Result<()> {
        let Change { object, handle, exists, .. } = change;
        due(Key::Object(handle.uid.clone()));
        let QuotaSpec { hard } = object.spec()?;
        let record = QuotaRecord { handle, hard, status: object.status()? };
        let quotas = self.quotas.entry(object.namespace().into()).or_default();
        if quotas.get(object.name()).map(|before| before.hard) != exists.then_some(hard) {
            self.interests.room_was_freed(due);
        }
        set(quotas, object.name(), exists.then_some(record));
        if quotas.is_empty() {
            self.quotas.remove(object.namespace());
        }
        Ok(())
    }

    /// For a change in what a namespace has in use. With `wakes_waiting` it concerns the jobs that wait for room.
    pub(super) fn wake_quotas(&mut self, namespace: &str, wakes_waiting: bool, due: &mut impl FnMut(Key)) {
        let Some(quotas) = self.quotas.get(namespace) else { return };
        quotas.values().for_each(|quota| due(Key::Object(quota.handle.uid.clone())));
        if wakes_waiting {
            self.interests.room_was_freed(due);
        }
    }

    pub(super) fn apply_hold(&mut self, change: Change<'_>, due: &mut impl FnMut(Key)) -> serde_json::Result<()> {
        let Change { object, handle, exists, .. } = change;
        let LeaseSpec { acquire_time, lease_duration_seconds, .. } = object.spec()?;
        let duration = Duration::seconds(lease_duration_seconds.unwrap_or(0).unsigned_abs().into());
        self.hold =
            (exists && !handle.deleting).then(|| Hold { handle, since: acquire_time.map(|it| it.0.into()), duration });
        due(Key::Nodes);
        self.families.keys().cloned().map(Key::Job).for_each(&mut *due);
        self.nodes.names().cloned().map(Key::Node).for_each(&mut *due);
        self.volumes.keys().cloned().map(Key::Volume).for_each(&mut *due);
        self.ownership.uids().cloned().map(Key::Object).for_each(due);
        Ok(())
    }

    pub(super) fn apply_token(&mut self, change: Change<'_>, due: &mut impl FnMut(Key)) -> serde_json::Result<()> {
        let uid = &change.handle.uid;
        match change.exists {
            true => self.tokens.insert(uid.clone(), change.object.spec()?),
            false => self.tokens.remove(uid),
        };
        due(Key::Object(uid.clone()));
        Ok(())
    }
}
