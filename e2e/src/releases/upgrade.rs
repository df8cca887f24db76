//! Upgrades a running cluster from an earlier release, one member at a time, and requires that no task notices.

use std::collections::BTreeMap;
use std::path::Path;

use drover_schemas::{JobPhase, TaskState};
use http::Method;
use serde_json::{Value, json};

use super::Site;
use crate::docker::Image;
use crate::{Api, Bridge, Etcd, Journal, Ran, Store, binary, processes, until};

const AGENTS: [&str; 2] = ["a", "b"];
const DRIVERS: [&str; 3] = ["raw_exec", "exec", "docker"];
/// It counts, so that a line of its log that is lost or repeated shows.
const COUNTING: &str = "i=0; while :; do i=$((i+1)); echo $i; sleep 0.2; done";

#[derive(Clone, Copy, Debug)]
pub enum Order {
    ServersFirst,
    AgentsFirst,
}

fn job(name: &str, job_type: &str, group: Value) -> Value {
    let spec = json!({"type": job_type, "groups": [group]});
    json!({"apiVersion": "drover.dev/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec})
}

fn task(name: &str, driver: &str, script: &str, image: &Image) -> Value {
    let mut task = json!({"name": name, "driver": driver, "config": {"command": "sh", "args": ["-c", script]}});
    if driver == "docker" {
        task["config"]["image"] = json!(image.name);
    }
    task
}

fn name_for(driver: &str) -> String {
    driver.replace('_', "-")
}

/// A service with every default, a hook, a sidecar, a volume, and templates that read a Secret and a Service.
fn service(driver: &str, image: &Image) -> [Value; 2] {
    let name = name_for(driver);
    let [mut prepare, mut sidecar, mut main] = [("prepare", "true"), ("sidecar", COUNTING), ("main", COUNTING)]
        .map(|(name, script)| task(name, driver, script, image));
    prepare["lifecycle"] = json!({"hook": "prestart"});
    sidecar["lifecycle"] = json!({"hook": "prestart", "sidecar": true});
    main["env"] = json!({"PASSWORD": {"secretKeyRef": {"name": "db", "key": "password"}}});
    main["templates"] = json!([
        {"destination": "local/db", "data": "{{ (secret \"db\").Data.password }}"},
        {"destination": "local/peers", "data": "{{ range service \"backend\" }}{{ .Port }} {{ end }}"},
    ]);
    main["volumeMounts"] = json!([{"volume": "v", "destination": if driver == "raw_exec" { "data" } else { "/data" }}]);
    let group = json!({
        "name": "main",
        "update": {"minHealthyTime": "200ms"},
        "volumes": [{"name": "v", "source": name}],
        "tasks": [prepare, sidecar, main],
    });
    let volume = json!({"apiVersion": "drover.dev/v1", "kind": "Volume", "metadata": {"name": name}, "spec": {}});
    [volume, job(&name, "service", group)]
}

/// A service with a template and a volume, which is scaled and stopped at every step.
fn elastic(count: usize, image: &Image) -> [Value; 2] {
    let mut main = task("main", "raw_exec", COUNTING, image);
    main["templates"] = json!([{"destination": "local/db", "data": "{{ (secret \"db\").Data.password }}"}]);
    main["volumeMounts"] = json!([{"volume": "v", "destination": "data"}]);
    let group = json!({
        "name": "main",
        "count": count,
        "update": {"minHealthyTime": "200ms"},
        "volumes": [{"name": "v", "source": "elastic"}],
        "tasks": [main],
    });
    let spec = json!({"accessMode": "single-node-multi-writer"});
    let volume =
        json!({"apiVersion": "drover.dev/v1", "kind": "Volume", "metadata": {"name": "elastic"}, "spec": spec});
    [volume, job("elastic", "service", group)]
}

/// Its check passes only while the node's port leads into its network.
fn bridged(image: &Image) -> Value {
    let mut main = task("main", "docker", "exec httpd -f -p 8080 -h /", image);
    main["killSignal"] = json!("SIGKILL");
    let check = json!({"type": "http", "path": "/name", "interval": "1s", "timeout": "10s"});
    let group = json!({
        "name": "main",
        "update": {"minHealthyTime": "200ms"},
        "network": {"mode": "bridge"},
        "ports": [{"name": "http", "to": 8080}],
        "services": [{"name": "bridged", "port": "http", "checks": [check]}],
        "tasks": [main],
    });
    job("bridged", "service", group)
}

/// It has what the releases convert differently.
const NOMAD_JOB: &str = r#"job "converted" {
  group "main" {
    update { min_healthy_time = "200ms" }
    service {
      name = "converted"
      meta { team = "blue" }
    }
    task "main" {
      driver       = "docker"
      kill_signal  = "SIGTERM"
      kill_timeout = "1s"
      config {
        image          = "IMAGE"
        command        = "sleep"
        args           = ["3600"]
        network_mode   = "none"
        cpu_hard_limit = true
      }
    }
  }
}"#;

struct Rehearsal<'a> {
    site: &'a Site,
    image: &'a Image,
}

