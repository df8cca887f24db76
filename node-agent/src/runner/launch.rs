//! Sees one run to its end. A launch first waits for the task's templates and volumes, as a step of its start.
//! It is broken off if the confirmation lapses on which it depends, since it may take minutes, or span a freeze.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use drover_schemas::{Allocation, Task, TaskState};
use futures::FutureExt;
use futures::channel::mpsc;
use futures::future::BoxFuture;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{Host, Runner};
use crate::driver::{Order, Outcome, Progress, Report, RunId, RunSpec, SetupStep};
use crate::lifecycle::{Failure, Input, WantedRun};
use crate::network::Setback;
use crate::state::{blocking, note_revision};
use crate::steward::Moment;
use crate::supply::{Supplies, Supply};
use crate::{environment, network, tokens, volumes};

/// For a run that an earlier agent has launched, which is then adopted without what it would have been given.
const ADOPT_AFTER: Duration = Duration::from_secs(2);

struct Launch {
    host: Arc<Host>,
    allocation: Arc<Allocation>,
    /// In a group that has a network: another of its tasks runs.
    has_company: bool,
    /// Nothing of the allocation has run, so it is new work for the node.
    is_first: bool,
    started: CancellationToken,
    supplies: Option<watch::Receiver<Arc<Supplies>>>,
    inputs: mpsc::UnboundedSender<Input>,
}

impl Runner {
    pub(super) fn see_to(
        &self,
        run: &WantedRun<'_>,
        orders: watch::Receiver<Order>,
        inputs: mpsc::UnboundedSender<Input>,
    ) -> BoxFuture<'static, Input> {
        let (host, id, driver) = (&self.host, self.id_of(run), self.host.drivers.get(run.task.driver));
        let (started, confirmation) = (CancellationToken::new(), self.steward.confirmation_for(run, &host.boot));
        let launch = (run.launch_in == Some(&host.boot)).then(|| Launch {
            host: host.clone(),
            allocation: self.steward.record().allocation.clone(),
            has_company: self.steward.record().allocation.spec.group.network.is_some()
                && self.steward.status().tasks.iter().any(|task| task.state == TaskState::Running),
            is_first: run.number == 1 && !self.steward.record().machine.has_begun_work(),
            started: started.clone(),
            supplies: self.preparation.supplies.as_ref().map(watch::Sender::subscribe),
            inputs: inputs.clone(),
        });
        let host = host.clone();
        async move {
            let (task, number, ordered) = (id.task.clone(), id.number, orders.clone());
            let _ends_its_start = started.clone().drop_guard();
            let report = |progress| {
                if matches!(progress, Progress::Started { .. }) {
                    started.cancel();
                }
                let _ = inputs.unbounded_send(Input::Progress { task: task.clone(), run: number, progress });
            };
            let see_through = async {
                let spec = match launch {
                    // Boxed, so that the run does not carry its size for as long as it lasts.
                    Some(launch) => Box::pin(launch.spec(&id, orders.clone(), &report)).await.map(Some),
                    None => Ok(None),
                };
                match spec {
                    Ok(spec) => driver.run(id, spec, orders, &report).await,
                    // An earlier agent may have launched it all the same.
                    Err(outcome) if id.files().launched().exists() => {
                        tracing::debug!("adopting a run that could not be launched now: {outcome}");
                        driver.run(id, None, orders, &report).await
                    }
                    Err(outcome) => outcome,
                }
            };
            // It needs no waker: it is asked each time before the launch takes a step.
            let lapse = poll_fn(|_| {
                let needed = confirmation.filter(|_| !started.is_cancelled() && *ordered.borrow() == Order::Run);
                let has_lapsed = needed.is_some_and(|it| !host.contact.lock().upholds(it, Moment::now()));
                if has_lapsed { Poll::Ready(()) } else { Poll::Pending }
            });
            let outcome = tokio::select! {
                biased;
                () = lapse => None,
                outcome = see_through => Some(outcome),
            };
            match outcome {
                Some(outcome) => Input::Ended { task, run: number, outcome: host.pressure.take_blame(outcome) },
                None => Input::Progress { task, run: number, progress: Progress::Step(SetupStep::launching()) },
            }
        }
        .boxed()
    }
}

impl Launch {
    async fn spec(
        self,
        id: &RunId,
        mut orders: watch::Receiver<Order>,
        report: Report<'_>,
    ) -> Result<RunSpec, Outcome> {
        let task = self.allocation.spec.group.tasks.iter().find(|task| task.name == id.task);
        let task = task.ok_or_else(Outcome::cancelled)?;
        if !self.host.drivers.offered.contains(&task.driver) {
            return Err(Outcome::NotStarted(format!("this node does not offer the driver {}", task.driver.name())));
        }
        let is_launched = async {
            tokio::time::sleep(ADOPT_AFTER).await;
            if !id.files().launched().exists() {
                std::future::pending().await
            }
        };
        tokio::select! {
            biased;
            spec = self.gather(task, id, report) => spec.map_err(Outcome::NotStarted),
            _ = orders.wait_for(|order| *order != Order::Run) => Err(Outcome::cancelled()),
            () = is_launched => Err(Outcome::cancelled()),
        }
    }

    /// Before its templates, which may name its address.
    async fn join_network(&self, task: &Task, say: impl Fn(SetupStep)) -> Result<(), String> {
        let Some(wanted) = &self.allocation.spec.group.network else { return Ok(()) };
        say(SetupStep::new("Networking", format!("joining the network {}", wanted.mode)));
        match network::provide(&self.host, &self.allocation, task, wanted, self.has_company).await {
            Ok(()) => Ok(()),
            Err(Setback::Failed(cause)) => Err(format!("cannot set up its network: {cause}")),
            Err(Setback::Split) => {
                let cause = "Docker has lost the network that the group's other tasks are in";
                let _ = self.inputs.unbounded_send(Input::Failed(Failure::new("NetworkLost", cause)));
                Err(cause.into())
            }
        }
    }

    async fn gather(&self, task: &Task, id: &RunId, report: Report<'_>) -> Result<RunSpec, String> {
        let say = |step: SetupStep| report(Progress::Step(step));
        self.join_network(task, say).await?;
        let mut env = environment::Variables::new();
        if let Some(supplies) = self.supplies.clone().filter(|_| task.is_supplied()) {
            let Supply { env: supplied, revision } = supply_of(task, supplies, say).await;
            let files = id.files();
            let revision =
                blocking(move || note_revision(&files, revision)).await.map_err(|error| error.to_string())?;
            let _ = self.inputs.unbounded_send(Input::Launching { task: task.name.clone(), run: id.number, revision });
            env = supplied;
            tokens::restore(&self.host, &self.allocation, task, |cause| say(SetupStep::new("AwaitingToken", cause)))
                .await;
        }
        let mut spec = environment::run_spec(&self.host, &self.allocation, task, &env)?;
        network::name_for(&self.host, &self.allocation, &mut spec).await?;
        volumes::mount_for(&self.host, &self.allocation, &mut spec, &say).await?;
        if self.is_first {
            self.host.admit(&self.started, say).await;
        }
        Ok(spec)
    }
}

async fn supply_of(task: &Task, mut supplies: watch::Receiver<Arc<Supplies>>, say: impl Fn(SetupStep)) -> Supply {
    loop {
        match supplies.borrow_and_update().tasks.get(&task.name) {
            Some(Ok(supply)) => return supply.clone(),
            Some(Err(step)) => say(step.clone()),
            None => say(SetupStep::new("Rendering", "rendering its templates")),
        }
        if supplies.changed().await.is_err() {
            return std::future::pending().await;
        }
    }
}
