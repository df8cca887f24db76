//! One node, measured from outside by the tasks' own clocks, beside the bare kernel doing the same work.

use std::path::Path;
use std::process::{Child, Command};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use drover_e2e::{Cluster, Journal, Proxy, Store, eventually, processes, until};
use http::Method;
use nix::sys::signal::Signal;
use procfs::process::Process;
use serde_json::{Value, json};

use crate::{Figure, median};

const LATENCY_SAMPLES: usize = 100;
const BURSTS: usize = 5;
const BURST_SIZE: usize = 200;
const ADOPTED: usize = 500;
const RESTARTS: usize = 1000;
/// The time at which it runs is read one `exec` after the task's first instruction.
const SCRIPT: &str = r#"date +%s%N > "$OUT/$DROVER_ALLOC_INDEX"; exec sleep "$STAY""#;

pub fn measure(store: Store) -> Vec<Figure> {
    let mut cluster = Cluster::start(store, 0);
    let url = cluster.url.clone();
    cluster.add_agent("a", &["--server", &url, "--cpu", "1000", "--memory", "1Ti"]);
    let daemons = [cluster.server.pid(), cluster.agents["a"].pid()];
    let idle = drover_pss(&daemons) as f64;

    eprintln!("starting {LATENCY_SAMPLES} jobs of one task, one after the other");
    let (mut latency, mut kernel_latency) = (Vec::new(), Vec::new());
    for sample in 0..LATENCY_SAMPLES {
        let name = format!("one-{sample}");
        latency.push(start(&cluster, &name, 1));
        remove(&cluster, &name);
        kernel_latency.push(start_bare(&cluster.sandbox.path(&format!("bare-{name}")), 1));
    }

    eprintln!("starting {BURST_SIZE} tasks, {BURSTS} times");
    let (mut burst, mut kernel_burst, mut overhead, mut whole) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for sample in 0..BURSTS {
        let name = format!("many-{sample}");
        burst.push(start(&cluster, &name, BURST_SIZE));
        cluster.api.await_job(&name, "runs", |job| job.status.groups[0].running as usize == BURST_SIZE);
        let ours = drover_pss(&daemons) as f64;
        let tasks: u64 = cluster.sandbox.task_processes().into_iter().map(processes::pss).sum();
        overhead.push((ours - idle) / BURST_SIZE as f64 / 1e3);
        whole.push((ours + tasks as f64) / BURST_SIZE as f64 / 1e3);
        remove(&cluster, &name);
        kernel_burst.push(start_bare(&cluster.sandbox.path(&format!("bare-{name}")), BURST_SIZE));
    }
    let [descriptors, threads, bytes] = task_restarts(&mut cluster);
    let figure = |name, unit, samples, kernel, limit| Figure { name, unit, samples, kernel, limit };
    vec![
        figure(
            "Create a job, to its task's first instruction",
            "ms",
            latency,
            Some(median(&mut kernel_latency)),
            Some(40.0),
        ),
        figure("Start 200 tasks", "ms", burst, Some(median(&mut kernel_burst)), Some(3000.0)),
        figure("Memory that Drover adds per task", "kB", overhead, None, Some(1000.0)),
        figure("All memory, Drover's and the tasks', per task", "kB", whole, None, Some(1000.0)),
        figure("Memory of the idle server and agent", "MB", vec![idle / 1e6], None, None),
        figure("An agent with 500 tasks is current again", "ms", agent_restarts(&mut cluster), None, Some(2000.0)),
        figure("An agent is current again after its watch stalls", "ms", stalls(&mut cluster), None, Some(5000.0)),
        figure("Descriptors gained over 1,000 task restarts", "", vec![descriptors], None, Some(2.0)),
        figure("Threads gained over 1,000 task restarts", "", vec![threads], None, Some(2.0)),
        figure("Memory gained over 1,000 task restarts", "kB", vec![bytes / 1e3], None, Some(500.0)),
    ]
}

/// The milliseconds from starting the agent until it has adopted its tasks and run one that was placed meanwhile.
fn agent_restarts(cluster: &mut Cluster) -> Vec<f64> {
    eprintln!("restarting an agent that has {ADOPTED} tasks, {BURSTS} times");
    start(cluster, "held", ADOPTED);
    cluster.api.await_job("held", "is healthy", |job| job.status.groups[0].healthy as usize == ADOPTED);
    let pids = cluster.api.pids("held");
    let restart = |sample| {
        let (name, out) = (format!("new-{sample}"), cluster.sandbox.path(&format!("new-{sample}")));
        cluster.agent("a").kill();
        cluster.api.call(Method::POST, "jobs", &job(&name, 1, SCRIPT, &out));
        cluster.api.await_allocation(&name, "is placed", |_| true);
        let began = Instant::now();
        timed(&out, 1, || cluster.agent("a").restart());
        // It holds one connection to each task's supervisor.
        until("all are adopted", || footprint(cluster.agents["a"].pid())[0] > ADOPTED as f64);
        let elapsed = began.elapsed().as_secs_f64() * 1e3;
        remove(cluster, &name);
        elapsed
    };
    let samples = (0..BURSTS).map(restart).collect();
    assert_eq!(cluster.api.pids("held"), pids);
    remove(cluster, "held");
    samples
}

