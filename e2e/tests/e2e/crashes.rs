//! `kill -9` of a server, an agent or etcd loses nothing, stops no task and repeats none.

use std::sync::Mutex;

use drover_e2e::{Cluster, Store, processes, until};
use drover_schemas::{AllocationPhase, JobPhase};
use http::Method;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::manifests::*;

on_both_stores!(every_acknowledged_job_survives_a_killed_server, tasks_outlive_killed_servers_and_agents);

fn every_acknowledged_job_survives_a_killed_server(store: Store) {
    let mut cluster = Cluster::start(store, 0);
    let acknowledged = Mutex::new(Vec::new());
    for round in 1..=3 {
        let api = cluster.api.clone();
        std::thread::scope(|threads| {
            for writer in 0..8 {
                let (api, acknowledged) = (&api, &acknowledged);
                threads.spawn(move || {
                    let names = (0..1000).map(|number| format!("job-{round}-{writer}-{number}"));
                    let stored =
                        names.take_while(|name| api.try_call(Method::POST, "jobs", &batch(name, 0, "true")).is_ok());
                    stored.for_each(|name| acknowledged.lock().unwrap().push(name));
                });
            }
            let before = acknowledged.lock().unwrap().len();
            until("writes are flowing", || acknowledged.lock().unwrap().len() >= before + 40);
            cluster.server.kill();
            cluster.etcd.iter_mut().for_each(|etcd| etcd.daemon.kill());
        });
        cluster.etcd.iter_mut().for_each(|etcd| etcd.restart());
        cluster.restart_server();
        let stored: Vec<_> = cluster.api.items("jobs").iter().map(|job| job["metadata"]["name"].clone()).collect();
        for name in acknowledged.lock().unwrap().iter() {
            assert!(stored.contains(&json!(name)), "{name} was acknowledged and is gone");
        }
    }
}

fn tasks_outlive_killed_servers_and_agents(store: Store) {
    let mut cluster = Cluster::start(store, 2);
    cluster.apply_and_wait(&service("web", 4, STAY));
    cluster.apply_and_wait(&batch("done", 2, "echo done $DROVER_ALLOC_INDEX >> $JOURNAL"));
    cluster.apply(&batch(
        "late",
        2,
        &format!("{}; echo late $DROVER_ALLOC_INDEX >> $JOURNAL; echo said meanwhile", gate("go")),
    ));
    until("the late tasks run", || cluster.api.pids("late").len() == 2);
    let (pids, late) = (cluster.api.pids("web"), cluster.api.pids("late"));

    cluster.restart_server();
    cluster.restart_agent("a");
    // With all of Drover gone, two tasks finish and nobody hears of it.
    cluster.server.kill();
    cluster.agents.values_mut().for_each(|agent| agent.kill());
    cluster.open_gate("go");
    until("they have ended", || !late.iter().any(|pid| processes::is_alive(*pid)));
    cluster.agent("a").restart();
    cluster.agent("a").await_output("cannot reach the server");
    cluster.restart_server();
    cluster.restart_agent("b");

    cluster.api.await_phase("late", JobPhase::Complete);
    assert_eq!(cluster.run(&["logs", "late"]).succeeds().matches("said meanwhile").count(), 2);
    // New work on both nodes shows that each agent has caught up.
    cluster.apply_and_wait(&service("after", 2, STAY));
    assert_eq!(cluster.api.pids("web"), pids);
    assert!(pids.iter().all(|pid| processes::is_alive(*pid)));
    assert_eq!(cluster.api.allocations("web").len(), 4);
    assert_eq!(cluster.journal.sorted(), ["done 0", "done 1", "late 0", "late 1"]);

    cluster.run(&["delete", "job", "web", "after"]).succeeds();
    assert!(cluster.sandbox.task_processes().is_empty(), "adopted tasks can be stopped");
}

#[test]
fn an_agent_that_exits_leaves_its_tasks_and_gets_its_grace() {
    let mut cluster = Cluster::start_with(Store::Embedded, 3, &["--node-timeout", "4s"]);
    cluster.apply_and_wait(&service("web", 2, STAY));
    let pids = cluster.api.pids("web");
    cluster.agent("a").signal(Signal::SIGINT);
    assert!(cluster.agent("a").await_exit().success());
    // Once b is lost, a has been away for longer than the timeout too.
    cluster.agent("b").kill();
    cluster.api.await_allocation("web", "runs on c", |it| it.spec.node_name == "c");
    assert_eq!(cluster.api.allocations("web")[0].status.phase, AllocationPhase::Running);
    cluster.restart_agent("a");
    assert_eq!(cluster.api.pids("web")[0], pids[0]);
    assert!(processes::is_alive(pids[0]));
}

#[test]
fn an_etcd_outage_is_named_at_once_and_costs_nothing() {
    let mut cluster = Cluster::start(Store::Etcd, 1);
    cluster.apply_and_wait(&service("web", 1, STAY));
    let pids = cluster.api.pids("web");
    cluster.etcd.as_mut().unwrap().daemon.kill();
    assert_eq!(cluster.run(&["get", "jobs"]).fails_with("etcd at http://").lines().count(), 1);
    cluster.server.await_output("no longer lead");

    cluster.etcd.as_mut().unwrap().restart();
    until("the server is back", || cluster.run(&["get", "jobs"]).code == Some(0));
    cluster.run(&["scale", "web", "2", "--wait"]).succeeds();
    assert_eq!(cluster.api.pids("web")[..1], pids);
}
