//! Requirements on labels. Constraints on nodes, affinities and label selectors share this meaning.

use std::collections::BTreeMap;
use std::fmt;

use regex::{RegexSet, RegexSetBuilder};
use schemars::JsonSchema;
use semver::{Version, VersionReq};
use serde::{Deserialize, Serialize};

use crate::{FieldPath, Problem, Text, names};

/// Bounds what one constraint's patterns cost the controllers.
const LARGEST_PATTERN_BYTES: usize = 1 << 20;

/// A requirement on one label of a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Constraint {
    /// The label's key.
    pub key: String,
    /// How the label is tested. Only `NotIn`, `NotMatches` and `DoesNotExist` admit a node without the label.
    pub operator: Operator,
    /// Label values for `In` and `NotIn`, regular expressions for `Matches` and `NotMatches`, one number for `Gt`,
    /// `Gte`, `Lt` and `Lte`, and ranges such as `>=1.2, <2` for `Version`. Of several, one must fit.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<Text>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Matches,
    NotMatches,
    Gt,
    Gte,
    Lt,
    Lte,
    Version,
}

/// A constraint with its values parsed, for testing many nodes.
#[derive(Debug)]
pub struct Matcher {
    constraint: Constraint,
    /// `None` if the values cannot be read. It then admits nothing.
    operand: Option<Operand>,
}

#[derive(Debug)]
enum Operand {
    Plain,
    Patterns(RegexSet),
    Number(f64),
    Ranges(Vec<VersionReq>),
}

impl Constraint {
    pub fn admits(&self, labels: &BTreeMap<String, String>) -> bool {
        self.admits_value(labels.get(&self.key).map(String::as_str))
    }

    pub fn admits_value(&self, value: Option<&str>) -> bool {
        self.operand().is_ok_and(|operand| self.test(&operand, value))
    }

    pub fn matcher(&self) -> Matcher {
        Matcher { constraint: self.clone(), operand: self.operand().ok() }
    }

    pub(super) fn check(&self, path: &FieldPath, problems: &mut Vec<Problem>) {
        problems.extend(names::label_key(&self.key).err().map(|cause| path.field("key").problem(cause)));
        let operator = self.operator;
        let cause = match (operator, self.values.len()) {
            (Operator::Exists | Operator::DoesNotExist, 0) => None,
            (Operator::Exists | Operator::DoesNotExist, _) => Some(format!("{operator:?} takes no values")),
            (_, 0) => Some(format!("{operator:?} needs at least one value")),
            (Operator::In | Operator::NotIn, _) => self.values.iter().find_map(|value| names::label_value(value).err()),
            _ => self.operand().err(),
        };
        problems.extend(cause.map(|cause| path.field("values").problem(cause)));
    }

    fn operand(&self) -> Result<Operand, String> {
        match (self.operator, &self.values[..]) {
            (Operator::In | Operator::NotIn | Operator::Exists | Operator::DoesNotExist, _) => Ok(Operand::Plain),
            (Operator::Matches | Operator::NotMatches, values) => patterns(values).map(Operand::Patterns),
            (Operator::Version, values) => values.iter().map(range).collect::<Result<_, _>>().map(Operand::Ranges),
            (_, [only]) => number(only).map(Operand::Number).ok_or_else(|| format!("{:?} is not a number", only.0)),
            (operator, _) => Err(format!("{operator:?} takes one number")),
        }
    }

    fn test(&self, operand: &Operand, value: Option<&str>) -> bool {
        let fits = value.is_some_and(|value| match (operand, self.operator) {
            (Operand::Plain, Operator::Exists | Operator::DoesNotExist) => true,
            (Operand::Plain, _) => self.values.iter().any(|listed| listed.0 == value),
            (Operand::Patterns(patterns), _) => patterns.is_match(value),
            (Operand::Ranges(ranges), _) => {
                version(value).is_some_and(|it| ranges.iter().any(|range| range.matches(&it)))
            }
            (Operand::Number(bound), operator) => number(value).is_some_and(|value| match operator {
                Operator::Gt => value > *bound,
                Operator::Gte => value >= *bound,
                Operator::Lt => value < *bound,
                _ => value <= *bound,
            }),
        });
        fits != matches!(self.operator, Operator::NotIn | Operator::NotMatches | Operator::DoesNotExist)
    }
}

