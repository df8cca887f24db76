//! Nomad's job files, applied as they are.

use std::path::Path;
use std::process::Command;

use drover_e2e::docker::{Image, has_docker};
use drover_e2e::{Cluster, Ran, Store, eventually, has, has_root, processes, until};
use drover_schemas::{AllocationPhase, TaskState};
use serde_json::{Value, json};

use crate::manifests::{Edit, batch, mounting};
use crate::networks::{Bridge, get};

/// Applies a file of `e2e/jobs`.
#[track_caller]
fn run(cluster: &Cluster, name: &str, flags: &[&str]) -> Ran {
    let file = drover_e2e::repository().join("e2e/jobs").join(name);
    let mut command = cluster.command(&["apply", "--wait", "--timeout", "90s", "-f", file.to_str().unwrap()]);
    Ran::of(command.args(flags).env("NOMAD_VAR_folder", cluster.sandbox.root()), b"")
}

fn has_program(name: &str) -> bool {
    has(name, Path::new("/usr/bin").join(name).exists())
}

#[test]
fn two_groups_of_processes_see_nomads_variables_and_folders_and_their_nodes_facts() {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    cluster.add_agent("a", &["--label", "rack=r7", "--datacenter", "east", "--node-class", "big"]);
    cluster.add_agent("b", &["--label", "rack=r7"]);
    run(&cluster, "groups.nomad.hcl", &["--var", "copies=2"]).succeeds();
    let mut expected = vec!["Back_End linux r7 a east big sales/back-0-r7 300 data logs tmp".to_owned()];
    for it in cluster.api.running("shop").iter().filter(|it| it.spec.group.name == "front") {
        let (port, index) = (it.spec.ports["web-ui"], it.spec.index);
        expected.push(format!("shop.front[{index}] {} {port} {port} rack=r7", it.metadata.uid.as_ref().unwrap()));
    }
    expected.sort();
    until("all have written", || cluster.journal.lines().len() == 3);
    assert_eq!(cluster.journal.sorted(), expected);
    let tags = || {
        Vec::from_iter(
            cluster.api.get("services/shop-front")["spec"]["sets"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it["tags"].clone()),
        )
    };
    until("each instance has its own tags", || tags() == [json!(["copy-0", "on-a"]), json!(["copy-1", "on-a"])]);

    let listed = || cluster.run(&["exec", "shop", "--group", "back-end", "--", "cat", "../alloc/data/services"]).stdout;
    until("a template lists the services", || listed() == "shop-front [copy-0 copy-1 on-a]");

    assert!(run(&cluster, "groups.nomad.hcl", &["--var", "copies=2"]).succeeds().contains("unchanged"));
    let file = drover_e2e::repository().join("e2e/jobs/groups.nomad.hcl");
    let folder = format!("folder={}", cluster.sandbox.root().display());
    let with = |verb: &str| {
        cluster.run(&[verb, "-f", file.to_str().unwrap(), "--var", &folder, "--var", "copies=3"]).succeeds()
    };
    assert!(with("plan").contains("count"));
    with("delete");
    assert_eq!(cluster.journal.lines().iter().filter(|line| *line == "interrupted").count(), 1);
}

#[test]
fn a_batch_job_writes_its_allocations_id_once() {
    let mut cluster = Cluster::start(Store::Embedded, 1);
    run(&cluster, "batch.nomad", &[]).succeeds();
    cluster.agent("a").kill();
    cluster.restart_agent("a");
    run(&cluster, "batch.nomad", &[]).succeeds();
    let ids = Vec::from_iter(cluster.api.allocations("once").into_iter().flat_map(|it| it.metadata.uid));
    assert_eq!((cluster.journal.lines(), ids.len()), (ids, 1));
}

