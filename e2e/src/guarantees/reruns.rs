//! Work that is meant to happen once: the main tasks of batch jobs, and hooks.

use std::collections::BTreeSet;

use drover_schemas::{AllocationPhase, Hook, reason};

use super::chronicle::{Stage, ever, is_lost, is_unknown, name, slot, task_of, was_told_to_stop};
use super::{Chronicle, End, Run, require};

/// A run, with the life of its allocation.
type Placed<'a> = (&'a Run, &'a [Stage<'a>]);

pub fn no_rerun(chronicle: &Chronicle) -> Result<(), String> {
    let lives = chronicle.lives();
    let mut completed = BTreeSet::new();
    for stage in chronicle.stages().filter(|stage| stage.it.spec.job_type.is_finite()) {
        let is_new = lives[name(stage.it)][0].position == stage.position;
        // A success that is reported late can cross with the placing of its replacement.
        require!(
            !(is_new && completed.contains(&slot(stage.it))),
            "{} is placed in a slot that has completed",
            name(stage.it)
        );
        completed.extend(
            (stage.it.status.phase == AllocationPhase::Complete && stage.it.status.succeeded).then(|| slot(stage.it)),
        );
    }
    for life in lives.values() {
        let Some(Stage { it, at, .. }) = life.iter().find(|stage| is_unknown(stage.it)) else { continue };
        require!(
            chronicle.faults_on(&it.spec.node_name, 0, *at).any(|fault| fault.kind.hides_outcomes()),
            "the outcome of {} is called unknown, and no fault has hidden it",
            name(it)
        );
    }
    for runs in chronicle.runs_by_slot(&lives).values() {
        for (position, &later @ (next, next_life)) in runs.iter().enumerate() {
            let task = task_of(next_life[0].it, next);
            if !task.is_finite(next_life[0].it.spec.job_type) {
                continue;
            }
            for &earlier @ (run, _) in runs[..position].iter().filter(|(run, _)| run.task == next.task) {
                if let Some(hook) = task.hook() {
                    require!(may_repeat_hook(chronicle, hook, earlier, next), "the hook {next:?} repeats {run:?}");
                    continue;
                }
                require!(!is_stale_copy(earlier, later), "the lost copy {next:?} began after the success of {run:?}");
                require!(may_repeat(earlier, later), "{next:?} repeats {run:?}");
            }
        }
    }
    Ok(())
}

fn may_repeat((run, life): Placed<'_>, (next, next_life): Placed<'_>) -> bool {
    // An agent that is taken back may launch its copy while the replacement is still being stopped.
    let has_returned = ever(next_life, is_lost) && next_life[0].position < life[0].position;
    let is_in_doubt = ever(life, is_lost) || ever(life, is_unknown) || has_returned;
    match run.end {
        End::Failed | End::Signalled => true,
        End::Succeeded if run.allocation == next.allocation => false,
        _ if is_in_doubt => life[0].it.spec.group.disconnect.replace(),
        // It can be told to stop between its last words and its exit.
        End::Succeeded => ever(life, |it| it.status.reason == reason::STOPPED),
        End::Going | End::Vanished => was_told_to_stop(life),
    }
}

/// Whether the later run began when the servers knew both that its allocation was lost and that its slot had succeeded.
fn is_stale_copy((_, life): Placed<'_>, (next, next_life): Placed<'_>) -> bool {
    let is_known = |stage: &&Stage<'_>| stage.at < next.began;
    life.iter().filter(is_known).any(|stage| stage.it.status.succeeded)
        && next_life.iter().rfind(is_known).is_some_and(|stage| is_lost(stage.it))
}

/// Each allocation has hooks of its own. Those that prepare for a task may run again when that task's node has lost
/// what they did, or its memory of them.
fn may_repeat_hook(chronicle: &Chronicle, hook: Hook, (run, life): Placed<'_>, next: &Run) -> bool {
    let prepares = match hook {
        Hook::Prestart => true,
        Hook::Poststart => !life[0].it.spec.job_type.is_finite(),
        Hook::Poststop => false,
    };
    run.allocation != next.allocation
        || matches!(run.end, End::Failed | End::Signalled)
        || (prepares && chronicle.faults_on(&run.node, run.began, next.began).any(|it| it.kind.hides_outcomes()))
}
