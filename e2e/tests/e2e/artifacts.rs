//! Artifacts, from a server of the test's own.

use drover_e2e::{Cluster, Daemon, Pki, Ran, Store, binary, own_address};
use serde_json::{Value, json};

use crate::manifests::*;

/// `/flaky/` fails twice, `/moved/` redirects, `/private/` wants a header, and `/mute` never answers.
const SERVER: &str = r#"
import http.server as h, ssl, sys, threading, time
failures = []
class Files(h.SimpleHTTPRequestHandler):
    def do_GET(self):
        *ways, name = self.path.split("/")
        if name == "mute": time.sleep(600)
        if "flaky" in ways and len(failures) < 2: return failures.append(self.send_error(503))
        if "private" in ways and self.headers["Key"] != "open": return self.send_error(403)
        if "moved" in ways: return self.send_response(302), self.send_header("Location", "/" + name), self.end_headers()
        self.path = "/" + name
        super().do_GET()
plain, secure = (h.ThreadingHTTPServer((sys.argv[1], port), Files) for port in (18080, 18443))
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("files.pem", "files.key")
secure.socket = tls.wrap_socket(secure.socket, server_side=True)
threading.Thread(target=secure.serve_forever).start()
print("serving", flush=True)
plain.serve_forever()
"#;

#[test]
fn artifacts_are_fetched_verified_cached_and_unpacked_before_anything_runs() {
    let (mut cluster, host) = (Cluster::start(Store::Embedded, 0), own_address().to_string());
    Pki::create(cluster.sandbox.root()).issue("files", &host);
    let make =
        "mkdir d; echo tar > d/a; tar czf a.tgz d; echo zip > z; python3 -m zipfile -c a.zip z; echo gz | gzip > g.gz
        printf '#!/bin/sh\\necho program\\n' > run; head -c 2000000 /dev/zero > big; sha256sum a.tgz";
    let sum = Ran::of(&mut cluster.sandbox.command_of("sh".as_ref(), &["-ec", make]), b"").succeeds()[..64].to_owned();
    let mut files = Daemon::start(
        cluster.sandbox.command_of("python3".as_ref(), &["-c", SERVER, &host]),
        cluster.sandbox.path("files.log"),
    );
    files.await_output("serving");
    let flags = ["--artifact-max-size", "1Mi", "--artifact-timeout", "6s"];
    let mut agent = cluster.sandbox.command_of(&binary(), &cluster.agent_args("a", &flags));
    agent.env("SSL_CERT_FILE", cluster.sandbox.path("ca.pem"));
    cluster.add_agent_as("a", agent);

    let url = |path: &str| format!("http://{host}:18080/{path}");
    let fetching = |name: &str, count, artifacts: Value| {
        let script = "local/run >> $JOURNAL; cat local/d/a ../alloc/z local/in/named >> $JOURNAL";
        let early = task("early", "echo $DROVER_JOB >> $JOURNAL").with(json!({"lifecycle": {"hook": "prestart"}}));
        job(name, "batch", count, &[task("main", script), early])
            .with_task(json!({"artifacts": artifacts}))
            .with_group(once())
    };
    let pack = |sum: &str| json!({"source": url("a.tgz"), "options": {"checksum": format!("sha256:{sum}")}});
    let refused = [
        ("sum", pack(&"0".repeat(64)), format!("its checksum is {sum}")),
        ("gone", json!({"source": url("nothing?token=hunter2")}), "nothing: the server answers 404".into()),
        ("big", json!({"source": url("big")}), "--artifact-max-size".into()),
        ("mute", json!({"source": url("mute")}), "--artifact-timeout".into()),
        ("bare", json!({"source": url("private/run")}), "403".into()),
    ];
    refused.iter().for_each(|(name, artifact, _)| cluster.apply(&fetching(name, 1, json!([artifact]))));
    let waiting = cluster.api.await_allocation("mute", "names its step", |it| it.status.reason == "Downloading");
    assert!(waiting.status.deadline.is_some());
    for (name, _, cause) in refused {
        let failed = cluster.api.await_allocation(name, "fails", |it| it.status.reason == "ArtifactFailed");
        assert!(
            failed.status.message.contains(&cause) && cluster.journal.lines().is_empty(),
            "{}",
            failed.status.message
        );
    }

    let artifacts = json!([
        pack(&sum),
        {"source": format!("https://{host}:18443/private/run"), "headers": {"Key": "open"}},
        {"source": url("moved/${DROVER_TASK}/a.zip"), "destination": "../alloc"},
        {"source": url("flaky/g.gz"), "destination": "local/in/named", "mode": "file"},
    ]);
    cluster.apply_and_wait(&fetching("all", 2, artifacts));
    assert_eq!(cluster.journal.sorted().join(" "), "all all gz gz program program tar tar zip zip");
    assert_eq!(
        files.output().matches("GET /a.tgz").count(),
        2,
        "once with the wrong checksum, and once for both slots"
    );
}

#[test]
fn a_file_of_the_node_is_unpacked_from_any_packing_and_can_be_a_template() {
    let mut cluster = Cluster::start(Store::Embedded, 1);
    let make = r#"mkdir d; echo '{{ key "app/word" }}' > d/t; tar cJf a.tar.xz d; echo one | zstd > z.zst; echo two | zstd >> z.zst
        echo bz | bzip2 > b.bz2; echo lone > l; python3 -m zipfile -c lone.zip l; python3 -m zipfile -c two.zip l d; md5sum b.bz2"#;
    let sum = Ran::of(&mut cluster.sandbox.command_of("sh".as_ref(), &["-ec", make]), b"").succeeds()[..32].to_owned();
    let from = |name: &str, fields: Value| json!({"source": format!("file://$SANDBOX/{name}")}).with(fields);
    let fetching = |artifacts: Value| {
        let task = json!({"artifacts": artifacts, "templates": [{"source": "local/d/t", "destination": "local/word"}]});
        batch("j", 1, "cat local/word local/z local/b local/named; stat -c %a local/d local/d/t local/b")
            .with_task(task)
            .with_group(once())
    };
    let as_file = json!({"mode": "file", "destination": "local/named"});
    let all = fetching(json!([
        from("a.tar.xz", json!({"writable": true})),
        from("z.zst", json!({})),
        from("b.bz2", json!({"options": {"checksum": format!("md5:{sum}")}})),
        from("lone.zip", as_file.clone()),
    ]));
    cluster.apply(&config_map("app").with(json!({"data": {"word": "rendered"}})));
    cluster.try_apply(&all, &["--wait"]).fails_with("--allow-host-paths");
    cluster.add_agent("a", &["--allow-host-paths"]);
    cluster.try_apply(&fetching(json!([from("two.zip", as_file)])), &["--wait"]).fails_with("exactly one file");
    cluster.apply_and_wait(&all);
    assert_eq!(cluster.run(&["logs", "j"]).succeeds(), "rendered\none\ntwo\nbz\nlone\n777\n666\n755\n");
}
