//! Every object's identity, owners and finalizers, whatever its kind.

use std::collections::HashMap;
use std::sync::Arc;

use drover_schemas::protocol::{Verb, Write};
use drover_schemas::{Allocation, Kind, Namespace, OwnerReference, Time};
use indexmap::IndexSet;
use serde::Serialize;
use serde_json::json;

use super::Observed;
use crate::Key;

pub type Uid = Arc<str>;

/// The metadata of one object at one version. Writes to the object are made from it.
#[derive(Debug)]
pub(crate) struct Handle {
    pub kind: &'static Kind,
    pub namespace: String,
    pub name: String,
    pub uid: Uid,
    pub version: u64,
    pub created: Time,
    pub deleting: bool,
    pub finalizers: Vec<String>,
    pub owners: Vec<OwnerReference>,
}

impl Handle {
    pub(super) fn of(kind: &'static Kind, object: &Observed) -> Self {
        let metadata = &object.metadata;
        Self {
            kind,
            namespace: object.namespace().into(),
            name: object.name().into(),
            uid: metadata.uid.as_deref().unwrap_or_default().into(),
            version: object.version(),
            created: metadata.creation_timestamp.as_ref().map(|time| time.0.into()).unwrap_or_default(),
            deleting: metadata.deletion_timestamp.is_some(),
            finalizers: metadata.finalizers.clone().unwrap_or_default(),
            owners: metadata.owner_references.clone().unwrap_or_default(),
        }
    }

    pub fn is_owned_by(&self, owner: &Self) -> bool {
        self.owners.iter().any(|reference| *reference.uid == *owner.uid)
    }

    pub fn has_finalizer(&self, name: &str) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == name)
    }

    /// A write that holds at any version of this object.
    pub fn write(&self, verb: Verb, body: impl Serialize) -> Write {
        Write { uid: Some(self.uid.to_string()), ..Write::new(self.kind, &self.namespace, &self.name, verb, body) }
    }

    /// A write that holds only at this version.
    pub fn swap(&self, verb: Verb, body: impl Serialize) -> Write {
        self.write(verb, body).if_version(self.version)
    }

    pub fn release(&self, finalizer: &str) -> Write {
        let others: Vec<&String> = self.finalizers.iter().filter(|name| *name != finalizer).collect();
        self.swap(Verb::Patch, json!({"metadata": {"finalizers": (!others.is_empty()).then_some(others)}}))
    }
}

#[derive(Default)]
pub(crate) struct Ownership {
    objects: HashMap<Uid, Arc<Handle>>,
    /// By the uid of their owner, which need not exist.
    dependents: Index,
    /// By the name of their namespace, which need not exist.
    contents: Index,
    /// Those of the contents that are allocations.
    allocations: Index,
    namespaces: HashMap<String, Arc<Handle>>,
}

#[derive(Default)]
struct Index(HashMap<String, IndexSet<Uid>>);

impl Index {
    fn get(&self, key: &str) -> impl Iterator<Item = &Uid> {
        self.0.get(key).into_iter().flatten()
    }

    fn set(&mut self, key: &str, uid: &Uid, present: bool) {
        if present {
            self.0.entry(key.to_owned()).or_default().insert(uid.clone());
        } else if self.0.get_mut(key).is_some_and(|uids| uids.swap_remove(uid) && uids.is_empty()) {
            self.0.remove(key);
        }
    }
}

impl Ownership {
    pub fn get(&self, uid: &str) -> Option<&Handle> {
        self.objects.get(uid).map(Arc::as_ref)
    }

    pub(super) fn uids(&self) -> impl Iterator<Item = &Uid> {
        self.objects.keys()
    }

    pub fn namespace(&self, name: &str) -> Option<&Handle> {
        self.namespaces.get(name).map(Arc::as_ref)
    }

    pub fn dependents(&self, owner: &str) -> impl Iterator<Item = &Handle> {
        self.dependents.get(owner).filter_map(|uid| self.get(uid))
    }

    pub fn is_empty(&self, namespace: &str) -> bool {
        self.contents.get(namespace).next().is_none()
    }

    pub fn has_allocations(&self, namespace: &str) -> bool {
        self.allocations.get(namespace).next().is_some()
    }

    pub(super) fn apply(&mut self, handle: &Arc<Handle>, exists: bool, due: &mut impl FnMut(Key)) {
        let uid = &handle.uid;
        let before = if exists { self.objects.insert(uid.clone(), handle.clone()) } else { self.objects.remove(uid) };
        let is_namespace = handle.kind == Kind::of::<Namespace>();
        match (is_namespace, exists) {
            (true, true) => drop(self.namespaces.insert(handle.name.clone(), handle.clone())),
            (true, false) => drop(self.namespaces.remove(&handle.name)),
            (false, _) => {}
        }
        let unchanged = |before: &Arc<Handle>| {
            (&before.owners, &before.finalizers, before.deleting)
                == (&handle.owners, &handle.finalizers, handle.deleting)
        };
        if exists && before.as_ref().is_some_and(unchanged) {
            return;
        }
        for (handle, present) in before.iter().map(|before| (before, false)).chain(exists.then_some((handle, true))) {
            handle.owners.iter().for_each(|owner| self.dependents.set(&owner.uid, uid, present));
            self.contents.set(&handle.namespace, uid, present);
        }
        if handle.kind == Kind::of::<Allocation>() {
            self.allocations.set(&handle.namespace, uid, exists);
            // What the tasks of a deleted namespace use has waited for the last of them.
            if !self.has_allocations(&handle.namespace)
                && self.namespace(&handle.namespace).is_none_or(|home| home.deleting)
            {
                self.contents.get(&handle.namespace).for_each(|uid| due(Key::Object(uid.clone())));
            }
        }

        let owners = before.iter().chain([handle]).flat_map(|handle| &handle.owners).map(|owner| self.get(&owner.uid));
        let waiting = owners.chain([self.namespace(&handle.namespace)]).flatten().filter(|holder| holder.deleting);
        let ends = !exists || handle.deleting;
        let dependents = self.dependents.get(uid).take_while(|_| ends);
        let contents = self.contents.get(&handle.name).take_while(|_| ends && is_namespace);
        let affected = waiting.map(|holder| &holder.uid).chain(dependents).chain(contents).chain([uid]);
        affected.for_each(|uid| due(Key::Object(uid.clone())));
    }
}
