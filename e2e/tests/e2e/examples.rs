//! The programs in `examples/`, which use nothing but the Kubernetes clients of their languages.

use std::path::{Path, PathBuf};

use drover_e2e::{Cluster, Daemon, Store, binary, has, repository};

use crate::manifests::*;

fn follows_a_job_across_a_restart(program: &Path, args: &[&str]) {
    let mut cluster = Cluster::start(Store::Embedded, 1);
    cluster.apply_and_wait(&service("web", 1, STAY));
    cluster.user("tool", &["--role", "viewer", "-n", "default"]);
    let mut command = cluster.sandbox.command_of(program, args);
    command.arg("web").env_clear().env("KUBECONFIG", "tool.yaml");
    let mut follower = Daemon::start(command, cluster.sandbox.path("follower.log"));
    follower.await_output("web Running 1/1");

    // It sleeps through the restart and two changes, and must be told of both.
    follower.signal(nix::sys::signal::Signal::SIGSTOP);
    cluster.restart_server();
    ["3", "2"].into_iter().for_each(|count| drop(cluster.run(&["scale", "web", count, "--wait"]).succeeds()));
    follower.signal(nix::sys::signal::Signal::SIGCONT);
    follower.await_output("web Running 2/2");
    cluster.run(&["delete", "job", "web"]).succeeds();
    assert!(follower.await_exit().success());
    let output = follower.output();
    assert!(output.contains("web Running 3/3") && output.ends_with("web deleted\n"), "{output}");
}

#[test]
fn the_rust_example_follows_a_job_across_a_restart() {
    follows_a_job_across_a_restart(&binary().with_file_name("examples/follow_job"), &[]);
}

#[test]
fn the_python_example_follows_a_job_across_a_restart() {
    let python = PathBuf::from(std::env::var_os("EXAMPLE_PYTHON").unwrap_or_default());
    if has("a Python with examples/requirements.txt, named in EXAMPLE_PYTHON", python.is_file()) {
        follows_a_job_across_a_restart(&python, &[repository().join("examples/follow_job.py").to_str().unwrap()]);
    }
}
