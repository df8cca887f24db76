//! Watches, as `curl` sees them.

use std::process::Command;

use drover_e2e::{Api, Cluster, Daemon, Ran, Store, eventually};
use http::Method;
use serde_json::{Value, json};

use crate::api::MAPS;
use crate::manifests::*;

on_both_stores!(curl_streams_a_jobs_changes_and_resumes_from_each, a_watch_resumes_inside_a_group_of_writes);

pub fn curl(cluster: &Cluster, path: &str) -> Command {
    let token = std::fs::read_to_string(cluster.sandbox.path("server-1/admin-token")).unwrap();
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--show-error", "--no-buffer", "--noproxy", "*", "--cacert"])
        .arg(cluster.sandbox.path("server-1/ca.crt"));
    curl.args(["--header", &format!("Authorization: Bearer {}", token.trim()), &format!("{}{path}", cluster.url)]);
    curl
}

struct Watch(Daemon);

impl Watch {
    fn open(cluster: &Cluster, path: &str) -> Self {
        let log = tempfile::NamedTempFile::new_in(cluster.sandbox.root()).unwrap().keep().unwrap().1;
        Self(Daemon::start(curl(cluster, path), log))
    }

    /// The events up to the first that passes `is_last`.
    fn until(&self, is_last: impl Fn(&Value) -> bool) -> Vec<Value> {
        eventually("the watch has the event", || {
            let events: Vec<Value> = self.0.output().lines().flat_map(serde_json::from_str).collect();
            Some(events[..=events.iter().position(&is_last)?].to_vec())
        })
    }
}

fn version(event: &Value) -> u64 {
    event["object"]["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
}

fn assert_resumes_from_each(cluster: &Cluster, path: &str, events: &[Value]) {
    assert!(events.is_sorted_by(|a, b| version(a) < version(b)), "each change has its own, higher version");
    let last = events.last().unwrap();
    for (seen, event) in events[..events.len() - 1].iter().enumerate() {
        let resumed = Watch::open(cluster, &format!("{path}&resourceVersion={}", version(event)));
        assert_eq!(resumed.until(|event| event == last || event["type"] == "ERROR"), events[seen + 1..]);
    }
}

fn curl_streams_a_jobs_changes_and_resumes_from_each(store: Store) {
    let mut cluster = Cluster::start(store, 1);
    let path = format!("{}/jobs?watch=true&fieldSelector=metadata.name%3Dweb", Api::DEFAULT);
    let now = cluster.api.get("jobs")["metadata"]["resourceVersion"].take();
    let watch = Watch::open(&cluster, &format!("{path}&resourceVersion={}", now.as_str().unwrap()));
    cluster.apply_and_wait(&json!([service("web", 1, STAY), service("other", 1, STAY)]));
    watch.until(|event| event["object"]["status"]["phase"] == "Running");
    cluster.run(&["scale", "web", "2", "--wait"]).succeeds();
    cluster.run(&["delete", "job", "web"]).succeeds();

    let events = watch.until(|event| event["type"] == "DELETED");
    assert_eq!(events[0]["type"], "ADDED");
    assert!(events.iter().all(|event| event["object"]["metadata"]["name"] == "web"));
    assert!(events.iter().any(|event| event["object"]["status"]["groups"][0]["healthy"] == 2));
    assert_resumes_from_each(&cluster, &path, &events);
    cluster.restart_server();
    assert_resumes_from_each(&cluster, &path, &events);
}

fn a_watch_resumes_inside_a_group_of_writes(store: Store) {
    let cluster = Cluster::start(store, 0);
    let write = |verb: &str, name: &str| json!({"verb": verb, "resource": "configmaps", "namespace": "default", "name": name, "body": config_map(name)});
    let write_all = |writes: Value| cluster.api.call(Method::POST, "/drover/v1/writes", &writes);
    let first = write_all(json!([write("create", "a"), write("create", "b"), write("create", "c")]));
    let second =
        write_all(json!([write("delete", "a"), write("create", "c"), write("create", "d"), write("delete", "b")]));
    assert_eq!(second[1]["code"], 409, "one writer's conflict fails no other");
    let results = first.as_array().unwrap().iter().chain(second.as_array().unwrap());
    let mut given: Vec<u64> = results.filter_map(|result| result["resourceVersion"].as_str()?.parse().ok()).collect();
    given.sort_unstable();

    let path = format!("{MAPS}?watch=true");
    let events =
        Watch::open(&cluster, &format!("{path}&resourceVersion={}", given[0] - 1)).until(|it| version(it) == given[5]);
    assert_eq!(events.iter().map(version).collect::<Vec<_>>(), given);
    assert_resumes_from_each(&cluster, &path, &events);
}

#[test]
fn an_object_that_enters_or_leaves_a_selector_is_added_or_deleted() {
    let cluster = Cluster::start(Store::Embedded, 0);
    cluster.api.call(Method::POST, MAPS, &config_map("m").with(json!({"metadata": {"labels": {"on": "yes"}}})));
    let watch = Watch::open(
        &cluster,
        &format!("{MAPS}?watch=1&labelSelector=on&sendInitialEvents=true&allowWatchBookmarks=true"),
    );
    let initial = watch.until(|event| event["type"] == "BOOKMARK");
    assert_eq!(initial[1]["object"]["metadata"]["annotations"]["k8s.io/initial-events-end"], "true");
    for label in [Value::Null, json!("again"), json!("last")] {
        cluster.api.call(Method::PATCH, &format!("{MAPS}/m"), &json!({"metadata": {"labels": {"on": label}}}));
    }
    let events = watch.until(|event| event["object"]["metadata"]["labels"]["on"] == "last");
    let types: Vec<_> =
        events.iter().map(|event| event["type"].as_str().unwrap()).filter(|it| *it != "BOOKMARK").collect();
    assert_eq!(types, ["ADDED", "DELETED", "ADDED", "MODIFIED"]);
    watch.until(|event| event["type"] == "BOOKMARK" && version(event) >= version(events.last().unwrap()));
}

on_both_stores!(history_is_bounded_and_a_watch_from_before_it_gets_410);

fn history_is_bounded_and_a_watch_from_before_it_gets_410(store: Store) {
    let mut cluster = Cluster::start(store, 0);
    let first =
        cluster.api.call(Method::POST, MAPS, &config_map("big").with(json!({"data": {"a": "x".repeat(1_300_000)}})));
    // More than the 64 MiB that are kept.
    for number in 0..56 {
        cluster.api.call(Method::PATCH, &format!("{MAPS}/big"), &json!({"data": {"n": number.to_string()}}));
    }
    let path = format!(
        "{MAPS}?watch=true&timeoutSeconds=1&labelSelector=none&resourceVersion={}",
        version(&json!({"object": first}))
    );
    let is_expired = |cluster: &Cluster| {
        Ran::of(&mut curl(cluster, &path), b"").succeeds().contains(r#""reason":"Expired","code":410"#)
    };
    assert!(is_expired(&cluster));
    // The store follows the cache, so a server that starts from the store has lost that history too.
    cluster.server.await_output("compacted the history");
    cluster.restart_server();
    assert!(is_expired(&cluster));
    assert_eq!(cluster.api.get(&format!("{MAPS}/big"))["data"]["n"], "55");
}
