//! Keeps each Service in step with what the allocations that offer it report.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use drover_schemas::attributes::label_of;
use drover_schemas::protocol::{Verb, Write};
use drover_schemas::template::SourceKind;
use drover_schemas::variables::{Subject, replace};
use drover_schemas::{Group, InstanceSet, ObjectMeta, Service, ServiceSpec, Text};
use serde_json::json;

use crate::collector::is_gone;
use crate::view::{AllocationRecord, JobKey, Named};
use crate::{Now, Plan, View};

/// Every change sends the whole object to every watcher, so a large service is written less often.
const REST_PER_INSTANCE: Duration = Duration::from_micros(250);
/// With more, the object could outgrow the store's limit. The healthy come first.
const MOST_INSTANCES: usize = 10_000;

/// The list of its set that an instance is in.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Health {
    Healthy,
    Restarting,
    Unhealthy,
}

pub(crate) fn plan(view: &View, name: &Named, now: Now) -> Plan {
    let (mut plan, stored) = (Plan::default(), view.services.get(name));
    if let Some(stored) = stored {
        let lists = stored.spec.sets.iter().flat_map(|set| [&set.healthy, &set.restarting, &set.unhealthy]);
        let lists = lists.flat_map(BTreeMap::values);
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
        let health = match view.nodes.get(&spec.node_name).is_some_and(|node| node.is_accounted_for()) {
            true if reported.healthy => Health::Healthy,
            true if reported.restarting && !view.has_earlier_server() => Health::Restarting,
            _ => Health::Unhealthy,
        };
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
        found.push((health, &spec.node_name, &reported.endpoint, (&*job.name, &*group.name, spec.canary, tags)));
    }
    found.sort_unstable();
    let mut sets = BTreeMap::new();
    for (health, node, endpoint, kind) in found.into_iter().take(MOST_INSTANCES) {
        let set = sets.entry(kind).or_insert_with_key(|(job, group, canary, (tags, meta))| InstanceSet {
            job: (*job).into(),
            group: (*group).into(),
            canary: *canary,
            tags: tags.iter().map(Cow::to_string).collect(),
            meta: meta.iter().map(|(key, value)| ((*key).clone(), value.to_string())).collect(),
            ..InstanceSet::default()
        });
        let list = match health {
            Health::Healthy => &mut set.healthy,
            Health::Restarting => &mut set.restarting,
            Health::Unhealthy => &mut set.unhealthy,
        };
        list.entry(node.clone()).or_default().push(endpoint.clone());
    }
    is_offered.then(|| ServiceSpec { sets: sets.into_values().collect() })
}

/// Whether each of its services is listed as unhealthy, so that restarting it takes nothing out of service.
pub(crate) fn is_failing(allocation: &AllocationRecord) -> bool {
    let (listed, offered) = (&allocation.status.services, allocation.template().group.services.len());
    offered > 0 && listed.iter().filter(|it| !it.healthy && !it.restarting).count() == offered
}

/// Whether replacing an allocation of `group` for a changed template would change its templates again.
///
/// A replacement has another endpoint. So a group that lists itself is never current, and neither are groups that list
/// each other, unless one of them restarts in place.
pub(crate) fn replacement_feeds_back(view: &View, job: &JobKey, group: &Group) -> bool {
    let (mut seen, mut due) = (BTreeSet::new(), Vec::from_iter(services_that_restart(view, job, group)));
    while let Some(name) = due.pop() {
        if group.services.iter().any(|own| own.name == name) {
            return true;
        }
        if !seen.insert(name.clone()) {
            continue;
        }
        let service = job.neighbour(&name);
        let providers = view.providers(&service).map(|(_, allocation)| allocation.template());
        let providers: BTreeMap<&String, &Group> = providers.map(|it| (&it.content_hash, &it.group)).collect();
        for provider in providers.into_values() {
            if provider.update.max_parallel() == 0 && provider.services.iter().any(|service| service.name == name) {
                due.extend(services_that_restart(view, job, provider));
            }
        }
    }
    false
}

/// The Services whose change restarts a task of the group. A name that is computed can be any of the namespace.
fn services_that_restart(view: &View, job: &JobKey, group: &Group) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for template in group.restarting_templates() {
        let reads = template.data.as_ref().and_then(|data| template.program(data).ok()).map(|program| program.reads);
        let Some(reads) = reads.filter(|reads| !reads.any_of.contains(&SourceKind::Service)) else {
            let all = view.services.keys().filter(|service| service.namespace == job.namespace);
            return all.map(|service| service.name.to_string()).collect();
        };
        names.extend(reads.named.into_iter().filter(|it| it.kind == SourceKind::Service).map(|it| it.name));
    }
    names
}

fn endpoint(text: &str) -> Option<SocketAddr> {
    text.parse().ok().filter(|endpoint: &SocketAddr| endpoint.to_string() == text)
}
