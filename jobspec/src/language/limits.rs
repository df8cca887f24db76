//! The bounds on what a job file may ask for. Each is far beyond a job that a server would store.

use std::cell::Cell;

const MIB: usize = 1 << 20;

/// Of blocks and expressions together, and of values. Everything that recurses relies on it.
pub const DEPTH: usize = 64;
/// Of a job file, a variable file and a file that a function reads.
pub const FILE_BYTES: usize = 4 * MIB;
pub const NAME_BYTES: usize = 1024;
/// Of one value, in which a part that is used twice counts twice.
pub const VALUE_BYTES: usize = 8 * MIB;
/// Of all the values in the job.
pub const JOB_BYTES: usize = 16 * MIB;
pub const BLOCKS: usize = 20_000;
pub const REMARKS: usize = 100;
/// What evaluating one expression costs, and what a value weighs besides its content.
pub const STEP: usize = 64;
/// What a byte of JSON, YAML or CSV costs to read, even if that fails.
pub const PARSING: usize = 16;
/// One budget for time and memory, counted in bytes that are read or written.
const WORK: usize = 128 * MIB;

/// Why there is no value. The evaluator adds the place.
#[derive(Debug)]
pub enum Problem {
    Wrong(String),
    /// Ends the evaluation. If `try()` could catch it, a job's meaning would depend on our limits.
    OverLimit(String),
}

pub type Outcome<T> = Result<T, Problem>;

impl Problem {
    pub fn within(self, context: impl std::fmt::Display) -> Self {
        match self {
            Self::Wrong(message) => Self::Wrong(format!("{context}: {message}")),
            over_limit => over_limit,
        }
    }
}

impl From<String> for Problem {
    fn from(message: String) -> Self {
        Self::Wrong(message)
    }
}

impl From<&str> for Problem {
    fn from(message: &str) -> Self {
        Self::Wrong(message.into())
    }
}

/// To be asked before a value of this size is built.
pub fn check_size(bytes: usize) -> Outcome<()> {
    if bytes > VALUE_BYTES {
        return Err(Problem::OverLimit(format!("this value is larger than {} MiB", VALUE_BYTES / MIB)));
    }
    Ok(())
}

#[derive(Default)]
pub struct Budget {
    spent: Cell<usize>,
}

impl Budget {
    pub fn spend(&self, work: usize) -> Outcome<()> {
        self.spent.set(self.spent.get().saturating_add(work));
        if self.spent.get() > WORK {
            return Err(Problem::OverLimit("the file takes too many steps to evaluate".into()));
        }
        Ok(())
    }
}
