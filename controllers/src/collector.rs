//! Deletes what has lost its owners or its namespace, old Events and expired Tokens, and lets go of what waited for that.

use drover_schemas::names::{CONTENTS_FINALIZER, FOREGROUND_FINALIZER, ORPHAN_FINALIZER};
use drover_schemas::protocol::{Verb, Write};
use drover_schemas::rbac::{Role, RoleBinding, ServiceAccount};
use drover_schemas::{ConfigMap, Event, Kind, Namespace, OwnerReference, Secret};
use serde_json::json;

use crate::view::{Handle, Ownership};
use crate::{Config, Now, Plan, View};

pub(crate) fn plan(view: &View, uid: &str, config: &Config, now: Now) -> Plan {
    let (mut plan, ownership) = (Plan::default(), &view.ownership);
    let Some(object) = ownership.get(uid) else { return plan };
    if outlasts_tasks(ownership, object) {
        return plan;
    }
    if object.kind == Kind::of::<Secret>() && is_gone(ownership, &object.namespace) && view.has_volume_with(object) {
        // The volume cannot be detached without its credentials.
        plan.wake_in(std::time::Duration::from_secs(1));
    } else if let Some(write) = as_dependent(ownership, object).or_else(|| as_owner(ownership, object)) {
        plan.push(write);
    } else if object.kind == Kind::of::<Event>()
        && let Some(event) = view.events.get(&(object.namespace.clone(), object.name.clone()))
        && !(event.is_last_failure || object.deleting)
        && plan.has_passed(event.last + config.gc_after, now)
    {
        plan.push(object.swap(Verb::Delete, ()));
    } else if let Some(token) = view.tokens.get(uid).filter(|_| !object.deleting) {
        // Or else it would have its role in a later namespace of that name.
        let is_homeless = token.namespace.as_ref().is_some_and(|name| is_gone(ownership, name));
        if is_homeless || token.expires_at.is_some_and(|expiry| plan.has_passed(expiry + config.gc_after, now)) {
            plan.push(object.swap(Verb::Delete, ()));
        }
    }
    plan
}

pub(crate) fn is_gone(ownership: &Ownership, namespace: &str) -> bool {
    ownership.namespace(namespace).is_none_or(|home| home.deleting)
}

/// A task may use these until it has ended, so a namespace that is deleted loses them after its allocations.
fn outlasts_tasks(ownership: &Ownership, object: &Handle) -> bool {
    let used = [
        Kind::of::<Secret>(),
        Kind::of::<ConfigMap>(),
        Kind::of::<ServiceAccount>(),
        Kind::of::<Role>(),
        Kind::of::<RoleBinding>(),
    ];
    ownership.has_allocations(&object.namespace)
        && is_gone(ownership, &object.namespace)
        && !object.deleting
        && used.contains(&object.kind)
}

// The view is one moment of the whole store, so an owner that it lacks is gone and not merely late.
fn as_dependent(ownership: &Ownership, object: &Handle) -> Option<Write> {
    let (mut kept, mut orphaned): (Vec<&OwnerReference>, bool) = (Vec::new(), false);
    for reference in &object.owners {
        match ownership.get(&reference.uid) {
            Some(owner) if owner.deleting && owner.has_finalizer(ORPHAN_FINALIZER) => orphaned = true,
            Some(owner) if owner.deleting && owner.has_finalizer(FOREGROUND_FINALIZER) => {}
            Some(_) => kept.push(reference),
            None => {}
        }
    }
    let abandoned = !object.owners.is_empty() && kept.is_empty() && !orphaned;
    let homeless = object.kind.namespaced && is_gone(ownership, &object.namespace);
    if (abandoned || homeless) && !object.deleting {
        return Some(object.swap(Verb::Delete, ()));
    }
    let owners = json!({"metadata": {"ownerReferences": (!kept.is_empty()).then_some(&kept)}});
    (!abandoned && kept.len() < object.owners.len()).then(|| object.swap(Verb::Patch, owners))
}

fn as_owner(ownership: &Ownership, object: &Handle) -> Option<Write> {
    let blocks =
        |reference: &OwnerReference| *reference.uid == *object.uid && reference.block_owner_deletion == Some(true);
    let is_done = |finalizer: &&String| match finalizer.as_str() {
        FOREGROUND_FINALIZER => !ownership.dependents(&object.uid).any(|dependent| dependent.owners.iter().any(blocks)),
        ORPHAN_FINALIZER => ownership.dependents(&object.uid).next().is_none(),
        CONTENTS_FINALIZER => object.kind != Kind::of::<Namespace>() || ownership.is_empty(&object.name),
        _ => false,
    };
    object.finalizers.iter().take_while(|_| object.deleting).find(is_done).map(|finalizer| object.release(finalizer))
}
