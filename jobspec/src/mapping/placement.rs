//! Constraints, affinities and spreads: from Nomad's attributes to the labels of nodes.

use drover_schemas::attributes;
use drover_schemas::names::{DATACENTER_LABEL, FACT_PREFIX};

use super::fields::{Fields, Log};
use crate::Place;
use crate::draft::{At, Draft, Unless};
use crate::language::quoted;

const USUAL_WEIGHT: i64 = 50;
/// Attributes that say what Nomad and its companions can do on a node. Drover can do the same on every node.
const OF_COMPANIONS: [&str; 5] = ["attr.os.signals", "attr.nomad.", "attr.consul.", "attr.vault.", "attr.plugins.cni."];
/// Each is short for an operator and a value.
const SHORTHANDS: [&str; 6] = ["regexp", "version", "semver", "set_contains", "set_contains_all", "set_contains_any"];

/// Of a job, or of a group with its tasks.
#[derive(Default)]
pub struct Wishes {
    constraints: Vec<Draft>,
    affinities: Vec<Draft>,
    spreads: Vec<Draft>,
    distinct_hosts: Option<At<bool>>,
    distinct_properties: Vec<Draft>,
}

struct Test {
    attribute: String,
    operator: String,
    value: String,
    place: Place,
}

impl Wishes {
    pub fn keep_to(&mut self, datacenters: At<Vec<String>>) {
        let names = &datacenters.value;
        if names.is_empty() || names.iter().any(|name| name == "*") {
            return;
        }
        let pattern = |name: &String| format!("^{}$", Vec::from_iter(name.split('*').map(regex::escape)).join(".*"));
        self.constraints.push(match names.iter().any(|name| name.contains('*')) {
            true => requirement(&datacenters.place, DATACENTER_LABEL, "Matches", names.iter().map(pattern).collect()),
            false => requirement(&datacenters.place, DATACENTER_LABEL, "In", names.clone()),
        });
    }

    /// A task has no spreads.
    pub fn read(&mut self, parent: &mut Fields, has_spreads: bool) {
        for mut fields in parent.blocks("constraint") {
            self.constraint(&mut fields);
        }
        for mut fields in parent.blocks("affinity") {
            let weight = fields.number("weight").or_default_to(USUAL_WEIGHT, &fields.place);
            let tests = Test::read(&mut fields).requirements(&fields.log);
            let share = weight.with(weight.value / i64::try_from(tests.len().max(1)).unwrap_or(1));
            self.affinities
                .extend(tests.into_iter().map(|it| it.and("weight", Some(share.clone()).unless(USUAL_WEIGHT))));
        }
        for mut fields in if has_spreads { parent.blocks("spread") } else { Vec::new() } {
            let attribute = fields.text("attribute").or_default_to(String::new(), &fields.place);
            let (weight, targets) = (fields.number("weight").unless(USUAL_WEIGHT), fields.blocks("target"));
            let target = |mut target: Fields| {
                let value = target.label();
                let percent = target.amount("percent").or_default_to(0, &target.place);
                // The values that are not listed share the rest anyway.
                (value.value != "*").then(|| Draft::new(&target.place).and("value", value).and("percent", percent))
            };
            let targets = Vec::from_iter(targets.into_iter().map(target));
            let spread = |key| Draft::new(&fields.place).and("key", key).and("weight", weight).and("targets", targets);
            self.spreads.extend(label(&attribute.value, &attribute.place, &fields.log).map(spread));
        }
    }

    fn constraint(&mut self, fields: &mut Fields) {
        let (hosts, property) = (fields.flag("distinct_hosts"), fields.text("distinct_property"));
        let mut test = Test::read(fields);
        if let Some(hosts) = hosts {
            (test.operator, test.value) = ("distinct_hosts".into(), hosts.value.to_string());
        }
        if let Some(property) = property {
            (test.operator, test.attribute) = ("distinct_property".into(), property.value);
        }
        let at = |value| At { value, place: fields.place.clone() };
        match &*test.operator {
            "distinct_hosts" if test.value == "false" => {}
            "distinct_hosts" => self.distinct_hosts = Some(at(true)),
            "distinct_property" => {
                let limit = if test.value.is_empty() { Ok(1) } else { test.value.parse::<i64>() };
                let Ok(limit) = limit else {
                    return fields.log.refuse(&test.place, "value: expected how many may share a value");
                };
                let draft = |key| Draft::new(&test.place).and("key", key).and("limit", (limit != 1).then_some(limit));
                self.distinct_properties.extend(label(&test.attribute, &test.place, &fields.log).map(draft));
            }
            _ => self.constraints.extend(test.requirements(&fields.log)),
        }
    }

    pub fn write(mut self, is_per_node: bool, log: &Log, into: &mut Draft) {
        if is_per_node {
            let idle = self.affinities.drain(..).chain(self.spreads.drain(..)).map(|it| it.place);
            for place in idle.chain(self.distinct_hosts.take().map(|it| it.place)) {
                log.warn(&place, "this has no effect: the job runs once on every node that meets its constraints");
            }
        }
        let mut seen = std::collections::HashSet::new();
        self.constraints.retain(|constraint| seen.insert(constraint.to_json().to_string()));
        into.set("constraints", self.constraints);
        into.set("distinctHosts", self.distinct_hosts);
        into.set("distinctProperties", self.distinct_properties);
        into.set("affinities", self.affinities);
        into.set("spreads", self.spreads);
    }
}

