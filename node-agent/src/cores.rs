//! Keeps other tasks off the cores that some have reserved. It does nothing on a node where none is.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use drover_schemas::{Allocation, IndexSet, Task, TaskState};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::driver::RunId;
use crate::runner::{Host, Published};
use crate::sync::Allocations;

/// For a run that was being launched when the reservations changed.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(2);
const ANSWER_WITHIN: Duration = Duration::from_secs(2);

pub(crate) struct Cores {
    all: IndexSet,
    /// By the uid of the allocation.
    reserved: watch::Sender<BTreeMap<String, IndexSet>>,
}

impl Default for Cores {
    fn default() -> Self {
        let own = sched_getaffinity(Pid::this()).unwrap_or_default();
        let all = (0..CpuSet::count()).filter(|cpu| own.is_set(*cpu) == Ok(true)).flat_map(u32::try_from).collect();
        Self { all, reserved: watch::Sender::default() }
    }
}

impl Cores {
    pub fn note(&self, allocation: &Allocation, is_over: bool) {
        let own = allocation.spec.grants.values().fold(IndexSet::default(), |all, grant| all.union(&grant.cores));
        if let Some(uid) = allocation.metadata.uid.as_ref().filter(|_| !own.is_empty()) {
            self.reserved.send_if_modified(|all| match is_over {
                true => all.remove(uid).is_some(),
                false => all.insert(uid.clone(), own).is_none(),
            });
        }
    }

    /// `None` if it may run on any.
    pub fn of(&self, allocation: &Allocation, task: &Task) -> Option<IndexSet> {
        let own = allocation.spec.grants.get(&task.name).map(|grant| grant.cores.clone());
        own.filter(|own| !own.is_empty()).or_else(|| self.shared())
    }

    fn shared(&self) -> Option<IndexSet> {
        let reserved = self.reserved.borrow();
        let rest = || reserved.values().fold(self.all.clone(), |rest, own| rest.without(own));
        (!reserved.is_empty()).then(rest).filter(|rest| !rest.is_empty())
    }
}

/// Of one thread, and of those that it starts later.
pub(crate) fn pin(thread: Pid, cpus: &IndexSet) -> nix::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().try_for_each(|cpu| set.set(cpu as usize))?;
    sched_setaffinity(thread, &set)
}

pub(crate) async fn keep(host: Arc<Host>, allocations: Arc<Allocations>) {
    let (mut changes, mut applied) = (host.cores.reserved.subscribe(), HashMap::new());
    loop {
        // One more look follows the last release.
        if changes.borrow().is_empty() && applied.is_empty() {
            let _ = changes.changed().await;
        } else {
            let _ = timeout(LOOK_AGAIN_AFTER, changes.changed()).await;
        }
        let (shared, mut current) = (host.cores.shared(), HashMap::new());
        let cpus = shared.as_ref().unwrap_or(&host.cores.all);
        for (uid, published) in allocations.all_published() {
            let Published { allocation, status, runs, .. } = published.borrow().clone();
            for task in allocation.spec.group.tasks.iter().filter(|task| task.resources.cores == 0) {
                let Some(number) = runs.get(&task.name).copied() else { continue };
                let (key, dir) = ((uid.clone(), task.name.clone(), number), host.dir.runs(&uid));
                let is_running = status.tasks.iter().any(|it| it.name == task.name && it.state == TaskState::Running);
                let (id, driver) = (
                    RunId { allocation: uid.clone(), task: task.name.clone(), number, dir },
                    host.drivers.get(task.driver),
                );
                let is_done = applied.get(&key).is_some_and(|it: &Option<IndexSet>| it.as_ref() == Some(cpus))
                    || (is_running && matches!(timeout(ANSWER_WITHIN, driver.confine(id, cpus)).await, Ok(Ok(()))));
                current.insert(key, is_done.then(|| cpus.clone()));
            }
        }
        applied = if shared.is_none() && current.values().all(Option::is_some) { HashMap::new() } else { current };
    }
}
