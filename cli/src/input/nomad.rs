//! Nomad's job files among a command's input: their variables, and what is said about them.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use drover_jobspec::{Conversion, Inputs, Options, Place, Remark};
use drover_schemas::{printable, yaml};

use crate::args::JobFileArgs;

const EXTENSIONS: [&str; 2] = ["nomad", "hcl"];
const VARIABLE_PREFIX: &str = "NOMAD_VAR_";
/// How much of a line is shown on either side of a mistake.
const EXCERPT: usize = 70;

pub(super) fn has_extension(path: &Path) -> bool {
    super::has_extension(path, &EXTENSIONS)
}

pub(super) struct Reader {
    options: Options,
    declared: BTreeSet<String>,
}

impl Reader {
    pub fn new(args: &JobFileArgs) -> Result<Self> {
        let read = |path: &std::path::PathBuf| {
            let name = printable(&path.to_string_lossy());
            let text = super::content(path).and_then(|bytes| yaml::decode_text(&bytes).map_err(|cause| anyhow!(cause)));
            text.with_context(|| format!("cannot read {name}")).map(|text| (name, text))
        };
        let environment = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.to_str()?.strip_prefix(VARIABLE_PREFIX)?.to_owned(), value.into_string().ok()?))
        });
        let inputs = Inputs {
            variables: args.variables.clone(),
            variable_files: args.variable_files.iter().map(read).collect::<Result<_>>()?,
            environment: environment.collect(),
            ..Inputs::default()
        };
        Ok(Self { options: Options { inputs, mhz_per_core: args.mhz_per_core }, declared: BTreeSet::new() })
    }

    /// Prints its warnings, and returns its errors as they are to be shown.
    pub fn convert(&mut self, path: &Path, file: &str, text: &str) -> Result<Conversion, Vec<String>> {
        // Nomad looks only in the working directory, which does not do for a job that is named from afar.
        self.options.inputs.fallback = path.parent().map(Into::into);
        let conversion = drover_jobspec::convert(text, &self.options)
            .map_err(|errors| Vec::from_iter(errors.iter().map(|it| self.in_place(it, file, text))))?;
        for Remark { place, message, .. } in &conversion.warnings {
            note!("warning: {}: {}", position(place, file), printable(message));
        }
        self.declared.extend(conversion.declared.iter().cloned());
        Ok(conversion)
    }

    /// What was given for a variable that no file has. One of the environment's may be meant for another command.
    pub fn strays(&self) -> Vec<String> {
        let Inputs { variables, variable_files, .. } = &self.options.inputs;
        let given = variables.iter().map(|(name, _)| (name.clone(), "--var".to_owned()));
        let in_files = variable_files.iter().flat_map(|(file, text)| drover_jobspec::assigned_in(file, text));
        let strays = given.chain(in_files.map(|(name, place)| (name, position(&place, ""))));
        let explain = |(name, origin): (String, String)| {
            let near = drover_schemas::nearest(&name, self.declared.iter().map(String::as_str));
            let hint = near.map(|near| format!("; did you mean {near:?}?")).unwrap_or_default();
            format!("{origin}: no job file has the variable {name:?}{hint}")
        };
        strays.filter(|(name, _)| !self.declared.contains(name)).map(explain).collect()
    }

    /// With its line, and a mark under the place.
    fn in_place(&self, Remark { place, message, .. }: &Remark, file: &str, text: &str) -> String {
        let of_variables =
            self.options.inputs.variable_files.iter().find(|(name, _)| place.file.as_deref() == Some(name));
        let source = of_variables.map(|(_, text)| &**text).or(place.file.is_none().then_some(text));
        let head = format!("{}: {}", position(place, file), printable(message));
        let Some(line) = source.and_then(|text| text.lines().nth(place.line.checked_sub(1)?)) else { return head };
        let (column, characters) =
            (place.column.saturating_sub(1), || line.chars().map(|c| if c.is_control() { ' ' } else { c }));
        let start = column.saturating_sub(EXCERPT);
        let shown = String::from_iter(characters().skip(start).take(2 * EXCERPT));
        format!("{head}\n{:>5} | {}\n{:>5} | {}^", place.line, shown.trim_end(), "", " ".repeat(column - start))
    }
}

fn position(place: &Place, file: &str) -> String {
    format!("{}:{}:{}", place.file.as_deref().map_or(file.into(), printable), place.line, place.column)
}
