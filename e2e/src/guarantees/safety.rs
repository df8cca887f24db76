//! What must never happen, whatever the faults.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use drover_schemas::{Allocation, AllocationPhase, Desired, JobType, reason};

use super::chronicle::{Stage, name, slot};
use super::{Chronicle, End, FaultKind, Object, Run, require};

/// Between a fault's being noted and its effect's being seen.
const SLACK: u64 = 500;

fn ever(life: &[Stage<'_>], test: impl Fn(&Allocation) -> bool) -> bool {
    life.iter().any(|stage| test(stage.it))
}

fn is_lost(allocation: &Allocation) -> bool {
    allocation.status.phase == AllocationPhase::Lost
}

fn is_unknown(allocation: &Allocation) -> bool {
    allocation.status.tasks.iter().flat_map(|task| &task.events).any(|event| event.kind == reason::OUTCOME_UNKNOWN)
}

fn was_told_to_stop(life: &[Stage<'_>]) -> bool {
    life.iter().any(|stage| {
        !stage.exists || stage.it.spec.desired == Desired::Stop || stage.it.metadata.deletion_timestamp.is_some()
    })
}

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
        let explains =
            |fault: &super::Fault| fault.kind.hides_outcomes() && fault.is_on(&it.spec.node_name) && fault.from <= *at;
        require!(
            chronicle.faults.iter().any(explains),
            "the outcome of {} is called unknown, and no fault has hidden it",
            name(it)
        );
    }
    for runs in chronicle.runs_by_slot(&lives).values() {
        for (later, (next, next_life)) in runs.iter().enumerate() {
            for (run, life) in &runs[..later] {
                let spec = &life[0].it.spec;
                // An agent that is frozen or cut off cannot know that its allocation has been replaced.
                let is_straggler = ever(next_life, is_lost) && next_life[0].position < life[0].position;
                let is_in_doubt = ever(life, is_lost) || ever(life, is_unknown) || is_straggler;
                let is_allowed = match run.end {
                    _ if !spec.job_type.is_finite() => true,
                    End::Failed | End::Signalled => true,
                    End::Succeeded if run.allocation == next.allocation => false,
                    // It can be told to stop between its last words and its exit.
                    _ if is_in_doubt => spec.group.disconnect.replace(),
                    End::Succeeded => ever(life, |it| it.status.reason == reason::STOPPED),
                    End::Going | End::Vanished => was_told_to_stop(life),
                };
                require!(is_allowed, "{next:?} repeats {run:?}");
            }
        }
    }
    Ok(())
}

pub fn one_holder(chronicle: &Chronicle) -> Result<(), String> {
    let mut meant: BTreeMap<_, BTreeMap<&str, &Allocation>> = BTreeMap::new();
    for stage in chronicle.stages() {
        let holders = meant.entry(slot(stage.it)).or_default();
        holders.remove(name(stage.it));
        holders.extend(stage.should_run().then_some((name(stage.it), stage.it)));
        let count = |test: fn(&Allocation) -> bool| holders.values().filter(|it| test(it)).count();
        let is_sound = count(|it| !it.spec.canary && !it.spec.surge) <= 1
            && count(|it| !it.spec.canary) <= 2
            && count(|it| it.spec.canary) <= 1
            && (stage.it.spec.job_type == JobType::Service || holders.len() <= 1);
        require!(is_sound, "one slot has {:?}", holders.keys());
    }
    let lives = chronicle.lives();
    for runs in chronicle.runs_by_slot(&lives).values() {
        for (later, (next, next_life)) in runs.iter().enumerate() {
            for (run, life) in runs[..later].iter().filter(|(run, _)| run.until > next.began) {
                let is_declared = |life| ever(life, |it| it.spec.canary || it.spec.surge || is_lost(it));
                let is_allowed = run.allocation != next.allocation && (is_declared(life) || is_declared(next_life));
                require!(is_allowed, "{next:?} began while {run:?} ran");
            }
        }
    }
    Ok(())
}

