//! Shutting down, moving, full disks, IPv6, and neighbours of another release.

use std::path::Path;

use drover_client::Access;
use drover_e2e::{Api, Cluster, Daemon, Ran, Sandbox, Store, binary, has_root, own_address};
use drover_schemas::JobPhase;
use http::Method;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::api::MAPS;
use crate::manifests::*;

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/drover-system/leases";

#[test]
fn a_shutdown_finishes_a_write_ends_watches_and_hands_the_lead_over() {
    let mut cluster = Cluster::start(Store::Etcd, 0);
    cluster.apply_and_wait(&batch("led-by-the-first", 0, "true"));
    let (_second, other) = cluster.add_server("second");
    let mut leaders = other.watch(&format!("{LEASES}?watch=true&fieldSelector=metadata.name%3Dcontrollers")).unwrap();
    let (send_rest, rest) = futures::channel::oneshot::channel::<String>();
    let mut request = drover_client::Client::request(Method::POST, MAPS, None::<&()>).unwrap();
    *request.body_mut() = drover_client::stream_body(futures::stream::once(async { Ok(rest.await.unwrap().into()) }));
    let api = cluster.api.clone();
    let mut write = Box::pin(api.client.send(request));
    api.get(MAPS);
    // The watch follows it on one connection, so the server has the write's head when it answers that.
    assert!(api.block_on(async { futures::poll!(&mut write).is_pending() }));
    let watch = api.watch(&format!("{MAPS}?watch=true")).unwrap();

    cluster.server.signal(Signal::SIGTERM);
    assert_eq!(watch.count(), 0);
    send_rest.send(config_map("under-way").to_string()).unwrap();
    assert_eq!(api.block_on(write).unwrap().status(), 201);
    assert!(cluster.server.await_exit().success() && cluster.read("server-1/audit.log").contains("under-way"));
    assert!(
        leaders.any(|event| event["object"]["spec"]["holderIdentity"] == ""),
        "the Lease is freed, not left to run out"
    );
    other.call(Method::POST, "jobs", &batch("led-by-the-second", 0, "true"));
    other.await_phase("led-by-the-second", JobPhase::Complete);
}

#[test]
fn a_server_changes_its_address_with_no_rejoin() {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    let moved = format!("{}:17647", own_address());
    cluster.add_agent("a", &["--server", &format!("{},{moved}", cluster.url)]);
    cluster.apply_and_wait(&service("web", 1, STAY));
    let (pids, viewer) = (cluster.api.pids("web"), cluster.user("viewer", &["--role", "viewer"]));
    cluster.run(&["token", "revoke", "join"]).succeeds();
    cluster.replace_server(&["--listen", &moved]);
    cluster.run(&["scale", "web", "2", "--wait"]).succeeds();
    assert_eq!(Api::new(Access { servers: vec![moved.parse().unwrap()], ..viewer.access }).pids("web")[..1], pids);
}

/// Writes until the store is full, and reads it before and after a restart. Returns the way to the new server.
pub fn fill_and_read_on(server: &mut Daemon, dir: &Path) -> Api {
    let api = Api::from_kubeconfig(&dir.join("kubeconfig"));
    let map = |number: usize| config_map(&format!("m{number}")).with(json!({"data": {"a": "x".repeat(200_000)}}));
    let refusal = |number: usize| Some((number, api.try_call(Method::POST, MAPS, &map(number)).err()?));
    let (written, error) = (0..500).find_map(refusal).unwrap();
    assert!(written > 0 && error.code() == Some(503) && error.to_string().contains("is full"), "{error}");
    assert!(api.items(MAPS).len() >= written);
    // Whatever room is left goes too.
    let _ = std::fs::write(dir.join("ballast"), vec![1; 20 << 20]);
    server.restart();
    server.await_output("listening on");
    let api = Api::new(api.access);
    assert!(api.items(MAPS).len() >= written);
    assert!(api.refusal(Method::POST, MAPS, &map(501)).1.contains("is full"));
    api
}

/// A process in new namespaces, which lasts for as long as they are needed.
fn holder(sandbox: &Sandbox, flag: &str, set_up: &str) -> Daemon {
    let script = format!("set -e; {set_up}; echo is set up; exec sleep 600");
    let mut holder =
        Daemon::start(sandbox.command_of("unshare".as_ref(), &[flag, "sh", "-c", &script]), sandbox.path("holder.log"));
    holder.await_output("is set up");
    holder
}

#[test]
fn a_full_disk_refuses_writes_clearly_serves_reads_and_recovers() {
    if !has_root() {
        return;
    }
    let sandbox = Sandbox::create();
    let disk = holder(
        &sandbox,
        "--mount",
        "mkdir disk; mount -t tmpfs -o size=16m none disk; head -c 8000000 /dev/zero > disk/spare",
    );
    let dir = format!("/proc/{}/root{}", disk.pid(), sandbox.path("disk").display());
    let mut server =
        sandbox.daemon("server", &["server", "--data-dir", &dir, "--listen", &format!("{}:17646", own_address())]);
    server.await_output("listening on");
    let api = fill_and_read_on(&mut server, dir.as_ref());
    sandbox.run(&["--kubeconfig", &format!("{dir}/kubeconfig"), "snapshot", "save", "snapshot"]).succeeds();

    std::fs::remove_file(format!("{dir}/spare")).unwrap();
    api.call(Method::POST, "jobs", &batch("after", 0, "true"));
    api.await_phase("after", JobPhase::Complete);
}

