//! Builds a tree that remembers lines and spellings, with aliases resolved and merge keys merged.

use std::borrow::Cow;
use std::collections::HashMap;
use std::rc::Rc;

use granit_parser::{ErrorKind, Event, Options, Parser, ScalarStyle, ScanError, StrInput, Tag};

use super::{SyntaxError, controls};
use crate::FieldPath;
use crate::problem::Step;

const MAX_DEPTH: usize = 64;
/// How many bytes aliases may add to one file. Counted as the tree is built, before anything is expanded.
const MAX_EXPANSION: usize = 16 << 20;
/// The parser holds this much of a list in brackets while it may still turn out to be a key.
const LONGEST_KEY: usize = 8 << 10;
pub(crate) const TOO_DEEP: &str = "nested more than 64 levels deep";
pub(crate) const TOO_EXPANSIVE: &str = "aliases expand this file beyond 16 MiB";
pub(crate) const TOO_MANY: &str = "the body has more than 131,072 values";
const _: () = assert!(crate::manifest::MOST_VALUES == 131_072, "the message names the limit");
/// What a value costs in memory besides its text.
const NODE_WEIGHT: usize = 64;

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub line: usize,
    pub(super) content: Content,
    weight: u32,
    height: u32,
}

/// A clone shares what it holds, so an alias costs nothing until the tree is converted.
#[derive(Clone, Debug)]
pub(super) enum Content {
    /// Written without quotes: its type depends on where it stands.
    Plain(Rc<str>),
    Quoted(Rc<str>),
    List(Rc<Vec<Node>>),
    Map(Rc<Vec<Entry>>),
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub key: Rc<str>,
    line: usize,
    pub value: Node,
}

impl Node {
    fn new(line: usize, content: Content) -> Self {
        let (own, children): (usize, Vec<&Node>) = match &content {
            Content::Plain(text) | Content::Quoted(text) => (text.len(), Vec::new()),
            Content::List(items) => (0, items.iter().collect()),
            Content::Map(entries) => {
                (entries.iter().map(|entry| entry.key.len()).sum(), entries.iter().map(|entry| &entry.value).collect())
            }
        };
        let weight = NODE_WEIGHT + own + children.iter().map(|child| child.weight as usize).sum::<usize>();
        let height = 1 + children.iter().map(|child| child.height).max().unwrap_or(0);
        Self { line, content, weight: weight.try_into().unwrap_or(u32::MAX), height }
    }

    pub fn text(&self) -> Option<&str> {
        match &self.content {
            Content::Plain(text) | Content::Quoted(text) => Some(text),
            _ => None,
        }
    }

    pub fn items(&self) -> Option<&[Node]> {
        if let Content::List(items) = &self.content { Some(items) } else { None }
    }

    pub fn is_map(&self) -> bool {
        matches!(self.content, Content::Map(_))
    }

    pub fn get(&self, key: &str) -> Option<&Node> {
        self.entry(key).map(|entry| &entry.value)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries().iter().map(|entry| &*entry.key)
    }

    fn entry(&self, key: &str) -> Option<&Entry> {
        self.entries().iter().find(|entry| *entry.key == *key)
    }

    fn entries(&self) -> &[Entry] {
        if let Content::Map(entries) = &self.content { entries } else { &[] }
    }

    /// The line of the value at `path`, or of its nearest ancestor that the file has.
    pub fn line_of(&self, path: &FieldPath) -> usize {
        let (mut node, mut line) = (self, self.line);
        for step in &path.0 {
            let next = match step {
                Step::Field(name) => node.entry(name).map(|entry| (&entry.value, entry.line)),
                Step::Item(index) => node.items().and_then(|items| items.get(*index)).map(|item| (item, item.line)),
            };
            let Some(found) = next else { break };
            (node, line) = found;
        }
        line
    }
}

pub(super) fn parse(text: &str, most_values: usize) -> Result<Vec<Node>, SyntaxError> {
    let mut options = Options::default();
    options.emit_comments = false;
    options.simple_key_max_lookahead = LONGEST_KEY;
    (options.emit_anchor_events, options.emit_unresolved_aliases) = (true, true);
    let hidden = controls::hide(text);
    let mut builder = Builder {
        text,
        parser: Parser::new_from_str_with_options(hidden.as_deref().unwrap_or(text), options),
        hides_controls: hidden.is_some(),
        anchor_names: HashMap::new(),
        anchors: HashMap::new(),
        expansion: 0,
        values_left: most_values,
        path: FieldPath::default(),
    };
    let mut documents = Vec::new();
    loop {
        match builder.next()? {
            (Event::StreamEnd, _) => return Ok(documents),
            (Event::StreamStart | Event::DocumentStart(..) | Event::DocumentEnd, _) => {}
            (event, line) => {
                let document = builder.value(event, line, 0)?;
                if !matches!(&document.content, Content::Plain(text) if super::convert::is_null(text)) {
                    documents.push(document);
                }
            }
        }
    }
}

