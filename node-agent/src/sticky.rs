//! Hands a sticky disk from one allocation of a slot to the next on the same node.

use std::io;

use drover_schemas::names::INHERITS_DISK_LABEL;
use drover_schemas::{Allocation, short_hash};

use crate::lifecycle::Input;
use crate::setup::{LOCAL_DIR, SHARED_DIR};
use crate::state::{DataDir, Record, blocking, file};

const DATA_DIR: &str = "data";
/// In the folder of runs of an allocation that should have taken over a disk, and has found none.
const NOT_FOUND: &str = "sticky-not-found";

/// Each step is a rename, and the mark of the earlier holder goes last, so it can be repeated after a crash.
pub(crate) fn take_over(dir: &DataDir, allocation: &Allocation) -> io::Result<()> {
    let (Allocation { metadata, spec, .. }, uid) = (allocation, allocation.metadata.uid.as_deref().unwrap_or_default());
    let job = metadata.owner_references.iter().flatten().next().map(|owner| &owner.uid);
    let mark = format!("sticky-{}", short_hash(&(job, &spec.group.name, spec.index)));
    let ended = |other: String| {
        let record: Record = file::read(&dir.record(&other)).ok()??;
        (record.machine.is_over() && !record.allocation.spec.canary).then_some((record.allocation.spec.serial, other))
    };
    let marked = dir.with_folders().into_iter().filter(|other| other != uid && dir.runs(other).join(&mark).exists());
    let (own, data) = (dir.work(uid), format!("{SHARED_DIR}/{DATA_DIR}"));
    if let Some((_, earlier)) = marked.filter(|_| !spec.canary).filter_map(ended).max() {
        let locals = spec.group.tasks.iter().map(|task| format!("{}/{LOCAL_DIR}", task.name));
        for folder in locals.chain([data.clone()]) {
            let from = dir.work(&earlier).join(&folder);
            if from.symlink_metadata().is_ok_and(|found| found.is_dir()) {
                std::fs::rename(from, own.join(folder))?;
            }
        }
        std::fs::rename(dir.runs(&earlier).join(&mark), dir.runs(uid).join(&mark))?;
    } else if is_heir(allocation) && !dir.runs(uid).join(&mark).exists() {
        std::fs::write(dir.runs(uid).join(NOT_FOUND), "")?;
    }
    if !own.join(&data).exists() {
        std::fs::create_dir(own.join(&data))?;
        std::fs::set_permissions(own.join(&data), own.join(SHARED_DIR).metadata()?.permissions())?;
    }
    std::fs::write(dir.runs(uid).join(mark), "")
}

fn is_heir(allocation: &Allocation) -> bool {
    allocation.metadata.labels.as_ref().is_some_and(|labels| labels.contains_key(INHERITS_DISK_LABEL))
}

/// An event for each task, if [`take_over`] has not found the disk that the slot had.
pub(crate) async fn events(dir: &DataDir, allocation: &Allocation) -> Vec<Input> {
    let note = dir.runs(allocation.metadata.uid.as_deref().unwrap_or_default()).join(NOT_FOUND);
    if !is_heir(allocation) || !blocking(move || note.exists()).await.unwrap_or(false) {
        return Vec::new();
    }
    let message =
        format!("it starts with an empty disk: node {} lacks the one that its slot had", allocation.spec.node_name);
    let event =
        |task: String| Input::Noted { task, kind: "StickyDiskEmpty".into(), message: message.clone(), fails: None };
    allocation.spec.group.tasks.iter().map(|task| event(task.name.clone())).collect()
}
