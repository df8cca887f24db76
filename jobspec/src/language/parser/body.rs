//! Attributes and blocks, and where to go on after one that is malformed.

use std::collections::HashMap;

use super::{Parsed, Parser, leading_name};
use crate::Place;
use crate::language::limits;
use crate::language::syntax::{Attribute, Block, Body, Form, Name};
use crate::language::value::Value;

const ODD_NAME: &str = "a name cannot be quoted or hold a dot here; in an object it can, as in `env = { \"a.b\" = 1 }`";

impl Parser<'_> {
    /// Reads up to the brace that closes the block at `opened`, or else to the end of the file.
    pub(super) fn body(&mut self, opened: Option<&Place>) -> Body {
        let mut body = Body::default();
        loop {
            self.skip(true);
            if opened.is_some() && self.take("}") {
                break;
            }
            if self.rest().is_empty() || self.errors.len() >= limits::REMARKS {
                // After another error, it may be we who lost count of the braces.
                if let Some(opened) = opened.filter(|_| self.errors.is_empty()) {
                    self.errors.push(opened.error("this block is not closed with `}`"));
                }
                self.at = self.text.len();
                break;
            }
            let start = self.at;
            let is_aftermath = !self.errors.is_empty() && self.sees("}");
            if let Err(error) = self.item(&mut body) {
                self.errors.extend((!is_aftermath).then_some(error));
                self.resume_after(start, opened.is_some());
            }
        }
        self.report_repeats(&body);
        body
    }

    fn item(&mut self, body: &mut Body) -> Parsed<()> {
        let place = self.place();
        if self.sees("\"") {
            return Err(place.error(ODD_NAME));
        }
        let name = self.name("an attribute or a block")?;
        if self.sees(".") {
            return Err(place.error(ODD_NAME));
        }
        if self.accept("=") {
            body.attributes.push(Attribute { name, value: self.expression()?, place });
        } else {
            body.blocks.push(self.block(name, place)?);
        }
        if self.sees("\n") || self.rest().is_empty() { Ok(()) } else { Err(self.expected("the end of the line")) }
    }

    fn block(&mut self, kind: Name, place: Place) -> Parsed<Block> {
        let mut labels = Vec::new();
        while !self.accept("{") {
            labels.push(self.label(if labels.is_empty() { "`=` or `{`" } else { "`{`" })?);
        }
        let body = self.nested(|parser| {
            if parser.sees("\n") || parser.sees("}") || parser.rest().is_empty() {
                return Ok(parser.body(Some(&place)));
            }
            parser.one_line_body()
        })?;
        Ok(Block { kind, labels, body, place })
    }

    fn label(&mut self, otherwise: &str) -> Parsed<Name> {
        let place = self.place();
        if !self.take("\"") {
            return self.name(otherwise);
        }
        match self.quoted_template()? {
            Form::Literal(Value::Text(label)) => Ok(label),
            _ => Err(place.error("a label cannot hold `${...}`; a `dynamic` block can compute its labels")),
        }
    }

    fn one_line_body(&mut self) -> Parsed<Body> {
        const ONE_ONLY: &str = "a block on one line holds one attribute and then `}`; give each a line of its own";
        let place = self.place();
        if self.sees("\"") {
            return Err(place.error(ODD_NAME));
        }
        let name = self.name("an attribute")?;
        if !self.accept("=") {
            return Err(self.place().error(ONE_ONLY));
        }
        let value = self.expression()?;
        if !self.accept("}") {
            return Err(self.place().error(ONE_ONLY));
        }
        Ok(Body { attributes: vec![Attribute { name, value, place }], blocks: Vec::new() })
    }

    fn report_repeats(&mut self, body: &Body) {
        let mut lines = HashMap::new();
        for Attribute { name, place, .. } in &body.attributes {
            if let Some(line) = lines.insert(name, place.line) {
                self.errors.push(place.error(format!("`{name}` is already set on line {line}")));
            }
        }
    }

    /// Finds the item after the one at `start` by indentation, since its brackets and quotes cannot be trusted. Where
    /// the file has none to go by, it gives up: that is better than errors that are not there.
    fn resume_after(&mut self, start: usize, is_in_block: bool) {
        let line_start = |at| self.text.get(..at).and_then(|before| before.rfind('\n')).map_or(0, |end| end + 1);
        let (first_line, last_line) = (line_start(start), line_start(self.at));
        let indentation = start - first_line;
        if is_in_block && indentation == 0 {
            self.at = self.text.len();
            return;
        }
        self.at = last_line;
        if last_line == first_line {
            self.next_line();
        }
        while !self.rest().is_empty() {
            let content = self.line().trim_start();
            let indented = self.line().len() - content.len();
            let name = leading_name(content);
            let after_name = content.get(name.len()..).unwrap_or_default().trim();
            let is_item = !name.is_empty() && (after_name.starts_with('=') || after_name.contains('{'));
            if (is_item && indented <= indentation) || (content.starts_with('}') && indented < indentation) {
                return;
            }
            self.next_line();
        }
    }
}
