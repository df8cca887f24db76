//! Nodes that are cut off, lag, label themselves and shut down.

use drover_e2e::{Cluster, Proxy, Store, processes, until};
use drover_schemas::{AllocationPhase, Condition};
use http::Method;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::manifests::*;

fn partitionable() -> Cluster {
    Cluster::start_with(Store::Embedded, 1, &["--node-timeout", "4s"])
}

#[test]
fn after_a_partition_the_original_stays_if_its_replacement_is_not_healthy_or_complete() {
    let mut cluster = partitionable();
    let check = json!({"type": "script", "command": "test", "args": ["${DROVER_NODE}", "=", "a"], "interval": "200ms"});
    cluster
        .apply_and_wait(&service("web", 1, STAY).with_group(json!({"services": [{"name": "s", "checks": [check]}]})));
    cluster.apply(&batch("work", 1, STAY).with_group(json!({"disconnect": {"lostAfter": "0s"}})));
    until("both run", || cluster.api.pids("work").len() == 1);
    let originals = cluster
        .sandbox
        .task_processes()
        .into_iter()
        .filter(|pid| [cluster.api.pids("web"), cluster.api.pids("work")].concat().contains(pid));
    let originals: Vec<u32> = originals.collect();
    cluster.add_agent("b", &[]);

    cluster.local.with(|it| it.cut("a", &[], false)).unwrap();
    let replacements = ["web", "work"].map(|job| {
        let replacement = cluster.api.await_allocation(job, "runs on b", |it| {
            it.spec.node_name == "b" && it.status.phase == AllocationPhase::Running
        });
        replacement.status.tasks[0].pid.unwrap()
    });
    cluster.local.with(|it| it.heal(&[], &|_| Ok(()))).unwrap();
    until("the replacements have stopped", || !replacements.into_iter().any(processes::is_alive));
    until("the originals are taken back", || {
        ["web", "work"].iter().all(|job| matches!(cluster.api.pids(job)[..], [pid] if originals.contains(&pid)))
    });
    cluster.api.await_job("web", "is ready", |job| job.status.conditions.holds(Condition::READY));
    assert!(originals.into_iter().all(processes::is_alive));
}

#[test]
fn a_cut_off_agent_stops_its_copy_before_the_replacement_starts() {
    let mut cluster = partitionable();
    let script = r#"trap 'echo "down $DROVER_NODE" >> $JOURNAL; exit' TERM; echo "up $DROVER_NODE" >> $JOURNAL; sleep 600 & wait"#;
    let careful = service("careful", 1, script)
        .with_group(json!({"disconnect": {"stopOnClientAfter": "10s"}}))
        .with_task(json!({"killTimeout": "1s"}));
    cluster.apply_and_wait(&json!([careful, service("usual", 1, STAY)]));
    let usual = cluster.api.pids("usual")[0];
    cluster.add_agent("b", &[]);
    cluster.journal.await_lines(1);
    cluster.local.with(|it| it.cut("a", &[], false)).unwrap();
    assert_eq!(cluster.journal.await_lines(3), ["up a", "down a", "up b"]);
    assert!(processes::is_alive(usual));
}

#[test]
fn a_pause_of_the_control_plane_loses_no_node() {
    let mut cluster = Cluster::start_with(Store::Etcd, 2, &["--node-timeout", "3s"]);
    cluster.apply_and_wait(&service("web", 2, STAY));
    let pids = cluster.api.pids("web");
    cluster.server.signal(Signal::SIGSTOP);
    // Each of these takes as long as the timeout, and together they outlast the leader's lease.
    (0..3).for_each(|_| _ = cluster.run(&["get", "jobs"]).fails_with("no answer within"));
    cluster.server.signal(Signal::SIGCONT);
    cluster.api = drover_e2e::Api::new(cluster.api.access.clone());
    cluster.run(&["scale", "web", "3", "--wait"]).succeeds();
    assert_eq!((&cluster.api.pids("web")[..2], cluster.api.allocations("web").len()), (&pids[..], 3));
}

