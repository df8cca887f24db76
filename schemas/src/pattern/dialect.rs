//! Rewrites patterns for the `regex` crate, whose dialect differs from Go's in a few places.

/// What a backslash and this letter stand for in Go.
fn ascii_class(letter: char) -> Option<&'static str> {
    Some(match letter {
        'd' => "[0-9]",
        'D' => "[^0-9]",
        'w' => "[0-9A-Za-z_]",
        'W' => "[^0-9A-Za-z_]",
        's' => r"[\t\n\f\r\x20]",
        'S' => r"[^\t\n\f\r\x20]",
        _ => return None,
    })
}

/// Changes nothing but `\w` and its like.
pub(super) fn with_ascii_classes(pattern: &str) -> String {
    let (mut ours, mut letters) = (String::new(), pattern.chars());
    while let Some(first) = letters.next() {
        let escaped = (first == '\\').then(|| letters.next()).flatten();
        match escaped.and_then(ascii_class) {
            Some(class) => ours.push_str(class),
            None => ours.extend([first].into_iter().chain(escaped)),
        }
    }
    ours
}

/// In Go, `\w` and its like are ASCII, `\Q` quotes, and `{` and `[` are themselves wherever they cannot be more.
pub(super) fn from_go(mut pattern: &str) -> String {
    let (mut ours, mut is_in_class) = (String::new(), false);
    while let Some(first) = pattern.chars().next() {
        let after = pattern.get(first.len_utf8()..).unwrap_or_default();
        let verbatim = match first {
            '\\' => {
                pattern = escape(after, &mut ours);
                continue;
            }
            '[' if is_in_class => named_class(pattern),
            '[' => {
                is_in_class = true;
                ["[^]", "[]", "[^", "["].into_iter().find(|opening| pattern.starts_with(opening))
            }
            ']' => std::mem::take(&mut is_in_class).then_some("]"),
            '&' | '~' if is_in_class => None,
            '-' if is_in_class && ours.ends_with('-') && !ours.ends_with(r"\-") => None,
            '{' => repetition(pattern),
            _ => pattern.get(..first.len_utf8()),
        };
        match verbatim {
            Some(verbatim) => ours.push_str(verbatim),
            None => ours.extend(['\\', first]),
        }
        pattern = verbatim.and_then(|verbatim| pattern.strip_prefix(verbatim)).unwrap_or(after);
    }
    ours
}

/// Translates what follows a backslash, and returns what is left.
fn escape<'a>(pattern: &'a str, ours: &mut String) -> &'a str {
    let mut letters = pattern.chars();
    let first = letters.next();
    let mut rest = letters.as_str();
    match first {
        Some(letter) if let Some(class) = ascii_class(letter) => ours.push_str(class),
        Some(boundary @ ('b' | 'B')) => ours.push_str(&format!(r"(?-u:\{boundary})")),
        Some(angle @ ('<' | '>')) => ours.push(angle),
        Some('Q') => {
            let (literal, after) = rest.split_once(r"\E").unwrap_or((rest, ""));
            ours.push_str(&regex::escape(literal));
            rest = after;
        }
        Some(kind @ ('p' | 'P' | 'x')) if rest.starts_with('{') => {
            let (name, after) = rest.split_once('}').unwrap_or((rest, ""));
            ours.push_str(&format!(r"\{kind}{name}}}"));
            rest = after;
        }
        other => ours.extend(['\\'].into_iter().chain(other)),
    }
    rest
}

/// The `[:alpha:]` that `pattern` starts with.
fn named_class(pattern: &str) -> Option<&str> {
    let name = pattern.strip_prefix("[:")?.bytes().take_while(|it| it.is_ascii_lowercase() || *it == b'^').count();
    pattern.get(..name + 4).filter(|class| class.ends_with(":]"))
}

/// The `{2,5}` that `pattern` starts with.
fn repetition(pattern: &str) -> Option<&str> {
    let counts = pattern.bytes().skip(1).take_while(|it| it.is_ascii_digit() || *it == b',').count();
    pattern.get(..counts + 2).filter(|found| counts > 0 && found.ends_with('}') && !found.starts_with("{,"))
}
