//! The client commands.

use drover_e2e::{Cluster, Ran, Store, until};
use http::Method;
use serde_json::{Value, json};

use crate::api::MAPS;
use crate::manifests::*;

#[test]
fn apply_takes_out_what_the_file_has_lost_and_nothing_else() {
    let cluster = Cluster::start(Store::Embedded, 0);
    let bare = service("web", 0, STAY);
    let constraints = json!([{"key": "zone", "operator": "Exists"}]);
    let full = bare.clone().with(json!({"metadata": {"labels": {"ours": "1"}}, "spec": {"constraints": constraints}}));
    let full = full.with_task(json!({"env": {"EXTRA": "1"}}));
    assert_eq!(cluster.try_apply(&full, &[]).succeeds(), "job/web created\n");
    assert_eq!(cluster.try_apply(&full, &[]).succeeds(), "job/web unchanged\n");
    cluster.api.call(Method::PATCH, "jobs/web", &json!({"metadata": {"labels": {"theirs": "1"}}}));
    assert_eq!(cluster.try_apply(&bare, &[]).succeeds(), "job/web configured\n");
    let job = cluster.api.job("web");
    assert!(job.spec.constraints.is_empty() && !job.spec.groups[0].tasks[0].env.contains_key("EXTRA"));
    assert_eq!(json!(job.metadata.labels), json!({"theirs": "1"}));

    let secret =
        |data: Value| json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"}, "stringData": data});
    cluster.apply(&secret(json!({"a": "1", "b": "2"})));
    cluster.apply(&secret(json!({"a": "1"})));
    assert_eq!(cluster.api.get("/api/v1/namespaces/default/secrets/s")["data"], json!({"a": "MQ=="}));
}

#[test]
fn nothing_is_stored_unless_every_document_is_valid() {
    let cluster = Cluster::start(Store::Embedded, 0);
    cluster.apply(&batch("old", 0, "true"));
    let good = config_map("good");
    for (bad, cause) in [
        (batch("new", 1, "true").with_group(json!({"count": -1})), "<stdin>:3: spec.groups[0].count: -1 is negative"),
        (service("old", 0, STAY), "<stdin>:3: job \"old\" is invalid: spec.type: cannot be changed"),
        (config_map("m").with(json!({"metadata": {"namespace": "none"}})), "<stdin>:3: namespace \"none\" not found"),
        (good.clone(), "<stdin>:3: metadata.name: configmap \"good\" is already defined at <stdin>:1"),
    ] {
        cluster.try_apply(&format!("{good}\n---\n{bad}"), &[]).fails_with(cause);
        assert!(cluster.api.items(MAPS).is_empty(), "{cause}");
    }
}

#[test]
fn apply_reads_a_folder_and_what_get_prints() {
    let cluster = Cluster::start(Store::Embedded, 0);
    let dir = cluster.sandbox.path("manifests");
    std::fs::create_dir(&dir).unwrap();
    let awkward =
        service("web", 0, STAY).with_task(json!({"env": {"A": "no", "B": "1.10", "C": "two\nlines ", "D": "null"}}));
    for (name, content) in [
        ("b.json", awkward.with_task(json!({"env": {"JOURNAL": null}})).to_string()),
        ("a.YML", config_map("m").to_string()),
        ("notes.txt", "{".into()),
        (".a.yaml", "{".into()),
    ] {
        std::fs::write(dir.join(name), content).unwrap();
    }
    assert_eq!(cluster.run(&["apply", "-f", "manifests"]).succeeds(), "configmap/m created\njob/web created\n");
    let before = cluster.api.job("web").spec;
    for format in ["yaml", "json"] {
        cluster.try_apply(&cluster.run(&["get", "jobs,configmaps", "-o", format]).succeeds(), &[]).succeeds();
        assert_eq!(cluster.api.job("web").spec, before);
    }
    assert_eq!(cluster.run(&["delete", "-f", "manifests"]).succeeds(), "configmap/m deleted\njob/web deleted\n");
}

