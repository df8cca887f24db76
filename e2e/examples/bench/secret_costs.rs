//! What Secrets and templates cost an agent, at one size and at ten times that size. Run as root, it keeps them in memory.

use drover_e2e::{Cluster, Store, processes, until};
use http::Method;
use procfs::process::Process;
use serde_json::{Value, json};

use crate::figure::Figure;
use crate::figure::Target::WithinTimes;
use crate::tasks::{SCRIPT, job, timed};

const ROTATIONS: usize = 500;
const SECRET_BYTES: usize = 200_000;
const READERS: usize = 1000;
const MATCHES: usize = 10_000;
const RENDERINGS: usize = 20;
/// Enough of them for the kernel's count of CPU time, which is in hundredths of a second.
const NEWCOMERS: usize = 50;
const SECRETS: &str = "/api/v1/namespaces/default/secrets";
const MOST_GROWTH: f64 = 12.0;
/// For what must not grow at all, with room for noise.
const LEVEL: f64 = 2.0;

pub fn measure() -> Vec<Figure> {
    let compare = |(name, unit, most): (&str, &str, f64), (large, small): (f64, f64)| {
        Figure::new(name, unit, &[large]).beside("a tenth of them", &[small]).aim(WithinTimes(most))
    };
    let of_rotations = [
        ("An agent's CPU time for 500 rotations of a 200 kB Secret", "s", MOST_GROWTH),
        ("Its peak memory meanwhile", "MB", LEVEL),
    ];
    let of_readers = [
        ("An agent's CPU time to start 1,000 tasks that read a Secret", "s", MOST_GROWTH),
        ("Its CPU time for each further one", "ms", LEVEL),
        ("Its CPU time to delete them", "s", MOST_GROWTH),
        ("Its peak memory with them", "MB", MOST_GROWTH),
        ("Its peak of threads while they are deleted", "", MOST_GROWTH),
    ];
    let of_patterns = [
        ("An agent's CPU time for 20 renderings of a template that uses a pattern 10,000 times", "s", MOST_GROWTH),
        ("Its peak memory with that template", "MB", LEVEL),
    ];
    let rotations = rotate(ROTATIONS).into_iter().zip(rotate(ROTATIONS / 10));
    let readers = read(READERS).into_iter().zip(read(READERS / 10));
    let rows = of_rotations.into_iter().zip(rotations).chain(of_readers.into_iter().zip(readers));
    let patterns = render_patterns(MATCHES).into_iter().zip(render_patterns(MATCHES / 10));
    let rows = rows.chain(of_patterns.into_iter().zip(patterns));
    rows.map(|(row, values)| compare(row, values)).collect()
}

/// A cluster with the Secret `db`, and the pid of its agent.
fn cluster() -> (Cluster, u32) {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    let url = cluster.url.clone();
    cluster.add_agent("a", &["--server", &url, "--cpu", "1000", "--memory", "1Ti"]);
    let secret =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "db"}, "stringData": {"key": "first"}});
    cluster.api.call(Method::POST, SECRETS, &secret);
    let agent = cluster.agents["a"].pid();
    (cluster, agent)
}

fn start_readers(cluster: &Cluster, name: &str, count: usize) {
    start_rendering(cluster, name, count, "{{ (secret \"db\").Data.key }}");
}

fn start_rendering(cluster: &Cluster, name: &str, count: usize, data: &str) {
    let out = cluster.sandbox.path(name);
    let mut job = job(name, count, SCRIPT, &out);
    job["spec"]["groups"][0]["tasks"][0]["templates"] =
        json!([{"destination": "secrets/key", "changeMode": "noop", "data": data}]);
    timed(&out, count, || drop(cluster.api.call(Method::POST, "jobs", &job)));
    cluster.api.await_job(name, "is healthy", |job| job.status.groups[0].healthy as usize == count);
}

/// The CPU seconds that a process takes during `work`.
fn cpu_during(pid: u32, work: impl FnOnce()) -> f64 {
    let before = processes::cpu_seconds(pid);
    work();
    processes::cpu_seconds(pid) - before
}

fn rotate(times: usize) -> [f64; 2] {
    eprintln!("rotating a Secret {times} times");
    let (cluster, agent) = cluster();
    start_readers(&cluster, "one", 1);
    let uid = cluster.api.running("one").remove(0).metadata.uid.expect("it is stored");
    let cpu = cpu_during(agent, || {
        for number in 0..times {
            let value = format!("{number:08}").repeat(SECRET_BYTES / 8);
            cluster.api.call(Method::PATCH, &format!("{SECRETS}/db"), &json!({"stringData": {"key": value}}));
            until("it has arrived", || cluster.read(&format!("a/allocs/{uid}/main/secrets/key")) == value);
        }
    });
    [cpu, processes::resident(agent).1 / 1e6]
}

fn render_patterns(matches: usize) -> [f64; 2] {
    eprintln!("rendering a template that uses a pattern {matches} times");
    let (cluster, agent) = cluster();
    let data = r#"{{ $key := (secret "db").Data.key }}{{ range loop COUNT }}{{ if regexMatch `^\w{8}$` $key }}x{{ end }}{{ end }}{{ $key }}"#;
    start_rendering(&cluster, "one", 1, &data.replace("COUNT", &matches.to_string()));
    let uid = cluster.api.running("one").remove(0).metadata.uid.expect("it is stored");
    let cpu = cpu_during(agent, || {
        for number in 0..RENDERINGS {
            let value = format!("{number:08}");
            cluster.api.call(Method::PATCH, &format!("{SECRETS}/db"), &json!({"stringData": {"key": value}}));
            let expected = "x".repeat(matches) + &value;
            until("it has arrived", || cluster.read(&format!("a/allocs/{uid}/main/secrets/key")) == expected);
        }
    });
    [cpu, processes::resident(agent).1 / 1e6]
}

fn read(count: usize) -> [f64; 5] {
    eprintln!("starting and deleting {count} tasks that read a Secret");
    let (cluster, agent) = cluster();
    let start = cpu_during(agent, || start_readers(&cluster, "many", count));
    let further = cpu_during(agent, || start_readers(&cluster, "more", NEWCOMERS)) * 1e3 / NEWCOMERS as f64;
    let mut threads = 0;
    let delete = cpu_during(agent, || {
        cluster.api.call(Method::DELETE, "jobs/many?propagationPolicy=Foreground", &Value::Null);
        until("the job is gone", || {
            let stat = Process::new(agent.cast_signed()).and_then(|process| process.stat()).expect("it runs");
            threads = threads.max(stat.num_threads);
            !cluster.api.exists("jobs/many")
        });
    });
    [start, further, delete, processes::resident(agent).1 / 1e6, threads as f64]
}
