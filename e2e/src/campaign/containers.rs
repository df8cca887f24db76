//! What a campaign's containers need of the host, apart from those of all other tests.

use nix::mount::{MsFlags, mount};
use nix::sys::signal::Signal;

use super::disk::unmount_below;
use crate::docker::Image;
use crate::{Daemon, Sandbox};

/// A Docker of the campaign's own, since the machine's cannot see the members' disks. It is started and dropped on the
/// thread whose mounts those are.
pub(super) struct Engine {
    /// `None` until the daemon is ready, and while this is being dropped.
    image: Option<Image>,
    daemon: Daemon,
    dir: Sandbox,
}

impl Engine {
    pub fn start() -> anyhow::Result<Self> {
        // A dockerd that finds the machine's containerd here uses it, and that cannot see the disks either.
        std::fs::create_dir_all("/run/containerd")?;
        mount(Some("tmpfs"), "/run/containerd", Some("tmpfs"), MsFlags::empty(), None::<&str>)?;
        let dir = Sandbox::create();
        std::fs::write(dir.path("daemon.json"), "{}")?;
        // In a network of its own, since an engine without a bridge removes the `docker0` that it finds.
        let flags =
            ["--net", "dockerd", "--bridge=none", "--iptables=false", "--ip-forward=false", "--storage-driver=vfs"];
        let mut command = dir.command_of("unshare".as_ref(), &flags);
        for (flag, name) in
            [("--config-file", "daemon.json"), ("--data-root", "data"), ("--exec-root", "exec"), ("--pidfile", "pid")]
        {
            command.arg(flag).arg(dir.path(name));
        }
        command.args(["--host", &host_of(&dir)]);
        Ok(Self { image: None, daemon: Daemon::start(command, dir.path("dockerd.log")), dir })
    }

    /// The value of `DOCKER_HOST`.
    pub fn host(&self) -> String {
        host_of(&self.dir)
    }

    /// Waits for the daemon, the first time.
    pub fn image(&mut self) -> &Image {
        self.image.get_or_insert_with(|| {
            self.daemon.await_output("API listen on");
            Image::build(Some(host_of(&self.dir)))
        })
    }

    pub fn remove_containers(&mut self, label: &str) {
        let (image, filter) = (self.image(), format!("label={label}"));
        // The removal fails for one that its agent has begun to remove.
        crate::until("the node's containers are gone", || {
            let listed = image.docker(&["ps", "--all", "--quiet", "--filter", &filter]).succeeds();
            let remove: Vec<&str> = ["rm", "--force"].into_iter().chain(listed.lines()).collect();
            listed.is_empty() || image.docker(&remove).code == Some(0)
        });
    }
}

fn host_of(dir: &Sandbox) -> String {
    format!("unix://{}", dir.path("docker.sock").display())
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.image = None;
        self.daemon.signal(Signal::SIGTERM);
        self.daemon.await_exit();
        unmount_below(self.dir.root());
    }
}
