//! Roles, what no role can be made to give, and the audit log.

use drover_e2e::{Api, Cluster, Store, eventually, until};
use http::Method;
use serde_json::{Value, json};

use crate::manifests::*;

const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1/namespaces/default";
const TOKENS: &str = "/apis/drover.dev/v1/tokens";

#[track_caller]
fn assert_forbidden(api: &Api, method: Method, path: &str, body: &Value, cause: &str) {
    let (code, message) = api.refusal(method, path, body);
    assert!(code == 403 && message.contains(cause), "{path}: {code} {message}");
}

fn isolated(name: &str) -> Value {
    service(name, 0, STAY).with_task(json!({"driver": "exec"}))
}

#[test]
fn an_editor_runs_nothing_that_reaches_the_host_by_any_way() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let editor = cluster.user("ed", &["--role", "editor", "-n", "default"]);
    let container = |config: Value| {
        isolated("j").with_task(json!({"driver": "docker", "config": config.with(json!({"image": "x"}))}))
    };
    let mount =
        |kind: &str, source: &str| container(json!({"mounts": [{"type": kind, "source": source, "target": "/m"}]}));
    for (job, cause) in [
        (service("j", 0, STAY), "raw_exec"),
        (isolated("j").with_task(json!({"user": "root"})), "the user \"root\""),
        (isolated("j").with_task(json!({"user": "1000:0"})), "the user"),
        (container(json!({"privileged": true})), "privileged"),
        (container(json!({"capAdd": ["SYS_ADMIN"]})), "SYS_ADMIN"),
        (container(json!({"networkMode": "host"})), "network"),
        (container(json!({"networkMode": "3fa9"})), "network"),
        (mount("bind", "/etc"), "/etc"),
        (mount("bind", "local/${WHERE}"), "a mount"),
        (mount("volume", "local"), "a mount"),
    ] {
        assert_forbidden(&editor, Method::POST, "jobs", &job, cause);
    }
    editor.call(Method::POST, "jobs", &mount("bind", "local/file"));
    assert_forbidden(&editor, Method::PUT, "jobs/j", &service("j", 0, STAY), "jobs/host");
    let write = json!([{"verb": "create", "resource": "jobs", "namespace": "default", "name": "k", "body": service("k", 0, STAY)}]);
    assert_eq!(editor.call(Method::POST, "/drover/v1/writes", &write)[0]["code"], 403);

    cluster.apply_and_wait(&json!([
        service("raw", 1, STAY),
        batch("form", 1, "true").with(json!({"spec": {"parameterized": {}}}))
    ]));
    let allocation = format!("allocations/{}", cluster.api.allocations("raw")[0].metadata.name.as_ref().unwrap());
    let checks = json!([{"name": "s", "checks": [{"type": "script", "task": "main", "command": "id"}]}]);
    assert_forbidden(
        &editor,
        Method::PATCH,
        &allocation,
        &json!({"spec": {"group": {"services": checks}}}),
        "jobs/host",
    );
    assert_forbidden(&editor, Method::POST, &format!("{allocation}/exec?command=id"), &Value::Null, "jobs/host");
    assert_forbidden(&editor, Method::POST, "jobs/form/dispatch", &json!({}), "jobs/host");
    assert_forbidden(&editor, Method::PUT, "jobs/raw", &service("raw", 1, "evil"), "jobs/host");
    for command in [
        &["scale", "raw", "2", "--wait"][..],
        &["restart", "raw", "--wait"],
        &["logs", "raw"],
        &["describe", "job", "raw"],
        &["stop", "raw", "--wait"],
    ] {
        cluster.run(&[&["--kubeconfig", "ed.yaml"], command].concat()).succeeds();
    }

    cluster.apply(&json!([role("host", "use", "drover.dev", "jobs/host"), binding("host", "Role/host", "User/ed")]));
    editor.call(Method::POST, "jobs/form/dispatch", &json!({}));
    cluster.try_apply(&batch("mine", 1, "true"), &["--kubeconfig", "ed.yaml", "--wait"]).succeeds();
    cluster.run(&["--kubeconfig", "ed.yaml", "delete", "job", "mine"]).succeeds();

    cluster.apply_and_wait(&service("raw", 1, STAY));
    let mut shell =
        cluster.spawn("shell", &["--kubeconfig", "ed.yaml", "exec", "raw", "--", "sh", "-c", "echo inside; sleep 600"]);
    shell.await_output("inside");
    cluster.run(&["delete", "rolebinding", "host"]).succeeds();
    assert!(!shell.await_exit().success(), "an open session ends with the permission");
}

