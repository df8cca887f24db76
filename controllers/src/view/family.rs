//! A job and the objects that carry its name, as compact records.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};
use std::time::Instant;

use drover_schemas::{
    AllocationSpec, AllocationStatus, DeploymentStatus, Desired, Group, JobSpec, JobStatus, Resources, TaskState,
    short_hash,
};
use serde_json::value::RawValue;

use super::{Claim, Handle, Observed};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct JobKey {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
}

#[derive(Default)]
pub(crate) struct Family {
    pub job: Option<JobRecord>,
    /// These three are by name.
    pub allocations: BTreeMap<String, AllocationRecord>,
    pub deployments: BTreeMap<String, DeploymentRecord>,
    pub versions: BTreeMap<String, VersionRecord>,
}

impl Family {
    pub(super) fn is_empty(&self) -> bool {
        self.job.is_none() && self.allocations.is_empty() && self.deployments.is_empty() && self.versions.is_empty()
    }
}

pub(crate) struct JobRecord {
    pub handle: Arc<Handle>,
    pub generation: i64,
    pub spec: JobSpec,
    pub status: JobStatus,
}

pub(crate) struct DeploymentRecord {
    pub handle: Arc<Handle>,
    pub version: u32,
    pub status: DeploymentStatus,
}

pub(crate) struct VersionRecord {
    pub handle: Arc<Handle>,
    pub version: u32,
    pub hash: String,
}

pub(crate) struct AllocationRecord {
    pub handle: Arc<Handle>,
    pub spec: AllocationSpec<Arc<Template>>,
    /// Without its tasks.
    pub status: AllocationStatus,
    /// The main tasks that have succeeded, while the allocation as a whole has not.
    pub done_tasks: Vec<String>,
    /// Since when this leader has seen it healthy.
    pub healthy_since: Option<Instant>,
}

/// A group's spec as allocations carry it, held once, with what planning asks of it.
#[derive(Debug)]
pub(crate) struct Template {
    pub group: Group,
    pub process_hash: String,
    pub content_hash: String,
    pub resources: Resources,
}

impl Template {
    pub fn new(group: Group) -> Self {
        Self {
            process_hash: group.process_hash(),
            content_hash: short_hash(&group),
            resources: group.resources(),
            group,
        }
    }
}

/// By their JSON.
#[derive(Default)]
pub(super) struct Templates(HashMap<Box<str>, Weak<Template>>);

impl Templates {
    fn intern(&mut self, json: &str) -> serde_json::Result<Arc<Template>> {
        if let Some(known) = self.0.get(json).and_then(Weak::upgrade) {
            return Ok(known);
        }
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, template| template.strong_count() > 0);
            self.0.reserve(self.0.len() + 16);
        }
        let template = Arc::new(Template::new(serde_json::from_str(json)?));
        self.0.insert(json.into(), Arc::downgrade(&template));
        Ok(template)
    }
}

impl AllocationRecord {
    pub(super) fn of(
        handle: Arc<Handle>,
        object: &Observed,
        templates: &mut Templates,
        now: Instant,
    ) -> serde_json::Result<Self> {
        let AllocationSpec::<&RawValue> {
            node_name,
            index,
            serial,
            desired,
            restart_requests,
            job_type,
            job_version,
            ports,
            done_tasks,
            group,
        } = object.spec()?;
        let group = templates.intern(group.get())?;
        let spec = AllocationSpec {
            node_name,
            index,
            serial,
            desired,
            restart_requests,
            job_type,
            job_version,
            ports,
            done_tasks,
            group,
        };
        let mut status: AllocationStatus = object.status()?;
        let is_main =
            |name: &str| spec.group.group.tasks.iter().any(|task| task.name == name && task.lifecycle.is_none());
        let tasks = std::mem::take(&mut status.tasks).into_iter().filter(|_| !status.succeeded);
        let done_tasks = tasks.filter(|task| task.state == TaskState::Succeeded && is_main(&task.name));
        let done_tasks = done_tasks.map(|task| task.name).collect();
        Ok(Self { handle, spec, healthy_since: (status.healthy == Some(true)).then_some(now), status, done_tasks })
    }

    /// Whether it may still have processes.
    pub fn is_live(&self) -> bool {
        !self.status.phase.is_final()
    }

    pub fn should_run(&self) -> bool {
        self.is_live() && !self.was_stopped()
    }

    pub fn was_stopped(&self) -> bool {
        self.spec.desired == Desired::Stop || self.handle.deleting
    }

    pub(super) fn claim<'a>(&'a self, job: &'a JobKey) -> Option<Claim<'a>> {
        let AllocationSpec { node_name, group, ports, .. } = &self.spec;
        self.is_live().then(|| Claim { job, node: node_name, resources: group.resources, ports })
    }
}
