//! The networks that a node offers: its bridge, and those of its CNI configuration. Looking at them blocks.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use drover_schemas::{DriverStatus, names};
use serde_json::json;

use super::cni::{List, SHARED_DIR};

const LOOPBACK: &str = r#"{"name": "loopback", "cniVersion": "0.4.0", "type": "loopback"}"#;

#[derive(Clone, Default)]
pub struct NetworkSettings {
    pub plugin_dirs: Vec<PathBuf>,
    pub config_dir: PathBuf,
    pub bridge: String,
    pub subnet: String,
    /// Where the agent's DNS forwards to. If there is none, the host's name servers.
    pub dns_upstreams: Vec<SocketAddr>,
    /// The node's, which a name of Consul's may have in it.
    pub datacenter: String,
}

impl NetworkSettings {
    /// What a namespace of this mode joins, in order.
    pub(super) fn lists(&self, mode: &str) -> Result<Vec<List>, String> {
        let own = match mode {
            "none" => None,
            "bridge" => Some(self.bridge()?),
            _ => Some(self.named().remove(mode).ok_or_else(|| format!("this node has no network {mode}"))??),
        };
        self.usable_with(own)
    }

    fn usable_with(&self, own: Option<List>) -> Result<Vec<List>, String> {
        let lists: Vec<List> = [List::read(LOOPBACK.as_bytes())?].into_iter().chain(own).collect();
        nix::unistd::geteuid().is_root().then_some(()).ok_or("it needs root")?;
        lists.iter().rev().try_for_each(|list| list.check(&self.plugin_dirs)).map(|()| lists)
    }

    pub(crate) fn modes(&self) -> BTreeMap<String, DriverStatus> {
        let judge = |(mode, lists): (String, Result<Vec<List>, String>)| {
            let cause = lists.err();
            (mode, DriverStatus { healthy: cause.is_none(), message: cause.unwrap_or_default() })
        };
        let own = ["bridge", "none"].map(|mode| (mode.to_owned(), self.lists(mode)));
        let named = self.named().into_iter().map(|(mode, list)| (mode, list.and_then(|it| self.usable_with(Some(it)))));
        own.into_iter().chain(named).map(judge).collect()
    }

    fn bridge(&self) -> Result<List, String> {
        // The agents of one machine share a bridge, and so its leases.
        let ranges = json!([[{"subnet": self.subnet}]]);
        let leases =
            json!({"type": "host-local", "ranges": ranges, "routes": [{"dst": "0.0.0.0/0"}], "dataDir": SHARED_DIR});
        let plugins = json!([
            {"type": "bridge", "bridge": self.bridge, "isGateway": true, "ipMasq": true, "hairpinMode": true, "ipam": leases},
            // Docker has the host drop whatever it would forward.
            {"type": "firewall", "backend": "iptables"},
            {"type": "portmap", "capabilities": {"portMappings": true}, "snat": true},
        ]);
        crate::environment::find_program("iptables").ok_or("it needs iptables")?;
        List::read(json!({"name": self.bridge, "cniVersion": "0.4.0", "plugins": plugins}).to_string().as_bytes())
    }

    /// By mode. A file that cannot be read stands under its own name, so that the Node shows why.
    fn named(&self) -> BTreeMap<String, Result<List, String>> {
        let entries = self.config_dir.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let is_config = |path: &PathBuf| {
            path.extension().is_some_and(|it| ["conflist", "conf", "json"].contains(&&*it.to_string_lossy()))
        };
        let mut files: Vec<PathBuf> = entries.filter(|path| is_config(path) && path.is_file()).collect();
        files.sort();
        let read = |path: PathBuf| {
            let list = std::fs::read(&path).map_err(|error| error.to_string()).and_then(|text| List::read(&text));
            let stem = path.file_stem().unwrap_or_default().to_string_lossy();
            let name = list.as_ref().map_or(&*stem, |list| &list.name).to_owned();
            let list = list.map_err(|cause| format!("{}: {cause}", path.display()));
            names::file_name(&name).ok().map(|()| (format!("cni/{name}"), list))
        };
        // Of two with one name, the first file counts.
        files.into_iter().rev().filter_map(read).collect()
    }
}
