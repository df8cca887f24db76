use serde_json::json;

use super::*;
use crate::language::is_json_syntax;

fn check(table: &[(&str, Value)]) {
    for (expression, expected) in table {
        assert_eq!(value_of(expression).as_ref(), Ok(expected), "{expression}");
    }
}

#[test]
fn operators_bind_and_convert_as_in_nomad() {
    check(&[
        ("[1 + 2 * 3, 10 - 2 - 3, 100 / 10 / 5, -1 - -2, -7 % 3, 5 % 0]", json!([7, 5, 2, 1, -1, 5])),
        ("[true || false && false, !true == false, 1 + 1 < 3 == true]", json!([true, true, true])),
        (r#"["1" + 1, "10" > "9", "1" && true, 1 == "1"]"#, json!([2, true, true, false])),
        (r#""${0.1 + 0.2} ${1.10} ${1e21} ${floor(0.29 * 100)}""#, json!("0.3 1.1 1000000000000000000000 29")),
        ("9007199254740993 + 2", json!(9_007_199_254_740_995_i64)),
        (r#"[true ? 1 : "a", true ? [1] : ["a", "b"], true ? 1 : var.absent]"#, json!(["1", ["1"], 1])),
        (r#"distinct(["a"]) == ["a"]"#, json!(false)),
    ]);
}

#[test]
fn loops_and_splats_go_through_collections() {
    check(&[
        (r#"[for at, it in ["a", "b", "c"] : "${at}${it}" if it != "b"]"#, json!(["0a", "2c"])),
        (r#"{ for at, it in ["a", "b", "a"] : it => at... }"#, json!({"a": [0, 2], "b": [1]})),
        ("[for key, _ in setunion([10, 9]) : key]", json!([9, 10])),
        ("setunion([{ a = 2 }, { a = 10 }])[*].a", json!([10, 2])),
        ("[{ a = [1, 2] }, { a = [3] }][*].a[0]", json!([1, 3])),
        ("[{ a = [1, 2] }, { a = [3] }].*.a[0]", json!([1, 2])),
        (r#"[null[*], "a"[*], [7, 8].1, max([1, 2]...)]"#, json!([[], ["a"], 8, 2])),
        (r#"{ a = 1, "b.c" : 2, (upper("d")) = 3, null = 4 }"#, json!({"a": 1, "b.c": 2, "D": 3, "null": 4})),
    ]);
}

#[test]
fn templates_keep_the_space_that_nomad_keeps() {
    check(&[
        (r#""$${a} %%{b} $$ $$${c} \u00e9\n""#, json!("${a} %{b} $$ $${c} é\n")),
        (r#""${[1]}""#, json!([1])),
        (r#""%{ for it in [1, 2] ~} a ${it} %{~ endfor } %{if false}y%{else}n%{endif}""#, json!("a 1a 2 n")),
        ("<<E\nE", json!("")),
        ("<<E\n a\\n ${1}E\n  E  ", json!(" a\\n 1E\n")),
        ("<<-E\n    a\n\n      b\n  \n    ${1}\n    E", json!("a\n\n  b\n  \n1\n")),
        ("<<-E\n    a\n${1}\nE", json!("    a\n1\n")),
        ("<<-E\n\t%{ for it in [1, 2] ~}\n\t  a${it}\n\t%{ endfor ~}\n\tz\nE", json!("\t  a1\n\t  a2\n\tz\n")),
        ("<<E\na\n\n  %{~ if true ~}  \n\n  b\n%{ endif }\nE", json!("a\n\n\n  b\n\n")),
    ]);
}

#[test]
fn references_for_the_node_keep_their_text() {
    for kept in
        ["${attr.kernel.name}", "${a.ip-address}:${NOMAD_PORT_http}", r#"${meta["x"]}"#, "${ A }", "${path.root}"]
    {
        assert_eq!(value_of(&format!("\"{kept}\"")), Ok(json!(kept)));
    }
    check(&[("attr.cpu.arch", json!("${attr.cpu.arch}")), (r#""${~ a ~}""#, json!("${a}"))]);
}

#[test]
fn surprises_are_warned_of() {
    let warnings = |text: &str| lines(&evaluate(text, &Inputs::default()).unwrap().warnings);
    assert_eq!(value_of(r#""{${a}}""#), Ok(json!("{${a}}}")));
    assert_eq!(
        warnings(&job_with(r#""{${a}}""#)),
        [r#"2:5 as in Nomad, this becomes "${a}}", with a `}` too many; write `$${`"#]
    );
    assert_eq!(
        warnings(&job_with("[for it in [1, 2] : uuidv4()]")),
        ["2:21 uuidv4() differs each time, so each apply changes the job"]
    );
    assert_eq!(warnings(&job_with("true ? 1 : uuidv4()")), [""; 0]);
    assert_eq!(
        warnings("locals { a = 1 }\nlocals { a = 2 }\njob j {}"),
        [r#"2:10 this replaces an earlier local "a""#]
    );
}

/// The job in `tests/jobs` has every function. These are the ones that are easily got wrong.
#[test]
fn functions_have_nomads_quirks() {
    check(&[
        (r#"[reverse("abc"), index(["a", "b"], 1), coalesce("", "a")]"#, json!(["cba", "b", ""])),
        (r#"[can(length("abc")), can(length({})), can(lookup({}, "a"))]"#, json!([false, false, false])),
        (r#"[upper("ß"), strlen("🇩🇪"), substr("hello", -2, 0), sort([9, 10])]"#, json!(["ß", 1, "lo", ["10", "9"]])),
        (r#"format("%v %.2f %05d %q %#x", 1e6, 1.005, -42, "<", 255)"#, json!(r#"1e+06 1.00 -0042 "\u003c" 0xff"#)),
        (r#"regex_replace("é1 {a}", "\\w|{a}", "_")"#, json!("é_ _")),
        (r#"regex_replace("+,-.", "[+--]", "x")"#, json!("xxx.")),
        (r#"yamldecode("{a: yes, b: 010, <<: [{c: 1}, {c: 2}]}")"#, json!({"a": true, "b": 10, "c": 1})),
        (r#"yamlencode({ a = [1, { b = "x\ny" }] })"#, json!("\"a\":\n- 1\n- \"b\": |-\n    x\n    y\n")),
        (r#"csvdecode("a,b\n\n\"1,\"\"\",2\r\n")"#, json!([{"a": "1,\"", "b": "2"}])),
        (r#"timeadd("2020-01-02T00:04:05.5+01:00", "-1.5h")"#, json!("2020-01-01T22:34:05+01:00")),
        (r#"cidrsubnets("10.1.0.0/16", 4, 8, 4)"#, json!(["10.1.0.0/20", "10.1.16.0/24", "10.1.32.0/20"])),
        (r#"uuidv5("dns", "a")"#, json!("4f3f2898-69e3-5a0d-820a-c4e87987dbce")),
    ]);
}

#[test]
fn dynamic_blocks_expand_in_place() {
    let job = job_in(
        r#"job "j" {
          first { gone = null }
          dynamic "group" {
            for_each = { b = [], a = [7, 8] }
            labels   = [group.key]
            content {
              dynamic "task" {
                for_each = group.value
                iterator = it
                content { v = "${group.key}${it.key}${it.value}" }
              }
            }
          }
          last one "two" {}
        }"#,
    );
    assert_eq!(sketch(&job), r#"job:j{first{} group:a{task{v="a07"} task{v="a18"}} group:b{} last:one:two{}}"#);
    assert_eq!(job.blocks.iter().map(|block| block.place.line).collect::<Vec<_>>(), [2, 3, 3, 14]);
}

#[test]
fn the_json_syntax_gives_the_same_tree() {
    let text = r#"{
      "variable": {"ports": {"type": "list(string)", "default": [80, "${kept}"]}},
      "locals": {"loud": {"text": "${upper(\"a\")}"}},
      "job": {"j": {
        "//": "A comment.",
        "meta": {"a": "${local.loud.text} ${attr.x}"},
        "constraint": [{"value": 1}, {"value": 2}],
        "group": [{"g": {"task": {"t": {
          "config": {"port": {"a": 1}},
          "dynamic": {"template": {"for_each": "${var.ports}", "iterator": "it", "content": {"data": "${it.value}"}}}
        }}}}]
      }}
    }"#;
    assert!(is_json_syntax(text));
    let job = job_in(text);
    let task = r#"task:t{config{port={"a":1}} template{data="80"} template{data="${kept}"}}"#;
    let rest = r#"meta={"a":"A ${attr.x}"} constraint{value=1} constraint{value=2}"#;
    assert_eq!(sketch(&job), format!("job:j{{{rest} group:g{{{task}}}}}"));
    assert_eq!(job.attributes[0].place.line, 6);
}
