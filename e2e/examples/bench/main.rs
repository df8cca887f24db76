//! The benchmarks. `scripts/bench [PART...]` builds and runs them. It fails if a figure misses its target.
//!
//! Each part runs in a process of its own, and leaves its figures in a file. The report is made of all such files, so
//! one part can be run again alone.

mod chart;
mod clusters;
mod contenders;
mod creates;
mod figure;
mod fleet;
mod isolation;
mod node;
mod nomad;
mod report;
mod request_costs;
mod secret_costs;
mod tasks;
mod watchers;

use std::path::Path;
use std::process::{Command, ExitCode};

use drover_e2e::Store;

use self::figure::Figure;
use self::report::Part;

/// The simulated nodes stand for agents, which have it too.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The first argument of the process that measures one part.
const MEASURE: &str = "--measure";

type Measure = fn() -> Vec<Figure>;

/// Each with whether it runs a peer, which must reach nothing but loopback.
const PARTS: [(&str, Measure, bool); 11] = [
    ("nomad", contenders::measure, true),
    ("kube", creates::measure, true),
    ("embedded", || node::measure(Store::Embedded), false),
    ("etcd", || node::measure(Store::Etcd), false),
    ("clusters", clusters::measure, false),
    ("secrets", secret_costs::measure, false),
    ("watchers", watchers::measure, false),
    ("costs", request_costs::measure, false),
    ("fleet", fleet::placement, false),
    ("churn", fleet::churn, false),
    ("beyond", fleet::beyond, false),
];

fn main() -> ExitCode {
    let (wanted, names): (Vec<String>, _) = (std::env::args().skip(1).collect(), PARTS.map(|(name, ..)| name));
    let dir = std::env::temp_dir();
    if let [word, name] = &wanted[..]
        && word == MEASURE
        && let Some((_, measure, _)) = PARTS.iter().find(|(known, ..)| known == name)
    {
        drover_e2e::fleet::allow_descriptors();
        Part::new(name, measure()).save(&dir);
        return ExitCode::SUCCESS;
    }
    if !wanted.iter().all(|name| names.contains(&&**name)) {
        eprintln!("the parts are: {}", names.join(", "));
        return ExitCode::from(2);
    }
    let chosen = PARTS.iter().filter(|(name, ..)| wanted.is_empty() || wanted.iter().any(|it| it == name));
    let (count, mut all_hold) = (chosen.clone().count(), true);
    for (position, (name, _, has_peer)) in chosen.enumerate() {
        eprintln!("\n[{}/{count}] {name}", position + 1);
        all_hold &= run(name, *has_peer, &dir);
    }
    report::write(&dir, &names.iter().filter_map(|name| Part::load(&dir, name)).collect::<Vec<_>>());
    if all_hold { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Returns whether the part has run, and met its targets.
fn run(name: &str, has_peer: bool, dir: &Path) -> bool {
    let own = std::env::current_exe().expect("the benchmark knows its own path");
    let mut command = if has_peer { isolation::with_only_loopback(&own) } else { Command::new(own) };
    Part::remove(dir, name);
    let has_run = command.args([MEASURE, name]).status().is_ok_and(|status| status.success());
    let Some(part) = Part::load(dir, name).filter(|_| has_run) else {
        eprintln!("the part {name} has failed");
        return false;
    };
    println!("\n{part}");
    part.figures.iter().all(Figure::holds)
}
