//! Amounts of CPU and memory, spelled as Kubernetes quantities.

use std::fmt;
use std::str::FromStr;

use crate::text::formatted_string;

/// Thousandths of a core.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cpu(pub u64);

/// Bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Memory(pub u64);

formatted_string!(Cpu, "cpu", ["string", "number"]);
formatted_string!(Memory, "memory", "string");

// Far above any machine, and far enough below `u64::MAX` that sums over a group's tasks cannot overflow.
const MAX_MILLICORES: u64 = 1_000_000_000;
const MAX_BYTES: u64 = 1 << 52;

const MEMORY_UNITS: [(&str, u64); 11] = [
    ("Pi", 1 << 50),
    ("Ti", 1 << 40),
    ("Gi", 1 << 30),
    ("Mi", 1 << 20),
    ("P", 1_000_000_000_000_000),
    ("T", 1_000_000_000_000),
    ("G", 1_000_000_000),
    ("M", 1_000_000),
    ("Ki", 1 << 10),
    ("k", 1_000),
    ("B", 1),
];

/// Splits `1.5Gi` into `1.5` and `Gi`.
pub(crate) fn split_number(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()))
}

/// Multiplies a decimal number by `unit` without floating point, rounding up and saturating.
pub(crate) fn scale(number: &str, unit: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10u128.checked_pow(u32::try_from(fraction.len()).ok()?)?;
    Some(u64::try_from(digits.saturating_mul(unit.into()).div_ceil(divisor)).unwrap_or(u64::MAX))
}

impl Cpu {
    /// The microseconds over which the kernel applies a limit.
    pub const PERIOD: u64 = 100_000;

    /// The microseconds of each period that this amount is.
    pub fn quota(self) -> u64 {
        self.0 * Self::PERIOD / 1000
    }

    /// As a weight, within the range of cgroup v1.
    pub fn shares(self) -> u64 {
        (self.0 * 1024 / 1000).clamp(2, 262_144)
    }
}

impl Memory {
    /// Rounded up to what is spelled without the unit `B`, which Kubernetes clients do not know.
    pub fn as_quantity(self) -> Self {
        if self.0.is_multiple_of(1000) { self } else { Self(self.0.div_ceil(1024).saturating_mul(1024)) }
    }
}

impl FromStr for Cpu {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let millicores = match split_number(text.trim()) {
            (number, "") => scale(number, 1000),
            (number, "m") => scale(number, 1),
            _ => None,
        };
        match millicores {
            Some(amount) if amount <= MAX_MILLICORES => Ok(Self(amount)),
            Some(_) => Err(format!("{text:?} is too large")),
            None => Err(format!("{text:?} is not an amount of CPU; write cores (2, 0.5) or thousandths (250m)")),
        }
    }
}

impl fmt::Display for Cpu {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_multiple_of(1000) { write!(out, "{}", self.0 / 1000) } else { write!(out, "{}m", self.0) }
    }
}

impl FromStr for Memory {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, unit) = split_number(text.trim());
        let factor = MEMORY_UNITS.iter().find(|(name, _)| *name == unit).map(|(_, factor)| *factor);
        let Some(bytes) = scale(number, factor.unwrap_or(1)) else {
            return Err(format!("{text:?} is not an amount of memory; write it as 128Mi or 2Gi"));
        };
        match factor {
            Some(_) if bytes <= MAX_BYTES => Ok(Self(bytes)),
            Some(_) => Err(format!("{text:?} is too large")),
            None if unit.is_empty() => {
                Err(format!("{number} has no unit, and could mean bytes or mebibytes; write {number}Mi or {number}B"))
            }
            None => {
                let meant = unit.trim().chars().next().map(|c| c.to_ascii_uppercase()).filter(|c| "KMGT".contains(*c));
                Err(format!("{text:?} has the unknown unit {unit:?}; did you mean {number}{}i?", meant.unwrap_or('M')))
            }
        }
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fits = |(_, factor): &(&str, u64)| self.0 >= *factor && self.0.is_multiple_of(*factor);
        let (unit, factor) = MEMORY_UNITS.into_iter().find(fits).unwrap_or(("Mi", 1 << 20));
        write!(out, "{}{unit}", self.0 / factor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_are_read_exactly_and_printed_in_one_spelling() {
        for (typed, printed) in [("250m", "250m"), ("0.5", "500m"), (".1", "100m"), ("2", "2"), ("2000m", "2")] {
            assert_eq!(typed.parse::<Cpu>().unwrap().to_string(), printed);
        }
        for (typed, printed) in [("1024Mi", "1Gi"), ("1.5Gi", "1536Mi"), ("128M", "128M"), ("7B", "7B"), ("0B", "0Mi")]
        {
            assert_eq!(typed.parse::<Memory>().unwrap().to_string(), printed);
        }
    }

    #[test]
    fn doubtful_memory_names_the_cause() {
        let cases =
            [("128", "no unit"), ("128m", "128Mi?"), ("2 GB", "2Gi?"), ("-1Mi", "not an"), ("99999Pi", "large")];
        for (typed, cause) in cases {
            assert!(typed.parse::<Memory>().unwrap_err().contains(cause), "{typed}");
        }
    }
}
