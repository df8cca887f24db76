//! Evaluates a parsed file: first its variables, then its locals, then its job.
//!
//! An error is noted where it arises, and whatever depends on the failed value fails in silence. So one run reports
//! every mistake, each once.

mod blocks;
mod calls;
mod expressions;
mod locals;
mod operators;
mod references;
mod variables;

use std::collections::BTreeMap;
use std::path::Path;

use self::locals::Local;
use super::limits::{self, Budget, Outcome, Problem};
use super::syntax::{self, Body, Name};
use super::value::Value;
use super::{Evaluated, Inputs, in_order};
use crate::{Block, Place, Remark};

/// The reason is among the evaluator's remarks.
#[derive(Clone, Copy)]
struct Failed;

type Attempt<T> = Result<T, Failed>;

pub struct Evaluator<'a> {
    folder: &'a Path,
    fallback: Option<&'a Path>,
    budget: Budget,
    remarks: Vec<Remark>,
    /// The limit that was passed. Nothing is evaluated after it.
    halt: Option<Remark>,
    variables: BTreeMap<Name, Attempt<Value>>,
    locals: BTreeMap<Name, Local<'a>>,
    /// The locals that the one being evaluated turned out to need first.
    awaited: Vec<Name>,
    /// The names that loops have bound, the innermost last.
    bound: Vec<(Name, Value)>,
    /// In a variable's value there are neither references nor functions.
    only_constants: bool,
    job_blocks: usize,
    job_bytes: usize,
}

impl<'a> Evaluator<'a> {
    pub fn new(folder: &'a Path, fallback: Option<&'a Path>) -> Self {
        Self {
            folder,
            fallback,
            budget: Budget::default(),
            remarks: Vec::new(),
            halt: None,
            variables: BTreeMap::new(),
            locals: BTreeMap::new(),
            awaited: Vec::new(),
            bound: Vec::new(),
            only_constants: false,
            job_blocks: 0,
            job_bytes: 0,
        }
    }

    pub fn file(mut self, file: &'a Body, inputs: &Inputs) -> Result<Evaluated, Vec<Remark>> {
        self.allow_only(file, "a job file", &[], &["job", "variable", "variables", "locals"]);
        self.set_variables(file, inputs);
        self.set_locals(file);
        self.validate_variables(file);
        let job = self.job(file);
        let (errors, warnings): (Vec<_>, _) = self.remarks.into_iter().chain(self.halt).partition(|it| it.is_error);
        match job {
            Ok(job) if errors.is_empty() => {
                let declared = self.variables.keys().map(Name::to_string).collect();
                Ok(Evaluated { job, warnings: in_order(warnings), declared })
            }
            _ => Err(in_order(errors)),
        }
    }

    fn job(&mut self, file: &Body) -> Attempt<Block> {
        let mut jobs = file.blocks_of("job");
        let start = Place { file: None, line: 1, column: 1 };
        let job = jobs.next().ok_or_else(|| self.fail(&start, "the file has no `job` block"))?;
        for another in jobs {
            self.fail(&another.place, format!("a file holds one job, and there is one on line {}", job.place.line));
        }
        let label = self.label(job);
        let evaluated = self.block(&job.kind, &job.labels, &job.body, &job.place);
        label.and(evaluated)
    }

    fn label<'b>(&mut self, block: &'b syntax::Block) -> Attempt<&'b Name> {
        match block.labels.as_slice() {
            [label] => Ok(label),
            _ => Err(self.fail(&block.place, format!("expected one name, as in `{} \"name\" {{`", block.kind))),
        }
    }

    /// Checks a body that belongs to the language and not to the job.
    fn allow_only(&mut self, body: &Body, owner: &str, attributes: &[&str], blocks: &[&str]) {
        for attribute in body.attributes.iter().filter(|it| !attributes.contains(&&*it.name)) {
            let hint = self.suggest(&attribute.name, attributes.iter().copied());
            self.fail(&attribute.place, format!("{owner} has no attribute {}{hint}", super::quoted(&attribute.name)));
        }
        for block in body.blocks.iter().filter(|it| !blocks.contains(&&*it.kind)) {
            let hint = self.suggest(&block.kind, blocks.iter().copied());
            self.fail(&block.place, format!("{owner} has no block {}{hint}", super::quoted(&block.kind)));
        }
    }

    /// The attributes of a block that holds nothing else, as `locals` does.
    fn definitions<'b>(&mut self, block: &'b syntax::Block) -> &'b [syntax::Attribute] {
        if !block.labels.is_empty() {
            self.fail(&block.place, format!("`{}` takes no name", block.kind));
        }
        for inner in &block.body.blocks {
            self.fail(&inner.place, format!("expected `{} = ...`: `{}` holds no blocks", inner.kind, block.kind));
        }
        &block.body.attributes
    }

    /// The end of a message about a name that may be misspelt.
    fn suggest<'b>(&self, wrong: &str, known: impl Iterator<Item = &'b str>) -> String {
        let affordable = |name: &&str| self.budget.spend(limits::STEP + name.len() * wrong.len()).is_ok();
        let nearest = known.take_while(affordable).map(|name| (strsim::osa_distance(wrong, name), name)).min();
        match nearest {
            Some((distance, name)) if distance <= 2 && distance * 2 < wrong.len() => {
                format!("; did you mean {name:?}?")
            }
            _ => String::new(),
        }
    }

    fn fail(&mut self, place: &Place, problem: impl Into<Problem>) -> Failed {
        match problem.into() {
            _ if self.halt.is_some() => {}
            Problem::Wrong(message) => self.note(place.error(message)),
            Problem::OverLimit(message) => self.halt = Some(place.error(message)),
        }
        Failed
    }

    fn note(&mut self, remark: Remark) {
        // A loop can make the same remark many times over, so remarks are paid for too.
        match self.budget.spend(limits::STEP + remark.message.len()) {
            Ok(()) => self.remarks.push(remark),
            Err(problem) => _ = self.fail(&remark.place, problem),
        }
    }

    fn at<T>(&mut self, place: &Place, outcome: Outcome<T>) -> Attempt<T> {
        outcome.map_err(|problem| self.fail(place, problem))
    }

    fn spend(&mut self, place: &Place, work: usize) -> Attempt<()> {
        if self.halt.is_some() {
            return Err(Failed);
        }
        self.at(place, self.budget.spend(work))
    }

    /// Evaluates something whose errors do not count.
    fn quietly<T>(&mut self, evaluate: impl FnOnce(&mut Self) -> Attempt<T>) -> Option<T> {
        let noted = self.remarks.len();
        evaluate(self).inspect_err(|_| self.remarks.truncate(noted)).ok()
    }

    fn with_bound<T>(&mut self, name: &Name, value: Value, evaluate: impl FnOnce(&mut Self) -> T) -> T {
        self.bound.push((name.clone(), value));
        let result = evaluate(self);
        self.bound.pop();
        result
    }
}

/// Unlike `collect`, goes on after a failure, so that the others are reported too.
fn all<T>(attempts: impl Iterator<Item = Attempt<T>>) -> Attempt<Vec<T>> {
    attempts.collect::<Vec<_>>().into_iter().collect()
}
