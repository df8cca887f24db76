use serde_json::json;

use super::*;

fn parse(text: &str) -> Result<Program, String> {
    Program::parse(text, ["{{", "}}"], true)
}

fn render(text: &str) -> Result<String, Halt> {
    render_in(Dialect::Native, text)
}

fn render_in(dialect: Dialect, text: &str) -> Result<String, Halt> {
    let source = |kind, name: &str| Source { kind, name: name.into() };
    let items = |items| Content::Items(Arc::new(serde_json::from_value(items).unwrap()));
    let sets = json!([
        {"tags": ["new"], "healthy": {"b": ["10.0.0.2:2"]}},
        {"tags": ["old"], "healthy": {"a": ["10.0.0.1:1"]}, "unhealthy": {"c": ["10.0.0.3:3"]}},
    ]);
    let contents = [
        (source(SourceKind::ConfigMap, "my-app.web"), items(json!({"port": "80", "json": r#"{"a":[1,2]}"#}))),
        (source(SourceKind::ConfigMap, "my-app"), items(json!({"empty": ""}))),
        (source(SourceKind::ConfigMap, "gone"), Content::Absent),
        (source(SourceKind::Secret, "kv.db"), items(json!({"password": "hunter2"}))),
        (source(SourceKind::Service, "web"), Content::Service(serde_json::from_value(json!({"sets": sets})).unwrap())),
        (source(SourceKind::Service, "none"), Content::Absent),
    ];
    let directories = [Source::DIRECTORY, Source::CONFIG_MAPS].map(|list| {
        let listed = contents.iter().filter(|(source, _)| source.kind == list.kind);
        let content = Content::directory_of(&listed.map(|(source, it)| (source.name.clone(), it.clone())).collect());
        (list, content)
    });
    let contents = contents.into_iter().chain(directories).collect();
    let (program, env) = (parse(text).unwrap().in_dialect(dialect), [("A".to_owned(), "a b".to_owned())]);
    let thread = std::thread::Builder::new().stack_size(64 << 20);
    thread.spawn(move || program.render(contents, env.into()).outcome).unwrap().join().unwrap()
}

#[test]
fn the_functions_read_and_compute_as_nomads_do() {
    for (text, expected) in [
        (r#"{{ env "A" | toTitle }}{{ env "B" }}{{ envOrDefault "B" "!" }}"#, "A B!"),
        (
            r#"{{ key "My_App/web/port" | parseInt | add 1 }} {{ keyOrDefault "gone/a" "x" }} {{ keyExists "gone/a" }}"#,
            "81 x false",
        ),
        (r#"{{ range nomadServices }}{{ .Name }}{{ .Tags }}{{ len (service .Name) }}{{ end }}"#, "web[new old]2"),
        (
            r#"{{ containsAny (sprig_list "a" "x") (sprig_splitList "," "a,b") | sprig_ternary 1 2 | sprig_quote }}"#,
            r#""1""#,
        ),
        (r#"{{ with secret "kv/db" }}{{ .Data.data.password }}{{ end }}"#, "hunter2"),
        (r#"{{ range ls "my-app/web" }}{{ .Key }} {{ end }}"#, "json port "),
        (r#"{{ with key "my-app/web/json" | parseJSON }}{{ .a | toJSON }}{{ join "-" .a }}{{ end }}"#, "[1,2]1-2"),
        (
            r#"{{ (secret "kv/db").Data.password }} {{ with secret "kv/data/db" }}{{ .Data.data.password }}{{ end }}"#,
            "hunter2 hunter2",
        ),
        (r#"{{ with nomadVar "kv/db" }}{{ .password | base64Encode | base64Decode }}{{ end }}"#, "hunter2"),
        (
            "{{- range service \"web\" }}\n  {{- .Node }}={{ .Address }}:{{ .Port }} {{ end }}",
            "a=10.0.0.1:1 b=10.0.0.2:2 ",
        ),
        (r#"{{ range service "old.web|any" }}{{ .Status }} {{ end }}"#, "passing critical "),
        (
            r#"{{ nomadService 1 "me" "web" | len }} {{ nomadService "none" | len }} {{ service "web" | byTag | len }}"#,
            "1 0 2",
        ),
        (
            r#"{{ 5 | subtract 2 }} {{ 10 | divide 4 }} {{ 1.5 | multiply 2 }} {{ range loop 1 3 }}{{ . }}{{ end }}"#,
            "3 2 3 12",
        ),
        (
            r#"{{ printf "%03d %q" 7 "a" }} {{ "a,b" | split "," | contains "b" }} {{ "a\nb" | indent 1 }}"#,
            "007 \"a\" true  a\n b",
        ),
        (r#"{{ define "t" }}<{{ . }}>{{ end }}{{ template "t" ("aXb" | regexReplaceAll "[A-Z]" "-") }}"#, "<a-b>"),
        (
            r#"{{ with nomadVar "kv/db" }}{{ .password.Value }} {{ range .Tuples }}{{ .K }}={{ .V }}{{ end }}{{ end }}"#,
            "hunter2 password=hunter2",
        ),
        (
            r#"{{ (nomadVar "kv/db").Keys }} {{ range $it := ls "my-app/web" }}{{ len $it.Value }}{{ end }}"#,
            "[password] 112",
        ),
        (r#"{{ if eq 1 2 3 }}a{{ else if lt "a" "b" }}{{ slice "abc" 1 }}{{ else }}c{{ end }}"#, "bc"),
        (r#"{{ $a := "}}" }}{{ range $i, $v := loop 2 }}{{ $a = print $a $v }}{{ end }}{{ $a }}"#, "}}01"),
        (&format!("{{{{if 0}}}}{}{{{{else}}}}z{{{{end}}}}", "{{else if 0}}".repeat(198)), "z"),
    ] {
        assert_eq!(render(text), Ok(expected.into()), "{text}");
    }
}

#[test]
fn only_a_job_from_nomad_gets_its_oddities_and_an_upgrade_changes_no_result() {
    for (text, expected) in [
        (r#"{{ keyOrDefault "my-app/empty" "usual" }}"#, ["", "usual", "usual"]),
        (
            r#"{{ range tree "my-app" }}{{ .Key }} {{ end }}"#,
            ["empty ", "empty web/json web/port ", "empty web/json web/port "],
        ),
        (r#"{{ parseJSON "3000000" }} {{ toJSON "&" }}"#, [r#"3000000 "&""#, r#"3000000 "&""#, r#"3e+06 "\u0026""#]),
        (r#"{{ len (nomadService "web") }}"#, ["2", "2", "3"]),
        (r#"{{ len (index (service "web") 0) }}"#, ["10", "11", "11"]),
        (r#"{{ "xax" | trim "x" }}{{ trim " b " }}{{ range loop "2" }}{{ . }}{{ end }}"#, ["ab01"; 3]),
        (r#"{{ "é-1" | regexReplaceAll `\w` "x" }}"#, ["x-x", "é-x", "é-x"]),
    ] {
        let results = [Dialect::Initial, Dialect::Native, Dialect::Nomad].map(|it| render_in(it, text).unwrap());
        assert_eq!(results, expected, "{text}");
    }
}

#[test]
fn a_pattern_is_read_as_go_reads_it() {
    let text =
        r#"{{ regexMatch `^\w{8}$` "abcd_123" }} {{ regexMatch `^\w{1,64}$` "é" }} {{ regexMatch `\Q.\E{` ".{" }}"#;
    for dialect in [Dialect::Native, Dialect::Nomad] {
        assert_eq!(render_in(dialect, text), Ok("true false true".into()));
    }
}

#[test]
fn what_an_earlier_agent_rendered_from_missing_keys_still_renders() {
    let text = r#"{{ len (safeLs "gone") }}{{ len (safeTree "gone") }}"#;
    assert_eq!(render_in(Dialect::Initial, text), Ok("00".into()));
    let text = r#"{{ with parseJSON `{"a":1}` }}{{ or .ItemsMap .Values.b "none" }} {{ .Keys }}{{ end }}"#;
    let lenient = Program::parse(text, ["{{", "}}"], false).unwrap().in_dialect(Dialect::Initial);
    assert_eq!(lenient.render(Contents::new(), BTreeMap::new()).outcome, Ok("none [a]".into()));
}

#[test]
fn all_that_is_missing_is_named_at_once() {
    let text = r#"{{ key "my-app/a" | parseInt | add 1 }} {{ key (printf "%s/b" (key "my-app/a")) }}
        {{ with nomadVar "kv/db" }}{{ .user }}{{ end }}
        {{ range safeLs "gone" }}{{ end }}{{ range safeTree "gone" }}{{ end }}"#;
    let expected = [
        r#"line 1: the ConfigMap "my-app" has no key "a" with text"#,
        r#"line 2: there is no key "user"; if it is optional, set errorOnMissingKey: false"#,
        r#"line 3: safeLs waits for a key in the ConfigMap "gone""#,
        r#"line 3: safeTree waits for a key in the ConfigMap "gone""#,
    ];
    assert_eq!(render(text), Err(Halt::Missing(expected.join("; "))));
}

#[test]
fn a_template_that_cannot_work_is_refused_with_its_line() {
    for (text, cause) in [
        ("a\n{{ if true }}", "line 2: this if has no end"),
        ("{{/* {{ if */}}{{ `}}{{ if` }}\n{{- end }}b", "line 2: this end closes nothing"),
        ("{{ if 1 }}{{ else }}{{ else }}{{ end }}", "this else belongs"),
        ("{{ if 1 }}{{ break }}{{ end }}", "outside any range"),
        ("{{ with $a := 1 }}{{ $a }}{{ end }}\n{{ $a }}", "line 2: the variable $a"),
        (&format!("{{{{if 1}}}}{}{{{{end}}}}", "{{else if 1}}".repeat(20_000)), "more than 200"),
        (
            "a\n\n{{ if false }}{{ len (nomadVars \"x\") }}{{ end }}",
            "line 3: there is no function \"nomadVars\"; did you mean \"nomadVar\"?",
        ),
        ("{{ define \"a\" }}\n{{ plugin \"x\" }}{{ end }}", "line 2: there is no function"),
        ("{{ template \"a\" }}", "line 1: no template"),
        ("{{ nomadVar \"a@other\" }}", "own namespace"),
        ("{{ key \"../../secrets/a\" }}", "cannot name a ConfigMap"),
    ] {
        assert!(parse(text).err().unwrap().contains(cause), "{text}: {:?}", parse(text).err());
    }
}

#[test]
fn no_sequence_of_tokens_panics() {
    let tokens =
        ["{{", "}}", "{{- ", " -}}", "if ", "else ", "end", "range ", "define ", "block ", "template ", "$a", ":="];
    let tokens =
        [&tokens[..], &["\"", "`", "'", "(", ")", "|", ".", "1", "/*", "*/", "é", "\\", ",", "{{end}}"]].concat();
    let mut state = 1u64;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        tokens[(state >> 33) as usize % tokens.len()]
    };
    let texts = (0..100_000).map(|round| format!("{{{{{}}}}}", (0..round % 8).map(|_| next()).collect::<String>()));
    let valid = texts.filter_map(|text| parse(&text).ok());
    assert!(valid.filter(|program| program.render(Contents::new(), BTreeMap::new()).outcome.is_ok()).count() > 100);
}

#[test]
fn what_it_reads_is_known_beforehand_or_marked_as_computed() {
    let reads = parse(r#"{{ secret "a" }}{{ "b/c" | key }}"#).unwrap().reads;
    let covers = |kind, name: &str| reads.covers(&Source { kind, name: name.into() });
    assert!(covers(SourceKind::Secret, "a") && !covers(SourceKind::Secret, "b") && covers(SourceKind::ConfigMap, "z"));
}

#[test]
fn what_is_missing_is_waited_for_and_no_message_quotes_a_secret() {
    assert!(matches!(render(r#"{{ key "other/a" }}"#), Err(Halt::Unheard(source)) if source.name == "other"));
    assert_eq!(
        render("\n{{ key \"gone/a\" }}"),
        Err(Halt::Missing("line 2: the ConfigMap \"gone\" does not exist".into()))
    );
    assert_eq!(
        render(r#"{{ (nomadVar "kv/db").user }}"#),
        Err(Halt::Missing("line 1: there is no key \"user\"; if it is optional, set errorOnMissingKey: false".into()))
    );
    for misuse in [
        "{{ parseInt $p }}",
        "{{ range $p }}{{ end }}",
        "{{ index $p $p }}",
        "{{ lt $p 1 }}",
        "{{ call $p }}",
        "{{ mustEnv $p }}",
        "{{ key (print $p \"!/a\") }}",
    ] {
        let halt = render(&format!(r#"{{{{ $p := (nomadVar "kv/db").password }}}}{misuse}"#)).unwrap_err();
        assert!(matches!(&halt, Halt::Failed(cause) if !cause.contains("hunter2")), "{misuse}: {halt:?}");
    }
}

#[test]
fn no_template_takes_unbounded_time_or_memory() {
    for text in [
        r#"{{ $a := "x" }}{{ range loop 99 }}{{ $a = print $a $a }}{{ end }}"#,
        r#"{{ $a := printf "%9999s" "" }}{{ replaceAll " " $a $a }}"#,
        r#"{{ $a := printf "%9999s" "" }}{{ range 9999 }}{{ $a }}{{ end }}"#,
        r#"{{ loop 99999999999 }}"#,
        r#"{{ $a := indent 3000000 "x" }}{{ range 999 }}{{ $b := slice $a 1 }}{{ end }}"#,
        r#"{{ $a := indent 1500000 "x" }}{{ range 999 }}{{ if eq $a $a }}{{ end }}{{ end }}"#,
        r#"{{ define "a" }}{{ template "a" }}{{ end }}{{ template "a" }}"#,
        r#"{{ define "a" }}{{ if . }}{{ template "a" (subtract 1 .) }}{{ template "a" (subtract 1 .) }}{{ end }}{{ end }}{{ template "a" 40 }}"#,
    ] {
        assert!(matches!(render(text), Err(Halt::Failed(_))), "{text}");
    }
}

#[test]
fn variables_are_read_from_lines_and_a_bad_line_is_not_quoted() {
    let read = variables("# note\r\nA=a#b c\n\n export B = \"x\\n\\\"\" # note\nC='$a\\n'\nD=", false).unwrap();
    assert_eq!(json!(read), json!({"A": "a#b c", "B": "x\n\"", "C": "$a\\n", "D": ""}));
    for text in ["A=1\nhunter2", "A=1\nB=\"hunter2", "A=1\nhunter2 x=1", "A=1\nB='a'hunter2"] {
        assert!(
            variables(text, false).is_err_and(|cause| cause.starts_with("line 2") && !cause.contains("hunter2")),
            "{text}"
        );
    }
}

#[test]
fn a_job_from_nomad_reads_its_variables_as_nomad_does() {
    for (line, value) in
        [("Q=a b  # note", "a b"), ("Q=a#b", "a"), (r#"Q=a"b #"d"#, "ab #d"), (r#"Q="a\n"'b\n'"#, "a\nb\\n")]
    {
        assert_eq!(variables(line, true).unwrap()["Q"], value);
    }
    assert!(variables("Q=it's", true).is_err());
}
