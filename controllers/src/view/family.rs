//! A job and the objects that carry its name, as compact records.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use drover_schemas::names::{self, OUTCOME_FINALIZER};
use drover_schemas::{
    AllocationPhase, AllocationSpec, AllocationStatus, DeploymentSpec, DeploymentStatus, Desired, JobPhase, JobSpec,
    JobStatus, JobType, TaskState,
};
use indexmap::IndexMap;
use serde_json::value::RawValue;

use super::template::Templates;
use super::{Blueprint, Claim, Handle, Observed, Template};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobKey {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
}

/// A namespace and a name, of a Service or a Volume.
pub type Named = JobKey;

impl JobKey {
    pub(super) fn of(object: &Observed) -> Self {
        Self { namespace: object.namespace().into(), name: object.name().into() }
    }

    /// Another object of the same namespace.
    pub(crate) fn neighbour(&self, name: &str) -> Self {
        Self { namespace: self.namespace.clone(), name: name.into() }
    }
}

#[derive(Default)]
pub(crate) struct Family {
    pub job: Option<JobRecord>,
    /// These three are by name. The allocations are in no particular order.
    pub allocations: IndexMap<String, AllocationRecord>,
    pub deployments: BTreeMap<String, DeploymentRecord>,
    pub versions: BTreeMap<String, VersionRecord>,
    /// The jobs that it has launched.
    pub children: BTreeSet<JobKey>,
}

impl Family {
    pub(super) fn is_empty(&self) -> bool {
        self.job.is_none()
            && self.allocations.is_empty()
            && self.deployments.is_empty()
            && self.versions.is_empty()
            && self.children.is_empty()
    }
}

pub(crate) struct JobRecord {
    pub handle: Arc<Handle>,
    pub generation: i64,
    pub blueprint: Arc<Blueprint>,
    pub status: JobStatus,
    /// The bytes that it takes without its status.
    pub size: usize,
    /// The job that launched it.
    pub parent: Option<JobKey>,
}

impl JobRecord {
    pub(super) fn of(
        handle: Arc<Handle>,
        object: &Observed,
        key: &JobKey,
        before: Option<&Self>,
    ) -> serde_json::Result<Self> {
        let generation = object.metadata.generation.unwrap_or(0);
        let blueprint = match before.filter(|before| before.handle.uid == handle.uid && before.generation == generation)
        {
            Some(before) => before.blueprint.clone(),
            None => Arc::new(Blueprint::new(object.spec()?)),
        };
        let parent = names::parent(&object.metadata);
        Ok(Self {
            handle,
            generation,
            blueprint,
            status: object.status()?,
            size: object.size_without_status(),
            parent: parent.map(|name| key.neighbour(name)),
        })
    }

    pub fn spec(&self) -> &JobSpec {
        &self.blueprint.spec
    }

    /// Whether the status is of the present spec.
    pub fn is_observed(&self) -> bool {
        self.status.observed_generation == self.generation
    }

    pub fn is_finished(&self) -> bool {
        self.is_observed() && matches!(self.status.phase, JobPhase::Complete | JobPhase::Failed | JobPhase::Stopped)
    }
}

pub(crate) struct DeploymentRecord {
    pub handle: Arc<Handle>,
    pub spec: DeploymentSpec,
    pub status: DeploymentStatus,
}

pub(crate) struct VersionRecord {
    pub handle: Arc<Handle>,
    pub version: u32,
    pub blueprint: Blueprint,
}

pub(crate) struct AllocationRecord {
    pub handle: Arc<Handle>,
    pub spec: AllocationSpec<Arc<Template>>,
    /// Without its tasks and checks.
    pub status: AllocationStatus,
    /// The main tasks that have succeeded, while the allocation as a whole has not.
    pub done_tasks: Vec<String>,
    /// Whether it reports tasks, and none of them with a process.
    pub is_unlaunched: bool,
    /// Since when this leader has seen it healthy.
    pub healthy_since: Option<Instant>,
}

