//! Takes the steps of the load through the API.

use std::time::Duration;

use http::Method;
use serde_json::json;

use crate::Api;
use crate::load::Step;

/// Returns whether its outcome is known. A step that is refused for what it says is a mistake of the load's.
pub(super) fn take(api: &Api, step: &Step) -> bool {
    let answer = match step {
        Step::Write(write) => {
            let Ok(results) = api.block_on(api.client.write_all(std::slice::from_ref(write), None)) else {
                return false;
            };
            assert!(![400, 422].contains(&results[0].code), "the load is refused: {}", results[0].message);
            return results[0].succeeded() || results[0].is_outdated();
        }
        Step::Dispatch { job, key } => {
            api.try_call(Method::POST, &format!("jobs/{job}/dispatch"), &json!({"idempotencyKey": key}))
        }
        Step::Scale { job, count } => {
            let scale = json!({"apiVersion": "autoscaling/v1", "kind": "Scale", "spec": {"replicas": count}});
            api.try_call(Method::PUT, &format!("jobs/{job}/scale"), &scale)
        }
        Step::Pause(millis) => {
            std::thread::sleep(Duration::from_millis(*millis));
            return true;
        }
    };
    answer
        .inspect_err(|error| assert!(!matches!(error.code(), Some(400 | 422)), "the load is refused: {error}"))
        .is_ok()
}
