//! Manifests as people save them, what is said about bad ones, and the committed schemas.

mod reference;

use drover_schemas::{Job, KINDS, Kind, Time, manifest};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

const CLEAN: &str = r#"apiVersion: drover.dev/v1
kind: Job
metadata:
  name: web
spec:
  groups:
    - name: web
      count: 2
      tasks:
        - name: main
          driver: raw_exec
          config:
            command: "true"
            args: ["007", "1.10", "no", "é😀"]
          env: {VERSION: "1.10", DEBUG: "true"}
          resources: {cpu: 500m, memory: 128Mi}
"#;

fn job(bytes: &[u8]) -> Job {
    let mut documents = manifest::read(bytes).unwrap_or_else(|findings| panic!("{findings:?}"));
    assert_eq!(documents.len(), 1);
    serde_json::from_value(Kind::of::<Job>().admit(documents.remove(0).object, None, Time::default()).unwrap()).unwrap()
}

fn findings(text: impl AsRef<[u8]>) -> String {
    manifest::read(text.as_ref()).unwrap_err().iter().map(ToString::to_string).collect::<Vec<_>>().join("\n")
}

#[test]
fn a_manifest_as_people_save_it_gives_the_same_job() {
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<u8>>();
    let as_json = serde_json::to_string_pretty(&manifest::read(CLEAN.as_bytes()).unwrap()[0].object).unwrap();
    let merged = CLEAN
        .replace(
            "env: {VERSION: \"1.10\", DEBUG: \"true\"}",
            "env: {DEBUG: true, <<: [{VERSION: *v, DEBUG: no}, {VERSION: 2}]}",
        )
        .replace("\"007\", \"1.10\"", "007, &v 1.10");
    let variants: [(&str, Vec<u8>); 16] = [
        ("a BOM", format!("\u{feff}{CLEAN}").into()),
        ("UTF-16", utf16(&format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")), u16::to_le_bytes)),
        ("big-endian UTF-16 without a BOM", utf16(CLEAN, u16::to_be_bytes)),
        ("CRLF", CLEAN.replace('\n', "\r\n").into()),
        ("comments", CLEAN.replace('\n', "  # note\n\n# another\n").into()),
        ("no last newline", CLEAN.trim_end().into()),
        ("empty documents", format!("---\n# nothing\n---\n{CLEAN}...\n---\nnull\n---\n").into()),
        ("files joined with their BOMs", format!("\u{feff}---\n\u{feff}---\n{CLEAN}").into()),
        ("no quotes", CLEAN.replace('"', "").into()),
        ("anchors and merge keys", merged.into()),
        (
            "fields left empty",
            CLEAN.replace("      count: 2\n", "      count: 2\n      ports:\n      restart: ~\n").into(),
        ),
        (
            "other spellings",
            CLEAN.replace("500m", "0.5").replace("128Mi", "131072Ki").replace("spec:", "spec:\n  stop: no").into(),
        ),
        ("JSON", as_json.clone().into()),
        ("JSON with tabs", as_json.replace("  ", "\t").into()),
        ("JSON with bare numbers", as_json.replace("\"1.10\"", "1.10").replace("\"count\": 2", "\"count\":2.0").into()),
        ("JSON with escapes", as_json.replace("é😀", r"\u00e9\ud83d\ude00").replace('/', r"\/").into()),
    ];
    for (name, bytes) in variants {
        println!("{name}");
        assert_eq!(job(&bytes), job(CLEAN.as_bytes()), "{name}");
    }
}

#[test]
fn a_mistake_is_named_with_its_line_its_path_and_its_cause() {
    const TASK: &str = "spec.groups[0].tasks[0]";
    let twice = |start: &str| format!("{CLEAN}{}", &CLEAN[CLEAN.find(start).unwrap()..]);
    let cases = [
        (CLEAN.replace("count", "cont"), "8: spec.groups[0].cont: unknown field; did you mean \"count\"?".into()),
        (CLEAN.replace("tasks", "task"), "9: spec.groups[0].task: unknown field; did you mean \"tasks\"?".into()),
        (
            CLEAN.replace("  name: web\nspec", "  nme: web\nspec"),
            "4: metadata.nme: unknown field; did you mean \"name\"?".into(),
        ),
        (
            CLEAN.replace("count: 2", "count: two"),
            "8: spec.groups[0].count: expected a whole number, found text".into(),
        ),
        (
            CLEAN.replace("count: 2", "count: -1"),
            "8: spec.groups[0].count: -1 is negative; it must be 0 or more".into(),
        ),
        (
            CLEAN.replace("count: 2", "count: 010"),
            "8: spec.groups[0].count: 010 could be octal or decimal; write it without the leading zero".into(),
        ),
        (
            CLEAN.replace("count: 2", "count: 2\n      count: 3"),
            "9: spec.groups[0].count: duplicate key, first given on line 8".into(),
        ),
        (twice("    - name: web"), "17: spec.groups[1].name: duplicate group name \"web\"".into()),
        (twice("        - name: main"), "17: spec.groups[0].tasks[1].name: duplicate task name \"main\"".into()),
        (
            CLEAN.replace("raw_exec", "raw-exec"),
            format!("11: {TASK}.driver: unknown value \"raw-exec\"; did you mean \"raw_exec\"?"),
        ),
        (
            CLEAN.replace("128Mi", "128"),
            format!(
                "16: {TASK}.resources.memory: 128 has no unit, and could mean bytes or mebibytes; write 128Mi or 128B"
            ),
        ),
        (
            CLEAN.replace("\"true\"}", "}"),
            format!("15: {TASK}.env.DEBUG: expected text, found no value; put it in quotes"),
        ),
        (CLEAN.replace("name: main", "name: ../x"), format!("10: {TASK}.name: \"../x\" is not a valid name")),
        (
            CLEAN.replace("            command: \"true\"\n", ""),
            format!("12: {TASK}.config.command: required field is missing"),
        ),
        (CLEAN.replace("  name: web\nspec", "\tname: web\nspec"), "4: a tab is used as indentation".into()),
        (CLEAN.replace("      count", "\tcount"), "8: a tab is used as indentation".into()),
        (CLEAN.replace("\"no\"", "${PORT}"), "14: invalid YAML".into()),
        (
            CLEAN.replace("drover.dev/v1", "batch/v1"),
            "1: apiVersion: Drover's Job is in \"drover.dev/v1\", not \"batch/v1\"".into(),
        ),
        (CLEAN.replace("count: 2", "count:2"), "8: a plain space must follow the colon".into()),
        (CLEAN.replace("DEBUG", "DROVER_JOB"), format!("15: {TASK}.env.DROVER_JOB: Drover sets this variable itself")),
        (CLEAN.replace("kind:", "Kind:"), "2: Kind: unknown field; did you mean \"kind\"?".into()),
        (format!("{CLEAN}---\njust words"), "18: a document must be a mapping".into()),
    ];
    for (text, expected) in cases {
        let found = findings(&text);
        assert!(found.starts_with(&expected) && found.lines().count() == 1, "expected {expected}\nfound    {found}");
    }
    assert!(findings(b"a: 1\nb: caf\xe9\n").starts_with("2: the file is neither UTF-8 nor UTF-16"));
}

#[test]
fn a_file_cannot_ask_for_unbounded_memory_or_stack() {
    let laughs: String = (1..40).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    assert!(findings(format!("a0: &a0 [x]\n{laughs}")).contains("aliases expand"));
    let chain: String = (1..2000).map(|n| format!("a{n}: &a{n} [*a{}]\n", n - 1)).collect();
    assert!(findings(format!("a0: &a0 [x]\n{chain}")).contains("levels deep"));
    assert!(findings("- ".repeat(100_000)).contains("levels deep"));
    assert!(findings("a: &a [*a]").contains("its own anchor"));
}

#[test]
fn a_secrets_value_is_in_no_message() {
    let found = findings(
        "{apiVersion: v1, kind: Secret, metadata: {name: s}, data: {a: 'hunter2!'}, stringData: {b: [hunter2]}}",
    );
    assert!(
        found.contains("data.a: is not base64") && found.contains("stringData.b") && !found.contains("hunter2"),
        "{found}"
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_edit_gives_a_job_or_a_finding_on_one_of_its_lines(
        edits in prop::collection::vec((0..CLEAN.len(), prop::sample::select(b"\t\n -:[]{}&*!|>\"'#0a\xff".to_vec())), 1..4),
    ) {
        let mut bytes = CLEAN.as_bytes().to_vec();
        edits.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        let lines = 1..=bytes.split(|byte| *byte == b'\n').count();
        if let Err(findings) = manifest::read(&bytes) {
            prop_assert!(!findings.is_empty() && findings.iter().all(|finding| lines.contains(&finding.line)), "{findings:?}");
        }
    }
}

/// They are stored. If one changes, an upgrade replaces every allocation and runs every batch job again.
#[test]
fn the_hashes_are_pinned() {
    let spec = job(CLEAN.as_bytes()).spec;
    assert_eq!((&*spec.groups[0].process_hash(), &*spec.version_hash()), ("1607f237f486846d", "05f9e2a1699e0619"));
}

#[test]
fn only_what_needs_a_new_process_changes_the_process_hash() {
    let hash = |from: &str, to: &str| job(CLEAN.replace(from, to).as_bytes()).spec.groups[0].process_hash();
    let original = hash("", "");
    assert_eq!(hash("count: 2", "count: 9\n      restart: {attempts: 7}"), original);
    assert_eq!(hash("driver:", "killTimeout: 1m\n          driver:"), original);
    assert_eq!(
        hash("500m", "100m"),
        hash("          resources: {cpu: 500m, memory: 128Mi}\n", ""),
        "a default counts as omitted"
    );
    for (from, to) in [("007", "7"), ("DEBUG", "TRACE"), ("128Mi", "1Gi"), ("count: 2", "ports: [{name: http}]")] {
        assert_ne!(hash(from, to), original, "{to}");
    }
}

/// `UPDATE_SCHEMAS=1 cargo test committed` writes them.
#[test]
fn the_committed_schemas_are_the_generated_ones() {
    for kind in &KINDS {
        let path = format!("{}/{}.json", env!("CARGO_MANIFEST_DIR"), kind.singular());
        let generated = format!("{:#}\n", kind.schema());
        if std::env::var_os("UPDATE_SCHEMAS").is_some() {
            std::fs::write(&path, &generated).unwrap();
        }
        assert!(
            std::fs::read_to_string(&path).unwrap() == generated,
            "{path} is stale; run UPDATE_SCHEMAS=1 cargo test committed"
        );
    }
}

#[test]
fn every_field_has_a_type_and_a_description() {
    fn check(schema: &Value, path: &str) {
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            assert!(field["description"].is_string() && !field["type"].is_null(), "{path}.{name}");
            check(field, &format!("{path}.{name}"));
            check(&field["items"], &format!("{path}.{name}[]"));
        }
    }
    KINDS.iter().for_each(|kind| check(kind.schema(), kind.name));
}

#[test]
fn what_cannot_be_scheduled_or_contradicts_itself_is_refused_with_its_field_and_cause() {
    let of_job = |fields: &str| CLEAN.replace("spec:\n", &format!("spec:\n  {}\n", fields.replace("; ", "\n  ")));
    let of_group = |fields: &str| CLEAN.replace("count: 2", &fields.replace("; ", "\n      "));
    let periodic = |fields: &str| of_job(&format!("type: batch; periodic: {{{fields}}}"));
    let constraint = |rest: &str| of_job(&format!("constraints: [{{key: k, operator: {rest}}}]"));
    let check =
        |fields: &str| of_group(&format!("ports: [{{name: p}}]; services: [{{name: s, checks: [{{{fields}}}]}}]"));
    let cases = [
        (periodic("cron: '61 * * * *'"), "periodic.cron: \"61 * * * *\" is not a cron line"),
        (periodic("cron: '* * *'"), "periodic.cron: \"* * *\" is not a cron line"),
        (periodic("cron: '0 0 30 2 *'"), "periodic.cron: \"0 0 30 2 *\" names no day that exists"),
        (periodic("cron: '@daily', timeZone: Europe/Belin"), "periodic.timeZone: \"Europe/Belin\" is not a time zone"),
        (periodic("cron: '0 0 0 1 1 * 2020'"), "periodic.cron: \"0 0 0 1 1 * 2020\" is not a cron line"),
        (
            of_job("type: batch; parameterized: {payload: required}"),
            "parameterized.payload: no task has dispatchPayload",
        ),
        (of_job("periodic: {cron: '@daily'}"), "spec.periodic: only a job of type batch or sysbatch"),
        (
            constraint("Matches, values: ['(a']"),
            "constraints[0].values: not a valid regular expression: unclosed group",
        ),
        (
            constraint("Matches, values: ['(a{999}){999}']"),
            "constraints[0].values: a regular expression takes more than 1 MiB",
        ),
        (constraint("Gt, values: [many]"), "values: \"many\" is not a number"),
        (constraint("Lt, values: [1, 2]"), "values: Lt takes one number"),
        (constraint("Version, values: ['~> 1.2']"), "values: \"~> 1.2\" is not a range"),
        (
            of_job("spreads: [{key: k, targets: [{value: a, percent: 70}, {value: b, percent: 40}]}]"),
            "targets: the percentages add up to 110",
        ),
        (of_job("after: [web]"), "after[0]: a job cannot wait for itself"),
        (of_job("type: system"), "groups[0].count: a system or sysbatch job runs each group once on every node"),
        (of_group("update: {maxParallel: 0}"), "update.maxParallel: with 0 and no maxSurge"),
        (of_group("update: {autoPromote: true}"), "update.autoPromote: there is no canary to promote"),
        (
            of_group("update: {canary: 1}").replace("spec:", "spec:\n  type: system"),
            "update.canary: a system job has one allocation",
        ),
        (of_group("parallelism: 2"), "parallelism: only a batch or sysbatch job"),
        (of_group("disconnect: {stopOnClientAfter: 1s}"), "stopOnClientAfter: must be at least 10s"),
        (check("type: http"), "checks[0].port: name one here or on the service"),
        (check("type: tcp, port: q"), "checks[0].port: the group has no port named \"q\""),
        (check("type: http, port: p, path: 'a b'"), "checks[0].path: must start with /"),
        (
            check("type: http, port: p, header: {a: \"b\\r\\nc: d\"}"),
            "checks[0].header: has a name or a value that HTTP",
        ),
        (check("type: script"), "checks[0].command: required field is missing"),
        (
            CLEAN.replace("driver:", "dispatchPayload: {file: a}\n          driver:"),
            "dispatchPayload: only a parameterized job",
        ),
        (
            of_job("type: batch; parameterized: {}")
                .replace("driver:", "dispatchPayload: {file: ../a}\n          driver:"),
            "dispatchPayload.file: \"../a\" is not a plain file name",
        ),
    ];
    for (text, expected) in cases {
        let found = findings(&text);
        assert!(found.contains(expected) && found.lines().count() == 1, "expected {expected}\nfound    {found}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_cron_line_is_refused_or_goes_forward_and_back(
        fields in prop::collection::vec(prop::sample::select(vec![
            "*", "*", "*", "*", "*", "0", "1", "5", "7", "31", "255", "70000", "*/0", "*/7", "1-", "5-1", "1,", "L", "LW", "5L", "15W", "1#5", "#", "?", "MON-SUN", "+1", "/3", "@daily",
        ]), 4..8),
    ) {
        let periodic: drover_schemas::Periodic = serde_json::from_value(serde_json::json!({"cron": fields.join(" "), "timeZone": "America/Santiago"})).unwrap();
        let now: Time = "2030-04-07T02:59:59.5Z".parse().unwrap();
        if let Ok(schedule) = periodic.schedule() {
            let times: Vec<Time> = schedule.after(now).into_iter().chain(schedule.back_from(now).take(3)).collect();
            prop_assert!(times.is_sorted_by(|a, b| a > b), "{times:?}");
        }
    }
}

#[test]
fn a_field_that_is_added_to_a_group_raises_the_level() {
    fn fields(schema: &Value) -> usize {
        let own =
            schema["properties"].as_object().into_iter().flat_map(|all| all.values()).map(|field| 1 + fields(field));
        own.chain(["items", "additionalProperties"].iter().filter_map(|key| schema.get(key)).map(fields)).sum()
    }
    let group = &Kind::of::<Job>().schema()["properties"]["spec"]["properties"]["groups"];
    assert_eq!(
        (drover_schemas::SPEC_LEVEL, fields(group)),
        (4, 262),
        "older agents would ignore a new field: raise SPEC_LEVEL, and give Group::level the field"
    );
}
