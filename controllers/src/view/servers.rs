//! The servers, as their Leases show them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_schemas::protocol::{SERVER_LEASE_PREFIX, SILENT_NODES_ANNOTATION, SPEC_LEVEL_ANNOTATION};
use drover_schemas::{LeaseSpec, SPEC_LEVEL};

use super::{Change, Handle, View, set};
use crate::Key;

/// What one server last said about itself, and about the nodes that it does not hear.
pub(crate) struct ServerRecord {
    pub handle: Arc<Handle>,
    /// The session of each, by its name.
    pub silent: BTreeMap<String, u64>,
    /// By our own clock, since the server's may differ.
    pub expires: Instant,
    is_of_earlier_release: bool,
}

impl View {
    /// Whether a server may still be running that lacks fields of this release.
    pub(crate) fn has_earlier_server(&self) -> bool {
        self.servers.values().any(|server| server.is_of_earlier_release)
    }

    /// For any Lease of the system's namespace.
    pub(super) fn apply_server(&mut self, change: Change<'_>, due: &mut impl FnMut(Key)) -> serde_json::Result<()> {
        let Change { object, handle, exists, now } = change;
        let says = |annotation: &str| object.metadata.annotations.as_ref()?.get(annotation);
        let LeaseSpec { lease_duration_seconds, renew_time, .. } = object.spec()?;
        let entry =
            |text: &str| text.split_once(':').and_then(|(name, session)| Some((name.into(), session.parse().ok()?)));
        let live = says(SILENT_NODES_ANNOTATION).zip(lease_duration_seconds).map(|(listed, seconds)| ServerRecord {
            handle: handle.clone(),
            silent: listed.split(',').filter_map(entry).collect(),
            expires: now + Duration::from_secs(seconds.unsigned_abs().into()),
            is_of_earlier_release: says(SPEC_LEVEL_ANNOTATION)
                .is_some_and(|level| level.parse().is_ok_and(|level: u32| level < SPEC_LEVEL)),
        });
        let is_dead = exists && live.is_none() && object.name().starts_with(SERVER_LEASE_PREFIX);
        let renewed = renew_time.map_or(handle.created, |time| time.0.into());
        set(&mut self.dead_servers, object.name(), is_dead.then_some((handle, renewed)));
        let had_earlier_server = self.has_earlier_server();
        set(&mut self.servers, object.name(), live.filter(|_| exists));
        if had_earlier_server && !self.has_earlier_server() {
            // The folders of host volumes can be recorded now.
            self.volumes.keys().cloned().map(Key::Volume).for_each(&mut *due);
        }
        due(Key::Nodes);
        Ok(())
    }
}
