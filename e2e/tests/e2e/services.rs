//! A service's life, with a server and two agents.

use drover_e2e::{Cluster, Store, processes, until};
use drover_schemas::{AllocationPhase, Condition, JobPhase};
use http::Method;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::manifests::*;

on_both_stores!(
    a_service_runs_scales_stops_and_goes,
    an_update_replaces_one_allocation_at_a_time,
    a_silent_nodes_allocations_run_elsewhere,
);

fn a_service_runs_scales_stops_and_goes(store: Store) {
    let cluster = Cluster::start(store, 2);
    let (api, web) = (&cluster.api, service("web", 2, STAY));
    cluster.apply_and_wait(&web);
    let nodes: Vec<String> = api.running("web").into_iter().map(|it| it.spec.node_name).collect();
    assert_eq!(nodes, ["a", "b"]);
    let first = api.pids("web");
    assert_eq!(cluster.sandbox.task_processes().len(), 2);

    cluster.run(&["scale", "web", "5", "--wait"]).succeeds();
    assert_eq!((cluster.sandbox.task_processes().len(), &api.pids("web")[..2]), (5, &first[..]));
    cluster.apply_and_wait(&web.clone().with_group(json!({"count": null})));
    assert_eq!(api.pids("web").len(), 5, "an omitted count stays as it is");
    cluster.run(&["scale", "web", "main", "1", "--wait"]).succeeds();
    assert_eq!(cluster.sandbox.task_processes(), first[..1]);
    assert_eq!((api.items("jobversions").len(), api.items("deployments").len()), (1, 1), "scaling is not a rollout");

    let path = format!("allocations/{}", api.running("web")[0].metadata.name.as_ref().unwrap());
    assert_eq!(api.refusal(Method::PATCH, &path, &json!({"metadata": {"labels": null}})).0, 422, "it stays its job's");

    cluster.run(&["stop", "web", "--wait"]).succeeds();
    assert_eq!((api.job("web").status.phase, cluster.sandbox.task_processes()), (JobPhase::Stopped, vec![]));
    cluster.apply_and_wait(&web);
    assert_eq!(cluster.sandbox.task_processes().len(), 2);

    cluster.run(&["delete", "job", "web"]).succeeds();
    assert!(cluster.sandbox.task_processes().is_empty());
    for kind in ["jobs", "allocations", "deployments", "jobversions"] {
        assert!(api.items(kind).is_empty(), "{kind}");
    }
    for folder in ["a/allocs", "a/runs", "a/state", "b/allocs"] {
        until("the agents have removed their files", || cluster.sandbox.path(folder).read_dir().unwrap().count() == 0);
    }
}

fn versioned(count: u32, version: &str) -> serde_json::Value {
    let script = r#"trap 'echo "down $DROVER_ALLOC_INDEX $V" >> $JOURNAL; exit' TERM
        echo "up $DROVER_ALLOC_INDEX $V" >> $JOURNAL; sleep 600 & wait"#;
    service("web", count, script).with_task(json!({"env": {"V": version}}))
}

fn an_update_replaces_one_allocation_at_a_time(store: Store) {
    let cluster = Cluster::start(store, 2);
    // Each task has set its trap by the time it writes, and the next goes only after it has written.
    let settled = |version| versioned(3, version).with_group(json!({"update": {"minHealthyTime": "1s"}}));
    cluster.apply_and_wait(&settled("1"));
    cluster.journal.await_lines(3);
    cluster.apply_and_wait(&settled("2"));
    let expected = ["down 0 1", "up 0 2", "down 1 1", "up 1 2", "down 2 1", "up 2 2"];
    assert_eq!(cluster.journal.await_lines(9)[3..], expected);
    until("the deployment has succeeded", || cluster.api.get("deployments/web-v2")["status"]["phase"] == "Successful");

    let pids = cluster.api.pids("web");
    cluster.apply_and_wait(&settled("2").with_task(json!({"killTimeout": "9s"})));
    assert_eq!(cluster.api.job("web").status.version, 3);
    until("the policy has changed in place", || cluster.api.running("web").iter().all(|it| it.spec.job_version == 3));
    assert_eq!(cluster.api.pids("web"), pids);
}

