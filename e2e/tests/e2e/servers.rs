//! Starting a server, and several servers on one etcd.

use drover_e2e::{Api, Cluster, Etcd, Ran, Relay, Sandbox, Store, eventually, own_address, until};
use drover_schemas::protocol::{SERVER_LEASE_PREFIX, SILENT_NODES_ANNOTATION};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::manifests::*;

#[track_caller]
fn assert_one_line(ran: Ran, cause: &str) {
    assert_eq!(ran.fails_with(cause).lines().count(), 1);
}

#[test]
fn what_is_down_or_in_use_gives_one_clear_line() {
    let mut cluster = Cluster::start(Store::Embedded, 1);
    let (taken, free) = (cluster.url.replace("https://", ""), format!("{}:17646", own_address()));
    assert_one_line(
        cluster.run(&["server", "--data-dir", "other", "--listen", &taken]),
        &format!("cannot listen on {taken}"),
    );
    assert_one_line(
        cluster.run(&["server", "--data-dir", "server-1", "--listen", &free]),
        "already in use by another Drover server",
    );
    assert_one_line(cluster.run(&cluster.agent_args("a", &[])), "already in use by another Drover agent");
    assert_one_line(cluster.run(&cluster.agent_args("b", &["--token-file", "server-1/ca.crt"])), "not a join token");
    let etcd = format!("http://{free}");
    let without_etcd = cluster.run(&["server", "--data-dir", "other", "--listen", "127.0.0.1:0", "--etcd", &etcd]);
    assert_one_line(without_etcd, &format!("etcd at {etcd} is unavailable"));

    cluster.server.signal(Signal::SIGSTOP);
    assert_one_line(cluster.run(&["get", "jobs"]), "no answer within");
    cluster.server.kill();
    for command in [&["get", "jobs"][..], &["get", "jobs", "-w"], &["logs", "web"]] {
        assert_one_line(cluster.run(command), &format!("cannot reach the server at {}", cluster.url));
    }
    assert_one_line(Sandbox::create().run(&["get", "jobs"]), "no cluster is running here");
}

#[test]
fn a_store_that_is_damaged_missing_or_not_this_clusters_is_never_served() {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    cluster.apply(&config_map("findable-name"));
    cluster.server.kill();
    let start = |flags: &[&str]| {
        cluster.run(&[&["server", "--data-dir", "server-1", "--listen", "127.0.0.1:0"], flags].concat())
    };
    let (store, key) = (cluster.sandbox.path("server-1/store.redb"), cluster.sandbox.path("server-1/cluster-key"));
    assert_one_line(start(&["--etcd", "http://127.0.0.1:1"]), "leave out --etcd");
    std::fs::write(&key, "0".repeat(64)).unwrap();
    assert_one_line(start(&[]), "is not the key of the cluster");
    std::fs::remove_file(&key).unwrap();
    assert_one_line(start(&[]), "is missing");

    let mut bytes = std::fs::read(&store).unwrap();
    let places: Vec<usize> = (0..bytes.len()).filter(|at| bytes[*at..].starts_with(b"findable-name")).collect();
    places.into_iter().for_each(|at| bytes[at] = b'F');
    for content in [&bytes[..], &bytes[..bytes.len() / 2], b""] {
        std::fs::write(&store, content).unwrap();
        assert_one_line(start(&[]), "store.redb is damaged");
    }
    std::fs::remove_file(&store).unwrap();
    assert_one_line(start(&[]), "is empty, but server-1 belongs to a cluster");
}

#[test]
fn a_second_server_shares_the_cluster_and_takes_over() {
    let mut cluster = Cluster::start(Store::Etcd, 0);
    let (listen, etcd) = (format!("{}:17646", own_address()), cluster.etcd.as_ref().unwrap().url.clone());
    cluster.apply_and_wait(&batch("led-by-the-first", 0, "true"));
    let args = ["server", "--data-dir", "second", "--listen", &listen, "--etcd", &etcd];
    assert_one_line(cluster.run(&args), "copy cluster-key from the first server");
    let mut second = cluster.sandbox.daemon("second", &[&args[..], &["--key-file", "server-1/cluster-key"]].concat());
    second.await_output("listening on");
    let other = Api::from_kubeconfig(&cluster.sandbox.path("second/kubeconfig"));
    crate::api::increment_concurrently(&[cluster.api.clone(), other.clone(), cluster.api.clone(), other.clone()]);

    cluster.add_agent("a", &["--server", &format!("{},{listen}", cluster.url)]);
    cluster.apply_and_wait(&service("web", 1, STAY));
    let pids = other.pids("web");
    assert_eq!(other.get("jobs/web"), cluster.api.get("jobs/web"), "versions are the same on every server");
    cluster.server.kill();
    cluster.run(&["--kubeconfig", "second/kubeconfig", "scale", "web", "2", "--wait"]).succeeds();
    assert_eq!(other.pids("web")[..1], pids);
}

