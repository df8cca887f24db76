//! Nothing lost: many writers and watchers record what they see while servers and etcd are killed at random.

use std::ffi::OsStr;
use std::time::Duration;

use drover_client::Access;
use drover_e2e::history::Outcome;
use drover_e2e::{Api, Daemon, Etcd, Sandbox, Witnesses, own_address, until};

const WRITERS: u64 = 12;
const FAULTS: usize = 12;

#[test]
fn on_the_embedded_store() {
    run(Vec::new(), 1);
}

#[test]
fn on_debians_etcd() {
    run(Etcd::three(OsStr::new(Etcd::USUAL)), 2);
}

#[test]
fn on_conda_forges_etcd() {
    let Some(program) = Etcd::of_conda_forge() else { return };
    run(Etcd::three(program.as_os_str()), 3);
}

fn run(mut etcd: Vec<Etcd>, seed: u64) {
    let sandbox = Sandbox::create();
    std::fs::write(sandbox.path("key"), "5e".repeat(32)).unwrap();
    let addresses: Vec<String> = (0..etcd.len().max(1)).map(|_| format!("{}:17646", own_address())).collect();
    let start = |(at, listen): (usize, &String)| {
        let name = format!("server{at}");
        // Each begins with another member.
        let urls =
            etcd.iter().cycle().skip(at).take(etcd.len()).map(|member| &*member.url).collect::<Vec<_>>().join(",");
        let store = ["--etcd", &urls].into_iter().filter(|_| !urls.is_empty());
        let args: Vec<&str> =
            ["server", "--data-dir", &name, "--listen", listen, "--key-file", "key"].into_iter().chain(store).collect();
        let mut server = sandbox.daemon(&name, &args);
        server.await_output("listening on");
        server
    };
    let mut servers: Vec<Daemon> = addresses.iter().enumerate().map(start).collect();
    let access = Api::from_kubeconfig(&sandbox.path("server0/kubeconfig")).access;
    let access = Access { servers: addresses.iter().map(|it| it.parse().unwrap()).collect(), ..access };
    let witnesses = Witnesses::start(&access, WRITERS, Duration::ZERO, seed);
    disturb(&mut servers, &mut etcd, seed, &witnesses);
    // Each server's writes end with its restart.
    let history = witnesses.finish(|| servers.iter_mut().for_each(revive));
    history.check().unwrap();
    let count = |outcome: Outcome| history.attempts.iter().filter(|it| it.outcome == outcome).count();
    println!(
        "{} events, {} refused, {} unknown",
        history.watches[0].len(),
        count(Outcome::Refused),
        count(Outcome::Unknown)
    );
    assert!(count(Outcome::Refused) > 0 && count(Outcome::Unknown) > 0, "the writers met each other, and the faults");
}

/// A server that starts while etcd elects a leader may give up, as it does under a service manager.
fn revive(server: &mut Daemon) {
    server.restart();
    until("the server is back", || {
        if !server.is_running() {
            assert!(server.output().contains("is unavailable"), "{}", server.output());
            server.restart();
        }
        server.output().contains("listening on")
    });
}

fn disturb(servers: &mut [Daemon], etcd: &mut [Etcd], seed: u64, witnesses: &Witnesses) {
    let mut random = fastrand::Rng::with_seed(seed);
    let await_writes = |count: usize| {
        let goal = witnesses.acknowledged() + count;
        until("writes go on", || witnesses.acknowledged() >= goal);
    };
    for fault in 0..FAULTS {
        await_writes(random.usize(10..60));
        let (server, member) = (random.usize(..servers.len()), random.usize(..3));
        match if etcd.is_empty() { 0 } else { fault % 4 } {
            0 => revive(&mut servers[server]),
            1 | 2 => {
                etcd[member].daemon.kill();
                if fault % 4 == 2 {
                    servers[server].kill();
                }
                await_writes(20);
                etcd[member].restart();
                revive(&mut servers[server]);
            }
            _ => {
                etcd.iter_mut().for_each(|member| member.daemon.kill());
                etcd.iter_mut().for_each(|member| member.daemon.restart());
                etcd.iter_mut().for_each(Etcd::await_ready);
            }
        }
    }
    await_writes(20);
}
