//! Group commit: one commit serves whatever queued during the previous one. Only after a slow commit does a timer
//! wait for more.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use drover_telemetry::Wait;
use tokio::sync::{mpsc, oneshot};

use super::pace::Pace;
use super::{Expect, Store, StoreError, Version, Write};
use crate::metrics;

/// When this many writes wait, further writers wait to join the queue, each until its own deadline.
const QUEUE_LENGTH: usize = 4096;
const LONGEST_LINGER: std::time::Duration = std::time::Duration::from_millis(100);

type Outcome = Result<Option<Version>, StoreError>;

struct Queued {
    write: Write,
    /// A key that the write's value refers to. It is put in the same commit, once however many writes bring it.
    companion: Option<(String, Bytes)>,
    reply: oneshot::Sender<Outcome>,
}

pub(crate) struct Committer {
    queue: mpsc::Sender<Queued>,
    pub pace: Arc<Pace>,
}

impl Committer {
    pub fn start(store: Arc<dyn Store>) -> Self {
        let (queue, queued) = mpsc::channel(QUEUE_LENGTH);
        let pace = Arc::<Pace>::default();
        tokio::spawn(commit_groups(store, queued, pace.clone()));
        Self { queue, pace }
    }

    /// `None` if a condition of the write did not hold.
    pub async fn commit(&self, write: Write, companion: Option<(String, Bytes)>) -> Outcome {
        let stopped = || StoreError::Unavailable { store: "the store".into(), cause: "the server is stopping".into() };
        let (reply, outcome) = oneshot::channel();
        self.queue.send(Queued { write, companion, reply }).await.map_err(|_| stopped())?;
        outcome.await.map_err(|_| stopped())?
    }
}

async fn commit_groups(store: Arc<dyn Store>, mut queue: mpsc::Receiver<Queued>, pace: Arc<Pace>) {
    let limits = store.group_limits();
    let mut waiting = VecDeque::new();
    loop {
        if waiting.is_empty() {
            let Some(first) = queue.recv().await else { return };
            waiting.push_back(first);
        }
        let room = limits.0.saturating_sub(waiting.len());
        waiting.extend(std::iter::from_fn(|| queue.try_recv().ok()).take(room));
        // A writer that has given up is told that the outcome is unknown. Not writing is the less surprising one.
        waiting.retain(|queued| !queued.reply.is_closed());
        let Group { writes, replies } = next_group(&mut waiting, limits);
        if writes.is_empty() {
            continue;
        }
        let wait = Wait::begin("store", "a commit");
        metrics::WRITES.inc_by(writes.len() as u64);
        let versions = pace.time(store.commit(writes)).await;
        drop(wait);
        metrics::FAILED_COMMITS.inc_by(versions.is_err().into());
        for (position, reply) in replies {
            let _ = reply.send(versions.as_ref().map(|versions| versions[position]).map_err(StoreError::clone));
        }
        // Whoever writes again on its answer would otherwise just miss the next commit, and wait for two.
        if let Some(took) = pace.slowness() {
            tokio::time::sleep((took / 20).min(LONGEST_LINGER)).await;
        }
    }
}

struct Group {
    writes: Vec<Write>,
    /// Who waits for the write at which position.
    replies: Vec<(usize, oneshot::Sender<Outcome>)>,
}

/// Takes the writes that can share one commit. Those that clash with an earlier one stay, in order, for the next.
fn next_group(waiting: &mut VecDeque<Queued>, (most_writes, most_bytes): (usize, usize)) -> Group {
    let mut group = Group { writes: Vec::new(), replies: Vec::new() };
    let (mut written, mut companions, mut bytes) = (HashSet::new(), HashSet::new(), 0);
    for queued in std::mem::take(waiting) {
        let Queued { write, companion, .. } = &queued;
        let companion = companion.as_ref().filter(|(key, _)| !companions.contains(key));
        let touched = [Some(&write.key), write.fence.as_ref().map(|(key, _)| key), companion.map(|(key, _)| key)];
        let clashes = touched.into_iter().flatten().any(|key| written.contains(key));
        let size = write.key.len()
            + write.value.as_ref().map_or(0, Bytes::len)
            + companion.map_or(0, |(key, value)| key.len() + value.len());
        let fits = group.writes.len() + 2 <= most_writes && bytes + size <= most_bytes;
        if clashes || !(fits || group.writes.is_empty()) {
            waiting.push_back(queued);
            continue;
        }
        bytes += size;
        if let Some((key, value)) = companion.cloned() {
            companions.insert(key.clone());
            written.insert(key.clone());
            group.writes.push(Write { key, expect: Expect::Anything, value: Some(value), fence: None });
        }
        written.insert(write.key.clone());
        group.replies.push((group.writes.len(), queued.reply));
        group.writes.push(queued.write);
    }
    group
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queued(key: &str, fence: Option<&str>, companion: Option<&str>) -> Queued {
        let fence = fence.map(|key| (key.to_owned(), 1));
        let write = Write { key: key.into(), expect: Expect::Absent, value: Some("12345678".into()), fence };
        Queued { write, companion: companion.map(|key| (key.into(), Bytes::new())), reply: oneshot::channel().0 }
    }

    fn groups(queue: Vec<Queued>, limits: (usize, usize)) -> Vec<String> {
        let mut waiting = VecDeque::from(queue);
        let keys = |group: Group| group.writes.into_iter().map(|write| write.key).collect();
        std::iter::from_fn(|| (!waiting.is_empty()).then(|| keys(next_group(&mut waiting, limits)))).collect()
    }

    #[test]
    fn a_repeated_key_waits_for_the_next_commit_and_holds_up_no_other() {
        let queue = ["a", "a", "b"].map(|key| queued(key, None, None));
        assert_eq!(groups(queue.into(), (100, 1000)), ["ab", "a"]);
    }

    #[test]
    fn a_fenced_write_never_follows_a_takeover_in_one_commit() {
        let queue = vec![queued("a", Some("t"), None), queued("t", None, None), queued("b", Some("t"), None)];
        assert_eq!(groups(queue, (100, 1000)), ["at", "b"]);
    }

    #[test]
    fn a_companion_is_written_once_and_never_beside_its_own_deletion() {
        let sharing = || vec![queued("a", None, Some("s")), queued("b", None, Some("s"))];
        assert_eq!(groups(sharing(), (100, 1000)), ["sab"]);
        assert_eq!(groups([queued("s", None, None)].into_iter().chain(sharing()).collect(), (100, 1000)), ["s", "sab"]);
    }

    #[test]
    fn a_commit_keeps_to_the_limits_but_always_takes_one_write() {
        let queue = || ["a", "b", "c"].map(|key| queued(key, None, None)).into();
        assert_eq!(groups(queue(), (3, 1000)), ["ab", "c"]);
        assert_eq!(groups(queue(), (100, 5)), ["a", "b", "c"]);
    }
}
