//! Which releases understand a group. Each agent and server states its level, and is given nothing of a higher one.

use crate::Group;

/// Rises with each release that adds a field to a group.
pub const SPEC_LEVEL: u32 = 1;

impl Group {
    /// The lowest level that has every field that this group sets.
    pub fn level(&self) -> u32 {
        u32::from(self.tasks.iter().any(|task| task.identity.is_some()))
    }
}
