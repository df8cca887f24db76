//! What only containers have.

mod collection;
pub mod engine;

use std::io::Read;
use std::net::{TcpListener, TcpStream};

use drover_e2e::{eventually, own_address, until};
use drover_schemas::AllocationPhase;
use serde_json::{Value, json};

use crate::drivers::Bench;
use crate::manifests::*;

fn with_config(bench: &Bench, job: Value, config: Value) -> Value {
    bench.job(job).with_task(json!({"config": config})).with_group(once())
}

#[test]
fn an_image_is_pulled_with_credentials_and_collected_once_unused() {
    let Some(bench) = Bench::of("docker", &["--keep-images", "0"]) else { return };
    let (cluster, image) = (&bench.cluster, bench.image.as_ref().unwrap());
    let (_registry, remote) = image.publish(cluster.sandbox.root());
    let job = |name: &str, password: &str| {
        let config =
            json!({"image": name, "command": null, "args": null, "auth": {"username": "tester", "password": password}});
        with_config(&bench, batch("j", 1, ""), config)
    };
    cluster.try_apply(&job(&remote, "wrong"), &["--wait"]).fails_with("unauthorized");
    cluster.try_apply(&job(&format!("{remote}-none"), "open-sesame"), &["--wait"]).fails_with("manifest unknown");
    cluster.apply_and_wait(&job(&remote, "open-sesame"));
    assert_eq!(bench.logs("j"), "the default\n");
    until("what was pulled is collected", || image.docker(&["image", "inspect", &remote]).code != Some(0));
    image.docker(&["image", "inspect", &image.name]).succeeds();
}

#[test]
fn a_hung_pull_is_named_fails_at_its_deadline_and_delays_no_other() {
    let Some(bench) = Bench::of("docker", &[]) else { return };
    let mute = TcpListener::bind((own_address(), 0)).unwrap();
    let hung = with_config(
        &bench,
        batch("hung", 1, "true"),
        json!({"image": format!("{}/image", mute.local_addr().unwrap())}),
    );
    bench.cluster.apply(&hung.with_group(json!({"startDeadline": "8s"})));
    assert!(
        bench
            .cluster
            .api
            .await_allocation("hung", "pulls", |it| it.status.reason == "PullingImage")
            .status
            .deadline
            .is_some()
    );
    bench.cluster.apply_and_wait(&bench.job(batch("other", 1, "true")));
    let failed = bench.cluster.api.await_allocation("hung", "fails", |it| it.status.phase == AllocationPhase::Failed);
    assert!(
        failed.status.message.starts_with("not running within 8s: task main: pulling"),
        "{}",
        failed.status.message
    );
}

#[test]
fn ports_networks_mounts_and_the_rest_have_their_effect() {
    let Some(bench) = Bench::of("docker", &[]) else { return };
    let (cluster, image) = (&bench.cluster, bench.image.as_ref().unwrap());
    let network = image.name.replace(':', "-");
    image.docker(&["network", "create", &network]).succeeds();
    let serve = "echo $DROVER_PORT_web > /local/port; exec nc -ll -p $DROVER_PORT_web -e cat /local/port";
    for (mode, to) in [("bridge", json!(80)), (&network, json!(80)), ("host", Value::Null)] {
        let job = with_config(
            &bench,
            service("web", 1, serve),
            json!({"ports": ["web"], "networkMode": mode, "labels": {"team": "${DROVER_JOB}"}}),
        );
        let job = job.with_task(json!({"killTimeout": "0s", "logs": {"maxFiles": 2, "maxFileSize": "64Ki"}}));
        cluster.apply_and_wait(&job.with_group(json!({"ports": [{"name": "web", "to": to}]})));
        let port = cluster.api.running("web")[0].spec.ports["web"];
        let answer = eventually("it answers", || {
            let mut text = String::new();
            TcpStream::connect(("127.0.0.1", port))
                .and_then(|mut stream| stream.read_to_string(&mut text))
                .ok()
                .filter(|length| *length > 0)
                .map(|_| text)
        });
        assert_eq!(answer, format!("{}\n", to.as_u64().unwrap_or(port.into())));
        let format = "{{.HostConfig.NetworkMode}} {{.Config.Labels.team}} {{.HostConfig.LogConfig.Config}}";
        let shown = image.docker(&["inspect", "--format", format, &image.containers()[0]]).succeeds();
        assert_eq!(
            shown,
            format!("{mode} web map[compress:false max-file:2 max-size:65536]\n"),
            "Docker's copy of the log is bounded too"
        );
    }

    let mounts = json!([{"type": "bind", "source": "local", "target": "/conf", "readonly": true}, {"type": "tmpfs", "target": "/fast"}]);
    let script = "echo here > /local/file; cat /conf/file; touch /conf/file || echo read-only; grep -c ' /fast tmpfs' /proc/mounts; pwd; id -u; grep CapBnd /proc/self/status";
    let config = json!({"entrypoint": ["sh", "-c"], "command": script, "args": null, "workDir": "/tmp", "mounts": mounts, "capDrop": ["ALL"], "capAdd": ["CHOWN"]});
    cluster.apply_and_wait(&with_config(&bench, batch("look", 1, ""), config).with_task(json!({"user": "12:34"})));
    assert_eq!(bench.logs("look"), "here\nread-only\n1\n/tmp\n12\nCapBnd:\t0000000000000001\n");
}

