//! Failures that operators of other orchestrators have met.

use std::path::{Path, PathBuf};

use drover_e2e::{Cluster, Proxy, Relay, Store, has_root, processes, until};
use drover_schemas::{Allocation, AllocationPhase, Condition, JobPhase};
use http::Method;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::manifests::*;

fn uid(allocation: &Allocation) -> &str {
    allocation.metadata.uid.as_deref().unwrap()
}

fn record(cluster: &Cluster, allocation: &Allocation) -> PathBuf {
    cluster.sandbox.path(&format!("a/state/{}.json", uid(allocation)))
}

fn garble(path: &Path) {
    let mut bytes = std::fs::read(path).unwrap();
    let digit = bytes.iter().rposition(|byte| matches!(byte, b'1'..=b'8')).unwrap();
    bytes[digit] += 1;
    std::fs::write(path, bytes).unwrap();
}

fn truncate(path: &Path) {
    std::fs::File::options().write(true).open(path).unwrap().set_len(20).unwrap();
}

#[test]
fn an_agent_starts_from_any_damaged_state_and_poststop_runs_once() {
    let mut cluster = Cluster::start(Store::Embedded, 1);
    cluster.apply_and_wait(&service("bystander", 1, STAY));
    let bystander = cluster.api.pids("bystander");
    type Damage = fn(record: &Path, runs: &Path);
    let damages: [(&str, Damage); 10] = [
        ("none", |_, _| ()),
        ("record-removed", |record, _| std::fs::remove_file(record).unwrap()),
        ("record-truncated", |record, _| truncate(record)),
        ("record-garbled", |record, _| garble(record)),
        ("format-garbled", |record, _| {
            std::fs::write(
                record,
                std::fs::read_to_string(record).unwrap().replacen("\"format\":1", "\"format\":3", 1),
            )
            .unwrap();
        }),
        ("record-a-folder", |record, _| {
            std::fs::remove_file(record).and_then(|()| std::fs::create_dir(record)).unwrap()
        }),
        ("run-garbled", |_, runs| garble(&runs.join("main.1.launched"))),
        ("socket-removed", |_, runs| std::fs::remove_file(runs.join("main.1.sock")).unwrap()),
        ("identity-garbled", |record, _| garble(&record.ancestors().nth(2).unwrap().join("identity.json"))),
        ("copy-truncated", |record, _| truncate(&record.ancestors().nth(2).unwrap().join("identity.copy.json"))),
    ];
    for (name, damage) in damages {
        let clean = task("clean", "test -e ../alloc/left && echo $DROVER_JOB >> $JOURNAL")
            .with(json!({"lifecycle": {"hook": "poststop"}}));
        cluster.apply(&job(
            name,
            "service",
            1,
            &[task("main", &format!("touch ../alloc/left; echo up; {STAY}")), clean],
        ));
        until("it is up", || cluster.run(&["logs", name]).stdout.contains("up") && !cluster.api.pids(name).is_empty());
        let (allocation, pid) = (cluster.api.running(name).remove(0), cluster.api.pids(name)[0]);
        cluster.agent("a").kill();
        cluster.run(&["stop", name]).succeeds();
        damage(&record(&cluster, &allocation), &cluster.sandbox.path("a/runs").join(uid(&allocation)));
        let state = cluster.run(&["agent-state", "a"]).succeeds();
        assert!(
            state.contains("bystander-main-0")
                && state.contains("unreadable") != ["none", "socket-removed"].contains(&name),
            "{name}: {state}"
        );

        cluster.restart_agent("a");
        cluster.api.await_phase(name, JobPhase::Stopped);
        assert!(!processes::is_alive(pid), "{name}");
        assert_eq!(cluster.journal.lines().iter().filter(|line| *line == name).count(), 1, "{name}");
        assert_eq!(cluster.api.pids("bystander"), bystander, "{name}");
        cluster.run(&["delete", "job", name]).succeeds();
        until("its files are gone", || !record(&cluster, &allocation).exists());
    }
    assert!(processes::is_alive(bystander[0]));
    assert_eq!(cluster.sandbox.path("a/damaged").read_dir().unwrap().count(), 7, "damaged files are kept");
    assert!(cluster.api.node("a").status.conditions.get(Condition::DEGRADED).unwrap().message.contains("set aside"));
}

