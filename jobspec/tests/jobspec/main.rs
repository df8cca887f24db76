//! Job files, from their text to the manifest.

mod differential;
mod fields;
mod meaning;
mod refusals;

use std::path::{Path, PathBuf};

use drover_jobspec::{Conversion, Inputs, Options, Remark};
use serde_json::Value;

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/jobs")
}

fn convert(text: &str) -> Result<Conversion, Vec<Remark>> {
    drover_jobspec::convert(
        text,
        &Options { inputs: Inputs { folder: folder(), ..Inputs::default() }, ..Options::default() },
    )
}

/// Each as `LINE: MESSAGE`.
fn said(remarks: &[Remark]) -> Vec<String> {
    remarks.iter().map(|it| format!("{}: {}", it.place.line, it.message)).collect()
}

#[track_caller]
fn job(text: &str) -> Value {
    convert(text).unwrap_or_else(|errors| panic!("{:#?}", said(&errors))).documents.pop().unwrap().object
}

/// With the settings of the job on line 2, those of its group on line 4, and those of its task from line 8.
fn file(of_job: &str, of_group: &str, of_task: &str) -> String {
    let own = if of_task.contains("driver =") { "\n" } else { "driver = \"exec\"\nconfig { command = \"run\" }" };
    format!("job \"j\" {{\n{of_job}\ngroup \"g\" {{\n{of_group}\ntask \"t\" {{\n{own}\n{of_task}\n}}\n}}\n}}\n")
}
