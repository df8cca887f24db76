//! Keeps a job's status within the room that the rest of the job leaves in the store.
//!
//! A status that cannot be stored would hold back all that waits for it: outcomes, replacements and releases.

use drover_schemas::{Group, JobStatus};

use super::Context;

/// A little less than the server takes for a job with its status.
const LARGEST_JOB: usize = 1500 << 10;
/// Further slots that fail wait for their turn to be tried again.
const MOST_RETRIES: usize = 4000;
/// An entry of `retries` with the longest name of a node, and what each finished task adds to its own name.
const BYTES_PER_RETRY: usize = 180;
const BYTES_PER_DONE_TASK: usize = 10;
/// In characters. The next is used only while the status does not fit.
const LONGEST_TEXTS: [usize; 3] = [4000, 200, 0];

fn room(context: &Context<'_>) -> usize {
    LARGEST_JOB.saturating_sub(context.job.size)
}

/// How many of the group's slots its history can be trying again. All groups together take up to half of the room.
pub(super) fn most_retries(context: &Context<'_>, group: &Group) -> usize {
    let spec = context.job.spec();
    let can_be_done = group.tasks.iter().filter(|_| spec.job_type.is_finite() && group.tasks.len() > 1);
    let entry = BYTES_PER_RETRY + can_be_done.map(|task| task.name.len() + BYTES_PER_DONE_TASK).sum::<usize>();
    (room(context) / 2 / entry).clamp(1, MOST_RETRIES).div_ceil(spec.groups.len().max(1))
}

/// Explanations go first, and then the memory of nodes that have left the cluster, the oldest first.
pub(super) fn fit(context: &Context<'_>, status: &mut JobStatus) {
    let mut excess = 0;
    for longest in LONGEST_TEXTS {
        let conditions = status.conditions.0.iter_mut().map(|condition| &mut condition.message);
        let of_groups = status.groups.iter_mut().flat_map(|group| {
            if excess > 0 {
                group.ruled_out.clear();
            }
            let failures = [&mut group.history.last_failure, &mut group.canary_history.last_failure];
            [&mut group.message, &mut group.nearest_miss].into_iter().chain(failures)
        });
        for text in conditions.chain(of_groups) {
            text.truncate(text.char_indices().nth(longest).map_or(text.len(), |(end, _)| end));
        }
        excess = serde_json::to_vec(status).map_or(0, |json| json.len()).saturating_sub(room(context));
        if excess == 0 {
            return;
        }
    }
    let histories = status.groups.iter_mut().map(|group| &mut group.history);
    for names in histories.flat_map(|history| [&mut history.exhausted_nodes, &mut history.completed_nodes]) {
        names.retain(|name| {
            let goes = excess > 0 && context.view.nodes.get(name).is_none();
            excess = excess.saturating_sub(if goes { name.len() } else { 0 });
            !goes
        });
    }
}
