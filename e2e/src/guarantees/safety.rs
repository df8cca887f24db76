//! What must never happen, whatever the faults.

use std::collections::{BTreeMap, HashSet};

use drover_schemas::{Allocation, AllocationPhase, Desired, JobType, TaskState};

use super::chronicle::{Stage, ever, is_lost, name, slot, task_of, was_told_to_stop};
use super::{Chronicle, End, Object, Run, require};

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
                let is_allowed = match run.allocation == next.allocation {
                    true => run.task != next.task,
                    false => is_declared(life) || is_declared(next_life),
                };
                require!(is_allowed, "{next:?} began while {run:?} ran");
            }
        }
    }
    Ok(())
}

pub fn tasks_outlive_drover(chronicle: &Chronicle) -> Result<(), String> {
    let lives = chronicle.lives();
    let mut restarts: BTreeMap<(&str, &str), u32> = BTreeMap::new();
    for run in chronicle.runs.iter().filter(|run| matches!(run.end, End::Signalled | End::Vanished)) {
        let life = lives.get(&*run.allocation).ok_or_else(|| format!("{run:?} is of no allocation"))?;
        // A start ends at its deadline, also if a fault has held it up or made its clock jump there.
        let is_late = || {
            // An agent with a full disk cannot record that, and forgets it in a crash.
            let is_main = |it: &&Run| it.allocation == run.allocation && task_of(life[0].it, it).lifecycle.is_none();
            let is_overdue = run.until >= life[0].at + life[0].it.spec.group.start_deadline().as_millis()
                && chronicle.runs.iter().filter(is_main).all(|it| it.began > run.until);
            is_overdue
                || ever(life, |it| {
                    it.status.reason == "StartDeadline"
                        || it
                            .status
                            .tasks
                            .iter()
                            .flat_map(|task| &task.events)
                            .any(|event| event.kind == "StartDeadline")
                })
        };
        let is_struck = chronicle.faults_on(&run.node, run.began, run.until).any(|fault| fault.kind.ends_tasks())
            || (chronicle.faults_on(&run.node, life[0].at, run.until).next().is_some() && is_late());
        if is_struck || was_told_to_stop(life) || ever(life, |it| has_ended_with_group(it, run)) {
            continue;
        }
        // Each change of its templates that the controllers have let through explains one end.
        let count = restarts.entry((&run.allocation, &run.task)).or_default();
        *count += 1;
        require!(ever(life, |it| it.spec.refreshes >= *count), "nothing asked for the end of {run:?}");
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

/// Another task has failed the allocation, or the run is of a sidecar that has nothing left to serve.
fn has_ended_with_group(allocation: &Allocation, run: &Run) -> bool {
    let status = &allocation.status;
    let is_over = status.succeeded || status.phase == AllocationPhase::Failed;
    status.tasks.iter().any(|task| task.name != run.task && task.state == TaskState::Failed)
        || (is_over && task_of(allocation, run).is_sidecar())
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
        _ => false,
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
            _ => {}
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
        let beside: BTreeMap<&str, &Allocation> = beside.map(|(_, it)| (name(it), *it)).collect();
        require!(
            capacities.get(&*run.node).is_none_or(|capacity| fit(beside.into_values(), capacity)),
            "{run:?} began on a node that was full"
        );
    }
    // Not even a lost node's writer has a successor.
    for pair in chronicle.writers().windows(2) {
        require!(pair[0].until <= pair[1].began, "the volume has two writers: {pair:?}");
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
