//! `drover why`, on jobs, allocations and nodes that are stuck or failing for a known cause.

use drover_e2e::{Cluster, Store, eventually, until};
use drover_schemas::why::{Diagnosis, Verdict};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::manifests::*;

/// Waits until the first finding has this reason, and the text has each of the parts.
#[track_caller]
fn says(cluster: &Cluster, subject: &str, reason: &str, parts: &[&str]) -> String {
    let mut last = String::new();
    let found = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        eventually("why names the cause", || {
            last = cluster.run(&["why", subject]).succeeds();
            let is_first = last.lines().nth(2) == Some(&format!("{reason}:"));
            (is_first && parts.iter().all(|part| last.contains(part))).then(|| last.clone())
        })
    }));
    let text = found.unwrap_or_else(|_| panic!("{subject} should be {reason}, with {parts:?}:\n{last}"));
    assert!(text.rsplit("\n\n").next().unwrap().starts_with("What to do:\n  - "), "{text}");
    text
}

fn sized(job: Value, resources: Value) -> Value {
    job.with_task(json!({"resources": resources}))
}

#[test]
fn it_names_what_keeps_a_job_from_the_nodes() {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    cluster.apply(
        &sized(service("holder", 1, STAY), json!({"cpu": "1500m"}))
            .with_group(json!({"ports": [{"name": "p", "static": 17001}]})),
    );
    says(&cluster, "holder", "Unplaced", &["no node has joined", "Start an agent"]);
    cluster.add_agent("a", &["--cpu", "2", "--memory", "4Gi", "--label", "zone=east", "--drivers", "raw_exec"]);
    until("it is well", || cluster.run(&["why", "holder"]).succeeds() == "job/holder is ready, at version 1.\n");
    cluster.add_agent("b", &["--cpu", "300m", "--memory", "1Gi", "--drivers", "raw_exec"]);

    let stay = |name: &str| service(name, 1, STAY);
    let in_west = json!({"constraints": [{"key": "zone", "operator": "In", "values": ["west"]}]});
    let cases: [(Value, &str, &[&str]); 9] = [
        (
            sized(stay("cpu"), json!({"cpu": "1"})),
            "Unplaced",
            &["cpu (needs 1) rules out 2", "nearest miss is a, which has 500m of CPU free", "Lower resources.cpu"],
        ),
        (
            sized(stay("memory"), json!({"memory": "8Gi"})),
            "Unplaced",
            &["memory (needs 8Gi) rules out 2", "a, which has 3968Mi of memory free"],
        ),
        (
            stay("zone").with_group(in_west.clone()),
            "Unplaced",
            &["rules out 2", "a, which has zone=east", "drover node label"],
        ),
        (
            stay("nowhere").with(json!({"spec": {"type": "system"}})).with_group(in_west),
            "NoEligibleNode",
            &["a, which has zone=east"],
        ),
        (stay("driver").with_task(json!({"driver": "exec"})), "Unplaced", &["does not offer exec"]),
        (
            on_node(stay("port"), "a").with_group(json!({"ports": [{"name": "p", "static": 17001}]})),
            "Unplaced",
            &["port 17001 (in use) rules out 1"],
        ),
        (
            mounting(stay("volume"), json!({"source": "db", "perAlloc": true}), "data"),
            "Unplaced",
            &["volume/db-0: does not exist"],
        ),
        (
            stay("second").with(json!({"spec": {"after": ["cpu"]}})),
            "Unplaced",
            &["it waits for job cpu", "job/cpu: group main", "500m of CPU free"],
        ),
        (
            stay("orphan").with(json!({"spec": {"after": ["absent"]}})),
            "AwaitingDependency",
            &["absent, which does not exist"],
        ),
    ];
    cluster.apply(&cases.iter().map(|(job, ..)| job.clone()).collect());
    for (job, reason, parts) in &cases {
        says(&cluster, job["metadata"]["name"].as_str().unwrap(), reason, parts);
    }
    let diagnosis: Diagnosis = serde_json::from_str(&cluster.run(&["why", "port", "-o", "json"]).succeeds()).unwrap();
    assert_eq!((diagnosis.verdict, diagnosis.findings[0].ruled_out.values().sum::<u32>()), (Verdict::Troubled, 2));

    let quota = json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": {"hard": {"cpu": "1500m"}}});
    cluster.apply(&json!([quota, stay("quota")]));
    says(&cluster, "quota", "QuotaExceeded", &["raise its quota"]);
    cluster.run(&["why", "absent"]).fails_with("not found");
    assert_eq!(cluster.run(&["why", "secret/a"]).code, Some(2));
}

