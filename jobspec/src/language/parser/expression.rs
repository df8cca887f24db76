//! Expressions, from the conditional down to the literal.

use super::{Parsed, Parser, kept};
use crate::language::limits::Problem;
use crate::language::number::Number;
use crate::language::syntax::{Call, Comprehension, Expression, Form, Loop, Name, Operator, Reference, Step};
use crate::language::value::Value;

/// The loosest first. Within a level, a sign comes before any that it begins with.
const PRECEDENCE: &[&[(&str, Operator)]] = &[
    &[("||", Operator::Or)],
    &[("&&", Operator::And)],
    &[("==", Operator::Equal), ("!=", Operator::NotEqual)],
    &[("<=", Operator::AtMost), (">=", Operator::AtLeast), ("<", Operator::Less), (">", Operator::Greater)],
    &[("+", Operator::Add), ("-", Operator::Subtract)],
    &[("*", Operator::Multiply), ("/", Operator::Divide), ("%", Operator::Remainder)],
];

impl Parser<'_> {
    pub(super) fn expression(&mut self) -> Parsed<Expression> {
        self.nested(|parser| {
            let condition = parser.operations(PRECEDENCE)?;
            if parser.accept("?") { parser.conditional(condition) } else { Ok(condition) }
        })
    }

    fn conditional(&mut self, condition: Expression) -> Parsed<Expression> {
        let place = condition.place.clone();
        let then = self.expression()?;
        self.require(":")?;
        Ok(Expression { form: Form::Conditional(Box::new([condition, then, self.expression()?])), place })
    }

    fn operations(&mut self, levels: &[&[(&str, Operator)]]) -> Parsed<Expression> {
        let Some((level, tighter)) = levels.split_first() else { return self.operand() };
        let first = self.operations(tighter)?;
        let mut others = Vec::new();
        while let Some((_, operator)) = level.iter().find(|(sign, _)| self.accept(sign)) {
            others.push((*operator, self.operations(tighter)?));
        }
        if others.is_empty() {
            return Ok(first);
        }
        Ok(Expression { place: first.place.clone(), form: Form::Operations(Box::new(first), others) })
    }

    fn operand(&mut self) -> Parsed<Expression> {
        self.skip_space();
        let place = self.place();
        for (sign, form) in [("-", Form::Negative as fn(_) -> _), ("!", Form::Not)] {
            if self.take(sign) {
                return Ok(Expression { form: form(Box::new(self.nested(Self::operand)?)), place });
            }
        }
        let term =
            if self.take("(") { self.enclosed(")")? } else { Expression { form: self.term()?, place: place.clone() } };
        let steps = self.steps()?;
        Ok(if steps.is_empty() { term } else { Expression { form: Form::Access(Box::new(term), steps), place } })
    }

    fn term(&mut self) -> Parsed<Form> {
        if self.take("[") {
            self.across_lines(Self::tuple)
        } else if self.take("{") {
            self.across_lines(Self::object)
        } else if self.take("\"") {
            self.quoted_template()
        } else if self.sees("<<") {
            self.heredoc()
        } else if self.digits_at(0) > 0 {
            self.number(self.number_length()).map(Form::Literal)
        } else {
            self.word()
        }
    }

    fn enclosed(&mut self, close: &str) -> Parsed<Expression> {
        self.across_lines(|parser| {
            let inner = parser.expression()?;
            parser.require(close).map(|()| inner)
        })
    }

    fn digits_at(&self, offset: usize) -> usize {
        self.rest().get(offset..).unwrap_or_default().bytes().take_while(u8::is_ascii_digit).count()
    }

    fn number_length(&self) -> usize {
        let mut length = self.digits_at(0);
        for marks in [&["."][..], &["e", "E", "e+", "E+", "e-", "E-"]] {
            let rest = self.rest().get(length..).unwrap_or_default();
            let mark = marks.iter().find(|mark| rest.starts_with(**mark) && self.digits_at(length + mark.len()) > 0);
            length += mark.map_or(0, |mark| mark.len() + self.digits_at(length + mark.len()));
        }
        length
    }

    fn number(&mut self, length: usize) -> Parsed<Value> {
        match Number::parse(self.rest().get(..length).unwrap_or_default()) {
            Ok(number) => {
                self.at += length;
                Ok(Value::Number(number))
            }
            Err(Problem::Wrong(message) | Problem::OverLimit(message)) => Err(self.place().error(message)),
        }
    }

    fn word(&mut self) -> Parsed<Form> {
        let start = self.at;
        let name = self.name("a value")?;
        let end = self.at;
        if self.accept("(") {
            return self.across_lines(|parser| parser.call(name));
        }
        match &*name {
            "true" | "false" => Ok(Form::Literal(Value::Bool(&*name == "true"))),
            "null" => Ok(Form::Literal(Value::Null)),
            _ => self.reference(name, start, end),
        }
    }

    fn reference(&mut self, root: Name, start: usize, mut end: usize) -> Parsed<Form> {
        let (mut steps, mut constant) = (Vec::new(), 0);
        while let Some(step) = self.step()? {
            let is_constant =
                matches!(step, Step::Attribute(_) | Step::Index(Expression { form: Form::Literal(_), .. }));
            if is_constant && constant == steps.len() {
                (constant, end) = (constant + 1, self.at);
            }
            steps.push(step);
        }
        Ok(Form::Reference(Box::new(Reference { root, steps, kept: kept::text(self.text, start..end, constant) })))
    }

    fn steps(&mut self) -> Parsed<Vec<Step>> {
        std::iter::from_fn(|| self.step().transpose()).collect()
    }

    fn step(&mut self) -> Parsed<Option<Step>> {
        if self.accept("[") {
            if self.across_lines(
                |parser| if parser.accept("*") { parser.require("]").map(|()| true) } else { Ok(false) },
            )? {
                return Ok(Some(Step::Splat(self.nested(Self::steps)?)));
            }
            return Ok(Some(Step::Index(self.enclosed("]")?)));
        }
        if !self.accept_dot() {
            return Ok(None);
        }
        if !self.accept("*") {
            return self.after_dot().map(Some);
        }
        // This older splat reaches only as far as the dots go: an index after them applies to its result.
        let mut steps = Vec::new();
        while self.accept_dot() {
            steps.push(self.after_dot()?);
        }
        Ok(Some(Step::Splat(steps)))
    }

    fn accept_dot(&mut self) -> bool {
        !self.sees("...") && self.take(".")
    }

    fn after_dot(&mut self) -> Parsed<Step> {
        self.skip_space();
        let place = self.place();
        match self.digits_at(0) {
            0 => self.name("a name after the dot").map(Step::Attribute),
            length => Ok(Step::Index(Expression { form: Form::Literal(self.number(length)?), place })),
        }
    }

    fn call(&mut self, name: Name) -> Parsed<Form> {
        let mut call = Call { name, arguments: Vec::new(), expands: false };
        while !self.accept(")") {
            call.arguments.push(self.expression()?);
            call.expands = self.accept("...");
            if !self.sees(")") && (call.expands || !self.accept(",")) {
                return Err(self.expected(if call.expands { "`)`" } else { "`,` or `)`" }));
            }
        }
        Ok(Form::Call(Box::new(call)))
    }

    fn tuple(&mut self) -> Parsed<Form> {
        if self.accept_word("for") {
            return self.comprehension("]");
        }
        let mut items = Vec::new();
        while !self.accept("]") {
            items.push(self.expression()?);
            if !self.accept(",") && !self.sees("]") {
                return Err(self.expected("`,` or `]`"));
            }
        }
        Ok(Form::Tuple(items))
    }

    fn object(&mut self) -> Parsed<Form> {
        if self.accept_word("for") {
            return self.comprehension("}");
        }
        self.spans_lines = false;
        let mut entries = Vec::new();
        loop {
            self.skip(true);
            if self.take("}") {
                return Ok(Form::Object(entries));
            }
            let key = self.key()?;
            if !self.accept("=") && !self.accept(":") {
                return Err(self.expected("`=`"));
            }
            entries.push((key, self.expression()?));
            if !self.accept(",") && !self.sees("\n") && !self.sees("}") {
                return Err(self.expected("`,`, `}` or the end of the line"));
            }
        }
    }

    /// A bare word is the key itself. In parentheses it is a reference.
    fn key(&mut self) -> Parsed<Expression> {
        let is_bare = !self.sees("(") && !self.sees("\"");
        let key = self.expression()?;
        let word = match &key.form {
            Form::Reference(reference) if is_bare && reference.steps.is_empty() => reference.root.clone(),
            Form::Reference(reference) if is_bare && reference.steps.len() == reference.kept.steps => {
                return Err(key.place.error("put this key in quotes, or in parentheses if it is a reference"));
            }
            Form::Literal(Value::Null) if is_bare => "null".into(),
            _ => return Ok(key),
        };
        Ok(Expression { form: Form::Literal(Value::Text(word)), place: key.place })
    }

    /// What follows the word `for`, in an expression or in a template.
    pub(super) fn loop_header(&mut self) -> Parsed<Loop> {
        let (mut key, mut value) = (None, self.name("a name after `for`")?);
        if self.accept(",") {
            key = Some(std::mem::replace(&mut value, self.name("a second name")?));
        }
        if !self.accept_word("in") {
            return Err(self.expected("`in`"));
        }
        Ok(Loop { key, value, collection: self.expression()? })
    }

    fn comprehension(&mut self, close: &str) -> Parsed<Form> {
        let over = self.loop_header()?;
        self.require(":")?;
        let key = if close == "}" { Some(self.enclosed("=>")?) } else { None };
        let value = self.expression()?;
        let groups = key.is_some() && self.accept("...");
        let condition = if self.accept_word("if") { Some(self.expression()?) } else { None };
        self.require(close)?;
        Ok(Form::For(Box::new(Comprehension { over, key, value, groups, condition })))
    }
}
