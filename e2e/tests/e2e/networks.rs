//! Groups whose tasks share a network.

pub mod hosts;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;

pub use drover_e2e::Bridge;
use drover_e2e::docker::{Image, has_docker};
use drover_e2e::{Cluster, Daemon, Ran, Sandbox, Store, eventually, until};
use drover_schemas::AllocationPhase;
use serde_json::{Value, json};

use self::hosts::{Node, TestHost};
use crate::manifests::*;

fn shell(script: &str) -> String {
    Ran::of(Command::new("sh").args(["-c", script]), b"").stdout
}

/// For an agent on a test host.
fn host_flags(bridge: &Bridge) -> String {
    format!("--drivers exec --advertise 198.19.0.1 {}", bridge.flags().join(" "))
}

pub fn get(address: SocketAddr, path: &str) -> Option<String> {
    let (mut stream, mut answer) = (TcpStream::connect(address).ok()?, String::new());
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut answer)).ok()?;
    Some(answer.split_once("\r\n\r\n")?.1.to_owned())
}

fn isolated(name: &str, script: &str) -> Value {
    task(name, script).with(json!({"driver": "exec", "resources": {"cpu": "1"}}))
}

#[test]
fn containers_and_processes_share_one_network_which_outlasts_the_agent_and_then_leaves_nothing() {
    let Some(bridge) = Bridge::create().filter(|_| has_docker()) else { return };
    let (image, mut cluster) = (Image::build(None), Cluster::start(Store::Embedded, 0));
    bridge.add_agent(&mut cluster, &["--drivers", "raw_exec,exec,docker"]);
    let serve =
        "(hostname; grep search /etc/resolv.conf) > /alloc/index.html; exec httpd -f -p $DROVER_PORT_http -h /alloc";
    let container =
        task("web", serve).with(json!({"driver": "docker", "config": {"image": image.name}, "killSignal": "SIGKILL"}));
    let fetch = "until curl -sf localhost:80; do sleep 0.05; done";
    let process =
        isolated("process", &format!("({fetch}; hostname) > /alloc/draft; mv /alloc/draft /alloc/seen; {STAY}"));
    let network =
        json!({"mode": "bridge", "hostname": "web-${DROVER_ALLOC_INDEX}", "dns": {"searches": ["shop.test"]}});
    let services =
        json!([{"name": "web", "port": "http", "checks": [{"type": "http", "path": "/seen", "timeout": "30s"}]}]);
    let group = json!({"network": network, "ports": [{"name": "http", "to": 80}], "services": services, "update": {"minHealthyTime": "0s"}});
    // Both have port 80, which only networks of their own allow.
    cluster.apply_and_wait(&job("j", "service", 2, &[container, process, task("plain", STAY)]).with_group(group));
    let answers = |cluster: &Cluster| {
        for it in cluster.api.running("j") {
            let (address, name) = (([127, 0, 0, 1], it.spec.ports["http"]).into(), format!("web-{}", it.spec.index));
            assert_eq!(
                eventually("it answers", || get(address, "/seen")),
                format!("{name}\nsearch shop.test\n{name}\n")
            );
        }
    };
    answers(&cluster);
    assert!(
        cluster.run(&["exec", "j", "--task", "plain", "--", "curl", "-sf", "localhost"]).succeeds().contains("web-")
    );

    let before = cluster.api.running("j").remove(0);
    cluster.agent("a").kill();
    answers(&cluster);
    cluster.restart_agent("a");
    cluster.run(&["restart", &format!("alloc/{}", before.metadata.name.as_ref().unwrap())]).succeeds();
    cluster.api.await_allocation("j", "has restarted", |it| {
        it.status.tasks.iter().all(|task| task.restarts == 1 && task.pid.is_some()) && it.status.healthy == Some(true)
    });
    answers(&cluster);

    assert!(bridge.traces().contains("DNAT"));
    let anchor = format!("name=drover-network-{}", before.metadata.uid.unwrap());
    assert_ne!(image.docker(&["ps", "--quiet", "--filter", &anchor]).succeeds(), "");
    cluster.run(&["delete", "job", "j"]).succeeds();
    assert_eq!([bridge.traces(), image.docker(&["ps", "--all", "--quiet", "--filter", &anchor]).succeeds()], ["", ""]);
}

