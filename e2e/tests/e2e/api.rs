//! Kubernetes' conventions for reads and writes.

use drover_e2e::{Api, Cluster, Store, until};
use drover_schemas::protocol::{DEPOSED, Write};
use http::Method;
use serde_json::{Value, json};

use crate::manifests::*;

pub const MAPS: &str = "/api/v1/namespaces/default/configmaps";

on_both_stores!(
    versions_generations_and_subresources,
    of_racing_writers_exactly_one_wins_each_swap,
    finalizers_and_owners_decide_when_objects_go,
    a_write_of_an_earlier_term_is_refused,
);

fn versions_generations_and_subresources(store: Store) {
    let cluster = Cluster::start(store, 0);
    let api = &cluster.api;
    let sent = batch("sums", 0, "true").with(json!({"status": {"phase": "Failed"}, "metadata": {"uid": "mine"}}));
    let created = api.call(Method::POST, "jobs", &sent);
    assert_eq!((&created["metadata"]["generation"], &created["status"]["phase"]), (&json!(1), &json!("Pending")));
    assert_ne!(created["metadata"]["uid"], "mine");
    assert_eq!(api.refusal(Method::POST, "jobs", &sent).0, 409);
    api.await_phase("sums", drover_schemas::JobPhase::Complete);
    assert_eq!(api.refusal(Method::PUT, "jobs/sums", &created).0, 409, "the controllers have written since");

    let labelled =
        api.call(Method::PATCH, "jobs/sums", &json!({"metadata": {"labels": {"a": "b"}}, "status": {"version": 9}}));
    assert_eq!((&labelled["metadata"]["generation"], &labelled["status"]["version"]), (&json!(1), &json!(1)));
    assert_eq!(
        api.call(Method::PUT, "jobs/sums", &labelled),
        labelled,
        "a write that changes nothing keeps the version"
    );

    let scale = api.get("jobs/sums/scale").with(json!({"spec": {"replicas": 2}}));
    assert_eq!(api.call(Method::PUT, "jobs/sums/scale", &scale)["spec"]["replicas"], 2);
    assert_eq!(api.refusal(Method::PUT, "jobs/sums/scale", &scale).0, 409);
    assert_eq!(api.job("sums").metadata.generation, Some(2));

    let node = json!({"apiVersion": "drover.dev/v1", "kind": "Node", "metadata": {"name": "n"}});
    api.call(Method::POST, "/apis/drover.dev/v1/nodes", &node);
    let both = json!({"spec": {"unschedulable": true}, "status": {"capacity": {"cpu": 2}}});
    let node = api.call(Method::PATCH, "/apis/drover.dev/v1/nodes/n/status", &both);
    assert_eq!((&node["spec"], &node["status"]["capacity"]["cpu"]), (&json!({}), &json!("2")));

    api.call(Method::DELETE, "jobs/sums?dryRun=All", &Value::Null);
    assert_eq!(api.refusal(Method::DELETE, "jobs/sums", &json!({"preconditions": {"uid": "other"}})).0, 409);
    api.call(Method::DELETE, "jobs/sums", &Value::Null);
    assert!(!api.exists("jobs/sums"));
}

fn of_racing_writers_exactly_one_wins_each_swap(store: Store) {
    let cluster = Cluster::start(store, 0);
    increment_concurrently(&vec![cluster.api.clone(); 8]);
}

/// Each client adds 1 to one counter ten times, by compare-and-swap.
pub fn increment_concurrently(clients: &[Api]) {
    let path = format!("{MAPS}/counter");
    let count = |map: &Value| map["data"]["n"].as_str().unwrap().parse::<usize>().unwrap();
    clients[0].call(Method::POST, MAPS, &config_map("counter").with(json!({"data": {"n": "0"}})));
    let increment = |api: &Api| {
        let map = api.get(&path);
        let next = (count(&map) + 1).to_string();
        let outcome = api.try_call(Method::PUT, &path, &map.with(json!({"data": {"n": next}})));
        outcome.inspect_err(|error| assert_eq!(error.code(), Some(409), "{error}")).is_ok()
    };
    std::thread::scope(|threads| {
        for api in clients {
            threads.spawn(|| (0..10_000).filter(|_| increment(api)).nth(9).unwrap());
        }
    });
    assert_eq!(count(&clients[0].get(&path)), clients.len() * 10);
}

