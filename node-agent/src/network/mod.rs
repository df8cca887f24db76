//! The network that the tasks of one allocation share. It is built for the first task that is launched, and kept by a
//! mount, so it needs no agent. Containers can only join another container, so a group that has any gets an anchor.

mod catalog;
mod cni;
mod containers;
mod firewall;
mod names;
mod namespace;
mod record;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use drover_schemas::{Allocation, Dns, Driver, Network, Task, Text};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::watch;

pub use self::catalog::NetworkSettings;
use self::cni::Attachment;
use self::containers::Containers;
pub(crate) use self::containers::{keep_locating, locate};
pub(crate) use self::namespace::{Setback, dismantle};
use self::namespace::{Standing, Wanted};
use crate::driver::{Bind, RunSpec};
use crate::environment;
use crate::lifecycle::Resource;
use crate::runner::Host;
use crate::state::blocking;
use crate::sync::Allocations;

const LOOK_AT_FIREWALL_EVERY: Duration = Duration::from_secs(10);
/// Lets the networks that an agent recalls at its start share one look.
const GATHER_FOR: Duration = Duration::from_millis(500);
const SWEEP_EVERY: Duration = Duration::from_secs(3);
const RECALL_AGAIN_AFTER: Duration = Duration::from_secs(1);
const FIREWALL_TOPIC: &str = "firewall";

#[derive(Default)]
pub(crate) struct Networks {
    pub settings: NetworkSettings,
    /// Where the agent serves DNS.
    pub dns: Vec<SocketAddr>,
    pub containers: Containers,
    /// By the allocation's uid.
    standing: watch::Sender<HashMap<String, Standing>>,
}

/// What a task joins.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Joined {
    pub namespace: PathBuf,
    pub hostname: Option<String>,
}

impl Networks {
    pub fn new(settings: NetworkSettings, dns: Vec<SocketAddr>) -> Self {
        Self { settings, dns, ..Self::default() }
    }

    pub fn standing(&self, allocation: &Allocation) -> Option<Standing> {
        allocation.spec.group.network.as_ref().and_then(|_| self.standing.borrow().get(uid_of(allocation)).copied())
    }

    pub fn address(&self, allocation: &Allocation) -> Option<IpAddr> {
        self.standing(allocation)?.address
    }

    /// Whether it is the address of one of this node's allocations.
    pub fn has_address(&self, address: IpAddr) -> bool {
        self.standing.borrow().values().any(|it| it.address == Some(address))
    }

    /// Returns once its network is another than `seen`, and so never for a group that has none.
    pub async fn change_from(&self, seen: Option<Standing>, allocation: &Allocation) {
        if allocation.spec.group.network.is_none() {
            return std::future::pending().await;
        }
        let _ = self.standing.subscribe().wait_for(|all| all.get(uid_of(allocation)) != seen.as_ref()).await;
    }
}

/// Takes note of what is built, by this agent or an earlier one. It blocks.
pub(crate) fn recall(host: &Host, uid: &str) {
    let runs = host.dir.runs(uid);
    let standing = loop {
        match namespace::standing(&runs, &host.boot) {
            Ok(Some(standing)) => break standing,
            Err(error) if Resource::lacking_in(&error).is_some() => std::thread::sleep(RECALL_AGAIN_AFTER),
            _ => return,
        }
    };
    host.networks.standing.send_if_modified(|all| all.insert(uid.into(), standing) != Some(standing));
    if let Err(cause) = namespace::adopt(&runs, &host.drivers.raw_exec.node) {
        tracing::warn!("cannot copy the record of the network of allocation {uid}: {cause}");
    }
}

