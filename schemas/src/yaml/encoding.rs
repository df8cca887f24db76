//! Turns a file, as some editor saved it, into text with Unix line ends.

use super::SyntaxError;

pub(super) fn decode(bytes: &[u8]) -> Result<String, SyntaxError> {
    // Without a BOM, UTF-16 shows in the zero half of its first character, which is ASCII in any manifest.
    let text = match bytes {
        [0xFF, 0xFE, 0, 0, ..] | [0, 0, ..] => Err(SyntaxError::at(1, "the file is UTF-32; save it as UTF-8")),
        [0xFF, 0xFE, ..] | [_, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0xFE, 0xFF, ..] | [0, _, ..] => utf16(bytes, u16::from_be_bytes),
        _ => std::str::from_utf8(bytes).map(str::to_owned).map_err(|error| {
            let line = 1 + bytes[..error.valid_up_to()].iter().filter(|byte| **byte == b'\n').count();
            SyntaxError::at(line, "the file is neither UTF-8 nor UTF-16; save it as UTF-8")
        }),
    }?;
    // Files joined by `cat` have a BOM at the start of each part.
    let text = text.replace("\r\n", "\n").replace('\r', "\n").replace("\n\u{feff}", "\n");
    let text = text.trim_start_matches('\u{feff}');
    match text.lines().position(|line| line.contains('\0')) {
        Some(index) => Err(SyntaxError::at(index + 1, "the line holds a NUL character; is this a text file?")),
        None => Ok(text.to_owned()),
    }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, SyntaxError> {
    let (pairs, odd) = bytes.as_chunks::<2>();
    let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
    text.ok().filter(|_| odd.is_empty()).ok_or_else(|| SyntaxError::at(1, "the file is damaged UTF-16"))
}
