//! How tasks end and start again: by any cause, after a boot or a freeze, in a loop, and on a node that has run out.

use std::fs::File;
use std::time::{Duration, Instant};

use drover_e2e::{Cluster, Store, binary, eventually, has_root, until};
use drover_schemas::{AllocationPhase, Condition, JobPhase};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::manifests::*;

fn hook(name: &str, hook: &str, script: &str) -> Value {
    task(name, script).with(json!({"lifecycle": {"hook": hook}}))
}

fn cut_power(cluster: &Cluster) {
    cluster.local.with(|it| it.kill("a")).unwrap();
}

#[test]
fn a_restart_and_a_siblings_failure_keep_the_shutdown_delay_and_the_sidecar() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let script = |parting: &str| {
        format!(
            "trap '{parting}; echo $DROVER_TASK gone >> $JOURNAL; exit' TERM; echo up >> $JOURNAL; sleep 600 & wait"
        )
    };
    let tasks = [
        task("main", &script("echo main signalled >> $JOURNAL; sleep 0.3")).with(json!({"shutdownDelay": "1s"})),
        task("proxy", &script(":")).with(json!({"lifecycle": {"hook": "prestart", "sidecar": true}})),
        task("sibling", &gate("fail")),
    ];
    cluster.apply(&job("j", "service", 1, &tasks).with_group(once()));
    let name =
        cluster.api.await_allocation("j", "runs", |it| it.status.phase == AllocationPhase::Running).metadata.name;
    let restart = || drop(cluster.run(&["restart", &format!("alloc/{}", name.as_ref().unwrap())]).succeeds());
    let causes: [&dyn Fn(); 2] = [&restart, &|| cluster.open_gate("fail")];
    for (round, cause) in causes.into_iter().enumerate() {
        let (before, began) = (cluster.journal.await_lines(5 * round + 2).len(), Instant::now());
        cause();
        cluster.journal.await_lines(before + 1);
        assert!(began.elapsed() >= Duration::from_millis(990), "the signal comes before the shutdownDelay is over");
        assert_eq!(
            cluster.journal.await_lines(before + 3)[before..][..3],
            ["main signalled", "main gone", "proxy gone"]
        );
    }
}

#[test]
fn a_task_keeps_its_account_and_its_secrets_while_its_namespace_is_deleted() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let script =
        format!("trap 'echo signalled >> $JOURNAL; {}; exit' TERM; echo up >> $JOURNAL; sleep 600 & wait", gate("go"));
    let job = service("j", 1, &script).with_task(json!({"identity": {"serviceAccount": "app"}, "killTimeout": "5m"}));
    cluster.apply(&namespace("team"));
    cluster.apply(&json!(
        [account("app"), secret("db", "text"), job].map(|it| it.with(json!({"metadata": {"namespace": "team"}})))
    ));
    cluster.journal.await_lines(1);
    cluster.run(&["delete", "namespace", "team", "--no-wait"]).succeeds();
    cluster.journal.await_lines(2);
    for used in ["serviceaccounts/app", "secrets/db"] {
        assert!(cluster.api.exists(&format!("/api/v1/namespaces/team/{used}")), "{used} is gone");
    }
    cluster.open_gate("go");
    until("the namespace is gone", || !cluster.api.exists("/api/v1/namespaces/team"));
}

#[test]
fn a_services_hooks_run_again_after_a_boot() {
    let mut cluster = Cluster::start(Store::Embedded, 1);
    let tasks = [
        task("main", &format!("echo main >> $JOURNAL; touch ../alloc/up; {STAY}")),
        hook("pre", "prestart", "rm -f ../alloc/up; echo pre >> $JOURNAL"),
        hook("post", "poststart", "until [ -e ../alloc/up ]; do sleep 0.02; done; echo post >> $JOURNAL"),
    ];
    cluster.apply_and_wait(&job("j", "service", 1, &tasks).with_group(json!({"update": {"minHealthyTime": "200ms"}})));
    cluster.journal.await_lines(3);
    // A new agent in the same boot repeats nothing.
    cluster.restart_agent("a");
    cluster.apply_and_wait(&batch("marker", 1, "echo boot >> $JOURNAL"));
    cut_power(&cluster);
    cluster.restart_agent("a");
    assert_eq!(cluster.journal.await_lines(5)[..5], ["pre", "main", "post", "boot", "pre"]);
    assert_eq!(cluster.journal.await_lines(7)[5..], ["main", "post"]);
    assert_eq!(cluster.api.allocations("j").len(), 1);
}

