//! What requests cost the server, at one size and at ten times that size. Each is measured on a server of its own.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use drover_client::JoinToken;
use drover_e2e::{Api, Cluster, Store, processes, until};
use drover_schemas::protocol::{JOIN_PATH, Join};
use http::Method;
use serde_json::{Value, json};

use crate::figure::Figure;
use crate::figure::Target::{AtMost, WithinTimes};

const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";
const STRATEGIC: &str = "application/strategic-merge-patch+json";
const KEYS: usize = 60_000;
const BODY_BYTES: usize = 3_000_000;
const REWRITES: usize = 500;
const REMOVED: usize = 1000;
/// The kernel counts CPU time in steps of 10 ms, so a request is repeated until it has taken this much.
const ENOUGH_CPU_SECONDS: f64 = 0.5;
/// A host's busy spells change CPU time by half, so the sizes of a patch take turns.
const ROUNDS: usize = 7;
const MOST_REPEATS: usize = 1000;
/// The allocator takes memory in steps of about this, so less cannot be told from none.
const LEAST_MB: f64 = 4.0;
/// The history keeps a burst for a minute, and the store follows within two rounds of tidying.
const SPACE_BACK_WITHIN: Duration = Duration::from_secs(80);
const SETTLED_STORE_MB: f64 = 32.0;

struct Cost {
    cpu_ms: f64,
    /// By how much the resident memory rose at its peak.
    memory_mb: f64,
}

pub fn measure() -> Vec<Figure> {
    let mut figures = Vec::from(compare("A job of 100 groups with patterns", [10, 100].map(patterns)));
    for (name, media_type) in [
        ("A strategic patch that removes 60,000 keys", STRATEGIC),
        ("A merge patch that removes 60,000 keys", "application/merge-patch+json"),
        ("A JSON patch that removes 1,000 of 60,000 keys", "application/json-patch+json"),
        ("A server-side apply of 30,000 keys", "application/apply-patch+yaml"),
    ] {
        figures.extend(compare_rounds(name, &patches(media_type)));
    }
    figures.push(
        Figure::new("Longest wait for /livez during four such patches", "ms", &[probe_wait()]).aim(AtMost(500.0)),
    );
    for (format, media_type) in [("YAML", "yaml"), ("JSON", "json"), ("protobuf", "vnd.kubernetes.protobuf")] {
        let costs = [BODY_BYTES / 10, BODY_BYTES].map(|bytes| list(media_type, bytes));
        let (name, times) = (format!("A 3 MB {format} list"), costs[1].memory_mb * 1e6 / BODY_BYTES as f64);
        figures.extend(compare(&name, costs));
        figures.push(Figure::new(&format!("{name}, memory for each byte"), "bytes", &[times]).aim(AtMost(10.0)));
    }
    let [(few, _), (many, cluster)] = [REWRITES / 10, REWRITES].map(rewrites);
    figures.extend(compare("500 rewrites of a 1 MB object", [few, many]));
    figures.push(Figure::new("The store after those", "MB", &[settled_store(&cluster)]).aim(AtMost(SETTLED_STORE_MB)));
    figures.extend(compare("Collecting 1,000 credentials of removed nodes", [REMOVED / 10, REMOVED].map(credentials)));
    figures.extend(compare("Collecting 1,000 Leases of dead servers", [REMOVED / 10, REMOVED].map(leases)));
    figures
}

fn compare(name: &str, costs: [Cost; 2]) -> [Figure; 2] {
    compare_rounds(name, &[costs])
}

/// Each round has the small size and the large one.
fn compare_rounds(name: &str, rounds: &[[Cost; 2]]) -> [Figure; 2] {
    eprintln!("measured: {name}");
    let figure = |what: &str, unit: &str, of: fn(&Cost) -> f64| {
        let [small, large] = [0, 1].map(|size| Vec::from_iter(rounds.iter().map(|round| of(&round[size]))));
        Figure::new(&format!("{name}, {what}"), unit, &large).beside("a tenth of it", &small).aim(WithinTimes(12.0))
    };
    [figure("CPU time", "ms", |it| it.cpu_ms), figure("memory", "MB", |it| it.memory_mb)]
}

