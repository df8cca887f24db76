//! Writes what has been rendered into a task's folders.
//!
//! A result with a secret in it goes into the folder of secrets, which is in memory. Any other destination becomes a
//! link to it.

use std::io;
use std::path::{Path, PathBuf};

use drover_schemas::{Driver, Place, Task, short_hash, template};

use super::pins::Pins;
use super::render::{Output, Rendered};
use crate::folder::{Draft, Folder, Rights};
use crate::setup::{SECRETS_DIR, SHARED_DIR};

const HIDDEN_PREFIX: &str = ".template-";

/// Files that have been written beside their places.
#[derive(Default)]
pub(super) struct Drafts {
    drafts: Vec<Draft>,
    /// By the path that each will have.
    contents: Vec<(PathBuf, Vec<u8>)>,
}

impl Drafts {
    /// Of the templates at `positions`.
    pub fn of(rendered: Rendered, task: &Task, positions: &[usize], task_dir: &Path) -> Result<Self, String> {
        let mut drafts = Self::default();
        for (position, (spec, output)) in task.templates.iter().zip(rendered.results).enumerate() {
            let Some(destination) = spec.destination.as_ref().filter(|_| positions.contains(&position)) else {
                continue;
            };
            let rights = Rights { mode: spec.mode().unwrap_or(0o600), uid: spec.uid, gid: spec.gid };
            let added = drafts.add(output, &Place::of(destination)?, rights, task.driver, task_dir);
            added.map_err(|error| format!("cannot write {destination}: {error}"))?;
        }
        Ok(drafts)
    }

    fn add(
        &mut self,
        output: Output,
        place: &Place<'_>,
        rights: Rights,
        driver: Driver,
        task_dir: &Path,
    ) -> io::Result<()> {
        if place.is_shared && output.has_secrets {
            return Err(io::Error::other("what is made from a Secret stays within the task's own folder"));
        }
        let content = template::bytes_of(&output.text, output.has_bytes).into_owned();
        let root = Folder::root_of(place, task_dir)?;
        let (folder, name) = root.holder_of(&place.parts)?;
        // A file stays in one place from one change to the next, since a container may have mounted it.
        if place.is_shared || place.is_secret() || !(output.has_secrets || output.reads_secrets) {
            self.drafts.push(folder.draft(name, rights, &content[..])?);
            let root = if place.is_shared { task_dir.with_file_name(SHARED_DIR) } else { task_dir.into() };
            self.contents.push((root.join(place.parts.join("/")), content));
            return Ok(());
        }
        let hidden = format!("{HIDDEN_PREFIX}{}", short_hash(&place.parts));
        // A container can have the link's folder anywhere, and always has the folder of secrets at its root.
        let to_root = if driver == Driver::Docker { "/".into() } else { "../".repeat(place.parts.len() - 1) };
        self.drafts.push(root.descend(&[SECRETS_DIR])?.draft(&hidden, rights, &content[..])?);
        self.drafts.push(folder.draft_link(name, format!("{to_root}{SECRETS_DIR}/{hidden}").as_ref())?);
        self.contents.push((task_dir.join(SECRETS_DIR).join(hidden), content));
        Ok(())
    }

    /// `runs` is the allocation's folder of runs.
    pub fn put_in_place(self, runs: &Path) -> io::Result<()> {
        self.drafts.into_iter().try_for_each(Draft::put_in_place)?;
        let pins = Pins::of(runs)?;
        self.contents.iter().try_for_each(|(file, content)| pins.update(file, content))
    }
}

/// The file on the host that `path` stands for, if it is a container's link into its folder of secrets. Or else `path`.
pub(crate) fn behind_link(path: &Path, task_dir: &Path) -> PathBuf {
    let target = path.read_link().unwrap_or_default();
    let name = target.to_str().and_then(|it| it.strip_prefix(&format!("/{SECRETS_DIR}/")));
    match name.filter(|name| name.starts_with(HIDDEN_PREFIX) && !name.contains('/')) {
        Some(name) => task_dir.join(SECRETS_DIR).join(name),
        None => path.into(),
    }
}
