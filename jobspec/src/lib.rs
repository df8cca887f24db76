//! Reads Nomad's job files, in HCL and in JSON.

pub mod json;
pub mod language;
mod remark;
mod tree;

pub use remark::{Place, Remark};
pub use tree::{Attribute, Block};
