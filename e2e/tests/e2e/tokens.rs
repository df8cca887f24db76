//! The tokens of users, of joining agents and of tasks, and nodes that have lost theirs.

use drover_e2e::{Api, Cluster, Store, eventually, until};
use drover_schemas::AllocationPhase;
use http::Method;
use serde_json::{Value, json};

use crate::api::MAPS;
use crate::manifests::*;

fn refusal(api: &Api) -> Option<String> {
    api.try_call(Method::GET, "/version", &Value::Null)
        .err()
        .filter(|error| error.code() == Some(401))
        .map(|it| it.to_string())
}

#[test]
fn revoking_a_token_ends_its_streams_on_every_server() {
    let cluster = Cluster::start(Store::Etcd, 1);
    let (_second, elsewhere) = cluster.add_server("second");
    cluster.apply_and_wait(&service("web", 1, &format!("echo up; {STAY}")));
    let ci = cluster.user("ci", &["--role", "administrator", "-n", "default", "--expires-in", "30d"]);
    let (secret, elsewhere) = (ci.access.token.strip_prefix("ci.").unwrap(), elsewhere.with_token(&ci.access.token));
    let listed = cluster.run(&["token", "list"]).succeeds();
    assert!(
        listed
            .lines()
            .any(|line| line.starts_with("ci ") && line.contains("administrator") && line.contains("default")),
        "{listed}"
    );
    assert!(!cluster.api.get("/apis/drover.dev/v1/tokens/ci").to_string().contains(secret));
    cluster.run(&["token", "create", "ci"]).fails_with("already exists");
    cluster.run(&["token", "create", "x", "--role", "editer"]).fails_with("there is no ClusterRole");
    cluster.run(&["token", "create", "x", "--role", "editor", "-n", "none"]).fails_with("not found");

    let watches = [&ci, &elsewhere].map(|api| api.watch(&format!("{MAPS}?watch=true")).unwrap());
    let mut shell =
        cluster.spawn("shell", &["--kubeconfig", "ci.yaml", "exec", "web", "--", "sh", "-c", "echo in; sleep 600"]);
    let mut logs = cluster.spawn("logs", &["--kubeconfig", "ci.yaml", "logs", "web", "-f"]);
    shell.await_output("in");
    logs.await_output("up");
    cluster.run(&["token", "revoke", "ci"]).succeeds();
    cluster.apply(&config_map("after"));
    assert_eq!(watches.map(Iterator::count), [0, 0]);
    assert!(!shell.await_exit().success() && !logs.await_exit().success());
    assert!(refusal(&ci).is_some() && refusal(&elsewhere).is_some());
}

#[test]
fn a_token_ends_with_its_time_and_with_its_namespace() {
    let cluster = Cluster::start_with(Store::Embedded, 0, &["--gc-after", "5s"]);
    cluster.apply(&namespace("team"));
    let (brief, tenant) = (
        cluster.user("brief", &["--role", "viewer", "--expires-in", "1h"]),
        cluster.user("tenant", &["--role", "viewer", "-n", "team"]),
    );
    let watch = brief.watch(&format!("{MAPS}?watch=true")).unwrap();
    let soon = drover_schemas::Time::now() + drover_schemas::Duration::seconds(2);
    cluster.api.call(Method::PATCH, "/apis/drover.dev/v1/tokens/brief", &json!({"spec": {"expiresAt": soon}}));
    assert_eq!(watch.count(), 0);
    assert!(refusal(&brief).is_some());
    until("it is collected", || !cluster.api.exists("/apis/drover.dev/v1/tokens/brief"));

    assert_eq!((refusal(&tenant), &*tenant.access.namespace), (None, "team"));
    assert_eq!(cluster.run(&["token", "list", "-n", "team"]).succeeds().lines().count(), 2);
    cluster.api.call(Method::DELETE, "/api/v1/namespaces/team?propagationPolicy=Orphan", &Value::Null);
    eventually("it goes with its namespace", || refusal(&tenant));
}

#[test]
fn the_administrators_token_is_replaced_from_the_host_and_a_restart_revives_none() {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    let rotate = |cluster: &Cluster| {
        cluster.sandbox.run(&["rotate", "admin-token", "--data-dir", "server-1"]).succeeds();
        Api::from_kubeconfig(&cluster.sandbox.path("server-1/kubeconfig"))
    };
    assert_eq!((refusal(&rotate(&cluster)), refusal(&cluster.api).is_some()), (None, true));
    cluster.run(&["token", "revoke", "join", "admin"]).succeeds();
    cluster.restart_server();
    cluster.run(&["get", "jobs"]).fails_with("not valid");
    assert_eq!(rotate(&cluster).items("/apis/drover.dev/v1/tokens").len(), 1);
    cluster
        .run(&["rotate", "admin-token", "--data-dir", "nowhere"])
        .fails_with("must be the data folder of a running server");
}

