//! A cluster's life: it is made, gains and loses nodes, and is taken down.

use std::collections::HashMap;
use std::fs::{DirBuilder, File, TryLockError};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use drover_client::{files, random_secret};

use crate::launch::{Invocation, KEY_FILE, TOKEN_FILE};
use crate::provider::{docker, process};
use crate::readiness::Caller;
use crate::record::{self, Launch, Member, Port, Record, Role};
use crate::relay;
use crate::spec::{self, NodeSpec, Provider, Spec};

/// Is told of each step, and called without one while a step takes long. Its failure ends the wait.
pub type Progress<'a> = &'a dyn Fn(Option<&str>) -> Result<()>;

/// Below the ports that allocations and outgoing connections take.
const PORTS: std::ops::Range<u16> = 10_000..19_990;

/// While one is held, no other command changes that cluster.
pub struct Cluster {
    pub(crate) dir: PathBuf,
    pub(crate) record: Record,
    pub(crate) drover: PathBuf,
    pub(crate) endings: HashMap<String, process::Ending>,
    _lock: Option<File>,
}

impl Cluster {
    /// Claims the folder and starts nothing. `drover` is the binary that its members run.
    pub fn create(dir: &Path, spec: &Spec, drover: &Path) -> Result<Self> {
        if let Some(problem) = spec.problems().first() {
            bail!("{problem}");
        }
        let mut record = plan(spec)?;
        if spec.provider == Provider::Docker {
            docker::check()?;
        }
        for node in spec.nodes.clone().unwrap_or_else(|| vec![NodeSpec::default(); 2]) {
            let taken = spec.nodes.iter().flatten().filter_map(|node| node.name.as_deref());
            record.members.push(new_node(&record, node, &taken.collect::<Vec<_>>())?);
        }
        let dir = std::path::absolute(dir)?;
        create_passable(&dir).map_err(|error| match error.kind() {
            std::io::ErrorKind::AlreadyExists if dir.exists() => {
                let name = dir.file_name().unwrap_or_default().display();
                anyhow!(
                    "there is a cluster {name} already; give another --name, or run: drover cluster down --name {name}"
                )
            }
            _ => files::failed("create the folder", &dir)(error).into(),
        })?;
        let claimed = lock(&dir, &|_| Ok(())).and_then(|lock| record.write(&dir).map(|()| lock));
        let lock = claimed.inspect_err(|_| drop(std::fs::remove_dir_all(&dir)))?;
        Ok(Self { dir, record, drover: drover.into(), endings: HashMap::new(), _lock: Some(lock) })
    }

    pub fn open(dir: &Path, drover: &Path, progress: Progress<'_>) -> Result<Self> {
        let lock = lock(dir, progress)?;
        Ok(Self { _lock: Some(lock), drover: drover.into(), ..Self::look_at(dir)? })
    }

    /// For reading, also while another command is at work.
    pub fn look_at(dir: &Path) -> Result<Self> {
        let (drover, endings, _lock) = Default::default();
        Ok(Self { dir: std::path::absolute(dir)?, record: Record::read(dir)?, drover, endings, _lock })
    }

    /// Returns when every node is ready. After a failure, what has been started is left for [`Cluster::down`].
    pub fn start(&mut self, progress: Progress<'_>) -> Result<()> {
        if self.record.etcd_program.is_some() {
            files::write_durably(&self.dir.join(KEY_FILE), random_secret()?.as_bytes())?;
        }
        if self.record.provider == Provider::Docker {
            progress(Some("building the image"))?;
            docker::prepare(&self.record, &self.dir, &self.drover)?;
        }
        self.save()?;
        for role in [Role::Etcd, Role::Server, Role::Node] {
            if role == Role::Node {
                self.copy_join_token()?;
            }
            self.bring_up(&self.names_of(role), progress)?;
        }
        Ok(())
    }

    fn copy_join_token(&self) -> Result<()> {
        let token = self.join_token(self.record.of_role(Role::Server).next().context("it has no server")?)?;
        Ok(files::write_durably(&self.dir.join(TOKEN_FILE), token.to_string().as_bytes())?)
    }

