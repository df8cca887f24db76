//! Turns a file, as some editor saved it, into text with Unix line ends.

use std::borrow::Cow;

use serde::de::IgnoredAny;

use super::SyntaxError;

pub(super) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, SyntaxError> {
    // Without a BOM, UTF-16 shows in the zero half of its first character, which is ASCII in any manifest.
    let mut text = match bytes {
        [0xFF, 0xFE, 0, 0, ..] | [0, 0, ..] => Err(SyntaxError::at(1, "the file is UTF-32; save it as UTF-8")),
        [0xFF, 0xFE, ..] | [_, 0, ..] => utf16(bytes, u16::from_le_bytes).map(Cow::Owned),
        [0xFE, 0xFF, ..] | [0, _, ..] => utf16(bytes, u16::from_be_bytes).map(Cow::Owned),
        _ => std::str::from_utf8(bytes).map(Cow::Borrowed).map_err(|error| {
            let line = 1 + bytes[..error.valid_up_to()].iter().filter(|byte| **byte == b'\n').count();
            SyntaxError::at(line, "the file is neither UTF-8 nor UTF-16; save it as UTF-8")
        }),
    }?;
    // Files joined by `cat` have a BOM at the start of each part.
    for line_end in ["\r\n", "\r", "\n\u{feff}"] {
        if text.contains(line_end) {
            text = text.replace(line_end, "\n").into();
        }
    }
    if text.starts_with('\u{feff}') {
        text = text.trim_start_matches('\u{feff}').to_owned().into();
    }
    match text.lines().position(|line| line.contains('\0')) {
        Some(index) => Err(SyntaxError::at(index + 1, "the line holds a NUL character; is this a text file?")),
        None if text.contains("\\u") && serde_json::from_str::<IgnoredAny>(&text).is_ok() => {
            Ok(join_surrogates(&text).into())
        }
        None => Ok(text),
    }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, SyntaxError> {
    let (pairs, odd) = bytes.as_chunks::<2>();
    let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
    text.ok().filter(|_| odd.is_empty()).ok_or_else(|| SyntaxError::at(1, "the file is damaged UTF-16"))
}

/// JSON spells a character beyond U+FFFF as two escapes, which YAML does not know.
fn join_surrogates(mut json: &str) -> String {
    let mut joined = String::new();
    while let Some(at) = json.find('\\') {
        let (before, escape) = json.split_at(at);
        let pair = escape.get(..12).and_then(|pair| serde_json::from_str::<char>(&format!("\"{pair}\"")).ok());
        joined += before;
        joined += &pair.map_or_else(|| escape[..2].to_owned(), String::from);
        json = &escape[if pair.is_some() { 12 } else { 2 }..];
    }
    joined + json
}
