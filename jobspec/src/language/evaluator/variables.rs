//! Variables: their declarations, their types, and the values that reach them from outside the file.
//!
//! Each source overrides those before it: the default, `NOMAD_VAR_*`, the variable files in order, `--var`.

use std::collections::BTreeMap;

use super::{Attempt, Evaluator, Failed, all};
use crate::Place;
use crate::language::syntax::{Attribute, Block, Body, Expression, Form, Name};
use crate::language::types::{Field, Type};
use crate::language::value::Value;
use crate::language::{Inputs, limits, parser, quoted, variable_file};

struct Variable<'a> {
    place: &'a Place,
    /// `None` if it has neither a `type` nor a default to take one from.
    of: Option<Type>,
    is_inferred: bool,
    value: Option<Attempt<Value>>,
}

type Variables<'a> = BTreeMap<Name, Variable<'a>>;

impl Evaluator<'_> {
    pub(super) fn set_variables(&mut self, file: &Body, inputs: &Inputs) {
        self.only_constants = true;
        let mut variables = self.declarations(file);
        for (name, text) in &inputs.environment {
            self.assign_text(&mut variables, name, text, &format!("NOMAD_VAR_{name}"));
        }
        let files = all(inputs.variable_files.iter().map(|(name, text)| self.assign_file(&mut variables, name, text)));
        let last_of_each: BTreeMap<_, _> = inputs.variables.iter().map(|(name, text)| (name, text)).collect();
        for (name, text) in last_of_each {
            self.assign_text(&mut variables, name, text, &format!("--var {name}"));
        }
        self.only_constants = false;
        for (name, Variable { place, value, .. }) in variables {
            let value = match value {
                Some(value) => value,
                // The file that could not be read may well set it.
                None if files.is_err() => Err(Failed),
                None => {
                    let ways = format!("--var {name}=VALUE, --var-file or NOMAD_VAR_{name}");
                    Err(self.fail(place, format!("the variable {name:?} has no value; set it with {ways}")))
                }
            };
            self.variables.insert(name, value);
        }
    }

    fn declarations<'b>(&mut self, file: &'b Body) -> Variables<'b> {
        let mut declared = Vec::new();
        for block in &file.blocks {
            if &*block.kind == "variables" {
                for Attribute { name, value, place } in self.definitions(block) {
                    declared.push((name, self.declare(name, place, None, Some(value))));
                }
            } else if &*block.kind == "variable"
                && let Ok(name) = self.variable_name(block)
            {
                let body = &block.body;
                self.allow_only(body, "a variable", &["type", "default", "description", "sensitive"], &["validation"]);
                declared.push((name, self.declare(name, &block.place, body.get("type"), body.get("default"))));
            }
        }
        let mut variables = Variables::new();
        for (name, variable) in declared {
            let place = variable.place;
            if let Some(Variable { place: first, .. }) = variables.insert(name.clone(), variable) {
                self.fail(place, format!("the variable {} is already declared on line {}", quoted(name), first.line));
            }
        }
        variables
    }

    fn variable_name<'b>(&mut self, block: &'b Block) -> Attempt<&'b Name> {
        let name = self.label(block)?;
        if !parser::is_name(name) {
            return Err(self.fail(&block.place, "a variable's name is of letters, digits, `_` and `-`, a letter first"));
        }
        Ok(name)
    }

    fn declare<'b>(
        &mut self,
        name: &str,
        place: &'b Place,
        of: Option<&Expression>,
        default: Option<&Expression>,
    ) -> Variable<'b> {
        let of = of.map(|of| self.type_of(of).unwrap_or(Type::Any));
        let mut variable = Variable { place, is_inferred: of.is_none(), of, value: None };
        if let Some(default) = default {
            let value = self.value(default);
            self.assign(&mut variable, value, &default.place, &format!("the default of {}", quoted(name)));
            if let (None, Some(Ok(default))) = (&variable.of, &variable.value) {
                variable.of = Type::shared_by([default]).ok();
            }
        }
        variable
    }

    fn assign(&mut self, variable: &mut Variable, value: Attempt<Value>, place: &Place, origin: &str) {
        let converted = value.and_then(|value| {
            let Some(of) = &variable.of else { return Ok(value) };
            let which = if variable.is_inferred { "the type of the default" } else { "the variable's type" };
            let converted =
                of.convert(&value).map_err(|problem| problem.within(format_args!("{origin} is not of {which}")));
            let converted = self.at(place, converted)?;
            self.spend(place, converted.size()).map(|()| converted)
        });
        variable.value = Some(converted);
    }

    /// Text and numbers are taken as typed. A value of any other type is written as in a file.
    fn assign_text(&mut self, variables: &mut Variables, name: &str, text: &str, origin: &str) {
        let Some(variable) = variables.get_mut(name) else { return };
        let place = variable.place;
        let parse = |this: &mut Self| {
            let expression = parser::expression(text, place).map_err(|error| this.fail(place, error.message))?;
            this.value(&expression)
        };
        let noted = self.remarks.len();
        let value = match variable.of {
            None | Some(Type::Text | Type::Number) => Ok(text.into()),
            Some(Type::Any) => Ok(self.quietly(parse).unwrap_or_else(|| text.into())),
            Some(_) => parse(self),
        };
        for remark in self.remarks.iter_mut().skip(noted) {
            remark.message = format!("{origin}: {}", remark.message);
        }
        self.assign(variable, value, place, origin);
    }

    fn assign_file(&mut self, variables: &mut Variables, file: &str, text: &str) -> Attempt<()> {
        let body = variable_file(file, text).map_err(|errors| {
            self.remarks.extend(errors);
            Failed
        })?;
        for Attribute { name, value, .. } in &body.attributes {
            if let Some(variable) = variables.get_mut(name) {
                let given = self.value(value);
                self.assign(variable, given, &value.place, &format!("the value of {}", quoted(name)));
            }
        }
        let blocks = body.blocks.iter();
        all(blocks.map(|it| Err::<(), _>(self.fail(&it.place, "a variable file holds only `name = value`")))).map(drop)
    }

    pub(super) fn validate_variables(&mut self, file: &Body) {
        for variable in file.blocks_of("variable") {
            let Some(name) = variable.labels.first() else { continue };
            for rule in variable.body.blocks_of("validation") {
                self.allow_only(&rule.body, "a validation", &["condition", "error_message"], &[]);
                let (Some(condition), Some(message)) = (rule.body.get("condition"), rule.body.get("error_message"))
                else {
                    self.fail(&rule.place, "a validation needs a `condition` and an `error_message`");
                    continue;
                };
                if let Ok(false) = self.value_as(condition, Value::to_bool)
                    && let Ok(message) = self.value_as(message, Value::to_text)
                {
                    self.fail(
                        &condition.place,
                        format!("the variable {} is not valid: {}", quoted(name), message.trim()),
                    );
                }
            }
        }
    }

    /// Reads an expression such as `list(string)` as a type.
    pub(super) fn type_of(&mut self, written: &Expression) -> Attempt<Type> {
        self.spend(&written.place, limits::STEP)?;
        match (written.as_name().map(|name| &**name), as_call(written)) {
            (Some("string"), _) => Ok(Type::Text),
            (Some("number"), _) => Ok(Type::Number),
            (Some("bool"), _) => Ok(Type::Bool),
            (Some("any"), _) => Ok(Type::Any),
            (_, Some(("list", [element]))) => Ok(Type::List(Box::new(self.type_of(element)?))),
            (_, Some(("set", [element]))) => Ok(Type::Set(Box::new(self.type_of(element)?))),
            (_, Some(("map", [element]))) => Ok(Type::Map(Box::new(self.type_of(element)?))),
            (_, Some(("tuple", [Expression { form: Form::Tuple(elements), .. }]))) => {
                all(elements.iter().map(|element| self.type_of(element))).map(Type::Tuple)
            }
            (_, Some(("object", [Expression { form: Form::Object(fields), .. }]))) => {
                let fields =
                    all(fields.iter().map(|(key, of)| Ok((self.value_as(key, Value::to_text)?, self.field(of)?))));
                Ok(Type::Object(fields?.into_iter().collect()))
            }
            _ => Err(self.fail(&written.place, "expected a type without quotes, such as `string` or `list(number)`")),
        }
    }

    fn field(&mut self, written: &Expression) -> Attempt<Field> {
        match as_call(written) {
            Some(("optional", _)) if !self.only_constants => {
                Err(self.fail(&written.place, "only a variable's type can have optional attributes"))
            }
            Some(("optional", [of])) => Ok(Field { of: self.type_of(of)?, default: Some(Value::Null) }),
            Some(("optional", [of, default])) => {
                let of = self.type_of(of)?;
                Ok(Field { default: Some(self.value_as(default, |default| of.convert(default))?), of })
            }
            _ => Ok(Field { of: self.type_of(written)?, default: None }),
        }
    }
}

fn as_call(expression: &Expression) -> Option<(&str, &[Expression])> {
    match &expression.form {
        Form::Call(call) => Some((&call.name, &call.arguments)),
        _ => None,
    }
}
