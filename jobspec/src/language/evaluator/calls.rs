//! Function calls, and the three functions that take expressions instead of values.

use super::{Attempt, Evaluator, all};
use crate::Place;
use crate::language::functions::{self, Arguments};
use crate::language::limits;
use crate::language::syntax::{Call, Expression};
use crate::language::value::Value;

impl Evaluator<'_> {
    pub(super) fn call(&mut self, call: &Call, place: &Place) -> Attempt<Value> {
        if self.only_constants {
            return Err(self.fail(place, "a variable's value cannot call a function; a local can"));
        }
        match (&*call.name, call.arguments.as_slice()) {
            ("try" | "can" | "convert", _) if call.expands => Err(self.fail(place, "this function cannot take `...`")),
            ("try", [earlier @ .., last]) => self.first_that_works(earlier, last),
            ("can", [only]) => Ok(Value::Bool(self.quietly(|this| this.value(only)).is_some())),
            ("convert", [value, to]) => self.convert(value, to),
            ("try", _) => Err(self.fail(place, "try() takes at least 1 argument")),
            ("can", _) => Err(self.fail(place, "can() takes 1 argument")),
            ("convert", _) => Err(self.fail(place, "convert() takes a value and a type")),
            _ => self.plain_call(call, place),
        }
    }

    fn first_that_works(&mut self, earlier: &[Expression], last: &Expression) -> Attempt<Value> {
        let found = earlier.iter().find_map(|candidate| self.quietly(|this| this.value(candidate)));
        found.map_or_else(|| self.value(last), Ok)
    }

    fn convert(&mut self, value: &Expression, to: &Expression) -> Attempt<Value> {
        let to = self.type_of(to)?;
        let converted = self.value_as(value, |value| to.convert(value))?;
        self.spend(&value.place, converted.size()).map(|()| converted)
    }

    fn plain_call(&mut self, Call { name, arguments, expands }: &Call, place: &Place) -> Attempt<Value> {
        let function = functions::named(name).ok_or_else(|| {
            let hint = self.suggest(name, functions::names());
            self.fail(place, format!("Nomad has no function {name}(){hint}"))
        });
        let mut values = all(arguments.iter().map(|argument| self.value(argument)))?;
        if *expands && let Some(last) = values.pop() {
            let items = self.at(place, last.items().map_err(|problem| problem.within("before `...`")))?;
            self.spend(place, items.len() * limits::STEP)?;
            values.extend_from_slice(items);
        }
        if &**name == "uuidv4" {
            self.note(place.warning("uuidv4() differs each time, so each apply changes the job"));
        }
        let result = function?.call(&Arguments {
            values: &values,
            folder: self.folder,
            fallback: self.fallback,
            budget: &self.budget,
        });
        self.at(place, result)
    }
}
