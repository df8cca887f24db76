//! Templates in Go's syntax, with the functions of Nomad's: parsing, what they read, and rendering. No I/O.

mod blocks;
mod budget;
mod case;
mod environment;
mod helpers;
mod json;
mod lookups;
mod printing;
mod source;
mod survey;
#[cfg(test)]
mod tests;
mod values;
mod yaml;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gotmpl::parse::{DefineNode, ListNode, Parser};
use gotmpl::{TemplateError, Value};

use self::budget::{Budget, Output};
pub use self::environment::variables;
pub use self::lookups::source_of;
pub use self::source::{Content, Contents, Reads, Source, SourceKind};
use self::survey::Survey;
use self::values::Zeros;
pub use self::values::bytes_of;

/// Go's own that take the same time for any argument.
const BUILT_IN: [&str; 6] = ["and", "or", "not", "len", "index", "call"];
/// These are no identifiers, so no template can name them. The first is called before each action, with its line.
const STEP: &str = "#step";
/// Takes a value and the names of fields, each within the last.
const FIELD: &str = "#field";
/// Ends each action that prints.
const PRINT: &str = "#print";
/// Gives the dot of a template that is called without one.
const NO_DOT: &str = "#nodot";
const MAIN: &str = "#main";

const UNSUITABLE: &str = "a value does not suit what is done with it";

/// The most that one message names of what is missing.
const MOST_MISSING: usize = 50;

/// Decides where a function has more than one result to choose from.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Dialect {
    /// For an allocation that an agent without dialects has rendered for. Any other result would restart its tasks.
    Initial,
    #[default]
    Native,
    /// With Nomad's oddities: JSON's numbers are floats, the empty item of a variable is true, and more.
    Nomad,
}

impl Dialect {
    /// For a new allocation of the group.
    pub fn of(group: &crate::Group) -> Self {
        if group.is_like_nomad() { Self::Nomad } else { Self::Native }
    }
}

/// A template that is known to parse, and to call only functions that exist.
#[derive(Clone)]
pub struct Program {
    trees: Vec<(String, ListNode)>,
    is_strict: bool,
    dialect: Dialect,
    /// It reads `.Data.data`, as from Vault's second engine, whose paths need not say so.
    nests_data: bool,
    pub reads: Reads,
    /// The names that follow a dot. Without any, `errorOnMissingKey` makes no difference.
    pub fields: BTreeSet<String>,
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
    /// It has decoded something that is not text, so the result is to be written by [`bytes_of`].
    pub has_bytes: bool,
}

/// One rendering under way.
struct Run {
    contents: Contents,
    env: BTreeMap<String, String>,
    read: BTreeSet<Source>,
    nests_data: bool,
    is_strict: bool,
    dialect: Dialect,
    zeros: Zeros,
    has_bytes: bool,
    budget: Budget,
    line: i64,
    /// The run goes on with nil in place of these two, so that it finds all that it lacks.
    unheard: BTreeSet<Source>,
    /// Each with the first line that asks for it.
    missing: BTreeMap<String, i64>,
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
        let Survey { reads, fields, nests_data, .. } = survey::of(&mut trees)?;
        Ok(Self { reads, fields, nests_data, trees, is_strict, dialect: Dialect::default() })
    }

    #[must_use]
    pub fn in_dialect(self, dialect: Dialect) -> Self {
        Self { dialect, ..self }
    }

    /// Its time and memory are bounded, but templates that call each other deeply need more than a usual stack.
    pub fn render(&self, contents: Contents, env: BTreeMap<String, String>) -> Rendering {
        let run = Run {
            contents,
            env,
            read: BTreeSet::new(),
            nests_data: self.nests_data,
            is_strict: self.is_strict,
            dialect: self.dialect,
            zeros: Zeros::default(),
            has_bytes: false,
            budget: Budget::default(),
            line: 0,
            unheard: BTreeSet::new(),
            missing: BTreeMap::new(),
            halt: None,
        };
        let run = Arc::new(Mutex::new(run));
        let mut template = gotmpl::Template::new(MAIN);
        for name in functions().chain([STEP, FIELD, PRINT, NO_DOT, "len", "index"]) {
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
            _ if let Some(source) = run.unheard.pop_first() => Err(Halt::Unheard(source)),
            _ if !run.missing.is_empty() => Err(Halt::Missing(run.all_missing())),
            Ok(()) => Ok(output.text),
            Err(_) if output.has_overflowed => Err(Halt::Failed(budget::TOO_LARGE.into())),
            Err(error) => Err(run.explain(error)),
        };
        Rendering { outcome, read: std::mem::take(&mut run.read), has_bytes: run.has_bytes }
    }
}

