//! One contract for the three drivers.

use drover_e2e::docker::{Image, has_docker};
use drover_e2e::{Cluster, Ran, Store, has_root, until};
use drover_schemas::JobPhase;
use serde_json::{Value, json};

use crate::manifests::*;

// The cluster is dropped first.
pub struct Bench {
    pub cluster: Cluster,
    pub image: Option<Image>,
    driver: &'static str,
}

impl Bench {
    pub fn of(driver: &'static str, flags: &[&str]) -> Option<Self> {
        if (driver == "exec" && !has_root()) || (driver == "docker" && !has_docker()) {
            return None;
        }
        let (mut cluster, image) =
            (Cluster::start(Store::Embedded, 0), (driver == "docker").then(|| Image::build(None)));
        cluster.add_agent("a", &[&["--drivers", driver], flags].concat());
        // Its first probe can time out on a machine that is busy with other tests.
        until("the driver works", || cluster.api.node("a").status.drivers[driver].healthy);
        Some(Self { cluster, image, driver })
    }

    /// With this driver for each task of the first group.
    pub fn job(&self, mut job: Value) -> Value {
        let own = json!({"driver": self.driver, "config": {"image": self.image.as_ref().map(|it| &it.name)}, "resources": {"cpu": 1}});
        job["spec"]["groups"][0]["tasks"]
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .for_each(|task| json_patch::merge(task, &own));
        job
    }

    pub fn logs(&self, job: &str) -> String {
        self.cluster.run(&["logs", job, "--task", "main", "--stdout"]).stdout
    }

    pub fn await_log(&self, job: &str, text: &str) {
        until(&format!("{job} says {text:?}"), || self.logs(job).contains(text));
    }

    /// Makes a file in the shared folder of the one allocation that has one.
    pub fn open_gate(&self, name: &str) {
        let allocation = self.cluster.sandbox.path("a/allocs").read_dir().unwrap().next().unwrap().unwrap();
        std::fs::write(allocation.path().join("alloc").join(name), "").unwrap();
    }
}

pub fn shared_gate(name: &str) -> String {
    format!("until [ -e $DROVER_ALLOC_DIR/{name} ]; do sleep 0.02; done")
}

macro_rules! contract {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn raw_exec() {
                super::Bench::of("raw_exec", &[]).into_iter().for_each(super::$test);
            }

            #[test]
            fn exec() {
                super::Bench::of("exec", &[]).into_iter().for_each(super::$test);
            }

            #[test]
            fn docker() {
                super::Bench::of("docker", &[]).into_iter().for_each(super::$test);
            }
        }
    )*};
}

contract!(
    a_task_has_its_folders_output_and_exit_code,
    a_stop_signals_then_kills_all_that_was_started,
    a_run_is_adopted_and_collected_with_every_line_of_its_log,
    exec_and_usage_reach_a_running_task,
);

fn a_task_has_its_folders_output_and_exit_code(bench: Bench) {
    let first = task("first", "echo shared > $DROVER_ALLOC_DIR/note").with(json!({"lifecycle": {"hook": "prestart"}}));
    let script = "cat $DROVER_ALLOC_DIR/note; echo $DROVER_JOB $V > $DROVER_TASK_DIR/own; cp $DROVER_TASK_DIR/own $DROVER_SECRETS_DIR
        cat $DROVER_SECRETS_DIR/own; echo oops > /dev/stderr; exit 7";
    let tasks = [task("main", script).with(json!({"env": {"V": "1.10"}})), first];
    bench
        .cluster
        .try_apply(&bench.job(job("j", "batch", 1, &tasks)).with_group(once()), &["--wait"])
        .fails_with("exited with code 7");
    assert_eq!(bench.logs("j"), "shared\nj 1.10\n");
    assert_eq!(bench.cluster.run(&["logs", "j", "--task", "main", "--stderr"]).succeeds(), "oops\n");

    let missing = bench.job(batch("missing", 1, "")).with_task(json!({"config": {"command": "no-such-program"}}));
    bench.cluster.try_apply(&missing.with_group(once()), &["--wait"]).fails_with("no-such-program");
    assert!(
        bench.cluster.run(&["describe", "allocs", "-l", "drover.dev/job=missing"]).succeeds().contains("not found")
    );
    let slow = bench.job(batch("slow", 1, STAY)).with_task(json!({"timeout": "200ms", "killTimeout": "100ms"}));
    bench.cluster.try_apply(&slow.with_group(once()), &["--wait"]).fails_with("ran past its timeout");
    assert!(bench.image.iter().all(|image| image.containers().is_empty()));
}

