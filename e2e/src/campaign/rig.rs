//! A local cluster made ready for every fault: each member has a disk and a clock of its own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use drover_client::{Access, ServerUrl};
use drover_local::{Cluster, Launch, NodeSpec, Role, Spec};
use drover_schemas::{Cpu, Memory};

use super::Plan;
use super::disk::Disk;
use crate::{Proxy, Sandbox, binary};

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
    pub sandbox: Sandbox,
}

impl Rig {
    pub fn create(plan: &Plan) -> anyhow::Result<Self> {
        let sandbox = Sandbox::create();
        let nodes = ["node-1", "node-2", ODD_NODE]
            .map(|name| NodeSpec { cpu: Some(Cpu(1000)).filter(|_| name != ODD_NODE), ..node(name) });
        let spec = Spec { servers: Some(plan.servers), nodes: Some(nodes.into()), ..Spec::default() };
        let cluster = Cluster::create(&sandbox.path("cluster"), &spec, &binary())?;
        let members: Vec<(String, Role)> = cluster.members().iter().map(|it| (it.name.clone(), it.role)).collect();
        let mut rig = Self { cluster: Some(cluster), disks: BTreeMap::new(), proxy: None, sandbox };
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
        self.cluster().add(NodeSpec { cpu: Some(Cpu(1000)), ..node(PROXIED_NODE) }, launch, &|_| Ok(()))?;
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
        ];
        let flags: &[&str] = if role == Role::Node { &["--drivers", "raw_exec"] } else { &[] };
        Launch {
            program: plan.earlier.clone(),
            flags: flags.iter().map(ToString::to_string).collect(),
            env: env.map(|(name, value)| (name.into(), value.into())).into(),
        }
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

fn node(name: &str) -> NodeSpec {
    NodeSpec { name: Some(name.into()), memory: Some(Memory(1 << 30)), ..NodeSpec::default() }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let Some(mut cluster) = self.cluster.take() else { return };
        self.disks.values().for_each(|disk| disk.set_full(false));
        self.disks.keys().for_each(|name| drop(cluster.kill(name)));
        self.disks.clear();
        let _ = cluster.down();
    }
}
