//! Each identity's share of the server. What is past it is refused at once, and what is within it takes turns.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::error::ApiError;

/// A request counts once more for each of these in its body.
pub(crate) const BYTES_PER_REQUEST: usize = 32 << 10;
/// How much of objects one identity's writes hold at once, so that the controllers' never queue behind more.
const WRITING_BYTES: usize = 8 << 20;
const LEAST_WRITE_BYTES: usize = 8 << 10;
const WRITE_WITHIN: Duration = Duration::from_secs(2);
/// How many pieces of one identity's lists and watches are ever ahead of a heartbeat in the run queue.
const TURNS: usize = 8;

#[derive(Clone, Copy)]
pub(crate) enum Counted {
    Requests,
    /// Watches, logs and exec.
    Streams,
    Connections,
    Heartbeats,
    /// A node's watches of what its templates read. However many there are, its logs and exec sessions have room.
    Sources,
}

impl Counted {
    fn limit(self) -> (usize, &'static str) {
        match self {
            Self::Requests => (1024, "requests under way"),
            Self::Streams => (2048, "watches, logs and exec sessions open"),
            Self::Connections => (4096, "connections open"),
            Self::Heartbeats => (1024, "heartbeats under way"),
            Self::Sources => (65_536, "watches of Secrets, ConfigMaps and Services open"),
        }
    }
}

pub(crate) struct Share {
    in_use: [AtomicUsize; 5],
    writing: Semaphore,
    turns: Semaphore,
}

impl Default for Share {
    fn default() -> Self {
        Self { in_use: Default::default(), writing: Semaphore::new(WRITING_BYTES), turns: Semaphore::new(TURNS) }
    }
}

/// Gives back what was taken when it is dropped.
pub(crate) struct Taken {
    share: Arc<Share>,
    what: Counted,
    amount: usize,
}

impl Share {
    /// Succeeds while anything is left, so that the largest request can be made too.
    pub fn take(self: &Arc<Self>, what: Counted, amount: usize) -> Result<Taken, ApiError> {
        let (limit, things) = what.limit();
        let before = self.in_use[what as usize].fetch_add(amount, Ordering::Relaxed);
        let taken = Taken { share: self.clone(), what, amount };
        if before < limit {
            Ok(taken)
        } else {
            Err(ApiError::too_many(format!("this credential has {limit} {things}")))
        }
    }

    pub async fn room_to_write(&self, bytes: usize) -> Result<SemaphorePermit<'_>, ApiError> {
        let bytes = u32::try_from(bytes.clamp(LEAST_WRITE_BYTES, WRITING_BYTES)).unwrap_or_default();
        let room = tokio::time::timeout(WRITE_WITHIN, self.writing.acquire_many(bytes)).await.ok().and_then(Result::ok);
        room.ok_or_else(|| ApiError::too_many("this credential's earlier writes have yet to finish"))
    }

    /// To be held over work that does not wait.
    pub async fn turn(&self) -> Option<SemaphorePermit<'_>> {
        let turn = self.turns.acquire().await.ok();
        // Or else each would be given back before anyone had to queue.
        tokio::task::yield_now().await;
        turn
    }
}

impl Drop for Taken {
    fn drop(&mut self) {
        self.share.in_use[self.what as usize].fetch_sub(self.amount, Ordering::Relaxed);
    }
}
