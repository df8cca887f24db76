//! `yamlencode()`, byte for byte as Nomad writes it: the result is often a file whose change restarts a task.

use crate::language::limits::{self, Outcome};
use crate::language::value::Value;

/// Quoted text is folded at its first space past this column.
const WIDTH: usize = 80;

pub fn write(value: &Value) -> Outcome<String> {
    let mut writer = Writer::default();
    writer.node(value, 0)?;
    writer.new_line(0)?;
    if matches!(value, Value::Null | Value::Bool(_) | Value::Number(_)) {
        writer.put("...\n");
    }
    Ok(writer.text)
}

#[derive(Default)]
struct Writer {
    text: String,
    column: usize,
}

impl Writer {
    fn put(&mut self, text: &str) {
        self.text.push_str(text);
        self.column += text.chars().count();
    }

    fn end_line(&mut self) {
        self.text.push('\n');
        self.column = 0;
    }

    fn new_line(&mut self, indent: usize) -> Outcome<()> {
        if self.column > 0 {
            self.end_line();
        }
        self.put(&" ".repeat(indent));
        limits::check_size(self.text.len())
    }

    /// Writes from where the line has got to. Further lines are indented by `indent`.
    fn node(&mut self, value: &Value, indent: usize) -> Outcome<()> {
        match value {
            Value::Sequence(_, items) if !items.content.is_empty() => {
                for (at, item) in items.content.iter().enumerate() {
                    if at > 0 {
                        self.new_line(indent)?;
                    }
                    self.put("- ");
                    self.node(item, indent + 2)?;
                }
            }
            Value::Mapping(_, entries) if !entries.content.is_empty() => {
                for (at, (key, value)) in entries.content.iter().enumerate() {
                    if at > 0 {
                        self.new_line(indent)?;
                    }
                    self.entry(key, value, indent)?;
                }
            }
            Value::Text(text) if suits_a_block(text) => self.block(text, indent.max(2))?,
            Value::Text(text) => self.quoted(text, Some(indent.max(2)))?,
            other => self.put(&super::encoding::to_json(other)),
        }
        Ok(())
    }

    fn entry(&mut self, key: &str, value: &Value, indent: usize) -> Outcome<()> {
        if key.len() > 128 || key.contains('\n') {
            self.put("? ");
            self.node(&key.into(), indent + 2)?;
            self.new_line(indent)?;
            self.put(": ");
            return self.node(value, indent + 2);
        }
        self.quoted(key, None)?;
        self.put(":");
        let inner = if matches!(value, Value::Sequence(..)) { indent } else { indent + 2 };
        if value.items().is_ok_and(|items| !items.is_empty()) || value.entries().is_ok_and(|it| !it.is_empty()) {
            self.new_line(inner)?;
        } else {
            self.put(" ");
        }
        self.node(value, inner)
    }

    fn block(&mut self, text: &str, indent: usize) -> Outcome<()> {
        self.put(if text.starts_with([' ', '\n']) { "|2" } else { "|" });
        if !text.ends_with('\n') {
            self.put("-");
        } else if text == "\n" || text.ends_with("\n\n") {
            self.put("+");
        }
        self.end_line();
        for line in text.split_terminator('\n') {
            if !line.is_empty() {
                self.new_line(indent)?;
                self.put(line);
            }
            self.end_line();
        }
        Ok(())
    }

    fn quoted(&mut self, text: &str, fold_to: Option<usize>) -> Outcome<()> {
        self.put("\"");
        let (mut letters, mut previous) = (text.chars().peekable(), ' ');
        while let Some(letter) = letters.next() {
            match (fold_to, letters.peek()) {
                (Some(indent), Some(next)) if letter == ' ' && previous != ' ' && self.column > WIDTH => {
                    self.new_line(indent)?;
                    self.put(if *next == ' ' { "\\" } else { "" });
                }
                _ => self.letter(letter),
            }
            previous = letter;
        }
        self.put("\"");
        Ok(())
    }

    fn letter(&mut self, letter: char) {
        let named = "\0\x07\x08\t\n\x0b\x0c\r\x1b\"\\\u{85}\u{2028}\u{2029}".chars().zip("0abtnvfre\"\\NLP".chars());
        let code = u32::from(letter);
        match named.into_iter().find(|(special, _)| *special == letter) {
            Some((_, name)) => self.put(&format!("\\{name}")),
            None if is_printable(letter) => self.put(letter.encode_utf8(&mut [0; 4])),
            None if code <= 0xff => self.put(&format!("\\x{code:02X}")),
            None if code <= 0xffff => self.put(&format!("\\u{code:04X}")),
            None => self.put(&format!("\\U{code:08X}")),
        }
    }
}

fn is_printable(letter: char) -> bool {
    matches!(letter, '\n' | ' '..='~' | '\u{a0}'..='\u{fffd}') && letter != '\u{feff}'
}

fn suits_a_block(text: &str) -> bool {
    text.contains('\n') && !text.ends_with(' ') && !text.contains(" \n") && text.chars().all(is_printable)
}
