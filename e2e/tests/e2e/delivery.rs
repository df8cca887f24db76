//! How Services, Secrets and ConfigMaps reach tasks, and how commands tell that they have.

use std::collections::BTreeSet;

use drover_e2e::{Cluster, Store, eventually, until};
use drover_schemas::{Allocation, Condition};
use serde_json::{Value, json};

use crate::drivers::Bench;
use crate::manifests::*;

/// A job that offers the service of its own name, and is restarted with the ports that `query` finds.
fn peers(name: &str, count: u32, query: &str, checks: Value) -> Value {
    let script = format!("echo {name} >> $JOURNAL; cp local/peers local/seen; {STAY}");
    let data = format!("{{{{ range service {query:?} }}}}{{{{ .Port }}}} {{{{ end }}}}");
    service(name, count, &script)
        .with_group(json!({"ports": [{"name": "p"}], "services": [{"name": name, "port": "p", "checks": checks}]}))
        .with_task(json!({"templates": [{"destination": "local/peers", "data": data}]}))
}

fn check(script: &str) -> Value {
    json!([{"type": "script", "command": "sh", "args": ["-c", script], "interval": "100ms", "timeout": "30s"}])
}

fn file_of(cluster: &Cluster, allocation: &Allocation, path: &str) -> String {
    cluster.read(&format!("a/allocs/{}/main/{path}", allocation.metadata.uid.as_ref().unwrap()))
}

fn ports(allocations: &[Allocation]) -> BTreeSet<u16> {
    allocations.iter().map(|it| it.spec.ports["p"]).collect()
}

/// Whether each of them has started with just these ports.
fn have_seen(cluster: &Cluster, allocations: &[Allocation], ports: &BTreeSet<u16>) -> bool {
    let seen = |it: &Allocation| file_of(cluster, it, "local/seen").split_whitespace().flat_map(str::parse).collect();
    allocations.iter().map(seen).all(|seen: BTreeSet<u16>| seen == *ports)
}

/// Waits until the job is ready, and all its tasks have started with the whole list of `listed`.
fn settle(cluster: &Cluster, job: &str, listed: &str, count: usize) {
    until(&format!("{job} has settled"), || {
        // Each starts once without the list, and at most once more for each peer that joins it.
        let starts = cluster.journal.lines().iter().filter(|line| *line == job).count();
        assert!(starts <= count * (count + 1), "{job} has started {starts} times");
        let (own, others) = (cluster.api.running(job), ports(&cluster.api.running(listed)));
        (own.len(), others.len()) == (count, count)
            && have_seen(cluster, &own, &others)
            && cluster.api.job(job).status.conditions.holds(Condition::READY)
    });
}

#[test]
fn peers_that_list_themselves_or_each_other_settle_with_the_whole_list() {
    let cluster = Cluster::start(Store::Embedded, 1);
    // Its check fails for several intervals after each start.
    let slow = peers("slow", 2, "slow", check("test -e local/up"));
    let script =
        format!("echo slow >> $JOURNAL; rm -f local/up; cp local/peers local/seen; sleep 0.5; touch local/up; {STAY}");
    cluster.apply(&json!([
        peers("plain", 3, "plain", json!([])),
        slow.with_task(json!({"config": {"args": ["-c", script]}})),
        peers("left", 2, "right", json!([])),
        peers("right", 2, "left", check("true")),
    ]));
    for (job, listed, count) in [("plain", "plain", 3), ("slow", "slow", 2), ("left", "right", 2), ("right", "left", 2)]
    {
        settle(&cluster, job, listed, count);
    }
}

#[test]
fn peers_settle_that_need_a_quorum_or_may_only_be_replaced() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let all_have_the_list = "test $(cat $SANDBOX/a/allocs/*/main/local/seen | wc -w) -ge 4";
    cluster.apply(&peers("quorum", 2, "quorum|any", check(all_have_the_list)));
    settle(&cluster, "quorum", "quorum", 2);

    cluster
        .apply(&peers("surge", 2, "surge", json!([])).with_group(json!({"update": {"maxParallel": 0, "maxSurge": 1}})));
    settle(&cluster, "surge", "surge", 2);
}

