//! Every route that the server has, with every credential that must not get far. A route is expected to refuse unless
//! it is listed here, so one that is added later is tried without anyone thinking of it.

use drover_e2e::{Api, Cluster, Store};
use http::Method;
use serde_json::{Value, json};

use crate::manifests::*;

fn is_probe(path: &str) -> bool {
    ["/livez", "/readyz", "/", "/ui", "/ui/{*file}"].contains(&path)
}

/// What tells nothing of any object.
fn is_description(method: &str, path: &str) -> bool {
    let is_discovery = ["/version", "/api", "/apis", "/api/v1", "/drover/v1/authority"].contains(&path)
        || path.starts_with("/openapi/")
        || (path.starts_with("/apis/") && path.matches('/').count() == 3);
    is_probe(path) || (method == "GET" && is_discovery)
}

fn is_for_any_user(method: &str, path: &str) -> bool {
    is_description(method, path)
        || path.contains("/selfsubject")
        || ["writes", "plan", "sessions"].iter().any(|it| path == format!("/drover/v1/{it}"))
}

fn is_for_viewers(method: &str, path: &str) -> bool {
    let kinds = "jobs jobversions allocations deployments services volumes traefik traefik/{namespace} nodes pods configmaps events namespaces resourcequotas serviceaccounts leases";
    let parts = "jobs/status jobs/scale deployments/status volumes/status nodes/status allocations/status allocations/log allocations/usage pods/log logs/{namespace} jobs/why allocations/why nodes/why nodes/usage nodes/metrics targets reservations";
    let resource = path.replace("/namespaces/{namespace}", "").replace("/{name}", "");
    let resource = resource.split_once("/v1/").map_or("", |(_, resource)| resource);
    is_for_any_user(method, path)
        || path == "/metrics"
        || (method == "GET" && kinds.split(' ').chain(parts.split(' ')).any(|it| it == resource))
}

#[test]
fn every_route_refuses_every_credential_that_it_is_not_for() {
    let mut cluster = Cluster::start(Store::Embedded, 1);
    cluster.apply_and_wait(&json!([namespace("other"), service("web", 1, STAY)]));
    cluster.add_agent("b", &[]);
    let allocation = cluster.api.allocations("web")[0].metadata.name.clone().unwrap();
    let join_token = cluster.read("server-1/join-token");
    let node = Api::new(drover_node_agent::node_access(&cluster.sandbox.path("b")).unwrap().1);
    let for_node = |method: &str, path: &str| {
        let is_shared = method == "GET" && (path.ends_with("/services") || path.ends_with("/volumes"));
        is_shared || is_description(method, path) || path == "/drover/v1/writes"
    };
    type Allowed<'a> = &'a dyn Fn(&str, &str) -> bool;
    let table: [(&str, Api, u16, Allowed<'_>); 7] = [
        ("nobody", cluster.api.with_token(""), 401, &|_, path| is_probe(path)),
        ("a user without roles", cluster.user("new", &[]), 403, &is_for_any_user),
        ("a viewer", cluster.user("viewer", &["--role", "viewer"]), 403, &is_for_viewers),
        (
            "another namespace",
            cluster.user("neighbour", &["--role", "administrator", "-n", "other"]),
            403,
            &is_for_any_user,
        ),
        ("the join token", cluster.api.with_token(join_token.trim().rsplit(':').next().unwrap()), 403, &|_, path| {
            is_probe(path) || path == "/drover/v1/join"
        }),
        ("another node", node, 403, &for_node),
        ("the host", Api::from_kubeconfig(&cluster.sandbox.path("server-1/host-kubeconfig")), 403, &|_, path| {
            is_probe(path) || path.starts_with("/drover/v1/rotate/")
        }),
    ];
    let routes: Vec<_> = drover_apiserver::routes().collect();
    assert!(routes.len() > 150 && routes.contains(&("POST", "/apis/drover.dev/v1/nodes/{name}/reset")));
    for (who, api, refusal, is_allowed) in &table {
        // The host's own routes would replace the other credentials.
        for (method, pattern) in routes.iter().filter(|(_, path)| *who != "the host" || !path.contains("/rotate/")) {
            let name = match () {
                () if pattern.contains("/nodes") => "a",
                () if pattern.contains("/allocations") || pattern.contains("/pods") => &allocation,
                () if pattern.starts_with("/api/v1/namespaces/{name}") => "default",
                () => "web",
            };
            let path = pattern
                .replace("{namespace}", "default")
                .replace("{name}", name)
                .replace("{id}", "1")
                .replace("{*file}", "index.html");
            let body = if *method == "GET" || *method == "HEAD" {
                String::new()
            } else {
                json!({"metadata": {"name": name}}).to_string()
            };
            let (code, answer) = api.send(method.parse().unwrap(), &path, "application/json", body.as_bytes());
            let is_right =
                if is_allowed(method, pattern) { ![0, 401, 403, 405, 500].contains(&code) } else { code == *refusal };
            assert!(is_right, "{who}: {method} {path}: {code} {answer}");
        }
    }

    // The route of many writes lets anyone in, and judges each write.
    let verbs = ["create", "patch", "setStatus", "patchStatus", "delete"];
    let writes = drover_schemas::KINDS.iter().flat_map(|kind| {
        let (namespace, name) = if kind.namespaced { ("default", &*allocation) } else { ("", "a") };
        verbs.map(
            |verb| json!({"verb": verb, "resource": kind.plural, "namespace": namespace, "name": name, "body": {}}),
        )
    });
    let writes: Value = writes.collect();
    for (who, api, ..) in table.iter().filter(|(.., is_allowed)| is_allowed("POST", "/drover/v1/writes")) {
        let results = api.call(Method::POST, "/drover/v1/writes", &writes);
        for (write, result) in writes.as_array().unwrap().iter().zip(results.as_array().unwrap()) {
            assert_eq!(result["code"], 403, "{who}: {write}: {result}");
        }
    }
    assert_eq!(cluster.api.running("web").len(), 1);
}
