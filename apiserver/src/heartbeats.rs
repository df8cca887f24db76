//! Which nodes this server hears. Heartbeats are not stored: the server publishes only whom it misses, on its Lease.
//!
//! Silence is measured on a clock that starts with the server and stands still while the server does, so a restart or
//! a pause of the control plane is never held against a node.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use drover_schemas::names::SYSTEM_NAMESPACE;
use drover_schemas::protocol::{
    KEYS_ANNOTATION, LONGEST_HEARTBEAT, PEER_URLS_ANNOTATION, SERVER_LEASE_PREFIX, SILENT_NODES_ANNOTATION,
    SPEC_LEVEL_ANNOTATION, VERSION_ANNOTATION,
};
use drover_schemas::{Kind, Lease, Node, SPEC_LEVEL};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{MissedTickBehavior, interval, sleep};

use crate::cache::{Event, EventType, Filter};
use crate::error::ApiError;
use crate::storage::Storage;
use crate::writer::Writer;

const TICK: Duration = Duration::from_millis(250);
/// Longer than a leader goes on without its store, so that an outage cannot make a live server look dead to it.
const SHORTEST_LEASE: Duration = Duration::from_secs(10);

pub(crate) struct Heartbeats {
    pub timeout: Duration,
    pub lease_name: String,
    /// For the other servers, separated by commas.
    urls: String,
    roll: Mutex<Roll>,
}

/// Which nodes one server has heard, and when.
#[derive(Default)]
pub struct Roll {
    /// For how long this server has been able to listen.
    clock: Duration,
    nodes: BTreeMap<String, Entry>,
}

struct Entry {
    session: u64,
    ready: bool,
    heard_at: Duration,
}

impl Roll {
    pub fn advance(&mut self, elapsed: Duration) {
        self.clock += elapsed.min(2 * TICK);
    }

    /// A new session counts as a heartbeat: the agent has just written it, if through another server.
    pub fn observe(&mut self, name: &str, session: u64, ready: bool) {
        let known = self.nodes.get(name).filter(|entry| entry.session == session);
        let heard_at = known.map_or(self.clock, |entry| entry.heard_at);
        self.nodes.insert(name.to_owned(), Entry { session, ready, heard_at });
    }

    /// Returns whether the node is marked ready.
    pub fn hear(&mut self, node: &str) -> bool {
        self.nodes.get_mut(node).is_some_and(|entry| {
            entry.heard_at = self.clock;
            entry.ready
        })
    }

    /// As the server's Lease lists them.
    pub fn silent(&self, timeout: Duration) -> String {
        let silent = self.nodes.iter().filter(|(_, entry)| entry.ready && self.clock - entry.heard_at >= timeout);
        silent.map(|(name, entry)| format!("{name}:{}", entry.session)).collect::<Vec<_>>().join(",")
    }
}

impl Heartbeats {
    pub fn new(server_id: &str, urls: &[String], timeout: Duration) -> Self {
        Self {
            timeout,
            lease_name: format!("{SERVER_LEASE_PREFIX}{server_id}"),
            urls: urls.join(","),
            roll: Mutex::default(),
        }
    }

    /// How long a heartbeat is held before it is answered, which is the agent's cue for the next.
    pub fn interval(&self) -> Duration {
        (self.timeout / 5).min(LONGEST_HEARTBEAT.into())
    }

    /// Returns whether the node is marked ready.
    pub fn hear(&self, node: &str) -> bool {
        self.roll.lock().hear(node)
    }

    /// For how long this server has not heard each ready node.
    pub fn silences(&self) -> Vec<(String, Duration)> {
        let roll = self.roll.lock();
        roll.nodes
            .iter()
            .filter(|(_, it)| it.ready)
            .map(|(name, it)| (name.clone(), roll.clock - it.heard_at))
            .collect()
    }

    /// Runs the clock, and keeps the roll in step with the Nodes.
    pub async fn keep_roll(&self, storage: &Storage) -> ! {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut last_tick = Instant::now();
        loop {
            let Ok(mut nodes) = storage.cache.watch(Filter::of_kind(Kind::of::<Node>()), None) else { continue };
            self.roll.lock().nodes.clear();
            std::mem::take(&mut nodes.backlog).iter().for_each(|event| self.observe(event));
            loop {
                tokio::select! {
                    event = nodes.live.next() => match event {
                        Some(event) => self.observe(&event),
                        None => break,
                    },
                    _ = ticks.tick() => self.roll.lock().advance(std::mem::replace(&mut last_tick, Instant::now()).elapsed()),
                }
            }
        }
    }

    fn observe(&self, event: &Event) {
        match event.object.parse::<Node>().ok().filter(|_| event.kind != EventType::Deleted) {
            Some(Node { status, .. }) => {
                self.roll.lock().observe(event.object.name(), status.session, status.is_ready())
            }
            None => drop(self.roll.lock().nodes.remove(event.object.name())),
        }
    }

    /// Publishes each change, and renews the Lease in between.
    pub async fn keep_published(&self, writer: &Writer) -> ! {
        let mut published = Some((String::new(), Instant::now()));
        loop {
            sleep(TICK).await;
            let silent = self.roll.lock().silent(self.timeout);
            if published.as_ref().is_none_or(|(last, at)| *last != silent || at.elapsed() >= self.lease_duration() / 4)
            {
                published = self.publish(writer, &silent).await.ok().map(|()| (silent, Instant::now()));
            }
        }
    }

    pub async fn publish(&self, writer: &Writer, silent: &str) -> Result<(), ApiError> {
        // A key that has been copied in is announced, so that a rotation can go on.
        let keys = &writer.storage.keys;
        let _ = keys.reload();
        let lease = json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"annotations": {
                SILENT_NODES_ANNOTATION: silent,
                PEER_URLS_ANNOTATION: self.urls,
                VERSION_ANNOTATION: env!("CARGO_PKG_VERSION"),
                SPEC_LEVEL_ANNOTATION: SPEC_LEVEL.to_string(),
                KEYS_ANNOTATION: keys.filed().iter().map(hex::encode).collect::<Vec<_>>().join(","),
            }},
            "spec": {
                "holderIdentity": self.lease_name,
                "leaseDurationSeconds": self.lease_duration().as_secs(),
                "renewTime": MicroTime(jiff::Timestamp::now()),
            },
        });
        writer.put(Kind::of::<Lease>(), SYSTEM_NAMESPACE, &self.lease_name, lease).await
    }

    fn lease_duration(&self) -> Duration {
        self.timeout.max(SHORTEST_LEASE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(10);

    fn roll_after(ticks: u32) -> Roll {
        let mut roll = Roll::default();
        roll.observe("a", 1, true);
        roll.observe("down", 1, false);
        (0..ticks).for_each(|_| roll.advance(TICK));
        roll
    }

    #[test]
    fn a_ready_node_is_silent_after_the_timeout() {
        assert_eq!(roll_after(39).silent(TIMEOUT), "");
        assert_eq!(roll_after(40).silent(TIMEOUT), "a:1");
    }

    #[test]
    fn a_pause_of_the_server_is_not_held_against_a_node() {
        let mut roll = roll_after(4);
        roll.advance(Duration::from_secs(3600));
        assert_eq!(roll.silent(TIMEOUT), "");
    }

    #[test]
    fn only_a_new_session_ends_a_silence_without_a_heartbeat() {
        let mut roll = roll_after(40);
        roll.observe("a", 1, true);
        assert_eq!(roll.silent(TIMEOUT), "a:1");
        roll.observe("a", 2, true);
        assert_eq!(roll.silent(TIMEOUT), "");
    }
}
