//! Connections that go half open, a disk that is slow, objects at the size limit, and files whose objects need each other.

use std::process::Command;

use drover_apiserver::store::{Embedded, Expect, Store as _, Write};
use drover_client::{Access, JoinToken, Trust};
use drover_e2e::{Api, Cluster, Daemon, Direction, Ran, Relay, Store, own_address, until};
use drover_schemas::{JobPhase, secret_hash};
use futures::StreamExt;
use http::Method;
use serde_json::{Value, json};

use crate::api::MAPS;
use crate::manifests::*;

fn cluster_with_relayed_agent() -> (Cluster, Relay) {
    let mut cluster = Cluster::start_with(Store::Embedded, 0, &["--node-timeout", "1m"]);
    let relay = Relay::to(&cluster.url);
    cluster.add_agent("a", &["--server", &relay.address.to_string()]);
    (cluster, relay)
}

#[test]
fn a_report_moves_when_its_half_open_connection_is_given_up() {
    let (mut cluster, relay) = cluster_with_relayed_agent();
    cluster.apply(&batch("ending", 1, &gate("end")));
    cluster.api.await_allocation("ending", "runs", |it| it.status.tasks.iter().any(|it| it.pid.is_some()));
    // A heartbeat is shorter than this, and a report is longer.
    relay.half_open.after(Direction::ToServer, 250);
    cluster.open_gate("end");
    until("the connection is half open", || relay.half_open.count() == 1);
    cluster.apply_and_wait(&batch("new", 1, "true"));
    cluster.api.await_phase("ending", JobPhase::Complete);
    // And not at the end of its own 8 s.
    assert!(cluster.agent("a").output().contains("a report is sent again: the server did not answer within 3.5s"));
}

#[test]
fn work_runs_once_wherever_the_connection_goes_half_open() {
    let (cluster, relay) = cluster_with_relayed_agent();
    // In the middle of the watch's event, and of the acknowledgement or the report after it.
    for (done, (direction, bytes)) in [(Direction::ToClient, 400), (Direction::ToServer, 700)].into_iter().enumerate() {
        let name = format!("job{done}");
        relay.half_open.after(direction, bytes);
        cluster.apply_and_wait(&batch(&name, 1, "echo $DROVER_JOB >> $JOURNAL"));
        until("the connection is half open", || relay.half_open.count() > done);
        assert_eq!(cluster.api.allocations(&name).len(), 1);
    }
    assert_eq!(cluster.journal.sorted(), ["job0", "job1"]);
}

#[test]
fn a_read_on_a_half_open_connection_is_answered_on_a_new_one() {
    let cluster = Cluster::start(Store::Embedded, 0);
    let relay = Relay::to(&cluster.url);
    let trust = Trust::Pinned(cluster.read("server-1/join-token").parse::<JoinToken>().unwrap().authority_hash);
    let api = Api::new(Access { servers: vec![relay.address.into()], trust, ..cluster.api.access.clone() });
    api.call(Method::POST, MAPS, &config_map("m"));
    relay.half_open.after(Direction::ToServer, 5);
    assert_eq!((api.items(MAPS).len(), relay.half_open.count()), (1, 1));
}

#[test]
fn a_server_whose_connection_to_etcd_goes_half_open_answers_on_a_new_one() {
    let cluster = Cluster::start(Store::Etcd, 0);
    let relay = Relay::to(&cluster.etcd.as_ref().unwrap().url);
    let (listen, etcd) = (format!("{}:17646", own_address()), format!("http://{}", relay.address));
    let mut second = cluster.sandbox.daemon(
        "second",
        &["server", "--data-dir", "second", "--listen", &listen, "--etcd", &etcd, "--key-file", "server-1/cluster-key"],
    );
    second.await_output("listening on");
    let api = Api::from_kubeconfig(&cluster.sandbox.path("second/kubeconfig"));
    assert!(api.items(MAPS).is_empty());
    // The watch's event is what is cut, so the read needs both a new reading of the head and a new watch.
    relay.half_open.after(Direction::ToClient, 0);
    cluster.api.call(Method::POST, MAPS, &config_map("m"));
    assert_eq!((api.items(MAPS).len(), relay.half_open.count()), (1, 1));
}

