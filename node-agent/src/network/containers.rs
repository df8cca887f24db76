//! The addresses that Docker has given to containers, for the services and checks whose `addressMode` is `driver`.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::mpsc::UnboundedSender;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::driver::RunId;
use crate::lifecycle::Input;
use crate::runner::Host;

const ANSWER_WITHIN: Duration = Duration::from_secs(5);
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(1);

/// A run's number, and its container's address if that has one of its own.
type Located = (u32, Option<IpAddr>);
/// By the task and the number of its run.
type Searches = HashMap<(String, u32), AbortOnDropHandle<()>>;

/// All are by the allocation's uid.
#[derive(Default)]
pub(crate) struct Containers {
    /// And then by the task.
    located: Mutex<HashMap<String, HashMap<String, Located>>>,
    searches: Mutex<HashMap<String, Searches>>,
    reported: Mutex<HashSet<String>>,
}

impl Containers {
    /// Of the task's latest run that has been located.
    pub fn of(&self, uid: &str, task: &str) -> Option<Located> {
        self.located.lock().get(uid)?.get(task).copied()
    }

    /// It is true once for an allocation.
    pub fn is_first_report(&self, uid: &str) -> bool {
        self.reported.lock().insert(uid.into())
    }

    pub fn forget(&self, uid: &str) {
        self.searches.lock().remove(uid);
        self.reported.lock().remove(uid);
        self.located.lock().remove(uid);
    }
}

/// Looks for just these containers of an allocation, in the background, so that a Docker that hangs holds up no runner.
pub(crate) fn keep_locating(host: &Arc<Host>, uid: &str, runs: Vec<RunId>, wake: &UnboundedSender<Input>) {
    let mut all = host.networks.containers.searches.lock();
    let searches = all.entry(uid.into()).or_default();
    searches.retain(|(task, number), _| runs.iter().any(|run| run.task == *task && run.number == *number));
    for run in runs {
        searches
            .entry((run.task.clone(), run.number))
            .or_insert_with(|| AbortOnDropHandle::new(tokio::spawn(search(host.clone(), run, wake.clone()))));
    }
}

async fn search(host: Arc<Host>, run: RunId, wake: UnboundedSender<Input>) {
    while !wake.is_closed() && locate(&host, &run).await.is_err() {
        sleep(ASK_AGAIN_AFTER).await;
    }
    let _ = wake.unbounded_send(Input::Tick);
}

/// Docker is asked once for each run.
pub(crate) async fn locate(host: &Host, run: &RunId) -> Result<Option<IpAddr>, String> {
    let known = &host.networks.containers;
    if let Some((_, address)) = known.of(&run.allocation, &run.task).filter(|(number, _)| *number == run.number) {
        return Ok(address);
    }
    let answer = timeout(ANSWER_WITHIN, host.drivers.docker.address_of(run)).await;
    let address = answer.map_err(|_| "Docker does not say where its container is")??;
    known.located.lock().entry(run.allocation.clone()).or_default().insert(run.task.clone(), (run.number, address));
    Ok(address)
}