struct Builder<'a> {
    text: &'a str,
    parser: Parser<'a, StrInput<'a>>,
    hides_controls: bool,
    /// The parser forgets them after each document, and files share them between documents.
    anchor_names: HashMap<Cow<'a, str>, usize>,
    anchors: HashMap<usize, Node>,
    expansion: usize,
    values_left: usize,
    path: FieldPath,
}

impl<'a> Builder<'a> {
    fn next(&mut self) -> Result<(Event<'a>, usize), SyntaxError> {
        while let Some(next) = self.parser.next() {
            let (event, span) = next.map_err(|error| explain(&error, self.text))?;
            let event = match event {
                Event::Anchor(id, name) => {
                    self.anchor_names.insert(name, id);
                    continue;
                }
                Event::UnresolvedAlias(name) => {
                    let cause = "no anchor has this alias's name; quote text that starts with \"*\"";
                    Event::Alias(*self.anchor_names.get(&name).ok_or_else(|| self.error(span.start.line(), cause))?)
                }
                // The parser spells what is left out as "~".
                Event::Scalar(_, ScalarStyle::Plain, id, tag) if span.is_empty() => {
                    Event::Scalar("".into(), ScalarStyle::Plain, id, tag)
                }
                Event::Scalar(text, style, id, tag) if self.hides_controls => {
                    Event::Scalar(controls::reveal(text), style, id, tag)
                }
                event => event,
            };
            return Ok((event, span.start.line()));
        }
        Ok((Event::StreamEnd, 0))
    }

    fn error(&self, line: usize, cause: impl Into<String>) -> SyntaxError {
        SyntaxError { line, problem: self.path.problem(cause) }
    }

    /// Any node but a key.
    fn value(&mut self, event: Event<'a>, line: usize, depth: usize) -> Result<Node, SyntaxError> {
        self.values_left = self.values_left.checked_sub(1).ok_or_else(|| SyntaxError::at(line, TOO_MANY))?;
        self.node(event, line, depth)
    }

    fn node(&mut self, event: Event<'a>, line: usize, depth: usize) -> Result<Node, SyntaxError> {
        let too_deep = || SyntaxError::at(line, TOO_DEEP);
        if depth > MAX_DEPTH {
            return Err(too_deep());
        }
        let (content, anchor) = match event {
            Event::Alias(anchor) => {
                let node = self.anchors.get(&anchor).cloned();
                let node = node.ok_or_else(|| self.error(line, "an alias cannot stand inside its own anchor"))?;
                self.expansion += node.weight as usize;
                if self.expansion > MAX_EXPANSION {
                    return Err(self.error(line, TOO_EXPANSIVE));
                }
                return if depth + node.height as usize > MAX_DEPTH { Err(too_deep()) } else { Ok(node) };
            }
            Event::Scalar(text, style, anchor, tag) => {
                let plain = !self.is_tagged_text(tag.as_deref(), line)? && style == ScalarStyle::Plain;
                (if plain { Content::Plain(text.into()) } else { Content::Quoted(text.into()) }, anchor)
            }
            Event::SequenceStart(_, anchor, tag) => {
                self.is_tagged_text(tag.as_deref(), line)?;
                (Content::List(shared(self.list(depth + 1)?)), anchor)
            }
            Event::MappingStart(_, anchor, tag) => {
                self.is_tagged_text(tag.as_deref(), line)?;
                (Content::Map(shared(self.map(depth + 1)?)), anchor)
            }
            _ => return Err(self.error(line, "the document ends in the middle of a value")),
        };
        let node = Node::new(line, content);
        if anchor != 0 {
            self.anchors.insert(anchor, node.clone());
        }
        Ok(node)
    }

    fn is_tagged_text(&self, tag: Option<&Tag>, line: usize) -> Result<bool, SyntaxError> {
        match tag.map(|tag| tag.suffix_in_namespace("tag:yaml.org,2002:").unwrap_or_default()).as_deref() {
            Some("str") => Ok(true),
            None | Some("int" | "float" | "bool" | "null" | "seq" | "map" | "merge") => Ok(false),
            Some(_) => {
                // It is not quoted, since it may be a password that starts with that sign.
                Err(self.error(line, "this tag is not supported; quote text that starts with \"!\""))
            }
        }
    }

