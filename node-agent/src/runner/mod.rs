//! The loop around one allocation's state machine: step, save, act, report.

mod preparation;
mod report;
mod vigil;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use drover_schemas::{Allocation, AllocationPhase, AllocationStatus, Desired, ObjectMeta, Time, reason};
use futures::future::{BoxFuture, OptionFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until, timeout};

use self::preparation::Preparation;
use self::report::Report;
use crate::checks::Checker;
use crate::credential::Credential;
use crate::driver::{Drivers, Order, Outcome, RunId};
use crate::environment;
use crate::lifecycle::{Input, Machine, WantedRun, World};
use crate::reporter::Reporter;
use crate::state::{DataDir, Record, blocking, file};
use crate::supervisor::protocol::RunFiles;

/// How long a restored allocation launches nothing, so that the server can say first whether it is still wanted.
const CONFIRM_WITHIN: Duration = Duration::from_secs(5);
const ADOPT_WITHIN: drover_schemas::Duration = drover_schemas::Duration::seconds(2 * CONFIRM_WITHIN.as_secs());
/// How long the steps of a start go unreported.
const QUIET_START: Duration = Duration::from_secs(1);
const SAVE_AGAIN_AFTER: Duration = Duration::from_secs(1);
/// After this a save goes on in the background, and deadlines and stops no longer wait for it.
const SAVE_PATIENCE: Duration = Duration::from_secs(2);

/// What all the runners of a node share.
pub(crate) struct Host {
    pub credential: Credential,
    pub dir: DataDir,
    pub boot: String,
    pub drivers: Drivers,
    pub inherited: BTreeMap<String, String>,
    pub reporter: Reporter,
    pub mode: watch::Sender<Mode>,
    /// The one that the node advertises.
    pub address: Option<std::net::IpAddr>,
    /// When a server last answered a heartbeat.
    pub heard_at: parking_lot::Mutex<Option<Instant>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    Working,
    /// Every allocation stops, as if it were no longer wanted.
    Halting,
    Killing,
}

/// What the server last said of an allocation.
#[derive(Clone)]
pub(crate) enum Assignment {
    /// Nothing yet, since the agent started.
    Unheard,
    Present(Arc<Allocation>),
    Gone,
}

impl Assignment {
    fn is_lost(&self) -> bool {
        matches!(self, Self::Present(allocation) if allocation.status.phase == AllocationPhase::Lost)
    }
}

/// What a runner shows to the rest of the agent.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Published {
    pub status: AllocationStatus,
    pub is_reported: bool,
    pub is_saved: bool,
    pub allocation: Arc<Allocation>,
    /// The number of each task's run, while it has one.
    pub runs: BTreeMap<String, u32>,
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
    record: Record,
    saved: Option<Record>,
    saving: Option<BoxFuture<'static, Result<Record, String>>>,
    save_error: Option<String>,
    /// The orders of the runs that a driver is seeing to, by task and number.
    orders: HashMap<(String, u32), watch::Sender<Order>>,
    preparation: Preparation,
    effects: FuturesUnordered<BoxFuture<'static, Input>>,
    report: Report,
    checker: Option<Checker>,
    began: Instant,
    /// By task, once the allocation has failed.
    last_output: Option<BTreeMap<String, String>>,
}

/// What of an allocation is worth saving: the rest changes with every report.
fn essence(allocation: &Allocation) -> Allocation {
    let ObjectMeta { name, namespace, uid, labels, owner_references, .. } = allocation.metadata.clone();
    Allocation::new(
        ObjectMeta { name, namespace, uid, labels, owner_references, ..ObjectMeta::default() },
        allocation.spec.clone(),
    )
}

fn why_unwanted(allocation: &Allocation) -> Option<&'static str> {
    match allocation.status.phase {
        _ if allocation.spec.desired == Desired::Stop => Some("it was told to stop"),
        _ if allocation.metadata.deletion_timestamp.is_some() => Some("it was deleted"),
        // The controllers decide between it and its replacement once they hear that it still runs.
        AllocationPhase::Lost => None,
        phase => phase.is_final().then_some("the server has ended it"),
    }
}

impl Runner {
    pub fn restored(host: Arc<Host>, mut record: Record) -> Self {
        let saved = Some(record.clone());
        record.machine.excuse(Time::now() + ADOPT_WITHIN);
        Self { saved, ..Self::new(host, record) }
    }

    /// For an allocation of which there is no record. `None` if it is over and has left nothing here.
    pub async fn assigned(host: Arc<Host>, allocation: &Allocation) -> Option<Self> {
        let world = World { spec: &allocation.spec, boot: &host.boot, now: Time::now() };
        let status = &allocation.status;
        // The controllers wait to hear of one that they have given up: it shows that this agent has caught up.
        let is_over = status.phase.is_final()
            && (!status.was_given_up() || status.late_phase.is_some_and(AllocationPhase::is_final));
        let machine = if status.acknowledged {
            let runs = host.dir.runs(allocation.metadata.uid.as_deref()?);
            match blocking(move || RunFiles::latest_in(&runs)).await.flatten() {
                Ok(latest) => Machine::recovered(world, status, Some(&latest)),
                Err(_) if is_over => return None,
                Err(_) => Machine::recovered(world, status, None),
            }
        } else {
            (!is_over).then(|| Machine::new(world))?
        };
        Some(Self::new(host, Record { allocation: essence(allocation), machine }))
    }