impl AllocationRecord {
    pub(super) fn of(
        handle: Arc<Handle>,
        object: &Observed,
        templates: &mut Templates,
        now: Instant,
    ) -> serde_json::Result<Self> {
        let spec: AllocationSpec<&RawValue> = object.spec()?;
        let template = templates.intern(spec.group.get())?;
        let spec = spec.with_group(template);
        let mut status = AllocationStatus { checks: Vec::new(), ..object.status()? };
        let is_unlaunched =
            !status.tasks.is_empty() && status.tasks.iter().all(|task| task.pid.is_none() && task.exit_code.is_none());
        let is_main =
            |name: &str| spec.group.group.tasks.iter().any(|task| task.name == name && task.lifecycle.is_none());
        let tasks = std::mem::take(&mut status.tasks).into_iter().filter(|_| !status.succeeded);
        let done_tasks = tasks.filter(|task| task.state == TaskState::Succeeded && is_main(&task.name));
        let done_tasks = done_tasks.map(|task| task.name).collect();
        let healthy_since = (status.healthy == Some(true)).then_some(now);
        Ok(Self { handle, spec, status, done_tasks, is_unlaunched, healthy_since })
    }

    pub fn template(&self) -> &Template {
        &self.spec.group
    }

    pub fn group_name(&self) -> &str {
        &self.spec.group.group.name
    }

    /// Whether it has neither ended nor been given up.
    pub fn is_live(&self) -> bool {
        !self.status.phase.is_final()
    }

    pub fn should_run(&self) -> bool {
        self.is_live() && !self.was_stopped()
    }

    /// `None` unless it waits for its agent's first word.
    pub(super) fn acknowledge_by(&self) -> Option<drover_schemas::Time> {
        self.status.deadline.filter(|_| self.is_live() && !self.status.acknowledged)
    }

    pub fn was_stopped(&self) -> bool {
        self.spec.desired == Desired::Stop || self.handle.deleting
    }

    /// Whether it is lost, and may still have processes if its node returns.
    pub fn is_missing(&self) -> bool {
        self.status.phase == AllocationPhase::Lost && !self.status.late_phase.is_some_and(AllocationPhase::is_final)
    }

    /// Whether it is missing, and its agent would keep it running.
    pub fn may_return(&self) -> bool {
        self.is_missing() && !self.was_stopped()
    }

    /// Whether it was withdrawn, and its agent has not seen even that.
    pub fn shows_lag(&self) -> bool {
        self.status.phase == AllocationPhase::Failed && self.status.was_given_up() && self.status.late_phase.is_none()
    }

    /// Whether its job's history may still lack its outcome.
    pub fn is_held(&self) -> bool {
        self.handle.has_finalizer(OUTCOME_FINALIZER)
    }

    /// The agent's verdict, unless that is of other checks than it now has, or of tasks that are to restart.
    pub fn health(&self) -> Option<bool> {
        self.status.healthy.filter(|_| self.status.checks_hash == self.template().checks_hash && !self.is_refreshing())
    }

    fn is_refreshing(&self) -> bool {
        self.spec.refreshes > self.status.refreshes
    }

    /// Whether it has tasks to restart for a changed template, and has not been given its turn. One that backs off
    /// from a loop of restarts asks for none, so that it does not use up the disruption budget.
    pub fn awaits_refresh(&self) -> bool {
        self.status.outdated && self.status.restart_after.is_none() && !self.is_refreshing()
    }

    pub(super) fn offers(&self, job: &JobKey) -> impl Iterator<Item = Named> {
        self.template().group.services.iter().map(|service| job.neighbour(&service.name))
    }

    pub fn is_healthy(&self) -> bool {
        self.status.phase == AllocationPhase::Running && (self.spec.job_type.is_finite() || self.health() == Some(true))
    }

    /// A missing allocation keeps its room. Its node takes no work while it is down, and none too much once it is back.
    pub(super) fn claim<'a>(&'a self, job: &'a JobKey) -> Option<Claim<'a>> {
        let AllocationSpec { node_name, group, ports, grants, job_type, preemption, .. } = &self.spec;
        (self.is_live() || self.is_missing()).then(|| Claim {
            job,
            allocation: &self.handle.name,
            node: node_name,
            resources: group.resources,
            ports,
            grants,
            is_system: *job_type == JobType::System || group.group.plugins().next().is_some(),
            is_live: self.is_live(),
            is_finite: job_type.is_finite(),
            promised_to: preemption.as_ref().map(|preemption| preemption.priority),
        })
    }
}
