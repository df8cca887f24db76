//! Functions of times, which are text in the form of RFC 3339.

use jiff::SignedDuration;
use jiff::civil::DateTime;
use num_bigint::BigInt;
use num_traits::ToPrimitive;

use super::format::take_while;
use super::{Arguments, Function, function};
use crate::language::limits::{self, Outcome};
use crate::language::number::Number;
use crate::language::quoted;
use crate::language::value::Value;

pub const FUNCTIONS: &[Function] = &[function("formatdate", 2..=2, format_date), function("timeadd", 2..=2, add)];

struct Time {
    clock: DateTime,
    /// `Z`, or as in `-08:00`.
    offset: String,
}

impl Time {
    fn parse(text: &str) -> Option<Self> {
        let (clock, mut rest) = text.split_at_checked(19)?;
        let fraction = take_while(&mut rest, |letter| letter == '.' || letter.is_ascii_digit());
        let has_offset = rest == "Z" || rest.strip_prefix(['+', '-']).is_some_and(|it| fits(it, "00:00"));
        if !fits(clock, "0000-00-00T00:00:00") || !has_offset {
            return None;
        }
        let clock = format!("{clock}{}", fraction.get(..10).unwrap_or(fraction)).parse().ok()?;
        Some(Self { clock, offset: if rest.ends_with("00:00") { "Z" } else { rest }.into() })
    }

    fn from_value(value: &Value) -> Outcome<Self> {
        Ok(Self::parse(&value.to_text()?).ok_or("expected a time such as 2026-01-31T12:00:00Z")?)
    }

    fn text(&self) -> String {
        format!("{}{}", self.clock.strftime("%Y-%m-%dT%H:%M:%S"), self.offset)
    }

    fn field(&self, letters: &str) -> Outcome<String> {
        let numeric_offset = if self.offset == "Z" { "+00:00" } else { &self.offset };
        let directive = match letters {
            "YYYY" => "%Y",
            "YY" => return Ok(format!("{:02}", self.clock.year() % 100)),
            "MMMM" => "%B",
            "MMM" => "%b",
            "MM" => "%m",
            "M" => "%-m",
            "DD" => "%d",
            "D" => "%-d",
            "EEEE" => "%A",
            "EEE" => "%a",
            "hh" => "%H",
            "h" => "%-H",
            "HH" => "%I",
            "H" => "%-I",
            "AA" => "%p",
            "aa" => "%P",
            "mm" => "%M",
            "m" => "%-M",
            "ss" => "%S",
            "s" => "%-S",
            "ZZZZZ" => return Ok(numeric_offset.into()),
            "ZZZ" if self.offset == "Z" => return Ok("UTC".into()),
            "ZZZZ" | "ZZZ" => return Ok(numeric_offset.replace(':', "")),
            "Z" => return Ok(self.offset.clone()),
            _ => return Err(format!("{} is no part of a date; put plain letters between `'`", quoted(letters)).into()),
        };
        Ok(self.clock.strftime(directive).to_string())
    }
}

/// Whether `text` is `form` with any digit for each `0`.
fn fits(text: &str, form: &str) -> bool {
    text.len() == form.len()
        && text.bytes().zip(form.bytes()).all(|(is, wanted)| is == wanted || (wanted == b'0' && is.is_ascii_digit()))
}

/// A date or a time in YAML, as the text that `yamldecode()` makes of it.
pub fn from_yaml(text: &str) -> Option<String> {
    let (date, rest) = text.split_at_checked(10)?;
    let clock = match rest.split_at_checked(1) {
        None => "00:00:00Z".into(),
        Some((" ", clock)) => format!("{clock}Z"),
        Some(("T" | "t", clock)) => clock.into(),
        Some(_) => return None,
    };
    Some(Time::parse(&format!("{date}T{clock}"))?.text())
}

fn format_date(given: &Arguments) -> Outcome<Value> {
    let (format, time) = (given.text(0)?, given.get(1, Time::from_value)?);
    given.budget.spend(format.len() * limits::PARSING)?;
    let (mut rest, mut text, mut is_quoted) = (&*format, String::new(), false);
    while let Some(first) = rest.chars().next() {
        let run = take_while(&mut rest, |letter| letter == first);
        if first == '\'' {
            // Two quotes stand for one, both within quotes and outside.
            text.push_str(&"'".repeat(run.len() / 2));
            is_quoted ^= run.len() % 2 == 1;
        } else if first.is_ascii_alphabetic() && !is_quoted {
            text.push_str(&time.field(run)?);
        } else {
            text.push_str(run);
        }
    }
    if is_quoted { Err("a `'` in the format is not closed".into()) } else { Ok(text.into()) }
}

fn add(given: &Arguments) -> Outcome<Value> {
    let (time, duration) = (given.get(0, Time::from_value)?, given.text(1)?);
    given.budget.spend(duration.len() * limits::STEP)?;
    let duration = nanoseconds(&duration).ok_or("expected a duration such as 1h30m")?;
    let clock = time.clock.checked_add(SignedDuration::from_nanos(duration)).map_err(|_| "the year is out of range")?;
    Ok(Time { clock, ..time }.text().into())
}

fn nanoseconds(duration: &str) -> Option<i64> {
    let is_numeric = |letter: char| letter == '.' || letter.is_ascii_digit();
    let (mut rest, mut total) = (duration.strip_prefix(['+', '-']).unwrap_or(duration), 0i64);
    if rest == "0" {
        return Some(0);
    }
    loop {
        let count = Number::parse(take_while(&mut rest, is_numeric)).ok()?;
        let unit: i64 = match take_while(&mut rest, |letter| !is_numeric(letter)) {
            "ns" => 1,
            "us" | "µs" | "μs" => 1000,
            "ms" => 1_000_000,
            "s" => 1_000_000_000,
            "m" => 60_000_000_000,
            "h" => 3_600_000_000_000,
            _ => return None,
        };
        total = total.checked_add((count.exact() * BigInt::from(unit)).to_integer().to_i64()?)?;
        if rest.is_empty() {
            return Some(if duration.starts_with('-') { -total } else { total });
        }
    }
}