#[test]
fn a_container_serves_its_template_passes_its_check_and_has_its_options() {
    if !has_docker() {
        return;
    }
    let (image, mut cluster) = (Image::build(None), Cluster::start(Store::Embedded, 0));
    cluster.add_agent("a", &["--drivers", "docker"]);
    let motto = |text: &str| crate::manifests::config_map("site").with(json!({"data": {"motto": text}}));
    cluster.apply(&motto("hello"));
    cluster.apply(&crate::manifests::secret("kv.site", "hush"));
    run(&cluster, "container.nomad.hcl", &["--var", &format!("image={}", image.name)]).succeeds();
    let allocation = cluster.api.running("site").remove(0);
    let address = ([127, 0, 0, 1], allocation.spec.ports["http"]).into();
    assert_eq!(get(address, "/").unwrap(), "hello on 80 of linux\n");
    assert!(allocation.status.checks[0].passing);
    let look = "echo $KEY $(hostname) $(ulimit -n) $(cat /proc/sys/net/core/somaxconn) $(id -G); grep -h 192.0.2 /etc/hosts /etc/resolv.conf
        df -k /dev/shm | awk 'NR == 2 {print $2}'; touch /made/new && ! touch /new 2> /dev/null && cat /proc/1/comm";
    let seen = cluster.run(&["exec", "site", "--", "sh", "-c", look]).succeeds();
    assert_eq!(seen, "hush site-0 555 777 0 4242\n192.0.2.9\tarray\nnameserver 192.0.2.53\n2048\ndocker-init\n");
    cluster.apply(&motto("again"));
    until("the mounted folder has the new file", || get(address, "/").is_some_and(|page| page.starts_with("again")));
    cluster.run(&["delete", "job", "site"]).succeeds();
}

#[test]
fn a_numeric_port_is_listed_and_checked_at_the_containers_address_and_a_volume_keeps_nomads_name() {
    if !has_docker() {
        return;
    }
    let (image, mut cluster) = (Image::build(None), Cluster::start(Store::Embedded, 0));
    let pages = cluster.sandbox.path("pages");
    std::fs::create_dir_all(pages.join("folder")).unwrap();
    std::fs::write(pages.join("folder/index.html"), "mirrored").unwrap();
    cluster.add_agent("a", &["--drivers", "docker", "--host-volume", &format!("root_mirror={}", pages.display())]);
    run(&cluster, "numbered.nomad.hcl", &["--var", &format!("image={}", image.name)]).succeeds();
    let allocation = cluster.api.running("numbered").remove(0);
    let endpoint: std::net::SocketAddr = allocation.status.services[0].endpoint.parse().unwrap();
    assert_eq!((get(endpoint, "/folder/"), endpoint.port()), (Some("mirrored".into()), 8080));
    assert!(allocation.spec.ports.is_empty(), "nothing is published on the node");
    cluster.run(&["delete", "job", "numbered"]).succeeds();
}

/// The spec that a server stores for a job of one task, with these settings.
#[track_caller]
fn stored_spec(of_job: &str, of_task: &str) -> Value {
    let cluster = Cluster::start(Store::Embedded, 0);
    let task = format!("task \"t\" {{\ndriver = \"docker\"\nconfig {{ image = \"i:1\" }}\n{of_task}\n}}");
    std::fs::write(cluster.sandbox.path("j.nomad.hcl"), format!("job \"j\" {{\n{of_job}\n{task}\n}}\n")).unwrap();
    cluster.run(&["apply", "-f", "j.nomad.hcl"]).succeeds();
    cluster.api.get("jobs/j")["spec"].take()
}

#[test]
fn a_template_that_signals_need_not_name_the_signal() {
    let spec = stored_spec("", "template {\ndata = \"a\"\ndestination = \"local/a\"\nchange_mode = \"signal\"\n}");
    assert_eq!(spec["groups"][0]["tasks"][0]["templates"][0]["changeSignal"], "SIGHUP");
}

#[test]
fn a_service_can_have_a_numeric_port_with_an_address_mode() {
    for mode in ["driver", "host"] {
        let spec = stored_spec("", &format!("service {{\nname = \"s\"\nport = 80\naddress_mode = {mode:?}\n}}"));
        assert_eq!(spec["groups"][0]["services"][0]["port"], "80", "{mode}");
    }
}