    /// Returns its name once it is ready. One that does not get there is removed again.
    pub fn add(&mut self, node: NodeSpec, launch: Launch, progress: Progress<'_>) -> Result<String> {
        let member = Member { launch, ..new_node(&self.record, node, &[])? };
        let (name, at) = (member.name.clone(), self.record.members.len());
        if !self.can_serve(&member, &[]) {
            bail!("{name} would reach no server that works; first run: drover cluster heal");
        }
        if self.call_node::<serde_json::Value>(&Caller::new()?, "GET", &name).is_ok() {
            bail!("there is a Node {name} already; give another name, or run: drover delete node {name}");
        }
        self.record.members.push(member);
        let ready = self.save().and_then(|()| self.bring_up(std::slice::from_ref(&name), progress));
        ready.inspect_err(|_| drop(self.discard(at))).map(|()| name)
    }

    /// Switches a node off for good, and deletes its Node, so that its work moves at once.
    pub fn remove(&mut self, name: &str) -> Result<()> {
        let at = self.record.position(name)?;
        if self.record.members[at].role != Role::Node {
            bail!("only nodes can be removed; to stop {name}, run: drover cluster kill {name}");
        }
        self.discard(at)?;
        match self.call_node::<serde_json::Value>(&Caller::new()?, "DELETE", name) {
            Err(error) if error.downcast_ref().and_then(drover_client::Error::code) != Some(404) => {
                Err(error.context(format!("{name} is removed, but its Node is left; run: drover delete node {name}")))
            }
            _ => Ok(()),
        }
    }

    fn discard(&mut self, at: usize) -> Result<()> {
        self.switch_off(&self.record.members[at])?;
        let Member { name, .. } = self.record.members.remove(at);
        self.record.cuts.retain(|cut| !cut.names(&name));
        self.save()?;
        let _ = std::fs::remove_file(self.log(&name));
        remove_folder(&self.dir.join(name))
    }

    /// Ends and removes all that it has. The record goes last, so that a failure can be made up for.
    pub fn down(self) -> Result<()> {
        process::kill_marked(&self.record.id);
        match self.record.provider {
            Provider::Docker => docker::remove_all(&self.record)?,
            Provider::Process => self.record.members.iter().rev().try_for_each(|member| self.switch_off(member))?,
        }
        self.record.relay.iter().for_each(process::ProcessId::kill);
        self.record.members.iter().try_for_each(|member| remove_folder(&self.dir.join(&member.name)))?;
        remove_folder(&self.dir)
    }

    /// As [`Cluster::down`], also of a folder that an `up` has only just made.
    pub fn take_down(dir: &Path, progress: Progress<'_>) -> Result<()> {
        let _lock = lock(dir, progress)?;
        if dir.join(record::FILE).exists() { Self::look_at(dir)?.down() } else { remove_folder(dir) }
    }

