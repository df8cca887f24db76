//! The functions of Nomad 1.11. They are not Terraform's: `reverse` takes text, `length` does not.

mod collections;
mod encoding;
mod files;
mod format;
mod network;
mod numbers;
mod pattern;
mod text;
mod time;
mod yaml_reader;
mod yaml_writer;

use std::ops::RangeInclusive;
use std::path::Path;
use std::rc::Rc;

use super::limits::{self, Budget, Outcome};
use super::number::Number;
use super::value::{Entries, Value};

pub struct Function {
    name: &'static str,
    takes: RangeInclusive<usize>,
    run: fn(&Arguments) -> Outcome<Value>,
}

const MANY: usize = usize::MAX;

const fn function(name: &'static str, takes: RangeInclusive<usize>, run: fn(&Arguments) -> Outcome<Value>) -> Function {
    Function { name, takes, run }
}

const TABLES: &[&[Function]] = &[
    collections::FUNCTIONS,
    encoding::FUNCTIONS,
    files::FUNCTIONS,
    format::FUNCTIONS,
    network::FUNCTIONS,
    numbers::FUNCTIONS,
    text::FUNCTIONS,
    time::FUNCTIONS,
];

pub fn named(name: &str) -> Option<&'static Function> {
    TABLES.iter().copied().flatten().find(|function| function.name == name)
}

pub fn names() -> impl Iterator<Item = &'static str> {
    TABLES.iter().copied().flatten().map(|function| function.name)
}

impl Function {
    pub fn call(&self, arguments: &Arguments) -> Outcome<Value> {
        let given = arguments.values.len();
        if !self.takes.contains(&given) {
            let wanted = match (*self.takes.start(), *self.takes.end()) {
                (1, 1) => "1 argument".into(),
                (1, MANY) => "at least 1 argument".into(),
                (least, MANY) => format!("at least {least} arguments"),
                (least, most) if least == most => format!("{least} arguments"),
                (least, most) => format!("{least} to {most} arguments"),
            };
            return Err(format!("{}() takes {wanted}, not {given}", self.name).into());
        }
        // These do not read their collection through, and loops call them on large ones.
        let only_looks_up = matches!(self.name, "element" | "index" | "length" | "lookup");
        let read = arguments.values.iter().skip(usize::from(only_looks_up)).map(Value::size).sum();
        arguments.budget.spend(read)?;
        let result = (self.run)(arguments).map_err(|problem| problem.within(format_args!("{}()", self.name)))?;
        limits::check_size(result.size())?;
        arguments.budget.spend(result.size())?;
        Ok(result)
    }
}

/// A function pays for its arguments and its result without asking. It spends more if it does more than read them.
pub struct Arguments<'a> {
    pub values: &'a [Value],
    pub folder: &'a Path,
    pub fallback: Option<&'a Path>,
    pub budget: &'a Budget,
}

impl<'a> Arguments<'a> {
    fn get<T>(&self, at: usize, convert: impl FnOnce(&'a Value) -> Outcome<T>) -> Outcome<T> {
        convert(self.value(at)).map_err(|problem| problem.within(format_args!("argument {}", at + 1)))
    }

    /// The arguments from the one at `first` on.
    fn from<T>(&self, first: usize, convert: impl Fn(&'a Value) -> Outcome<T>) -> Outcome<Vec<T>> {
        (first..self.values.len()).map(|at| self.get(at, &convert)).collect()
    }

    fn value(&self, at: usize) -> &'a Value {
        self.values.get(at).unwrap_or(&Value::Null)
    }

    fn text(&self, at: usize) -> Outcome<Rc<str>> {
        self.get(at, Value::to_text)
    }

    fn number(&self, at: usize) -> Outcome<Number> {
        self.get(at, Value::to_number)
    }

    fn whole(&self, at: usize) -> Outcome<i64> {
        self.get(at, |value| value.to_number()?.to_i64())
    }

    fn count(&self, at: usize) -> Outcome<usize> {
        self.get(at, count)
    }

    fn items(&self, at: usize) -> Outcome<&'a [Value]> {
        self.get(at, Value::items)
    }

    fn entries(&self, at: usize) -> Outcome<&'a Entries> {
        self.get(at, Value::entries)
    }
}

fn count(value: &Value) -> Outcome<usize> {
    Ok(usize::try_from(value.to_number()?.to_i64()?).map_err(|_| "expected a number that is not negative")?)
}

fn texts(list: &Value) -> Outcome<Vec<Rc<str>>> {
    list.items()?.iter().map(Value::to_text).collect()
}
