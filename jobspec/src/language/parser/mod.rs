//! Parses HCL's own syntax. This file moves through the text; the others read bodies, expressions and templates.
//!
//! The `hcl-edit` crate would not do. It takes the indentation off a `<<-` heredoc while it parses, and not as Nomad
//! does where a line is blank or follows a `~}`, which changes the files that a job renders. It also stops at the first
//! error.

mod body;
mod expression;
mod kept;
mod template;

use super::limits;
use super::source::Source;
use super::syntax::{Body, Expression, Name};
use crate::{Place, Remark};

type Parsed<T> = Result<T, Remark>;

pub fn file(source: &Source) -> Result<Body, Vec<Remark>> {
    let locate = |offset| source.place(offset);
    let mut parser = Parser::new(source.text, &locate);
    let body = parser.body(None);
    if parser.errors.is_empty() { Ok(body) } else { Err(parser.errors) }
}

/// An expression that is not in a file of HCL, so that all its parts have the one `place`.
pub fn expression(text: &str, place: &Place) -> Parsed<Expression> {
    let locate = |_| place.clone();
    let mut parser = Parser::new(text, &locate);
    parser.spans_lines = true;
    let expression = parser.expression()?;
    parser.skip_space();
    if parser.rest().is_empty() { Ok(expression) } else { Err(parser.expected("the end of the value")) }
}

/// The content of a string in HCL's JSON syntax.
pub fn template(text: &str, place: &Place) -> Parsed<Expression> {
    let locate = |_| place.clone();
    Ok(Expression { form: Parser::new(text, &locate).bare_template()?, place: place.clone() })
}

pub fn is_name(text: &str) -> bool {
    !text.is_empty() && leading_name(text) == text
}

fn leading_name(text: &str) -> &str {
    if !text.starts_with(|first: char| first.is_alphabetic() || first == '_') {
        return "";
    }
    text.split(|next: char| !next.is_alphanumeric() && next != '_' && next != '-').next().unwrap_or_default()
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    locate: &'a dyn Fn(usize) -> Place,
    depth: usize,
    /// Within brackets and parentheses, the end of a line is only space.
    spans_lines: bool,
    errors: Vec<Remark>,
}

impl<'a> Parser<'a> {
    fn new(text: &'a str, locate: &'a dyn Fn(usize) -> Place) -> Self {
        Self { text, at: 0, locate, depth: 0, spans_lines: false, errors: Vec::new() }
    }

    fn rest(&self) -> &'a str {
        self.text.get(self.at..).unwrap_or_default()
    }

    /// What is left of the line, without its end.
    fn line(&self) -> &'a str {
        self.rest().split('\n').next().unwrap_or_default()
    }

    fn next_line(&mut self) {
        self.at = self.text.len().min(self.at + self.line().len() + 1);
    }

    fn place(&self) -> Place {
        (self.locate)(self.at)
    }

    fn skip_space(&mut self) {
        self.skip(self.spans_lines);
    }

    fn skip(&mut self, lines: bool) {
        loop {
            match self.rest().as_bytes() {
                [b' ' | b'\t' | b'\r', ..] => self.at += 1,
                [b'\n', ..] if lines => self.at += 1,
                [b'#', ..] | [b'/', b'/', ..] => self.at += self.line().len(),
                [b'/', b'*', ..] => match self.rest().get(2..).and_then(|comment| comment.find("*/")) {
                    Some(length) => self.at += length + 4,
                    None => {
                        self.errors.push(self.place().error("this comment is not closed with `*/`"));
                        self.at = self.text.len();
                    }
                },
                _ => return,
            }
        }
    }

    /// Takes `token` if it comes at once.
    fn take(&mut self, token: &str) -> bool {
        let found = self.rest().starts_with(token);
        self.at += if found { token.len() } else { 0 };
        found
    }

    fn sees(&mut self, token: &str) -> bool {
        self.skip_space();
        self.rest().starts_with(token)
    }

    /// Takes `token` if it comes after any space.
    fn accept(&mut self, token: &str) -> bool {
        self.skip_space();
        self.take(token)
    }

    fn accept_word(&mut self, word: &str) -> bool {
        self.skip_space();
        leading_name(self.rest()) == word && self.take(word)
    }

    fn require(&mut self, token: &str) -> Parsed<()> {
        if self.accept(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    fn name(&mut self, what: &str) -> Parsed<Name> {
        self.skip_space();
        match leading_name(self.rest()) {
            "" => Err(self.expected(what)),
            name if name.len() > limits::NAME_BYTES => Err(self.place().error("this name is too long")),
            name => {
                self.at += name.len();
                Ok(name.into())
            }
        }
    }

    fn expected(&self, what: &str) -> Remark {
        let found = match self.rest().chars().next() {
            None => "nothing more".into(),
            Some('\n') => "the end of the line".into(),
            Some('\'' | '“' | '”') => "a quote that HCL does not have: text goes between `\"`".into(),
            Some('"') => "`\"`".into(),
            Some(first) => match leading_name(self.rest()) {
                "" => format!("`{}`", first.escape_debug()),
                name => format!("`{}`", name.chars().take(40).collect::<String>()),
            },
        };
        self.place().error(format!("expected {what}, found {found}"))
    }

    fn descend(&mut self) -> Parsed<()> {
        self.depth += 1;
        if self.depth > limits::DEPTH {
            return Err(self.place().error(format!("this is nested more than {} deep", limits::DEPTH)));
        }
        Ok(())
    }

    /// Every cycle of calls in the parser passes through here.
    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        let outer = (self.depth, self.spans_lines);
        let parsed = self.descend().and_then(|()| parse(self));
        (self.depth, self.spans_lines) = outer;
        parsed
    }

    fn across_lines<T>(&mut self, parse: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        let outer = std::mem::replace(&mut self.spans_lines, true);
        let parsed = parse(self);
        self.spans_lines = outer;
        parsed
    }
}
