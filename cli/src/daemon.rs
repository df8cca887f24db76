//! The commands that keep running: `dev`, `server` and `agent`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use drover_apiserver::Server;
use drover_client::{Access, Client, JoinToken, ServerUrl};
use drover_node_agent::{Agent, ArtifactLimits, NetworkSettings, Overrides, Permissions, Retention};
use drover_schemas::names::JOB_LABEL;
use drover_schemas::{Allocation, Driver, Job, Kind};
use drover_telemetry::{Level, log};
use kube::api::ListParams;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;

use crate::args::{AgentArgs, DevArgs, LogArgs, NodeArgs, ServerArgs, StoreArgs, Waiting};
use crate::connect::{self, Announcement};
use crate::input::{self, Manifest};
use crate::{apply, debug, output};

/// Each node or task needs a few. Tasks inherit the limit, so it is not raised further than that calls for.
const DESCRIPTORS: u64 = 65_536;
/// In place of the inherited one, since tasks of other users must be able to read what the agent and their siblings make
/// for them. Whatever is private is made with a mode of its own.
const AGENT_UMASK: Mode = Mode::S_IWGRP.union(Mode::S_IWOTH);

/// The signals that ask a daemon to exit.
struct Interrupts(Vec<Signal>);

impl Interrupts {
    /// Also sets up the rest of what a daemon's process needs.
    fn prepare_process(role: &'static str, data_dir: &Path, args: &LogArgs) -> Result<Self> {
        let usual = || std::env::var("DROVER_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(Level::INFO);
        log::begin(args.log_level.unwrap_or_else(usual), args.log_format);
        debug::answer_signals(role, data_dir.into())?;
        if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
            let _ = setrlimit(Resource::RLIMIT_NOFILE, soft.max(hard.min(DESCRIPTORS)), hard);
        }
        // `nohup` asks for hang-ups to be ignored.
        let ignored = procfs::process::Process::myself().and_then(|me| me.status()).map_or(0, |status| status.sigign);
        let hangup = (ignored & 1 == 0).then(SignalKind::hangup);
        // Each once: a second listener would pass for a second signal, which cuts a shutdown short.
        let kinds = [SignalKind::terminate(), SignalKind::interrupt()].into_iter().chain(hangup);
        Ok(Self(kinds.map(signal).collect::<Result<_, _>>()?))
    }

    /// Returns whether it was SIGTERM.
    async fn next(&mut self) -> bool {
        let (_, position, _) =
            futures::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
        position == 0
    }
}

/// A server with its controllers.
struct ControlPlane {
    server: Server,
    /// Closes when they have stopped.
    controllers: oneshot::Receiver<()>,
    stop_controllers: oneshot::Sender<()>,
}

impl ControlPlane {
    async fn start(data_dir: PathBuf, advertise: Vec<ServerUrl>, args: StoreArgs) -> Result<Self> {
        let StoreArgs { listen, etcd, tls, key_file, node_timeout, gc_after, node_label_prefixes } = args;
        let config = drover_apiserver::Config {
            data_dir,
            listen,
            advertise,
            tls_names: tls.tls_names,
            own_certificate: tls.tls_cert.zip(tls.tls_key),
            certificate_lifetime: tls.certificate_lifetime.into(),
            etcd: etcd.into(),
            key_file,
            node_timeout: node_timeout.into(),
            gc_after,
            node_label_prefixes: node_label_prefixes.clone(),
            forecaster: drover_controllers::forecast,
            more_metrics: drover_controllers::add_metrics,
        };
        let server = Server::start(config).await?;
        let config = drover_controllers::Config { server_id: server.id.clone(), gc_after, node_label_prefixes };
        // On a thread of their own they wait behind no fleet's requests, and a long plan holds none of those up.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let client = {
            let _within = runtime.enter();
            server.controllers_client()
        };
        let ((stop_controllers, stop), (running, controllers)) = (oneshot::channel(), oneshot::channel());
        let run = move || {
            runtime.block_on(drover_controllers::run_until(client, config, async { _ = stop.await }));
            drop(running);
        };
        std::thread::Builder::new().name("controllers".into()).spawn(run).context("cannot start the controllers")?;
        Ok(Self { server, controllers, stop_controllers })
    }

    /// Hands the lead over, and finishes the requests under way. Another signal cuts that short.
    async fn shut_down(self, interrupts: &mut Interrupts) {
        let in_order = async {
            drop(self.stop_controllers);
            let _ = self.controllers.await;
            self.server.shut_down().await;
        };
        tokio::select! {
            () = in_order => {}
            _ = interrupts.next() => {}
        }
    }

    async fn failure(&mut self) -> anyhow::Error {
        tokio::select! {
            error = self.server.failure() => error.into(),
            _ = &mut self.controllers => anyhow!("the controllers have stopped unexpectedly"),
        }
    }
}

