//! All of Drover's YAML.
//!
//! Reading goes through an event parser, because errors need lines and `1.10` needs its spelling, and `serde_yaml`
//! keeps neither. The parser is one that bounds how far it reads ahead, so a file is refused before all of it is in
//! memory. Writing is `serde_yaml`'s.

mod controls;
mod convert;
mod emit;
mod encoding;
mod tree;

pub use emit::to_string;
pub(crate) use tree::{Node, TOO_DEEP, TOO_EXPANSIVE, TOO_MANY};

/// Why a file is not YAML that can be read with certainty.
#[derive(Debug)]
pub(crate) struct SyntaxError {
    pub line: usize,
    pub problem: crate::Problem,
}

impl SyntaxError {
    fn at(line: usize, cause: impl Into<String>) -> Self {
        Self { line, problem: crate::FieldPath::default().problem(cause) }
    }
}

/// The documents of a file, empty ones left out. `most_values` bounds them all together.
pub(crate) fn documents(bytes: &[u8], most_values: usize) -> Result<Vec<Node>, SyntaxError> {
    tree::parse(&encoding::decode(bytes)?, most_values)
}

/// The text of a file in any encoding that a manifest may have.
pub fn decode_text(bytes: &[u8]) -> Result<String, String> {
    encoding::decode(bytes).map(String::from).map_err(|error| format!("line {}: {}", error.line, error.problem))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    fn read(text: &str) -> Result<Vec<Value>, String> {
        let documents = super::documents(text.as_bytes(), 6).map_err(|error| error.problem.cause)?;
        Ok(documents.iter().map(|tree| tree.to_json(&Value::Null, &mut Vec::new())).collect())
    }

    #[test]
    fn control_characters_stay_as_they_are() {
        let text = "\u{1b}[0m\u{7f}\u{90}\u{ffff}";
        assert_eq!(read(&format!("a: {text}\nb: \"{text}\"")), Ok(vec![json!({"a": text, "b": text})]));
        assert_eq!(read("a: \u{10ff1b}"), Ok(vec![json!({"a": "\u{10ff1b}"})]));
        assert!(read("a: \"\u{1b}\\U0010ff1b\"").is_err());
    }

    #[test]
    fn an_alias_may_name_an_anchor_of_an_earlier_document() {
        assert_eq!(read("&x a\n---\n&y b\n---\n[*x, *y]"), Ok(vec![json!("a"), json!("b"), json!(["a", "b"])]));
        assert!(read("a: *x").unwrap_err().contains("no anchor"));
    }

    #[test]
    fn values_are_counted_over_all_documents_and_keys_are_not() {
        assert!(read("{a: 1, b: 2}\n---\n[1, 2]").is_ok() && read("{a: 1, b: 2}\n---\n[1, 2, 3]").is_err());
    }
}