#[test]
fn it_names_why_tasks_wait_or_fail() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let crash = |name: &str| service(name, 1, "echo starting; echo '<no database>' >&2; exit 3");
    let slowly = json!({"delay": "10m", "maxDelay": "10m"});
    let check =
        json!({"type": "script", "command": "sh", "args": ["-c", "echo disk is full; exit 2"], "interval": "100ms"});
    let keyless = json!({"env": {"A": {"secretKeyRef": {"name": "db", "key": "key"}}}});
    let prestart = task("migrate", STAY).with(json!({"lifecycle": {"hook": "prestart"}}));
    let cases: [(Value, &str, &[&str]); 9] = [
        (
            crash("restarts").with_group(json!({"restart": slowly})),
            "Crashing",
            &["code 3", "| <no database>", "it is started again in 9m", "fails in"],
        ),
        (
            crash("backs-off").with_group(json!({"restart": {"attempts": 0}, "reschedule": slowly})),
            "Crashing",
            &["code 3", "| <no database>", "next attempt comes in 9m"],
        ),
        (
            batch("spent", 1, "echo broken; exit 7").with_group(once()),
            "Crashing",
            &["job/spent has failed", "no attempt left", "code 7", "| broken", "drover restart spent"],
        ),
        (
            batch("slow", 1, STAY).with_group(once()).with_task(json!({"timeout": "100ms"})),
            "TimedOut",
            &["timeout of 100ms"],
        ),
        (
            batch("typo", 1, "").with_group(once()).with_task(json!({"config": {"command": "no-such-program"}})),
            "StartFailed",
            &["no-such-program"],
        ),
        (
            service("sick", 2, STAY).with_group(json!({"services": [{"name": "sick", "checks": [check]}]})),
            "CheckFailing",
            &["code 2: disk is full", "1 more like it"],
        ),
        (
            service("keyless", 1, STAY).with_task(keyless.clone()),
            "MissingKey",
            &["the Secret \"db\" does not exist", "it fails in 4m"],
        ),
        (
            job("early", "service", 1, &[task("main", STAY), prestart]),
            "Prestart",
            &["waiting for task migrate", "it fails in 4m"],
        ),
        (
            job("half", "batch", 1, &[task("main", STAY), task("other", STAY).with(keyless)]),
            "MissingKey",
            &["task other"],
        ),
    ];
    cluster.apply(&cases.iter().map(|(job, ..)| job.clone()).collect());
    for (job, reason, parts) in &cases {
        says(&cluster, job["metadata"]["name"].as_str().unwrap(), reason, parts);
    }
    cluster.apply(&json!([
        batch("last", 1, "true").with(json!({"spec": {"after": ["keyless", "spent"]}})),
        batch("on-demand", 1, "exit 5").with_group(once()).with(json!({"spec": {"parameterized": {}}}))
    ]));
    says(&cluster, "last", "Crashing", &["job spent, which has failed", "code 7"]);
    cluster.run(&["dispatch", "on-demand"]).succeeds();
    says(&cluster, "on-demand", "Crashing", &["its latest run", "code 5"]);
    let failed = cluster.api.allocations("backs-off").remove(0).metadata.name.unwrap();
    says(
        &cluster,
        &format!("alloc/{failed}"),
        "Crashing",
        &["on node a has failed", "the slot's next attempt comes in 9m"],
    );

    let waited = cluster.try_apply(&crash("waited").with_group(once()), &["--wait"]).fails_with("has failed");
    assert!(waited.contains("| <no database>") && waited.contains("What to do:"), "{waited}");
}

