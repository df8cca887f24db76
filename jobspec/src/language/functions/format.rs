//! `format()` and `formatlist()`, with Go's verbs.

use num_traits::Signed;
use unicode_segmentation::UnicodeSegmentation;

use super::encoding::{json_string, to_json};
use super::{Arguments, Function, MANY, function};
use crate::language::limits::{self, Budget, Outcome};
use crate::language::number::{self, Number};
use crate::language::value::{Sequence, Value};

pub const FUNCTIONS: &[Function] = &[
    function("format", 1..=MANY, |given| format(&given.text(0)?, &given.from(1, Ok)?, given.budget)),
    function("formatlist", 1..=MANY, format_each),
];

fn format_each(given: &Arguments) -> Outcome<Value> {
    let (template, values) = (given.text(0)?, given.from(1, Ok)?);
    let mut lengths = values.iter().filter_map(|value| Some(value.items().ok()?.len()));
    let rows = lengths.next().unwrap_or(1);
    if lengths.any(|length| length != rows) {
        return Err("the lists differ in length".into());
    }
    let row = |at: usize| {
        let row: Vec<_> =
            values.iter().map(|&it| it.items().ok().and_then(|items| items.get(at)).unwrap_or(it)).collect();
        format(&template, &row, given.budget)
    };
    Value::sequence(Sequence::List, (0..rows).map(row))
}

fn format(mut template: &str, values: &[&Value], budget: &Budget) -> Outcome<Value> {
    budget.spend(template.len() + values.len() * limits::STEP)?;
    let (mut text, mut next, mut used) = (String::new(), 1, 0);
    while let Some((before, after)) = template.split_once('%') {
        text.push_str(before);
        if let Some(after) = after.strip_prefix('%') {
            text.push('%');
            template = after;
            continue;
        }
        template = after;
        let verb = Verb::read(&mut template)?;
        let position = verb.position.unwrap_or(next);
        let value = position.checked_sub(1).and_then(|at| values.get(at));
        let value = value.ok_or_else(|| format!("there is no value {position} for `%{}`", verb.letter))?;
        limits::check_size(text.len().saturating_add(verb.width))?;
        budget.spend(value.size() + verb.width + verb.precision.unwrap_or(0).min(number::DIGITS) * limits::STEP)?;
        text.push_str(&verb.apply(value).map_err(|problem| problem.within(format_args!("`%{}`", verb.letter)))?);
        (next, used) = (position + 1, used.max(position));
    }
    if used < values.len() {
        return Err(format!("the format uses {used} of the {} values", values.len()).into());
    }
    Ok((text + template).into())
}

struct Verb<'a> {
    flags: &'a str,
    width: usize,
    precision: Option<usize>,
    /// From 1.
    position: Option<usize>,
    letter: char,
}

impl<'a> Verb<'a> {
    /// Takes what follows a `%` off the start of `rest`.
    fn read(rest: &mut &'a str) -> Outcome<Self> {
        let flags = take_while(rest, |letter| "0#-+ ".contains(letter));
        let width = take_count(rest);
        let precision = take(rest, '.').then(|| take_count(rest));
        let position = take(rest, '[').then(|| take_count(rest));
        let is_closed = position.is_none() || take(rest, ']');
        let letter = rest.chars().next().filter(|letter| is_closed && letter.is_ascii_alphabetic());
        let letter = letter.ok_or("expected a verb such as `%s` after `%`; write `%%` for the sign itself")?;
        take(rest, letter);
        Ok(Self { flags, width, precision, position, letter })
    }

    fn has(&self, flag: char) -> bool {
        self.flags.contains(flag)
    }

    fn apply(&self, value: &Value) -> Outcome<String> {
        let text = match (self.letter, value) {
            ('v', Value::Text(text)) if !self.has('#') => text.to_string(),
            ('v', Value::Number(number)) if !self.has('#') => {
                format!("{}{}", if number.exact().is_negative() { "-" } else { "" }, general(number, None))
            }
            ('v', _) => to_json(value),
            ('t', _) => return Ok(value.to_bool()?.to_string()),
            ('s' | 'q', _) => {
                let length = self.precision.filter(|length| *length > 0).unwrap_or(usize::MAX);
                let text: String = value.to_text()?.graphemes(true).take(length).collect();
                if self.letter == 'q' { json_string(&text) } else { text }
            }
            ('b' | 'd' | 'o' | 'x' | 'X' | 'e' | 'E' | 'f' | 'g' | 'G', _) => return self.number(&value.to_number()?),
            _ => return Err("there is no such verb".into()),
        };
        let padding =
            if self.has('0') { "0" } else { " " }.repeat(self.width.saturating_sub(text.graphemes(true).count()));
        Ok(if self.has('-') { text + &padding } else { padding + &text })
    }

