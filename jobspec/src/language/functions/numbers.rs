//! Functions of numbers.

use num_bigint::BigInt;
use num_rational::BigRational;
use num_traits::{One, Signed, Zero};

use super::{Arguments, Function, MANY, function};
use crate::language::limits::Outcome;
use crate::language::number::{self, Number};
use crate::language::value::{Sequence, Value};

/// Nomad's own limit.
const LONGEST_RANGE: usize = 1024;

pub const FUNCTIONS: &[Function] = &[
    function("abs", 1..=1, |given| exact(given.number(0)?.exact().abs())),
    function("ceil", 1..=1, |given| exact(given.number(0)?.exact().ceil())),
    function("floor", 1..=1, |given| exact(given.number(0)?.exact().floor())),
    function("log", 2..=2, |given| inexact(given, |number, base| number.ln() / base.ln())),
    function("max", 1..=MANY, |given| extreme(given, Ord::max)),
    function("min", 1..=MANY, |given| extreme(given, Ord::min)),
    function("parseint", 2..=2, parse_whole),
    function("pow", 2..=2, |given| inexact(given, f64::powf)),
    function("range", 1..=3, range),
    function("signum", 1..=1, |given| Ok(Value::whole(given.whole(0)?.signum()))),
];

fn exact(number: BigRational) -> Outcome<Value> {
    Number::new(number).map(Value::Number)
}

fn inexact(given: &Arguments, calculate: fn(f64, f64) -> f64) -> Outcome<Value> {
    Number::from_f64(calculate(given.number(0)?.to_f64(), given.number(1)?.to_f64())).map(Value::Number)
}

fn extreme(given: &Arguments, pick: fn(Number, Number) -> Number) -> Outcome<Value> {
    Ok(Value::Number(given.from(1, Value::to_number)?.into_iter().fold(given.number(0)?, pick)))
}

fn parse_whole(given: &Arguments) -> Outcome<Value> {
    let Value::Text(text) = given.value(0) else { return Err(given.value(0).is_not("text")) };
    let base = u32::try_from(given.whole(1)?).ok().filter(|base| (2..=62).contains(base));
    let base = base.ok_or("the base must be from 2 to 62")?;
    let digits = text.strip_prefix(['+', '-']).unwrap_or(text);
    if digits.is_empty() || digits.len() > number::DIGITS {
        return Err("the text has no digits, or too many".into());
    }
    let mut whole = BigInt::zero();
    for letter in digits.chars() {
        // Past base 36, capitals are the digits after `z`.
        let shift = if base > 36 && letter.is_ascii_uppercase() { 26 } else { 0 };
        let digit = letter.to_digit(36).map(|digit| digit + shift).filter(|digit| *digit < base);
        whole = whole * base + digit.ok_or_else(|| format!("the text is not a whole number in base {base}"))?;
    }
    exact(if text.starts_with('-') { -whole } else { whole }.into())
}

fn range(given: &Arguments) -> Outcome<Value> {
    let numbers = given.from(0, |value| Ok(value.to_number()?.exact().clone()))?;
    let (start, end, step) = match numbers.as_slice() {
        [start, end, step] => (start.clone(), end, Some(step.clone())),
        [start, end] => (start.clone(), end, None),
        [.., end] => (BigRational::zero(), end, None),
        [] => return Value::list([]),
    };
    let step = step.unwrap_or_else(|| if *end < start { -BigRational::one() } else { BigRational::one() });
    if step.is_zero() || ((end - &start) / &step).is_negative() {
        return Err("the step does not lead from the start to the end".into());
    }
    if (end - &start) / &step > BigInt::from(LONGEST_RANGE).into() {
        return Err(format!("a range holds at most {LONGEST_RANGE} numbers").into());
    }
    let numbers = std::iter::successors(Some(start), |previous| Some(previous + &step));
    let numbers = numbers.take_while(|number| if step.is_negative() { number > end } else { number < end });
    Value::sequence(Sequence::List, numbers.map(exact))
}
