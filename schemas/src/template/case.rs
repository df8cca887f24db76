//! Upper, lower and title case.

use super::Dialect;

/// Go changes each letter by itself, and never into several.
pub(super) fn upper(text: &str, dialect: Dialect) -> String {
    if dialect == Dialect::Nomad { text.chars().map(one_capital).collect() } else { text.to_uppercase() }
}

pub(super) fn lower(text: &str, dialect: Dialect) -> String {
    match dialect {
        Dialect::Nomad => text.chars().flat_map(|letter| letter.to_lowercase().take(1)).collect(),
        _ => text.to_lowercase(),
    }
}

fn one_capital(letter: char) -> char {
    let mut capitals = letter.to_uppercase();
    capitals.next().filter(|_| capitals.next().is_none()).unwrap_or(letter)
}

/// `name` is that of the function. Nomad's own knows that `it's` is one word, and Sprig's does not.
pub(super) fn title(name: &str, text: &str, dialect: Dialect) -> String {
    let is_of_word = |letter: char| letter.is_alphanumeric() || letter == '_';
    let (mut result, mut is_within, mut follows_joiner) = (String::new(), false, false);
    for letter in text.chars() {
        if is_within {
            result.push(letter)
        } else {
            result.extend(letter.to_uppercase())
        }
        let is_joiner = "'’.:·".contains(letter);
        is_within = match (dialect, name) {
            (Dialect::Nomad, "toTitle") if is_joiner => is_within && !follows_joiner,
            (Dialect::Nomad, "toTitle") => {
                letter.is_lowercase() || letter.is_uppercase() || (is_within && is_of_word(letter))
            }
            (Dialect::Nomad, _) => is_of_word(letter) || !(letter.is_ascii() || letter.is_whitespace()),
            _ => is_of_word(letter),
        };
        follows_joiner = is_joiner;
    }
    result
}
