//! Keeps the server's copy of one allocation's status in step with the node's.

use std::time::Instant;

use drover_schemas::protocol::{Verb, Write, WriteResult, version_number};
use drover_schemas::{Allocation, AllocationPhase, AllocationStatus};

#[derive(Default)]
pub(super) struct Report {
    in_flight: Option<Attempt>,
    /// The last write that the server has answered.
    answered: Option<(Attempt, WriteResult)>,
    /// When the latest write was sent that showed the allocation to be this node's.
    pub confirmed_at: Option<Instant>,
}

/// All but a plain status hold only for the very version seen. So their success proves that the controllers had not
/// given the allocation up, however late the watch may be.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Status,
    Acknowledgement,
    Confirmation,
}

struct Attempt {
    status: AllocationStatus,
    /// The server's version as of this write: the one that it was based on, and then the one that it made.
    version: u64,
    purpose: Purpose,
    sent_at: Instant,
}

/// The controllers wait to hear of one that they have given up: it shows that this agent has caught up.
pub(super) fn has_heard_end(status: &AllocationStatus) -> bool {
    status.phase.is_final() && (!status.was_given_up() || status.late_phase.is_some_and(AllocationPhase::is_final))
}

impl Report {
    /// The write to send, unless the server has `status` and nothing is to be confirmed.
    pub fn offer(
        &mut self,
        seen: &Allocation,
        status: &AllocationStatus,
        purpose: Purpose,
        now: Instant,
    ) -> Option<Write> {
        let version = version_number(&seen.metadata.resource_version).unwrap_or(0);
        let is_on_server = || *status == AllocationStatus { finished_at: None, ..seen.status.clone() };
        // A write that timed out can land after a later one. The watch then shows a newer version that differs.
        let is_due = match (self.answered.as_ref().filter(|(answered, _)| answered.version >= version), purpose) {
            // Otherwise the watch has a newer version to bring first.
            (Some((answered, result)), Purpose::Confirmation) => result.succeeded() && answered.version == version,
            (Some((answered, _)), Purpose::Acknowledgement) if answered.purpose == purpose => false,
            (Some((answered, _)), _) => answered.status != *status,
            (None, Purpose::Confirmation) => true,
            // What an earlier agent has said of the end is better than what this one has pieced together.
            (None, _) if self.answered.is_none() && has_heard_end(&seen.status) => false,
            (None, _) => !is_on_server(),
        };
        (is_due && self.in_flight.is_none()).then(|| {
            self.in_flight = Some(Attempt { status: status.clone(), version, purpose, sent_at: now });
            let write = Write::to(seen, Verb::SetStatus, status);
            if purpose == Purpose::Status { write } else { write.if_version(version) }
        })
    }

    /// Returns whether it was an acknowledgement that is now stored.
    pub fn answer(&mut self, result: Option<&WriteResult>) -> bool {
        let (Some(mut attempt), Some(result)) = (self.in_flight.take(), result) else { return false };
        attempt.version = version_number(&result.resource_version).unwrap_or(attempt.version);
        if result.succeeded() && attempt.purpose != Purpose::Status {
            self.confirmed_at = Some(attempt.sent_at);
        }
        let is_acknowledged = result.succeeded() && attempt.purpose == Purpose::Acknowledgement;
        self.answered = Some((attempt, result.clone()));
        is_acknowledged
    }

    pub fn is_acknowledging(&self) -> bool {
        self.in_flight.as_ref().is_some_and(|attempt| attempt.purpose == Purpose::Acknowledgement)
    }

    /// Whether the server has turned the last write down for good, so that no confirmation is to be expected.
    pub fn was_refused(&self) -> bool {
        self.answered.as_ref().is_some_and(|(_, result)| !result.succeeded() && !result.is_outdated())
    }
}
