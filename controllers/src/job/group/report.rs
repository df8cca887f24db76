//! Counts a group's slots, and names what holds it back.

use drover_schemas::{AllocationPhase, AllocationStatus, GroupStatus, reason};

use super::fill::Vacancies;
use super::{GroupPlanner, Slot};
use crate::job::history;
use crate::view::AllocationRecord;

/// One failure can be a bad node. A version that fails twice in one slot is at fault itself.
const FAILURES_OF_A_BAD_VERSION: u32 = 2;

pub(in crate::job) struct GroupReport {
    pub status: GroupStatus,
    /// Slots with an allocation of the present spec.
    pub placed: u32,
    pub unhealthy: u32,
    /// Why the present spec is taken to be broken.
    pub broken: Option<String>,
    /// Allocations that may still have processes.
    pub live: u32,
}

impl GroupPlanner<'_> {
    pub(super) fn report(self, desired: u32, vacancies: Vacancies) -> GroupReport {
        let count = |matches: &dyn Fn(u32) -> bool| (0..desired).map(|index| u32::from(matches(index))).sum::<u32>();
        let current = |index: u32| match self.slots.get(index as usize) {
            Some(Slot::Current(allocation)) => Some(*allocation),
            _ => None,
        };
        let history = &self.history;
        let is_healthy = |index: u32| current(index).is_some_and(|allocation| self.is_healthy(allocation));
        let failures = |index: u32| match history::retry_of(history, index) {
            _ if is_healthy(index) => 0,
            _ if history.exhausted.contains(index) => u32::MAX,
            retry => retry.map_or(0, |retry| retry.attempts),
        };
        let is_late = |index: u32| current(index).is_some_and(|allocation| allocation.status.healthy == Some(false));
        let broken = (0..self.wanted()).find_map(|index| match current(index) {
            _ if failures(index) >= FAILURES_OF_A_BAD_VERSION => Some(history.last_failure.clone()),
            Some(late) if is_late(index) => {
                Some(format!("{} was not healthy by its healthyDeadline", late.handle.name))
            }
            _ => None,
        });

        let failed = count(&|index| history.exhausted.contains(index));
        // Every allocation waits for a moment as it starts, which is not worth a write of the job.
        let is_held = |status: &AllocationStatus| {
            status.phase == AllocationPhase::Pending && status.acknowledged && status.reason != reason::STARTING
        };
        let waiting = (0..self.wanted()).filter_map(current).find(|allocation| is_held(&allocation.status));
        let (reason, message) = match (vacancies.next_retry, waiting) {
            _ if vacancies.unplaced > 0 => ("Unplaced".into(), vacancies.obstacles),
            (Some(at), _) => ("BackingOff".into(), format!("{}; the next attempt is at {at}", history.last_failure)),
            _ if failed > 0 => ("Failed".into(), format!("{}; no attempt is left", history.last_failure)),
            (_, Some(it)) => (it.status.reason.clone(), format!("{}: {}", it.handle.name, it.status.message)),
            _ => Default::default(),
        };
        let among_allocations =
            |matches: fn(&AllocationRecord) -> bool| self.allocations.iter().map(|it| u32::from(matches(it))).sum();
        GroupReport {
            placed: count(&|index| current(index).is_some()),
            unhealthy: count(&|index| failures(index) > 0 || is_late(index)),
            broken,
            live: among_allocations(AllocationRecord::is_live),
            status: GroupStatus {
                name: self.template.group.name.clone(),
                desired,
                running: among_allocations(|allocation| allocation.status.phase == AllocationPhase::Running),
                healthy: count(&is_healthy),
                complete: count(&|index| history.completed.contains(index)),
                failed,
                unplaced: vacancies.unplaced,
                reason,
                message,
                history: history.clone(),
            },
        }
    }
}
