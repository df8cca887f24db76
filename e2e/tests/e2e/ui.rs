//! The web UI, in a real browser.

mod browser;

use std::io::{Read, Write};
use std::net::TcpStream;

use drover_e2e::fleet::{self, Fleet};
use drover_e2e::{Cluster, Daemon, Store, eventually, until};
use drover_schemas::{Condition, JobPhase};
use nix::sys::signal::Signal;
use serde_json::json;

use self::browser::{Browser, ENTER, ESCAPE, TAB, forwarder, has_chromium};
use crate::manifests::{Edit, STAY, gate, namespace, service};

const MARKUP: &str = "<img src=x onerror=document.title=1><b>bold</b>";
const ROWS: &str = "[aria-label=Allocations] tbody tr";

/// A browser that has followed the link of `drover ui`.
fn signed_in(cluster: &Cluster, flags: &[&str]) -> (Browser, Daemon) {
    let (daemon, link) = forwarder(cluster, flags);
    let browser = Browser::open(cluster, &link);
    browser.sees("h1", "Overview");
    (browser, daemon)
}

fn token(cluster: &Cluster, name: &str, flags: &[&str]) -> String {
    cluster.run(&[&["token", "create", name], flags].concat()).succeeds().trim().to_owned()
}

#[test]
fn a_job_is_promoted_undone_scaled_restarted_and_stopped() {
    if !has_chromium() {
        return;
    }
    let cluster = Cluster::start(Store::Embedded, 1);
    let update = json!({"update": {"canary": 1, "maxParallel": 3}});
    let version =
        |value: &str| service("web", 2, STAY).with_group(update.clone()).with_task(json!({"env": {"V": value}}));
    let runs = |version: u32, count: usize| {
        let versions = || cluster.api.running("web").iter().map(|it| it.spec.job_version).collect::<Vec<_>>();
        until(&format!("{count} of version {version} run"), || versions() == vec![version; count]);
    };
    cluster.apply_and_wait(&version("old"));
    let (browser, _ui) = signed_in(&cluster, &[]);
    browser.sees("main", "Nothing needs attention");

    cluster.apply(&version("new"));
    browser.sees(".concerns", "Awaiting promotion");
    browser.click("web");
    browser.sees(".rollout", "1/1 canaries healthy");
    browser.counts(ROWS, 3);
    browser.sees(ROWS, "canary");
    browser.act("Promote");
    runs(2, 2);
    browser.sees(".title", "Healthy");
    browser.counts(".rollout", 0);

    browser.click("Versions");
    browser.sees(".diff code", "spec.groups[main].tasks[main].env.V");
    assert_eq!([browser.texts(".diff del"), browser.texts(".diff ins")], [["old"], ["new"]]);
    browser.click("Scale");
    browser.fill("dialog input", &format!("3{ENTER}"));
    runs(2, 3);
    browser.act("Undo");
    browser.act("Promote");
    runs(3, 3);
    assert_eq!(cluster.api.get("jobs/web")["spec"]["groups"][0]["tasks"][0]["env"]["V"], "old");

    browser.act("Restart");
    browser.act("Promote");
    runs(4, 3);
    // What the page writes as YAML reads back as the same job. Any apply removes the note of the undo.
    browser.click("Manifest");
    browser.click("Edit");
    browser.click("Plan");
    browser.sees(".fates", "3 unchanged");
    assert_eq!(browser.texts(".diff code"), [r#"metadata.annotations["drover.dev/reverted"]"#]);
    browser.click("web");
    browser.act("Stop");
    cluster.api.await_phase("web", JobPhase::Stopped);
    browser.sees(".title", "Stopped");
}

#[test]
fn logs_stream_as_text_and_a_drain_moves_their_allocation() {
    if !has_chromium() {
        return;
    }
    let mut cluster = Cluster::start(Store::Embedded, 1);
    let script = format!("echo '{MARKUP}'; {}; printf '\\033[31mlater\\033[0m\\n' >&2; {STAY}", gate("go"));
    let mut job = service("web", 1, &script);
    job["metadata"]["labels"] = json!({"team": "blue"});
    job["metadata"]["annotations"] = json!({"note": MARKUP});
    cluster.apply_and_wait(&job);
    cluster.add_agent("b", &[]);
    let (browser, _ui) = signed_in(&cluster, &[]);

    // The server refuses markup in a label's value. An annotation can have it.
    browser.go("jobs/default/web?tab=manifest");
    browser.sees(".pairs", "team=blue");
    browser.sees(".manifest", MARKUP);
    browser.counts("main :is(img, b)", 0);
    browser.go("allocations");
    browser.click(cluster.api.running("web")[0].metadata.name.as_deref().unwrap());
    browser.sees(".log", MARKUP);
    browser.counts("main :is(img, b)", 0);
    cluster.open_gate("go");
    until("the next line has come", || browser.texts(".log") == [format!("{MARKUP}\nlater\n")]);
    browser.sees(".timeline", "Started");
    browser.sees(".chart", "of 128 MiB reserved");
    let is_refused = "try { document.body.innerHTML = '<b>'; return false } catch { return true }";
    assert_eq!(browser.run(is_refused, &[]), true, "the page's policy lets no string become markup");

    browser.click("a");
    browser.counts(ROWS, 1);
    browser.click("Drain");
    browser.fill("[name=deadline]", &format!("soon{ENTER}"));
    browser.sees("dialog .problem", "soon");
    browser.fill("[name=deadline]", &format!("10m{ENTER}"));
    browser.sees(".title", "Drained");
    browser.counts(ROWS, 0);
    assert!(cluster.api.node("a").status.conditions.holds(Condition::DRAINED));
    assert_eq!(cluster.api.running("web")[0].spec.node_name, "b");
    browser.go("nodes");
    browser.sees(".tile[href$='/b']", "1 allocation");
    browser.sees(".legend", "web");
}

#[test]
fn a_manifest_is_planned_and_applied_and_its_failure_explained() {
    if !has_chromium() {
        return;
    }
    let cluster = Cluster::start(Store::Embedded, 1);
    let (browser, _ui) = signed_in(&cluster, &[]);
    let manifest = |count: &str| {
        let task = "{name: t, driver: raw_exec, config: {command: sh, args: [-c, 'echo no disk; exit 7']}}";
        let group = format!("  - name: g\n    {count}: 1\n    restart: {{attempts: 0}}\n    tasks: [{task}]");
        format!("apiVersion: drover.dev/v1\nkind: Job\nmetadata: {{name: crash}}\nspec:\n  groups:\n{group}")
    };
    browser.go("apply");
    browser.fill("textarea", &manifest("cuont"));
    browser.click("Plan");
    browser.sees(".problems", "Line 7");
    browser.sees(".problems", "cuont");
    assert_eq!(browser.texts("textarea"), [manifest("cuont")]);

    browser.fill("textarea", &manifest("count"));
    browser.click("Plan");
    browser.sees(".fates", "1 created");
    assert!(!cluster.api.exists("jobs/crash"));
    browser.click("Apply");
    browser.click("crash");
    browser.sees(".diagnosis .output", "no disk");
    browser.sees(".diagnosis", "What to do");
    browser.go("");
    browser.sees(".concerns", "crash");
}

#[test]
fn a_lost_server_shows_as_stale_until_it_is_back() {
    if !has_chromium() {
        return;
    }
    let mut cluster = Cluster::start(Store::Embedded, 0);
    cluster.apply(&service("first", 0, STAY));
    let (browser, _ui) = signed_in(&cluster, &[]);
    browser.go("jobs");
    browser.sees("tbody", "first");
    browser.sees(".brand", "Live");

    cluster.server.kill();
    browser.sees(".stale", "Stale");
    browser.sees("tbody", "first");
    cluster.restart_server();
    cluster.apply(&service("second", 0, STAY));
    browser.sees("tbody", "second");
    browser.counts(".stale", 0);

    // This closes no connection, so only the silence tells.
    cluster.server.signal(Signal::SIGSTOP);
    browser.sees(".stale", "Stale");
    cluster.server.signal(Signal::SIGCONT);
    browser.sees(".brand", "Live");
}

#[test]
fn a_refusal_and_an_ended_sign_in_keep_what_was_typed() {
    if !has_chromium() {
        return;
    }
    let cluster = Cluster::start(Store::Embedded, 0);
    cluster.apply(&namespace("team"));
    cluster.try_apply(&service("web", 0, STAY), &["-n", "team"]).succeeds();
    cluster.user("ada", &["--role", "viewer", "-n", "team"]);
    let editor = token(&cluster, "bob", &["--role", "editor", "-n", "team"]);
    let link = |ttl: &str| cluster.run(&["ui", "--direct", "--kubeconfig", "ada.yaml", "--ttl", ttl]).succeeds();

    // Her role covers one namespace, and the UI begins there.
    let browser = Browser::open(&cluster, link("1h").trim());
    browser.sees(".statistics", "Jobs");
    browser.counts(".problem, nav [href='#/nodes']", 0);
    assert_eq!(browser.run("return location.hash + document.cookie", &[]), "#/");
    browser.go("jobs");
    browser.click("web");
    browser.click("Scale");
    browser.fill("[name=count]", &format!("7{ENTER}"));
    browser.sees("dialog .problem", "ada");
    assert_eq!(browser.texts("[name=count]"), ["7"]);

    // The watch ends with the session, and so the page learns of it unasked.
    browser.visit(link("2s").trim());
    browser.sees(".sign-in", "Your sign-in has ended");
    browser.fill("[name=token]", &format!("bob.wrong{ENTER}"));
    browser.counts(".sign-in .problem", 1);
    browser.fill("[name=token]", &format!("{editor}{ENTER}"));
    browser.sees(".user", "bob");
    assert_eq!(browser.texts("[name=count]"), ["7"]);
    assert_ne!(browser.run("return sessionStorage['drover.token']", &[]), editor, "only a session is kept");
    browser.submit();
    browser.counts("dialog", 0);
    assert_eq!(cluster.api.get("/apis/drover.dev/v1/namespaces/team/jobs/web")["spec"]["groups"][0]["count"], 7);

    browser.go("apply");
    browser.fill("textarea", "kind: Job");
    cluster.run(&["token", "revoke", "bob"]).succeeds();
    browser.click("Plan");
    browser.sees(".sign-in", "Your sign-in has ended");
    assert_eq!(browser.texts("textarea"), ["kind: Job"]);
}

#[test]
fn long_lists_are_paged_and_searched_by_keyboard() {
    if !has_chromium() {
        return;
    }
    let cluster = Cluster::start_with(Store::Embedded, 0, &["--node-timeout", "60s"]);
    let _fleet = Fleet::join(&cluster, 40);
    cluster.apply(&fleet::job("many", 110, &json!({})));
    cluster.apply(&fleet::job("needle", 2, &json!({})));
    let (browser, _ui) = signed_in(&cluster, &[]);
    browser.counts(".cell", 40);

    browser.press("ga");
    let mut seen = Vec::new();
    for range in ["1–50 of 112", "51–100 of 112", "101–112 of 112"] {
        if !seen.is_empty() {
            browser.click("Next");
        }
        browser.sees(".pager", range);
        seen.extend(browser.texts(".row-link"));
    }
    let all: Vec<_> = cluster.api.items("allocations").into_iter().map(|it| it["metadata"]["name"].clone()).collect();
    assert_eq!(all, seen);
    cluster.run(&["scale", "needle", "3"]).succeeds();
    browser.sees(".pager", "101–113 of 113");

    browser.press("/eedl");
    browser.sees(".pager", "1–3 of 3");
    // Past the filter of phases to the first row, and on to the second.
    browser.press(&format!("{TAB}{TAB}j{ENTER}"));
    browser.sees("h1", "needle-main-1-");
    browser.press("?");
    browser.sees("dialog", "Keyboard shortcuts");
    browser.press(ESCAPE);
    browser.counts("dialog", 0);
    browser.press("gn");
    browser.sees(".pager", "of 40");
    browser.press("/link=shaky");
    browser.sees(".pager", "1–1 of 1");
}

/// The whole answer to a request without a browser.
fn exchange(link: &str, request: &str, header: &str, body: &str) -> String {
    let address = link.split('/').nth(2).unwrap();
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "{request} HTTP/1.0\r\n{header}Content-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

#[test]
fn the_forwarder_lends_no_credential_and_its_ticket_works_once() {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    let (mut ui, link) = forwarder(&cluster, &[]);
    let code = |request: &str, header: &str, body: &str| exchange(&link, request, header, body)[9..12].to_owned();
    let jobs = "GET /apis/drover.dev/v1/jobs";
    assert_eq!(code(jobs, "", ""), "401");
    let page = exchange(&link, "GET /ui", "", "");
    assert!(page.contains("default-src 'none'") && page.contains("frame-ancestors 'none'"), "{page}");

    let ticket = link.split(['=', '&']).nth(1).unwrap();
    assert_eq!([code("POST /ui/ticket", "", ""), code("POST /ui/ticket", "", &"0".repeat(64))], ["401", "401"]);
    let answer = exchange(&link, "POST /ui/ticket", "", ticket);
    let session: serde_json::Value = serde_json::from_str(answer.split_once("\r\n\r\n").unwrap().1).unwrap();
    let header = format!("Authorization: Bearer {}\r\n", session["token"].as_str().unwrap());
    assert_eq!(
        [code(jobs, &header, ""), code(jobs, "", ""), code("POST /ui/ticket", "", ticket)],
        ["200", "401", "401"]
    );

    assert_eq!(cluster.run(&["ui", "--listen", "0.0.0.0:0"]).code, Some(2));
    cluster.server.kill();
    assert_eq!(code(jobs, &header, ""), "502");
    ui.signal(Signal::SIGINT);
    assert!(ui.await_exit().success());
}

#[test]
fn the_browser_is_started_with_the_link() {
    let cluster = Cluster::start(Store::Embedded, 0);
    let script = cluster.sandbox.path("browser");
    let install = format!("printf '#!/bin/sh\\necho \"$1\" > opened' > {0}; chmod +x {0}", script.display());
    assert!(cluster.sandbox.command_of("sh".as_ref(), &["-c", &install]).status().unwrap().success());
    let mut command = cluster.command(&["ui"]);
    command.env("BROWSER", script);
    let ui = Daemon::start(command, cluster.sandbox.path("ui.log"));
    let link = eventually("the browser has the link", || Some(cluster.read("opened")).filter(|it| it.ends_with('\n')));
    assert!(link.contains("#ticket=") && ui.output().contains(&link), "{link}");
}

#[test]
fn a_periodic_job_whose_launch_is_refused_needs_attention() {
    if !has_chromium() {
        return;
    }
    let cluster = Cluster::start(Store::Embedded, 0);
    let yearly = json!({"spec": {"periodic": {"cron": "0 0 1 1 *"}}});
    cluster.apply(&crate::manifests::batch("yearly", 1, "true").with(yearly));
    let mut job = cluster.api.await_job("yearly", "is ready", |job| job.status.conditions.holds(Condition::READY));
    let (browser, _ui) = signed_in(&cluster, &[]);
    let script = "const job = JSON.parse(arguments[0]);
        return import('/ui/model/standing.js').then(it => [it.ofJob(job).label, it.needsAttention(it.ofJob(job))])";
    assert_eq!(browser.run(script, &[&json!(job).to_string()]), json!(["Scheduled", false]));
    job.status.conditions.set(Condition::READY, false, "WriteRefused", "it is too large", Default::default());
    assert_eq!(browser.run(script, &[&json!(job).to_string()]), json!(["Write refused", true]));
}

#[test]
fn undo_chooses_the_version_and_the_count_that_the_command_does() {
    if !has_chromium() {
        return;
    }
    let cluster = Cluster::start(Store::Embedded, 1);
    let names = ["clicked", "typed"];
    for (release, count) in [("old", 1), ("good", 1), ("buggy", 2)] {
        let jobs = names.map(|name| service(name, count, STAY).with_task(json!({"env": {"V": release}})));
        cluster.apply_and_wait(&json!(jobs));
    }
    for name in names {
        cluster.run(&["restart", name, "--wait"]).succeeds();
    }
    cluster.run(&["rollout", "undo", "typed"]).succeeds();
    let (browser, _ui) = signed_in(&cluster, &[]);
    browser.go("jobs/default/clicked");
    browser.act("Undo");
    cluster.api.await_job("clicked", "has gone back", |job| job.status.version == 5);
    let [clicked, typed] = names.map(|name| cluster.api.get(&format!("jobs/{name}"))["spec"].take());
    assert_eq!(clicked, typed);
    assert_eq!(clicked["groups"][0]["tasks"][0]["env"]["V"], "good");
    assert_eq!(clicked["groups"][0]["count"], 1);
}
