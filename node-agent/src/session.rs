//! The node's standing with the server: joining, declaring the Node ready, and heartbeats.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use drover_client::{Client, Deadlines, Error, retry_delay};
use drover_schemas::names::FIRST_LABELS_ANNOTATION;
use drover_schemas::protocol::{HeartbeatReply, LENIENTLY};
use drover_schemas::{AGENT_STOPPED, Condition, Node, NodeSpec, NodeStatus, ObjectMeta, Time, attributes};
use http::Method;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::watch;

use crate::runner::Host;
use crate::steward::{Moment, Shortage};
use crate::sync::Allocations;

const NODES: &str = "/apis/drover.dev/v1/nodes";
const BEAT_WHILE_DECLARING: std::time::Duration = std::time::Duration::from_secs(2);

/// What the agent says about its node.
#[derive(Clone, PartialEq)]
pub(crate) struct Profile {
    pub facts: BTreeMap<String, String>,
    /// Without conditions and session.
    pub status: NodeStatus,
    pub complaints: Vec<String>,
    pub disk_pressure: Option<String>,
    pub shortage: Option<Shortage>,
}

pub(crate) struct Session {
    pub client: Client,
    /// Set when the Node is created. From then on they are the operator's.
    pub first_labels: BTreeMap<String, String>,
    pub profile: watch::Receiver<Profile>,
    pub allocations: Arc<Allocations>,
    pub host: Arc<Host>,
    pub ready: watch::Sender<bool>,
    /// Set once the agent drains its node in order to exit.
    pub is_leaving: AtomicBool,
}

impl Session {
    pub fn path(&self, rest: &str) -> String {
        self.host.credential.path(rest)
    }

    pub async fn follow_allocations(self: Arc<Self>) {
        // Before that, its credential may not be valid yet.
        let _ = self.ready.subscribe().wait_for(|ready| *ready).await;
        self.allocations.clone().follow().await;
    }

    pub async fn keep(self: Arc<Self>) {
        let (mut failures, mut complaint, mut is_declared) = (0, None, false);
        let mut profile = self.profile.clone();
        self.client.expect_retries();
        loop {
            is_declared &= !profile.borrow_and_update().has_changed();
            let sent = Moment::now();
            let outcome = if is_declared { self.beat().await } else { self.declare_audibly().await.map(|()| true) };
            match outcome {
                Ok(is_ready) => {
                    self.host.contact.lock().hear(sent, Moment::now(), is_ready);
                    if complaint.take().is_some() {
                        tracing::info!("node {} is in touch with the server", self.host.credential.node);
                    }
                    // The server's roll trails the Node by a moment, so a repeated "not ready" is given time.
                    failures = if is_ready && is_declared { 0 } else { failures + u32::from(!is_ready) };
                    if !is_ready {
                        tokio::time::sleep(retry_delay(failures)).await;
                    }
                    is_declared = is_ready;
                    self.ready.send_replace(is_ready);
                }
                Err(error) => {
                    is_declared &= error.code() != Some(401);
                    // A server without its store cannot take the declaration, but it counts the silence.
                    if !is_declared && error.code() == Some(503) {
                        let _ = self.beat().await;
                    }
                    let text = error.to_string();
                    if complaint.replace(text.clone()).as_ref() != Some(&text) {
                        tracing::warn!("{text} (the agent keeps trying, and its tasks keep running)");
                    }
                    failures += 1;
                    tokio::time::sleep(retry_delay(failures)).await;
                }
            }
        }
    }

    /// Returns whether the server has the node down as ready. The server holds its answer until the next is due.
    async fn beat(self: &Arc<Self>) -> Result<bool, Error> {
        let trusted = hex::encode(self.host.credential.authorities.borrow().latest());
        let mut request =
            Client::request(Method::POST, &self.path(&format!("/heartbeat?authority={trusted}")), None::<&()>)?;
        request.extensions_mut().insert(Deadlines::PACED);
        let HeartbeatReply { ready, calls, authority, node_timeout } = self.client.fetch(request).await?;
        self.host.contact.lock().node_timeout = node_timeout.map(Into::into);
        for call in calls {
            let session = self.clone();
            tokio::spawn(async move {
                if let Err(error) = crate::calls::answer(&session, call).await {
                    tracing::debug!("a call ended early: {error}");
                }
            });
        }
        if let Some(hash) = authority {
            self.host.credential.learn(&hash)?;
        }
        Ok(ready)
    }

