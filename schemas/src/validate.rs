//! Checks objects against a JSON Schema, and words the failures for people.
//!
//! A message never repeats the value of a free-text field, which may be a secret.

use jsonschema::error::ValidationErrorKind as Failure;
use jsonschema::{ValidationError, Validator};
use k8s_openapi::ByteString;
use serde_json::{Value, json};

use crate::problem::suggestion;
use crate::schema::{self, allows};
use crate::{Count, Cpu, Duration, FieldPath, IndexSet, Memory, Problem, Step, Time};

pub(crate) const MAX_PROBLEMS: usize = 50;
/// The validator collects all errors before it gives any, so in an object of more values only the first is sought.
const EXPLAINED_IN_FULL: usize = 10_000;

type Format = fn(&str) -> Result<(), String>;

const FORMATS: [(&str, Format); 7] = [
    ("count", |text| text.parse::<Count>().map(drop)),
    ("cpu", |text| text.parse::<Cpu>().map(drop)),
    ("memory", |text| text.parse::<Memory>().map(drop)),
    ("timespan", |text| text.parse::<Duration>().map(drop)),
    ("date-time", |text| text.parse::<Time>().map(drop)),
    ("index-ranges", |text| text.parse::<IndexSet>().map(drop)),
    ("byte", |text| serde_json::from_value::<ByteString>(json!(text)).map(drop).map_err(|_| "is not base64".into())),
];

pub(crate) struct Checker {
    schema: Value,
    validator: Validator,
}

impl Checker {
    pub fn new(schema: Value) -> Self {
        let options = FORMATS.into_iter().fold(jsonschema::options(), |options, (name, parse)| {
            options.with_format(name, move |text| parse(text).is_ok())
        });
        let validator = options.should_validate_formats(true).build(&schema).expect("generated schemas are valid");
        Self { schema, validator }
    }

    pub fn schema(&self) -> &Value {
        &self.schema
    }

    pub fn check(&self, object: &mut Value) -> Result<(), Vec<Problem>> {
        if self.validator.is_valid(object) {
            return Ok(());
        }
        drop_nulls(object, &self.schema);
        let errors: Vec<ValidationError<'_>> = match count_values(object) {
            ..=EXPLAINED_IN_FULL => self.validator.iter_errors(object).collect(),
            _ => self.validator.validate(object).err().into_iter().collect(),
        };
        let explained = errors.iter().flat_map(|error| self.explain(error, object));
        let mut problems: Vec<Problem> = explained.take(MAX_PROBLEMS).collect();
        // A misspelled field is also a missing one, and a wrong type also breaks other keywords: say each once.
        let misspelled: Vec<Problem> = problems.iter().filter(|p| p.cause.starts_with(UNKNOWN)).cloned().collect();
        problems.retain(|problem| problem.cause != MISSING || !misspelled.iter().any(|typo| means(typo, problem)));
        problems.dedup_by(|later, earlier| later.path == earlier.path);
        if problems.is_empty() { Ok(()) } else { Err(problems) }
    }

    pub fn drop_unknown_fields(&self, object: &mut Value) -> Vec<FieldPath> {
        let mut dropped = Vec::new();
        // The paths cost more than the search, and are seldom needed.
        if has_unknown(object, &self.schema) {
            drop_unknown(object, &self.schema, &mut FieldPath::default(), &mut dropped);
        }
        dropped
    }

    fn explain(&self, error: &ValidationError<'_>, object: &Value) -> Vec<Problem> {
        let (path, schema) = self.follow(error.instance_path().as_str(), object);
        let found = error.instance().as_ref();
        let cause = match error.kind() {
            Failure::AdditionalProperties { unexpected } => {
                let valid: Vec<&str> = schema["properties"].as_object().into_iter().flatten().map(|p| &**p.0).collect();
                let unknown =
                    |name: &String| path.field(name).problem(format!("{UNKNOWN}; {}", suggestion(name, &valid)));
                return unexpected.iter().take(MAX_PROBLEMS).map(unknown).collect();
            }
            Failure::Required { property } => {
                return vec![path.field(property.as_str().unwrap_or_default()).problem(MISSING)];
            }
            Failure::Enum { options } if found.is_string() => {
                let valid: Vec<&str> = options.as_array().into_iter().flatten().filter_map(Value::as_str).collect();
                format!("unknown value {found}; {}", suggestion(found.as_str().unwrap_or_default(), &valid))
            }
            Failure::Type { .. } | Failure::Enum { .. } | Failure::Format { .. } => wrong_form(found, schema),
            Failure::Minimum { limit } if limit == 0 => format!("{found} is negative; it must be 0 or more"),
            Failure::Minimum { limit } => format!("{found} is too small; it must be at least {limit}"),
            Failure::Maximum { limit } => format!("{found} is too large; it must be at most {limit}"),
            Failure::MinItems { limit } => format!("needs at least {limit} entry"),
            Failure::MaxItems { limit } => format!("can have at most {limit} entries"),
            _ => error.masked().to_string(),
        };
        vec![path.problem(cause)]
    }

    /// The field path of a JSON pointer into `object`, and the schema that holds there.
    fn follow(&self, pointer: &str, mut object: &Value) -> (FieldPath, &Value) {
        let (mut path, mut schema) = (FieldPath::default(), &self.schema);
        for token in pointer.split('/').skip(1) {
            let name = token.replace("~1", "/").replace("~0", "~");
            (path, schema, object) = match name.parse::<usize>() {
                Ok(index) if object.is_array() => (path.item(index), &schema["items"], &object[index]),
                _ => (path.field(&name), schema::field(schema, &name), &object[&name]),
            };
        }
        (path, schema)
    }
}

