//! The text that stands in for a reference which only a node can resolve, such as `${attr.kernel.name}`.

use std::ops::Range;

use crate::language::syntax::Kept;

/// How many spaces and braces after a reference are looked at. The text can grow with the square of it.
const LOOKAHEAD: usize = 32;

/// Nomad cuts the text out of the file, with the spaces inside `${ }`. In looking for the closing brace it does not
/// stop at the first, so `${a}}` comes out as `${a}}}`. A job may have come to depend on that, so we do the same.
pub fn text(file: &str, reference: Range<usize>, steps: usize) -> Kept {
    let before = file.get(..reference.start).unwrap_or_default();
    let after = file.get(reference.end..).unwrap_or_default();
    let path = file.get(reference).unwrap_or_default();
    let unpadded = before.trim_end_matches(' ');
    if !unpadded.ends_with("${") {
        return Kept { text: format!("${{{path}}}").into(), steps, repeats_brace: false };
    }
    let padding = before.get(unpadded.len()..).unwrap_or_default();
    let run = after.bytes().enumerate().skip(1).take(LOOKAHEAD).take_while(|(_, byte)| matches!(byte, b' ' | b'}'));
    let tail: String = run.filter(|(_, byte)| *byte == b'}').filter_map(|(at, _)| after.get(..at)).collect();
    Kept { text: format!("${{{padding}{path}{tail}}}").into(), steps, repeats_brace: tail.contains('}') }
}
