//! A cluster in a map. Tests play the operator and the agents.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Instant;

use drover_controllers::{Config, Key, Now, Round, View};
use drover_schemas::protocol::{Verb, Write};
use drover_schemas::{Allocation, AllocationPhase, Duration, Job, Kind, Time};
use serde_json::{Value, json};

pub struct World {
    objects: BTreeMap<(&'static str, String), Value>,
    version: u64,
    view: View,
    due: VecDeque<Key>,
    wakes: HashMap<Key, Instant>,
    pub now: Now,
    pub gc_after: Duration,
    /// Says of each write of the controllers whether it is lost.
    pub loses: Box<dyn FnMut() -> bool>,
    pub writes: usize,
}

pub fn job(name: &str, job_type: &str, group: Value) -> Value {
    let task = json!({"name": "t", "driver": "raw_exec", "config": {"command": "run"}});
    let mut whole = json!({"name": "g", "tasks": [task]});
    json_patch::merge(&mut whole, &group);
    json!({"metadata": {"name": name}, "spec": {"type": job_type, "groups": [whole]}})
}

pub fn tasks(command: &str, cpu: &str) -> Value {
    json!([{"name": "t", "driver": "raw_exec", "config": {"command": command}, "resources": {"cpu": cpu}}])
}

pub fn name(allocation: &Allocation) -> &str {
    allocation.metadata.name.as_deref().unwrap()
}

impl World {
    pub fn with_nodes(names: &[&str]) -> Self {
        let now = Now { time: "2030-01-01T00:00:00Z".parse().unwrap(), instant: Instant::now() };
        let (objects, version, view, due, wakes, writes) = Default::default();
        let mut world = Self {
            objects,
            version,
            view,
            due,
            wakes,
            now,
            gc_after: Duration::minutes(60),
            loses: Box::new(|| false),
            writes,
        };
        world.merge("Namespace", "default", json!({}));
        for name in names {
            let status = json!({"capacity": {"cpu": "1", "memory": "8Gi"}, "drivers": {"raw_exec": {"healthy": true}}});
            world.merge("Node", name, json!({"metadata": {"labels": {"name": name}}, "status": status}));
            world.set_ready(name, true);
        }
        world
    }

    pub fn set_ready(&mut self, node: &str, ready: bool) {
        let condition = json!({"type": "Ready", "status": if ready { "True" } else { "False" }, "lastTransitionTime": self.now.time});
        self.merge("Node", node, json!({"status": {"conditions": [condition]}}));
    }

    pub fn apply(&mut self, job: Value) {
        self.merge("Job", job["metadata"]["name"].clone().as_str().unwrap(), job);
    }

