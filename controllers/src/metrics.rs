//! What the controllers count.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use drover_telemetry::metrics::{Counters, Histogram, Page, durations};

pub(crate) static ROUNDS: LazyLock<Histogram> = LazyLock::new(durations);
pub(crate) static WRITES: LazyLock<Counters<1>> = LazyLock::new(Counters::default);
pub(crate) static IS_LEADING: AtomicBool = AtomicBool::new(false);
pub(crate) static DUE: AtomicUsize = AtomicUsize::new(0);

pub fn add_metrics(page: &mut Page) {
    let is_leading = IS_LEADING.load(Ordering::Relaxed);
    let due = if is_leading { DUE.load(Ordering::Relaxed) } else { 0 };
    page.gauge("drover_controllers_leading", "Whether this server runs the controllers", is_leading.into());
    page.add("drover_controllers_takeovers", "Times that this server has taken the lead", &*crate::leader::TAKEOVERS);
    page.gauge("drover_controllers_due_plans", "Objects that wait to be planned", due as f64);
    page.add("drover_controllers_round_seconds", "Time to plan one round that writes", &*ROUNDS);
    page.add("drover_controllers_writes", "Writes of the controllers, by their outcome", &*WRITES);
}
