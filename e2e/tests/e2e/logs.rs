//! Tasks' logs: each byte once, for as long as the node keeps them, and as operators ask for them.

use drover_e2e::{Api, Cluster, Ran, Store, eventually, processes, until};
use drover_schemas::{JobPhase, Time};
use http::Method;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::drivers::{Bench, shared_gate};
use crate::manifests::*;

fn numbers(first: u32, last: u32) -> String {
    (first..=last).map(|number| format!("{number}\n")).collect()
}

fn logs(cluster: &Cluster, args: &[&str]) -> Ran {
    cluster.run(&[&["logs"], args].concat())
}

/// Until the server has collected all of the job's allocations but so many.
fn await_collection(api: &Api, job: &str, left: usize) {
    until("its allocations are collected", || api.allocations(job).len() == left);
}

fn each_byte_is_logged_once_across_rotations_and_while_the_agent_is_down(mut bench: Bench) {
    // A byte that is not UTF-8, a character across the 16 KiB mark, and a last line without an end.
    let script = format!(
        r"seq 1 20000; {}; seq 20001 40000; printf 'a\377b\n'; yes € | head -n 6000 | tr -d '\n'; printf '\nend'",
        shared_gate("go")
    );
    let job = bench.job(batch("j", 1, &script)).with_task(json!({"logs": {"maxFiles": 40, "maxFileSize": "64Ki"}}));
    bench.cluster.apply(&job);
    bench.await_log("j", "\n20000\n");
    bench.cluster.agent("a").kill();
    bench.open_gate("go");
    until("it has ended", || bench.cluster.sandbox.task_processes().is_empty());
    bench.cluster.restart_agent("a");
    bench.cluster.api.await_phase("j", JobPhase::Complete);
    let expected = [numbers(1, 40_000).as_bytes(), b"a\xffb\n", "€".repeat(6000).as_bytes(), b"\nend"].concat();
    assert!(bench.cluster.command(&["logs", "j"]).output().unwrap().stdout == expected);
}

#[test]
fn each_byte_of_a_process_is_logged_once() {
    Bench::of("raw_exec", &[])
        .into_iter()
        .for_each(each_byte_is_logged_once_across_rotations_and_while_the_agent_is_down);
}

#[test]
fn each_byte_of_an_isolated_process_is_logged_once() {
    Bench::of("exec", &[]).into_iter().for_each(each_byte_is_logged_once_across_rotations_and_while_the_agent_is_down);
}

#[test]
fn each_byte_of_a_container_is_logged_once() {
    Bench::of("docker", &[])
        .into_iter()
        .for_each(each_byte_is_logged_once_across_rotations_and_while_the_agent_is_down);
}

#[test]
fn a_container_without_its_attached_process_is_logged_from_dockers_copy() {
    let Some(mut bench) = Bench::of("docker", &[]) else { return };
    let bursts = "for i in $(seq 0 19); do seq $((i*1000+1)) $((i*1000+1000)); sleep 0.05; done";
    let long = r"yes € | head -n 6000 | tr -d '\n'; echo";
    let script = format!("{}; {bursts}; {long}; {}; seq 20001 21000", shared_gate("first"), shared_gate("second"));
    let job = bench.job(batch("j", 1, &script)).with_task(json!({"logs": {"maxFiles": 40, "maxFileSize": "64Ki"}}));
    bench.cluster.apply(&job);
    bench.cluster.api.await_phase("j", JobPhase::Running);
    until("it runs", || !bench.cluster.api.pids("j").is_empty());
    let own = drover_node_agent::remains::supervisors(&bench.cluster.sandbox.path("a"));
    own.into_iter().for_each(|pid| processes::send(pid.cast_unsigned(), Signal::SIGKILL));
    until("that is announced", || logs(&bench.cluster, &["j"]).stderr.contains("may be missing or repeated"));
    bench.open_gate("first");
    bench.await_log("j", "€\n");
    bench.cluster.agent("a").kill();
    bench.open_gate("second");
    bench.cluster.restart_agent("a");
    bench.cluster.api.await_phase("j", JobPhase::Complete);
    assert!(bench.logs("j") == format!("{}{}\n{}", numbers(1, 20_000), "€".repeat(6000), numbers(20_001, 21_000)));
}