    fn number(&self, number: &Number) -> Outcome<String> {
        if self.precision.is_some_and(|digits| digits > number::DIGITS) {
            return Err(format!("the precision is over {}", number::DIGITS).into());
        }
        let whole = |base, prefix| -> Outcome<_> {
            let digits = number.to_whole()?.magnitude().to_str_radix(base);
            Ok((if self.has('#') { prefix } else { "" }, format!("{digits:0>0$}", self.precision.unwrap_or(0))))
        };
        let (prefix, digits) = match self.letter.to_ascii_lowercase() {
            'b' => whole(2, "0b")?,
            'o' => whole(8, "0")?,
            'd' => whole(10, "")?,
            'x' => whole(16, "0x")?,
            'f' => ("", number.fixed(self.precision.unwrap_or(6))),
            'e' => ("", with_exponent(scientific(number, Some(self.precision.unwrap_or(6))))),
            _ => ("", general(number, self.precision)),
        };
        let signs = [("-", number.exact().is_negative()), ("+", self.has('+')), (" ", self.has(' '))];
        let sign = signs.into_iter().find(|(_, applies)| *applies).map_or("", |(sign, _)| sign);
        let missing = self.width.saturating_sub(sign.len() + prefix.len() + digits.len());
        let has_its_zeros = self.precision.is_some() && "bodxX".contains(self.letter);
        let text = if self.has('-') {
            [sign, prefix, &digits, &" ".repeat(missing)].concat()
        } else if self.has('0') && !has_its_zeros {
            [sign, prefix, &"0".repeat(missing), &digits].concat()
        } else {
            [&" ".repeat(missing), sign, prefix, &digits].concat()
        };
        Ok(if self.letter.is_ascii_uppercase() { text.to_ascii_uppercase() } else { text })
    }
}

/// The magnitude's mantissa, with as few digits as will do unless `places` says, and its exponent.
fn scientific(number: &Number, places: Option<usize>) -> (String, i32) {
    let magnitude = number.to_f64().abs();
    let text = places.map_or_else(|| format!("{magnitude:e}"), |places| format!("{magnitude:.places$e}"));
    let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    (mantissa.into(), exponent.parse().unwrap_or(0))
}

fn with_exponent((mantissa, exponent): (String, i32)) -> String {
    format!("{mantissa}e{exponent:+03}")
}

/// `%g`, which has an exponent only if the number is very large or small. For Go, a million is very large.
fn general(number: &Number, digits: Option<usize>) -> String {
    let digits = digits.map(|digits| digits.max(1));
    let (mut mantissa, exponent) = scientific(number, digits.map(|digits| digits - 1));
    if mantissa.contains('.') {
        mantissa.truncate(mantissa.trim_end_matches('0').trim_end_matches('.').len());
    }
    match Number::parse(&format!("{mantissa}e{exponent}")) {
        Ok(rounded) if (-4..digits.unwrap_or(6) as i32).contains(&exponent) => rounded.to_string(),
        _ => with_exponent((mantissa, exponent)),
    }
}

fn take(rest: &mut &str, letter: char) -> bool {
    rest.strip_prefix(letter).map(|after| *rest = after).is_some()
}

pub fn take_while<'a>(rest: &mut &'a str, wanted: impl Fn(char) -> bool) -> &'a str {
    let (taken, after) = rest.split_at(rest.find(|letter| !wanted(letter)).unwrap_or(rest.len()));
    *rest = after;
    taken
}

fn take_count(rest: &mut &str) -> usize {
    let digits = take_while(rest, |letter| letter.is_ascii_digit()).bytes();
    digits.fold(0, |count: usize, digit| count.saturating_mul(10).saturating_add(usize::from(digit - b'0')))
}
