//! What was last delivered to each task, and what it has yet to be told.
//!
//! It holds secrets, so it lives in memory where the host allows that. It outlasts the agent and not the boot, just as
//! the processes that it is about.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use drover_client::files;
use drover_schemas::template::{Dialect, SourceKind};
use drover_schemas::{ChangeMode, DeliveryStatus, Group, Place, Task, short_hash};
use serde::{Deserialize, Serialize};

use super::Supply;
use super::pins::Pins;
use super::render::Rendered;
use crate::environment::Variables;
use crate::mounts;
use crate::setup::SECRETS_DIR;
use crate::state::{DataDir, blocking, file};

const PRIVATE_DIR: &str = "private";
const MOST_EARLIER_SECRETS: usize = 256;
/// Earlier values above this size share a budget, so that they neither pile up nor push out the passwords.
const SMALL_SECRET_BYTES: usize = 1 << 10;
const LARGE_EARLIER_SECRETS_BYTES: usize = 256 << 10;
/// The revision of every task that is meant to end. Whatever is lost or changes, it must not run again.
const NEVER_OUTDATED: &str = "once";

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Ledger {
    #[serde(skip)]
    path: PathBuf,
    boot: String,
    /// Or else a revision, which is stored on disk, would let a short password be guessed.
    salt: u64,
    pub tasks: BTreeMap<String, Entry>,
    /// What its tasks were last rendered from, so that a new agent reports the same.
    #[serde(default)]
    pub rendered_from: DeliveryStatus,
    /// Whether the agent that began it knew of dialects. If not, its templates go on rendering what they did.
    #[serde(default)]
    has_dialect: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Entry {
    /// Of each template's result.
    pub digests: Vec<String>,
    pub env: Variables,
    /// Empty before the first delivery.
    pub revision: String,
    pub token: Option<LastingToken>,
    pub debt: Option<Debt>,
    secrets: BTreeSet<String>,
    /// The latest first. A task that has not restarted since may still print them.
    earlier_secrets: Vec<String>,
    /// The number of a run, and the values that it was started with. It can print those however old they are.
    #[serde(default)]
    first_secrets: (u32, BTreeSet<String>),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct LastingToken {
    pub token: String,
    pub server: String,
    pub authority: String,
}

/// The templates, by position, of whose change one run has not been told.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Debt {
    pub run: u32,
    pub templates: BTreeSet<usize>,
}

impl Debt {
    pub fn add(earlier: Option<Self>, run: u32, templates: &BTreeSet<usize>) -> Self {
        Self {
            run,
            templates: &earlier.filter(|it| it.run == run).map(|it| it.templates).unwrap_or_default() | templates,
        }
    }
}

impl Ledger {
    pub fn open(dir: &DataDir, uid: &str, boot: String) -> Self {
        let path = dir.runs(uid).join(PRIVATE_DIR).join("delivered.json");
        let stored = file::read::<Self>(&path).ok().flatten().filter(|stored| stored.boot == boot);
        Self {
            path,
            ..stored.unwrap_or_else(|| Self { boot, salt: fastrand::u64(..), has_dialect: true, ..Self::default() })
        }
    }

    pub async fn save(&self) -> Result<(), String> {
        let ledger = self.clone();
        let write = move || {
            ledger.path.parent().map_or(Ok(()), files::create_private_dir)?;
            file::write_atomically(&ledger.path, &ledger)
        };
        blocking(write).await.map_err(|error| error.to_string())?.map_err(|error| drover_client::chain(&error))
    }

    pub fn dialect(&self, group: &Group) -> Dialect {
        if self.has_dialect { Dialect::of(group) } else { Dialect::Initial }
    }

    pub fn supply_of(&self, task: &str) -> Option<Supply> {
        let entry = self.tasks.get(task).filter(|entry| !entry.revision.is_empty())?;
        Some(Supply { env: entry.env.clone(), revision: entry.revision.clone() })
    }

    pub fn secrets(&self) -> BTreeSet<String> {
        let all =
            self.tasks.values().flat_map(|it| it.secrets.iter().chain(&it.earlier_secrets).chain(&it.first_secrets.1));
        all.cloned().collect()
    }

    pub fn delivery(&self) -> DeliveryStatus {
        let pending = self.rendered_from.pending || self.tasks.values().any(|entry| entry.debt.is_some());
        DeliveryStatus { pending, ..self.rendered_from.clone() }
    }

    /// The task's entry once this has been delivered. `run` is the number of its run, if it has one.
    pub fn entry_for(
        &self,
        task: &Task,
        is_finite: bool,
        run: Option<u32>,
        rendered: &Rendered,
        token: Option<LastingToken>,
    ) -> Entry {
        let before = self.tasks.get(&task.name).cloned().unwrap_or_default();
        let digests: Vec<String> = rendered.results.iter().map(|it| short_hash(&(self.salt, &it.text))).collect();
        let (mut direct, mut secrets) = (rendered.direct.clone(), rendered.secrets.clone());
        if let Some(LastingToken { token, server, .. }) = token.clone() {
            secrets.insert(token.clone());
            direct.extend([("DROVER_TOKEN".into(), token), ("DROVER_SERVER".into(), server)]);
        }
        let restarting =
            task.templates.iter().zip(&digests).filter(|(it, _)| it.change_mode(is_finite) == ChangeMode::Restart);
        let restarting: Vec<&String> = restarting.map(|(_, digest)| digest).collect();
        let revision = if is_finite { NEVER_OUTDATED.into() } else { short_hash(&(self.salt, restarting, &direct)) };
        let is_first_change = |run: &u32| *run != before.first_secrets.0 && !before.secrets.is_subset(&secrets);
        let first_secrets = match run.filter(is_first_change) {
            Some(run) => (run, before.secrets.clone()),
            None => before.first_secrets,
        };
        let earlier = before.secrets.into_iter().chain(before.earlier_secrets).filter(|it| !secrets.contains(it));
        let earlier_secrets = latest_within_budget(earlier, secrets.iter().map(String::len).sum());
        direct.extend(rendered.env.clone());
        Entry { digests, env: direct, revision, token, debt: before.debt, secrets, earlier_secrets, first_secrets }
    }
}

/// The budget is at least the size of the current values, so that those before them are kept however large they are.
fn latest_within_budget(earlier: impl Iterator<Item = String>, current_bytes: usize) -> Vec<String> {
    let (mut small_left, mut bytes_left) = (MOST_EARLIER_SECRETS, LARGE_EARLIER_SECRETS_BYTES + current_bytes);
    let fits = |secret: &String| {
        let (left, cost) =
            if secret.len() <= SMALL_SECRET_BYTES { (&mut small_left, 1) } else { (&mut bytes_left, secret.len()) };
        left.checked_sub(cost).map(|rest| *left = rest).is_some()
    };
    earlier.filter(fits).collect()
}

fn needs_memory(task: &Task) -> bool {
    let is_secret = |path: &str| Place::of(path).is_ok_and(|place| place.is_secret());
    task.is_supplied()
        && (task.identity.is_some()
            || task.templates.iter().any(|template| template.destination.as_deref().is_some_and(is_secret))
            || task.reads().has(SourceKind::Secret))
}

fn secret_folders(dir: &DataDir, uid: &str, group: &Group) -> Vec<PathBuf> {
    let of_tasks = group.tasks.iter().filter(|task| needs_memory(task));
    let mut folders: Vec<PathBuf> = of_tasks.map(|task| dir.work(uid).join(&task.name).join(SECRETS_DIR)).collect();
    folders.extend((!folders.is_empty()).then(|| dir.runs(uid).join(PRIVATE_DIR)));
    folders
}

/// Where the host refuses, as it does without root, they stay private folders on its disk.
pub(crate) fn provide_memory(dir: &DataDir, uid: &str, group: &Group) {
    for folder in secret_folders(dir, uid, group) {
        let _ = files::create_private_dir(&folder);
        if let Err(error) = mounts::put_in_memory(&folder) {
            tracing::debug!("{} stays on the disk: {error}", folder.display());
        }
    }
}

/// The rest of an ended allocation's folders is kept for a while, but not its secrets.
pub(crate) fn wipe(dir: &DataDir, uid: &str, group: &Group) {
    if [dir.work(uid), dir.runs(uid)].iter().all(|root| mounts::unmount_below(root).is_ok()) {
        Pins::of(&dir.runs(uid)).into_iter().for_each(Pins::remove_all);
        secret_folders(dir, uid, group).iter().for_each(|folder| _ = std::fs::remove_dir_all(folder));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_secret_that_is_rotated_leaves_its_first_and_latest_values_and_every_password() {
        let task: Task = serde_json::from_str(r#"{"name": "t", "driver": "raw_exec", "config": {}}"#).unwrap();
        let (mut ledger, large) = (Ledger::default(), |number: usize| format!("{number:03}").repeat(70_000));
        for number in 0..20 {
            let rendered =
                Rendered { secrets: [large(number), format!("password-{number}")].into(), ..Rendered::default() };
            let entry = ledger.entry_for(&task, false, Some(1), &rendered, None);
            ledger.tasks.insert(task.name.clone(), entry);
        }
        let kept = ledger.secrets();
        assert_eq!(Vec::from_iter((0..20).filter(|number| kept.contains(&large(*number)))), [0, 17, 18, 19]);
        assert!((0..20).all(|number| kept.contains(&format!("password-{number}"))));
    }
}
