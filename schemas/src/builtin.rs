//! The rules of the kinds that keep their Kubernetes groups and shapes.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::NamespaceStatus;

use crate::resource::Rules;
use crate::{ConfigMap, Event, FieldPath, Lease, Namespace, Problem, Secret, Time, names};

impl Rules for Lease {}

impl Rules for Event {}

impl Rules for Namespace {
    fn admit(&mut self, stored: Option<&Self>, _: Time, problems: &mut Vec<Problem>) {
        if self.spec.take().is_some_and(|spec| spec.finalizers.is_some_and(|list| !list.is_empty())) {
            problems.push(FieldPath::of("spec.finalizers").problem("not supported; use metadata.finalizers"));
        }
        let terminating = stored.is_some() && self.metadata.deletion_timestamp.is_some();
        let phase = if terminating { "Terminating" } else { "Active" };
        self.status = Some(NamespaceStatus { phase: Some(phase.into()), conditions: None });
        if stored.is_none_or(|stored| stored.metadata.deletion_timestamp.is_none()) {
            let finalizers = self.metadata.finalizers.get_or_insert_default();
            if !finalizers.iter().any(|name| name == names::CONTENTS_FINALIZER) {
                finalizers.push(names::CONTENTS_FINALIZER.into());
            }
        }
    }
}

impl Rules for Secret {
    fn admit(&mut self, stored: Option<&Self>, _: Time, problems: &mut Vec<Problem>) {
        check_keys("data", &self.data, problems);
        check_keys("stringData", &self.string_data, problems);
        for (key, text) in self.string_data.take().into_iter().flatten() {
            self.data.get_or_insert_default().insert(key, ByteString(text.into_bytes()));
        }
        self.type_.get_or_insert_with(|| "Opaque".into());
        let Some(stored) = stored else { return };
        if stored.type_ != self.type_ {
            problems.push(FieldPath::of("type").problem("cannot be changed"));
        }
        check_immutable(stored.immutable, self.immutable, stored.data == self.data, problems);
    }
}

impl Rules for ConfigMap {
    fn admit(&mut self, stored: Option<&Self>, _: Time, problems: &mut Vec<Problem>) {
        check_keys("data", &self.data, problems);
        check_keys("binaryData", &self.binary_data, problems);
        for key in self.binary_data.iter().flat_map(BTreeMap::keys) {
            if self.data.as_ref().is_some_and(|data| data.contains_key(key)) {
                problems.push(FieldPath::of("binaryData").field(key).problem("duplicate of a key in data"));
            }
        }
        if let Some(stored) = stored {
            let unchanged = stored.data == self.data && stored.binary_data == self.binary_data;
            check_immutable(stored.immutable, self.immutable, unchanged, problems);
        }
    }
}

fn check_keys<V>(field: &str, entries: &Option<BTreeMap<String, V>>, problems: &mut Vec<Problem>) {
    for key in entries.iter().flat_map(BTreeMap::keys) {
        let plain = key.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        if !plain || key.is_empty() || key.len() > 253 || key == "." || key.starts_with("..") {
            let cause = "a key must be a plain file name of letters, digits and \"-_.\"";
            problems.push(FieldPath::of(field).field(key).problem(cause));
        }
    }
}

fn check_immutable(was: Option<bool>, is: Option<bool>, data_unchanged: bool, problems: &mut Vec<Problem>) {
    if was == Some(true) && !(is == was && data_unchanged) {
        problems.push(FieldPath::of("data").problem("cannot be changed while immutable is set; delete and create it"));
    }
}
