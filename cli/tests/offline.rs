//! What needs no server. Being here also makes `cargo test` build the binary that the end-to-end tests run.

use std::path::Path;
use std::process::Command;

/// The exit status, and all that was printed.
fn drover(args: &[&str], files: &[(&str, &str)]) -> (i32, String) {
    let dir = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, content)| std::fs::write(dir.path().join(name), content).unwrap());
    drover_in(dir.path(), args, &[])
}

fn drover_in(dir: &Path, args: &[&str], variables: &[(&str, &str)]) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_drover"));
    command.args(args).current_dir(dir).env("XDG_STATE_HOME", dir).env_remove("DROVER_CONFIG");
    let output = command.envs(variables.iter().copied()).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

const WEB: &str = include_str!("../../manifests/web.yaml");

#[test]
fn validate_names_every_problem_with_its_file_and_line() {
    assert_eq!(drover(&["validate", "-f", "a.yaml"], &[("a.yaml", WEB)]), (0, "job/web is valid\n".into()));
    let files = [("a.yaml", &*WEB.replace("count:", "cuont:")), ("b.yaml", "kind: Jbo\n")];
    let expected = "error: 2 problems:\n\
        ./a.yaml:14: spec.groups[0].cuont: unknown field; did you mean \"count\"?\n\
        ./b.yaml:1: kind: unknown kind \"Jbo\"; did you mean \"Job\"?\n";
    assert_eq!(drover(&["validate", "-f", "."], &files), (1, expected.into()));
}

#[test]
fn input_that_is_missing_or_empty_is_an_error() {
    for (file, cause) in
        [("none.yaml", "cannot read none.yaml: No such file"), ("empty.yaml", "there is no object in empty.yaml")]
    {
        let (code, output) = drover(&["validate", "-f", file], &[("empty.yaml", "# nothing\n---\n")]);
        assert!(code == 1 && output.contains(cause), "{output}");
    }
}

#[test]
fn wrong_usage_exits_with_2_before_any_server_is_asked() {
    for (args, cause) in [
        (&["get"][..], "name a kind"),
        (&["get", "jbos"], "did you mean \"jobs\"?"),
        (&["get", "aloc"], "did you mean \"alloc\"?"),
        (&["aply"], "'apply'"),
        (&["rollout", "promte", "web"], "'promote'"),
        (&["logs", "web", "--folow"], "'--follow'"),
        (&["init", "../web"], "not a valid name"),
        (&["completion", "bsah"], "possible values: bash"),
        (&["get", "job", "../nodes"], "not a valid name"),
        (&["get", "jobs", "-l", "a in (b"], "invalid label selector"),
        (&["delete", "jobs"], "name what to delete"),
        (&["delete", "jobs", "-l", " "], "name what to delete"),
        (&["scale", "web", "-1"], "0 or more"),
        (&["dev", "--memory", "128"], "has no unit"),
        (&["dev", "--label", "drover.dev/name=x"], "the agent's own facts"),
    ] {
        let (code, output) = drover(args, &[]);
        assert!(code == 2 && output.contains(cause), "{args:?}: {code} {output}");
    }
}

#[test]
fn a_broken_kubeconfig_is_named_and_not_quoted() {
    let (code, output) = drover(&["get", "jobs", "--kubeconfig", "config"], &[("config", "users: [token: hunter2\n")]);
    assert!(code == 1 && output.contains("kubeconfig config:") && !output.contains("hunter2"), "{output}");
}

#[test]
fn init_writes_a_valid_manifest_and_overwrites_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let run = |args: &[&str]| drover_in(dir.path(), args, &[]);
    for name in ["shop", "null", "007", &"x".repeat(63)] {
        assert_eq!(run(&["init", name]).0, 0);
        assert_eq!(run(&["validate", "-f", &format!("{name}.yaml")]), (0, format!("job/{name} is valid\n")));
    }
    let written = std::fs::read_to_string(dir.path().join("shop.yaml")).unwrap();
    assert_eq!(run(&["init", "shop", "-o", "-"]), (0, written.clone()));
    std::os::unix::fs::symlink("elsewhere", dir.path().join("link")).unwrap();
    for file in ["shop.yaml", "link"] {
        let (code, output) = run(&["init", "-o", file]);
        assert!(code == 1 && output.contains("exists already"), "{output}");
    }
    assert_eq!(std::fs::read_to_string(dir.path().join("shop.yaml")).unwrap(), written);

    let with_all = ["constraints", "canary", "PASSWORD"]
        .iter()
        .fold(written, |text, key| text.replace(&format!("# {key}:"), &format!("{key}:")));
    assert_eq!(drover(&["validate", "-f", "a"], &[("a", &with_all)]), (0, "job/shop is valid\n".into()));
}

