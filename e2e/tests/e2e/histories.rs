//! Nothing lost: many writers and watchers record what they see while servers and etcd are killed at random.

use std::ffi::OsStr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use drover_client::{Access, retry_delay};
use drover_e2e::history::{Attempt, History, Outcome, Seen};
use drover_e2e::{Api, Daemon, Etcd, Sandbox, eventually, own_address, until};
use http::Method;
use serde_json::{Value, json};

use crate::api::MAPS;
use crate::manifests::*;

const WRITERS: u64 = 12;
const KEYS: usize = 5;
const FAULTS: usize = 12;
/// Bounds each writer, far beyond what a run takes.
const MOST_ATTEMPTS: usize = 200_000;
const LAST_KEY: &str = "last";

#[test]
fn on_the_embedded_store() {
    run(Vec::new(), 1);
}

#[test]
fn on_debians_etcd() {
    run(Etcd::three(OsStr::new(Etcd::USUAL)), 2);
}

#[test]
fn on_conda_forges_etcd() {
    let Some(program) = Etcd::of_conda_forge() else { return };
    run(Etcd::three(program.as_os_str()), 3);
}

#[derive(Default)]
struct Progress {
    acknowledged: AtomicUsize,
    is_over: AtomicBool,
}

/// Lets the writers go also when the test fails.
struct End<'a>(&'a Progress);

impl Drop for End<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, SeqCst);
    }
}

fn version(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
}

fn run(mut etcd: Vec<Etcd>, seed: u64) {
    let sandbox = Sandbox::create();
    std::fs::write(sandbox.path("key"), "5e".repeat(32)).unwrap();
    let addresses: Vec<String> = (0..etcd.len().max(1)).map(|_| format!("{}:17646", own_address())).collect();
    let start = |(at, listen): (usize, &String)| {
        let name = format!("server{at}");
        // Each begins with another member.
        let urls =
            etcd.iter().cycle().skip(at).take(etcd.len()).map(|member| &*member.url).collect::<Vec<_>>().join(",");
        let store = ["--etcd", &urls].into_iter().filter(|_| !urls.is_empty());
        let args: Vec<&str> =
            ["server", "--data-dir", &name, "--listen", listen, "--key-file", "key"].into_iter().chain(store).collect();
        let mut server = sandbox.daemon(&name, &args);
        server.await_output("listening on");
        server
    };
    let mut servers: Vec<Daemon> = addresses.iter().enumerate().map(start).collect();
    let access = Api::from_kubeconfig(&sandbox.path("server0/kubeconfig")).access;
    let connect =
        || Api::new(Access { servers: addresses.iter().map(|it| it.parse().unwrap()).collect(), ..access.clone() });
    let (beginning, progress) = (version(&connect().get(MAPS)), &Progress::default());

    // Outside the scope, which would wait for them if the test failed.
    let watchers = [(); 3].map(|()| connect()).map(|api| std::thread::spawn(move || follow(&api, beginning)));
    let (attempts, mut watches) = std::thread::scope(|threads| {
        let writers: Vec<_> = (0..WRITERS)
            .map(|number| (connect(), seed * 100 + number))
            .map(|(api, seed)| threads.spawn(move || write(&api, seed, progress)))
            .collect();
        let end = End(progress);
        disturb(&mut servers, &mut etcd, seed, progress);
        drop(end);
        let mut attempts: Vec<Attempt> = writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect();
        // Each server's writes end with its restart, so that none of unknown outcome lands after the last.
        servers.iter_mut().for_each(revive);
        until("the last write is made", || {
            attempts.push(attempt(&connect(), LAST_KEY, None, Some("end".into())));
            attempts.last().unwrap().outcome != Outcome::Unknown
        });
        (attempts, Vec::from(watchers.map(|watcher| watcher.join().unwrap())))
    });
    watches.push(follow(&connect(), beginning));
    let entry = |map: &Value| {
        (map["metadata"]["name"].as_str().unwrap().into(), (version(map), map["data"]["v"].as_str().unwrap().into()))
    };
    let history = History { attempts, watches, end: connect().items(MAPS).iter().map(entry).collect() };
    history.check().unwrap();
    let count = |outcome: Outcome| history.attempts.iter().filter(|it| it.outcome == outcome).count();
    println!(
        "{} events, {} refused, {} unknown",
        history.watches[0].len(),
        count(Outcome::Refused),
        count(Outcome::Unknown)
    );
    assert!(count(Outcome::Refused) > 0 && count(Outcome::Unknown) > 0, "the writers met each other, and the faults");
}

