//! Regular expressions in Go's dialect, at a price that grows with the time they may take.

use regex::{Regex, RegexBuilder};

use super::Arguments;
use crate::language::limits::{self, Budget, Outcome};
use crate::language::value::Value;

pub struct Pattern {
    pub regex: Regex,
    /// What searching one byte costs.
    pub weight: usize,
}

impl Pattern {
    /// The crate does not tell how large a pattern turned out, only whether it fits a limit. So we try two.
    pub fn new(pattern: &str, budget: &Budget) -> Outcome<Self> {
        for size in [16 << 10, 1 << 20] {
            budget.spend(size / 2 + pattern.len() * limits::STEP)?;
            match RegexBuilder::new(pattern).size_limit(size).nest_limit(limits::DEPTH as u32).build() {
                Ok(regex) => return Ok(Self { regex, weight: size >> 11 }),
                Err(regex::Error::Syntax(drawing)) => {
                    let reason = drawing.rsplit("error: ").next().unwrap_or_default();
                    return Err(format!("the pattern is not valid: {reason}").into());
                }
                Err(_) => {}
            }
        }
        Err("the pattern is too large".into())
    }
}

pub fn replace(given: &Arguments) -> Outcome<Value> {
    let (text, replacement) = (given.text(0)?, given.text(2)?);
    let Pattern { regex, weight } = Pattern::new(&from_go(&given.text(1)?), given.budget)?;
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

/// In Go, `\w` and its like are ASCII, `\Q` quotes, and `{` and `[` are themselves wherever they cannot be more.
fn from_go(mut pattern: &str) -> String {
    let (mut ours, mut is_in_class) = (String::new(), false);
    while let Some(first) = pattern.chars().next() {
        let after = pattern.get(first.len_utf8()..).unwrap_or_default();
        let verbatim = match first {
            '\\' => {
                pattern = escape(after, &mut ours);
                continue;
            }
            '[' if is_in_class => named_class(pattern),
            '[' => {
                is_in_class = true;
                ["[^]", "[]", "[^", "["].into_iter().find(|opening| pattern.starts_with(opening))
            }
            ']' => std::mem::take(&mut is_in_class).then_some("]"),
            '&' | '~' if is_in_class => None,
            '-' if is_in_class && ours.ends_with('-') && !ours.ends_with(r"\-") => None,
            '{' => repetition(pattern),
            _ => pattern.get(..first.len_utf8()),
        };
        match verbatim {
            Some(verbatim) => ours.push_str(verbatim),
            None => ours.extend(['\\', first]),
        }
        pattern = verbatim.and_then(|verbatim| pattern.strip_prefix(verbatim)).unwrap_or(after);
    }
    ours
}

/// Translates what follows a backslash, and returns what is left.
fn escape<'a>(pattern: &'a str, ours: &mut String) -> &'a str {
    let mut letters = pattern.chars();
    let first = letters.next();
    let mut rest = letters.as_str();
    match first {
        Some('d') => ours.push_str("[0-9]"),
        Some('D') => ours.push_str("[^0-9]"),
        Some('w') => ours.push_str("[0-9A-Za-z_]"),
        Some('W') => ours.push_str("[^0-9A-Za-z_]"),
        Some('s') => ours.push_str(r"[\t\n\f\r ]"),
        Some('S') => ours.push_str(r"[^\t\n\f\r ]"),
        Some(boundary @ ('b' | 'B')) => ours.push_str(&format!(r"(?-u:\{boundary})")),
        Some(angle @ ('<' | '>')) => ours.push(angle),
        Some('Q') => {
            let (literal, after) = rest.split_once(r"\E").unwrap_or((rest, ""));
            ours.push_str(&regex::escape(literal));
            rest = after;
        }
        Some(kind @ ('p' | 'P' | 'x')) if rest.starts_with('{') => {
            let (name, after) = rest.split_once('}').unwrap_or((rest, ""));
            ours.push_str(&format!(r"\{kind}{name}}}"));
            rest = after;
        }
        other => ours.extend(['\\'].into_iter().chain(other)),
    }
    rest
}

/// The `[:alpha:]` that `pattern` starts with.
fn named_class(pattern: &str) -> Option<&str> {
    let name = pattern.strip_prefix("[:")?.bytes().take_while(|it| it.is_ascii_lowercase() || *it == b'^').count();
    pattern.get(..name + 4).filter(|class| class.ends_with(":]"))
}

/// The `{2,5}` that `pattern` starts with.
fn repetition(pattern: &str) -> Option<&str> {
    let counts = pattern.bytes().skip(1).take_while(|it| it.is_ascii_digit() || *it == b',').count();
    pattern.get(..counts + 2).filter(|found| counts > 0 && found.ends_with('}') && !found.starts_with("{,"))
}
