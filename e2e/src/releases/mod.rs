//! What Drover promises those who run an earlier release: its data opens whole, and an upgrade restarts no task.

pub mod stored;
pub mod upgrade;

use std::collections::BTreeMap;
use std::path::Path;

use crate::{Api, Daemon, Ran, Sandbox, own_address};

/// A cluster whose members are started one by one, each with a binary of its own.
// The fields are dropped in this order.
pub struct Site {
    members: BTreeMap<String, Daemon>,
    /// Where each server listens.
    addresses: BTreeMap<String, String>,
    etcd_url: Option<String>,
    pub sandbox: Sandbox,
}

impl Site {
    /// The server whose folder has the credentials.
    pub const SERVER: &str = "server-1";

    fn new(servers: &[&str]) -> Self {
        let addresses = servers.iter().map(|name| (name.to_string(), format!("{}:17646", own_address()))).collect();
        Self { members: BTreeMap::new(), addresses, etcd_url: None, sandbox: Sandbox::create() }
    }

    /// Ends a member as a service manager would.
    fn stop(&mut self, name: &str) {
        if let Some(mut member) = self.members.remove(name) {
            member.signal(nix::sys::signal::Signal::SIGTERM);
            member.await_exit();
        }
    }

    fn start(&mut self, name: &str, program: &Path, args: &[&str], ready: &str) {
        self.stop(name);
        let log = self.sandbox.path(&format!("{name}.log"));
        let _ = std::fs::remove_file(&log);
        let mut member = Daemon::start(self.sandbox.command_of(program, args), log);
        member.await_output(ready);
        self.members.insert(name.into(), member);
    }

    /// Starts a server, in place of the one that has this name.
    fn start_server(&mut self, name: &str, program: &Path, flags: &[&str]) {
        let (listen, etcd) = (self.addresses[name].clone(), self.etcd_url.clone());
        let store: Vec<&str> = etcd.iter().flat_map(|url| ["--etcd", url]).collect();
        let args = [&["server", "--data-dir", name, "--listen", &listen], &store[..], flags].concat();
        self.start(name, program, &args, "listening on");
    }

    /// Starts an agent, in place of the one that has this name.
    fn start_agent(&mut self, name: &str, program: &Path, flags: &[&str]) {
        let servers = Vec::from_iter(self.addresses.values().map(|address| format!("https://{address}"))).join(",");
        let own = ["agent", "--data-dir", name, "--name", name, "--server", &servers];
        let usual = ["--token-file", "server-1/join-token", "--cpu", "4", "--memory", "8Gi"];
        self.start(name, program, &[&own[..], &usual, flags].concat(), "is ready");
    }

    pub fn api(&self) -> Api {
        Api::from_kubeconfig(&self.sandbox.path(Self::SERVER).join("kubeconfig"))
    }

    pub fn run(&self, program: &Path, args: &[&str], input: &str) -> Ran {
        let mut command = self.sandbox.command_of(program, args);
        Ran::of(command.env("DROVER_CONFIG", self.sandbox.path(Self::SERVER).join("kubeconfig")), input.as_bytes())
    }
}