/// The memory is that of the first time, and the CPU time the mean of all.
fn cost(cluster: &Cluster, most_repeats: usize, mut act: impl FnMut(usize)) -> Cost {
    let pid = cluster.server.pid();
    std::fs::write(format!("/proc/{pid}/clear_refs"), "5").expect("the peak can be reset");
    let ((resident, _), cpu) = (processes::resident(pid), processes::cpu_seconds(pid));
    act(0);
    let (memory_mb, mut done) = ((processes::resident(pid).1 - resident) / 1e6, 1);
    while done < most_repeats && processes::cpu_seconds(pid) - cpu < ENOUGH_CPU_SECONDS {
        act(done);
        done += 1;
    }
    Cost { cpu_ms: (processes::cpu_seconds(pid) - cpu) * 1e3 / done as f64, memory_mb: memory_mb.max(LEAST_MB) }
}

/// Until the controllers have tried every group against a node.
fn patterns(groups: usize) -> Cost {
    let cluster = Cluster::start(Store::Embedded, 1);
    let create = |number: usize, groups: usize| {
        let group = |index: usize| {
            let matching =
                |pattern: &str| json!({"key": "drover.dev/name", "operator": "Matches", "values": [pattern]});
            let constraints = [matching(r"^\w{1,20}$"), matching(&format!(r"^\w{{1,20}}-{number}-{index}$"))];
            let task = json!({"name": "main", "driver": "raw_exec", "config": {"command": "true"}});
            json!({"name": format!("g{index}"), "constraints": constraints, "tasks": [task]})
        };
        let (name, spec) = (format!("job{number}"), json!({"groups": Value::from_iter((0..groups).map(group))}));
        let job = json!({"apiVersion": "drover.dev/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec});
        cluster.api.call(Method::POST, "jobs", &job);
        let selector = format!("jobs?watch=true&fieldSelector=metadata.name={name}");
        let is_tried = |event: Value| event["object"]["status"]["groups"][groups - 1]["unplaced"] == 1;
        assert!(cluster.api.watch(&format!("{}/{selector}", Api::DEFAULT)).expect("a watch").any(is_tried));
    };
    // The first job of a server also builds the schemas.
    create(MOST_REPEATS, 1);
    cost(&cluster, MOST_REPEATS, |number| create(number, groups))
}

fn keys(count: usize, value: &Value) -> Value {
    (0..count).map(|number| (format!("k{number:05}"), value.clone())).collect()
}

fn config_map(data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "it"}, "data": data})
}

/// The server is restarted, so that the memory which storing the object has freed does not hide what follows.
fn cluster_with(data: Value) -> Cluster {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    cluster.api.call(Method::POST, CONFIG_MAPS, &config_map(data));
    cluster.restart_server();
    cluster
}

/// As a dry run, so that it can be repeated.
fn send_patch(api: &Api, media_type: &str, body: &str) {
    let path = format!("{CONFIG_MAPS}/it?dryRun=All&fieldManager=bench");
    let (code, answer) = api.send(Method::PATCH, &path, media_type, body.as_bytes());
    assert_eq!(code, 200, "{answer:.300}");
}

fn patches(media_type: &str) -> Vec<[Cost; 2]> {
    (0..ROUNDS).map(|_| [KEYS / 10, KEYS].map(|keys| patch(media_type, keys))).collect()
}

fn patch(media_type: &str, count: usize) -> Cost {
    let removal = |number| json!({"op": "remove", "path": format!("/data/k{number:05}")});
    let (stored, body) = match media_type {
        "application/json-patch+json" => (count, (0..count / 60).map(removal).collect()),
        // The record of who has set each key takes as much again.
        "application/apply-patch+yaml" => (count / 2, config_map(keys(count / 2, &json!("")))),
        _ => (count, json!({"data": keys(count, &Value::Null)})),
    };
    let (cluster, body) = (cluster_with(keys(stored, &json!(""))), body.to_string());
    let [first, later] =
        [1, MOST_REPEATS].map(|most| cost(&cluster, most, |_| send_patch(&cluster.api, media_type, &body)));
    // The first pays for fresh pages, which would be spread over a hundred repeats at one size and over ten at the other.
    Cost { cpu_ms: later.cpu_ms, ..first }
}

fn probe_wait() -> f64 {
    let (cluster, body) = (cluster_with(keys(KEYS, &json!(""))), json!({"data": keys(KEYS, &Value::Null)}).to_string());
    let (prober, is_over) = (Api::new(cluster.api.access.clone()), AtomicBool::new(false));
    let probe = || {
        let began = Instant::now();
        assert_eq!(prober.send(Method::GET, "/livez", "", b"").0, 200);
        began.elapsed().as_secs_f64() * 1e3
    };
    probe();
    std::thread::scope(|threads| {
        let waits =
            threads.spawn(|| std::iter::from_fn(|| (!is_over.load(Ordering::Relaxed)).then(probe)).fold(0.0, f64::max));
        let patches = [(); 4].map(|()| threads.spawn(|| send_patch(&cluster.api, STRATEGIC, &body)));
        let all_passed = patches.map(|patch| patch.join().is_ok());
        is_over.store(true, Ordering::Relaxed);
        assert_eq!(all_passed, [true; 4]);
        waits.join().expect("every probe is answered")
    })
}

