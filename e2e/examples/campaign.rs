//! Runs fault campaigns on real clusters, and judges each. `scripts/campaign` builds and runs it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Mutex;

use clap::Parser;
use drover_e2e::campaign::Plan;
use drover_e2e::guarantees::FaultKind;

#[derive(Parser)]
struct Args {
    /// The seed of the first round. Each further round has the next
    #[arg(long, default_value = "1")]
    seed: u64,
    /// Each is a new cluster
    #[arg(long, default_value = "50")]
    rounds: u64,
    /// In each round
    #[arg(long, default_value = "40")]
    faults: usize,
    /// [default: 3, and for every fourth seed 1, which has the embedded store]
    #[arg(long)]
    servers: Option<u32>,
    /// Only these kinds, such as PowerLoss,Partition
    #[arg(long, value_delimiter = ',', value_parser = kind)]
    only: Vec<FaultKind>,
    /// The binary that the members begin with, and are upgraded from
    #[arg(long, value_name = "FILE")]
    earlier: Option<PathBuf>,
    /// How many rounds run at once
    #[arg(long, default_value = "2")]
    jobs: usize,
}

fn kind(text: &str) -> Result<FaultKind, String> {
    let known = drover_e2e::campaign::KINDS;
    known.into_iter().find(|kind| format!("{kind:?}") == text).ok_or_else(|| format!("the kinds are: {known:?}"))
}

fn main() -> ExitCode {
    let args = Args::parse();
    let seeds = Mutex::new(args.seed..args.seed.saturating_add(args.rounds));
    let round = |seed: u64| {
        let mut plan =
            Plan::new(seed, args.servers.unwrap_or(if seed.is_multiple_of(4) { 1 } else { 3 }), args.faults)?;
        plan.kinds.retain(|kind| args.only.is_empty() || args.only.contains(kind));
        plan.earlier = args.earlier.as_ref().map(|path| path.canonicalize().expect("the earlier binary exists"));
        let verdict = plan.run();
        println!("seed {seed}: {} runs of tasks, {} violations", verdict.runs, verdict.violations.len());
        verdict.violations.iter().for_each(|violation| println!("  {violation:.600}"));
        verdict.kept_in.iter().for_each(|dir| println!("  its history and logs are in {}", dir.display()));
        Some(verdict)
    };
    let next = || seeds.lock().ok()?.next();
    let verdicts: Vec<_> = std::thread::scope(|threads| {
        let workers: Vec<_> = (0..args.jobs)
            .map(|_| threads.spawn(|| std::iter::from_fn(next).map_while(round).collect::<Vec<_>>()))
            .collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap_or_default()).collect()
    });
    let mut faults: BTreeMap<FaultKind, usize> = BTreeMap::new();
    verdicts
        .iter()
        .flat_map(|verdict| &verdict.faults)
        .for_each(|(kind, count)| *faults.entry(*kind).or_default() += count);
    let violations: usize = verdicts.iter().map(|verdict| verdict.violations.len()).sum();
    println!(
        "{faults:?}\n{} of {} rounds, {} faults, {violations} violations",
        verdicts.len(),
        args.rounds,
        faults.values().sum::<usize>()
    );
    if violations == 0 && verdicts.len() as u64 == args.rounds { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
