//! Host volumes and sticky disks.

use std::os::unix::fs::PermissionsExt;

use drover_e2e::{Cluster, Sandbox, Store, until};
use drover_schemas::JobPhase;
use serde_json::json;

use crate::drivers::Bench;
use crate::manifests::*;

#[test]
fn a_volume_on_demand_steers_its_jobs_and_only_its_own_command_deletes_the_data() {
    let cluster = Cluster::start(Store::Embedded, 2);
    let writer = |name: &str| {
        mounting(
            batch(name, 1, "echo $DROVER_JOB >> data/log; echo $(cat data/log) >> $JOURNAL"),
            json!({"source": "db"}),
            "data",
        )
    };
    let is_held = |job: &str, cause: &str| {
        drop(cluster.api.await_job(job, cause, |it| it.status.groups.iter().any(|it| it.message.contains(cause))))
    };
    cluster.apply(&on_node(writer("one"), "b"));
    is_held("one", "the volume db (there is no such Volume, and the agent declares none)");
    cluster.apply(&volume("db", json!({})));
    cluster.journal.await_lines(1);

    cluster.apply_and_wait(&mounting(service("holder", 1, STAY), json!({"source": "db"}), "data"));
    cluster.apply(&writer("two"));
    is_held("two", "the volume db (it is claimed");
    cluster.run(&["volume", "delete", "db"]).fails_with("is in use by holder-main-0");
    cluster.run(&["volume", "release", "db"]).fails_with("has not ended");
    cluster.run(&["delete", "job", "holder"]).succeeds();
    cluster.journal.await_lines(2);

    cluster.run(&["delete", "job", "one", "two"]).succeeds();
    // Whatever marks it has, only the deletion itself can ask for the data.
    let mark = json!({"drover.dev/delete-data": cluster.api.get("volumes/db")["metadata"]["uid"]});
    cluster.api.call(http::Method::PATCH, "volumes/db", &json!({"metadata": {"annotations": mark}}));
    cluster.run(&["delete", "volume", "db"]).succeeds();
    cluster.apply_and_wait(&json!([volume("db", json!({"nodeName": "b"})), writer("three")]));
    assert_eq!(cluster.journal.lines(), ["one", "one two", "one two three"]);
    assert!(cluster.run(&["volume", "delete", "db"]).succeeds().contains("with its data"));
    assert!(
        cluster.sandbox.path("b/volumes/default").exists() && !cluster.sandbox.path("b/volumes/default/db").exists()
    );
}

#[test]
fn isolated_tasks_and_containers_mount_declared_volumes_and_cannot_write_to_read_only_ones() {
    for driver in ["exec", "docker"] {
        let host = Sandbox::create();
        std::fs::write(host.path("greeting"), "hello\n").unwrap();
        let [open, sealed] = ["open={}", "sealed={}:ro"].map(|flag| flag.replace("{}", host.root().to_str().unwrap()));
        let Some(bench) =
            Bench::of(driver, &["--host-volume", &open, "--host-volume", &sealed, "--host-volume", "gone=/none"])
        else {
            continue;
        };
        let script = "cat /srv/v/greeting; touch /srv/v/$DROVER_JOB || echo refused";
        let job = |name: &str, request| bench.job(mounting(batch(name, 1, script), request, "/srv/v"));
        bench.cluster.apply(&job("greedy", json!({"source": "sealed"})));
        bench.cluster.apply_and_wait(&json!([
            job("writer", json!({"source": "open"})),
            job("reader", json!({"source": "sealed", "readOnly": true}))
        ]));
        assert_eq!([bench.logs("writer"), bench.logs("reader")], ["hello\n", "hello\nrefused\n"]);
        assert!(bench.cluster.api.job("greedy").status.groups[0].message.contains("can only be read"));
        assert!(
            bench
                .cluster
                .api
                .node("a")
                .status
                .conditions
                .get("Degraded")
                .unwrap()
                .message
                .contains("gone is not offered")
        );
        bench.cluster.run(&["delete", "job", "writer", "reader"]).succeeds();
        until("their folders are gone", || bench.cluster.sandbox.path("a/allocs").read_dir().unwrap().count() == 0);
        assert!(host.path("writer").exists() && !host.path("reader").exists());
    }
}