/// Has the server forget a job with one allocation, without its agent's consent.
fn forget(cluster: &Cluster, job: &str) {
    let path = format!("allocations/{}", cluster.api.running(job)[0].metadata.name.as_ref().unwrap());
    cluster.run(&["delete", "job", job, "--no-wait"]).succeeds();
    cluster.api.call(Method::PATCH, &path, &json!({"metadata": {"finalizers": null}}));
    until("the server has forgotten it", || !cluster.api.exists(&path));
}

#[test]
fn an_agent_without_any_file_of_a_forgotten_task_ends_it_and_spares_other_nodes() {
    let mut cluster = Cluster::start(Store::Embedded, 1);
    cluster.apply_and_wait(&service("forgotten", 1, STAY));
    cluster.add_agent("b", &[]);
    let elsewhere = json!({"constraints": [{"key": "drover.dev/name", "operator": "In", "values": ["b"]}]});
    cluster.apply_and_wait(&service("neighbour", 1, STAY).with_group(elsewhere));
    let [forgotten, neighbour] = ["forgotten", "neighbour"].map(|job| cluster.api.pids(job)[0]);
    let supervisor = processes::parent(forgotten).unwrap();
    cluster.agent("a").kill();
    forget(&cluster, "forgotten");
    for folder in ["a/state", "a/runs", "a/allocs"] {
        std::fs::remove_dir_all(cluster.sandbox.path(folder)).unwrap();
    }

    cluster.restart_agent("a");
    until("it is gone, with its supervisor", || ![forgotten, supervisor].into_iter().any(processes::is_alive));
    assert!(processes::is_alive(neighbour));
}

#[test]
fn without_its_records_an_agent_adopts_what_runs_and_ends_what_nobody_wants() {
    let mut cluster = Cluster::start(Store::Embedded, 1);
    cluster.apply_and_wait(&json!([
        service("wanted", 1, STAY),
        service("unwanted", 1, STAY),
        service("newer", 1, STAY)
    ]));
    let [wanted, unwanted, newer] = ["wanted", "unwanted", "newer"].map(|job| cluster.api.pids(job)[0]);
    cluster.agent("a").kill();
    let [first, second, third] =
        ["wanted", "unwanted", "newer"].map(|job| record(&cluster, &cluster.api.running(job)[0]));
    [first, second].iter().for_each(|path| std::fs::remove_file(path).unwrap());
    std::fs::write(&third, r#"{"format": 2}"#).unwrap();
    forget(&cluster, "unwanted");

    cluster.restart_agent("a");
    until("the unwanted task is gone", || !processes::is_alive(unwanted));
    until("the wanted one is adopted", || cluster.run(&["exec", "wanted", "true"]).code == Some(0));
    assert!(cluster.api.pids("wanted") == [wanted] && processes::is_alive(newer));
    assert_eq!(std::fs::read_to_string(third).unwrap(), r#"{"format": 2}"#);
    assert!(
        cluster.api.node("a").status.conditions.get(Condition::DEGRADED).unwrap().message.contains("it has format 2")
    );
}

/// `/etc/passwd` is a pipe that nobody writes, and `hung` a file system whose server never answers.
const HANGS: &str =
    "mkdir hung; exec 9<>/dev/fuse; mount -i -t fuse -o fd=9,rootmode=40000,user_id=0,group_id=0 hung hung
    mkfifo pipe; mount --bind pipe /etc/passwd";

#[test]
fn a_hung_step_is_named_fails_at_its_deadline_and_delays_no_other() {
    if !has_root() {
        return;
    }
    let mut cluster = Cluster::start(Store::Embedded, 0);
    cluster.add_agent_after("a", HANGS, &["--cpu", "100", "--memory", "1Ti"]);
    let hung = |name: &str, count| {
        service(name, count, STAY).with_group(json!({"startDeadline": "10s", "reschedule": {"delay": "100ms"}}))
    };
    // Until its first list is through, the agent would take the links below for leftovers of its own.
    cluster.apply_and_wait(&batch("first", 1, "true"));
    // Their folders can be made to hang only once they have uids.
    cluster.agent("a").signal(Signal::SIGSTOP);
    cluster.apply(&hung("folders", 100));
    until("they are placed", || cluster.api.allocations("folders").len() == 100);
    for allocation in cluster.api.allocations("folders") {
        std::os::unix::fs::symlink(
            cluster.sandbox.path("hung"),
            cluster.sandbox.path("a/allocs").join(uid(&allocation)),
        )
        .unwrap();
    }
    cluster.apply(&hung("user", 1).with_task(json!({"user": "www-data"})));
    cluster.apply(&hung("launch", 1).with_task(json!({"config": {"command": "$SANDBOX/hung/program"}})));
    cluster.apply(&batch("other", 1, "echo other >> $JOURNAL"));
    cluster.agent("a").signal(Signal::SIGCONT);

    let steps = [
        ("folders", "Preparing", "its folders"),
        ("user", "LookingUpUser", "\"www-data\""),
        ("launch", "Launching", "its process"),
    ];
    cluster.journal.await_lines(1);
    for (job, reason, _) in steps {
        let waiting = cluster.api.await_allocation(job, "names its step", |it| it.status.reason == reason);
        assert!(waiting.spec.serial == 1 && waiting.status.deadline.is_some(), "the other ran while this one hung");
    }
    for (job, _, step) in steps {
        let failed = cluster.api.await_allocation(job, "fails", |it| it.status.phase == AllocationPhase::Failed).status;
        assert!(failed.reason == "StartDeadline" && failed.message.contains(step), "{failed:?}");
        cluster.api.await_allocation(job, "is replaced on the same node", |it| it.spec.serial > 1);
    }
    cluster.api.await_job("folders", "runs beside a hundred hung threads", |job| job.status.groups[0].running == 100);
    for job in ["user", "launch", "folders"] {
        cluster.run(&["stop", job, "--wait"]).succeeds();
    }
}

/// A stand-in for `/proc` and `/sys`, without cgroups.
fn write_host(cluster: &Cluster, files: &[(&str, &str)]) {
    for (path, content) in files {
        let path = cluster.sandbox.path("host").join(path);
        std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, content)).unwrap();
    }
}