#[test]
fn bash_completes_commands_and_flags() {
    let (_, script) = drover(&["completion", "bash"], &[]);
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("script"), script).unwrap();
    for (before, typed, expected) in [("rollout", "pro", "promote\n"), ("agent", "--con", "--config\n")] {
        let ask = format!(
            ". ./script; COMP_WORDS=(drover {before} {typed}); COMP_CWORD=2; _drover drover {typed} {before}; echo $COMPREPLY"
        );
        let answer = Command::new("bash").args(["-c", &ask]).current_dir(&dir).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&answer.stdout), expected);
    }
    for shell in ["zsh", "fish"] {
        let (code, script) = drover(&["completion", shell], &[]);
        assert!(code == 0 && script.contains("to-version"), "{shell}");
    }
}

#[test]
fn every_command_has_a_man_page_with_its_examples() {
    let dir = tempfile::tempdir().unwrap();
    assert_eq!(drover_in(dir.path(), &["man", "man1"], &[]).0, 0);
    let pages: Vec<_> = dir.path().join("man1").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(pages.len() > 60);
    assert!(pages.iter().all(|page| std::fs::read_to_string(page).unwrap().contains(".SH EXAMPLES\n.nf\n\\&#")));
    let undo = std::fs::read_to_string(dir.path().join("man1/drover-rollout-undo.1")).unwrap();
    assert!(undo.contains(r"\&drover rollout undo web \-\-to\-version 3"), "{undo}");
    let (code, output) = drover_in(dir.path(), &["man", "man1/drover.1"], &[]);
    assert!(code == 1 && output.contains("cannot create the folder"), "{output}");
}

#[test]
fn a_fault_in_a_config_file_is_named_with_its_line_and_key() {
    for (content, expected) in [
        ("cpu: 1\ndata_dir: d\n", "a.yaml:2: data_dir: unknown field; did you mean \"data-dir\"?"),
        ("listen: 127.0.0.1:0\n", "a.yaml:1: listen: unknown field"),
        ("\nmemory: 128\n", "a.yaml:2: memory: \"128\""),
        ("drivers:\n  - exec\n  - podman\n", "a.yaml:3: drivers[1]: \"podman\": the drivers are"),
        ("label:\n  zone: a\n  rack: not this\n", "a.yaml:3: label.rack: "),
        ("name: [a, b]\n", "a.yaml:1: name: takes one value"),
        ("server: {a: b}\n", "a.yaml:1: server: takes a value or a list"),
        ("allow-privileged: maybe\n", "a.yaml:1: allow-privileged: \"maybe\" is neither true nor false"),
        ("data-dir: ''\n", "a.yaml:1: data-dir: a value is empty"),
        ("cpu: 1\ncpu: 2\n", "a.yaml:2: cpu: "),
        ("cpu: [1\n", "a.yaml:1: invalid YAML"),
        ("cpu = 1\n", "a.yaml:1: "),
        ("# nothing yet\n", "DROVER_AGENT_FLAG"),
        ("data-dir: d\nlabel:\n", "--token-file"),
    ] {
        let (code, output) = drover(&["agent", "--config", "a.yaml"], &[("a.yaml", content)]);
        assert!(code == 2 && output.contains(expected), "{content}: {code} {output}");
    }
    for (file, cause) in [("none.yaml", "No such file"), (".", "Is a directory"), ("/dev/zero", "it is larger than")] {
        let (code, output) = drover(&["server", "--config", file], &[]);
        assert!(code == 2 && output.contains(&format!("cannot read {file}: {cause}")), "{output}");
    }
}