#[test]
fn what_docker_rotates_away_before_its_copy_is_first_read_is_announced() {
    let Some(mut bench) = Bench::of("docker", &[]) else { return };
    let logging = json!({"type": "local", "config": {"max-size": "16k", "max-file": "2"}});
    let job = bench.job(batch("j", 1, &format!("{}; seq 20000", shared_gate("go"))));
    bench.cluster.apply(&job.with_task(json!({"config": {"logging": logging}})));
    until("it runs", || !bench.cluster.api.pids("j").is_empty());
    let task = bench.cluster.api.pids("j")[0];
    bench.cluster.agent("a").kill();
    let own = drover_node_agent::remains::supervisors(&bench.cluster.sandbox.path("a"));
    own.into_iter().for_each(|pid| processes::send(pid.cast_unsigned(), Signal::SIGKILL));
    bench.open_gate("go");
    until("it has ended", || !processes::is_alive(task));
    bench.cluster.restart_agent("a");
    bench.cluster.api.await_phase("j", JobPhase::Complete);
    let read = logs(&bench.cluster, &["j"]);
    assert!(read.stderr.contains("Docker's copy was full") && read.stdout.ends_with("\n20000\n"), "{}", read.stderr);
}

#[test]
fn the_latest_run_is_shown_whichever_has_succeeded_or_been_collected() {
    let cluster = Cluster::start_with(Store::Embedded, 1, &["--gc-after", "2s"]);
    let run = |count, script| cluster.try_apply(&batch("once", count, script).with_group(once()), &["--wait"]);
    run(2, "echo first").succeeds();
    run(1, "echo second; exit 1").fails_with("exited with code 1");
    assert_eq!(logs(&cluster, &["once"]).succeeds(), "second\n");
    // A group's last failure outlasts the runs after it.
    run(1, "echo third").succeeds();
    await_collection(&cluster.api, "once", 1);
    assert_eq!(logs(&cluster, &["once"]).succeeds(), "third\n");
    assert_eq!(logs(&cluster, &["once", "-f"]).succeeds(), "third\n");
    assert_eq!(logs(&cluster, &["once", "--previous"]).succeeds(), "second\n");
}

#[test]
fn logs_outlast_their_allocation_and_job_for_as_long_as_the_node_keeps_them() {
    let mut cluster = Cluster::start_with(Store::Etcd, 1, &["--gc-after", "1s"]);
    let (_second, _) = cluster.add_server("second");
    let launcher = batch("backup", 1, "echo saved $DROVER_META_day");
    cluster.apply_and_wait(&launcher.with(json!({"spec": {"parameterized": {"metaRequired": ["day"]}}})));
    cluster.run(&["dispatch", "backup", "--meta", "day=monday", "--wait"]).succeeds();
    until("the launched job is collected", || cluster.api.items("jobs").len() == 1);
    assert_eq!(logs(&cluster, &["backup"]).succeeds(), "saved monday\n");

    cluster.run(&["delete", "job", "backup"]).succeeds();
    cluster.restart_agent("a");
    // The agent is connected to the other server.
    let through_second = |args: &[&str]| cluster.run(&[&["--kubeconfig", "second/kubeconfig", "logs"], args].concat());
    let listed =
        eventually("it is found", || Some(through_second(&["backup", "--list"])).filter(|it| it.code == Some(0)));
    let row: Vec<&str> = listed.stdout.lines().nth(1).unwrap().split_whitespace().collect();
    for subject in ["backup", row[1], &format!("alloc/{}", row[0])] {
        assert_eq!(through_second(&[subject, "--tail", "1"]).succeeds(), "saved monday\n");
    }
    let path = format!("/apis/drover.dev/v1/namespaces/default/allocations/{}/log", row[0]);
    assert_eq!(cluster.api.send(Method::GET, &path, "text/plain", b""), (200, "saved monday\n".into()));

    cluster.add_agent("a", &["--keep-for", "1ms"]);
    until("they are removed", || cluster.sandbox.path("a/logs").read_dir().unwrap().count() == 0);
    logs(&cluster, &["backup"]).fails_with("not found");
}

