//! Runs a task as a Docker container. Docker is its supervisor.
//!
//! A run's container has a name that follows from the run, so creating it twice collides. The run's `launched` file is
//! written before the container is started, and its `ended` file before the container is removed.

mod address;
mod anchor;
mod container;
mod images;
mod mount;
mod streams;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bollard::errors::Error;
use bollard::models::{
    ContainerInspectResponse, ContainerState, ContainerStateStatusEnum as Status, ContainerUpdateBody,
};
use bollard::query_parameters::{
    CreateContainerOptions, KillContainerOptions, ListContainersOptions, RemoveContainerOptions,
};
use drover_schemas::protocol::Usage;
use drover_schemas::{IndexSet, LogPolicy, Signal, Time};
use futures::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

pub use self::container::Permissions;
pub(crate) use self::container::label;
use self::images::Images;
use super::{Driver, Exit, ExitStatus, Order, Outcome, Progress, Report, RunId, RunSpec, SetupStep, Terminal};
use crate::housekeeping::Limits;
use crate::state::{blocking, file};
use crate::supervisor::protocol::{End, RunFiles};

const DEFAULT_SOCKET: &str = "/var/run/docker.sock";
/// For the head of each answer. A run's own deadline bounds its start.
const ANSWER_WITHIN_SECONDS: u64 = 120;
/// How long a run that was never seen to start waits for Docker once it has been told to stop.
const ABANDON_AFTER: Duration = Duration::from_secs(10);
const KILL_AGAIN_AFTER: Duration = Duration::from_secs(1);

pub(crate) struct Docker {
    socket: String,
    /// Labels this node's containers, since several agents can share one Docker.
    node: String,
    boot: String,
    pub permissions: Permissions,
    /// Where the agent serves DNS.
    dns: Vec<SocketAddr>,
    images: Images,
    /// Where Docker keeps images, once it has said.
    pub root: OnceLock<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    /// Trying again would change nothing.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Unavailable(String),
}

impl Failure {
    fn within(self, what: &str) -> Self {
        if let Self::Refused(cause) = self { Self::Refused(format!("{what}: {cause}")) } else { self }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::DockerResponseServerError { message: cause, .. } | Error::DockerStreamError { error: cause } => {
                Self::Refused(cause)
            }
            other => Self::Unavailable(format!("Docker does not answer: {}", drover_client::chain(&other))),
        }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}

fn is_missing(error: &Error) -> bool {
    matches!(error, Error::DockerResponseServerError { status_code: 404, .. })
}

/// The content of a container's `launched` file.
#[derive(Clone, Serialize, Deserialize)]
struct Launched {
    boot: String,
    logs: LogPolicy,
}

/// One run, as one call of the driver sees it.
struct Attempt<'a> {
    id: &'a RunId,
    name: String,
    files: RunFiles,
    report: Report<'a>,
    has_started: AtomicBool,
}

impl Docker {
    pub fn new(images: PathBuf, node: String, boot: String, permissions: Permissions, dns: Vec<SocketAddr>) -> Self {
        let socket = std::env::var("DOCKER_HOST").unwrap_or_else(|_| DEFAULT_SOCKET.into());
        Self { socket, node, boot, permissions, dns, images: Images::open(images), root: OnceLock::new() }
    }

    fn connect(&self) -> Result<bollard::Docker, Failure> {
        if self.socket.contains("://") && !self.socket.starts_with("unix://") {
            return Err(Failure::Unavailable(
                "DOCKER_HOST must be a unix:// socket, since tasks mount this machine's folders".into(),
            ));
        }
        Ok(bollard::Docker::connect_with_unix(&self.socket, ANSWER_WITHIN_SECONDS, bollard::API_DEFAULT_VERSION)?)
    }

    /// Removes this node's containers whose allocation is over or unknown, and images that it no longer needs.
    pub async fn sweep(&self, may_be_running: &(dyn Fn(&str) -> bool + Sync), limits: Limits) -> Result<(), Failure> {
        let docker = self.connect()?;
        let containers =
            docker.list_containers(Some(ListContainersOptions { all: true, ..Default::default() })).await?;
        for container in &containers {
            let label = |name: &str| container.labels.as_ref()?.get(&container::label(name));
            if label("node") == Some(&self.node) && !label("allocation").is_some_and(|uid| may_be_running(uid)) {
                let _ = remove(&docker, container.id.as_deref().unwrap_or_default()).await;
            }
        }
        self.images
            .collect(&docker, &containers.into_iter().filter_map(|container| container.image).collect(), limits)
            .await;
        Ok(())
    }