    /// A declaration is several writes, which on a slow store take longer than a node may be silent.
    async fn declare_audibly(self: &Arc<Self>) -> Result<(), Error> {
        let keep_beating = async {
            loop {
                tokio::time::sleep(BEAT_WHILE_DECLARING).await;
                let _ = self.beat().await;
            }
        };
        tokio::select! {
            outcome = self.declare() => outcome,
            never = keep_beating => never,
        }
    }

    /// Joins and creates the Node where that is needed, brings it up to date, and starts a new session.
    async fn declare(&self) -> Result<(), Error> {
        let Profile { facts, status, complaints, disk_pressure, shortage } = &self.profile.borrow().clone();
        let mut found = self.client.get::<Node>(&self.path("")).await;
        if found.as_ref().is_err_and(|error| error.code() == Some(401)) {
            self.host.credential.join().await?;
            found = self.client.get(&self.path("")).await;
        }
        let mut node = match found {
            Err(error) if error.code() == Some(404) => {
                let labels = facts.clone().into_iter().chain(self.first_labels.clone()).collect();
                let annotations = Some([(FIRST_LABELS_ANNOTATION.into(), json!(self.first_labels).to_string())].into());
                let metadata = ObjectMeta {
                    name: Some(self.host.credential.node.clone()),
                    labels: Some(labels),
                    annotations,
                    ..ObjectMeta::default()
                };
                self.client
                    .call(Method::POST, &format!("{NODES}{LENIENTLY}"), &Node::new(metadata, NodeSpec::default()))
                    .await?
            }
            other => crate::shutdown::lift(self, other?).await?,
        };
        let keys = node.metadata.labels.iter().flat_map(BTreeMap::keys);
        let stale = keys.filter(|key| attributes::is_lapsed(key, facts, &status.drivers)).map(|key| (key, None));
        let changed = facts.iter().filter(|(key, value)| drover_schemas::names::label(&node.metadata, key) != *value);
        let labels: BTreeMap<_, _> = changed.map(|(key, value)| (key, Some(value))).chain(stale).collect();
        if !labels.is_empty() {
            node = self.client.call(Method::PATCH, &self.path(""), &json!({"metadata": {"labels": labels}})).await?;
        }
        let (mut conditions, now) = (node.status.conditions, Time::now());
        conditions.set(Condition::READY, true, "", "", now);
        conditions.set(Condition::DEGRADED, !complaints.is_empty(), "", &complaints.join("; "), now);
        conditions.set(
            Condition::DISK_PRESSURE,
            disk_pressure.is_some(),
            "",
            disk_pressure.as_deref().unwrap_or_default(),
            now,
        );
        match shortage {
            Some(it) => conditions.set(Condition::EXHAUSTED, true, it.resource.name(), &it.message, now),
            None => conditions.remove(Condition::EXHAUSTED),
        }
        node.status = NodeStatus { conditions, session: node.status.session.wrapping_add(1), ..status.clone() };
        self.put_status(node).await
    }

    /// Says that the agent is going on purpose: the node gets no new work, and its allocations get a grace.
    pub async fn leave(&self) -> Result<(), Error> {
        let mut node: Node = self.client.get(&self.path("")).await?;
        node.status.conditions.set(Condition::READY, false, AGENT_STOPPED, "its agent has exited", Time::now());
        self.put_status(node).await
    }

    /// Unconditional, since the agent's word on its own node is the newest there is, whatever label has changed.
    async fn put_status(&self, mut node: Node) -> Result<(), Error> {
        node.metadata.resource_version = None;
        self.client.call::<IgnoredAny>(Method::PUT, &self.path(&format!("/status{LENIENTLY}")), &node).await.map(drop)
    }
}
