//! The loop around one allocation's steward: step, save, act, report.

mod launch;
mod preparation;
mod pressure;
mod vigil;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_schemas::protocol::WriteResult;
use drover_schemas::{Allocation, AllocationStatus, Time};
use drover_telemetry::Wait;
use futures::channel::mpsc;
use futures::future::{BoxFuture, OptionFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, sleep_until, timeout};

use self::preparation::{Preparation, uses_storage};
pub(crate) use self::pressure::Pressure;
use crate::addresses::Addresses;
use crate::artifacts::Artifacts;
use crate::checks::Checker;
use crate::cores::Cores;
use crate::credential::Credential;
use crate::driver::{Drivers, Order, RunId};
use crate::lifecycle::{Input, LastRun, Resource, WantedRun};
use crate::network::Networks;
use crate::reporter::Reporter;
use crate::sources::Sources;
use crate::state::{DataDir, Disk, Record, blocking, last_runs};
pub(crate) use crate::steward::{Assignment, Mode};
use crate::steward::{Contact, Situation, Steward};
use crate::supervisor::protocol::RunFiles;
use crate::supply::Supplies;
use crate::volumes::Volumes;

/// After this a save goes on in the background, and deadlines and stops no longer wait for it.
const SAVE_PATIENCE: Duration = Duration::from_secs(2);

/// What all the runners of a node share.
pub(crate) struct Host {
    pub credential: Credential,
    pub dir: DataDir,
    pub disk: Arc<dyn Disk>,
    pub boot: String,
    pub drivers: Drivers,
    pub inherited: BTreeMap<String, String>,
    pub reporter: Reporter,
    pub mode: watch::Sender<Mode>,
    pub addresses: Addresses,
    pub sources: Sources,
    pub artifacts: Artifacts,
    pub volumes: Volumes,
    pub networks: Networks,
    pub cores: Cores,
    /// Those that it offers.
    pub devices: Vec<String>,
    /// What the Node is to show for the present, by topic.
    pub complaints: parking_lot::Mutex<BTreeMap<String, String>>,
    pub contact: parking_lot::Mutex<Contact>,
    pub pressure: Pressure,
}

/// What a runner shows to the rest of the agent.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Published {
    pub status: AllocationStatus,
    pub is_reported: bool,
    pub is_saved: bool,
    pub is_ending: bool,
    pub allocation: Arc<Allocation>,
    /// The number of each task's run, while it has one.
    pub runs: BTreeMap<String, u32>,
    pub supplies: Option<Arc<Supplies>>,
}

impl Published {
    /// Whether it is over, and would be known to be after a crash.
    pub fn is_settled(&self) -> bool {
        self.status.phase.is_final() && self.is_saved
    }
}

pub(crate) struct Channels {
    pub assignment: watch::Receiver<Assignment>,
    pub published: watch::Sender<Published>,
}

pub(crate) struct Runner {
    host: Arc<Host>,
    uid: String,
    steward: Steward,
    saving: Option<BoxFuture<'static, Result<Record, String>>>,
    /// The orders of the runs that a driver is seeing to, by task and number.
    orders: HashMap<(String, u32), watch::Sender<Order>>,
    preparation: Preparation,
    effects: FuturesUnordered<BoxFuture<'static, Input>>,
    reporting: Option<oneshot::Receiver<WriteResult>>,
    checker: Option<Checker>,
    /// By task, once the allocation has failed.
    last_output: Option<BTreeMap<String, String>>,
    /// The reason that it last gave, while it has one and is not over.
    wait: Option<(String, Wait)>,
}

/// `None` if the folder of runs is gone. That the agent lacks the means to read it says nothing about the runs.
async fn find_runs(dir: PathBuf, boot: &str) -> Option<BTreeMap<String, LastRun>> {
    loop {
        let (dir, boot) = (dir.clone(), boot.to_owned());
        match blocking(move || last_runs(&dir, &boot)).await.flatten() {
            Err(error) if Resource::lacking_in(&error).is_some() => sleep(Duration::from_secs(1)).await,
            found => return found.ok(),
        }
    }
}

impl Runner {
    pub async fn restored(host: Arc<Host>, mut record: Record) -> Self {
        let (dir, mut found) =
            (host.dir.runs(record.allocation.metadata.uid.as_deref().unwrap_or_default()), record.launches());
        if record.machine.lacks_boot() {
            let (dir, boot) = (dir.clone(), host.boot.clone());
            let runs = timeout(SAVE_PATIENCE, blocking(move || last_runs(&dir, &boot))).await;
            record.machine.infer_boot(runs.ok().and_then(|runs| runs.flatten().ok()).as_ref(), &host.boot);
        }
        if !found.is_empty() {
            let look = blocking(move || {
                found.retain(|(task, number)| RunFiles::new(&dir, task, *number).launched().exists());
                found
            });
            found = timeout(SAVE_PATIENCE, look).await.ok().and_then(Result::ok).unwrap_or_default();
        }
        Self::new(host, Steward::restored(record, found, Time::now(), Instant::now()))
    }

    /// For an allocation of which there is no record. `None` if it is over and has left nothing here.
    pub async fn assigned(host: Arc<Host>, allocation: &Allocation) -> Option<Self> {
        let dir = host.dir.runs(allocation.metadata.uid.as_deref()?);
        let runs =
            OptionFuture::from(allocation.status.acknowledged.then(|| find_runs(dir, &host.boot))).await.flatten();
        let steward = Steward::assigned(allocation, runs.as_ref(), &host.boot, Time::now(), Instant::now())?;
        Some(Self::new(host, steward))
    }

