//! Measures one node from outside, by the tasks' own clocks, beside the bare kernel doing the same work.
//! `scripts/bench` builds and runs it. It fails if a figure misses its limit.

use std::path::Path;
use std::process::{Child, Command, ExitCode};
use std::time::{SystemTime, UNIX_EPOCH};

use drover_e2e::{Cluster, Store, eventually, processes, until};
use http::Method;
use serde_json::{Value, json};

const LATENCY_SAMPLES: usize = 100;
const BURSTS: usize = 5;
const BURST_SIZE: usize = 200;
/// The time at which it runs is read one `exec` after the task's first instruction.
const SCRIPT: &str = r#"date +%s%N > "$OUT/$DROVER_ALLOC_INDEX"; exec sleep "$STAY""#;

struct Figure {
    name: &'static str,
    unit: &'static str,
    samples: Vec<f64>,
    kernel: Option<f64>,
    limit: Option<f64>,
}

fn main() -> ExitCode {
    let mut all_hold = true;
    for store in [Store::Embedded, Store::Etcd] {
        println!(
            "\n{store:?} store\n\n| Figure | Median | Range | Bare kernel | Ratio | Limit |\n|---|---|---|---|---|---|"
        );
        for Figure { name, unit, mut samples, kernel, limit } in measure(store) {
            let value = median(&mut samples);
            let shown = |value: f64| format!("{value:.1} {unit}");
            let range = format!("{:.1} to {}", samples[0], shown(samples[samples.len() - 1]));
            let ratio = kernel.map(|kernel| format!("{:.1}", value / kernel)).unwrap_or_default();
            let [kernel, stated] = [kernel, limit].map(|value| value.map(shown).unwrap_or_default());
            println!("| {name} | {} | {range} | {kernel} | {ratio} | {stated} |", shown(value));
            all_hold &= limit.is_none_or(|limit| value <= limit);
        }
    }
    if all_hold { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn measure(store: Store) -> Vec<Figure> {
    let mut cluster = Cluster::start(store, 0);
    cluster.add_agent("a", &["--cpu", "1000", "--memory", "1Ti"]);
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
    ]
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
    let task = json!({
        "name": "main",
        "driver": "raw_exec",
        "config": {"command": "/bin/sh", "args": ["-c", SCRIPT]},
        "env": {"OUT": out, "STAY": 600},
    });
    let spec = json!({"groups": [{"name": "main", "count": count, "tasks": [task]}]});
    let job = json!({"apiVersion": "drover.dev/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec});
    timed(&out, count, || drop(cluster.api.call(Method::POST, "jobs", &job)))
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

/// Also sorts them.
fn median(samples: &mut [f64]) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