fn requirement(place: &Place, key: &str, operator: &str, values: Vec<String>) -> Draft {
    Draft::new(place).and("key", key).and("operator", operator).and("values", values)
}

fn reference(text: &str) -> Option<&str> {
    text.strip_prefix("${")?.strip_suffix('}')
}

fn label(attribute: &str, place: &Place, log: &Log) -> Option<String> {
    let Some((name, key)) = reference(attribute).and_then(|name| Some((name, attributes::label_of(name)?))) else {
        let example = "such as \"${attr.kernel.name}\", \"${node.class}\" or \"${meta.rack}\"";
        log.refuse(place, format!("attribute: expected something of a node, {example}, and not {}", quoted(attribute)));
        return None;
    };
    if OF_COMPANIONS.iter().any(|prefix| name.starts_with(prefix)) {
        log.warn(place, format!("this has no effect: Drover's nodes have no {name}, and need none"));
        return None;
    }
    if name == "node.unique.id" {
        log.warn(place, "a node's id is its name in Drover; write the name here");
    } else if name.starts_with("attr.") && !key.starts_with(FACT_PREFIX) {
        log.warn(
            place,
            format!("agents do not find out {name}; give it to nodes with: drover node label NODE {key}=VALUE"),
        );
    }
    Some(key)
}

impl Test {
    fn read(fields: &mut Fields) -> Self {
        let mut text = |name| fields.text(name).map(|it| it.value).unwrap_or_default();
        let (mut attribute, mut operator, mut value) = (text("attribute"), text("operator"), text("value"));
        for (name, given) in SHORTHANDS.map(|name| (name, text(name))).into_iter().filter(|(_, it)| !it.is_empty()) {
            (operator, value) = (name.into(), given);
        }
        for name in ["is_set", "is_not_set"].into_iter().filter(|name| !text(name).is_empty()) {
            operator = name.into();
        }
        if reference(&attribute).is_none()
            && ["", "=", "==", "is", "!=", "not"].contains(&&*operator)
            && reference(&value).is_some()
        {
            std::mem::swap(&mut attribute, &mut value);
        }
        Self { attribute, operator, value, place: fields.place.clone() }
    }

    /// All of them must hold.
    fn requirements(self, log: &Log) -> Vec<Draft> {
        let Self { attribute, operator, mut value, place } = self;
        let Some(key) = label(&attribute, &place, log) else { return Vec::new() };
        let refused = |message: String| {
            log.refuse(&place, message);
            Vec::new()
        };
        if value.contains("${") {
            return refused("value: Drover compares a label with fixed text; write the value itself".into());
        }
        if key.starts_with(&format!("{FACT_PREFIX}driver-")) && value == "true" {
            value = "1".into();
        }
        let one = |operator: &str, values: Vec<String>| vec![requirement(&place, &key, operator, values)];
        let members = || {
            log.warn(
                &place,
                format!("a label holds no commas, so join the members of {key} by underscores, as in a_b"),
            );
            Vec::from_iter(value.split(',').map(|member| format!("(^|_){}($|_)", regex::escape(member.trim()))))
        };
        match &*operator {
            "" | "=" | "==" | "is" if value.is_empty() => one("NotMatches", vec![".".into()]),
            "" | "=" | "==" | "is" => one("In", vec![value]),
            "!=" | "not" => one("NotIn", vec![value]),
            "<" | "<=" | ">" | ">=" if value.trim().parse::<f64>().is_err() => refused(format!(
                "{operator} compares only numbers; for versions use the operator \"version\", and for text \"regexp\""
            )),
            "<" => one("Lt", vec![value]),
            "<=" => one("Lte", vec![value]),
            ">" => one("Gt", vec![value]),
            ">=" => one("Gte", vec![value]),
            "regexp" => one("Matches", vec![value]),
            "version" | "semver" => one("Version", vec![Vec::from_iter(value.split(',').map(version_term)).join(", ")]),
            "is_set" => one("Exists", Vec::new()),
            "is_not_set" => one("DoesNotExist", Vec::new()),
            // A fact is one value, and no set.
            "set_contains_any" if key.starts_with(FACT_PREFIX) => {
                one("In", value.split(',').map(|it| it.trim().into()).collect())
            }
            "set_contains_any" => one("Matches", members()),
            "set_contains" | "set_contains_all" => {
                members().into_iter().flat_map(|it| one("Matches", vec![it])).collect()
            }
            other => refused(format!("there is no operator {}", quoted(other))),
        }
    }
}

/// To Nomad a missing number is 0, and to Drover any.
fn version_term(term: &str) -> String {
    let (operator, version) = term.trim().split_at(term.trim().find(|c: char| c.is_ascii_alphanumeric()).unwrap_or(0));
    let version = version.trim_start_matches('v');
    let padded = format!("{version}{}", ".0".repeat(2usize.saturating_sub(version.matches('.').count())));
    let next_major = version.split('.').next().and_then(|major| major.parse::<u32>().ok()?.checked_add(1));
    match (operator.trim(), version.matches('.').count(), next_major) {
        ("~>", 0, _) => format!(">={padded}"),
        ("~>", 1, Some(next)) => format!(">={padded}, <{next}"),
        ("~>", ..) => format!("~{padded}"),
        (operator, ..) => format!("{operator}{padded}"),
    }
}