#[test]
fn it_names_what_holds_a_rollout_a_drain_or_a_node() {
    let mut cluster = Cluster::start_with(Store::Embedded, 2, &["--node-timeout", "5s"]);
    let web = |script: &str| {
        let policies = json!({"update": {"canary": 1}, "disconnect": {"lostAfter": "1h"}, "restart": {"attempts": 0}, "reschedule": {"delay": "100ms"}});
        on_node(service("web", 1, script), "a").with_group(policies)
    };
    cluster.apply_and_wait(&web(STAY));
    cluster.apply(&web("exec sleep 601"));
    says(&cluster, "web", "AwaitingPromotion", &["version 2 has passed its canaries", "drover rollout promote web"]);
    cluster.run(&["rollout", "pause", "web"]).succeeds();
    says(&cluster, "web", "Paused", &["drover rollout resume web"]);
    cluster.apply(&web("echo bad version; exit 1"));
    says(
        &cluster,
        "web",
        "Crashing",
        &["version 3 has failed", "| bad version", "Go back to version 1: drover rollout undo web"],
    );
    cluster.run(&["rollout", "undo", "web", "--wait"]).succeeds();
    let undone = cluster.run(&["why", "web"]).succeeds();
    assert!(undone.contains("Reverted:") && undone.contains("| bad version") && !undone.contains("Mend"), "{undone}");

    cluster.run(&["node", "cordon", "b"]).succeeds();
    says(&cluster, "node/b", "Cordoned", &["takes no new work", "drover node uncordon b"]);
    cluster.apply(&on_node(batch("long", 1, STAY), "a"));
    cluster.api.await_job("long", "runs", |job| job.status.groups[0].running == 1);
    cluster.agent("a").signal(Signal::SIGSTOP);
    says(&cluster, "web", "NodeNotReady", &["is on a", "node/a: ceased to be ready", "no server hears its agent"]);
    says(&cluster, "node/a", "NodeNotReady", &["node/a is not ready"]);
    let limited = cluster.user("team", &["--role", "viewer", "-n", "default"]).get("jobs/web/why").to_string();
    assert!(limited.contains("is not ready") && !limited.contains("no server hears"), "{limited}");
    cluster.agent("a").signal(Signal::SIGCONT);
    cluster.run(&["delete", "job", "web"]).succeeds();
    cluster.api.call(
        http::Method::PATCH,
        "/apis/drover.dev/v1/nodes/a",
        &json!({"spec": {"drain": {"deadline": "30m"}}}),
    );
    says(&cluster, "node/a", "Draining", &["is stopped in 29m", "job/long: is batch work"]);
}

#[test]
fn it_names_a_preemption_and_blames_nothing_that_is_in_order() {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    cluster.add_agent("a", &["--cpu", "2"]);
    let large = |name: &str| sized(service(name, 1, STAY), json!({"cpu": "1500m"}));
    cluster.apply_and_wait(&large("victim"));
    let evicted = cluster.api.running("victim").remove(0).metadata.name.unwrap();
    cluster.apply_and_wait(&large("urgent").with(json!({"spec": {"priority": 90, "preempt": true}})));
    let cause = "was preempted on a by job default/urgent, whose priority is 90";
    says(&cluster, "victim", "Unplaced", &[cause]);
    says(&cluster, &format!("alloc/{evicted}"), "Preempted", &[cause]);

    let holder = |name: &str| mounting(service(name, 1, STAY), json!({"source": "db"}), "data");
    cluster.apply_and_wait(&json!([volume("db", json!({})), holder("first")]));
    cluster.apply(&holder("second"));
    assert!(!says(&cluster, "second", "Unplaced", &["drover describe volume db"]).contains("Create"));

    // A job that launches runs is ready whatever becomes of them.
    let launcher = batch("launcher", 1, "exit 5").with_group(once()).with(json!({"spec": {"parameterized": {}}}));
    cluster.apply(&json!([launcher, batch("slow", 1, STAY)]));
    cluster.run(&["dispatch", "launcher"]).succeeds();
    says(&cluster, "launcher", "Crashing", &[]);
    cluster.apply(&batch("later", 1, "true").with(json!({"spec": {"after": ["slow", "launcher"]}})));
    says(&cluster, "later", "AwaitingDependency", &["it waits for job slow to be complete"]);
}

#[test]
fn it_names_a_crash_however_often_a_template_has_complained_since() {
    let cluster = Cluster::start(Store::Embedded, 1);
    // Each line complains in its own words, so that no complaint passes for a repetition.
    let lines = Vec::from_iter((0..12).map(|line| format!("{{{{ keyOrDefault \"m/k{line}\" \"1\" | parseInt }}}}")));
    let template = json!({"destination": "local/n", "changeMode": "noop", "data": lines.join("\n")});
    let slowly = json!({"restart": {"delay": "10m", "maxDelay": "10m"}});
    let crash = service("crash", 1, "exit 3").with_group(slowly).with_task(json!({"templates": [template]}));
    cluster.apply(&json!([config_map("m"), crash]));
    says(&cluster, "crash", "Crashing", &["code 3"]);
    for line in 0..lines.len() {
        cluster.apply(&config_map("m").with(json!({"data": {(format!("k{line}")): "text"}})));
        let complaint = format!("line {}:", line + 1);
        cluster.api.await_allocation("crash", "has the complaint", |it| {
            it.status.tasks.iter().flat_map(|task| &task.events).any(|event| event.message.contains(&complaint))
        });
    }
    let text = says(&cluster, "crash", "Crashing", &["code 3"]);
    assert!(!text.contains("parseInt"), "{text}");
}
