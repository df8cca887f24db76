//! `drover rollout history` and `undo`: the versions of a job that are kept.

use anyhow::{Result, anyhow, bail};
use drover_client::Client;
use drover_schemas::apply::differences;
use drover_schemas::table::age;
use drover_schemas::{Deployment, DeploymentStatus, Job, JobVersion, KeptVersion, Kind, ObjectMeta, Time};
use http::Method;
use serde_json::json;

use crate::args::Waiting;
use crate::objects::Scope;
use crate::table::Columns;
use crate::{output, wait};

const LISTED_CHANGES: usize = 3;
/// The job's status changes all through a rollout, and each change fails a compare-and-swap.
const ATTEMPTS: u32 = 20;

struct Entry {
    version: JobVersion,
    rollout: Option<DeploymentStatus>,
}

impl Entry {
    fn number(&self) -> u32 {
        self.version.spec.version
    }

    fn is_stable(&self) -> bool {
        self.rollout.as_ref().is_some_and(DeploymentStatus::is_stable)
    }

    fn kept(&self) -> KeptVersion<'_> {
        KeptVersion { number: self.number(), spec: &self.version.spec.job, is_stable: self.is_stable() }
    }
}

/// From old to new.
async fn entries(client: &Client, scope: &Scope, job: &Job) -> Result<Vec<Entry>> {
    let is_own = |metadata: &ObjectMeta| {
        metadata.owner_references.iter().flatten().any(|it| Some(&it.uid) == job.metadata.uid.as_ref())
    };
    let versions: Vec<JobVersion> = scope.children(Kind::of::<JobVersion>()).fetch(client).await?;
    let deployments: Vec<Deployment> = scope.children(Kind::of::<Deployment>()).fetch(client).await?;
    let entry = |version: JobVersion| {
        let deployment = deployments.iter().find(|it| is_own(&it.metadata) && it.spec.version == version.spec.version);
        Entry { rollout: deployment.map(|deployment| deployment.status.clone()), version }
    };
    let mut entries: Vec<Entry> = versions.into_iter().filter(|it| is_own(&it.metadata)).map(entry).collect();
    entries.sort_by_key(Entry::number);
    Ok(entries)
}

pub(super) async fn show(client: &Client, scope: &Scope) -> Result<()> {
    let entries = entries(client, scope, &super::observed(client, scope).await?).await?;
    let mut rows = vec![["VERSION", "AGE", "ROLLOUT", "STABLE", "CHANGES"].map(String::from).into()];
    for (position, entry) in entries.iter().enumerate() {
        let mut changes = Vec::new();
        if let Some(earlier) = entries[..position].last() {
            let [old, new] = [earlier, entry].map(|entry| json!(entry.version.spec.job));
            // The paths alone, since the values may be secret.
            changes.extend(differences(&old, &new).into_iter().map(|change| change.path));
        }
        if changes.len() > LISTED_CHANGES {
            let more = changes.split_off(LISTED_CHANGES).len();
            changes.push(format!("and {more} more"));
        }
        let rollout = entry.rollout.as_ref().map(|status| format!("{:?}", status.phase)).unwrap_or_default();
        let stable = if entry.is_stable() { "yes" } else { "" };
        rows.push(vec![
            entry.number().to_string(),
            age(&json!(entry.version), Time::now()),
            rollout,
            stable.into(),
            changes.join(", "),
        ]);
    }
    output::write(Columns::default().render(&rows).as_bytes())
}

pub(super) async fn undo(client: &Client, scope: &Scope, to_version: Option<u32>, waiting: &Waiting) -> Result<()> {
    let job = super::observed(client, scope).await?;
    let entries = entries(client, scope, &job).await?;
    let chosen = choose(&job, &entries, to_version)
        .map_err(|cause| anyhow!("{} cannot be taken back: {cause}", scope.title()))?;
    let why =
        format!("an operator has taken it from version {} back to version {}", job.status.version, chosen.number());
    let counts = chosen.rollout.as_ref().map_or(&[][..], |status| &status.groups);
    for _ in 0..ATTEMPTS {
        let latest: Job = client.get(&scope.path()).await?;
        if latest.spec.versioned() != job.spec.versioned() {
            break;
        }
        let mut patch = latest.spec.reverting_to(&latest.status, chosen.kept(), counts, &why);
        patch["metadata"]["resourceVersion"] = json!(latest.metadata.resource_version);
        match client.call::<Job>(Method::PATCH, &scope.path(), &patch).await {
            Err(error) if error.code() == Some(409) => {}
            outcome => {
                let reverted = outcome?;
                say!("{} is going back to version {}", scope.title(), chosen.number())?;
                return wait::for_jobs(client, &[reverted], waiting).await;
            }
        }
    }
    bail!("{} was changed meanwhile, and is left as it is", scope.title())
}

fn choose<'a>(job: &Job, entries: &'a [Entry], number: Option<u32>) -> Result<&'a Entry, String> {
    let differs = |entry: &&Entry| entry.version.spec.job != job.spec.versioned();
    if let Some(number) = number {
        let kept = || entries.iter().map(|entry| entry.number().to_string()).collect::<Vec<_>>().join(", ");
        let named = entries.iter().find(|entry| entry.number() == number);
        let named = named.ok_or_else(|| format!("version {number} is not among those that are kept: {}", kept()))?;
        return Some(named).filter(differs).ok_or_else(|| format!("it is the same as version {number} already"));
    }
    let target = job.spec.undo_target(job.status.version, &Vec::from_iter(entries.iter().map(Entry::kept)));
    let mut earlier = entries.iter().rev().filter(|entry| entry.number() < job.status.version);
    entries.iter().find(|entry| target.is_some_and(|it| it.number == entry.number())).ok_or_else(|| {
        match earlier.clone().find(|entry| entry.is_stable()) {
            Some(last) => {
                format!("it is the same as its last good version, {}; name another with --to-version", last.number())
            }
            None if earlier.next().is_some() => {
                "its earlier versions differ only by restarts; name one with --to-version".into()
            }
            None => "it has no earlier version".into(),
        }
    })
}
