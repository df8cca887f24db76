//! What is wrong with an object, and where in it.

use std::fmt;

/// One step from a value to one of its parts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Field(String),
    Item(usize),
}

/// The way from an object's root to one of its values, printed as `spec.groups[0].count`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FieldPath(pub(crate) Vec<Step>);

impl FieldPath {
    /// The path of plain fields that `dotted` spells.
    pub fn of(dotted: &str) -> Self {
        Self(dotted.split('.').map(|name| Step::Field(name.to_owned())).collect())
    }

    pub fn field(&self, name: &str) -> Self {
        self.then(Step::Field(name.to_owned()))
    }

    pub fn item(&self, index: usize) -> Self {
        self.then(Step::Item(index))
    }

    pub fn steps(&self) -> &[Step] {
        &self.0
    }

    pub fn problem(&self, cause: impl Into<String>) -> Problem {
        Problem { path: self.clone(), cause: cause.into() }
    }

    /// Runs `visit` one step further down. Unlike a copy of the path for each value, that costs nothing by its length.
    pub(crate) fn within<T>(&mut self, step: Step, visit: impl FnOnce(&mut Self) -> T) -> T {
        self.0.push(step);
        let outcome = visit(self);
        self.0.pop();
        outcome
    }

    fn then(&self, step: Step) -> Self {
        Self(self.0.iter().cloned().chain([step]).collect())
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plain = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
        for (position, step) in self.0.iter().enumerate() {
            match step {
                Step::Item(index) => write!(out, "[{index}]")?,
                Step::Field(name) if !plain(name) => write!(out, "[{name:?}]")?,
                Step::Field(name) if position == 0 => write!(out, "{name}")?,
                Step::Field(name) => write!(out, ".{name}")?,
            }
        }
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub path: FieldPath,
    pub cause: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.path.0.is_empty() { out.write_str(&self.cause) } else { write!(out, "{}: {}", self.path, self.cause) }
    }
}

/// The candidate that `typed` is most likely a misspelling of, if any is close.
pub fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed: String = typed.chars().take(64).flat_map(char::to_lowercase).collect();
    let distance = |candidate: &str| {
        let candidate = candidate.to_lowercase();
        let edits = strsim::damerau_levenshtein(&typed, &candidate);
        let abbreviated = typed.len().min(candidate.len()) >= 3
            && (candidate.starts_with(&typed) || candidate.ends_with(&typed) || typed.starts_with(&candidate));
        (abbreviated || edits <= (typed.len() / 3).max(1)).then_some(edits)
    };
    candidates.into_iter().filter_map(|candidate| Some((distance(candidate)?, candidate))).min().map(|(_, name)| name)
}

/// Points at the likely meaning of a name that is not among `valid`, or else lists them all.
pub(crate) fn suggestion(typed: &str, valid: &[&str]) -> String {
    match nearest(typed, valid.iter().copied()) {
        Some(name) => format!("did you mean {name:?}?"),
        None => format!("expected one of: {}", valid.join(", ")),
    }
}
