//! Replacing the cluster key, the authority and certificates while everything runs.

use std::process::Command;

use drover_e2e::{Api, Cluster, Pki, Ran, Store, until};
use serde_json::json;

use crate::manifests::*;

const SECRET: &str = "/api/v1/namespaces/default/secrets/s";

on_both_stores!(after_a_new_key_nothing_stored_needs_the_old_one);

fn keep_only_newest_key(cluster: &Cluster, dir: &str) {
    let keys = cluster.read(&format!("{dir}/cluster-key"));
    assert_eq!(keys.lines().count(), 2);
    std::fs::write(cluster.sandbox.path(dir).join("cluster-key"), keys.lines().last().unwrap()).unwrap();
}

fn after_a_new_key_nothing_stored_needs_the_old_one(store: Store) {
    let mut cluster = Cluster::start(store, 1);
    cluster.apply(&json!([secret("s", "earlier"), secret("gone", "deleted")]));
    cluster.apply(&secret("s", "kept"));
    cluster.run(&["delete", "secret", "gone"]).succeeds();
    cluster.run(&["snapshot", "save", "before"]).succeeds();
    cluster.run(&["rotate", "key", "--data-dir", "server-1"]).succeeds();
    cluster
        .run(&["snapshot", "restore", "before", "--data-dir", "old", "--key-file", "server-1/cluster-key"])
        .succeeds();

    keep_only_newest_key(&cluster, "server-1");
    let restored = ["server", "--data-dir", "old", "--listen", "127.0.0.1:0", "--key-file", "server-1/cluster-key"];
    cluster.sandbox.daemon("old", &restored).await_output("listening on");
    cluster.restart_server();
    assert_eq!(cluster.api.get(SECRET)["data"]["key"], "a2VwdA==");
    cluster.apply_and_wait(&batch("the-agent-is-still-known", 1, "true"));
    let restore =
        cluster.run(&["snapshot", "restore", "before", "--data-dir", "other", "--key-file", "server-1/cluster-key"]);
    restore.fails_with("was encrypted with a key that server-1/cluster-key does not have");
}

#[test]
fn a_new_key_waits_until_every_server_has_it() {
    let cluster = Cluster::start(Store::Etcd, 0);
    let (mut second, api) = cluster.add_server("second");
    let rotate = || cluster.run(&["rotate", "key", "--data-dir", "server-1"]);
    rotate().fails_with(&api.access.servers[0].to_string());
    cluster.apply(&secret("s", "kept"));
    assert!(api.exists(SECRET));

    std::fs::copy(cluster.sandbox.path("server-1/cluster-key"), cluster.sandbox.path("second/cluster-key")).unwrap();
    until("the second has announced it", || rotate().code == Some(0));
    cluster.try_apply(&secret("t", "new"), &["--kubeconfig", "second/kubeconfig"]).succeeds();
    keep_only_newest_key(&cluster, "second");
    second.restart();
    second.await_output("listening on");
    assert_eq!(Api::new(api.access).items("/api/v1/secrets").len(), 2);
}

/// Asks for `host` at the server's address, and returns what curl says of the certificate too.
fn probe(cluster: &Cluster, authority: &str, host: &str) -> Ran {
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--verbose", "--fail", "--noproxy", "*", "--cacert"]).arg(cluster.sandbox.path(authority));
    Ran::of(curl.args(["--connect-to", &cluster.url.replace("https://", "::"), &format!("https://{host}/livez")]), b"")
}

