//! Periodic and parameterized jobs.

use drover_e2e::{Cluster, Ran, Store, until};
use http::Method;
use serde_json::json;

use crate::manifests::*;

#[test]
fn a_periodic_job_runs_each_instant_once_and_never_two_at_a_time_through_restarts() {
    let mut cluster = Cluster::start(Store::Etcd, 1);
    let script = "mkdir $SANDBOX/only-one || echo overlap >> $JOURNAL; echo $DROVER_JOB >> $JOURNAL; sleep 1.2; rmdir $SANDBOX/only-one";
    let periodic = json!({"cron": "* * * * * *", "prohibitOverlap": true, "historyLimit": 1});
    cluster.apply_and_wait(&batch("tick", 1, script).with(json!({"spec": {"periodic": periodic}})));
    for runs in 1..=3 {
        cluster.journal.await_lines(runs);
        cluster.restart_server();
    }
    let lines = cluster.journal.await_lines(5);
    assert!(lines.is_sorted_by(|a, b| a < b) && lines.iter().all(|line| line.starts_with("tick-")), "{lines:?}");
    cluster.run(&["stop", "tick", "--wait"]).succeeds();
    until("one run is left", || cluster.api.items("jobs").len() == 2);
    cluster.run(&["delete", "job", "tick"]).succeeds();
    assert!(cluster.api.items("jobs").is_empty() && cluster.sandbox.task_processes().is_empty());
}

#[test]
fn a_dispatch_brings_its_metadata_and_payload_as_they_are_and_a_repeated_key_runs_nothing() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let script =
        r#"printf '%s|%s|%s\n' "$DROVER_META_who" "$DROVER_META_how" "$(od -An -tx1 local/in.bin)" >> $JOURNAL"#;
    let parameterized = json!({"payload": "required", "metaRequired": ["who"], "metaOptional": ["how"]});
    let job = batch("work", 1, script)
        .with(json!({"spec": {"parameterized": parameterized}}))
        .with_task(json!({"dispatchPayload": {"file": "in.bin"}}));
    cluster.apply_and_wait(&json!([job, batch("plain", 0, "true")]));
    let dispatch = |flags: &[&str], payload: &[u8]| {
        Ran::of(cluster.command(&["dispatch", "work", "--payload", "-", "--wait"]).args(flags), payload)
    };

    let keyed = ["--meta", "who=$(reboot) ${DROVER_JOB}=\"é", "--idempotency-key", "k"];
    let answers: Vec<String> = std::thread::scope(|scope| {
        [(); 3].map(|()| scope.spawn(|| dispatch(&keyed, b"\0\xff\n").succeeds())).map(|it| it.join().unwrap()).into()
    });
    assert_eq!(answers.iter().filter(|answer| answer.ends_with(" dispatched\n")).count(), 1, "{answers:?}");
    dispatch(&["--meta", "who=b", "--meta", "how=fast"], b"").succeeds();
    assert_eq!(cluster.journal.lines(), ["$(reboot) ${DROVER_JOB}=\"é|| 00 ff 0a", "b|fast|"]);

    dispatch(&keyed, b"other").fails_with("has this idempotency key, with other metadata or another payload");
    dispatch(&[], b"").fails_with("meta.who: the job requires it");
    dispatch(&["--meta", "who=a", "--meta", "hwo=x"], b"").fails_with("did you mean \"how\"?");
    dispatch(&["--meta", "who=a"], &[0; 70_000]).fails_with("the limit is 65536 bytes");
    cluster.run(&["dispatch", "work", "--meta", "who=a"]).fails_with("payload: the job requires one");
    cluster.run(&["dispatch", "plain"]).fails_with("only a job that has it can be dispatched");
    assert_eq!(cluster.api.refusal(Method::POST, "jobs/work/dispatch", &json!({"mtea": {}})).0, 400);
    assert_eq!(cluster.api.items("jobs").len(), 4);
}

#[test]
fn jobs_that_are_applied_together_run_in_the_order_of_after_each_time() {
    let cluster = Cluster::start(Store::Embedded, 1);
    for run in ["1", "2"] {
        let second =
            batch("second", 1, &format!("echo second {run} >> $JOURNAL")).with(json!({"spec": {"after": ["first"]}}));
        cluster
            .apply_and_wait(&json!([second, batch("first", 1, &format!("sleep 0.3; echo first {run} >> $JOURNAL"))]));
    }
    assert_eq!(cluster.journal.lines(), ["first 1", "second 1", "first 2", "second 2"]);
    let circular = batch("first", 1, "true").with(json!({"spec": {"after": ["third"]}}));
    let third = batch("third", 1, "true").with(json!({"spec": {"after": ["first"]}}));
    cluster.try_apply(&json!([circular, third]), &["--wait"]).fails_with("these jobs wait for each other");
}
