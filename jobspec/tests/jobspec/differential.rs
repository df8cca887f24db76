//! Every file in `jobs/`, as Nomad's own parser reads it and as we do.

use std::collections::BTreeSet;
use std::process::Command;

use drover_schemas::{Cpu, Duration, Memory};
use serde_json::{Value, json};

use crate::fields::SHAPES;
use crate::{folder, job};

/// Each file's name and text, and what `nomad job run -output` makes of it.
fn parsed() -> Option<Vec<(String, String, String)>> {
    let Some(nomad) = std::env::var("NOMAD").ok().filter(|path| std::path::Path::new(path).exists()) else {
        assert!(std::env::var_os("CI").is_none(), "this test needs Nomad");
        let _ = std::io::Write::write_all(
            &mut std::io::stderr(),
            b"\n!!! SKIPPED, for want of Nomad: the differential test\n",
        );
        return None;
    };
    let files = folder().read_dir().unwrap().flatten().filter(|entry| entry.path().is_file());
    let parse = |entry: std::fs::DirEntry| {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--net", &nomad, "job", "run", "-output"]).arg(entry.path());
        let output = command.current_dir(folder()).env("CHECKPOINT_DISABLE", "1").output().unwrap();
        assert!(output.status.success(), "{:?}: {}", entry.file_name(), String::from_utf8_lossy(&output.stderr));
        let text = std::fs::read_to_string(entry.path()).unwrap();
        (entry.file_name().into_string().unwrap(), text, String::from_utf8(output.stdout).unwrap())
    };
    Some(files.map(parse).collect())
}

fn pointer(path: &str) -> String {
    if path == "." { String::new() } else { format!("/{path}") }
}

fn is_unset(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().all(is_unset),
        Value::Object(fields) => fields.values().all(is_unset),
        other => [json!(null), json!(""), json!(0), json!(false)].contains(other),
    }
}

/// A manifest has a number where Nomad has text, and the other way round.
fn as_text(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(as_text).collect(),
        Value::Object(fields) => fields.iter().map(|(name, it)| (name.clone(), as_text(it))).collect(),
        Value::Number(_) | Value::Bool(_) => value.to_string().into(),
        other => other.clone(),
    }
}

fn spelled(form: &str, theirs: &Value) -> Value {
    let (text, number) = (theirs.as_str().unwrap_or_default(), theirs.as_u64().unwrap_or_default());
    match form {
        "name" => json!(text.to_lowercase().replace('_', "-")),
        "duration" => json!(Duration::millis(number / 1_000_000)),
        "megahertz" => json!(Cpu(number)),
        "mebibytes" => json!(Memory(number << 20)),
        "bytes" => json!(Memory(number)),
        "octal" => json!(text.trim_start_matches('0')),
        "header" => {
            json!({"Accept": Vec::from_iter(theirs["Accept"].as_array().unwrap().iter().flat_map(Value::as_str)).join(", ")})
        }
        "operator" => json!({"=": "In", "!=": "NotIn", ">=": "Gte", "regexp": "Matches"})[text].clone(),
        "label" => match text.trim_matches(['$', '{', '}']) {
            "attr.kernel.name" => json!("drover.dev/os"),
            "attr.cpu.numcores" => json!("drover.dev/cores"),
            other => json!(other.replace("node.", "drover.dev/").replace("meta.", "")),
        },
        "same" => theirs.clone(),
        other => panic!("there is no form {other}"),
    }
}

#[derive(Default)]
struct Comparison {
    differences: Vec<String>,
    /// The rows that have met a value.
    used: BTreeSet<(&'static str, &'static str)>,
}

fn rows(shape: &str) -> Option<(&'static str, impl Iterator<Item = Vec<&'static str>> + use<>)> {
    let (name, rows) = SHAPES.into_iter().find(|(name, _)| *name == shape)?;
    Some((name, rows.split(';').map(|row| row.split_whitespace().collect())))
}

