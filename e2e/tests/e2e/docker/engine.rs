//! Docker itself stops, restarts, signals a container or warns.

use drover_e2e::docker::{Image, has_docker};
use drover_e2e::{Cluster, Daemon, Sandbox, Store, own_address, until};
use drover_schemas::{JobPhase, reason};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::drivers::Bench;
use crate::manifests::*;

/// An engine of the test's own, which touches no network of the host.
struct Engine(Daemon, std::path::PathBuf);

impl Engine {
    const READY: &str = "API listen on";

    fn start(dir: &Sandbox, flags: &[&str]) -> Self {
        std::fs::write(dir.path("daemon.json"), "{}").unwrap();
        let mut command = dir.command_of(
            "dockerd".as_ref(),
            &[flags, &["--bridge=none", "--iptables=false", "--ip-forward=false", "--storage-driver=vfs"]].concat(),
        );
        for (flag, name) in
            [("--config-file", "daemon.json"), ("--data-root", "data"), ("--exec-root", "exec"), ("--pidfile", "pid")]
        {
            command.arg(flag).arg(dir.path(name));
        }
        let own = format!("drover-test-{}", own_address());
        command.args([
            "--containerd-namespace",
            &own,
            "--containerd-plugins-namespace",
            &format!("{own}-plugins"),
            "--host",
            &Self::host(dir),
        ]);
        // Its own network namespace, since an engine without a bridge removes the `docker0` that it finds.
        let without_forwarding = r#"echo 0 > /proc/sys/net/ipv4/ip_forward && exec "$@""#;
        let mut isolated = dir.command_of("unshare".as_ref(), &["--net", "sh", "-c", without_forwarding, "sh"]);
        isolated.arg(command.get_program()).args(command.get_args());
        let mut engine = Self(Daemon::start(isolated, dir.path("dockerd.log")), dir.root().into());
        engine.0.await_output(Self::READY);
        engine
    }

    fn host(dir: &Sandbox) -> String {
        format!("unix://{}", dir.path("docker.sock").display())
    }

    /// With the agent `a`, which uses this engine.
    fn cluster(dir: &Sandbox) -> Cluster {
        let mut cluster = Cluster::start(Store::Embedded, 0);
        let mut agent = cluster.sandbox.command(&cluster.agent_args("a", &["--drivers", "docker"]));
        agent.env("DOCKER_HOST", Self::host(dir));
        cluster.add_agent_as("a", agent);
        cluster
    }

    fn resume(&mut self) {
        self.0.restart();
        self.0.await_output(Self::READY);
    }

    fn stop(&mut self) {
        self.0.signal(Signal::SIGTERM);
        self.0.await_exit();
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.stop();
        // An engine with live-restore leaves its folders mounted for its successor.
        let mounts = procfs::process::Process::myself().and_then(|me| me.mountinfo()).unwrap();
        for mount in mounts.0.iter().rev().filter(|mount| mount.mount_point.starts_with(&self.1)) {
            let _ = nix::mount::umount2(&mount.mount_point, nix::mount::MntFlags::MNT_DETACH);
        }
    }
}

#[test]
fn a_container_is_adopted_after_a_restart_of_docker_with_live_restore() {
    if !has_docker() {
        return;
    }
    let dir = Sandbox::create();
    let mut engine = Engine::start(&dir, &["--live-restore"]);
    let (image, cluster) = (Image::build(Some(Engine::host(&dir))), Engine::cluster(&dir));
    let config = json!({"image": image.name, "networkMode": "host"});
    cluster.apply_and_wait(
        &service("j", 1, STAY).with_task(json!({"driver": "docker", "config": config, "killTimeout": "0s"})),
    );
    let pids = cluster.api.pids("j");

    let works = |cluster: &Cluster| cluster.api.node("a").status.drivers["docker"].healthy;
    engine.stop();
    until("the driver is seen to be down", || !works(&cluster));
    engine.resume();
    until("it is seen to be back", || works(&cluster));
    assert_eq!((cluster.api.pids("j"), cluster.sandbox.task_processes()), (pids.clone(), pids));
    cluster.run(&["delete", "job", "j"]).succeeds();
    assert!(image.containers().is_empty());
}

/// It exits with code 0 when it is told to stop, with its work undone, and finishes that on a SIGHUP.
const YIELDING: &str = "trap 'exit 0' TERM; trap 'done=1' HUP; echo ready; until [ $done ]; do sleep 0.05; done";

/// Starts a batch job of that script which is never run twice, and waits until it is ready for signals.
pub fn start_yielding(cluster: &Cluster, name: &str, task: Value) {
    let at_most_once = once().with(json!({"disconnect": {"replace": false}}));
    cluster.apply(&batch(name, 1, YIELDING).with_task(task).with_group(at_most_once));
    until("it is ready", || cluster.run(&["logs", name]).stdout.contains("ready") && cluster.api.pids(name).len() == 1);
}

#[track_caller]
pub fn assert_unknown_outcome(cluster: &Cluster, job: &str) {
    let status = cluster.api.await_allocation(job, "ends", |it| it.status.phase.is_final()).status;
    assert_eq!((&*status.reason, status.succeeded), (reason::OUTCOME_UNKNOWN, false), "{status:?}");
}

