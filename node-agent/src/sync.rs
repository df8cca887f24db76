//! Watches the node's allocations, and keeps one runner for each.

use std::collections::{HashMap, HashSet};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use drover_client::Client;
use drover_schemas::Allocation;
use futures::StreamExt;
use kube::Api;
use kube::core::DeserializeGuard;
use kube::runtime::watcher::{Config, Event};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::driver::{Driver, Order, RunId};
use crate::runner::{Assignment, Channels, Host, Published, Runner};
use crate::state::{Restored, blocking, is_safe_uid};
use crate::supervisor::protocol::RunFiles;

/// The allocations that this node knows of, by uid.
pub(crate) struct Allocations {
    host: Arc<Host>,
    known: Mutex<HashMap<String, Known>>,
    /// Those that a later release has recorded.
    untouchable: HashSet<String>,
    has_listed: AtomicBool,
}

struct Known {
    assignment: watch::Sender<Assignment>,
    /// Closed if the allocation has no runner, or no longer has one.
    published: watch::Receiver<Published>,
}

impl Allocations {
    /// Takes up every recorded allocation at once, whether or not a server answers.
    pub fn restore(host: Arc<Host>, restored: Restored) -> Arc<Self> {
        let allocations = Arc::new(Self {
            host: host.clone(),
            known: Mutex::default(),
            untouchable: restored.newer,
            has_listed: false.into(),
        });
        for record in restored.records {
            let uid = record.allocation.metadata.uid.clone().unwrap_or_default();
            allocations.start(
                uid,
                Assignment::Unheard,
                std::future::ready(Some(Runner::restored(host.clone(), record))),
            );
        }
        allocations
    }

    pub fn published(&self, uid: &str) -> Option<watch::Receiver<Published>> {
        self.known.lock().get(uid).map(|known| known.published.clone())
    }

    pub fn all_published(&self) -> HashMap<String, watch::Receiver<Published>> {
        self.known.lock().iter().map(|(uid, known)| (uid.clone(), known.published.clone())).collect()
    }

    /// Whether an allocation may rightly have processes. Until the server has listed them all, any may.
    pub fn may_be_running(&self, uid: &str) -> bool {
        let is_live =
            |published: watch::Receiver<Published>| published.has_changed().is_ok() && !published.borrow().is_settled();
        !self.has_listed.load(Ordering::Acquire)
            || self.untouchable.contains(uid)
            || self.published(uid).is_some_and(is_live)
    }

    pub async fn follow(self: Arc<Self>, client: Client, node: String) {
        let api: Api<DeserializeGuard<Allocation>> = Api::all(client.kube());
        let mut events = pin!(drover_client::watch(api, Config::default().fields(&format!("spec.nodeName={node}"))));
        let mut listed = HashSet::new();
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(allocation)) => drop(listed.insert(self.assign(allocation))),
                Ok(Event::InitDone) => self.keep_only(&std::mem::take(&mut listed)).await,
                Ok(Event::Apply(allocation)) => drop(self.assign(allocation)),
                Ok(Event::Delete(allocation)) => self.withdraw(&uid_of(&allocation)),
                Err(error) => tracing::debug!("the watch of this node's allocations starts again: {error}"),
            }
        }
    }

    /// Returns its uid.
    fn assign(self: &Arc<Self>, allocation: DeserializeGuard<Allocation>) -> String {
        let uid = uid_of(&allocation);
        match allocation.0 {
            // It is never acknowledged, so it goes to another node. One that already runs here goes on as it was.
            Err(invalid) => tracing::warn!("cannot read allocation {uid}: {}", invalid.error),
            Ok(_) if !is_safe_uid(&uid) || self.untouchable.contains(&uid) => {}
            Ok(allocation) => {
                let allocation = Arc::new(allocation);
                let assignment = Assignment::Present(allocation.clone());
                let told = self.known.lock().get(&uid).map(|known| known.assignment.send_replace(assignment.clone()));
                if told.is_none() {
                    let host = self.host.clone();
                    self.start(uid.clone(), assignment, async move { Runner::assigned(host, &allocation).await });
                }
            }
        }
        uid
    }

    fn withdraw(&self, uid: &str) {
        if let Some(known) = self.known.lock().get(uid) {
            known.assignment.send_replace(Assignment::Gone);
        }
    }

    /// After a whole list: whatever else this node has, recorded or not, is no longer wanted.
    async fn keep_only(self: &Arc<Self>, listed: &HashSet<String>) {
        let unlisted: Vec<String> = self.known.lock().keys().filter(|uid| !listed.contains(*uid)).cloned().collect();
        unlisted.iter().for_each(|uid| self.withdraw(uid));
        self.has_listed.store(true, Ordering::Release);
        let dir = self.host.dir.clone();
        for uid in blocking(move || dir.uids()).await.unwrap_or_default() {
            if !listed.contains(&uid) && !self.untouchable.contains(&uid) && !self.known.lock().contains_key(&uid) {
                let (host, orphan) = (self.host.clone(), uid.clone());
                self.start(uid, Assignment::Gone, async move { kill_runs(&host, orphan).await });
            }
        }
    }

    fn start(
        self: &Arc<Self>,
        uid: String,
        first: Assignment,
        runner: impl Future<Output = Option<Runner>> + Send + 'static,
    ) {
        let ((assign, mut assignment), (publish, published)) =
            (watch::channel(first), watch::channel(Published::default()));
        self.known.lock().insert(uid.clone(), Known { assignment: assign, published });
        let allocations = self.clone();
        tokio::spawn(async move {
            match runner.await {
                Some(runner) => Box::pin(runner.run(Channels { assignment, published: publish })).await,
                None => {
                    drop(publish);
                    let _ = assignment.wait_for(|assignment| matches!(assignment, Assignment::Gone)).await;
                }
            }
            let (dir, removed) = (allocations.host.dir.clone(), uid.clone());
            if let Ok(Err(error)) = blocking(move || dir.remove(&removed)).await {
                tracing::warn!("{}", drover_client::chain(&error));
            }
            allocations.known.lock().remove(&uid);
        });
    }
}

fn uid_of(allocation: &DeserializeGuard<Allocation>) -> String {
    kube::Resource::meta(allocation).uid.clone().unwrap_or_default()
}

/// Ends what an allocation that neither the server nor a record knows has left running. Its containers are
/// strays, which housekeeping removes.
async fn kill_runs(host: &Host, uid: String) -> Option<Runner> {
    let dir = host.dir.runs(&uid);
    let listed = dir.clone();
    for (task, number) in blocking(move || RunFiles::latest_in(&listed)).await.flatten().unwrap_or_default() {
        let id = RunId { allocation: uid.clone(), task, number, dir: dir.clone() };
        host.drivers.raw_exec.run(id, None, watch::channel(Order::KILL).1, &drop).await;
    }
    None
}
