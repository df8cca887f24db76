//! Expected values are those of Nomad 1.11, unless a test says otherwise.

mod errors;
mod expressions;
mod files;
mod limits;
mod variables;

use serde_json::Value;

use super::{Inputs, evaluate};
use crate::{Block, Remark};

/// A job whose first attribute is `expression`, which starts at 2:1.
fn job_with(expression: &str) -> String {
    format!("job \"j\" {{ v = (\n{expression}\n) }}\n")
}

fn lines(remarks: &[Remark]) -> Vec<String> {
    let line = |Remark { place, message, .. }: &Remark| {
        let file = place.file.as_ref().map(|file| format!("{file}:")).unwrap_or_default();
        format!("{file}{}:{} {message}", place.line, place.column)
    };
    remarks.iter().map(line).collect()
}

fn first_value(text: &str, inputs: &Inputs) -> Result<Value, Vec<String>> {
    let job = evaluate(text, inputs).map_err(|errors| lines(&errors))?.job;
    Ok(job.attributes.into_iter().next().map(|attribute| attribute.value).unwrap_or_default())
}

fn value_of(expression: &str) -> Result<Value, Vec<String>> {
    first_value(&job_with(expression), &Inputs::default())
}

fn errors_in(text: &str) -> Vec<String> {
    first_value(text, &Inputs::default()).err().unwrap_or_default()
}

fn job_in(text: &str) -> Block {
    evaluate(text, &Inputs::default()).unwrap().job
}

/// The block on one line, without its places.
pub fn sketch(block: &Block) -> String {
    let attributes = block.attributes.iter().map(|attribute| format!("{}={}", attribute.name, attribute.value));
    let content: Vec<_> = attributes.chain(block.blocks.iter().map(sketch)).collect();
    let labels: String = block.labels.iter().map(|label| format!(":{label}")).collect();
    format!("{}{labels}{{{}}}", block.kind, content.join(" "))
}
