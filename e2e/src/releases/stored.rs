//! Records what a release stores, and opens such a record with the present build.
//!
//! A record is one archive for each store, under `e2e/releases/COMMIT`:
//!
//! ```text
//! server-1/, a/   the data folders of a server and of an agent, as a power cut leaves them
//! etcd/           the data folder of etcd, if that is the store
//! snapshot        from `drover snapshot save`
//! objects.json    every object as the release served it, by its path
//! viewer-token    a token that the release has made
//! ```

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use drover_schemas::{JobPhase, KINDS};
use serde_json::Value;

use super::Site;
use crate::{Etcd, Ran, Store, binary, repository, until};

const AGENT: &str = "a";
/// So that nothing is collected or given up for its age. Ten years are the most that a flag takes.
const PATIENT_SERVER: [&str; 4] = ["--gc-after", "87600h", "--node-timeout", "1h"];
const PATIENT_AGENT: [&str; 4] = ["--keep-for", "87600h", "--drivers", "raw_exec"];

/// The folder of each release that has been recorded.
pub fn recorded() -> Vec<PathBuf> {
    let entries = repository().join("e2e/releases").read_dir().expect("the records are there");
    entries.flatten().map(|entry| entry.path()).filter(|path| path.is_dir()).collect()
}

fn archive(release: &Path, store: Store) -> PathBuf {
    release.join(format!("{store:?}.tar.xz").to_lowercase())
}

/// A cluster on the data of a record. The fields are dropped in this order.
pub struct Stored {
    pub site: Site,
    etcd: Option<Etcd>,
    /// A lock on the archive. Two clusters from one record have the same allocations, and so would share their cgroups.
    _turn: Option<File>,
}

impl Stored {
    fn on(mut site: Site, store: Store) -> Self {
        let etcd = (store == Store::Etcd).then(|| Etcd::start_in(&site.sandbox.path("etcd")));
        site.etcd_url = etcd.as_ref().map(|etcd| etcd.url.clone());
        Self { site, etcd, _turn: None }
    }

    pub fn unpack(release: &Path, store: Store) -> Self {
        let turn = File::open(archive(release, store)).and_then(|file| file.lock().map(|()| file));
        let _turn = Some(turn.expect("the record has an archive for each store"));
        let (site, mut tar) = (Site::new(&[Site::SERVER]), Command::new("tar"));
        tar.args(["--extract", "--no-same-owner", "--same-permissions", "--file"]).arg(archive(release, store));
        Ran::of(tar.current_dir(site.sandbox.root()), b"").succeeds();
        Self { _turn, ..Self::on(site, store) }
    }

    /// Leaves of the server only its key, and loads the snapshot into a new embedded store.
    pub fn restore(&mut self) {
        let (sandbox, key) = (&self.site.sandbox, "lost/cluster-key");
        std::fs::rename(sandbox.path(Site::SERVER), sandbox.path("lost")).expect("the folder is ours");
        std::fs::create_dir(sandbox.path(Site::SERVER)).expect("the sandbox is writable");
        std::fs::copy(sandbox.path(key), sandbox.path("server-1/cluster-key")).expect("the record has a key");
        sandbox.run(&["snapshot", "restore", "snapshot", "--data-dir", Site::SERVER]).succeeds();
        (self.etcd, self.site.etcd_url) = (None, None);
    }

    pub fn start_server(&mut self) {
        self.site.start_server(Site::SERVER, &binary(), &PATIENT_SERVER);
    }

    pub fn start_agent(&mut self) {
        self.site.start_agent(AGENT, &binary(), &PATIENT_AGENT);
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.site.sandbox.path(name)).unwrap_or_default()
    }

    /// The lines that the tasks have written to their volume.
    pub fn journal(&self) -> Vec<String> {
        self.read("a/volumes/default/data/journal").lines().map(String::from).collect()
    }

    /// Every object that is served now, by its path. Leases are left out, since they belong to running servers.
    pub fn objects(&self) -> BTreeMap<String, Value> {
        let (api, mut objects) = (self.site.api(), BTreeMap::new());
        for kind in KINDS.iter().filter(|kind| kind.name != "Lease") {
            for mut object in api.items(&kind.collection_path(None)) {
                let metadata = object["metadata"].as_object_mut().expect("it has metadata");
                metadata.remove("resourceVersion");
                let [namespace, name] = ["namespace", "name"].map(|field| metadata.get(field).and_then(Value::as_str));
                objects.insert(format!("{}/{}", kind.collection_path(namespace), name.unwrap_or_default()), object);
            }
        }
        objects
    }
}

/// Has the release `program` store some of everything, and writes the archive into the folder `release`.
pub fn record(program: &Path, release: &Path, store: Store) {
    let mut stored = Stored::on(Site::new(&[Site::SERVER]), store);
    stored.site.start_server(Site::SERVER, program, &PATIENT_SERVER);
    // No machine that opens the record is in this boot, not even the one that makes it.
    stored.site.start_agent(AGENT, program, &[&PATIENT_AGENT[..], &["--boot-id", "recorded"]].concat());
    let (site, api) = (&stored.site, stored.site.api());
    let manifest = std::fs::read_to_string(repository().join("e2e/releases/stored.yaml")).expect("the load is there");
    for (version, manifest) in [(1, manifest.clone()), (2, manifest.replace("RELEASE: first", "RELEASE: second"))] {
        site.run(program, &["apply", "-f", "-"], &manifest).succeeds();
        api.await_job("web", "is stable", |job| job.status.stable_version == Some(version));
    }
    site.run(program, &["dispatch", "greet", "--meta", "name=Ada", "--idempotency-key", "once", "--wait"], "")
        .succeeds();
    site.run(program, &["node", "label", AGENT, "rack=7"], "").succeeds();
    api.await_phase("done", JobPhase::Complete);
    api.await_phase("failed", JobPhase::Failed);
    until("only the service has the volume", || api.get("volumes/data")["status"]["claims"][1].is_null());
    let token = site.run(program, &["token", "create", "viewer", "--role", "viewer"], "").succeeds();

    stored.site.members.remove(AGENT);
    drover_node_agent::remains::end(&stored.site.sandbox.path(AGENT));
    let objects = crate::eventually("the cluster is at rest", || {
        let before = stored.objects();
        stored.site.run(program, &["snapshot", "save", "snapshot"], "").succeeds();
        Some(before).filter(|before| *before == stored.objects())
    });
    (stored.site.members, stored.etcd) = Default::default();
    let sandbox = &stored.site.sandbox;
    for (name, content) in [("objects.json", serde_json::json!(objects).to_string()), ("viewer-token", token)] {
        std::fs::write(sandbox.path(name), content).expect("the sandbox is writable");
    }
    std::fs::create_dir_all(release).expect("the repository is writable");
    let mut tar = Command::new("tar");
    tar.args(["--create", "--xz", "--sparse", "--numeric-owner", "--exclude=audit.log", "--file"]);
    tar.arg(archive(release, store)).args([Site::SERVER, AGENT, "snapshot", "objects.json", "viewer-token"]);
    Ran::of(tar.args((store == Store::Etcd).then_some("etcd")).current_dir(sandbox.root()), b"").succeeds();
}