/// Makes each sync of a process take a second more while the file `slow` is in its working folder.
const SLOW_SYNC: &str = "
    #include <sys/syscall.h>
    #include <unistd.h>
    int fdatasync(int file) {
        if (access(\"slow\", F_OK) == 0) sleep(1);
        return syscall(SYS_fdatasync, file);
    }
";

#[test]
fn a_lone_server_on_a_slow_disk_keeps_its_lead_moves_and_says_why() {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    let library = cluster.sandbox.path("slow-sync.so");
    let mut compile = Command::new("cc");
    Ran::of(compile.args(["-shared", "-fPIC", "-x", "c", "-", "-o"]).arg(&library), SLOW_SYNC.as_bytes()).succeeds();
    cluster.server.kill();
    let listen = cluster.url.replace("https://", "");
    let mut server = cluster.sandbox.command(&["server", "--data-dir", "server-1", "--listen", &listen]);
    server.env("LD_PRELOAD", library);
    cluster.server = Daemon::start(server, cluster.sandbox.path("slow-server.log"));
    cluster.server.await_output("controllers lead");
    cluster.api = Api::new(cluster.api.access.clone());
    cluster.add_agent_as("a", cluster.sandbox.command(&cluster.agent_args("a", &[])));

    cluster.open_gate("slow");
    cluster.apply(&batch("slow", 1, "true"));
    cluster.api.await_phase("slow", JobPhase::Complete);
    assert_eq!(cluster.api.allocations("slow").len(), 1);
    assert!(!cluster.server.output().contains("no longer lead"));
    let why = cluster.run(&["why", "slow"]).stdout;
    assert!(why.contains("SlowDisk") && why.contains("server-1/store.redb is slow"), "{why}");
    let (_, metrics) = cluster.api.send(Method::GET, "/metrics", "", b"");
    let count = |name: &str| metrics.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u32>().ok());
    assert_eq!(count("drover_controllers_takeovers_total"), Some(1));
    assert!(count("drover_store_slow_commits_total") > Some(2));
}

/// The padding is in a group that runs nothing, since large allocations take a debug build long.
fn padded_job(padding: usize) -> Value {
    let task = task("main", STAY).with(json!({"templates": [{"data": "x".repeat(padding), "destination": "local/x"}]}));
    let mut job = service("large", 1, STAY);
    job["spec"]["groups"].as_array_mut().unwrap().push(json!({"name": "idle", "count": 0, "tasks": [task]}));
    job
}

fn runs_reports_and_goes(cluster: &Cluster) {
    cluster.api.await_allocation("large", "is healthy", |it| it.status.healthy == Some(true));
    cluster.api.await_job("large", "is healthy", |job| job.status.groups.iter().any(|group| group.healthy == 1));
    let label = json!({"metadata": {"labels": {"note": "x".repeat(63)}, "annotations": {"note": "x".repeat(600)}}});
    cluster.api.call(Method::PATCH, "jobs/large", &label);
    cluster.api.call(Method::DELETE, "jobs/large?propagationPolicy=Foreground", &Value::Null);
    until("it is gone", || cluster.api.allocations("large").is_empty() && !cluster.api.exists("jobs/large"));
    assert!(cluster.sandbox.task_processes().is_empty());
}

#[test]
fn the_largest_job_that_is_admitted_runs_reports_and_goes() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let job = |padding| padded_job(padding).to_string().replace("$SANDBOX", &cluster.sandbox.root().to_string_lossy());
    let create = |padding| {
        cluster.api.send(Method::POST, &format!("{}/jobs", Api::DEFAULT), "application/json", job(padding).as_bytes())
    };
    let (code, message) = create(1_500_000);
    let numbers: Vec<usize> = message.split([' ', ',']).filter_map(|word| word.parse().ok()).collect();
    let (413, &[size, limit]) = (code, &numbers[..]) else { panic!("{code} {message}") };
    assert_eq!(create(1_500_000 - (size - limit)).0, 201);
    runs_reports_and_goes(&cluster);
}

#[test]
fn a_job_that_the_first_release_stored_at_its_limit_runs_reports_and_goes() {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    cluster.apply(&padded_job(7).with(json!({"spec": {"stop": true}})));
    cluster.server.kill();
    cluster.api.block_on(async {
        let (store, key) =
            (Embedded::open(&cluster.sandbox.path("server-1/store.redb")).await.unwrap(), "jobs/default/large");
        let changes = store.follow().take(2).flat_map(|update| futures::stream::iter(update.unwrap().changes));
        let stored = changes.collect::<Vec<_>>().await.into_iter().rfind(|change| change.key == key).unwrap().value;
        let job = serde_json::from_slice::<Value>(&stored.unwrap()).unwrap();
        let job = job.with(json!({"metadata": {"generation": 2}, "spec": {"stop": false}})).to_string();
        let value = Some(job.replace("xxxxxxx", &"x".repeat((1400 << 10) - job.len())).into());
        store.commit(vec![Write { key: key.into(), expect: Expect::Anything, value, fence: None }]).await.unwrap();
    });
    cluster.restart_server();
    cluster.add_agent("a", &[]);
    runs_reports_and_goes(&cluster);
}

#[test]
fn one_apply_makes_a_role_and_what_names_it_in_any_order() {
    let cluster = Cluster::start(Store::Embedded, 0);
    let spec = json!({"role": "reader", "namespace": "team", "secretHash": secret_hash("word")});
    let token = json!({"apiVersion": "drover.dev/v1", "kind": "Token", "metadata": {"name": "ci"}, "spec": spec});
    let reader = role("reader", "list", "", "configmaps");
    let file = json!([token, reader.clone().with(json!({"kind": "ClusterRole"})), namespace("team")]);
    Ran::of(&mut cluster.command(&["plan", "-f", "-"]), file.to_string().as_bytes()).succeeds();
    cluster.apply(&file);
    assert!(cluster.api.with_token("ci.word").items("/api/v1/namespaces/team/configmaps").is_empty());

    // Only someone who is no administrator is asked what a binding grants.
    let keeper = role("keeper", "get list create patch", "*", "roles rolebindings configmaps");
    cluster.apply(&json!([keeper, binding("keeper", "Role/keeper", "User/kim")]));
    cluster.user("kim", &["--role", "viewer", "-n", "default"]);
    let as_kim = |verb: &str, file: &Value| {
        Ran::of(&mut cluster.command(&["--kubeconfig", "kim.yaml", verb, "-f", "-"]), file.to_string().as_bytes())
    };
    let file = json!([binding("readers", "Role/reader", "User/ci"), reader]);
    as_kim("plan", &file).succeeds();
    as_kim("apply", &file).succeeds();
    let beyond = json!([config_map("untouched"), binding("more", "Role/absent", "User/ci")]);
    as_kim("apply", &beyond).fails_with("may not grant more than they hold");
    assert!(cluster.api.items(MAPS).is_empty());
}
