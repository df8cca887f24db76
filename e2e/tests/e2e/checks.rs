//! Checks, and what they decide.

use drover_e2e::{Cluster, Store, until};
use drover_schemas::AllocationPhase;
use serde_json::{Value, json};

use crate::manifests::*;

fn checked(job: Value, check: Value) -> Value {
    let check = check.with(json!({"interval": "100ms"}));
    job.with_group(json!({"ports": [{"name": "http"}], "services": [{"name": "s", "port": "http", "checks": [check]}]}))
}

#[test]
fn each_kind_of_check_says_why_it_fails_and_then_passes() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let serve = format!("{}; exec python3 -m http.server $DROVER_PORT_http --bind 127.0.0.1", gate("listen"));
    let script = json!(["-c", "test -e $SANDBOX/listen || { echo \"${DROVER_JOB} says no\"; exit 3; }"]);
    let cases = [
        ("tcp", json!({"type": "tcp"}), "connection refused"),
        ("script", json!({"type": "script", "command": "sh", "args": script}), "exited with code 3: script says no"),
        (
            "slow",
            json!({"type": "script", "command": "sh", "args": ["-c", gate("listen")], "timeout": "500ms"}),
            "no answer within 500ms",
        ),
        (
            "http",
            json!({"type": "http", "path": "/local/?q=1", "header": {"Host": "example.com"}}),
            "connection refused",
        ),
    ];
    for (name, check, cause) in &cases {
        cluster.apply(&checked(service(name, 1, &serve), check.clone()));
        let job = cluster.api.await_job(name, "says why", |job| job.status.groups[0].message.contains(cause));
        assert_eq!((job.status.groups[0].healthy, &*job.status.groups[0].reason), (0, "CheckFailing"));
    }
    cluster.open_gate("listen");
    cases
        .iter()
        .for_each(|(name, ..)| _ = cluster.api.await_job(name, "is healthy", |job| job.status.groups[0].healthy == 1));

    let pids = cluster.api.pids("http");
    cluster.apply(&checked(service("http", 1, &serve), json!({"type": "http", "path": "/missing"})));
    cluster.api.await_job("http", "is unhealthy", |job| job.status.groups[0].message.contains("GET /missing: 404"));
    assert_eq!(cluster.api.pids("http"), pids, "new checks need no new process");
    cases.iter().for_each(|(name, ..)| _ = cluster.run(&["stop", name, "--wait"]).succeeds());
    until("no check is left running", || cluster.sandbox.task_processes().is_empty());
}

#[test]
fn a_task_that_stays_unhealthy_is_restarted_and_in_the_end_fails_with_its_last_lines() {
    let mut cluster = Cluster::start_with(Store::Embedded, 1, &["--gc-after", "0s"]);
    let check = json!({"type": "script", "command": "test", "args": ["!", "-e", "$SANDBOX/sick"], "checkRestart": {"limit": 3, "grace": "1s"}});
    let policies = json!({"restart": {"attempts": 1, "delay": "10ms"}, "reschedule": {"attempts": 0}});
    cluster.apply_and_wait(&checked(service("web", 1, &format!("seq 100; {STAY}")), check).with_group(policies));
    cluster.restart_agent("a");
    cluster.open_gate("sick");
    let failed = cluster.api.await_allocation("web", "fails", |it| it.status.phase == AllocationPhase::Failed).status;
    assert_eq!(
        (failed.tasks[0].restarts, &*failed.message),
        (1, "task main: stopped as unhealthy; check s/script-1: exited with code 1")
    );

    cluster.agent("a").kill();
    let last_lines: String = (81..=100).map(|number| format!("{number}\n")).collect();
    assert_eq!(cluster.run(&["logs", "web"]).succeeds(), last_lines);
    until("the failure is told", || {
        let page = cluster.run(&["describe", "job", "web"]).succeeds();
        page.contains("Last output of task main") && page.contains("AllocationFailed")
    });
}

#[test]
fn a_check_sends_its_method_and_body_over_tls_and_believes_a_stranger_only_if_told_to() {
    let cluster = Cluster::start(Store::Embedded, 1);
    drover_e2e::Pki::create(cluster.sandbox.root()).issue("task", "task.test");
    let server = r#"
import http.server as h, os, ssl
class Ready(h.BaseHTTPRequestHandler):
    def do_PUT(self):
        self.send_response(200 if self.rfile.read(int(self.headers["Content-Length"])) == b"ping" else 400)
        self.end_headers()
server, tls = h.HTTPServer(("127.0.0.1", int(os.environ["DROVER_PORT_http"])), Ready), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("$SANDBOX/task.pem", "$SANDBOX/task.key")
server.socket = tls.wrap_socket(server.socket, server_side=True)
server.serve_forever()"#;
    let secure = |tls: Value| {
        let job = service("j", 1, "").with_task(json!({"config": {"command": "python3", "args": ["-c", server]}}));
        checked(job, json!({"type": "http", "method": "PUT", "body": "ping", "tls": tls, "timeout": "30s"}))
    };
    cluster.apply_and_wait(&secure(json!({"skipVerify": true})));
    cluster.apply(&secure(json!({"serverName": "task.test"})));
    cluster
        .api
        .await_job("j", "distrusts it", |job| job.status.groups[0].message.contains("TLS: invalid peer certificate"));
}
