//! Runs a task as a Docker container. Docker is its supervisor.
//!
//! A run's container has a name that follows from the run, so creating it twice collides. The run's `launched` file is
//! written before the container is started, and its `ended` file before the container is removed.

mod abandoned;
mod address;
mod anchor;
mod cleanup;
mod container;
mod ending;
mod images;
mod mount;
mod output;
mod rotation;
mod stop;
mod streams;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bollard::errors::Error;
use bollard::models::{ContainerStateStatusEnum as Status, ContainerUpdateBody};
use bollard::query_parameters::{
    CreateContainerOptions, KillContainerOptions, ListContainersOptions, RemoveContainerOptions, StatsOptions,
};
use drover_schemas::protocol::Usage;
use drover_schemas::{IndexSet, LogPolicy, Signal, TaskEvent, Time};
use futures::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::sleep;

pub use self::container::Permissions;
pub(crate) use self::container::label;
use self::ending::Signals;
use self::images::Images;
use super::{Driver, Order, Outcome, Progress, Report, RunId, RunSpec, SetupStep, Spawner, Terminal, throttling};
use crate::state::{blocking, file};
use crate::supervisor::protocol::{End, RunFiles};

const DEFAULT_SOCKET: &str = "/var/run/docker.sock";
/// For the head of each answer. A run's own deadline bounds its start.
const ANSWER_WITHIN_SECONDS: u64 = 120;
/// How long a run that was never seen to start waits for Docker once it has been told to stop.
const ABANDON_AFTER: Duration = Duration::from_secs(10);

pub(crate) struct Docker {
    socket: String,
    /// Labels this node's containers, since several agents can share one Docker.
    node: String,
    boot: String,
    pub permissions: Permissions,
    /// Where the agent serves DNS.
    dns: Vec<SocketAddr>,
    images: Images,
    spawner: Arc<Spawner>,
    signals: Signals,
    execs_are_out_of_reach: Arc<AtomicBool>,
    /// Whether the agent offers this driver.
    pub(super) is_offered: bool,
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
    pub fn new(
        images: PathBuf,
        node: String,
        boot: String,
        permissions: Permissions,
        dns: Vec<SocketAddr>,
        spawner: Arc<Spawner>,
    ) -> Self {
        let socket = std::env::var("DOCKER_HOST").unwrap_or_else(|_| DEFAULT_SOCKET.into());
        let (images, signals) = (Images::open(images), Signals::default());
        Self {
            socket,
            node,
            boot,
            permissions,
            dns,
            spawner,
            images,
            signals,
            execs_are_out_of_reach: Arc::default(),
            is_offered: false,
            root: OnceLock::new(),
        }
    }

    /// Whether a command in a container ends when it is given up, going by the last one that was.
    pub fn can_end_execs(&self) -> bool {
        !self.execs_are_out_of_reach.load(Ordering::Relaxed)
    }