    /// Looks at where the run stands, and takes it one stage on. Returns its outcome once it has one.
    async fn advance(
        &self,
        run: &Attempt<'_>,
        spec: Option<&RunSpec>,
        orders: &mut watch::Receiver<Order>,
    ) -> Result<Option<End>, Failure> {
        let files = run.files.clone();
        let read = move || {
            (file::read::<End>(&files.ended()), file::read::<Launched>(&files.launched()), files.stopping().exists())
        };
        let (ended, launched, stopped) = blocking(read).await?;
        if let Ok(Some(end)) = ended {
            return Ok(Some(end));
        }
        let (was_launched, launched) = (!matches!(launched, Ok(None)), launched.ok().flatten());
        let without_start = |outcome| Ok(Some(End { started: None, outcome }));
        if let Some(spec) = spec.filter(|_| !was_launched) {
            // Nothing runs before `launched` is written, so this much can be given up at any point.
            let created = tokio::select! {
                biased;
                _ = orders.wait_for(|order| *order != Order::Run) => return without_start(Outcome::cancelled()),
                created = self.create(run, spec) => created,
            };
            return match created {
                Err(Failure::Refused(cause)) => without_start(Outcome::NotStarted(cause)),
                Err(failure) => Err(failure),
                Ok(()) => self.mark_launched(run, spec).await.map(|()| None),
            };
        }

        let docker = self.connect()?;
        let state = match docker.inspect_container(&run.name, None).await {
            Err(error) if is_missing(&error) => return without_start(Outcome::Unknown("its container is gone".into())),
            other => other.map(|found: ContainerInspectResponse| found.state.unwrap_or_default())?,
        };
        let logs = launched.as_ref().map(|launched| launched.logs).unwrap_or_default();
        let time = |text: &Option<String>| text.as_deref().and_then(|text| text.parse().ok()).unwrap_or_else(Time::now);
        let started = Progress::Started {
            pid: state.pid.and_then(|pid| pid.try_into().ok()).unwrap_or(0),
            at: time(&state.started_at),
        };
        match state.status {
            Some(Status::CREATED) if spec.is_none() || *orders.borrow() != Order::Run => {
                without_start(Outcome::cancelled())
            }
            Some(Status::CREATED) => match docker.start_container(&run.name, None).await.map_err(Failure::from) {
                Err(Failure::Refused(cause)) => {
                    without_start(Outcome::NotStarted(format!("cannot start its container: {cause}")))
                }
                other => other.map(|()| None),
            },
            _ if state.running == Some(true) => {
                run.has_started.store(true, Ordering::Relaxed);
                (run.report)(started);
                let until_exit = async {
                    // A log that cannot be read is no reason to lose sight of the container.
                    let _ = streams::copy_log(&docker, &run.name, run.id, logs, true).await;
                    docker.wait_container(&run.name, None).next().await;
                };
                obey(&docker, run, orders, until_exit).await.map(|()| None)
            }
            _ => {
                if let Err(failure @ Failure::Unavailable(_)) =
                    streams::copy_log(&docker, &run.name, run.id, logs, false).await
                {
                    return Err(failure);
                }
                let is_same_boot = launched.is_none_or(|launched| launched.boot == self.boot);
                Ok(Some(End {
                    outcome: outcome(&state, stopped, is_same_boot, time(&state.finished_at)),
                    started: Some(started),
                }))
            }
        }
    }

    /// Removes the containers of one allocation, if this agent has ever reached Docker.
    pub async fn remove_all_of(&self, uid: &str) -> Result<(), String> {
        let labels =
            [("node", &*self.node), ("allocation", uid)].map(|(key, it)| format!("{}={it}", container::label(key)));
        let filters = Some([("label".into(), labels.into())].into());
        let remove_all = async {
            let docker = self.connect()?;
            for container in
                docker.list_containers(Some(ListContainersOptions { filters, ..Default::default() })).await?
            {
                remove(&docker, container.id.as_deref().unwrap_or_default()).await?;
            }
            Ok::<_, Failure>(())
        };
        if self.root.get().is_some() { remove_all.await.map_err(|failure| failure.to_string()) } else { Ok(()) }
    }

