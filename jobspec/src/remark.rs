//! What is said about a job file, and where in it.

use std::sync::Arc;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// `None` in the job file itself.
    pub file: Option<Arc<str>>,
    /// Both from 1. The column counts characters.
    pub line: usize,
    pub column: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Remark {
    pub place: Place,
    pub is_error: bool,
    pub message: String,
}

impl Place {
    pub fn error(&self, message: impl Into<String>) -> Remark {
        Remark { place: self.clone(), is_error: true, message: message.into() }
    }

    pub fn warning(&self, message: impl Into<String>) -> Remark {
        Remark { place: self.clone(), is_error: false, message: message.into() }
    }
}
