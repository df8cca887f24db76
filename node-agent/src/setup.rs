//! What an allocation needs before any of its tasks: its folders, and its ports free.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::path::Path;

use drover_client::files;
use drover_schemas::{AllocationSpec, names, reason};

use crate::lifecycle::Failure;

pub(crate) const SHARED_DIR: &str = "alloc";
pub(crate) const LOCAL_DIR: &str = "local";
pub(crate) const SECRETS_DIR: &str = "secrets";

pub(crate) fn prepare(spec: &AllocationSpec, work: &Path, runs: &Path) -> Result<(), Failure> {
    let failed = |message: String| Failure::new("SetupFailed", message);
    let mut folders = vec![runs.to_owned(), work.join(SHARED_DIR)];
    for task in &spec.group.tasks {
        // The server has checked this. It is checked again where it becomes a path.
        names::part_name(&task.name).map_err(failed)?;
        folders.extend([LOCAL_DIR, SECRETS_DIR].map(|name| work.join(&task.name).join(name)));
    }
    folders
        .iter()
        .try_for_each(|folder| files::create_private_dir(folder))
        .map_err(|error| failed(drover_client::chain(&error)))?;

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

fn is_in_use(port: u16) -> bool {
    let address = (Ipv4Addr::UNSPECIFIED, port);
    let errors = [TcpListener::bind(address).err(), UdpSocket::bind(address).err()];
    errors.into_iter().flatten().any(|error| error.kind() == ErrorKind::AddrInUse)
}