#[test]
fn the_authority_rotates_with_no_rejoin_also_for_an_agent_that_was_away() {
    let mut cluster = Cluster::start_with(Store::Etcd, 2, &["--node-timeout", "2m"]);
    let (_second, _) = cluster.add_server("second");
    let with_token = service("web", 2, &format!("echo $DROVER_SECRETS_DIR >> $JOURNAL; echo up; {STAY}"));
    cluster
        .apply_and_wait(&json!([account("web"), with_token.with_task(json!({"identity": {"serviceAccount": "web"}}))]));
    let pids = cluster.api.pids("web");
    std::fs::copy(cluster.sandbox.path("server-1/ca.crt"), cluster.sandbox.path("first.crt")).unwrap();
    cluster.agent("b").kill();
    for round in 1..=6 {
        cluster.run(&["rotate", "authority", "--data-dir", "server-1"]).succeeds();
        if round == 4 {
            probe(&cluster, "first.crt", "localhost").succeeds();
            cluster.restart_agent("b");
        }
        for agent in cluster.agents.values_mut().filter_map(|agent| agent.is_running().then_some(agent)) {
            let rounds = if agent.output().contains("node b") { round - 3 } else { round };
            until("the agent follows", || agent.output().matches("new certificate authority").count() == rounds);
        }
    }
    assert_eq!(probe(&cluster, "first.crt", "localhost").code, Some(60));
    probe(&cluster, "server-1/ca.crt", "localhost").succeeds();
    until("the other server follows", || cluster.read("second/ca.crt") == cluster.read("server-1/ca.crt"));

    ["a", "b"].into_iter().for_each(|name| cluster.restart_agent(name));
    let api = Api::from_kubeconfig(&cluster.sandbox.path("second/kubeconfig"));
    assert_eq!(cluster.run(&["--kubeconfig", "second/kubeconfig", "logs", "web"]).succeeds().lines().count(), 2);
    for folder in cluster.journal.lines() {
        let config = format!("{folder}/kubeconfig");
        until("the task's token is a new one", || {
            cluster.run(&["--kubeconfig", &config, "get", "jobs"]).stderr.contains("cannot list jobs")
        });
    }
    assert_eq!((api.pids("web"), cluster.read("server-1/audit.log").matches("nodes/join").count()), (pids, 2));
}

#[test]
fn a_certificate_renews_itself_and_has_the_names_that_were_asked_for() {
    let cluster =
        Cluster::start_with(Store::Embedded, 0, &["--certificate-lifetime", "20s", "--tls-names", "drover.test"]);
    let expiry = || {
        let ran = probe(&cluster, "server-1/ca.crt", "drover.test");
        let line = ran.stderr.lines().find(|line| line.contains("expire date")).map(String::from);
        assert_eq!(ran.succeeds(), "ok\n");
        line.unwrap()
    };
    let first = expiry();
    until("another is presented", || expiry() != first);
    assert_eq!(probe(&cluster, "server-1/ca.crt", "other.test").code, Some(60));
}

#[test]
fn an_operators_own_certificate_is_served_for_its_names_and_read_again() {
    let mut cluster = Cluster::start(Store::Embedded, 1);
    let (pki, listen) = (Pki::create(cluster.sandbox.root()), cluster.url.replace("https://", ""));
    [("own", "api.test"), ("other", "api.test")].into_iter().for_each(|(name, host)| pki.issue(name, host));
    let start = |certificate: &str, key: &str| {
        cluster.run(&[
            "server",
            "--data-dir",
            "x",
            "--listen",
            "127.0.0.1:0",
            "--tls-cert",
            certificate,
            "--tls-key",
            key,
        ])
    };
    start("own.pem", "other.key").fails_with("--tls-cert own.pem: it cannot be used with the key other.key");
    start("own.key", "own.key").fails_with("not a chain of certificates");

    cluster.replace_server(&["--listen", &listen, "--tls-cert", "own.pem", "--tls-key", "own.key"]);
    probe(&cluster, "ca.pem", "api.test").succeeds();
    cluster.apply_and_wait(&batch("agents-and-kubeconfigs-still-work", 1, "true"));
    std::fs::write(cluster.sandbox.path("own.pem"), "half written").unwrap();
    cluster.server.await_output("not a chain of certificates");
    probe(&cluster, "ca.pem", "api.test").succeeds();
    pki.issue("own", "renamed.test");
    until("the new one is served", || probe(&cluster, "ca.pem", "renamed.test").code == Some(0));
}
