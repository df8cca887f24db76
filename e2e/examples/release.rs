//! Upgrades running clusters from a release, or records what it stores. `scripts/upgrade` builds and runs it.

use std::path::PathBuf;

use clap::Parser;
use drover_e2e::Store;
use drover_e2e::releases::stored;
use drover_e2e::releases::upgrade::{Order, rehearse};

#[derive(Parser)]
struct Args {
    /// The release's binary
    #[arg(long, value_name = "FILE")]
    earlier: PathBuf,
    /// Upgrade nothing, and write what the release stores into this folder, such as e2e/releases/COMMIT
    #[arg(long, value_name = "DIR")]
    record: Option<PathBuf>,
}

fn main() -> std::io::Result<()> {
    let args = Args::parse();
    let earlier = args.earlier.canonicalize()?;
    for store in [Store::Embedded, Store::Etcd] {
        if let Some(release) = &args.record {
            stored::record(&earlier, &std::path::absolute(release)?, store);
            continue;
        }
        for order in [Order::ServersFirst, Order::AgentsFirst] {
            println!("{store:?}, {order:?}");
            rehearse(&earlier, store, order);
        }
    }
    Ok(())
}
