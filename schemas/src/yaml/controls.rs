//! Carries control characters past the parser, which refuses them. JSON leaves some of them unescaped, and a script or
//! a banner in a manifest may hold an ESC as it is.

use std::borrow::Cow;

/// Each stands in as the character at its lowest byte in this block of private use.
const BLOCK: u32 = 0x10_FF00;

fn is_control(letter: char) -> bool {
    (letter.is_control() && !matches!(letter, '\t' | '\n' | '\r' | '\u{85}'))
        || matches!(letter, '\u{fffe}' | '\u{ffff}')
}

fn is_stand_in(letter: char) -> bool {
    u32::from(letter) >= BLOCK
}

/// `None` if the text has none, or may itself spell one of their stand-ins. The parser then refuses it.
pub(super) fn hide(text: &str) -> Option<String> {
    let spells =
        |escape: &str| text.as_bytes().windows(escape.len()).any(|it| it.eq_ignore_ascii_case(escape.as_bytes()));
    if !text.contains(is_control) || text.contains(is_stand_in) || spells(r"\U0010FF") || spells(r"\uDBFF") {
        return None;
    }
    let stand_in = |letter: char| char::from_u32(BLOCK | (u32::from(letter) & 0xFF)).filter(|_| is_control(letter));
    Some(text.chars().map(|letter| stand_in(letter).unwrap_or(letter)).collect())
}

/// For a scalar of a text that [`hide`] has changed.
pub(super) fn reveal(text: Cow<'_, str>) -> Cow<'_, str> {
    let original = |letter: char| match u32::from(letter).checked_sub(BLOCK) {
        Some(low @ 0xFE..) => char::from_u32(0xFF00 | low),
        low => low.and_then(char::from_u32),
    };
    if text.contains(is_stand_in) {
        text.chars().map(|letter| original(letter).unwrap_or(letter)).collect()
    } else {
        text
    }
}
