//! What a write comes to, given the stored object: Kubernetes' rules for metadata, status and deletion. No I/O.

use std::collections::HashSet;

use drover_schemas::names::{DEFAULT_NAMESPACE, FOREGROUND_FINALIZER, ORPHAN_FINALIZER, SYSTEM_NAMESPACE};
use drover_schemas::{FieldPath, Job, Kind, Namespace, Time};
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::patch::{self, ownership};
use crate::{offload, scale, size};

/// Only the server sets these. What a client sends for them is a precondition or an echo.
const SERVER_METADATA: [&str; 8] = [
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "managedFields",
    "selfLink",
];

const OWN_MANAGER: &str = "drover";

#[derive(Clone, Debug)]
pub(crate) struct Intent {
    pub kind: &'static Kind,
    /// Empty for a cluster-wide kind.
    pub namespace: String,
    pub name: String,
    pub action: Action,
    pub uid: Option<String>,
    pub version: Option<String>,
    /// Who comes to own the fields that it sets, in an object that keeps a record of that.
    pub manager: String,
    /// For the deletion of a Volume.
    pub deletes_data: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    Create(Value),
    Replace(Part, Value),
    Patch(Part, Value),
    JsonPatch(Part, Value),
    StrategicPatch(Part, Value),
    /// A server-side apply. With `force` it takes fields from their other managers.
    Apply {
        object: Value,
        force: bool,
    },
    Delete(Propagation),
    /// A create that keeps the object's uid, for one that a restore has lost.
    Reinstate(Value),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Part {
    /// All but the status.
    Main,
    Status,
    /// The count of the named group, or of the only one.
    Scale(Option<String>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize)]
pub(crate) enum Propagation {
    #[default]
    Background,
    Foreground,
    Orphan,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    Keep(Value),
    Put(Value),
    /// With the object's last state, for the answer.
    Remove(Value),
}

impl Action {
    /// Whether deciding it may take long, even on a small object.
    pub fn is_costly(&self) -> bool {
        match self {
            // Its copies can multiply the object.
            Self::JsonPatch(..) => true,
            Self::Delete(_) => false,
            Self::Create(body)
            | Self::Reinstate(body)
            | Self::Replace(_, body)
            | Self::Patch(_, body)
            | Self::StrategicPatch(_, body)
            | Self::Apply { object: body, .. } => offload::is_costly(body),
        }
    }

    /// Whether it can change more than the status and the marks of deletion.
    pub fn writes_settings(&self) -> bool {
        match self {
            Self::Create(_) | Self::Reinstate(_) | Self::Apply { .. } => true,
            Self::Delete(_) => false,
            Self::Replace(part, _)
            | Self::Patch(part, _)
            | Self::JsonPatch(part, _)
            | Self::StrategicPatch(part, _) => *part != Part::Status,
        }
    }
}

impl Intent {
    pub fn new(kind: &'static Kind, namespace: &str, name: &str, action: Action) -> Self {
        Self {
            kind,
            namespace: namespace.into(),
            name: name.into(),
            action,
            uid: None,
            version: None,
            manager: OWN_MANAGER.into(),
            deletes_data: false,
        }
    }

    pub fn decide(&self, stored: Option<Value>, now: Time) -> Result<Decision, ApiError> {
        self.decide_with(stored, now, new_uid)
    }

