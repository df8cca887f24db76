//! HCL as Nomad 1.11 reads it: from the text of a job file to blocks that hold plain values.
//!
//! This module knows the language and leaves the job specification to its caller. Whatever the text, it ends soon and
//! within bounded memory: see [`limits`].

mod evaluator;
mod functions;
mod json_syntax;
mod limits;
mod number;
mod parser;
pub(crate) mod source;
mod syntax;
#[cfg(test)]
pub(crate) mod tests;
mod types;
mod value;

use std::path::PathBuf;

use self::evaluator::Evaluator;
pub use self::json_syntax::is_json_syntax;
use self::source::Source;
use self::syntax::Body;
use crate::{Block, Place, Remark};

#[derive(Clone, Default)]
pub struct Inputs {
    /// From `--var NAME=VALUE`, in order.
    pub variables: Vec<(String, String)>,
    /// Each file's name, for messages, and its text, in HCL or JSON.
    pub variable_files: Vec<(String, String)>,
    /// The `NOMAD_VAR_*` variables, without that prefix.
    pub environment: Vec<(String, String)>,
    /// What `file()` and its like are relative to. For Nomad that is the working directory, wherever the job file is.
    pub folder: PathBuf,
    /// Where a file that is to be read is looked for if `folder` lacks it.
    pub fallback: Option<PathBuf>,
}

#[derive(Debug)]
pub struct Evaluated {
    pub job: Block,
    pub warnings: Vec<Remark>,
    /// The names of the file's variables.
    pub declared: Vec<String>,
}

/// Reads a job file in HCL, or in HCL's JSON syntax. The errors come in the file's order.
pub fn evaluate(text: &str, inputs: &Inputs) -> Result<Evaluated, Vec<Remark>> {
    let source = Source::new(None, text)?;
    let file = if source.is_json() { json_syntax::job_file(&source) } else { parser::file(&source) };
    Evaluator::new(&inputs.folder, inputs.fallback.as_deref()).file(&file.map_err(in_order)?, inputs)
}

/// The variables that a variable file sets, and where. Of a malformed file, [`evaluate`] reports the errors.
pub fn assigned_in(name: &str, text: &str) -> Vec<(String, Place)> {
    let attributes = variable_file(name, text).unwrap_or_default().attributes;
    attributes.into_iter().map(|attribute| (attribute.name.to_string(), attribute.place)).collect()
}

fn variable_file(name: &str, text: &str) -> Result<Body, Vec<Remark>> {
    let source = Source::new(Some(name), text)?;
    if source.is_json() { json_syntax::variable_file(&source) } else { parser::file(&source) }
}

pub(crate) fn in_order(mut remarks: Vec<Remark>) -> Vec<Remark> {
    remarks.sort();
    remarks.dedup();
    remarks.truncate(limits::REMARKS);
    remarks
}

/// A user's text as a message may show it: quoted, without control characters, and short.
pub(crate) fn quoted(text: &str) -> String {
    let mut characters = text.chars();
    let start: String = characters.by_ref().take(100).collect();
    format!("{start:?}{}", if characters.next().is_some() { "..." } else { "" })
}
