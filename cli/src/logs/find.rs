//! Finds the allocations that `drover logs` is about: on the server, and where that may not do, on the nodes.

use anyhow::Result;
use drover_client::{Client, Error};
use drover_schemas::protocol::{AllocationLog, FoundLogs, LOGS_PATH, LogSearch};
use drover_schemas::{Allocation, Job, Kind, names};
use serde::Deserialize;
use serde_json::Value;

use super::choose::{self, Source};
use crate::objects::Scope;
use crate::prefix::{self, Intent};

const NODES_NAMED: usize = 5;

pub(super) struct Found {
    /// With its whole name.
    pub subject: Scope,
    /// `None` for an allocation, and for a job that is gone.
    pub job: Option<Job>,
    /// The subject, if it is an allocation that the server has.
    pub allocation: Option<Allocation>,
    pub sources: Vec<Source>,
}

/// With `wants_all`, the nodes are asked even if the server has the latest allocations.
pub(super) async fn find(client: &Client, typed: Scope, wants_all: bool) -> Result<Found> {
    let is_job = typed.kind == Kind::of::<Job>();
    let (subject, object) = match client.get::<Value>(&typed.path()).await {
        Err(error) if error.code() == Some(404) => {
            let name = typed.name.clone().unwrap_or_default();
            let (job, prefix) = if is_job { (Some(name.clone()), None) } else { (None, Some(name.clone())) };
            let kept = kept(client, LogSearch { job, prefix, ..LogSearch::default() }).await?;
            let gone = |name: String, mut kept: Vec<AllocationLog>| {
                kept.retain(|log| is_job || log.name == name);
                let sources = kept.into_iter().map(|log| Source { log, allocation: None }).collect();
                Found { subject: Scope { name: Some(name), ..typed.clone() }, job: None, allocation: None, sources }
            };
            // The whole name of something that is gone comes before the start of another name.
            if kept.iter().any(|log| is_job || log.name == name) {
                return Ok(gone(name, kept));
            }
            match typed.clone().resolve(client).await {
                Ok(subject) => (subject.clone(), client.get(&subject.path()).await?),
                Err(error) => {
                    let names: Vec<String> = kept.iter().map(|log| log.name.clone()).collect();
                    return Ok(gone(prefix::expand("allocation", &name, &names, Intent::Read)?.ok_or(error)?, kept));
                }
            }
        }
        object => (typed, object?),
    };
    if !is_job {
        let allocation = Allocation::deserialize(object)?;
        let sources = started(vec![allocation.clone()]);
        return Ok(Found { subject, job: None, allocation: Some(allocation), sources });
    }
    let (job, mut children) = (Job::deserialize(object)?, subject.children(Kind::of::<Allocation>()));
    if job.spec.is_launcher() {
        children.labels = format!("{}={}", names::PARENT_LABEL, subject.name.as_deref().unwrap_or_default());
    }
    let allocations: Vec<Allocation> = children.fetch(client).await?;
    let starting = allocations.iter().filter(|it| it.should_run() && !it.status.acknowledged).count();
    let mut sources = started(allocations);
    let latest = choose::latest(&sources, job.metadata.uid.as_deref().unwrap_or_default(), Some(&job));
    if wants_all || choose::may_lack_later(&latest, starting, &job) {
        let search = LogSearch { job: subject.name.clone(), ..LogSearch::default() };
        choose::add_kept(&mut sources, kept(client, search).await?);
    }
    Ok(Found { subject, job: Some(job), allocation: None, sources })
}

fn started(allocations: Vec<Allocation>) -> Vec<Source> {
    allocations.into_iter().filter(|it| it.status.acknowledged).map(Source::from).collect()
}

async fn kept(client: &Client, search: LogSearch) -> Result<Vec<AllocationLog>> {
    let path = format!("{LOGS_PATH}/{}?{}", client.namespace(), serde_urlencoded::to_string(search)?);
    let FoundLogs { items, has_more, unanswered } = match client.get(&path).await {
        // A role may allow only the logs of named allocations, and a server of an earlier release has no such route.
        Err(Error::Refused(status)) if matches!(status.code, 403 | 404) => FoundLogs::default(),
        found => found?,
    };
    if !unanswered.is_empty() {
        let more = if unanswered.len() > NODES_NAMED { " and more" } else { "" };
        let named = unanswered[..unanswered.len().min(NODES_NAMED)].join(", ");
        note!("the logs that these nodes keep of collected allocations are out of reach: {named}{more}");
    }
    if has_more {
        note!("only the newest {} of the allocations that nodes keep logs of are considered", items.len());
    }
    Ok(items)
}
