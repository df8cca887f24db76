//! Instants and spans of time, to the millisecond. Arithmetic saturates, since both come from outside.

use std::fmt;
use std::ops::Add;
use std::str::FromStr;

use jiff::Timestamp;

use crate::text::formatted_string;
use crate::units::{scale, split_number};

/// A span of time, spelled `1m30s`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Duration(u64);

/// An instant, spelled as in RFC 3339.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(Timestamp);

formatted_string!(Duration, "timespan", "string");
formatted_string!(Time, "date-time", "string");

const UNITS: [(&str, u64); 5] = [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)];
const LONGEST: Duration = Duration::minutes(10 * 365 * 24 * 60);

impl Duration {
    pub const ZERO: Self = Self(0);

    pub const fn millis(count: u64) -> Self {
        Self(count)
    }

    pub const fn seconds(count: u64) -> Self {
        Self(count * 1000)
    }

    pub const fn minutes(count: u64) -> Self {
        Self(count * 60_000)
    }

    pub const fn as_millis(self) -> u64 {
        self.0
    }

    /// This delay, doubled `times` times, but no more than `limit`.
    pub fn backed_off(self, times: u32, limit: Self) -> Self {
        Self(self.0.saturating_mul(1 << times.min(40))).min(limit)
    }

    /// The largest whole unit alone, as in an age column.
    pub fn rounded(self) -> String {
        let (unit, size) = UNITS[..3].iter().copied().find(|(_, size)| self.0 >= 2 * size).unwrap_or(UNITS[3]);
        format!("{}{unit}", self.0 / size)
    }
}

impl From<Duration> for std::time::Duration {
    fn from(span: Duration) -> Self {
        Self::from_millis(span.0)
    }
}

impl FromStr for Duration {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = || format!("{text:?} is not a duration; write it as 500ms, 30s, 1m30s or 2h");
        let mut rest = text.trim();
        match split_number(rest) {
            ("0", "") => return Ok(Self::ZERO),
            ("", "") => return Err(malformed()),
            (number, "") => return Err(format!("{number} has no unit; write {number}s or {number}m")),
            _ => {}
        }
        let mut total: u64 = 0;
        while !rest.is_empty() {
            let (number, tail) = split_number(rest);
            let (unit, tail) = tail.split_at(tail.find(|c: char| c.is_ascii_digit()).unwrap_or(tail.len()));
            let (_, size) = UNITS.iter().find(|(name, _)| *name == unit).ok_or_else(malformed)?;
            total = total.saturating_add(scale(number, *size).ok_or_else(malformed)?);
            rest = tail;
        }
        if total > LONGEST.0 { Err(format!("{text:?} is longer than ten years")) } else { Ok(Self(total)) }
    }
}

impl fmt::Display for Duration {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == 0 {
            return out.write_str("0s");
        }
        let mut rest = self.0;
        // Without days, which Go's parser, and so most Kubernetes tools, would refuse.
        for (unit, size) in &UNITS[1..] {
            if rest >= *size {
                write!(out, "{}{unit}", rest / size)?;
                rest %= size;
            }
        }
        Ok(())
    }
}

impl Time {
    pub fn now() -> Self {
        Timestamp::now().into()
    }

    pub fn unix_seconds(self) -> i64 {
        self.0.as_second()
    }

    /// How long after `earlier` this is, or zero.
    pub fn since(self, earlier: Self) -> Duration {
        Duration(u64::try_from(self.0.as_millisecond() - earlier.0.as_millisecond()).unwrap_or(0))
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.checked_add(std::time::Duration::from(span)).unwrap_or(self.0))
    }
}

impl From<Timestamp> for Time {
    fn from(exact: Timestamp) -> Self {
        Self(Timestamp::from_millisecond(exact.as_millisecond()).unwrap_or(exact))
    }
}

impl From<Time> for Timestamp {
    fn from(time: Time) -> Self {
        time.0
    }
}

impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let exact: Result<Timestamp, _> = text.parse();
        exact.map(Self::from).map_err(|_| format!("{text:?} is not a time; write it as 2026-01-31T12:00:00Z"))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:.3}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_printed_in_one_spelling() {
        for (typed, printed) in [("90s", "1m30s"), ("1.5h", "1h30m"), ("0", "0s"), ("2d", "48h"), ("1s5ms", "1s5ms")] {
            assert_eq!(typed.parse::<Duration>().unwrap().to_string(), printed);
        }
    }

    #[test]
    fn doubtful_durations_name_the_cause() {
        let cases = [("30", "no unit"), ("1m30", "not a"), ("-1s", "not a"), ("", "not a"), ("9999999d", "ten years")];
        for (typed, cause) in cases {
            assert!(typed.parse::<Duration>().unwrap_err().contains(cause), "{typed}");
        }
    }
}
