//! A cluster under constant change.

use drover_e2e::{Cluster, Proxy, Store, processes, until};
use drover_schemas::{AllocationPhase, Condition};
use http::Method;
use serde_json::{Value, json};

use crate::manifests::*;

const NODES: [&str; 4] = ["a", "b", "c", "d"];

fn in_pool(job: Value, version: u32) -> Value {
    let constraints = json!([{"key": "pool", "operator": "In", "values": ["on"]}]);
    job.with_group(json!({"constraints": constraints, "update": {"minHealthyTime": "50ms", "maxParallel": 2}}))
        .with_task(json!({"env": {"V": version}}))
}

#[test]
fn after_250_operations_and_a_stalled_watch_every_slot_has_one_process_of_the_right_version() {
    let mut cluster = Cluster::start(Store::Etcd, 0);
    let proxy = Proxy::before(&cluster);
    cluster.add_agent("a", &["--server", &proxy.url, "--token-file", "proxy-token", "--label", "pool=on"]);
    NODES[1..].iter().for_each(|node| cluster.add_agent(node, &["--label", "pool=on"]));
    let (api, mut random) = (&cluster.api, fastrand::Rng::with_seed(4));
    let web = |count, version| in_pool(service("web", count, STAY), version);
    let daemon = |version| in_pool(job("daemon", "system", 1, &[task("main", STAY)]), version);
    let patch_node =
        |node: &str, patch: Value| api.call(Method::PATCH, &format!("/apis/drover.dev/v1/nodes/{node}"), &patch);
    cluster.apply_and_wait(&json!([web(8, 0), daemon(0)]));

    let (mut count, mut cancelled) = (8, 0);
    for step in 1..=250 {
        match step {
            60 => proxy.stall_watches(usize::MAX),
            // Long enough for work to be withdrawn from it.
            150 => {
                patch_node("a", json!({"metadata": {"labels": {"pool": "on"}}, "spec": {"drain": null}}));
                cluster.apply(&service("probe", 1, STAY).with_group(
                    json!({"constraints": [{"key": "drover.dev/name", "operator": "In", "values": ["a"]}]}),
                ));
                until("the node lags", || api.node("a").status.conditions.holds(Condition::LAGGING));
            }
            190 => proxy.stall_watches(0),
            _ => {}
        }
        match random.u8(..10) {
            0..=2 => {
                count = random.u32(..16);
                cluster.run(&["scale", "web", &count.to_string()]).succeeds();
            }
            3 | 4 => {
                let update = json!({"maxSurge": random.u32(..3), "canary": random.u32(..2)});
                cluster.apply(&web(count, step).with_group(json!({"update": update})));
            }
            5 => cluster.apply(&daemon(step)),
            6 => cancelled += u32::from(cluster.run(&["rollout", "cancel", "web"]).code == Some(0)),
            7 | 8 => {
                _ = cluster
                    .run(&[
                        "node",
                        "label",
                        random.choice(NODES).unwrap(),
                        random.choice(["pool=on", "pool=on", "pool-"]).unwrap(),
                    ])
                    .succeeds()
            }
            _ => {
                _ = patch_node(
                    random.choice(NODES).unwrap(),
                    json!({"spec": {"drain": (random.u8(..3) == 0).then(|| json!({}))}}),
                )
            }
        }
    }
    assert!(cancelled > 0);

    NODES.iter().for_each(|node| {
        _ = patch_node(node, json!({"metadata": {"labels": {"pool": "on"}}, "spec": {"drain": null}}))
    });
    cluster.run(&["delete", "job", "probe"]).succeeds();
    cluster.apply_and_wait(&json!([web(12, 999), daemon(999)]));
    let describe = |pid: u32| ["DROVER_JOB", "DROVER_ALLOC", "V"].map(|name| processes::variable(pid, name).unwrap());
    let mut found: Vec<[String; 3]> = cluster.sandbox.task_processes().into_iter().map(describe).collect();
    let mut live = [api.allocations("web"), api.allocations("daemon")].concat();
    live.retain(|it| !it.status.phase.is_final());
    assert!(live.iter().all(|it| it.status.phase == AllocationPhase::Running && it.should_run()), "{live:#?}");
    let mut expected: Vec<[String; 3]> =
        live.iter().map(|it| [it.job_name(), it.metadata.name.as_deref().unwrap(), "999"].map(String::from)).collect();
    [&mut found, &mut expected].into_iter().for_each(|list| list.sort());
    assert_eq!(found, expected);
    let slots: std::collections::HashSet<_> = live.iter().map(|it| (it.job_name(), it.spec.slot())).collect();
    assert_eq!((slots.len(), live.len()), (16, 16));
}
