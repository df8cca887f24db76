//! Going back to an earlier version, which the controllers and `drover rollout undo` do alike.

use serde_json::{Value, json};

use crate::names::REVERTED_ANNOTATION;
use crate::protocol::replacing;
use crate::{Group, GroupProgress, JobSpec, JobStatus, KeptVersion, Time};

impl JobSpec {
    /// The content of a release: of a version, and of every restart of it.
    fn release(&self) -> Self {
        Self { restarted_at: None, ..self.versioned() }
    }

    /// The version to which a job with this spec goes back from version `current`: the last good one of another release.
    ///
    /// Where there is none, a restart that has not succeeded is taken back. Where no version has been good, any counts.
    pub fn undo_target<'a>(&self, current: u32, kept: &[KeptVersion<'a>]) -> Option<KeptVersion<'a>> {
        let mut earlier: Vec<KeptVersion<'a>> = kept.iter().copied().filter(|it| it.number < current).collect();
        earlier.sort_by_key(|it| std::cmp::Reverse(it.number));
        if earlier.iter().any(|it| it.is_stable) {
            earlier.retain(|it| it.is_stable);
        }
        let last = *earlier.first()?;
        let release = self.release();
        earlier.into_iter().find(|it| it.spec.release() != release).or_else(|| {
            let is_stable = kept.iter().any(|it| it.number == current && it.is_stable);
            (last.is_stable && !is_stable && last.spec.restarted_at != self.restarted_at).then_some(last)
        })
    }

    /// The merge patch that gives a job with this spec and `status` the content of `earlier`, and notes `why`.
    ///
    /// A count that a later version brought goes back too, and any other stays. A group that comes back gets the one
    /// that it had in `rollout`.
    pub fn reverting_to(
        &self,
        status: &JobStatus,
        earlier: KeptVersion<'_>,
        rollout: &[GroupProgress],
        why: &str,
    ) -> Value {
        let count_of = |present: &Group| {
            // The status does not know yet of a count that has only just been set.
            let observed = status.groups.iter().find(|it| it.name == present.name && it.desired == present.count());
            let rescale = observed.and_then(|it| it.rescale).filter(|it| it.version > earlier.number);
            rescale.map(|it| it.from).or(present.count)
        };
        let mut spec = Self { stop: self.stop, ..earlier.spec.clone() };
        for group in spec.groups.iter_mut().filter(|_| !self.job_type.is_per_node()) {
            let present = self.groups.iter().find(|present| present.name == group.name).and_then(count_of);
            group.count = present.or(rollout.iter().find(|past| past.name == group.name).map(|past| past.desired));
        }
        // Omitted, it would stay as it is.
        spec.restarted_at = spec.restarted_at.or(self.restarted_at.map(|_| Time::default()));
        json!({"metadata": {"annotations": {REVERTED_ANNOTATION: why}}, "spec": replacing(&json!(self), &json!(spec))})
    }
}