    fn new(host: Arc<Host>, steward: Steward) -> Self {
        let uid = steward.record().allocation.metadata.uid.clone().unwrap_or_default();
        let (saving, orders, preparation, effects, reporting, checker, last_output, wait) = Default::default();
        Self { host, uid, steward, saving, orders, preparation, effects, reporting, checker, last_output, wait }
    }

    /// Returns once the allocation is gone from the server and none of its processes is left.
    pub async fn run(mut self, Channels { mut assignment, published }: Channels) {
        // Unlike tokio's, this channel takes no memory while it is empty.
        let (host, (progress, mut progressed)) = (self.host.clone(), mpsc::unbounded());
        let (mut mode, mut inputs) = (host.mode.subscribe(), Vec::new());
        self.take_up().await;
        loop {
            host.look_into(&inputs).await;
            let at = Situation {
                assigned: assignment.borrow_and_update().clone(),
                mode: *mode.borrow_and_update(),
                boot: &host.boot,
                contact: *host.contact.lock(),
                shortage: host.pressure.shortage(),
                time: Time::now(),
                instant: Instant::now(),
            };
            self.scrub(&mut inputs);
            self.steward.take_in(&at, inputs);
            self.save().await;
            self.provide(&progress, &published);
            self.clear_up().await;
            if self.steward.is_done(&at) && self.saving.is_none() {
                return;
            }
            self.act(&at, &progress);
            self.keep_checking(&progress);
            let mut status = self.status().await;
            if let Some(write) = self.steward.report(&mut status, &at) {
                self.reporting = Some(host.reporter.submit(write));
            }
            self.note_wait(&status);
            published.send_modify(|shown| self.publish(status, shown));

            let wake = self.steward.next_wake(&at).map(|instant| sleep_until(instant.into()));
            inputs = Vec::new();
            let result = tokio::select! {
                Ok(()) = assignment.changed() => None,
                Ok(()) = mode.changed() => None,
                Some(input) = self.effects.next() => Some(input),
                Some(input) = progressed.next() => {
                    inputs.push(input);
                    None
                }
                Some(answer) = OptionFuture::from(self.reporting.as_mut()) => self.take_answer(answer.ok()),
                Some(()) = OptionFuture::from(wake) => None,
            };
            // A run's progress comes before its end.
            inputs.extend(std::iter::from_fn(|| progressed.try_recv().ok()).chain(result));
        }
    }

    async fn save(&mut self) {
        if self.saving.is_none() && !self.steward.is_saved() {
            let (disk, record) = (self.host.disk.clone(), self.steward.record().clone());
            self.saving = Some(async move { disk.save(record).await }.boxed());
        }
        let Some(saving) = &mut self.saving else { return };
        let outcome = timeout(SAVE_PATIENCE, saving).await.inspect(|_| self.saving = None);
        self.steward.note_save(outcome.unwrap_or_else(|_| Err("the disk does not answer".into())));
    }

    /// Makes the world match the steward.
    fn act(&mut self, at: &Situation<'_>, progress: &mpsc::UnboundedSender<Input>) {
        let key = |run: &WantedRun<'_>| (run.task.name.clone(), run.number);
        let mut current = HashMap::new();
        // A launch that has been broken off for want of a confirmation is begun anew.
        self.orders.retain(|_, orders| !orders.is_closed());
        for run in self.steward.runs(at, |run| self.orders.contains_key(&key(run))) {
            let orders = self.orders.remove(&key(&run)).unwrap_or_else(|| {
                let (orders, ordered) = watch::channel(run.order);
                self.effects.push(self.see_to(&run, ordered, progress.clone()));
                orders
            });
            orders.send_if_modified(|order| std::mem::replace(order, run.order) != run.order);
            current.insert(key(&run), orders);
        }
        self.orders = current;
    }

    fn publish(&self, status: AllocationStatus, shown: &mut Published) {
        (shown.status, shown.runs) = (status, self.orders.keys().cloned().collect());
        (shown.is_saved, shown.is_reported) = (self.steward.is_saved(), self.reporting.is_none());
        let Record { allocation, machine, .. } = self.steward.record();
        (shown.allocation, shown.is_ending, shown.supplies) =
            (allocation.clone(), machine.is_ending(), self.supplies());
        if uses_storage(&allocation.spec.group) {
            self.host.volumes.attend();
        }
    }

    fn note_wait(&mut self, AllocationStatus { phase, reason, .. }: &AllocationStatus) {
        self.wait.take_if(|(known, _)| known != reason || phase.is_final());
        if self.wait.is_none() && !reason.is_empty() && !phase.is_final() {
            let metadata = &self.steward.record().allocation.metadata;
            let [namespace, name] = [&metadata.namespace, &metadata.name].map(|it| it.as_deref().unwrap_or_default());
            tracing::debug!(namespace, allocation = name, reason, "an allocation waits");
            self.wait = Some((reason.clone(), Wait::begin("allocation", format!("{namespace}/{name}: {reason}"))));
        }
    }

    fn take_answer(&mut self, result: Option<WriteResult>) -> Option<Input> {
        self.reporting = None;
        if let Some(refusal) = result.as_ref().filter(|result| !result.succeeded() && !result.is_outdated()) {
            tracing::warn!("the server refuses a report: {}", refusal.message);
        }
        self.steward.answered(result.as_ref())
    }

    fn id_of(&self, run: &WantedRun<'_>) -> RunId {
        let (allocation, dir) = (self.uid.clone(), self.host.dir.runs(&self.uid));
        RunId { allocation, task: run.task.name.clone(), number: run.number, dir }
    }
}
