//! Well-known names, and the rules that names, labels and other metadata follow.

use std::collections::BTreeMap;

use crate::{FieldPath, ObjectMeta, OwnerReference, Problem};

pub const DEFAULT_NAMESPACE: &str = "default";
/// Holds the Leases of the servers and the controllers.
pub const SYSTEM_NAMESPACE: &str = "drover-system";

/// The pool of a node that names none.
pub const DEFAULT_POOL: &str = "default";
pub const ANY_POOL: &str = "all";

/// The fact that holds a node's own name.
pub const NAME_LABEL: &str = "drover.dev/name";
pub const DATACENTER_LABEL: &str = "drover.dev/datacenter";
pub const POOL_LABEL: &str = "drover.dev/pool";
pub const JOB_LABEL: &str = "drover.dev/job";
pub const GROUP_LABEL: &str = "drover.dev/group";
/// On a job that a periodic or parameterized job has launched: the name of that one.
pub const PARENT_LABEL: &str = "drover.dev/parent";
/// The prefix of the Node labels that hold the agent's facts.
pub const FACT_PREFIX: &str = "drover.dev/";

/// Keeps an Allocation until its processes are gone and its Job's history has its outcome.
pub const OUTCOME_FINALIZER: &str = "drover.dev/outcome";
/// Keeps a launched job until its processes are gone, and its parent's schedule has moved past it.
pub const LAUNCH_FINALIZER: &str = "drover.dev/launch";
/// Keeps a Volume until nothing uses it, and its data is gone if that was asked for.
pub const VOLUME_FINALIZER: &str = "drover.dev/volume";
/// Keeps a Namespace until it is empty.
pub const CONTENTS_FINALIZER: &str = "drover.dev/contents";
/// Keeps an object until all that it owns is gone.
pub const FOREGROUND_FINALIZER: &str = "foregroundDeletion";
/// Keeps an object until nothing names it as an owner.
pub const ORPHAN_FINALIZER: &str = "orphan";

/// On an Allocation: an earlier one of its slot has had a sticky disk.
pub const INHERITS_DISK_LABEL: &str = "drover.dev/inherits-disk";
/// On a Job that has been taken back to an earlier version: why. The next `drover apply` removes it.
pub const REVERTED_ANNOTATION: &str = "drover.dev/reverted";
/// On a Node: the labels with which its agent created it, as JSON. The agent would set them again.
pub const FIRST_LABELS_ANNOTATION: &str = "drover.dev/first-labels";

/// On a Volume: its own uid. Its data is then deleted with it.
pub const DELETE_DATA_ANNOTATION: &str = "drover.dev/delete-data";

/// On a Node, after a restore: its agent has yet to say what it runs.
pub const AWAITED_ANNOTATION: &str = "drover.dev/awaited";

const MAX_ANNOTATION_BYTES: usize = 256 * 1024;

pub type NameRule = fn(&str) -> Result<(), String>;

/// Whether `text` starts and ends with a letter or digit, and has only those and `inner` between.
fn is_word(text: &str, inner: &str) -> bool {
    let edge = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(edge) && text.ends_with(edge) && text.chars().all(|c| edge(c) || inner.contains(c))
}

fn lower_case_name(name: &str, limit: usize, inner: &str) -> Result<(), String> {
    let lower = !name.contains(|c: char| c.is_ascii_uppercase());
    if name.len() <= limit && lower && is_word(name, inner) && name.split('.').all(|part| is_word(part, inner)) {
        return Ok(());
    }
    Err(format!(
        "{name:?} is not a valid name: use up to {limit} lower-case letters, digits and {inner:?}, \
         starting and ending with a letter or digit"
    ))
}

/// An RFC 1123 label, which also fits in a label value.
pub fn short_name(name: &str) -> Result<(), String> {
    lower_case_name(name, 63, "-")
}

/// An RFC 1123 subdomain.
pub fn long_name(name: &str) -> Result<(), String> {
    lower_case_name(name, 253, "-.")
}

/// The name of a role or a binding, in which Kubernetes users expect to write colons.
pub fn role_name(name: &str) -> Result<(), String> {
    lower_case_name(name, 253, "-.:")
}

/// A host name that also fits in a label value.
pub fn node_name(name: &str) -> Result<(), String> {
    lower_case_name(name, 63, "-.")
}

/// The name of a task or a port, which is safe in a path and in the name of a variable.
pub fn part_name(name: &str) -> Result<(), String> {
    if name.len() <= 63 && is_word(name, "-_") {
        return Ok(());
    }
    Err(format!(
        "{name:?} is not a valid name: use up to 63 letters, digits and \"-_\", \
         starting and ending with a letter or digit"
    ))
}

/// The name of a file that stays within its folder.
pub fn file_name(name: &str) -> Result<(), String> {
    if name.len() <= 255 && is_word(name, "-_.") {
        return Ok(());
    }
    Err(format!(
        "{name:?} is not a plain file name: use letters, digits and \"-_.\", starting and ending with a letter or digit"
    ))
}

