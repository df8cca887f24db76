//! A checker for each guarantee. They judge a [`Chronicle`], and so serve real clusters and the simulation alike.

mod chronicle;
mod data;
mod fairness;
mod liveness;
mod reruns;
mod restarts;
mod safety;
mod story;
#[cfg(test)]
mod tests;

pub use self::chronicle::{Change, Chronicle, End, Fault, FaultKind, Log, Object, Run, Span};
pub use self::data::nothing_lost;
pub use self::liveness::{QUIET_FOR, convergence, no_silent_wait, the_agent_starts};
pub use self::reruns::no_rerun;
pub(crate) use self::restarts::render;
pub use self::safety::{no_overcommit, one_holder, tasks_outlive_drover};

/// Fails with the first breach.
pub type Checker = fn(&Chronicle) -> Result<(), String>;

pub const GUARANTEES: [(&str, Checker); 8] = [
    ("No silent wait", no_silent_wait),
    ("No re-run", no_rerun),
    ("One holder", one_holder),
    ("Tasks outlive Drover", tasks_outlive_drover),
    ("The agent starts", the_agent_starts),
    ("No overcommit", no_overcommit),
    ("Nothing lost", nothing_lost),
    ("Convergence", convergence),
];

/// Each guarantee that is broken, with how.
pub fn violations(chronicle: &Chronicle) -> Vec<String> {
    GUARANTEES.iter().filter_map(|(name, check)| Some(format!("{name}: {}", check(chronicle).err()?))).collect()
}

macro_rules! require {
    ($holds:expr, $($breach:tt)*) => {
        if !$holds {
            return Err(format!($($breach)*));
        }
    };
}
use require;
