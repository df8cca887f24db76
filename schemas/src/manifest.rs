//! Reads manifests: files of YAML or JSON documents, each of which is checked as the API server would check it.

use std::fmt;

use serde_json::Value;

use crate::problem::suggestion;
use crate::validate::Checker;
pub use crate::validate::count_values;
use crate::yaml::{self, Node};
use crate::{FieldPath, KINDS, Kind, Problem, Time};

/// How many values a request's body may have, in any format. Each takes about a hundred bytes of memory, however it
/// is spelled, so this keeps the longest body within ten times its length.
pub const MOST_VALUES: usize = 128 << 10;
/// Further documents are not checked once this much is wrong with a file.
const MOST_FINDINGS: usize = 1000;

/// One valid object, with the fields that its file gives and no others.
#[derive(Debug)]
pub struct Document {
    pub kind: &'static Kind,
    pub object: Value,
    tree: Node,
}

/// A problem, with its line in the file.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub line: usize,
    pub problem: Problem,
}

impl Finding {
    /// Whether the file is well formed, and only asks for too much.
    pub fn is_past_limit(&self) -> bool {
        [yaml::TOO_DEEP, yaml::TOO_EXPANSIVE, yaml::TOO_MANY].contains(&&*self.problem.cause)
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}", self.line, self.problem)
    }
}

impl Document {
    pub fn line(&self) -> usize {
        self.tree.line
    }

    /// The line of a field, or of its nearest ancestor that the file has.
    pub fn line_of(&self, path: &FieldPath) -> usize {
        self.tree.line_of(path)
    }
}

/// All of a file's documents, or all that is wrong with them.
pub fn read(bytes: &[u8]) -> Result<Vec<Document>, Vec<Finding>> {
    read_within(bytes, usize::MAX)
}

/// As [`read`], for a request's body.
pub fn read_body(bytes: &[u8]) -> Result<Vec<Document>, Vec<Finding>> {
    read_within(bytes, MOST_VALUES)
}

fn read_within(bytes: &[u8], most_values: usize) -> Result<Vec<Document>, Vec<Finding>> {
    let (mut documents, mut findings) = (Vec::new(), Vec::new());
    for tree in trees(bytes, most_values)?.iter().flat_map(listed_objects) {
        if findings.len() >= MOST_FINDINGS {
            break;
        }
        match check(tree) {
            Ok(document) => documents.push(document),
            Err(problems) => findings.extend(locate(tree, problems)),
        }
    }
    if findings.is_empty() { Ok(documents) } else { Err(findings) }
}

/// The one document of a request's body as JSON, not yet checked against the schema of `kind`.
pub fn read_unchecked(bytes: &[u8], kind: &Kind) -> Result<Value, Vec<Finding>> {
    let (tree, mut problems) = (only_tree(bytes)?, Vec::new());
    let object = tree.to_json(kind.schema(), &mut problems);
    if problems.is_empty() { Ok(object) } else { Err(locate(&tree, problems)) }
}

/// A file of settings, read and checked as a manifest is. `rules` finds what its schema cannot.
pub fn read_settings<T>(bytes: &[u8], rules: impl Fn(&T) -> Vec<Problem>) -> Result<T, Vec<Finding>>
where
    T: schemars::JsonSchema + serde::de::DeserializeOwned,
{
    let (tree, checker, mut problems) = (only_tree(bytes)?, Checker::new(crate::schema::of::<T>()), Vec::new());
    let mut object = tree.to_json(checker.schema(), &mut problems);
    let read = || {
        checker.check(&mut object)?;
        let settings =
            T::deserialize(&object).map_err(|error| vec![FieldPath::default().problem(error.to_string())])?;
        Some(rules(&settings)).filter(|broken| !broken.is_empty()).map_or(Ok(settings), Err)
    };
    problems.is_empty().then(read).unwrap_or(Err(problems)).map_err(|problems| locate(&tree, problems))
}

fn only_tree(bytes: &[u8]) -> Result<Node, Vec<Finding>> {
    let not_one = |_| vec![Finding { line: 1, problem: FieldPath::default().problem("expected exactly one document") }];
    <[Node; 1]>::try_from(trees(bytes, MOST_VALUES)?).map(|[tree]| tree).map_err(not_one)
}

fn trees(bytes: &[u8], most_values: usize) -> Result<Vec<Node>, Vec<Finding>> {
    yaml::documents(bytes, most_values).map_err(|error| vec![Finding { line: error.line, problem: error.problem }])
}

/// A document is one object, a list of them, or the `List` that `get -o yaml` prints.
fn listed_objects(tree: &Node) -> &[Node] {
    let is_list = tree.get("kind").and_then(Node::text).is_some_and(|kind| kind.ends_with("List"));
    let list = if is_list { tree.get("items").and_then(Node::items) } else { tree.items() };
    list.unwrap_or(std::slice::from_ref(tree))
}

fn locate(tree: &Node, problems: Vec<Problem>) -> Vec<Finding> {
    let mut findings: Vec<Finding> =
        problems.into_iter().map(|problem| Finding { line: tree.line_of(&problem.path), problem }).collect();
    findings.sort_by_key(|finding| finding.line);
    findings
}

fn check(tree: &Node) -> Result<Document, Vec<Problem>> {
    let kind = kind_of(tree).map_err(|problem| vec![problem])?;
    let mut problems = Vec::new();
    let object = tree.to_json(kind.schema(), &mut problems);
    if let Err(found) = kind.admit(object.clone(), None, Time::default()) {
        let fresh = |found: &Problem| !problems.iter().any(|known| known.path == found.path);
        let found: Vec<Problem> = found.into_iter().filter(fresh).collect();
        problems.extend(found);
    }
    if kind.managed {
        problems.push(FieldPath::of("kind").problem(format!("only Drover creates {}; write a Job", kind.plural)));
    }
    if !kind.namespaced && !object["metadata"]["namespace"].is_null() {
        problems.push(FieldPath::of("metadata.namespace").problem(format!("a {} has no namespace", kind.name)));
    }
    if problems.is_empty() { Ok(Document { kind, object, tree: tree.clone() }) } else { Err(problems) }
}

fn kind_of(tree: &Node) -> Result<&'static Kind, Problem> {
    if !tree.is_map() {
        return Err(FieldPath::default().problem("a document must be a mapping with apiVersion, kind and metadata"));
    }
    let text = |field: &str| tree.get(field).and_then(Node::text);
    let Some(name) = text("kind") else {
        return Err(match tree.keys().find(|key| crate::nearest(key, ["kind"]).is_some() && *key != "kind") {
            Some(typo) => FieldPath::default().field(typo).problem("unknown field; did you mean \"kind\"?"),
            None => FieldPath::of("kind").problem("required field is missing"),
        });
    };
    let valid: Vec<&str> = KINDS.iter().map(|kind| kind.name).collect();
    let unknown = || FieldPath::of("kind").problem(format!("unknown kind {name:?}; {}", suggestion(name, &valid)));
    let kind = Kind::named(name).ok_or_else(unknown)?;
    // A Kubernetes Job would otherwise be told of each of its fields in turn.
    match text("apiVersion") {
        Some(version) if version != kind.api_version => Err(FieldPath::of("apiVersion")
            .problem(format!("Drover's {name} is in {:?}, not {version:?}", kind.api_version))),
        _ => Ok(kind),
    }
}
