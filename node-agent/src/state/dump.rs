//! A data folder's state for people. It only reads, so it is safe beside a running agent, and it reads past damage.

use std::path::Path;

use drover_client::files::{self, FileError};
use serde_json::{Map, Value, json};

use super::{DataDir, Record, file};

const EXCERPT_BYTES: usize = 2000;

pub fn dump(dir: &Path) -> Result<Value, FileError> {
    std::fs::read_dir(dir).map_err(files::failed("read", dir))?;
    // `drover dev` keeps its agent in a folder of its own.
    let dir = DataDir(if dir.join("agent/state").is_dir() { dir.join("agent") } else { dir.to_owned() });
    let mut uids = dir.uids();
    uids.extend(dir.names_in("state").filter_map(|name| name.strip_suffix(".json").map(String::from)));
    let mut set_aside: Vec<String> = dir.names_in("damaged").collect();
    set_aside.sort();
    // Never the file's text, which has the node's secret.
    let identity = ["identity.json", "identity.copy.json"].map(|name| match file::read::<Value>(&dir.0.join(name)) {
        Ok(identity) => json!({"file": name, "node": identity.unwrap_or_default()["name"]}),
        Err(error) => json!({"file": name, "unreadable": error.to_string()}),
    });
    let allocations: Map<String, Value> = uids.into_iter().map(|uid| (uid.clone(), allocation(&dir, &uid))).collect();
    Ok(json!({"identity": identity, "allocations": allocations, "setAside": set_aside}))
}

fn allocation(dir: &DataDir, uid: &str) -> Value {
    let mut shown = match file::read::<Record>(&dir.record(uid)) {
        Ok(Some(Record { allocation, machine, .. })) => {
            let status = machine.status(&allocation.spec);
            json!({"name": allocation.metadata.name, "phase": status.phase, "reason": status.reason, "state": machine})
        }
        Ok(None) => json!({"unreadable": "it has no record"}),
        Err(error) => unreadable(&dir.record(uid), &error),
    };
    for name in dir.run_records(uid) {
        let path = dir.runs(uid).join(&name);
        shown["runs"][name] =
            file::read::<Value>(&path).map_or_else(|error| unreadable(&path, &error), Option::unwrap_or_default);
    }
    shown
}

fn unreadable(path: &Path, error: &file::Unreadable) -> Value {
    let bytes = std::fs::read(path).unwrap_or_default();
    json!({"unreadable": error.to_string(), "begins": String::from_utf8_lossy(&bytes[..bytes.len().min(EXCERPT_BYTES)])})
}
