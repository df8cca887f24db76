//! Reads the tasks' logs through the API, as an operator would.

use drover_client::Client;
use drover_schemas::Allocation;
use http::Method;
use http_body_util::BodyExt;
use serde_json::Value;

use super::recorder::now;
use crate::Api;
use crate::guarantees::{Log, Span};

/// The logs of all of its tasks. `None` unless each has come whole, and the allocation has lasted until then.
pub(super) fn read(api: &Api, allocation: &Allocation) -> Option<Vec<Log>> {
    let name = allocation.metadata.name.as_ref()?;
    let path = format!("{}/allocations/{name}", Api::DEFAULT);
    let of_task = |task: &drover_schemas::Task| {
        let request = Client::request(Method::GET, &format!("{path}/log?task={}", task.name), None::<&()>).ok()?;
        let body = api.block_on(async { api.client.send(request).await.ok()?.collect().await.ok() })?.to_bytes();
        let spans = spans(&String::from_utf8_lossy(&body));
        Some(Log { allocation: name.clone(), task: task.name.clone(), read_at: now(), spans })
    };
    let logs = allocation.spec.group.tasks.iter().map(of_task).collect::<Option<Vec<Log>>>()?;
    let after = api.try_call(Method::GET, &path, &Value::Null).ok()?;
    after["metadata"]["deletionTimestamp"].is_null().then_some(logs)
}

/// A task's lines are its run's id and a number. Any others are the shell's or Drover's.
fn spans(text: &str) -> Vec<Span> {
    let mut spans: Vec<Span> = Vec::new();
    for (run, number) in text.lines().filter_map(|line| line.split_once(' ')) {
        let Ok(number) = number.parse::<u32>() else { continue };
        match spans.last_mut() {
            Some(span) if span.run == run && span.last.checked_add(1) == Some(number) => span.last = number,
            _ => spans.push(Span { run: run.into(), first: number, last: number }),
        }
    }
    spans
}