impl Rehearsal<'_> {
    fn apply(&self, program: &Path, manifest: &Value, flags: &[&str]) {
        self.site.run(program, &[&["apply", "-f", "-"], flags].concat(), &manifest.to_string()).succeeds();
    }

    fn load(&self, earlier: &Path) {
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "db"}, "stringData": {"password": "made-up"}});
        let backend = json!({
            "name": "main",
            "count": 2,
            "update": {"minHealthyTime": "200ms"},
            "ports": [{"name": "p"}],
            "services": [{"name": "backend", "port": "p", "checks": [{"type": "script", "command": "true", "interval": "1s"}]}],
            "tasks": [task("main", "raw_exec", COUNTING, self.image)],
        });
        self.apply(earlier, &json!([secret, job("backend", "service", backend)]), &["--wait"]);
        self.apply(earlier, &DRIVERS.iter().flat_map(|driver| service(driver, self.image)).collect(), &["--wait"]);
        self.apply(earlier, &bridged(self.image), &["--wait"]);
        let converted = NOMAD_JOB.replace("IMAGE", &self.image.name);
        self.site.run(earlier, &["apply", "-f", "-", "--wait"], &converted).succeeds();
        let root = self.site.sandbox.root().display();
        let script = format!("until [ -e {root}/go ]; do sleep 0.1; done; echo ran >> {root}/journal");
        let long = json!({"name": "main", "tasks": [task("main", "raw_exec", &script, self.image)]});
        self.apply(earlier, &job("long", "batch", long), &[]);
        until("the batch job runs", || self.site.api().pids("long").len() == 1);
    }

    /// The process and the restarts of each running task of the load.
    fn tasks(&self) -> BTreeMap<String, (Option<u32>, u32)> {
        let (api, mut tasks) = (self.site.api(), BTreeMap::new());
        let jobs =
            DRIVERS.map(name_for).into_iter().chain(["backend", "bridged", "converted", "long"].map(String::from));
        for allocation in jobs.flat_map(|job| api.allocations(&job)) {
            let name = allocation.metadata.name.unwrap_or_default();
            for task in allocation.status.tasks.iter().filter(|task| task.state != TaskState::Succeeded) {
                tasks.insert(format!("{name}/{}", task.name), (task.pid, task.restarts));
            }
        }
        tasks
    }

    /// New work runs on every node with every driver, and the logs of the old go on, with each line once.
    fn exercise(&self, program: &Path, step: usize) {
        let probes = DRIVERS.map(|driver| {
            let group = json!({"name": "main", "tasks": [task("main", driver, "true", self.image)]});
            job(&format!("probe-{step}-{}", name_for(driver)), "sysbatch", group)
        });
        self.apply(program, &json!(probes), &["--wait", "--timeout", "90s"]);
        self.site.api().await_allocation("bridged", "passes its check", |it| {
            it.status.checks.first().is_some_and(|check| check.passing)
        });
        for server in self.site.addresses.keys() {
            let kubeconfig = self.site.sandbox.path(server).join("kubeconfig");
            self.read_logs(program, &kubeconfig);
            self.scale_and_stop(program, &Api::from_kubeconfig(&kubeconfig), &format!("{step}-{server}"));
        }
    }

    fn read_logs(&self, program: &Path, kubeconfig: &Path) {
        for name in DRIVERS.map(name_for) {
            let lines = || {
                let mut command = self.site.sandbox.command_of(program, &["logs", &name, "--task", "main", "--stdout"]);
                let log = Ran::of(command.env("DROVER_CONFIG", kubeconfig), b"").succeeds();
                let odd = log.lines().zip(1..).find(|(line, number)| *line != format!("{number}"));
                assert_eq!(odd, None, "in the log of {name}");
                log.lines().count()
            };
            let before = lines();
            until(&format!("the log of {name} goes on"), || lines() > before);
        }
    }

    /// These are patches, which a server of the earlier release refuses if the object has a field that it does not know.
    fn scale_and_stop(&self, program: &Path, api: &Api, label: &str) {
        let has_live = |count: usize| {
            let live = || api.allocations("elastic").iter().filter(|it| !it.status.phase.is_final()).count();
            until(&format!("{count} allocations are left"), || live() == count && api.pids("elastic").len() == count);
        };
        self.apply(program, &json!(elastic(2, self.image)), &["--wait", "--timeout", "90s"]);
        has_live(2);
        api.call(Method::PATCH, "volumes/elastic", &json!({"metadata": {"labels": {"step": label}}}));
        let [_, smaller] = elastic(1, self.image);
        api.call(Method::PATCH, "jobs/elastic", &json!({"spec": smaller["spec"]}));
        has_live(1);
        api.call(Method::PATCH, "jobs/elastic", &json!({"spec": {"stop": true}}));
        has_live(0);
    }
}