#[test]
fn a_join_token_serves_many_nodes_until_it_is_revoked() {
    let mut cluster = Cluster::start(Store::Embedded, 0);
    std::fs::write(cluster.sandbox.path("rack"), cluster.run(&["token", "create", "rack", "--join"]).succeeds())
        .unwrap();
    ["a", "b"].into_iter().for_each(|name| cluster.add_agent(name, &["--token-file", "rack"]));
    cluster.run(&["token", "revoke", "rack"]).succeeds();
    cluster.restart_agent("a");
    cluster
        .sandbox
        .daemon("c", &cluster.agent_args("c", &["--token-file", "rack"]))
        .await_output("drover token create NAME --join");
    assert_eq!(cluster.api.items("/apis/drover.dev/v1/nodes").len(), 2);
}

#[test]
fn a_node_that_lost_its_credential_keeps_its_tasks_and_names_the_cure() {
    let mut cluster = Cluster::start_with(Store::Embedded, 1, &["--node-timeout", "2m"]);
    cluster.apply_and_wait(&service("web", 1, STAY));
    let credential =
        |cluster: &Cluster| Api::new(drover_node_agent::node_access(&cluster.sandbox.path("a")).unwrap().1);
    let (pids, lost) = (cluster.api.pids("web"), credential(&cluster));
    cluster.agent("a").kill();
    ["a/identity.json", "a/identity.copy.json"]
        .into_iter()
        .for_each(|name| std::fs::remove_file(cluster.sandbox.path(name)).unwrap());
    cluster.agent("a").restart();
    cluster.agent("a").await_output("drover node reset a");
    cluster.run(&["node", "reset", "typo"]).fails_with("not found");
    cluster.run(&["node", "reset", "a"]).succeeds();
    cluster.agent("a").await_output("is ready");
    assert!(refusal(&lost).is_some());

    // A credential that has leaked is worthless after a reset, though its agent goes on.
    let leaked = credential(&cluster);
    cluster.run(&["node", "reset", "a"]).succeeds();
    cluster.run(&["scale", "web", "2", "--wait"]).succeeds();
    assert!(refusal(&leaked).is_some() && refusal(&credential(&cluster)).is_none());
    assert_eq!(cluster.api.pids("web")[..1], pids);
}

#[test]
fn a_task_has_a_token_of_its_own_that_is_replaced_and_ends_with_it() {
    let mut cluster = Cluster::start(Store::Embedded, 1);
    let script = format!(
        "{} --kubeconfig $DROVER_SECRETS_DIR/kubeconfig get jobs -o name >> $JOURNAL; echo $DROVER_SECRETS_DIR >> $JOURNAL; {STAY}",
        drover_e2e::binary().display()
    );
    cluster
        .apply(&service("web", 1, &script).with_task(json!({"identity": {"serviceAccount": "looker", "ttl": "20s"}})));
    let waiting = cluster.api.await_allocation("web", "says what it lacks", |it| it.status.reason == "AwaitingToken");
    assert!(
        waiting.status.message.contains("\"looker\" not found") && waiting.status.deadline.is_some(),
        "{waiting:?}"
    );
    cluster.apply(&json!([binding("b", "ClusterRole/viewer", "ServiceAccount/looker"), account("looker")]));
    let lines = cluster.journal.await_lines(2);
    assert_eq!(lines[0], "job/web");

    let current = || std::fs::read_to_string(format!("{}/token", lines[1])).unwrap();
    let next = |earlier: &str| eventually("the token is replaced", || Some(current()).filter(|token| token != earlier));
    let first = current();
    assert_eq!(cluster.api.with_token(&first).refusal(Method::DELETE, "jobs/web", &Value::Null).0, 403);
    let second = next(&first);
    assert!(eventually("the first expires", || refusal(&cluster.api.with_token(&first))).contains("expired"));
    cluster.restart_agent("a");
    next(&second);
    let last = cluster.api.with_token(&next(&current()));
    cluster.run(&["stop", "web"]).succeeds();
    cluster.api.await_allocation("web", "has ended", |it| it.status.phase == AllocationPhase::Complete);
    assert!(refusal(&last).is_some_and(|cause| cause.contains("allocation has ended")));
}
