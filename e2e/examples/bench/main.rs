//! The benchmarks. `scripts/bench [PART...]` builds and runs them. It fails if a figure misses its limit.

mod clusters;
mod node;

use std::process::ExitCode;

use drover_e2e::Store;

struct Figure {
    name: &'static str,
    unit: &'static str,
    samples: Vec<f64>,
    kernel: Option<f64>,
    limit: Option<f64>,
}

type Measure = fn() -> Vec<Figure>;

const PARTS: [(&str, Measure); 3] = [
    ("embedded", || node::measure(Store::Embedded)),
    ("etcd", || node::measure(Store::Etcd)),
    ("clusters", clusters::measure),
];

fn main() -> ExitCode {
    let (wanted, names): (Vec<String>, _) = (std::env::args().skip(1).collect(), PARTS.map(|(name, _)| name));
    if !wanted.iter().all(|name| names.contains(&&**name)) {
        eprintln!("the parts are: {}", names.join(", "));
        return ExitCode::from(2);
    }
    let mut all_hold = true;
    for (part, measure) in PARTS.into_iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|it| it == name))
    {
        let figures = measure();
        println!("\n{part}\n\n| Figure | Median | Range | Bare kernel | Ratio | Limit |\n|---|---|---|---|---|---|");
        for Figure { name, unit, mut samples, kernel, limit } in figures {
            let value = median(&mut samples);
            let shown = |value: f64| format!("{value:.1} {unit}");
            let range = format!("{:.1} to {}", samples[0], shown(samples[samples.len() - 1]));
            let ratio = kernel.map(|kernel| format!("{:.1}", value / kernel)).unwrap_or_default();
            let [kernel, stated] = [kernel, limit].map(|value| value.map(shown).unwrap_or_default());
            println!("| {name} | {} | {range} | {kernel} | {ratio} | {stated} |", shown(value));
            all_hold &= limit.is_none_or(|limit| value <= limit);
        }
    }
    if all_hold { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Also sorts them.
fn median(samples: &mut [f64]) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
