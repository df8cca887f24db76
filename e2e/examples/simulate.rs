//! Runs simulated histories on every core, and judges each. `scripts/simulate FIRST COUNT` builds and runs it.
//! With a count of 1 it also prints the history.

use std::process::ExitCode;

use drover_e2e::simulation;

/// A history is mostly JSON that is built and dropped.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const MOST_SHOWN: usize = 100;

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = std::env::args().skip(1).map(|word| word.parse()).collect();
    let Ok(&[first, count]) = numbers.as_deref() else {
        eprintln!("usage: simulate FIRST_SEED COUNT");
        return ExitCode::from(2);
    };
    if count == 1 {
        print!("{}", simulation::run(first).story());
    }
    let failures = simulation::judge(first..first.saturating_add(count));
    failures.iter().take(MOST_SHOWN).for_each(|(seed, violation)| println!("seed {seed}: {violation:.600}"));
    println!("{count} histories, {} violations", failures.len());
    if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
