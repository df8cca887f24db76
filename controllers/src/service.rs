//! Keeps each Service in step with what the allocations that offer it report.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use drover_schemas::attributes::label_of;
use drover_schemas::protocol::{Verb, Write};
use drover_schemas::variables::{Subject, replace};
use drover_schemas::{InstanceSet, ObjectMeta, Service, ServiceSpec, Text};
use serde_json::json;

use crate::collector::is_gone;
use crate::view::Named;
use crate::{Now, Plan, View};

/// Every change sends the whole object to every watcher, so a large service is written less often.
const REST_PER_INSTANCE: Duration = Duration::from_micros(250);
/// With more, the object could outgrow the store's limit. The healthy come first.
const MOST_INSTANCES: usize = 10_000;

pub(crate) fn plan(view: &View, name: &Named, now: Now) -> Plan {
    let (mut plan, stored) = (Plan::default(), view.services.get(name));
    if let Some(stored) = stored {
        let lists = stored.spec.sets.iter().flat_map(|set| set.healthy.values().chain(set.unhealthy.values()));
        let rest = REST_PER_INSTANCE * u32::try_from(lists.map(Vec::len).sum::<usize>()).unwrap_or(0);
        let left = (stored.seen_at + rest).saturating_duration_since(now.instant);
        if !left.is_zero() {
            plan.wake_in(left);
            return plan;
        }
    }
    match (stored, instances(view, name)) {
        (Some(stored), None) if !stored.handle.deleting => plan.push(stored.handle.write(Verb::Delete, ())),
        (Some(stored), Some(spec)) if stored.spec != spec => {
            plan.push(stored.handle.write(Verb::Patch, json!({"spec": spec})))
        }
        (None, Some(spec)) if !is_gone(&view.ownership, &name.namespace) => {
            let [namespace, name] = [&name.namespace, &name.name].map(|text| Some(text.to_string()));
            plan.push(Write::create(&Service::new(ObjectMeta { namespace, name, ..ObjectMeta::default() }, spec)));
        }
        _ => {}
    }
    plan
}

/// `None` if nothing offers it.
fn instances<'a>(view: &'a View, name: &'a Named) -> Option<ServiceSpec> {
    let (mut is_offered, mut found) = (false, Vec::new());
    for (job, allocation) in view.providers(name) {
        let (spec, group) = (&allocation.spec, &allocation.template().group);
        let Some(service) = group.services.iter().find(|service| service.name == *name.name) else { continue };
        is_offered = true;
        let reported = allocation.status.services.iter().find(|it| it.name == service.name);
        let reported = reported.filter(|_| allocation.should_run());
        let Some((reported, endpoint)) = reported.and_then(|it| Some((it, endpoint(&it.endpoint)?))) else {
            continue;
        };
        let is_healthy =
            reported.healthy && view.nodes.get(&spec.node_name).is_some_and(|node| node.is_accounted_for());
        let filled = |tag: &str| {
            let (namespace, handle) = (&*job.namespace, &allocation.handle);
            let (task, address_of) = (service.task_in(group)?, &|_: &str| endpoint.ip());
            let (job, allocation, uid) = (&*job.name, &*handle.name, &*handle.uid);
            let subject = Subject { namespace, job, parent: None, allocation, uid, spec, group, task, address_of };
            // A tag that was added in place may name a label that the allocation does not carry.
            let of_node = |name: &str| view.nodes.get(&spec.node_name)?.labels.get(&label_of(name)?).cloned();
            Some(replace(&subject.replace_in_tag(tag), of_node))
        };
        let shown = |text: &'a Text| match group.is_like_nomad() && text.contains("${") {
            true => filled(text).map_or(Cow::from(&**text), Cow::from),
            false => Cow::from(&**text),
        };
        let meta = Vec::from_iter(service.meta_of(spec.canary).iter().map(|(key, value)| (key, shown(value))));
        let tags = (Vec::from_iter(service.tags_of(spec.canary).iter().map(shown)), meta);
        found.push((!is_healthy, &spec.node_name, &reported.endpoint, (&*job.name, &*group.name, spec.canary, tags)));
    }
    found.sort_unstable();
    let mut sets = BTreeMap::new();
    for (is_unhealthy, node, endpoint, kind) in found.into_iter().take(MOST_INSTANCES) {
        let set = sets.entry(kind).or_insert_with_key(|(job, group, canary, (tags, meta))| InstanceSet {
            job: (*job).into(),
            group: (*group).into(),
            canary: *canary,
            tags: tags.iter().map(Cow::to_string).collect(),
            meta: meta.iter().map(|(key, value)| ((*key).clone(), value.to_string())).collect(),
            ..InstanceSet::default()
        });
        if is_unhealthy { &mut set.unhealthy } else { &mut set.healthy }
            .entry(node.clone())
            .or_default()
            .push(endpoint.clone());
    }
    is_offered.then(|| ServiceSpec { sets: sets.into_values().collect() })
}

fn endpoint(text: &str) -> Option<SocketAddr> {
    text.parse().ok().filter(|endpoint: &SocketAddr| endpoint.to_string() == text)
}
