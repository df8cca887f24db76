//! Functions of text. Those that count, count what a reader sees as one character, such as a flag.

use unicode_segmentation::UnicodeSegmentation;

use super::{Arguments, Function, MANY, function, pattern, texts};
use crate::language::limits::{self, Outcome};
use crate::language::value::Value;

pub const FUNCTIONS: &[Function] = &[
    function("chomp", 1..=1, |given| Ok(given.text(0)?.trim_end_matches(['\r', '\n']).into())),
    function("indent", 2..=2, indent),
    function("join", 2..=MANY, join),
    function("lower", 1..=1, |given| Ok(given.text(0)?.chars().map(lower).collect::<String>().into())),
    function("regex_replace", 3..=3, pattern::replace),
    function("replace", 3..=3, |given| replace(&given.text(0)?, &given.text(1)?, &given.text(2)?)),
    function("reverse", 1..=1, reverse),
    function("split", 2..=2, split),
    function("strlen", 1..=1, |given| Ok(Value::whole(given.text(0)?.graphemes(true).count() as i64))),
    function("strrev", 1..=1, reverse),
    function("substr", 3..=3, substring),
    function("title", 1..=1, title),
    function("trim", 2..=2, trim),
    function("trimprefix", 2..=2, |given| without(given, |text, prefix| text.strip_prefix(prefix))),
    function("trimspace", 1..=1, |given| Ok(given.text(0)?.trim().into())),
    function("trimsuffix", 2..=2, |given| without(given, |text, suffix| text.strip_suffix(suffix))),
    function("upper", 1..=1, |given| Ok(given.text(0)?.chars().map(upper).collect::<String>().into())),
];

/// Go changes case letter for letter, so `ß` does not become `SS`.
fn upper(letter: char) -> char {
    let mut capitals = letter.to_uppercase();
    if capitals.len() == 1 { capitals.next().unwrap_or(letter) } else { letter }
}

fn lower(letter: char) -> char {
    letter.to_lowercase().next().unwrap_or(letter)
}

fn title(given: &Arguments) -> Outcome<Value> {
    let (mut titled, mut starts_word) = (String::new(), true);
    for letter in given.text(0)?.chars() {
        titled.push(if starts_word { upper(letter) } else { letter });
        starts_word = letter.is_whitespace() || (letter.is_ascii() && !letter.is_alphanumeric() && letter != '_');
    }
    Ok(titled.into())
}

fn indent(given: &Arguments) -> Outcome<Value> {
    let spaces = given.count(0)?;
    limits::check_size(spaces)?;
    given.budget.spend(spaces)?;
    replace(&given.text(1)?, "\n", &format!("\n{}", " ".repeat(spaces)))
}

fn replace(text: &str, old: &str, new: &str) -> Outcome<Value> {
    limits::check_size(text.matches(old).count().saturating_mul(new.len()))?;
    Ok(text.replace(old, new).into())
}

fn join(given: &Arguments) -> Outcome<Value> {
    let (separator, parts) = (given.text(0)?, given.from(1, texts)?.concat());
    limits::check_size(parts.len().saturating_mul(separator.len()))?;
    Ok(parts.join(&separator).into())
}

fn split(given: &Arguments) -> Outcome<Value> {
    let (separator, text) = (given.text(0)?, given.text(1)?);
    Value::list(text.split(&*separator).filter(|part| !separator.is_empty() || !part.is_empty()).map(Value::from))
}

fn reverse(given: &Arguments) -> Outcome<Value> {
    let text = given.text(0)?;
    // Finding the boundaries from the end takes quadratic time on a run of flags.
    let characters: Vec<_> = text.graphemes(true).collect();
    Ok(characters.into_iter().rev().collect::<String>().into())
}

/// A negative offset counts from the end, and a negative length takes all the rest.
fn substring(given: &Arguments) -> Outcome<Value> {
    let (text, offset, length) = (given.text(0)?, given.whole(1)?, given.whole(2)?);
    // So, in Nomad, does no length at all after a negative offset.
    let length = if offset < 0 && length == 0 { -1 } else { length };
    let offset = if offset < 0 { offset + text.graphemes(true).count() as i64 } else { offset };
    let rest = text.graphemes(true).skip(usize::try_from(offset).unwrap_or(0));
    Ok(rest.take(usize::try_from(length).unwrap_or(usize::MAX)).collect::<String>().into())
}

fn trim(given: &Arguments) -> Outcome<Value> {
    let unwanted: std::collections::BTreeSet<char> = given.text(1)?.chars().collect();
    Ok(given.text(0)?.trim_matches(|letter| unwanted.contains(&letter)).into())
}

fn without(given: &Arguments, strip: for<'a> fn(&'a str, &str) -> Option<&'a str>) -> Outcome<Value> {
    let text = given.text(0)?;
    Ok(strip(&text, &given.text(1)?).unwrap_or(&text).into())
}
