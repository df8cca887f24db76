//! Snapshots, and what becomes of running work when one is restored.

use drover_e2e::{Api, Cluster, Etcd, Store, until};
use drover_schemas::{Condition, JobPhase};
use http::Method;
use serde_json::{Value, json};

use crate::api::MAPS;
use crate::manifests::*;

const HOLD: &str = "/apis/coordination.k8s.io/v1/namespaces/drover-system/leases/restore";

/// Loses the server with all that it had but its key, and starts one from the file `snapshot`.
fn restore(cluster: &mut Cluster, into: Store, flags: &[&str]) {
    let (key, listen) = (cluster.read("server-1/cluster-key"), cluster.url.replace("https://", ""));
    cluster.server.kill();
    std::fs::remove_dir_all(cluster.sandbox.path("server-1")).unwrap();
    std::fs::create_dir(cluster.sandbox.path("server-1")).unwrap();
    std::fs::write(cluster.sandbox.path("server-1/cluster-key"), key).unwrap();
    cluster.etcd = (into == Store::Etcd).then(Etcd::start);
    let url = cluster.etcd.as_ref().map(|etcd| etcd.url.clone());
    let store: Vec<&str> = url.iter().flat_map(|url| ["--etcd", url]).collect();
    cluster
        .sandbox
        .run(&[&["snapshot", "restore", "snapshot", "--data-dir", "server-1"], &store[..], flags].concat())
        .succeeds();
    cluster.replace_server(&[&["--listen", &listen], &store[..]].concat());
}

on_both_stores!(a_cluster_moves_to_the_other_store_and_nothing_runs_twice);

fn a_cluster_moves_to_the_other_store_and_nothing_runs_twice(from: Store) {
    let mut cluster = Cluster::start(from, 2);
    let viewer = cluster.user("viewer", &["--role", "viewer"]);
    let script = format!("{}; echo $DROVER_ALLOC_INDEX >> $JOURNAL", gate("go"));
    let large =
        (0..3).map(|number| config_map(&format!("large{number}")).with(json!({"data": {"a": "x".repeat(700_000)}})));
    cluster.apply(&large.chain((0..300).map(|number| config_map(&format!("m{number}")))).collect());
    cluster.apply_and_wait(&json!([secret("s", "hunter2hunter2"), service("web", 2, STAY)]));
    cluster.apply(&batch("sums", 6, &script).with_group(json!({"parallelism": 2})));
    until("two of the batch run", || cluster.api.running("sums").len() == 2);
    let without_versions = |api: &Api| -> Vec<Value> {
        api.items(MAPS).into_iter().map(|map| map.with(json!({"metadata": {"resourceVersion": null}}))).collect()
    };
    let maps = without_versions(&cluster.api);
    cluster.run(&["snapshot", "save", "snapshot"]).succeeds();
    let file = cluster.read("snapshot");
    assert!(
        file.contains("large0") && !["hunter2", "aHVudGVy", "PRIVATE KEY"].iter().any(|hidden| file.contains(hidden))
    );

    // All this the snapshot does not know.
    cluster.open_gate("go");
    cluster.api.await_phase("sums", JobPhase::Complete);
    cluster
        .run(&["stop", &format!("alloc/{}", cluster.api.running("web")[0].metadata.name.as_ref().unwrap()), "--wait"])
        .succeeds();
    until("it is replaced", || cluster.api.pids("web").len() == 2);
    cluster.apply_and_wait(&service("later", 1, STAY));
    let (pids, later) = (cluster.api.pids("web"), cluster.api.pids("later"));
    let cursor = cluster.api.get(MAPS)["metadata"]["resourceVersion"].take();

    restore(&mut cluster, if from == Store::Etcd { Store::Embedded } else { Store::Etcd }, &[]);
    assert_eq!(without_versions(&Api::new(viewer.access)), maps);
    assert_eq!(cluster.api.get("/api/v1/namespaces/default/secrets/s")["data"]["key"], "aHVudGVyMmh1bnRlcjI=");
    let assert_expired = |api: &Api| {
        for cursor in [cursor.as_str().unwrap(), "1"] {
            let first = api.watch(&format!("{MAPS}?watch=true&resourceVersion={cursor}")).unwrap().next();
            assert_eq!(first.unwrap()["object"]["code"], 410);
        }
    };
    assert_expired(&cluster.api);
    let job = cluster.api.await_phase("sums", JobPhase::Complete);
    assert!(!cluster.api.exists(HOLD) && job.status.conditions.get(Condition::HELD).is_none());
    until("what no job wants is stopped", || !drover_e2e::processes::is_alive(later[0]));
    cluster.restart_server();
    assert_expired(&cluster.api);
    cluster.run(&["scale", "web", "3", "--wait"]).succeeds();
    assert_eq!((cluster.journal.sorted().concat(), &cluster.api.pids("web")[..2]), ("012345".into(), &pids[..]));
}