fn a_silent_nodes_allocations_run_elsewhere(store: Store) {
    let mut cluster = Cluster::start_with(store, 2, &["--node-timeout", "4s"]);
    cluster.apply_and_wait(&service("web", 2, STAY));
    let [on_a, on_b] = cluster.api.pids("web")[..] else { panic!("two run") };

    cluster.agent("b").signal(Signal::SIGSTOP);
    let lost = cluster.api.await_allocation("web", "is lost", |it| it.status.phase == AllocationPhase::Lost);
    assert_eq!((&*lost.spec.node_name, cluster.api.node("b").status.is_ready()), ("b", false));
    cluster.api.await_job("web", "is healthy on a", |job| job.status.groups[0].healthy == 2 && job.status.serial > 1);
    assert_eq!(cluster.api.pids("web")[0], on_a);

    cluster.agent("b").signal(Signal::SIGCONT);
    until("the node that is back has stopped its copy", || !processes::is_alive(on_b));
    until("it is ready again", || cluster.api.node("b").status.is_ready());
    assert_eq!(cluster.sandbox.task_processes().len(), 2);
}

#[test]
fn a_broken_version_fails_its_rollout_and_spares_the_rest() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let policies = json!({"restart": {"attempts": 0}, "reschedule": {"delay": "100ms", "attempts": 1}});
    let good = service("web", 3, STAY).with_group(policies);
    cluster.apply_and_wait(&good);
    let pids = cluster.api.pids("web");

    let broken = good.clone().with_task(json!({"config": {"command": "no-such-program"}}));
    cluster.try_apply(&broken, &["--wait"]).fails_with("command \"no-such-program\" not found");
    until("the good version has the slot back", || cluster.api.pids("web").len() == 3);
    assert_eq!(cluster.api.pids("web")[1..], pids[1..]);
    assert_eq!(cluster.api.get("deployments/web-v2")["status"]["phase"], "Failed");

    cluster.apply_and_wait(&good);
    assert_eq!(cluster.api.pids("web")[1..], pids[1..], "going back replaces only what was changed");
}

#[test]
fn a_job_that_fits_nowhere_says_why_and_runs_once_it_can() {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    cluster.add_agent("small", &["--memory", "1Gi", "--label", "zone=a"]);
    cluster.add_agent("elsewhere", &["--label", "zone=b"]);
    let big = service("big", 1, STAY)
        .with(json!({"spec": {"constraints": [{"key": "zone", "operator": "In", "values": ["a"]}]}}))
        .with_task(json!({"resources": {"memory": "2Gi"}}));
    let why = "none of 2 nodes fits: the constraint zone In [a] rules out 1, memory (needs 2Gi) rules out 1";
    cluster.apply(&big);
    let status = cluster.api.await_job("big", "is unplaced", |job| job.status.groups[0].unplaced == 1).status;
    assert_eq!((status.phase, &*status.groups[0].message), (JobPhase::Pending, why));
    assert!(cluster.run(&["describe", "job", "big"]).succeeds().contains(why));
    cluster.try_apply(&big.with_group(json!({"update": {"progressDeadline": "500ms"}})), &["--wait"]).fails_with(why);

    let relabel = json!({"metadata": {"labels": {"zone": "a"}}});
    cluster.api.call(Method::PATCH, "/apis/drover.dev/v1/nodes/elsewhere", &relabel);
    cluster.api.await_job("big", "is ready", |job| job.status.conditions.holds(Condition::READY));
}

#[test]
fn deleting_a_namespace_stops_and_removes_all_that_is_in_it() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let team = json!({"metadata": {"namespace": "team"}});
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "team"}});
    cluster.apply_and_wait(&json!([
        service("web", 2, STAY).with(team.clone()),
        config_map("notes").with(team),
        namespace
    ]));
    assert_eq!(cluster.sandbox.task_processes().len(), 2);
    cluster.run(&["delete", "namespace", "team"]).succeeds();
    assert!(cluster.sandbox.task_processes().is_empty());
    assert!(cluster.run(&["get", "jobs,allocs,configmaps", "-A", "-o", "name"]).succeeds().is_empty());
    cluster.run(&["delete", "namespace", "default"]).fails_with("always exists");
}