#[test]
fn a_node_whose_watch_is_dead_gets_no_more_work_until_it_has_caught_up() {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    let proxy = Proxy::before(&cluster);
    cluster.add_agent("a", &["--server", &proxy.url, "--token-file", "proxy-token"]);
    cluster.add_agent("b", &[]);
    proxy.stall_watches(usize::MAX);
    cluster.apply_and_wait(&service("web", 2, STAY));
    cluster.run(&["scale", "web", "4", "--wait"]).succeeds();
    let on_a = || {
        cluster
            .api
            .allocations("web")
            .into_iter()
            .filter(|it| it.spec.node_name == "a")
            .map(|it| it.status.reason)
            .collect::<Vec<_>>()
    };
    assert_eq!(on_a(), ["NotAcknowledged"]);
    assert!(cluster.run(&["get", "node", "a"]).succeeds().contains("Ready,Lagging"));

    proxy.stall_watches(0);
    until("it has caught up", || !cluster.api.node("a").status.conditions.holds(Condition::LAGGING));
    cluster.run(&["scale", "web", "5", "--wait"]).succeeds();
    assert_eq!((on_a().len(), cluster.sandbox.task_processes().len()), (2, 5));
}

#[test]
fn a_script_labels_its_own_node_within_the_prefixes_that_are_allowed() {
    let cluster = Cluster::start_with(Store::Embedded, 2, &["--node-label-prefixes", "meta.example.com/"]);
    let as_a = |words: &[&str]| cluster.sandbox.run(&[&["node", "label", "--data-dir", "a"], words].concat());
    let constraints = json!([{"key": "meta.example.com/load", "operator": "Lt", "values": [5]}]);
    cluster
        .apply(&job("daemon", "system", 1, &[task("main", STAY)]).with(json!({"spec": {"constraints": constraints}})));
    assert_eq!(as_a(&["meta.example.com/load=2"]).succeeds(), "node/a labelled\n");
    cluster.api.await_allocation("daemon", "runs on a", |it| {
        it.spec.node_name == "a" && it.status.phase == AllocationPhase::Running
    });

    as_a(&["meta.example.com/load=9", "zone=prod"])
        .fails_with("may not set the label \"zone\"; the server's --node-label-prefixes are: meta.example.com/");
    as_a(&["b", "meta.example.com/load=1"]).fails_with("only its own Node");
    cluster
        .sandbox
        .run(&["node", "label", "--data-dir", "server-1", "a=b"])
        .fails_with("no agent has been started with this data folder");
    cluster.run(&["node", "label", "b", "meta.example.com/load=4.5", "zone=prod"]).succeeds();
    as_a(&["meta.example.com/load-"]).succeeds();
    until("it has followed the labels", || {
        cluster.api.running("daemon").iter().map(|it| &*it.spec.node_name).eq(["b"])
    });
    cluster.run(&["scale", "daemon", "2"]).fails_with("runs once on every node");
}

#[test]
fn an_agent_drains_its_node_on_shutdown_and_lifts_only_its_own_drain() {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    cluster.add_agent("a", &["--drain-on-shutdown", "1m"]);
    cluster.apply_and_wait(&service("web", 1, STAY));
    let first = cluster.api.pids("web")[0];
    cluster.add_agent("b", &[]);
    cluster.agent("a").signal(Signal::SIGINT);
    assert!(cluster.agent("a").await_exit().success() && processes::is_alive(first), "that is how it is upgraded");

    cluster.restart_agent("a");
    cluster.agent("a").signal(Signal::SIGTERM);
    assert!(cluster.agent("a").await_exit().success() && !processes::is_alive(first));
    assert_eq!(cluster.api.running("web")[0].spec.node_name, "b");
    cluster.restart_agent("a");
    assert_eq!(cluster.api.node("a").spec.drain, None);

    cluster.run(&["node", "drain", "a"]).succeeds();
    cluster.restart_agent("a");
    let (node, (_, access)) =
        (cluster.api.node("a"), drover_node_agent::node_access(&cluster.sandbox.path("a")).unwrap());
    assert!(node.spec.drain.is_some());
    let lift = json!({"metadata": {"resourceVersion": node.metadata.resource_version}, "spec": {"drain": null}});
    assert_eq!(drover_e2e::Api::new(access).refusal(Method::PATCH, "/apis/drover.dev/v1/nodes/a", &lift).0, 403);
    cluster.run(&["node", "uncordon", "a", "nowhere"]).fails_with("not found");
    assert_eq!(
        cluster.run(&["node", "uncordon", "a", "b"]).succeeds(),
        "node/a uncordoned\nnode/b is already uncordoned\n"
    );
}
