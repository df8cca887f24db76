//! The services that a group offers.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::check::check_references;
use crate::resource::is_default;
use crate::{Check, CheckRestart, FieldPath, Group, Problem, Task, Text, short_hash, traefik};

const LONGEST_TAG: usize = 2048;
/// Consul's limits: the entries of `meta`, and the bytes of a key and of a value.
const META_LIMITS: [usize; 3] = [64, 128, 512];

/// Something that a group offers, and how to tell that it works. Its instances are listed in the Service of its name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GroupService {
    /// Unique within the group. Other groups and jobs of the namespace may offer it too.
    pub name: String,
    /// The group's port on which it is offered and checked, by name. A number in quotes is taken as it is, and is neither
    /// reserved nor published on the node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<String>,
    /// With `alloc` its instances are listed by their address and port within the group's `network`, and with
    /// `driver` by those of the task's container. Default `host`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub address_mode: AddressMode,
    /// The task that offers it, which its checks run beside and restart. Default: the first main task.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
    /// Listed with its instances. Those that start with `traefik.` configure that proxy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 200))]
    pub tags: Vec<Text>,
    /// What a canary has in place of `tags`, until it is promoted.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 200))]
    pub canary_tags: Option<Vec<Text>>,
    /// Listed with its instances. Templates read it as `.ServiceMeta`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub meta: BTreeMap<String, Text>,
    /// What a canary has in place of `meta`, until it is promoted.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub canary_meta: BTreeMap<String, Text>,
    /// The instance and its allocation are healthy only while all of them pass.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 20))]
    pub checks: Vec<Check>,
    /// For each check that has none of its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub check_restart: Option<CheckRestart>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AddressMode {
    #[default]
    Host,
    Alloc,
    Driver,
}

pub(super) fn is_port_number(port: &str) -> bool {
    port.parse::<std::num::NonZeroU16>().is_ok()
}

impl AddressMode {
    pub(super) fn check(self, group: &Group, parent: &FieldPath, problems: &mut Vec<Problem>) {
        if self == Self::Alloc && group.network.as_ref().is_none_or(crate::Network::is_closed) {
            problems.push(parent.field("addressMode").problem("the group has no network in which it has an address"));
        }
        if self == Self::Driver && group.network.is_some() {
            problems.push(parent.field("addressMode").problem("the group's tasks share its network; write alloc"));
        }
    }
}

impl GroupService {
    pub fn task_in<'a>(&self, group: &'a Group) -> Option<&'a Task> {
        group.tasks.iter().find(|task| self.task.as_ref().map_or(task.lifecycle.is_none(), |name| *name == task.name))
    }

    pub fn tags_of(&self, is_canary: bool) -> &[Text] {
        self.canary_tags.as_deref().filter(|_| is_canary).unwrap_or(&self.tags)
    }

    pub fn meta_of(&self, is_canary: bool) -> &BTreeMap<String, Text> {
        if is_canary && !self.canary_meta.is_empty() { &self.canary_meta } else { &self.meta }
    }

    /// Whether it has what came with level 4.
    pub(super) fn needs_level_4(&self, group: &Group) -> bool {
        let is_late = |mode: AddressMode, port: Option<&String>| match mode {
            AddressMode::Host => port.is_some_and(|port| group.ports.iter().all(|it| it.name != *port)),
            other => other == AddressMode::Driver,
        };
        !(self.meta.is_empty() && self.canary_meta.is_empty())
            || is_late(self.address_mode, self.port.as_ref())
            || self.checks.iter().any(|check| is_late(check.address_mode, check.port.as_ref()))
    }

    /// Each check with its full name, and with what it takes from the service.
    fn resolved_checks<'a>(&'a self, group: &'a Group) -> impl Iterator<Item = Check> + 'a {
        let first_main = group.tasks.iter().find(|task| task.lifecycle.is_none()).map(|task| &task.name);
        self.checks.iter().zip(1..).map(move |(check, position): (&Check, u32)| {
            let own = check.name.clone().unwrap_or_else(|| format!("{:?}-{position}", check.kind).to_lowercase());
            Check {
                name: Some(format!("{}/{own}", self.name)),
                port: check.port.as_ref().or(self.port.as_ref()).cloned(),
                task: check.task.as_ref().or(self.task.as_ref()).or(first_main).cloned(),
                check_restart: check.check_restart.or(self.check_restart),
                ..check.clone()
            }
        })
    }

    pub(super) fn check(&self, group: &Group, path: &FieldPath, problems: &mut Vec<Problem>) {
        check_references(
            self.port.as_deref().filter(|it| !is_port_number(it)),
            self.task.as_deref(),
            group,
            path,
            problems,
        );
        self.address_mode.check(group, path, problems);
        let (checks, names) = (path.field("checks"), self.resolved_checks(group).flat_map(|check| check.name));
        let names: Vec<String> = names.map(|name| name[self.name.len() + 1..].to_owned()).collect();
        super::rules::check_names(
            names.iter().map(String::as_str),
            crate::names::part_name,
            "check",
            &checks,
            problems,
        );
        for (index, check) in self.checks.iter().enumerate() {
            check.check(self, group, &checks.item(index), problems);
        }
        for (field, tags) in [("tags", &self.tags[..]), ("canaryTags", self.canary_tags.as_deref().unwrap_or_default())]
        {
            for (index, tag) in tags.iter().enumerate() {
                problems.extend(
                    check_tag(tag, group.is_like_nomad())
                        .err()
                        .map(|cause| path.field(field).item(index).problem(cause)),
                );
            }
        }
        for (field, meta) in [("meta", &self.meta), ("canaryMeta", &self.canary_meta)] {
            let [entries, of_key, of_value] = META_LIMITS;
            if meta.len() > entries
                || meta.iter().any(|(key, value)| !(1..=of_key).contains(&key.len()) || value.len() > of_value)
            {
                let limits = format!(
                    "it can have {entries} entries, with keys of 1 to {of_key} bytes and values of up to {of_value}"
                );
                problems.push(path.field(field).problem(limits));
            }
        }
        if self.check_restart.is_some() && self.checks.is_empty() {
            problems.push(path.field("checkRestart").problem("the service has no checks"));
        }
    }
}

/// With `has_variables`, each `${NAME}` is taken to give something that fits.
pub fn check_tag(tag: &str, has_variables: bool) -> Result<(), String> {
    if tag.is_empty() || tag.len() > LONGEST_TAG {
        return Err(format!("a tag has from 1 to {LONGEST_TAG} bytes"));
    }
    traefik::Setting::read(&crate::variables::replace(tag, |_| has_variables.then(|| "1".into()))).map(drop)
}

impl Group {
    /// The checks of all its services. Each has its `name` and `task`, and its `port` if it needs one.
    pub fn checks(&self) -> impl Iterator<Item = Check> + '_ {
        self.services.iter().flat_map(|service| service.resolved_checks(self))
    }

    /// Tells whether an allocation's health was judged by these checks. It is empty if there are none.
    pub fn checks_hash(&self) -> String {
        let checks: Vec<Check> = self.checks().collect();
        if checks.is_empty() { String::new() } else { short_hash(&checks) }
    }
}
