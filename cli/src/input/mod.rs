//! Reads manifests and Nomad's job files from files, folders and standard input. One fault anywhere refuses them all.

mod nomad;

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use drover_client::Client;
use drover_jobspec::Origins;
use drover_schemas::manifest::{self, Document};
use drover_schemas::names::DEFAULT_NAMESPACE;
use drover_schemas::{FieldPath, Kind, printable, yaml};

use crate::args::{Input, JobFileArgs};

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];
const LARGEST_FILE: u64 = 64 << 20;

pub(crate) struct Manifest {
    file: String,
    pub document: Document,
    /// If it comes from a job file of Nomad's.
    origins: Option<Origins>,
}

impl Manifest {
    pub fn kind(&self) -> &'static Kind {
        self.document.kind
    }

    /// Empty if it has a `generateName` instead.
    pub fn name(&self) -> &str {
        self.metadata("name").unwrap_or_default()
    }

    pub fn namespace<'a>(&'a self, client: &'a Client) -> &'a str {
        self.metadata("namespace").unwrap_or(client.namespace())
    }

    /// `FILE:LINE` of a field, or of the whole document.
    pub fn place(&self, field: Option<&str>) -> String {
        let line = match (&self.origins, field.map(FieldPath::of)) {
            (Some(origins), path) => origins.place_of(&path.unwrap_or_default()).line,
            (None, Some(path)) => self.document.line_of(&path),
            (None, None) => self.document.line(),
        };
        format!("{}:{line}", self.file)
    }

    fn metadata(&self, field: &str) -> Option<&str> {
        self.document.object["metadata"][field].as_str()
    }
}

pub(crate) fn validate(input: &Input, namespace: Option<&str>) -> Result<()> {
    for manifest in read(&input.files, &input.job_files, namespace)? {
        say!("{}/{} is valid", manifest.kind().singular(), manifest.name())?;
    }
    Ok(())
}

/// Prints every file as YAML. One that is a manifest already is passed on as it is.
pub(crate) fn convert(input: &Input) -> Result<()> {
    let Sources { texts, problems, .. } = Sources::read(&input.files, &input.job_files)?;
    conclude(&input.files, texts.is_empty(), &problems)?;
    let ended = |text: &String| {
        format!("{}{}", text.strip_prefix("---\n").unwrap_or(text), if text.ends_with('\n') { "" } else { "\n" })
    };
    crate::output::write(Vec::from_iter(texts.iter().map(ended)).join("---\n").as_bytes())
}

#[derive(Default)]
struct Sources {
    manifests: Vec<Manifest>,
    /// Of each file, as YAML.
    texts: Vec<String>,
    problems: Vec<String>,
}

impl Sources {
    fn read(paths: &[PathBuf], args: &JobFileArgs) -> Result<Self> {
        let (mut sources, mut reader) = (Self::default(), nomad::Reader::new(args)?);
        for path in paths.iter().map(|path| files_in(path)).collect::<Result<Vec<_>>>()?.concat() {
            let file = if path == Path::new("-") { "<stdin>".into() } else { printable(&path.to_string_lossy()) };
            let bytes = content(&path).with_context(|| format!("cannot read {file}"))?;
            let text = yaml::decode_text(&bytes);
            let is_job = !has_extension(&path, &["yaml", "yml"]) && text.as_deref().is_ok_and(drover_jobspec::is_job);
            match text {
                // Beside their jobs, people keep files of variables and of volumes.
                Ok(_) if has_extension(&path, &["hcl"]) && !is_job && !paths.contains(&path) => {
                    note!("warning: {file} is passed over, since it has no job");
                }
                Ok(text) if is_job || nomad::has_extension(&path) => match reader.convert(&path, &file, &text) {
                    Ok(conversion) => {
                        sources.add(&file, conversion.documents, Some(conversion.origins), conversion.yaml)
                    }
                    Err(errors) => sources.problems.extend(errors),
                },
                text => match manifest::read(&bytes) {
                    Ok(documents) => sources.add(&file, documents, None, text.unwrap_or_default()),
                    Err(findings) => {
                        sources
                            .problems
                            .extend(findings.iter().map(|it| format!("{file}:{}", printable(&it.to_string()))));
                    }
                },
            }
        }
        if sources.problems.is_empty() {
            sources.problems = reader.strays();
        }
        Ok(sources)
    }

    fn add(&mut self, file: &str, documents: Vec<Document>, origins: Option<Origins>, text: String) {
        self.texts.extend((!documents.is_empty()).then_some(text));
        self.manifests.extend(documents.into_iter().map(|document| Manifest {
            file: file.into(),
            document,
            origins: origins.clone(),
        }));
    }
}

/// `namespace` is the one that the command line names.
pub(crate) fn read(paths: &[PathBuf], args: &JobFileArgs, namespace: Option<&str>) -> Result<Vec<Manifest>> {
    let Sources { manifests, mut problems, .. } = Sources::read(paths, args)?;
    let mut seen: HashMap<_, &Manifest> = HashMap::new();
    for manifest in &manifests {
        let own = manifest.metadata("namespace");
        if let Some((own, asked)) = own.zip(namespace).filter(|(own, asked)| own != asked) {
            let place = manifest.place(Some("metadata.namespace"));
            problems.push(format!("{place}: metadata.namespace: {own:?} contradicts --namespace {asked}"));
        }
        let identity = (manifest.kind().name, own.or(namespace).unwrap_or(DEFAULT_NAMESPACE), manifest.name());
        if let Some(first) = seen.insert(identity, manifest).filter(|_| !manifest.name().is_empty()) {
            let (place, kind, name) =
                (manifest.place(Some("metadata.name")), manifest.kind().singular(), manifest.name());
            problems
                .push(format!("{place}: metadata.name: {kind} {name:?} is already defined at {}", first.place(None)));
        }
    }
    conclude(paths, manifests.is_empty(), &problems).map(|()| manifests)
}

fn conclude(paths: &[PathBuf], is_empty: bool, problems: &[String]) -> Result<()> {
    match problems {
        [] if is_empty => {
            bail!(
                "there is no object in {}",
                paths.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>().join(", ")
            )
        }
        [] => Ok(()),
        [only] => bail!("{only}"),
        several => bail!("{} problems:\n{}", several.len(), several.join("\n")),
    }
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|own| extensions.iter().any(|known| own.eq_ignore_ascii_case(known)))
}

/// A folder stands for its manifests, by name. Hidden files, such as an editor's, and subfolders are left out.
fn files_in(path: &Path) -> Result<Vec<PathBuf>> {
    if path == Path::new("-") || !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries = std::fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = entries.with_context(|| format!("cannot read {}", path.display()))?;
    files.retain(|file| {
        let is_hidden = file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        (has_extension(file, &EXTENSIONS) || nomad::has_extension(file)) && !is_hidden && !file.is_dir()
    });
    files.sort();
    Ok(files)
}

fn content(path: &Path) -> Result<Vec<u8>> {
    let source: Box<dyn Read> =
        if path == Path::new("-") { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    let mut bytes = Vec::new();
    if source.take(LARGEST_FILE + 1).read_to_end(&mut bytes)? as u64 > LARGEST_FILE {
        bail!("it is larger than {} MiB", LARGEST_FILE >> 20);
    }
    Ok(bytes)
}
