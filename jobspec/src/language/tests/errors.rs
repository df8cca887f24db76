use super::*;

#[test]
fn a_wrong_expression_is_reported_in_its_place() {
    let table = [
        (r#""é" + 1"#, "2:1 expected a number, found text that is not one"),
        (r#"["é", 1 / 0]"#, "2:11 division by zero"),
        (r#""a${null}""#, "2:5 expected text, found null"),
        ("true ? 1 : false", "2:1 the two results do not match: a number and a boolean have no type in common"),
        ("[1][1]", "2:5 a list of length 1 has no element 1"),
        ("{ a = 1 }.b", r#"2:1 found an object with nothing called "b""#),
        ("{ a.b = 1 }", "2:3 put this key in quotes, or in parentheses if it is a reference"),
        ("{ for it in [1, 1] : it => it }", r#"2:22 the key "1" comes twice; `...` after the value groups them"#),
        (r#"meta[lower("X")]"#, "2:1 only a node knows `meta`, so its keys cannot be computed"),
        ("var.absent", r#"2:1 the file declares no variable "absent""#),
        (r#"uper("a")"#, r#"2:1 Nomad has no function uper(); did you mean "upper"?"#),
        ("upper(1, 2)", "2:1 upper() takes 1 argument, not 2"),
        ("upper([])", "2:1 upper(): argument 1: expected text, found a list"),
        (r#"format("%s", 1, 2)"#, "2:1 format(): the format uses 1 of the 2 values"),
        (r#"bcrypt("a")"#, "2:1 bcrypt(): Drover does not have it; make the hash beforehand and pass it in"),
        (r#""\d""#, r"2:2 HCL has no such escape; write `\\` for a backslash, `$${` for `${`"),
        (r#""${A:-b}""#, "2:5 expected `}`, found `:`; write `$${` for a `${` that is meant for a shell or a template"),
        (r#""%{ if true }""#, "2:8 this is not closed with `%{ endif }`"),
        ("<<EOT\na", "2:1 no line with only `EOT` ends this heredoc"),
    ];
    for (expression, expected) in table {
        assert_eq!(value_of(expression), Err(vec![expected.into()]), "{expression}");
    }
}

#[test]
fn a_file_holds_one_job() {
    let table = [
        ("", "1:1 the file has no `job` block"),
        ("job {}", r#"1:1 expected one name, as in `job "name" {`"#),
        ("job a {}\njob b {}", "2:1 a file holds one job, and there is one on line 1"),
        ("job a {}\nlocal {}", r#"2:1 a job file has no block "local"; did you mean "locals"?"#),
        ("job a {\n  group b {\n  }\n", "1:1 this block is not closed with `}`"),
        ("job a {}\n}", "2:1 expected an attribute or a block, found `}`"),
        ("job a {\n  /* b\n}", "2:3 this comment is not closed with `*/`"),
        ("job a {\n  dynamic b {}\n}", "2:3 a dynamic block needs `for_each` and one `content` block"),
        ("{\n\"job\": }", "2:8 this is not valid JSON: expected value"),
    ];
    for (text, expected) in table {
        assert_eq!(errors_in(text), [expected], "{text}");
    }
}

#[test]
fn parsing_goes_on_after_an_error_and_invents_none() {
    let text = r#"job "j" {
  a = 'text'
  env {
    "b" = 1
    c = 1
    c = 2
    d = [1, 2
  }
  e = <<EOT
${not valid}
f = in the heredoc
EOT
  meta { g = 1, h = 2 }
  i = "open
  j = 1
}"#;
    let places: Vec<_> = errors_in(text).iter().map(|error| error.split(' ').next().unwrap().to_owned()).collect();
    assert_eq!(places, ["2:7", "4:5", "6:5", "8:3", "10:7", "13:15", "14:7"]);
}

#[test]
fn each_mistake_is_reported_once_and_its_consequences_never() {
    let text = r#"variable "image" {}
locals {
  a = local.b
  b = local.a
  tag = upper(var.image)
}
job "j" {
  x = [local.a, local.tag, local.tga, var.imag]
  dynamic "group" {
    for_each = [1, 2]
    content { y = group.valu }
  }
}"#;
    let expected = [
        r#"1:1 the variable "image" has no value; set it with --var image=VALUE, --var-file or NOMAD_VAR_image"#,
        r#"4:7 the local "a" depends on itself"#,
        r#"8:28 the file defines no local "tga"; did you mean "tag"?"#,
        r#"8:39 the file declares no variable "imag"; did you mean "image"?"#,
        r#"11:19 found an object with nothing called "valu""#,
    ];
    assert_eq!(errors_in(text), expected);
}
