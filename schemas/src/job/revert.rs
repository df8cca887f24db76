//! Going back to an earlier version, which the controllers and `drover rollout undo` do alike.

use serde_json::{Value, json};

use crate::names::REVERTED_ANNOTATION;
use crate::protocol::replacing;
use crate::{GroupProgress, JobSpec, Time};

impl JobSpec {
    /// The merge patch that gives a job with this spec the content of `earlier`, and notes `why`. Counts stay, and a
    /// group that comes back gets the one that it had in `rollout`.
    pub fn reverting_to(&self, earlier: &Self, rollout: &[GroupProgress], why: &str) -> Value {
        let mut spec = Self { stop: self.stop, ..earlier.clone() };
        for group in spec.groups.iter_mut().filter(|_| !self.job_type.is_per_node()) {
            let present = self.groups.iter().find(|present| present.name == group.name).and_then(|it| it.count);
            group.count = present.or(rollout.iter().find(|past| past.name == group.name).map(|past| past.desired));
        }
        // Omitted, it would stay as it is.
        spec.restarted_at = spec.restarted_at.or(self.restarted_at.map(|_| Time::default()));
        json!({"metadata": {"annotations": {REVERTED_ANNOTATION: why}}, "spec": replacing(&json!(self), &json!(spec))})
    }
}
