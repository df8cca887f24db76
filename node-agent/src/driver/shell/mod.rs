//! Keeps values that the job's author did not write from becoming code in a shell's script.
//!
//! A value of only harmless characters is put in as it is. Any other is assigned to a variable at the start of the
//! script, where the quoting is certain, and the script names that variable. So a script that the lexer misreads can
//! give wrong text, but never runs a value.

mod invocation;
mod lexer;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use self::invocation::{Dialect, Invocation};
use self::lexer::{Quoting, Slot, Token};

/// Text in which `${NAME}` has been replaced, and which still knows who wrote each part.
#[derive(Clone, Debug, Default)]
pub(crate) struct Expanded(Vec<Piece>);

#[derive(Clone, Debug)]
enum Piece {
    Authored(String),
    Value(Value),
}

/// What a dispatcher, a Secret, a ConfigMap or a node has given.
#[derive(Clone, Debug)]
struct Value {
    name: String,
    text: String,
}

/// No message quotes a value, which may be a secret.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("has ${{{0}}} in a shell's arithmetic, and its value is not a whole number")]
    NotANumber(String),
    #[error("has ${{{0}}} where the shell could take its value for code; read it from the environment, as \"${0}\"")]
    Unquotable(String),
    #[error("has a script that nests too deeply to keep values in it as text")]
    TooDeep,
}

impl Expanded {
    pub fn authored(text: &str) -> Self {
        Self(vec![Piece::Authored(text.into())])
    }

    pub fn value(name: &str, text: &str) -> Self {
        Self(vec![Piece::Value(Value { name: name.into(), text: text.into() })])
    }

    pub fn append(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub fn length(&self) -> usize {
        self.parts().map(str::len).sum()
    }

    pub fn text(&self) -> String {
        self.parts().collect()
    }

    fn parts(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(Piece::Authored(text) | Piece::Value(Value { text, .. }))| text.as_str())
    }

    fn tokens(&self) -> (Vec<Token>, Vec<&Value>) {
        let (mut tokens, mut values) = (Vec::new(), Vec::new());
        for piece in &self.0 {
            match piece {
                Piece::Authored(text) => tokens.extend(text.chars().map(Token::Char)),
                Piece::Value(value) => {
                    tokens.push(Token::Value(values.len()));
                    values.push(value);
                }
            }
        }
        (tokens, values)
    }

    fn begins_with_value(&self) -> bool {
        matches!(
            self.0.iter().find(|it| !matches!(it, Piece::Authored(text) if text.is_empty())),
            Some(Piece::Value(_))
        )
    }
}

/// The words of a command line as its program is to get them. Only those that a shell reads as a script are changed.
pub(crate) fn command_line(words: &[Expanded]) -> Result<Vec<String>, Refusal> {
    let mut invocation = Invocation::default();
    let finish = |word: &Expanded| {
        let text = word.text();
        match invocation.read(&text, word.begins_with_value()) {
            None => Ok(text),
            Some(Dialect::Posix) => script(word),
            Some(Dialect::Other) => match word.tokens().1.into_iter().find(|value| !value.is_harmless()) {
                Some(value) => Err(Refusal::Unquotable(value.name.clone())),
                None => Ok(text),
            },
        }
    };
    words.iter().map(finish).collect()
}

fn script(word: &Expanded) -> Result<String, Refusal> {
    let (tokens, values) = word.tokens();
    if values.is_empty() {
        return Ok(word.text());
    }
    let scan = lexer::scan(&tokens).ok_or(Refusal::TooDeep)?;
    let (mut variables, mut body) = (Variables::default(), String::new());
    for (at, token) in tokens.iter().enumerate() {
        match (*token, scan.edits.get(&at)) {
            (Token::Char(_), Some(edit)) => body.push_str(edit),
            (Token::Char(char), None) => body.push(char),
            (Token::Value(index), _) => {
                let value = values[index];
                let slot = scan.slots.get(&at).ok_or_else(|| Refusal::Unquotable(value.name.clone()))?;
                body.push_str(&variables.spell(value, slot, false)?);
            }
        }
    }
    Ok(variables.assignments() + &body)
}

impl Value {
    fn is_harmless(&self) -> bool {
        self.text.chars().all(|char| char.is_ascii_alphanumeric() || "_-./:@%+,=".contains(char))
    }

