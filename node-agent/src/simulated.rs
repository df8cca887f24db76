//! A node without a machine, so that one process can hold thousands.
//!
//! Its credential, connection, heartbeats, watch, runners and reports are the agent's own. Its tasks are no processes,
//! and it has no disk: a task runs at once and until it is stopped, or succeeds at once if its command is `true`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use drover_client::{JoinToken, ServerUrl};
use drover_schemas::protocol::Usage;
use drover_schemas::{Allocation, Capacity, DriverStatus, NodeStatus, Time, names};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::StartError;
use crate::credential::Credential;
use crate::driver::{
    Docker, Driver, Drivers, Exit, ExitStatus, Order, Outcome, Permissions, Processes, Progress, Report, RunId,
    RunSpec, Spawner, Terminal,
};
use crate::identity::Identity;
use crate::lifecycle::Failure;
use crate::reporter::Reporter;
use crate::runner::{Host, Mode};
use crate::session::{Profile, Session};
use crate::state::{DataDir, Disk, Record, Restored};
use crate::sync::Allocations;

const SIMULATED: &str = "the node is simulated";

/// Is given the environment of each task that is launched. What it returns is dropped when the task ends.
pub type Witness = Arc<dyn Fn(&BTreeMap<String, String>) -> Box<dyn Send> + Send + Sync>;

#[derive(Clone)]
pub struct Config {
    pub name: String,
    pub servers: Vec<ServerUrl>,
    pub token: JoinToken,
    pub labels: BTreeMap<String, String>,
    pub capacity: Capacity,
    pub witness: Witness,
}

/// It offers `raw_exec`. Dropping it is the node's death.
pub struct Node {
    ready: watch::Receiver<bool>,
    _parts: JoinSet<()>,
}

impl Node {
    pub fn start(Config { name, servers, token, labels, capacity, witness }: Config) -> Result<Self, StartError> {
        // Nothing can be found or made below it.
        let (dir, boot) = (DataDir(PathBuf::from("/dev/null")), String::from("simulated"));
        let identity = Identity::new(name.clone(), &token).map_err(|error| StartError::Refused(error.to_string()))?;
        let credential = Credential::new(dir.0.clone(), identity, &servers, token.token)?;
        let (client, raw_exec) = (credential.client.clone(), drover_schemas::Driver::RawExec);
        let (reporter, reporting) = Reporter::new(client.clone());
        let processes = Processes {
            isolated: false,
            hidden: Vec::new(),
            cgroups: Arc::new(Err(SIMULATED.into())),
            spawner: Arc::new(Spawner::new(dir.0.clone())),
            boot: boot.clone(),
            node: name.clone(),
        };
        let docker = Docker::new(
            dir.images(),
            name.clone(),
            boot.clone(),
            Permissions::default(),
            Vec::new(),
            processes.spawner.clone(),
        );
        let host = Arc::new(Host {
            credential,
            dir,
            disk: Arc::new(NoDisk),
            boot,
            drivers: Drivers {
                stand_in: Some(Arc::new(Pretence(witness))),
                ..Drivers::new(processes, docker, vec![raw_exec])
            },
            inherited: BTreeMap::new(),
            reporter,
            mode: watch::Sender::new(Mode::Working),
            addresses: Default::default(),
            sources: Default::default(),
            artifacts: Default::default(),
            volumes: Default::default(),
            networks: Default::default(),
            cores: Default::default(),
            devices: Vec::new(),
            complaints: Default::default(),
            contact: Default::default(),
            pressure: Default::default(),
        });
        let status = NodeStatus {
            capacity,
            drivers: [(raw_exec.name().into(), DriverStatus { healthy: true, message: String::new() })].into(),
            agent_version: env!("CARGO_PKG_VERSION").into(),
            spec_level: drover_schemas::SPEC_LEVEL,
            ..NodeStatus::default()
        };
        let facts = [(names::NAME_LABEL.into(), name)].into();
        let session = Arc::new(Session {
            client,
            first_labels: labels,
            profile: watch::channel(Profile {
                facts,
                status,
                complaints: Vec::new(),
                disk_pressure: None,
                shortage: None,
            })
            .1,
            allocations: Allocations::restore(host.clone(), Restored::default()),
            host,
            ready: watch::Sender::new(false),
            is_leaving: false.into(),
        });
        let (ready, mut parts) = (session.ready.subscribe(), JoinSet::new());
        parts.spawn(reporting);
        parts.spawn(session.clone().keep());
        parts.spawn(session.follow_allocations());
        Ok(Self { ready, _parts: parts })
    }

    /// Whether it has joined, and the server last had it down as ready.
    pub fn is_ready(&self) -> bool {
        *self.ready.borrow()
    }
}

struct NoDisk;

#[async_trait::async_trait]
impl Disk for NoDisk {
    async fn save(&self, record: Record) -> Result<Record, String> {
        Ok(record)
    }

    async fn prepare(&self, _: &Allocation) -> Result<(), Failure> {
        Ok(())
    }

    async fn forget(&self, _: &str) {}

    async fn traces(&self) -> BTreeSet<String> {
        BTreeSet::new()
    }
}

struct Pretence(Witness);

#[async_trait::async_trait]
impl Driver for Pretence {
    async fn run(
        &self,
        _: RunId,
        spec: Option<RunSpec>,
        mut orders: watch::Receiver<Order>,
        report: Report<'_>,
    ) -> Outcome {
        let launch = |spec: RunSpec| (self.0(&spec.env), spec.task.config.command.as_deref() != Some("true"));
        let Some((_running, stays)) = spec.filter(|_| *orders.borrow() == Order::Run).map(launch) else {
            return Outcome::cancelled();
        };
        report(Progress::Started { pid: 1, at: Time::now() });
        if stays {
            let _ = orders.wait_for(|order| *order != Order::Run).await;
        }
        Outcome::Exited(Exit { status: ExitStatus::Code(0), stopped: stays, at: Time::now(), out_of_memory: false })
    }

    async fn probe(&self) -> Result<(), String> {
        Ok(())
    }

    async fn exec(&self, _: RunId, _: RunSpec, _: Terminal) -> Result<i32, String> {
        Err(SIMULATED.into())
    }

    async fn usage(&self, _: RunId) -> Result<Usage, String> {
        Err(SIMULATED.into())
    }

    async fn confine(&self, _: RunId, _: &drover_schemas::IndexSet) -> Result<(), String> {
        Err(SIMULATED.into())
    }

    async fn signal(&self, _: RunId, _: drover_schemas::Signal) -> Result<(), String> {
        Err(SIMULATED.into())
    }
}
