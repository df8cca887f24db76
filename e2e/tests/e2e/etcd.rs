//! etcd as it is run in production: with TLS and users, shared, full, and short of members.

use std::ffi::OsStr;

use drover_e2e::{Api, Cluster, Etcd, Pki, Relay, Sandbox, Store, eventually, own_address, until};
use etcd_client::{Certificate, ConnectOptions, GetOptions, Identity, Permission, TlsOptions};
use http::Method;
use serde_json::{Value, json};

use crate::api::MAPS;
use crate::manifests::*;

#[test]
fn debians_etcd_is_reached_with_tls_a_certificate_a_password_and_a_prefix() {
    secured(Etcd::USUAL.as_ref());
}

#[test]
fn conda_forges_etcd_is_reached_with_tls_a_certificate_a_password_and_a_prefix() {
    let Some(program) = Etcd::of_conda_forge() else { return };
    secured(program.as_os_str());
}

fn secured(program: &OsStr) {
    let (sandbox, address) = (Sandbox::create(), own_address().to_string());
    let (pki, url) = (Pki::create(sandbox.root()), format!("https://{address}:12379"));
    ["etcd", "client", "root"].into_iter().for_each(|name| pki.issue(name, &address));
    let [ca, certificate, key] =
        ["ca.pem", "etcd.pem", "etcd.key"].map(|name| sandbox.path(name).display().to_string());
    let flags = ["--trusted-ca-file", &ca, "--cert-file", &certificate, "--key-file", &key, "--client-cert-auth"];
    let mut etcd = Etcd::start_with(program, &url, &flags);

    let runtime = tokio::runtime::Runtime::new().unwrap();
    let read = |name: &str| std::fs::read(sandbox.path(name)).unwrap();
    let tls = TlsOptions::new()
        .ca_certificate(Certificate::from_pem(read("ca.pem")))
        .identity(Identity::from_pem(read("root.pem"), read("root.key")));
    let mut root = runtime
        .block_on(async {
            let mut root = etcd_client::Client::connect([&url], Some(ConnectOptions::new().with_tls(tls))).await?;
            for name in ["root", "drover"] {
                root.user_add(name, "pass word", None).await?;
                root.role_add(name).await?;
                root.user_grant_role(name, name).await?;
            }
            root.role_grant_permission("drover", Permission::read_write("/team/").with_prefix()).await?;
            root.auth_enable().await.map(|_| root)
        })
        .unwrap();

    std::fs::write(sandbox.path("password"), "pass word\r\n").unwrap();
    std::fs::write(sandbox.path("wrong"), "guess").unwrap();
    let all = format!(
        "server --data-dir server-1 --listen {address}:17646 --etcd {url} --etcd-prefix /team --etcd-user drover \
         --etcd-password-file password --etcd-ca-file ca.pem --etcd-cert-file client.pem --etcd-key-file client.key"
    );
    for (right, wrong, cause) in [
        ("file password", "file wrong", "authentication failed"),
        ("/team", "/other", "permission denied"),
        ("ca.pem", "client.key", "--etcd-ca-file client.key holds no certificate"),
        ("ca.pem", "root.pem", "certificate"),
        ("client.key", "absent.key", "cannot read --etcd-key-file absent.key"),
        (" --etcd-cert-file client.pem --etcd-key-file client.key", "", "is unavailable"),
        ("https://", "http://", "every URL must start with https://"),
    ] {
        let said = sandbox.run(&all.replace(right, wrong).split(' ').collect::<Vec<_>>()).fails_with(cause);
        assert!(!said.contains("guess") && !said.contains("pass word"), "{said}");
    }
    let mut server = sandbox.daemon("server", &all.split(' ').collect::<Vec<_>>());
    server.await_output("listening on");
    let api = Api::from_kubeconfig(&sandbox.path("server-1/kubeconfig"));
    api.call(Method::POST, MAPS, &config_map("before"));
    let keys = runtime.block_on(root.get("", Some(GetOptions::new().with_all_keys()))).unwrap();
    assert!(keys.count() > 5 && keys.kvs().iter().all(|entry| entry.key().starts_with(b"/team/")));

    // etcd forgets its sessions.
    etcd.restart();
    until("the server is back in", || api.try_call(Method::GET, MAPS, &Value::Null).is_ok());
    api.call(Method::POST, MAPS, &config_map("after"));
}