    fn new(host: Arc<Host>, record: Record) -> Self {
        let uid = record.allocation.metadata.uid.clone().unwrap_or_default();
        let (saved, saving, save_error, orders, preparation, effects, report, checker, last_output) =
            Default::default();
        Self {
            host,
            uid,
            record,
            saved,
            saving,
            save_error,
            orders,
            preparation,
            effects,
            report,
            checker,
            last_output,
            began: Instant::now(),
        }
    }

    /// Returns once the allocation is gone from the server and none of its processes is left.
    pub async fn run(mut self, Channels { mut assignment, published }: Channels) {
        let (progress, mut progressed) = mpsc::unbounded_channel();
        let mut mode = self.host.mode.subscribe();
        let (confirm_by, quiet_until) = (Instant::now() + CONFIRM_WITHIN, Instant::now() + QUIET_START);
        let mut inputs = Vec::new();
        loop {
            let assigned = assignment.borrow_and_update().clone();
            let stepped_at = Time::now();
            self.take_in(&assigned, *mode.borrow_and_update(), inputs, stepped_at);
            let is_saved = self.save().await;
            if matches!(assigned, Assignment::Gone) && self.record.machine.is_over() && self.saving.is_none() {
                return;
            }
            let is_unconfirmed = matches!(assigned, Assignment::Unheard) && Instant::now() < confirm_by;
            // While it is lost its slot may be another's, and only its poststop tasks are launched.
            self.act(
                is_saved && !is_unconfirmed && (!assigned.is_lost() || self.record.machine.is_ending()),
                &progress,
            );
            self.keep_checking(&progress);
            let is_young = Instant::now() < quiet_until;
            let status = self.status().await;
            let status = self.report(status, &assigned, is_young);
            published.send_modify(|shown| {
                shown.is_saved = is_saved;
                (shown.status, shown.is_reported, shown.runs) =
                    (status, self.report.is_idle(), self.orders.keys().cloned().collect());
                if *shown.allocation != self.record.allocation {
                    shown.allocation = Arc::new(self.record.allocation.clone());
                }
            });

            // From the time of the step, since a deadline may have passed while the state was being saved.
            let world = World { spec: &self.record.allocation.spec, boot: &self.host.boot, now: stepped_at };
            let timer =
                self.record.machine.next_wake(world).map(|time| Instant::now() + time.since(Time::now()).into());
            let retry = (!is_saved).then(|| Instant::now() + SAVE_AGAIN_AFTER);
            let cut_off = self.cut_off_at().filter(|_| !self.record.machine.is_ending());
            let wake = [timer, retry, cut_off, is_unconfirmed.then_some(confirm_by), is_young.then_some(quiet_until)]
                .into_iter()
                .flatten()
                .min();
            inputs = Vec::new();
            let result = tokio::select! {
                Ok(()) = assignment.changed() => None,
                Ok(()) = mode.changed() => None,
                Some(input) = self.effects.next() => Some(input),
                _ = progressed.recv_many(&mut inputs, usize::MAX) => None,
                acknowledged = self.report.answer() => acknowledged.then_some(Input::Acknowledged),
                Some(()) = OptionFuture::from(wake.map(sleep_until)) => None,
            };
            // A run's progress comes before its end.
            inputs.extend(std::iter::from_fn(|| progressed.try_recv().ok()).chain(result));
        }
    }

    fn take_in(&mut self, assigned: &Assignment, mode: Mode, results: Vec<Input>, now: Time) {
        let mut inputs = Vec::new();
        match assigned {
            Assignment::Present(allocation) => {
                let known = &self.record.allocation;
                if (&allocation.spec, &allocation.metadata.owner_references)
                    != (&known.spec, &known.metadata.owner_references)
                {
                    self.record.allocation = essence(allocation);
                }
                inputs.extend(why_unwanted(allocation).map(|why| Input::Stop(why.into())));
                inputs.extend(allocation.status.acknowledged.then_some(Input::Acknowledged));
            }
            Assignment::Gone => inputs.push(Input::Stop("it was deleted".into())),
            Assignment::Unheard => {}
        }
        if self.cut_off_at().is_some_and(|time| time <= Instant::now()) {
            inputs.push(Input::CutOff);
        }
        match mode {
            Mode::Working => {}
            Mode::Halting => inputs.push(Input::Stop("its node was shut down".into())),
            Mode::Killing => inputs.push(Input::Kill),
        }
        let world = World { spec: &self.record.allocation.spec, boot: &self.host.boot, now };
        inputs.into_iter().chain(results).chain([Input::Tick]).for_each(|input| self.record.machine.step(input, world));
    }

