//! How a change of a Secret, a ConfigMap or a Service gets to the tasks that read it, and how far it has got.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resource::is_default;
use crate::template::{Content, Contents, Source, SourceKind};
use crate::{Allocation, ChangeMode, ConfigMap, Group, JobType, Secret, TaskTemplate};

/// A template can read thousands, and a status has to stay small.
const MOST_VERSIONS: usize = 32;

/// The Secrets and ConfigMaps that an allocation's templates and variables were last made from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DeliveryStatus {
    /// The `resourceVersion` of each, by `secret/NAME` or `configmap/NAME`. It is "0" for one that does not exist.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub versions: BTreeMap<String, String>,
    /// The tasks read more than `versions` holds, which has the 32 that changed last.
    #[serde(skip_serializing_if = "is_default")]
    pub truncated: bool,
    /// A file has yet to be written, or a task has yet to get its signal or its script.
    #[serde(skip_serializing_if = "is_default")]
    pub pending: bool,
    /// Those of `versions` that are read by a task whose templates do not render. That task keeps what it had.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub failed: BTreeSet<String>,
    /// Why they do not render.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
}

/// How far one version of a Secret or a ConfigMap has got in one allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// No task reads it, or the agent does not say.
    Unread,
    /// The agent has not heard of it.
    Behind,
    Failed,
    /// The agent has rendered from it, or from a later one.
    Rendered,
}

/// In a plan: the allocations of one group that would restart in place for changed Secrets and ConfigMaps.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Restarts {
    pub namespace: String,
    pub job: String,
    pub group: String,
    pub allocations: u32,
    /// Those that would keep what they have, since a key or a template's result would be missing.
    pub unsupplied: u32,
    /// As `secret/NAME` or `configmap/NAME`.
    pub sources: BTreeSet<String>,
}

impl From<ConfigMap> for Content {
    fn from(map: ConfigMap) -> Self {
        Self::Items(map.data.unwrap_or_default().into())
    }
}

impl From<Secret> for Content {
    fn from(secret: Secret) -> Self {
        Self::Items(texts_of(secret).into())
    }
}

/// The keys of a Secret that hold UTF-8 text.
pub fn texts_of(secret: Secret) -> BTreeMap<String, String> {
    secret.data.into_iter().flatten().filter_map(|(key, value)| Some((key, String::from_utf8(value.0).ok()?))).collect()
}

impl Source {
    /// `None` unless the object is a Secret or a ConfigMap.
    pub fn of_configuration(kind: &str, name: &str) -> Option<Self> {
        let kind = [SourceKind::Secret, SourceKind::ConfigMap].into_iter().find(|it| it.kind().name == kind)?;
        Some(Self { kind, name: name.into() })
    }

    /// `secret/db`, as commands name it.
    pub fn title(&self) -> String {
        format!("{}/{}", self.kind.kind().singular(), self.name)
    }
}

impl DeliveryStatus {
    /// `failed` are the sources of the tasks whose templates do not render.
    pub fn of<'a>(versions: impl IntoIterator<Item = (&'a Source, u64)>, failed: &BTreeSet<Source>) -> Self {
        let mut latest = Vec::from_iter(versions);
        latest.sort_by_key(|(source, version)| (Reverse(*version), *source));
        let truncated = latest.len() > MOST_VERSIONS;
        latest.truncate(MOST_VERSIONS);
        Self {
            versions: latest.iter().map(|(source, version)| (source.title(), version.to_string())).collect(),
            failed: latest.iter().filter(|(it, _)| failed.contains(it)).map(|(source, _)| source.title()).collect(),
            truncated,
            ..Self::default()
        }
    }

    pub fn lists(&self, source: &Source) -> bool {
        self.versions.contains_key(&source.title())
    }
}

impl Allocation {
    pub fn reach_of(&self, source: &Source, version: u64) -> Reach {
        let (delivery, key) = (&self.status.delivery, source.title());
        let is_older = |known: &String| known.parse().is_ok_and(|known: u64| known < version);
        match delivery.versions.get(&key) {
            Some(known) if is_older(known) => Reach::Behind,
            Some(_) if delivery.failed.contains(&key) => Reach::Failed,
            Some(_) => Reach::Rendered,
            None if !delivery.truncated || !self.spec.group.reads().named.contains(source) => Reach::Unread,
            // This version would have taken the place of an older one.
            None if delivery.versions.values().any(is_older) => Reach::Behind,
            None => Reach::Rendered,
        }
    }
}

impl TaskTemplate {
    /// What it is rendered from, given what has been fetched.
    pub fn view_of(&self, contents: &Contents, is_finite: bool) -> Contents {
        let restarts = self.change_mode(is_finite) == ChangeMode::Restart;
        let seen = |content: &Content| match content {
            Content::Service(service) if restarts => Content::Service(service.across_restarts().into()),
            other => other.clone(),
        };
        contents.iter().map(|(source, content)| (source.clone(), seen(content))).collect()
    }
}

impl Group {
    /// The templates whose change restarts their task, in a service or system job.
    pub fn restarting_templates(&self) -> impl Iterator<Item = &TaskTemplate> {
        let lasting = self.tasks.iter().filter(|task| !task.is_finite(JobType::Service));
        lasting.flat_map(|task| &task.templates).filter(|it| it.change_mode(false) == ChangeMode::Restart)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_status_stays_small_and_still_tells_which_versions_have_arrived() {
        let secret = |number: u64| Source { kind: SourceKind::Secret, name: format!("s{number}") };
        let sources: Vec<Source> = (0..100).map(secret).collect();
        let data = String::from_iter(sources.iter().map(|it| format!("{{{{ secret {:?} }}}}", it.name)));
        let task = json!({"name": "t", "driver": "raw_exec", "config": {}, "templates": [{"data": data}]});
        let mut allocation = Allocation::default();
        allocation.spec.group = serde_json::from_value(json!({"name": "g", "tasks": [task]})).unwrap();
        allocation.status.delivery = DeliveryStatus::of(sources.iter().zip(1000..), &[secret(98)].into());

        assert_eq!(allocation.status.delivery.versions.len(), MOST_VERSIONS);
        for (number, version, reach) in [
            (99, 1099, Reach::Rendered),
            (99, 1100, Reach::Behind),
            (98, 1098, Reach::Failed),
            (0, 1000, Reach::Rendered),
            (0, 1100, Reach::Behind),
            (100, 1100, Reach::Unread),
        ] {
            assert_eq!(allocation.reach_of(&secret(number), version), reach, "s{number} at {version}");
        }
    }
}