#[test]
fn a_container_that_docker_stops_as_it_shuts_down_has_an_unknown_outcome() {
    if !has_docker() {
        return;
    }
    let dir = Sandbox::create();
    let mut engine = Engine::start(&dir, &[]);
    let (image, mut cluster) = (Image::build(Some(Engine::host(&dir))), Engine::cluster(&dir));
    let container = json!({"driver": "docker", "config": {"image": image.name, "networkMode": "host"}});
    start_yielding(&cluster, "seen", container.clone());
    engine.stop();
    engine.resume();
    assert_unknown_outcome(&cluster, "seen");

    cluster.restart_agent("a");
    start_yielding(&cluster, "unseen", container);
    cluster.agent("a").kill();
    engine.stop();
    engine.resume();
    cluster.restart_agent("a");
    assert_unknown_outcome(&cluster, "unseen");
}

#[test]
fn a_container_that_is_stopped_by_hand_has_an_unknown_outcome_and_one_that_is_only_signalled_has_its_own() {
    let Some(mut bench) = Bench::of("docker", &[]) else { return };
    let (cluster, image) = (&mut bench.cluster, bench.image.as_ref().unwrap());
    let container = json!({"driver": "docker", "config": {"image": image.name}});
    let by_hand = |words: &[&str]| {
        let running = image.docker(&["ps", "--quiet", "--filter", &format!("ancestor={}", image.name)]).succeeds();
        image.docker(&[words, &[running.trim()]].concat()).succeeds();
    };
    start_yielding(cluster, "stopped", container.clone());
    by_hand(&["stop"]);
    assert_unknown_outcome(cluster, "stopped");

    start_yielding(cluster, "reloaded", container.clone());
    by_hand(&["kill", "--signal", "HUP"]);
    cluster.api.await_phase("reloaded", JobPhase::Complete);

    start_yielding(cluster, "killed", container);
    cluster.agent("a").kill();
    by_hand(&["kill", "--signal", "TERM"]);
    cluster.restart_agent("a");
    assert_unknown_outcome(cluster, "killed");
}

#[test]
fn a_claim_is_kept_while_docker_is_away_and_its_container_runs() {
    if !has_docker() {
        return;
    }
    let dir = Sandbox::create();
    let mut engine = Engine::start(&dir, &["--live-restore"]);
    let (image, mut cluster) = (Image::build(Some(Engine::host(&dir))), Engine::cluster(&dir));
    let container = json!({"driver": "docker", "config": {"image": image.name, "networkMode": "host"}});
    let writer = mounting(service("j", 1, STAY).with_task(container), json!({"source": "db"}), "/data");
    cluster.apply_and_wait(&json!([volume("db", json!({})), writer]));
    let path = format!("allocations/{}", cluster.api.running("j")[0].metadata.name.as_ref().unwrap());
    cluster.agent("a").kill();
    engine.stop();
    cluster.run(&["delete", "job", "j", "--no-wait"]).succeeds();
    until("it is to go", || {
        !cluster.api.get(&path)["metadata"]["deletionTimestamp"].is_null()
            || cluster.api.get(&path)["spec"]["desired"] == "Stop"
    });
    cluster.api.call(http::Method::PATCH, &path, &json!({"metadata": {"finalizers": null}}));
    until("the server has forgotten it", || !cluster.api.exists(&path));
    ["a/state", "a/runs"].iter().for_each(|folder| std::fs::remove_dir_all(cluster.sandbox.path(folder)).unwrap());
    let _ = std::fs::remove_file(cluster.sandbox.path("a/images.json"));

    cluster.restart_agent("a");
    let is_claimed = |cluster: &Cluster| {
        let volume: drover_schemas::Volume = serde_json::from_value(cluster.api.get("volumes/db")).unwrap();
        volume.status.claims.iter().any(|claim| !claim.released)
    };
    until("the agent has tried", || cluster.agents["a"].output().contains("may still run") || !is_claimed(&cluster));
    let while_away = (is_claimed(&cluster), cluster.sandbox.task_processes().len());
    engine.resume();
    assert_eq!(while_away, (true, 1));
    until("the claim is released", || !is_claimed(&cluster));
    assert_eq!(cluster.sandbox.task_processes(), [0; 0]);
}

#[test]
fn what_docker_warns_of_is_said() {
    if !has_docker() {
        return;
    }
    let dir = Sandbox::create();
    let _engine = Engine::start(&dir, &[]);
    let (image, cluster) = (Image::build(Some(Engine::host(&dir))), Engine::cluster(&dir));
    // A dropped limit is told in the same way, but only a kernel that lacks a controller brings that about.
    cluster
        .apply_and_wait(&service("j", 1, STAY).with_task(json!({"driver": "docker", "config": {"image": image.name}})));
    let why = cluster.run(&["why", "j"]).succeeds();
    assert!(why.contains("DriverWarning") && why.contains("Docker warns: "), "{why}");
}
