//! What an allocation needs before any of its tasks: its folders, and its ports free.

use std::fs::Permissions;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use drover_client::files;
use drover_schemas::{Allocation, AllocationSpec, DispatchPayload, Driver, Task, names, reason};

use crate::folder::{Folder, Rights};
use crate::lifecycle::Failure;
use crate::state::DataDir;
use crate::{sticky, supply};

pub(crate) const SHARED_DIR: &str = "alloc";
pub(crate) const LOCAL_DIR: &str = "local";
pub(crate) const SECRETS_DIR: &str = "secrets";
/// Where an `exec` task sees its working folder.
pub(crate) const ISOLATED_WORK_DIR: &str = "/task";

const PRIVATE: u32 = 0o700;
pub(crate) const PASSABLE: u32 = 0o711;
const WRITABLE: u32 = 0o777;
const STICKY: u32 = 0o1000;

pub(crate) fn prepare(dir: &DataDir, allocation: &Allocation) -> Result<(), Failure> {
    let (spec, uid) = (&allocation.spec, allocation.metadata.uid.as_deref().unwrap_or_default());
    let (work, runs) = (&dir.work(uid), &dir.runs(uid));
    let failed = |message: String| Failure::new("SetupFailed", message);
    // The server has checked these. They are checked again where they become paths.
    spec.group.tasks.iter().try_for_each(|task| names::part_name(&task.name)).map_err(failed)?;
    for (folder, mode) in folders(spec, work, runs) {
        let open = || {
            std::fs::set_permissions(&folder, Permissions::from_mode(mode)).map_err(files::failed("open up", &folder))
        };
        let made = files::create_private_dir(&folder).and_then(|()| if mode == PRIVATE { Ok(()) } else { open() });
        made.map_err(|error| failed(drover_client::chain(&error)))?;
    }

    if spec.group.tasks.iter().any(needs_way_in) {
        let_others_pass(&dir.0)
            .map_err(|error| failed(format!("cannot open a way through the data folder: {error}")))?;
    }
    if spec.group.ephemeral_disk.sticky {
        sticky::take_over(dir, allocation)
            .map_err(|error| failed(format!("cannot take over its sticky disk: {error}")))?;
    }
    if spec.group.is_like_nomad() {
        furnish_as_nomad(spec, work)
            .map_err(|error| failed(format!("cannot make the folders that Nomad has: {error}")))?;
    }
    supply::provide_memory(dir, uid, &spec.group);

    let payload = spec.group.dispatch.as_ref().map_or(&[][..], |dispatch| dispatch.payload());
    for (task, DispatchPayload { file }) in
        spec.group.tasks.iter().filter_map(|task| Some((task, task.dispatch_payload.as_ref()?)))
    {
        names::file_name(file).map_err(failed)?;
        let path = work.join(&task.name).join(LOCAL_DIR).join(file);
        Folder::open(&work.join(&task.name).join(LOCAL_DIR))
            .and_then(|local| local.write(file, Rights::READABLE, payload).and_then(|()| local.sync(file)))
            .map_err(|error| failed(drover_client::chain(&files::failed("write", &path)(error))))?;
    }

    match spec.ports.iter().find(|(_, number)| is_in_use(**number)) {
        Some((name, number)) => {
            let message = format!("port {number} ({name}) is in use on node {} by something else", spec.node_name);
            let is_fixed = spec.group.ports.iter().any(|port| port.fixed == Some(*number));
            // Another attempt draws other dynamic ports, so only a fixed one counts against the job.
            Err(Failure::new(if is_fixed { "StaticPortInUse" } else { reason::PORT_IN_USE }, message))
        }
        None => Ok(()),
    }
}

/// A mount reaches a folder past its private parents, so only `raw_exec` with a user needs a way through them.
fn needs_way_in(task: &Task) -> bool {
    task.driver == Driver::RawExec && task.user.is_some()
}

/// The data folder may have been made under any umask. All that is in it is private by its own mode.
fn let_others_pass(folder: &Path) -> std::io::Result<()> {
    match folder.metadata()?.permissions().mode() {
        mode if mode & PASSABLE == PASSABLE || !nix::unistd::geteuid().is_root() => Ok(()),
        mode => std::fs::set_permissions(folder, Permissions::from_mode(mode | PASSABLE)),
    }
}

fn furnish_as_nomad(spec: &AllocationSpec, work: &Path) -> std::io::Result<()> {
    let make = |parent: &str, name: &str| {
        let mode = if name == "tmp" { WRITABLE | STICKY } else { WRITABLE };
        let folder = Folder::open(&work.join(parent))?.descend(&[name])?;
        std::fs::set_permissions(folder.path(), Permissions::from_mode(mode))
    };
    ["data", "logs", "tmp"].into_iter().try_for_each(|name| make(SHARED_DIR, name))?;
    for task in &spec.group.tasks {
        make(&task.name, "tmp")?;
        // There an isolated task starts in its root, beside the shared folder.
        if task.driver.is_sandbox() {
            Folder::open(&work.join(&task.name))?.link(SHARED_DIR, &Path::new("..").join(SHARED_DIR))?;
        }
    }
    Ok(())
}

fn is_in_use(port: u16) -> bool {
    let errors = [IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()]
        .map(|any| [TcpListener::bind((any, port)).err(), UdpSocket::bind((any, port)).err()]);
    errors.into_iter().flatten().flatten().any(|error| error.kind() == ErrorKind::AddrInUse)
}

/// Each with its mode.
fn folders(spec: &AllocationSpec, work: &Path, runs: &Path) -> Vec<(PathBuf, u32)> {
    let mode = |is_needed: bool, mode: u32| if is_needed { mode } else { PRIVATE };
    let any = |test: fn(&Task) -> bool| spec.group.tasks.iter().any(test);
    let mut folders = vec![
        (runs.to_owned(), PRIVATE),
        (work.to_owned(), mode(any(needs_way_in), PASSABLE)),
        (work.join(SHARED_DIR), mode(any(|task| task.driver != Driver::RawExec || task.user.is_some()), WRITABLE)),
    ];
    for task in &spec.group.tasks {
        // Only the image knows a container's user. A process is given its folders when its user has been looked up.
        folders.extend(
            [LOCAL_DIR, SECRETS_DIR]
                .map(|name| (work.join(&task.name).join(name), mode(task.driver == Driver::Docker, WRITABLE))),
        );
    }
    folders
}
