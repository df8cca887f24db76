//! The real Docker, with images made of one static busybox, and a registry of the test's own.

use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use tempfile::TempDir;

use crate::{Daemon, Ran, has, own_address};

/// The user `tester` with the password `open-sesame`.
const ACCOUNTS: &str = "tester:$2b$04$lTwpdNc0iSGuXkKMqDsZJeIHekCnvX6IVItYe431azQKKzlCzIZdq";

/// An image, and all that is made of it. Dropping it removes them, so it must outlive the agents.
pub struct Image {
    pub name: String,
    /// The engine, where it is not the machine's.
    host: Option<String>,
    dir: TempDir,
    /// The ids of its variants.
    variants: Mutex<Vec<String>>,
}

/// They need root too, since they look into the containers' processes.
pub fn has_docker() -> bool {
    crate::has_root()
        && has("Docker", Command::new("docker").arg("info").output().is_ok_and(|output| output.status.success()))
}

impl Image {
    pub fn build(host: Option<String>) -> Self {
        let dir = TempDir::new().expect("a temporary folder");
        let busybox = std::env::var("BUSYBOX").expect("scripts/test sets BUSYBOX to a static one");
        let image = Self { name: format!("drover-test:{}", own_address()), host, dir, variants: Mutex::default() };
        // With its own name in it, so that no two tests share an image's id.
        let script = r#"mkdir -p root/bin root/tmp && echo "$1" > root/name && install "$0" root/bin/busybox
            for program in $("$0" --list); do [ -e root/bin/$program ] || ln -s busybox root/bin/$program; done
            tar -C root -cf image.tar ."#;
        Ran::of(Command::new("sh").args(["-ec", script, &busybox, &image.name]).current_dir(image.dir.path()), b"")
            .succeeds();
        image.docker(&["import", "--change", r#"CMD ["echo", "the default"]"#, "image.tar", &image.name]).succeeds();
        image
    }

    /// Builds another image on this one, with one instruction of a Dockerfile. Returns its id.
    pub fn variant(&self, name: &str, instruction: &str) -> String {
        let context = self.dir.path().join("variant");
        std::fs::create_dir_all(&context)
            .and_then(|()| std::fs::write(context.join("Dockerfile"), format!("FROM {}\n{instruction}\n", self.name)))
            .expect("a writable folder");
        let id = self.docker(&["build", "--quiet", "--tag", name, "variant"]).succeeds().trim().to_owned();
        self.variants.lock().expect("no test panics with it").push(id.clone());
        id
    }

    pub fn docker(&self, args: &[&str]) -> Ran {
        let mut command = Command::new("docker");
        command.env("DOCKER_CONFIG", self.dir.path()).envs(self.host.iter().map(|host| ("DOCKER_HOST", host)));
        Ran::of(command.args(args).current_dir(self.dir.path()), b"")
    }

    /// The ids of its containers, running or not.
    pub fn containers(&self) -> Vec<String> {
        let listed = self.docker(&["ps", "--all", "--quiet", "--filter", &format!("ancestor={}", self.name)]).stdout;
        listed.lines().map(String::from).collect()
    }

    /// Starts a registry that wants a password, and moves this image there. Returns the registry and the image's name.
    pub fn publish(&self, dir: &Path) -> (Daemon, String) {
        let address = format!("{}:15000", own_address());
        let config = serde_json::json!({
            "version": "0.1",
            "http": {"addr": address},
            "storage": {"filesystem": {"rootdirectory": dir.join("registry")}},
            "auth": {"htpasswd": {"realm": "test", "path": dir.join("accounts")}},
        });
        std::fs::write(dir.join("accounts"), ACCOUNTS)
            .and_then(|()| std::fs::write(dir.join("registry.yml"), config.to_string()))
            .expect("a writable folder");
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(dir.join("registry.yml"));
        let (mut registry, remote) =
            (Daemon::start(command, dir.join("registry.log")), format!("{address}/{}", self.name));
        registry.await_output("listening on");
        self.docker(&["login", "--username", "tester", "--password", "open-sesame", &address]).succeeds();
        for args in [&["tag", &self.name, &remote][..], &["push", &remote], &["rmi", &remote]] {
            self.docker(args).succeeds();
        }
        (registry, remote)
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        for id in self.variants.lock().iter().flat_map(|ids| ids.iter()) {
            for container in
                self.docker(&["ps", "--all", "--quiet", "--filter", &format!("ancestor={id}")]).stdout.lines()
            {
                self.docker(&["rm", "--force", "--volumes", container]);
            }
            self.docker(&["rmi", "--force", id]);
        }
        for container in self.containers() {
            self.docker(&["rm", "--force", "--volumes", &container]);
        }
        let id = self.docker(&["images", "--quiet", &self.name]).stdout;
        self.docker(&["rmi", "--force", id.trim()]);
        self.docker(&["network", "rm", &self.name.replace(':', "-")]);
    }
}
