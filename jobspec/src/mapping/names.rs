//! Nomad's names and paths in the forms that Drover's rules allow.

use drover_schemas::variables::{plain_name, replace};
use drover_schemas::{names, short_hash};

use super::fields::Log;
use crate::draft::{At, Table};
use crate::language::quoted;

/// Each run of other characters than letters, digits and `inner` becomes one dash. What is too long ends in its hash.
fn fitted(name: &str, inner: &str, limit: usize) -> String {
    let words = name.split(|c: char| !c.is_ascii_alphanumeric() && !inner.contains(c)).filter(|word| !word.is_empty());
    let joined = Vec::from_iter(words).join("-");
    let trimmed = |text: &str| text.trim_matches(|c: char| !c.is_ascii_alphanumeric()).to_owned();
    match trimmed(&joined) {
        whole if !whole.is_empty() && whole.len() <= limit => whole,
        whole => trimmed(&format!("{whole:.0$}-{1:.8}", limit - 9, short_hash(&name))),
    }
}

pub fn short(name: &str, limit: usize) -> String {
    fitted(&name.to_lowercase(), "-", limit)
}

/// Of a task, a port, a check or a group's volume.
pub fn part(name: &str) -> String {
    fitted(name, "-_", 63)
}

/// Of a Volume or a plugin.
pub fn long(name: &str) -> String {
    let name = name.to_lowercase();
    if names::long_name(&name).is_ok() {
        name
    } else {
        Vec::from_iter(name.split('.').map(|it| fitted(it, "-", 63))).join(".")
    }
}

/// Says so if the name changes.
pub fn announced(what: &str, name: &At<String>, mapped: String, log: &Log) -> At<String> {
    if mapped != name.value {
        log.warn(
            &name.place,
            format!("the {what} {} is called {mapped:?}, as Drover's rules for names require", quoted(&name.value)),
        );
    }
    name.with(mapped)
}

/// The variables whose values are known before anything runs.
#[derive(Clone, Default)]
pub struct Statics(Vec<(String, String)>);

impl Statics {
    #[must_use]
    pub fn with(mut self, names: &[&str], value: &str) -> Self {
        self.0.extend(names.iter().map(|name| ((*name).to_owned(), value.to_owned())));
        self
    }

    #[must_use]
    pub fn with_all(self, prefix: &str, table: &Table) -> Self {
        table.0.iter().fold(self, |known, (key, entry)| {
            let (value, name) = (known.fill(&entry.value), format!("{prefix}{key}"));
            let cleaned = plain_name(&name);
            match prefix.is_empty() {
                true => known.with(&[&name], &value),
                false => known.with(&[&name, &name.to_uppercase(), &cleaned, &cleaned.to_uppercase()], &value),
            }
        })
    }

    pub fn fill(&self, text: &str) -> String {
        // What names itself many times over is left as it is.
        let budget = std::cell::Cell::new(LONGEST_FILLING);
        replace(text, |name| {
            let (_, value) = self.0.iter().rfind(|(known, _)| known == name)?;
            budget.set(budget.get().checked_sub(value.len())?);
            Some(value.clone())
        })
    }

    /// A path that starts in the task's folder, as `local/app.conf` or `../alloc/data`.
    pub fn path(&self, text: &str, is_isolated: bool) -> String {
        let folders = Self::default().with(&["NOMAD_TASK_DIR"], "local").with(&["NOMAD_SECRETS_DIR"], "secrets");
        let filled = folders.with(&["NOMAD_ALLOC_DIR"], "../alloc").fill(&self.fill(text));
        let mut parts: Vec<&str> = Vec::new();
        for part in filled.split('/').filter(|part| !["", "."].contains(part)) {
            if part != ".." || parts.pop_if(|last| *last != "..").is_none() {
                parts.push(part);
            }
        }
        let is_shared = is_isolated && parts.first() == Some(&"alloc");
        format!("{}{}", if is_shared { "../" } else { "" }, if parts.is_empty() { ".".into() } else { parts.join("/") })
    }
}

const LONGEST_FILLING: usize = 4096;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_becomes_a_valid_one_and_a_valid_one_stays() {
        for (name, mapped) in [("web", "web"), ("a--b", "a--b"), ("My_App v2.1", "my-app-v2-1"), ("_x_", "x")] {
            assert_eq!(short(name, 63), mapped);
        }
        let odd = ["", "日本", "-", &"a".repeat(64), &"a".repeat(65), &"a_".repeat(40), "a..b"];
        for name in odd {
            assert_eq!(names::short_name(&short(name, 63)).and(names::part_name(&part(name))), Ok(()));
            assert_eq!(names::long_name(&long(name)), Ok(()));
        }
        assert_eq!(std::collections::HashSet::<_>::from_iter(odd.map(|name| short(name, 63))).len(), odd.len());
    }
}