fn lock(run: &Mutex<Run>) -> MutexGuard<'_, Run> {
    run.lock().unwrap_or_else(PoisonError::into_inner)
}

/// All but those that are part of the language.
pub fn functions() -> impl Iterator<Item = &'static str> {
    lookups::NAMES.into_iter().chain(helpers::names())
}

impl Run {
    fn call(&mut self, name: &str, args: &[Value]) -> Result<Value, TemplateError> {
        let is_incomplete = !self.unheard.is_empty() || !self.missing.is_empty();
        let outcome = match (name, args) {
            _ if is_incomplete && args.contains(&Value::Nil) => Ok(Value::Nil),
            (FIELD, [owner, names @ ..]) => {
                let mut each = names.iter().flat_map(Value::as_str).zip(1..);
                each.try_fold(owner.clone(), |owner, (name, at): (_, usize)| {
                    self.field(&owner, name, at == names.len())
                })
            }
            ("index", [owner, keys @ ..]) => keys.iter().try_fold(owner.clone(), |owner, key| self.index(&owner, key)),
            ("len", [value]) => self.length(value),
            (NO_DOT, [outer]) => Ok(if self.dialect == Dialect::Nomad { Value::Nil } else { outer.clone() }),
            (PRINT, [value @ (Value::Nil | Value::String(_))]) => Ok(value.clone()),
            (PRINT, [value]) => Ok(printing::shown(value, self.dialect).into()),
            _ => self.call_within_budget(name, args),
        };
        outcome.map_err(|halt| {
            self.halt = Some(halt);
            TemplateError::Exec(String::new())
        })
    }

    fn call_within_budget(&mut self, name: &str, args: &[Value]) -> Result<Value, Halt> {
        let in_name = |cause: String| Halt::Failed(format!("{name}: {cause}"));
        self.budget.spend(args).map_err(Halt::Failed)?;
        let value = match name {
            STEP => {
                self.line = args.first().and_then(Value::as_int).unwrap_or(0);
                "".into()
            }
            _ if lookups::NAMES.contains(&name) => self.look_up(name, args)?,
            _ => helpers::call(name, args, self).map_err(in_name)?,
        };
        self.budget.spend(std::slice::from_ref(&value)).map(|()| value).map_err(in_name)
    }

    /// Notes what is missing, and gives what stands in for it.
    fn miss(&mut self, cause: String) -> Value {
        if self.missing.len() <= MOST_MISSING {
            self.missing.entry(cause).or_insert(self.line);
        }
        Value::Nil
    }

    fn all_missing(&self) -> String {
        let mut all = Vec::from_iter(self.missing.iter().map(|(cause, line)| (line, cause)));
        all.sort();
        let named = all.iter().take(MOST_MISSING).map(|(line, cause)| format!("line {line}: {cause}"));
        self.without_secrets(
            Vec::from_iter(named.chain((all.len() > MOST_MISSING).then(|| "and more".into()))).join("; "),
        )
    }

    fn explain(&mut self, error: TemplateError) -> Halt {
        let has_secrets = self.read.iter().any(|source| source.kind == SourceKind::Secret);
        let cause = match (self.halt.take(), error) {
            (Some(Halt::Failed(cause)), _) => cause,
            (_, TemplateError::Exec(_) | TemplateError::NotIterable(_) | TemplateError::FuncPanic { .. })
                if has_secrets =>
            {
                UNSUITABLE.into()
            }
            (_, other) => other.to_string(),
        };
        Halt::Failed(format!("line {}: {}", self.line, self.without_secrets(cause)))
    }

    /// A name that was computed from a secret would quote it.
    fn without_secrets(&self, mut message: String) -> String {
        let secrets = self.read.iter().filter(|source| source.kind == SourceKind::Secret);
        let items = secrets.filter_map(|source| self.contents.get(source)?.items(source).ok());
        crate::scrub(&mut message, items.flat_map(BTreeMap::values));
        message
    }
}