/// A server that starts while etcd elects a leader may give up, as it does under a service manager.
fn revive(server: &mut Daemon) {
    server.restart();
    until("the server is back", || {
        if !server.is_running() {
            assert!(server.output().contains("is unavailable"), "{}", server.output());
            server.restart();
        }
        server.output().contains("listening on")
    });
}

fn disturb(servers: &mut [Daemon], etcd: &mut [Etcd], seed: u64, progress: &Progress) {
    let mut random = fastrand::Rng::with_seed(seed);
    let await_writes = |count: usize| {
        let goal = progress.acknowledged.load(SeqCst) + count;
        until("writes go on", || progress.acknowledged.load(SeqCst) >= goal);
    };
    for fault in 0..FAULTS {
        await_writes(random.usize(10..60));
        let (server, member) = (random.usize(..servers.len()), random.usize(..3));
        match if etcd.is_empty() { 0 } else { fault % 4 } {
            0 => revive(&mut servers[server]),
            1 | 2 => {
                etcd[member].daemon.kill();
                if fault % 4 == 2 {
                    servers[server].kill();
                }
                await_writes(20);
                etcd[member].restart();
                revive(&mut servers[server]);
            }
            _ => {
                etcd.iter_mut().for_each(|member| member.daemon.kill());
                etcd.iter_mut().for_each(|member| member.daemon.restart());
                etcd.iter_mut().for_each(Etcd::await_ready);
            }
        }
    }
    await_writes(20);
}

fn write(api: &Api, seed: u64, progress: &Progress) -> Vec<Attempt> {
    let (mut random, mut attempts) = (fastrand::Rng::with_seed(seed), Vec::new());
    for number in (0..MOST_ATTEMPTS).take_while(|_| !progress.is_over.load(SeqCst)) {
        let key = format!("k{}", random.usize(..KEYS));
        let base = match api.try_call(Method::GET, &format!("{MAPS}/{key}"), &Value::Null) {
            Ok(map) => Some(version(&map)),
            Err(error) if error.code() == Some(404) => None,
            Err(_) => {
                std::thread::sleep(retry_delay(2));
                continue;
            }
        };
        let made = attempt(api, &key, base, (base.is_none() || random.u8(..8) > 0).then(|| format!("{seed}-{number}")));
        progress.acknowledged.fetch_add(matches!(made.outcome, Outcome::Acknowledged(_)).into(), SeqCst);
        attempts.push(made);
    }
    attempts
}

fn attempt(api: &Api, key: &str, base: Option<u64>, value: Option<String>) -> Attempt {
    let (path, at) = (format!("{MAPS}/{key}"), json!({"resourceVersion": base.map(|base| base.to_string())}));
    let map = config_map(key).with(json!({"metadata": at, "data": {"v": value}}));
    let answer = match (base, &value) {
        (None, _) => api.try_call(Method::POST, MAPS, &map),
        (Some(_), Some(_)) => api.try_call(Method::PUT, &path, &map),
        (Some(_), None) => api.try_call(Method::DELETE, &path, &json!({"preconditions": at})),
    };
    let outcome = match answer {
        Ok(written) => Outcome::Acknowledged(version(&written)),
        Err(error) if matches!(error.code(), Some(404 | 409)) => Outcome::Refused,
        Err(error) => {
            assert!(matches!(error.code(), None | Some(503)), "{error}");
            Outcome::Unknown
        }
    };
    Attempt { key: key.into(), base, value, outcome }
}

/// Resumes on whichever server answers, from the last event or bookmark, until it has seen the last write.
fn follow(api: &Api, mut cursor: u64) -> Vec<Seen> {
    let mut seen = Vec::new();
    loop {
        let open = || api.watch(&format!("{MAPS}?watch=true&allowWatchBookmarks=true&resourceVersion={cursor}")).ok();
        for event in eventually("a server takes the watch", open) {
            let object = &event["object"];
            assert_ne!(event["type"], "ERROR", "{event}");
            assert!(version(object) >= cursor, "it goes back from {cursor}: {event}");
            cursor = version(object);
            if let Some(key) = object["metadata"]["name"].as_str() {
                let value = object["data"]["v"].as_str().filter(|_| event["type"] != "DELETED").map(String::from);
                seen.push(Seen { key: key.into(), version: cursor, value });
                if key == LAST_KEY {
                    return seen;
                }
            }
        }
    }
}
