//! What is mounted in a container. It looks at the sources, so it may block.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use bollard::models::{
    Mount, MountBindOptions, MountBindOptionsPropagationEnum, MountTmpfsOptions, MountType, MountVolumeOptions,
    MountVolumeOptionsDriverConfig,
};
use drover_schemas::{MountKind, Place};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag};
use nix::unistd::linkat;

use super::Permissions;
use super::container::table;
use crate::driver::{Bind, RunId, RunSpec};
use crate::folder::Folder;
use crate::mounts;
use crate::setup::{LOCAL_DIR, SECRETS_DIR, SHARED_DIR};
use crate::supply::{self, pins};

/// How often a file is pinned anew that was replaced meanwhile.
const PIN_ATTEMPTS: usize = 5;

pub(super) fn all(id: &RunId, spec: &RunSpec, permissions: Permissions) -> Result<Vec<Mount>, String> {
    let own = own_folders(&spec.work_dir).map(|source| {
        let target = Path::new("/").join(source.file_name().unwrap_or_default());
        Bind { source, target, read_only: false, is_shared: false }
    });
    let pin = |position: usize| pins::path(&id.dir, &id.task, position);
    let asked = spec.task.config.all_mounts().enumerate();
    let asked = asked.map(|(position, it)| mount(&it, &spec.work_dir, &pin(position), permissions));
    own.iter().chain(&spec.binds).map(|it| Ok(bind(it))).chain(asked).collect()
}

fn bind(Bind { source, target, read_only, is_shared }: &Bind) -> Mount {
    let propagation = Some(MountBindOptionsPropagationEnum::RSHARED);
    Mount {
        typ: Some(MountType::BIND),
        source: Some(source.display().to_string()),
        target: Some(target.display().to_string()),
        read_only: Some(*read_only),
        bind_options: is_shared.then(|| MountBindOptions { propagation, ..MountBindOptions::default() }),
        ..Mount::default()
    }
}

/// `pin` is where something of the allocation's may be made to appear.
fn mount(
    asked: &drover_schemas::Mount,
    work_dir: &Path,
    pin: &Path,
    permissions: Permissions,
) -> Result<Mount, String> {
    // Whoever may not reach the host can still ask for one of the task's own, so that is held to them on any agent.
    let is_free = permissions.host_paths && !asked.is_own();
    let source = match (asked.kind, asked.source.as_deref()) {
        (_, None) => None,
        (MountKind::Bind, Some(path)) if is_free => {
            let path = work_dir.join(path);
            // Older engines ignore the option for this. If it fails, Docker says what is missing.
            if asked.create && !path.exists() {
                let _ = std::fs::create_dir_all(&path);
            }
            Some(path.display().to_string())
        }
        (_, Some(name)) if is_free => Some(name.to_owned()),
        (kind, Some(source)) => {
            let is_plain = kind == MountKind::Bind && asked.propagation.is_none();
            let own = if is_plain { confine(source, asked.create, work_dir, pin) } else { Ok(None) };
            let own = own.map_err(|error| format!("cannot mount {source:?}: {error}"))?.ok_or_else(|| match permissions.host_paths {
                true => format!("{source:?} leads out of the task's own folders; to follow it, end its path with a slash"),
                false => format!("mounting {source:?} needs an agent with --allow-host-paths; without, only what is in the task's folder or ../alloc"),
            })?;
            Some(own.display().to_string())
        }
    };
    let mut mount =
        Mount { source, target: Some(asked.target.0.clone()), read_only: Some(asked.readonly), ..Mount::default() };
    match asked.kind {
        MountKind::Bind => {
            let propagation = asked.propagation.and_then(|it| format!("{it:?}").to_lowercase().parse().ok());
            let options = MountBindOptions { propagation, create_mountpoint: Some(asked.create), ..Default::default() };
            (mount.typ, mount.bind_options) = (Some(MountType::BIND), Some(options));
        }
        MountKind::Volume => {
            let driver =
                MountVolumeOptionsDriverConfig { name: asked.driver.clone(), options: Some(table(&asked.options)) };
            let driver_config = (asked.driver.is_some() || !asked.options.is_empty()).then_some(driver);
            let options = MountVolumeOptions { driver_config, ..Default::default() };
            (mount.typ, mount.volume_options) = (Some(MountType::VOLUME), Some(options));
        }
        MountKind::Tmpfs => {
            let options =
                MountTmpfsOptions { size_bytes: asked.size.map(|it| it.0.cast_signed()), ..Default::default() };
            (mount.typ, mount.tmpfs_options) = (Some(MountType::TMPFS), Some(options));
        }
    }
    Ok(mount)
}

/// A path to `source` that no task can redirect, if there is one.
///
/// Docker follows links when it starts the container, and by then a task may have put one anywhere within its folders.
/// The three folders themselves are beyond its reach, and anything else is made to appear at a place that is.
fn confine(source: &str, create: bool, work_dir: &Path, pin: &Path) -> io::Result<Option<PathBuf>> {
    let path = supply::behind_link(&work_dir.join(source), work_dir);
    match Place::of(source) {
        Ok(place) if create && !path.exists() => drop(Folder::root_of(&place, work_dir)?.descend_openly(&place.parts)?),
        Err(_) if !path.exists() => return Ok(None),
        _ => {}
    }
    for _ in 0..PIN_ATTEMPTS {
        let file = std::fs::File::options().read(true).custom_flags(OFlag::O_PATH.bits()).open(&path)?;
        let (pinned, opened) = (pin_opened(&file, work_dir, pin), file.metadata()?);
        // A template that was written in between has not seen the pin.
        if path.metadata().is_ok_and(|now| (now.dev(), now.ino()) == (opened.dev(), opened.ino())) {
            return pinned;
        }
    }
    Err(io::Error::other("it is replaced again and again"))
}

fn pin_opened(file: &std::fs::File, work_dir: &Path, pin: &Path) -> io::Result<Option<PathBuf>> {
    let (opened, own) = (PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd())), own_folders(work_dir));
    let (real, kind) = (std::fs::read_link(&opened)?, file.metadata()?.file_type());
    let is_within = real.starts_with(&own[0]) || (real.starts_with(work_dir) && real != work_dir);
    if own.contains(&real) || !is_within || !(kind.is_file() || kind.is_dir()) {
        return Ok(own.into_iter().find(|folder| *folder == real));
    }
    pins::remove(pin);
    let link = || linkat(AT_FDCWD, opened.as_path(), AT_FDCWD, pin, AtFlags::AT_SYMLINK_FOLLOW);
    match kind.is_file().then(link) {
        // The folder of secrets may be in memory.
        None | Some(Err(Errno::EXDEV)) => mounts::pin(&opened, pin)?,
        Some(other) => other?,
    }
    if kind.is_file() {
        pins::follow(pin, &real)?;
    }
    Ok(Some(pin.to_owned()))
}

/// The shared one is first.
fn own_folders(work_dir: &Path) -> [PathBuf; 3] {
    [work_dir.with_file_name(SHARED_DIR), work_dir.join(LOCAL_DIR), work_dir.join(SECRETS_DIR)]
}
