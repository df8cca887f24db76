//! How Services, Secrets and ConfigMaps reach tasks, and how commands tell that they have.

use std::collections::BTreeSet;

use drover_e2e::{Cluster, Store, eventually, until};
use drover_schemas::{Allocation, Condition};
use serde_json::{Value, json};

use crate::manifests::*;

/// A job that offers the service of its own name, and is restarted with the ports that `query` finds.
fn peers(name: &str, count: u32, query: &str, checks: Value) -> Value {
    let script = format!("echo {name} >> $JOURNAL; cp local/peers local/seen; {STAY}");
    let data = format!("{{{{ range service {query:?} }}}}{{{{ .Port }}}} {{{{ end }}}}");
    service(name, count, &script)
        .with_group(json!({"ports": [{"name": "p"}], "services": [{"name": name, "port": "p", "checks": checks}]}))
        .with_task(json!({"templates": [{"destination": "local/peers", "data": data}]}))
}

fn check(script: &str) -> Value {
    json!([{"type": "script", "command": "sh", "args": ["-c", script], "interval": "100ms", "timeout": "30s"}])
}

fn file_of(cluster: &Cluster, allocation: &Allocation, path: &str) -> String {
    cluster.read(&format!("a/allocs/{}/main/{path}", allocation.metadata.uid.as_ref().unwrap()))
}

fn ports(allocations: &[Allocation]) -> BTreeSet<u16> {
    allocations.iter().map(|it| it.spec.ports["p"]).collect()
}

/// Whether each of them has started with just these ports.
fn have_seen(cluster: &Cluster, allocations: &[Allocation], ports: &BTreeSet<u16>) -> bool {
    let seen = |it: &Allocation| file_of(cluster, it, "local/seen").split_whitespace().flat_map(str::parse).collect();
    allocations.iter().map(seen).all(|seen: BTreeSet<u16>| seen == *ports)
}

/// Waits until the job is ready, and all its tasks have started with the whole list of `listed`.
fn settle(cluster: &Cluster, job: &str, listed: &str, count: usize) {
    until(&format!("{job} has settled"), || {
        // Each starts once without the list, and at most once more for each peer that joins it.
        let starts = cluster.journal.lines().iter().filter(|line| *line == job).count();
        assert!(starts <= count * (count + 1), "{job} has started {starts} times");
        let (own, others) = (cluster.api.running(job), ports(&cluster.api.running(listed)));
        (own.len(), others.len()) == (count, count)
            && have_seen(cluster, &own, &others)
            && cluster.api.job(job).status.conditions.holds(Condition::READY)
    });
}

#[test]
fn peers_that_list_themselves_or_each_other_settle_with_the_whole_list() {
    let cluster = Cluster::start(Store::Embedded, 1);
    // Its check fails for several intervals after each start.
    let slow = peers("slow", 2, "slow", check("test -e local/up"));
    let script =
        format!("echo slow >> $JOURNAL; rm -f local/up; cp local/peers local/seen; sleep 0.5; touch local/up; {STAY}");
    cluster.apply(&json!([
        peers("plain", 3, "plain", json!([])),
        slow.with_task(json!({"config": {"args": ["-c", script]}})),
        peers("left", 2, "right", json!([])),
        peers("right", 2, "left", check("true")),
    ]));
    for (job, listed, count) in [("plain", "plain", 3), ("slow", "slow", 2), ("left", "right", 2), ("right", "left", 2)]
    {
        settle(&cluster, job, listed, count);
    }
}

#[test]
fn peers_settle_that_need_a_quorum_or_may_only_be_replaced() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let all_have_the_list = "test $(cat $SANDBOX/a/allocs/*/main/local/seen | wc -w) -ge 4";
    cluster.apply(&peers("quorum", 2, "quorum|any", check(all_have_the_list)));
    settle(&cluster, "quorum", "quorum", 2);

    cluster
        .apply(&peers("surge", 2, "surge", json!([])).with_group(json!({"update": {"maxParallel": 0, "maxSurge": 1}})));
    settle(&cluster, "surge", "surge", 2);
}

#[test]
fn a_peer_that_restarts_gets_no_traffic_and_one_that_is_down_leaves_the_list() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let script = format!(
        "trap '{}; exit' TERM; echo db >> $JOURNAL; cp local/peers local/seen; while :; do sleep 0.02; done",
        "while [ -e $SANDBOX/linger ]; do sleep 0.02; done"
    );
    let db = peers("db", 2, "db", check("test ! -e $SANDBOX/sick-$DROVER_PORT_p"))
        .with_task(json!({"config": {"args": ["-c", script]}, "killTimeout": "5m"}));
    let balancer = peers("balancer", 1, "db", json!([]))
        .with_at("/spec/groups/0/tasks/0/templates/0", json!({"changeMode": "noop"}));
    cluster.apply(&json!([db, balancer]));
    settle(&cluster, "db", "db", 2);
    let (both, balancer) = (cluster.api.running("db"), eventually("it runs", || cluster.api.running("balancer").pop()));
    let (sound, other) = (both[0].spec.ports["p"], both[1].spec.ports["p"]);
    let (starts, list) = (cluster.journal.lines().len(), file_of(&cluster, &both[0], "local/peers"));

    cluster.open_gate("linger");
    cluster.run(&["restart", &format!("alloc/{}", both[1].metadata.name.as_ref().unwrap())]).succeeds();
    until("the balancer drops it", || file_of(&cluster, &balancer, "local/peers") == format!("{sound} "));
    assert_eq!(file_of(&cluster, &both[0], "local/peers"), list);
    std::fs::remove_file(cluster.sandbox.path("linger")).unwrap();
    until("the balancer has it again", || file_of(&cluster, &balancer, "local/peers") == list);
    assert!(cluster.journal.lines().iter().skip(starts).filter(|line| *line == "db").count() <= 1);

    cluster.open_gate(&format!("sick-{other}"));
    until("it leaves the list of its peer", || file_of(&cluster, &both[0], "local/peers") == format!("{sound} "));
}
