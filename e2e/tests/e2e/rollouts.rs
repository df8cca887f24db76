//! Rollouts and drains of a service that answers HTTP.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};

use drover_e2e::{Api, Cluster, Store, page, until};
use drover_schemas::Condition;
use serde_json::json;

use crate::manifests::*;

fn pages(api: &Api) -> Vec<String> {
    api.running("web").iter().filter_map(|it| page(it.spec.ports["http"])).collect()
}

/// The fewest slots that answered at any one look while `work` went on.
fn fewest_serving(api: &Api, work: impl FnOnce()) -> usize {
    struct Finish<'a>(&'a AtomicBool);
    impl Drop for Finish<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::SeqCst);
        }
    }
    // A look takes time, in which one slot can come back and the next go. It counts only if nothing was stopped meanwhile.
    let look = || {
        let (before, stops) = (api.allocations("web"), |all: &[drover_schemas::Allocation]| {
            all.iter().filter(|it| !it.should_run()).count()
        });
        let answering = before.iter().filter(|it| !it.status.phase.is_final() && page(it.spec.ports["http"]).is_some());
        let slots: HashSet<u32> = answering.map(|it| it.spec.index).collect();
        (stops(&api.allocations("web")) == stops(&before)).then_some(slots.len())
    };
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let mut counts = Vec::new();
            until("the work is done", || {
                counts.extend(look());
                is_done.load(Ordering::SeqCst)
            });
            counts.into_iter().min().unwrap()
        });
        let finish = Finish(&is_done);
        work();
        drop(finish);
        watcher.join().unwrap()
    })
}

#[test]
fn an_update_and_a_drain_never_take_a_service_below_its_budget() {
    let cluster = Cluster::start(Store::Etcd, 3);
    let api = &cluster.api;
    cluster.apply_and_wait(&http_service("web", 3, "1"));
    assert_eq!(pages(api), ["1\n"; 3], "it is ready only once it answers");

    assert!(fewest_serving(api, || cluster.apply_and_wait(&http_service("web", 3, "2"))) >= 2);
    let surge = http_service("web", 3, "3").with_group(json!({"update": {"maxSurge": 1}}));
    assert_eq!(fewest_serving(api, || cluster.apply_and_wait(&surge)), 3);

    let drain_two = || {
        cluster.run(&["node", "drain", "a", "--no-wait"]).succeeds();
        let drained = cluster.run(&["node", "drain", "b"]);
        assert!(api.running("web").iter().all(|it| it.spec.node_name != "b"));
        assert_eq!(drained.succeeds(), "node/b drained\n");
        cluster.run(&["node", "drain", "a"]).succeeds();
    };
    assert_eq!(fewest_serving(api, drain_two), 3, "there is room, so each replacement comes first");
    assert!(api.running("web").iter().all(|it| it.spec.node_name == "c"));
    assert_eq!((pages(api), cluster.sandbox.task_processes().len()), (vec!["3\n".to_owned(); 3], 3));
    assert!(cluster.run(&["get", "node", "a"]).succeeds().contains("Ready,Drained"));
    until("it is told", || cluster.run(&["describe", "job", "web"]).succeeds().contains("which is being drained"));
}

#[test]
fn a_broken_version_reverts_by_itself() {
    let cluster = Cluster::start(Store::Embedded, 2);
    let good = http_service("web", 3, "good").with_group(json!({"update": {"autoRevert": true}}));
    cluster.apply_and_wait(&good.clone().with(json!({"spec": {"priority": 60}})));
    let pids = cluster.api.pids("web");

    // It runs, and never listens.
    let deaf = good
        .clone()
        .with_task(json!({"config": {"args": ["-c", STAY]}}))
        .with_group(json!({"update": {"healthyDeadline": "2s"}}));
    let said =
        cluster.try_apply(&deaf, &["--wait"]).fails_with("was not healthy by its healthyDeadline: check web/http-1");
    assert!(said.contains("version 1"), "{said}");
    let job = cluster
        .api
        .await_job("web", "is back", |job| job.status.version == 3 && job.status.conditions.holds(Condition::READY));
    assert_eq!((pages(&cluster.api), &cluster.api.pids("web")[1..]), (vec!["good\n".to_owned(); 3], &pids[1..]));
    assert_eq!(job.spec.priority, Some(60));

    let history = cluster.run(&["rollout", "history", "web"]).succeeds();
    assert!(
        history.lines().nth(2).is_some_and(|line| line.contains("Failed") && line.contains("tasks[main].config.args")),
        "{history}"
    );
    cluster.run(&["rollout", "undo", "web"]).fails_with("it is the same as its last good version, 1");
    cluster.apply_and_wait(&good);
    assert_eq!(cluster.api.job("web").spec.priority, None, "what only the revert had brought back goes again");
}

#[test]
fn an_operator_steers_a_rollout_and_is_told_what_does_not_apply() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let rollout = |words: &str| cluster.run(&[&["rollout"], &words.split(' ').collect::<Vec<_>>()[..]].concat());
    let version = |version| http_service("web", 2, version).with_group(json!({"update": {"canary": 1}}));
    cluster.apply_and_wait(&json!([version("1"), batch("sums", 1, "true")]));
    rollout("undo web").fails_with("it has no earlier version");
    rollout("promote web").fails_with("it has ended as Successful");
    rollout("pause sums").fails_with("has no rollouts");

    cluster.apply(&version("2"));
    assert!(rollout("status web").succeeds().contains("the canaries are healthy"));
    assert_eq!(pages(&cluster.api), ["1\n", "2\n", "1\n"]);
    rollout("resume web").fails_with("it is not paused");
    rollout("pause web").succeeds();
    assert!(rollout("status web").succeeds().contains("is Paused"));
    rollout("resume web").succeeds();
    rollout("promote web --wait").succeeds();
    assert_eq!(pages(&cluster.api), ["2\n"; 2]);

    let mut waiting = {
        let unproven = version("3").with_group(json!({"update": {"minHealthyTime": "4m"}}));
        std::fs::write(cluster.sandbox.path("3.json"), unproven.to_string().replace("$SANDBOX", "/")).unwrap();
        cluster.spawn("apply", &["apply", "-f", "3.json", "--wait"])
    };
    waiting.await_output("3 running");
    rollout("cancel web").succeeds();
    assert!(!waiting.await_exit().success() && waiting.output().contains("was cancelled"));
    rollout("status web").fails_with("is Cancelled");
    let pids =
        drover_e2e::eventually("the canary is gone", || Some(cluster.api.pids("web")).filter(|pids| pids.len() == 2));
    rollout("undo web --to-version 9").fails_with("those that are kept: 1, 2, 3");
    assert_eq!(rollout("undo web --wait").succeeds(), "job/web is going back to version 2\n");
    assert_eq!(cluster.api.pids("web"), pids);

    let stuck = version("4").with_group(json!({"update": {"canary": 0, "minHealthyTime": "4m"}}));
    cluster.apply(&stuck);
    rollout("promote web").fails_with("it has no canaries");
}
