//! What an agent hears of Secrets, Services and the Volume, and the templates that it renders from them.

use std::net::SocketAddr;
use std::sync::Arc;

use drover_node_agent::steward::{Input, Record};
use drover_schemas::template::{Content, Contents, Source, SourceKind};
use drover_schemas::{Allocation, Volume};

use super::Simulation;
use super::agent::AgentEvent;
use crate::guarantees::render;

/// What an agent has last heard.
#[derive(Default)]
pub(super) struct Sources {
    contents: Option<Arc<Contents>>,
    pub volume: Option<Arc<Volume>>,
    is_notified: bool,
}

/// What has been done for one allocation.
#[derive(Default)]
pub(super) struct Supplies {
    has_recalled: bool,
    rendered_from: Option<Arc<Contents>>,
}

pub(super) fn endpoint(node: usize, allocation: &Allocation) -> SocketAddr {
    let port = allocation.spec.ports.values().next().copied().unwrap_or(0);
    ([10, 0, 0, u8::try_from(node + 1).unwrap_or(0)], port).into()
}

fn reads_sources(allocation: &Allocation) -> bool {
    let group = &allocation.spec.group;
    !group.services.is_empty() || !group.volumes.is_empty() || group.tasks.iter().any(|task| task.is_supplied())
}

impl Simulation {
    pub(super) fn notify_of_sources(&mut self, node: usize) {
        if self.nodes[node].agent.as_mut().is_some_and(|it| !std::mem::replace(&mut it.sources.is_notified, true)) {
            let delay = self.latency();
            self.tell_agent(node, delay, AgentEvent::Sources);
        }
    }

    pub(super) fn hear_sources(&mut self, node: usize) {
        if !self.is_connected(node) || self.nodes[node].stalled > 0 {
            return self.tell_agent(node, 1000, AgentEvent::Sources);
        }
        let Some(agent) = &mut self.nodes[node].agent else { return };
        agent.sources =
            Sources { contents: Some(self.store.contents.clone()), volume: self.store.volume(), is_notified: false };
        let readers = agent.wards.iter().filter(|(_, ward)| {
            let record = ward.steward.as_ref().map(|steward| steward.record());
            record.is_some_and(|it| !it.machine.is_over() && reads_sources(&it.allocation))
        });
        Vec::from_iter(readers.map(|(uid, _)| uid.clone())).iter().for_each(|uid| self.wake_steward(node, uid));
    }

    /// Renders the allocation's templates if their sources have changed, and sees it leave its Services. A result
    /// serves as its own revision.
    pub(super) fn supply(&mut self, node: usize, record: &Record, supplies: &mut Supplies) -> Vec<Input> {
        let (Record { allocation, machine, .. }, own) = (record, &mut self.nodes[node]);
        let (uid, mut inputs) = (allocation.metadata.uid.as_deref().unwrap_or_default(), Vec::new());
        if !std::mem::replace(&mut supplies.has_recalled, true) {
            let earlier = own.host.delivered.iter().filter(|((own, _), _)| own == uid);
            inputs.extend(earlier.map(|((_, task), it)| Input::Supplied { task: task.clone(), revision: it.clone() }));
        }
        let Some(contents) = own.agent.as_ref().and_then(|agent| agent.sources.contents.clone()) else { return inputs };
        let is_new = supplies.rendered_from.as_ref().is_none_or(|known| !Arc::ptr_eq(known, &contents));
        if is_new && machine.is_prepared() && !machine.is_over() {
            for task in &allocation.spec.group.tasks {
                let Some(revision) = render(task, &contents) else { continue };
                own.host.delivered.insert((uid.into(), task.name.clone()), revision.clone());
                inputs.push(Input::Supplied { task: task.name.clone(), revision });
            }
            supplies.rendered_from = Some(contents.clone());
        }
        let gets_traffic = |name: &String| match contents.get(&Source { kind: SourceKind::Service, name: name.clone() })
        {
            Some(Content::Service(listed)) => {
                listed.instances().any(|it| it.is_healthy && it.endpoint == endpoint(node, allocation))
            }
            _ => false,
        };
        if machine.is_leaving() && !allocation.spec.group.services.iter().any(|service| gets_traffic(&service.name)) {
            inputs.push(Input::Parted);
        }
        inputs
    }
}
