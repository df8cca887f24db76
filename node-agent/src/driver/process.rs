//! Runs a task as a process on the host, under a supervisor.
//!
//! The agent binds a run's socket itself and hands it to the supervisor. So while anything can still launch the run, a
//! connection succeeds; and once connections are refused, the run's files tell its whole story.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;

use drover_schemas::protocol::Usage;
use drover_schemas::{IndexSet, Signal};
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::watch;

use super::{
    Bind, Driver, NOT_RUNNING, Order, Outcome, Report, RunId, RunSpec, Spawner, Terminal, enter, layers, strays,
    throttling, usage,
};
use crate::cgroups::Cgroups;
use crate::lifecycle::Resource;
use crate::state::{blocking, file};
use crate::supervisor::protocol::{
    Command, End, Isolation, Launch, MARKER_VARIABLE, Message, NODE_VARIABLE, ProcessId, RunFiles, line,
};

/// Supervisors that may die before they launch, until the run counts as failed.
const SPAWN_ATTEMPTS: u32 = 3;

/// In numbers, so that a task that names no user causes no look-up.
const UNPRIVILEGED: &str = "65534:65534";

/// The driver `exec` if it is `isolated`, and else `raw_exec`.
#[derive(Clone)]
pub(crate) struct Processes {
    pub isolated: bool,
    /// What isolated tasks must not see even if it lies within the system's folders.
    pub hidden: Vec<PathBuf>,
    pub cgroups: Arc<Result<Cgroups, String>>,
    pub spawner: Arc<Spawner>,
    pub boot: String,
    /// Tells this node apart from any other on the machine.
    pub node: String,
}

/// What a run has left on disk.
enum Trace {
    Nothing,
    Launched(Option<ProcessId>),
    Ended(End),
}

#[async_trait::async_trait]
impl Driver for Processes {
    async fn run(
        &self,
        id: RunId,
        spec: Option<RunSpec>,
        mut orders: watch::Receiver<Order>,
        report: Report<'_>,
    ) -> Outcome {
        let (files, marker) = (id.files(), marker(&id));
        // That it cannot be launched now matters only if no earlier agent has launched it.
        let launch = spec.map(|spec| self.launch(&id, spec).map(|launch| line(&Command::Launch(Box::new(launch)))));
        let (mut spawns, mut failures, mut witnessed) = (0, 0, false);
        loop {
            let probed = files.clone();
            let supervisor = match blocking(move || look(&probed)).await.flatten() {
                Ok(Ok(connection)) => (connection, None),
                Ok(Err(Trace::Ended(End { started, outcome }))) => {
                    started.into_iter().for_each(report);
                    return outcome;
                }
                Ok(Err(Trace::Nothing)) if let Some(launch) = &launch => {
                    let launch = match launch {
                        Ok(launch) => launch,
                        Err(cause) => return Outcome::NotStarted(cause.clone()),
                    };
                    if *orders.borrow() != Order::Run {
                        return Outcome::cancelled();
                    }
                    if spawns == SPAWN_ATTEMPTS {
                        return Outcome::Starved(Resource::Processes, "its supervisor keeps dying".into());
                    }
                    spawns += 1;
                    tokio::select! {
                        spawned = self.spawn(files.clone()) => match spawned {
                            Ok(connection) => (connection, Some(&launch[..])),
                            Err(error) => return Outcome::cannot("start its supervisor", &error),
                        },
                        // No supervisor launches without the command, which has not been sent.
                        _ = orders.wait_for(|order| *order != Order::Run) => return Outcome::cancelled(),
                    }
                }
                Ok(Err(trace)) => return self.abandon(trace, marker, witnessed).await,
                // Such as running out of descriptors, which says nothing about the run.
                Err(error) => {
                    if failures == 0 {
                        tracing::warn!("cannot look for the supervisor of task {marker}: {error}");
                    }
                    failures += 1;
                    tokio::time::sleep(drover_client::retry_delay(failures)).await;
                    continue;
                }
            };
            witnessed = true;
            let limit = self.isolated.then(|| Box::pin(throttling::watch_process(&files, report)));
            if let Ok(Some(outcome)) = throttling::beside(converse(supervisor, &mut orders, report), limit).await {
                return outcome;
            }
        }
    }

    async fn probe(&self) -> Result<(), String> {
        if self.isolated {
            nix::unistd::geteuid().is_root().then_some(()).ok_or("it needs root")?;
            (*self.cgroups).as_ref().map_err(|cause| format!("it needs cgroups: {cause}"))?;
            enter::try_isolation().await?;
        }
        Ok(())
    }

    async fn exec(&self, id: RunId, spec: RunSpec, terminal: Terminal) -> Result<i32, String> {
        enter::run(self.launch(&id, spec)?, main_process(&id).await?, terminal).await
    }

    async fn usage(&self, id: RunId) -> Result<Usage, String> {
        usage::of_runs(vec![id]).await.pop().flatten().ok_or_else(|| NOT_RUNNING.into())
    }

    async fn signal(&self, id: RunId, signal: Signal) -> Result<(), String> {
        let (main, signal) = (main_process(&id).await?, signal.name().parse::<nix::sys::signal::Signal>());
        let process = main.find().filter(|_| main.boot == self.boot).ok_or(NOT_RUNNING)?;
        signal
            .and_then(|signal| nix::sys::signal::kill(Pid::from_raw(process.pid), signal))
            .map_err(|error| error.to_string())
    }

    async fn confine(&self, id: RunId, cpus: &IndexSet) -> Result<(), String> {
        let (main, cpus) = (main_process(&id).await?, cpus.clone());
        let pin_all =
            move || usage::threads(&main).into_iter().for_each(|it| _ = crate::cores::pin(Pid::from_raw(it), &cpus));
        blocking(pin_all).await.map_err(|error| error.to_string())
    }
}

