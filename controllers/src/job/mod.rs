//! The planner of one job: its versions, the slots of its groups, its rollout and its status.

mod after;
mod collection;
mod ending;
mod group;
mod launcher;
mod placement;
mod rollout;
mod size;
mod status;
mod versions;

use std::collections::BTreeMap;

use drover_schemas::ObjectMeta;
use drover_schemas::names::{self, JOB_LABEL};

use self::group::GroupReport;
use self::rollout::Course;
use crate::view::{AllocationRecord, Family, JobKey, JobRecord, Reservations, Usages};
use crate::{Config, Now, Plan, View};

/// What every part of a job's plan is made from.
struct Context<'a> {
    view: &'a View,
    config: &'a Config,
    key: &'a JobKey,
    family: &'a Family,
    job: &'a JobRecord,
    /// The job's own, by the name of their group and in the order of their serials.
    allocations: BTreeMap<&'a str, Vec<&'a AllocationRecord>>,
    /// The number of the version that the spec is.
    version: u32,
    /// The highest serial that the job has used.
    serial: u64,
    reservations: &'a Reservations,
    /// A job of higher priority has slots to place.
    is_outranked: bool,
    now: Now,
}

/// A reason and a message.
type Cause = (&'static str, String);

pub(crate) fn plan(
    view: &View,
    key: &JobKey,
    booked: &mut Usages,
    reservations: &Reservations,
    is_outranked: bool,
    config: &Config,
    now: Now,
) -> Plan {
    let Some(family) = view.families.get(key) else { return Plan::default() };
    let mut plan = Plan::for_allocations(family.allocations.len());
    let job = family.job.as_ref().filter(|job| !job.handle.deleting);
    let mut allocations: BTreeMap<&str, Vec<&AllocationRecord>> = BTreeMap::new();
    for allocation in family.allocations.values() {
        let owner = job.filter(|job| allocation.handle.is_owned_by(&job.handle));
        ending::give_up_on(allocation, owner, view, now, &mut plan);
        if owner.is_some() {
            allocations.entry(allocation.group_name()).or_default().push(allocation);
        } else {
            ending::stop(allocation, &mut plan);
            ending::release(allocation, &mut plan);
        }
    }
    launcher::release_children(view, family, &mut plan);
    let Some(job) = job else { return plan };

    // A total order, so that each plan picks the same among equals, in whatever order they were last heard of.
    for group in allocations.values_mut() {
        group.sort_unstable_by_key(|&it| (it.spec.serial, it.spec.index, &it.handle.name));
    }
    let serial = allocations.values().flatten().map(|it| it.spec.serial).fold(job.status.serial, u64::max);
    let version = versions::current(family, job);
    let context =
        Context { view, config, key, family, job, allocations, version, serial, reservations, is_outranked, now };
    versions::record(&context, &mut plan);
    let has_news = if job.spec().is_launcher() {
        launcher::plan(&context, &mut plan);
        false
    } else {
        run(&context, booked, &mut plan)
    };
    collection::plan(&context, has_news, &mut plan);
    plan
}

/// Returns whether the job's status changes.
fn run(context: &Context<'_>, booked: &mut Usages, plan: &mut Plan) -> bool {
    let groups = &context.job.spec().groups;
    let (gate, course) = (after::gate(context, plan), Course::of(context));
    rollout::revert(context, &course, plan);
    let reports: Vec<GroupReport> = (0..groups.len())
        .map(|position| group::plan(context, &course, position, gate.hold.as_ref(), booked, plan))
        .collect();

    let mut leftovers = false;
    let removed = context.allocations.iter().filter(|(name, _)| groups.iter().all(|group| group.name != **name));
    for allocation in removed.flat_map(|(_, allocations)| allocations) {
        leftovers |= allocation.is_live();
        ending::stop(allocation, plan);
        if context.status_covers(allocation) {
            ending::release(allocation, plan);
        }
    }
    let rolls_out = !context.job.spec().job_type.is_finite() && gate.hold.is_none();
    let rollout = if rolls_out { rollout::plan(context, &course, &reports, plan) } else { None };
    status::store(context, status::summarize(context, reports, leftovers, gate, rollout), plan)
}

impl<'a> Context<'a> {
    fn allocations_of(&self, group: &str) -> &[&'a AllocationRecord] {
        self.allocations.get(group).map_or(&[], Vec::as_slice)
    }

    /// Whether the stored status is of the present spec, and would never hand out this allocation's serial again.
    fn status_covers(&self, allocation: &AllocationRecord) -> bool {
        self.job.is_observed() && self.job.status.serial >= allocation.spec.serial
    }

    /// With no node to run on, a system job has not arrived: a misspelled constraint looks the same.
    fn has_nowhere_to_run(&self, reports: &[GroupReport]) -> bool {
        self.job.spec().job_type.is_per_node() && reports.iter().all(|report| report.status.desired == 0)
    }

    fn child_metadata(&self, name: String) -> ObjectMeta {
        let job = &self.job.handle;
        names::owned_by_job(&job.namespace, &job.name, &job.uid, JOB_LABEL, name)
    }
}