#[test]
fn every_flag_of_a_daemon_is_a_key_and_a_variable() {
    let dir = tempfile::tempdir().unwrap();
    for daemon in ["dev", "server", "agent"] {
        let (_, help) = drover(&[daemon, "--help"], &[]);
        let own = help.split("Options of the client commands").next().unwrap();
        let flags = own.lines().filter(|line| line.trim_start().starts_with('-'));
        let flags = flags.filter_map(|line| line.split_once("--")?.1.split(' ').next());
        let flags: Vec<&str> = flags.filter(|flag| !["help", "config"].contains(flag)).collect();
        assert!(flags.len() > 15, "{help}");

        let file: String = flags.iter().map(|flag| format!("{flag}: ''\n")).collect();
        let (code, output) = drover(&[daemon, "--config", "a.yaml"], &[("a.yaml", &file)]);
        assert!(code == 2 && output.lines().count() == flags.len() && !output.contains("unknown"), "{output}");
        for flag in flags {
            let variable = format!("DROVER_{daemon}_{flag}").to_uppercase().replace('-', "_");
            let (code, output) = drover_in(dir.path(), &[daemon], &[(&variable, " ")]);
            assert!(code == 2 && output.starts_with(&format!("error: {variable}: ")), "{output}");
        }
    }
    let (_, output) = drover_in(dir.path(), &["agent"], &[("DROVER_AGENT_DATADIR", "d")]);
    assert!(output.contains("DROVER_AGENT_DATADIR is no setting, and is ignored; did you mean DROVER_AGENT_DATA_DIR?"));
}

const NOMAD_JOB: &str = r#"variable "words" {}
job "Hello_World" {
  group "g" {
    task "t" {
      driver = "docker"
      config { image = "hello" }
      template {
        destination = "local/words"
        data        = "${var.words}\n${file("tail.txt")}"
      }
    }
  }
}
"#;

#[test]
fn a_nomad_job_is_converted_offline_however_it_was_saved_and_its_variables_are_given() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::create_dir(dir.path().join("jobs")).unwrap();
    let write = |name: &str, text: &str| std::fs::write(dir.path().join(name), text).unwrap();
    write("jobs/a.nomad", NOMAD_JOB);
    write("jobs/tail.txt", "end\n");
    write("jobs/values.hcl", "words = \"hi\"\n");
    write("windows.txt", &format!("\u{feff}{}", NOMAD_JOB.replace("tail", "jobs/tail").replace('\n', "\r\n")));
    let run = |args: &[&str], variables: &[(&str, &str)]| drover_in(dir.path(), args, variables);
    let (code, output) = run(&["convert", "-f", "jobs/a.nomad", "--var", "words=hi"], &[]);
    let (yaml, warning) = output.split_once("warning: ").unwrap();
    assert!(
        code == 0 && yaml.ends_with("              data: |\n                hi\n                end\n"),
        "{output}"
    );
    assert!(warning.starts_with(r#"jobs/a.nomad:2:1: the job "Hello_World" is called "hello-world""#), "{warning}");
    assert!(run(&["convert", "-f", "jobs", "--var-file", "jobs/values.hcl"], &[]).1.starts_with(yaml));
    assert!(run(&["convert", "-f", "windows.txt"], &[("NOMAD_VAR_words", "hi")]).1.starts_with(yaml));
    write("converted.yaml", yaml);
    assert_eq!(run(&["validate", "-f", "converted.yaml"], &[]), (0, "job/hello-world is valid\n".into()));

    let (code, output) = run(&["validate", "-f", "jobs/a.nomad"], &[]);
    assert!(
        code == 1 && output.contains("jobs/a.nomad:1:") && output.contains("1 | variable \"words\" {}\n"),
        "{output}"
    );
    let (code, output) = run(&["validate", "-f", "jobs/a.nomad", "--var", "words=a", "--var", "wrds=b"], &[]);
    assert!(code == 1 && output.contains(r#"no job file has the variable "wrds"; did you mean "words"?"#), "{output}");
}