impl Processes {
    fn launch(&self, id: &RunId, spec: RunSpec) -> Result<Launch, String> {
        let (command, args) = layers::command_line(&spec);
        let RunSpec { task, mut env, work_dir, mut binds, network, cpus, mut devices, is_like_nomad, .. } = spec;
        devices.extend((task.config.accelerator.as_deref() == Some("kvm")).then(|| layers::KVM.into()));
        binds.extend(devices.iter().map(|it| Bind {
            source: it.clone(),
            target: it.clone(),
            read_only: false,
            is_shared: false,
        }));
        env.insert(MARKER_VARIABLE.into(), marker(id));
        env.insert(NODE_VARIABLE.into(), self.node.clone());
        let name = format!("drover-{}.{}", id.allocation, id.task);
        let cgroup = match &*self.cgroups {
            Ok(cgroups) if self.isolated => Some(cgroups.limiting(&name, &task)),
            Ok(cgroups) => Some(cgroups.tracking(&name)),
            Err(cause) if self.isolated => return Err(format!("it cannot be given its limits: {cause}")),
            Err(_) => None,
        };
        let default_user = self.isolated.then(|| UNPRIVILEGED.to_owned());
        Ok(Launch {
            files: id.files(),
            boot: self.boot.clone(),
            kill_signal: task.kill_signal.unwrap_or_default(),
            kill_timeout: task.kill_timeout(),
            logs: task.logs,
            user: task.user.map(|user| user.0).or(default_user),
            start_in: task.config.work_dir.map(|folder| folder.0.into()),
            farewell: task.config.graceful_shutdown.then(|| layers::POWER_BUTTON.into()),
            looks_in_own_folders: is_like_nomad,
            command,
            args,
            network,
            cpus,
            devices,
            isolation: self.isolated.then(|| Isolation { hidden: self.hidden.clone(), binds }),
            cgroup,
            env,
            work_dir,
        })
    }

    async fn spawn(&self, files: RunFiles) -> io::Result<std::os::unix::net::UnixStream> {
        let (listener, connection) = blocking(move || {
            files.remove_earlier();
            let _ = std::fs::remove_file(files.socket());
            files.with_short_socket_path(|path| {
                Ok((UnixListener::bind(path)?, std::os::unix::net::UnixStream::connect(path)?))
            })
        })
        .await??;
        self.spawner.spawn(listener.as_fd()).await?;
        Ok(connection)
    }

    /// For a run that has neither a supervisor nor a recorded end.
    async fn abandon(&self, trace: Trace, marker: String, witnessed: bool) -> Outcome {
        let main = if let Trace::Launched(main) = trace { main } else { None };
        let cause = match &main {
            Some(main) if main.boot == self.boot => "its supervisor was killed",
            Some(_) => "the node restarted while it ran",
            None => "the node has no record of how it ended",
        };
        let boot = self.boot.clone();
        let _ = blocking(move || strays::kill_all(&marker, main.as_ref(), &boot, witnessed)).await;
        Outcome::Unknown(cause.into())
    }
}

fn marker(id: &RunId) -> String {
    format!("{}/{}", id.allocation, id.task)
}

async fn main_process(id: &RunId) -> Result<ProcessId, String> {
    let files = id.files();
    blocking(move || files.main_process()).await.ok().flatten().ok_or_else(|| NOT_RUNNING.into())
}

/// A connection to the run's supervisor, or else what the run has left.
fn look(files: &RunFiles) -> io::Result<Result<std::os::unix::net::UnixStream, Trace>> {
    use io::ErrorKind::{ConnectionRefused, NotADirectory, NotFound};
    match files.with_short_socket_path(|path| std::os::unix::net::UnixStream::connect(path)) {
        Ok(connection) => return Ok(Ok(connection)),
        Err(error) if matches!(error.kind(), ConnectionRefused | NotFound | NotADirectory) => {}
        Err(error) => return Err(error),
    }
    let ended = file::unless_starved(file::read(&files.ended()))?;
    Ok(Err(match (ended, file::unless_starved(file::read(&files.launched()))?) {
        (Ok(Some(end)), _) => Trace::Ended(end),
        (Ok(None), Ok(None)) => Trace::Nothing,
        (_, launched) => Trace::Launched(launched.ok().flatten()),
    }))
}

/// Passes orders and progress until the supervisor is gone. `None` if it went without saying how the run ended.
async fn converse(
    (connection, launch): (std::os::unix::net::UnixStream, Option<&[u8]>),
    orders: &mut watch::Receiver<Order>,
    report: Report<'_>,
) -> io::Result<Option<Outcome>> {
    connection.set_nonblocking(true)?;
    let mut connection = UnixStream::from_std(connection)?;
    let (reader, mut writer) = connection.split();
    let mut messages = BufReader::with_capacity(256, reader).lines();
    writer.write_all(launch.unwrap_or_default()).await?;
    orders.mark_changed();
    loop {
        tokio::select! {
            message = messages.next_line() => match message?.map(|text| serde_json::from_str(&text)) {
                Some(Ok(Message::Progress(progress))) => report(progress),
                Some(Ok(Message::Ended(outcome))) => return Ok(Some(outcome)),
                // From a supervisor of a later release.
                Some(Err(_)) => {}
                None => return Ok(None),
            },
            Ok(()) = orders.changed() => {
                let order = *orders.borrow_and_update();
                if let Order::Stop { signal, grace } = order {
                    writer.write_all(&line(&Command::Stop { signal: signal.unwrap_or_default(), grace })).await?;
                }
            }
        }
    }
}
