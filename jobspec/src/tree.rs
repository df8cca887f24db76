//! A job file once it is evaluated: blocks and plain values, each with its place in the file.

use serde_json::Value;

use crate::Place;

#[derive(Clone, Debug, Default)]
pub struct Block {
    pub kind: String,
    pub labels: Vec<String>,
    pub place: Place,
    /// In the file's order. One that is `null` is left out.
    pub attributes: Vec<Attribute>,
    /// In the file's order, with `dynamic` ones expanded.
    pub blocks: Vec<Block>,
}

#[derive(Clone, Debug)]
pub struct Attribute {
    pub name: String,
    /// A reference that only a node can resolve stays in its text, as `${attr.kernel.name}`.
    pub value: Value,
    pub place: Place,
}