/// Takes back the addresses and rules of this node's allocations that are over or forgotten, as when the data folder was
/// lost. Until the server has listed the node's allocations, none counts as that.
pub(crate) async fn sweep(host: Arc<Host>, allocations: Arc<Allocations>) {
    while host.drivers.stand_in.is_none() {
        tokio::time::sleep(SWEEP_EVERY).await;
        let (host, allocations) = (host.clone(), allocations.clone());
        let sweep = move || {
            for uid in record::copied().into_iter().filter(|uid| !allocations.may_be_running(uid)) {
                let runs = host.dir.runs(&uid);
                if record::belongs_to(&runs, &host.drivers.raw_exec.node)
                    && let Err(cause) = namespace::sweep(&runs)
                {
                    tracing::debug!("cannot dismantle the network of allocation {uid}: {cause}");
                }
            }
        };
        let _ = blocking(sweep).await;
    }
}

/// Puts back the rules that the firewall lacks: for networks that an earlier release has built, after a reload of the
/// firewall, and when Docker has begun to use the other backend.
pub(crate) async fn keep_firewall(host: Arc<Host>) {
    let mut standing = host.networks.standing.subscribe();
    loop {
        let wanted = Vec::from_iter(
            standing.borrow_and_update().iter().filter_map(|(uid, it)| Some((uid.clone(), it.forwarded?))),
        );
        let node = host.clone();
        let repair = move || {
            let chains = if wanted.is_empty() { Vec::new() } else { firewall::chains().collect::<Result<_, _>>()? };
            let lacking = wanted.iter().filter(|(uid, address)| chains.iter().any(|chain| chain.lacks(uid, *address)));
            lacking
                .map(|(uid, _)| namespace::open_firewall(&node.dir.runs(uid), uid, &node.boot))
                .fold(Ok(()), Result::and)
        };
        match blocking(repair).await {
            Ok(Err(cause)) => host
                .complaints
                .lock()
                .insert(FIREWALL_TOPIC.into(), format!("other machines may not reach its groups' ports: {cause}")),
            _ => host.complaints.lock().remove(FIREWALL_TOPIC),
        };
        let _ = tokio::time::timeout(LOOK_AT_FIREWALL_EVERY, standing.changed()).await;
        tokio::time::sleep(GATHER_FOR).await;
    }
}

/// Whether a CNI plugin or a driver of Docker's makes networks from which the host cannot be reached.
pub(crate) fn hides_host(kind: &str) -> bool {
    matches!(kind, "macvlan" | "ipvlan")
}

fn uid_of(allocation: &Allocation) -> &str {
    allocation.metadata.uid.as_deref().unwrap_or_default()
}

/// As its first task sees it, so that all agree.
pub(crate) fn joined(host: &Host, allocation: &Allocation) -> Result<Option<Joined>, String> {
    let group = &allocation.spec.group;
    let Some((network, first)) = group.network.as_ref().zip(group.tasks.first()) else { return Ok(None) };
    let hostname = network.hostname.as_ref().map(|name| environment::expand(host, allocation, first, name));
    let hostname = hostname.transpose().map_err(|cause| format!("network.hostname: {cause}"))?;
    Ok(Some(Joined { namespace: namespace::path(&host.dir.runs(uid_of(allocation))), hostname }))
}

