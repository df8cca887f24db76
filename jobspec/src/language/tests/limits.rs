use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;
use crate::language::{functions, is_json_syntax};

fn assert_refused(text: &str, reason: &str) {
    let errors = errors_in(text);
    assert!(errors.len() == 1 && errors[0].contains(reason), "{:.200}: {errors:?}", text);
}

/// Locals from `l0` to `l100`, each made of the one before, which `next` calls `@`.
fn growing(first: &str, next: &str) -> String {
    let rest = (1..=100).map(|at| format!("l{at} = {}\n", next.replace('@', &format!("local.l{}", at - 1))));
    format!("locals {{\nl0 = {first}\n{}}}\njob j {{}}", rest.collect::<String>())
}

const NESTINGS: &[(&str, &str)] = &[
    ("(", ")"),
    ("[", "]"),
    ("{a=", "}"),
    ("-", ""),
    ("abs(", ")"),
    ("\"${", "}\""),
    ("\"%{if true}${", "}%{endif}\""),
    ("false ? 0 : ", ""),
    ("[for it in [1] : ", "]"),
    ("try(true || true && 1 == 1 < 1 + 1 * ", ", 1)"),
    ("[1, 1][", "]"),
    ("", "[*]"),
];

#[test]
fn no_nesting_overflows_the_stack() {
    for (open, close) in NESTINGS {
        let nested = |depth| job_with(&format!("{}1{}", open.repeat(depth), close.repeat(depth)));
        assert_refused(&nested(50_000), "nested more than 64 deep");
        assert_eq!(errors_in(&nested(30)), [""; 0], "{open}");
        errors_in(&nested(61));
    }
    assert_refused(&"a {\n".repeat(50_000), "nested more than 64 deep");
    assert_refused(&job_with(&format!("\"{}\"", "%{if true}".repeat(50_000))), "nested more than 64 deep");
    assert_refused(&"{\"a\":".repeat(50_000), "recursion limit");
    assert_refused(&growing("1", "[@]"), "nested more than 64 deep");
    assert_refused(&job_with(&format!("yamldecode(\"{}\")", "- ".repeat(50_000))), "nested more than 64 deep");
}

#[test]
fn a_long_run_of_operators_is_not_deep() {
    assert_eq!(value_of(&format!("0{}", " + 1".repeat(20_000))), Ok(20_000.into()));
}

#[test]
fn a_value_cannot_grow_without_bound() {
    for next in [r#""${@}${@}""#, "[@, @]", r#"replace(@, "a", @)"#, "jsonencode([@, @])", r#"try("${@}${@}", "")"#] {
        assert_refused(&growing(r#""aa""#, next), "larger than 8 MiB");
    }
    assert_refused(&growing("3", "@ * @"), "too many digits");
    let table = [
        ("range(1e12)", "at most 1024"),
        ("1e999999999", "too many digits"),
        (r#"format("%999999999d", 1)"#, "larger than 8 MiB"),
        (r#"format("%.999999999f", 1)"#, "the precision is over"),
        (r#"indent(1e12, "a")"#, "larger than 8 MiB"),
        ("setproduct(range(999), range(999), range(999))", "larger than 8 MiB"),
        (r#"join(format("%999999s", ""), range(999))"#, "larger than 8 MiB"),
        (r#"regex_replace("a", "((a{999}){999}){999}", "")"#, "the pattern is too large"),
        (r#"regex_replace(format("%999999s", ""), " ", "a")"#, "too many steps"),
    ];
    for (expression, reason) in table {
        assert_refused(&job_with(expression), reason);
    }
    let aliases: String = (1..40).map(|at| format!("- &a{at} [*a{0}, *a{0}]\\n", at - 1)).collect();
    assert_refused(&job_with(&format!("yamldecode(\"- &a0 x\\n{aliases}\")")), "larger than 8 MiB");
}

#[test]
fn loops_within_loops_run_out() {
    let with_list = |job: &str| format!("locals {{ many = range(1000) }}\n{job}");
    let loops = |inner: &str| format!("{}{inner}{}", "[for it in local.many : 0 if can(".repeat(4), ")]".repeat(4));
    for inner in ["1", "[][0]", r#""1e-300" * "1e300""#] {
        assert_refused(&with_list(&job_with(&loops(inner))), "too many steps");
    }
    let template = format!("\"{}{}\"", "%{for it in local.many}".repeat(4), "%{endfor}".repeat(4));
    assert_refused(&with_list(&job_with(&template)), "too many steps");

    let dynamic = |depth, inner| {
        let open = "dynamic a {\nfor_each = local.many\ncontent {\n".repeat(depth);
        with_list(&format!("job j {{\n{open}{inner}\n{}}}", "}\n}\n".repeat(depth)))
    };
    assert_refused(&dynamic(4, ""), "over 20000 blocks");
    assert_refused(&dynamic(1, "v = local.many"), "the job is larger than 16 MiB");
}

#[test]
fn a_huge_file_is_not_parsed() {
    assert_refused(&" ".repeat(5 << 20), "1:1 the file is larger than 4 MiB");
}

const FRAGMENTS: &str = r#"
    { } [ ] ( ) " \ \u ${ %{ $${ ~ ~} <<E <<-E E . .* [*] ... , = => : ? - ! / % && /* */ # 0 1.5 1e9 é
    for in if else endif endfor null true var local a job dynamic content variable type try list "job": "a": "ID":"#;

const ARGUMENTS: &str = r#"
    null true 0 1 -1 2 0.5 1e18 -9223372036854775808 1e300 "" "a" "é🇩🇪" "1" "1h" "../*" "[" "\\" "{" "'"
    "%" "%[0]s" "%-9.9v" "%.0g" "%e" "::/0" "0.0.0.0/0" "10.0.0.1/32" "9999-12-31T23:59:59Z" "0000-01-01T00:00:00-99:99"
    "YYYY" "a,\"" "&a[*a]" [] [null] [1,"a"] [[],{}] ["a"] {} {a=null} {a=[1]}
    setunion([1]) range(2) zipmap([1],range(1))"#;

fn soup() -> impl Strategy<Value = String> {
    let fragments: Vec<_> = FRAGMENTS.split_whitespace().chain([" ", "\n", "\n  "]).collect();
    prop::collection::vec(select(fragments), 0..24).prop_map(|fragments| fragments.concat())
}

fn call() -> impl Strategy<Value = String> {
    let arguments = prop::collection::vec(select(ARGUMENTS.split_whitespace().collect::<Vec<_>>()), 1..4);
    let names = select(functions::names().collect::<Vec<_>>());
    (names, arguments).prop_map(|(name, arguments)| format!("{name}({})", arguments.join(", ")))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 5000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_text_gives_a_job_or_errors_with_places(soup in soup()) {
        let (quoted, heredoc) = (format!("\"{soup}\""), format!("<<-E\n{soup}\nE"));
        for text in [job_with(&soup), job_with(&quoted), job_with(&heredoc), format!("job j {{\n  {soup}\n}}"), soup] {
            let _ = (is_json_syntax(&text), crate::json::is_job(&text), crate::json::read(&text));
            if let Err(errors) = evaluate(&text, &Inputs::default()) {
                prop_assert!(!errors.is_empty());
                prop_assert!(errors.iter().all(|error| (1..=text.lines().count() + 1).contains(&error.place.line)));
            }
        }
    }

    #[test]
    fn no_function_panics(calls in prop::collection::vec(call(), 8)) {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/jobs/files").into();
        let inputs = Inputs { folder, ..Inputs::default() };
        for call in calls {
            let _ = evaluate(&job_with(&call), &inputs);
        }
    }
}
