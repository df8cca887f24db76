//! Removes the containers that no run answers for, and makes sure that an allocation has none left.

use std::path::PathBuf;

use bollard::query_parameters::ListContainersOptions;
use procfs::process::all_processes;

use super::{Docker, Failure, is_missing, label, remove};
use crate::housekeeping::Limits;
use crate::setup::SHARED_DIR;
use crate::state::blocking;
use crate::supervisor::protocol::RunFiles;

impl Docker {
    /// Removes this node's containers whose allocation is over or unknown, and images that it no longer needs.
    pub async fn sweep(&self, may_be_running: &(dyn Fn(&str) -> bool + Sync), limits: Limits) -> Result<(), Failure> {
        let docker = self.connect()?;
        let containers =
            docker.list_containers(Some(ListContainersOptions { all: true, ..Default::default() })).await?;
        for container in &containers {
            let value = |name: &str| container.labels.as_ref()?.get(&label(name));
            if value("node") == Some(&self.node) && !value("allocation").is_some_and(|uid| may_be_running(uid)) {
                let _ = remove(&docker, container.id.as_deref().unwrap_or_default()).await;
            }
        }
        let in_use = containers.into_iter().filter_map(|container| container.image_id).collect();
        self.images.collect(&docker, &in_use, limits).await
    }

    /// Succeeds only if the allocation has no container left. A node that has no Docker has none.
    pub async fn remove_all_of(&self, uid: &str) -> Result<(), String> {
        let labels = [("node", &*self.node), ("allocation", uid)].map(|(key, it)| format!("{}={it}", label(key)));
        let filters = Some([("label".into(), labels.into())].into());
        let list = async {
            let (docker, options) =
                (self.connect()?, ListContainersOptions { all: true, filters, ..Default::default() });
            Ok::<_, Failure>((docker.list_containers(Some(options)).await?, docker))
        };
        // An agent that does not offer the driver asks only for the sake of what an earlier one has left.
        if !self.is_offered && !has_process(uid).await {
            return Ok(());
        }
        let (containers, docker) = match list.await {
            Ok(listed) => listed,
            Err(failure)
                if self.root.get().is_some() || self.images.has_been_used().await || has_process(uid).await =>
            {
                return Err(format!("a container of the allocation may still run: {failure}"));
            }
            Err(_) => return Ok(()),
        };
        for container in containers {
            match remove(&docker, container.id.as_deref().unwrap_or_default()).await {
                Err(error) if !is_missing(&error) => return Err(Failure::from(error).to_string()),
                _ => {}
            }
        }
        Ok(())
    }

    /// For an allocation that is over. A run that was given up while Docker did not answer may have left its container.
    pub async fn remove_abandoned(&self, uid: &str, runs: PathBuf) -> Result<(), String> {
        let is_any_open = move || {
            let latest = RunFiles::latest_in(&runs).unwrap_or_default().into_iter();
            let mut files = latest.map(|(task, number)| RunFiles::new(&runs, &task, number));
            files.any(|it| it.launched().exists() && !it.ended().exists() && it.main_process().is_none())
        };
        match blocking(is_any_open).await.map_err(|error| error.to_string())? {
            true => self.remove_all_of(uid).await,
            false => Ok(()),
        }
    }
}

/// Whether any process has the allocation's shared folder mounted, as each of its containers does. This needs neither
/// Docker nor any file of the agent's.
async fn has_process(uid: &str) -> bool {
    let folder = format!("/{uid}/{SHARED_DIR}");
    let look = move || {
        let mounts = |pid: i32| std::fs::read(format!("/proc/{pid}/mountinfo")).unwrap_or_default();
        // The fourth field is the source within its file system, and the fifth where it is mounted.
        let is_shared = |line: &str| {
            let mut fields = line.split(' ').skip(3);
            fields.next().is_some_and(|source| source.contains(&folder))
                && fields.next().and_then(|target| target.strip_prefix('/')) == Some(SHARED_DIR)
        };
        let mut seen = std::collections::HashSet::new();
        let is_new = |pid: &i32| std::fs::read_link(format!("/proc/{pid}/ns/mnt")).map_or(true, |it| seen.insert(it));
        let pids = all_processes().into_iter().flatten().flatten().map(|process| process.pid);
        pids.filter(is_new).any(|pid| String::from_utf8_lossy(&mounts(pid)).lines().any(is_shared))
    };
    blocking(look).await.unwrap_or(true)
}
