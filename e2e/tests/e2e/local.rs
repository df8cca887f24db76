//! `drover cluster`, as a user has it.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use drover_e2e::{Api, Daemon, Ran, Sandbox, binary, eventually, has, has_root, processes, until};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::manifests::*;

/// A user's machine. Whatever clusters it has when it is dropped are taken down.
struct Laptop(Sandbox);

impl Laptop {
    fn new() -> Self {
        Self(Sandbox::create())
    }

    /// The words are separated by spaces.
    fn run(&self, words: &str) -> Ran {
        self.0.run(&words.split(' ').collect::<Vec<_>>())
    }

    #[track_caller]
    fn ok(&self, words: &str) -> String {
        self.run(words).succeeds()
    }

    fn deploy(&self, job: &serde_json::Value) {
        let manifest = job.to_string().replace("$SANDBOX", &self.0.root().to_string_lossy());
        Ran::of(&mut self.0.command(&["apply", "-f", "-", "--wait", "--timeout", "90s"]), manifest.as_bytes())
            .succeeds();
    }

    fn api(&self) -> Api {
        std::fs::write(self.0.path("kubeconfig"), self.ok("cluster kubeconfig")).unwrap();
        Api::from_kubeconfig(&self.0.path("kubeconfig"))
    }

    /// The words of the line that starts with `name`.
    fn row(&self, command: &str, name: &str) -> Vec<String> {
        let table = self.ok(command);
        let mut rows = table.lines().map(|line| line.split_whitespace().map(String::from).collect::<Vec<_>>());
        rows.find(|row| row[0] == name).unwrap_or_else(|| panic!("{name} is not in {table}"))
    }

    #[track_caller]
    fn await_node(&self, name: &str, is_ready: bool) {
        let api = self.api();
        let look = || {
            api.try_call(http::Method::GET, &format!("/apis/drover.dev/v1/nodes/{name}"), &serde_json::Value::Null).ok()
        };
        let ready = || Some(serde_json::from_value::<drover_schemas::Node>(look()?).unwrap().status.is_ready());
        until(&format!("{name} is ready: {is_ready}"), || ready() == Some(is_ready));
    }

    #[track_caller]
    fn assert_nothing_is_left(&self) {
        let is_within = |path: &Path| path.starts_with(self.0.root());
        let is_ours = |process: &procfs::process::Process| {
            process.cwd().is_ok_and(|dir| is_within(&dir))
                || process.environ().is_ok_and(|env| env.values().any(|it| is_within(it.as_ref())))
        };
        let left = procfs::process::all_processes().unwrap().flatten().filter(is_ours).flat_map(|it| it.cmdline());
        assert_eq!(left.collect::<Vec<_>>(), [[""; 0]; 0]);
        assert!(!self.0.path("state/drover").exists());
    }
}

impl Drop for Laptop {
    fn drop(&mut self) {
        for entry in std::fs::read_dir(self.0.path("state/drover/clusters")).into_iter().flatten().flatten() {
            self.run(&format!("cluster down --name {}", entry.file_name().display()));
        }
    }
}