#[test]
fn an_agent_starts_on_an_odd_host_and_says_what_is_missing() {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    let cpus = [("proc/self/status", "Cpus_allowed_list:\t41,63"), ("sys/devices/system/cpu/online", "0-1")];
    write_host(&cluster, &[&cpus[..], &[("sys/devices/system/node/node0/cpulist", "0-63,200")]].concat());
    let args =
        ["agent", "--data-dir", "a", "--name", "a", "--server", &cluster.url, "--token-file", "server-1/join-token"];
    let mut agent = cluster.sandbox.command(&args);
    agent.args(["--drivers", "raw_exec", "--host-root", "host", "--advertise", "lo"]);
    cluster.add_agent_as("a", agent);
    let status = cluster.api.node("a").status;
    assert_eq!(
        (status.capacity.cpu.0, &*status.host.numa["0"].to_string(), &*status.host.addresses[0]),
        (1900, "41,63", "127.0.0.1")
    );
    assert!(
        status.host.cgroups.starts_with("unavailable")
            && status.conditions.get(Condition::DEGRADED).unwrap().message.contains("give --memory")
    );
    cluster.apply_and_wait(&batch("j", 1, "true"));
}

#[test]
fn after_a_reboot_a_pid_alone_identifies_nothing_and_the_group_decides_what_runs_again() {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    write_host(&cluster, &[("proc/sys/kernel/random/boot_id", "first")]);
    cluster.add_agent("a", &["--host-root", "host"]);
    // The first run outlives the "reboot" without a trace of Drover, and so plays a stranger that has got its pid.
    let script = "echo $DROVER_JOB >> $JOURNAL; mkdir $SANDBOX/ran-$DROVER_JOB || exit 0; exec env -i DROVER_TASK=x AT=$SANDBOX sleep 600";
    for (name, replace) in [("again", true), ("never", false)] {
        cluster.apply(
            &batch(name, 1, script)
                .with_group(json!({"disconnect": {"replace": replace}, "reschedule": {"delay": "100ms"}})),
        );
        cluster.api.await_phase(name, JobPhase::Running);
    }
    let strangers = [cluster.api.pids("again"), cluster.api.pids("never")].concat();
    until("they are strangers", || {
        strangers.iter().all(|pid| std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap() == "sleep\n")
    });
    cluster.agent("a").kill();
    let supervisors = strangers.iter().filter_map(|pid| processes::parent(*pid));
    supervisors.for_each(|supervisor| processes::send(supervisor, Signal::SIGKILL));
    write_host(&cluster, &[("proc/sys/kernel/random/boot_id", "second")]);
    cluster.restart_agent("a");

    cluster.api.await_phase("again", JobPhase::Complete);
    assert!(cluster.api.await_phase("never", JobPhase::Failed).status.groups[0].message.contains("the node restarted"));
    assert_eq!(cluster.journal.sorted(), ["again", "again", "never"]);
    assert!(strangers.into_iter().all(processes::is_alive));
}