#[test]
fn an_agent_leaves_a_server_that_is_cut_off_from_etcd() {
    let mut cluster = Cluster::start(Store::Etcd, 0);
    cluster.apply_and_wait(&batch("led-by-the-first", 0, "true"));
    let (to_etcd, to_first) = (Relay::to(&cluster.etcd.as_ref().unwrap().url), Relay::to(&cluster.url));
    let (listen, etcd) = (format!("{}:17646", own_address()), format!("http://{}", to_etcd.address));
    let args =
        ["server", "--data-dir", "second", "--listen", &listen, "--etcd", &etcd, "--key-file", "server-1/cluster-key"];
    let mut second = cluster.sandbox.daemon("second", &args);
    second.await_output("listening on");
    // So that it settles on the second.
    to_first.silence(true);
    cluster.add_agent("a", &["--server", &format!("{},{listen}", to_first.address)]);
    cluster.apply_and_wait(&service("web", 1, STAY));
    let pids = cluster.api.pids("web");

    to_first.silence(false);
    to_etcd.silence(true);
    cluster.run(&["scale", "web", "2", "--wait"]).succeeds();
    assert_eq!(cluster.api.pids("web")[..1], pids);

    // An agent that came back to it must not be told of a past in which deleted work is alive.
    let stale = Api::from_kubeconfig(&cluster.sandbox.path("second/kubeconfig"));
    let path = "allocations?watch=true&sendInitialEvents=true&resourceVersion=0&timeoutSeconds=1";
    assert_eq!(stale.refusal(http::Method::GET, path, &serde_json::Value::Null).0, 503);
}

#[test]
fn three_servers_that_start_at_once_all_serve_logs_and_exec_and_outlive_their_leader() {
    let (sandbox, etcd) = (Sandbox::create(), Etcd::start());
    std::fs::write(sandbox.path("key"), "5e".repeat(32)).unwrap();
    let addresses = [(); 3].map(|()| format!("{}:17646", own_address()));
    let balancer = Relay::in_turn(&addresses);
    let url = format!("https://{}", balancer.address);
    let mut servers = [0, 1, 2].map(|at| {
        let (name, listen) = (format!("server{at}"), &addresses[at]);
        sandbox.daemon(
            &name,
            &[
                "server",
                "--data-dir",
                &name,
                "--listen",
                listen,
                "--advertise",
                &url,
                "--etcd",
                &etcd.url,
                "--key-file",
                "key",
            ],
        )
    });
    servers.iter_mut().for_each(|server| server.await_output("listening on"));
    let _agents = ["a", "b"].map(|name| {
        let args = [
            "agent",
            "--data-dir",
            name,
            "--name",
            name,
            "--server",
            &url,
            "--token-file",
            "server1/join-token",
            "--drivers",
            "raw_exec",
        ];
        let mut agent = sandbox.daemon(name, &args);
        agent.await_output("is ready");
        agent
    });
    let run = |args: &[&str], input: &str| {
        Ran::of(sandbox.command(&["--kubeconfig", "server2/kubeconfig"]).args(args), input.as_bytes())
    };
    let web = service("web", 2, &format!("echo from $DROVER_NODE; {STAY}"));
    run(&["apply", "-f", "-", "--wait"], &web.to_string().replace("$SANDBOX", "/")).succeeds();
    let api = Api::from_kubeconfig(&sandbox.path("server0/kubeconfig"));
    let pids = api.pids("web");
    // Each command is a new connection, and so has the next server.
    for _ in 0..3 {
        until("both have written", || run(&["logs", "web"], "").succeeds().lines().count() == 2);
    }
    for _ in 0..3 {
        let ran = run(&["exec", "web", "--", "sh", "-c", "tr a-z A-Z; exit 7"], "through any server");
        assert_eq!((ran.code, &*ran.stdout), (Some(7), "THROUGH ANY SERVER"), "{ran:?}");
    }

    let leader =
        api.get("/apis/coordination.k8s.io/v1/namespaces/drover-system/leases/controllers")["spec"]["holderIdentity"]
            .take();
    let id = leader.as_str().unwrap().split('/').next().unwrap();
    let at = (0..3)
        .find(|at| std::fs::read_to_string(sandbox.path(&format!("server{at}/server.json"))).unwrap().contains(id))
        .unwrap();
    servers[at].kill();
    let survivor =
        Api::new(drover_client::Access { servers: vec![addresses[(at + 1) % 3].parse().unwrap()], ..api.access });
    survivor.call(http::Method::PATCH, "jobs/web/scale", &json!({"spec": {"replicas": 3}}));
    survivor.await_job("web", "has grown", |job| job.status.groups[0].healthy == 3);
    assert_eq!((&survivor.pids("web")[..2], survivor.allocations("web").len()), (&pids[..], 3));
}

#[test]
fn the_lease_of_a_dead_server_is_collected_and_that_of_a_live_one_stays() {
    const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/drover-system/leases";
    let cluster = Cluster::start_with(Store::Embedded, 0, &["--gc-after", "1s"]);
    let servers = || {
        let leases = cluster.api.items(LEASES);
        let names = leases.iter().filter_map(|lease| lease["metadata"]["name"].as_str());
        Vec::from_iter(names.filter(|name| name.starts_with(SERVER_LEASE_PREFIX)).map(String::from))
    };
    let live = eventually("the server has its Lease", || servers().pop());
    let dead = json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": format!("{SERVER_LEASE_PREFIX}dead"), "annotations": {SILENT_NODES_ANNOTATION: ""}},
        "spec": {"leaseDurationSeconds": 1},
    });
    cluster.api.call(http::Method::POST, LEASES, &dead);
    until("only the live server has a Lease", || servers() == [live.as_str()]);
}