    fn connect(&self) -> Result<bollard::Docker, Failure> {
        if self.socket.contains("://") && !self.socket.starts_with("unix://") {
            return Err(Failure::Unavailable(
                "DOCKER_HOST must be a unix:// socket, since tasks mount this machine's folders".into(),
            ));
        }
        Ok(bollard::Docker::connect_with_unix(&self.socket, ANSWER_WITHIN_SECONDS, bollard::API_DEFAULT_VERSION)?)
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
        let (ended, launched) = (file::unless_starved(ended)?, file::unless_starved(launched)?);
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
        let mut found = match docker.inspect_container(&run.name, None).await {
            Err(error) if is_missing(&error) => return without_start(Outcome::Unknown("its container is gone".into())),
            other => other?,
        };
        let state = found.state.take().unwrap_or_default();
        self.signals.follow(&docker, &self.node);
        let logs = launched.as_ref().map(|launched| launched.logs).unwrap_or_default();
        let time = |text: &Option<String>| text.as_deref().and_then(|text| text.parse().ok()).unwrap_or_else(Time::now);
        let started = Progress::Started {
            pid: state.pid.and_then(|pid| pid.try_into().ok()).unwrap_or(0),
            at: time(&state.started_at),
        };
        if let Some(spec) = spec.filter(|_| state.status == Some(Status::CREATED)) {
            output::attach(&self.spawner, &self.socket, &run.name, run.id, spec).await;
        }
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
                    let _ = output::copy_log(&docker, &run.name, run.id, logs, true).await;
                    docker.wait_container(&run.name, None).next().await;
                };
                let has_quota = found.host_config.as_ref().and_then(|it| it.cpu_quota).is_some_and(|quota| quota > 0);
                let limit = has_quota.then(|| Box::pin(watch_throttling(&docker, run)));
                throttling::beside(stop::obey(&docker, run, &found, orders, until_exit), limit).await.map(|()| None)
            }
            _ => {
                if let Err(failure @ Failure::Unavailable(_)) =
                    output::copy_log(&docker, &run.name, run.id, logs, false).await
                {
                    return Err(failure);
                }
                let is_same_boot = launched.is_none_or(|launched| launched.boot == self.boot);
                // A shutdown signals containers without our knowing, so not even code 0 proves that the work was done.
                let outcome = match is_same_boot || stopped {
                    true => self.signals.outcome(&docker, run, &found, &state, stopped).await?,
                    false => Outcome::Unknown("the node restarted while it ran".into()),
                };
                Ok(Some(End { outcome, started: Some(started) }))
            }
        }
    }

    async fn create(&self, run: &Attempt<'_>, spec: &RunSpec) -> Result<(), Failure> {
        let (id, owned, node, permissions) = (run.id.clone(), spec.clone(), self.node.clone(), self.permissions);
        let dns = self.dns.clone();
        let mut body = blocking(move || container::describe(&id, &owned, &node, permissions, &dns))
            .await?
            .map_err(Failure::Refused)?;
        let docker = self.connect()?;
        container::check_engine(&docker, &spec.task.config).await?;
        container::keep_reachable_dns(&docker, &mut body, &spec.task.config).await?;
        let (image, details) = self.images.ensure(&docker, spec, run.report).await?;
        container::use_image(&mut body, spec, &image.name, details).map_err(Failure::Refused)?;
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
            Ok(created) => {
                for warning in created.warnings {
                    (run.report)(Progress::notice(TaskEvent::DRIVER_WARNING, format!("Docker warns: {warning}")));
                }
                Ok(())
            }
            Err(Error::DockerResponseServerError { status_code: 409, .. }) => Ok(()),
            // Somebody has removed the image since it was looked at, and the next attempt pulls it again.
            Err(error) if is_missing(&error) && images::find(&docker, &image.name).await?.is_none() => {
                Err(Failure::Unavailable(error.to_string()))
            }
            Err(error) => Err(Failure::from(error).within("cannot create its container")),
        }
    }

    async fn mark_launched(&self, run: &Attempt<'_>, spec: &RunSpec) -> Result<(), Failure> {
        let (files, launched) = (run.files.clone(), Launched { boot: self.boot.clone(), logs: spec.task.logs });
        let write = move || file::write_durably(&files.launched(), &launched).map(|()| files.remove_earlier());
        blocking(write).await?.map_err(|error| Failure::Unavailable(drover_client::chain(&error)))
    }
}

async fn watch_throttling(docker: &bollard::Docker, run: &Attempt<'_>) -> Infallible {
    let periods = || async {
        let stats = docker.stats(&run.name, Some(StatsOptions { stream: false, one_shot: true })).next().await?.ok()?;
        stats.cpu_stats?.throttling_data?.throttled_periods
    };
    throttling::watch(periods, run.report).await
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
        self.signals.forget(&run.name);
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
        async { streams::exec(&self.connect()?, &container::name(&id), terminal, &self.execs_are_out_of_reach).await }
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
