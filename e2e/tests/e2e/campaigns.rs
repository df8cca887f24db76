//! A short fault campaign on each store, in which every kind of fault has one turn.

use std::process::Command;

use drover_e2e::campaign::Plan;
use drover_e2e::{Ran, repository};

fn keeps_every_guarantee(seed: u64, servers: u32) {
    let Some(mut plan) = Plan::new(seed, servers, 0) else { return };
    plan.faults = plan.kinds.len();
    let verdict = plan.run();
    assert!(verdict.violations.is_empty(), "{:#?}, kept in {:?}", verdict.violations, verdict.kept_in);
    assert_eq!(verdict.faults.len(), plan.kinds.len());
}

#[test]
fn three_servers_keep_every_guarantee() {
    keeps_every_guarantee(1, 3);
}

#[test]
fn one_server_keeps_every_guarantee() {
    keeps_every_guarantee(2, 1);
}

#[test]
fn every_known_bug_can_still_be_put_back() {
    let patches: Vec<_> =
        std::fs::read_dir(repository().join("e2e/bugs")).unwrap().map(|it| it.unwrap().path()).collect();
    assert!(patches.len() > 5);
    for patch in patches {
        let mut command = Command::new("patch");
        command.args(["--dry-run", "--forward", "--strip", "1", "--input"]).arg(patch).current_dir(repository());
        Ran::of(&mut command, b"").succeeds();
    }
}