async fn start_agent(
    data_dir: PathBuf,
    servers: Vec<ServerUrl>,
    token: JoinToken,
    drivers: Vec<Driver>,
    node: NodeArgs,
    hidden: Vec<PathBuf>,
) -> Result<Agent> {
    let NodeArgs { name, cpu, memory, advertise, datacenter, cgroup_parent, host_root, boot_id, .. } = node;
    let mut devices: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for (name, device) in node.devices {
        anyhow::ensure!(!devices.values().flatten().any(|known| *known == device), "--device names {device} twice");
        devices.entry(name).or_default().push(device);
    }
    let mut host_volumes = BTreeMap::new();
    for (name, volume) in node.host_volumes {
        let earlier = host_volumes.insert(name.clone(), volume.clone());
        anyhow::ensure!(earlier.is_none_or(|it| it == volume), "--host-volume gives two folders the name {name}");
    }
    let config = drover_node_agent::Config {
        labels: node.labels.into_iter().collect(),
        overrides: Overrides {
            cpu,
            memory,
            advertise,
            networks: node.host_networks,
            datacenter: datacenter.clone(),
            pool: node.node_pool,
            class: node.node_class,
            cores: node.cores,
            cgroup_parent,
            host_root,
            boot_id,
        },
        permissions: Permissions { privileged: node.allow_privileged, host_paths: node.allow_host_paths },
        retention: Retention {
            age: node.keep_for,
            allocations: node.keep_allocs,
            images: node.keep_images,
            least_free: node.min_free_disk,
        },
        artifacts: ArtifactLimits {
            size: node.artifact_max_size,
            time: node.artifact_timeout,
            allows_link_local: node.allow_link_local,
            allows_host_paths: node.allow_host_paths,
        },
        host_volumes,
        networks: NetworkSettings {
            plugin_dirs: node.cni_path,
            config_dir: node.cni_config_dir,
            bridge: node.bridge_name,
            subnet: node.bridge_subnet,
            dns_upstreams: node.dns_upstream,
            datacenter,
        },
        devices,
        dns: node.dns,
        data_dir,
        servers,
        token,
        name,
        drivers,
        hidden,
    };
    Ok(Agent::start(config).await?)
}

pub(crate) async fn server(args: ServerArgs) -> Result<()> {
    let mut interrupts = Interrupts::prepare_process("server", &args.data_dir, &args.log)?;
    let mut plane = tokio::select! {
        plane = ControlPlane::start(args.data_dir, args.advertise, args.store) => plane?,
        _ = interrupts.next() => return Ok(()),
    };
    let Server { address, kubeconfig, .. } = &plane.server;
    tracing::info!("listening on {}, with the kubeconfig {}", ServerUrl::from(*address), kubeconfig.display());
    tokio::select! {
        error = plane.failure() => return Err(error),
        _ = interrupts.next() => {}
    }
    tracing::info!("shutting down");
    plane.shut_down(&mut interrupts).await;
    Ok(())
}

pub(crate) async fn agent(args: AgentArgs) -> Result<()> {
    let mut interrupts = Interrupts::prepare_process("agent", &args.data_dir, &args.log)?;
    umask(AGENT_UMASK);
    let text = std::fs::read(&args.token_file).map_err(|error| error.to_string());
    let token = text.and_then(|bytes| drover_schemas::yaml::decode_text(&bytes)?.parse());
    let token = token.map_err(|cause| anyhow!("cannot use --token-file {}: {cause}", args.token_file.display()))?;
    let agent = start_agent(args.data_dir, args.servers, token, args.drivers, args.node, vec![args.token_file]).await?;
    let announce = async {
        agent.ready().await;
        tracing::info!("node {} is ready", agent.name());
        std::future::pending().await
    };
    let is_shutdown = tokio::select! {
        never = announce => never,
        is_termination = interrupts.next() => is_termination,
    };
    if let Some(deadline) = args.drain_on_shutdown.filter(|_| is_shutdown) {
        tracing::info!("draining the node, for up to {deadline}; another signal exits at once");
        tokio::select! {
            outcome = agent.drain(deadline) => match outcome {
                Ok(()) => tracing::info!("the node is drained"),
                Err(cause) => tracing::warn!("the node is not drained: {cause}"),
            },
            _ = interrupts.next() => {}
        }
    }
    agent.leave().await;
    tracing::info!("exiting; what the node runs keeps running");
    Ok(())
}

