//! What a runner provides for its tasks. Once, before any of them runs: folders, tokens, volumes and artifacts. Then, for
//! as long as any may run: fresh tokens and templates. And at the end, an orderly leave.

use std::sync::Arc;
use std::time::Duration;

use drover_schemas::template::{Content, Source, SourceKind};
use drover_schemas::{Allocation, Group, Task};
use futures::FutureExt;
use futures::channel::mpsc;
use futures::future::{BoxFuture, join_all};
use futures::stream::FuturesUnordered;
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Host, Published, Runner, SAVE_PATIENCE};
use crate::driver::SetupStep;
use crate::lifecycle::{Failure, Input};
use crate::sources::Heard;
use crate::state::{Record, blocking};
use crate::supply::{self, Courier, Supplies};
use crate::{artifacts, network, sticky, tokens, volumes};

/// After this the plugins go on in the background.
const NETWORK_PATIENCE: Duration = Duration::from_secs(15);
/// The kernel unmounts one thing at a time, so a thread for each allocation that ends would only wait.
static CLEARING: Semaphore = Semaphore::const_new(4);
/// For a turn among those. After this the allocation's end is reported, and its turn still comes.
const CLEARING_PATIENCE: Duration = Duration::from_secs(15);

/// Each part goes on until its guard is dropped.
#[derive(Default)]
pub(super) struct Preparation {
    has_begun: bool,
    is_cleared_up: bool,
    preparing: Option<DropGuard>,
    renewing: Option<DropGuard>,
    supplying: Option<DropGuard>,
    storing: Option<DropGuard>,
    leaving: Option<DropGuard>,
    /// Only if a task is supplied.
    pub supplies: Option<watch::Sender<Arc<Supplies>>>,
}

type Effects = FuturesUnordered<BoxFuture<'static, Input>>;

/// Begins a part when it comes to be wanted, and gives it up when it no longer is.
fn keep<F>(part: &mut Option<DropGuard>, is_wanted: bool, effects: &Effects, begin: impl FnOnce() -> F)
where
    F: Future<Output = Input> + Send + 'static,
{
    if !is_wanted {
        *part = None;
    } else if part.is_none() {
        let end = CancellationToken::new();
        *part = Some(end.clone().drop_guard());
        effects.push(end.run_until_cancelled_owned(begin()).map(|input| input.unwrap_or(Input::Tick)).boxed());
    }
}

pub(super) fn uses_storage(group: &Group) -> bool {
    !group.volumes.is_empty() || group.plugins().next().is_some()
}

impl Runner {
    /// Before the first turn, so that checks and reports know what an earlier agent has delivered.
    pub(super) async fn take_up(&mut self) {
        let Record { allocation, machine, .. } = self.steward.record();
        self.host.cores.note(allocation, machine.is_over());
        if allocation.spec.group.network.is_some() {
            let (host, uid) = (self.host.clone(), self.uid.clone());
            let _ = timeout(SAVE_PATIENCE, blocking(move || network::recall(&host, &uid))).await;
        }
        if !allocation.spec.group.tasks.iter().any(Task::is_supplied) {
            return;
        }
        let (host, uid, allocation) = (self.host.clone(), self.uid.clone(), allocation.clone());
        let is_going = machine.is_prepared() && !machine.is_over();
        let restore = blocking(move || {
            // A boot takes the memory with it.
            if is_going {
                supply::provide_memory(&host.dir, &uid, &allocation.spec.group);
            }
            Supplies::restore(&host.dir, &uid, host.boot.clone())
        });
        let restored = timeout(SAVE_PATIENCE, restore).await.ok().and_then(Result::ok).unwrap_or_default();
        self.preparation.supplies = Some(watch::Sender::new(restored.into()));
    }

    pub(super) fn supplies(&self) -> Option<Arc<Supplies>> {
        self.preparation.supplies.as_ref().map(|supplies| supplies.borrow().clone())
    }

    pub(super) fn provide(&mut self, inputs: &mpsc::UnboundedSender<Input>, published: &watch::Sender<Published>) {
        let (Record { allocation, machine, .. }, state, effects) =
            (self.steward.record(), &mut self.preparation, &self.effects);
        let (own, is_going) = (|| (self.host.clone(), allocation.clone()), machine.is_prepared() && !machine.is_over());
        state.has_begun |= machine.needs_preparing();
        keep(&mut state.preparing, machine.needs_preparing(), effects, || prepare(own(), inputs.clone()));
        let half_life = tokens::half_life(allocation);
        keep(&mut state.renewing, is_going && half_life.is_some(), effects, || {
            let (host, allocation) = own();
            tokens::keep_fresh(host, allocation, half_life.unwrap_or_default(), !state.has_begun).map(|()| Input::Tick)
        });
        if let Some(supplies) = &state.supplies {
            keep(&mut state.supplying, is_going, effects, || {
                let ((host, allocation), published) = (own(), published.subscribe());
                Courier { host, allocation, published, supplies: supplies.clone(), inputs: inputs.clone() }.run()
            });
        }
        keep(&mut state.storing, is_going && uses_storage(&allocation.spec.group), effects, || tend_storage(own()));
        keep(&mut state.leaving, machine.is_leaving(), effects, || leave(own(), machine.is_ending()));
    }

