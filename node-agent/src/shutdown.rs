//! The drain that an agent asks for as its host shuts down, and lifts when it is back.

use std::sync::atomic::Ordering;
use std::time::Duration;

use drover_client::Error;
use drover_schemas::{Condition, Drain, Node};
use http::Method;
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::session::Session;

const LOOK_EVERY: Duration = Duration::from_millis(250);
/// A host that shuts down does not wait long for a server that does not answer.
const UNREACHABLE_FOR: Duration = Duration::from_secs(15);
/// For what the deadline stops to end.
const AFTER_DEADLINE: Duration = Duration::from_secs(60);

pub(crate) async fn drain(session: &Session, deadline: drover_schemas::Duration) -> Result<(), String> {
    session.is_leaving.store(true, Ordering::SeqCst);
    let (give_up_at, mut answered_at) = (Instant::now() + deadline.into() + AFTER_DEADLINE, Instant::now());
    let drain = Drain { deadline: Some(deadline), by_agent: true, ..Drain::default() };
    let is_drained = async || {
        let node: Node = session.client.get(&session.path("")).await?;
        // An operator's drain stands.
        let node = if node.spec.drain.is_none() { set_drain(session, &node, Some(&drain)).await? } else { node };
        Ok::<_, Error>(node.status.conditions.holds(Condition::DRAINED))
    };
    while Instant::now() < give_up_at {
        match is_drained().await {
            Ok(true) => return Ok(()),
            Ok(false) => answered_at = Instant::now(),
            Err(error) if answered_at.elapsed() >= UNREACHABLE_FOR => return Err(error.to_string()),
            Err(_) => {}
        }
        sleep(LOOK_EVERY).await;
    }
    Err(format!("allocations are left {AFTER_DEADLINE:?} after its deadline"))
}

/// Removes the drain that an earlier process of this agent asked for.
pub(crate) async fn lift(session: &Session, node: Node) -> Result<Node, Error> {
    let is_over =
        node.spec.drain.as_ref().is_some_and(|drain| drain.by_agent) && !session.is_leaving.load(Ordering::SeqCst);
    if is_over { set_drain(session, &node, None).await } else { Ok(node) }
}

async fn set_drain(session: &Session, node: &Node, drain: Option<&Drain>) -> Result<Node, Error> {
    let patch = json!({"metadata": {"resourceVersion": node.metadata.resource_version}, "spec": {"drain": drain}});
    session.client.call(Method::PATCH, &session.path(""), &patch).await
}
