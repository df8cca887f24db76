//! Keeps room for a job that waits, so that a stream of smaller ones cannot pass it for ever.
//!
//! A job reserves only what it is sure to get: a node on which it fits once the batch work there has ended. Later jobs
//! have all the other nodes, and of that node what the waiting job will not need.

use std::cmp::Reverse;

use drover_schemas::{Duration, Reservation, Resources};

use super::fit::{self, Reserved, amounts, shifted};
use super::{Obstacle, Placer};
use crate::job::Context;
use crate::view::{NodeRecord, Template, Waiter};
use crate::{Plan, View, quota};

/// Of one group. It bounds the room that stands idle for it, and its status.
const MOST_NODES: usize = 8;
/// Nothing says how long batch work takes. So a group reserves a further node after this, and again whenever its wait
/// has grown by the factor.
const FIRST_WIDENING: Duration = Duration::seconds(15);
const WIDENING_FACTOR: u64 = 4;

impl Placer<'_> {
    /// For a node that has the room.
    pub(super) fn respect_reservations(&mut self, node: &NodeRecord) -> Result<(), Obstacle> {
        let (Context { view, reservations, .. }, name) = (self.context, &node.handle.name);
        let is_delayed = |waiter: &&Waiter| {
            waiter.template(view).is_some_and(|theirs| delays(view, node, self.reserved(name), self.template, theirs))
        };
        let Some(waiter) = self.queue_place.and_then(|own| reservations.on_node(view, name, own).find(is_delayed))
        else {
            return Ok(());
        };
        if self.ruled_out.behind.is_none() {
            self.ruled_out.behind = Some(self.title_of(waiter));
        }
        Err(Obstacle::Reserved)
    }

    /// Whether one more allocation would take the part of the quota for which a job that is ahead waits.
    pub(super) fn is_quota_reserved(&mut self) -> bool {
        let Context { view, key, reservations, .. } = self.context;
        let is_crowded_out = |waiter: &&Waiter| {
            waiter.template(view).is_some_and(|theirs| {
                quota::crowds_out(view, self.booked, &key.namespace, self.template.resources, theirs.resources)
            })
        };
        let first = self.queue_place.and_then(|own| reservations.first_in(view, &key.namespace, own));
        let Some(waiter) = first.filter(is_crowded_out) else { return false };
        self.ruled_out.behind = Some(self.title_of(waiter));
        self.ruled_out.quota = Some("what is left of the namespace's quota is reserved".into());
        true
    }

    /// Whoever reads this job's status may have no right to know of the other.
    fn title_of(&self, waiter: &Waiter) -> String {
        match waiter.job.namespace == self.context.key.namespace {
            true => format!("job {}", waiter.job.name),
            false => "a job of another namespace".into(),
        }
    }

    /// For slots that have found no room. `None` if the end of all batch work would bring them none either.
    pub fn reserve(&self, slots: u32, stored: Option<&Reservation>, plan: &mut Plan) -> Option<Reservation> {
        let Context { view, key, job, reservations, now, .. } = self.context;
        let fits_in_time = |node: &&NodeRecord| {
            let lasting = self.reserved(&node.handle.name).map(|usage| usage?.lasting());
            fit::room_left(node, lasting, self.template).is_ok() && self.slot_obstacle(node).is_none()
        };
        let mut nodes: Vec<&NodeRecord> = self.cramped.iter().copied().filter(fits_in_time).collect();
        let mut with_room = self.classes.values().flatten().filter_map(|it| view.nodes.get(it.name));
        let has_prospects = !nodes.is_empty()
            || self.ruled_out.has(Obstacle::Reserved)
            || with_room.any(|node| self.slot_obstacle(node).is_none());
        if !has_prospects || !quota::allows_in_time(view, self.booked, &key.namespace, self.template.resources) {
            return None;
        }

        // A node stays reserved once it is, or else none might ever get empty enough.
        let is_kept = |node: &NodeRecord| stored.is_some_and(|it| it.nodes.contains(&node.handle.name));
        let place = job.queue_place();
        let is_free = |node: &NodeRecord| reservations.on_node(view, &node.handle.name, place).next().is_none();
        // Other namespaces need not wait while this one's quota is what holds the group back.
        nodes.retain(|node| self.ruled_out.quota.is_none() && (is_kept(node) || is_free(node)));
        let since = stored.map_or(now.time, |it| it.since);
        let (mut count, mut wait) = ((slots as usize).min(MOST_NODES), FIRST_WIDENING);
        while count < nodes.len().min(MOST_NODES) && plan.has_passed(since + wait, *now) {
            (count, wait) = (count + 1, Duration::millis(wait.as_millis() * WIDENING_FACTOR));
        }
        if nodes.len() > count {
            nodes.select_nth_unstable_by_key(count, |&node| {
                let left =
                    shifted(fit::unreserved(node, self.reserved(&node.handle.name)), self.template.resources, -1);
                let [cpu, memory] = fit::shares(node, left);
                (!is_kept(node), Reverse(cpu.min(memory)), &node.handle.name)
            });
        }
        let mut nodes: Vec<String> = nodes.iter().take(count).map(|node| node.handle.name.clone()).collect();
        nodes.sort();
        Some(Reservation { since, nodes })
    }
}

/// Whether an allocation of `own` would take room that `waiting` needs on the node.
///
/// `waiting` counts on the smallest batch allocations there that make its room. What is left beside it then is less than
/// the largest of those, so that one's room never goes to a later job, and the wait ends.
fn delays(view: &View, node: &NodeRecord, reserved: Reserved<'_>, own: &Template, waiting: &Template) -> bool {
    let is_wanted = |number: u16| waiting.group.ports.iter().any(|port| port.fixed == Some(number));
    if (own.needs_grants && waiting.needs_grants) || own.group.ports.iter().filter_map(|port| port.fixed).any(is_wanted)
    {
        return true;
    }
    let batch = view.tenants(&node.handle.name).filter(|(_, it)| it.spec.job_type.is_finite());
    let mut ending: Vec<Resources> = batch.map(|(_, it)| it.template().resources).collect();
    ending.sort_unstable_by_key(|it| amounts(*it));
    let is_short = |left: [i128; 2]| left.iter().any(|amount| *amount < 0);
    let left = shifted(fit::unreserved(node, reserved), waiting.resources, -1);
    let spare = ending.into_iter().fold(left, |left, it| if is_short(left) { shifted(left, it, 1) } else { left });
    is_short(shifted(spare, own.resources, -1))
}
