//! Notices a host volume's folder that goes or comes back while no task is starting on it.

use std::time::Duration;

use drover_schemas::VolumeStatus;

use super::obtain::provide_folder;
use super::recorded;
use crate::runner::Host;

const LOOK_EVERY: Duration = Duration::from_secs(5);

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