impl Matcher {
    pub fn admits(&self, labels: &BTreeMap<String, String>) -> bool {
        let value = labels.get(&self.constraint.key).map(String::as_str);
        self.operand.as_ref().is_some_and(|operand| self.constraint.test(operand, value))
    }
}

fn patterns(values: &[Text]) -> Result<RegexSet, String> {
    let mut builder = RegexSetBuilder::new(values.iter().map(|value| &**value));
    builder.size_limit(LARGEST_PATTERN_BYTES).build().map_err(|error| {
        let text = error.to_string();
        let cause = text.lines().last().unwrap_or_default().trim_start_matches("error: ");
        format!("not a valid regular expression: {cause}")
    })
}

fn number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite())
}

fn range(text: &Text) -> Result<VersionReq, String> {
    // To the parser a bare number means any later compatible version, which is not what it looks like.
    let exact = |term: &str| format!("{}{term}", if term.starts_with(|c: char| c.is_ascii_digit()) { "=" } else { "" });
    let terms: Vec<String> = text.split(',').map(|term| exact(term.trim())).collect();
    terms.join(",").parse().map_err(|cause| format!("{:?} is not a range such as \">=1.2, <2\": {cause}", text.0))
}

/// The first three numbers of `v1.2` or `5.10.0-21-amd64`.
fn version(text: &str) -> Option<Version> {
    let (numbers, _) = crate::units::split_number(text.strip_prefix('v').unwrap_or(text));
    let mut parts = numbers.split('.').map(|part| part.parse().ok());
    Some(Version::new(parts.next()??, parts.next().flatten().unwrap_or(0), parts.next().flatten().unwrap_or(0)))
}

impl fmt::Display for Constraint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {:?}", self.key, self.operator)?;
        if !self.values.is_empty() {
            write!(out, " [{}]", self.values.iter().map(|value| &**value).collect::<Vec<&str>>().join(", "))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Operator::{Gt, Gte, Lt, Lte, Matches, NotMatches};
    use super::*;

    #[test]
    fn patterns_numbers_and_versions_admit_what_they_say() {
        type Texts = &'static [&'static str];
        let cases: [(Operator, Texts, Texts, Texts); 8] = [
            (Matches, &["^eu-", "west$"], &["eu-1", "us-west"], &["neu-1", ""]),
            (NotMatches, &[r"\d"], &["a"], &["a1"]),
            (Gt, &["8"], &["16", "8.5"], &["8", "many", "inf"]),
            (Gte, &["8"], &["8.0"], &["7"]),
            (Lt, &["1.5"], &["1"], &["1.5", "NaN"]),
            (Lte, &["1.5"], &["1.50"], &["10"]),
            (Operator::Version, &[">=5.9, <6"], &["5.10.0-21-amd64", "v5.9"], &["5.8.9", "6", "new"]),
            (Operator::Version, &["1.2", "3"], &["1.2.7", "3.1"], &["1.3"]),
        ];
        for (operator, values, admitted, refused) in cases {
            let constraint =
                Constraint { key: "k".into(), operator, values: values.iter().map(|it| (*it).into()).collect() };
            assert!(admitted.iter().all(|value| constraint.admits_value(Some(value))), "{constraint}");
            assert!(!refused.iter().any(|value| constraint.admits_value(Some(value))), "{constraint}");
            assert_eq!(constraint.matcher().admits(&BTreeMap::new()), operator == NotMatches, "{constraint}");
        }
    }
}
