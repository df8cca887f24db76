//! Real clusters for tests and benchmarks: the built `drover` binary, real etcd, real processes.
//!
//! Everything here panics on failure, since its only users are tests. Each cluster has a loopback address and a
//! folder of its own, and takes its processes with it when it is dropped.

mod api;
mod bridge;
pub mod campaign;
mod cluster;
mod daemon;
pub mod docker;
mod etcd;
pub mod fleet;
pub mod guarantees;
mod half_open;
pub mod history;
mod journal;
pub mod load;
mod pages;
mod pki;
pub mod processes;
mod proxy;
mod relay;
pub mod releases;
mod sandbox;
pub mod simulation;
mod stream;
mod witnesses;

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

pub use api::Api;
pub use bridge::Bridge;
pub use cluster::{Cluster, Store};
pub use daemon::Daemon;
pub use etcd::Etcd;
pub use half_open::{Direction, HalfOpen};
pub use journal::Journal;
pub use pages::page;
pub use pki::Pki;
pub use proxy::Proxy;
pub use relay::Relay;
pub use sandbox::{Ran, Sandbox};
pub use stream::Events;
pub use witnesses::Witnesses;

/// Far beyond anything that a test waits for, even on a busy machine. Only a failing test takes this long.
const PATIENCE: Duration = Duration::from_secs(90);

/// Waits until `look` finds something.
#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(25));
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}

/// Whether a test that needs `what` can go on. If it cannot, that is said past the test runner, and in CI it fails.
#[track_caller]
pub fn has(what: &str, is_there: bool) -> bool {
    if !is_there {
        assert!(std::env::var_os("CI").is_none(), "this test needs {what}");
        let line =
            format!("\n!!! SKIPPED, for want of {what}: {}\n", std::thread::current().name().unwrap_or_default());
        let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
    }
    is_there
}

pub fn has_root() -> bool {
    has("root", nix::unistd::geteuid().is_root())
}

/// The `drover` that cargo built beside the running test or benchmark.
pub fn binary() -> PathBuf {
    let own = std::env::current_exe().expect("the test knows its own path");
    let binary = own.ancestors().nth(2).expect("the test is in cargo's target folder").join("drover");
    assert!(binary.exists(), "{} is missing; run the tests with scripts/test", binary.display());
    binary
}

/// The checkout that cargo runs the tests from, or else the one that they were built in.
pub fn repository() -> &'static Path {
    static CRATE: LazyLock<PathBuf> =
        LazyLock::new(|| std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into()).into());
    CRATE.parent().expect("this crate is in the repository")
}

/// A loopback address that no other test uses, so that fixed ports on it cannot collide.
pub fn own_address() -> Ipv4Addr {
    static TAKEN: AtomicU32 = AtomicU32::new(1);
    let own = ((std::process::id() % 0x3000 + 0x400) << 10) | (TAKEN.fetch_add(1, Ordering::Relaxed) % 0x400);
    Ipv4Addr::from_bits(Ipv4Addr::new(127, 0, 0, 0).to_bits() | own)
}
