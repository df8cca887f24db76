//! Real members of etcd.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{Daemon, has, own_address};

const READY: &str = "ready to serve client requests";

pub struct Etcd {
    pub url: String,
    pub daemon: Daemon,
    _dir: TempDir,
}

impl Etcd {
    /// Debian's build.
    pub const USUAL: &str = "etcd";

    /// The other build that Drover is tested with.
    pub fn of_conda_forge() -> Option<PathBuf> {
        let program = PathBuf::from(std::env::var_os("CONDA_ETCD").unwrap_or_default());
        has("conda-forge's etcd, named in CONDA_ETCD", program.is_file()).then_some(program)
    }

    pub fn start() -> Self {
        Self::start_with(Self::USUAL.as_ref(), &format!("http://{}:12379", own_address()), &[])
    }

    /// A lone member on the data in this folder, which outlasts it.
    pub fn start_in(data: &Path) -> Self {
        // Of two such flags, the last holds.
        let flags = ["--data-dir", &data.to_string_lossy()];
        Self::start_with(Self::USUAL.as_ref(), &format!("http://{}:12379", own_address()), &flags)
    }

    /// A lone member.
    pub fn start_with(program: &OsStr, url: &str, flags: &[&str]) -> Self {
        let peer = format!("http://{}:12380", own_address());
        // A lone member elects itself only after this timeout.
        let quick = ["--heartbeat-interval", "20", "--election-timeout", "100"];
        let mut etcd = Self::member(program, 0, url, &[peer], &[&quick, flags].concat());
        etcd.await_ready();
        etcd
    }

    pub fn three(program: &OsStr) -> Vec<Self> {
        let addresses = [(); 3].map(|()| own_address());
        let peers = addresses.map(|address| format!("http://{address}:12380"));
        let member = |at: usize| Self::member(program, at, &format!("http://{}:12379", addresses[at]), &peers, &[]);
        let mut members: Vec<Self> = (0..3).map(member).collect();
        members.iter_mut().for_each(Self::await_ready);
        members
    }

    fn member(program: &OsStr, own: usize, url: &str, peers: &[String], flags: &[&str]) -> Self {
        let dir = TempDir::new().expect("a temporary folder");
        let all: Vec<String> = peers.iter().enumerate().map(|(at, peer)| format!("m{at}={peer}")).collect();
        let mut command = Command::new(program);
        command.arg("--data-dir").arg(dir.path().join("data")).args(["--name", &format!("m{own}")]);
        command.args(["--listen-client-urls", url, "--advertise-client-urls", url]);
        command.args(["--listen-peer-urls", &peers[own], "--initial-advertise-peer-urls", &peers[own]]);
        command.args(["--initial-cluster", &all.join(",")]).args(flags).env("NO_PROXY", "*");
        Self { url: url.into(), daemon: Daemon::start(command, dir.path().join("etcd.log")), _dir: dir }
    }

    pub fn await_ready(&mut self) {
        self.daemon.await_output(READY);
    }

    pub fn restart(&mut self) {
        self.daemon.restart();
        self.await_ready();
    }
}
