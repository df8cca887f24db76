//! Sums up one round of rendering for the allocation's status, which is what `apply --wait` follows.

use std::collections::{BTreeMap, BTreeSet};

use drover_schemas::template::{Content, Source, SourceKind};
use drover_schemas::{DeliveryStatus, Task, scrub};

use super::Setback;
use super::ledger::Ledger;
use crate::sources::Heard;

const LONGEST_MESSAGE: usize = 300;

/// What has held tasks back in one round.
#[derive(Default)]
pub(super) struct Round {
    pub is_pending: bool,
    is_incomplete: bool,
    failed: BTreeSet<Source>,
    message: String,
}

impl Round {
    /// `read` is what the task's templates got to before the setback.
    pub fn note(&mut self, task: &Task, read: &BTreeSet<Source>, setback: &Setback) {
        match setback {
            Setback::Unheard(_) => self.is_incomplete = true,
            Setback::Passing(_) => self.is_pending = true,
            Setback::Refused(step) => {
                self.failed.extend(task.reads().named.into_iter().chain(read.iter().cloned()));
                self.message = format!("task {}: {}", task.name, step.message);
            }
        }
    }

    /// `None` while a task waits for a source, since it has not been given the others either.
    pub fn status(
        mut self,
        heard: &BTreeMap<Source, Heard>,
        read: &BTreeSet<Source>,
        named: &BTreeSet<Source>,
        ledger: &Ledger,
    ) -> Option<DeliveryStatus> {
        if self.is_incomplete {
            return None;
        }
        let is_reported = |(source, heard): &(&Source, &Heard)| {
            // A computed name that no object has may have been made from a secret.
            let is_public = named.contains(*source) || (read.contains(*source) && heard.content != Content::Absent);
            is_public && source.kind != SourceKind::Service && !source.is_directory()
        };
        let versions = heard.iter().filter(is_reported).map(|(source, heard)| (source, heard.version));
        let status = DeliveryStatus::of(versions, &self.failed);
        if status.failed.is_empty() {
            self.message.clear();
        } else {
            scrub(&mut self.message, &ledger.secrets());
        }
        // Without a version, nobody waits for anything.
        let pending = self.is_pending && !status.versions.is_empty();
        Some(DeliveryStatus { pending, message: format!("{:.LONGEST_MESSAGE$}", self.message), ..status })
    }
}
