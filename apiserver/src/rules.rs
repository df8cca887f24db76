//! What the server makes of a write and of silence, without its store or its clock. The simulation runs on these.

use drover_schemas::protocol::{Verb, Write, WriteResult};
use drover_schemas::{Kind, Time};
use serde_json::Value;

use crate::error::ApiError;
pub use crate::heartbeats::Roll;
pub use crate::mutation::Decision;
use crate::mutation::{Action, Intent, Part, Propagation};

/// `uid` is for an object that the write creates.
pub fn decide(write: &Write, stored: Option<Value>, now: Time, uid: &str) -> Result<Decision, WriteResult> {
    Ok(intent_of(write, |_, _| ())?.decide_with(stored, now, || uid.into())?)
}

/// `prune` is given the content, in the shape of the object.
pub(crate) fn intent_of(write: &Write, prune: impl FnOnce(&Kind, &mut Value)) -> Result<Intent, ApiError> {
    let kind = Kind::with_plural(&write.resource).filter(|kind| kind.namespaced != write.namespace.is_empty());
    let unknown =
        || ApiError::bad_request(format!("there are no {:?} in namespace {:?}", write.resource, write.namespace));
    let kind = kind.ok_or_else(unknown)?;
    let mut content = crate::http::body::value(write.body.get().as_bytes())?;
    if matches!(write.verb, Verb::SetStatus | Verb::PatchStatus) {
        content = Value::from_iter([("status", content)]);
    }
    prune(kind, &mut content);
    let action = match write.verb {
        Verb::Create => Action::Create(content),
        Verb::Patch => Action::Patch(Part::Main, content),
        Verb::SetStatus => Action::Replace(Part::Status, content),
        Verb::PatchStatus => Action::Patch(Part::Status, content),
        Verb::Delete => Action::Delete(Propagation::Background),
    };
    let (uid, version) = (write.uid.clone(), write.resource_version.clone());
    Ok(Intent { uid, version, ..Intent::new(kind, &write.namespace, &write.name, action) })
}

impl From<ApiError> for WriteResult {
    fn from(ApiError { code, reason, message, .. }: ApiError) -> Self {
        Self { code: code.as_u16(), resource_version: None, reason: reason.into(), message }
    }
}
