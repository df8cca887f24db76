//! Each checker is shown a sound history, and that history broken in the ways that it is there to find.

use std::sync::Arc;

use drover_schemas::{Allocation, AllocationPhase, Cpu, Desired, Duration, JobType, Memory};

use super::*;
use crate::history::{Attempt, History, Outcome};

/// A simulated cluster to which nothing has happened but its load, with the logs that real tasks would have left.
fn sound() -> Chronicle {
    let mut chronicle = crate::simulation::run_calmly(1);
    for run in &mut chronicle.runs {
        run.printed = 9;
        let spans = vec![Span { run: run.id.clone(), first: 1, last: 9 }];
        match chronicle.logs.iter_mut().find(|log| (&log.allocation, &log.task) == (&run.allocation, &run.task)) {
            Some(log) => log.spans.extend(spans),
            None => chronicle.logs.push(Log {
                allocation: run.allocation.clone(),
                task: run.task.clone(),
                read_at: chronicle.ended_at,
                spans,
            }),
        }
    }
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

/// The first such run of a job's main task.
fn run(chronicle: &mut Chronicle, job: &str, end: End) -> usize {
    run_of(chronicle, job, "main", end)
}

fn run_of(chronicle: &Chronicle, job: &str, task: &str, end: End) -> usize {
    chronicle.runs.iter().position(|run| run.allocation.starts_with(job) && run.task == task && run.end == end).unwrap()
}

/// Adds so many more runs like one, each of which begins and ends just as that one ends.
fn repeat(chronicle: &mut Chronicle, position: usize, times: usize) {
    let again = Run { began: chronicle.runs[position].until, ..chronicle.runs[position].clone() };
    chronicle.runs.extend(vec![again; times]);
}

fn strike(chronicle: &mut Chronicle, kind: FaultKind, run: usize, at: u64) {
    chronicle.faults.push(Fault { kind, members: vec![chronicle.runs[run].node.clone()], from: at, until: at });
}

/// Moves the placing of `zulu` behind that of every dispatch.
fn pass_over(chronicle: &mut Chronicle) {
    let is_after_its_wait = |change: &Change| match &change.object {
        Object::Allocation(it) => it.job_name() == "zulu",
        Object::Job(it) => {
            it.metadata.name.as_deref() == Some("zulu") && it.status.groups.iter().any(|group| group.unplaced == 0)
        }
        _ => false,
    };
    let moved: Vec<Change> = chronicle.changes.extract_if(.., |change| is_after_its_wait(change)).collect();
    chronicle.changes.extend(moved);
}

/// Gives a batch slot an earlier allocation that is lost, and whose task begins at the end.
fn straggle(chronicle: &mut Chronicle) {
    let done = run(chronicle, "mail", End::Succeeded);
    let original = chronicle.runs[done].allocation.clone();
    let is_first =
        |change: &Change| matches!(&change.object, Object::Allocation(it) if chronicle::name(it) == original);
    let position = chronicle.changes.iter().position(is_first).unwrap();
    let mut change = chronicle.changes[position].clone();
    if let Object::Allocation(it) = &mut change.object {
        let lost = Arc::make_mut(it);
        (lost.metadata.name, lost.status.phase) = (Some("lost".into()), AllocationPhase::Lost);
    }
    chronicle.changes.insert(position, change);
    chronicle.runs.push(Run { allocation: "lost".into(), began: chronicle.ended_at, ..chronicle.runs[done].clone() });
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
    let breaches: [(Checker, &str, Breach); 34] = [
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
        (no_silent_wait, "passed over", pass_over),
        (no_silent_wait, "passed over", |it| {
            pass_over(it);
            allocation(it, |it| it.job_name() == "zulu").1.spec.group.tasks[0].resources.memory = Memory(2400 << 20);
        }),
        (no_rerun, "the lost copy", straggle),
        (no_rerun, "the hook", |it| repeat(it, run_of(it, "app", "init", End::Succeeded), 1)),
        (no_rerun, "the hook", |it| {
            let done = run_of(it, "app", "announce", End::Succeeded);
            it.runs[done].task = "cleanup".into();
            strike(it, FaultKind::PowerLoss, done, it.runs[done].until);
            repeat(it, done, 1);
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
        (no_overcommit, "too much", |it| double(it, is_steady, |it| it.spec.group.tasks[0].resources.cpu = Cpu(1100))),
        (no_overcommit, "too much", |it| {
            double(it, |it| !it.spec.ports.is_empty(), |it| it.spec.group.tasks[0].resources.cpu = Cpu(0))
        }),
        (no_overcommit, "was full", |it| {
            allocation(it, |it| it.job_name() == "steady").1.spec.group.tasks[0].resources.cpu = Cpu(1200);
            let is_node = |change: &Change| matches!(change.object, Object::Node(_));
            // The placements are then judged by no capacity, and only the runs are.
            it.changes.sort_by_key(is_node);
        }),
        (no_overcommit, "two writers", |it| {
            let going = run(it, "ledger", End::Going);
            it.runs.push(it.runs[going].clone());
        }),
        (nothing_lost, "and fewer for", |it| {
            let going = run(it, "ledger", End::Going);
            repeat(it, going, 1);
        }),
        (nothing_lost, "has the lines [(1, 8)]", |it| it.logs[0].spans[0].last = 8),
        (nothing_lost, "has the lines [(1, 9), (7, 9)]", |it| {
            let spans = &mut it.logs[0].spans;
            spans.push(Span { first: 7, ..spans[0].clone() });
        }),
        (nothing_lost, "has the lines []", |it| {
            it.logs[0].spans.clear();
            strike(it, FaultKind::KillAgent, 0, it.runs[0].began);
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
        (convergence, "that have a cause", |it| repeat(it, run_of(it, "peers", "main", End::Signalled), 70)),
        (convergence, "has not read", |it| {
            let going = run(it, "peers", End::Going);
            it.runs[going].read = "v0".into();
        }),
        (convergence, "healthy instances of", |it| {
            let last = it.changes.iter().rposition(|change| matches!(change.object, Object::Service(_)));
            it.changes[last.unwrap()].exists = false;
        }),
        (convergence, "has not run since the boot", |it| {
            let going = run(it, "app", End::Going);
            strike(it, FaultKind::Reboot, going, it.ended_at);
        }),
        (convergence, "at rest for only", |it| {
            let going = run(it, "steady", End::Going);
            it.runs[going].began = it.ended_at;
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
