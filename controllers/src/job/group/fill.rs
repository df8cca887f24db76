//! Creates allocations for a group's empty slots.

use std::collections::HashMap;

use drover_schemas::names::{GROUP_LABEL, OUTCOME_FINALIZER};
use drover_schemas::protocol::Write;
use drover_schemas::{Allocation, AllocationSpec, Desired, Time, short_hash};

use super::{GroupPlanner, Slot};
use crate::job::history;
use crate::job::placement::{Placement, Placer};
use crate::view::Usages;

/// Placement slows down to the pace at which agents acknowledge, so that none misses its deadline in a queue.
const MOST_UNACKNOWLEDGED: usize = 2000;

/// Why slots are still empty.
#[derive(Default)]
pub(super) struct Vacancies {
    pub unplaced: u32,
    pub obstacles: String,
    pub next_retry: Option<Time>,
}

impl GroupPlanner<'_> {
    pub(super) fn fill(&mut self, booked: &mut Usages) -> Vacancies {
        let mut vacancies = Vacancies::default();
        let mut due = Vec::new();
        for (index, _) in (0..).zip(&self.slots).filter(|(_, slot)| matches!(slot, Slot::Empty)) {
            match history::retry_of(&self.history, index) {
                _ if history::is_settled(&self.history, index) || self.deferred.contains(&index) => {}
                Some(retry) if !self.plan.has_passed(retry.retry_at, self.context.now) => {
                    vacancies.next_retry = Some(vacancies.next_retry.unwrap_or(retry.retry_at).min(retry.retry_at));
                }
                retry => due.push((index, retry.map(|retry| &*retry.node))),
            }
        }
        if due.is_empty() {
            return vacancies;
        }

        let live = || self.allocations.iter().filter(|allocation| allocation.is_live());
        let allowance = MOST_UNACKNOWLEDGED.saturating_sub(live().filter(|it| !it.status.acknowledged).count());
        let mut siblings: HashMap<&str, u32> = HashMap::new();
        live().for_each(|allocation| *siblings.entry(&allocation.spec.node_name).or_default() += 1);
        let mut placer = Placer::new(self.context.view, self.context.key, &self.template, &siblings, booked);
        for (done, (index, avoid)) in due.iter().enumerate().take(allowance) {
            if self.plan.is_full() {
                break;
            }
            let name = self.allocation_name(*index);
            let Some(placement) = placer.place(&name, *avoid) else {
                self.plan.waits_for_room = true;
                vacancies.unplaced = u32::try_from(due.len() - done).unwrap_or(u32::MAX);
                vacancies.obstacles = placer.obstacles();
                break;
            };
            self.plan.push(self.creation(name, *index, placement));
        }
        vacancies
    }

    /// Follows from the state alone, so that a repeated create collides instead of doubling.
    fn allocation_name(&self, index: u32) -> String {
        let (job, group) = (&self.context.job.handle, &self.template.group.name);
        format!("{}-{group}-{index}-{:.8}", job.name, short_hash(&(&job.uid, group, index, self.next_serial())))
    }

    fn next_serial(&self) -> u64 {
        self.context.serial.saturating_add(1)
    }

    fn creation(&self, name: String, index: u32, Placement { node, ports }: Placement) -> Write {
        let group = self.template.group.clone();
        let mut metadata = self.context.child_metadata(name);
        metadata.labels.get_or_insert_default().insert(GROUP_LABEL.into(), group.name.clone());
        metadata.finalizers = Some(vec![OUTCOME_FINALIZER.into()]);
        let (serial, job_type, job_version) = (self.next_serial(), self.job_type, self.context.version);
        let done_tasks =
            history::retry_of(&self.history, index).map(|retry| retry.done_tasks.clone()).unwrap_or_default();
        let spec = AllocationSpec {
            node_name: node,
            index,
            serial,
            desired: Desired::Run,
            restart_requests: 0,
            job_type,
            job_version,
            ports,
            done_tasks,
            group,
        };
        Write::create(&Allocation::new(metadata, spec))
    }
}
