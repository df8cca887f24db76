//! The container whose network namespace the containers of a group join. It does nothing, and its image is made here, so
//! that no registry is needed.

use std::path::PathBuf;

use bollard::models::{ContainerCreateBody, HostConfig, HostConfigLogConfig};
use bollard::query_parameters::{CreateContainerOptions, CreateImageOptions};
use futures::TryStreamExt;
use tokio::sync::Mutex;

use super::{Docker, Error, Failure, is_missing, label};

/// The tag changes with the program.
const IMAGE: (&str, &str) = ("drover-anchor", "1");
const PROGRAM: &str = "wait";

/// ELF's number for the machine, and code that sleeps for ever.
const CODE: Option<(u16, &[u8])> = if cfg!(target_arch = "x86_64") {
    // mov eax, SYS_pause; syscall; jmp back
    Some((62, &[0xb8, 34, 0, 0, 0, 0x0f, 0x05, 0xeb, 0xf7]))
} else if cfg!(target_arch = "aarch64") {
    // mov x0, 0; mov x8, SYS_ppoll; svc 0; b back. The kernel starts a program with its other arguments at zero.
    Some((183, &[0, 0, 0x80, 0xd2, 0x28, 0x09, 0x80, 0xd2, 1, 0, 0, 0xd4, 0xfd, 0xff, 0xff, 0x17]))
} else {
    None
};

pub(super) fn name(uid: &str) -> String {
    format!("drover-network-{uid}")
}

/// A static executable of one segment, which holds the whole file.
fn executable((machine, code): (u16, &[u8])) -> Vec<u8> {
    let (base, file_header, segment_header) = (0x40_0000u64, 64u16, 56u16);
    let start = u64::from(file_header + segment_header);
    let size = start + code.len() as u64;
    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    file.extend([2, machine, 1, 0].iter().flat_map(|half: &u16| half.to_le_bytes()));
    file.extend([base + start, file_header.into(), 0].iter().flat_map(|word| word.to_le_bytes()));
    file.extend([0, 0, file_header, segment_header, 1, 0, 0, 0].iter().flat_map(|half| half.to_le_bytes()));
    // Loaded, readable and executable.
    file.extend([1u32, 5].iter().flat_map(|word| word.to_le_bytes()));
    file.extend([0, base, base, size, size, 0x1_0000].iter().flat_map(|word| word.to_le_bytes()));
    file.extend(code);
    file
}

async fn ensure_image(docker: &bollard::Docker) -> Result<String, Failure> {
    static TURN: Mutex<()> = Mutex::const_new(());
    let (_turn, image) = (TURN.lock().await, format!("{}:{}", IMAGE.0, IMAGE.1));
    match docker.inspect_image(&image).await {
        Err(error) if is_missing(&error) => {}
        other => return Ok(other.map(|_| image)?),
    }
    let program =
        CODE.map(executable).ok_or(Failure::Refused("containers share a network only on amd64 and arm64".into()))?;
    let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_mode(0o755);
    header.set_size(program.len() as u64);
    archive.append_data(&mut header, PROGRAM, &program[..])?;
    let (repo, tag) = (Some(IMAGE.0.into()), Some(IMAGE.1.into()));
    let options = CreateImageOptions { from_src: Some("-".into()), repo, tag, ..CreateImageOptions::default() };
    let events = docker.create_image(Some(options), Some(bollard::body_full(archive.into_inner()?.into())), None);
    Ok(events.try_for_each(async |_| Ok(())).await.map(|()| image)?)
}

impl Docker {
    /// Has the allocation's anchor running, and returns the path of its namespace.
    pub async fn anchor(&self, uid: &str, hostname: Option<String>) -> Result<PathBuf, String> {
        let mut failures = 0;
        loop {
            match self.start_anchor(uid, hostname.clone()).await {
                Err(Failure::Unavailable(_)) => failures += 1,
                other => return other.map_err(|cause| format!("cannot start the container that holds it: {cause}")),
            }
            tokio::time::sleep(drover_client::retry_delay(failures)).await;
        }
    }

    async fn start_anchor(&self, uid: &str, hostname: Option<String>) -> Result<PathBuf, Failure> {
        let (docker, name) = (self.connect()?, name(uid));
        let body = ContainerCreateBody {
            image: Some(ensure_image(&docker).await?),
            cmd: Some(vec![format!("/{PROGRAM}")]),
            user: Some("65534:65534".into()),
            hostname: hostname.or_else(|| Some(crate::network::node_hostname())),
            labels: Some([(label("node"), self.node.clone()), (label("allocation"), uid.into())].into()),
            stop_signal: Some("SIGKILL".into()),
            host_config: Some(HostConfig {
                network_mode: Some("none".into()),
                cap_drop: Some(vec!["ALL".into()]),
                log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
                ..HostConfig::default()
            }),
            ..ContainerCreateBody::default()
        };
        let options = CreateContainerOptions { name: Some(name.clone()), ..CreateContainerOptions::default() };
        match docker.create_container(Some(options), body).await {
            Ok(_) | Err(Error::DockerResponseServerError { status_code: 409, .. }) => {}
            Err(error) => return Err(error.into()),
        }
        match docker.start_container(&name, None).await {
            // Another task has taken the name, and Docker is still creating it.
            Err(error) if is_missing(&error) => return Err(Failure::Unavailable(error.to_string())),
            other => other?,
        }
        // By its pid, an agent that does not see Docker's processes would find a stranger's namespace.
        let settings = docker.inspect_container(&name, None).await?.network_settings;
        let path = settings.and_then(|it| it.sandbox_key).filter(|path| !path.is_empty());
        path.map(PathBuf::from).ok_or(Failure::Refused("it has ended at once".into()))
    }
}
