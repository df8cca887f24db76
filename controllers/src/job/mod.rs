//! The planner of one job: its versions, the slots of its groups, its rollout and its status.

mod ending;
mod group;
mod history;
mod placement;
mod rollout;
mod status;
mod versions;

use std::collections::BTreeMap;

use drover_schemas::names::JOB_LABEL;
use drover_schemas::protocol::Verb;
use drover_schemas::{JobType, ObjectMeta, OwnerReference};

use self::group::GroupReport;
use crate::view::{AllocationRecord, Family, JobKey, JobRecord, Usages};
use crate::{Config, Now, Plan, View};

/// What every part of a job's plan is made from.
struct Context<'a> {
    view: &'a View,
    key: &'a JobKey,
    family: &'a Family,
    job: &'a JobRecord,
    /// The number of the version that the spec is.
    version: u32,
    version_hash: String,
    /// The highest serial that the job has used.
    serial: u64,
    now: Now,
}

pub(crate) fn plan(view: &View, key: &JobKey, booked: &mut Usages, config: &Config, now: Now) -> Plan {
    let mut plan = Plan::default();
    let Some(family) = view.families.get(key) else { return plan };
    let job = family.job.as_ref().filter(|job| !job.handle.deleting);
    let (owned, disowned): (Vec<&AllocationRecord>, Vec<&AllocationRecord>) = family
        .allocations
        .values()
        .partition(|allocation| job.is_some_and(|job| allocation.handle.is_owned_by(&job.handle)));
    for allocation in family.allocations.values().filter(|allocation| allocation.is_live()) {
        ending::give_up_on(allocation, view, now, &mut plan);
    }
    for allocation in disowned {
        ending::stop(allocation, &mut plan);
        ending::release(allocation, &mut plan);
    }
    let Some(job) = job else { return plan };

    let version_hash = job.spec.version_hash();
    let serial = owned.iter().map(|allocation| allocation.spec.serial).fold(job.status.serial, u64::max);
    let version = versions::current(family, job, &version_hash);
    let context = Context { view, key, family, job, version, version_hash, serial, now };

    let mut by_group: BTreeMap<&str, Vec<&AllocationRecord>> = BTreeMap::new();
    for allocation in &owned {
        by_group.entry(&allocation.spec.group.group.name).or_default().push(allocation);
    }
    let mut reports: Vec<GroupReport> = Vec::new();
    for group in &job.spec.groups {
        let allocations = by_group.remove(&*group.name).unwrap_or_default();
        reports.push(group::plan(&context, group, allocations, booked, &mut plan));
    }
    let removed: Vec<&AllocationRecord> = by_group.into_values().flatten().collect();
    for allocation in &removed {
        ending::stop(allocation, &mut plan);
        if context.status_covers(allocation) {
            ending::release(allocation, &mut plan);
        }
    }
    let leftovers = removed.iter().any(|allocation| allocation.is_live());

    versions::plan(&context, &mut plan);
    let failed_rollout =
        if job.spec.job_type == JobType::Service { rollout::plan(&context, &reports, &mut plan) } else { None };
    let status = status::summarize(&context, reports, leftovers, failed_rollout);
    if status != job.status {
        plan.push(job.handle.write(Verb::SetStatus, status));
    }
    ending::collect(owned, config.gc_after, now, &mut plan);
    plan
}

impl Context<'_> {
    /// Whether the stored status is of the present spec, and would never hand out this allocation's serial again.
    fn status_covers(&self, allocation: &AllocationRecord) -> bool {
        self.job.status.observed_generation == self.job.generation && self.job.status.serial >= allocation.spec.serial
    }

    fn child_metadata(&self, name: String) -> ObjectMeta {
        let job = &self.job.handle;
        let owner = OwnerReference {
            api_version: job.kind.api_version.into(),
            kind: job.kind.name.into(),
            name: job.name.clone(),
            uid: job.uid.to_string(),
            controller: Some(true),
            block_owner_deletion: Some(true),
        };
        ObjectMeta {
            name: Some(name),
            namespace: Some(job.namespace.clone()),
            labels: Some([(JOB_LABEL.into(), job.name.clone())].into()),
            owner_references: Some(vec![owner]),
            ..ObjectMeta::default()
        }
    }
}
