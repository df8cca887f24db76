//! What a task gets when its job says nothing.

use drover_e2e::docker::Image;
use drover_e2e::{Cluster, Store, binary, has_root, processes, until};
use http::Method;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::docker::engine::{assert_unknown_outcome, start_yielding};
use crate::drivers::Bench;
use crate::isolation::cpu_cgroup;
use crate::manifests::*;

/// As code it would make a file, in whichever quotes it stood.
const ODD_TEXT: &str = "x; touch $DROVER_ALLOC_DIR/ran '; touch ran; ' \"; touch ran; \" $(touch ran)  *";

fn cpu_is_a_share_and_a_hard_limit_shows_when_it_throttles(bench: Bench) {
    let cluster = &bench.cluster;
    cluster.apply_and_wait(&bench.job(service("plain", 1, STAY)).with_task(json!({"resources": null})));
    let dir = cpu_cgroup(cluster.api.pids("plain")[0]);
    let quota =
        ["cpu.cfs_quota_us", "cpu.max"].into_iter().flat_map(|it| std::fs::read_to_string(format!("{dir}/{it}")));
    assert!(matches!(String::from_iter(quota).trim(), "-1" | "max 100000"));

    let held = json!({"config": {"cpuHardLimit": true}, "resources": {"cpu": "10m"}, "killSignal": "SIGKILL"});
    cluster.apply_and_wait(&bench.job(service("held", 1, "while :; do :; done")).with_task(held));
    until("top shows it", || {
        let table = cluster.run(&["top", "held"]).succeeds();
        table.contains("THROTTLED") && table.ends_with("%\n") && !table.ends_with(" 0%\n")
    });
    until("the metrics show it", || {
        let (_, page) = cluster.api.send(Method::GET, "/apis/drover.dev/v1/nodes/a/metrics", "text/plain", b"");
        let ratio = |job: &str| {
            let line =
                page.lines().find(|it| it.starts_with("drover_task_cpu_throttled_ratio{") && it.contains(job))?;
            line.rsplit(' ').next()?.parse::<f64>().ok()
        };
        ratio("held") > Some(0.0) && ratio("plain") == Some(0.0)
    });
    until("why shows it", || cluster.run(&["why", "held"]).succeeds().contains("resources.cpu from 10m"));
    assert!(!cluster.run(&["why", "plain"]).succeeds().contains("Throttled"));
}

#[test]
fn cpu_is_a_share_for_exec() {
    Bench::of("exec", &[]).into_iter().for_each(cpu_is_a_share_and_a_hard_limit_shows_when_it_throttles);
}

#[test]
fn cpu_is_a_share_for_docker() {
    Bench::of("docker", &[]).into_iter().for_each(cpu_is_a_share_and_a_hard_limit_shows_when_it_throttles);
}

#[test]
fn a_container_is_stopped_by_its_images_signal_unless_the_task_names_one() {
    let Some(bench) = Bench::of("docker", &[]) else { return };
    let image = bench.image.as_ref().unwrap();
    let name = format!("{}-signal", image.name);
    image.variant(&name, "STOPSIGNAL SIGRTMIN+3");
    let script = "trap 'echo image; exit' 37; trap 'echo task; exit' TERM; echo ready; while :; do sleep 0.05; done";
    for (job, signal) in [("image", Value::Null), ("task", json!("SIGTERM"))] {
        let task = json!({"config": {"image": name}, "killSignal": signal, "killTimeout": "1m"});
        bench.cluster.apply(&bench.job(service(job, 1, script)).with_task(task));
        bench.await_log(job, "ready");
        bench.cluster.run(&["stop", job, "--wait"]).succeeds();
        assert_eq!(bench.logs(job), format!("ready\n{job}\n"));
    }
}

/// Pushes a new build under `name`, and returns its id.
fn push(image: &Image, name: &str, build: &str) -> String {
    let draft = format!("{}-draft", image.name);
    let earlier = image.docker(&["images", "--quiet", name]).succeeds();
    let id = image.variant(&draft, &format!("ENV BUILD={build}"));
    for args in [&["tag", &draft, name][..], &["push", name], &["rmi", name, &draft]] {
        image.docker(args).succeeds();
    }
    // The node is left as a push from another machine would leave it.
    earlier.lines().for_each(|earlier| drop(image.docker(&["tag", earlier, name]).succeeds()));
    id
}

#[test]
fn an_image_that_force_pull_replaces_is_collected() {
    let Some(bench) = Bench::of("docker", &["--keep-images", "0"]) else { return };
    let (cluster, image) = (&bench.cluster, bench.image.as_ref().unwrap());
    let (_registry, remote) = image.publish(cluster.sandbox.root());
    let name = format!("{}:stable", remote.rsplit_once(':').unwrap().0);
    let [first, second] = ["first", "second"].map(|build| {
        let id = push(image, &name, build);
        let config =
            json!({"image": name, "forcePull": true, "auth": {"username": "tester", "password": "open-sesame"}});
        let task = json!({"config": config, "killSignal": "SIGKILL"});
        cluster.apply_and_wait(&bench.job(service(build, 1, &format!("echo $BUILD; {STAY}"))).with_task(task));
        bench.await_log(build, build);
        id
    });
    let has = |id: &str| image.docker(&["image", "inspect", id]).code == Some(0);
    assert!(has(&first));
    cluster.run(&["delete", "job", "first"]).succeeds();
    until("the replaced image is collected", || !has(&first));
    assert!(has(&second));
}

