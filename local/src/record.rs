//! `cluster.json`: a cluster's members, where they are, and which of their links are cut.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use drover_client::files;
use serde::{Deserialize, Serialize};

use crate::provider::process::ProcessId;
use crate::spec::{NodeSpec, Provider};

pub(crate) const FILE: &str = "cluster.json";
pub(crate) const FORMAT: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Record {
    pub format: u32,
    /// Tells its containers, network and image from those of any other cluster on the machine.
    pub id: String,
    pub provider: Provider,
    /// The cluster's own /24 of loopback, and the first of the ports that it uses on each address.
    pub network: Ipv4Addr,
    pub first_port: u16,
    pub etcd_program: Option<PathBuf>,
    pub relay: Option<ProcessId>,
    pub members: Vec<Member>,
    pub cuts: BTreeSet<Cut>,
    /// Each entry has left the connections that a member had at that time half open.
    pub severed: Vec<String>,
}

/// Nothing that `from` sends reaches `to`. `None` is every member.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Cut {
    pub from: Option<String>,
    pub to: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Etcd,
    Server,
    Node,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    pub name: String,
    pub role: Role,
    /// The last part of its address.
    pub(crate) number: u8,
    pub(crate) node: NodeSpec,
    pub launch: Launch,
    /// How often it has been switched off.
    pub(crate) boots: u32,
    pub(crate) process: Option<ProcessId>,
    pub(crate) is_killed: bool,
    pub(crate) is_paused: bool,
}

/// What a member is started with besides the usual.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Launch {
    pub program: Option<PathBuf>,
    /// One of these replaces the usual flag of its name.
    pub flags: Vec<String>,
    pub env: BTreeMap<String, String>,
}

/// The ports of each address.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Port {
    Own,
    /// Leads to `Own`, through the relay.
    Relayed,
    Peer,
    RelayedPeer,
}

impl Member {
    pub(crate) fn new(name: String, role: Role, number: u8, node: NodeSpec) -> Self {
        Self {
            name,
            role,
            number,
            node,
            launch: Launch::default(),
            boots: 0,
            process: None,
            is_killed: false,
            is_paused: false,
        }
    }
}

impl Record {
    /// The number of the address at which clients reach any server, and at which the relay takes orders.
    pub const FRONT: u8 = 1;

    pub fn read(dir: &Path) -> Result<Self> {
        let path = dir.join(FILE);
        let json = std::fs::read(&path).map_err(files::failed("read", &path))?;
        let format = serde_json::from_slice::<serde_json::Value>(&json).ok().and_then(|it| it["format"].as_u64());
        if let Some(found) = format.filter(|found| *found > FORMAT.into()) {
            bail!("{} has format {found}, and this release reads up to {FORMAT}; use a newer release", path.display());
        }
        serde_json::from_slice(&json).with_context(|| format!("{} is damaged", path.display()))
    }

    pub fn write(&self, dir: &Path) -> Result<()> {
        Ok(files::write_durably(&dir.join(FILE), &serde_json::to_vec_pretty(self)?)?)
    }

    pub fn address(&self, number: u8, port: Port) -> SocketAddr {
        (Ipv4Addr::from_bits(self.network.to_bits() | u32::from(number)), self.first_port.saturating_add(port as u16))
            .into()
    }

    pub fn of_role(&self, role: Role) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(move |member| member.role == role)
    }

    pub fn position(&self, name: &str) -> Result<usize> {
        let all = || self.members.iter().map(|member| &*member.name).collect::<Vec<_>>().join(", ");
        let position = self.members.iter().position(|member| member.name == name);
        position.ok_or_else(|| anyhow!("the cluster has no member {name:?}; it has: {}", all()))
    }

    pub fn is_cut(&self, from: &str, to: &str) -> bool {
        let covers = |end: &Option<String>, name: &str| end.as_deref().is_none_or(|end| end == name);
        from != to && self.cuts.iter().any(|cut| covers(&cut.from, from) && covers(&cut.to, to))
    }

    pub fn are_apart(&self, one: &str, other: &str) -> bool {
        self.is_cut(one, other) || self.is_cut(other, one)
    }

    /// Whether it has the members that it needs: etcd another of its kind, a server such an etcd, a node such a server.
    pub fn can_serve(&self, member: &Member, is_running: &dyn Fn(&Member) -> bool) -> bool {
        let reached = |role: Role| {
            self.of_role(role).filter(|it| it.name != member.name && !self.are_apart(&it.name, &member.name))
        };
        match member.role {
            Role::Etcd => reached(Role::Etcd).any(is_running),
            Role::Server if self.provider == Provider::Docker && self.is_cut_off(&member.name) => false,
            Role::Server if self.etcd_program.is_none() => true,
            Role::Server => reached(Role::Etcd).any(|it| is_running(it) && self.can_serve(it, is_running)),
            Role::Node => reached(Role::Server).any(|it| is_running(it) && self.can_serve(it, is_running)),
        }
    }

    pub fn is_cut_off(&self, name: &str) -> bool {
        self.cuts.contains(&Cut { from: Some(name.into()), to: None })
            && self.cuts.contains(&Cut { from: None, to: Some(name.into()) })
    }
}