#[test]
fn a_sticky_disk_stays_with_its_slot_across_updates() {
    let mut cluster = Cluster::start(Store::Embedded, 1);
    let script = format!(
        "for file in local/f ../alloc/data/f; do printf $DROVER_ALLOC_INDEX$V >> $file; done; echo $(cat local/f ../alloc/data/f) >> $JOURNAL; {STAY}"
    );
    let version = |name: &str| {
        service("j", 2, &script)
            .with_group(json!({"ephemeralDisk": {"sticky": true}}))
            .with_task(json!({"env": {"V": name}}))
    };
    cluster.apply_and_wait(&version("x"));
    // It would otherwise be preferred, since it has none of the group.
    cluster.add_agent("b", &[]);
    cluster.apply_and_wait(&version("y"));
    cluster.journal.await_lines(4);
    assert_eq!(cluster.journal.sorted(), ["0x0x", "0x0y0x0y", "1x1x", "1x1y1x1y"]);
}

fn awaits_its_data(cluster: &Cluster, job: &str, advice: &str) {
    cluster.api.await_allocation(job, "waits for its data", |it| {
        it.status.reason == "AwaitingVolume" && it.status.message.contains(advice)
    });
}

#[test]
fn a_volume_whose_folder_is_lost_is_not_made_again_until_that_is_accepted() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let writer = |name: &str, script: &str| {
        let script = format!("echo $DROVER_JOB $(ls data/) >> $JOURNAL; {script}");
        mounting(batch(name, 1, &script), json!({"source": "db"}), "data")
    };
    let (folder, away) = (cluster.sandbox.path("a/volumes/default/db"), cluster.sandbox.path("away"));
    cluster.apply_and_wait(&json!([volume("db", json!({})), writer("unused", "true")]));
    cluster.apply_and_wait(&writer("first", "touch data/rows"));
    cluster.run(&["volume", "accept-empty", "db"]).fails_with("found missing");

    std::fs::rename(&folder, &away).unwrap();
    cluster.apply(&writer("restored", "true"));
    awaits_its_data(&cluster, "restored", "drover volume accept-empty db");
    assert!(!folder.exists());
    until("why says so", || cluster.run(&["why", "restored"]).succeeds().contains("its data is missing on node a"));
    std::fs::create_dir(cluster.sandbox.path("copy")).unwrap();
    std::fs::write(cluster.sandbox.path("copy/backup"), "").unwrap();
    std::fs::rename(cluster.sandbox.path("copy"), &folder).unwrap();
    cluster.api.await_phase("restored", JobPhase::Complete);

    // This is how the mount point of a disk looks while the disk is not mounted.
    std::fs::rename(&folder, cluster.sandbox.path("disk")).unwrap();
    std::fs::create_dir(&folder).unwrap();
    cluster.apply(&writer("accepted", "true"));
    awaits_its_data(&cluster, "accepted", "drover volume accept-empty db");
    cluster.run(&["volume", "accept-empty", "db"]).succeeds();
    cluster.api.await_phase("accepted", JobPhase::Complete);
    assert_eq!(cluster.journal.lines(), ["unused", "first", "restored backup", "accepted"]);
    assert_eq!(folder.metadata().unwrap().permissions().mode() & 0o777, 0o777, "a task of any user can write to it");
}

#[test]
fn a_task_does_not_restart_on_a_volume_that_has_gone_from_under_it() {
    // On a lasting file system, which the sandbox may not be.
    let host = tempfile::tempdir_in(drover_e2e::binary().parent().unwrap()).unwrap();
    let declared = host.path().join("disk");
    std::fs::create_dir(&declared).unwrap();
    let mut cluster = Cluster::start(Store::Embedded, 0);
    cluster.add_agent("a", &["--host-volume", &format!("declared={}", declared.display())]);
    let script = format!("echo $DROVER_JOB $(ls data/) >> $JOURNAL; touch data/rows; echo up >> $JOURNAL; {STAY}");
    let user = |name: &str| mounting(service(name, 1, &script), json!({"source": name}), "data");
    cluster.apply_and_wait(&json!([volume("made", json!({})), user("made"), user("declared")]));
    cluster.journal.await_lines(4);

    for (name, folder) in [("made", cluster.sandbox.path("a/volumes/default/made")), ("declared", declared)] {
        std::fs::rename(&folder, folder.with_extension("away")).unwrap();
        std::fs::create_dir(&folder).unwrap();
        let allocation = cluster.api.running(name).remove(0).metadata.name.unwrap();
        cluster.run(&["restart", &format!("alloc/{allocation}")]).succeeds();
        awaits_its_data(&cluster, name, "mount or restore it");
        std::fs::rename(folder.with_extension("away"), &folder).unwrap();
    }
    cluster.journal.await_lines(8);
    assert_eq!(cluster.journal.sorted()[..4], ["declared", "declared rows", "made", "made rows"]);
}

