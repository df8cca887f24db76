//! Where the manifest does not simply repeat the job file.

use serde_json::{Value, json};

use crate::{convert, file, job, said};

fn group(of_job: &str, of_group: &str, of_task: &str) -> Value {
    job(&file(of_job, of_group, of_task))["spec"]["groups"][0].take()
}

fn task(of_task: &str) -> Value {
    group("", "", of_task)["tasks"][0].take()
}

#[test]
fn a_plain_job_says_nomads_defaults_where_they_differ_and_nothing_else() {
    let expected = "apiVersion: drover.dev/v1
kind: Job
metadata: {name: j}
spec:
  compatibility: nomad
  groups:
    - name: g
      restart: {delay: 15s, maxDelay: 15s}
      reschedule: {delay: 30s, maxDelay: 1h}
      update: {minHealthyTime: 10s}
      tasks:
        - name: t
          driver: exec
          config: {command: run, cpuHardLimit: false}
          resources: {memory: 300Mi}
          killSignal: SIGINT
";
    let restated = file(
        "priority = 50\ndatacenters = [\"*\"]",
        "update { max_parallel = 1 }",
        "kill_timeout = \"5s\"\nlogs { max_files = 10 }",
    );
    for text in [file("", "", ""), restated] {
        let conversion = convert(&text).unwrap();
        assert_eq!((&*conversion.yaml, said(&conversion.warnings)), (expected, vec![]));
    }
    let batch = group("type = \"batch\"", "", "");
    assert_eq!(batch["restart"], json!({"attempts": 3, "interval": "24h", "delay": "15s", "maxDelay": "15s"}));
    assert_eq!(batch["reschedule"], json!({"attempts": 1}));
}

#[test]
fn a_group_inherits_from_its_job_and_a_task_from_its_group() {
    let of_job = "update {\ncanary = 2\nmax_parallel = 3\n}\nreschedule { delay_function = \"constant\" }";
    let of_task = "restart { attempts = 9 }\nshutdown_delay = \"1s\"";
    let group = group(of_job, "update { canary = 1 }\nrestart { delay = \"2m\" }\nshutdown_delay = \"2s\"", of_task);
    assert_eq!(group["update"], json!({"maxParallel": 3, "canary": 1, "minHealthyTime": "10s"}));
    assert_eq!(group["reschedule"], json!({"delay": "30s", "maxDelay": "30s"}));
    assert_eq!(group["tasks"][0]["restart"], json!({"attempts": 9, "delay": "2m"}));
    assert_eq!(group["tasks"][0]["shutdownDelay"], "3s");
}

#[test]
fn a_sixth_field_of_a_schedule_is_the_year() {
    for (theirs, ours) in
        [("*/15 * * * * *", "*/15 * * * *"), ("0 5 4 * * ? *", "5 4 * * ?"), ("*/10 * * * * * *", "*/10 * * * * *")]
    {
        let text = file(&format!("type = \"batch\"\nperiodic {{ cron = {theirs:?} }}"), "", "");
        assert_eq!(job(&text)["spec"]["periodic"]["cron"], ours);
    }
}

#[test]
fn constraints_admit_the_nodes_that_they_admit_on_nomad() {
    let cases: [(&str, &str, &[&str], &[&str]); 7] = [
        ("version", "~> 1.2", &["1.2.0", "1.9"], &["1.1", "2.0"]),
        ("version", "~> 1.2.3", &["1.2.4"], &["1.3.0"]),
        ("semver", "> 1.2, <= 2", &["1.2.1", "2.0.0"], &["1.2.0", "2.0.1"]),
        ("set_contains", "a,b.c", &["a_b.c", "b.c_x_a"], &["a", "a_bxc", "aa_b.c"]),
        ("set_contains_any", "a,b", &["b", "x_a"], &["ab"]),
        ("not", "a", &["b"], &["a"]),
        ("<", "10", &["9"], &["10"]),
    ];
    for (operator, value, admitted, refused) in cases {
        let text =
            format!("constraint {{\nattribute = \"${{meta.x}}\"\noperator = {operator:?}\nvalue = {value:?}\n}}");
        let constraints: Vec<drover_schemas::Constraint> =
            serde_json::from_value(group("", "", &text)["constraints"].take()).unwrap();
        let admits = |value: &&str| constraints.iter().all(|it| it.key == "x" && it.admits_value(Some(value)));
        assert!(admitted.iter().all(admits) && !refused.iter().any(admits), "{operator} {value}: {constraints:?}");
    }
    let spec = job(&file("datacenters = [\"eu-*\", \"us.1\"]", "", ""))["spec"].take();
    assert_eq!(spec["constraints"][0]["values"], json!(["^eu\\-.*$", "^us\\.1$"]));
}

