//! Keeps long computations off the threads that answer heartbeats and probes.

use std::sync::LazyLock;

use serde_json::Value;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::Semaphore;

/// Up to this much JSON is dealt with in about a millisecond, which is not worth another thread.
pub(crate) const SMALL_BYTES: usize = 16 << 10;
/// What a value counts as, besides its text.
const VALUE_BYTES: usize = 16;

/// More at once would finish no sooner, and each holds many times its input in memory.
static SEATS: LazyLock<Semaphore> =
    LazyLock::new(|| Semaphore::new(std::thread::available_parallelism().map_or(2, usize::from)));

/// Runs `work` here, and if it is long, first hands this thread's other tasks to another.
pub(crate) async fn run<T>(is_long: bool, work: impl FnOnce() -> T) -> T {
    if !is_long {
        return work();
    }
    // The controllers' writes stay on their own thread, and wait for no request's. They go one at a time, so that the
    // leader renews its Lease in between.
    if Handle::current().runtime_flavor() != RuntimeFlavor::MultiThread {
        static TURN: Semaphore = Semaphore::const_new(1);
        let _turn = TURN.acquire().await;
        tokio::task::yield_now().await;
        return work();
    }
    let _seat = SEATS.acquire().await;
    tokio::task::block_in_place(work)
}

/// Whether admitting it may take long: it is large, or has patterns to compile. The answer itself is quick.
pub(crate) fn is_costly(value: &Value) -> bool {
    fn weigh(left: usize, value: &Value) -> Option<usize> {
        let left = left.checked_sub(VALUE_BYTES)?;
        match value {
            Value::String(operator) if matches!(&**operator, "Matches" | "NotMatches") => None,
            Value::String(text) => left.checked_sub(text.len()),
            Value::Array(items) => items.iter().try_fold(left, weigh),
            Value::Object(fields) => {
                fields.iter().try_fold(left, |left, (name, field)| weigh(left.checked_sub(name.len())?, field))
            }
            _ => Some(left),
        }
    }
    weigh(SMALL_BYTES, value).is_none()
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn other_tasks_go_on_during_long_work() {
        let ((say_begun, has_begun), (finish, may_finish)) = (tokio::sync::oneshot::channel(), mpsc::channel());
        let long = tokio::spawn(super::run(true, move || {
            say_begun.send(()).unwrap();
            may_finish.recv_timeout(std::time::Duration::from_secs(90))
        }));
        has_begun.await.unwrap();
        tokio::spawn(async move { finish.send(()) });
        assert!(long.await.unwrap().is_ok());
    }
}