#[test]
fn a_schedule_can_name_a_weekday_in_full() {
    let spec = stored_spec("type = \"batch\"\nperiodic { cron = \"0 3 * * monday\" }", "");
    assert_eq!(spec["periodic"]["cron"], "0 3 * * mon");
}

#[test]
fn a_schedule_can_name_the_local_zone() {
    let spec = stored_spec("type = \"batch\"\nperiodic {\ncron = \"0 3 * * *\"\ntime_zone = \"Local\"\n}", "");
    assert_eq!(spec["periodic"]["timeZone"], "Local");
}

#[test]
fn a_host_volume_can_be_declared_with_an_underscore_in_its_name() {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    let mirror = cluster.sandbox.path("mirror");
    std::fs::create_dir(&mirror).unwrap();
    std::fs::write(mirror.join("page"), "mirrored").unwrap();
    cluster.add_agent("a", &["--host-volume", &format!("root_mirror={}", mirror.display())]);
    let reader = batch("j", 1, "cat data/page >> $JOURNAL");
    cluster.apply_and_wait(&mounting(reader, json!({"source": "root-mirror"}), "data"));
    assert_eq!(cluster.journal.lines(), ["mirrored"]);
}

#[test]
fn a_schedule_in_the_local_zone_keeps_the_servers_time() {
    let sandbox = drover_e2e::Sandbox::create();
    let mut server =
        sandbox.command(&["server", "--data-dir", "s", "--listen", &format!("{}:17646", drover_e2e::own_address())]);
    server.env("TZ", "Asia/Kolkata");
    let mut server = drover_e2e::Daemon::start(server, sandbox.path("server.log"));
    server.await_output("listening on");
    let file = "job \"weekly\" {\ntype = \"batch\"\nperiodic {\ncrons = [\"0 12 * january-December monday\"]\ntime_zone = \"Local\"\n}
        task \"t\" {\ndriver = \"raw_exec\"\nconfig { command = \"true\" }\n}\n}";
    Ran::of(&mut sandbox.command(&["--kubeconfig", "s/kubeconfig", "apply", "-f", "-"]), file.as_bytes()).succeeds();
    let api = drover_e2e::Api::from_kubeconfig(&sandbox.path("s/kubeconfig"));
    until("the next run is at noon in India", || api.get("jobs/weekly")["status"].to_string().contains("T06:30:00"));
}

#[test]
fn the_tasks_of_a_group_in_bridge_mode_talk_over_localhost() {
    let Some(bridge) = Bridge::create().filter(|_| has_docker()) else { return };
    let (image, mut cluster) = (Image::build(None), Cluster::start(Store::Embedded, 0));
    bridge.add_agent(&mut cluster, &["--drivers", "exec,docker"]);
    run(&cluster, "bridge.nomad.hcl", &["--var", &format!("image={}", image.name)]).succeeds();
    let port = cluster.api.running("pair").remove(0).spec.ports["http"];
    assert_eq!(
        eventually("it answers", || get(([127, 0, 0, 1], port).into(), "/")),
        format!("from behind\n8080 {port}\n")
    );
    cluster.run(&["delete", "job", "pair"]).succeeds();
    assert_eq!(bridge.traces(), "");
}

#[test]
fn a_java_task_runs_its_archive_with_a_heap_that_fits_its_limit() {
    if !(has_root() && has_program("javac")) {
        return;
    }
    let mut cluster = Cluster::start(Store::Embedded, 0);
    cluster.add_agent("a", &["--drivers", "java", "--allow-host-paths"]);
    let source = r#"class Hello { public static void main(String[] args) {
        boolean fits = Runtime.getRuntime().maxMemory() < 256 << 20;
        System.out.println(System.getProperty("greeting") + " " + args[0] + " " + fits + " " + new java.io.File("/root").exists());
    } }"#;
    std::fs::write(cluster.sandbox.path("Hello.java"), source).unwrap();
    let build = "javac Hello.java && jar --create --file hello.jar --main-class Hello Hello.class";
    Ran::of(Command::new("sh").args(["-c", build]).current_dir(cluster.sandbox.root()), b"").succeeds();
    run(&cluster, "java.nomad.hcl", &[]).succeeds();
    let said = ["archive", "class"].map(|task| cluster.run(&["logs", "hello", "--task", task]).succeeds());
    assert_eq!(said, ["hello archive true false\n", "null class true false\n"]);
}

