//! The supervisor: one small process per task that owns its process tree, its logs and the record of its end.
//!
//! Supervisors are forked from one single-threaded spawner, whose pages they share, and not executed anew, which would
//! cost each its own relocated copy of the binary's data. They need no agent, and outlive it.

mod child;
mod link;
pub(crate) mod protocol;
mod supervise;
#[allow(unsafe_code)]
mod sys;
mod tree;

use std::io;

use nix::unistd::setsid;

/// The hidden first argument with which the binary becomes the spawner. `main` must call [`run_spawner`] for it
/// before it starts any thread.
pub const SUBCOMMAND: &str = "supervise";

/// Forks a supervisor for each listening socket that arrives on standard input, until that closes.
pub fn run_spawner() -> io::Result<()> {
    let process = sys::SingleThreaded::check()?;
    // Out of the agent's session, so that a terminal's Ctrl-C or hang-up reaches nothing of ours.
    let _ = setsid();
    sys::close_inherited_descriptors(&process)?;
    sys::reset_signals();
    sys::reap_children_automatically(true);
    // `pkill drover` then spares the supervisors.
    let _ = nix::sys::prctl::set_name(c"task-supervisor");
    while let Some(listener) = sys::receive_descriptor(&io::stdin())? {
        // If the fork fails, the socket closes here, and the agent sees that.
        if let Ok(None) = process.fork() {
            let outcome = listener.map_or(Ok(()), |listener| supervise::run(&process, listener.into()));
            sys::exit_at_once(outcome.is_err().into());
        }
    }
    Ok(())
}