    fn is_number(&self) -> bool {
        let text = self.text.trim();
        text.strip_prefix(['-', '+']).unwrap_or(text).chars().all(|char| char.is_ascii_digit())
    }
}

/// By its text, each value's variable, and whether a shell that the script starts needs it.
#[derive(Default)]
struct Variables<'a>(BTreeMap<&'a str, (String, bool)>);

impl<'a> Variables<'a> {
    /// Where `sudo` or `env -i` has dropped an exported variable, the inner shell fails, and does not read it as empty.
    fn reference(&mut self, value: &'a Value, is_inner: bool) -> String {
        let next = self.0.len();
        let (name, is_exported) = self.0.entry(&value.text).or_insert_with(|| (format!("DROVER_VALUE_{next}"), false));
        *is_exported |= is_inner;
        format!("${{{name}{}}}", if is_inner && !value.text.is_empty() { "?" } else { "" })
    }

    /// What stands in the script for the value.
    fn spell(&mut self, value: &'a Value, slot: &Slot, is_inner: bool) -> Result<String, Refusal> {
        let (text, is_harmless) = (&value.text, value.is_harmless());
        let spelled = match (slot.quoting, slot.inner.as_deref()) {
            (Quoting::Arithmetic, _) if value.is_number() => text.trim().to_owned(),
            (Quoting::Arithmetic, _) => return Err(Refusal::NotANumber(value.name.clone())),
            (quoting, Some(inner)) if !is_harmless || inner.needs_check() => {
                let code = self.spell(value, inner, true)?;
                quote(&code, quoting).ok_or_else(|| Refusal::Unquotable(value.name.clone()))?
            }
            (Quoting::Comment, _) => String::new(),
            (Quoting::Name, _) if text.chars().all(|char| char.is_ascii_alphanumeric() || char == '_') => text.clone(),
            (Quoting::Single | Quoting::DollarSingle | Quoting::Verbatim, _) if is_harmless => text.clone(),
            (Quoting::Name | Quoting::Verbatim, _) => return Err(Refusal::Unquotable(value.name.clone())),
            // It comes to no argument, and is still a word where the grammar needs one, as after `case`.
            (Quoting::None, _) if text.is_empty() => self.reference(value, is_inner),
            // The quotes keep it from being a keyword, an assignment, or the end of a variable's name.
            (Quoting::None, _) if is_harmless => format!("\"{text}\""),
            (Quoting::Double, _) if is_harmless => format!("\"\"{text}"),
            (Quoting::None, _) => format!("\"{}\"", self.reference(value, is_inner)),
            // Even a harmless value could be the line that ends a here-document.
            (Quoting::Double | Quoting::HereDocument, _) => self.reference(value, is_inner),
            (Quoting::Single, _) => format!("'\"{}\"'", self.reference(value, is_inner)),
            (Quoting::DollarSingle, _) => format!("'\"{}\"$'", self.reference(value, is_inner)),
        };
        // The backslash gets a character of its own to act on. Outside quotes, it and a newline vanish together.
        Ok(match (slot.follows_backslash, slot.quoting) {
            (false, _) => spelled,
            (true, Quoting::None | Quoting::Name | Quoting::Arithmetic) => format!("\n{spelled}"),
            (true, _) => format!("\\{spelled}"),
        })
    }

    /// They take no line of their own, so that the shell's messages name the lines that the author sees.
    fn assignments(&self) -> String {
        let assign = |(text, (name, is_exported)): (&&str, &(String, bool))| {
            format!("{}{name}='{}'; ", if *is_exported { "export " } else { "" }, text.replace('\'', r"'\''"))
        };
        self.0.iter().map(assign).collect()
    }
}

/// Makes an outer shell pass `code` on unchanged. It avoids backslashes where it can, since backquotes would use them up.
fn quote(code: &str, quoting: Quoting) -> Option<String> {
    let in_single = code.replace('\'', r#"'"'"'"#);
    Some(match quoting {
        Quoting::None => format!("'{in_single}'"),
        Quoting::Single => in_single,
        Quoting::Double => format!("\"'{in_single}'\""),
        Quoting::DollarSingle => format!("''{in_single}'$'"),
        Quoting::HereDocument => code.replace('\\', r"\\").replace('$', r"\$"),
        Quoting::Verbatim => code.into(),
        Quoting::Arithmetic | Quoting::Name | Quoting::Comment => return None,
    })
}