    /// Creates or patches.
    pub fn merge(&mut self, kind: &str, name: &str, patch: Value) {
        let kind = Kind::named(kind).unwrap();
        let stored = self.objects.get(&(kind.name, name.into())).cloned();
        let metadata = json!({"name": name, "namespace": kind.namespaced.then_some("default"), "uid": format!("uid-{}", self.version)});
        let mut object =
            stored.clone().unwrap_or(json!({"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata}));
        json_patch::merge(&mut object, &patch);
        let mut object = kind.admit(object, stored.as_ref(), self.now.time).unwrap();
        if stored.as_ref().is_none_or(|stored| stored["spec"] != object["spec"]) {
            object["metadata"]["generation"] = json!(object["metadata"]["generation"].as_i64().unwrap_or(0) + 1);
        }
        if stored.as_ref() == Some(&object) {
            return;
        }
        self.version += 1;
        object["metadata"]["resourceVersion"] = json!(self.version.to_string());
        let exists = object["metadata"]["deletionTimestamp"].is_null() || !object["metadata"]["finalizers"].is_null();
        self.observe(&object, exists);
        if exists {
            self.objects.insert((kind.name, name.into()), object)
        } else {
            self.objects.remove(&(kind.name, name.into()))
        };
    }

    pub fn delete(&mut self, kind: &'static str, name: &str) {
        if self.get(kind, name).is_some() {
            self.merge(kind, name, json!({"metadata": {"deletionTimestamp": self.now.time}}));
        }
    }

    fn observe(&mut self, object: &Value, exists: bool) {
        let observed = serde_json::from_str(&object.to_string()).unwrap();
        self.view.apply(&observed, exists, self.now.instant, &mut |key| {
            self.due.extend((!self.due.contains(&key)).then_some(key))
        });
    }

    /// A new leader knows only what is stored.
    pub fn change_leader(&mut self) {
        (self.view, self.due, self.wakes) = Default::default();
        self.objects.clone().values().for_each(|object| self.observe(object, true));
    }

    pub fn round(&mut self) {
        let config = Config { server_id: String::new(), gc_after: self.gc_after };
        let mut round = Round::new(&self.view, &config, self.now);
        let plans: Vec<_> = self.due.drain(..).map(|key| (round.plan(&key), key)).collect();
        for (plan, key) in &plans {
            if plan.waits_for_room {
                self.view.wait_for_room(key);
            }
            self.wakes.extend(plan.wake_after.map(|wait| (key.clone(), self.now.instant + wait)));
        }
        for (plan, key) in plans {
            for write in plan.writes {
                if ((self.loses)() || !self.perform(write)) && !self.due.contains(&key) {
                    self.due.push_back(key.clone());
                }
            }
        }
    }

    fn perform(&mut self, write: Write) -> bool {
        self.writes += 1;
        let (kind, body) = (
            Kind::with_plural(&write.resource).unwrap().name,
            serde_json::from_str::<Value>(write.body.get()).unwrap(),
        );
        let stored = self.get(kind, &write.name).cloned().unwrap_or_default();
        let holds = |field: &str, wanted: &Option<String>| {
            wanted.as_ref().is_none_or(|wanted| stored["metadata"][field] == **wanted)
        };
        if stored.is_null() != (write.verb == Verb::Create)
            || !holds("uid", &write.uid)
            || !holds("resourceVersion", &write.resource_version)
        {
            return false;
        }
        match write.verb {
            Verb::Create | Verb::Patch => self.merge(kind, &write.name, body),
            Verb::PatchStatus => self.merge(kind, &write.name, json!({"status": body})),
            Verb::SetStatus => self.merge(
                kind,
                &write.name,
                json!({"status": drover_schemas::protocol::replacing(&stored["status"], &body)}),
            ),
            Verb::Delete => self.delete(kind, &write.name),
        }
        true
    }

    /// Plans until nothing is due.
    pub fn settle(&mut self) -> &mut Self {
        for _ in 0..200 {
            if self.due.is_empty() {
                return self;
            }
            self.round();
        }
        panic!("the controllers do not stop writing");
    }

    /// Moves time on. Only the wake-ups that planners have asked for make anything due.
    pub fn pass(&mut self, span: &str) -> &mut Self {
        let span: Duration = span.parse().unwrap();
        self.now = Now { time: self.now.time + span, instant: self.now.instant + span.into() };
        let mut woken: Vec<Key> = self.wakes.extract_if(|_, at| *at <= self.now.instant).map(|(key, _)| key).collect();
        woken.retain(|key| !self.due.contains(key));
        woken.sort_by_key(|key| format!("{key:?}"));
        self.due.extend(woken);
        self
    }

    pub fn time(&self) -> Time {
        self.now.time
    }

    pub fn get(&self, kind: &'static str, name: &str) -> Option<&Value> {
        self.objects.get(&(kind, name.into()))
    }

    pub fn job(&self, name: &str) -> Job {
        serde_json::from_value(self.get("Job", name).unwrap().clone()).unwrap()
    }

    /// By slot, and then from old to new.
    pub fn allocations(&self) -> Vec<Allocation> {
        let stored = self.objects.iter().filter(|((kind, _), _)| *kind == "Allocation");
        let mut all: Vec<Allocation> =
            stored.map(|(_, object)| serde::Deserialize::deserialize(object).unwrap()).collect();
        all.sort_by_key(|it| (it.job_name().to_owned(), it.spec.index, it.spec.serial));
        all
    }

    pub fn live(&self) -> Vec<Allocation> {
        self.allocations().into_iter().filter(|it| !it.status.phase.is_final()).collect()
    }

    pub fn report(&mut self, allocation: &Allocation, mut status: Value) -> &mut Self {
        status["acknowledged"] = json!(true);
        self.merge("Allocation", name(allocation), json!({"status": status}));
        self
    }

    /// What a working agent does next: it stops what is unwanted, and brings the rest up healthy.
    pub fn obey(&mut self, allocation: &Allocation) {
        match allocation.should_run() {
            true => self.report(allocation, json!({"phase": AllocationPhase::Running, "healthy": true})),
            false => self.report(allocation, json!({"phase": AllocationPhase::Complete, "reason": "Stopped"})),
        };
    }

    pub fn obey_all(&mut self) -> &mut Self {
        self.settle().live().iter().for_each(|allocation| self.obey(allocation));
        self.settle()
    }
}
