//! Keeps the server's copy of one allocation's status in step with the runner's.

use drover_schemas::protocol::{Verb, Write, WriteResult, version_number};
use drover_schemas::{Allocation, AllocationStatus};
use tokio::sync::oneshot;

use crate::reporter::Reporter;

#[derive(Default)]
pub(super) struct Report {
    in_flight: Option<(Attempt, oneshot::Receiver<WriteResult>)>,
    /// The last write that the server has answered.
    answered: Option<Attempt>,
}

struct Attempt {
    status: AllocationStatus,
    /// The server's version as of this write: the one that it was based on, and then the one that it made.
    version: u64,
    is_acknowledgement: bool,
}

impl Report {
    /// Sends `status` unless the server has it. An acknowledgement holds only for the very version that was seen.
    pub fn offer(
        &mut self,
        reporter: &Reporter,
        seen: &Allocation,
        status: &AllocationStatus,
        is_acknowledgement: bool,
    ) {
        let version = version_number(&seen.metadata.resource_version).unwrap_or(0);
        let is_on_server = || *status == AllocationStatus { finished_at: None, ..seen.status.clone() };
        // A write that timed out can land after a later one. The watch then shows a newer version that differs.
        let is_due = match self.answered.as_ref().filter(|answered| answered.version >= version) {
            Some(answered) => answered.status != *status && !is_acknowledgement,
            None => !is_on_server(),
        };
        if is_due && self.in_flight.is_none() {
            let write = Write::to(seen, Verb::SetStatus, status);
            let result = reporter.submit(if is_acknowledgement { write.if_version(version) } else { write });
            self.in_flight = Some((Attempt { status: status.clone(), version, is_acknowledgement }, result));
        }
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_none()
    }

    /// Waits for the write in flight, or for ever. Returns whether it was an acknowledgement that is now stored.
    pub async fn answer(&mut self) -> bool {
        let Some((_, result)) = &mut self.in_flight else { return std::future::pending().await };
        let result = result.await;
        let (Some((mut attempt, _)), Ok(result)) = (self.in_flight.take(), result) else { return false };
        if !result.succeeded() && !result.is_outdated() {
            tracing::warn!("the server refuses a report: {}", result.message);
        }
        attempt.version = version_number(&result.resource_version).unwrap_or(attempt.version);
        result.succeeded() & self.answered.insert(attempt).is_acknowledgement
    }
}