#[test]
fn a_peer_that_restarts_gets_no_traffic_and_one_that_is_down_leaves_the_list() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let script = format!(
        "trap '{}; exit' TERM; echo db >> $JOURNAL; cp local/peers local/seen; while :; do sleep 0.02; done",
        "while [ -e $SANDBOX/linger ]; do sleep 0.02; done"
    );
    let db = peers("db", 2, "db", check("test ! -e $SANDBOX/sick-$DROVER_PORT_p"))
        .with_task(json!({"config": {"args": ["-c", script]}, "killTimeout": "5m"}));
    let balancer = peers("balancer", 1, "db", json!([]))
        .with_at("/spec/groups/0/tasks/0/templates/0", json!({"changeMode": "noop"}));
    cluster.apply(&json!([db, balancer]));
    settle(&cluster, "db", "db", 2);
    let (both, balancer) = (cluster.api.running("db"), eventually("it runs", || cluster.api.running("balancer").pop()));
    let (sound, other) = (both[0].spec.ports["p"], both[1].spec.ports["p"]);
    let (starts, list) = (cluster.journal.lines().len(), file_of(&cluster, &both[0], "local/peers"));

    cluster.open_gate("linger");
    cluster.run(&["restart", &format!("alloc/{}", both[1].metadata.name.as_ref().unwrap())]).succeeds();
    until("the balancer drops it", || file_of(&cluster, &balancer, "local/peers") == format!("{sound} "));
    assert_eq!(file_of(&cluster, &both[0], "local/peers"), list);
    std::fs::remove_file(cluster.sandbox.path("linger")).unwrap();
    until("the balancer has it again", || file_of(&cluster, &balancer, "local/peers") == list);
    assert!(cluster.journal.lines().iter().skip(starts).filter(|line| *line == "db").count() <= 1);

    cluster.open_gate(&format!("sick-{other}"));
    until("it leaves the list of its peer", || file_of(&cluster, &both[0], "local/peers") == format!("{sound} "));
}

const READ_SECRET: &str = "{{ (secret \"db\").Data.key }}";

fn settings(name: &str, data: Value) -> Value {
    config_map(name).with(json!({"data": data}))
}

fn reading(job: Value, data: &str, fields: Value) -> Value {
    job.with_task(json!({"templates": [json!({"destination": "local/file", "data": data}).with(fields)]}))
}

fn quiet() -> Value {
    json!({"changeMode": "noop"})
}

#[test]
fn a_container_reads_the_current_content_wherever_it_is_mounted() {
    let Some(bench) = Bench::of("docker", &[]) else { return };
    let cluster = &bench.cluster;
    let plain = r#"{{ key "app/key" }}"#;
    let templates = [
        ("local/conf/db", READ_SECRET),
        ("local/alone", READ_SECRET),
        ("secrets/alone", READ_SECRET),
        ("local/plain", plain),
        ("../alloc/shared", plain),
    ]
    .map(|(destination, data)| {
        json!({"destination": destination, "data": format!("{data},"), "changeMode": "signal", "changeSignal": "SIGHUP"})
    });
    let volumes = [
        "local/conf:/etc/app/conf.d",
        "local/alone:/etc/a",
        "secrets/alone:/etc/b:ro",
        "local/plain:/etc/c",
        "../alloc/shared:/etc/d",
        "secrets/token:/run/token",
    ];
    let script =
        "show() { echo $1 $(cat /etc/app/conf.d/db /etc/a /etc/b /etc/c /etc/d); }; trap 'show hup' HUP; show up
        first=$(cat /run/token); while :; do grep -qF $first /run/token || echo new token; sleep 0.1; done";
    let job = bench.job(service("j", 1, script)).with_task(json!({"templates": templates, "identity": {"serviceAccount": "app", "ttl": "10s"}, "config": {"volumes": volumes}}));
    cluster.apply_and_wait(&json!([
        account("app"),
        secret("db", "the-first-secret"),
        settings("app", json!({"key": "one"})),
        job
    ]));
    bench.await_log("j", "up the-first-secret,the-first-secret,the-first-secret,one,one,");

    for (value, key) in [("2nd-secret", "a longer one"), ("third-secret", "3")] {
        cluster.apply(&json!([secret("db", value), settings("app", json!({"key": key}))]));
        bench.await_log("j", &format!("hup {value},{value},{value},{key},{key},\n"));
    }
    bench.await_log("j", "new token");
    // Without what is mounted on it, the agent's folder is what is on the disk.
    let on_disk = "mkdir disk && mount --bind a disk && ! grep -rl --exclude='*.log*' -e -secret disk";
    let mut look = cluster.sandbox.command_of("unshare".as_ref(), &["--mount", "sh", "-c", on_disk]);
    assert_eq!(drover_e2e::Ran::of(&mut look, b"").succeeds(), "");
}

