//! Templates, and variables from Secrets and ConfigMaps.

use drover_e2e::{Cluster, Store, has_root, until};
use drover_schemas::{Allocation, AllocationPhase, JobPhase};
use http::Method;
use serde_json::{Value, json};

use crate::drivers::Bench;
use crate::manifests::*;

fn settings(value: &str) -> Value {
    config_map("app").with(json!({"data": {"key": value}}))
}

fn template(destination: &str, data: &str) -> Value {
    json!({"destination": destination, "data": data})
}

pub fn has_event(allocation: &Allocation, text: &str) -> bool {
    allocation.status.tasks.iter().flat_map(|task| &task.events).any(|event| event.message.contains(text))
}

fn tasks_are_given_secrets_in_memory_and_told_of_changes(driver: &'static str) {
    let Some(bench) = Bench::of(driver, &[]) else { return };
    let cluster = &bench.cluster;
    let script = r#"show() { echo "$1 $(cat $DROVER_TASK_DIR/deep/app.conf) $PLAIN $MADE"; }; trap 'show hup' HUP; show up
        stat -f -c %T $DROVER_SECRETS_DIR/; while :; do sleep 0.05; done"#;
    let reload = json!({"command": "sh", "args": ["-c", "cp $DROVER_TASK_DIR/other $DROVER_ALLOC_DIR/copy"]});
    let templates = [
        template("local/deep/app.conf", r#"{{ (nomadVar "db").key }}"#)
            .with(json!({"changeMode": "signal", "changeSignal": "SIGHUP"})),
        template("local/other", r#"{{ key "app/key" }}"#).with(json!({"changeMode": "script", "changeScript": reload})),
        json!({"env": true, "changeMode": "noop", "data": r#"MADE={{ env "DROVER_TASK" | toUpper }}"#}),
    ];
    let env = json!({"PLAIN": {"secretKeyRef": {"name": "fixed", "key": "key"}}});
    let job = bench.job(service("j", 1, script)).with_task(json!({"templates": templates, "env": env}));
    cluster.apply_and_wait(&json!([secret("db", "first-secret"), secret("fixed", "lasting"), settings("one"), job]));
    bench.await_log(
        "j",
        if has_root() { "up first-secret lasting MAIN\ntmpfs" } else { "up first-secret lasting MAIN" },
    );

    cluster.apply(&json!([secret("db", "second-secret"), settings("two")]));
    bench.await_log("j", "hup second-secret");
    let allocation = cluster.api.await_allocation("j", "has run its script", |it| has_event(it, "for local/other"));
    let (uid, status) = (allocation.metadata.uid.unwrap(), allocation.status);
    assert_eq!((&*cluster.read(&format!("a/allocs/{uid}/alloc/copy")), status.tasks[0].restarts), ("two", 0));
    assert_eq!(cluster.run(&["exec", "j", "--", "sh", "-c", "echo $PLAIN"]).succeeds(), "lasting\n");

    cluster.run(&["stop", "j"]).succeeds();
    cluster.api.await_phase("j", JobPhase::Stopped);
    let left = ["-rl", "--exclude=*.log*", "-e", "-secret", "a"];
    assert_eq!(drover_e2e::Ran::of(&mut cluster.sandbox.command_of("grep".as_ref(), &left), b"").stdout, "");
    assert!(!std::fs::read_to_string("/proc/self/mountinfo").unwrap().contains(&uid));
}

#[test]
fn a_process_is_given_secrets() {
    tasks_are_given_secrets_in_memory_and_told_of_changes("raw_exec");
}

#[test]
fn an_isolated_process_is_given_secrets() {
    tasks_are_given_secrets_in_memory_and_told_of_changes("exec");
}

#[test]
fn a_container_is_given_secrets() {
    tasks_are_given_secrets_in_memory_and_told_of_changes("docker");
}

#[test]
fn a_changed_variable_restarts_the_replicas_within_the_budget() {
    let mut cluster = Cluster::start(Store::Embedded, 2);
    let script = "trap 'echo down >> $JOURNAL; exit' TERM; echo up $V >> $JOURNAL; while :; do sleep 0.02; done";
    let bystander = task("side", STAY);
    let job = job("j", "service", 3, &[task("main", script), bystander])
        .with_group(json!({"update": {"minHealthyTime": "500ms"}}))
        .with_task(json!({"env": {"V": {"configMapKeyRef": {"name": "app", "key": "key"}}}}));
    cluster.apply_and_wait(&json!([settings("1"), job]));
    // By name, since a restarted task writes its line before its pid is reported.
    let sides = |cluster: &Cluster| {
        let tasks = cluster.api.allocations("j").into_iter().flat_map(|it| it.status.tasks);
        Vec::from_iter(tasks.filter(|task| task.name == "side").map(|task| task.pid.expect("it runs")))
    };
    let before = sides(&cluster);

    // One agent hears of it only when it is back, and a restart alone changes nothing.
    cluster.restart_agent("a");
    cluster.agent("b").kill();
    cluster.apply(&settings("2"));
    cluster.restart_agent("b");
    assert_eq!(cluster.journal.await_lines(9)[3..].join(","), "down,up 2,down,up 2,down,up 2");
    cluster.api.await_job("j", "is healthy", |job| job.status.groups[0].healthy == 3);
    assert_eq!((cluster.api.allocations("j").len(), sides(&cluster), cluster.journal.lines().len()), (3, before, 9));
}

#[test]
fn a_new_certificate_is_announced_even_if_the_agent_dies_after_writing_it() {
    let mut cluster = Cluster::start(Store::Embedded, 1);
    let script = format!("touch $SANDBOX/begun; {}; cat secrets/cert >> $JOURNAL", gate("go"));
    let reload = json!({"command": "sh", "args": ["-c", script], "timeout": "5m"});
    let certificate = template("secrets/cert", "{{ (secret \"tls\").Data.key }}\n")
        .with(json!({"changeMode": "script", "changeScript": reload}));
    cluster.apply_and_wait(&json!([
        secret("tls", "old"),
        service("j", 1, STAY).with_task(json!({"templates": [certificate]}))
    ]));

    cluster.apply(&secret("tls", "new"));
    until("the file is written, and the task not told", || cluster.sandbox.path("begun").exists());
    cluster.agent("a").kill();
    cluster.server.kill();
    until("the script has died with its agent", || cluster.sandbox.task_processes().len() == 1);
    cluster.open_gate("go");
    cluster.agent("a").restart();
    cluster.restart_server();
    assert_eq!(cluster.journal.await_lines(1), ["new"]);

    cluster.api.await_allocation("j", "is told", |it| has_event(it, "for secrets/cert"));
    cluster.agent("a").kill();
    cluster.apply(&secret("tls", "newer"));
    cluster.restart_agent("a");
    until("it has the one that came meanwhile", || cluster.journal.lines().last().is_some_and(|line| line == "newer"));
}

#[test]
fn what_is_missing_is_waited_for_and_a_failed_render_keeps_the_last_file() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let with = |job: Value, data: &str| job.with_task(json!({"templates": [template("local/n", data)]}));
    cluster
        .try_apply(&with(service("j", 1, STAY), "a\n{{ vault 1 }}"), &[])
        .fails_with("line 2: there is no function \"vault\"");

    // Another namespace's is not its own.
    cluster.apply(&json!([namespace("other"), settings("7").with(json!({"metadata": {"namespace": "other"}}))]));
    let hasty = with(batch("hasty", 1, "echo ran >> $JOURNAL"), r#"{{ key "app/key" }}"#).with_group(once());
    let late = cluster.try_apply(&hasty.with_group(json!({"startDeadline": "2s"})), &["--wait"]);
    late.fails_with("not running within 2s: task main: template local/n: line 1: the ConfigMap \"app\" does not exist");
    cluster.apply(&with(service("j", 1, STAY), r#"{{ key "app/key" | parseInt }}"#));
    let waiting = cluster.api.await_allocation("j", "waits", |it| it.status.reason == "MissingKey");
    assert!(waiting.status.deadline.is_some() && cluster.journal.lines().is_empty());

    cluster.apply(&settings("1"));
    cluster.api.await_phase("j", JobPhase::Running);
    cluster.apply(&settings("one"));
    cluster.api.await_allocation("j", "complains", |it| has_event(it, "parseInt: it is not a whole number"));
    cluster.run(&["delete", "cm", "app"]).succeeds();
    let kept = cluster.api.await_allocation("j", "complains again", |it| has_event(it, "does not exist; it keeps"));
    assert_eq!(
        (&*cluster.run(&["exec", "j", "--", "cat", "local/n"]).succeeds(), kept.status.tasks[0].restarts),
        ("1", 0)
    );
}

#[test]
fn a_secret_reaches_only_its_task_its_node_and_those_who_may_read_it() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let env = json!({"env": {"P": {"secretKeyRef": {"name": "db", "key": "key"}}}});
    let leaky =
        service("j", 1, &format!("echo it is $P; {}; exit 1", gate("go"))).with_task(env.clone()).with_group(once());
    cluster.apply_and_wait(&json!([secret("db", "hunter2"), secret("other", "x"), leaky]));
    let node = drover_e2e::Api::new(drover_node_agent::node_access(&cluster.sandbox.path("a")).unwrap().1);
    let code = |path: &str| node.send(Method::GET, &format!("/api/v1/namespaces/default/{path}"), "", b"").0;
    assert_eq!(["secrets/db", "secrets/other", "secrets", "configmaps"].map(code), [200, 403, 403, 403]);

    cluster.open_gate("go");
    let failed = cluster.api.await_allocation("j", "fails", |it| it.status.phase == AllocationPhase::Failed);
    assert_eq!((failed.status.tasks[0].last_output.trim(), code("secrets/db")), ("it is ***", 403));
    let told = ["allocs", "events", "jobs"].map(|kind| cluster.run(&["get", kind, "-o", "json"]).succeeds()).concat();
    assert!(!(told + &cluster.read("a.log") + &cluster.read("server-1.log")).contains("hunter2"));

    cluster.apply(&json!([role("r", "create", "drover.dev", "jobs"), binding("r", "Role/r", "User/dev")]));
    let (user, plain) = (cluster.user("dev", &[]), service("k", 0, STAY).with_task(json!({"driver": "exec"})));
    let computed = json!({"templates": [template("local/a", r#"{{ "db" | secret }}"#)]});
    for (fields, lack) in [(env, "get secrets"), (computed, "get secrets")] {
        let (code, message) = user.refusal(Method::POST, "jobs", &plain.clone().with_task(fields));
        assert!(code == 403 && message.contains(lack), "{message}");
    }
    user.call(Method::POST, "jobs", &plain);
}

#[test]
fn a_batch_task_runs_once_even_if_the_record_of_what_it_was_given_is_lost() {
    let mut cluster = Cluster::start(Store::Embedded, 1);
    let job = batch("j", 1, &format!("cat local/file >> $JOURNAL; {}", gate("end")));
    cluster.apply(&json!([
        settings("one"),
        job.with_task(json!({"templates": [template("local/file", "{{ key \"app/key\" }}\n")]}))
    ]));
    cluster.journal.await_lines(1);
    let uid = cluster
        .api
        .await_allocation("j", "runs", |it| it.status.phase == AllocationPhase::Running)
        .metadata
        .uid
        .unwrap();
    cluster.local.with(|it| it.crash("a")).unwrap();
    let ledger = format!("a/runs/{uid}/private/delivered.json");
    std::fs::remove_file(cluster.sandbox.path(&ledger)).unwrap();
    cluster.restart_agent("a");
    until("it is rendered again", || cluster.sandbox.path(&ledger).exists());
    cluster.apply(&settings("two"));
    until("a later change has arrived", || cluster.read(&format!("a/allocs/{uid}/main/local/file")) == "two\n");
    cluster.open_gate("end");
    cluster.api.await_phase("j", JobPhase::Complete);
    assert_eq!(cluster.journal.lines(), ["one"]);
}

#[test]
fn each_wait_for_what_a_task_is_given_is_named_and_ends_at_its_deadline() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let steps = [
        ("Downloading", json!({"artifacts": [{"source": format!("http://{}/file", silent.local_addr().unwrap())}]})),
        ("MissingKey", json!({"env": {"A": {"secretKeyRef": {"name": "absent", "key": "key"}}}})),
        ("TemplateFailed", json!({"templates": [template("local/file", "{{ divide 0 1 }}")]})),
    ];
    for (reason, given) in &steps {
        let job = batch(&reason.to_lowercase(), 1, "echo ran >> $JOURNAL").with_task(given.clone());
        cluster.apply(&job.with_group(once().with(json!({"startDeadline": "10s"}))));
    }
    for (reason, _) in &steps {
        let waiting = cluster.api.await_allocation(&reason.to_lowercase(), reason, |it| it.status.reason == *reason);
        assert!(waiting.status.deadline.is_some());
    }
    for (reason, _) in &steps {
        cluster.api.await_allocation(&reason.to_lowercase(), "fails", |it| it.status.reason == "StartDeadline");
    }
    assert!(cluster.journal.lines().is_empty());
}

#[test]
fn a_pattern_can_repeat_a_class_of_characters() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let matches = template("local/matches", r#"{{ regexMatch `^\w{8}$` "abcd_123" }}"#);
    let job = batch("j", 1, "cat local/matches >> $JOURNAL").with_group(once());
    cluster.apply_and_wait(&job.with_task(json!({"templates": [matches]})));
    assert_eq!(cluster.journal.lines(), ["true"]);
}