    pub fn decide_with(
        &self,
        stored: Option<Value>,
        now: Time,
        new_uid: impl FnOnce() -> String,
    ) -> Result<Decision, ApiError> {
        let Some(stored) = stored else {
            return match &self.action {
                Action::Apply { object, .. }
                    if object["metadata"]["uid"].as_str().is_some_and(|uid| !uid.is_empty()) =>
                {
                    Err(ApiError::conflict(self.kind, &self.name, "of that uid has been deleted"))
                }
                Action::Create(body) | Action::Apply { object: body, .. } => {
                    self.create(new_uid().into(), body.clone(), now)
                }
                Action::Reinstate(body) => self.create(body["metadata"]["uid"].clone(), body.clone(), now),
                _ => Err(ApiError::not_found(self.kind, &self.name)),
            };
        };
        self.check_preconditions(&stored, self.uid.as_deref(), self.version.as_deref())?;
        let patched = |part: &Part, apply: &dyn Fn(&mut Value) -> Result<(), String>| {
            let mut body = match part {
                Part::Scale(group) => scale::view(&stored, group.as_deref())?,
                _ => stored.clone(),
            };
            apply(&mut body).map(|()| body).map_err(ApiError::bad_patch)
        };
        let (part, body) = match &self.action {
            Action::Create(_) | Action::Reinstate(_) => return Err(ApiError::already_exists(self.kind, &self.name)),
            Action::Delete(propagation) => return self.delete(stored, *propagation, now),
            Action::Replace(part, body) => (part, body.clone()),
            Action::Patch(part, patch) => (
                part,
                patched(part, &|body| {
                    patch::merge(body, patch);
                    Ok(())
                })?,
            ),
            Action::JsonPatch(part, patch) => (part, patched(part, &|body| patch::json(body, patch))?),
            Action::StrategicPatch(part, patch) => (part, patched(part, &|body| patch::strategic(body, patch))?),
            Action::Apply { object, .. } => {
                (&Part::Main, ownership::merge(&stored, object, &self.manager).map_err(ApiError::bad_patch)?)
            }
        };
        self.update(stored, part, body, now)
    }

    fn record_owners(&self, stored: &Value, object: &mut Value, now: Time) -> Result<(), ApiError> {
        let Action::Apply { object: applied, force } = &self.action else {
            ownership::record_update(stored, object, &self.manager, now);
            return Ok(());
        };
        let recorded = ownership::record_apply(stored, object, applied, &self.manager, *force, now);
        recorded.map_err(|conflicts| ApiError::owned_by_others(&conflicts))
    }

    fn create(&self, uid: Value, mut object: Value, now: Time) -> Result<Decision, ApiError> {
        self.identify(&mut object)?;
        self.keep_server_fields(&mut object, &Value::Null);
        let metadata = &mut object["metadata"];
        metadata["uid"] = uid;
        metadata["creationTimestamp"] = json!(now);
        if self.kind.group() == "drover.dev" {
            metadata["generation"] = json!(1);
        }
        let mut object = self.admit(object, None, now)?;
        self.record_owners(&Value::Null, &mut object, now)?;
        Ok(Decision::Put(object))
    }

    fn update(&self, stored: Value, part: &Part, mut body: Value, now: Time) -> Result<Decision, ApiError> {
        self.identify(&mut body)?;
        let sent = |field: &str| body["metadata"][field].as_str().filter(|value| !value.is_empty());
        self.check_preconditions(&stored, sent("uid"), sent("resourceVersion"))?;
        let object = match part {
            Part::Main => {
                self.keep_server_fields(&mut body, &stored);
                body
            }
            Part::Status => {
                let mut object = stored.clone();
                copy_field(&mut object, &body, "status");
                object
            }
            Part::Scale(group) => scale::apply(stored.clone(), group.as_deref(), &body)?,
        };
        let mut object = self.admit(object, Some(&stored), now)?;
        self.record_owners(&stored, &mut object, now)?;
        if *part == Part::Status {
            size::fit_status(self.kind, &mut object)?;
        }
        if is_deleting(&stored) {
            let known: HashSet<&Value> = finalizers(&stored).iter().collect();
            if finalizers(&object).iter().any(|finalizer| !known.contains(finalizer)) {
                return Err(self.invalid("metadata.finalizers", "none can be added to an object that is being deleted"));
            }
            if finalizers(&object).is_empty() {
                return Ok(Decision::Remove(object));
            }
        }
        if let Some(generation) = stored["metadata"]["generation"].as_i64().filter(|_| object["spec"] != stored["spec"])
        {
            object["metadata"]["generation"] = json!(generation + 1);
        }
        Ok(if object == stored { Decision::Keep(stored) } else { Decision::Put(object) })
    }