/// Panics if a task is restarted or replaced, or the cluster fails at any step.
pub fn rehearse(earlier: &Path, store: Store, order: Order) {
    let (present, image, etcd) = (binary(), Image::build(None), (store == Store::Etcd).then(Etcd::start));
    let servers = if etcd.is_some() { &[Site::SERVER, "server-2"][..] } else { &[Site::SERVER] };
    // It has to outlive the agents.
    let bridge = Bridge::for_campaign();
    let (drivers, of_bridge) = (DRIVERS.join(","), bridge.flags());
    let agent_flags =
        Vec::from_iter(["--drivers", drivers.as_str()].into_iter().chain(of_bridge.iter().map(String::as_str)));
    let mut site = Site::new(servers);
    site.etcd_url = etcd.as_ref().map(|etcd| etcd.url.clone());
    let start = |site: &mut Site, name: &str, program: &Path| match servers.contains(&name) {
        true if name == Site::SERVER => site.start_server(name, program, &[]),
        true => site.start_server(name, program, &["--key-file", "server-1/cluster-key"]),
        false => site.start_agent(name, program, &agent_flags),
    };
    servers.iter().chain(&AGENTS).for_each(|name| start(&mut site, name, earlier));
    Rehearsal { site: &site, image: &image }.load(earlier);
    let tasks = Rehearsal { site: &site, image: &image }.tasks();

    let members = match order {
        Order::ServersFirst => [servers, &AGENTS].concat(),
        Order::AgentsFirst => [&AGENTS, servers].concat(),
    };
    for (step, name) in members.iter().enumerate() {
        start(&mut site, name, &present);
        // They have moved to the other server, which leads now. Started again, they can report through this one.
        if matches!(order, Order::AgentsFirst) && *name == Site::SERVER && servers.len() > 1 {
            AGENTS.iter().for_each(|agent| start(&mut site, agent, &present));
        }
        let rehearsal = Rehearsal { site: &site, image: &image };
        // Users upgrade their command line whenever they like.
        rehearsal.exercise(earlier, 2 * step);
        rehearsal.exercise(&present, 2 * step + 1);
        assert_eq!(rehearsal.tasks(), tasks, "after the upgrade of {name}");
        assert!(tasks.values().all(|(pid, _)| pid.is_some_and(processes::is_alive)), "after the upgrade of {name}");
        println!("  {name} is upgraded, and {} tasks are as they were", tasks.len());
    }

    // The same files change nothing, although defaults may have.
    let rehearsal = Rehearsal { site: &site, image: &image };
    rehearsal.load(&present);
    assert_eq!(rehearsal.tasks(), tasks, "after the jobs were applied again");
    std::fs::write(site.sandbox.path("go"), "").expect("the sandbox is writable");
    site.api().await_phase("long", JobPhase::Complete);
    assert_eq!(Journal(site.sandbox.path("journal")).lines(), ["ran"]);
    // What the earlier release has started, the present one can end.
    site.run(
        &present,
        &["delete", "job", "backend", "bridged", "converted", "elastic", "raw-exec", "exec", "docker"],
        "",
    )
    .succeeds();
    until("the tasks are gone", || !tasks.values().any(|(pid, _)| pid.is_some_and(processes::is_alive)));
}