#[test]
fn a_folder_that_goes_under_a_running_task_is_reported_until_it_is_back() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let user = mounting(service("j", 1, STAY), json!({"source": "made"}), "data");
    cluster.apply_and_wait(&json!([volume("made", json!({})), user]));
    let (folder, pids) = (cluster.sandbox.path("a/volumes/default/made"), cluster.api.pids("j"));
    let is_reported = || cluster.run(&["why", "j"]).succeeds().contains("its data is missing on node a");
    std::fs::rename(&folder, folder.with_extension("away")).unwrap();
    until("the loss is reported", is_reported);
    std::fs::rename(folder.with_extension("away"), &folder).unwrap();
    until("the folder is found again", || !is_reported());
    assert_eq!(cluster.api.pids("j"), pids);

    std::fs::remove_dir(&folder).unwrap();
    until("the loss is reported again", is_reported);
    let restart = format!("drover restart alloc/{}", cluster.api.running("j")[0].metadata.name.as_ref().unwrap());
    assert!(cluster.run(&["volume", "accept-empty", "made"]).succeeds().contains(&restart));
    let asks_for_restart = || cluster.run(&["why", "j"]).succeeds().contains(&restart);
    assert!(asks_for_restart());
    cluster.run(&Vec::from_iter(restart.split(' ').skip(1))).succeeds();
    until("the task has a folder again", || folder.exists() && !asks_for_restart());
}

#[test]
fn a_declared_volume_is_known_from_the_agents_start_without_a_launch() {
    let host = tempfile::tempdir_in(drover_e2e::binary().parent().unwrap()).unwrap();
    let declared = host.path().join("disk");
    std::fs::create_dir(&declared).unwrap();
    std::fs::write(declared.join("rows"), "").unwrap();
    let mut cluster = Cluster::start(Store::Embedded, 0);
    cluster.add_agent("a", &["--host-volume", &format!("db={}", declared.display())]);

    // The disk is not mounted when the agent next starts.
    std::fs::rename(&declared, declared.with_extension("away")).unwrap();
    std::fs::create_dir(&declared).unwrap();
    cluster.restart_agent("a");
    cluster.apply(&mounting(batch("j", 1, "ls data/ >> $JOURNAL"), json!({"source": "db"}), "data"));
    awaits_its_data(&cluster, "j", "mount or restore it");
    std::fs::rename(declared.with_extension("away"), &declared).unwrap();
    assert_eq!(cluster.journal.await_lines(1), ["rows"]);
}

#[test]
fn deleting_a_volume_whose_folder_is_lost_says_that_its_data_is_not_deleted() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let writer = mounting(batch("j", 1, "touch data/rows"), json!({"source": "db"}), "data");
    cluster.apply_and_wait(&json!([volume("db", json!({})), writer]));
    let folder = cluster.sandbox.path("a/volumes/default/db");
    std::fs::rename(&folder, cluster.sandbox.path("disk")).unwrap();
    std::fs::create_dir(&folder).unwrap();
    let said = cluster.run(&["volume", "delete", "db"]).succeeds();
    assert!(said.contains("its data was not deleted") && folder.exists(), "{said}");
}

#[test]
fn a_task_is_told_when_its_node_no_longer_has_its_sticky_disk() {
    let cluster = Cluster::start(Store::Embedded, 1);
    let is_told = |version: &str| {
        let job = service("j", 1, STAY).with_group(json!({"ephemeralDisk": {"sticky": true}}));
        cluster.apply_and_wait(&job.with_task(json!({"env": {"V": version}})));
        cluster.api.running("j")[0].status.tasks[0].events.iter().any(|it| it.kind == "StickyDiskEmpty")
    };
    assert_eq!([is_told("first"), is_told("second")], [false; 2]);
    std::fs::remove_dir_all(
        cluster.sandbox.path("a/allocs").join(cluster.api.running("j")[0].metadata.uid.as_ref().unwrap()),
    )
    .unwrap();
    assert_eq!([is_told("third"), is_told("fourth")], [true, false]);
}