#[test]
fn latest_is_pulled_again_what_it_replaces_is_collected_and_without_its_registry_the_nodes_copy_runs() {
    let Some(bench) = Bench::of("docker", &["--keep-images", "0"]) else { return };
    let (cluster, image) = (&bench.cluster, bench.image.as_ref().unwrap());
    let (mut registry, remote) = image.publish(cluster.sandbox.root());
    let untagged = remote.rsplit_once(':').unwrap().0;
    let run = |job: &str, name: &str| {
        let config = json!({"image": name, "auth": {"username": "tester", "password": "open-sesame"}});
        let task = json!({"config": config, "killSignal": "SIGKILL"});
        cluster.apply_and_wait(&bench.job(service(job, 1, &format!("echo $BUILD; {STAY}"))).with_task(task));
        bench.await_log(job, "\n");
        bench.logs(job)
    };
    let first = push(image, &format!("{untagged}:latest"), "first");
    assert_eq!(run("one", untagged), "first\n");
    let second = push(image, &format!("{untagged}:latest"), "second");
    assert_eq!(run("two", &format!("{untagged}:latest")), "second\n");
    registry.kill();
    assert_eq!(run("three", untagged), "second\n");
    assert!(cluster.run(&["why", "three"]).succeeds().contains("PullFailed"));

    let has = |id: &str| image.docker(&["image", "inspect", id]).code == Some(0);
    cluster.run(&["delete", "job", "one"]).succeeds();
    until("the replaced image is collected", || !has(&first));
    assert!(has(&second));
    cluster.run(&["delete", "job", "two", "three"]).succeeds();
    until("the last one is too", || !has(&second));
}

