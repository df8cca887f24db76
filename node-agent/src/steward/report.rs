//! Keeps the server's copy of one allocation's status in step with the node's.

use drover_schemas::protocol::{Verb, Write, WriteResult, version_number};
use drover_schemas::{Allocation, AllocationPhase, AllocationStatus};

#[derive(Default)]
pub(super) struct Report {
    in_flight: Option<Attempt>,
    /// The last write that the server has answered.
    answered: Option<Attempt>,
}

struct Attempt {
    status: AllocationStatus,
    /// The server's version as of this write: the one that it was based on, and then the one that it made.
    version: u64,
    is_acknowledgement: bool,
}

/// The controllers wait to hear of one that they have given up: it shows that this agent has caught up.
pub(super) fn has_heard_end(status: &AllocationStatus) -> bool {
    status.phase.is_final() && (!status.was_given_up() || status.late_phase.is_some_and(AllocationPhase::is_final))
}

impl Report {
    /// The write to send, unless the server has `status`. An acknowledgement holds only for the very version seen.
    pub fn offer(&mut self, seen: &Allocation, status: &AllocationStatus, is_acknowledgement: bool) -> Option<Write> {
        let version = version_number(&seen.metadata.resource_version).unwrap_or(0);
        let is_on_server = || *status == AllocationStatus { finished_at: None, ..seen.status.clone() };
        // A write that timed out can land after a later one. The watch then shows a newer version that differs.
        let is_due = match self.answered.as_ref().filter(|answered| answered.version >= version) {
            Some(answered) => answered.status != *status && !(is_acknowledgement && answered.is_acknowledgement),
            // What an earlier agent has said of the end is better than what this one has pieced together.
            None if self.answered.is_none() && has_heard_end(&seen.status) => false,
            None => !is_on_server(),
        };
        (is_due && self.in_flight.is_none()).then(|| {
            self.in_flight = Some(Attempt { status: status.clone(), version, is_acknowledgement });
            let write = Write::to(seen, Verb::SetStatus, status);
            if is_acknowledgement { write.if_version(version) } else { write }
        })
    }

    /// Returns whether it was an acknowledgement that is now stored.
    pub fn answer(&mut self, result: Option<&WriteResult>) -> bool {
        let (Some(mut attempt), Some(result)) = (self.in_flight.take(), result) else { return false };
        attempt.version = version_number(&result.resource_version).unwrap_or(attempt.version);
        result.succeeded() & self.answered.insert(attempt).is_acknowledgement
    }
}