#[test]
fn one_member_may_fail_and_without_a_quorum_the_answer_is_503() {
    let (sandbox, mut members) = (Sandbox::create(), Etcd::three(Etcd::USUAL.as_ref()));
    let urls = members.iter().map(|member| &*member.url).collect::<Vec<_>>().join(",");
    let mut server = sandbox.daemon(
        "server",
        &["server", "--data-dir", "server-1", "--listen", &format!("{}:17646", own_address()), "--etcd", &urls],
    );
    server.await_output("listening on");
    let api = Api::from_kubeconfig(&sandbox.path("server-1/kubeconfig"));
    api.call(Method::POST, MAPS, &config_map("m"));
    let mut watch = api.watch(&format!("{MAPS}?watch=true")).unwrap();
    let set = |value: &str| api.try_call(Method::PATCH, &format!("{MAPS}/m"), &json!({"data": {"v": value}}));
    let readiness = || api.send(Method::GET, "/readyz", "", b"").0;

    members[0].daemon.kill();
    eventually("another member is used", || set("two members").ok());
    members[1].daemon.kill();
    for error in [set("one member").unwrap_err(), api.try_call(Method::GET, MAPS, &Value::Null).unwrap_err()] {
        assert!(
            error.code() == Some(503) && error.to_string().contains(&format!("etcd at {urls} is unavailable")),
            "{error}"
        );
    }
    until("it is not ready", || readiness() == 503);
    assert_eq!(
        (api.send(Method::GET, "/livez", "", b"").0, api.items(&format!("{MAPS}?resourceVersion=0")).len()),
        (200, 1)
    );

    members[0].restart();
    eventually("the quorum is back", || set("again").ok());
    until("it is ready", || readiness() == 200);
    assert!(watch.any(|event| event["object"]["data"]["v"] == "again"), "a watch lives through it all");
}

#[test]
fn a_store_watch_that_falls_silent_is_resumed_and_misses_nothing() {
    let cluster = Cluster::start(Store::Etcd, 0);
    let relay = Relay::to(&cluster.etcd.as_ref().unwrap().url);
    let (listen, etcd) = (format!("{}:17646", own_address()), format!("http://{}", relay.address));
    let mut second = cluster.sandbox.daemon(
        "second",
        &["server", "--data-dir", "second", "--listen", &listen, "--etcd", &etcd, "--key-file", "server-1/cluster-key"],
    );
    second.await_output("listening on");
    let watch =
        Api::from_kubeconfig(&cluster.sandbox.path("second/kubeconfig")).watch(&format!("{MAPS}?watch=true")).unwrap();
    relay.silence(true);
    cluster.apply(&config_map("unheard"));
    second.await_output("is unavailable");
    relay.silence(false);
    cluster.apply(&config_map("heard"));
    assert_eq!(
        watch.take(2).map(|event| event["object"]["metadata"]["name"].clone()).collect::<Vec<_>>(),
        ["unheard", "heard"]
    );
}

#[test]
fn a_full_etcd_refuses_writes_clearly_and_is_still_read() {
    let (sandbox, address) = (Sandbox::create(), own_address());
    let etcd = Etcd::start_with(
        Etcd::USUAL.as_ref(),
        &format!("http://{address}:12379"),
        &["--quota-backend-bytes", "3000000"],
    );
    let mut server = sandbox.daemon(
        "server",
        &["server", "--data-dir", "server-1", "--listen", &format!("{address}:17646"), "--etcd", &etcd.url],
    );
    server.await_output("listening on");
    crate::operation::fill_and_read_on(&mut server, &sandbox.path("server-1"));
}
