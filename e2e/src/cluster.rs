//! A server and its agents, as separate processes of the real binary.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::{Api, Daemon, Etcd, Journal, binary, own_address, processes, until};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Store {
    Embedded,
    Etcd,
}

/// A folder in which `drover` runs apart from the user's own clusters. Dropping it ends the tasks below it, so it must
/// outlive the daemons that would start them again.
pub struct Sandbox(TempDir);

/// What a command did.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command, input: &[u8]) -> Self {
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().expect("it starts");
        // A command that does not read its input closes the pipe.
        let _ = child.stdin.take().expect("a pipe").write_all(input);
        let output = child.wait_with_output().expect("it ends");
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { code: output.status.code(), stdout, stderr }
    }

    /// Its standard output.
    #[track_caller]
    pub fn succeeds(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout
    }

    /// Its standard error.
    #[track_caller]
    pub fn fails_with(self, text: &str) -> String {
        assert!(self.code == Some(1) && self.stderr.contains(text), "expected a failure with {text:?}: {self:#?}");
        self.stderr
    }
}

impl Sandbox {
    pub fn create() -> Self {
        use std::os::unix::fs::PermissionsExt;
        // Open to others, for tasks and agents that run as another user.
        let dir = tempfile::Builder::new().prefix("drover-test-").tempdir().expect("a temporary folder");
        std::fs::set_permissions(dir.path(), std::fs::Permissions::from_mode(0o1777)).expect("the folder is ours");
        Self(dir)
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    pub fn command(&self, args: &[&str]) -> Command {
        self.command_of(&binary(), args)
    }

    pub fn command_of(&self, program: &Path, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command
            .args(args)
            .current_dir(self.root())
            .env("XDG_STATE_HOME", self.path("state"))
            .env_remove("DROVER_CONFIG");
        command.env("DROVER_LOG", "debug");
        command
    }

    pub fn run(&self, args: &[&str]) -> Ran {
        Ran::of(&mut self.command(args), b"")
    }

    pub fn daemon(&self, name: &str, args: &[&str]) -> Daemon {
        Daemon::start(self.command(args), self.path(&format!("{name}.log")))
    }

    pub fn task_processes(&self) -> Vec<u32> {
        processes::of_tasks_in(self.root())
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // Supervisors are left to end by themselves, which removes their tasks' cgroups.
        let all = || [self.task_processes(), processes::launched_in(self.root())].concat();
        let parents = all().into_iter().filter_map(processes::parent);
        let supervisors: Vec<u32> = parents.filter(|pid| processes::is_supervisor(*pid)).collect();
        until("the tasks are gone", || {
            let tasks = all();
            tasks.iter().for_each(|pid| processes::send(*pid, Signal::SIGKILL));
            tasks.is_empty() && !supervisors.iter().any(|pid| processes::is_alive(*pid))
        });
    }
}

// The fields are dropped in this order.
pub struct Cluster {
    pub agents: BTreeMap<String, Daemon>,
    pub server: Daemon,
    pub etcd: Option<Etcd>,
    pub api: Api,
    pub url: String,
    /// Tasks find its path in `$JOURNAL`.
    pub journal: Journal,
    pub sandbox: Sandbox,
}

impl Cluster {
    const LISTENING: &str = "listening on";

    /// With the agents `a`, `b` and so on.
    pub fn start(store: Store, agents: usize) -> Self {
        Self::start_with(store, agents, &[])
    }

    pub fn start_with(store: Store, agents: usize, server_flags: &[&str]) -> Self {
        let (sandbox, listen) = (Sandbox::create(), format!("{}:17646", own_address()));
        let etcd = (store == Store::Etcd).then(Etcd::start);
        let mut args = vec!["server", "--data-dir", "server", "--listen", &listen];
        args.extend(etcd.iter().flat_map(|etcd| ["--etcd", &etcd.url]).chain(server_flags.iter().copied()));
        let mut server = sandbox.daemon("server", &args);
        server.await_output(Self::LISTENING);
        let (api, journal) =
            (Api::from_kubeconfig(&sandbox.path("server/kubeconfig")), Journal(sandbox.path("journal")));
        let mut cluster =
            Self { agents: BTreeMap::new(), server, etcd, api, url: format!("https://{listen}"), journal, sandbox };
        ('a'..='z').take(agents).for_each(|name| cluster.add_agent(&name.to_string(), &[]));
        cluster
    }

