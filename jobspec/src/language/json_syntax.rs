//! HCL's JSON syntax, `{"job": {"web": {...}}}`, turned into the syntax tree of the file that it stands for.
//!
//! JSON has one notation for a block, its labels and an object, so here the names of some blocks must be known.

use super::limits::Problem;
use super::number::Number;
use super::source::Source;
use super::syntax::{Attribute, Block, Body, Expression, Form, Name};
use super::value::Value;
use super::{parser, quoted};
use crate::json::document::{self, Content, Member, Node};
use crate::{Place, Remark};

const LABELLED: &[&str] = &[
    "action",
    "device",
    "dynamic",
    "envoy_gateway_bind_addresses",
    "group",
    "job",
    "port",
    "region",
    "secret",
    "target",
    "task",
    "variable",
    "volume",
];
const COMMENT: &str = "//";

/// Tells HCL's JSON syntax from the JSON of Nomad's API and from a manifest. The JSON need not be valid.
pub fn is_json_syntax(text: &str) -> bool {
    let (mut has_block, mut is_in_job) = (false, false);
    for key in document::outline(text) {
        match (key.depth, key.name) {
            (1, "apiVersion" | "kind") => return false,
            (1, name) => {
                is_in_job = name == "job";
                has_block |= key.opens && matches!(name, "job" | "variable" | "variables" | "locals");
            }
            // The API takes its wrapper in any case, but then the job's fields follow, and not its name.
            (2, name) if is_in_job && name != COMMENT && (!key.opens || name.eq_ignore_ascii_case("TaskGroups")) => {
                return false;
            }
            _ => {}
        }
    }
    has_block
}

pub fn job_file(source: &Source) -> Result<Body, Vec<Remark>> {
    read(source, "")
}

pub fn variable_file(source: &Source) -> Result<Body, Vec<Remark>> {
    read(source, "variables")
}

fn read(source: &Source, kind: &str) -> Result<Body, Vec<Remark>> {
    let root = document::parse(source).map_err(|error| vec![error])?;
    let mut reader = Reader::default();
    let body = reader.body(kind, &root);
    if reader.errors.is_empty() { Ok(body) } else { Err(reader.errors) }
}

#[derive(Default)]
struct Reader {
    errors: Vec<Remark>,
}

impl Reader {
    fn body(&mut self, kind: &str, object: &Node) -> Body {
        let mut body = Body::default();
        let mut names = std::collections::HashSet::new();
        for member in object.members().iter().filter(|member| member.key != COMMENT) {
            let Member { key, place, value } = member;
            if is_block(kind, member) {
                let is_labelled = LABELLED.contains(&key.as_str()) || (kind, key.as_str()) == ("task", "scaling");
                self.blocks(member, is_labelled, &mut body.blocks);
            } else if names.insert(key) {
                let value = self.attribute(kind, key, value);
                body.attributes.push(Attribute { name: key.as_str().into(), value, place: place.clone() });
            } else {
                self.errors.push(place.error(format!("{} is set twice", quoted(key))));
            }
        }
        body
    }

    fn blocks(&mut self, Member { key: kind, place, value }: &Member, is_labelled: bool, blocks: &mut Vec<Block>) {
        let mut add = |this: &mut Self, labels: Vec<Name>, bodies: &Node, place: &Place| {
            for object in bodies.one_or_many() {
                if !object.is_object() {
                    this.errors.push(object.place.error(format!("expected the body of a {} block", quoted(kind))));
                }
                let place = if bodies.is_object() { place } else { &object.place }.clone();
                blocks.push(Block {
                    kind: kind.as_str().into(),
                    labels: labels.clone(),
                    body: this.body(kind, object),
                    place,
                });
            }
        };
        if !is_labelled {
            return add(self, Vec::new(), value, place);
        }
        for named in value.one_or_many().iter().flat_map(Node::members) {
            add(self, vec![named.key.as_str().into()], &named.value, &named.place);
        }
    }

    fn attribute(&mut self, kind: &str, name: &str, value: &Node) -> Expression {
        match (kind, name, &value.content) {
            ("variable", "type", Content::Text(text)) | ("dynamic", "iterator", Content::Text(text)) => {
                self.or_null(parser::expression(text, &value.place))
            }
            _ => self.expression(value, !matches!(kind, "variable" | "variables")),
        }
    }

    fn expression(&mut self, Node { content, place }: &Node, has_templates: bool) -> Expression {
        let form = match content {
            Content::Null => Form::Literal(Value::Null),
            Content::Bool(truth) => Form::Literal(Value::Bool(*truth)),
            Content::Number(digits) => match Number::parse(digits) {
                Ok(number) => Form::Literal(Value::Number(number)),
                Err(Problem::Wrong(why) | Problem::OverLimit(why)) => return self.or_null(Err(place.error(why))),
            },
            Content::Text(text) => return self.text(text, place, has_templates),
            Content::List(items) => Form::Tuple(items.iter().map(|it| self.expression(it, has_templates)).collect()),
            Content::Object(members) => {
                let entry = |Member { key, place, value }: &Member| {
                    (self.text(key, place, has_templates), self.expression(value, has_templates))
                };
                Form::Object(members.iter().map(entry).collect())
            }
        };
        Expression { form, place: place.clone() }
    }

    fn text(&mut self, text: &str, place: &Place, is_template: bool) -> Expression {
        if is_template {
            return self.or_null(parser::template(text, place));
        }
        Expression { form: Form::Literal(text.into()), place: place.clone() }
    }

    fn or_null(&mut self, parsed: Result<Expression, Remark>) -> Expression {
        parsed.unwrap_or_else(|error| {
            let place = error.place.clone();
            self.errors.push(error);
            Expression { form: Form::Literal(Value::Null), place }
        })
    }
}

fn is_block(parent: &str, Member { key, value, .. }: &Member) -> bool {
    let objects = value.one_or_many();
    if !objects.iter().all(Node::is_object) {
        return false;
    }
    match (parent, key.as_str()) {
        ("config" | "policy" | "locals" | "variables", _) => false,
        ("variable", key) => key == "validation",
        ("dynamic", key) => key == "content",
        (_, "env" | "meta") => !value.is_object(),
        (_, key) => !objects.is_empty() || LABELLED.contains(&key),
    }
}