#[test]
fn kept_logs_are_only_for_their_own_namespace_and_not_for_a_later_one_of_its_name() {
    let cluster = Cluster::start(Store::Embedded, 1);
    cluster.apply(&json!([namespace("team"), namespace("other")]));
    cluster.apply_and_wait(&batch("j", 1, "echo private").with(json!({"metadata": {"namespace": "team"}})));
    let [own, other] = ["team", "other"].map(|name| cluster.user(name, &["--role", "viewer", "-n", name]));
    cluster.run(&["delete", "job", "j", "-n", "team"]).succeeds();
    let search = |api: &Api, namespace: &str| {
        let path = format!("/drover/v1/logs/{namespace}?job=j&namespace=team");
        api.try_call(Method::GET, &path, &Value::Null).map(|mut found| found["items"].take()).map_err(|it| it.code())
    };
    let name = search(&own, "team").unwrap()[0]["name"].as_str().unwrap().to_owned();
    let read = |api: &Api, namespace: &str| {
        api.send(Method::GET, &format!("/api/v1/namespaces/{namespace}/pods/{name}/log"), "text/plain", b"")
    };
    assert_eq!(read(&own, "team"), (200, "private\n".into()));
    assert_eq!((search(&other, "team"), search(&other, "other")), (Err(Some(403)), Ok(json!([]))));
    assert_eq!((read(&other, "team").0, read(&other, "other").0), (403, 404));

    // Objects are dated to the second.
    let second = Time::now().unix_seconds();
    cluster.run(&["delete", "namespace", "team"]).succeeds();
    until("it is gone", || !cluster.api.exists("/api/v1/namespaces/team") && Time::now().unix_seconds() > second);
    cluster.apply(&namespace("team"));
    assert_eq!((search(&cluster.api, "team"), read(&cluster.api, "team").0), (Ok(json!([])), 404));
}

#[test]
fn following_goes_on_across_restarts_of_the_agent_and_the_server_with_each_line_once() {
    let mut cluster = Cluster::start(Store::Embedded, 1);
    let script =
        format!("seq 1 1000; printf 10; {}; echo 01; seq 1002 2000; {}; seq 2001 3000", gate("first"), gate("second"));
    cluster.apply(&batch("j", 1, &script));
    let follow = format!("exec {} logs j -f 2> notes", drover_e2e::binary().display());
    let mut command = cluster.sandbox.command_of("sh".as_ref(), &["-c", &follow]);
    command.env("DROVER_CONFIG", cluster.sandbox.path("server-1/kubeconfig"));
    let mut following = drover_e2e::Daemon::start(command, cluster.sandbox.path("followed"));
    following.await_output("\n1000\n");
    cluster.agent("a").kill();
    cluster.open_gate("first");
    cluster.restart_agent("a");
    following.await_output("\n2000\n");
    cluster.server.kill();
    cluster.open_gate("second");
    cluster.restart_server();
    assert!(following.await_exit().success(), "{}", cluster.read("notes"));
    assert!(following.output() == numbers(1, 3000));
}

#[test]
fn a_follower_that_falls_behind_is_told_of_the_gap_and_follows_on() {
    let mut cluster = Cluster::start(Store::Embedded, 1);
    let script = format!("echo begun; {}; seq 100000; echo >> $JOURNAL", gate("go"));
    cluster.apply(&batch("j", 1, &script).with_task(json!({"logs": {"maxFiles": 2, "maxFileSize": "64Ki"}})));
    let mut following = cluster.spawn("follow", &["logs", "j", "-f"]);
    following.await_output("begun\n");
    cluster.agent("a").signal(Signal::SIGSTOP);
    cluster.open_gate("go");
    cluster.journal.await_lines(1);
    cluster.agent("a").signal(Signal::SIGCONT);
    assert!(!following.await_exit().success());
    let output = following.output();
    assert!(output.split_once("has a gap").is_some_and(|(_, after)| after.contains("\n100000\n")), "{output:.500}");
    assert!(logs(&cluster, &["j"]).stderr.contains("its start has been rotated away"));
}

