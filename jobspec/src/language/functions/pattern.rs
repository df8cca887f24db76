//! Regular expressions in Go's dialect, at a price that grows with the time they may take.

use std::sync::Arc;

use drover_schemas::pattern::{Pattern, PatternError};

use super::Arguments;
use crate::language::limits::{self, Budget, Outcome};
use crate::language::value::Value;

/// Each use is priced as a compilation, so that whether a file fits its budget does not depend on what was read before.
pub fn compile(pattern: &str, budget: &Budget) -> Outcome<Arc<Pattern>> {
    budget.spend(pattern.len() * limits::STEP)?;
    let outcome = Pattern::of_go(pattern);
    let size = match &outcome {
        Ok(pattern) => pattern.size,
        Err(PatternError::TooLarge) => Pattern::LARGEST,
        Err(PatternError::Invalid(_)) => 0,
    };
    budget.spend(size.max(16 << 10) / 2)?;
    outcome.map_err(|error| error.to_string().into())
}

/// What searching one byte costs.
pub fn weight(pattern: &Pattern) -> usize {
    (pattern.size >> 11).max(8)
}

pub fn replace(given: &Arguments) -> Outcome<Value> {
    let (text, replacement) = (given.text(0)?, given.text(2)?);
    let pattern = compile(&given.text(1)?, given.budget)?;
    let (regex, weight) = (&pattern.regex, weight(&pattern));
    given.budget.spend(text.len() * weight)?;
    let references = replacement.matches('$').count();
    let (mut replaced, mut done) = (String::new(), 0);
    for groups in regex.captures_iter(&text) {
        let found = groups.get_match();
        // The search for each match may have read on to the end of the text.
        given.budget.spend(limits::STEP + replacement.len() + (text.len() - done) * weight / 128)?;
        limits::check_size(replaced.len() + references.saturating_mul(found.len()))?;
        replaced.push_str(text.get(done..found.start()).unwrap_or_default());
        groups.expand(&replacement, &mut replaced);
        done = found.end();
    }
    Ok((replaced + text.get(done..).unwrap_or_default()).into())
}
