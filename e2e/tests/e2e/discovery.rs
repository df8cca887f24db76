//! Services, their checks and tags, and DNS.

use std::process::Command;
use std::time::{Duration, Instant};

use drover_e2e::{Cluster, Ran, Store, eventually, own_address, until};
use drover_schemas::{Service, ServiceSpec};
use http::Method;
use serde_json::{Value, json};

use crate::drivers::Bench;
use crate::manifests::*;

fn listed(cluster: &Cluster, name: &str) -> ServiceSpec {
    let found = cluster.api.try_call(Method::GET, &format!("services/{name}"), &Value::Null);
    found.map(|it| serde_json::from_value::<Service>(it).unwrap().spec).unwrap_or_default()
}

/// Each of its instances is unhealthy while the file `sick-INDEX` exists.
fn offering(name: &str, count: u32, script: &str, fields: Value) -> Value {
    let check = json!({"type": "script", "command": "sh", "args": ["-c", "test ! -e $SANDBOX/sick-$DROVER_ALLOC_INDEX"], "interval": "100ms", "timeout": "30s"});
    let offer = json!({"name": name, "port": "p", "checks": [check]}).with(fields);
    service(name, count, script).with_group(json!({"ports": [{"name": "p"}], "services": [offer]}))
}

fn dig(server: &str, words: &str) -> Vec<String> {
    let mut command = Command::new("dig");
    command.args([&format!("@{server}"), "-p", "18600", "+short", "+tries=1", "+time=10"]).args(words.split(' '));
    let mut lines: Vec<String> = Ran::of(&mut command, b"").stdout.lines().map(String::from).collect();
    lines.sort();
    lines
}

#[test]
fn dig_finds_the_healthy_instances_also_while_the_server_is_away() {
    let (mut cluster, dns) = (Cluster::start(Store::Embedded, 0), own_address().to_string());
    let (address, upstream) = (format!("{dns}:18600"), format!("{dns}:18601"));
    cluster.add_agent(
        "a",
        &[
            "--dns",
            &address,
            "--dns-upstream",
            &upstream,
            "--host-network",
            "six=::1",
            "--host-network",
            "local=127.0.0.0/8",
        ],
    );
    cluster.add_agent("b", &["--advertise", "127.0.0.2"]);
    let in_network = |name: &str| {
        offering(name, 1, STAY, json!({})).with_group(json!({"ports": [{"name": "p", "hostNetwork": name}]}))
    };
    cluster.apply_and_wait(&json!([
        offering("web", 2, STAY, json!({"tags": ["blue"]})),
        in_network("six"),
        in_network("local")
    ]));
    until("both are found", || dig(&dns, "web.service.drover") == ["127.0.0.1", "127.0.0.2"]);
    until("the others are", || {
        [dig(&dns, "six.service.drover AAAA"), dig(&dns, "local.service.drover")] == [["::1"], ["127.0.0.1"]]
    });
    let ports: Vec<u16> = cluster.api.running("web").iter().map(|it| it.spec.ports["p"]).collect();
    let located = dig(&dns, "+tcp blue.web.service.default.drover SRV");
    assert!(
        ports.iter().all(|port| located.iter().any(|line| line.starts_with(&format!("1 1 {port} 7f00000")))),
        "{located:?}"
    );

    cluster.open_gate("sick-1");
    until("it is marked unhealthy", || listed(&cluster, "web").instances().any(|it| !it.is_healthy));
    let marked = Instant::now();
    // Only a query that was sent late can fail this, so a slow machine's start of dig does not.
    let left = eventually("it is no longer found", || {
        let (is_late, found) = (marked.elapsed() > Duration::from_secs(1), dig(&dns, "web.service.drover"));
        assert!(found.len() == 1 || !is_late, "{found:?}");
        Some(found).filter(|found| found.len() == 1)
    });

    until("the view is saved", || cluster.read("a/services.json").contains("unhealthy"));
    cluster.server.kill();
    assert_eq!(dig(&dns, "web.service.drover"), left);
    cluster.agent("a").restart();
    until("a new agent answers the same", || dig(&dns, "web.service.drover") == left);
}

