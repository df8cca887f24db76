//! Each checker is shown a sound history, and that history broken in the ways that it is there to find.

use std::sync::Arc;

use drover_schemas::{Allocation, AllocationPhase, Cpu, Desired, Duration, JobType};

use super::*;
use crate::history::{Attempt, History, Outcome};

/// A simulated cluster to which nothing has happened but its load.
fn sound() -> Chronicle {
    let chronicle = crate::simulation::run_calmly(1);
    assert_eq!(violations(&chronicle), [""; 0]);
    chronicle
}

/// The first state that passes `test`, with its position.
fn allocation(chronicle: &mut Chronicle, test: fn(&Allocation) -> bool) -> (usize, &mut Allocation) {
    let found = chronicle.changes.iter_mut().enumerate().find_map(|(position, change)| match &mut change.object {
        Object::Allocation(it) if test(it) => Some((position, Arc::make_mut(it))),
        _ => None,
    });
    found.unwrap()
}

fn is_steady(it: &Allocation) -> bool {
    it.job_name() == "steady" && it.status.phase == AllocationPhase::Running
}

fn run(chronicle: &mut Chronicle, job: &str, end: End) -> usize {
    chronicle.runs.iter().position(|run| run.allocation.starts_with(job) && run.end == end).unwrap()
}

/// Places another like the first that passes `test`, just after it.
fn double(chronicle: &mut Chronicle, test: fn(&Allocation) -> bool, edit: fn(&mut Allocation)) {
    let (position, original) = allocation(chronicle, test);
    let mut copy = original.clone();
    copy.metadata.name = Some("double".into());
    edit(&mut copy);
    let change = Change { object: Object::Allocation(copy.into()), ..chronicle.changes[position].clone() };
    chronicle.changes.insert(position + 1, change);
}

#[test]
fn each_checker_finds_each_breach_of_its_guarantee() {
    type Breach = fn(&mut Chronicle);
    let breaches: [(Checker, &str, Breach); 19] = [
        (no_silent_wait, "without a reason", |it| allocation(it, |_| true).1.status.deadline = None),
        (no_silent_wait, "past its deadline", |it| {
            double(it, |_| true, |_| ());
            it.ended_at += Duration::minutes(1).as_millis();
        }),
        (no_silent_wait, "does not say why", |it| {
            let last = it
                .changes
                .iter_mut()
                .rev()
                .find_map(|it| if let Object::Job(job) = &mut it.object { Some(job) } else { None });
            let group = &mut Arc::make_mut(last.unwrap()).status.groups[0];
            (group.unplaced, group.reason) = (1, String::new());
        }),
        (no_rerun, "repeats", |it| {
            let done = run(it, "once", End::Succeeded);
            it.runs.push(Run { began: it.ended_at, ..it.runs[done].clone() });
        }),
        (no_rerun, "has completed", |it| double(it, |it| it.status.succeeded && it.status.phase.is_final(), |_| ())),
        (no_rerun, "no fault has hidden it", |it| {
            allocation(it, is_steady).1.status.tasks[0].events[0].kind = "OutcomeUnknown".into()
        }),
        (one_holder, "one slot has", |it| double(it, is_steady, |_| ())),
        (one_holder, "began while", |it| {
            let going = run(it, "steady", End::Going);
            it.runs.push(it.runs[going].clone());
        }),
        (tasks_outlive_drover, "nothing asked for the end", |it| {
            let going = run(it, "steady", End::Going);
            it.runs[going].end = End::Vanished;
            it.faults.push(Fault {
                kind: FaultKind::KillAgent,
                members: vec![it.runs[going].node.clone()],
                from: 0,
                until: it.ended_at,
            });
        }),
        (tasks_outlive_drover, "no fault has silenced", |it| {
            allocation(it, is_steady).1.status.phase = AllocationPhase::Lost;
            it.faults.push(Fault {
                kind: FaultKind::KillServer,
                members: vec!["server-1".into()],
                from: 0,
                until: it.ended_at,
            });
        }),
        (tasks_outlive_drover, "without a cause", |it| allocation(it, is_steady).1.spec.desired = Desired::Stop),
        (the_agent_starts, "panicked", |it| it.failed_starts.push("node-1 has panicked".into())),
        (no_overcommit, "too much", |it| double(it, is_steady, |it| it.spec.group.tasks[0].resources.cpu = Cpu(900))),
        (no_overcommit, "too much", |it| {
            double(it, |it| !it.spec.ports.is_empty(), |it| it.spec.group.tasks[0].resources.cpu = Cpu(0))
        }),
        (no_overcommit, "was full", |it| {
            let going = run(it, "steady", End::Going);
            it.runs.extend(vec![it.runs[going].clone(); 5]);
        }),
        (nothing_lost, "is lost", |it| {
            let attempt =
                Attempt { key: "k".into(), base: None, value: Some("v".into()), outcome: Outcome::Acknowledged(1) };
            it.writes = Some(History { attempts: vec![attempt], watches: vec![Vec::new()], end: [].into() });
        }),
        (convergence, "differ in", |it| {
            let done = run(it, "once", End::Succeeded);
            it.runs[done].end = End::Going;
        }),
        (convergence, "slots have succeeded", |it| {
            let is_batch = |change: &Change| matches!(&change.object, Object::Allocation(it) if it.spec.job_type == JobType::Batch);
            assert!(it.changes.iter().any(is_batch));
            it.runs.retain(|run| run.end != End::Succeeded);
        }),
        (convergence, "at rest for only", |it| it.changes.last_mut().unwrap().at = it.ended_at),
    ];
    let sound = sound();
    for (check, verdict, breach) in breaches {
        let mut broken = sound.clone();
        breach(&mut broken);
        assert!(check(&broken).is_err_and(|found| found.contains(verdict)), "{verdict}: {:?}", check(&broken));
    }
}
