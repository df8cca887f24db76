//! The agent and its disk.

use drover_e2e::{Cluster, Store, has_root, processes, until};
use drover_schemas::{Condition, JobPhase};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::manifests::*;

#[test]
fn finished_allocations_lose_their_folders_by_count_and_by_age_and_do_not_run_again() {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    let folders = |cluster: &Cluster| cluster.sandbox.path("a/allocs").read_dir().unwrap().count();
    cluster.add_agent("a", &["--keep-allocs", "2"]);
    cluster.apply_and_wait(&json!([batch("done", 5, "echo ran | tee -a $JOURNAL"), service("web", 1, STAY)]));
    until("two are left beside the one that runs", || folders(&cluster) == 3);
    until("so are their logs", || cluster.run(&["logs", "done"]).succeeds().lines().count() == 2);
    cluster.add_agent("a", &["--keep-for", "1ms"]);
    until("only the one that runs is left", || folders(&cluster) == 1);
    assert_eq!(cluster.journal.lines().len(), 5);
}

#[test]
fn a_log_keeps_to_its_policy() {
    let cluster = Cluster::start(Store::Embedded, 1);
    cluster.apply_and_wait(
        &batch("j", 1, "seq 100000").with_task(json!({"logs": {"maxFiles": 3, "maxFileSize": "256Ki"}})),
    );
    let kept: Vec<u32> =
        cluster.run(&["logs", "j"]).succeeds().lines().skip(1).map(|line| line.parse().unwrap()).collect();
    assert!(kept[0] > 70_000 && kept == (kept[0]..=100_000).collect::<Vec<_>>());
}

#[test]
fn a_full_disk_launches_nothing_unrecorded_and_stops_nothing() {
    if !has_root() {
        return;
    }
    let mut cluster = Cluster::start(Store::Embedded, 0);
    cluster.add_agent_after("a", "mkdir -p a; mount -t tmpfs -o size=4m none a", &[]);
    let filler = format!("/proc/{}/root{}", cluster.agents["a"].pid(), cluster.sandbox.path("a/filler").display());
    cluster.apply_and_wait(&service("talker", 1, "while :; do seq 100; sleep 0.05; done"));
    cluster.apply(&batch("ending", 1, &format!("{}; echo ending >> $JOURNAL", gate("go"))));
    cluster.api.await_phase("ending", JobPhase::Running);
    let talker = cluster.api.pids("talker");

    // It is placed before the node can say that its disk is full.
    cluster.agent("a").signal(Signal::SIGSTOP);
    cluster.apply(&batch("new", 1, "echo new >> $JOURNAL"));
    cluster.api.await_allocation("new", "is placed", |_| true);
    assert!(std::fs::write(&filler, vec![0; 5 << 20]).is_err());
    cluster.agent("a").signal(Signal::SIGCONT);
    let held = cluster.api.await_allocation("new", "waits", |it| it.status.reason == "RecordingState");
    assert!(held.status.message.contains("No space left") && held.status.deadline.is_some(), "{held:?}");
    until("the node says so", || cluster.api.node("a").status.conditions.holds(Condition::DISK_PRESSURE));
    cluster.apply(&batch("later", 1, "true"));
    cluster.api.await_job("later", "is turned away", |job| job.status.groups[0].message.contains("a nearly full disk"));
    assert!(cluster.journal.lines().is_empty());
    cluster.open_gate("go");
    cluster.api.await_phase("ending", JobPhase::Complete);

    std::fs::remove_file(filler).unwrap();
    ["new", "later"].into_iter().for_each(|job| _ = cluster.api.await_phase(job, JobPhase::Complete));
    assert_eq!(cluster.journal.sorted(), ["ending", "new"]);
    assert!(processes::is_alive(talker[0]) && cluster.api.pids("talker") == talker);
}

#[test]
fn a_stop_that_a_full_disk_could_not_record_marks_the_record_that_says_otherwise() {
    if !has_root() {
        return;
    }
    let mut cluster = Cluster::start(Store::Embedded, 0);
    cluster.add_agent_after("a", "mkdir -p a; mount -t tmpfs -o size=4m none a", &[]);
    let disk = format!("/proc/{}/root{}", cluster.agents["a"].pid(), cluster.sandbox.path("a").display());
    cluster.apply_and_wait(&service("web", 1, STAY));
    let uid = cluster.api.await_allocation("web", "is healthy", |it| it.status.healthy == Some(true)).metadata.uid;
    let record = std::path::PathBuf::from(format!("{disk}/state/{}.json", uid.unwrap()));
    assert!(record.exists() && std::fs::write(format!("{disk}/filler"), vec![0; 5 << 20]).is_err());
    cluster.apply(&service("web", 0, STAY));
    cluster.api.await_allocation("web", "has stopped", |it| it.status.phase.is_final());
    let is_marked = record.metadata().unwrap().permissions().readonly();
    assert!(is_marked || std::fs::read_to_string(record).unwrap().contains("it was told to stop"));
}