#[test]
fn an_isolated_process_reads_the_current_secret_by_each_of_its_paths() {
    let Some(bench) = Bench::of("exec", &[]) else { return };
    let script = "while :; do echo $(cat local/conf/db /local/conf/db $DROVER_TASK_DIR/conf/db); sleep 0.1; done";
    let fields = quiet().with(json!({"destination": "local/conf/db"}));
    let job = reading(bench.job(service("j", 1, script)), READ_SECRET, fields);
    for value in ["one,", "two,"] {
        bench.cluster.apply(&json!([secret("db", value), job]));
        bench.await_log("j", &value.repeat(3));
    }
}

#[test]
fn a_node_with_thousands_of_sources_still_serves_logs_exec_and_new_templates() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let data = String::from_iter((0..2100).map(|number| format!(r#"{{{{ keyOrDefault "c{number}/key" "" }}}}"#)));
    cluster.apply_and_wait(&reading(service("many", 1, &format!("echo up; {STAY}")), &data, quiet()));
    cluster.apply_and_wait(&json!([secret("db", "new"), reading(service("j", 1, STAY), READ_SECRET, quiet())]));

    assert_eq!(cluster.run(&["exec", "j", "--", "cat", "local/file"]).succeeds(), "new");
    assert_eq!(cluster.run(&["logs", "many"]).succeeds(), "up\n");
    // These are the first and the last to be watched.
    cluster.apply_and_wait(&json!(["c0", "c999"].map(|name| settings(name, json!({"key": name})))));
    assert_eq!(cluster.run(&["exec", "many", "--", "cat", "local/file"]).succeeds(), "c0c999");
}

#[test]
fn what_is_kept_of_a_large_secret_does_not_grow_with_its_rotations() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let value = |number: usize| format!("{number:04}").repeat(50_000);
    cluster.apply_and_wait(&json!([secret("db", &value(0)), reading(service("j", 1, STAY), READ_SECRET, quiet())]));
    let allocation = cluster.api.running("j").remove(0);
    for number in 1..=10 {
        cluster.apply(&secret("db", &value(number)));
        until("it has arrived", || file_of(&cluster, &allocation, "local/file") == value(number));
    }
    let ledger = cluster.read(&format!("a/runs/{}/private/delivered.json", allocation.metadata.uid.unwrap()));
    let kept = (0..=10).filter(|number| ledger.contains(&value(*number)[..40])).count();
    assert!((2..=4).contains(&kept), "{kept} values are kept");
}

#[test]
fn apply_waits_until_a_change_has_reached_the_tasks_and_plan_foresees_their_restarts() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let reload =
        json!({"command": "sh", "args": ["-c", "sleep 0.3; echo told $(cat local/file) >> $JOURNAL"], "timeout": "1m"});
    let restarted = reading(
        service("restarted", 2, &format!("echo up $(cat local/file) $V >> $JOURNAL; {STAY}")),
        READ_SECRET,
        json!({}),
    )
    .with_task(json!({"env": {"V": {"configMapKeyRef": {"name": "app", "key": "read"}}}}));
    let told = reading(service("told", 1, STAY), READ_SECRET, json!({"changeMode": "script", "changeScript": reload}));
    let app = |read: &str, unread: &str| settings("app", json!({"read": read, "unread": unread}));
    cluster.apply_and_wait(&json!([secret("db", "one"), app("a", "a"), restarted, told]));

    let plan = |manifest: Value| {
        std::fs::write(cluster.sandbox.path("plan.json"), manifest.to_string()).unwrap();
        let said = cluster.run(&["plan", "-f", "plan.json"]).succeeds();
        Vec::from_iter(said.lines().filter(|line| line.contains(" restart") || line.contains(" lack "))).join("\n")
    };
    let restarts =
        |source: &str| format!("job/restarted would restart for {source}\n  group main: 2 restarted in place");
    assert_eq!(plan(secret("db", "two")), restarts("secret/db"));
    assert_eq!(plan(app("b", "a")), restarts("configmap/app"));
    assert_eq!(plan(app("a", "b")), "");
    assert_eq!(plan(secret("db", "two").with(json!({"stringData": {"key": "one", "other": "x"}}))), "");
    assert_eq!(plan(json!([secret("db", "two"), restarted.with_task(json!({"env": {"NEW": "1"}}))])), "");

    cluster.apply_and_wait(&secret("db", "two"));
    assert_eq!(cluster.journal.sorted(), ["told two", "up one a", "up one a", "up two a", "up two a"]);
    assert!(cluster.api.running("restarted").iter().all(|it| it.status.healthy == Some(true)));
    cluster.apply_and_wait(&app("a", "b"));
    assert_eq!(cluster.journal.lines().len(), 5);

    let without_key = secret("db", "").with(json!({"stringData": {"key": null, "other": "x"}}));
    let lacks = ["restarted", "told"].map(|job| format!("job/{job} would lack what it reads of secret/db"));
    assert_eq!(plan(without_key.clone()), lacks.join("\n"));
    cluster.run(&["delete", "secret", "db"]).succeeds();
    cluster.try_apply(&without_key, &["--wait", "--timeout", "90s"]).fails_with("there is no key \"key\"");
    until("why names the key", || cluster.run(&["why", "told"]).succeeds().contains("there is no key \"key\""));
}