    /// Before its end is reported, so that a successor meets none of it.
    pub(super) async fn clear_up(&mut self) {
        let Record { allocation, machine, .. } = self.steward.record();
        let (group, has_network) = (&allocation.spec.group, allocation.spec.group.network.is_some());
        let has_traces = self.preparation.supplies.is_some() || group.plugins().next().is_some() || has_network;
        if machine.is_over() {
            self.host.cores.note(allocation, true);
        }
        if !has_traces || !machine.is_over() || std::mem::replace(&mut self.preparation.is_cleared_up, true) {
            return;
        }
        self.effects.clear();
        if has_network {
            let _ = timeout(NETWORK_PATIENCE, Box::pin(network::withdraw(&self.host, allocation))).await;
        }
        let (host, uid, allocation) = (self.host.clone(), self.uid.clone(), allocation.clone());
        let clear = move || {
            supply::wipe(&host.dir, &uid, &allocation.spec.group);
            volumes::dismiss_plugins(&host, &allocation);
        };
        let in_turn = tokio::spawn(async {
            let _turn = CLEARING.acquire().await;
            let _ = timeout(SAVE_PATIENCE, blocking(clear)).await;
        });
        let _ = timeout(CLEARING_PATIENCE, in_turn).await;
    }
}

async fn prepare((host, allocation): (Arc<Host>, Arc<Allocation>), inputs: mpsc::UnboundedSender<Input>) -> Input {
    if let Err(failure) = host.disk.prepare(&allocation).await {
        return Input::Prepared(Err(failure));
    }
    for event in sticky::events(&host.dir, &allocation).await {
        let _ = inputs.unbounded_send(event);
    }
    let say =
        |reason: &str, message: String| drop(inputs.unbounded_send(Input::Hindered(Failure::new(reason, message))));
    // Boxed, since most allocations are done with these at once.
    Box::pin(tokens::deliver(&host, &allocation, |cause| say("AwaitingToken", cause))).await;
    Box::pin(volumes::obtain_all(&host, &allocation, &|SetupStep { reason, message }| say(&reason, message))).await;
    let downloaded = Box::pin(artifacts::provide(&host, &allocation, |step| say("Downloading", step))).await;
    Input::Prepared(downloaded.map_err(|cause| Failure::new("ArtifactFailed", cause)))
}

/// Keeps its plugins known, and watches over its claims.
async fn tend_storage((host, allocation): (Arc<Host>, Arc<Allocation>)) -> Input {
    let uid = allocation.metadata.uid.as_deref().unwrap_or_default();
    let plugins = allocation.spec.group.tasks.iter().filter_map(|task| {
        Some(host.volumes.plugins.keep(task.csi_plugin.as_ref()?, host.dir.plugin_socket(uid, &task.name)))
    });
    let for_ever = join_all(plugins).then(|_| std::future::pending());
    tokio::select! {
        failure = volumes::await_seizure(&host, &allocation) => Input::Seized(failure),
        never = for_ever => never,
    }
}

/// An instance that is only restarted can stay listed as unhealthy, which brings it no traffic either.
async fn leave((host, allocation): (Arc<Host>, Arc<Allocation>), is_ending: bool) -> Input {
    let (spec, namespace) = (&allocation.spec, allocation.metadata.namespace.as_deref().unwrap_or_default());
    for service in &spec.group.services {
        let own = (&*spec.node_name, host.endpoint_of_service(&allocation, service));
        let source = Source { kind: SourceKind::Service, name: service.name.clone() };
        let is_unlisted = |heard: &Option<Heard>| match heard.as_ref().map(|heard| &heard.content) {
            Some(Content::Service(listed)) => {
                listed.instances().filter(|it| it.is_healthy || is_ending).all(|it| (it.node, it.endpoint) != own)
            }
            other => other.is_some(),
        };
        let mut subscription = host.sources.follow(&host.credential, namespace, &source);
        let _ = subscription.heard.wait_for(is_unlisted).await;
    }
    volumes::await_consumers(&host, &allocation).await;
    Input::Parted
}