#[test]
fn wait_shows_each_groups_progress_and_fails_when_its_version_cannot_arrive() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let ran = cluster.try_apply(&service("web", 2, STAY), &["--wait"]);
    assert!(ran.stderr.contains("web/main: 2/2 healthy, 2 running\njob/web is ready"), "{ran:?}");

    let slow = service("slow", 1, STAY).with_group(json!({"update": {"minHealthyTime": "4m"}}));
    cluster.try_apply(&slow, &["--wait", "--timeout", "300ms"]).fails_with("has not got there within 300ms");
    std::fs::write(cluster.sandbox.path("slow.json"), slow.to_string()).unwrap();
    let interruptions: [(&dyn Fn(), &str); 3] = [
        (&|| cluster.apply(&slow.clone().with_task(json!({"env": {"V": 2}}))), "superseded"),
        (&|| drop(cluster.run(&["stop", "slow"])), "has been stopped"),
        (&|| drop(cluster.run(&["delete", "job/slow"])), "has been deleted"),
    ];
    for (number, (interrupt, cause)) in interruptions.into_iter().enumerate() {
        let mut waiting = cluster.spawn(&format!("wait-{number}"), &["apply", "-f", "slow.json", "--wait"]);
        waiting.await_output("slow/main:");
        interrupt();
        assert_eq!(waiting.await_exit().code(), Some(1));
        assert!(waiting.output().contains(cause), "{}", waiting.output());
    }
}

#[test]
fn get_prints_tables_and_follows_changes_across_a_restart() {
    let mut cluster = Cluster::start(Store::Embedded, 1);
    let mut watching = cluster.spawn("watch", &["get", "jobs", "-w"]);
    watching.await_output("NAME");
    cluster.apply_and_wait(&service("web", 2, STAY));
    let table = cluster.run(&["get", "job", "web"]).succeeds();
    let rows: Vec<Vec<&str>> = table.lines().map(|line| line.split_whitespace().take(5).collect()).collect();
    assert_eq!(rows, [["NAME", "TYPE", "PHASE", "READY", "RUNNING"], ["web", "service", "Running", "2/2", "2"]]);
    assert!(cluster.run(&["get", "nodes", "-o", "wide"]).succeeds().contains("drover.dev/name=a"));
    watching.await_output("2/2");
    cluster.restart_server();
    cluster.run(&["delete", "job", "web"]).succeeds();
    watching.await_output("(deleted)");
    cluster.run(&["get", "job", "web"]).fails_with("job \"web\" not found");
}

#[test]
fn logs_are_tailed_split_by_stream_and_followed_to_the_end() {
    let cluster = Cluster::start(Store::Embedded, 2);
    let script = format!("echo one; echo two; echo warning >&2; {}; seq 30000; printf unfinished", gate("go"));
    cluster.apply(&batch("talk", 1, &script));
    let mut following = cluster.spawn("follow", &["logs", "talk", "-f", "--stdout"]);
    following.await_output("one\ntwo\n");
    until("the error is there", || cluster.run(&["logs", "talk", "--stderr"]).succeeds() == "warning\n");
    assert_eq!(cluster.run(&["logs", "talk", "--stdout", "--tail", "1"]).succeeds(), "two\n");
    cluster.open_gate("go");
    assert!(following.await_exit().success());
    let numbers: String = (1..=30000).map(|number| format!("{number}\n")).collect();
    assert!(following.output() == format!("one\ntwo\n{numbers}unfinished"));
    assert_eq!(cluster.run(&["logs", "talk", "--tail", "2"]).succeeds(), "30000\nunfinished");
    let script = format!("{} logs talk | head -n 1", drover_e2e::binary().display());
    let mut piped = std::process::Command::new("bash");
    let piped = Ran::of(
        piped.args(["-o", "pipefail", "-c", &script]).env("DROVER_CONFIG", cluster.sandbox.path("server-1/kubeconfig")),
        b"",
    );
    assert_eq!((piped.code, &*piped.stderr), (Some(0), ""), "a reader that leaves is no failure");

    cluster.apply_and_wait(&batch("pair", 2, "echo on $DROVER_NODE"));
    let names: Vec<String> = cluster.api.allocations("pair").into_iter().map(|it| it.metadata.name.unwrap()).collect();
    assert_eq!(cluster.run(&["logs", "pair"]).succeeds(), format!("[{}] on a\n[{}] on b\n", names[0], names[1]));
    assert_eq!(cluster.run(&["logs", &format!("alloc/{}", names[1]), "-f"]).succeeds(), "on b\n");
    cluster.run(&["logs", "pair", "--task", "nope"]).fails_with("it has: main/main");
}

#[test]
fn stopping_one_allocation_replaces_it() {
    let cluster = Cluster::start(Store::Embedded, 1);
    cluster.apply_and_wait(&service("web", 2, STAY));
    let (pids, name) = (cluster.api.pids("web"), cluster.api.allocations("web").remove(0).metadata.name.unwrap());
    cluster.run(&["stop", &format!("alloc/{name}"), "--wait"]).succeeds();
    until("it is replaced", || matches!(cluster.api.pids("web")[..], [new, kept] if new != pids[0] && kept == pids[1]));
}
