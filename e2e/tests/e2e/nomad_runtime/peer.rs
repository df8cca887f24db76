//! A real Nomad with a Consul, on a test host that has only loopback.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use drover_e2e::{Daemon, Ran, Sandbox, has, processes, until};
use serde_json::Value;

use super::folder;
use crate::networks::hosts::TestHost;

pub const NOMAD: &str = "127.0.0.1:4646/v1";
pub const CONSUL: &str = "127.0.0.1:8500/v1";

/// All that the two start, and their mounts, end with the namespaces.
const SCRIPT: &str = r#"
"$CONSUL" agent -dev -node a -bind 127.0.0.1 -log-level warn -hcl 'disable_update_check = true' &
until curl -sf 127.0.0.1:8500/v1/status/leader | grep -q 8300; do sleep 0.1; done
exec "$NOMAD" agent -config "$0" -data-dir "$PWD/nomad"
"#;

pub struct Peer<'a> {
    daemon: Daemon,
    /// The cgroups that it makes for itself.
    cgroups: Vec<PathBuf>,
    /// Their names are fixed, so the tests of one machine take turns.
    _turn: File,
    host: TestHost,
    sandbox: &'a Sandbox,
}

/// Without the caller's variables, which could name a proxy or another cluster.
fn enter(host: &TestHost, sandbox: &Sandbox) -> Command {
    let kept = ["PATH", "NOMAD", "CONSUL"].map(|name| (name, std::env::var(name).unwrap_or_default()));
    let mut command = host.enter(sandbox);
    command.env_clear().envs(kept).env("CHECKPOINT_DISABLE", "1").env("HOME", sandbox.root());
    command
}

impl<'a> Peer<'a> {
    pub fn is_installed() -> bool {
        ["NOMAD", "CONSUL"].iter().all(|name| has(name, std::env::var(name).is_ok_and(|it| Path::new(&it).is_file())))
    }

    pub fn start(sandbox: &'a Sandbox) -> Self {
        let turn = File::open(std::env::var("NOMAD").unwrap()).unwrap();
        turn.lock().unwrap();
        let root = Path::new("/sys/fs/cgroup");
        let of_v1 = root.read_dir().into_iter().flatten().flatten().map(|it| it.path().join("nomad"));
        let cgroups = of_v1.chain([root.join("nomad.slice")]).filter(|it| !it.exists()).collect();
        let (host, config) = (TestHost::create(sandbox, "nomad"), sandbox.path("nomad.hcl"));
        std::fs::copy(folder().join("nomad-agent.conf"), &config).unwrap();
        let mut command = enter(&host, sandbox);
        command.args(["unshare", "--mount", "--pid", "--kill-child", "--mount-proc", "sh", "-ec", SCRIPT]).arg(config);
        Self { daemon: Daemon::start(command, sandbox.path("nomad.log")), cgroups, _turn: turn, host, sandbox }
    }

    fn curl(&self, args: &[&str], input: &str) -> Ran {
        Ran::of(enter(&self.host, self.sandbox).args(["curl", "-sf"]).args(args), input.as_bytes())
    }

    /// Null unless it succeeds.
    pub fn get(&self, url: &str) -> Value {
        serde_json::from_str(&self.curl(&[url], "").stdout).unwrap_or_default()
    }

    /// Waits until the agent has come far enough to take it.
    pub fn put(&self, url: &str, body: &str) {
        until(&format!("{url} is stored"), || {
            self.curl(&["-X", "PUT", "--data-binary", "@-", url], body).code == Some(0)
        });
    }

    pub fn run(&self, file: &str, variables: &[&str]) {
        let mut command = enter(&self.host, self.sandbox);
        command.arg(std::env::var("NOMAD").unwrap()).args(["job", "run", "-detach"]).current_dir(folder());
        Ran::of(command.args(variables.iter().flat_map(|it| ["-var", it])).arg(file), b"").succeeds();
    }

    pub fn allocations(&self, job: &str) -> Vec<Value> {
        self.get(&format!("{NOMAD}/job/{job}/allocations")).as_array().cloned().unwrap_or_default()
    }
}

fn remove_cgroup(dir: &Path) {
    let children = dir.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    children.filter(|path| path.is_dir()).for_each(|child| remove_cgroup(&child));
    let _ = std::fs::remove_dir(dir);
}

impl Drop for Peer<'_> {
    fn drop(&mut self) {
        let all = if self.daemon.is_running() { processes::family(self.daemon.pid()) } else { Vec::new() };
        self.daemon.kill();
        until("Nomad is gone, with its cgroups", || {
            self.cgroups.iter().for_each(|dir| remove_cgroup(dir));
            !all.iter().any(|pid| processes::is_alive(*pid)) && !self.cgroups.iter().any(|dir| dir.exists())
        });
    }
}
