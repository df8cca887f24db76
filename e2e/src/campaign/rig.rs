//! A local cluster made ready for every fault: each member has a disk and a clock of its own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use drover_client::{Access, ServerUrl};
use drover_local::{Cluster, Launch, NodeSpec, Role, Spec};
use drover_node_agent::remains;

use super::Plan;
use super::containers::Engine;
use super::disk::{Disk, unmount_below};
use super::journal::Journal;
use crate::load::{self, JOURNAL_VOLUME, Setting};
use crate::{Bridge, Proxy, Sandbox, binary};

/// It finds an odd host.
const ODD_NODE: &str = "node-3";
/// It reaches the servers through a proxy that can stall one stream, and so is beyond the cluster's own cuts.
pub(super) const PROXIED_NODE: &str = "node-4";
const ODD_HOST: [(&str, &str); 4] = [
    ("proc/self/status", "Cpus_allowed_list:\t41,63"),
    ("proc/sys/kernel/random/boot_id", "first"),
    ("sys/devices/system/cpu/online", "0"),
    ("sys/devices/system/node/node0/cpulist", "0-63,200"),
];

pub(super) struct Rig {
    /// `None` only while it is being dropped.
    cluster: Option<Cluster>,
    pub disks: BTreeMap<String, Disk>,
    pub proxy: Option<Proxy>,
    engine: Engine,
    bridge: Bridge,
    pub sandbox: Sandbox,
}

impl Rig {
    pub fn create(plan: &Plan) -> anyhow::Result<Self> {
        let (sandbox, engine, bridge) = (Sandbox::create(), Engine::start()?, Bridge::for_campaign());
        Journal::prepare(&sandbox.path("journal"))?;
        let nodes = [node("node-1", 0), node("node-2", 1), NodeSpec { cpu: None, ..node(ODD_NODE, 2) }];
        let spec = Spec { servers: Some(plan.servers), nodes: Some(nodes.into()), ..Spec::default() };
        let cluster = Cluster::create(&sandbox.path("cluster"), &spec, &binary())?;
        let members: Vec<(String, Role)> = cluster.members().iter().map(|it| (it.name.clone(), it.role)).collect();
        let mut rig = Self { cluster: Some(cluster), disks: BTreeMap::new(), proxy: None, engine, bridge, sandbox };
        for (name, role) in members {
            *rig.cluster().launch_of(&name)? = rig.equip(&name, role, plan);
        }
        for (name, content) in ODD_HOST {
            let path = rig.sandbox.path("host").join(name);
            std::fs::create_dir_all(path.parent().unwrap_or(&path)).and_then(|()| std::fs::write(&path, content))?;
        }
        rig.cluster().launch_of(ODD_NODE)?.flags.extend(["--host-root".into(), "../host".into()]);
        Ok(rig)
    }

    /// Returns the way to the servers that no cut affects.
    pub fn start(&mut self, plan: &Plan) -> anyhow::Result<Access> {
        // An agent that finds no Docker looks again only after a while.
        self.engine.image();
        self.cluster().start(&|_| Ok(()))?;
        let cluster = self.cluster();
        let servers =
            cluster.members().iter().filter(|it| it.role == Role::Server).map(|it| cluster.address(it).parse());
        let servers: Vec<ServerUrl> = servers.collect::<Result<_, _>>().map_err(anyhow::Error::msg)?;
        let (access, dir) =
            (Access { servers, ..Access::from_kubeconfig(&cluster.kubeconfig())? }, cluster.dir().to_owned());
        let url = self.proxy.insert(Proxy::to(&access, &dir.join("join.token"), &dir.join("proxy.token"))).url.clone();
        let mut launch = self.equip(PROXIED_NODE, Role::Node, plan);
        launch.flags.extend(["--server", &url, "--token-file", "proxy.token"].map(String::from));
        self.cluster().add(node(PROXIED_NODE, 3), launch, &|_| Ok(()))?;
        Ok(access)
    }

    fn equip(&mut self, name: &str, role: Role, plan: &Plan) -> Launch {
        let disk = Disk::create(self.sandbox.path(&format!("{name}.disk")), self.sandbox.path("cluster").join(name));
        self.disks.insert(name.into(), disk);
        if role == Role::Etcd {
            return Launch::default();
        }
        self.set_clock(name, 0);
        let clock = self.clock(name);
        let env = [
            ("LD_PRELOAD", &*plan.faketime.to_string_lossy()),
            ("FAKETIME_TIMESTAMP_FILE", &clock.to_string_lossy()),
            ("FAKETIME_CACHE_DURATION", "1"),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
            ("FAKETIME_DISABLE_SHM", "1"),
            ("NO_FAKE_STAT", "1"),
            ("DROVER_LOG", "debug"),
            ("DOCKER_HOST", &self.engine.host()),
        ];
        let mut flags = Vec::new();
        if role == Role::Node {
            let journal = format!("{JOURNAL_VOLUME}={}", self.journal().display());
            flags.extend(["--drivers", "raw_exec,exec,docker", "--host-volume", &journal].map(String::from));
            flags.extend(self.bridge.flags());
        }
        Launch {
            program: plan.earlier.clone(),
            flags,
            env: env.map(|(name, value)| (name.into(), value.into())).into(),
        }
    }

    pub fn journal(&self) -> PathBuf {
        self.sandbox.path("journal")
    }

    pub fn setting(&mut self) -> Setting {
        Setting::Real { journal: self.journal().to_string_lossy().into(), image: self.engine.image().name.clone() }
    }

    /// As a power cut: a node's containers and the mounts on its disk go too.
    pub fn switch_off(&mut self, name: &str) -> anyhow::Result<()> {
        let dir = self.sandbox.path("cluster").join(name);
        self.cluster().kill(name)?;
        remains::containers(&dir).into_iter().for_each(|label| self.engine.remove_containers(&label));
        unmount_below(&dir);
        Ok(())
    }

    fn clock(&self, name: &str) -> PathBuf {
        self.sandbox.path(&format!("{name}.clock"))
    }

    pub fn set_clock(&self, name: &str, seconds: i64) {
        drover_client::files::write_atomically(&self.clock(name), format!("{seconds:+}\n").as_bytes())
            .expect("the sandbox is writable");
    }

    pub fn cluster(&mut self) -> &mut Cluster {
        self.cluster.as_mut().expect("it is not being dropped")
    }

    pub fn keep_logs(&self, dir: &Path) -> std::io::Result<()> {
        let logs = std::fs::read_dir(self.sandbox.path("cluster"))?
            .flatten()
            .filter(|it| it.path().extension().is_some_and(|it| it == "log"));
        logs.map(|log| std::fs::copy(log.path(), dir.join(log.file_name()))).try_for_each(|copied| copied.map(drop))
    }
}

fn node(name: &str, position: usize) -> NodeSpec {
    let capacity = load::capacity(position);
    NodeSpec { name: Some(name.into()), cpu: Some(capacity.cpu), memory: Some(capacity.memory), ..NodeSpec::default() }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.disks.values().for_each(|disk| disk.set_full(false));
        Vec::from_iter(self.disks.keys().cloned()).iter().for_each(|name| drop(self.switch_off(name)));
        self.disks.clear();
        let _ = self.cluster.take().map(Cluster::down);
    }
}
