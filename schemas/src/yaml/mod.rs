//! All of Drover's YAML.
//!
//! Reading goes through an event parser, because errors need lines and `1.10` needs its spelling, and `serde_yaml`
//! keeps neither. Writing is `serde_yaml`'s.

mod convert;
mod emit;
mod encoding;
mod tree;

pub use emit::to_string;
pub(crate) use tree::{Node, TOO_DEEP, TOO_EXPANSIVE};

/// Why a file is not YAML that can be read with certainty.
#[derive(Debug)]
pub(crate) struct SyntaxError {
    pub line: usize,
    pub problem: crate::Problem,
}

impl SyntaxError {
    fn at(line: usize, cause: impl Into<String>) -> Self {
        Self { line, problem: crate::FieldPath::default().problem(cause) }
    }
}

/// The documents of a file, empty ones left out.
pub(crate) fn documents(bytes: &[u8]) -> Result<Vec<Node>, SyntaxError> {
    tree::parse(&encoding::decode(bytes)?)
}

/// The text of a file in any encoding that a manifest may have.
pub fn decode_text(bytes: &[u8]) -> Result<String, String> {
    encoding::decode(bytes).map_err(|error| format!("line {}: {}", error.line, error.problem))
}
