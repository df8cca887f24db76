//! What the `exec` driver keeps from a task, and the limits that it shares with `docker`.

use drover_e2e::{Cluster, Store, has_root, processes, until};
use nix::sys::signal::Signal;
use procfs::process::Process;
use serde_json::json;

use crate::drivers::Bench;
use crate::manifests::*;

#[test]
fn a_task_sees_a_read_only_system_and_nothing_of_its_neighbours() {
    let Some(bench) = Bench::of("exec", &[]) else { return };
    bench.cluster.apply_and_wait(&bench.job(service("neighbour", 1, STAY)));
    let script = r#"id -u; echo $$; grep -E '^(CapEff|CapBnd|NoNewPrivs|Seccomp):' /proc/self/status | tr -d '\t0'
        for path in /usr/file /etc/file /file /dev/zero /proc/sys/kernel/hostname; do touch $path 2>/dev/null && echo wrote $path; done
        for path in $SANDBOX /proc/1/root/etc /root /sys /var; do ls $path >/dev/null 2>&1 && echo saw $path; done
        grep -l sleep /proc/[0-9]*/comm; unshare --user true 2>/dev/null && echo unshared
        touch file local/file ../alloc/file /tmp/file /dev/shm/file && echo own > /dev/stdout"#;
    for (user, uid) in [(json!(null), 65534), (json!("root"), 0)] {
        bench
            .cluster
            .apply_and_wait(&bench.job(batch("look", 1, script)).with_task(json!({"user": user})).with_group(once()));
        assert_eq!(bench.logs("look"), format!("{uid}\n2\nCapEff:\nCapBnd:\nNoNewPrivs:1\nSeccomp:2\nown\n"));
    }

    let main = bench.cluster.api.pids("neighbour")[0];
    for namespace in ["mnt", "pid", "ipc"] {
        let [own, hosts] =
            [main, std::process::id()].map(|pid| std::fs::read_link(format!("/proc/{pid}/ns/{namespace}")).unwrap());
        assert_ne!(own, hosts);
    }
    processes::send(processes::parent(main).unwrap(), Signal::SIGKILL);
    bench
        .cluster
        .api
        .await_allocation("neighbour", "runs again", |it| it.status.tasks[0].pid.is_some_and(|pid| pid != main));
    assert!(!processes::is_alive(main));
}

#[test]
fn a_data_folder_within_the_systems_folders_is_hidden() {
    if !has_root() {
        return;
    }
    let mut cluster = Cluster::start(Store::Embedded, 0);
    let set_up = "mount -t tmpfs none /usr/local; touch /usr/local/seen";
    cluster.add_agent_after("a", set_up, &["--drivers", "exec", "--data-dir", "/usr/local/drover data"]);
    let script = "test -e /usr/local/seen && ! touch /usr/local/seen && ! test -e '/usr/local/drover data/state'";
    cluster.apply_and_wait(
        &batch("look", 1, script).with_task(json!({"driver": "exec", "user": "0:0"})).with_group(once()),
    );
}

/// The folder of the cgroup that governs a process's CPU.
pub fn cpu_cgroup(pid: u32) -> String {
    let groups = Process::new(pid.cast_signed()).unwrap().cgroups().unwrap().0;
    let v1 = groups.iter().find(|group| group.controllers.iter().any(|name| name == "cpu"));
    v1.map_or_else(
        || format!("/sys/fs/cgroup{}", groups[0].pathname),
        |group| format!("/sys/fs/cgroup/cpu{}", group.pathname),
    )
}

fn limits_hold(bench: Bench) {
    let greedy = bench
        .job(batch("greedy", 1, "x=x; while :; do x=$x$x; done"))
        .with_task(json!({"resources": {"memory": "32Mi"}}));
    bench.cluster.try_apply(&greedy.with_group(once()), &["--wait"]).fails_with("out of memory at its limit of 32Mi");

    let forks = bench
        .job(batch("forks", 1, "for n in $(seq 40); do sleep 5 & done"))
        .with_task(json!({"config": {"pidsLimit": 20}}));
    bench.cluster.try_apply(&forks.with_group(once()), &["--wait"]).fails_with("exited with code");
    assert!(bench.cluster.run(&["logs", "forks"]).succeeds().contains("fork"));

    bench.cluster.apply_and_wait(
        &bench
            .job(service("busy", 1, "while :; do :; done"))
            .with_task(json!({"config": {"cpuHardLimit": true}, "resources": {"cpu": "50m"}, "killTimeout": "0s"})),
    );
    let dir = cpu_cgroup(bench.cluster.api.pids("busy")[0]);
    until("the kernel throttles it", || {
        !std::fs::read_to_string(format!("{dir}/cpu.stat")).unwrap().contains("nr_throttled 0\n")
    });
    bench.cluster.run(&["stop", "busy", "--wait"]).succeeds();
    assert!(!std::path::Path::new(&dir).exists(), "its cgroup goes with it");
}

#[test]
fn limits_hold_for_exec() {
    Bench::of("exec", &[]).into_iter().for_each(limits_hold);
}

#[test]
fn limits_hold_for_docker() {
    Bench::of("docker", &[]).into_iter().for_each(limits_hold);
}

#[test]
fn a_host_that_cannot_isolate_says_why_and_runs_nothing_without() {
    if !has_root() {
        return;
    }
    let mut cluster = Cluster::start(Store::Embedded, 0);
    let read_only = "for point in $(findmnt -nlo TARGET -t cgroup,cgroup2); do mount -o remount,bind,ro $point; done";
    cluster.add_agent_after("a", read_only, &["--drivers", "raw_exec,exec"]);
    let node = cluster.api.node("a").status;
    assert!(
        !node.drivers["exec"].healthy && node.drivers["exec"].message.contains("Read-only file system"),
        "{node:?}"
    );
    cluster.apply(&batch("isolated", 1, "true").with_task(json!({"driver": "exec"})));
    cluster.api.await_job("isolated", "is turned away", |job| {
        job.status.groups[0].message.contains("the driver exec rules out 1")
    });
    cluster.apply_and_wait(&batch("plain", 1, "true"));
}

#[test]
fn neither_its_working_folder_nor_a_volumes_place_leads_through_proc_to_the_host() {
    let Some(bench) = Bench::of("exec", &["--host-volume", "v=/usr/share"]) else { return };
    let starting_in = |folder: &str| {
        bench.job(batch("j", 1, "pwd")).with_task(json!({"config": {"workDir": folder}})).with_group(once())
    };
    bench.cluster.apply_and_wait(&starting_in("/tmp"));
    assert_eq!(bench.logs("j"), "/tmp\n");
    bench.cluster.try_apply(&starting_in("/proc/1/root"), &["--wait"]).fails_with("cannot enter /proc/1/root");
    let mounted = mounting(starting_in("/"), json!({"source": "v", "readOnly": true}), "/proc/1/root$SANDBOX/planted");
    bench.cluster.try_apply(&mounted, &["--wait"]).fails_with("nothing can be mounted in /proc");
    assert!(!bench.cluster.sandbox.path("planted").exists());
}