#[test]
fn an_image_from_an_archive_has_its_terminal_its_address_and_its_hosts_things() {
    let Some(bench) = Bench::of("docker", &["--allow-privileged", "--allow-host-paths"]) else { return };
    let (cluster, image) = (&bench.cluster, bench.image.as_ref().unwrap());
    let (network, saved) = (image.name.replace(':', "-"), format!("{}-saved", image.name));
    let range = format!("198.19.{}", own_address().octets()[3]);
    image.docker(&["network", "create", "--subnet", &format!("{range}.0/24"), &network]).succeeds();
    image.docker(&["tag", &image.name, &saved]).succeeds();
    image.docker(&["save", "--output", cluster.sandbox.path("image.tar").to_str().unwrap(), &saved]).succeeds();
    image.docker(&["rmi", &saved]).succeeds();
    let script = "test -t 1 && test -c /dev/mine && touch /made/file && cat /proc/self/oom_score_adj
        ping -c 1 nickname | grep -o '(.*):'; df -k /fast | awk 'NR == 2 {print $2}'; grep NoNewPrivs /proc/self/status; hostname";
    let config = json!({
        "image": saved, "load": "image.tar", "tty": true, "logging": {"type": "local"}, "oomScoreAdj": 123, "utsMode": "host",
        "networkMode": network, "networkAliases": ["nickname"], "ipv4Address": format!("{range}.9"),
        "devices": [{"hostPath": "/dev/zero", "containerPath": "/dev/mine"}], "securityOpt": ["no-new-privileges"],
        "volumes": ["$SANDBOX/new:/made"], "mounts": [{"type": "tmpfs", "target": "/fast", "size": "1Mi"}],
    });
    let job = with_config(&bench, batch("j", 1, script), config);
    cluster.apply_and_wait(
        &job.with_task(json!({"artifacts": [{"source": "file://$SANDBOX/image.tar", "options": {"archive": false}}]})),
    );
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    assert_eq!(bench.logs("j").replace('\r', ""), format!("123\n({range}.9):\n1024\nNoNewPrivs:\t1\n{host}"));
    assert!(cluster.sandbox.path("new/file").exists());

    let script = "grep 02:00:00:00:00:09 /sys/class/net/eth0/address";
    let addressed = cluster.try_apply(
        &with_config(&bench, batch("mac", 1, script), json!({"macAddress": "02:00:00:00:00:09"})),
        &["--wait"],
    );
    let is_old = image.docker(&["version", "--format", "{{.Server.APIVersion}}"]).succeeds().trim() < "1.44";
    if is_old {
        addressed.fails_with("needs Docker 25")
    } else {
        addressed.succeeds()
    };
}

#[test]
fn the_host_is_out_of_reach_without_the_agents_permission() {
    let Some(mut bench) = Bench::of("docker", &[]) else { return };
    let bind = |source: &str| json!({"mounts": [{"type": "bind", "source": source, "target": "/host"}]});
    let planter = task("plant", "ln -s $SANDBOX /alloc/link").with(json!({"lifecycle": {"hook": "prestart"}}));
    let jobs = [
        (with_config(&bench, batch("j", 1, "test -e /dev/kmsg"), json!({"privileged": true})), "--allow-privileged"),
        (with_config(&bench, batch("j", 1, "unshare -m true"), json!({"capAdd": ["SYS_ADMIN"]})), "--allow-privileged"),
        (with_config(&bench, batch("j", 1, "test -e /host/a.log"), bind("$SANDBOX")), "--allow-host-paths"),
        (with_config(&bench, batch("j", 1, "test -d /host/local"), bind(".")), "--allow-host-paths"),
        (
            with_config(
                &bench,
                job("j", "batch", 1, &[task("main", "test -e /host/a.log"), planter]),
                bind("../alloc/link"),
            ),
            "--allow-host-paths",
        ),
    ];
    for (job, flag) in &jobs {
        bench.cluster.try_apply(job, &["--wait"]).fails_with(flag);
    }
    bench
        .cluster
        .try_apply(&with_config(&bench, batch("j", 1, ""), bind("local/../../..")), &[])
        .fails_with("must stay within");
    let writer = task("write", "echo set > /alloc/file").with(json!({"lifecycle": {"hook": "prestart"}}));
    let reader = job("j", "batch", 1, &[task("main", "grep set /host"), writer]);
    bench.cluster.apply_and_wait(&with_config(&bench, reader, bind("../alloc/file")));
    bench.cluster.add_agent("a", &["--drivers", "docker", "--allow-privileged", "--allow-host-paths"]);
    // An engine that lacks a capability itself cannot start any privileged container, and says so.
    let privileged = bench.cluster.try_apply(&jobs[0].0, &["--wait"]);
    let plain = bench.image.as_ref().map(|image| image.docker(&["run", "--rm", "--privileged", &image.name])).unwrap();
    assert_eq!(privileged.code == Some(0), plain.code == Some(0), "{privileged:?}");
    assert!(!privileged.stderr.contains("--allow-privileged"));
    jobs[1..4].iter().for_each(|(job, _)| bench.cluster.apply_and_wait(job));
    // An editor may write that job, so no agent follows its link.
    bench.cluster.try_apply(&jobs[4].0, &["--wait"]).fails_with("end its path with a slash");
    let smuggled = jobs[4].0.clone().with_task(
        json!({"env": {"X": "host:rprivate"}, "config": {"mounts": null, "volumes": ["../alloc/link:/${X}"]}}),
    );
    bench.cluster.try_apply(&smuggled, &["--wait"]).fails_with("end its path with a slash");
    bench.cluster.apply_and_wait(&with_config(&bench, jobs[4].0.clone(), bind("../alloc/link/")));
}