fn finalizers_and_owners_decide_when_objects_go(store: Store) {
    let cluster = Cluster::start(store, 0);
    let api = &cluster.api;
    let path = |name: &str| format!("{MAPS}/{name}");
    let create = |name: &str, owners: &[&Value], finalizers: &[&str]| {
        let reference = |owner: &&Value| {
            let metadata = &owner["metadata"];
            json!({"apiVersion": "v1", "kind": "ConfigMap", "name": metadata["name"], "uid": metadata["uid"], "blockOwnerDeletion": true})
        };
        let metadata =
            json!({"ownerReferences": owners.iter().map(reference).collect::<Value>(), "finalizers": finalizers});
        api.call(Method::POST, MAPS, &config_map(name).with(json!({"metadata": metadata})))
    };
    let delete =
        |name: &str, policy: &str| api.call(Method::DELETE, &path(name), &json!({"propagationPolicy": policy}));
    let [first, second, third] = ["first", "second", "third"].map(|name| create(name, &[], &[]));
    create("of-first", &[&first], &[]);
    create("held", &[&second], &["example.com/hold"]);
    create("of-two", &[&first, &third], &[]);

    delete("first", "Background");
    until("its dependent goes", || !api.exists(&path("of-first")));
    until("a second owner keeps one", || api.get(&path("of-two"))["metadata"]["ownerReferences"][1].is_null());

    delete("second", "Foreground");
    until("its dependent is being deleted", || api.get(&path("held"))["metadata"]["deletionTimestamp"].is_string());
    assert!(api.exists(&path("second")));
    assert_eq!(api.refusal(Method::PATCH, &path("held"), &json!({"metadata": {"finalizers": ["a.b/new"]}})).0, 422);
    api.call(Method::PATCH, &path("held"), &json!({"metadata": {"finalizers": null}}));
    assert!(!api.exists(&path("held")));
    until("the owner follows", || !api.exists(&path("second")));

    delete("third", "Orphan");
    until("the owner goes", || !api.exists(&path("third")));
    assert!(api.get(&path("of-two"))["metadata"]["ownerReferences"].is_null());
}

