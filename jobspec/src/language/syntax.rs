//! A file as it is written, before anything is evaluated.
//!
//! Runs of operators and of steps are lists, so the tree is no deeper than the text's brackets.

use std::rc::Rc;

use super::value::Value;
use crate::Place;

pub type Name = Rc<str>;

#[derive(Default)]
pub struct Body {
    pub attributes: Vec<Attribute>,
    pub blocks: Vec<Block>,
}

pub struct Attribute {
    pub name: Name,
    pub value: Expression,
    pub place: Place,
}

pub struct Block {
    pub kind: Name,
    pub labels: Vec<Name>,
    pub body: Body,
    pub place: Place,
}

pub struct Expression {
    pub form: Form,
    pub place: Place,
}

pub enum Form {
    Literal(Value),
    Template(Vec<Part>),
    Tuple(Vec<Expression>),
    Object(Vec<(Expression, Expression)>),
    Reference(Box<Reference>),
    Access(Box<Expression>, Vec<Step>),
    Call(Box<Call>),
    Negative(Box<Expression>),
    Not(Box<Expression>),
    /// Operators of equal precedence, applied from the left.
    Operations(Box<Expression>, Vec<(Operator, Expression)>),
    /// The condition and its two results.
    Conditional(Box<[Expression; 3]>),
    For(Box<Comprehension>),
}

pub struct Reference {
    pub root: Name,
    pub steps: Vec<Step>,
    /// What stands in for the reference if nothing in the file is called `root`.
    pub kept: Kept,
}

pub struct Kept {
    pub text: Rc<str>,
    /// How many of the reference's steps the text covers.
    pub steps: usize,
    pub repeats_brace: bool,
}

pub enum Step {
    Attribute(Name),
    Index(Expression),
    /// The steps to take from each element.
    Splat(Vec<Step>),
}

pub struct Call {
    pub name: Name,
    pub arguments: Vec<Expression>,
    /// Whether `...` follows the last argument.
    pub expands: bool,
}

/// `for key, value in collection`
pub struct Loop {
    pub key: Option<Name>,
    pub value: Name,
    pub collection: Expression,
}

pub struct Comprehension {
    pub over: Loop,
    /// Present if the result is an object.
    pub key: Option<Expression>,
    pub value: Expression,
    /// Whether `...` gathers the values of equal keys.
    pub groups: bool,
    pub condition: Option<Expression>,
}

pub enum Part {
    Text(String),
    Interpolation(Expression),
    If(Expression, Vec<Part>, Vec<Part>),
    For(Loop, Vec<Part>),
}

#[derive(Clone, Copy)]
pub enum Operator {
    Or,
    And,
    Equal,
    NotEqual,
    AtMost,
    AtLeast,
    Less,
    Greater,
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

impl Body {
    pub fn get(&self, name: &str) -> Option<&Expression> {
        self.attributes.iter().find(|attribute| &*attribute.name == name).map(|attribute| &attribute.value)
    }

    pub fn blocks_of<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Block> {
        self.blocks.iter().filter(move |block| &*block.kind == kind)
    }
}

impl Expression {
    /// The word, if that is all the expression is.
    pub fn as_name(&self) -> Option<&Name> {
        match &self.form {
            Form::Reference(reference) if reference.steps.is_empty() => Some(&reference.root),
            _ => None,
        }
    }
}
