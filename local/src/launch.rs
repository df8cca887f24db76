//! The command that starts each member. Its paths are relative to the cluster's folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::record::{Member, Port, Record, Role};
use crate::spec::{NodeSpec, Provider};

pub(crate) const KEY_FILE: &str = "cluster.key";
pub(crate) const TOKEN_FILE: &str = "join.token";

pub(crate) struct Invocation {
    pub program: PathBuf,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
}

type Flags = Vec<(&'static str, String)>;

impl Record {
    /// `drover` is the binary of the members that name no other.
    pub fn invocation(&self, member: &Member, drover: &Path) -> Invocation {
        let (command, usual) = match member.role {
            Role::Etcd => (None, self.etcd_flags(member)),
            Role::Server => (Some("server"), self.server_flags(member)),
            Role::Node => (Some("agent"), self.agent_flags(member)),
        };
        let own = &member.launch;
        let usual = usual.into_iter().chain([("--data-dir", member.name.clone())]);
        let usual = usual
            .filter(|(flag, _)| !own.flags.iter().any(|it| it == flag))
            .map(|(flag, value)| format!("{flag}={value}"));
        let mut env = own.env.clone();
        if member.boots > 0 {
            env.insert("DROVER_BOOT_ID".into(), format!("{}-{}", self.id, member.boots));
        }
        let etcd = self.etcd_program.clone().filter(|_| member.role == Role::Etcd);
        Invocation {
            program: own.program.clone().or(etcd).unwrap_or_else(|| drover.into()),
            args: command.map(String::from).into_iter().chain(usual).chain(own.flags.clone()).collect(),
            env,
        }
    }

    fn listens_on(&self, member: &Member, port: Port) -> String {
        let address = self.address(member.number, port);
        if self.provider == Provider::Docker { format!("0.0.0.0:{}", address.port()) } else { address.to_string() }
    }

    /// Where the other members find what it listens on.
    fn reached_at(&self, member: &Member, port: Port) -> String {
        match self.provider {
            Provider::Docker => format!("{}:{}", member.name, self.address(member.number, port).port()),
            Provider::Process => self
                .address(member.number, if port == Port::Peer { Port::RelayedPeer } else { Port::Relayed })
                .to_string(),
        }
    }

    fn etcd_flags(&self, member: &Member) -> Flags {
        let peer = |it: &Member| format!("http://{}", self.reached_at(it, Port::Peer));
        let all: Vec<String> = self.of_role(Role::Etcd).map(|it| format!("{}={}", it.name, peer(it))).collect();
        vec![
            ("--name", member.name.clone()),
            ("--listen-client-urls", format!("http://{}", self.listens_on(member, Port::Own))),
            ("--advertise-client-urls", format!("http://{}", self.reached_at(member, Port::Own))),
            ("--listen-peer-urls", format!("http://{}", self.listens_on(member, Port::Peer))),
            ("--initial-advertise-peer-urls", peer(member)),
            ("--initial-cluster", all.join(",")),
            ("--initial-cluster-token", self.id.clone()),
            // Or else a member that comes back from a cut deposes the leader.
            ("--pre-vote", "true".into()),
        ]
    }

    fn server_flags(&self, member: &Member) -> Flags {
        let mut etcd: Vec<String> =
            self.of_role(Role::Etcd).map(|it| format!("http://{}", self.reached_at(it, Port::Own))).collect();
        // Each begins with another member.
        let turn = usize::from(member.number).checked_rem(etcd.len()).unwrap_or(0);
        etcd.rotate_left(turn);
        let own = (self.provider == Provider::Docker).then(|| format!(",{}", self.reached_at(member, Port::Own)));
        let mut flags = vec![
            ("--listen", self.listens_on(member, Port::Own)),
            ("--advertise", format!("{}{}", self.address(Self::FRONT, Port::Own), own.unwrap_or_default())),
        ];
        if !etcd.is_empty() {
            flags.extend([("--etcd", etcd.join(",")), ("--key-file", KEY_FILE.into())]);
        }
        flags
    }

    fn agent_flags(&self, member: &Member) -> Flags {
        let NodeSpec { labels, cpu, memory, datacenter, .. } = &member.node;
        let servers: Vec<String> = self.of_role(Role::Server).map(|it| self.reached_at(it, Port::Own)).collect();
        let mut flags =
            vec![("--name", member.name.clone()), ("--server", servers.join(",")), ("--token-file", TOKEN_FILE.into())];
        match self.provider {
            Provider::Process => flags
                .extend([("--drivers", "raw_exec,exec,docker,java,qemu".into()), ("--advertise", "127.0.0.1".into())]),
            Provider::Docker => flags.push(("--drivers", "raw_exec".into())),
        }
        flags.extend(labels.iter().map(|(key, value)| ("--label", format!("{key}={}", value.0))));
        flags.extend(cpu.map(|cpu| ("--cpu", cpu.to_string())));
        flags.extend(memory.map(|memory| ("--memory", memory.to_string())));
        flags.extend(datacenter.clone().map(|name| ("--datacenter", name.0)));
        flags
    }
}
