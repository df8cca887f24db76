//! JSON in which each key and value has its place.

use serde_json::Value;

use crate::language::source::Source;
use crate::{Place, Remark};

/// As deep as a value in HCL may be.
const DEPTH: usize = 64;

pub struct Node {
    pub content: Content,
    pub place: Place,
}

pub enum Content {
    Null,
    Bool(bool),
    /// As it is written.
    Number(String),
    Text(String),
    List(Vec<Node>),
    Object(Vec<Member>),
}

pub struct Member {
    pub key: String,
    pub place: Place,
    pub value: Node,
}

impl Node {
    pub fn is_object(&self) -> bool {
        matches!(self.content, Content::Object(_))
    }

    /// Empty unless this is an object.
    pub fn members(&self) -> &[Member] {
        if let Content::Object(members) = &self.content { members } else { &[] }
    }

    /// The elements of a list, or else the node itself.
    pub fn one_or_many(&self) -> &[Node] {
        if let Content::List(items) = &self.content { items } else { std::slice::from_ref(self) }
    }

    pub fn to_value(&self) -> Value {
        match &self.content {
            Content::Null => Value::Null,
            Content::Bool(truth) => (*truth).into(),
            Content::Number(digits) => digits.parse().map_or(Value::Null, Value::Number),
            Content::Text(text) => text.as_str().into(),
            Content::List(items) => items.iter().map(Self::to_value).collect(),
            Content::Object(members) => members.iter().map(|it| (it.key.as_str(), it.value.to_value())).collect(),
        }
    }
}

/// `serde_json` judges the text and words the errors, but keeps no places. For those, the valid text is walked again.
pub fn parse(source: &Source) -> Result<Node, Remark> {
    if let Err(error) = serde_json::from_str::<Value>(source.text) {
        let message = error.to_string();
        let reason = message.split(" at line ").next().unwrap_or_default();
        let offset = source.line_start(error.line()) + error.column().saturating_sub(1);
        return Err(source.place(offset).error(format!("this is not valid JSON: {reason}")));
    }
    let mut tokens = tokens(source.text).filter(|(_, token)| !matches!(*token, "," | ":"));
    node(source, &mut tokens, 0)?.ok_or_else(|| source.place(0).error("expected JSON"))
}

/// `None` at the end of a list or an object.
fn node<'a>(
    source: &Source,
    tokens: &mut impl Iterator<Item = (usize, &'a str)>,
    depth: usize,
) -> Result<Option<Node>, Remark> {
    let Some((offset, token)) = tokens.next() else { return Ok(None) };
    let place = source.place(offset);
    let mut inner = || node(source, tokens, depth + 1);
    let content = match token {
        "]" | "}" => return Ok(None),
        "[" | "{" if depth >= DEPTH => return Err(place.error(format!("this is nested more than {DEPTH} deep"))),
        "[" => Content::List(std::iter::from_fn(|| inner().transpose()).collect::<Result<_, _>>()?),
        "{" => {
            let mut members = Vec::new();
            while let Some(Node { content: Content::Text(key), place }) = inner()?
                && let Some(value) = inner()?
            {
                members.push(Member { key, place, value });
            }
            Content::Object(members)
        }
        "null" => Content::Null,
        "true" | "false" => Content::Bool(token == "true"),
        _ if token.starts_with('"') => Content::Text(serde_json::from_str(token).unwrap_or_default()),
        _ => Content::Number(token.into()),
    };
    Ok(Some(Node { content, place }))
}

/// Cuts any text into strings, punctuation and words, each with its offset.
fn tokens(text: &str) -> impl Iterator<Item = (usize, &str)> {
    const PUNCTUATION: [char; 7] = ['{', '}', '[', ']', ',', ':', '"'];
    let mut rest = text;
    std::iter::from_fn(move || {
        rest = rest.trim_start();
        let length = match rest.chars().next()? {
            '"' => string_length(rest),
            first if PUNCTUATION.contains(&first) => 1,
            _ => rest.find(|next: char| next.is_whitespace() || PUNCTUATION.contains(&next)).unwrap_or(rest.len()),
        };
        let offset = text.len() - rest.len();
        let (token, after) = rest.split_at_checked(length)?;
        rest = after;
        Some((offset, token))
    })
}

/// A string that is not closed ends with its line.
fn string_length(text: &str) -> usize {
    let mut is_escaped = false;
    for (at, byte) in text.bytes().enumerate().skip(1) {
        if byte == b'\n' || (byte == b'"' && !is_escaped) {
            return at + 1;
        }
        is_escaped = byte == b'\\' && !is_escaped;
    }
    text.len()
}

pub struct Key<'a> {
    pub name: &'a str,
    /// How many objects it is in.
    pub depth: usize,
    /// Whether its value is an object or a list.
    pub opens: bool,
}

/// The keys in a text that begins as a JSON object, however it goes on.
pub fn outline(text: &str) -> impl Iterator<Item = Key<'_>> {
    let text = if text.trim_start().starts_with('{') { text } else { "" };
    let (mut depth, mut before) = (0usize, ["", ""]);
    tokens(text).filter_map(move |(_, token)| {
        let [name, colon] = before;
        before = [colon, token];
        let key =
            (colon == ":").then(|| Key { name: name.trim_matches('"'), depth, opens: matches!(token, "{" | "[") });
        depth = (depth + usize::from(token == "{")).saturating_sub(usize::from(token == "}"));
        key
    })
}
