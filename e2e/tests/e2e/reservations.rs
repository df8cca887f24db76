//! Cores and devices that a task has to itself, and CPU and memory beyond what it reserves.

use drover_e2e::{has, until};
use serde_json::{Value, json};

use crate::drivers::Bench;
use crate::manifests::*;

fn allowed_cpus(pid: &str) -> String {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap().trim().into()
}

fn cores_are_a_tasks_own_while_it_runs(driver: &'static str) {
    let all = allowed_cpus("self");
    let ids: Vec<u32> = all.parse::<drover_schemas::IndexSet>().unwrap().iter().collect();
    let Some(bench) = Bench::of(driver, &["--cores", &ids[0].to_string()]).filter(|_| has("two CPUs", ids.len() > 1))
    else {
        return;
    };
    let (cluster, rest) = (&bench.cluster, drover_schemas::IndexSet::from_iter(ids[1..].iter().copied()).to_string());
    let cpus_of = |job: &str| allowed_cpus(&cluster.api.pids(job)[0].to_string());
    let staying = |name: &str| {
        bench.job(service(name, 1, &format!("echo $DROVER_CORES; {STAY}"))).with_task(json!({"killSignal": "SIGKILL"}))
    };
    let pinned = |name: &str| staying(name).with_task(json!({"resources": {"cores": 1, "cpu": null}}));
    cluster.apply_and_wait(&staying("earlier"));
    cluster.apply_and_wait(&pinned("pinned"));
    cluster.apply_and_wait(&staying("later"));
    assert_eq!([cpus_of("pinned"), cpus_of("later")], [ids[0].to_string(), rest.clone()]);
    until("it has said which", || bench.logs("pinned") == format!("{}\n", ids[0]));
    until("the earlier task has made way", || cpus_of("earlier") == rest);

    cluster.apply(&pinned("second"));
    until("it says what it lacks", || cluster.run(&["why", "second"]).stdout.contains("cores (needs 1)"));
    cluster.run(&["delete", "job", "second", "pinned"]).succeeds();
    until("the core is shared again", || cpus_of("earlier") == all && cpus_of("later") == all);
}

#[test]
fn a_process_has_its_cores_to_itself() {
    cores_are_a_tasks_own_while_it_runs("exec");
}

#[test]
fn a_container_has_its_cores_to_itself() {
    cores_are_a_tasks_own_while_it_runs("docker");
}

#[test]
fn only_the_task_that_claims_a_device_sees_it() {
    for driver in ["exec", "docker"] {
        let Some(dir) = drover_e2e::has_root().then(|| tempfile::tempdir_in("/dev").unwrap()) else { return };
        let [first, second] = ["first", "second"].map(|name| dir.path().join(name).display().to_string());
        // Each is another /dev/zero, for the group 4242 alone.
        let make = "for path; do mknod -m 660 $path c 1 5; chgrp 4242 $path; done";
        drover_e2e::Ran::of(std::process::Command::new("sh").args(["-ec", make, "sh", &first, &second]), b"")
            .succeeds();
        let declared = [format!("acme/gpu/a={first}"), format!("acme/gpu/b={second}"), "acme/gpu/c=/dev/absent".into()];
        let Some(bench) = Bench::of(driver, &Vec::from_iter(declared.iter().flat_map(|it| ["--device", it]))) else {
            return;
        };
        let script =
            format!("head -c 3 $DROVER_DEVICES < /dev/null | wc -c; ls {} 2> /dev/null; true", dir.path().display());
        let claiming = |name: &str, devices: Value| {
            bench.job(batch(name, 1, &script)).with_task(json!({"resources": {"devices": devices}}))
        };
        bench.cluster.apply_and_wait(&claiming("holder", json!([{"name": "acme/gpu/b"}])));
        bench.cluster.apply_and_wait(&claiming("other", json!([])));
        assert_eq!([bench.logs("holder"), bench.logs("other")], ["3\nsecond\n", "0\n"], "{driver}");
        assert!(bench.cluster.run(&["describe", "node", "a"]).succeeds().contains("/dev/absent"));
    }
}

#[test]
fn a_task_may_exceed_what_it_reserves_where_it_says_so() {
    for driver in ["exec", "docker"] {
        let Some(bench) = Bench::of(driver, &[]) else { return };
        let loose = json!({"config": {"cpuHardLimit": false}, "resources": {"cpu": "1m", "memory": "8Mi", "memoryMax": "128Mi"}});
        // Held to a thousandth of a core, this would take minutes.
        let script = "i=0; while [ $i -lt 100000 ]; do i=$((i + 1)); done; dd if=/dev/zero of=/dev/null bs=48M count=1";
        bench.cluster.apply_and_wait(&bench.job(batch("j", 1, script)).with_task(loose).with_group(once()));
    }
}
