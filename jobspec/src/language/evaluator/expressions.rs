//! Collections, conditionals, loops and templates.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::{Attempt, Evaluator, all, operators};
use crate::Place;
use crate::language::limits::{self, Outcome};
use crate::language::quoted;
use crate::language::syntax::{Comprehension, Expression, Form, Loop, Operator, Part};
use crate::language::types::Type;
use crate::language::value::{Mapping, Value};

impl Evaluator<'_> {
    pub(super) fn value(&mut self, expression: &Expression) -> Attempt<Value> {
        let place = &expression.place;
        self.spend(place, limits::STEP)?;
        match &expression.form {
            Form::Literal(value) => Ok(value.clone()),
            Form::Template(parts) => self.template(parts, place),
            Form::Tuple(items) => self.tuple(items, place),
            Form::Object(entries) => self.object(entries, place),
            Form::Reference(reference) => self.reference(reference, place),
            Form::Access(base, steps) => self.value(base).and_then(|base| self.follow(base, steps, place)),
            Form::Call(call) => self.call(call, place),
            Form::Negative(operand) => self.value_as(operand, operators::negative),
            Form::Not(operand) => self.value_as(operand, Value::to_bool).map(|truth| Value::Bool(!truth)),
            Form::Operations(first, others) => self.operations(first, others),
            Form::Conditional(parts) => self.conditional(parts),
            Form::For(comprehension) => self.comprehension(comprehension, place),
        }
    }

    pub(super) fn value_as<T>(&mut self, from: &Expression, convert: impl FnOnce(&Value) -> Outcome<T>) -> Attempt<T> {
        let value = self.value(from)?;
        self.spend(&from.place, value.size())?;
        self.at(&from.place, convert(&value))
    }

    fn tuple(&mut self, items: &[Expression], place: &Place) -> Attempt<Value> {
        let items = all(items.iter().map(|item| self.value(item)))?;
        self.at(place, Value::tuple(items))
    }

    fn object(&mut self, entries: &[(Expression, Expression)], place: &Place) -> Attempt<Value> {
        let entries = all(entries.iter().map(|(key, value)| {
            let (key, value) = (self.value_as(key, Value::to_text), self.value(value));
            Ok((key?, value?))
        }))?;
        self.at(place, Value::object(entries))
    }

    /// As in Nomad, `&&` and `||` evaluate both sides.
    fn operations(&mut self, first: &Expression, others: &[(Operator, Expression)]) -> Attempt<Value> {
        let mut result = self.value(first);
        for (operator, operand) in others {
            let right = self.value(operand);
            result = result.and_then(|left| self.operate(*operator, (&left, &first.place), (&right?, &operand.place)));
        }
        result
    }

    fn conditional(&mut self, [condition, then, otherwise]: &[Expression; 3]) -> Attempt<Value> {
        let (chosen, other) =
            if self.value_as(condition, Value::to_bool)? { (then, otherwise) } else { (otherwise, then) };
        let chosen = self.value(chosen)?;
        // The other result has a say in the type and in nothing else: `true ? 1 : "a"` is text.
        let noted = self.remarks.len();
        let other = self.value(other).unwrap_or(Value::Null);
        self.remarks.truncate(noted);
        if other.is_null() {
            return Ok(chosen);
        }
        self.spend(&condition.place, chosen.size() + other.size())?;
        let converted = Type::shared_by([&chosen, &other]).and_then(|shared| shared.convert(&chosen));
        self.at(&condition.place, converted.map_err(|problem| problem.within("the two results do not match")))
    }

    /// Stops at the first round that fails, as the later ones would only repeat its errors.
    fn each(&mut self, over: &Loop, mut round: impl FnMut(&mut Self) -> Attempt<()>) -> Attempt<()> {
        for (key, value) in self.pairs(&over.collection)? {
            let mut with_value = |this: &mut Self| this.with_bound(&over.value, value.clone(), &mut round);
            match &over.key {
                Some(name) => self.with_bound(name, key, with_value)?,
                None => with_value(self)?,
            }
        }
        Ok(())
    }

    pub(super) fn pairs(&mut self, collection: &Expression) -> Attempt<Vec<(Value, Value)>> {
        let pairs = self.value(collection)?.pairs();
        let pairs = self.at(&collection.place, pairs)?;
        self.spend(&collection.place, pairs.len() * limits::STEP)?;
        Ok(pairs)
    }

    fn comprehension(&mut self, wanted: &Comprehension, place: &Place) -> Attempt<Value> {
        let (mut items, mut groups) = (Vec::new(), BTreeMap::<Rc<str>, Vec<Value>>::new());
        self.each(&wanted.over, |this| {
            if let Some(condition) = &wanted.condition
                && !this.value_as(condition, Value::to_bool)?
            {
                return Ok(());
            }
            let group = match &wanted.key {
                None => &mut items,
                Some(key) => {
                    let name = this.value_as(key, Value::to_text)?;
                    if !wanted.groups && groups.contains_key(&name) {
                        let message =
                            format!("the key {} comes twice; `...` after the value groups them", quoted(&name));
                        return Err(this.fail(&key.place, message));
                    }
                    groups.entry(name).or_default()
                }
            };
            group.push(this.value(&wanted.value)?);
            Ok(())
        })?;
        let entry = |(key, mut group): (_, Vec<Value>)| {
            Ok((key, if wanted.groups { Value::tuple(group)? } else { group.pop().unwrap_or(Value::Null) }))
        };
        match wanted.key {
            Some(_) => self.at(place, Value::mapping(Mapping::Object, groups.into_iter().map(entry))),
            None => self.at(place, Value::tuple(items)),
        }
    }

    fn template(&mut self, parts: &[Part], place: &Place) -> Attempt<Value> {
        // On its own, `"${x}"` is `x`, whatever its type.
        if let [Part::Interpolation(only)] = parts {
            return self.value(only);
        }
        let mut text = String::new();
        self.render(parts, &mut text, place)?;
        Ok(text.into())
    }

    fn render(&mut self, parts: &[Part], out: &mut String, place: &Place) -> Attempt<()> {
        let mut result = Ok(());
        for part in parts {
            self.spend(place, limits::STEP)?;
            let rendered = match part {
                Part::Text(text) => self.spend(place, text.len()).map(|()| out.push_str(text)),
                Part::Interpolation(inner) => self.value_as(inner, Value::to_text).map(|text| out.push_str(&text)),
                Part::If(condition, then, otherwise) => self
                    .value_as(condition, Value::to_bool)
                    .and_then(|holds| self.render(if holds { then } else { otherwise }, out, place)),
                Part::For(over, body) => self.each(over, |this| this.render(body, out, place)),
            };
            self.at(place, limits::check_size(out.len()))?;
            result = result.and(rendered);
        }
        result
    }
}
