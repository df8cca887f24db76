//! Names, and the steps that lead from a value to a part of it.

use super::{Attempt, Evaluator, Failed};
use crate::Place;
use crate::language::limits;
use crate::language::quoted;
use crate::language::syntax::{Name, Reference, Step};
use crate::language::value::{Sequence, Value};

impl Evaluator<'_> {
    pub(super) fn reference(&mut self, reference: &Reference, place: &Place) -> Attempt<Value> {
        let Reference { root, steps, kept } = reference;
        if let Some((_, value)) = self.bound.iter().rfind(|(name, _)| name == root) {
            return self.follow(value.clone(), steps, place);
        }
        if self.only_constants {
            return Err(self.fail(place, format!("a variable's value cannot refer to `{root}`; text goes in quotes")));
        }
        if matches!(&**root, "var" | "local") {
            return self.definition(&**root == "var", steps, place);
        }
        if kept.repeats_brace {
            let text = quoted(&kept.text);
            self.note(place.warning(format!("as in Nomad, this becomes {text}, with a `}}` too many; write `$${{`")));
        }
        match steps.get(kept.steps..) {
            Some([]) | None => Ok(Value::Text(kept.text.clone())),
            Some(_) => Err(self.fail(place, format!("only a node knows `{root}`, so its keys cannot be computed"))),
        }
    }

    fn definition(&mut self, is_variable: bool, steps: &[Step], place: &Place) -> Attempt<Value> {
        let (name, rest) = match steps {
            [Step::Attribute(name), rest @ ..] => (name.clone(), rest),
            [Step::Index(key), rest @ ..] => (self.value_as(key, Value::to_text)?, rest),
            _ => {
                self.spend(place, (self.variables.len() + self.locals.len()) * limits::STEP)?;
                let all = if is_variable { self.all_variables()? } else { self.known_locals() };
                let all = self.at(place, Value::object(all))?;
                return self.follow(all, steps, place);
            }
        };
        let value = if is_variable { self.variable(&name, place) } else { self.local(&name, place) }?;
        self.follow(value, rest, place)
    }

    fn variable(&mut self, name: &Name, place: &Place) -> Attempt<Value> {
        if let Some(value) = self.variables.get(name) {
            return value.clone();
        }
        let hint = self.suggest(name, self.variables.keys().map(|known| &**known));
        Err(self.fail(place, format!("the file declares no variable {}{hint}", quoted(name))))
    }

    fn all_variables(&self) -> Result<Vec<(Name, Value)>, Failed> {
        self.variables.iter().map(|(name, value)| Ok((name.clone(), value.clone()?))).collect()
    }

    pub(super) fn follow(&mut self, mut value: Value, steps: &[Step], place: &Place) -> Attempt<Value> {
        for step in steps {
            self.spend(place, limits::STEP)?;
            value = match step {
                Step::Attribute(name) => self.at(place, value.attribute(name))?,
                Step::Index(key) => self.value_as(key, |key| value.index(key))?,
                Step::Splat(each) => self.splat(&value, each, place)?,
            };
        }
        Ok(value)
    }

    fn splat(&mut self, value: &Value, steps: &[Step], place: &Place) -> Attempt<Value> {
        let (kind, items) = match value {
            Value::Null => (Sequence::Tuple, &[][..]),
            Value::Sequence(Sequence::Tuple, items) => (Sequence::Tuple, items.content.as_slice()),
            Value::Sequence(_, items) => (Sequence::List, items.content.as_slice()),
            single => (Sequence::Tuple, std::slice::from_ref(single)),
        };
        self.spend(place, items.len() * limits::STEP)?;
        let results = items.iter().map(|item| self.follow(item.clone(), steps, place)).collect::<Attempt<Vec<_>>>()?;
        self.at(place, Value::sequence(kind, results.into_iter().map(Ok)))
    }
}