#[test]
fn an_agent_that_may_have_been_lost_launches_no_batch_task_and_says_why() {
    let mut cluster = Cluster::start_with(Store::Embedded, 1, &["--node-timeout", "3s"]);
    let (work, first) =
        ("echo $DROVER_JOB $DROVER_NODE >> $JOURNAL", format!("[ $DROVER_NODE = b ] || {{ {}; ", gate("go")));
    let jobs = [
        job("later", "batch", 1, &[task("main", work), hook("first", "prestart", &format!("{first} }}"))]),
        batch("retry", 1, &format!("[ -e tried ] || {first} touch tried; exit 1; }}; {work}")),
    ];
    for job in jobs {
        cluster.apply(&job.with_group(json!({"disconnect": {"lostAfter": "0s"}, "restart": {"delay": "10ms"}})));
    }
    for job in ["later", "retry"] {
        cluster.api.await_allocation(job, "has begun", |it| it.status.tasks.iter().any(|task| task.pid.is_some()));
    }
    cluster.agent("a").signal(Signal::SIGSTOP);
    cluster.local.with(|it| it.cut("a", &[], false)).unwrap();
    cluster.add_agent("b", &[]);
    ["later", "retry"].iter().for_each(|job| drop(cluster.api.await_phase(job, JobPhase::Complete)));

    cluster.open_gate("go");
    cluster.agent("a").signal(Signal::SIGCONT);
    until("both say what they wait for", || {
        assert_eq!(cluster.journal.sorted(), ["later b", "retry b"]);
        cluster.run(&["agent-state", "a"]).succeeds().matches("waiting for a server to confirm").count() == 2
    });
    cluster.local.with(|it| it.heal(&[], &|_| Ok(()))).unwrap();
    for job in ["later", "retry"] {
        cluster
            .api
            .await_allocation(job, "has ended on a", |it| it.status.late_phase.is_some_and(AllocationPhase::is_final));
    }
    assert_eq!(cluster.journal.sorted(), ["later b", "retry b"]);
}

#[test]
fn a_damaged_record_and_a_power_cut_run_nothing_twice() {
    let mut cluster = Cluster::start_with(Store::Embedded, 1, &["--node-timeout", "1m"]);
    let last = format!("echo $DROVER_JOB >> $JOURNAL; [ -e $SANDBOX/booted ] || {STAY}");
    let jobs = [
        ("main", [task("last", &last), hook("first", "prestart", &gate("go"))]),
        ("poststop", [hook("last", "poststop", &last), task("first", &gate("go"))]),
    ];
    let uids = jobs.map(|(name, tasks)| {
        cluster.apply(&job(name, "batch", 1, &tasks).with_group(json!({"disconnect": {"replace": false}})));
        let begun =
            cluster.api.await_allocation(name, "has begun", |it| it.status.tasks.iter().any(|it| it.pid.is_some()));
        begun.metadata.uid.unwrap()
    });
    // The server hears nothing of the last tasks, and the power cut takes their files, which are not synced.
    cluster.local.with(|it| it.cut("a", &[], false)).unwrap();
    cluster.open_gate("go");
    cluster.journal.await_lines(2);
    cut_power(&cluster);
    for uid in uids {
        std::fs::write(cluster.sandbox.path(&format!("a/state/{uid}.json")), "{").unwrap();
        for file in ["last.1.launched", "last.1.sock"] {
            std::fs::remove_file(cluster.sandbox.path(&format!("a/runs/{uid}/{file}"))).unwrap();
        }
    }
    cluster.open_gate("booted");
    cluster.agent("a").restart();
    cluster.local.with(|it| it.heal(&[], &|_| Ok(()))).unwrap();
    let ends =
        ["main", "poststop"].map(|job| cluster.api.await_allocation(job, "ends", |it| it.status.phase.is_final()));
    assert_eq!(cluster.journal.sorted(), ["main", "poststop"]);
    assert_eq!(
        ends.map(|it| (it.status.reason, it.status.succeeded)),
        [("OutcomeUnknown".into(), false), (String::new(), true)]
    );
}

fn exhaustion(cluster: &Cluster) -> Option<Condition> {
    cluster.api.node("a").status.conditions.get("Exhausted").cloned()
}