#[test]
fn a_cluster_works_on_ipv6_alone() {
    if !has_root() {
        return;
    }
    let sandbox = Sandbox::create();
    let network = holder(
        &sandbox,
        "--net",
        "ip() { $BUSYBOX ip $@; }; ip link set lo up; ip addr del 127.0.0.1/8 dev lo; ip addr add fd00::7/64 dev lo",
    );
    let inside = |program: &Path, words: &str| {
        let mut command = sandbox.command_of("nsenter".as_ref(), &[&format!("--net=/proc/{}/ns/net", network.pid())]);
        command.arg(program).args(words.split_whitespace()).env("NO_PROXY", "*");
        command
    };
    let start = |name: &str, program: &Path, words: &str, sign: &str| {
        let mut daemon = Daemon::start(inside(program, words), sandbox.path(&format!("{name}.log")));
        daemon.await_output(sign);
        daemon
    };
    let etcd = "--listen-client-urls http://[fd00::7]:2379 --advertise-client-urls http://[fd00::7]:2379 --listen-peer-urls http://[::1]:2380 \
                --initial-advertise-peer-urls http://[::1]:2380 --initial-cluster default=http://[::1]:2380";
    let _etcd = start("etcd", "etcd".as_ref(), etcd, "ready to serve");
    let server = |name: &str, flags: &str| {
        start(
            name,
            &binary(),
            &format!("server --data-dir {name} --etcd http://[fd00::7]:2379 {flags}"),
            "listening on",
        )
    };
    let _servers = [
        server("one", "--listen [::]:7646 --advertise [fd00::7]"),
        server("two", "--listen [::]:7647 --key-file one/cluster-key"),
    ];
    let _agent = start(
        "a",
        &binary(),
        "agent --data-dir a --server [fd00::7] --token-file one/join-token --drivers raw_exec",
        "is ready",
    );

    let script =
        "echo serving; exec $B httpd -f -p [::]:$DROVER_PORT_http -h $(mkdir www; echo hi > www/index.html; echo www)";
    let web = http_service("web", 1, "1").with_task(
        json!({"config": {"args": ["-c", script]}, "env": {"B": std::env::var("BUSYBOX").unwrap(), "JOURNAL": null}}),
    );
    let run = |words: &str, input: &str| Ran::of(&mut inside(&binary(), words), input.as_bytes()).succeeds();
    run("--kubeconfig one/kubeconfig apply -f - --wait --timeout 90s", &web.to_string());
    assert_eq!(run("--kubeconfig two/kubeconfig logs web", ""), "serving\n");
    assert!(run("--kubeconfig two/kubeconfig get nodes -o json", "").contains("fd00::7"));
}

#[test]
fn what_an_older_agent_or_server_would_not_understand_is_kept_from_it() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let newer = batch("newer", 1, "true").with_task(json!({"identity": {"serviceAccount": "s"}}));
    let set_level = |level: u32| {
        cluster.api.call(Method::PATCH, "/apis/drover.dev/v1/nodes/a/status", &json!({"status": {"specLevel": level}}))
    };
    assert!(cluster.run(&["get", "nodes"]).succeeds().contains(env!("CARGO_PKG_VERSION")));
    set_level(0);
    cluster.apply(&json!([account("s"), newer]));
    cluster.api.await_job("newer", "says why it waits", |job| {
        job.status.groups[0].message.contains("an agent of too old a release")
    });
    cluster.apply_and_wait(&batch("plain", 1, "true"));
    assert!(cluster.api.allocations("newer").is_empty());
    set_level(1);
    cluster.api.await_phase("newer", JobPhase::Complete);

    let mut older = cluster.api.items(LEASES).into_iter().find(|it| it["metadata"]["annotations"].is_object()).unwrap();
    older["metadata"] = json!({"name": "server-older"});
    cluster.api.call(Method::POST, LEASES, &older.with(json!({"spec": {"leaseDurationSeconds": 600}})));
    cluster
        .try_apply(&newer.with(json!({"metadata": {"name": "second"}})), &[])
        .fails_with("upgrade every server first");
    cluster.apply(&batch("plain", 2, "true"));
}

#[test]
fn what_a_newer_server_or_agent_writes_does_no_harm() {
    use drover_apiserver::store::{Etcd, Expect, Store as _, Write};
    let mut cluster = Cluster::start(Store::Etcd, 1);
    let url = cluster.etcd.as_ref().unwrap().url.clone();
    let write = Write {
        key: "widgets/default/w".into(),
        expect: Expect::Absent,
        value: Some("of a later kind".into()),
        fence: None,
    };
    cluster.api.block_on(async { Etcd::connect(&[url]).await.unwrap().commit(vec![write]).await.unwrap() });
    cluster.restart_server();
    cluster.run(&["snapshot", "save", "snapshot"]).succeeds();
    assert!(cluster.read("snapshot").contains("of a later kind"));

    let node = Api::new(drover_node_agent::node_access(&cluster.sandbox.path("a")).unwrap().1);
    let status = cluster.api.get("/apis/drover.dev/v1/nodes/a")["status"].take();
    let writes =
        json!([{"verb": "setStatus", "resource": "nodes", "name": "a", "body": status.with(json!({"later": 1}))}]);
    assert_eq!(node.call(Method::POST, "/drover/v1/writes?fieldValidation=Ignore", &writes)[0]["code"], 200);
}
