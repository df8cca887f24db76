//! Writes YAML that readers of versions 1.1 and 1.2 take the same way.

use serde_json::Value;

/// `serde_yaml` leaves `yes`, `1_000` and `12:30` bare, and cannot be told to quote. So such a string gets a
/// suffix with a control character, which forces double quotes, and the suffix is cut from the output.
pub fn to_string(value: &Value) -> Result<String, serde_yaml::Error> {
    let content = value.to_string();
    let marker = (0u64..).map(|n| format!("quote{n}me")).find(|marker| !content.contains(marker)).unwrap_or_default();
    let text = serde_yaml::to_string(&marked(value, &format!("\0{marker}")))?;
    Ok(text.replace(&format!("\\0{marker}"), ""))
}

fn marked(value: &Value, suffix: &str) -> Value {
    let mark = |text: &String| if is_ambiguous(text) { format!("{text}{suffix}") } else { text.clone() };
    match value {
        Value::String(text) => Value::String(mark(text)),
        Value::Array(items) => items.iter().map(|item| marked(item, suffix)).collect(),
        Value::Object(fields) => fields.iter().map(|(name, field)| (mark(name), marked(field, suffix))).collect(),
        other => other.clone(),
    }
}

fn is_ambiguous(text: &str) -> bool {
    let numeric = text.trim_start_matches(['+', '-', '.']).starts_with(|c: char| c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_digit() || "+-._:eTZ".contains(c));
    numeric || super::convert::boolean(text).is_some() || matches!(text, "<<" | "=")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn text_that_another_reader_would_retype_is_quoted() {
        let value = json!({"on": "no", "a": ["1_000", "12:30", "1.10", "128Mi", "quote0me", true, 7]});
        let expected = "\"on\": \"no\"\na:\n- \"1_000\"\n- \"12:30\"\n- \"1.10\"\n- 128Mi\n- quote0me\n- true\n- 7\n";
        assert_eq!(super::to_string(&value).unwrap(), expected);
    }
}