    fn delete(&self, stored: Value, propagation: Propagation, now: Time) -> Result<Decision, ApiError> {
        if self.kind == Kind::of::<Namespace>() && [DEFAULT_NAMESPACE, SYSTEM_NAMESPACE].contains(&&*self.name) {
            return Err(ApiError::forbidden(format!("the namespace {:?} always exists", self.name)));
        }
        if is_deleting(&stored) && !self.deletes_data {
            return Ok(Decision::Keep(stored));
        }
        let mut pending = finalizers(&stored).to_vec();
        let added = match propagation {
            Propagation::Background => None,
            Propagation::Foreground => Some(json!(FOREGROUND_FINALIZER)),
            Propagation::Orphan if self.kind == Kind::of::<Job>() => {
                return Err(self.invalid("propagationPolicy", "allocations cannot outlive their job"));
            }
            Propagation::Orphan => Some(json!(ORPHAN_FINALIZER)),
        };
        pending.extend(added.filter(|finalizer| !finalizers(&stored).contains(finalizer)));
        if pending.is_empty() {
            return Ok(Decision::Remove(stored));
        }
        let mut object = stored.clone();
        object["metadata"]["finalizers"] = pending.into();
        if !is_deleting(&stored) {
            object["metadata"]["deletionTimestamp"] = json!(now);
        }
        // The deletion itself says it, so that no mark left from before can cost the data.
        if self.kind == Kind::of::<drover_schemas::Volume>() {
            let mark = self.deletes_data.then(|| &stored["metadata"]["uid"]);
            patch::merge(
                &mut object,
                &json!({"metadata": {"annotations": {(drover_schemas::names::DELETE_DATA_ANNOTATION): mark}}}),
            );
        }
        // An object that today's rules would refuse must still be deletable.
        Ok(Decision::Put(self.admit(object.clone(), Some(&stored), now).unwrap_or(object)))
    }

    /// Makes sure that a body is an object with metadata, and is about what the URL names.
    fn identify(&self, body: &mut Value) -> Result<(), ApiError> {
        let metadata = body.as_object_mut().map(|fields| fields.entry("metadata").or_insert_with(|| json!({})));
        let metadata = metadata.and_then(Value::as_object_mut);
        let metadata = metadata.ok_or_else(|| ApiError::bad_request("the body must be an object with metadata"))?;
        for (field, expected) in [("name", &self.name), ("namespace", &self.namespace)] {
            let sent = metadata.remove(field).filter(|sent| !sent.is_null() && sent != "");
            if let Some(sent) = sent.filter(|sent| sent != expected) {
                return Err(ApiError::bad_request(format!("metadata.{field} is {sent}, but the URL has {expected:?}")));
            }
            if !expected.is_empty() {
                metadata.insert(field.into(), json!(expected));
            }
        }
        Ok(())
    }

    fn keep_server_fields(&self, object: &mut Value, stored: &Value) {
        for field in SERVER_METADATA {
            copy_field(&mut object["metadata"], &stored["metadata"], field);
        }
        if self.kind.has_status {
            copy_field(object, stored, "status");
        }
    }

    fn check_preconditions(&self, stored: &Value, uid: Option<&str>, version: Option<&str>) -> Result<(), ApiError> {
        let cause = if uid.is_some_and(|uid| stored["metadata"]["uid"] != uid) {
            "is another object than the one with that uid"
        } else if version.is_some_and(|version| stored["metadata"]["resourceVersion"] != version) {
            "has been modified; read it again and repeat the change"
        } else {
            return Ok(());
        };
        Err(ApiError::conflict(self.kind, &self.name, cause))
    }

    fn admit(&self, object: Value, stored: Option<&Value>, now: Time) -> Result<Value, ApiError> {
        self.kind.admit(object, stored, now).map_err(|problems| ApiError::invalid(self.kind, &self.name, &problems))
    }

    fn invalid(&self, field: &str, cause: &str) -> ApiError {
        ApiError::invalid(self.kind, &self.name, &[FieldPath::of(field).problem(cause)])
    }
}

pub(crate) fn new_uid() -> String {
    uuid::Uuid::new_v4().to_string()
}

fn copy_field(to: &mut Value, from: &Value, field: &str) {
    let Some(fields) = to.as_object_mut() else { return };
    match from.get(field) {
        Some(value) => fields.insert(field.into(), value.clone()),
        None => fields.remove(field),
    };
}

fn finalizers(object: &Value) -> &[Value] {
    object["metadata"]["finalizers"].as_array().map_or(&[], Vec::as_slice)
}

fn is_deleting(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}