#[test]
fn scaling_logs_and_exec_are_permissions_of_their_own() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let mut web = service("web", 1, &format!("echo hello; {STAY}"));
    let second = web["spec"]["groups"][0].clone().with(json!({"name": "second", "count": 0}));
    web["spec"]["groups"].as_array_mut().unwrap().push(second);
    cluster.apply_and_wait(&web);
    let user = cluster.user("u", &[]);
    let allocation =
        format!("{}/allocations/{}", Api::DEFAULT, cluster.api.allocations("web")[0].metadata.name.as_ref().unwrap());
    let deeds = [
        (Method::PATCH, format!("{}/jobs/web/scale?group=second", Api::DEFAULT), r#"{"spec":{"replicas":0}}"#),
        (Method::GET, format!("{allocation}/log"), ""),
        (Method::POST, format!("{allocation}/exec?command=true"), ""),
        (Method::PATCH, format!("{}/jobs/web", Api::DEFAULT), "{}"),
    ];
    let grants = [
        ("patch", "drover.dev", "jobs/scale"),
        ("get", "", "pods/log"),
        ("create use", "drover.dev", "allocations/exec jobs/host"),
        ("*", "drover.dev", "jobs"),
    ];
    cluster.apply(&binding("b", "Role/r", "User/u"));
    for (granted, (verbs, group, resources)) in grants.into_iter().enumerate() {
        cluster.apply(&role("r", verbs, group, resources));
        for (tried, (method, path, body)) in deeds.iter().enumerate() {
            let (code, answer) = user.send(method.clone(), path, "application/merge-patch+json", body.as_bytes());
            assert_eq!(code, if tried == granted { 200 } else { 403 }, "with {resources}, {path}: {answer}");
        }
    }
}

#[test]
fn nobody_grants_more_than_they_hold() {
    let cluster = Cluster::start(Store::Embedded, 0);
    let lead = cluster.user("lead", &["--role", "editor", "-n", "default"]);
    let cluster_wide = |object: Value, kind: &str| object.with(json!({"kind": kind}));
    cluster.apply(&json!([
        role("grants", "*", "rbac.authorization.k8s.io", "roles rolebindings"),
        binding("grants", "Role/grants", "User/lead"),
        cluster_wide(role("issues", "*", "drover.dev", "tokens"), "ClusterRole"),
        cluster_wide(binding("issues", "ClusterRole/issues", "User/lead"), "ClusterRoleBinding"),
        role("signs", "create", "", "serviceaccounts/token"),
        binding("signs", "Role/signs", "User/lead"),
        account("mighty"),
        binding("mighty", "ClusterRole/administrator", "ServiceAccount/mighty"),
        binding("future", "ClusterRole/administrator", "User/future"),
    ]));
    let token = |name: &str, spec: Value| json!({"apiVersion": "drover.dev/v1", "kind": "Token", "metadata": {"name": name}, "spec": spec.with(json!({"secretHash": "a".repeat(64)}))});
    let (roles, bindings) = (format!("{RBAC}/roles"), format!("{RBAC}/rolebindings"));
    for (method, path, body) in [
        (Method::POST, &*roles, role("r", "use", "drover.dev", "jobs/host")),
        (Method::POST, &roles, role("r", "*", "drover.dev", "jobs")),
        (Method::PUT, &format!("{roles}/grants"), role("grants", "*", "*", "*")),
        (Method::POST, &bindings, binding("b", "ClusterRole/administrator", "User/lead")),
        (Method::POST, &bindings, binding("b", "ClusterRole/not-yet", "User/lead")),
        (Method::PUT, &format!("{bindings}/future"), binding("future", "ClusterRole/administrator", "User/lead")),
        (Method::POST, TOKENS, token("t", json!({"role": "administrator", "namespace": "default"}))),
        (Method::POST, TOKENS, token("t", json!({"role": "viewer"}))),
        (Method::POST, TOKENS, token("t", json!({"join": true}))),
        (Method::POST, TOKENS, token("future", json!({}))),
        (Method::PATCH, &format!("{TOKENS}/admin"), json!({"spec": {"secretHash": "a".repeat(64)}})),
        (Method::POST, "/api/v1/namespaces/default/serviceaccounts/mighty/token", json!({})),
        (Method::POST, "jobs", isolated("j").with_task(json!({"identity": {"serviceAccount": "mighty"}}))),
    ] {
        assert_forbidden(&lead, method, path, &body, "may not");
    }
    lead.call(Method::POST, &roles, &role("r", "get list", "drover.dev", "jobs"));
    lead.call(Method::POST, &bindings, &binding("b", "ClusterRole/viewer", "User/friend"));
    lead.call(Method::POST, TOKENS, &token("t", json!({"role": "editor", "namespace": "default"})));
    let viewer = "/apis/rbac.authorization.k8s.io/v1/clusterroles/viewer";
    assert_forbidden(&cluster.api, Method::PATCH, viewer, &json!({"rules": []}), "built in");

    cluster.apply(&json!([
        role("patches", "patch", "", "configmaps"),
        binding("patches", "Role/patches", "User/patcher")
    ]));
    let path = "/api/v1/namespaces/default/configmaps/new?fieldManager=m";
    let applied = cluster.user("patcher", &[]).send(
        Method::PATCH,
        path,
        "application/apply-patch+yaml",
        config_map("new").to_string().as_bytes(),
    );
    assert!(applied.0 == 403 && applied.1.contains("cannot create configmaps"), "{applied:?}");
}