    async fn create(&self, run: &Attempt<'_>, spec: &RunSpec) -> Result<(), Failure> {
        let (id, owned, node, permissions) = (run.id.clone(), spec.clone(), self.node.clone(), self.permissions);
        let dns = self.dns.clone();
        let mut body = blocking(move || container::describe(&id, &owned, &node, permissions, &dns))
            .await?
            .map_err(Failure::Refused)?;
        let docker = self.connect()?;
        container::check_engine(&docker, &spec.task.config).await?;
        images::load(&docker, spec, run.report).await?;
        body.image = Some(self.images.ensure(&docker, &spec.task.config, run.report).await?);
        (run.report)(Progress::Step(SetupStep::new("Launching", "starting its container")));
        // After a loss of the agent's files, an earlier run may have a number that nobody remembers.
        let labels = [("allocation", &run.id.allocation), ("task", &run.id.task)]
            .map(|(name, value)| format!("{}={value}", container::label(name)));
        let same_task = ListContainersOptions {
            all: true,
            filters: Some([("label".into(), labels.into())].into()),
            ..Default::default()
        };
        for name in
            docker.list_containers(Some(same_task)).await?.into_iter().filter_map(|earlier| earlier.names?.pop())
        {
            if name.trim_start_matches('/') != run.name {
                remove(&docker, name.trim_start_matches('/')).await?;
            }
        }
        match docker
            .create_container(Some(CreateContainerOptions { name: Some(run.name.clone()), ..Default::default() }), body)
            .await
        {
            Ok(_) | Err(Error::DockerResponseServerError { status_code: 409, .. }) => Ok(()),
            Err(error) => Err(Failure::from(error).within("cannot create its container")),
        }
    }

    async fn mark_launched(&self, run: &Attempt<'_>, spec: &RunSpec) -> Result<(), Failure> {
        let (files, launched) = (run.files.clone(), Launched { boot: self.boot.clone(), logs: spec.task.logs });
        let write = move || file::write_durably(&files.launched(), &launched).map(|()| files.remove_earlier());
        blocking(write).await?.map_err(|error| Failure::Unavailable(drover_client::chain(&error)))
    }
}

fn outcome(state: &ContainerState, stopped: bool, is_same_boot: bool, at: Time) -> Outcome {
    // A shutdown signals containers without our knowing, so not even code 0 proves that the work was done.
    if !is_same_boot && !stopped {
        return Outcome::Unknown("the node restarted while it ran".into());
    }
    let status = match state.exit_code.and_then(|code| i32::try_from(code).ok()).unwrap_or(-1) {
        code @ 129..=192 => ExitStatus::Signal(code - 128),
        code => ExitStatus::Code(code),
    };
    Outcome::Exited(Exit { status, stopped, at, out_of_memory: state.oom_killed == Some(true) })
}

/// Carries out the orders for a running container until it has ended. An order is never left half done.
async fn obey(
    docker: &bollard::Docker,
    run: &Attempt<'_>,
    orders: &mut watch::Receiver<Order>,
    until_exit: impl Future<Output = ()>,
) -> Result<(), Failure> {
    let mut until_exit = std::pin::pin!(until_exit);
    // False if it has just ended.
    let send = async |signal: Signal| match docker
        .kill_container(&run.name, Some(KillContainerOptions { signal: signal.name() }))
        .await
        .map_err(Failure::from)
    {
        Err(failure @ Failure::Unavailable(_)) => Err(failure),
        sent => Ok(sent.is_ok()),
    };
    let mut kill_at: Option<Instant> = None;
    orders.mark_changed();
    loop {
        tokio::select! {
            Ok(()) = orders.changed() => {
                let Order::Stop { signal, grace } = *orders.borrow_and_update() else { continue };
                let (marker, deadline) = (run.files.stopping(), Instant::now() + grace.into());
                if kill_at.is_none() {
                    let is_first = blocking(move || !marker.exists() && file::write_durably(&marker, &()).is_ok()).await?;
                    // It has ended by itself, so its exit code is its own.
                    if !send(signal).await? && is_first {
                        let _ = std::fs::remove_file(run.files.stopping());
                    }
                }
                kill_at = Some(kill_at.map_or(deadline, |earlier| earlier.min(deadline)));
            }
            () = sleep_until(kill_at.unwrap_or_else(Instant::now)), if kill_at.is_some() => {
                send(Signal::Sigkill).await?;
                kill_at = Some(Instant::now() + KILL_AGAIN_AFTER);
            }
            () = &mut until_exit => return Ok(()),
        }
    }
}

