//! A cluster in memory, in which only the changed jobs are planned, every agent obeys at once, and canaries are promoted.

use std::collections::HashMap;
use std::time::Duration;

use drover_schemas::forecast::Stored;
use drover_schemas::names::JOB_LABEL;
use drover_schemas::protocol::{Verb, Write};
use drover_schemas::{
    AllocationPhase, AllocationStatus, AttachmentState, DeploymentStatus, Kind, VolumePhase, VolumeStatus, reason,
};
use indexmap::IndexMap;
use serde_json::{Value, json};

use super::{Holders, holders};
use crate::view::{AllocationRecord, JobKey, VolumeRecord};
use crate::{Config, Key, Now, Observed, Round, View};

/// Enough for a preemption to override a disruption budget, and too little for a rollout to miss its deadline.
const WAIT_IN_ALL: Duration = Duration::from_secs(35);
/// A rollout that has gone well for this many allocations is hurried, or a large one would take quadratic time.
const EXACTLY_UP_TO: u32 = 32;
const NEVER: drover_schemas::Duration = drover_schemas::Duration::minutes(100 * 365 * 24 * 60);

pub(super) struct Rehearsal<'a> {
    stored: &'a dyn Stored,
    /// By plural, namespace and name. As text, which takes a fifth of the memory.
    written: HashMap<(&'static str, String, String), Option<String>>,
    now: Now,
    waited: Duration,
    /// Gives uids.
    serial: u64,
    displaced: u32,
    pub view: View,
    /// Those that are planned, each with what it had at first.
    pub jobs: IndexMap<JobKey, Holders>,
    /// By job and group.
    pub canaries: HashMap<(JobKey, String), u32>,
}

fn text<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

impl<'a> Rehearsal<'a> {
    pub fn of(stored: &'a dyn Stored) -> Self {
        let (mut view, now) = (View::default(), Now::read());
        stored.each(&mut |json| {
            serde_json::from_slice(json)
                .iter()
                .for_each(|object: &Observed| view.apply(object, true, now.instant, &mut drop));
        });
        let (written, waited, serial, displaced, jobs, canaries) = Default::default();
        Self { stored, written, now, waited, serial, displaced, view, jobs, canaries }
    }

    /// Stores an object, and from then on plans the job that it is or belongs to.
    pub fn apply(&mut self, mut object: Value) {
        let Some(kind) = Kind::named(text(&object, "/kind")) else { return };
        let [namespace, name] = ["/metadata/namespace", "/metadata/name"].map(|at| text(&object, at).to_owned());
        let job = if kind.name == "Job" { Some(&*name) } else { object["metadata"]["labels"][JOB_LABEL].as_str() };
        if let Some(job) = job.filter(|_| kind.name == "Job" || kind.managed) {
            let job = JobKey { namespace: namespace.as_str().into(), name: job.into() };
            self.jobs.entry(job).or_insert_with_key(|job| holders(&self.view, job));
        }
        if object["metadata"]["uid"].is_null() {
            self.serial += 1;
            let first =
                json!({"uid": format!("new-{}", self.serial), "creationTimestamp": self.now.time, "generation": 1});
            json_patch::merge(&mut object["metadata"], &first);
        }
        object["metadata"]["resourceVersion"] = json!((self.view.version() + 1).to_string());
        let metadata = &object["metadata"];
        let exists = metadata["deletionTimestamp"].is_null() || !metadata["finalizers"][0].is_null();
        let json = object.to_string();
        serde_json::from_str(&json)
            .iter()
            .for_each(|it: &Observed| self.view.apply(it, exists, self.now.instant, &mut drop));
        self.written.insert((kind.plural, namespace, name), exists.then_some(json));
    }

    /// Returns whether anything more may happen.
    pub fn step(&mut self) -> bool {
        self.view.haste = self.displaced.saturating_sub(EXACTLY_UP_TO) / 8;
        let config = Config { server_id: String::new(), gc_after: NEVER, node_label_prefixes: Vec::new() };
        let volumes = self.volumes().map(|(name, _)| Key::Volume(name.clone()));
        let keys: Vec<Key> = volumes.chain(self.jobs.keys().cloned().map(Key::Job)).collect();
        let mut round = Round::new(&self.view, &config, self.now);
        let plans: Vec<_> = keys.iter().map(|key| round.plan(key)).collect();
        let wake = plans.iter().filter_map(|plan| plan.wake_after).min();
        let mut is_busy = self.perform_all(plans.into_iter().flat_map(|plan| plan.writes).collect());
        is_busy |= self.perform_all(self.reports());
        if let Some(wait) = wake.filter(|wait| !is_busy && !wait.is_zero() && self.waited + *wait <= WAIT_IN_ALL) {
            let span = drover_schemas::Duration::millis(wait.as_millis() as u64 + 1);
            self.now = Now { time: self.now.time + span, instant: self.now.instant + span.into() };
            self.waited += span.into();
            return true;
        }
        is_busy
    }