#[test]
fn clusters_live_side_by_side_and_leave_nothing_behind() {
    let laptop = Laptop::new();
    let file = "name: shop\nnodes:\n  - {name: big, cpu: 8, memory: 32Gi, labels: {zone: a, tier: 1.10}}\n  - {datacenter: west}\n";
    std::fs::write(laptop.0.path("shop.yaml"), file).unwrap();
    laptop.ok("cluster up");
    laptop.deploy(&service("web", 2, &format!("setsid sleep 600 & {STAY}")));
    assert!(laptop.run("cluster up -f shop.yaml").stderr.contains("big is ready"));
    assert_eq!(laptop.row("get nodes -l zone=a,tier=1.10", "big")[1..4], ["Ready", "8", "32Gi"]);
    assert_eq!(laptop.ok("get nodes -l drover.dev/datacenter=west -o name"), "node/node-1\n");
    assert_eq!(laptop.row("cluster list", "shop")[1..5], ["*", "process", "1/1", "2/2"]);
    assert!(!laptop.api().exists("jobs/web"));

    laptop.ok("cluster use default");
    assert_eq!(laptop.api().pids("web").len(), 2);
    laptop.run("cluster up --name shop").fails_with("there is a cluster shop already");
    laptop.run("cluster kill node-1 nod-2").fails_with("has no member \"nod-2\"; it has: server-1, node-1, node-2");
    assert_eq!(laptop.row("cluster status", "node-1")[1], "Running");
    laptop.ok("cluster pause node-1 server-1");
    laptop.ok("cluster up --name third --agents 0");
    laptop.ok("cluster down");
    laptop.run("get nodes").fails_with("run `drover cluster use` with one of: default, shop");
    laptop.ok("cluster down --name default");
    laptop.ok("get node big");
    laptop.ok("cluster down --name shop");
    laptop.assert_nothing_is_left();
    laptop.run("cluster down").fails_with("there is no cluster");
}

/// What both providers can do.
fn rehearse(laptop: &Laptop, pids: impl Fn(&Api) -> Vec<u32>) {
    let api = laptop.api();
    let spread = service("web", 2, &format!("echo on $DROVER_NODE; {STAY}"))
        .with_group(json!({"distinctHosts": true, "disconnect": {"lostAfter": "1h"}}));
    laptop.deploy(&spread);
    let first = pids(&api);
    assert!(laptop.ok("logs web").contains("on node-2"));

    laptop.ok("cluster kill node-1 --keep-tasks");
    laptop.ok("cluster cut node-2");
    ["node-1", "node-2"].into_iter().for_each(|name| laptop.await_node(name, false));
    assert_eq!(
        (&*laptop.row("cluster status", "node-1")[1], &*laptop.row("cluster status", "node-2")[3]),
        ("Killed", "all")
    );
    laptop.ok("cluster heal");
    ["node-1", "node-2"].into_iter().for_each(|name| laptop.await_node(name, true));
    laptop.ok("cluster restart server-1");
    laptop.ok("get nodes");
    laptop.ok("cluster pause node-1");
    laptop.await_node("node-1", false);
    laptop.ok("cluster resume node-1");
    laptop.await_node("node-1", true);
    assert_eq!(pids(&api), first);

    let session = api.node("node-2").status.session;
    laptop.ok("cluster kill node-2");
    laptop.ok("cluster restart node-2");
    assert!(api.node("node-2").status.session > session);
    api.await_allocation("web", "runs again after the boot", |it| {
        let task = &it.status.tasks[0];
        task.pid.is_some() && task.events.iter().any(|event| event.message.contains("the node restarted while it ran"))
    });
    assert_eq!(laptop.ok("cluster add --label zone=b --cpu 3"), "node-3 added\n");
    laptop.ok("cluster remove node-1");
    api.await_allocation("web", "has moved", |it| it.spec.node_name == "node-3" && it.status.healthy == Some(true));
    assert_eq!(laptop.ok("get nodes -o name"), "node/node-2\nnode/node-3\n");
    laptop.run("cluster add node-2").fails_with("has a node node-2 already");
    laptop.run("cluster remove server-1").fails_with("only nodes can be removed");
    laptop.ok("cluster down");
    laptop.assert_nothing_is_left();
}

#[test]
fn failures_are_rehearsed_with_processes() {
    let laptop = Laptop::new();
    laptop.ok("cluster up");
    if has_root() {
        run_as_another_user(&laptop);
    }
    rehearse(&laptop, |api| api.pids("web").into_iter().filter(|pid| processes::is_alive(*pid)).collect());
}