#[test]
fn strays_of_this_node_are_removed_and_other_containers_are_not() {
    let Some(mut bench) = Bench::of("docker", &[]) else { return };
    bench.cluster.apply_and_wait(&bench.job(service("j", 1, STAY)));
    let image = bench.image.as_ref().unwrap();
    let label = image
        .docker(&["inspect", "--format", "{{index .Config.Labels \"dev.drover.node\"}}", &image.containers()[0]])
        .succeeds();
    let create = |node: &str| {
        image
            .docker(&[
                "create",
                "--label",
                &format!("dev.drover.node={node}"),
                "--label",
                "dev.drover.allocation=gone",
                &image.name,
            ])
            .succeeds()
    };
    create("another-node");
    let kept = image.containers();
    bench.cluster.agent("a").kill();
    create(label.trim());
    bench.cluster.restart_agent("a");
    until("the stray is gone", || image.containers() == kept);
}

#[test]
fn a_container_whose_files_are_all_lost_does_not_get_a_twin() {
    let Some(mut bench) = Bench::of("docker", &[]) else { return };
    let third_time = "echo >> /local/runs; [ $(wc -l < /local/runs) -ge 3 ] && exec sleep 600";
    bench
        .cluster
        .apply_and_wait(&bench.job(service("j", 1, third_time)).with_group(json!({"restart": {"delay": "10ms"}})));
    let first = bench
        .cluster
        .api
        .await_allocation("j", "stays up", |it| it.status.tasks[0].restarts == 2 && it.status.healthy == Some(true));
    bench.cluster.agent("a").kill();
    ["a/state", "a/runs"]
        .iter()
        .for_each(|folder| std::fs::remove_dir_all(bench.cluster.sandbox.path(folder)).unwrap());
    bench.cluster.restart_agent("a");
    let pid = first.status.tasks[0].pid;
    bench
        .cluster
        .api
        .await_allocation("j", "runs again", |it| it.status.tasks[0].pid.is_some() && it.status.tasks[0].pid != pid);
    assert_eq!(bench.image.as_ref().unwrap().containers().len(), 1);
}

#[test]
fn checks_see_past_dockers_proxy_and_a_hung_script_is_ended() {
    let Some(bench) = Bench::of("docker", &[]) else { return };
    let cluster = &bench.cluster;
    let serve = "until [ -e /local/go ]; do sleep 0.1; done; exec nc -ll -p 80 -e cat";
    let script = "[ -e /local/end ] || { sleep 600 & echo $! >> /local/tests; wait; }";
    let checks = json!([
        {"name": "a", "type": "tcp", "interval": "100ms"},
        {"name": "b", "type": "script", "command": "sh", "args": ["-c", script], "interval": "100ms", "timeout": "2s"},
    ]);
    let group =
        json!({"ports": [{"name": "web", "to": 80}], "services": [{"name": "s", "port": "web", "checks": checks}]});
    cluster.apply(&with_config(&bench, service("web", 1, serve), json!({"ports": ["web"]})).with_group(group));
    let await_passing = |expected: [bool; 2]| {
        cluster.api.await_allocation("web", "has its checks so", |it| {
            it.status.checks.iter().map(|check| check.passing).eq(expected)
        })
    };
    let inside = |script: &str| cluster.run(&["exec", "web", "--", "sh", "-c", script]).succeeds();
    await_passing([false, false]);
    inside("touch /local/go");
    await_passing([true, false]);
    inside("until [ -s /local/tests ]; do sleep 0.1; done; touch /local/end");
    until("no child of a hung test is left", || {
        inside("for pid in $(cat /local/tests); do cat /proc/$pid/cmdline; done; true").is_empty()
    });
    cluster.api.await_job("web", "is healthy", |job| job.status.groups[0].healthy == 1);
}
