//! HCL's numbers, as exact fractions.
//!
//! Nomad computes with 512 bits, so `0.1 + 0.2` is `0.3` there and `floor(0.29 * 100)` is 29. An `f64` would miss both.

use std::fmt;
use std::rc::Rc;

use num_bigint::BigInt;
use num_rational::BigRational;
use num_traits::{One, Signed, ToPrimitive, Zero};

use super::limits::Outcome;

/// Holds every `f64`, and keeps one operation short.
const BITS: u64 = 1200;
pub const DIGITS: usize = 400;
const TOO_LONG: &str = "the number has too many digits";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Number(Rc<BigRational>);

impl Number {
    pub fn new(exact: BigRational) -> Outcome<Self> {
        if exact.numer().bits().max(exact.denom().bits()) > BITS {
            return Err(TOO_LONG.into());
        }
        Ok(Self(Rc::new(exact)))
    }

    pub fn whole(whole: impl Into<BigInt>) -> Self {
        Self(Rc::new(BigRational::from_integer(whole.into())))
    }

    pub fn from_f64(float: f64) -> Outcome<Self> {
        if !float.is_finite() {
            return Err("the result is not a finite number".into());
        }
        Self::parse(&format!("{float:e}"))
    }

    /// Reads decimal digits, with or without a sign, a point and an exponent.
    pub fn parse(text: &str) -> Outcome<Self> {
        const MALFORMED: &str = "expected a number, found text that is not one";
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let unsigned = whole.strip_prefix(['+', '-']).unwrap_or(whole);
        if !unsigned.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit()) {
            return Err(MALFORMED.into());
        }
        let exponent: i32 = exponent.parse().map_err(|_| MALFORMED)?;
        if mantissa.len() > DIGITS || exponent.unsigned_abs() as usize > DIGITS {
            return Err(TOO_LONG.into());
        }
        let digits: BigInt = format!("{whole}{fraction}").parse().map_err(|_| MALFORMED)?;
        let exponent = exponent - fraction.len() as i32;
        if exponent >= 0 || digits.is_zero() {
            return Self::new((digits * BigInt::from(10).pow(exponent.unsigned_abs())).into());
        }
        // Only twos and fives can cancel, and a search for any common divisor would be slow for `1e-300`.
        let (mut numerator, mut denominator) = (digits, BigInt::from(10).pow(exponent.unsigned_abs()));
        for factor in [2u8, 5] {
            while (&numerator % factor).is_zero() && (&denominator % factor).is_zero() {
                numerator /= factor;
                denominator /= factor;
            }
        }
        Self::new(BigRational::new_raw(numerator, denominator))
    }

    pub fn exact(&self) -> &BigRational {
        &self.0
    }

    /// Grows with the time that arithmetic on the number takes, and is more than its length as text.
    pub fn size(&self) -> usize {
        let bits = (self.0.numer().bits() + self.0.denom().bits()) as usize;
        if bits <= 64 { bits } else { bits * 8 }
    }

    pub fn to_f64(&self) -> f64 {
        self.0.to_f64().unwrap_or(f64::NAN)
    }

    pub fn to_whole(&self) -> Outcome<&BigInt> {
        if self.0.is_integer() { Ok(self.0.numer()) } else { Err("expected a whole number".into()) }
    }

    pub fn to_i64(&self) -> Outcome<i64> {
        Ok(self.to_whole()?.to_i64().ok_or("the number is too large")?)
    }

    /// A whole number that JSON cannot hold becomes text, which loses none of its digits.
    pub fn to_json(&self) -> serde_json::Value {
        match self.to_i64() {
            Ok(whole) => whole.into(),
            Err(_) if self.0.is_integer() => self.to_string().into(),
            Err(_) => self.to_f64().into(),
        }
    }

    /// The magnitude, with this many digits after the point.
    pub fn fixed(&self, places: usize) -> String {
        let scaled = self.0.abs() * BigInt::from(10).pow(places as u32);
        let below = scaled.to_integer();
        let up = match (scaled.fract() * BigInt::from(2)).cmp(&BigRational::one()) {
            std::cmp::Ordering::Equal => self.is_larger_in_nomad().unwrap_or(below.bit(0)),
            side => side.is_gt(),
        };
        let digits = format!("{:0width$}", below + u8::from(up), width = places + 1);
        let (whole, fraction) = digits.split_at(digits.len() - places);
        if places == 0 { digits } else { format!("{whole}.{fraction}") }
    }

    /// Which way the magnitude goes when it is cut to 512 bits, if any. That decides how Nomad rounds 1.005.
    fn is_larger_in_nomad(&self) -> Option<bool> {
        let shifted = self.0.abs() * (BigInt::one() << (512 + self.0.denom().bits()));
        let mantissa = &shifted / (BigInt::one() << shifted.to_integer().bits().saturating_sub(512));
        (!mantissa.is_integer()).then(|| mantissa.round() > mantissa)
    }

    /// How many digits follow the point, unless they never end.
    fn places(&self) -> Option<usize> {
        let twos = self.0.denom().trailing_zeros().unwrap_or_default();
        let (mut rest, mut fives) = (self.0.denom() >> twos, 0);
        while (&rest % 5u8).is_zero() {
            rest /= 5u8;
            fives += 1;
        }
        rest.is_one().then_some(twos.max(fives) as usize)
    }
}

impl fmt::Display for Number {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if self.0.is_integer() {
            return write!(out, "{}", self.0.numer());
        }
        match self.places() {
            Some(places) => write!(out, "{}{}", if self.0.is_negative() { "-" } else { "" }, self.fixed(places)),
            None => write!(out, "{}", self.to_f64()),
        }
    }
}
