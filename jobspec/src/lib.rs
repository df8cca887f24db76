//! Reads Nomad's job files, in HCL and in JSON, as Drover's manifests.
//!
//! `language` or `json` makes a tree of blocks, `mapping` a draft of the manifest, and `yaml` its text. What is applied is
//! that text, read back as any manifest is, so it cannot differ from what `drover convert` prints.

mod draft;
mod json;
mod language;
mod mapping;
mod remark;
mod tree;
mod yaml;

use std::num::NonZeroU32;

use drover_schemas::manifest::{self, Document, Finding};
use drover_schemas::{FieldPath, Problem};

use self::draft::Draft;
pub use self::language::{Inputs, assigned_in};
pub use self::mapping::volume_name;
pub use self::remark::{Place, Remark};
use self::tree::{Attribute, Block};

#[derive(Clone)]
pub struct Options {
    pub inputs: Inputs,
    /// How many of Nomad's MHz are one core.
    pub mhz_per_core: NonZeroU32,
}

impl Options {
    pub const USUAL_MHZ_PER_CORE: NonZeroU32 = NonZeroU32::new(1000).unwrap();
}

impl Default for Options {
    fn default() -> Self {
        Self { inputs: Inputs::default(), mhz_per_core: Self::USUAL_MHZ_PER_CORE }
    }
}

pub struct Conversion {
    pub yaml: String,
    /// The job comes last, after what it needs.
    pub documents: Vec<Document>,
    pub warnings: Vec<Remark>,
    /// The names of the file's variables.
    pub declared: Vec<String>,
    pub origins: Origins,
}

/// Where in the job file each field of the job comes from.
#[derive(Clone)]
pub struct Origins(Draft);

impl Origins {
    pub fn place_of(&self, path: &FieldPath) -> Place {
        self.0.place_of(path).clone()
    }
}

/// Whether a text is Nomad's, as opposed to a manifest, where the file's name does not tell.
pub fn is_job(text: &str) -> bool {
    let opens_block = |line: &str| {
        let (word, rest) = line.split_at(line.find([' ', '\t', '{', '"']).unwrap_or(line.len()));
        word == "job" && rest.contains('{') && !rest.trim_start().starts_with(':')
    };
    let is_manifest = text.lines().any(|line| line.starts_with("apiVersion:") || line.starts_with("kind:"));
    json::is_job(text)
        || language::is_json_syntax(text)
        || (!is_manifest && text.lines().map(str::trim).any(opens_block))
}

/// `text` has Unix line ends and no BOM. All that is wrong with it comes in the file's order.
pub fn convert(text: &str, options: &Options) -> Result<Conversion, Vec<Remark>> {
    let language::Evaluated { job, warnings, declared } = match json::is_job(text) {
        true => language::Evaluated { job: json::read(text)?, warnings: Vec::new(), declared: Vec::new() },
        false => language::evaluate(text, &options.inputs)?,
    };
    let mapping::Mapped { companions, job, remarks } = mapping::job(job, options.mhz_per_core);
    let yaml = Vec::from_iter(companions.iter().chain([&job]).map(yaml::write)).join("---\n");
    let (mut errors, warnings): (Vec<_>, Vec<_>) = remarks.into_iter().chain(warnings).partition(|it| it.is_error);
    let documents = manifest::read(yaml.as_bytes()).unwrap_or_else(|findings| {
        let found = with_hidden(findings, &job).into_iter().map(|it| job.place_of(&it.path).error(it.to_string()));
        // What could not be mapped is missing from the manifest, which is no second mistake.
        let fresh = Vec::from_iter(found.filter(|it| errors.iter().all(|known| known.place.line != it.place.line)));
        errors.extend(fresh);
        Vec::new()
    });
    match errors.is_empty() {
        true => {
            Ok(Conversion { yaml, documents, warnings: language::in_order(warnings), declared, origins: Origins(job) })
        }
        false => Err(language::in_order(errors)),
    }
}

/// A manifest's rules are only tried once its values have the right form. So they are tried again without the values at fault.
fn with_hidden(findings: Vec<Finding>, job: &Draft) -> Vec<Problem> {
    let (mut problems, mut rest) = (Vec::from_iter(findings.into_iter().map(|it| it.problem)), job.clone());
    problems.iter().for_each(|problem| rest.remove(problem.path.steps()));
    let further = manifest::read(yaml::write(&rest).as_bytes()).err().into_iter().flatten().map(|it| it.problem);
    // What follows from a removal is in the same block as what was removed.
    let holder = |path: &FieldPath| path.steps().split_last().map(|(_, holder)| holder.to_vec());
    let further =
        Vec::from_iter(further.filter(|new| problems.iter().all(|known| holder(&known.path) != holder(&new.path))));
    problems.extend(further);
    problems
}