#[test]
fn a_named_network_gives_its_own_addresses_and_one_that_is_missing_or_broken_says_so() {
    let Some(bridge) = Bridge::create() else { return };
    let mut cluster = Cluster::start(Store::Embedded, 0);
    let leases = json!({"type": "host-local", "subnet": format!("{}.0/24", bridge.prefix), "dataDir": cluster.sandbox.path("leases")});
    let own = json!({"name": "own", "cniVersion": "0.4.0", "type": "bridge", "bridge": bridge.name, "isGateway": true, "ipam": leases});
    std::fs::create_dir(cluster.sandbox.path("cni")).unwrap();
    let broken = own.clone().with(json!({"name": "broken", "ipam": {"subnet": "nonsense"}}));
    for (name, text) in
        [("own.conf", own.to_string()), ("broken.conf", broken.to_string()), ("garbled.conflist", "{".into())]
    {
        std::fs::write(cluster.sandbox.path("cni").join(name), text).unwrap();
    }
    bridge.add_agent(&mut cluster, &["--drivers", "exec"]);

    let address = format!("{}.77", bridge.prefix);
    let checks = json!([{"type": "http", "addressMode": "alloc", "timeout": "30s"}]);
    let group = json!({
        "network": {"mode": "cni/own", "cni": {"args": {"IP": address}}}, "ports": [{"name": "http", "to": 8080}],
        "services": [{"name": "web", "port": "http", "addressMode": "alloc", "checks": checks}], "update": {"minHealthyTime": "0s"},
    });
    let server = isolated("main", "exec python3 -m http.server 8080");
    let server =
        server.with(json!({"templates": [{"destination": "index.html", "data": "{{ env \"DROVER_ALLOC_IP\" }}\n"}]}));
    cluster.apply_and_wait(&job("j", "service", 1, &[server]).with_group(group));
    let endpoint = cluster.api.running("j").remove(0).status.services.remove(0).endpoint;
    assert_eq!(
        (get(endpoint.parse().unwrap(), "/"), endpoint),
        (Some(format!("{address}\n")), format!("{address}:8080"))
    );

    let pids = cluster.api.pids("j");
    cluster.agent("a").kill();
    cluster.restart_agent("a");

    let within = |name: &str, mode: &str| {
        job(name, "batch", 1, &[isolated("main", "tail -n +3 /proc/net/dev | cut -d: -f1 | grep -c -e eth -e lo")])
            .with_group(once().with(json!({"network": {"mode": mode}})))
    };
    cluster.apply_and_wait(&within("closed", "none"));
    assert_eq!(cluster.run(&["logs", "closed"]).succeeds(), "1\n");
    cluster.apply(&within("broken", "cni/broken"));
    let failed = cluster.api.await_allocation("broken", "fails", |it| it.status.phase == AllocationPhase::Failed);
    assert!(
        failed.status.message.contains("cannot set up its network: the CNI plugin \"bridge\""),
        "{}",
        failed.status.message
    );
    cluster.apply(&within("garbled", "cni/garbled"));
    until("it says why it is not placed", || cluster.run(&["why", "garbled"]).stdout.contains("garbled.conflist: EOF"));
    assert_eq!(cluster.api.pids("j"), pids, "a new agent finds the same address");
    cluster.run(&["delete", "job", "j", "broken"]).succeeds();
    assert_eq!(bridge.traces(), "");
}

#[test]
fn when_docker_loses_a_network_a_lone_container_gets_a_new_one_and_a_split_group_is_replaced() {
    let Some(bridge) = Bridge::create().filter(|_| has_docker()) else { return };
    let (image, mut cluster) = (Image::build(None), Cluster::start(Store::Embedded, 0));
    bridge.add_agent(&mut cluster, &["--drivers", "exec,docker"]);
    let serve = "echo up > /alloc/index.html; exec httpd -f -p 80 -h /alloc";
    let container =
        task("web", serve).with(json!({"driver": "docker", "config": {"image": image.name}, "killSignal": "SIGKILL"}));
    let group = json!({"network": {"mode": "bridge"}, "ports": [{"name": "http", "to": 80}], "update": {"minHealthyTime": "0s"}});
    for (name, tasks) in [("lone", vec![container.clone()]), ("split", vec![container, isolated("process", STAY)])] {
        cluster.apply_and_wait(&job(name, "service", 1, &tasks).with_group(group.clone()));
        let before = cluster.api.running(name).remove(0);
        let uid = before.metadata.uid.as_ref().unwrap();
        image.docker(&["kill", &format!("drover-network-{uid}"), &format!("drover-web-{uid}-1")]).succeeds();
        if name == "lone" {
            cluster.api.await_allocation(name, "runs again", |it| {
                it.status.tasks[0].restarts == 1 && it.status.tasks[0].pid.is_some()
            });
            assert_eq!(
                eventually("it answers", || get(([127, 0, 0, 1], before.spec.ports["http"]).into(), "/")),
                "up\n"
            );
        } else {
            cluster.api.await_allocation(name, "fails", |it| {
                it.status.phase == AllocationPhase::Failed && it.status.reason == "NetworkLost"
            });
        }
        cluster.run(&["delete", "job", name]).succeeds();
        assert_eq!(bridge.traces(), "");
    }
}

