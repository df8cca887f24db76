//! The task's main process, between its fork and its exec.
//!
//! Whatever can hang happens here, under a name, where the supervisor can kill it.

use std::convert::Infallible;
use std::io::{self, PipeWriter, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{fchown, lchown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use drover_schemas::TaskEvent;
use nix::sched::{CloneFlags, setns};
use nix::unistd::{Pid, setsid};
use procfs::process::Process;

use super::protocol::{Launch, Message, ProcessId, line};
use super::rights::{self, Account};
use super::{isolate, sys};
use crate::driver::{Outcome, Progress, SetupStep};
use crate::setup::{ISOLATED_WORK_DIR, LOCAL_DIR, SECRETS_DIR};
use crate::state::file;

/// The child's ends of its pipes. `setup` closes at the exec, which tells the supervisor that the task has started.
pub(super) struct Pipes {
    pub setup: PipeWriter,
    pub stdin: Option<OwnedFd>,
    pub stdout: PipeWriter,
    pub stderr: PipeWriter,
}

/// `let_go` closes the run's sockets. Until the run has left a trace they must stay open, and after that they would hide
/// the supervisor's death from the agent.
pub(super) fn become_task(
    launch: &Launch,
    Pipes { mut setup, stdin, stdout, stderr }: Pipes,
    let_go: impl FnOnce(),
) -> ! {
    let Err(cause) =
        leave_trace(launch).map(|()| let_go()).and_then(|()| set_up(launch, &mut setup, stdin, stdout, stderr));
    let _ = setup.write_all(&line(&Message::Ended(Outcome::NotStarted(cause))));
    sys::exit_at_once(127)
}

/// For `map_err`.
pub(super) fn cannot<E: std::fmt::Display>(what: &str) -> impl FnOnce(E) -> String {
    move |error| format!("cannot {what}: {error}")
}

fn leave_trace(launch: &Launch) -> Result<(), String> {
    setsid().map_err(cannot("start a session"))?;
    let stat = Process::myself().and_then(|process| process.stat()).map_err(cannot("read /proc"))?;
    let id = ProcessId {
        boot: launch.boot.clone(),
        pid: stat.pid,
        start_time: stat.starttime,
        cgroup: launch.cgroup.clone(),
    };
    // Not synced: after a power cut the boot differs, and then a missing file is not taken for proof.
    file::write_atomically(&launch.files.launched(), &id).map_err(|error| drover_client::chain(&error))
}

fn set_up(
    launch: &Launch,
    setup: &mut PipeWriter,
    stdin: Option<OwnedFd>,
    stdout: PipeWriter,
    stderr: PipeWriter,
) -> Result<Infallible, String> {
    let tell = |progress: Progress| drop((&*setup).write_all(&line(&Message::Progress(progress))));
    let begin = |step: SetupStep| tell(Progress::Step(step));
    if let Some(cgroup) = &launch.cgroup {
        // A cgroup without limits is only one more way to find the task's processes.
        let joined = cgroup.create().and_then(|()| cgroup.join());
        joined
            .or_else(|error| if cgroup.has_limits() { Err(error) } else { Ok(()) })
            .map_err(cannot("set its limits"))?;
        if cgroup.can_swap() {
            let message = "the kernel does not account for swap, so the task can swap beyond its memory limit";
            tell(Progress::notice(TaskEvent::DRIVER_WARNING, message));
        }
    }
    let mut account = None;
    if let Some(user) = &launch.user {
        let found = account.insert(Account::find(user, || {
            begin(SetupStep::new("LookingUpUser", format!("looking up the user {user:?}")))
        })?);
        found.admit_to(&launch.devices);
        let (uid, gid) = (Some(found.uid.as_raw()), Some(found.gid.as_raw()));
        // Not through links, which an earlier run of the task may have put there.
        let mut folders =
            ["", LOCAL_DIR, SECRETS_DIR].into_iter().map(|name| lchown(launch.work_dir.join(name), uid, gid));
        folders.next().transpose().map_err(cannot(&format!("run as {user:?}, which needs an agent that is root")))?;
        // The pipes too, so that it can open /dev/stdout.
        folders.chain([&stdout, &stderr].map(|pipe| fchown(pipe, uid, gid))).for_each(drop);
    }
    take_place(launch)?;
    if let Some(isolation) = &launch.isolation {
        begin(SetupStep::new("Isolating", "setting up its namespaces"));
        isolate::enclose(launch, isolation).map_err(cannot("isolate it"))?;
    }
    begin(SetupStep::launching());
    let mut command = Command::new(program(launch));
    command.stdin(stdin.map_or_else(Stdio::null, Stdio::from)).stdout(stdout).stderr(stderr);
    exec(launch, account.as_ref(), command)
}

/// Its OOM score, CPUs and network. It comes after the look-up of its user, which may need the host's network.
pub(super) fn take_place(launch: &Launch) -> Result<(), String> {
    // What protects the agent and the supervisor must not protect a task. Only lowering the score can be refused.
    let _ = std::fs::write("/proc/self/oom_score_adj", "0");
    if let Some(cpus) = &launch.cpus {
        crate::cores::pin(Pid::from_raw(0), cpus).map_err(cannot(&format!("pin it to the CPUs {cpus}")))?;
    }
    let Some(network) = &launch.network else { return Ok(()) };
    let join = |namespace| Ok(setns(namespace, CloneFlags::CLONE_NEWNET)?);
    std::fs::File::open(&network.namespace).and_then(join).map_err(cannot("join its group's network"))
}

fn work_dir(launch: &Launch) -> &Path {
    if launch.isolation.is_some() { ISOLATED_WORK_DIR.as_ref() } else { &launch.work_dir }
}

/// Once it sees the file system as the task does.
pub(super) fn program(launch: &Launch) -> PathBuf {
    let folders = [work_dir(launch).join(LOCAL_DIR), work_dir(launch).into()].into_iter();
    let mut own = folders.filter(|_| launch.looks_in_own_folders).map(|folder| folder.join(&launch.command));
    own.find(|path| path.is_file()).unwrap_or_else(|| launch.command.clone().into())
}

/// The last steps, which a command that is run beside a task shares with it.
pub(super) fn exec(launch: &Launch, account: Option<&Account>, mut command: Command) -> Result<Infallible, String> {
    let enter =
        |folder: &Path| std::env::set_current_dir(folder).map_err(cannot(&format!("enter {}", folder.display())));
    enter(work_dir(launch))?;
    rights::give_up(account, launch.isolation.is_some()).map_err(cannot("give up its rights"))?;
    // With its own rights only. Root's would get through /proc to the host's files.
    launch.start_in.as_deref().map(enter).transpose()?;
    sys::reset_signals();
    // Our allocator turns huge pages off for its process, and that would outlast the exec.
    let _ = nix::sys::prctl::set_thp_disable(false);
    let error = command.args(&launch.args).env_clear().envs(&launch.env).exec();
    let program = &launch.command;
    Err(match error.kind() {
        io::ErrorKind::NotFound if program.contains(' ') => {
            format!("command {program:?} not found; its arguments belong in args, since no shell reads it")
        }
        io::ErrorKind::NotFound => format!("command {program:?} not found"),
        _ => format!("cannot run {program:?}: {error}"),
    })
}
