//! One supervisor's life: launch the task, copy its output, obey the agent, and record the end.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use drover_schemas::protocol::LogStream;
use drover_schemas::{Signal, Time};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::SigSet;
use nix::sys::signalfd::SignalFd;
use nix::unistd::{dup2_stdin, setsid};

use super::child::{self, Pipes};
use super::isolate;
use super::link::{Link, nonblocking};
use super::protocol::{Command, End, Launch, Message, RunFiles};
use super::sys::{self, SingleThreaded};
use super::tree::Tree;
use crate::cgroups::Cgroup;
use crate::driver::{Exit, Outcome, Progress};
use crate::logs::{self, LogWriter};
use crate::state::file;

const LAUNCH_WITHIN: Duration = Duration::from_secs(60);
const RECORD_AGAIN_AFTER: Duration = Duration::from_secs(1);
const READ_BYTES: usize = 16 << 10;

/// The agents' side: whoever is connected, and what a new connection is told.
struct Audience {
    listener: UnixListener,
    links: Vec<Link>,
    progress: Option<Progress>,
    outcome: Option<Outcome>,
}

struct Supervisor {
    tree: Tree,
    /// Open until the task's main process has called exec.
    setup: Option<Link>,
    outputs: Vec<(LogStream, File)>,
    log: LogWriter,
    signals: SignalFd,
    cgroup: Option<Cgroup>,
    leftovers: (Signal, drover_schemas::Duration),
    /// The task's standard input, and what is still to be said there.
    farewell: Option<(UnixStream, String)>,
}

pub(super) fn run(process: &SingleThreaded, listener: UnixListener) -> io::Result<()> {
    // The spawner's socket must close when the spawner does.
    dup2_stdin(File::open("/dev/null")?)?;
    setsid()?;
    nix::sys::prctl::set_child_subreaper(true)?;
    // Only SIGKILL ends a supervisor early. At a shutdown it stays to record how its task ended.
    SigSet::all().thread_block()?;
    sys::reap_children_automatically(false);

    listener.set_nonblocking(true)?;
    let mut agent = Link::new(listener.accept()?.0)?;
    let mut commands: Vec<Command> = Vec::new();
    while commands.is_empty() && agent.is_open && wait([agent.as_fd()], Some(LAUNCH_WITHIN)) {
        commands = agent.receive();
    }
    let mut commands = commands.into_iter();
    let launch = match commands.next() {
        Some(Command::Launch(launch)) => launch,
        Some(Command::Attach(order)) => return logs::attach::run(&order, &listener, &agent),
        _ => return Ok(()),
    };
    logs::begin_run(&launch.files, launch.logs);
    let files = launch.files.clone();
    let mut audience = Audience { listener, links: vec![agent], progress: None, outcome: None };
    let outcome = match Supervisor::launch(process, *launch, &audience) {
        Ok(mut supervisor) => {
            let outcome = supervisor.watch(&mut audience, commands.collect());
            supervisor.cgroup.iter().for_each(Cgroup::destroy);
            outcome
        }
        Err(error) => Outcome::cannot("start a process", &error),
    };
    audience.record(outcome, &files);
    Ok(())
}

/// Returns whether something became readable.
fn wait<'a>(descriptors: impl IntoIterator<Item = BorrowedFd<'a>>, limit: Option<Duration>) -> bool {
    let mut polled: Vec<PollFd<'_>> = descriptors.into_iter().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    let rounded_up =
        |limit: Duration| PollTimeout::try_from(limit + Duration::from_millis(1)).unwrap_or(PollTimeout::MAX);
    poll(&mut polled, limit.map_or(PollTimeout::NONE, rounded_up)) != Ok(0)
}

impl Supervisor {
    fn launch(process: &SingleThreaded, launch: Launch, audience: &Audience) -> io::Result<Self> {
        let init = launch.isolation.as_ref().map(|_| isolate::start_init(process)).transpose()?;
        let signals = Tree::signals()?;
        let ((from_setup, setup), (from_stdout, stdout), (from_stderr, stderr)) =
            (io::pipe()?, io::pipe()?, io::pipe()?);
        let outputs =
            vec![(LogStream::Stdout, nonblocking(from_stdout)?), (LogStream::Stderr, nonblocking(from_stderr)?)];
        let from_setup = Link::new(from_setup)?;
        let (to_stdin, stdin) = launch.farewell.as_ref().map(|_| UnixStream::pair()).transpose()?.unzip();
        let pipes = Pipes { setup, stdin: stdin.map(Into::into), stdout, stderr };
        let let_go = || audience.descriptors().for_each(|socket| sys::close_parents(process, socket.as_raw_fd()));
        let Some(main) = process.fork()? else { child::become_task(&launch, pipes, let_go) };
        let log = LogWriter::new(&launch.files.dir, &launch.files.task, launch.logs);
        let leftovers = (launch.kill_signal, launch.kill_timeout);
        Ok(Self {
            tree: Tree::new(main, init),
            cgroup: launch.cgroup,
            setup: Some(from_setup),
            outputs,
            log,
            signals,
            leftovers,
            farewell: to_stdin.zip(launch.farewell),
        })
    }

