//! The hashes that say whether a spec changed. They are stored, so an upgrade must never change them.

use ring::digest::{SHA256, digest};
use serde::Serialize;
use serde_json::json;

use crate::{Group, JobSpec, Task, TaskResources};

/// Sixteen hexadecimal digits that stand for the JSON form of `value`.
pub fn short_hash(value: &impl Serialize) -> String {
    hex::encode(&digest(&SHA256, &serde_json::to_vec(value).unwrap_or_default()).as_ref()[..8])
}

impl Group {
    /// Covers the fields that only a new process can take on. Optional fields are serialized only when set, so a
    /// field that a later release adds leaves the hash of existing groups alone.
    pub fn process_hash(&self) -> String {
        let mut tasks: Vec<&Task> = self.tasks.iter().collect();
        tasks.sort_by_key(|task| &task.name);
        let tasks: Vec<Task> = tasks
            .into_iter()
            .map(|task| Task {
                leader: false,
                kill_signal: None,
                kill_timeout: None,
                shutdown_delay: None,
                timeout: None,
                restart: None,
                ..task.clone()
            })
            .collect();
        let mut ports: Vec<_> = self.ports.iter().collect();
        ports.sort_by_key(|port| &port.name);
        let mut content = json!({"tasks": tasks, "ports": ports});
        if let Some(time) = self.restarted_at {
            content["restartedAt"] = json!(time);
        }
        if let Some(dispatch) = &self.dispatch {
            content["dispatch"] = json!(dispatch);
        }
        if !self.volumes.is_empty() {
            content["volumes"] = json!(self.volumes);
        }
        if self.ephemeral_disk.sticky {
            content["ephemeralDisk"] = json!(self.ephemeral_disk);
        }
        if !self.meta.is_empty() {
            content["meta"] = json!(self.meta);
        }
        if let Some(network) = &self.network {
            content["network"] = json!(network);
        }
        if let Some(compatibility) = self.compatibility {
            content["compatibility"] = json!(compatibility);
        }
        let default_resources = json!(TaskResources::default());
        for task in content["tasks"].as_array_mut().into_iter().flatten().filter_map(|task| task.as_object_mut()) {
            task.retain(|field, value| field != "resources" || *value != default_resources);
        }
        content.sort_all_objects();
        short_hash(&content)
    }
}

impl JobSpec {
    /// Changes exactly when the job gets a new version.
    pub fn version_hash(&self) -> String {
        let mut content = json!(self.versioned());
        content.sort_all_objects();
        short_hash(&content)
    }
}
