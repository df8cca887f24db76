//! Nomad's names for what is known of a node, such as `attr.kernel.name` and `meta.rack`, and the labels that hold it.

use std::collections::{BTreeMap, BTreeSet};

use crate::names::FACT_PREFIX;

const PREFIXES: [&str; 3] = ["attr.", "node.", "meta."];
/// Each with the fact that holds it.
const FACTS: [(&str, &str); 22] = [
    ("node.unique.name", "name"),
    ("node.unique.id", "name"),
    ("node.datacenter", "datacenter"),
    ("node.class", "class"),
    ("node.pool", "pool"),
    ("attr.kernel.name", "os"),
    ("attr.kernel.version", "kernel"),
    ("attr.kernel.arch", "machine"),
    ("attr.cpu.arch", "arch"),
    ("attr.cpu.numcores", "cores"),
    ("attr.cpu.reservablecores", "cores"),
    ("attr.cpu.totalcompute", "millicores"),
    ("attr.cpu.usablecompute", "millicores"),
    ("attr.memory.totalbytes", "memory-bytes"),
    ("attr.os.name", "distribution"),
    ("attr.os.version", "distribution-version"),
    ("attr.unique.hostname", "hostname"),
    ("attr.unique.network.ip-address", "address"),
    ("attr.unique.storage.bytestotal", "disk-bytes"),
    ("attr.unique.storage.bytesfree", "free-disk-bytes"),
    ("attr.driver.docker.privileged.enabled", "allows-privileged"),
    ("attr.driver.docker.volumes.enabled", "allows-host-paths"),
];
const DRIVER_ATTRIBUTE: &str = "attr.driver.";
/// Before the name of a driver, in the fact that says that it works.
const DRIVER_FACT: &str = "driver-";

pub fn driver_fact(driver: crate::Driver) -> String {
    format!("{DRIVER_FACT}{}", driver.name())
}

/// Whether this label states a choice of the operator's that no longer holds. What an agent merely fails to find out stays.
pub fn is_lapsed<T>(key: &str, facts: &BTreeMap<String, String>, offered: &BTreeMap<String, T>) -> bool {
    let Some(fact) = key.strip_prefix(FACT_PREFIX).filter(|_| !facts.contains_key(key)) else { return false };
    ["class", "allows-privileged", "allows-host-paths"].contains(&fact)
        || fact.strip_prefix(DRIVER_FACT).is_some_and(|driver| !offered.contains_key(driver))
}

/// The key of the label that holds it. An attribute that is no fact is an operator's label of the same name.
pub fn label_of(name: &str) -> Option<String> {
    let driver = name.strip_prefix(DRIVER_ATTRIBUTE).filter(|it| crate::Driver::named(it).is_some());
    match FACTS.iter().find(|(known, _)| *known == name) {
        Some((_, fact)) => Some(format!("{FACT_PREFIX}{fact}")),
        None if let Some(driver) = driver => Some(format!("{FACT_PREFIX}{DRIVER_FACT}{driver}")),
        None if name.starts_with("attr.") => Some(name.into()),
        None => name.strip_prefix("meta.").map(String::from),
    }
}

/// Every name that a node with these labels has a value for.
pub fn values(labels: &BTreeMap<String, String>) -> impl Iterator<Item = (String, String)> + '_ {
    let fact_names = |fact: &str| -> Vec<String> {
        let driver = fact.strip_prefix(DRIVER_FACT).map(|driver| format!("{DRIVER_ATTRIBUTE}{driver}"));
        FACTS.iter().filter(|(_, it)| *it == fact).map(|(name, _)| (*name).into()).chain(driver).collect()
    };
    labels.iter().flat_map(move |(key, value)| {
        let names = match key.strip_prefix(FACT_PREFIX) {
            Some(fact) => fact_names(fact),
            None if key.starts_with("attr.") => vec![key.clone()],
            None => vec![format!("meta.{key}")],
        };
        names.into_iter().map(move |name| (name, value.clone()))
    })
}

/// The labels that a text may ask for.
#[derive(Debug, Default)]
pub struct Mentions {
    keys: BTreeSet<String>,
    /// It may ask for any, as a template does that puts a name together.
    is_open: bool,
}

impl Mentions {
    pub fn in_text(text: &str) -> Self {
        let mut mentions = Self::default();
        for (at, prefix) in PREFIXES.iter().flat_map(|prefix| text.match_indices(prefix)) {
            let rest = &text[at..];
            let name = &rest[..rest.find(|c: char| !c.is_alphanumeric() && !"-_./".contains(c)).unwrap_or(rest.len())];
            if text[..at].ends_with(['{', '"', '`']) {
                mentions.is_open |= name == prefix || name.ends_with('.');
                mentions.keys.extend(label_of(name));
            }
        }
        mentions
    }

    pub fn add(&mut self, key: &str) {
        self.keys.insert(key.into());
    }

    pub fn open(&mut self) {
        self.is_open = true;
    }

    pub fn among(&self, labels: &BTreeMap<String, String>) -> BTreeMap<String, String> {
        let mentioned = labels.iter().filter(|(key, _)| self.is_open || self.keys.contains(*key));
        mentioned.map(|(key, value)| (key.clone(), value.clone())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_gets_the_labels_that_it_names_under_those_names() {
        let labels = [("drover.dev/os", "linux"), ("drover.dev/driver-exec", "1"), ("rack", "r1"), ("attr.a.b", "c")];
        let labels: BTreeMap<String, String> = labels.map(|(key, value)| (key.into(), value.into())).into();
        let given =
            |text: &str| values(&Mentions::in_text(text).among(&labels)).map(|(name, _)| name).collect::<Vec<_>>();
        assert_eq!(given(r#"${attr.kernel.name} {{ env "meta.rack" }}"#), ["attr.kernel.name", "meta.rack"]);
        assert_eq!(given("${attr.a.b}${attr.driver.exec} or meta.rack"), ["attr.a.b", "attr.driver.exec"]);
        assert_eq!(given(r#"{{ env (printf "meta.%s" "rack") }}"#).len(), labels.len());
    }
}
