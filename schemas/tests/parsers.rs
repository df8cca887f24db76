//! The small parsers: each refuses or understands any text, and reads back what it has written.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use drover_schemas::selector::Selector;
use drover_schemas::{Allocation, Count, Cpu, Duration, IndexSet, Kind, Memory};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn refuses_or_reads_back<T: FromStr<Err = String> + Display + PartialEq + Debug>(text: &str) {
    match text.parse::<T>() {
        Ok(value) => assert_eq!(value.to_string().parse(), Ok(value)),
        Err(cause) => assert!(!cause.is_empty()),
    }
}

/// A term of a label selector, and whether it holds for `a=1,b=`.
fn term() -> impl Strategy<Value = (String, bool)> {
    ("[abc]", "[12]?", "[12]", 0..7, " ?").prop_map(|(key, value, other, form, gap)| {
        let own = label(&key);
        let (is, is_either) = (own == Some(&value), own == Some(&value) || own == Some(&other));
        match form {
            0 => (format!("{gap}{key}"), own.is_some()),
            1 => (format!("!{gap}{key}"), own.is_none()),
            2 => (format!("{key}{gap}={gap}{value}"), is),
            3 => (format!("{key}{gap}=={value}{gap}"), is),
            4 => (format!("{key}{gap}!={value}"), !is),
            5 => (format!("{key} in{gap}({value},{gap}{other})"), is_either),
            _ => (format!("{key} notin{gap}({value}{gap},{other})"), !is_either),
        }
    })
}

fn label(key: &str) -> Option<&'static str> {
    [("a", "1"), ("b", "")].into_iter().find(|(own, _)| *own == key).map(|(_, value)| value)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_amount_is_refused_or_reads_back(text in "( ?[-+]?[0-9]{0,22}(\\.[0-9]{0,40})?(m|ms|s|h|d|k|M|Mi|Pi|B|,|é)?){1,2}") {
        refuses_or_reads_back::<Cpu>(&text);
        refuses_or_reads_back::<Memory>(&text);
        refuses_or_reads_back::<Duration>(&text);
        refuses_or_reads_back::<Count>(&text);
        refuses_or_reads_back::<IndexSet>(&text);
    }

    #[test]
    fn a_selector_holds_when_each_of_its_terms_does(terms in prop::collection::vec(term(), 0..4)) {
        let text = terms.iter().map(|(text, _)| &**text).collect::<Vec<_>>().join(",");
        prop_assert_eq!(Selector::labels(&text).unwrap().matches(label), terms.iter().all(|(_, holds)| *holds), "{}", text);
    }

    // A node's rights rest on this.
    #[test]
    fn any_selector_is_refused_by_name_or_matches_only_what_it_pins(text in "(spec.nodeName|a| in |notin|[=!(), 1é]){0,8}") {
        for (parsed, key) in [(Selector::labels(&text), "a"), (Selector::fields(&text, Kind::of::<Allocation>()), "spec.nodeName")] {
            match parsed {
                Ok(selector) => prop_assert!(selector.pinned(key).is_none() || !selector.matches(|_| Some("other"))),
                Err(cause) => prop_assert!(cause.contains(&format!("{text:?}")), "{}", cause),
            }
        }
    }
}