    /// Returns whether the present state is on disk.
    async fn save(&mut self) -> bool {
        if self.saving.is_none() && self.saved.as_ref() != Some(&self.record) {
            let (path, record) = (self.host.dir.record(&self.uid), self.record.clone());
            // Before the acknowledgement the record only has to outlast a crash of the agent, which would
            // otherwise find an acknowledged allocation that it knows nothing of.
            let write = if record.machine.is_acknowledged() { file::write_durably } else { file::write_atomically };
            let saving =
                blocking(move || write(&path, &record).map(|()| record).map_err(|error| drover_client::chain(&error)));
            self.saving = Some(saving.map(|outcome| outcome.map_err(|error| error.to_string())?).boxed());
        }
        let Some(saving) = &mut self.saving else { return true };
        match timeout(SAVE_PATIENCE, saving).await {
            Ok(Ok(record)) => (self.saving, self.saved, self.save_error) = (None, Some(record), None),
            Ok(Err(error)) => (self.saving, self.saved, self.save_error) = (None, None, Some(error)),
            Err(_) => self.save_error = Some("the disk does not answer".into()),
        }
        self.saved.as_ref() == Some(&self.record)
    }

    /// Makes the world match the machine. Nothing is launched that is not on disk.
    fn act(&mut self, may_launch: bool, progress: &mpsc::UnboundedSender<Input>) {
        self.provide(progress);
        let Record { allocation, machine } = &self.record;
        let mut current = HashMap::new();
        for run in machine.runs(&allocation.spec) {
            let key = (run.task.name.clone(), run.number);
            let is_held = run.launch_in.is_some() && run.order == Order::Run && !may_launch;
            let orders = match self.orders.remove(&key) {
                Some(orders) => orders,
                None if is_held => continue,
                None => {
                    let (orders, ordered) = watch::channel(run.order);
                    self.effects.push(self.see_to(&run, ordered, progress.clone()));
                    orders
                }
            };
            orders.send_if_modified(|order| std::mem::replace(order, run.order) != run.order);
            current.insert(key, orders);
        }
        self.orders = current;
    }

    fn id_of(&self, run: &WantedRun<'_>) -> RunId {
        let (allocation, dir) = (self.uid.clone(), self.host.dir.runs(&self.uid));
        RunId { allocation, task: run.task.name.clone(), number: run.number, dir }
    }

    fn see_to(
        &self,
        run: &WantedRun<'_>,
        orders: watch::Receiver<Order>,
        progress: mpsc::UnboundedSender<Input>,
    ) -> BoxFuture<'static, Input> {
        let Host { dir, boot, drivers, inherited, .. } = &*self.host;
        let (driver, task, number) = (drivers.get(run.task.driver), run.task.name.clone(), run.number);
        let id = self.id_of(run);
        let spec = (run.launch_in == Some(boot))
            .then(|| environment::run_spec(&self.record.allocation, run.task, &dir.work(&self.uid), inherited));
        let refusal = (!drivers.offered.contains(&run.task.driver))
            .then(|| format!("this node does not offer the driver {}", run.task.driver.name()));
        async move {
            let report =
                |step| drop(progress.send(Input::Progress { task: task.clone(), run: number, progress: step }));
            let outcome = match spec.map(|spec| refusal.map_or(spec, Err)).transpose() {
                Ok(spec) => driver.run(id, spec, orders, &report).await,
                // An earlier agent may have launched it all the same.
                Err(cause) if id.files().launched().exists() => {
                    tracing::debug!("adopting a run that could not be launched now: {cause}");
                    driver.run(id, None, orders, &report).await
                }
                Err(cause) => Outcome::NotStarted(cause),
            };
            Input::Ended { task, run: number, outcome }
        }
        .boxed()
    }

    fn report(&mut self, mut status: AllocationStatus, assigned: &Assignment, is_young: bool) -> AllocationStatus {
        let machine = &self.record.machine;
        if let Some(error) = self.save_error.as_ref().filter(|_| status.phase == AllocationPhase::Pending) {
            (status.reason, status.message) = ("RecordingState".into(), error.clone());
        }
        let is_acknowledgement = !machine.is_acknowledged() && !machine.is_over();
        if is_acknowledgement {
            (status.acknowledged, status.reason, status.message) = (true, reason::STARTING.into(), String::new());
        }
        // Most steps of a start take a moment, and each report is a durable write.
        let is_passing = status.phase == AllocationPhase::Pending && !is_acknowledgement && is_young;
        // A lost one that is on its way out must not pass for one that the controllers could take back.
        let is_fading = assigned.is_lost() && machine.is_ending() && !machine.is_over();
        if let (Assignment::Present(seen), false) = (assigned, is_passing || is_fading) {
            self.report.offer(&self.host.reporter, seen, &status, is_acknowledgement);
        }
        status
    }
}