#[test]
fn names_are_mapped_and_tasks_still_see_the_old_ones() {
    let text = file("", "service { name = \"${JOB}_api\" }\nservice {}", "service {}");
    let job = job(&text.replace("\"j\"", "\"My.Job\"").replace("\"g\"", "\"Web_1\"").replace("\"t\"", "\"a b\""));
    let group = &job["spec"]["groups"][0];
    assert_eq!([&job["metadata"]["name"], &group["name"], &group["tasks"][0]["name"]], ["my-job", "web-1", "a-b"]);
    assert_eq!(
        group["services"],
        json!([{"name": "my-job-api"}, {"name": "my-job-web-1"}, {"name": "my-job-web-1-a-b"}])
    );
    let kept = json!({"NOMAD_JOB_ID": "My.Job", "NOMAD_JOB_NAME": "My.Job", "NOMAD_GROUP_NAME": "Web_1", "NOMAD_TASK_NAME": "a b"});
    assert_eq!(group["tasks"][0]["env"], kept);
}

#[test]
fn the_ports_of_single_tasks_become_the_groups() {
    let old = |name: &str| {
        let config = "config {\nimage = \"i\"\nport_map { http = 80 }\n}";
        format!(
            "driver = \"docker\"\n{config}\nresources {{\nnetwork {{\nport \"http\" {{}}\n}}\n}}\nservice {{\nname = \"{name}\"\nport = \"http\"\n}}"
        )
    };
    let group = group("", &format!("task \"first\" {{\n{}\n}}", old("one")), &old("two"));
    assert_eq!(group["ports"], json!([{"name": "http", "to": 80}, {"name": "t_http", "to": 80}]));
    assert_eq!(
        group["services"],
        json!([{"name": "one", "port": "http"}, {"name": "two", "port": "t_http", "task": "t"}])
    );
    assert_eq!(group["tasks"][1]["config"]["ports"], json!(["t_http"]));
    assert_eq!(group["tasks"][1]["env"]["NOMAD_ADDR_http"], "${NOMAD_ADDR_t_http}");
}

#[test]
fn what_an_artifacts_address_holds_moves_to_its_own_fields() {
    let digest = "ab".repeat(32);
    let text = format!(
        "artifact {{\nsource = \"https://u:p%21@h.test/a?v=1&checksum={digest}&archive=tar.xz\"\ndestination = \"${{NOMAD_ALLOC_DIR}}/x/\"\n}}"
    );
    let expected = json!({
        "source": "https://h.test/a?v=1", "destination": "../alloc/x", "headers": {"Authorization": "Basic dTpwIQ=="},
        "options": {"checksum": format!("sha256:{digest}"), "archive": "tar.xz"},
    });
    assert_eq!(task(&text)["artifacts"][0], expected);
}

#[test]
fn a_template_that_is_the_command_can_be_run() {
    let template = |path: &str| {
        task(&format!("template {{\ndata = \"#!/bin/sh\"\ndestination = \"{path}\"\n}}"))["templates"][0].take()
    };
    assert_eq!(
        [&template("${NOMAD_TASK_DIR}/run")["perms"], &template("local/other")["perms"]],
        [&json!("755"), &Value::Null]
    );
}

#[test]
fn secrets_and_an_identity_become_drovers() {
    let secret = "secret \"db\" {\nprovider = \"vault\"\npath = \"kv/data/my_db\"\n}";
    let env = "env {\nUSER = \"${secret.db.user}\"\nURL = \"db://${secret.db.host}\"\n}";
    let conversion = convert(&file("", "", &format!("{secret}\n{env}\nidentity {{ file = true }}"))).unwrap();
    let [account, job] = [0, 1].map(|at| &conversion.documents[at].object);
    let (task, key) =
        (&job["spec"]["groups"][0]["tasks"][0], |key: &str| json!({"secretKeyRef": {"name": "kv.my-db", "key": key}}));
    assert_eq!(
        task["env"],
        json!({"USER": key("user"), "URL": "db://${secret.db.host}", "secret.db.host": key("host")})
    );
    assert_eq!(
        [&account["kind"], &account["metadata"]["name"], &task["identity"]["serviceAccount"]],
        ["ServiceAccount", "j", "j"]
    );
}

#[test]
fn megahertz_are_thousandths_of_a_core_unless_a_core_is_said_to_have_more() {
    let options = drover_jobspec::Options { mhz_per_core: 2500.try_into().unwrap(), ..Default::default() };
    let text = file("", "", "resources { cpu = 500 }");
    assert!(convert(&text).unwrap().yaml.contains("cpu: 500m"));
    assert!(drover_jobspec::convert(&text, &options).unwrap().yaml.contains("cpu: 200m"));
}

