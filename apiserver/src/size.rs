//! How large an object may be. What is admitted leaves room for its status, and that leaves room for its deletion.

use drover_schemas::{Allocation, Kind};
use serde_json::Value;

use crate::cache::Object;
use crate::error::ApiError;

/// Without its status, for a kind that has one.
const ADMITTED_WITH_STATUS: usize = 1280 << 10;
const ADMITTED: usize = 1400 << 10;
/// An object at its limit, or one that an earlier release has admitted beyond it, can still be stopped, scaled and
/// labelled. Such a write adds no more than this.
const SMALL_CHANGE: usize = 4 << 10;
/// Where small changes end, and the jobs that a dispatch makes of an admitted one.
const EXTENDED: usize = 1440 << 10;
/// With a status. The rest is for what deletion and the controllers add.
const REPORTED: usize = STORED - (8 << 10);
/// With its key and its companion, this still fits in etcd's 1.5 MiB.
const STORED: usize = 1520 << 10;
/// What is left of a message in a status that does not fit otherwise.
const SHORT_MESSAGE: usize = 100;

/// For a write of anything but the status by anyone but the controllers.
pub(crate) fn check_admitted(
    kind: &Kind,
    before: Option<&Object>,
    after: &Value,
    is_launched: bool,
) -> Result<(), ApiError> {
    let size = json_len(after) - after.get("status").map_or(0, json_len);
    let earlier = before.map_or(0, |before| before.size() - before.status().map_or(0, str::len));
    let (limit, room) =
        if kind.has_status { (ADMITTED_WITH_STATUS, ", which leaves room for its status") } else { (ADMITTED, "") };
    if size <= limit || (size <= EXTENDED && (is_launched || size <= earlier + SMALL_CHANGE)) {
        return Ok(());
    }
    Err(ApiError::too_large(format!("the object has {size} bytes; the limit is {limit}{room}")))
}

pub(crate) fn check_stored(size: usize) -> Result<(), ApiError> {
    check(size, STORED)
}

pub(crate) fn holds_report(size: usize) -> bool {
    size <= REPORTED
}

/// For an object whose status has been written. An allocation's gives up detail until it fits, since its phase must
/// reach the controllers whatever its tasks have said.
pub(crate) fn fit_status(kind: &Kind, object: &mut Value) -> Result<(), ApiError> {
    let cuts: &[fn(&mut Value)] =
        if kind == Kind::of::<Allocation>() { &[keep_last_events, shorten_messages, drop_checks] } else { &[] };
    let (mut size, mut cuts) = (json_len(object), cuts.iter());
    while let Some(cut) = cuts.next().filter(|_| !holds_report(size)) {
        cut(&mut object["status"]);
        size = json_len(object);
    }
    check(size, REPORTED)
}

fn check(size: usize, limit: usize) -> Result<(), ApiError> {
    let refusal = || ApiError::too_large(format!("the object has {size} bytes with its status; the limit is {limit}"));
    (size <= limit).then_some(()).ok_or_else(refusal)
}

fn items<'a>(value: &'a mut Value, list: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    value.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten()
}

fn keep_last_events(status: &mut Value) {
    for events in items(status, "tasks").filter_map(|task| task.get_mut("events")?.as_array_mut()) {
        events.drain(..events.len().saturating_sub(1));
    }
}

fn shorten_messages(value: &mut Value) {
    for (name, part) in value.as_object_mut().into_iter().flatten() {
        match (&**name, part) {
            ("message", Value::String(text)) => text.truncate(text.floor_char_boundary(SHORT_MESSAGE)),
            ("lastOutput", Value::String(text)) => {
                text.drain(..text.ceil_char_boundary(text.len().saturating_sub(SHORT_MESSAGE)));
            }
            (_, Value::Array(parts)) => parts.iter_mut().for_each(shorten_messages),
            _ => {}
        }
    }
}

/// Whether each service is healthy is stated apart from them.
fn drop_checks(status: &mut Value) {
    status.as_object_mut().map(|fields| fields.shift_remove("checks"));
}

fn json_len(value: &Value) -> usize {
    struct Count(usize);

    impl std::io::Write for Count {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0 += bytes.len();
            Ok(bytes.len())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let mut count = Count(0);
    let _ = serde_json::to_writer(&mut count, value);
    count.0
}

#[cfg(test)]
mod tests {
    use drover_schemas::Job;
    use serde_json::json;

    use super::*;

    fn padded(bytes: usize) -> Value {
        json!({"metadata": {}, "spec": {"padding": "x".repeat(bytes)}})
    }

    #[test]
    fn a_job_that_an_earlier_release_admitted_takes_small_changes_and_a_status() {
        let (kind, mut old) = (Kind::of::<Job>(), padded(ADMITTED - 100));
        assert!(check_admitted(kind, None, &old, false).unwrap_err().message.contains("room for its status"));
        let stored = Object::decode(kind, "default/a".into(), 1, old.to_string().into(), |_| None);
        assert!(check_admitted(kind, stored.as_ref(), &padded(ADMITTED + 100), false).is_ok());
        assert!(check_admitted(kind, stored.as_ref(), &padded(ADMITTED + 2 * SMALL_CHANGE), false).is_err());
        old["status"] = json!({"message": "x".repeat(100 << 10)});
        assert!(fit_status(kind, &mut old).is_ok());
    }

    #[test]
    fn the_largest_allocation_keeps_its_phase_and_each_tasks_latest_word() {
        let events: Value = (0..10).map(|number| json!({"type": number, "message": "é".repeat(500)})).collect();
        let task = json!({"state": "Failed", "events": events, "lastOutput": format!("{}end", "é".repeat(2000))});
        let mut object = padded(EXTENDED);
        object["status"] = json!({"phase": "Failed", "tasks": vec![task; 100]});
        fit_status(Kind::of::<Allocation>(), &mut object).unwrap();
        let task = &object["status"]["tasks"][99];
        assert_eq!((&object["status"]["phase"], &task["events"][0]["type"]), (&json!("Failed"), &json!(9)));
        assert!(task["lastOutput"].as_str().unwrap().ends_with("end"));
    }
}
