//! Quotas of namespaces.

use drover_e2e::{Cluster, Store, until};
use http::Method;
use serde_json::{Value, json};

use crate::manifests::*;

const QUOTA: &str = "/api/v1/namespaces/default/resourcequotas/q";

fn quota(hard: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": {"hard": hard}})
}

#[test]
fn slots_past_a_quota_wait_say_so_and_start_when_there_is_room() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let sized = |name: &str, count: u32| {
        service(name, count, STAY).with_task(json!({"resources": {"cpu": "100m", "memory": "64Mi"}}))
    };
    let await_running = |name: &str, running: u32, cause: &str| {
        cluster.api.await_job(name, &format!("runs {running}, for {cause:?}"), |job| {
            let group = &job.status.groups[0];
            group.running == running
                && (cause.is_empty() || (group.reason == "QuotaExceeded" && group.message.contains(cause)))
        });
    };
    cluster.apply(&json!([quota(json!({"cpu": "300m", "memory": "1Gi", "pods": 10})), namespace("free")]));
    cluster.apply_and_wait(&sized("first", 2));
    cluster.apply(&sized("second", 5));
    await_running("second", 1, "the quota q of the namespace allows 300m of cpu");
    until("its use is shown", || {
        cluster.api.get(QUOTA)["status"]["used"] == json!({"cpu": "300m", "memory": "192Mi", "pods": "3"})
    });
    cluster.try_apply(&sized("elsewhere", 2), &["-n", "free", "--wait"]).succeeds();

    cluster.run(&["stop", "first"]).succeeds();
    await_running("second", 3, "cpu");
    cluster.apply(&quota(json!({"memory": "256Mi"})));
    await_running("second", 4, "256Mi of memory");
    cluster.apply(&quota(json!({"pods": 1})));
    await_running("second", 4, "1 allocations");

    let tenant = cluster.user("tenant", &["--role", "administrator", "-n", "default"]);
    assert_eq!((tenant.exists(QUOTA), tenant.refusal(Method::DELETE, QUOTA, &Value::Null).0), (true, 403));
    cluster.try_apply(&quota(json!({"services": 1})), &[]).fails_with("unknown field");
    cluster.run(&["delete", "quota", "q"]).succeeds();
    await_running("second", 5, "");
}

#[test]
fn a_batch_and_a_rollout_get_through_a_quota_with_no_room_to_spare() {
    let cluster = Cluster::start(Store::Embedded, 1);
    cluster.apply(&quota(json!({"pods": 2})));
    let script = "echo start >> $JOURNAL; sleep 0.1; echo end >> $JOURNAL";
    cluster.apply_and_wait(&json!([batch("a", 4, script), batch("b", 4, script)]));
    let mut running = 0;
    let at_once = cluster.journal.lines().into_iter().map(|line| {
        running += if line == "start" { 1 } else { -1 };
        running
    });
    assert!(at_once.max() <= Some(2) && cluster.journal.lines().len() == 16);

    let web = |version: &str| {
        service("web", 2, &format!("echo {version}; {STAY}")).with_group(json!({"update": {"maxSurge": 1}}))
    };
    cluster.apply_and_wait(&web("1"));
    cluster.apply_and_wait(&web("2"));
    assert!(cluster.api.running("web").iter().all(|it| it.spec.job_version == 2));
}