/// It serves on port 8000, which is published as 8080, and on port 8001, which is not.
fn bridged_server() -> Value {
    let serve = "echo up > index.html; python3 -m http.server 8001 & exec python3 -m http.server 8000";
    let checks = ["http", "8001"].map(|port| json!({"type": "tcp", "port": port, "addressMode": "alloc"}));
    let group = json!({
        "network": {"mode": "bridge"}, "ports": [{"name": "http", "static": 8080, "to": 8000}],
        "services": [{"name": "web", "port": "http", "checks": checks}], "update": {"minHealthyTime": "0s"},
    });
    job("j", "service", 1, &[isolated("main", serve)]).with_group(group)
}

#[test]
fn a_published_port_and_no_other_answers_a_second_host_where_either_backend_drops_what_is_forwarded() {
    let Some(bridge) = Bridge::create() else { return };
    let sandbox = Sandbox::create();
    let [host, second] = ["node", "second"].map(|name| TestHost::create(&sandbox, name));
    host.join(&sandbox, &second);
    second.shell(&sandbox, "ip route add default via 198.19.0.1").succeeds();
    let with_both = |script: &str| {
        host.shell(&sandbox, &format!("for it in iptables-nft iptables-legacy; do {script}; done")).succeeds()
    };
    with_both("$it -P FORWARD DROP");
    let mut node = Node::start(&sandbox, &host, &[], &host_flags(&bridge));
    node.apply_and_wait(&bridged_server());
    let fetch =
        |address: &str, seconds: u32| second.shell(&sandbox, &format!("curl -s --noproxy '*' -m {seconds} {address}"));
    assert_eq!(fetch("198.19.0.1:8080", 30).succeeds(), "up\n");

    let (refused, timed_out) = (Some(7), Some(28));
    let inner = node.run(&["exec", "j", "--", "printenv", "DROVER_ALLOC_IP"]).succeeds();
    assert_eq!([8000, 8001].map(|port| fetch(&format!("{}:{port}", inner.trim()), 1).code), [timed_out; 2]);
    assert_eq!(node.run(&["exec", "j", "--", "curl", "-m", "30", "198.19.0.2:1"]).code, refused, "it reaches out");
    node.run(&["exec", "j", "--", "python3", "-c", "import socket; socket.socket().bind(('', 80))"]).succeeds();

    // An earlier release has left its allocations without the rules.
    node.agent.kill();
    with_both("$it -S FORWARD | grep 'comment.*drover-' | sed s/^-A/-D/ | xargs -L 1 $it");
    assert_eq!(fetch("198.19.0.1:8080", 1).code, timed_out);
    node.agent.restart();
    until("it answers again", || fetch("198.19.0.1:8080", 1).stdout == "up\n");

    node.run(&["delete", "job", "j"]).succeeds();
    let left = with_both("$it-save");
    assert!(!left.contains(&format!("{}.", bridge.prefix)), "{left}");
}

/// Answers each query with 192.0.2.7, over UDP and TCP.
const UPSTREAM: &str = r#"
import socketserver, threading
def reply(query):
    question = query[12:query.index(0, 12) + 5]
    return query[:2] + bytes.fromhex("8180 0001 0001 0000 0000") + question + bytes.fromhex("c00c 0001 0001 00000000 0004 c0000207")
def datagram(request, client, _):
    request[1].sendto(reply(request[0]), client)
def stream(connection, *_):
    file = connection.makefile("rb")
    answer = reply(file.read(int.from_bytes(file.read(2), "big")))
    connection.sendall(len(answer).to_bytes(2, "big") + answer)
servers = socketserver.UDPServer(("127.0.0.3", 53), datagram), socketserver.TCPServer(("127.0.0.3", 53), stream)
threading.Thread(target=servers[0].serve_forever).start()
print("ready", flush=True)
servers[1].serve_forever()
"#;

