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
    pub(crate) fn await_ready(&self, mut waiting: Vec<&Member>, progress: Progress<'_>) -> Result<()> {
        let (caller, deadline) = (Caller::new()?, Instant::now() + READY_WITHIN);
        for look in 1.. {
            for member in waiting.extract_if(.., |member| self.is_ready(member, &caller)) {
                progress(Some(&format!("{} is ready", member.name)))?;
            }
            let Some(first) = waiting.first() else { break };
            if look % LOOKS_PER_STATE == 0
                && let Some(member) = waiting.iter().find(|member| self.state(member) == State::Exited)
            {
                let signal = self.exit_status(&member.name).filter(|status| status.code().is_none());
                let how = signal.map(|status| format!(" with {status}")).unwrap_or_default();
                bail!("{} has exited{how}: {}", member.name, self.last_words(member));
            }
            if Instant::now() > deadline {
                bail!("{} is not ready after {READY_WITHIN:?}: {}", first.name, self.last_words(first));
            }
            progress(None)?;
            std::thread::sleep(LOOK_EVERY);
        }
        Ok(())
    }

    fn is_ready(&self, member: &Member, caller: &Caller) -> bool {
        let ask = || match member.role {
            Role::Etcd => {
                Ok(std::fs::read_to_string(self.log(&member.name))?.contains("ready to serve client requests"))
            }
            Role::Server => {
                let access = Access::from_kubeconfig(&self.dir.join(&member.name).join("kubeconfig"))?;
                let servers = vec![self.record.address(member.number, Port::Own).into()];
                let trust = drover_client::Trust::Pinned(self.join_token(member)?.authority_hash);
                caller.call::<serde_json::Value>(Access { servers, trust, ..access }, "GET", "/version").map(|_| true)
            }
            Role::Node => {
                let path = format!("/apis/drover.dev/v1/nodes/{}", member.name);
                caller
                    .call::<Node>(Access::from_kubeconfig(&self.kubeconfig())?, "GET", &path)
                    .map(|it| it.status.is_ready())
            }
        };
        ask().unwrap_or(false)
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
