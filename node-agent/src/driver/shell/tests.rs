//! Real shells run each script.

use std::process::Command;

use super::*;

const VALUES: [&str; 9] = [
    "plain-1.0",
    "done",
    "EOF",
    "x; touch ran",
    "a  b * $HOME \\",
    "'; touch ran; '",
    "\"; touch ran; \" $(touch ran) `touch ran`",
    "x\nEOF\ntouch ran\n) } #",
    "é ünï",
];

/// `@` stands for the value.
fn expanded(text: &str, value: &str) -> Expanded {
    let mut all = Expanded::default();
    for (index, part) in text.split('@').enumerate() {
        if index > 0 {
            all.append(Expanded::value("V", value));
        }
        all.append(Expanded::authored(part));
    }
    all
}

fn line(words: &[&str], value: &str) -> Result<Vec<String>, Refusal> {
    command_line(&Vec::from_iter(words.iter().map(|word| expanded(word, value))))
}

#[track_caller]
fn output(words: &[&str], value: &str) -> String {
    let (dir, line) = (tempfile::tempdir().unwrap(), line(words, value).unwrap());
    let ran = Command::new(&line[0]).args(&line[1..]).current_dir(&dir).output().unwrap();
    assert!(!dir.path().join("ran").exists(), "{line:?} ran its value");
    assert_eq!(String::from_utf8_lossy(&ran.stderr), "", "{line:?}");
    String::from_utf8(ran.stdout).unwrap()
}

#[track_caller]
fn assert_text(shell: &[&str], script: &str, expected: &str) {
    for value in VALUES {
        let said = output(&[shell, &[script]].concat(), value);
        assert_eq!(said, expected.replace('@', value), "{shell:?} {script:?}");
    }
}

#[test]
fn a_value_stays_text_however_the_script_quotes_it() {
    let busybox = std::env::var("BUSYBOX").ok();
    let shells = [vec!["sh", "-c"], vec!["bash", "-c"]];
    for shell in shells.into_iter().chain(busybox.as_deref().map(|busybox| vec![busybox, "sh", "-c"])) {
        for (script, expected) in [
            (r#"printf '[%s]' @ a@b "@" '@' "a'@" 'a"@' \'@ $#@"#, "[@][a@b][@][@][a'@][a\"@]['@][0@]"),
            (r#"A=1; B=@; printf '[%s]' "$A@" "$B" \@ "\@" '\@' "\\@""#, r"[1@][@][@][\@][\@][\@]"),
            (r#"printf '[%s]' "$(printf %s "@" '@' @)" "`printf %s '@' @`""#, "[@@@][@@]"),
            (r#"printf '[%s]' "$(case a in a) printf %s ')' @;; esac)" '@'"#, "[)@][@]"),
            (r#"printf '[%s]' ${U:-@} "${U:-@}" "${U:-"@"}" ${U:-'@'} "${U:-${U-@}}""#, "[@][@][@][@][@]"),
            ("# it's @\nprintf '[%s]' @ $((1 << 2)) '@' # @", "[@][4][@]"),
            ("cat <<EOF\n@\nit's \"@\" $(printf %s @)\nEOF\nprintf %s '@'", "@\nit's \"@\" @\n@"),
            ("cat <<-'EOF'; cat <<\\B\n\t@\n\t$U `a` \\@\n\tEOF\n$U\nB\nprintf %s @", "@\n$U `a` \\@\n$U\n@"),
            (r#"sh -c 'printf "[%s]" @ "@"'; env sh -ec "printf '[%s]' '@' \@" 2>&1"#, "[@][@][@][@]"),
            (r#"sh -c "sh -c 'printf %s @'"; sh -c 'printf %s "$1"' sh @"#, "@@"),
            (r#"trap 'printf "[%s]" @' EXIT; if true; then eval "printf %s '@'"; fi"#, "@[@]"),
            ("sh <<A; sh -e <<'B'\nprintf %s '@' @\nA\nprintf %s \"@\"\nB\n", "@@@"),
        ] {
            assert_text(&shell, script, expected);
        }
    }
    assert_text(
        &["bash", "-c"],
        r#"printf '[%s]' $'\'@\t'; cat <<< @; [[ @ == '@' ]] && echo same"#,
        "['@\t]@\nsame\n",
    );
}

#[test]
fn the_script_is_found_however_the_shell_is_called() {
    for shell in [
        &["/bin/sh", "-c", "--"][..],
        &["bash", "-ec"],
        &["bash", "--norc", "-euo", "pipefail", "-c"],
        &["bash", "-c", "+x", "-O", "extglob"],
        &["env", "-i", "A=b", "sh", "-e", "-c"],
        &["timeout", "60", "nice", "sh", "-ce"],
        &["flock", "lock", "-c"],
        &["sh", "-c", r#"exec $0 "$1" "$2""#, "sh", "-c"],
    ] {
        assert_text(shell, "printf %s @", "@");
    }
}

#[test]
fn words_that_are_no_script_are_left_alone() {
    for words in [&["python3", "-c", "@"][..], &["sh", "script.sh", "-c", "@"], &["sh", "-c", "echo", "@", "@"]] {
        assert_eq!(line(words, "a 'b'").unwrap(), Vec::from_iter(words.iter().map(|it| it.replace('@', "a 'b'"))));
    }
    assert_eq!(output(&["sh", "-uc", "printf '[%s]' a @ '@' \"@\""], ""), "[a][][]");
    assert_eq!(output(&["sh", "-uc", "case @ in a) echo a;; *) echo other;; esac"], ""), "other\n");
    assert_eq!(output(&["sh", "-c", "env -i sh -c 'echo @'; A_b=1; echo ${A_@}"], "b"), "b\n1\n");
}

#[test]
fn what_cannot_be_kept_as_text_is_refused() {
    for script in [
        "echo $((@ + 1))",
        "((@ > 1)) && echo 3",
        "[[ '@' -eq 2 ]] && echo 3",
        "let a=@+1; echo $a",
        "a=123; echo ${a:@}",
        "bash -c 'echo $((@ + 1))'",
    ] {
        assert_eq!(output(&["bash", "-c", script], "2\n"), "3\n", "{script}");
        for value in ["a[$(touch ran)]", "name"] {
            assert_eq!(line(&["bash", "-c", script], value), Err(Refusal::NotANumber("V".into())), "{script}");
        }
    }
    for words in [["fish", "-c", "echo @"], ["sh", "-c", "echo ${A_@}"], ["sh", "-c", "cat <<'a b'\n@\na b"]] {
        assert_eq!(line(&words, "x; y"), Err(Refusal::Unquotable("V".into())));
    }
    assert_eq!(line(&["sh", "-c", &("\"$(".repeat(40_000) + "@")], "x"), Err(Refusal::TooDeep));
}

proptest::proptest! {
    #[test]
    fn no_script_has_a_value_outside_its_assignment(script in r#"(sh -c |eval |<<|E|@|[-'"`$(){}\[\]\\#;: \n]){0,30}"#) {
        if let Ok(words) = line(&["sh", "-c", "--", &script], "x; y") {
            proptest::prop_assert!(words[3].matches("x; y").count() <= 1);
        }
    }
}
