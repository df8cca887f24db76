//! A real etcd of one member.

use std::process::Command;

use tempfile::TempDir;

use crate::{Daemon, own_address};

const READY: &str = "ready to serve client requests";

pub struct Etcd {
    pub url: String,
    pub daemon: Daemon,
    _dir: TempDir,
}

impl Etcd {
    pub fn start() -> Self {
        let (dir, address) = (TempDir::new().expect("a temporary folder"), own_address());
        let (url, peer) = (format!("http://{address}:12379"), format!("http://{address}:12380"));
        let mut command = Command::new("etcd");
        command.arg("--data-dir").arg(dir.path().join("data"));
        command.args(["--listen-client-urls", &url, "--advertise-client-urls", &url]);
        command.args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer]);
        command.args(["--initial-cluster", &format!("default={peer}")]);
        // A lone member elects itself only after this timeout.
        command.args(["--heartbeat-interval", "20", "--election-timeout", "100"]);
        let mut daemon = Daemon::start(command, dir.path().join("etcd.log"));
        daemon.await_output(READY);
        Self { url, daemon, _dir: dir }
    }

    pub fn restart(&mut self) {
        self.daemon.restart();
        self.daemon.await_output(READY);
    }
}
