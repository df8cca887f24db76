//! Reads the result of a template with `env`.

use std::collections::BTreeMap;

/// Lines of `NAME=VALUE`. A value in double quotes is a JSON string, and one in single quotes is taken as it is.
pub fn variables(text: &str, is_like_nomad: bool) -> Result<BTreeMap<String, String>, String> {
    let lines = text.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
    let read = |(line, number): (&str, u32)| {
        variable(line, is_like_nomad).map_err(|cause| format!("line {number} of its result {cause}"))
    };
    lines.map(read).collect()
}

fn variable(line: &str, is_like_nomad: bool) -> Result<(String, String), &'static str> {
    let (name, value) = line.strip_prefix("export ").unwrap_or(line).split_once('=').ok_or("is not NAME=VALUE")?;
    let (name, value) = (name.trim(), value.trim());
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-/".contains(c)) {
        return Err("has no valid name");
    }
    let is_rest_empty = |rest: &str| rest.is_empty() || rest.trim_start().starts_with('#');
    let value = match value.chars().next() {
        _ if is_like_nomad => joined(value),
        Some('"') => {
            let mut values = serde_json::Deserializer::from_str(value).into_iter::<String>();
            values.next().and_then(Result::ok).filter(|_| is_rest_empty(&value[values.byte_offset()..]))
        }
        Some('\'') => {
            value[1..].split_once('\'').filter(|(_, rest)| is_rest_empty(rest)).map(|(inner, _)| inner.into())
        }
        _ => Some(value.to_owned()),
    };
    let value = value.ok_or("has unbalanced quotes or an unknown escape; toJSON quotes any value")?;
    if value.contains('\0') { Err("has a NUL character") } else { Ok((name.into(), value)) }
}

/// To Nomad a value is any row of plain and quoted parts, up to a comment.
fn joined(mut rest: &str) -> Option<String> {
    let mut value = String::new();
    loop {
        let (plain, after) = rest.split_at(rest.find(['"', '\'', '#']).unwrap_or(rest.len()));
        let (quoted, length) = match after.chars().next() {
            Some('"') => {
                let mut values = serde_json::Deserializer::from_str(after).into_iter::<String>();
                (values.next()?.ok()?, values.byte_offset())
            }
            Some('\'') => after[1..].split_once('\'').map(|(inner, _)| (inner.to_owned(), inner.len() + 2))?,
            _ => return Some(value + plain.trim_end()),
        };
        (value, rest) = (value + plain + &quoted, &after[length..]);
    }
}
