//! An object of any kind, as it comes from the one watch that spans them all.

use std::borrow::Cow;

use drover_schemas::protocol::{CHANGES_PATH, version_number};
use drover_schemas::{ObjectMeta, Time, names};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

/// Without the data of Secrets and ConfigMaps, which no controller needs.
#[derive(Clone, Debug, Deserialize)]
pub struct Observed {
    pub kind: String,
    pub metadata: ObjectMeta,
    spec: Option<Box<RawValue>>,
    status: Option<Box<RawValue>>,
    /// These three are an Event's.
    pub(super) reason: Option<String>,
    pub(super) count: Option<i32>,
    #[serde(rename = "lastTimestamp")]
    pub(super) last_timestamp: Option<Time>,
}

impl Observed {
    pub(super) fn version(&self) -> u64 {
        version_number(&self.metadata.resource_version).unwrap_or(0)
    }

    pub(super) fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub(super) fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    /// The name of the job with which it is filed, if it is of a kind that is.
    pub(super) fn job_name(&self) -> &str {
        if self.kind == "Job" { self.name() } else { names::label(&self.metadata, names::JOB_LABEL) }
    }

    pub(crate) fn is_of_job(&self, job: &super::JobKey) -> bool {
        (self.namespace(), self.job_name()) == (&*job.namespace, &*job.name)
    }

    /// In bytes, as it is stored.
    pub(super) fn size_without_status(&self) -> usize {
        serde_json::to_vec(&self.metadata).map_or(0, |json| json.len())
            + self.spec.as_ref().map_or(0, |it| it.get().len())
    }

    pub(super) fn spec<'a, T: Deserialize<'a>>(&'a self) -> serde_json::Result<T> {
        serde_json::from_str(self.spec.as_deref().map_or("{}", RawValue::get))
    }

    pub(super) fn status<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_str(self.status.as_deref().map_or("{}", RawValue::get))
    }
}

impl kube::Resource for Observed {
    type DynamicType = ();
    type Scope = k8s_openapi::ClusterResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "Change".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        "drover.dev".into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "changes".into()
    }

    fn url_path((): &(), _namespace: Option<&str>) -> String {
        CHANGES_PATH.into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
