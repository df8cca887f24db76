//! Hosts that are network namespaces of one test. Their links and firewall rules end with them.

use std::process::Command;

use drover_e2e::{Daemon, Ran, Sandbox, binary};
use serde_json::Value;

/// It has only loopback until it is joined to another.
pub struct TestHost {
    holder: Daemon,
}

impl TestHost {
    pub fn create(sandbox: &Sandbox, name: &str) -> Self {
        let script = "ip link set lo up && echo ready && exec sleep infinity";
        let command = sandbox.command_of("unshare".as_ref(), &["--net", "sh", "-c", script]);
        let mut holder = Daemon::start(command, sandbox.path(&format!("{name}-host.log")));
        holder.await_output("ready");
        Self { holder }
    }

    /// The arguments that are added name the program.
    pub fn enter(&self, sandbox: &Sandbox) -> Command {
        sandbox.command_of("nsenter".as_ref(), &["--net", "--target", &self.holder.pid().to_string(), "--"])
    }

    pub fn shell(&self, sandbox: &Sandbox, script: &str) -> Ran {
        Ran::of(self.enter(sandbox).args(["sh", "-ec", script]), b"")
    }

    /// This host becomes 198.19.0.1, and the other 198.19.0.2.
    pub fn join(&self, sandbox: &Sandbox, other: &Self) {
        self.shell(sandbox, &format!("ip link add wire type veth peer name wire netns {}", other.holder.pid()))
            .succeeds();
        for (host, number) in [(self, 1), (other, 2)] {
            host.shell(sandbox, &format!("ip address add 198.19.0.{number}/24 dev wire; ip link set wire up"))
                .succeeds();
        }
    }
}

/// A server and the agent `a` on a test host. The sandbox must outlive it.
pub struct Node<'a> {
    pub agent: Daemon,
    _server: Daemon,
    host: &'a TestHost,
    sandbox: &'a Sandbox,
}

impl<'a> Node<'a> {
    /// The agent is run by `wrapper`, if that names a program.
    pub fn start(sandbox: &'a Sandbox, host: &'a TestHost, wrapper: &[&str], flags: &str) -> Self {
        let start = |name: &str, wrapper: &[&str], words: &str, ready: &str| {
            let mut command = host.enter(sandbox);
            command.args(wrapper).arg(binary()).args([name, "--data-dir", name]).args(words.split_whitespace());
            let mut daemon = Daemon::start(command, sandbox.path(&format!("{name}.log")));
            daemon.await_output(ready);
            daemon
        };
        let _server = start("server", &[], "--listen 127.0.0.1:17646", "listening on");
        let usual = "--name a --server https://127.0.0.1:17646 --token-file server/join-token --cpu 16 --memory 16Gi";
        Self { agent: start("agent", wrapper, &format!("{usual} {flags}"), "is ready"), _server, host, sandbox }
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.host.enter(self.sandbox);
        command.arg(binary()).args(args).env("DROVER_CONFIG", self.sandbox.path("server/kubeconfig"));
        command
    }

    pub fn run(&self, args: &[&str]) -> Ran {
        Ran::of(&mut self.command(args), b"")
    }

    pub fn apply_and_wait(&self, manifest: &Value) {
        let mut command = self.command(&["apply", "--wait", "--timeout", "90s", "-f", "-"]);
        Ran::of(&mut command, manifest.to_string().as_bytes()).succeeds();
    }

    pub fn list(&self, kind: &str) -> Vec<Value> {
        let list: Value = serde_json::from_str(&self.run(&["get", kind, "-o", "json"]).succeeds()).unwrap();
        list["items"].as_array().unwrap().clone()
    }
}