/// The parts of a path that stays within the folder from which it starts.
pub fn inner_path(path: &str) -> Result<Vec<&str>, String> {
    let parts: Vec<&str> = path.split('/').filter(|part| !["", "."].contains(part)).collect();
    if path.starts_with('/') || path.contains('\0') || parts.iter().any(|part| *part == ".." || part.len() > 255) {
        return Err(format!("{path:.200} leads out of its folder; give a relative path without \"..\""));
    }
    Ok(parts)
}

pub fn label_key(key: &str) -> Result<(), String> {
    let (prefix, name) = key.split_once('/').map_or((None, key), |(prefix, name)| (Some(prefix), name));
    if name.len() <= 63 && is_word(name, "-_.") && prefix.is_none_or(|prefix| long_name(prefix).is_ok()) {
        return Ok(());
    }
    Err(format!("{key:?} is not a valid key: use up to 63 letters, digits and \"-_.\", after an optional example.com/"))
}

pub fn label_value(value: &str) -> Result<(), String> {
    if value.is_empty() || (value.len() <= 63 && is_word(value, "-_.")) {
        return Ok(());
    }
    Err(format!(
        "{value:?} is not a valid label value: use up to 63 letters, digits and \"-_.\", \
         starting and ending with a letter or digit"
    ))
}

/// Whether a node may set this label itself: it is a fact, or under one of the prefixes that the operator allows.
pub fn is_nodes_own_label(key: &str, prefixes: &[String]) -> bool {
    key.starts_with(FACT_PREFIX) || prefixes.iter().any(|prefix| key.starts_with(prefix))
}

/// The value of a label, or the empty string.
pub fn label<'a>(meta: &'a ObjectMeta, key: &str) -> &'a str {
    meta.labels.as_ref().and_then(|labels| labels.get(key)).map_or("", String::as_str)
}

/// The job that launched this job, or this allocation's.
pub fn parent(meta: &ObjectMeta) -> Option<&str> {
    Some(label(meta, PARENT_LABEL)).filter(|name| !name.is_empty())
}

/// The metadata of an object that a job owns, and names in `label`.
pub fn owned_by_job(namespace: &str, job: &str, uid: &str, label: &str, name: String) -> ObjectMeta {
    let owner = OwnerReference {
        api_version: "drover.dev/v1".into(),
        kind: "Job".into(),
        name: job.into(),
        uid: uid.into(),
        controller: Some(true),
        block_owner_deletion: Some(true),
    };
    ObjectMeta {
        name: Some(name),
        namespace: Some(namespace.into()),
        labels: Some([(label.into(), job.into())].into()),
        owner_references: Some(vec![owner]),
        ..ObjectMeta::default()
    }
}

/// The metadata of an allocation of this job and group.
pub fn of_allocation(namespace: &str, job: &str, uid: &str, group: &str, name: String) -> ObjectMeta {
    let mut metadata = owned_by_job(namespace, job, uid, JOB_LABEL, name);
    metadata.labels.get_or_insert_default().insert(GROUP_LABEL.into(), group.into());
    ObjectMeta { finalizers: Some(vec![OUTCOME_FINALIZER.into()]), ..metadata }
}

/// The metadata of a job that another has launched.
pub fn launched_by(namespace: &str, parent: &str, uid: &str, name: String) -> ObjectMeta {
    let finalizers = Some(vec![LAUNCH_FINALIZER.into()]);
    ObjectMeta { finalizers, ..owned_by_job(namespace, parent, uid, PARENT_LABEL, name) }
}

pub(crate) fn check_metadata(meta: &ObjectMeta, name_rule: NameRule, problems: &mut Vec<Problem>) {
    let mut check = |field: &str, key: Option<&str>, outcome: Result<(), String>| {
        if let Err(cause) = outcome {
            let path = FieldPath::of("metadata").field(field);
            problems.push(key.map_or(path.clone(), |key| path.field(key)).problem(cause));
        }
    };
    match (&meta.name, &meta.generate_name) {
        (Some(name), _) => check("name", None, name_rule(name)),
        (None, Some(prefix)) => check("generateName", None, name_rule(&format!("{prefix}xxxxx"))),
        (None, None) => check("name", None, Err("required field is missing".into())),
    }
    check("namespace", None, meta.namespace.as_deref().map_or(Ok(()), short_name));
    for (key, value) in meta.labels.iter().flatten() {
        check("labels", Some(key), label_key(key).and_then(|()| label_value(value)));
    }
    for key in meta.annotations.iter().flat_map(BTreeMap::keys) {
        check("annotations", Some(key), label_key(key));
    }
    let size: usize = meta.annotations.iter().flatten().map(|(key, value)| key.len() + value.len()).sum();
    if size > MAX_ANNOTATION_BYTES {
        check("annotations", None, Err(format!("{size} bytes in all; the limit is {MAX_ANNOTATION_BYTES}")));
    }
    for finalizer in meta.finalizers.iter().flatten() {
        check("finalizers", None, label_key(finalizer));
    }
    let owners = meta.owner_references.as_deref().unwrap_or_default();
    if owners.iter().any(|owner| owner.uid.is_empty()) {
        check("ownerReferences", None, Err("each owner needs its uid".into()));
    }
    if owners.iter().filter(|owner| owner.controller == Some(true)).count() > 1 {
        check("ownerReferences", None, Err("only one owner can be the controller".into()));
    }
}
