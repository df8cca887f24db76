//! The query parameters of the Kubernetes API. As there, one that is not known is ignored.

use drover_schemas::selector::Selector;
use http::Uri;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::route::Scope;
use crate::cache::Filter;
use crate::error::ApiError;
use crate::mutation::Propagation;
use crate::store::Version;

/// Each is tested on every object while the cache is locked.
const MOST_SELECTED: usize = 256;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Query {
    label_selector: String,
    field_selector: String,
    search: String,
    resource_version: String,
    pub resource_version_match: String,
    watch: Flag,
    pub allow_watch_bookmarks: Flag,
    pub send_initial_events: Option<Flag>,
    pub timeout_seconds: Option<u32>,
    pub limit: usize,
    pub include_object: Included,
    pub field_manager: String,
    pub force: Flag,
    #[serde(rename = "continue")]
    pub continue_token: String,
    pub dry_run: Option<DryRun>,
    pub field_validation: FieldValidation,
    pub propagation_policy: Option<Propagation>,
    /// For the deletion of a Volume.
    pub delete_data: Flag,
    /// For `scale`.
    pub group: Option<String>,
    /// For a plan.
    pub namespace: Option<String>,
    /// For a session.
    pub ttl: Option<drover_schemas::Duration>,
    /// For `log`.
    pub task: Option<String>,
}

/// A boolean as Go and Python clients spell it.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Flag(pub bool);

impl TryFrom<String> for Flag {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match &*text.to_ascii_lowercase() {
            "true" | "1" | "" => Ok(Self(true)),
            "false" | "0" => Ok(Self(false)),
            _ => Err(format!("{text:?} is neither true nor false")),
        }
    }
}

/// What a table's row has of its object.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
pub(super) enum Included {
    None,
    #[default]
    Metadata,
    Object,
}

#[derive(Clone, Copy, Deserialize)]
pub(super) enum DryRun {
    All,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
pub(super) enum FieldValidation {
    #[default]
    Strict,
    Warn,
    Ignore,
}

pub(super) fn parameters<T: DeserializeOwned>(uri: &Uri) -> Result<T, ApiError> {
    let query = axum::extract::Query::try_from_uri(uri);
    query.map(|query| query.0).map_err(|rejection| ApiError::bad_request(rejection.body_text()))
}

impl Query {
    pub fn parse(uri: &Uri) -> Result<Self, ApiError> {
        parameters(uri)
    }

    pub fn watches(&self) -> bool {
        self.watch.0
    }

    /// `Some(0)` asks for whatever the cache has.
    pub fn version(&self) -> Result<Option<Version>, ApiError> {
        let text = &self.resource_version;
        let version = (!text.is_empty()).then(|| text.parse()).transpose();
        version.map_err(|_| ApiError::bad_request(format!("resourceVersion {text:?} is not one that this server gave")))
    }

    pub fn filter(&self, scope: &Scope) -> Result<Filter, ApiError> {
        if [&self.label_selector, &self.field_selector].iter().any(|it| it.matches(',').count() >= MOST_SELECTED) {
            return Err(ApiError::bad_request(format!("a selector can have up to {MOST_SELECTED} terms and values")));
        }
        Ok(Filter {
            kind: Some(scope.kind),
            namespace: scope.namespace.clone(),
            search: self.search.clone(),
            labels: Selector::labels(&self.label_selector).map_err(ApiError::bad_request)?,
            fields: Selector::fields(&self.field_selector, scope.kind).map_err(ApiError::bad_request)?,
        })
    }
}