#[test]
fn the_agent_is_a_tasks_only_name_server_and_forwards_for_no_other_machine() {
    let Some(bridge) = Bridge::create() else { return };
    let sandbox = Sandbox::create();
    let [host, second] = ["node", "second"].map(|name| TestHost::create(&sandbox, name));
    host.join(&sandbox, &second);
    let mut upstream = host.enter(&sandbox);
    upstream.args(["python3", "-c", UPSTREAM]);
    let mut upstream = Daemon::start(upstream, sandbox.path("upstream.log"));
    upstream.await_output("ready");
    // The host names the agent itself, a server that is down, and one that works.
    let servers = ["198.19.0.1", "127.0.0.2", "127.0.0.3"].map(|address| format!("nameserver {address}\n"));
    std::fs::write(sandbox.path("resolv.conf"), servers.concat()).unwrap();
    let wrapper = ["unshare", "--mount", "sh", "-ec", "mount --bind resolv.conf /etc/resolv.conf; exec \"$@\"", "sh"];
    let node = Node::start(&sandbox, &host, &wrapper, &format!("{} --dns 198.19.0.1", host_flags(&bridge)));
    node.apply_and_wait(&bridged_server());

    let inside = |script: &str| node.run(&["exec", "j", "--", "sh", "-c", script]).stdout;
    assert_eq!(inside("cat /etc/resolv.conf"), servers[0]);
    for name in ["web.service.drover", "web.service.consul", "web.service.dc1.consul"] {
        until(&format!("{name} is found"), || inside(&format!("dig +short {name}")) == "198.19.0.1\n");
    }
    for words in ["shop.test", "+tcp shop.test", "elsewhere.service.consul"] {
        assert_eq!(inside(&format!("dig +short +time=30 {words}")), "192.0.2.7\n", "{words}");
    }

    let outside = |words: &str| second.shell(&sandbox, &format!("dig +time=30 @198.19.0.1 {words}")).succeeds();
    assert!(["shop.test", "+tcp shop.test"].iter().all(|words| outside(words).contains("status: REFUSED")));
    for (words, status) in [("none.service.drover", "NXDOMAIN"), ("web.service.drover AAAA", "NOERROR")] {
        let said = outside(words);
        assert!(said.contains(&format!("status: {status}")) && said.contains("SOA\tns.drover."), "{said}");
    }
    upstream.kill();
    assert!(inside("dig +time=30 shop.test").contains("status: SERVFAIL"));
    node.run(&["delete", "job", "j"]).succeeds();
}

#[test]
fn a_container_is_not_given_a_name_server_whose_address_is_not_up() {
    let Some(bridge) = Bridge::create() else { return };
    let absent = format!("{}.1", bridge.prefix);
    let Some(bench) = crate::drivers::Bench::of("docker", &["--dns", &absent]) else { return };
    bench.cluster.apply_and_wait(&bench.job(batch("j", 1, "cat /etc/resolv.conf; echo end")));
    let said = bench.cluster.run(&["logs", "j"]).succeeds();
    assert!(said.ends_with("end\n") && !said.contains(&absent), "{said}");
}

#[test]
fn addresses_and_rules_go_when_a_record_is_damaged_or_lost_and_a_neighbours_stay() {
    let Some(bridge) = Bridge::create() else { return };
    let mut cluster = Cluster::start(Store::Embedded, 0);
    bridge.add_agent(&mut cluster, &["--drivers", "raw_exec"]);
    cluster.add_agent("b", &["--bridge-name", &bridge.name, "--bridge-subnet", &format!("{}.0/24", bridge.prefix)]);
    let start = |name: &str, node: &str| {
        let group = json!({"network": {"mode": "bridge"}, "ports": [{"name": "p"}]});
        cluster.apply_and_wait(&on_node(service(name, 1, STAY).with_group(group), node));
        let metadata = cluster.api.running(name).remove(0).metadata;
        (
            format!("allocations/{}", metadata.name.unwrap()),
            cluster.sandbox.path(node).join("runs").join(metadata.uid.unwrap()),
        )
    };
    start("neighbour", "b");
    // The lines of the links also say how they are, which changes.
    let traces = || Vec::from_iter(bridge.traces().lines().filter(|it| it.contains(&bridge.prefix)).map(String::from));
    let (neighbours, (_, damaged), (allocation, lost)) = (traces(), start("damaged", "a"), start("lost", "a"));
    std::fs::write(damaged.join("network.json"), "{").unwrap();
    cluster.run(&["delete", "job", "damaged"]).succeeds();

    cluster.agent("a").kill();
    cluster.run(&["delete", "job", "lost", "--no-wait"]).succeeds();
    until("the server has forgotten it", || {
        let _ = cluster.api.try_call(http::Method::PATCH, &allocation, &json!({"metadata": {"finalizers": null}}));
        let _ = cluster.api.try_call(http::Method::DELETE, &allocation, &Value::Null);
        !cluster.api.exists(&allocation)
    });
    shell(&format!("find {} -maxdepth 1 -name netns -exec umount -l {{}} +", lost.display()));
    [lost, cluster.sandbox.path("a/state")].iter().for_each(|folder| std::fs::remove_dir_all(folder).unwrap());
    cluster.restart_agent("a");
    until("only the neighbour's are left", || traces() == neighbours);
    cluster.run(&["delete", "job", "neighbour"]).succeeds();
    assert_eq!(bridge.traces(), "");
}
