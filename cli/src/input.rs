//! Reads manifests from files, folders and standard input. One fault anywhere refuses them all.

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use drover_client::Client;
use drover_schemas::manifest::{self, Document};
use drover_schemas::names::DEFAULT_NAMESPACE;
use drover_schemas::{FieldPath, Kind, printable};

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];
const LARGEST_FILE: u64 = 64 << 20;

pub(crate) struct Manifest {
    file: String,
    pub document: Document,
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
        let line = field.map_or(self.document.line(), |field| self.document.line_of(&FieldPath::of(field)));
        format!("{}:{line}", self.file)
    }

    fn metadata(&self, field: &str) -> Option<&str> {
        self.document.object["metadata"][field].as_str()
    }
}

pub(crate) fn validate(paths: &[PathBuf], namespace: Option<&str>) -> Result<()> {
    for manifest in read(paths, namespace)? {
        say!("{}/{} is valid", manifest.kind().singular(), manifest.name())?;
    }
    Ok(())
}

/// `namespace` is the one that the command line names.
pub(crate) fn read(paths: &[PathBuf], namespace: Option<&str>) -> Result<Vec<Manifest>> {
    let (mut manifests, mut problems) = (Vec::new(), Vec::new());
    for path in paths.iter().map(|path| files_in(path)).collect::<Result<Vec<_>>>()?.concat() {
        let file = if path == Path::new("-") { "<stdin>".into() } else { printable(&path.to_string_lossy()) };
        match manifest::read(&content(&path).with_context(|| format!("cannot read {file}"))?) {
            Ok(documents) => {
                manifests.extend(documents.into_iter().map(|document| Manifest { file: file.clone(), document }))
            }
            Err(findings) => {
                problems.extend(findings.iter().map(|finding| format!("{file}:{}", printable(&finding.to_string()))))
            }
        }
    }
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
    match &problems[..] {
        [] if manifests.is_empty() => {
            bail!(
                "there is no object in {}",
                paths.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>().join(", ")
            )
        }
        [] => Ok(manifests),
        [only] => bail!("{only}"),
        several => bail!("{} problems:\n{}", several.len(), several.join("\n")),
    }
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
        let is_manifest =
            file.extension().is_some_and(|own| EXTENSIONS.iter().any(|known| own.eq_ignore_ascii_case(known)));
        is_manifest && !is_hidden && !file.is_dir()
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
