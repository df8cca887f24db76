//! The `scale` subresource: one group of a job, as an `autoscaling/v1` Scale.

use drover_schemas::names::{GROUP_LABEL, JOB_LABEL};
use drover_schemas::table::text;
use serde_json::{Map, Value, json};

use crate::error::ApiError;

pub(crate) fn view(job: &Value, group: Option<&str>) -> Result<Value, ApiError> {
    let group = &job["spec"]["groups"][position(job, group)?];
    let mut statuses = job["status"]["groups"].as_array().into_iter().flatten();
    let running = statuses.find(|status| status["name"] == group["name"]).and_then(|status| status["running"].as_u64());
    let metadata: Map<String, Value> = ["name", "namespace", "uid", "resourceVersion", "creationTimestamp"]
        .into_iter()
        .map(|field| (field.to_owned(), job["metadata"][field].clone()))
        .collect();
    let selector = format!("{JOB_LABEL}={},{GROUP_LABEL}={}", text(&job["metadata"]["name"]), text(&group["name"]));
    Ok(json!({
        "apiVersion": "autoscaling/v1",
        "kind": "Scale",
        "metadata": metadata,
        "spec": {"replicas": group["count"]},
        "status": {"replicas": running.unwrap_or(0), "selector": selector},
    }))
}

pub(crate) fn apply(mut job: Value, group: Option<&str>, scale: &Value) -> Result<Value, ApiError> {
    // Go clients leave a count of zero out, so a misspelled field would otherwise stop the whole group.
    let only_replicas = |spec: &Map<String, Value>| spec.keys().all(|field| field == "replicas");
    let spec = scale["spec"].as_object().filter(|spec| only_replicas(spec));
    let spec = spec.ok_or_else(|| ApiError::bad_request("the spec of a Scale has the one field replicas"))?;
    let index = position(&job, group)?;
    job["spec"]["groups"][index]["count"] = spec.get("replicas").filter(|n| !n.is_null()).cloned().unwrap_or(json!(0));
    Ok(job)
}

fn position(job: &Value, group: Option<&str>) -> Result<usize, ApiError> {
    if job["spec"]["groups"][0]["count"].is_null() {
        let (name, kind) = (&job["metadata"]["name"], text(&job["spec"]["type"]));
        return Err(ApiError::bad_request(format!(
            "job {name} is of type {kind}, and runs once on every node that qualifies"
        )));
    }
    let names: Vec<String> = job["spec"]["groups"].as_array().into_iter().flatten().map(|g| text(&g["name"])).collect();
    let (job, listed) = (&job["metadata"]["name"], names.join(", "));
    match group {
        None if names.len() == 1 => Ok(0),
        None => Err(ApiError::bad_request(format!("job {job} has several groups; name one of: {listed}"))),
        Some(wanted) => (names.iter().position(|name| name == wanted))
            .ok_or_else(|| ApiError::missing(format!("job {job} has no group {wanted:?}; it has: {listed}"))),
    }
}
