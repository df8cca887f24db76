//! Templates in Go's syntax, with the functions of Nomad's: parsing, what they read, and rendering. No I/O.

mod blocks;
mod budget;
mod environment;
mod helpers;
mod lookups;
mod source;
mod survey;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gotmpl::parse::{DefineNode, ListNode, Parser};
use gotmpl::{MissingKey, TemplateError, Value};

use self::budget::{Budget, Output};
pub use self::environment::variables;
pub use self::lookups::source_of;
pub use self::source::{Content, Contents, Reads, Source, SourceKind};
use self::survey::Survey;

/// Go's own that take the same time for any argument.
const BUILT_IN: [&str; 6] = ["and", "or", "not", "len", "index", "call"];
/// These are no identifiers, so no template can name them. The first is called before each action, with its line.
const STEP: &str = "#step";
/// Gives one of [`helpers::MEMBERS`] of a value.
const MEMBER: &str = "#member";
const MAIN: &str = "#main";

const UNSUITABLE: &str = "a value does not suit what is done with it";

/// A template that is known to parse, and to call only functions that exist.
#[derive(Clone)]
pub struct Program {
    trees: Vec<(String, ListNode)>,
    is_strict: bool,
    /// It reads `.Data.data`, as from Vault's second engine, whose paths need not say so.
    nests_data: bool,
    pub reads: Reads,
    /// Without any, `errorOnMissingKey` makes no difference.
    pub has_fields: bool,
}

/// Why a template has no result. No message quotes a value, which may be a secret.
#[derive(Clone, Debug, PartialEq)]
pub enum Halt {
    /// It reads something that has yet to be fetched.
    Unheard(Source),
    Missing(String),
    Failed(String),
}

pub struct Rendering {
    pub outcome: Result<String, Halt>,
    /// A change of anything else cannot change the outcome.
    pub read: BTreeSet<Source>,
}

/// One rendering under way.
struct Run {
    contents: Contents,
    env: BTreeMap<String, String>,
    read: BTreeSet<Source>,
    nests_data: bool,
    budget: Budget,
    line: i64,
    halt: Option<Halt>,
}

impl Program {
    pub fn parse(text: &str, [left, right]: [&str; 2], is_strict: bool) -> Result<Self, String> {
        blocks::check(text, [left, right])?;
        let (main, defined) = Parser::new(text, left, right).and_then(Parser::parse).map_err(|error| match error {
            TemplateError::Parse { line, message, .. } | TemplateError::Lex { line, message, .. } => {
                format!("line {line}: {message}")
            }
            other => other.to_string(),
        })?;
        let defined = defined.into_iter().map(|DefineNode { name, body, .. }| (name.to_string(), body));
        let mut trees: Vec<(String, ListNode)> = defined.chain([(MAIN.into(), main)]).collect();
        let Survey { reads, has_fields, nests_data, .. } = survey::of(&mut trees)?;
        Ok(Self { reads, has_fields, nests_data, trees, is_strict })
    }

    /// Its time and memory are bounded, but templates that call each other deeply need more than a usual stack.
    pub fn render(&self, contents: Contents, env: BTreeMap<String, String>) -> Rendering {
        let run = Run {
            contents,
            env,
            read: BTreeSet::new(),
            nests_data: self.nests_data,
            budget: Budget::default(),
            line: 0,
            halt: None,
        };
        let run = Arc::new(Mutex::new(run));
        let missing = if self.is_strict { MissingKey::Error } else { MissingKey::Invalid };
        let mut template = gotmpl::Template::new(MAIN).missing_key(missing);
        for name in functions().chain([STEP, MEMBER]) {
            let run = run.clone();
            template = template.func(name, move |args| lock(&run).call(name, args));
        }
        for (name, tree) in &self.trees {
            template = template.add_parse_tree(name, tree.clone());
        }
        let mut output = Output::default();
        let outcome = template.execute_template_fmt(&mut output, MAIN, &Value::Nil);
        let mut run = lock(&run);
        let outcome = match outcome {
            Ok(()) => Ok(output.text),
            Err(_) if output.has_overflowed => Err(Halt::Failed(budget::TOO_LARGE.into())),
            Err(error) => Err(run.explain(error)),
        };
        Rendering { outcome, read: std::mem::take(&mut run.read) }
    }
}

fn lock(run: &Mutex<Run>) -> MutexGuard<'_, Run> {
    run.lock().unwrap_or_else(PoisonError::into_inner)
}

fn functions() -> impl Iterator<Item = &'static str> {
    lookups::NAMES.into_iter().chain(helpers::names())
}

impl Run {
    fn call(&mut self, name: &str, args: &[Value]) -> Result<Value, TemplateError> {
        let in_name = |cause: String| Halt::Failed(format!("{name}: {cause}"));
        let outcome = self.budget.spend(args).map_err(Halt::Failed).and_then(|()| match name {
            STEP => {
                self.line = args.first().and_then(Value::as_int).unwrap_or(0);
                Ok("".into())
            }
            MEMBER => helpers::member(args).ok_or_else(|| Halt::Failed(UNSUITABLE.into())),
            _ if lookups::NAMES.contains(&name) => self.look_up(name, args),
            _ => helpers::call(name, args, &mut self.budget).map_err(in_name),
        });
        let outcome =
            outcome.and_then(|value| self.budget.spend(std::slice::from_ref(&value)).map(|()| value).map_err(in_name));
        outcome.map_err(|halt| {
            self.halt = Some(halt);
            TemplateError::Exec(String::new())
        })
    }

    fn explain(&mut self, error: TemplateError) -> Halt {
        let has_secrets = self.read.iter().any(|source| source.kind == SourceKind::Secret);
        let halt = self.halt.take().unwrap_or_else(|| match error {
            TemplateError::MissingKey { key } => {
                Halt::Missing(format!("there is no key {key:?}; if it is optional, set errorOnMissingKey: false"))
            }
            TemplateError::Exec(_) | TemplateError::NotIterable(_) | TemplateError::FuncPanic { .. } if has_secrets => {
                Halt::Failed(UNSUITABLE.into())
            }
            other => Halt::Failed(other.to_string()),
        });
        // A name that was computed from a secret would quote it.
        let located = |mut cause: String| {
            let secrets = self.read.iter().filter(|source| source.kind == SourceKind::Secret);
            let items = secrets.filter_map(|source| self.contents.get(source)?.items(source).ok());
            crate::scrub(&mut cause, items.flat_map(BTreeMap::values));
            format!("line {}: {cause}", self.line)
        };
        match halt {
            Halt::Missing(cause) => Halt::Missing(located(cause)),
            Halt::Failed(cause) => Halt::Failed(located(cause)),
            unheard => unheard,
        }
    }
}
