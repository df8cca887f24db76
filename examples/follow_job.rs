//! Prints each change of one job until it is deleted, with nothing but kube-rs.
//!
//!     KUBECONFIG=kubeconfig cargo run --example follow_job web

use anyhow::Context;
use futures::StreamExt;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{Config, Event, watcher};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let name = std::env::args().nth(1).context("usage: follow_job JOB")?;
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("drover.dev", "v1", "Job"));
    let jobs: Api<DynamicObject> = Api::default_namespaced_with(kube::Client::try_default().await?, &kind);

    // The watcher resumes from the last version that it saw, and lists again if that has expired.
    let only_this = Config::default().fields(&format!("metadata.name={name}"));
    let mut events = watcher(jobs, only_this).default_backoff().boxed();
    let mut is_listed = false;
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => is_listed = false,
            Ok(Event::InitApply(job) | Event::Apply(job)) => {
                is_listed = true;
                let status = &job.data["status"];
                let groups = status["groups"].as_array().map_or(&[][..], Vec::as_slice);
                let total = |count: &str| groups.iter().filter_map(|group| group[count].as_u64()).sum::<u64>();
                println!(
                    "{name} {} {}/{}",
                    status["phase"].as_str().unwrap_or("Pending"),
                    total("healthy"),
                    total("desired")
                );
            }
            Ok(Event::InitDone) if is_listed => {}
            Ok(Event::InitDone | Event::Delete(_)) => break,
            Err(error) => eprintln!("trying again: {error}"),
        }
    }
    println!("{name} deleted");
    Ok(())
}