/// Of the shortest items that the format has. It is refused at either size.
fn list(media_type: &str, bytes: usize) -> Cost {
    let body = match media_type {
        "yaml" | "json" => format!("[{}0]", "0,".repeat(bytes / 2 - 2)).into_bytes(),
        // An envelope with metadata of empty owners.
        _ => [b"k8s\0".to_vec(), protobuf_field(2, &protobuf_field(1, &b"\x6a\0".repeat(bytes / 2)))].concat(),
    };
    let (cluster, media_type) = (cluster_with(json!({})), format!("application/{media_type}"));
    cluster.api.send(Method::POST, CONFIG_MAPS, &media_type, b"{}");
    cost(&cluster, MOST_REPEATS, |_| assert_eq!(cluster.api.send(Method::POST, CONFIG_MAPS, &media_type, &body).0, 422))
}

/// The length is spelled in four bytes, whatever it is.
fn protobuf_field(number: u8, content: &[u8]) -> Vec<u8> {
    let length = [0, 7, 14, 21].map(|shift| (content.len() >> shift & 0x7f) as u8 | if shift < 21 { 0x80 } else { 0 });
    [&[number << 3 | 2][..], &length, content].concat()
}

fn rewrites(count: usize) -> (Cost, Cluster) {
    let cluster = cluster_with(json!({"large": "x".repeat(1_000_000)}));
    let rewrite = |number: usize| {
        cluster.api.call(Method::PATCH, &format!("{CONFIG_MAPS}/it"), &json!({"data": {"n": number.to_string()}}));
    };
    (cost(&cluster, 1, |_| (0..count).for_each(rewrite)), cluster)
}

fn settled_store(cluster: &Cluster) -> f64 {
    let file = cluster.sandbox.path("server-1/store.redb");
    let (megabytes, began) =
        (|| file.metadata().expect("the store is there").blocks() as f64 * 512.0 / 1e6, Instant::now());
    eprintln!("the store takes {:.0} MB", megabytes());
    while megabytes() > SETTLED_STORE_MB && began.elapsed() < SPACE_BACK_WITHIN {
        std::thread::sleep(Duration::from_secs(1));
    }
    megabytes()
}

/// From the nodes' joining until their credentials are refused.
fn credentials(count: usize) -> Cost {
    const NODES: &str = "/apis/drover.dev/v1/nodes";
    let cluster = Cluster::start_with(Store::Embedded, 0, &["--gc-after", "1s"]);
    let token: JoinToken = cluster.read("server-1/join-token").trim().parse().expect("a join token");
    let (api, joiner) = (&cluster.api, cluster.api.with_token(&token.token));
    let join = |number: usize| Join { name: format!("n{number:05}"), secret: "s".repeat(32) };
    cost(&cluster, 2, |_| {
        for join in (0..count).map(join) {
            let (code, answer) =
                joiner.send(Method::POST, JOIN_PATH, "application/json", json!(join).to_string().as_bytes());
            assert!((200..300).contains(&code), "{code} {answer}");
            // The label keeps the controllers from removing it first.
            let metadata = json!({"name": join.name, "labels": {"rack": "7"}});
            let node = json!({"apiVersion": "drover.dev/v1", "kind": "Node", "metadata": metadata, "spec": {}});
            api.call(Method::POST, NODES, &node);
            api.call(Method::DELETE, &format!("{NODES}/{}", join.name), &Value::Null);
        }
        let last = api.with_token(&join(count - 1).token());
        until("the last credential is collected", || last.send(Method::GET, "/version", "", b"").0 == 401);
    })
}

/// From the writing of the Leases until they are gone.
fn leases(count: usize) -> Cost {
    const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/drover-system/leases";
    let cluster = Cluster::start_with(Store::Embedded, 0, &["--gc-after", "1s"]);
    cost(&cluster, 2, |_| {
        for number in 0..count {
            let metadata = json!({"name": format!("server-dead{number:05}"), "labels": {"dead": "yes"}});
            let lease =
                json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": {}});
            cluster.api.call(Method::POST, LEASES, &lease);
        }
        until("the Leases are collected", || {
            cluster.api.items(&format!("{LEASES}?labelSelector=dead&limit=1")).is_empty()
        });
    })
}
