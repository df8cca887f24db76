//! What keeps a group from the nodes, in numbers and in words.

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_schemas::{Cpu, Memory};

use super::Obstacle;
use crate::view::{Handle, NodeRecord, Template};
use crate::{Plan, View};

/// How many nodes each cause rules out.
#[derive(Default)]
pub(in crate::job) struct RuledOut {
    nodes: BTreeMap<Obstacle, u32>,
    /// The node that passes the most tests, by its first obstacle and by how much it has free of what it lacks.
    nearest: Option<(Obstacle, u64, Arc<Handle>)>,
    /// What rules them all out, if the namespace's quota does.
    pub quota: Option<String>,
    /// Names a job that is ahead in the queue, if this one would have room but for what that has reserved.
    pub behind: Option<String>,
}

impl RuledOut {
    pub fn add(&mut self, node: &NodeRecord, obstacle: Obstacle, free: u64) {
        *self.nodes.entry(obstacle).or_default() += 1;
        if self.nearest.as_ref().is_none_or(|(known, most, _)| (obstacle, free) > (*known, *most)) {
            self.nearest = Some((obstacle, free, node.handle.clone()));
        }
    }

    pub(super) fn has(&self, obstacle: Obstacle) -> bool {
        self.nodes.contains_key(&obstacle)
    }

    pub(super) fn forget_passed_over(&mut self) {
        self.nodes.retain(|obstacle, _| !matches!(obstacle, Obstacle::Volume(..) | Obstacle::DistinctProperty(_)));
    }

    pub fn nearest_miss(&self, view: &View, template: &Template) -> String {
        let nearest = self.nearest.as_ref().filter(|_| self.quota.is_none());
        let Some((obstacle, free, node)) =
            nearest.and_then(|(it, free, node)| Some((*it, *free, view.nodes.get(&node.name)?)))
        else {
            return String::new();
        };
        let lack = match obstacle {
            Obstacle::Cpu => format!("has {} of CPU free", Cpu(free)),
            Obstacle::Memory => format!("has {} of memory free", Memory(free >> 20 << 20)),
            Obstacle::Constraint(position) => {
                let key = &template.group.constraints[position].key;
                node.labels.get(key).map_or_else(|| format!("has no label {key}"), |value| format!("has {key}={value}"))
            }
            Obstacle::Driver(driver) => match node.status.drivers.get(driver.name()) {
                Some(status) => format!("cannot use {}: {:.200}", driver.name(), status.message),
                None => format!("does not offer {}", driver.name()),
            },
            Obstacle::Network
                if let Some(status) =
                    template.group.network.as_ref().and_then(|it| node.status.network_modes.get(&it.mode)) =>
            {
                format!("cannot use {}: {:.200}", obstacle.describe(template), status.message)
            }
            _ => format!("is ruled out by {}", obstacle.describe(template)),
        };
        format!("{}, which {lack}", node.handle.name)
    }

    pub fn counts(&self, template: &Template) -> BTreeMap<String, u32> {
        self.nodes.iter().map(|(obstacle, nodes)| (obstacle.describe(template), *nodes)).collect()
    }

    pub fn message(&self, template: &Template) -> String {
        let describe =
            |(obstacle, nodes): (&Obstacle, &u32)| format!("{} rules out {nodes}", obstacle.describe(template));
        let causes = self.nodes.iter().map(describe).collect::<Vec<_>>().join(", ");
        let lack = match self.nodes.values().sum() {
            _ if let Some(refusal) = &self.quota => refusal.clone(),
            0 => "no node has joined the cluster".into(),
            1u32 => format!("the only node does not fit: {causes}"),
            total => format!("none of {total} nodes fits: {causes}"),
        };
        match &self.behind {
            Some(job) => format!("it waits behind {job}, which is ahead in the queue; {lack}"),
            None => lack,
        }
    }

    /// Has the job planned again when something changes that could help.
    pub fn await_change(&self, template: &Template, plan: &mut Plan) {
        plan.interest.nodes = true;
        plan.interest.labels.extend(template.constrained_labels());
        plan.interest.room |= self.quota.is_some() || self.nodes.keys().any(|obstacle| obstacle.is_lack_of_room());
    }
}
