//! Which allocation, job or release the controllers choose.

use drover_e2e::{Api, Cluster, Store, until};
use drover_schemas::{Condition, JobPhase};
use http::Method;
use serde_json::{Value, json};

use crate::manifests::*;

#[test]
fn scaling_down_stops_the_sick_copy() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let test = "test ! -e $SANDBOX/sick-$DROVER_ALLOC_INDEX";
    let check = json!({"type": "script", "command": "sh", "args": ["-c", test], "interval": "200ms", "timeout": "30s"});
    cluster.apply_and_wait(
        &service("pair", 2, &format!("echo $DROVER_ALLOC_INDEX; {STAY}"))
            .with_group(json!({"services": [{"name": "pair", "checks": [check]}]})),
    );
    let healthy = cluster.api.pids("pair")[1];
    cluster.open_gate("sick-0");
    cluster.api.await_job("pair", "has a sick copy", |job| job.status.groups[0].healthy == 1);
    cluster.run(&["scale", "pair", "1"]).succeeds();
    until("one copy is left", || cluster.api.pids("pair").len() == 1);
    assert_eq!(cluster.api.pids("pair"), [healthy]);
    assert_eq!(cluster.run(&["logs", "pair"]).succeeds(), "1\n");
}

#[test]
fn jobs_run_in_the_order_in_which_they_came_across_a_restart_and_a_large_one_gets_its_turn() {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    cluster.add_agent("a", &["--cpu", "1"]);
    for (name, cpu) in [("first", "500m"), ("zulu", "1"), ("mail", "600m"), ("alpha", "500m")] {
        let script = format!("echo {name} >> $JOURNAL; {}", gate("go"));
        cluster.apply(&batch(name, 1, &script).with_task(json!({"resources": {"cpu": cpu}})));
    }
    let last = cluster.api.await_job("alpha", "is planned", |job| !job.status.groups.is_empty());
    assert!(last.status.groups[0].message.contains("waits behind job zulu"), "{:?}", last.status);
    cluster.restart_server();
    cluster.open_gate("go");
    cluster.api.await_phase("alpha", JobPhase::Complete);
    assert_eq!(cluster.journal.await_lines(4), ["first", "zulu", "mail", "alpha"]);
}

#[test]
fn undo_after_a_restart_goes_to_the_release_before_which_is_kept() {
    let cluster = Cluster::start_with(Store::Embedded, 1, &["--gc-after", "0s"]);
    for release in ["old", "good", "buggy"] {
        cluster.apply_and_wait(&service("svc", 1, &format!("echo {release} >> $JOURNAL; {STAY}")));
    }
    cluster.run(&["restart", "svc", "--wait"]).succeeds();
    assert_eq!(cluster.run(&["rollout", "undo", "svc", "--wait"]).succeeds(), "job/svc is going back to version 2\n");
    assert_eq!(cluster.journal.await_lines(5), ["old", "good", "buggy", "buggy", "good"]);
}

#[test]
fn a_failed_canary_that_lowered_the_count_is_reverted_with_it() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let version = |count, script| {
        service("shrink", count, script)
            .with_group(once())
            .with_group(json!({"update": {"canary": 1, "autoRevert": true}}))
    };
    cluster.apply_and_wait(&version(3, STAY));
    cluster.apply(&version(1, "false"));
    let is_back = |job: &drover_schemas::Job| job.status.version == 3 && job.status.conditions.holds(Condition::READY);
    assert_eq!(cluster.api.await_job("shrink", "is back", is_back).status.groups[0].healthy, 3);
}

#[test]
fn the_credential_of_a_deleted_node_is_collected_and_that_of_one_which_is_down_stays() {
    let mut cluster = Cluster::start_with(Store::Embedded, 2, &["--gc-after", "1s", "--node-timeout", "2s"]);
    let [deleted, down] =
        ["a", "b"].map(|name| Api::new(drover_node_agent::node_access(&cluster.sandbox.path(name)).unwrap().1));
    let is_refused =
        |api: &Api| api.try_call(Method::GET, "/version", &Value::Null).is_err_and(|it| it.code() == Some(401));
    // The label keeps the controllers from removing it first.
    cluster.api.call(Method::PATCH, "/apis/drover.dev/v1/nodes/a", &json!({"metadata": {"labels": {"rack": "7"}}}));
    ["a", "b"].into_iter().for_each(|name| cluster.agent(name).kill());
    until("the node that is down is removed", || !cluster.api.exists("/apis/drover.dev/v1/nodes/b"));
    cluster.run(&["delete", "node", "a"]).succeeds();
    until("the deleted node is shut out", || is_refused(&deleted));
    assert!(!is_refused(&down));
}

#[test]
fn nothing_that_a_running_server_of_the_last_release_would_refuse_is_stored_until_it_has_gone() {
    const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/drover-system/leases";
    let cluster = Cluster::start(Store::Embedded, 1);
    let level = (drover_schemas::SPEC_LEVEL - 1).to_string();
    let annotations = json!({"drover.dev/silent-nodes": "", "drover.dev/spec-level": level});
    let lease = json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": "server-old", "annotations": annotations},
        "spec": {"leaseDurationSeconds": 3600},
    });
    cluster.api.call(Method::POST, LEASES, &lease);
    let template = json!({"destination": "local/s", "changeMode": "noop", "data": "{{ (secret \"s\").Data.key }}"});
    let reader = service("reader", 1, STAY).with_task(json!({"templates": [template]}));
    cluster.apply(&json!([secret("s", "first-text"), volume("data", json!({}))]));
    cluster.apply_and_wait(&mounting(reader, json!({"source": "data"}), "data"));
    let has_delivery = || !cluster.api.running("reader")[0].status.delivery.versions.is_empty();
    let folder = || cluster.api.get("volumes/data")["status"]["folder"].take();
    assert_eq!((has_delivery(), folder()), (false, Value::Null));

    let pids = cluster.api.pids("reader");
    cluster.api.call(Method::DELETE, &format!("{LEASES}/server-old"), &Value::Null);
    until("the folder is recorded", || folder()["state"] == "Present" && folder()["id"].is_string());
    cluster.apply(&secret("s", "second-text"));
    until("the delivery is recorded", has_delivery);
    assert_eq!(cluster.api.pids("reader"), pids);
}
