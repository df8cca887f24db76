//! Specs with what planning derives from them, which is worked out once.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock, Weak};

use drover_schemas::attributes::Mentions;
use drover_schemas::names::{DATACENTER_LABEL, POOL_LABEL};
use drover_schemas::{Constraint, Group, JobSpec, Matcher, Resources, Task, short_hash};

/// A group's spec as allocations carry it.
#[derive(Debug)]
pub(crate) struct Template {
    pub group: Group,
    pub process_hash: String,
    pub checks_hash: String,
    pub content_hash: String,
    pub resources: Resources,
    pub level: u32,
    pub needs_grants: bool,
    mentions: OnceLock<Mentions>,
    constraints: OnceLock<Vec<Matcher>>,
    affinities: OnceLock<Vec<(Matcher, i32)>>,
}

impl Template {
    fn new(group: Group) -> Self {
        Self {
            process_hash: group.process_hash(),
            checks_hash: group.checks_hash(),
            content_hash: short_hash(&group),
            resources: group.resources(),
            level: group.level(),
            needs_grants: group.tasks.iter().any(Task::needs_grant),
            mentions: OnceLock::new(),
            constraints: OnceLock::new(),
            affinities: OnceLock::new(),
            group,
        }
    }

    /// Whether the two succeed and fail alike: they have the same processes and the same checks.
    pub fn behaves_as(&self, other: &Self) -> bool {
        self.process_hash == other.process_hash && self.checks_hash == other.checks_hash
    }

    /// Whether it fits in whatever room `other` leaves.
    pub fn fits_within(&self, other: &Self) -> bool {
        self.resources.cpu <= other.resources.cpu
            && self.resources.memory <= other.resources.memory
            && self.group.ports == other.group.ports
            && (!self.needs_grants || self.requests().eq(other.requests()))
    }

    fn requests(&self) -> impl Iterator<Item = impl PartialEq> {
        self.group.tasks.iter().map(|task| (task.resources.cores, &task.resources.devices))
    }

    /// Whether it can be placed wherever `other` can.
    pub fn asks_no_more_than(&self, other: &Self) -> bool {
        let (own, theirs) = (&self.group, &other.group);
        self.fits_within(other)
            && self.level <= other.level
            && own.volumes == theirs.volumes
            && own.node_pool == theirs.node_pool
            && own.network.iter().all(|it| theirs.network.as_ref().is_some_and(|known| known.mode == it.mode))
            && (theirs.distinct_hosts || !own.distinct_hosts)
            && own.distinct_properties.iter().all(|property| theirs.distinct_properties.contains(property))
            && own.constraints.iter().all(|constraint| theirs.constraints.contains(constraint))
            && own.tasks.iter().all(|task| theirs.tasks.iter().any(|known| known.driver == task.driver))
    }

    /// The position of the first constraint that a node with these labels breaks.
    pub fn broken_constraint(&self, labels: &BTreeMap<String, String>) -> Option<usize> {
        let matchers =
            self.constraints.get_or_init(|| self.group.constraints.iter().map(Constraint::matcher).collect());
        matchers.iter().position(|matcher| !matcher.admits(labels))
    }

    pub fn admits(&self, labels: &BTreeMap<String, String>) -> bool {
        self.is_for_pool(labels) && self.broken_constraint(labels).is_none()
    }

    pub fn is_for_pool(&self, labels: &BTreeMap<String, String>) -> bool {
        self.group.may_run_in(labels.get(POOL_LABEL).map(String::as_str))
    }

    /// Those of a node's labels that its tasks can refer to.
    pub fn mentioned(&self, labels: &BTreeMap<String, String>) -> BTreeMap<String, String> {
        let find = || {
            let mut mentions = Mentions::in_text(&serde_json::to_string(&self.group).unwrap_or_default());
            mentions.add(DATACENTER_LABEL);
            if self.group.tasks.iter().flat_map(|task| &task.templates).any(|template| template.source.is_some()) {
                mentions.open();
            }
            mentions
        };
        if self.group.is_like_nomad() { self.mentions.get_or_init(find).among(labels) } else { BTreeMap::new() }
    }

    /// The weights of the affinities that a node with these labels satisfies.
    pub fn affinity(&self, labels: &BTreeMap<String, String>) -> i64 {
        let compile = || self.group.affinities.iter().map(|it| (it.constraint().matcher(), it.weight())).collect();
        let satisfied = self.affinities.get_or_init(compile).iter().filter(|(matcher, _)| matcher.admits(labels));
        satisfied.map(|(_, weight)| i64::from(*weight)).sum()
    }

    pub fn constrained_labels(&self) -> impl Iterator<Item = String> {
        let properties = self.group.distinct_properties.iter().map(|property| property.key.clone());
        self.group
            .constraints
            .iter()
            .map(|constraint| constraint.key.clone())
            .chain(properties)
            .chain([POOL_LABEL.into()])
    }
}

/// A job's spec.
pub(crate) struct Blueprint {
    pub spec: JobSpec,
    pub version_hash: String,
    templates: OnceLock<Vec<Template>>,
}

impl Blueprint {
    pub(super) fn new(spec: JobSpec) -> Self {
        Self { version_hash: spec.version_hash(), spec, templates: OnceLock::new() }
    }

    /// In the order of the groups.
    pub fn templates(&self) -> &[Template] {
        let spec = &self.spec;
        self.templates.get_or_init(|| spec.groups.iter().map(|group| Template::new(spec.template(group))).collect())
    }
}

/// Those that allocations carry, each held once, by its JSON.
#[derive(Default)]
pub(super) struct Templates(HashMap<Box<str>, Weak<Template>>);

impl Templates {
    pub fn intern(&mut self, json: &str) -> serde_json::Result<Arc<Template>> {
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