#[test]
fn no_member_is_called_ready_that_is_not() {
    let laptop = Laptop::new();
    laptop.ok("cluster up");
    laptop.ok("cluster kill server-1");
    laptop.run("cluster add").fails_with("node-3 would reach no server that works");
    assert!(laptop.run("cluster restart node-2").stderr.contains("node-2 waits for a server"));
    laptop.run("cluster remove node-1").fails_with("its Node is left");
    laptop.ok("cluster heal");
    laptop.run("cluster add").fails_with("there is a Node node-1 already");
    laptop.run("cluster cut node-2 --from node-2").fails_with("cannot be cut off from itself");

    laptop.ok("cluster kill server-1");
    std::fs::write(laptop.0.path("state/drover/clusters/default/server-1/store.redb"), "rubbish").unwrap();
    laptop.run("cluster heal").fails_with("server-1 has exited");
}

#[test]
fn down_finds_a_member_that_is_not_on_record() {
    let laptop = Laptop::new();
    laptop.ok("cluster up --agents 1");
    let path = laptop.0.path("state/drover/clusters/default/cluster.json");
    let mut record: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    assert!(record["members"][1]["process"].take().is_object());
    std::fs::write(path, record.to_string()).unwrap();
    laptop.ok("cluster down");
    laptop.assert_nothing_is_left();
}

