//! The planners of nodes.

pub(crate) mod servers;
pub(crate) mod silence;
pub(crate) mod upkeep;