/// The milliseconds until a task runs whose allocation was cut off in the middle of the agent's watch.
fn stalls(cluster: &mut Cluster) -> Vec<f64> {
    let proxy = Proxy::before(cluster);
    cluster.api.call(Method::PATCH, "/apis/drover.dev/v1/nodes/a", &json!({"spec": {"unschedulable": true}}));
    cluster.add_agent("b", &["--server", &proxy.url, "--token-file", "proxy-token"]);
    let stall = |sample| {
        proxy.stall_watches(1);
        let elapsed = start(cluster, &format!("stalled-{sample}"), 1);
        remove(cluster, &format!("stalled-{sample}"));
        elapsed
    };
    (0..3).map(stall).collect()
}

/// What a fresh agent gains over 1,000 restarts of a task, after as many to warm up.
fn task_restarts(cluster: &mut Cluster) -> [f64; 3] {
    eprintln!("restarting a task {} times", 2 * RESTARTS);
    cluster.restart_agent("a");
    let script = format!(r#"echo >> "$OUT"; [ $(($(wc -l < "$OUT") % {RESTARTS})) != 0 ] || exec sleep 600"#);
    let journal = Journal(cluster.sandbox.path("restarts"));
    let mut looping = job("loop", 1, &script, &journal.0);
    looping["spec"]["groups"][0]["restart"] = json!({"attempts": 1_000_000, "delay": "0s"});
    cluster.api.call(Method::POST, "jobs", &looping);
    let rest = |round: usize| {
        journal.await_lines(round * RESTARTS);
        cluster.api.await_job("loop", "rests", |job| job.status.groups[0].healthy == 1);
        footprint(cluster.agents["a"].pid())
    };
    let before = rest(1);
    processes::send(cluster.api.pids("loop")[0], Signal::SIGKILL);
    let after = rest(2);
    remove(cluster, "loop");
    [0, 1, 2].map(|which| after[which] - before[which])
}

/// Descriptors, threads, and bytes of its own memory.
fn footprint(pid: u32) -> [f64; 3] {
    let process = Process::new(pid.cast_signed()).expect("it runs");
    let status = process.status().expect("it runs");
    [process.fd_count().unwrap_or(0) as f64, status.threads as f64, status.rssanon.unwrap_or(0) as f64 * 1024.0]
}

/// Of the daemons, the spawner and the supervisors.
fn drover_pss(daemons: &[u32]) -> u64 {
    let spawners: Vec<u32> = daemons.iter().flat_map(|daemon| processes::children(*daemon)).collect();
    let supervisors: Vec<u32> = spawners.iter().flat_map(|spawner| processes::children(*spawner)).collect();
    [daemons, &spawners, &supervisors].concat().into_iter().map(processes::pss).sum()
}

/// The milliseconds from sending a job until the last of its tasks has run.
fn start(cluster: &Cluster, name: &str, count: usize) -> f64 {
    let out = cluster.sandbox.path(name);
    let job = job(name, count, SCRIPT, &out);
    timed(&out, count, || drop(cluster.api.call(Method::POST, "jobs", &job)))
}

pub fn job(name: &str, count: usize, script: &str, out: &Path) -> Value {
    let task = json!({
        "name": "main",
        "driver": "raw_exec",
        "config": {"command": "/bin/sh", "args": ["-c", script]},
        "env": {"OUT": out, "STAY": 600},
    });
    let spec = json!({"groups": [{"name": "main", "count": count, "tasks": [task]}]});
    json!({"apiVersion": "drover.dev/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec})
}

fn remove(cluster: &Cluster, name: &str) {
    cluster.api.call(Method::DELETE, &format!("jobs/{name}?propagationPolicy=Foreground"), &Value::Null);
    until("the job is gone", || !cluster.api.exists(&format!("jobs/{name}")));
}

fn start_bare(out: &Path, count: usize) -> f64 {
    let spawn = |index: usize| {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", SCRIPT]).env("OUT", out).env("STAY", "600").env("DROVER_ALLOC_INDEX", index.to_string());
        command.spawn().expect("sh starts")
    };
    let mut children: Vec<Child> = Vec::new();
    let elapsed = timed(out, count, || children.extend((0..count).map(spawn)));
    for mut child in children {
        child.kill().and_then(|()| child.wait()).expect("a child can be killed");
    }
    elapsed
}

fn timed(out: &Path, count: usize, launch: impl FnOnce()) -> f64 {
    std::fs::create_dir(out).expect("the sandbox is writable");
    let started = SystemTime::now().duration_since(UNIX_EPOCH).expect("the clock is set").as_nanos();
    launch();
    let stamp = |index: usize| {
        std::fs::read_to_string(out.join(index.to_string())).ok()?.strip_suffix('\n')?.parse::<u128>().ok()
    };
    let last = (0..count).map(|index| eventually("a task has run", || stamp(index))).max().unwrap_or(started);
    (last - started) as f64 / 1e6
}