/// Says `booted` on its serial port, waits for the power button, says `goodbye`, and switches itself off.
fn boot_sector() -> Vec<u8> {
    let say =
        |text: &str| [vec![0xba, 0xf8, 0x03], text.bytes().flat_map(|letter| [0xb0, letter, 0xee]).collect()].concat();
    // The firmware has put the registers of power management at port 0x600.
    let arm_button = [0xba, 0x02, 0x06, 0xb8, 0x00, 0x01, 0xef];
    // sti; hlt; read the status; test the button; go round again
    let wait = [0xba, 0x00, 0x06, 0xfb, 0xf4, 0xed, 0xf6, 0xc4, 0x01, 0x74, 0xf8];
    let switch_off = [0xba, 0x04, 0x06, 0xb8, 0x00, 0x20, 0xef, 0xeb, 0xfe];
    let mut disk = [&arm_button[..], &say("booted\n"), &wait, &say("goodbye\n"), &switch_off].concat();
    disk.resize(1 << 20, 0);
    disk[510..512].copy_from_slice(&[0x55, 0xaa]);
    disk
}

#[test]
fn a_guest_boots_and_is_stopped_by_a_signal_or_by_its_power_button() {
    if !(has_root() && has_program("qemu-system-x86_64")) {
        return;
    }
    let mut cluster = Cluster::start(Store::Embedded, 0);
    cluster.add_agent("a", &["--drivers", "qemu", "--allow-host-paths"]);
    std::fs::write(cluster.sandbox.path("guest.img"), boot_sector()).unwrap();
    run(&cluster, "qemu.nomad.hcl", &[]).succeeds();
    let console = |group: &str| cluster.run(&["logs", "guest", "--group", group]).stdout;
    until("both have booted", || ["gentle", "abrupt"].iter().all(|group| console(group).contains("booted")));
    let pids = cluster.api.pids("guest");
    let forwarded = cluster.api.running("guest").iter().find_map(|it| it.spec.ports.get("ssh").copied()).unwrap();
    std::net::TcpStream::connect(("127.0.0.1", forwarded)).unwrap();
    cluster.run(&["stop", "guest"]).succeeds();
    until("both have stopped", || {
        cluster.api.allocations("guest").iter().all(|it| it.status.phase == AllocationPhase::Complete)
    });
    assert!(console("gentle").contains("goodbye") && !console("abrupt").contains("goodbye"));
    let ends =
        cluster.api.allocations("guest").into_iter().map(|it| (it.status.tasks[0].state, it.status.tasks[0].exit_code));
    assert_eq!(Vec::from_iter(ends), [(TaskState::Stopped, Some(0)); 2]);
    assert!(!pids.into_iter().any(processes::is_alive));
}

#[test]
fn a_container_has_its_hard_limit_although_the_stored_job_does_not_spell_it_out() {
    if !has_docker() {
        return;
    }
    let (image, mut cluster) = (Image::build(None), Cluster::start(Store::Embedded, 0));
    cluster.add_agent("a", &["--drivers", "docker"]);
    let file = r#"job "held" {
      group "main" {
        task "main" {
          driver      = "docker"
          kill_signal = "SIGKILL"
          config {
            image          = "IMAGE"
            command        = "sleep"
            args           = ["600"]
            network_mode   = "none"
            cpu_hard_limit = true
          }
        }
      }
    }"#;
    cluster.try_apply(&file.replace("IMAGE", &image.name), &[]).succeeds();
    until("it runs", || cluster.api.pids("held").len() == 1);
    assert_eq!(cluster.api.job("held").spec.groups[0].tasks[0].config.cpu_hard_limit, None);
    let quota = image.docker(&["inspect", "--format", "{{.HostConfig.CpuQuota}}", &image.containers()[0]]).succeeds();
    assert_eq!(quota.trim(), "10000");
}
