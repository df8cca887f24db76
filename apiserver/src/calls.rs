//! Passes clients' requests to agents, which only ever dial out.
//!
//! A call travels in the answer to the node's held heartbeat. The agent then posts its answer, and the body of that
//! request becomes the body of the client's response.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use drover_schemas::protocol::{Call, CallOutcome, CallRequest};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{timeout, timeout_at};

use crate::error::ApiError;

const ANSWER_WITHIN: Duration = Duration::from_secs(5);
/// Between the answer to one heartbeat and the next heartbeat.
const TURNAROUND: Duration = Duration::from_millis(500);
/// The heartbeat that carried a call may have been on a half-open connection. Only the first answer to a call is taken.
const DELIVER_AGAIN_AFTER: Duration = Duration::from_millis(1500);
const LATE_BY: Duration = Duration::from_secs(3);

type Answer = (CallOutcome, Body);

#[derive(Default)]
pub(crate) struct Calls {
    lines: Mutex<HashMap<String, Arc<Line>>>,
}

#[derive(Default)]
struct Line {
    ring: Notify,
    /// Until when its agent is taken to be connected to this server.
    held_until: Mutex<Option<Instant>>,
    /// When its last heartbeat was answered, unless one has been given up since.
    answered_at: Mutex<Option<Instant>>,
    open: Mutex<Vec<OpenCall>>,
}

/// Dropped only if a heartbeat is given up before its answer, as when the agent has gone to another server.
struct HangUp<'a>(&'a Line);

impl Drop for HangUp<'_> {
    fn drop(&mut self) {
        *self.0.held_until.lock() = None;
        *self.0.answered_at.lock() = None;
    }
}

struct OpenCall {
    call: Call,
    /// What the client sends, for a call that goes both ways.
    input: Option<Body>,
    delivered_at: Option<Instant>,
    answer: oneshot::Sender<Answer>,
}

impl OpenCall {
    fn is_due(&self) -> bool {
        !self.answer.is_closed() && self.delivered_at.is_none_or(|at| at.elapsed() >= DELIVER_AGAIN_AFTER)
    }
}

impl Calls {
    fn line(&self, node: &str) -> Arc<Line> {
        self.lines.lock().entry(node.to_owned()).or_default().clone()
    }

    pub fn holds(&self, node: &str) -> bool {
        self.lines.lock().get(node).is_some_and(|line| *line.held_until.lock() > Some(Instant::now()))
    }

    /// Also if its next heartbeat is late, as on a busy machine, for a caller that does not ask again.
    pub fn has_just_held(&self, node: &str) -> bool {
        let held_until = self.lines.lock().get(node).and_then(|line| *line.held_until.lock());
        held_until.is_some_and(|until| until + LATE_BY > Instant::now())
    }

    pub async fn place(
        &self,
        node: &str,
        allocation: String,
        task: String,
        request: CallRequest,
        input: Option<Body>,
    ) -> Result<Body, ApiError> {
        let call = Call { id: String::new(), allocation, task, request, search: None };
        self.ask(node, call, input).await.map(|(_, body)| body)
    }

    /// It gives the call its id. An outcome with an error is returned as one.
    pub async fn ask(&self, node: &str, call: Call, input: Option<Body>) -> Result<Answer, ApiError> {
        let call = Call { id: uuid::Uuid::new_v4().simple().to_string(), ..call };
        let (answer, answered) = oneshot::channel();
        let line = self.line(node);
        {
            let mut open = line.open.lock();
            open.retain(|open| !open.answer.is_closed());
            open.push(OpenCall { call, input, delivered_at: None, answer });
        }
        line.ring.notify_waiters();
        match timeout(ANSWER_WITHIN, answered).await {
            Ok(Ok((CallOutcome { error: Some(cause), is_bad_request, .. }, _))) => {
                Err(if is_bad_request { ApiError::bad_request(cause) } else { ApiError::missing(cause) })
            }
            Ok(Ok(answer)) => Ok(answer),
            _ => {
                Err(ApiError::unavailable(format!("the agent of node {node} did not answer within {ANSWER_WITHIN:?}")))
            }
        }
    }

    /// The node's new calls, as soon as there is one, or none once `interval` has passed since the last answer.
    ///
    /// So an agent that has only just got through learns so at once, since `stopOnClientAfter` may be running out, and
    /// yet a fleet that is slow to come back does not get to ask more often than one that is quick.
    pub async fn collect(&self, node: &str, interval: Duration) -> Vec<Call> {
        let line = self.line(node);
        let wait = line.answered_at.lock().map_or(Duration::ZERO, |at| interval.saturating_sub(at.elapsed()));
        *line.held_until.lock() = Some(Instant::now() + wait + TURNAROUND);
        let hang_up = HangUp(&line);
        let rung = line.ring.notified();
        if !wait.is_zero() && !line.open.lock().iter().any(OpenCall::is_due) {
            let _ = timeout_at(crate::beat::within(wait), rung).await;
        }
        let mut open = line.open.lock();
        let deliver = |open: &mut OpenCall| {
            open.delivered_at = Some(Instant::now());
            open.call.clone()
        };
        let calls = open.iter_mut().filter(|open| open.is_due()).map(deliver).collect();
        std::mem::forget(hang_up);
        *line.answered_at.lock() = Some(Instant::now());
        calls
    }

    /// Returns the client's input, if the call has any.
    pub fn answer(&self, node: &str, id: &str, answer: Answer) -> Result<Option<Body>, ApiError> {
        let line = self.line(node);
        let call = line.open.lock().extract_if(.., |open| open.call.id == id).next();
        call.and_then(|call| call.answer.send(answer).ok().map(|()| call.input))
            .ok_or_else(|| ApiError::missing("nobody waits for this call"))
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[tokio::test]
    async fn a_call_that_stays_unanswered_is_delivered_again() {
        let calls = Calls::default();
        let mut placed = Box::pin(calls.place("a", String::new(), String::new(), CallRequest::Usage, None));
        assert!(placed.as_mut().now_or_never().is_none());
        let delivered = || calls.collect("a", Duration::ZERO).now_or_never().map(|calls| calls.len());
        assert_eq!([delivered(), delivered()], [Some(1), Some(0)]);
        calls.line("a").open.lock()[0].delivered_at = Instant::now().checked_sub(DELIVER_AGAIN_AFTER);
        assert_eq!(delivered(), Some(1));
    }

    #[tokio::test]
    async fn only_an_agent_that_has_been_away_is_answered_at_once() {
        let calls = Calls::default();
        assert!(calls.collect("a", HOUR).now_or_never().is_some(), "the first heartbeat");
        *calls.line("a").held_until.lock() = None;
        assert!(calls.collect("a", HOUR).now_or_never().is_none(), "one that was slow to follow the last answer");
        assert!(calls.collect("a", HOUR).now_or_never().is_some(), "one after a heartbeat that was given up");
    }
}
