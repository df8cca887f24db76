//! Which slots a group should have.
//!
//! The slots of a system or sysbatch job are nodes. For one plan they are numbered, so that the rest of the planner
//! knows only numbers, and their history is stored by name.

use std::collections::{BTreeSet, HashMap, HashSet};

use drover_schemas::{Group, GroupStatus, IndexSet, JobPhase, SlotHistory};

use super::scaling;
use crate::Plan;
use crate::job::Context;
use crate::job::placement::{RuledOut, lacking_host_volume, suitability};
use crate::job::rollout::GroupCourse;
use crate::view::{AllocationRecord, NodeRecord};

/// How many nodes that have left the cluster a group remembers, in case they come back.
const MOST_DEPARTED: usize = 5000;

#[derive(Default)]
pub(super) struct Roster<'a> {
    /// The slots that the spec asks for, whether or not the job is stopped.
    pub desired: IndexSet,
    /// Slots that are left as they are: nodes that still have an allocation, and could not take its successor.
    pub parked: IndexSet,
    /// By their numbers, which follow their names. `None` where `count` makes the slots.
    pub nodes: Option<Vec<&'a str>>,
    pub ruled_out: RuledOut,
}

impl<'a> Roster<'a> {
    pub fn counted(context: &Context<'a>, group: &Group, course: GroupCourse<'_>, stored: &GroupStatus) -> Self {
        let (spec, count) = (context.job.spec(), group.count());
        // The indexes of a batch job are its work, and none stands for another.
        let desired = match spec.job_type.is_finite() || spec.stop {
            true => IndexSet::below(count),
            false => scaling::resized(context, group, course.target.template, stored),
        };
        Self { desired, ..Self::default() }
    }

    pub fn per_node(
        context: &Context<'a>,
        course: GroupCourse<'_>,
        is_proven: bool,
        stored: &'a SlotHistory,
        plan: &mut Plan,
    ) -> Self {
        let (Context { view, job, .. }, newest) = (context, course.newest.template);
        let allocations = context.allocations_of(&newest.group.name);
        let is_finite = job.spec().job_type.is_finite();
        let settled = stored.completed_nodes.iter().chain(&stored.exhausted_nodes);
        let settled: HashSet<&str> =
            settled.filter(|_| is_finite && stored.hash == newest.process_hash).map(String::as_str).collect();
        let present = allocations.iter().filter(|it| it.should_run() || it.may_return());
        let present: HashMap<&str, &AllocationRecord> = present.map(|it| (&*it.spec.node_name, *it)).collect();
        let names = view.nodes.names().chain(allocations.iter().map(|it| &it.spec.node_name)).map(String::as_str);
        let names = Vec::from_iter(names.chain(settled.iter().copied()).collect::<BTreeSet<&str>>());
        // A run that was launched for one occasion does not come to life again for a node that joins later.
        let is_over = job.parent.is_some() && job.is_finished() && job.status.phase != JobPhase::Stopped;

        let mut roster = Self::default();
        for (index, name) in (0..).zip(&names) {
            let (node, allocation) = (view.nodes.get(name), present.get(name));
            let obstacle = node.map(|node| {
                let lack = lacking_host_volume(view, context.key, node, course.target.template);
                suitability(view, node, course.target.template).err().into_iter().chain(lack).min()
            });
            node.zip(obstacle.flatten())
                .into_iter()
                .for_each(|(node, obstacle)| roster.ruled_out.add(node, obstacle, 0));
            let matches =
                |node: &NodeRecord| newest.admits(&node.labels) || course.target.template.admits(&node.labels);
            let is_desired = match allocation {
                _ if settled.contains(name) => true,
                Some(it) if is_finite => it.should_run() || node.is_some_and(|node| node.is_ready),
                // A new constraint takes effect once its version has proved itself on the other nodes.
                Some(it) if !node.is_some_and(matches) => match node.filter(|_| !is_proven) {
                    Some(node) if it.template().admits(&node.labels) => false,
                    _ => continue,
                },
                Some(it) => obstacle == Some(None) || (it.should_run() && it.template().behaves_as(newest)),
                None => !is_over && obstacle.is_some_and(|obstacle| obstacle.is_none_or(|it| it.is_passing())),
            };
            if is_desired {
                roster.desired.insert(index);
            } else if allocation.is_some() {
                roster.parked.insert(index);
            }
        }
        let parked = roster.parked.iter().filter_map(|index| present.get(names.get(index as usize)?));
        plan.interest.labels.extend(parked.flat_map(|allocation| allocation.template().constrained_labels()));
        plan.interest.nodes |= !is_over;
        plan.interest.labels.extend(newest.constrained_labels().chain(course.target.template.constrained_labels()));
        Self { nodes: Some(names), ..roster }
    }

    pub fn index_of(&self, allocation: &AllocationRecord) -> u32 {
        self.number_of(&allocation.spec.node_name).unwrap_or(allocation.spec.index)
    }

    pub fn node_of(&self, index: u32) -> Option<&'a str> {
        self.nodes.as_ref()?.get(index as usize).copied()
    }

    fn number_of(&self, node: &str) -> Option<u32> {
        self.nodes.as_ref()?.binary_search(&node).ok()?.try_into().ok()
    }

    /// For the status: empty unless they have gaps.
    pub fn uneven_slots(&self) -> IndexSet {
        let is_even = self.nodes.is_some() || self.desired == IndexSet::below(self.desired.len());
        if is_even { IndexSet::default() } else { self.desired.clone() }
    }

    pub fn numbered(&self, stored: &SlotHistory) -> SlotHistory {
        let mut history = stored.clone();
        if self.nodes.is_some() {
            let numbers = |names: Vec<String>| names.iter().filter_map(|name| self.number_of(name)).collect();
            history.completed = numbers(std::mem::take(&mut history.completed_nodes));
            history.exhausted = numbers(std::mem::take(&mut history.exhausted_nodes));
            history.retries.retain_mut(|retry| self.number_of(&retry.node).map(|index| retry.index = index).is_some());
            history.retries.sort_by_key(|retry| retry.index);
        }
        history
    }

    pub fn named(&self, mut history: SlotHistory, stored: &SlotHistory, context: &Context<'_>) -> SlotHistory {
        if self.nodes.is_none() {
            return history;
        }
        let names = |mut slots: IndexSet, earlier: &[String]| {
            let mut take = |name: &&String| {
                self.number_of(name).filter(|at| slots.contains(*at)).map(|at| slots.remove(at)).is_some()
            };
            let mut names: Vec<String> = earlier.iter().filter(|name| take(name)).cloned().collect();
            names.extend(slots.iter().filter_map(|index| self.node_of(index)).map(String::from));
            let has_left = |name: &String| context.view.nodes.get(name).is_none();
            let surplus = names.iter().filter(|name| has_left(name)).count().saturating_sub(MOST_DEPARTED);
            names.extract_if(.., |name| has_left(name)).take(surplus).for_each(drop);
            names
        };
        history.completed_nodes = names(std::mem::take(&mut history.completed), &stored.completed_nodes);
        history.exhausted_nodes = names(std::mem::take(&mut history.exhausted), &stored.exhausted_nodes);
        for retry in &mut history.retries {
            retry.node = self.node_of(std::mem::take(&mut retry.index)).unwrap_or_default().into();
        }
        history
    }
}