#[test]
fn what_a_dispatcher_a_secret_or_a_node_gives_stays_text_in_a_script() {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    cluster.add_agent("a", &["--label", "rack=exit"]);
    let script = r#"${AUTHORS}; printf '%s\n' ${DROVER_META_name} "${NOMAD_META_name}" '${KEY}' "${BOTH}" ${MODE} ${MADE} >> $JOURNAL
        echo $((${DROVER_ALLOC_INDEX} + 1)) $${KEY:+escaped} ${meta.rack} $(ls ran ../alloc/ran 2>/dev/null) >> $JOURNAL"#;
    let env = json!({
        "AUTHORS": "true && echo code >> $JOURNAL",
        "KEY": {"secretKeyRef": {"name": "s", "key": "key"}},
        "MODE": {"configMapKeyRef": {"name": "c", "key": "key"}},
        "BOTH": "and ${KEY}",
    });
    let config = json!({"command": "env", "args": ["bash", "-euo", "pipefail", "-c", script]});
    let templates = [json!({"env": true, "data": r#"MADE={{ key "c/key" | toJSON }}"#})];
    let job = batch("j", 1, "")
        .with(json!({"spec": {"parameterized": {"metaRequired": ["name"]}, "compatibility": "nomad"}}))
        .with_task(json!({"config": config, "env": env, "templates": templates}))
        .with_group(once());
    cluster.apply_and_wait(&json!([
        secret("s", ODD_TEXT),
        config_map("c").with(json!({"data": {"key": "a; b"}})),
        job
    ]));
    cluster.run(&["dispatch", "j", "--meta", &format!("name={ODD_TEXT}"), "--wait"]).succeeds();
    let both = format!("and {ODD_TEXT}");
    assert_eq!(
        cluster.journal.lines(),
        ["code", ODD_TEXT, ODD_TEXT, ODD_TEXT, &both, "a; b", "a; b", "1 escaped exit"]
    );
}

#[test]
fn a_secret_stays_text_behind_an_entrypoint_and_in_checks_and_change_scripts() {
    let Some(bench) = Bench::of("docker", &[]) else { return };
    let (cluster, image) = (&bench.cluster, bench.image.as_ref().unwrap());
    let shell = format!("{}-shell", image.name);
    image.variant(&shell, r#"ENTRYPOINT ["/bin/sh", "-c"]"#);
    let env = json!({"KEY": {"secretKeyRef": {"name": "s", "key": "key"}}});
    let words =
        |file: &str| json!({"command": "sh", "args": ["-ec", format!("printf '%s\\n' ${{KEY}} > /local/{file}")]});
    let template = json!({"destination": "local/conf", "data": r#"{{ key "c/key" }}"#, "changeMode": "script", "changeScript": words("changed")});
    let config =
        json!({"image": shell, "command": null, "args": [format!("printf '%s\\n' ${{KEY}} > /local/main; {STAY}")]});
    let check = words("checked").with(json!({"type": "script", "interval": "1s", "timeout": "30s"}));
    let job = bench
        .job(service("j", 1, ""))
        .with_task(json!({"config": config, "env": env, "templates": [template], "killSignal": "SIGKILL"}))
        .with_group(json!({"services": [{"name": "j", "checks": [check]}]}));
    let settings = |text: &str| config_map("c").with(json!({"data": {"key": text}}));
    cluster.apply(&json!([secret("s", ODD_TEXT), settings("old"), job]));
    cluster
        .api
        .await_allocation("j", "is checked", |it| !it.status.checks.is_empty() && it.status.tasks[0].pid.is_some());
    cluster.apply(&settings("new"));
    let all = "cd /local; cat main checked changed; ls /ran /alloc/ran";
    until("each has written it", || {
        cluster.run(&["exec", "j", "--", "sh", "-c", all]).stdout == format!("{ODD_TEXT}\n").repeat(3)
    });

    let config = json!({"entrypoint": ["sh", "-c"], "command": "echo '${KEY}'", "args": null});
    cluster.apply_and_wait(&bench.job(batch("own", 1, "")).with_task(json!({"config": config, "env": env})));
    assert_eq!(bench.logs("own"), format!("{ODD_TEXT}\n"));
}

#[test]
fn an_isolated_task_can_open_terminals_and_sees_only_its_own() {
    let Some(bench) = Bench::of("exec", &[]) else { return };
    let script = "exec 3<> /dev/ptmx && test -O /dev/pts/0 && echo /dev/pts/*";
    bench.cluster.apply_and_wait(&bench.job(batch("j", 1, script)).with_group(once()));
    assert_eq!(bench.logs("j"), "/dev/pts/0 /dev/pts/ptmx\n");
}

/// With the agent `a`, which a shell starts after `set_up`.
fn cluster_after(set_up: &str) -> Cluster {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    let mut agent = cluster.sandbox.command_of("sh".as_ref(), &["-ec", &format!("{set_up}; exec \"$@\""), "sh"]);
    agent.arg(binary()).args(cluster.agent_args("a", &["--drivers", "raw_exec,exec"]));
    cluster.add_agent_as("a", agent);
    cluster
}

#[test]
fn a_task_does_not_inherit_the_agents_oom_score() {
    if !has_root() {
        return;
    }
    // Not every root may lower the score, so it is raised.
    let cluster = cluster_after("echo 500 > /proc/self/oom_score_adj");
    for driver in ["raw_exec", "exec"] {
        cluster.apply_and_wait(&service("j", 1, STAY).with_task(json!({"driver": driver})));
        let own = std::fs::read_to_string(format!("/proc/{}/oom_score_adj", cluster.api.pids("j")[0])).unwrap();
        let beside = cluster.run(&["exec", "j", "cat", "/proc/self/oom_score_adj"]).succeeds();
        assert_eq!([own, beside], ["0\n"; 2], "{driver}");
    }
}

#[test]
fn under_any_umask_tasks_of_other_users_reach_their_files_and_each_others() {
    if !has_root() {
        return;
    }
    // The data folder is there already, as an installer would leave it.
    let cluster = cluster_after("umask 077; mkdir a");
    let first = task("first", "mkdir $DROVER_ALLOC_DIR/deep; echo shared > $DROVER_ALLOC_DIR/deep/note")
        .with(json!({"driver": "exec", "lifecycle": {"hook": "prestart"}}));
    let script = "cat $DROVER_ALLOC_DIR/deep/note $DROVER_TASK_DIR/deep/conf && touch $DROVER_SECRETS_DIR/own";
    let templates = [json!({"destination": "local/deep/conf", "data": "rendered\n"})];
    let main = task("main", script).with(json!({"user": "1234:1234", "templates": templates}));
    cluster.apply_and_wait(&job("j", "batch", 1, &[main, first]).with_group(once()));
    assert_eq!(cluster.run(&["logs", "j", "--task", "main"]).succeeds(), "shared\nrendered\n");

    for entry in cluster.sandbox.path("a").read_dir().unwrap().flatten() {
        let mode = std::os::unix::fs::MetadataExt::mode(&entry.metadata().unwrap());
        assert!(mode & 0o066 == 0 || entry.file_name() == "agent.lock", "{entry:?} is open to others: {mode:o}");
    }
}

#[test]
fn a_process_that_a_shutdown_signals_has_an_unknown_outcome() {
    let cluster = Cluster::start(Store::Embedded, 1);
    start_yielding(&cluster, "j", json!({}));
    let task = cluster.api.pids("j")[0];
    // A shutdown signals every process.
    [processes::parent(task).unwrap(), task].into_iter().for_each(|pid| processes::send(pid, Signal::SIGTERM));
    assert_unknown_outcome(&cluster, "j");
}