#[test]
fn an_instance_joins_once_it_passes_and_leaves_before_it_is_signalled() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let look =
        format!("{} --kubeconfig $SANDBOX/server-1/kubeconfig get svc web -o json", drover_e2e::binary().display());
    let script =
        format!("trap '{look} | grep -c :$DROVER_PORT_p >> $JOURNAL; exit' TERM; while :; do sleep 0.02; done");
    let version = |number: u32| {
        offering("web", 1, &script, json!({"tags": ["live"], "canaryTags": ["trial"]}))
            .with_group(json!({"update": {"canary": 1}}))
            .with_task(json!({"env": {"V": number}, "killTimeout": "1m"}))
    };
    let picture = || {
        listed(&cluster, "web")
            .instances()
            .map(|it| format!("{}:{}", it.set.tags[0], it.is_healthy))
            .collect::<Vec<_>>()
            .join(" ")
    };
    cluster.open_gate("sick-0");
    cluster.apply(&version(1));
    until("it is listed as unhealthy", || picture() == "live:false");
    std::fs::remove_file(cluster.sandbox.path("sick-0")).unwrap();
    cluster.apply_and_wait(&version(1));

    // The controllers know nothing of a restart in place.
    cluster
        .run(&["restart", &format!("alloc/{}", cluster.api.running("web")[0].metadata.name.as_ref().unwrap())])
        .succeeds();
    cluster.journal.await_lines(1);
    cluster.apply(&version(2));
    until("the canary has its own tags", || picture() == "live:true trial:true");
    assert!(cluster.run(&["get", "services"]).succeeds().contains("2/2"));
    cluster.run(&["rollout", "status", "web"]).succeeds();
    cluster.run(&["rollout", "promote", "web", "--wait"]).succeeds();
    until("it has the usual ones", || picture() == "live:true");
    cluster.run(&["delete", "job", "web"]).succeeds();
    assert_eq!(cluster.journal.lines(), ["0", "0", "0"]);
    until("the Service has gone with it", || !cluster.api.exists("services/web"));
}

#[test]
fn a_grpc_check_asks_for_the_health_of_a_service() {
    let Some(python) = crate::csi::python() else { return };
    let server = r#"
import grpc, os, concurrent.futures as f
check = lambda request, _: b"\x08\x01" if request == b"\n\x04shop" else b"\x08\x02"
handler = grpc.method_handlers_generic_handler("grpc.health.v1.Health", {"Check": grpc.unary_unary_rpc_method_handler(check)})
server = grpc.server(f.ThreadPoolExecutor(1), [handler])
server.add_insecure_port(os.environ["DROVER_ADDR_p"])
server.start()
server.wait_for_termination()
"#;
    let offer = |name: &str| json!({"name": name, "port": "p", "checks": [{"type": "grpc", "grpcService": name, "interval": "200ms"}]});
    let cluster = Cluster::start(Store::Embedded, 1);
    cluster.apply(
        &service("j", 1, "")
            .with_group(json!({"ports": [{"name": "p"}], "services": [offer("shop"), offer("till")]}))
            .with_task(json!({"config": {"command": python, "args": ["-c", server]}})),
    );
    let health = |name: &str| listed(&cluster, name).instances().map(|it| it.is_healthy).collect::<Vec<_>>();
    until("each service has its own health", || [health("shop"), health("till")] == [[true], [false]]);
}

#[test]
fn a_container_has_its_agent_as_its_only_name_server() {
    let dns = own_address().to_string();
    let Some(bench) = Bench::of("docker", &["--dns", &dns, "--dns-upstream", &format!("{dns}:18601")]) else { return };
    let first = format!("set -e; test \"$(grep ^nameserver /etc/resolv.conf)\" = 'nameserver {dns}'");
    let script = format!("{first}; while :; do nslookup -type=a web.service.drover {dns} || true; sleep 0.1; done");
    let job = bench.job(service("web", 1, &script)).with_task(json!({"config": {"networkMode": "host"}}));
    bench.cluster.apply_and_wait(&job.with_group(json!({"services": [{"name": "web"}]})));
    bench.await_log("web", "web.service.drover\nAddress: 127.0.0.1");
}

#[test]
fn a_check_follows_a_redirect_but_not_to_a_port_of_the_node_that_is_anothers() {
    let stranger = std::net::TcpListener::bind((own_address(), 0)).unwrap();
    stranger.set_nonblocking(true).unwrap();
    let away = format!("/307/http://{}/200", stranger.local_addr().unwrap());
    let offers = [("moved", "/301/200"), ("broken", "/302/500"), ("away", away.as_str())].map(|(name, path)| {
        json!({"name": name, "port": "http", "checks": [{"type": "http", "path": path, "interval": "200ms", "timeout": "30s"}]})
    });
    let (cluster, server) =
        (Cluster::start(Store::Embedded, 1), drover_e2e::repository().join("e2e/jobs/compared/server.py"));
    let script = format!("NOMAD_PORT_http=$DROVER_PORT_http exec python3 {}", server.display());
    cluster.apply(&service("j", 1, &script).with_group(json!({"ports": [{"name": "http"}], "services": offers})));
    cluster.api.await_allocation("j", "has each verdict", |it| {
        let says = |text: &str| it.status.checks.iter().any(|check| check.message.contains(text));
        says("/500: 500") && says("of the node is not one of its allocation's")
    });
    until("the one that has moved passes", || listed(&cluster, "moved").instances().any(|it| it.is_healthy));
    assert!(stranger.accept().is_err(), "the agent has connected to it");
}