#[test]
fn why_quotes_no_secret_from_the_log_of_a_task_that_crashes() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let job = reading(service("j", 1, "cat local/file; exit 1"), READ_SECRET, json!({}));
    cluster.apply(&json!([secret("db", "made-up-value"), job.with_group(json!({"restart": {"delay": "1h"}}))]));
    let why = || Some(cluster.run(&["why", "j"]).succeeds()).filter(|it| it.contains("Crashing"));
    let said = drover_e2e::eventually("why names the crash", why);
    assert!(!said.contains("made-up-value") && !said.contains("Nothing"), "{said}");
    assert!(cluster.run(&["logs", "j"]).succeeds().contains("made-up-value"));
}

#[test]
fn a_wait_for_a_secret_fails_when_a_task_does_not_survive_it() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let job = reading(service("j", 2, &format!("grep -q good local/file && {STAY}")), READ_SECRET, json!({}));
    cluster.apply_and_wait(&json!([secret("db", "good"), job.with_group(json!({"restart": {"attempts": 0}}))]));
    let failure = cluster.try_apply(&secret("db", "bad"), &["--wait", "--timeout", "90s"]);
    failure.fails_with("it has failed: task main");
}

#[test]
fn a_wait_on_healthy_canaries_ends_at_once_with_a_status_of_its_own() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let version = |number: u32| {
        service("j", 2, STAY).with_group(json!({"update": {"canary": 1}})).with_task(json!({"env": {"V": number}}))
    };
    cluster.apply_and_wait(&version(1));
    let ran = cluster.try_apply(&version(2), &["--wait", "--timeout", "60s"]);
    assert!(ran.code == Some(5) && ran.stderr.contains("drover rollout promote j"), "{ran:?}");
    cluster.run(&["rollout", "promote", "j", "--wait"]).succeeds();
}

#[test]
fn a_template_reads_a_services_meta_and_a_canarys_own_until_it_is_promoted() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let offer = json!({"name": "web", "port": "p", "meta": {"track": "live"}, "canaryMeta": {"track": "trial"}});
    let version = |number: u32| {
        service("web", 1, STAY)
            .with_group(json!({"ports": [{"name": "p"}], "services": [offer], "update": {"canary": 1}}))
            .with_task(json!({"env": {"V": number}}))
    };
    let data = r#"{{ range service "web" }}{{ .ServiceMeta.track }} {{ end }}"#;
    cluster.apply_and_wait(&json!([version(1), reading(service("reader", 1, STAY), data, quiet())]));
    let reader = cluster.api.running("reader").remove(0);
    let reads = |expected: &[&str]| {
        until(&format!("it reads {expected:?}"), || {
            let text = file_of(&cluster, &reader, "local/file");
            let mut tracks = Vec::from_iter(text.split_whitespace());
            tracks.sort_unstable();
            tracks == expected
        });
    };
    reads(&["live"]);
    cluster.apply(&version(2));
    reads(&["live", "trial"]);
    cluster.run(&["rollout", "status", "web"]).succeeds();
    cluster.run(&["rollout", "promote", "web", "--wait"]).succeeds();
    reads(&["live"]);
}

#[test]
fn what_a_tasks_variables_and_templates_lack_is_named_at_once() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let templates = json!([
        {"destination": "local/a", "data": r#"{{ key "app/first" }}{{ key "app/second" }}"#},
        {"destination": "local/b", "data": r#"{{ key "other/third" }}"#},
    ]);
    let from = |key: &str| json!({"configMapKeyRef": {"name": "app", "key": key}});
    let env = json!({"A": from("fourth"), "B": from("fifth")});
    let job = service("j", 1, STAY).with_task(json!({"templates": templates, "env": env}));
    cluster.apply(&json!([settings("app", json!({"a": ""})), settings("other", json!({"a": ""})), job]));
    cluster.api.await_allocation("j", "names all that is missing", |it| {
        let status = json!(it.status).to_string();
        ["first", "second", "third", "fourth", "fifth"].iter().all(|key| status.contains(&format!(r#"no key \"{key}"#)))
    });
}
