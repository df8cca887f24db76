//! The supervisor: one small process per task that owns its process tree, its logs and the record of its end.
//!
//! Supervisors are forked from one single-threaded spawner, whose pages they share, and not executed anew, which would
//! cost each its own relocated copy of the binary's data. They need no agent, and outlive it.

mod child;
mod enter;
mod isolate;
mod link;
pub(crate) mod protocol;
mod rights;
mod supervise;
#[allow(unsafe_code)]
mod sys;
mod tree;

use std::io;

use nix::unistd::setsid;

pub(crate) use self::sys::{landlock_version, resize_terminal};

/// The hidden first argument with which the binary becomes the spawner or one of its kin. `main` must call [`run`] for it
/// before it starts any thread.
pub const SUBCOMMAND: &str = "supervise";

/// Second arguments: to run a command beside a task, and to try whether this host can isolate one.
pub(crate) const ENTER: &str = "enter";
pub(crate) const TRY_ISOLATION: &str = "try-isolation";
/// Holds the `Entry` for [`ENTER`].
pub(crate) const ENTRY_VARIABLE: &str = "DROVER_ENTRY";

pub fn run() -> io::Result<()> {
    let process = sys::SingleThreaded::check()?;
    sys::close_all_descriptors(&process)?;
    match std::env::args_os().nth(2) {
        Some(role) if role == ENTER => enter::run(&process),
        Some(role) if role == TRY_ISOLATION => isolate::rehearse(),
        _ => spawn_supervisors(&process),
    }
}

/// Forks a supervisor for each listening socket that arrives on standard input, until that closes.
fn spawn_supervisors(process: &sys::SingleThreaded) -> io::Result<()> {
    // Out of the agent's session, so that a terminal's Ctrl-C or hang-up reaches nothing of ours.
    let _ = setsid();
    sys::reset_signals();
    sys::reap_children_automatically(true);
    // `pkill drover` then spares the supervisors.
    let _ = nix::sys::prctl::set_name(c"task-supervisor");
    while let Some(listener) = sys::receive_descriptor(&io::stdin())? {
        // If the fork fails, the socket closes here, and the agent sees that.
        if let Ok(None) = process.fork() {
            let outcome = listener.map_or(Ok(()), |listener| supervise::run(process, listener.into()));
            sys::exit_at_once(outcome.is_err().into());
        }
    }
    Ok(())
}
