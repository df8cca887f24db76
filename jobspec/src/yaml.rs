//! Writes a draft as a person would: short things on one line, and text of several lines as a block.

use serde_json::Value;

use crate::draft::{Content, Draft};

const WIDTH: usize = 110;
/// The parts of a job, which are always spelled out.
const SECTIONS: [&str; 3] = ["spec", "groups", "tasks"];

pub fn write(draft: &Draft) -> String {
    let mut out = String::new();
    block(draft, 0, false, &mut out);
    out
}

/// The present line is begun already if it `is_item`.
fn block(draft: &Draft, indent: usize, is_item: bool, out: &mut String) {
    let Content::Map(fields) = &draft.value else { return };
    for (position, (name, field)) in fields.iter().enumerate() {
        *out += &format!("{}{}:", " ".repeat(if is_item && position == 0 { 0 } else { indent }), scalar(name, false));
        value(field, indent, SECTIONS.contains(&&**name), false, out);
    }
}

/// After a key or a dash that stands at `indent`.
fn value(draft: &Draft, indent: usize, is_section: bool, is_item: bool, out: &mut String) {
    let room = WIDTH.saturating_sub(out.len() - out.rfind('\n').map_or(0, |at| at + 1));
    let inner = indent + 2;
    match (&draft.value, flow(draft, 2).filter(|line| line.len() < room && !is_section)) {
        (Content::Scalar(Value::String(text)), _) if suits_a_block(text) => literal(text, inner, out),
        (Content::Scalar(Value::String(text)), _) => *out += &format!(" {}\n", scalar(text, false)),
        (Content::Scalar(other), _) => *out += &format!(" {other}\n"),
        (_, Some(line)) => *out += &format!(" {line}\n"),
        (Content::List(items), _) if items.is_empty() => *out += " []\n",
        (Content::Map(fields), _) if fields.is_empty() => *out += " {}\n",
        (Content::List(items), _) => {
            out.push('\n');
            for item in items {
                *out += &format!("{}-", " ".repeat(inner));
                value(item, inner, is_section, true, out);
            }
        }
        (Content::Map(_), _) => {
            out.push(if is_item { ' ' } else { '\n' });
            block(draft, inner, is_item, out);
        }
    }
}

/// `None` if it is nested too deeply for one line, or has text that is better off as a block.
fn flow(draft: &Draft, depth: usize) -> Option<String> {
    let joined = |parts: Option<Vec<String>>| parts.map(|parts| parts.join(", "));
    match &draft.value {
        Content::Scalar(Value::String(text)) => {
            (!text.contains('\n') && text.len() < WIDTH).then(|| scalar(text, true))
        }
        Content::Scalar(other) => Some(other.to_string()),
        _ if depth == 0 => None,
        Content::List(items) if items.len() > 1 && items.iter().any(|it| matches!(it.value, Content::Map(_))) => None,
        Content::List(items) => {
            joined(items.iter().map(|it| flow(it, depth - 1)).collect()).map(|it| format!("[{it}]"))
        }
        Content::Map(fields) => {
            let field =
                |(name, it): (&String, &Draft)| Some(format!("{}: {}", scalar(name, true), flow(it, depth - 1)?));
            joined(fields.iter().map(field).collect()).map(|it| format!("{{{it}}}"))
        }
    }
}

/// What YAML does not print, or takes for the end of a line.
fn needs_escape(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

fn suits_a_block(text: &str) -> bool {
    text.contains('\n') && !text.trim().is_empty() && !text.contains(|c| needs_escape(c) && !"\n\t".contains(c))
}

fn literal(text: &str, indent: usize, out: &mut String) {
    let body = text.strip_suffix('\n');
    let ending = body.map_or("-", |body| if body.ends_with('\n') { "+" } else { "" });
    let is_indented = text.trim_start_matches('\n').starts_with([' ', '\t']);
    *out += &format!(" |{}{ending}\n", if is_indented { "2" } else { "" });
    for line in body.unwrap_or(text).split('\n') {
        *out += &format!("{}{line}\n", " ".repeat(if line.is_empty() { 0 } else { indent }));
    }
}

fn scalar(text: &str, is_in_flow: bool) -> String {
    let is_plain = || drover_schemas::yaml::to_string(&text.into()).is_ok_and(|it| it.strip_suffix('\n') == Some(text));
    // Within brackets, readers disagree about these.
    let is_delicate = is_in_flow && (text.contains([',', '[', ']', '{', '}', ':', '?']) || text == "-");
    if text.contains(needs_escape) {
        let escaped = |c: char| if needs_escape(c) { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() };
        return Value::from(text).to_string().chars().map(escaped).collect();
    }
    match !is_delicate && is_plain() {
        true => text.into(),
        false if text.contains(['"', '\\']) => format!("'{}'", text.replace('\'', "''")),
        false => format!("\"{text}\""),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;
    use crate::Place;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]
        #[test]
        fn any_text_is_read_back_as_it_was(text in r#"([-a1 \t\n\n#:'"\\{}\[\],?|>&*!%@.~=<]|no|null|---|\r|é|\u{85}|\u{feff}|\u{2028}|😀){0,9}"#) {
            let at = || Draft::new(&Place::default());
            let config = at().and("command", "c").and("args", vec![&*text]);
            let task = at().and("name", "t").and("driver", "exec").and("config", config);
            let task = task.and("env", at().and("A", &*text)).and("meta", at().and("B", &*text).and("C", "\n".repeat(2) + "x"));
            let group = at().and("name", "g").and("tasks", vec![task]);
            let job = at().and("apiVersion", "drover.dev/v1").and("kind", "Job").and("metadata", at().and("name", "j"));
            let job = job.and("spec", at().and("groups", vec![group]));
            let yaml = write(&job);
            let ours = drover_schemas::manifest::read(yaml.as_bytes()).map(|mut all| all.remove(0).object);
            prop_assert_eq!(ours, Ok(job.to_json()), "{}", yaml);
            prop_assert_eq!(serde_yaml::from_str::<Value>(&yaml).ok(), Some(json!(job.to_json())), "{}", yaml);
        }
    }
}