    fn child(&mut self, step: Step, event: Event<'a>, line: usize, depth: usize) -> Result<Node, SyntaxError> {
        self.path.0.push(step);
        let node = self.value(event, line, depth)?;
        self.path.0.pop();
        Ok(node)
    }

    fn list(&mut self, depth: usize) -> Result<Vec<Node>, SyntaxError> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd, _) => return Ok(items),
                (event, line) => items.push(self.child(Step::Item(items.len()), event, line, depth)?),
            }
        }
    }

    fn map(&mut self, depth: usize) -> Result<Vec<Entry>, SyntaxError> {
        let (mut entries, mut merged) = (Vec::new(), Vec::new());
        let mut first_lines: HashMap<Rc<str>, usize> = HashMap::new();
        loop {
            let (key, line) = match self.next()? {
                (Event::MappingEnd, _) => break,
                (event, line) => (self.node(event, line, depth)?, line),
            };
            let (Content::Plain(name) | Content::Quoted(name)) = &key.content else {
                return Err(self.error(line, "a key must be text; quote text that holds \"{\""));
            };
            if let Some(first) = first_lines.insert(name.clone(), line) {
                let problem = self.path.field(name).problem(format!("duplicate key, first given on line {first}"));
                return Err(SyntaxError { line, problem });
            }
            let (event, value_line) = self.next()?;
            let value = self.child(Step::Field(name.to_string()), event, value_line, depth)?;
            if !matches!(&key.content, Content::Plain(text) if &**text == "<<") {
                entries.push(Entry { key: name.clone(), line, value });
                continue;
            }
            for source in value.items().unwrap_or(std::slice::from_ref(&value)) {
                let Content::Map(inherited) = &source.content else {
                    return Err(self.error(line, "\"<<\" merges a mapping or a list of mappings"));
                };
                merged.extend(inherited.iter().cloned());
            }
        }
        // A mapping's own keys win wherever they stand, and so does an earlier source over a later one.
        entries.extend(merged.into_iter().filter(|entry| first_lines.insert(entry.key.clone(), entry.line).is_none()));
        Ok(entries)
    }
}

fn shared<T>(mut parts: Vec<T>) -> Rc<Vec<T>> {
    parts.shrink_to_fit();
    Rc::new(parts)
}

/// Names the usual causes that the parser's own words hide.
fn explain(error: &ScanError, text: &str) -> SyntaxError {
    let line = error.marker().line().clamp(1, text.lines().count().max(1));
    // The parser may notice a fault one line early or late.
    let nearby = || text.lines().zip(1..).skip(line.saturating_sub(2)).take(3);
    let indented_with = |odd: char| {
        nearby().find(|(text, _)| text.chars().take_while(|c| c.is_whitespace()).any(|c| c == odd)).map(|(_, at)| at)
    };
    if let Some(line) = indented_with('\t') {
        return SyntaxError::at(line, "a tab is used as indentation; YAML allows only spaces");
    }
    if let Some(line) = indented_with('\u{a0}') {
        return SyntaxError::at(line, "a no-break space is used as indentation; YAML allows only plain spaces");
    }
    let line_with = |odd: &dyn Fn(&str) -> bool| nearby().find(|(text, _)| odd(text.trim_start())).map(|(_, at)| at);
    let lacks_space =
        |text: &str| !text.contains(' ') && text.split_once(':').is_some_and(|(_, value)| !value.is_empty());
    let is_about_colon = matches!(
        error.kind(),
        ErrorKind::SimpleKeyExpected | ErrorKind::InvalidMappingValueWhitespace | ErrorKind::InvalidColonPlacement
    );
    if let Some(line) = line_with(&|text| text.contains(":\u{a0}") || (is_about_colon && lacks_space(text))) {
        return SyntaxError::at(line, "a plain space must follow the colon");
    }
    let lacks_separator =
        matches!(error.kind(), ErrorKind::ExpectedFlowMappingSeparator | ErrorKind::ExpectedFlowSequenceSeparator);
    let in_brackets = lacks_separator && nearby().any(|(text, _)| text.contains("${"));
    let hint = if in_brackets { "; inside [ ] or { }, put ${NAME} in quotes" } else { "" };
    // The scanner has a limit of its own, which it can meet before the tree is that deep.
    if matches!(error.kind(), ErrorKind::RecursionLimitExceeded) {
        return SyntaxError::at(line, TOO_DEEP);
    }
    SyntaxError::at(line, format!("invalid YAML: {}{hint}", error.info()))
}
