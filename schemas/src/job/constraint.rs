//! Requirements on labels. Constraints on nodes, affinities and label selectors share this meaning.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use semver::{Version, VersionReq};
use serde::{Deserialize, Serialize};

use crate::pattern::{Pattern, PatternError};
use crate::{FieldPath, JobSpec, Problem, Text, names};

/// Bounds what the patterns of one job cost the controllers. A usual one counts as 4 KiB.
const MOST_PATTERN_BYTES: usize = 4 << 20;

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
    Patterns(Vec<Arc<Pattern>>),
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
            (Operand::Patterns(patterns), _) => patterns.iter().any(|pattern| pattern.regex.is_match(value)),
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

impl JobSpec {
    /// Whether its patterns are within their bound, and so may all be compiled. Those that are stored have to stay valid.
    pub(super) fn check_patterns(&self, stored: Option<&Self>, path: &FieldPath, problems: &mut Vec<Problem>) -> bool {
        let own = self.patterns();
        if stored.is_some_and(|stored| own.is_subset(&stored.patterns())) {
            return true;
        }
        let size = |text| match Pattern::for_labels(text) {
            Ok(pattern) => pattern.size,
            Err(PatternError::TooLarge) => Pattern::LARGEST,
            Err(PatternError::Invalid(_)) => 0,
        };
        let fit = own.into_iter().try_fold(MOST_PATTERN_BYTES, |left, text| left.checked_sub(size(text))).is_some();
        let cause = "the regular expressions of its constraints and affinities take more than 4 MiB when compiled; \
            use fewer, or shorter repetitions";
        problems.extend((!fit).then(|| path.problem(cause)));
        fit
    }

    fn patterns(&self) -> BTreeSet<&str> {
        let constraints = self.constraints.iter().chain(self.groups.iter().flat_map(|group| &group.constraints));
        let affinities = self.affinities.iter().chain(self.groups.iter().flat_map(|group| &group.affinities));
        let tests =
            constraints.map(|it| (it.operator, &it.values)).chain(affinities.map(|it| (it.operator, &it.values)));
        let matching = tests.filter(|(operator, _)| matches!(operator, Operator::Matches | Operator::NotMatches));
        matching.flat_map(|(_, values)| values).map(|value| &**value).collect()
    }
}

/// Each once, however often it is listed.
fn patterns(values: &[Text]) -> Result<Vec<Arc<Pattern>>, String> {
    let distinct: BTreeSet<&str> = values.iter().map(|value| &**value).collect();
    distinct.into_iter().map(Pattern::for_labels).collect::<Result<_, _>>().map_err(|error| match error {
        PatternError::Invalid(cause) => format!("not a valid regular expression: {cause}"),
        PatternError::TooLarge => "a regular expression takes more than 1 MiB when compiled".into(),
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
