//! Label and field selectors, in Kubernetes' syntax.

use crate::problem::suggestion;
use crate::{Constraint, Kind, Operator, Text, names};

pub const NAME_FIELD: &str = "metadata.name";
pub const NAMESPACE_FIELD: &str = "metadata.namespace";

/// Requirements that must all hold. The empty selector matches everything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selector(Vec<Constraint>);

impl Selector {
    /// Reads `a=b,c!=d,e in (f,g),h notin (i),j,!k`.
    pub fn labels(text: &str) -> Result<Self, String> {
        Self::parse(text, |term| {
            let requirement =
                set_term(term).or_else(|| equality(term)).unwrap_or_else(|| match term.strip_prefix('!') {
                    Some(key) => requirement(key, Operator::DoesNotExist, []),
                    None => requirement(term, Operator::Exists, []),
                });
            names::label_key(&requirement.key)?;
            requirement.values.iter().try_for_each(|value| names::label_value(value))?;
            Ok(requirement)
        })
        .map_err(|cause| format!("invalid label selector {text:?}: {cause}"))
    }

    /// Reads `a=b,c!=d`, on the fields that `kind` can be selected by.
    pub fn fields(text: &str, kind: &Kind) -> Result<Self, String> {
        let valid = [&[NAME_FIELD, NAMESPACE_FIELD], kind.selectable].concat();
        Self::parse(text, |term| match equality(term) {
            Some(found) if valid.contains(&&*found.key) => Ok(found),
            Some(Constraint { key, .. }) => Err(format!("cannot select by {key:?}; {}", suggestion(&key, &valid))),
            None => Err(format!("{term:?} has no = or !=")),
        })
        .map_err(|cause| format!("invalid field selector {text:?}: {cause}"))
    }

    fn parse(text: &str, read: impl Fn(&str) -> Result<Constraint, String>) -> Result<Self, String> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let mut in_list = false;
        let separates = |c: char| {
            in_list = (in_list || c == '(') && c != ')';
            c == ',' && !in_list
        };
        text.split(separates).map(|term| read(term.trim())).collect::<Result<_, _>>().map(Self)
    }

    pub fn matches<'a>(&self, value_of: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.0.iter().all(|requirement| requirement.admits_value(value_of(&requirement.key)))
    }

    /// The one value that `key` must have, if the selector pins it.
    pub fn pinned(&self, key: &str) -> Option<&str> {
        self.0.iter().find_map(|requirement| match &requirement.values[..] {
            [only] if requirement.key == key && requirement.operator == Operator::In => Some(&**only),
            _ => None,
        })
    }
}

fn requirement<'a>(key: &str, operator: Operator, values: impl IntoIterator<Item = &'a str>) -> Constraint {
    let values = values.into_iter().map(|value| Text::from(value.trim())).collect();
    Constraint { key: key.trim().to_owned(), operator, values }
}

fn equality(term: &str) -> Option<Constraint> {
    [("!=", Operator::NotIn), ("==", Operator::In), ("=", Operator::In)]
        .into_iter()
        .find_map(|(sign, operator)| term.split_once(sign).map(|(key, value)| requirement(key, operator, [value])))
}

fn set_term(term: &str) -> Option<Constraint> {
    let (head, values) = term.strip_suffix(')')?.split_once('(')?;
    let (key, operator) = match head.trim_end().rsplit_once(char::is_whitespace)? {
        (key, "in") => (key, Operator::In),
        (key, "notin") => (key, Operator::NotIn),
        _ => return None,
    };
    Some(requirement(key, operator, values.split(',')))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn label_selectors_mean_what_they_do_in_kubernetes() {
        let value_of = |key: &str| [("zone", "a"), ("tier", "")].into_iter().find(|(k, _)| *k == key).map(|(_, v)| v);
        let matching = ["", "zone=a", "zone == a", "zone in (b, a),tier", "gpu!=x", "gpu notin (x)", "!gpu", "tier="];
        for text in matching {
            assert!(Selector::labels(text).unwrap().matches(value_of), "{text}");
        }
        for text in ["zone=b", "zone!=a", "zone notin (a,b)", "gpu", "!zone", "zone=a,gpu", "gpu="] {
            assert!(!Selector::labels(text).unwrap().matches(value_of), "{text}");
        }
    }

    #[test]
    fn malformed_selectors_are_refused() {
        for text in ["a in (b", "a,,b", "=b", "a=b=c", "a within (b)", "a b"] {
            assert!(Selector::labels(text).is_err(), "{text}");
        }
        let error = Selector::fields("spec.nodename=a", Kind::named("Allocation").unwrap()).unwrap_err();
        assert!(error.contains("did you mean \"spec.nodeName\""), "{error}");
    }
}
