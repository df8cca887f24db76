//! The cluster of most tests: a local cluster of one server, as `drover cluster up` makes it, in a sandbox.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError};

use drover_local::{Launch, NodeSpec, Spec};
use serde_json::Value;

use crate::{Api, Daemon, Etcd, Journal, Ran, Sandbox, binary, own_address};

const SERVER: &str = "server-1";
const AGENT_FLAGS: [[&str; 2]; 4] =
    [["--token-file", "server-1/join-token"], ["--drivers", "raw_exec"], ["--cpu", "4"], ["--memory", "8Gi"]];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Store {
    Embedded,
    Etcd,
}

/// The last one that is dropped takes the cluster down.
#[derive(Clone)]
pub struct Local(Arc<Owner>);

struct Owner(Mutex<Option<drover_local::Cluster>>);

impl Local {
    pub fn with<T>(&self, act: impl FnOnce(&mut drover_local::Cluster) -> T) -> T {
        act(self.0.0.lock().unwrap_or_else(PoisonError::into_inner).as_mut().expect("it is not being dropped"))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let _ = self.0.get_mut().unwrap_or_else(PoisonError::into_inner).take().map(drover_local::Cluster::down);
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
    pub local: Local,
}

impl Cluster {
    const LISTENING: &str = "listening on";

    /// With the agents `a`, `b` and so on.
    pub fn start(store: Store, agents: usize) -> Self {
        Self::start_with(store, agents, &[])
    }

    pub fn start_with(store: Store, agents: usize, server_flags: &[&str]) -> Self {
        let spec = Spec { nodes: Some(Vec::new()), ..Spec::default() };
        let (sandbox, local) =
            Sandbox::made_by(|dir| drover_local::Cluster::create(dir, &spec, &binary()).expect("a new cluster"));
        let url = format!("https://{}", local.address(&local.members()[0]));
        let (local, etcd) = (Local(Owner(Some(local).into()).into()), (store == Store::Etcd).then(Etcd::start));
        // Clients come straight to the server, so that they meet its own refusals and closings.
        let store = etcd.iter().flat_map(|etcd| ["--etcd", &etcd.url]);
        let flags: Vec<&str> = store.chain(["--advertise", &url]).chain(server_flags.iter().copied()).collect();
        let server = Daemon::member(&local, SERVER, |it| {
            *it.launch_of(SERVER)? = launch(&flags);
            it.start(&|_| Ok(()))
        });
        let (api, journal) =
            (Api::from_kubeconfig(&sandbox.path("server-1/kubeconfig")), Journal(sandbox.path("journal")));
        let mut cluster = Self { agents: BTreeMap::new(), server, etcd, api, url, journal, sandbox, local };
        ('a'..='z').take(agents).for_each(|name| cluster.add_agent(&name.to_string(), &[]));
        cluster
    }

    /// The arguments of an agent like those of `add_agent`, for starting it by hand.
    pub fn agent_args<'a>(&'a self, name: &'a str, flags: &[&'a str]) -> Vec<&'a str> {
        let own = [["--data-dir", name], ["--name", name], ["--server", &self.url]];
        [vec!["agent"], or_else(&or_else(flags, &AGENT_FLAGS), &own)].concat()
    }

    /// With 4 cores, 8 GiB and `raw_exec`, unless `flags` say otherwise. Its name may be that of one that has ended.
    pub fn add_agent(&mut self, name: &str, flags: &[&str]) {
        self.agents.remove(name);
        let launch = launch(&or_else(flags, &AGENT_FLAGS));
        let mut agent = Daemon::member(&self.local, name, |it| match it.launch_of(name) {
            Ok(earlier) => {
                *earlier = launch;
                it.restart(name)
            }
            Err(_) => {
                it.add(NodeSpec { name: Some(name.into()), ..NodeSpec::default() }, launch, &|_| Ok(())).map(drop)
            }
        });
        agent.await_output("is ready");
        self.agents.insert(name.into(), agent);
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
        std::fs::copy(self.sandbox.path("server-1/cluster-key"), self.sandbox.path(name).join("cluster-key"))
            .expect("a key");
        let mut server =
            self.sandbox.daemon(name, &["server", "--data-dir", name, "--listen", &listen, "--etcd", etcd]);
        server.await_output(Self::LISTENING);
        (server, Api::from_kubeconfig(&self.sandbox.path(name).join("kubeconfig")))
    }

    /// Kills the server, and starts one with these arguments, which must keep its data folder `server-1`.
    pub fn replace_server(&mut self, args: &[&str]) {
        self.server.kill();
        let _ = std::fs::remove_file(self.sandbox.path("server-1.log"));
        self.server = self.sandbox.daemon(SERVER, &[&["server", "--data-dir", "server-1"], args].concat());
        self.server.await_output(Self::LISTENING);
        self.api = Api::from_kubeconfig(&self.sandbox.path("server-1/kubeconfig"));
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
        command.env("DROVER_CONFIG", self.sandbox.path("server-1/kubeconfig"));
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

/// `flags`, and those of the `usual` ones that they lack.
fn or_else<'a>(flags: &[&'a str], usual: &[[&'a str; 2]]) -> Vec<&'a str> {
    usual.iter().filter(|[flag, _]| !flags.contains(flag)).flatten().chain(flags).copied().collect()
}

fn launch(flags: &[&str]) -> Launch {
    let flags = flags.iter().map(ToString::to_string).collect();
    Launch { program: None, flags, env: [("DROVER_LOG".into(), "debug".into())].into() }
}