#[test]
fn a_line_of_one_stream_never_lands_inside_a_line_of_the_other() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let script = format!("printf begun; {}; echo warning >&2; {}; echo ' and ended'", gate("first"), gate("second"));
    cluster.apply(&batch("j", 1, &script));
    let mut following = cluster.spawn("follow", &["logs", "j", "-f"]);
    until("the line is begun", || logs(&cluster, &["j"]).stdout == "begun");
    cluster.open_gate("first");
    following.await_output("warning\n");
    cluster.open_gate("second");
    assert!(following.await_exit().success());
    assert_eq!([following.output(), logs(&cluster, &["j"]).succeeds()], ["warning\nbegun and ended\n"; 2]);
    assert_eq!(logs(&cluster, &["j", "--tail", "1"]).succeeds(), "begun and ended\n");
}

#[test]
fn the_previous_run_of_a_group_is_that_of_the_tasks_which_have_one() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let main = task("main", &format!("[ -e ran ] && echo again && {STAY}; touch ran; echo first; exit 1"));
    let init = task("init", "echo init").with(json!({"lifecycle": {"hook": "prestart"}}));
    cluster.apply(&job("web", "service", 1, &[main, init]).with_group(json!({"restart": {"delay": "10ms"}})));
    until("it has restarted", || logs(&cluster, &["web"]).stdout.contains("again"));
    let previous = logs(&cluster, &["web", "--previous"]).succeeds();
    assert!(previous.lines().count() == 1 && previous.ends_with("/main] first\n"), "{previous}");
}

#[test]
fn logs_are_read_by_time_and_by_run() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let script =
        format!("[ -e ran ] && echo again && {STAY}; touch ran; echo first; {}; echo crashing; exit 1", gate("go"));
    cluster.apply(&service("web", 1, &script).with_group(json!({"restart": {"delay": "10ms"}})));
    until("it has written", || logs(&cluster, &["web"]).stdout == "first\n");
    logs(&cluster, &["web", "--previous"]).fails_with("no previous run");
    cluster.open_gate("go");
    until("it has restarted", || logs(&cluster, &["web"]).stdout.ends_with("again\n"));
    assert_eq!(logs(&cluster, &["web", "--previous"]).succeeds(), "first\ncrashing\n");

    let stamped = logs(&cluster, &["web", "--timestamps", "--since", "1h"]).succeeds();
    let (times, lines): (Vec<&str>, Vec<&str>) = stamped.lines().filter_map(|line| line.split_once(' ')).unzip();
    assert!(lines == ["first", "crashing", "again"] && times.is_sorted(), "{stamped}");
    assert_eq!(logs(&cluster, &["web", "--since", times[1]]).succeeds(), "crashing\nagain\n");
    until("all of it is older", || logs(&cluster, &["web", "--since", "1s"]).succeeds().is_empty());

    let name = cluster.api.allocations("web")[0].metadata.name.clone().unwrap();
    for (query, complaint) in [
        ("sinceSeconds=1&sinceTime=2026-01-31T12:00:00Z", "either"),
        ("sinceSeconds=-1", "sinceSeconds"),
        ("sinceTime=noon", "is not a time"),
        ("cursor=nonsense", "cursor"),
    ] {
        let (code, message) =
            cluster.api.refusal(Method::GET, &format!("allocations/{name}/log?{query}"), &Value::Null);
        assert!(code == 400 && message.contains(complaint), "{query}: {code} {message}");
    }
}

#[test]
fn a_tail_reads_only_the_end_of_a_large_file() {
    let mut cluster = Cluster::start(Store::Embedded, 1);
    let job = batch("j", 1, "yes $(printf %0999d 0) | head -n 24000; echo last");
    cluster.apply_and_wait(&job.with_task(json!({"logs": {"maxFiles": 1, "maxFileSize": "32Mi"}})));
    let counters = format!("/proc/{}/io", cluster.agent("a").pid());
    let bytes_read = || {
        let text = std::fs::read_to_string(&counters).unwrap();
        text.lines().find_map(|line| line.strip_prefix("rchar: ")).unwrap().parse::<u64>().unwrap()
    };
    let before = bytes_read();
    assert_eq!(logs(&cluster, &["j", "--tail", "1"]).succeeds(), "last\n");
    let after = bytes_read();
    assert!(after - before < 6_000_000, "it has read {} bytes", after - before);
    // The counter does see a log being read.
    assert!(logs(&cluster, &["j"]).succeeds().len() > 24_000_000 && bytes_read() - after > 24_000_000);
}
