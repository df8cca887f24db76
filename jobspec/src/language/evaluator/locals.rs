//! `locals`, which may refer to each other in any order.

use super::{Attempt, Evaluator, Failed};
use crate::Place;
use crate::language::quoted;
use crate::language::syntax::{Attribute, Body, Expression, Name};
use crate::language::value::Value;

pub enum Local<'a> {
    Unvisited(&'a Expression),
    /// Being evaluated, or waiting for the locals that it needs.
    Begun(&'a Expression),
    Done(Attempt<Value>),
}

impl<'a> Evaluator<'a> {
    /// A local that needs others is put off until they are done. Recursion would be shorter, but a long chain of them
    /// would overflow the stack.
    pub(super) fn set_locals(&mut self, file: &'a Body) {
        let mut pending = Vec::new();
        for block in file.blocks_of("locals") {
            for Attribute { name, value, place } in self.definitions(block) {
                if self.locals.insert(name.clone(), Local::Unvisited(value)).is_some() {
                    self.note(place.warning(format!("this replaces an earlier local {}", quoted(name))));
                }
                pending.push(name.clone());
            }
        }
        pending.reverse();
        while let Some(name) = pending.pop() {
            let Some(&(Local::Unvisited(expression) | Local::Begun(expression))) = self.locals.get(&name) else {
                continue;
            };
            self.locals.insert(name.clone(), Local::Begun(expression));
            let noted = self.remarks.len();
            let value = self.value(expression);
            if self.awaited.is_empty() {
                self.locals.insert(name, Local::Done(value));
            } else {
                self.remarks.truncate(noted);
                pending.push(name);
                pending.append(&mut self.awaited);
            }
        }
    }

    pub(super) fn local(&mut self, name: &Name, place: &Place) -> Attempt<Value> {
        match self.locals.get(name) {
            Some(Local::Done(value)) => value.clone(),
            Some(Local::Unvisited(_)) => {
                self.awaited.push(name.clone());
                Err(Failed)
            }
            Some(Local::Begun(_)) => Err(self.fail(place, format!("the local {} depends on itself", quoted(name)))),
            None => {
                let hint = self.suggest(name, self.locals.keys().map(|known| &**known));
                Err(self.fail(place, format!("the file defines no local {}{hint}", quoted(name))))
            }
        }
    }

    pub(super) fn known_locals(&self) -> Vec<(Name, Value)> {
        let known = self.locals.iter().filter_map(|(name, local)| match local {
            Local::Done(Ok(value)) => Some((name.clone(), value.clone())),
            _ => None,
        });
        known.collect()
    }
}