#[test]
fn the_controllers_hold_for_a_silent_agent_say_so_and_go_on_at_the_deadline() {
    let mut cluster = Cluster::start(Store::Embedded, 2);
    cluster.run(&["snapshot", "save", "snapshot"]).succeeds();
    cluster.apply_and_wait(&service("later", 2, STAY));
    let pids = cluster.api.pids("later");
    cluster.agent("b").kill();
    restore(&mut cluster, Store::Embedded, &["--hold", "1h"]);
    let is_awaited =
        |name: &str| cluster.api.node(name).metadata.annotations.unwrap().contains_key("drover.dev/awaited");
    until("the first has reported", || !is_awaited("a"));
    cluster.apply(
        &batch("new", 1, "true")
            .with(json!({"spec": {"constraints": [{"key": "drover.dev/name", "operator": "In", "values": ["a"]}]}})),
    );
    until("the job says why it waits", || cluster.run(&["get", "job", "new"]).succeeds().contains("Restored"));
    cluster.run(&["scale", "new", "1", "--wait", "--timeout", "1s"]).fails_with("the cluster has been restored");
    assert!(cluster.run(&["describe", "job", "new"]).succeeds().contains("waits for its agents until"));
    assert!(is_awaited("b") && cluster.api.allocations("new").is_empty());
    assert!(pids.iter().all(|pid| drover_e2e::processes::is_alive(*pid)));

    cluster.api.call(Method::PATCH, HOLD, &json!({"spec": {"leaseDurationSeconds": 8}}));
    cluster.api.await_phase("new", JobPhase::Complete);

    until("the other is down", || !cluster.api.node("b").status.is_ready());
    cluster.run(&["snapshot", "save", "snapshot"]).succeeds();
    restore(&mut cluster, Store::Embedded, &["--hold", "1h"]);
    until("a later restore does not wait for it", || !cluster.api.exists(HOLD));
}

#[test]
fn a_damaged_snapshot_or_a_store_in_use_is_refused_with_nothing_changed() {
    let cluster = Cluster::start(Store::Etcd, 0);
    let etcd = &cluster.etcd.as_ref().unwrap().url;
    cluster.run(&["snapshot", "save", "good"]).succeeds();
    cluster.apply(&config_map("later"));
    let restore = |file: &str, dir: &str, flags: &[&str]| {
        cluster.run(
            &[&["snapshot", "restore", file, "--data-dir", dir, "--key-file", "server-1/cluster-key"], flags].concat(),
        )
    };
    let good = std::fs::read(cluster.sandbox.path("good")).unwrap();
    let mut flipped = good.clone();
    flipped[good.len() / 2] ^= 1;
    for (content, cause) in
        [(&flipped[..], "bad is damaged"), (&good[..good.len() - 1], "bad is damaged"), (b"", "bad is not a snapshot")]
    {
        std::fs::write(cluster.sandbox.path("bad"), content).unwrap();
        restore("bad", "new", &[]).fails_with(cause);
    }
    cluster.run(&["snapshot", "restore", "good", "--data-dir", "new"]).fails_with("needs new/cluster-key");
    assert!(!cluster.sandbox.path("new").exists());

    restore("good", "server-1", &[]).fails_with("already in use");
    restore("good", "new", &["--etcd", etcd]).fails_with("it holds a cluster");
    assert!(cluster.api.exists(&format!("{MAPS}/later")) && !cluster.sandbox.path("new/server.json").exists());
    restore("good", "new", &[]).succeeds();
    let store = std::fs::read(cluster.sandbox.path("new/store.redb")).unwrap();
    restore("good", "new", &[]).fails_with("holds a cluster");
    assert!(std::fs::read(cluster.sandbox.path("new/store.redb")).unwrap() == store);
    restore("good", "beside", &["--etcd", etcd, "--etcd-prefix", "/beside"]).succeeds();

    cluster.user("editor", &["--role", "editor"]);
    cluster.run(&["--kubeconfig", "editor.yaml", "snapshot", "save", "good"]).fails_with("cannot get snapshots");
    assert!(std::fs::read(cluster.sandbox.path("good")).unwrap() == good);
}

#[test]
fn an_agent_that_meets_another_cluster_stops_nothing_and_says_so() {
    let mut cluster = Cluster::start(Store::Embedded, 1);
    cluster.apply_and_wait(&service("web", 1, STAY));
    let (pids, listen) = (cluster.api.pids("web"), cluster.url.replace("https://", ""));
    cluster.server.kill();
    std::fs::rename(cluster.sandbox.path("server-1"), cluster.sandbox.path("own")).unwrap();
    cluster.replace_server(&["--listen", &listen]);
    cluster.agent("a").await_output("it belongs to another cluster");
    cluster.agent("a").restart();
    cluster.agent("a").await_output("stays in its own and keeps its tasks");
    cluster.agent("a").await_output("it belongs to another cluster");

    cluster.server.kill();
    std::fs::remove_dir_all(cluster.sandbox.path("server-1")).unwrap();
    std::fs::rename(cluster.sandbox.path("own"), cluster.sandbox.path("server-1")).unwrap();
    cluster.replace_server(&["--listen", &listen]);
    cluster.run(&["scale", "web", "2", "--wait"]).succeeds();
    assert_eq!(cluster.api.pids("web")[..1], pids);
}
