//! The server: objects in a map, changed by the real rules, and the roll of the nodes that it hears.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use drover_apiserver::rules::{self, Decision, Roll};
use drover_controllers::Observed;
use drover_schemas::protocol::{SILENT_NODES_ANNOTATION, Verb, Write, WriteResult};
use drover_schemas::template::{Content, Contents};
use drover_schemas::{Dispatch, Job, Kind, Lease, Namespace, Volume};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Event, Simulation};
use crate::guarantees::{Change, Object};
use crate::load::{Step, VOLUME};

const TICK: u64 = 500;
const NODE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Store {
    /// By resource and name, with the position of its latest entry in the log.
    objects: BTreeMap<(String, String), (Value, usize)>,
    /// The version of each change is its position and 1.
    pub log: Vec<Entry>,
    /// The Secrets and Services, as templates read them.
    pub contents: Arc<Contents>,
    pub roll: Roll,
    published: Option<String>,
    /// How many faults keep it from answering.
    pub down: u32,
    pub clock_offset: i64,
}

pub(super) struct Entry {
    pub exists: bool,
    pub observed: Observed,
    pub object: Option<Object>,
}

impl Store {
    pub fn present(&self) -> impl Iterator<Item = &Entry> {
        self.objects.values().map(|(_, position)| &self.log[*position])
    }

    pub fn node(&self, name: &str) -> Option<&drover_schemas::Node> {
        match &self.log[self.objects.get(&("nodes".into(), name.into()))?.1].object {
            Some(Object::Node(node)) => Some(node),
            _ => None,
        }
    }

    pub fn volume(&self) -> Option<Arc<Volume>> {
        match &self.log[self.objects.get(&("volumes".into(), VOLUME.into()))?.1].object {
            Some(Object::Volume(volume)) => Some(volume.clone()),
            _ => None,
        }
    }

    /// A server that starts has heard nobody, and holds that against nobody.
    pub fn restart(&mut self) {
        (self.roll, self.published) = Default::default();
        let nodes: Vec<Object> = self.present().filter_map(|entry| entry.object.clone()).collect();
        nodes.iter().for_each(|object| self.enrol(object));
    }

    fn enrol(&mut self, object: &Object) {
        if let Object::Node(node) = object {
            self.roll.observe(
                node.metadata.name.as_deref().unwrap_or_default(),
                node.status.session,
                node.status.is_ready(),
            );
        }
    }
}

impl Simulation {
    pub(super) fn found_cluster(&mut self) {
        for name in ["default", "drover-system"] {
            self.write(&Write::new(
                Kind::of::<Namespace>(),
                "",
                name,
                Verb::Create,
                json!({"apiVersion": "v1", "kind": "Namespace"}),
            ));
        }
        // They never run out, since the simulation has one server and says itself when that is gone.
        let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "spec": {"leaseDurationSeconds": 1_000_000}});
        for name in ["server-1", "term"] {
            self.write(&Write::new(Kind::of::<Lease>(), "drover-system", name, Verb::Create, &lease));
        }
    }

    pub(super) fn operate(&mut self, step: Step) {
        let stored = |job: &str| &self.store.objects[&("jobs".into(), job.into())].0;
        let write = match step {
            Step::Write(write) => write,
            Step::Dispatch { job, key } => {
                let request = Dispatch { idempotency_key: Some(key), ..Dispatch::default() };
                let parent = Job::deserialize(stored(job)).expect("it is a job");
                Write::create(&parent.dispatched(&request, "").expect("the job takes dispatches"))
            }
            Step::Scale { job, count } => {
                let mut groups = stored(job)["spec"]["groups"].clone();
                groups[0]["count"] = count.into();
                Write::new(Kind::of::<Job>(), "default", job, Verb::Patch, json!({"spec": {"groups": groups}}))
            }
            Step::Pause(_) => return,
        };
        let result = self.write(&write);
        assert!(result.succeeded() || result.is_outdated(), "the load is refused: {}", result.message);
    }

    pub(super) fn write(&mut self, write: &Write) -> WriteResult {
        let (key, position) = ((write.resource.clone(), write.name.clone()), self.store.log.len());
        let stored = self.store.objects.get(&key).map(|(object, _)| object.clone());
        let (mut object, exists) =
            match rules::decide(write, stored, self.time(self.store.clock_offset), &format!("uid-{position}")) {
                Ok(Decision::Put(object)) => (object, true),
                Ok(Decision::Remove(object)) => (object, false),
                Ok(Decision::Keep(_)) => return WriteResult { code: 200, ..WriteResult::default() },
                Err(refusal) => return refusal,
            };
        let version = (position + 1).to_string();
        object["metadata"]["resourceVersion"] = json!(version);
        let json = serde_json::to_vec(&object).expect("an object is JSON");
        let entry = Entry {
            exists,
            observed: serde_json::from_slice(&json).expect("the leader can read it"),
            object: Object::of(&object),
        };
        if let Some(typed) = entry.object.clone() {
            self.store.enrol(&typed);
            if let Some((source, content)) = typed.as_source() {
                Arc::make_mut(&mut self.store.contents).insert(source, if exists { content } else { Content::Absent });
            }
            match &typed {
                Object::Allocation(allocation) => self.notify_agent(&allocation.spec.node_name),
                Object::Secret(_) | Object::Service(_) | Object::Volume(_) => {
                    (0..super::NODES).for_each(|node| self.notify_of_sources(node));
                }
                Object::Job(_) | Object::Node(_) => {}
            }
            self.chronicle.changes.push(Change { at: self.now, exists, object: typed });
        }
        self.store.log.push(entry);
        if exists {
            self.store.objects.insert(key, (object, position))
        } else {
            self.store.objects.remove(&key)
        };
        self.notify_leader();
        WriteResult { code: 200, resource_version: Some(version), ..WriteResult::default() }
    }

    pub(super) fn annotate_lease(&mut self, name: &str, key: &str, value: &str) {
        let patch = json!({"metadata": {"annotations": {key: value}}});
        self.write(&Write::new(Kind::of::<Lease>(), "drover-system", name, Verb::Patch, patch));
    }

    pub(super) fn tick(&mut self) {
        self.after(TICK, Event::ServerTick);
        if self.store.down > 0 {
            return;
        }
        self.store.roll.advance(Duration::from_millis(TICK));
        self.publish_silence();
    }

    pub(super) fn publish_silence(&mut self) {
        let silent = self.store.roll.silent(NODE_TIMEOUT);
        if self.store.published.as_ref() != Some(&silent) {
            self.annotate_lease("server-1", SILENT_NODES_ANNOTATION, &silent);
            self.store.published = Some(silent);
        }
    }
}
