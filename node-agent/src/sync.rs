//! Watches the node's allocations, and keeps one runner for each.

use std::collections::{HashMap, HashSet};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use drover_client::{Error, retry_delay};
use drover_schemas::Allocation;
use futures::{FutureExt, StreamExt};
use kube::Api;

use kube::runtime::watcher::{Config, Event};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval, sleep};

use crate::assigned::Assigned;
use crate::driver::{Driver, Order, RunId, strays};
use crate::inventory;
use crate::runner::{Assignment, Channels, Host, Published, Runner};
use crate::state::{Restored, blocking, is_safe_uid};
use crate::supervisor::protocol::RunFiles;

/// While a restored cluster waits for its agents.
const REPORT_EVERY: Duration = Duration::from_secs(1);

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
            allocations.start(uid, Assignment::Unheard, Runner::restored(host.clone(), record).map(Some));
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

    /// For one that may not be running. Where no runner has seen its processes end, this does.
    pub async fn ensure_gone(&self, uid: &str) -> Result<(), String> {
        if self.published(uid).is_some_and(|published| published.borrow().is_settled()) {
            return self.host.drivers.docker.remove_abandoned(uid, self.host.dir.runs(uid)).await;
        }
        let (node, own) = (self.host.drivers.raw_exec.node.clone(), uid.to_owned());
        blocking(move || strays::kill_forgotten(&node, |uid| uid == own)).await.map_err(|error| error.to_string())?;
        self.host.drivers.docker.remove_all_of(uid).await
    }

    /// Whether it has ended or is about to.
    pub fn is_ending(&self, uid: &str) -> bool {
        !self.may_be_running(uid) || self.published(uid).is_some_and(|published| published.borrow().is_ending)
    }

    pub async fn follow(self: Arc<Self>) {
        loop {
            if let Err(error) = self.follow_list().await {
                tracing::debug!("this node's allocations are listed again: {error}");
                sleep(retry_delay(u32::MAX)).await;
            }
        }
    }

    /// Returns when a new list is needed to tell what is no longer wanted: the last may lack what was handed back.
    async fn follow_list(self: &Arc<Self>) -> Result<(), Error> {
        let credential = &self.host.credential;
        let api: Api<Assigned> = Api::all(credential.client.kube());
        let mut events =
            pin!(drover_client::watch(api, Config::default().fields(&format!("spec.nodeName={}", credential.node))));
        let (mut listed, mut is_held, mut reports) = (HashSet::new(), false, interval(REPORT_EVERY));
        reports.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(event) = events.next() => match event {
                    Ok(Event::Init) => (listed, is_held) = Default::default(),
                    Ok(Event::InitApply(allocation)) => drop(listed.insert(self.assign(allocation))),
                    Ok(Event::InitDone) => {
                        is_held = inventory::report(credential, Vec::new(), true).await?;
                        if is_held {
                            // The runners first compare what the list says with what they know.
                            reports.reset();
                            tracing::info!("the cluster has been restored; nothing is stopped until it has heard its agents");
                        } else {
                            self.keep_only(&std::mem::take(&mut listed)).await;
                        }
                    }
                    Ok(Event::Apply(allocation)) => drop(self.assign(allocation)),
                    Ok(Event::Delete(allocation)) => self.withdraw(&uid_of(&allocation)),
                    Err(error) => tracing::debug!("the watch of this node's allocations starts again: {error}"),
                },
                _ = reports.tick(), if is_held => {
                    let (unlisted, has_news) = self.take_stock(&mut listed);
                    if !inventory::report(credential, unlisted, has_news).await? {
                        return Ok(());
                    }
                }
            }
        }
    }

    /// The allocations that have yet to be handed back, and whether there is more that the server has to hear.
    fn take_stock(&self, listed: &mut HashSet<String>) -> (Vec<Allocation>, bool) {
        let (mut unlisted, mut has_news) = (Vec::new(), false);
        for (uid, known) in self.known.lock().iter().filter(|(_, known)| known.published.has_changed().is_ok()) {
            let Published { status, allocation, is_reported, .. } = &*known.published.borrow();
            match &*known.assignment.borrow() {
                Assignment::Gone => {}
                // Its runner has not taken its first step.
                _ if allocation.metadata.uid.is_none() => has_news = true,
                _ if listed.insert(uid.clone()) => {
                    let mut allocation = Allocation::clone(allocation);
                    allocation.status = status.clone();
                    unlisted.push(allocation);
                }
                _ => has_news |= !is_reported,
            }
        }
        (unlisted, has_news)
    }

    /// Returns its uid.
    fn assign(self: &Arc<Self>, allocation: Assigned) -> String {
        let uid = uid_of(&allocation);
        match allocation {
            // It is never acknowledged, so it goes to another node. One that already runs here goes on as it was.
            Assigned::Unreadable { cause, .. } => tracing::warn!("cannot read allocation {uid}: {cause}"),
            Assigned::Readable(_) if !is_safe_uid(&uid) || self.untouchable.contains(&uid) => {}
            Assigned::Readable(allocation) => {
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
        if !self.has_listed.swap(true, Ordering::AcqRel) && self.host.drivers.stand_in.is_none() {
            self.kill_forgotten(listed.clone());
        }
        for uid in self.host.disk.traces().await {
            if !listed.contains(&uid) && !self.untouchable.contains(&uid) && !self.known.lock().contains_key(&uid) {
                let (host, orphan) = (self.host.clone(), uid.clone());
                self.start(uid, Assignment::Gone, async move { kill_runs(&host, orphan).await });
            }
        }
    }

    /// For tasks that have left no file, as when the data folder was emptied. Nothing waits for it, since a look at a
    /// stranger's process can hang.
    fn kill_forgotten(self: &Arc<Self>, listed: HashSet<String>) {
        let this = self.clone();
        tokio::spawn(blocking(move || {
            strays::kill_forgotten(&this.host.drivers.raw_exec.node, |uid| {
                !listed.contains(uid) && !this.untouchable.contains(uid) && !this.known.lock().contains_key(uid)
            });
        }));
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
            allocations.host.disk.forget(&uid).await;
            allocations.known.lock().remove(&uid);
        });
    }
}

fn uid_of(allocation: &Assigned) -> String {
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