pub fn tasks_outlive_drover(chronicle: &Chronicle) -> Result<(), String> {
    let lives = chronicle.lives();
    for run in chronicle.runs.iter().filter(|run| matches!(run.end, End::Signalled | End::Vanished)) {
        let life = lives.get(&*run.allocation).ok_or_else(|| format!("{run:?} is of no allocation"))?;
        let overlaps = |fault: &&super::Fault| {
            fault.is_on(&run.node) && fault.from <= run.until + SLACK && run.began <= fault.until + SLACK
        };
        // A clock that jumps past the deadline of a start ends that start.
        let is_late = || {
            ever(life, |it| {
                it.status.reason == "StartDeadline"
                    || it.status.tasks.iter().flat_map(|task| &task.events).any(|event| event.kind == "StartDeadline")
            })
        };
        let is_struck = chronicle
            .faults
            .iter()
            .filter(overlaps)
            .any(|fault| fault.kind.ends_tasks() || (fault.kind == FaultKind::ClockJump && is_late()));
        require!(is_struck || was_told_to_stop(life), "nothing asked for the end of {run:?}");
    }
    for life in lives.values() {
        if let Some(Stage { it, at, .. }) = life.iter().find(|stage| is_lost(stage.it)) {
            let explains = |fault: &super::Fault| fault.can_silence(&it.spec.node_name) && fault.from <= *at;
            require!(chronicle.faults.iter().any(explains), "{} is lost, and no fault has silenced its node", name(it));
        }
        let stopped = life.iter().find(|stage| stage.it.spec.desired == Desired::Stop);
        require!(
            stopped.is_none_or(|stage| has_cause_to_stop(chronicle, stage)),
            "{} is stopped without a cause",
            name(life[0].it)
        );
    }
    Ok(())
}

/// Its job has been changed or deleted, its node drained, or its slot has had an allocation lost or a late success.
fn has_cause_to_stop(chronicle: &Chronicle, stopped: &Stage<'_>) -> bool {
    let own = slot(stopped.it);
    chronicle.changes[..=stopped.position].iter().any(|change| match &change.object {
        Object::Job(job) => {
            job.metadata.uid.as_deref() == Some(own.0)
                && (!change.exists || job.metadata.generation > Some(1) || job.metadata.deletion_timestamp.is_some())
        }
        // A handover that began with one node's drain can be undone on another.
        Object::Node(node) => {
            node.spec.drain.is_some()
                && (stopped.it.spec.surge || node.metadata.name.as_ref() == Some(&stopped.it.spec.node_name))
        }
        Object::Allocation(other) => {
            slot(other) == own && (is_lost(other) || (other.status.succeeded && name(other) != name(stopped.it)))
        }
    })
}

pub fn no_overcommit(chronicle: &Chronicle) -> Result<(), String> {
    let mut capacities = BTreeMap::new();
    let mut tenants: BTreeMap<&str, BTreeMap<&str, &Allocation>> = BTreeMap::new();
    for change in &chronicle.changes {
        match &change.object {
            Object::Node(node) => {
                capacities.insert(node.metadata.name.as_deref().unwrap_or_default(), node.status.capacity);
            }
            Object::Allocation(it) => {
                let all = tenants.entry(&it.spec.node_name).or_default();
                let was_there = all.remove(name(it)).is_some();
                all.extend((change.exists && !it.status.phase.is_final()).then_some((name(it), &**it)));
                let capacity = capacities.get(&*it.spec.node_name);
                require!(
                    was_there || capacity.is_none_or(|capacity| fit(all.values().copied(), capacity)),
                    "{} is too much for its node, which has {:?}",
                    name(it),
                    all.keys()
                );
            }
            Object::Job(_) => {}
        }
    }
    let lives = chronicle.lives();
    let counted: Vec<(&Run, &Allocation)> = chronicle
        .runs
        .iter()
        .filter_map(|run| Some((run, lives.get(&*run.allocation).filter(|life| !ever(life, is_lost))?[0].it)))
        .collect();
    for (run, _) in &counted {
        let beside = counted.iter().filter(|(other, _)| {
            other.node == run.node
                && other.began <= run.began
                && (other.until > run.began || std::ptr::eq(*other, *run))
        });
        require!(
            capacities.get(&*run.node).is_none_or(|capacity| fit(beside.map(|(_, it)| *it), capacity)),
            "{run:?} began on a node that was full"
        );
    }
    Ok(())
}

pub(super) fn fit<'a>(allocations: impl Iterator<Item = &'a Allocation>, capacity: &drover_schemas::Capacity) -> bool {
    let (mut cpu, mut memory, mut ports, mut are_distinct) = (0, 0, HashSet::new(), true);
    for Allocation { spec, .. } in allocations {
        let needs = spec.group.resources();
        (cpu, memory) = (cpu + needs.cpu.0, memory + needs.memory.0);
        are_distinct &= spec.ports.values().all(|port| ports.insert(*port));
    }
    are_distinct && cpu <= capacity.cpu.0 && memory <= capacity.memory.0
}

pub fn nothing_lost(chronicle: &Chronicle) -> Result<(), String> {
    chronicle.writes.as_ref().map_or(Ok(()), crate::history::History::check)
}