/// It needs root.
fn run_as_another_user(laptop: &Laptop) {
    let mut job =
        service("guest", 1, r#"whoami > "$DROVER_ALLOC_DIR/me" && cat "$DROVER_ALLOC_DIR/me"; exec sleep 600"#);
    job["spec"]["groups"][0]["tasks"][0]["user"] = json!("nobody");
    laptop.deploy(&job);
    until("it has used its folder", || laptop.ok("logs guest") == "nobody\n");
    laptop.ok("delete job guest");
}

fn docker(words: &str) -> Ran {
    Ran::of(Command::new("sh").args(["-c", &format!("docker {words}")]), b"")
}

#[test]
fn failures_are_rehearsed_with_containers() {
    if !has("Docker", docker("info").code == Some(0)) {
        return;
    }
    let laptop = Laptop::new();
    laptop.ok("cluster up --provider docker");
    let record = std::fs::read(laptop.0.path("state/drover/clusters/default/cluster.json")).unwrap();
    let id = serde_json::from_slice::<serde_json::Value>(&record).unwrap()["id"].as_str().unwrap().to_owned();
    let made = || {
        ["ps -a", "network ls", "image ls"]
            .map(|list| docker(list).succeeds().lines().filter(|it| it.contains(&id)).count())
    };
    assert_eq!(made(), [3, 1, 1]);
    let addresses = ["node-1", "node-2"].map(|name| laptop.api().node(name).status.host.addresses[0].clone());
    assert!(addresses[0] != addresses[1] && addresses[0] == laptop.row("cluster status", "node-1")[2], "{addresses:?}");
    ["cut node-1", "cut node-2", "heal node-2", "heal node-1"]
        .iter()
        .for_each(|it| _ = laptop.ok(&format!("cluster {it}")));
    assert_eq!(["node-1", "node-2"].map(|name| laptop.row("cluster status", name).remove(2)), addresses);
    if has_root() {
        run_as_another_user(&laptop);
    }
    laptop.run("cluster cut node-1 --one-way").fails_with("can only be cut off from all others");
    rehearse(&laptop, |api| api.pids("web"));
    assert_eq!(made(), [0; 3]);
}

#[test]
fn three_servers_have_a_real_etcd_and_links_that_can_be_cut_one_by_one() {
    let laptop = Laptop::new();
    laptop.ok("cluster up --servers 3 --agents 1");
    laptop.deploy(&service("web", 1, STAY));
    let (api, scale) = (laptop.api(), |count: u32| laptop.run(&format!("scale web {count} --wait --timeout 60s")));
    let pids = api.pids("web");
    laptop.ok("cluster kill server-1 etcd-1");
    until("two of each are enough", || scale(2).code == Some(0));
    laptop.ok("cluster cut etcd-2 --from etcd-3 --one-way");
    eventually("the quorum is lost", || Some(laptop.run("get jobs")).filter(|ran| ran.stderr.contains("etcd at")));
    laptop.ok("cluster heal");
    laptop.ok("cluster cut node-1 --half-open");
    until("it is whole again", || scale(3).code == Some(0));
    assert_eq!(Api::new(api.access).pids("web")[..1], pids);
    laptop.ok("cluster down");
    laptop.assert_nothing_is_left();
}

#[test]
fn what_cannot_be_made_gives_one_message_and_leaves_nothing() {
    let laptop = Laptop::new();
    let without = |programs: &str, words: &str| {
        Ran::of(laptop.0.command(&words.split(' ').collect::<Vec<_>>()).env("PATH", programs), b"")
    };
    for (file, cause) in [
        ("nodes:\n  - {cpus: 2}\n", "bad.yaml:2: nodes[0].cpus: unknown field; did you mean \"cpu\"?"),
        ("nodes:\n  - {name: a}\n  - {name: a}\n", "bad.yaml:3: nodes[1].name: another node has this name"),
        ("nodes: [{memory: 512}]", "nodes[0].memory: 512 has no unit"),
        ("nodes: [{name: ../x}]", "nodes[0].name:"),
        ("servers: 0", "servers: must be from 1 to 5"),
        ("provider: podman", "provider: unknown value"),
        ("", "bad.yaml:1: expected exactly one document"),
    ] {
        std::fs::write(laptop.0.path("bad.yaml"), file).unwrap();
        assert_eq!(laptop.run("cluster up -f bad.yaml").fails_with(cause).lines().count(), 1);
    }
    assert_eq!(without("/none", "cluster up --servers 3").fails_with("etcd-server").lines().count(), 1);
    assert_eq!(
        without("/none", "cluster up --provider docker").fails_with("needs a running Docker").lines().count(),
        1
    );
    laptop.assert_nothing_is_left();

    let etcd = |script: &str| {
        std::fs::write(laptop.0.path("etcd.sh"), format!("#!/bin/sh\n{script}\n")).unwrap();
        // By another process, since a file that this one has had open for writing may still be busy.
        Ran::of(&mut laptop.0.command_of("install".as_ref(), &["etcd.sh", "etcd"]), b"").succeeds();
        laptop.0.root().to_str().unwrap()
    };
    without(etcd("echo no room; exit 1"), "cluster up --servers 3").fails_with("has exited: no room");
    laptop.assert_nothing_is_left();

    // An `up` that is interrupted tidies up, and `down` does that for one that is killed.
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        let mut command = laptop.0.command(&["cluster", "up", "--servers", "3"]);
        command.env("PATH", etcd("echo waiting; exec /bin/sleep 600"));
        let mut up = Daemon::start(command, laptop.0.path("up.log"));
        let record =
            || std::fs::read_to_string(laptop.0.path("state/drover/clusters/default/cluster.json")).unwrap_or_default();
        until("it is half way", || record().matches("startTime").count() == 4);
        up.signal(signal);
        assert!(!up.await_exit().success());
        assert_eq!(laptop.run("cluster down").code == Some(0), signal == Signal::SIGKILL);
        laptop.assert_nothing_is_left();
    }
}

#[test]
fn a_cluster_needs_no_root() {
    if !has_root() {
        return;
    }
    let laptop = Laptop::new();
    // The checkout may be closed to others.
    Ran::of(laptop.0.command_of("install".as_ref(), &[]).arg(binary()).arg("drover"), b"").succeeds();
    let run = |words: &str, input: &str| {
        let mut command = laptop.0.command_of(&laptop.0.path("drover"), &words.split(' ').collect::<Vec<_>>());
        Ran::of(command.uid(65534).gid(65534), input.as_bytes()).succeeds()
    };
    run("cluster up", "");
    let job = service("web", 2, &format!("mkdir -p closed/in; chmod 0 closed; {STAY}"));
    run("apply -f - --wait --timeout 90s", &job.to_string());
    run("cluster cut node-1 --from server-1", "");
    laptop.await_node("node-1", false);
    run("cluster down", "");
    laptop.assert_nothing_is_left();
}
