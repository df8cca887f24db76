//! Notices a host volume's folder that goes or comes back while no task is starting on it.

use std::time::Duration;

use drover_schemas::{FolderState, Volume, VolumeFolder, VolumeStatus};

use super::obtain::provide_folder;
use crate::runner::Host;

const LOOK_EVERY: Duration = Duration::from_secs(5);

/// A folder in any other state would be made by looking for it.
fn recorded<'a>(volume: &'a Volume, node: &str) -> Option<&'a VolumeFolder> {
    let is_here = volume.status.node_name == node && volume.metadata.deletion_timestamp.is_none();
    let has_existed = |it: &&VolumeFolder| matches!(it.state, FolderState::Present | FolderState::Missing);
    volume.status.folder.as_ref().filter(has_existed).filter(|_| is_here)
}

/// It is apart from the chores, so that a disk that hangs keeps no claim from being released.
pub(super) async fn keep(host: &Host) {
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        let (view, node) = (&host.volumes.view, &host.credential.node);
        let own = Vec::from_iter(
            view.borrow().iter().flat_map(|all| all.values()).filter(|it| recorded(it, node).is_some()).cloned(),
        );
        for volume in own {
            if let Some(known) = recorded(&volume, node)
                && let Ok(found) = provide_folder(host, &volume, known).await
                && found != *known
            {
                // The next look repeats a report that has failed.
                let _ =
                    super::report(host, &volume, VolumeStatus { folder: Some(found), ..volume.status.clone() }).await;
            }
        }
    }
}