#[test]
fn a_task_without_a_group_is_a_group_of_its_name() {
    let job = job("job \"j\" {\ntask \"alone\" {\ndriver = \"exec\"\nconfig { command = \"run\" }\n}\n}");
    assert_eq!([&job["spec"]["groups"][0]["name"], &job["spec"]["groups"][0]["tasks"][0]["name"]], ["alone"; 2]);
}

#[test]
fn a_service_on_a_bare_number_publishes_no_port() {
    let service = "service {\nport = 5432\naddress_mode = \"alloc\"\ncheck { type = \"tcp\" }\n}";
    let group = group("", &format!("network {{ mode = \"bridge\" }}\n{service}"), "");
    let expected = json!([{"name": "j-g", "port": "5432", "addressMode": "alloc", "checks": [{"type": "tcp", "addressMode": "alloc"}]}]);
    assert_eq!([&group["services"], &group["ports"]], [&expected, &Value::Null]);
}

#[test]
fn what_a_server_adds_to_a_job_keeps_it_from_no_node() {
    let signals = "constraint {\nattribute = \"${attr.os.signals}\"\nset_contains = \"SIGHUP\"\n}";
    assert_eq!(group("", signals, "")["constraints"], Value::Null);
}

#[test]
fn a_numeric_port_is_taken_in_every_address_mode() {
    let of = |mode: &str| {
        let service =
            format!("service {{\nname = \"s\"\nport = 80\naddress_mode = {mode:?}\ncheck {{ type = \"tcp\" }}\n}}");
        group("", "", &service)["services"][0].take()
    };
    assert_eq!(of("host"), json!({"name": "s", "port": "80", "checks": [{"type": "tcp"}]}));
    let checks = json!([{"type": "tcp", "addressMode": "driver"}]);
    assert_eq!(of("driver"), json!({"name": "s", "port": "80", "addressMode": "driver", "checks": checks}));
}

#[test]
fn a_template_that_names_no_signal_sends_sighup() {
    let template = task("template {\ndata = \"a\"\ndestination = \"local/a\"\nchange_mode = \"signal\"\n}");
    assert_eq!(template["templates"][0]["changeSignal"], "SIGHUP");
}

#[test]
fn a_schedule_takes_the_full_names_of_days_and_months() {
    let text = file("type = \"batch\"\nperiodic { cron = \"0 3 * March,may MONDAY-friday\" }", "", "");
    assert_eq!(job(&text)["spec"]["periodic"]["cron"], "0 3 * mar,may mon-fri");
}

#[test]
fn a_container_keeps_the_signal_and_the_cpu_limit_that_it_asks_for() {
    let container = |config: &str| {
        let task = format!("driver = \"docker\"\nkill_signal = \"SIGTERM\"\nconfig {{\nimage = \"i\"\n{config}\n}}");
        let group = as_carried(job(&file("", "", &task))["spec"].take());
        let task = group.task_as_run(&group.tasks[0]);
        (json!(task.kill_signal), task.cpu_limit().is_some())
    };
    assert_eq!(["cpu_hard_limit = true", ""].map(container), [(json!("SIGTERM"), true), (json!("SIGTERM"), false)]);
}

fn as_carried(spec: Value) -> drover_schemas::Group {
    let spec: drover_schemas::JobSpec = serde_json::from_value(spec).unwrap();
    spec.template(&spec.groups[0])
}

#[test]
fn an_unchanged_file_needs_no_other_processes_or_agents_than_the_first_release_gave_it() {
    let service = "service {\nname = \"web\"\nmeta { team = \"blue\" }\n}";
    let task = "driver = \"docker\"\nkill_signal = \"SIGTERM\"\nconfig {\nimage = \"i\"\ncpu_hard_limit = true\n}";
    let spec = job(&file("", service, task))["spec"].take();
    // That release left out the limit, the signal and the meta.
    let mut stored = spec.clone();
    stored["groups"][0]["services"] = json!([{"name": "web"}]);
    stored["groups"][0]["tasks"] = json!([{
        "name": "t",
        "driver": "docker",
        "config": {"image": "i"},
        "resources": {"memory": "300Mi"},
    }]);
    let [stored, applied] = [stored, spec].map(as_carried);
    assert!(stored.task_as_run(&stored.tasks[0]).cpu_limit().is_some());
    assert_eq!((applied.process_hash(), applied.level()), (stored.process_hash(), stored.level()));
}