pub(crate) fn rules_out(schema: &Value, json_type: &str) -> bool {
    schema.get("type").is_some() && !allows(schema, json_type)
}

pub(crate) fn empty_misplaced(value: &mut Value, schema: &Value) {
    match value {
        Value::Array(items) if rules_out(schema, "array") => *items = Vec::new(),
        Value::Object(fields) if rules_out(schema, "object") => *fields = Default::default(),
        Value::Array(items) => items.iter_mut().for_each(|item| empty_misplaced(item, &schema["items"])),
        Value::Object(fields) => {
            fields.iter_mut().for_each(|(name, field)| empty_misplaced(field, schema::field(schema, name)));
        }
        _ => {}
    }
}

/// With the value itself.
pub fn count_values(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(count_values).sum(),
        Value::Object(fields) => fields.values().map(count_values).sum(),
        _ => 0,
    }
}

const UNKNOWN: &str = "unknown field";
const MISSING: &str = "required field is missing";

/// Whether `typo` suggests the very field that is `missing`.
fn means(typo: &Problem, missing: &Problem) -> bool {
    match (typo.path.0.split_last(), missing.path.0.split_last()) {
        (Some((_, typo_parent)), Some((crate::problem::Step::Field(name), parent))) => {
            typo_parent == parent && typo.cause.ends_with(&format!("{name:?}?"))
        }
        _ => false,
    }
}

fn wrong_form(found: &Value, schema: &Value) -> String {
    let spelled = match found {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    };
    let format = FORMATS.iter().find(|(name, _)| schema["format"] == *name);
    if let Some(Err(cause)) = format.zip(spelled).map(|((_, parse), text)| parse(&text)) {
        return cause;
    }
    const WORDS: [(&str, &str); 6] = [
        ("string", "text"),
        ("integer", "a whole number"),
        ("number", "a number"),
        ("boolean", "true or false"),
        ("array", "a list"),
        ("object", "a mapping"),
    ];
    let expected = WORDS.iter().find(|(name, _)| allows(schema, name)).map_or("another type", |(_, word)| word);
    let hint = match found {
        Value::Array(_) if expected == "text" => "; give one value here, and a command's arguments in args",
        Value::Object(_) | Value::Null | Value::Number(_) | Value::Bool(_) if expected == "text" => {
            "; put it in quotes"
        }
        Value::String(text) if serde_json::from_str::<Value>(text).is_ok() => "; remove the quotes",
        _ => "",
    };
    let found = match found {
        Value::Null => "no value",
        Value::Bool(_) => "a boolean",
        Value::Number(number) if number.is_f64() => "a fraction",
        Value::Number(_) => "a number",
        Value::String(_) => "text",
        Value::Array(_) => "a list",
        Value::Object(_) => "a mapping",
    };
    format!("expected {expected}, found {found}{hint}")
}

/// Removes the fields that are `null`. In a map or a list, and as an unknown field, a `null` stays and is refused.
fn drop_nulls(value: &mut Value, schema: &Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|name, field| !field.is_null() || schema["properties"].get(name).is_none());
            fields.iter_mut().for_each(|(name, field)| drop_nulls(field, schema::field(schema, name)));
        }
        Value::Array(items) => items.iter_mut().for_each(|item| drop_nulls(item, &schema["items"])),
        _ => {}
    }
}

fn is_known(name: &str, schema: &Value) -> bool {
    schema.get("properties").is_none_or(|properties| properties.get(name).is_some())
}

fn has_unknown(value: &Value, schema: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.iter().any(|(name, field)| {
            !is_known(name, schema)
                || ((field.is_object() || field.is_array()) && has_unknown(field, schema::field(schema, name)))
        }),
        Value::Array(items) => items.iter().any(|item| has_unknown(item, &schema["items"])),
        _ => false,
    }
}

fn drop_unknown(value: &mut Value, schema: &Value, path: &mut FieldPath, dropped: &mut Vec<FieldPath>) {
    match value {
        Value::Object(fields) => fields.retain(|name, field| {
            let known = is_known(name, schema);
            if known {
                let schema = schema::field(schema, name);
                path.within(Step::Field(name.clone()), |path| drop_unknown(field, schema, path, dropped));
            } else if dropped.len() < MAX_PROBLEMS {
                dropped.push(path.field(name));
            }
            known
        }),
        Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                path.within(Step::Item(index), |path| drop_unknown(item, &schema["items"], path, dropped));
            }
        }
        _ => {}
    }
}
