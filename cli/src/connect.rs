//! Finds the cluster that a client command is about. `~/.kube/config` is never read.

use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use clap::Args;
use drover_client::{Access, Client, files};
use drover_schemas::names;

pub(crate) const CONFIG_VARIABLE: &str = "DROVER_CONFIG";

#[derive(Args)]
#[command(next_help_heading = "Options of the client commands")]
pub(crate) struct Target {
    /// The cluster to use [default: $DROVER_CONFIG, or else the local one that was started last]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The namespace to use [default: the kubeconfig's, or else default]
    #[arg(short, long, global = true, value_parser = crate::args::checked(names::short_name))]
    pub namespace: Option<String>,
}

impl Target {
    pub fn connect(&self) -> Result<Client> {
        let path = self.kubeconfig.clone().or_else(|| variable(CONFIG_VARIABLE)).or_else(latest_local);
        let path = path.with_context(why_none)?;
        let mut access = Access::from_kubeconfig(&path)?;
        access.namespace = self.namespace.clone().unwrap_or(access.namespace);
        Ok(Client::new(access)?)
    }
}

pub(crate) fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

pub(crate) fn state_dir() -> Option<PathBuf> {
    Some(variable("XDG_STATE_HOME").or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("drover"))
}

/// Makes a local cluster the one that client commands use, for as long as it is held. It is a locked file that names
/// the kubeconfig, so a crash withdraws it too.
pub(crate) struct Announcement {
    path: PathBuf,
    _lock: File,
}

impl Announcement {
    pub fn new(id: &str, kubeconfig: &Path) -> Result<Self> {
        let dir = state_dir().context("HOME is not set")?.join("running");
        files::create_private_dir(&dir)?;
        let path = dir.join(id);
        let mut file = File::create(&path).map_err(files::failed("create", &path))?;
        file.lock()?;
        file.write_all(std::path::absolute(kubeconfig)?.as_os_str().as_bytes())?;
        Ok(Self { path, _lock: file })
    }
}

impl Drop for Announcement {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

fn why_none() -> String {
    let names = crate::cluster::Home::find().map(|home| home.names()).unwrap_or_default();
    if names.len() > 1 {
        return format!("no cluster is current; run `drover cluster use` with one of: {}", names.join(", "));
    }
    "no cluster is running here; start one with `drover dev` or `drover cluster up`, or name one with --kubeconfig or \
     DROVER_CONFIG"
        .into()
}

fn latest_local() -> Option<PathBuf> {
    let current = crate::cluster::Home::find().and_then(|home| home.current_kubeconfig());
    current.into_iter().chain(latest_running()).max().map(|(_, kubeconfig)| kubeconfig)
}

fn latest_running() -> Option<(Option<SystemTime>, PathBuf)> {
    let entries = std::fs::read_dir(state_dir()?.join("running")).ok()?.flatten();
    let held = entries.filter(|entry| File::open(entry.path()).is_ok_and(|file| file.try_lock_shared().is_err()));
    let (since, path) = held.map(|entry| (entry.metadata().and_then(|it| it.modified()).ok(), entry.path())).max()?;
    Some((since, std::ffi::OsString::from_vec(std::fs::read(path).ok()?).into()))
}