/// Builds the network of the task's group, unless it stands.
pub(crate) async fn provide(
    host: &Arc<Host>,
    allocation: &Allocation,
    task: &Task,
    network: &Network,
    is_in_use: bool,
) -> Result<(), Setback> {
    let (spec, uid) = (&allocation.spec, uid_of(allocation).to_owned());
    let mut anchor = None;
    if spec.group.tasks.iter().any(|task| task.driver == Driver::Docker) {
        let hostname = joined(host, allocation)?.and_then(|joined| joined.hostname);
        anchor = Some(host.drivers.docker.anchor(&uid, hostname).await?);
    }
    let wanted = Wanted { node: host.drivers.raw_exec.node.clone(), boot: host.boot.clone(), anchor, is_in_use };
    let mut args = vec!["IgnoreUnknown=1".to_owned()];
    for (key, value) in &network.cni.args {
        let value = environment::expand(host, allocation, task, value)?;
        args.push(
            Some(format!("{key}={value}"))
                .filter(|_| !value.contains(';'))
                .ok_or_else(|| "a CNI argument has a \";\"".to_owned())?,
        );
    }
    let mappings = spec.group.ports.iter().filter_map(|port| Some((port, *spec.ports.get(&port.name)?)));
    let mappings = mappings.flat_map(|(port, number)| {
        let address = host.addresses.chosen(spec, &port.name).map(|it| it.to_string()).unwrap_or_default();
        let inside = port.to.unwrap_or(number);
        ["tcp", "udp"].map(|it| json!({"hostPort": number, "containerPort": inside, "protocol": it, "hostIP": address}))
    });
    let (port_mappings, args, mode, host) =
        (Vec::from_iter(mappings), args.join(";"), network.mode.clone(), host.clone());
    let build = move || {
        let settings = &host.networks.settings;
        let attach = |list| Attachment {
            list,
            plugin_dirs: settings.plugin_dirs.clone(),
            container: uid.clone(),
            args: args.clone(),
            port_mappings: port_mappings.clone(),
            result: None,
        };
        namespace::build(&host.dir.runs(&uid), wanted, || {
            Ok(settings.lists(&mode)?.into_iter().map(attach).collect())
        })?;
        namespace::open_firewall(&host.dir.runs(&uid), &uid, &host.boot)?;
        recall(&host, &uid);
        Ok(())
    };
    blocking(build).await.map_err(|error| error.to_string())?
}

/// Gives an isolated task in its group's network a resolver and a file of hosts.
pub(crate) async fn name_for(host: &Host, allocation: &Allocation, spec: &mut RunSpec) -> Result<(), String> {
    let network = allocation.spec.group.network.as_ref().filter(|_| spec.task.driver != Driver::RawExec);
    let Some((network, joined)) = network.zip(spec.network.as_ref()) else { return Ok(()) };
    let expand = |texts: &[Text]| -> Result<Vec<Text>, String> {
        texts.iter().map(|text| environment::expand(host, allocation, &spec.task, text).map(Text)).collect()
    };
    let Dns { servers, searches, options } = &network.dns;
    let dns = Dns { servers: expand(servers)?, searches: expand(searches)?, options: expand(options)? };
    let (config, agents, address) =
        (spec.task.config.clone(), host.networks.dns.clone(), host.networks.address(allocation));
    let own_address = address.filter(|_| host.networks.standing(allocation).is_some_and(|it| it.reaches_host));
    let hostname = joined.hostname.clone().unwrap_or_else(node_hostname);
    let files = ["resolv.conf", "hosts"];
    let paths = files.map(|name| host.dir.runs(uid_of(allocation)).join(format!("{}.{name}", spec.task.name)));
    for (source, name) in paths.iter().cloned().zip(files) {
        let target = PathBuf::from("/etc").join(name);
        if config.all_mounts().all(|mount| target != *mount.target.0) {
            spec.binds.push(Bind { source, target, read_only: true, is_shared: false });
        }
    }
    let write = move || {
        let texts = [
            names::resolver(&dns, &config, &agents, own_address)?,
            names::hosts(&hostname, address, &config.extra_hosts),
        ];
        paths.iter().zip(texts).try_for_each(|(path, text)| {
            std::fs::write(path, text)?;
            std::fs::set_permissions(path, PermissionsExt::from_mode(0o644))
        })
    };
    blocking(write).await.flatten().map_err(|error| format!("cannot write its resolv.conf and hosts: {error}"))
}

pub(crate) fn node_hostname() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// For an allocation whose tasks have all ended. What fails is tried again when its folders are removed.
pub(crate) async fn withdraw(host: &Host, allocation: &Allocation) {
    let (uid, runs) = (uid_of(allocation), host.dir.runs(uid_of(allocation)));
    if let Ok(Err(cause)) = blocking(move || namespace::close(&runs)).await {
        tracing::warn!("cannot dismantle the network of allocation {uid}: {cause}");
    }
    host.networks.standing.send_if_modified(|all| all.remove(uid).is_some());
    if allocation.spec.group.tasks.iter().any(|task| task.driver == Driver::Docker) {
        let _ = host.drivers.docker.remove_all_of(uid).await;
    }
}
