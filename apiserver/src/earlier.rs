//! Keeps stored objects acceptable to a running server of the last release.
//!
//! That server checks the whole object on each patch, so one field that it does not know would keep it from stopping an
//! allocation. This module takes such fields out of what agents report. The controllers leave them out of their own
//! writes, by the same sign on the Leases.

use drover_schemas::names::SYSTEM_NAMESPACE;
use drover_schemas::protocol::{SERVER_LEASE_PREFIX, SILENT_NODES_ANNOTATION, SPEC_LEVEL_ANNOTATION};
use drover_schemas::{Allocation, Kind, Lease, SPEC_LEVEL};
use serde_json::Value;

use crate::cache::{Cache, Filter};
use crate::mutation::Decision;

/// What an Allocation's status has gained since the last release. A list on the way stands for each of its items.
const NEW_IN_REPORTS: [&[&str]; 3] = [&["delivery"], &["restartAfter"], &["services", "restarting"]];

/// A server counts until the controllers have taken the list of silent nodes off its Lease, so no clock is involved.
fn has_earlier_server(cache: &Cache) -> bool {
    let filter = Filter { namespace: Some(SYSTEM_NAMESPACE.into()), ..Filter::of_kind(Kind::of::<Lease>()) };
    let of_servers = cache.list(&filter).0.into_iter().filter(|it| it.name().starts_with(SERVER_LEASE_PREFIX));
    of_servers.filter_map(|lease| lease.parse::<Lease>().ok()?.metadata.annotations).any(|says| {
        let level = says.get(SPEC_LEVEL_ANNOTATION).and_then(|level| level.parse::<u32>().ok());
        says.contains_key(SILENT_NODES_ANNOTATION) && level.is_some_and(|level| level < SPEC_LEVEL)
    })
}

/// Whether the writes to this kind have to go through [`without_new_fields`].
pub(crate) fn restricts(kind: &Kind, cache: &Cache) -> bool {
    kind == Kind::of::<Allocation>() && has_earlier_server(cache)
}

/// A report that differs from `stored` only in new fields writes nothing.
pub(crate) fn without_new_fields(decision: Decision, stored: Option<&Value>) -> Decision {
    let Decision::Put(mut object) = decision else { return decision };
    if let Some(status) = object.get_mut("status") {
        NEW_IN_REPORTS.iter().for_each(|path| remove(status, path));
    }
    if Some(&object) == stored { Decision::Keep(object) } else { Decision::Put(object) }
}

fn remove(value: &mut Value, path: &[&str]) {
    match (value, path) {
        (Value::Array(items), _) => items.iter_mut().for_each(|item| remove(item, path)),
        (Value::Object(fields), [last]) => fields.retain(|name, _| name.as_str() != *last),
        (Value::Object(fields), [first, rest @ ..]) => {
            if let Some(inner) = fields.get_mut(*first) {
                remove(inner, rest);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_report_loses_its_new_fields_and_is_not_written_for_their_sake() {
        let known = json!({"status": {"phase": "Running", "services": [{"name": "a"}, {"name": "b"}]}});
        let services = json!([{"name": "a"}, {"name": "b", "restarting": true}]);
        let status = json!({"phase": "Running", "delivery": {}, "restartAfter": "soon", "services": services});
        let report = || Decision::Put(json!({"status": status}));
        assert_eq!(without_new_fields(report(), Some(&json!({"status": {}}))), Decision::Put(known.clone()));
        assert_eq!(without_new_fields(report(), Some(&known)), Decision::Keep(known.clone()));
    }
}