fn a_write_of_an_earlier_term_is_refused(store: Store) {
    let mut cluster = Cluster::start(store, 0);
    let term = |cluster: &Cluster, name: &str| -> u64 {
        cluster.apply_and_wait(&batch(name, 0, "true"));
        let lease = cluster.api.get("/apis/coordination.k8s.io/v1/namespaces/drover-system/leases/controllers-term");
        lease["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
    };
    let earlier = term(&cluster, "before");
    cluster.restart_server();
    let present = term(&cluster, "after");
    let map = config_map("fenced").with(json!({"metadata": {"namespace": "default"}}));
    let writes = [Write::create(&serde_json::from_value::<drover_schemas::ConfigMap>(map).unwrap())];
    let write = |term| cluster.api.block_on(cluster.api.client.write_all(&writes, Some(term))).unwrap().remove(0);
    assert_eq!(write(earlier).reason, DEPOSED);
    assert!(write(present).succeeded());
}

#[test]
fn selectors_choose_by_labels_and_fields() {
    let cluster = Cluster::start(Store::Embedded, 0);
    let labelled = |job: Value, labels: Value| job.with(json!({"metadata": {"labels": labels}}));
    cluster.apply(&json!([
        labelled(service("a", 0, STAY), json!({"tier": "web"})),
        labelled(batch("b", 0, "true"), json!({"tier": "db"})),
        batch("c", 0, "true"),
    ]));
    for (flag, selector, expected) in [
        ("-l", "tier", "job/a\njob/b\n"),
        ("-l", "tier notin (web)", "job/b\njob/c\n"),
        ("-l", "tier=db,!other", "job/b\n"),
        ("--field-selector", "spec.type=batch,metadata.name!=b", "job/c\n"),
    ] {
        assert_eq!(cluster.run(&["get", "jobs", flag, selector, "-o", "name"]).succeeds(), expected, "{selector}");
    }
    assert_eq!(cluster.api.get("jobs?labelSelector=tier%3Dnone")["items"], json!([]));
}

#[test]
fn a_list_longer_than_one_piece_is_whole() {
    let cluster = Cluster::start(Store::Embedded, 0);
    for number in 0..5 {
        cluster.api.call(
            Method::POST,
            MAPS,
            &config_map(&format!("m{number}")).with(json!({"data": {"a": "x".repeat(40_000)}})),
        );
    }
    assert_eq!(cluster.api.items(MAPS).len(), 5);
}

#[test]
fn bad_requests_get_a_status_that_names_the_cause() {
    let cluster = Cluster::start(Store::Embedded, 0);
    let (job, none) = (batch("j", 0, "true"), Value::Null);
    cluster.api.call(Method::POST, "jobs", &job);
    let big = config_map("big").with(json!({"data": {"a": "x".repeat(1_500_000)}}));
    let other = job.clone().with(json!({"metadata": {"name": "other"}}));
    for (method, path, body, code, cause) in [
        (
            Method::POST,
            "jobs",
            other.clone().with_group(json!({"cuont": 1})),
            422,
            "groups[0].cuont: unknown field; did you mean \"count\"?",
        ),
        (
            Method::POST,
            "jobs",
            other.clone().with_task(json!({"env": {"V": 1.10}})),
            422,
            "env.V: expected text, found a fraction",
        ),
        (Method::POST, "jobs", json!([1]), 400, "must be an object"),
        (Method::POST, "jobs", json!({"metadata": 7}), 400, "must be an object"),
        (Method::POST, "jobs", json!({}), 422, "apiVersion: required"),
        (Method::POST, "/apis/drover.dev/v1/namespaces/none/jobs", other.clone(), 404, "namespace \"none\" not found"),
        (Method::POST, "allocations", json!({"metadata": {"name": "a"}}), 403, "only the controllers"),
        (Method::POST, MAPS, big, 413, "the limit is"),
        (Method::PUT, "jobs/j", other, 400, "the URL has \"j\""),
        (Method::PATCH, "jobs/j", json!({"spec": {"type": "service"}}), 422, "spec.type: cannot be changed"),
        (Method::PATCH, "jobs/j", json!("text"), 400, "must be an object"),
        (Method::PATCH, "jobs/j/scale", json!({"spec": {"replicas": -1}}), 422, "-1 is negative"),
        (Method::PATCH, "jobs/j/scale", json!({"spec": {"replica": 1}}), 400, "the one field replicas"),
        (Method::GET, "jobs?labelSelector=a%20in%20(b", none.clone(), 400, "invalid label selector"),
        (Method::GET, "jobs?fieldSelector=spec.typ%3Dbatch", none.clone(), 400, "did you mean \"spec.type\""),
        (Method::GET, "jobs?watch=true&resourceVersion=x", none.clone(), 400, "resourceVersion \"x\""),
        (Method::GET, "pods", none.clone(), 404, "nothing is served"),
        (Method::DELETE, "/api/v1/namespaces", none, 405, "not supported"),
    ] {
        let (found, message) = cluster.api.refusal(method.clone(), path, &body);
        assert!(found == code && message.contains(cause), "{method} {path}: {found} {message}");
    }
    let lenient = batch("lenient", 0, "true").with_group(json!({"cuont": 1}));
    assert!(
        cluster.api.call(Method::POST, "jobs?fieldValidation=Warn", &lenient)["spec"]["groups"][0]["cuont"].is_null()
    );
}
