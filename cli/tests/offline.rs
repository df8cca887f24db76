//! What needs no server. Being here also makes `cargo test` build the binary that the end-to-end tests run.

use std::process::Command;

/// The exit status, and all that was printed.
fn drover(args: &[&str], files: &[(&str, &str)]) -> (i32, String) {
    let dir = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, content)| std::fs::write(dir.path().join(name), content).unwrap());
    let mut command = Command::new(env!("CARGO_BIN_EXE_drover"));
    command.args(args).current_dir(&dir).env("XDG_STATE_HOME", dir.path()).env_remove("DROVER_CONFIG");
    let output = command.output().unwrap();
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
