//! Keeps secret values out of messages.

use base64::prelude::{BASE64_STANDARD, Engine};

/// A very short value would match anywhere, and so give itself away.
const SHORTEST: usize = 4;
/// Of a value that a limit on the text's length has cut.
const SHORTEST_PART: usize = 8;

/// Blanks out each line of each value, also where two overlap or one is cut off at an end of the text.
pub fn scrub<'a>(text: &mut String, secrets: impl IntoIterator<Item = &'a String>) {
    let (bytes, mut is_secret) = (text.as_bytes(), vec![false; text.len()]);
    let forms = secrets.into_iter().filter(|it| !text.is_empty() && it.len() >= SHORTEST).flat_map(|secret| {
        let escaped = serde_json::json!(secret).to_string();
        [secret.clone(), escaped[1..escaped.len() - 1].into(), BASE64_STANDARD.encode(secret)]
    });
    let forms: Vec<String> = forms.collect();
    for secret in forms.iter().flat_map(|it| it.lines()).map(str::trim).filter(|it| it.len() >= SHORTEST) {
        // Setting up a search takes time by the length of what is sought.
        if secret.len() <= text.len() {
            text.match_indices(secret).for_each(|(at, _)| is_secret[at..at + secret.len()].fill(true));
        }
        for length in SHORTEST_PART..secret.len().min(bytes.len() + 1) {
            if bytes.ends_with(&secret.as_bytes()[..length]) {
                is_secret[bytes.len() - length..].fill(true);
            }
            if bytes.starts_with(&secret.as_bytes()[secret.len() - length..]) {
                is_secret[..length].fill(true);
            }
        }
    }
    if is_secret.contains(&true) {
        let shown = text.char_indices().map(|(at, letter)| match is_secret[at] {
            false => &text[at..at + letter.len_utf8()],
            true if at > 0 && is_secret[at - 1] => "",
            true => "***",
        });
        *text = shown.collect();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn values_are_blanked_whole_also_where_they_overlap_or_are_cut() {
        let secrets = ["admin", "admin-S3cret", "0123456789abcdef", "ab", "é-one\né-two"].map(String::from);
        for (text, expected) in [
            ("login admin-S3cret as admin, ab", "login *** as ***, ab"),
            ("89abcdef and 0123456789", "*** and ***"),
            ("\"é-one\\né-two\" YWRtaW4=", "\"***\" ***"),
            ("ü é-two ü", "ü *** ü"),
        ] {
            let mut text = text.to_owned();
            super::scrub(&mut text, &secrets);
            assert_eq!(text, expected);
        }
    }
}
