//! YAML with the order, the quotes and the line breaks that Nomad's `toYAML` gives it.

use std::fmt::Write;

use gotmpl::Value;

use super::printing::float;

/// A line that has grown longer is broken at its next space.
const WIDTH: usize = 80;
const WORDS: &str = "y Y yes Yes YES n N no No NO true True TRUE false False FALSE on On ON off Off OFF ~ null Null NULL \
    .nan .NaN .NAN .inf .Inf .INF +.inf +.Inf +.INF -.inf -.Inf -.INF";

pub(super) fn write(value: &Value) -> String {
    let mut writer = Writer::default();
    writer.node(value, 0);
    writer.text.trim().into()
}

#[derive(Default)]
struct Writer {
    text: String,
    column: usize,
}

impl Writer {
    fn put(&mut self, piece: &str) {
        self.text += piece;
        self.column += piece.chars().count();
    }

    fn new_line(&mut self, indent: usize) {
        self.text += if self.text.ends_with('\n') { "" } else { "\n" };
        self.column = 0;
        self.put(&" ".repeat(indent));
    }

    /// It begins where the text ends, and its further lines at `indent`.
    fn node(&mut self, value: &Value, indent: usize) {
        match value {
            Value::List(items) if !items.is_empty() => {
                for (position, item) in items.iter().enumerate() {
                    if position > 0 {
                        self.new_line(indent);
                    }
                    self.put("- ");
                    self.node(item, indent + 2);
                }
            }
            Value::Map(entries) if !entries.is_empty() => {
                let mut entries = Vec::from_iter(entries.iter());
                entries.sort_by_cached_key(|(key, _)| rank(key));
                for (position, (key, item)) in entries.into_iter().enumerate() {
                    if position > 0 {
                        self.new_line(indent);
                    }
                    self.put(&format!("{}:", on_one_line(key)));
                    let inner = if matches!(item, Value::List(_)) { indent } else { indent + 2 };
                    match item {
                        Value::List(_) | Value::Map(_) if item.is_truthy() => self.new_line(inner),
                        _ => self.put(" "),
                    }
                    self.node(item, inner);
                }
            }
            Value::List(_) => self.put("[]"),
            Value::Map(_) => self.put("{}"),
            Value::Nil => self.put("null"),
            Value::Float(number) => {
                self.put(&float(*number).replace("+Inf", ".inf").replace("Inf", ".inf").replace("NaN", ".nan"))
            }
            Value::String(text) if suits_a_block(text) => self.block(text, indent.max(2)),
            Value::String(text) => self.folded(&on_one_line(text), indent.max(2)),
            Value::Function(_) => self.put("\"\""),
            other => self.put(&other.to_string()),
        }
    }

    fn block(&mut self, text: &str, indent: usize) {
        let ending = match text.strip_suffix('\n') {
            None => "-",
            Some(rest) if rest.is_empty() || rest.ends_with('\n') => "+",
            Some(_) => "",
        };
        self.put(&format!("|{}{ending}\n", if text.starts_with([' ', '\n']) { "2" } else { "" }));
        for line in text.split_inclusive('\n') {
            self.put(&" ".repeat(if line == "\n" { 0 } else { indent }));
            self.put(line);
        }
    }

    fn folded(&mut self, scalar: &str, indent: usize) {
        let letters = Vec::from_iter(scalar.chars());
        let (is_escaped, quotes) = (scalar.starts_with('"'), usize::from(scalar.starts_with(['"', '\''])));
        for (at, letter) in letters.iter().enumerate() {
            let is_inner = at > quotes && at + quotes + 1 < letters.len();
            let is_due = *letter == ' ' && is_inner && self.column > WIDTH && letters[at - 1] != ' ';
            match is_due.then(|| letters[at + 1] == ' ') {
                Some(false) => self.new_line(indent),
                Some(true) if is_escaped => {
                    self.new_line(indent);
                    self.put("\\");
                }
                _ => self.put(letter.encode_utf8(&mut [0; 4])),
            }
        }
    }
}

/// Signs come before numbers, which count by their value, and letters come last.
fn rank(key: &str) -> Vec<(u8, u64, usize)> {
    let letters = Vec::from_iter(key.chars());
    let of_run = |run: &[char]| match String::from_iter(run).parse() {
        Ok(number) => (1, number, run.len()),
        Err(_) => (if run[0].is_alphabetic() { 2 } else { 0 }, run[0].into(), 0),
    };
    letters.chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit()).map(of_run).collect()
}

fn is_printable(letter: char) -> bool {
    matches!(letter, ' '..='~' | '\u{a0}'..='\u{fffd}') && !matches!(letter, '\u{feff}' | '\u{2028}' | '\u{2029}')
}

fn suits_a_block(text: &str) -> bool {
    text.contains('\n') && text.split('\n').all(|line| !line.ends_with(' ') && line.chars().all(is_printable))
}

/// Whether a reader would take it for a number, a time, a truth value or nothing, if it had no quotes.
fn has_other_type(text: &str) -> bool {
    let digits = text.replace('_', "");
    let unsigned = digits.strip_prefix(['+', '-']).unwrap_or(&digits);
    let has_radix = [("0x", 16), ("0o", 8), ("0b", 2)]
        .iter()
        .any(|(prefix, radix)| unsigned.strip_prefix(prefix).is_some_and(|it| u64::from_str_radix(it, *radix).is_ok()));
    let is_clock = unsigned.split_once(':').is_some_and(|(hours, rest)| {
        let mut parts = rest.split('.').next().unwrap_or_default().split(':');
        hours.parse::<u64>().is_ok() && parts.all(|it| it.len() <= 2 && it.parse::<u8>().is_ok_and(|it| it < 60))
    });
    let is_date = text.get(4..5) == Some("-") && text.parse::<jiff::civil::Date>().is_ok();
    let is_number = !text.starts_with('_')
        && unsigned.starts_with(|c: char| c.is_ascii_digit() || c == '.')
        && (has_radix || is_clock || unsigned.parse().is_ok_and(f64::is_finite));
    is_number
        || is_date
        || text.is_empty()
        || WORDS.split(' ').any(|word| word == text)
        || (text.get(4..5) == Some("-") && text.parse::<jiff::Timestamp>().is_ok())
}

fn on_one_line(text: &str) -> String {
    if has_other_type(text) || !text.chars().all(is_printable) {
        let mut quoted = String::from('"');
        for letter in text.chars() {
            let named =
                "\0\x07\x08\t\n\x0b\x0c\r\x1b\"\\\u{85}\u{2028}\u{2029}".chars().zip("0abtnvfre\"\\NLP".chars());
            let _ = match (named.into_iter().find(|(it, _)| *it == letter), u32::from(letter)) {
                (Some((_, name)), _) => write!(quoted, "\\{name}"),
                _ if is_printable(letter) => write!(quoted, "{letter}"),
                (_, code @ ..0x100) => write!(quoted, "\\x{code:02X}"),
                (_, code @ ..0x1_0000) => write!(quoted, "\\u{code:04X}"),
                (_, code) => write!(quoted, "\\U{code:08X}"),
            };
        }
        return quoted + "\"";
    }
    let spaced = format!("{text} ");
    let is_syntax = text.starts_with(|c: char| " #,[]{}&*!|>'\"%@`".contains(c))
        || ["---", "...", "- ", "? "].iter().any(|start| spaced.starts_with(start))
        || spaced.contains(": ")
        || text.contains(" #")
        || text.ends_with(' ');
    if is_syntax { format!("'{}'", text.replace('\'', "''")) } else { text.into() }
}
