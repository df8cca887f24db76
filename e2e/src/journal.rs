//! A file to which tasks append lines: their own account of what ran.

use std::path::PathBuf;

pub struct Journal(pub PathBuf);

impl Journal {
    pub fn lines(&self) -> Vec<String> {
        std::fs::read_to_string(&self.0).unwrap_or_default().lines().map(String::from).collect()
    }

    pub fn sorted(&self) -> Vec<String> {
        let mut lines = self.lines();
        lines.sort();
        lines
    }

    #[track_caller]
    pub fn await_lines(&self, count: usize) -> Vec<String> {
        crate::eventually(&format!("the tasks have written {count} lines"), || {
            Some(self.lines()).filter(|all| all.len() >= count)
        })
    }
}