    fn volumes(&self) -> impl Iterator<Item = (&JobKey, &VolumeRecord)> {
        self.view.volumes.iter().filter(|(name, _)| self.jobs.keys().any(|job| job.namespace == name.namespace))
    }

    /// What agents and the operator would write next.
    fn reports(&self) -> Vec<Write> {
        let families = || self.jobs.keys().filter_map(|job| self.view.families.get(job));
        let is_attended =
            |it: &&AllocationRecord| self.view.nodes.get(&it.spec.node_name).is_some_and(|it| it.is_ready);
        let allocations = families().flat_map(|family| family.allocations.values()).filter(is_attended);
        let of_tasks = allocations.filter_map(|it| Some(it.handle.write(Verb::SetStatus, obedience(it)?)));
        let of_volumes = self.volumes().filter_map(|(name, volume)| {
            let status = self.tended(name, volume);
            (status != volume.status).then(|| volume.handle.write(Verb::SetStatus, status))
        });
        let waiting = families().flat_map(|family| family.deployments.values());
        let waiting =
            waiting.filter(|it| it.status.reason == DeploymentStatus::AWAITING_PROMOTION && !it.spec.promoted);
        let promotions = waiting.map(|it| it.handle.write(Verb::Patch, json!({"spec": {"promoted": true}})));
        of_tasks.chain(of_volumes).chain(promotions).collect()
    }

    fn tended(&self, name: &JobKey, volume: &VolumeRecord) -> VolumeStatus {
        let mut status = volume.status.clone();
        if status.phase == VolumePhase::Pending && !status.controller_node.is_empty() && status.failure.is_empty() {
            status.phase = VolumePhase::Ready;
        }
        for claim in status.claims.iter_mut().filter(|it| self.view.nodes.get(&it.node).is_some_and(|it| it.is_ready)) {
            claim.released |= self.view.claimants(name).all(|(it, _)| *it.handle.uid != claim.uid);
        }
        status.attachments.retain(|attachment| attachment.state != AttachmentState::Detaching);
        status
    }

    /// Returns whether any changed something.
    fn perform_all(&mut self, writes: Vec<Write>) -> bool {
        writes.iter().filter_map(|write| self.perform(write)).count() > 0
    }

    fn perform(&mut self, Write { verb, resource, namespace, name, body, .. }: &Write) -> Option<()> {
        let (kind, body): (_, Value) = (Kind::with_plural(resource)?, serde_json::from_str(body.get()).ok()?);
        if body["spec"]["canary"] == true && *verb == Verb::Create {
            let job = JobKey {
                namespace: namespace.as_str().into(),
                name: body["metadata"]["labels"][JOB_LABEL].as_str()?.into(),
            };
            *self.canaries.entry((job, text(&body, "/spec/group/name").into())).or_default() += 1;
        }
        let is_displacement = body["spec"]["desired"] == "Stop" || !body["spec"]["jobVersion"].is_null();
        self.displaced += u32::from(is_displacement && *verb == Verb::Patch);
        let mut object: Value = match self.written.get(&(kind.plural, namespace.clone(), name.clone())) {
            _ if *verb == Verb::Create => json!({"kind": kind.name}),
            Some(written) => serde_json::from_str(written.as_ref()?).ok()?,
            None => serde_json::from_slice(&self.stored.get(kind, namespace, name)?).ok()?,
        };
        let before = object.clone();
        match verb {
            Verb::Create | Verb::Patch => json_patch::merge(&mut object, &body),
            Verb::SetStatus => object["status"] = body,
            Verb::PatchStatus => json_patch::merge(&mut object["status"], &body),
            Verb::Delete => object["metadata"]["deletionTimestamp"] = json!(self.now.time),
        }
        // Admission is what takes a lost allocation back, and keeps a late report from undoing an ending.
        if kind.name == "Allocation" && before["status"]["phase"] == json!(AllocationPhase::Lost) {
            object = kind.admit(object, Some(&before), self.now.time).ok()?;
        }
        (object != before).then(|| self.apply(object))
    }
}

/// `None` if its agent has nothing to do.
fn obedience(allocation: &AllocationRecord) -> Option<AllocationStatus> {
    let AllocationRecord { spec, status, .. } = allocation;
    let known = AllocationStatus { acknowledged: true, refreshes: spec.refreshes, ..AllocationStatus::default() };
    let is_settled = match allocation.may_return() {
        true => status.late_phase.is_some(),
        false if allocation.should_run() => allocation.is_healthy() && !status.outdated,
        false => !allocation.is_live() && !allocation.is_missing(),
    };
    if is_settled {
        return None;
    }
    let next = match allocation.should_run() || allocation.may_return() {
        true => {
            let checks_hash = allocation.template().checks_hash.clone();
            AllocationStatus { phase: AllocationPhase::Running, healthy: Some(true), checks_hash, ..known }
        }
        false => AllocationStatus { phase: AllocationPhase::Complete, reason: reason::STOPPED.into(), ..known },
    };
    Some(next)
}
