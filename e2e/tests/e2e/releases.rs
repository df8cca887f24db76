//! What earlier releases have stored opens whole.

use std::collections::BTreeMap;

use drover_e2e::releases::stored::{Stored, recorded};
use drover_e2e::{Store, binary, until};
use drover_schemas::{Condition, JobPhase};
use serde_json::Value;

/// The path of the first thing in `old` that `new` lacks. A later release may add fields.
fn first_loss(old: &Value, new: &Value) -> Option<String> {
    match (old, new) {
        (Value::Object(old), _) => {
            old.iter().find_map(|(key, old)| Some(format!(".{key}{}", first_loss(old, &new[key])?)))
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => old
            .iter()
            .zip(new)
            .enumerate()
            .find_map(|(at, (old, new))| Some(format!("[{at}]{}", first_loss(old, new)?))),
        _ => (old != new).then(|| format!(" was {old}, and is {new}")),
    }
}

fn has_every_object(stored: &Stored) {
    let recorded: BTreeMap<String, Value> = serde_json::from_str(&stored.read("objects.json")).unwrap();
    let served = stored.objects();
    assert!(recorded.len() > 40, "the record has only {} objects", recorded.len());
    for (path, mut old) in recorded {
        // The controllers have their own say about these by now. What they make of them is judged by what runs.
        if old["kind"] == "Job" || old["kind"] == "Node" {
            old.as_object_mut().unwrap().remove("status");
        }
        assert_eq!(first_loss(&old, served.get(&path).unwrap_or(&Value::Null)), None, "in {path}");
    }
}

fn goes_on_where_it_was(stored: &mut Stored) {
    let (api, mut journal) = (stored.site.api(), stored.journal());
    let uids = |job: &str| Vec::from_iter(api.allocations(job).into_iter().map(|it| it.metadata.uid));
    let before = ["web", "done", "failed"].map(uids);
    assert_eq!(api.with_token(stored.read("viewer-token").trim()).job("web").status.version, 2);
    stored.start_agent();
    let run = |args: &[&str]| stored.site.run(&binary(), args, "");
    let mut is_followed_by = |line: &str| {
        journal.push(line.into());
        until(&format!("a task says {line:?}"), || stored.journal().len() >= journal.len());
        assert_eq!(stored.journal(), journal);
    };

    is_followed_by("web second made-up-value grüß dich");
    until("the hold of a restore is over", || api.job("web").status.conditions.get(Condition::HELD).is_none());
    api.await_job("web", "is ready", |job| job.status.conditions.holds(Condition::READY));
    assert_eq!(["web", "done", "failed"].map(uids), before);
    assert_eq!(["done", "failed"].map(|job| api.job(job).status.phase), [JobPhase::Complete, JobPhase::Failed]);
    assert_eq!(run(&["logs", "done"]).succeeds(), "its output\n");
    assert!(run(&["logs", "failed"]).succeeds().contains("its complaint"));
    let degraded = api.node("a").status.conditions.get(Condition::DEGRADED).map(|it| it.message.clone());
    assert_eq!(stored.site.sandbox.path("a/damaged").read_dir().unwrap().count(), 0, "{degraded:?}");

    for (name, key) in [("name=Ada", "once"), ("name=Grace", "new")] {
        run(&["dispatch", "greet", "--meta", name, "--idempotency-key", key, "--wait"]).succeeds();
    }
    is_followed_by("greet Grace");
    run(&["rollout", "undo", "web", "--wait"]).succeeds();
    is_followed_by("web first made-up-value grüß dich");
}

fn opens(store: Store, prepare: impl Fn(&mut Stored)) {
    let releases = recorded();
    assert!(!releases.is_empty());
    for release in releases {
        let mut stored = Stored::unpack(&release, store);
        prepare(&mut stored);
        stored.start_server();
        has_every_object(&stored);
        goes_on_where_it_was(&mut stored);
    }
}

on_both_stores!(the_data_folders_of_every_release_open_whole, the_snapshots_of_every_release_restore_whole);

fn the_data_folders_of_every_release_open_whole(store: Store) {
    opens(store, |_| ());
}

fn the_snapshots_of_every_release_restore_whole(store: Store) {
    opens(store, Stored::restore);
}