#[test]
fn a_dead_stream_is_replaced_and_disturbs_no_task() {
    let mut cluster = Cluster::start_with(Store::Embedded, 0, &["--node-timeout", "1m"]);
    let proxy = Proxy::before(&cluster);
    let relay = Relay::to(&proxy.url);
    cluster.add_agent("a", &["--server", &relay.address.to_string(), "--token-file", "proxy-token"]);
    cluster.apply_and_wait(&json!([service("steady", 1, STAY), service("changing", 1, STAY)]));
    let steady = cluster.api.pids("steady");

    // The watch stalls in the middle of an object, and so does its retry, while heartbeats flow.
    proxy.stall_watches(2);
    cluster.apply(&service("changing", 3, STAY).with_task(json!({"env": {"V": 2}})));
    cluster.api.call(
        Method::PATCH,
        "/apis/drover.dev/v1/nodes/a",
        &json!({"metadata": {"labels": {"changed": "yes"}}}),
    );
    cluster.run(&["scale", "changing", "2", "--wait", "--timeout", "60s"]).succeeds();
    assert_eq!(proxy.stalls_left(), 0);

    // The whole connection falls silent, and is never closed.
    relay.silence(true);
    cluster.run(&["stop", "changing"]).succeeds();
    cluster.agent("a").await_output("did not answer");
    relay.silence(false);
    cluster.api.await_phase("changing", JobPhase::Stopped);
    assert_eq!((cluster.api.pids("steady"), cluster.sandbox.task_processes()), (steady.clone(), steady));
}

#[test]
fn a_batch_task_runs_once_wherever_its_agent_is_killed() {
    let mut cluster = Cluster::start(Store::Embedded, 1);
    let moments = ["unacknowledged", "before-launch", "running", "unreported", "reported", "stale-record", "no-record"];
    for (moment, is_server_up) in moments.into_iter().flat_map(|moment| [(moment, true), (moment, false)]) {
        let name = &format!("{moment}-{is_server_up}");
        let (begin, end) = (format!("{name}-begin"), format!("{name}-end"));
        let first = task("first", &gate(&begin)).with(json!({"lifecycle": {"hook": "prestart"}}));
        let main = task("main", &format!("echo $DROVER_JOB >> $JOURNAL; {}", gate(&end)));
        if moment == "unacknowledged" {
            cluster.agent("a").signal(Signal::SIGSTOP);
        }
        cluster.apply(&job(name, "batch", 1, &[main, first]));
        let placed = cluster
            .api
            .await_allocation(name, "is under way", |it| moment == "unacknowledged" || it.status.acknowledged);
        let mut earlier = Vec::new();
        if !["unacknowledged", "before-launch"].contains(&moment) {
            cluster.open_gate(&begin);
            cluster.api.await_phase(name, JobPhase::Running);
            earlier = std::fs::read(record(&cluster, &placed)).unwrap();
        }
        match moment {
            "unreported" | "no-record" => {
                cluster.agent("a").signal(Signal::SIGSTOP);
                cluster.open_gate(&end);
                until("it has ended", || cluster.sandbox.task_processes().is_empty());
            }
            "reported" | "stale-record" => {
                cluster.open_gate(&end);
                cluster.api.await_phase(name, JobPhase::Complete);
            }
            _ => {}
        }
        cluster.agent("a").kill();
        match moment {
            "stale-record" => std::fs::write(record(&cluster, &placed), earlier).unwrap(),
            "no-record" => std::fs::remove_file(record(&cluster, &placed)).unwrap(),
            _ => {}
        }
        if !is_server_up {
            cluster.server.kill();
            cluster.agent("a").restart();
            cluster.agent("a").await_output("cannot reach");
            cluster.restart_server();
        } else {
            cluster.agent("a").restart();
        }
        [begin, end].iter().for_each(|gate| cluster.open_gate(gate));
        cluster.api.await_phase(name, JobPhase::Complete);
        let [allocation] = &cluster.api.allocations(name)[..] else { panic!("{name} was placed again") };
        assert_eq!(
            (allocation.status.phase, allocation.status.tasks[0].exit_code),
            (AllocationPhase::Complete, Some(0)),
            "{name}"
        );
        // A second run would have begun by the time that other work is through.
        cluster.apply_and_wait(&batch("after", 1, &format!("true {name}")));
        assert_eq!(cluster.journal.lines().iter().filter(|line| *line == name).count(), 1, "{name}");
    }
}