fn a_stop_signals_then_kills_all_that_was_started(bench: Bench) {
    let script = r#"trap 'echo asked' USR1; (setsid sh -c 'trap "" USR1; echo ready; exec sleep 600' &)
        while :; do sleep 0.05; done"#;
    bench
        .cluster
        .apply(&bench.job(service("j", 1, script)).with_task(json!({"killSignal": "SIGUSR1", "killTimeout": "3s"})));
    bench.await_log("j", "ready");
    assert!(bench.cluster.sandbox.task_processes().len() >= 2);
    bench.cluster.run(&["stop", "j", "--wait"]).succeeds();
    assert_eq!(bench.cluster.sandbox.task_processes(), [0; 0]);
    assert_eq!(
        (&*bench.logs("j"), bench.cluster.api.allocations("j")[0].status.tasks[0].exit_code),
        ("ready\nasked\n", Some(137))
    );
}

fn a_run_is_adopted_and_collected_with_every_line_of_its_log(mut bench: Bench) {
    let script =
        format!("seq 1 3000; {}; seq 3001 6000; {}; seq 6001 9000", shared_gate("second"), shared_gate("third"));
    bench.cluster.apply(&bench.job(batch("j", 1, &script)));
    bench.await_log("j", "\n3000\n");
    let pids =
        drover_e2e::eventually("it is reported", || Some(bench.cluster.api.pids("j")).filter(|pids| !pids.is_empty()));
    bench.cluster.agent("a").kill();
    bench.open_gate("second");
    bench.cluster.restart_agent("a");
    bench.await_log("j", "\n6000\n");
    assert_eq!(bench.cluster.api.pids("j"), pids);

    bench.cluster.agent("a").kill();
    bench.open_gate("third");
    until("it has ended", || bench.cluster.sandbox.task_processes().is_empty());
    bench.cluster.restart_agent("a");
    bench.cluster.api.await_phase("j", JobPhase::Complete);
    assert!(bench.logs("j") == (1..=9000).map(|number| format!("{number}\n")).collect::<String>());
}

fn exec_and_usage_reach_a_running_task(bench: Bench) {
    let script = "echo mine > $DROVER_TASK_DIR/file; id -u; while :; do :; done";
    bench.cluster.apply_and_wait(
        &bench.job(service("j", 1, script)).with_task(json!({"resources": {"cpu": "200m"}, "killSignal": "SIGKILL"})),
    );
    bench.await_log("j", "\n");
    let exec = |flags: &[&str], script: &str, input: &[u8]| {
        Ran::of(bench.cluster.command(&["exec", "j"]).args(flags).args(["--", "sh", "-c", script]), input)
    };
    let ran = exec(
        &[],
        "id -u; cat $DROVER_TASK_DIR/file; wc -c; echo $DROVER_JOB >&2; test -t 0 || exit 9",
        &vec![b'x'; 2_000_000],
    );
    assert_eq!((ran.code, ran.stdout, &*ran.stderr), (Some(9), format!("{}mine\n2000000\n", bench.logs("j")), "j\n"));
    assert!(
        exec(&["--tty"], "test -t 0 && test -t 1 && read word && echo got $word", b"this\n")
            .succeeds()
            .ends_with("got this\r\n")
    );

    let path = format!("allocations/{}/usage", bench.cluster.api.running("j")[0].metadata.name.as_ref().unwrap());
    until("its use shows", || {
        let usage: drover_schemas::protocol::Usage = serde_json::from_value(bench.cluster.api.get(&path)).unwrap();
        (20..1200).contains(&usage.cpu.0) && (20_000..50_000_000).contains(&usage.memory.0)
    });

    let mut waiting = bench.cluster.spawn("exec", &["exec", "j", "sh", "-c", "echo inside; exec sleep 600"]);
    waiting.await_output("inside");
    bench.cluster.run(&["stop", "j", "--wait"]).succeeds();
    assert!(!waiting.await_exit().success());
    until("the command has gone with the task", || bench.cluster.sandbox.task_processes().is_empty());
    bench.cluster.run(&["exec", "j", "true"]).fails_with("no such task of job/j is running");
}