#[test]
fn an_agent_out_of_descriptors_says_so_takes_no_work_and_fails_none() {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    let mut agent = cluster.sandbox.command_of("sh".as_ref(), &["-c", "ulimit -n 64; exec \"$@\"", "sh"]);
    agent.arg(binary()).args(cluster.agent_args("a", &["--cpu", "100", "--memory", "1Ti"]));
    cluster.add_agent_as("a", agent);
    let lock = File::create(cluster.sandbox.path("lock")).unwrap();
    lock.lock().unwrap();
    cluster.apply(&batch("many", 60, "flock -s $SANDBOX/lock echo ran >> $JOURNAL").with_group(once()));
    let condition = eventually("the node says so", || {
        assert_eq!(cluster.api.job("many").status.groups.first().map_or(0, |group| group.failed), 0);
        exhaustion(&cluster)
    });
    assert_eq!(condition.reason, "Descriptors");
    assert!(cluster.run(&["why", "node/a"]).stdout.contains("takes no new work"));
    cluster.apply(&batch("later", 1, "true"));
    cluster
        .api
        .await_job("later", "is turned away", |job| job.status.groups[0].message.contains("exhausted resources"));

    drop(lock);
    ["many", "later"].iter().for_each(|job| drop(cluster.api.await_phase(job, JobPhase::Complete)));
    assert_eq!(cluster.journal.lines().len(), 60);
    until("it has recovered", || exhaustion(&cluster).is_none());
}

#[test]
fn a_node_out_of_inodes_says_so_and_recovers() {
    if !has_root() {
        return;
    }
    let mut cluster = Cluster::start(Store::Embedded, 0);
    cluster.add_agent_after("a", "mkdir -p a; mount -t tmpfs -o size=64m,nr_inodes=400 none a", &[]);
    let filler = format!("/proc/{}/root{}", cluster.agents["a"].pid(), cluster.sandbox.path("a/filler").display());
    std::fs::create_dir(&filler).unwrap();
    assert!((0..400).any(|number| File::create(format!("{filler}/{number}")).is_err()));
    cluster.apply(&batch("j", 1, "true").with_group(once()));
    assert_eq!(eventually("the node says so", || exhaustion(&cluster)).reason, "Inodes");
    std::fs::remove_dir_all(filler).unwrap();
    cluster.api.await_phase("j", JobPhase::Complete);
}

#[test]
fn a_loop_of_restarts_backs_off_and_raises_a_warning() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let settings = |value: usize| config_map("app").with(json!({"data": {"key": value.to_string()}}));
    let env = json!({"KEY": {"configMapKeyRef": {"name": "app", "key": "key"}}});
    let job = service("j", 1, &format!("echo $KEY >> $JOURNAL; {STAY}")).with_task(json!({"env": env}));
    cluster.apply(&json!([settings(0), job]));
    // Each start changes what the task reads.
    until("a restart is put off, and why says so", || {
        let starts = cluster.journal.lines().len();
        assert!(starts < 12, "it does not back off");
        cluster.apply(&settings(starts));
        cluster.api.items("allocations").iter().any(|it| it["status"]["restartAfter"].is_string())
            && cluster.run(&["why", "j"]).stdout.contains("times in a row for changed templates")
    });
    until("there is a warning", || {
        let events = cluster.api.items("/api/v1/namespaces/default/events");
        events.iter().any(|event| event["reason"] == "RestartLoop" && event["type"] == "Warning")
    });
    cluster.apply(&settings(99));
    until("it has the last value", || cluster.journal.lines().last().is_some_and(|line| line == "99"));
    cluster.api.await_job("j", "settles", |job| {
        job.status.conditions.holds(Condition::READY) && job.status.groups[0].reason.is_empty()
    });
}

#[test]
fn a_command_in_a_container_ends_with_its_children_when_its_client_leaves() {
    let Some(bench) = crate::drivers::Bench::of("docker", &[]) else { return };
    let cluster = &bench.cluster;
    cluster.apply_and_wait(&bench.job(service("j", 1, STAY)).with_task(json!({"killSignal": "SIGKILL"})));
    let task = cluster.api.pids("j");
    let script = "(sleep 777 &); setsid sleep 777 & echo begun; sleep 777";
    let mut client = cluster.spawn("exec", &["exec", "j", "--", "sh", "-c", script]);
    client.await_output("begun");
    let is_left = || cluster.run(&["exec", "j", "--", "ps"]).succeeds().contains("sleep 777");
    assert!(is_left());
    client.kill();
    until("none of it is left", || !is_left());
    assert_eq!(cluster.api.pids("j"), task);
}
