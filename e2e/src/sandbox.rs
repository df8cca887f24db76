//! A folder for one test, and the commands that run in it.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use drover_node_agent::remains;
use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::{Daemon, binary, processes, until};

/// A folder in which `drover` runs apart from the user's own clusters. Dropping it ends the tasks below it, so it must
/// outlive the daemons that would start them again.
pub struct Sandbox(TempDir);

/// What a command did.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command, input: &[u8]) -> Self {
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().expect("it starts");
        // A command that does not read its input closes the pipe.
        let _ = child.stdin.take().expect("a pipe").write_all(input);
        let output = child.wait_with_output().expect("it ends");
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { code: output.status.code(), stdout, stderr }
    }

    /// Its standard output.
    #[track_caller]
    pub fn succeeds(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout
    }

    /// Its standard error.
    #[track_caller]
    pub fn fails_with(self, text: &str) -> String {
        assert!(self.code == Some(1) && self.stderr.contains(text), "expected a failure with {text:?}: {self:#?}");
        self.stderr
    }
}

impl Sandbox {
    pub fn create() -> Self {
        Self::made_by(|dir| std::fs::create_dir(dir).expect("a temporary folder")).0
    }

    /// For what insists on making its folder itself.
    pub(crate) fn made_by<T>(make: impl FnOnce(&Path) -> T) -> (Self, T) {
        let dir = tempfile::Builder::new().prefix("drover-test-").tempdir().expect("a temporary folder");
        std::fs::remove_dir(dir.path()).expect("it is empty");
        let made = make(dir.path());
        // Open to others, for tasks and agents that run as another user.
        std::fs::set_permissions(dir.path(), PermissionsExt::from_mode(0o1777)).expect("the folder is ours");
        (Self(dir), made)
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    pub fn command(&self, args: &[&str]) -> Command {
        self.command_of(&binary(), args)
    }

    pub fn command_of(&self, program: &Path, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command
            .args(args)
            .current_dir(self.root())
            .env("XDG_STATE_HOME", self.path("state"))
            .env_remove("DROVER_CONFIG");
        command.env("DROVER_LOG", "debug");
        command
    }

    pub fn run(&self, args: &[&str]) -> Ran {
        Ran::of(&mut self.command(args), b"")
    }

    pub fn daemon(&self, name: &str, args: &[&str]) -> Daemon {
        Daemon::start(self.command(args), self.path(&format!("{name}.log")))
    }

    pub fn task_processes(&self) -> Vec<u32> {
        processes::of_tasks_in(self.root())
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // Supervisors are left to end by themselves, which removes their tasks' cgroups.
        let all = || [self.task_processes(), processes::launched_in(self.root())].concat();
        let parents = all().into_iter().filter_map(processes::parent);
        let supervisors: Vec<u32> = parents.filter(|pid| processes::is_supervisor(*pid)).collect();
        until("the tasks are gone", || {
            let tasks = all();
            tasks.iter().for_each(|pid| processes::send(*pid, Signal::SIGKILL));
            tasks.is_empty() && !supervisors.iter().any(|pid| processes::is_alive(*pid))
        });
        self.root().read_dir().into_iter().flatten().flatten().for_each(|entry| end_networks(&entry.path()));
        let _ = drover_node_agent::unmount_below(self.root());
    }
}

/// What a group's network has put on the host outlasts its tasks.
fn end_networks(data_dir: &Path) {
    if data_dir.join("runs").read_dir().into_iter().flatten().flatten().any(|run| run.path().join("netns").exists()) {
        remains::end(data_dir);
        let remove = "docker ps --all --quiet --filter label=\"$0\" | xargs --no-run-if-empty docker rm --force";
        remains::containers(data_dir)
            .into_iter()
            .for_each(|label| drop(Command::new("sh").args(["-c", remove, &label]).output()));
    }
}
