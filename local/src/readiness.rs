//! Waits for members to come up, and says why if one does not.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use drover_client::{Access, Client};
use drover_schemas::Node;
use serde::de::DeserializeOwned;

use crate::record::{Member, Port, Role};
use crate::{Cluster, Progress, State};

const READY_WITHIN: Duration = Duration::from_secs(90);
const LOOK_EVERY: Duration = Duration::from_millis(20);
/// Asking Docker takes a process.
const LOOKS_PER_STATE: u32 = 25;

/// Runs requests to their end, for callers that have no runtime.
pub(crate) struct Caller(tokio::runtime::Runtime);

impl Caller {
    pub fn new() -> Result<Self> {
        Ok(Self(tokio::runtime::Builder::new_current_thread().enable_all().build()?))
    }

    pub fn call<T: DeserializeOwned>(&self, access: Access, method: &str, path: &str) -> Result<T> {
        self.0.block_on(async {
            Ok(Client::new(access)?.fetch(Client::request(method.parse()?, path, None::<&()>)?).await?)
        })
    }
}

impl Cluster {
    /// Starts or restarts these members, each after those that it needs, and waits for all that can become ready.
    pub fn bring_up(&mut self, names: &[String], progress: Progress<'_>) -> Result<()> {
        let caller = Caller::new()?;
        for role in [Role::Etcd, Role::Server, Role::Node] {
            let (mut started, mut waiting) = (Vec::new(), Vec::new());
            for name in self.names_of(role).into_iter().filter(|name| names.contains(name)) {
                progress(None)?;
                let member = self.member(&name)?;
                let is_counted = match role {
                    Role::Etcd => true,
                    Role::Server => false,
                    Role::Node => self.log(&name).exists() && self.can_serve(member, &[]),
                };
                let earlier = if is_counted { self.times_ready(member, &caller) } else { 0 };
                self.restart(&name)?;
                started.push((name, earlier));
            }
            for (name, earlier) in &started {
                match self.member(name)? {
                    member if self.can_serve(member, &started) => waiting.push((member, *earlier)),
                    _ if role == Role::Node => progress(Some(&format!("{name} waits for a server")))?,
                    _ if self.record.is_cut_off(name) => progress(Some(&format!("{name} is still cut off")))?,
                    _ => progress(Some(&format!("{name} waits for a quorum of etcd")))?,
                }
            }
            self.await_ready(waiting, &caller, progress)?;
        }
        Ok(())
    }

    /// Those that have just been `started` count as running, so that one that exits is reported as that.
    pub(crate) fn can_serve(&self, member: &Member, started: &[(String, u64)]) -> bool {
        let is_started = |other: &Member| started.iter().any(|(name, _)| *name == other.name);
        self.record.can_serve(member, &|other| is_started(other) || self.state(other) == State::Running)
    }

    /// Each member comes with how often it had been ready before this start.
    fn await_ready(&self, mut waiting: Vec<(&Member, u64)>, caller: &Caller, progress: Progress<'_>) -> Result<()> {
        let deadline = Instant::now() + READY_WITHIN;
        for look in 1.. {
            for (member, _) in waiting.extract_if(.., |(member, earlier)| self.times_ready(member, caller) > *earlier) {
                progress(Some(&format!("{} is ready", member.name)))?;
            }
            let Some((first, _)) = waiting.first() else { break };
            if look % LOOKS_PER_STATE == 0 {
                waiting.iter().try_for_each(|(member, _)| self.require_alive(member))?;
            }
            if Instant::now() > deadline {
                bail!("{} is not ready after {READY_WITHIN:?}: {}", first.name, self.last_words(first));
            }
            progress(None)?;
            std::thread::sleep(LOOK_EVERY);
        }
        Ok(())
    }

    fn require_alive(&self, member: &Member) -> Result<()> {
        if self.state(member) == State::Exited {
            let signal = self.exit_status(&member.name).filter(|status| status.code().is_none());
            let how = signal.map(|status| format!(" with {status}")).unwrap_or_default();
            bail!("{} has exited{how}: {}", member.name, self.last_words(member));
        }
        Ok(())
    }

    /// A log and a Node outlast a start, so they are counted. A server has 1 while it answers.
    fn times_ready(&self, member: &Member, caller: &Caller) -> u64 {
        let ask = || match member.role {
            Role::Etcd => {
                let log = std::fs::read(self.log(&member.name))?;
                Ok(String::from_utf8_lossy(&log).matches("ready to serve client requests").count() as u64)
            }
            Role::Server => {
                let access = Access::from_kubeconfig(&self.dir.join(&member.name).join("kubeconfig"))?;
                let servers = vec![self.record.address(member.number, Port::Own).into()];
                let trust = drover_client::Trust::Pinned(self.join_token(member)?.authority_hash);
                caller.call::<serde_json::Value>(Access { servers, trust, ..access }, "GET", "/version").map(|_| 1)
            }
            Role::Node => self.call_node::<Node>(caller, "GET", &member.name).map(|node| node.status.session),
        };
        ask().unwrap_or(0)
    }

    pub(crate) fn call_node<T: DeserializeOwned>(&self, caller: &Caller, method: &str, name: &str) -> Result<T> {
        caller.call(Access::from_kubeconfig(&self.kubeconfig())?, method, &format!("/apis/drover.dev/v1/nodes/{name}"))
    }

    pub(crate) fn join_token(&self, server: &Member) -> Result<drover_client::JoinToken> {
        std::fs::read_to_string(self.dir.join(&server.name).join("join-token"))?.parse().map_err(anyhow::Error::msg)
    }

    pub fn last_words(&self, member: &Member) -> String {
        let log = std::fs::read(self.log(&member.name)).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let complaint = log.lines().rev().take(10).find(|line| line.starts_with("error"));
        format!("{:.400}", complaint.or(log.lines().next_back()).unwrap_or("it has said nothing"))
    }
}
