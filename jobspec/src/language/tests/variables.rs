use serde_json::json;

use super::*;
use crate::language::assigned_in;

fn pairs(pairs: &[(&str, &str)]) -> Vec<(String, String)> {
    pairs.iter().map(|(name, text)| (name.to_string(), text.to_string())).collect()
}

fn variable(body: &str, inputs: &Inputs) -> Result<Value, Vec<String>> {
    first_value(&format!("variable \"a\" {{\n{body}\n}}\n{}", job_with("var.a")), inputs)
}

fn given(text: &str) -> Inputs {
    Inputs { variables: pairs(&[("a", text)]), ..Inputs::default() }
}

#[test]
fn each_source_overrides_those_before_it() {
    let mut inputs = Inputs::default();
    let value = |inputs: &Inputs| variable(r#"default = "default""#, inputs).unwrap();
    assert_eq!(value(&inputs), "default");
    inputs.environment = pairs(&[("a", "environment"), ("undeclared", "[")]);
    assert_eq!(value(&inputs), "environment");
    inputs.variable_files = pairs(&[("one.hcl", "a = \"one\"\nundeclared = 1"), ("two.json", r#"{"a": "${two}"}"#)]);
    assert_eq!(value(&inputs), "${two}");
    inputs.variables = pairs(&[("a", "first"), ("a", "last"), ("undeclared", "[")]);
    assert_eq!(value(&inputs), "last");
}

#[test]
fn text_from_outside_is_read_by_the_variables_type() {
    let table = [
        ("", "[1]", json!("[1]")),
        ("type = string", r#""1.10""#, json!(r#""1.10""#)),
        ("type = number", "1.50", json!(1.5)),
        ("default = 1", "2", json!(2)),
        ("type = bool", "true", json!(true)),
        ("type = set(string)", r#"["b", 1, "b"]"#, json!(["1", "b"])),
        ("type = map(number)", r#"{ x = "1" }"#, json!({"x": 1})),
        ("type = tuple([string, bool])", r#"[1, "true"]"#, json!(["1", true])),
        ("type = object({ x = string })", "{ x = 1, y = 2 }", json!({"x": "1"})),
        ("default = null", "[1]", json!([1])),
        // Nomad 1.11 refuses the rest.
        ("default = null", "word", json!("word")),
        ("type = list(any)\nsensitive = true", r#"[1, "a"]"#, json!(["1", "a"])),
        ("type = object({ x = optional(number, 1), y = optional(bool) })", "{}", json!({"x": 1, "y": null})),
    ];
    for (body, text, expected) in table {
        assert_eq!(variable(body, &given(text)), Ok(expected), "{body}");
    }
}

#[test]
fn a_wrong_value_is_traced_to_where_it_came_from() {
    let file = |text| Inputs { variable_files: pairs(&[("prod.hcl", text)]), ..Inputs::default() };
    let rule = "validation {\ncondition = var.a < 3\nerror_message = \"Too many.\"\n}";
    let table = [
        (
            "type = list(bool)",
            given("[1]"),
            "1:1 --var a is not of the variable's type: element 0: expected true or false",
        ),
        (
            "default = [1]",
            given("[1, 2]"),
            "1:1 --var a is not of the type of the default: expected a list of length 1",
        ),
        ("type = list(string)", given("[x]"), "1:1 --var a: a variable's value cannot refer to `x`"),
        ("type = list(string)", given("["), "1:1 --var a: expected a value, found nothing more"),
        ("type = number", file("\na = []"), r#"prod.hcl:2:5 the value of "a" is not of the variable's type"#),
        ("", file("a = = 1"), "prod.hcl:1:5 expected a value, found `=`"),
        ("", file(r#"variable "a" {}"#), "prod.hcl:1:1 a variable file holds only `name = value`"),
        (r#"type = "string""#, given("x"), "2:8 expected a type without quotes"),
        (r#"default = upper("a")"#, given("x"), "2:11 a variable's value cannot call a function"),
        (rule, given("3"), r#"3:13 the variable "a" is not valid: Too many."#),
    ];
    for (body, inputs, expected) in table {
        let errors = variable(body, &inputs).unwrap_err();
        assert!(errors.len() == 1 && errors[0].starts_with(expected), "{body}: {errors:?}");
    }
}

#[test]
fn the_caller_can_tell_which_names_go_unused() {
    let text = "variables { b = 1 }\nvariable a { default = 1 }\njob j {}";
    assert_eq!(evaluate(text, &Inputs::default()).unwrap().declared, ["a", "b"]);
    let assigned = assigned_in("prod.json", "{\n\"c\": {\"d\": 1}}");
    assert_eq!(assigned.iter().map(|(name, place)| (name.as_str(), place.line)).collect::<Vec<_>>(), [("c", 2)]);
}

#[test]
fn locals_come_in_any_order_however_long_the_chain() {
    let chain: String = (0..10_000).map(|at| format!("l{at} = try(local.l{}, 0) + 1\n", at + 1)).collect();
    let text = format!("locals {{\n{chain}l10000 = 1\n}}\n{}", job_with("local.l0"));
    assert_eq!(first_value(&text, &Inputs::default()), Ok(json!(10_001)));
}
