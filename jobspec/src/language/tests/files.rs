use std::fs;
use std::path::Path;

use serde_json::json;

use super::*;
use crate::language::limits::FILE_BYTES;

fn value_in(folder: &Path, expression: &str) -> Result<Value, Vec<String>> {
    first_value(&job_with(expression), &Inputs { folder: folder.into(), ..Inputs::default() })
}

#[test]
fn paths_are_relative_to_the_folder() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir_all(folder.path().join("conf/more")).unwrap();
    for name in ["top.txt", "conf/a.txt", "conf/b.ini", "conf/more/c.txt"] {
        fs::write(folder.path().join(name), "${kept}\r\n").unwrap();
    }
    let table = [
        (r#"file("conf/absent/../a.txt")"#, json!("${kept}\r\n")),
        (r#"[fileexists("top.txt"), fileexists("a.txt")]"#, json!([true, false])),
        (r#"fileset("conf", "*.{txt,ini}")"#, json!(["a.txt", "b.ini"])),
        (r#"fileset(".", "conf/**/?.txt")"#, json!(["conf/a.txt", "conf/more/c.txt"])),
        (r#"fileset("absent", "*")"#, json!([])),
        (r#"try(file("absent"), "none")"#, json!("none")),
    ];
    for (expression, expected) in table {
        assert_eq!(value_in(folder.path(), expression), Ok(expected), "{expression}");
    }
}

#[test]
fn only_regular_files_of_a_fair_size_are_read() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("binary"), [0xff]).unwrap();
    fs::File::create(folder.path().join("large")).unwrap().set_len(FILE_BYTES as u64 + 1).unwrap();
    let table = [
        (r#"file("/dev/zero")"#, "is not a regular file"),
        (r#"file(".")"#, "is not a regular file"),
        (r#"file("absent")"#, "there is no file"),
        (r#"file("binary")"#, "is not UTF-8"),
        (r#"filebase64("large")"#, "is larger than 4 MiB"),
    ];
    for (expression, expected) in table {
        let errors = value_in(folder.path(), expression).unwrap_err();
        assert!(errors[0].starts_with("2:1 ") && errors[0].contains(expected), "{errors:?}");
    }
}

#[cfg(unix)]
#[test]
fn a_search_through_looping_links_ends() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["a", "b"] {
        std::os::unix::fs::symlink(".", folder.path().join(name)).unwrap();
    }
    let errors = value_in(folder.path(), r#"fileset(".", "**")"#).unwrap_err();
    assert_eq!(errors, ["2:1 the file takes too many steps to evaluate"]);
}

#[test]
fn the_sample_jobs_evaluate() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/jobs");
    let inputs = Inputs { folder: folder.clone(), ..Inputs::default() };
    let [language, functions] =
        ["language.nomad.hcl", "functions.nomad.hcl"].map(|name| fs::read_to_string(folder.join(name)).unwrap());
    for text in [&language, &functions] {
        first_value(text, &inputs).unwrap();
    }
    let untried = crate::language::functions::names().filter(|name| !functions.contains(&format!("{name}(")));
    assert_eq!(untried.collect::<Vec<_>>(), ["bcrypt", "rsadecrypt", "uuidv4"]);
}
