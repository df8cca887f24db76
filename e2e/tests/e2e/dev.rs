//! `drover dev`, and the examples in `manifests/`.

use std::io::{Read, Write};
use std::net::TcpStream;

use drover_e2e::{Api, Daemon, Ran, Sandbox, eventually, processes, repository, until};
use nix::sys::signal::Signal;

use crate::manifests::*;

const GREETED: &str = "Ctrl-C here stops";

fn dev(sandbox: &Sandbox, flags: &[&str]) -> (Daemon, Api) {
    let listen = format!("{}:17646", drover_e2e::own_address());
    let mut dev = sandbox.daemon("dev", &[&["dev", "--listen", &listen], flags].concat());
    dev.await_output(GREETED);
    assert!(dev.output().contains(&format!("listening on https://{listen}")), "{}", dev.output());
    (dev, Api::from_kubeconfig(&sandbox.path("state/drover/dev/kubeconfig")))
}

fn pages(api: &Api, job: &str) -> Vec<String> {
    let fetch = |port: u16| {
        let (mut stream, mut answer) = (TcpStream::connect(("127.0.0.1", port)).ok()?, String::new());
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut answer)).ok()?;
        Some(answer.strip_prefix("HTTP/1.0 200")?.split_once("\r\n\r\n")?.1.to_owned())
    };
    api.running(job).iter().map(|it| eventually("it answers HTTP", || fetch(it.spec.ports["http"]))).collect()
}

#[test]
fn every_example_runs() {
    let (sandbox, examples) = (Sandbox::create(), repository().join("manifests"));
    // It offers what the host has, so that the examples are known to fit on a small one.
    let (dev, api) = dev(&sandbox, &["-f", examples.to_str().unwrap()]);
    assert!(!dev.output().contains("error"), "{}", dev.output());
    assert_eq!(api.items("jobs").len(), examples.read_dir().unwrap().count());

    let web = pages(&api, "web");
    assert!(web[0].contains("Directory listing") && web[1].starts_with("Hello from web-frontend-0-"), "{web:?}");
    assert!(
        api.running("web")
            .iter()
            .all(|it| dev.output().contains(&format!("http://127.0.0.1:{}", it.spec.ports["http"])))
    );
    assert!(sandbox.run(&["logs", "sums"]).succeeds().contains("the sum of 3001 to 4000 is 3500500"));

    assert_eq!(pages(&api, "rolling"), ["version 1.0\n"; 3]);
    let changed =
        std::fs::read_to_string(examples.join("rolling-update.yaml")).unwrap().replace("VERSION: 1.0", "VERSION: 1.10");
    Ran::of(&mut sandbox.command(&["apply", "-f", "-", "--wait"]), changed.as_bytes()).succeeds();
    assert_eq!(pages(&api, "rolling"), ["version 1.10\n"; 3]);
}

#[test]
fn a_crash_leaves_the_tasks_running_and_ctrl_c_leaves_nothing() {
    let sandbox = Sandbox::create();
    let stubborn =
        service("stubborn", 1, &format!("trap '' TERM; {STAY}")).with_task(serde_json::json!({"killTimeout": "1h"}));
    std::fs::write(sandbox.path("jobs.yaml"), format!("{}\n---\n{stubborn}", service("web", 2, STAY))).unwrap();
    let (mut dev, api) = dev(&sandbox, &["-f", "jobs.yaml"]);
    let restart = |dev: &mut Daemon| {
        dev.restart();
        dev.await_output(GREETED);
        Api::new(api.access.clone())
    };
    let (web, tasks) = (api.pids("web"), sandbox.task_processes());

    dev.kill();
    sandbox.run(&["get", "jobs"]).fails_with("no cluster is running");
    assert_eq!(restart(&mut dev).pids("web"), web);
    assert_eq!(sandbox.task_processes(), tasks);

    let helpers: Vec<u32> =
        tasks.iter().filter_map(|pid| processes::parent(*pid)).chain(processes::children(dev.pid())).collect();
    dev.signal(Signal::SIGINT);
    until("the willing tasks have stopped", || sandbox.task_processes().len() == 1);
    assert!(dev.is_running(), "it waits for the last one");
    dev.signal(Signal::SIGINT);
    assert!(dev.await_exit().success());
    assert!(sandbox.task_processes().is_empty());
    until("its supervisors have gone", || !helpers.iter().any(|pid| processes::is_alive(*pid)));

    let api = restart(&mut dev);
    assert!(
        api.pids("web").len() == 2 && api.pids("web").into_iter().all(processes::is_alive),
        "the jobs come back with it"
    );
}