    fn watch(&mut self, audience: &mut Audience, mut commands: Vec<Command>) -> Outcome {
        loop {
            // Before any signal is sent, so that a task that has just finished is not taken for stopped.
            let any_left = self.tree.reap(&self.signals);
            if let Some(failure) = self.follow_setup(audience) {
                return failure;
            }
            for command in commands {
                let Command::Stop { signal, grace } = command else { continue };
                // It may be stuck in the kernel, so it is not waited for. With SIGKILL pending it runs nothing more.
                if self.setup.is_some() {
                    self.tree.stop(Signal::Sigkill, drover_schemas::Duration::ZERO);
                    self.tree.enforce();
                    if self.follow_setup(audience).is_some() || self.setup.is_some() {
                        return Outcome::cancelled();
                    }
                }
                self.tree.stop(signal, grace);
                if let Some((stdin, words)) = &mut self.farewell
                    && stdin.write_all(std::mem::take(words).as_bytes()).is_ok()
                {
                    self.tree.spare_the_signal();
                }
            }
            self.copy_output();
            if let Some((status, stopped)) = self.tree.exit {
                if !any_left {
                    // Bounded, since a stranger may have been handed the pipe.
                    (0..256).take_while(|_| self.copy_output()).for_each(drop);
                    let out_of_memory = self.cgroup.as_ref().is_some_and(Cgroup::ran_out_of_memory);
                    return Outcome::Exited(Exit { status, stopped, at: Time::now(), out_of_memory });
                }
                self.tree.stop(self.leftovers.0, self.leftovers.1);
            }
            let limit = self.tree.enforce();
            let outputs = self.outputs.iter().map(|(_, pipe)| pipe.as_fd());
            let own = outputs.chain(self.setup.as_ref().map(Link::as_fd)).chain([self.signals.as_fd()]);
            wait(own.chain(audience.descriptors()), limit);
            commands = audience.listen();
        }
    }

    /// Returns the outcome if the task could not be started.
    fn follow_setup(&mut self, audience: &mut Audience) -> Option<Outcome> {
        for message in self.setup.as_mut()?.receive() {
            match message {
                Message::Progress(step) => audience.announce(step),
                Message::Ended(failure) => return Some(failure),
            }
        }
        if self.setup.take_if(|setup| !setup.is_open).is_some() {
            audience.announce(Progress::Started { pid: self.tree.main().as_raw().unsigned_abs(), at: Time::now() });
        }
        None
    }

    /// Reads once from each pipe, so that a flood starves nothing. Returns whether there was anything.
    fn copy_output(&mut self) -> bool {
        let (mut buffer, mut any) = ([0; READ_BYTES], false);
        self.outputs.retain_mut(|(stream, pipe)| match pipe.read(&mut buffer) {
            Ok(0) => false,
            Ok(length) => {
                self.log.append(&Time::now().to_string(), *stream, &buffer[..length]);
                any = true;
                true
            }
            Err(error) => error.kind() == io::ErrorKind::WouldBlock,
        });
        any
    }
}

impl Audience {
    fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.links.iter().map(Link::as_fd).chain([self.listener.as_fd()])
    }

    /// Greets new connections, and returns the commands that have arrived.
    fn listen(&mut self) -> Vec<Command> {
        while let Ok(mut link) = self.listener.accept().and_then(|(connection, _)| Link::new(connection)) {
            let so_far = self
                .progress
                .clone()
                .map(Message::Progress)
                .into_iter()
                .chain(self.outcome.clone().map(Message::Ended));
            so_far.for_each(|message| link.send(&message));
            self.links.push(link);
        }
        let commands = self.links.iter_mut().flat_map(Link::receive).collect();
        self.links.retain(|link| link.is_open);
        commands
    }

    fn announce(&mut self, progress: Progress) {
        self.links.iter_mut().for_each(|link| link.send(&Message::Progress(progress.clone())));
        self.progress = Some(progress);
    }

    /// On a full disk the supervisor stays, as the only witness, until it can write or its allocation is removed.
    fn record(mut self, outcome: Outcome, files: &RunFiles) {
        let end = End { started: self.progress.clone(), outcome: outcome.clone() };
        let is_done = || file::write_durably(&files.ended(), &end).is_ok() || !files.socket().exists();
        let mut done = is_done();
        self.links.iter_mut().for_each(|link| link.send(&Message::Ended(outcome.clone())));
        self.outcome = Some(outcome);
        while !done {
            wait(self.descriptors(), Some(RECORD_AGAIN_AFTER));
            self.listen();
            done = is_done();
        }
    }
}