    /// The arguments of an agent with 4 cores, 8 GiB and `raw_exec`, unless `flags` say otherwise.
    pub fn agent_args<'a>(&'a self, name: &'a str, flags: &[&'a str]) -> Vec<&'a str> {
        let usual = [
            ["--data-dir", name],
            ["--name", name],
            ["--server", &self.url],
            ["--token-file", "server/join-token"],
            ["--drivers", "raw_exec"],
            ["--cpu", "4"],
            ["--memory", "8Gi"],
        ];
        let usual = usual.into_iter().filter(|[flag, _]| !flags.contains(flag)).flatten();
        ["agent"].into_iter().chain(usual).chain(flags.iter().copied()).collect()
    }

    pub fn add_agent(&mut self, name: &str, flags: &[&str]) {
        self.add_agent_as(name, self.sandbox.command(&self.agent_args(name, flags)));
    }

    /// Starts an agent in a mount namespace of its own, which the shell script `set_up` prepares. It needs root.
    pub fn add_agent_after(&mut self, name: &str, set_up: &str, flags: &[&str]) {
        let script = format!("set -e; {set_up}; exec \"$@\"");
        let mut command = self.sandbox.command_of("unshare".as_ref(), &["--mount", "sh", "-c", &script, "sh"]);
        command.arg(binary()).args(self.agent_args(name, flags));
        self.add_agent_as(name, command);
    }

    pub fn add_agent_as(&mut self, name: &str, command: Command) {
        let mut agent = Daemon::start(command, self.sandbox.path(&format!("{name}.log")));
        agent.await_output("is ready");
        self.agents.insert(name.into(), agent);
    }

    pub fn agent(&mut self, name: &str) -> &mut Daemon {
        self.agents.get_mut(name).expect("the cluster has this agent")
    }

    pub fn restart_agent(&mut self, name: &str) {
        self.agent(name).restart();
        self.agent(name).await_output("is ready");
    }

    pub fn restart_server(&mut self) {
        self.server.restart();
        self.server.await_output(Self::LISTENING);
        self.api = Api::new(self.api.access.clone());
    }

    /// A further server on the same etcd, with a copy of the key.
    pub fn add_server(&self, name: &str) -> (Daemon, Api) {
        let (listen, etcd) = (format!("{}:17646", own_address()), &self.etcd.as_ref().expect("it is on etcd").url);
        std::fs::create_dir(self.sandbox.path(name)).expect("a new folder");
        std::fs::copy(self.sandbox.path("server/cluster-key"), self.sandbox.path(name).join("cluster-key"))
            .expect("a key");
        let mut server =
            self.sandbox.daemon(name, &["server", "--data-dir", name, "--listen", &listen, "--etcd", etcd]);
        server.await_output(Self::LISTENING);
        (server, Api::from_kubeconfig(&self.sandbox.path(name).join("kubeconfig")))
    }

    /// Kills the server, and starts one with these arguments, which must keep its data folder `server`.
    pub fn replace_server(&mut self, args: &[&str]) {
        self.server.kill();
        let _ = std::fs::remove_file(self.sandbox.path("server.log"));
        self.server = self.sandbox.daemon("server", &[&["server", "--data-dir", "server"], args].concat());
        self.server.await_output(Self::LISTENING);
        self.api = Api::from_kubeconfig(&self.sandbox.path("server/kubeconfig"));
    }

    /// Makes a token, and leaves its kubeconfig as `NAME.yaml`.
    pub fn user(&self, name: &str, flags: &[&str]) -> Api {
        let path = self.sandbox.path(&format!("{name}.yaml"));
        let config = self.run(&[&["token", "create", name, "-o", "kubeconfig"], flags].concat()).succeeds();
        std::fs::write(&path, config).expect("the sandbox is writable");
        Api::from_kubeconfig(&path)
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&std::fs::read(self.sandbox.path(name)).unwrap_or_default()).into_owned()
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.sandbox.command(args);
        command.env("DROVER_CONFIG", self.sandbox.path("server/kubeconfig"));
        command
    }

    pub fn run(&self, args: &[&str]) -> Ran {
        Ran::of(&mut self.command(args), b"")
    }

    /// A client command that keeps running.
    pub fn spawn(&self, name: &str, args: &[&str]) -> Daemon {
        Daemon::start(self.command(args), self.sandbox.path(&format!("{name}.log")))
    }

    /// Applies a manifest from standard input. `$SANDBOX` in it stands for the sandbox's folder.
    pub fn try_apply(&self, manifest: &impl ToString, flags: &[&str]) -> Ran {
        let manifest = manifest.to_string().replace("$SANDBOX", &self.sandbox.root().to_string_lossy());
        Ran::of(self.command(&["apply", "-f", "-"]).args(flags), manifest.as_bytes())
    }

    #[track_caller]
    pub fn apply(&self, manifest: &Value) {
        self.try_apply(manifest, &[]).succeeds();
    }

    #[track_caller]
    pub fn apply_and_wait(&self, manifest: &Value) {
        self.try_apply(manifest, &["--wait", "--timeout", "90s"]).succeeds();
    }

    /// Lets the tasks go on that wait for the file `name`.
    pub fn open_gate(&self, name: &str) {
        std::fs::write(self.sandbox.path(name), "").expect("the sandbox is writable");
    }
}
