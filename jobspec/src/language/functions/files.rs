//! Functions of paths and files: all the I/O that a job file can cause. They only read.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::pattern::{compile, weight};
use super::{Arguments, Function, function};
use crate::language::limits::{self, Outcome, Problem};
use crate::language::quoted;
use crate::language::value::{Sequence, Value};

/// What it costs to ask the file system about one path.
const LOOKUP: usize = 2048;

pub const FUNCTIONS: &[Function] = &[
    function("abspath", 1..=1, absolute),
    function("basename", 1..=1, |given| Ok(last_name(&given.text(0)?).into())),
    function("dirname", 1..=1, |given| Ok(clean(given.text(0)?.trim_end_matches(|it| it != '/')).into())),
    function("file", 1..=1, text),
    function("filebase64", 1..=1, |given| Ok(STANDARD.encode(bytes(given)?).into())),
    function("fileexists", 1..=1, exists),
    function("fileset", 2..=2, matching),
    function("pathexpand", 1..=1, |given| Ok(with_home(&given.text(0)?)?.into())),
];

/// Resolves `.` and `..` by the text alone.
fn clean(path: &str) -> String {
    let root = if path.starts_with('/') { "/" } else { "" };
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." if names.last().is_some_and(|last| *last != "..") || !root.is_empty() => _ = names.pop(),
            _ => names.push(name),
        }
    }
    if root.is_empty() && names.is_empty() { ".".into() } else { format!("{root}{}", names.join("/")) }
}

fn last_name(path: &str) -> &str {
    path.split('/').rfind(|name| !name.is_empty()).unwrap_or(if path.is_empty() { "." } else { "/" })
}

fn absolute(given: &Arguments) -> Outcome<Value> {
    let path = Path::new(".").join(given.folder).join(&*given.text(0)?);
    let path = std::path::absolute(&path).map_err(|error| unreadable(&path, &error))?;
    Ok(clean(&path.to_string_lossy()).into())
}

fn with_home(path: &str) -> Outcome<String> {
    match path.strip_prefix('~') {
        None => Ok(path.into()),
        Some(rest) if rest.is_empty() || rest.starts_with('/') => {
            let home = std::env::home_dir().ok_or("the home folder is not known")?;
            Ok(clean(&format!("{}{rest}", home.display())))
        }
        Some(_) => Err("`~` can only stand for your own home folder".into()),
    }
}

fn located(given: &Arguments) -> Outcome<PathBuf> {
    given.budget.spend(LOOKUP)?;
    Ok(given.folder.join(clean(&with_home(&given.text(0)?)?)))
}

fn named(path: &Path) -> String {
    quoted(&path.to_string_lossy())
}

fn unreadable(path: &Path, error: &io::Error) -> Problem {
    match error.kind() {
        ErrorKind::NotFound => format!("there is no file {}", named(path)).into(),
        _ => format!("cannot read {}: {error}", named(path)).into(),
    }
}

/// Asked before a file is opened, since opening a pipe would wait for a writer.
fn is_file(path: &Path) -> Outcome<bool> {
    match fs::metadata(path) {
        Ok(found) if found.is_file() => Ok(true),
        Ok(_) => Err(format!("{} is not a regular file", named(path)).into()),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        Err(error) => Err(unreadable(path, &error)),
    }
}

fn exists(given: &Arguments) -> Outcome<Value> {
    is_file(&located(given)?).map(Value::Bool)
}

fn bytes(given: &Arguments) -> Outcome<Vec<u8>> {
    let mut path = located(given)?;
    if let (false, Some(fallback)) = (is_file(&path)?, given.fallback) {
        let other = fallback.join(&*given.text(0)?);
        path = if is_file(&other)? { other } else { path };
    }
    let mut bytes = Vec::new();
    let read = File::open(&path).and_then(|file| file.take(limits::FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
    given.budget.spend(read.map_err(|error| unreadable(&path, &error))?)?;
    if bytes.len() > limits::FILE_BYTES {
        return Err(Problem::OverLimit(format!("{} is larger than {} MiB", named(&path), limits::FILE_BYTES >> 20)));
    }
    Ok(bytes)
}

fn text(given: &Arguments) -> Outcome<Value> {
    Ok(String::from_utf8(bytes(given)?).map_err(|_| "the file is not UTF-8; filebase64() reads any file")?.into())
}

/// The regular files that match the pattern, as paths from the folder that the first argument names.
fn matching(given: &Arguments) -> Outcome<Value> {
    let (root, glob) = (given.folder.join(clean(&given.text(0)?)), clean(&format!("./{}", given.text(1)?)));
    let pattern = compile(&glob_as_regex(&glob), given.budget)?;
    // Only the folders in which the pattern can match are read.
    let fixed = glob.split(['*', '?', '[', '{', '\\']).next().unwrap_or_default().trim_end_matches(|it| it != '/');
    let deepest = if glob.contains("**") { usize::MAX } else { glob.matches('/').count() };
    let (mut folders, mut found) = (vec![fixed.to_owned()], Vec::new());
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(root.join(&folder)).into_iter().flatten().flatten() {
            let path = format!("{folder}{}", entry.file_name().to_string_lossy());
            given.budget.spend(LOOKUP + path.len() * weight(&pattern))?;
            match fs::metadata(entry.path()) {
                Ok(it) if it.is_dir() && path.matches('/').count() < deepest => folders.push(path + "/"),
                Ok(it) if it.is_file() && pattern.regex.is_match(&path) => found.push(Ok(path.into())),
                _ => {}
            }
        }
    }
    Value::sequence(Sequence::Set, found)
}

fn glob_as_regex(glob: &str) -> String {
    let (mut regex, mut open_braces) = (String::from("(?s)^"), 0);
    let (mut letters, mut starts_name) = (glob.chars(), true);
    while let Some(letter) = letters.next() {
        match letter {
            '*' if starts_name && (letters.as_str() == "*" || letters.as_str().starts_with("*/")) => {
                regex.push_str(if letters.nth(1).is_some() { "(?:.*/)?" } else { ".*" });
                continue;
            }
            '*' => regex.push_str("[^/]*"),
            '?' => regex.push_str("[^/]"),
            '[' => regex.push_str(&format!("[{}]", letters.by_ref().take_while(|it| *it != ']').collect::<String>())),
            '{' => {
                open_braces += 1;
                regex.push_str("(?:");
            }
            ',' if open_braces > 0 => regex.push('|'),
            '}' if open_braces > 0 => {
                open_braces -= 1;
                regex.push(')');
            }
            '\\' => regex.push_str(&regex::escape(&letters.next().unwrap_or(letter).to_string())),
            _ => regex.push_str(&regex::escape(&letter.to_string())),
        }
        starts_name = letter == '/';
    }
    regex + "$"
}
