//! Requests and tasks that could cost far more than their size. What they do cost is in the benchmarks.

use drover_e2e::{Api, Cluster, Store, has_root, until};
use http::Method;
use serde_json::{Value, json};

use crate::api::MAPS;
use crate::manifests::*;

#[test]
fn patterns_have_ascii_classes_and_a_bound_for_the_whole_job() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let matching = |patterns: Vec<String>| {
        let constraints =
            patterns.iter().map(|it| json!({"key": "drover.dev/name", "operator": "Matches", "values": [it]}));
        batch("picky", 1, "true").with(json!({"spec": {"constraints": Value::from_iter(constraints)}}))
    };
    let large = (0..20).map(|number| format!(r"\pL{{10}}|{number}")).collect();
    let (code, message) = cluster.api.refusal(Method::POST, "jobs", &matching(large));
    assert!(code == 422 && message.contains("take more than 4 MiB when compiled"), "{code} {message}");
    // With Unicode's classes this one alone would be too large.
    cluster.apply_and_wait(&matching(vec![r"^\w{1,63}$".into()]));
}

#[test]
fn a_body_of_too_many_values_is_refused_in_every_format() {
    let cluster = Cluster::start(Store::Embedded, 0);
    let list = format!("[{}0]", "0,".repeat(1_500_000));
    // The envelope's content is the metadata, which has 100,000 empty owners.
    let protobuf = [&b"k8s\0\x12\xc4\x9a\x0c\x0a\xc0\x9a\x0c"[..], &b"\x6a\0".repeat(100_000)].concat();
    for (media_type, body, cause) in [
        ("json", list.clone().into_bytes(), "more than 131,072 values"),
        ("yaml", list.clone().into_bytes(), "more than 131,072 values"),
        ("yaml", "- a\n".repeat(750_000).into_bytes(), "more than 131,072 values"),
        ("vnd.kubernetes.protobuf", protobuf, "more than 20000 items"),
    ] {
        let (code, message) = cluster.api.send(Method::POST, MAPS, &format!("application/{media_type}"), &body);
        assert!(code == 422 && message.contains(cause), "{media_type}: {code} {message:.300}");
    }
    let (_, forecast) = cluster.api.send(Method::POST, "/drover/v1/plan", "application/yaml", list.as_bytes());
    assert!(forecast.contains("more than 131,072 values"), "{forecast:.300}");
}

#[test]
fn a_refusal_names_only_the_first_of_many_problems() {
    let cluster = Cluster::start(Store::Embedded, 0);
    let data: Value = (0..1000).map(|number| (format!("bad key {number}"), json!(""))).collect();
    let (code, message) = cluster.api.refusal(Method::POST, MAPS, &config_map("m").with(json!({"data": data})));
    assert_eq!((code, message.matches("bad key").count()), (422, 50));
}

#[test]
fn a_selector_has_a_bounded_number_of_terms() {
    let Cluster { api, .. } = &Cluster::start(Store::Embedded, 0);
    let path = |terms: usize| format!("{MAPS}?labelSelector={}", vec!["a"; terms].join(","));
    assert!(api.items(&path(256)).is_empty());
    assert!(api.refusal(Method::GET, &path(257), &Value::Null).1.contains("up to 256 terms"));
}

#[test]
fn a_strategic_patch_removes_sixty_thousand_keys() {
    let Cluster { api, .. } = &Cluster::start(Store::Embedded, 0);
    let keys = |value: Value| Value::from_iter((0..60_000).map(|number| (format!("k{number:05}"), value.clone())));
    api.call(Method::POST, MAPS, &config_map("m").with(json!({"data": keys(json!("")).with(json!({"kept": "1"}))})));
    let (path, patch) = (format!("{MAPS}/m"), json!({"data": keys(Value::Null)}).to_string());
    let (code, answer) = api.send(Method::PATCH, &path, "application/strategic-merge-patch+json", patch.as_bytes());
    assert_eq!((code, api.get(&path)["data"].take()), (200, json!({"kept": "1"})), "{answer:.300}");
}

#[test]
fn probes_are_answered_while_long_requests_are_under_way() {
    const ROUNDS: usize = 3;
    let Cluster { api, .. } = &Cluster::start(Store::Embedded, 0);
    let prober = Api::new(api.access.clone());
    let probe = || assert_eq!(prober.send(Method::GET, "/livez", "", b"").0, 200);
    probe();
    let data = Value::from_iter((0..60_000).map(|number| (format!("k{number:05}"), json!(""))));
    // More than the server has threads. Each has an object of its own, since the writers of one take turns.
    let senders = 2 * std::thread::available_parallelism().map_or(2, usize::from).min(8);
    let (say_done, done) = std::sync::mpsc::channel();
    std::thread::scope(|threads| {
        for sender in 0..senders {
            let body = config_map(&format!("m{sender}")).with(json!({"data": data})).to_string();
            let say_done = say_done.clone();
            threads.spawn(move || {
                for _ in 0..ROUNDS {
                    let path = format!("{MAPS}?dryRun=All");
                    say_done.send(api.send(Method::POST, &path, "application/json", body.as_bytes()).0).unwrap();
                }
            });
        }
        assert_eq!(done.recv().unwrap(), 201);
        // If each had to wait for a long request, those would run out first.
        (0..4 * ROUNDS).for_each(|_| probe());
        assert!(1 + done.try_iter().count() < senders * ROUNDS, "the long requests have all ended before the probes");
    });
}

#[test]
fn tasks_that_read_a_secret_start_and_end_without_a_search_of_the_nodes_mounts() {
    const TASKS: u32 = 6;
    if !has_root() {
        return;
    }
    let mut cluster = Cluster::start(Store::Embedded, 0);
    // Each round doubles the mounts, which stand for those of a full node. Long names make their table a megabyte.
    let crowd = "mkdir crowd; mount -t tmpfs none crowd
        for round in $(seq 10); do at=crowd/$(printf %0200d $round); mkdir $at; mount --rbind crowd $at; done";
    cluster.add_agent_after("a", crowd, &[]);
    let agent = cluster.agents["a"].pid();
    let of_agent = |file: &str| std::fs::read_to_string(format!("/proc/{agent}/{file}")).unwrap();
    let bytes_read =
        || -> usize { of_agent("io").lines().find_map(|line| line.strip_prefix("rchar: ")).unwrap().parse().unwrap() };
    let allocs = cluster.sandbox.path("a/allocs");
    let secret_mounts = || of_agent("mountinfo").matches(allocs.to_str().unwrap()).count();
    let table_bytes = of_agent("mountinfo").len();
    assert!(table_bytes > 1_000_000, "the table has {table_bytes} bytes");

    let before = bytes_read();
    let template = json!({"destination": "secrets/key", "data": r#"{{ (secret "db").Data.key }}"#});
    let readers = service("readers", TASKS, STAY).with_task(json!({"templates": [template]}));
    cluster.apply_and_wait(&json!([secret("db", "value"), readers]));
    assert!(secret_mounts() >= TASKS as usize);
    let started = bytes_read();
    cluster.run(&["delete", "job", "readers"]).succeeds();
    until("the secrets are unmounted", || secret_mounts() == 0);

    let per_task = [started - before, bytes_read() - started].map(|bytes| bytes / TASKS as usize);
    assert!(
        per_task.iter().all(|bytes| *bytes < table_bytes),
        "a task's start and end read {per_task:?} bytes, and the table of mounts has {table_bytes}"
    );
}