    /// Writes the record and puts it in force, through a new relay if the last has ended.
    pub(crate) fn save(&mut self) -> Result<()> {
        self.record.write(&self.dir)?;
        if !self.record.relay.is_some_and(|relay| relay.is_alive()) {
            let invocation =
                Invocation { program: self.drover.clone(), args: vec![relay::SUBCOMMAND.into()], env: [].into() };
            let (relay, _) = process::spawn(&invocation, &self.record.id, &self.dir, &self.log("cluster.relay"))?;
            self.record.relay = Some(relay);
            self.record.write(&self.dir).inspect_err(|_| relay.kill())?;
            while relay.is_alive() && relay::reload(&self.record).is_err() {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        let said = || std::fs::read_to_string(self.log("cluster.relay")).unwrap_or_default();
        relay::reload(&self.record).with_context(|| format!("the cluster's relay does not answer {}", said().trim()))
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Without its Docker, every member would seem to have exited.
    pub fn require_provider(&self) -> Result<()> {
        if self.record.provider == Provider::Docker { docker::check() } else { Ok(()) }
    }

    pub fn provider(&self) -> Provider {
        self.record.provider
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.join("server-1/kubeconfig")
    }

    /// It leads to any server that is sound.
    pub fn front(&self) -> SocketAddr {
        self.record.address(Record::FRONT, Port::Own)
    }

    pub fn members(&self) -> &[Member] {
        &self.record.members
    }

    pub fn member(&self, name: &str) -> Result<&Member> {
        Ok(&self.record.members[self.record.position(name)?])
    }

    /// It counts from the member's next start.
    pub fn launch_of(&mut self, name: &str) -> Result<&mut Launch> {
        let at = self.record.position(name)?;
        Ok(&mut self.record.members[at].launch)
    }

    /// Where this machine reaches a server, etcd or a node's tasks.
    pub fn address(&self, member: &Member) -> String {
        match (self.record.provider, member.role) {
            (Provider::Docker, Role::Node | Role::Etcd) => docker::address(&self.record, member),
            (Provider::Process, Role::Node) => Ipv4Addr::LOCALHOST.to_string(),
            _ => self.record.address(member.number, Port::Own).to_string(),
        }
    }

    /// With the provider `process`.
    pub fn pid(&self, member: &Member) -> Option<i32> {
        member.process.filter(process::ProcessId::is_alive).map(|process| process.pid)
    }
}

fn lock(dir: &Path, progress: Progress<'_>) -> Result<File> {
    let folder = File::open(dir).map_err(files::failed("open", dir))?;
    let mut news = Some("waiting for another command to finish with this cluster");
    loop {
        match folder.try_lock() {
            Ok(()) => return Ok(folder),
            Err(TryLockError::WouldBlock) => progress(news.take())?,
            Err(TryLockError::Error(error)) => return Err(files::failed("lock", dir)(error).into()),
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A record with all but the nodes.
fn plan(spec: &Spec) -> Result<Record> {
    let servers = spec.servers.unwrap_or(1);
    let missing = "several servers need etcd, which is not on the PATH; install Debian's etcd-server, or run: \
                   micromamba install -c conda-forge etcd";
    let etcd_program = (servers > 1).then(|| process::on_path("etcd").context(missing)).transpose()?;
    let roles = [(Role::Etcd, "etcd", if servers > 1 { 3 } else { 0 }), (Role::Server, "server", servers)];
    let named =
        roles.into_iter().flat_map(|(role, word, count)| (1..=count).map(move |n| (format!("{word}-{n}"), role)));
    let members = named
        .zip(Record::FRONT + 1..)
        .map(|((name, role), number)| Member::new(name, role, number, NodeSpec::default()));
    let mut record = Record {
        format: record::FORMAT,
        id: format!("{:.12}", random_secret()?),
        provider: spec.provider,
        network: Ipv4Addr::LOCALHOST,
        first_port: 0,
        etcd_program,
        relay: None,
        members: members.collect(),
        cuts: [].into(),
        severed: Vec::new(),
    };
    for _ in 0..100 {
        record.network = Ipv4Addr::new(127, fastrand::u8(1..=254), fastrand::u8(..), 0);
        record.first_port = fastrand::u16(PORTS);
        // Only what listens on every address can be in the way.
        let ports = [Port::Own, Port::Relayed, Port::Peer, Port::RelayedPeer];
        if ports.into_iter().all(|port| TcpListener::bind(record.address(Record::FRONT, port)).is_ok()) {
            return Ok(record);
        }
    }
    bail!("cannot listen on any address of 127.0.0.0/8")
}

/// One without a name gets the first that is neither a member's nor `reserved`.
fn new_node(record: &Record, node: NodeSpec, reserved: &[&str]) -> Result<Member> {
    let is_free = |name: &String| record.position(name).is_err();
    let unnamed = || (1..).map(|n| format!("node-{n}")).find(|name| is_free(name) && !reserved.contains(&&**name));
    let name = node.name.clone().or_else(unnamed).unwrap_or_default();
    spec::node_name(&name).map_err(anyhow::Error::msg)?;
    if !is_free(&name) {
        bail!("the cluster has a node {name} already");
    }
    let number = (Record::FRONT + 1..u8::MAX).find(|number| record.members.iter().all(|it| it.number != *number));
    let number = number.filter(|_| record.of_role(Role::Node).count() < spec::MOST_NODES);
    Ok(Member::new(
        name,
        Role::Node,
        number.with_context(|| format!("a cluster has at most {} nodes", spec::MOST_NODES))?,
        node,
    ))
}

/// Also where a task has taken its own rights to a folder away.
fn remove_folder(dir: &Path) -> Result<()> {
    let remove = || std::fs::remove_dir_all(dir).or_else(|error| if dir.exists() { Err(error) } else { Ok(()) });
    let again = |_| std::process::Command::new("chmod").args(["-R", "u+rwX"]).arg(dir).output().and_then(|_| remove());
    Ok(remove().or_else(again).map_err(files::failed("remove", dir))?)
}

/// Makes a new folder and its missing parents. A task that runs as another user has to pass through, whatever the umask.
fn create_passable(dir: &Path) -> std::io::Result<()> {
    let missing = Vec::from_iter(dir.ancestors().take_while(|folder| !folder.exists()));
    dir.parent().map_or(Ok(()), |parent| DirBuilder::new().recursive(true).mode(0o711).create(parent))?;
    DirBuilder::new().mode(0o711).create(dir)?;
    missing.into_iter().try_for_each(|folder| std::fs::set_permissions(folder, PermissionsExt::from_mode(0o711)))
}
