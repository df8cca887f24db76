//! An agent's side of the claims on a host Volume: it waits for one, and releases it when its processes are gone.

use drover_node_agent::steward::SetupStep;
use drover_schemas::Allocation;
use drover_schemas::protocol::{Verb, Write};

use super::Simulation;

pub(super) fn is_claimed_by(allocation: &Allocation) -> bool {
    !allocation.spec.group.volumes.is_empty()
}

impl Simulation {
    pub(super) fn awaited_volume(&self, node: usize, allocation: &Allocation) -> Option<SetupStep> {
        let volume = self.nodes[node].agent.as_ref().and_then(|agent| agent.sources.volume.as_ref());
        let mut claims = volume.into_iter().flat_map(|volume| &volume.status.claims);
        let has_claim = claims.any(|claim| Some(&claim.uid) == allocation.metadata.uid.as_ref() && !claim.released);
        (is_claimed_by(allocation) && !has_claim).then(|| SetupStep::new("AwaitingVolume", "waiting for its claim"))
    }

    pub(super) fn release_claims(&mut self, node: usize) {
        let own = &self.nodes[node];
        let Some(agent) = own.agent.as_ref().filter(|agent| agent.cursor.is_some()) else { return };
        let Some(volume) = self.store.volume().filter(|_| self.is_connected(node)) else { return };
        let may_be_running = |uid: &str| {
            let steward = agent.wards.get(uid).and_then(|ward| ward.steward.as_ref());
            steward.is_some_and(|it| !it.record().machine.is_over() || !it.is_saved())
        };
        let mut status = volume.status.clone();
        let ended =
            status.claims.iter_mut().filter(|it| it.node == own.name && !it.released && !may_be_running(&it.uid));
        let ended: Vec<String> = ended
            .map(|claim| {
                claim.released = true;
                claim.uid.clone()
            })
            .collect();
        if !ended.is_empty() {
            self.kill_processes(node, |(uid, ..)| ended.contains(uid));
            self.write(&Write::to(&*volume, Verb::SetStatus, status));
        }
    }
}