impl Comparison {
    fn shape(&mut self, shape: &str, mut theirs: Value, ours: &Value, at: &str) {
        let (shape, rows) = rows(shape).unwrap();
        for row in rows {
            let taken = theirs.pointer_mut(&pointer(row[0])).map(Value::take).unwrap_or_default();
            // These two are false only where the file says so.
            let is_meant = taken == false && ["Disconnect/Replace", "ReschedulePolicy/Unlimited"].contains(&row[0]);
            if is_meant || !is_unset(&taken) {
                self.used.insert((shape, row[0]));
                if let [name, path, form] = row[..] {
                    self.field(
                        form,
                        taken,
                        ours.pointer(&pointer(path)).unwrap_or(&Value::Null),
                        &format!("{at}/{name}"),
                    );
                }
            }
        }
        let left = theirs.as_object().unwrap().iter().filter(|(_, it)| !is_unset(it));
        self.differences.extend(left.map(|(name, it)| format!("{at}/{name}: no row has {it}")));
    }

    fn field(&mut self, form: &str, theirs: Value, ours: &Value, at: &str) {
        let (form, usual) = form.split_once('=').map_or((form, Value::Null), |(form, usual)| (form, json!(usual)));
        let agrees = match (form, &theirs) {
            ("port" | "volume", _) => {
                let items = theirs
                    .as_array()
                    .cloned()
                    .unwrap_or_else(|| theirs.as_object().unwrap().values().cloned().collect());
                for item in items {
                    let own = ours
                        .as_array()
                        .unwrap()
                        .iter()
                        .find(|it| [&item["Label"], &item["Name"]].contains(&&it["name"]));
                    self.shape(form, item, own.unwrap_or(&Value::Null), at);
                }
                true
            }
            (_, Value::Array(items)) if rows(form).is_some() => {
                items
                    .iter()
                    .enumerate()
                    .for_each(|(n, it)| self.shape(form, it.clone(), &ours[n], &format!("{at}/{n}")));
                Some(items.len()) == ours.as_array().map(Vec::len)
            }
            _ if rows(form).is_some() => return self.shape(form, theirs, ours, at),
            ("wishes", Value::Array(constraints)) => constraints.iter().all(|it| has_constraint(ours, it)),
            ("among", Value::Object(entries)) => entries.iter().all(|(name, value)| ours[name] == *value),
            ("present", _) => ours.is_object(),
            _ => as_text(&spelled(form, &theirs)) == as_text(if ours.is_null() { &usual } else { ours }),
        };
        self.differences.extend((!agrees).then(|| format!("{at}: Nomad has {theirs}, and we have {ours}")));
    }
}

fn has_constraint(ours: &Value, theirs: &Value) -> bool {
    let among = |list: &str, wanted: Value| as_text(&ours[list]).as_array().is_some_and(|all| all.contains(&wanted));
    let (key, value) = (spelled("label", &theirs["LTarget"]), &theirs["RTarget"]);
    match theirs["Operand"].as_str().unwrap() {
        "distinct_hosts" => ours["distinctHosts"] == true,
        "distinct_property" => among("distinctProperties", json!({"key": key, "limit": value})),
        _ => among(
            "constraints",
            json!({"key": key, "operator": spelled("operator", &theirs["Operand"]), "values": [value]}),
        ),
    }
}

#[test]
fn every_field_agrees_with_nomads_parser_and_its_json_gives_the_same_job() {
    let Some(files) = parsed() else { return };
    let mut comparison = Comparison::default();
    for (name, text, output) in files {
        let ours = job(&text);
        comparison.shape("job", serde_json::from_str::<Value>(&output).unwrap()["Job"].take(), &ours, &name);
        assert_eq!(job(&output), ours, "{name}");
    }
    assert_eq!(comparison.differences, [""; 0]);
    let all =
        SHAPES.iter().flat_map(|(shape, _)| rows(shape)).flat_map(|(shape, rows)| rows.map(move |row| (shape, row[0])));
    assert_eq!(Vec::from_iter(all.filter(|row| !comparison.used.contains(row))), [], "no file has these");
}
