//! The addresses that Docker has given to containers, for the services and checks whose `addressMode` is `driver`.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::timeout;

use crate::driver::RunId;
use crate::runner::Host;

const ANSWER_WITHIN: Duration = Duration::from_secs(5);

/// A run's number, and its container's address if that has one of its own.
type Located = (u32, Option<IpAddr>);

/// By the allocation's uid, and then by the task.
#[derive(Default)]
pub(crate) struct Containers(Mutex<HashMap<String, HashMap<String, Located>>>);

impl Containers {
    /// Of the task's latest run that has been located.
    pub fn of(&self, uid: &str, task: &str) -> Option<Located> {
        self.0.lock().get(uid)?.get(task).copied()
    }

    pub fn forget(&self, uid: &str) {
        self.0.lock().remove(uid);
    }
}

/// Docker is asked once for each run.
pub(crate) async fn locate(host: &Host, run: &RunId) -> Result<Option<IpAddr>, String> {
    let known = &host.networks.containers;
    if let Some((_, address)) = known.of(&run.allocation, &run.task).filter(|(number, _)| *number == run.number) {
        return Ok(address);
    }
    let answer = timeout(ANSWER_WITHIN, host.drivers.docker.address_of(run)).await;
    let address = answer.map_err(|_| "Docker does not say where its container is")??;
    known.0.lock().entry(run.allocation.clone()).or_default().insert(run.task.clone(), (run.number, address));
    Ok(address)
}