#[test]
fn a_watch_ends_with_the_binding_that_allowed_it() {
    let cluster = Cluster::start(Store::Embedded, 0);
    cluster.apply(&json!([binding("b", "ClusterRole/editor", "User/u"), secret("before", "1")]));
    let mut watch = cluster.user("u", &[]).watch("/api/v1/namespaces/default/secrets?watch=true").unwrap();
    assert_eq!(watch.next().unwrap()["object"]["metadata"]["name"], "before");
    cluster.run(&["delete", "rolebinding", "b"]).succeeds();
    cluster.apply(&secret("after", "2"));
    assert_eq!(watch.next(), None);
}

#[test]
fn the_audit_log_says_who_changed_or_ran_what_and_no_log_or_error_has_a_secret() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let (ada, secrets) =
        (cluster.user("ada", &["--role", "administrator", "-n", "default"]), "/api/v1/namespaces/default/secrets");
    let created = ada.call(Method::POST, secrets, &secret("s", "hunter2"));
    cluster.try_apply(&service("web", 1, STAY), &["--kubeconfig", "ada.yaml", "--wait"]).succeeds();
    cluster.run(&["--kubeconfig", "ada.yaml", "exec", "web", "--", "echo", "a\nb"]).succeeds();
    ada.refusal(Method::DELETE, "/apis/drover.dev/v1/nodes/a", &Value::Null);

    let one = format!("{secrets}/s");
    let bad = |patch: Value| secret("bad", "").with(patch).to_string();
    let mut answers = String::new();
    for (method, path, media_type, body) in [
        (Method::POST, secrets, "json", bad(json!({"data": {"key": "hunter2!"}}))),
        (Method::POST, secrets, "json", bad(json!({"stringData": "hunter2"}))),
        (Method::POST, secrets, "json", bad(json!({"stringData": {"key": ["hunter2"]}}))),
        (Method::POST, secrets, "json", bad(json!({"stringData": {"key": 2_718_281.5}}))),
        (Method::POST, secrets, "json", bad(json!({"stringdata": {"key": "hunter2"}}))),
        (Method::POST, secrets, "json", r#"{"stringData": {"key": hunter2}}"#.into()),
        (Method::POST, secrets, "yaml", "kind: Secret\nstringData:\n  key: *hunter2\n".into()),
        (Method::POST, secrets, "yaml", "kind: Secret\nstringData:\n  key: !hunter2 x\n".into()),
        (Method::POST, secrets, "yaml", "kind: Secret\nstringData:\n  key: \"hunter2\n".into()),
        (Method::PATCH, &one, "json-patch+json", r#"[{"op":"test","path":"/data/key","value":"hunter2"}]"#.into()),
        (Method::PATCH, &one, "json-patch+json", r#"["hunter2"]"#.into()),
        (Method::PATCH, &one, "strategic-merge-patch+json", r#"{"data":"hunter2"}"#.into()),
    ] {
        let (code, message) = ada.send(method, path, &format!("application/{media_type}"), body.as_bytes());
        assert!((400..500).contains(&code), "{body}: {code} {message}");
        answers += &format!("{message}\n");
    }
    ada.get(&one);

    let entries = || cluster.read("server-1/audit.log").lines().flat_map(serde_json::from_str).collect::<Vec<Value>>();
    for wanted in [
        json!({"user": "system:join:join", "resource": "nodes/join", "name": "a", "code": 200}),
        json!({"user": "admin", "verb": "create", "resource": "tokens", "name": "ada", "code": 201}),
        json!({"user": "ada", "verb": "create", "resource": "secrets", "name": "s", "resourceVersion": created["metadata"]["resourceVersion"]}),
        json!({"user": "ada", "resource": "jobs", "namespace": "default", "name": "web", "code": 201}),
        json!({"user": "ada", "resource": "allocations/exec", "command": ["echo", "a\nb"]}),
        json!({"user": "ada", "verb": "delete", "resource": "nodes", "code": 403}),
        json!({"user": "ada", "verb": "get", "resource": "secrets", "code": 200}),
    ] {
        let entry = eventually(&format!("the log has {wanted}"), || {
            entries().into_iter().find(|it| it.clone().with(wanted.clone()) == *it)
        });
        assert!(entry["time"].is_string() && entry["source"].as_str().unwrap().starts_with("127."), "{entry}");
    }
    until("every line is whole", || entries().len() == cluster.read("server-1/audit.log").lines().count());
    let everything =
        [answers, cluster.read("server-1/audit.log"), cluster.read("server-1.log"), cluster.read("a.log")].concat();
    for hidden in ["hunter2", "aHVudGVyMg", "2718281", ada.access.token.split('.').next_back().unwrap()] {
        assert_eq!(everything.lines().find(|line| line.contains(hidden)), None);
    }
}