pub(crate) async fn dev(args: DevArgs) -> Result<()> {
    let manifests = if args.files.is_empty() { Vec::new() } else { input::read(&args.files, &args.job_files, None)? };
    let default_dir = || connect::state_dir().map(|dir| dir.join("dev"));
    let dir = args.data_dir.or_else(default_dir).context("HOME is not set; give --data-dir")?;
    let mut interrupts = Interrupts::prepare_process("dev", &dir, &args.log)?;
    umask(AGENT_UMASK);
    let mut plane = ControlPlane::start(dir.clone(), Vec::new(), args.store).await?;
    let Server { id, local_url, kubeconfig, join_token, .. } = &plane.server;
    let (url, kubeconfig) = (local_url.clone(), kubeconfig.clone());
    let agent = start_agent(
        dir.join("agent"),
        vec![url.clone()],
        join_token.clone(),
        Driver::ALL.into(),
        args.node,
        vec![dir.clone()],
    )
    .await?;
    let announcement = Announcement::new(id, &kubeconfig);

    let greet = async {
        agent.ready().await;
        note!("Drover is listening on {url}, with the node {}. Its data is in {}.", agent.name(), dir.display());
        if let Err(error) = &announcement {
            note!("Other commands need --kubeconfig {}, because: {error:#}", kubeconfig.display());
        }
        if let Err(error) = run_manifests(&kubeconfig, &manifests).await {
            output::error(&error);
        }
        note!("{}", suggestions(&manifests));
        std::future::pending().await
    };
    tokio::select! {
        () = greet => {}
        error = plane.failure() => return Err(error.context("the server has failed, and its tasks keep running")),
        _ = interrupts.next() => {}
    }
    note!("Stopping the tasks. Ctrl-C again kills them.");
    agent.halt(async { _ = interrupts.next().await }).await;
    plane.shut_down(&mut interrupts).await;
    Ok(())
}

async fn run_manifests(kubeconfig: &Path, manifests: &[Manifest]) -> Result<()> {
    let client = Client::new(Access::from_kubeconfig(kubeconfig)?)?;
    apply::run(&client, manifests, &Waiting { wait: true, timeout: None }).await?;
    for job in manifests.iter().filter(|manifest| manifest.kind() == Kind::of::<Job>()) {
        let api = kube::Api::<Allocation>::namespaced(client.kube(), job.namespace(&client));
        let allocations = api.list(&ListParams::default().labels(&format!("{JOB_LABEL}={}", job.name()))).await;
        for allocation in allocations.map_err(drover_client::Error::from)?.iter().filter(|it| it.should_run()) {
            for (port, number) in &allocation.spec.ports {
                let scheme = if port.starts_with("http") { "http://" } else { "" };
                note!("  {scheme}127.0.0.1:{number}  {}", allocation.metadata.name.as_deref().unwrap_or_default());
            }
        }
    }
    Ok(())
}

fn suggestions(manifests: &[Manifest]) -> String {
    // As it was started, since it may not be on the PATH yet.
    let drover = std::env::args_os().next().unwrap_or_default().to_string_lossy().into_owned();
    let commands = match manifests.iter().find(|manifest| manifest.kind() == Kind::of::<Job>()).map(Manifest::name) {
        Some(job) => ["get allocs".into(), format!("logs {job} -f"), "ui".into()],
        None => ["init hello", "apply -f hello.yaml --wait", "ui"].map(String::from),
    };
    let listed = commands.map(|command| format!("  {drover} {command}\n")).concat();
    format!("\nIn another terminal, try:\n{listed}Ctrl-C here stops Drover and its tasks.")
}