async fn remove(docker: &bollard::Docker, name: &str) -> Result<(), Error> {
    docker.remove_container(name, Some(RemoveContainerOptions { force: true, v: true, link: false })).await
}

#[async_trait::async_trait]
impl Driver for Docker {
    async fn run(
        &self,
        id: RunId,
        spec: Option<RunSpec>,
        mut orders: watch::Receiver<Order>,
        report: Report<'_>,
    ) -> Outcome {
        let run = Attempt {
            name: container::name(&id),
            files: id.files(),
            id: &id,
            report,
            has_started: spec.is_none().into(),
        };
        let mut told = orders.clone();
        let mut failures = 0;
        let see_through = async {
            loop {
                match self.advance(&run, spec.as_ref(), &mut orders).await {
                    Ok(Some(end)) => break end,
                    Ok(None) => failures = 0,
                    Err(failure) => {
                        report(Progress::Step(SetupStep::new("WaitingForDocker", failure.to_string())));
                        failures += 1;
                        sleep(drover_client::retry_delay(failures)).await;
                    }
                }
            }
        };
        let give_up = async {
            let _ = told.wait_for(|order| *order != Order::Run).await;
            sleep(ABANDON_AFTER).await;
            if run.has_started.load(Ordering::Relaxed) {
                std::future::pending().await
            }
        };
        let end = tokio::select! {
            end = see_through => end,
            // If its container appears after all, it is a stray.
            () = give_up => return Outcome::Unknown("Docker did not answer while it was being started".into()),
        };
        let (path, recorded) = (run.files.ended(), end.clone());
        // On a full disk the container stays as the only record, until its allocation is over.
        if let (Ok(Ok(())), Ok(docker)) =
            (blocking(move || file::write_durably(&path, &recorded)).await, self.connect())
        {
            let _ = tokio::time::timeout(Duration::from_secs(5), remove(&docker, &run.name)).await;
        }
        end.started.into_iter().for_each(report);
        end.outcome
    }

    async fn probe(&self) -> Result<(), String> {
        let ask = async {
            let docker = self.connect()?;
            docker.ping().await?;
            if self.root.get().is_none() {
                let _ = self.root.set(docker.info().await?.docker_root_dir.unwrap_or_default().into());
            }
            Ok::<_, Failure>(())
        };
        ask.await.map_err(|failure| failure.to_string())
    }

    async fn exec(&self, id: RunId, _: RunSpec, terminal: Terminal) -> Result<i32, String> {
        async { streams::exec(&self.connect()?, &container::name(&id), terminal).await }
            .await
            .map_err(|failure| failure.to_string())
    }

    async fn signal(&self, id: RunId, signal: Signal) -> Result<(), String> {
        let options = Some(KillContainerOptions { signal: signal.name() });
        async { Ok(self.connect()?.kill_container(&container::name(&id), options).await?) }
            .await
            .map_err(|failure: Failure| failure.to_string())
    }

    async fn confine(&self, id: RunId, cpus: &IndexSet) -> Result<(), String> {
        let update = ContainerUpdateBody { cpuset_cpus: Some(cpus.as_list()), ..ContainerUpdateBody::default() };
        async { Ok(self.connect()?.update_container(&container::name(&id), update).await?) }
            .await
            .map_err(|failure: Failure| failure.to_string())
    }

    async fn usage(&self, id: RunId) -> Result<Usage, String> {
        async { streams::usage(&self.connect()?, &container::name(&id)).await }
            .await
            .map_err(|failure| failure.to_string())
    }
}
