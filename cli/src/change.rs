//! `drover scale`, `stop`, `restart` and `delete`.

use anyhow::{Result, bail};
use drover_client::Client;
use drover_schemas::{Allocation, Desired, Duration, Job, Kind, Time, Volume};
use futures::TryStreamExt;
use http::Method;
use kube::runtime::watcher::Event;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::args::{DeleteArgs, ScaleArgs, SubjectArgs};
use crate::connect::Target;
use crate::objects::{Scope, typed};
use crate::{Usage, input, wait};

/// How long a wait goes without a word.
const SILENCE: Duration = Duration::seconds(3);

pub(crate) async fn scale(target: &Target, mut args: ScaleArgs) -> Result<()> {
    let count = args.group_and_count.pop().unwrap_or_default();
    let count: u32 =
        count.parse().map_err(|_| Usage(format!("the count must be a whole number, 0 or more, not {count:?}")))?;
    let client = target.connect()?;
    let job = Scope::job(&args.job, &client)?.resolve_to_change(&client).await?;
    let path =
        format!("{}/scale?{}", job.path(), serde_urlencoded::to_string([("group", args.group_and_count.pop())])?);
    client.call::<Value>(Method::PATCH, &path, &json!({"spec": {"replicas": count}})).await?;
    say!("{} scaled to {count}", job.title())?;
    if args.waiting.wait {
        wait::for_jobs(&client, &job.fetch(&client).await?, &args.waiting).await?;
    }
    Ok(())
}

pub(crate) async fn stop(target: &Target, args: SubjectArgs) -> Result<()> {
    let client = target.connect()?;
    let scope = Scope::job_or_allocation(&args.subject, &client)?.resolve_to_change(&client).await?;
    let is_job = scope.kind == Kind::of::<Job>();
    let spec = if is_job { json!({"stop": true}) } else { json!({"desired": Desired::Stop}) };
    let object: Value = client.call(Method::PATCH, &scope.path(), &json!({"spec": spec})).await?;
    say!("{} stopping", scope.title())?;
    if is_job {
        return wait::for_jobs(&client, &[Job::deserialize(object)?], &args.waiting).await;
    }
    let has_ended = |object: &Value| Allocation::deserialize(object).is_ok_and(|it| it.status.phase.is_final());
    if args.waiting.wait {
        until_gone_or(&client, &scope, &object, has_ended, args.waiting.timeout).await?;
        note!("{} is stopped", scope.title());
    }
    Ok(())
}

pub(crate) async fn restart(target: &Target, args: SubjectArgs) -> Result<()> {
    let client = target.connect()?;
    let scope = Scope::job_or_allocation(&args.subject, &client)?.resolve_to_change(&client).await?;
    if scope.kind == Kind::of::<Job>() {
        let job = client
            .call(Method::PATCH, &scope.path(), &json!({"spec": {"restartedAt": Time::now(), "stop": false}}))
            .await?;
        say!("{} restarting", scope.title())?;
        return wait::for_jobs(&client, &[job], &args.waiting).await;
    }
    if args.waiting.wait {
        return Err(Usage("--wait follows the restart of a job, not of an allocation".into()).into());
    }
    let allocation: Allocation = client.get(&scope.path()).await?;
    if !allocation.should_run() {
        bail!(
            "{} has ended or is ending; to run its job again: drover restart {}",
            scope.title(),
            allocation.job_name()
        );
    }
    let patch = json!({"spec": {"restartRequests": allocation.spec.restart_requests.saturating_add(1)}});
    client.call::<Value>(Method::PATCH, &scope.path(), &patch).await?;
    say!("{} restarting", scope.title())
}

pub(crate) async fn delete(target: &Target, args: DeleteArgs) -> Result<()> {
    let manifests = if args.files.is_empty() {
        Vec::new()
    } else {
        input::read(&args.files, &args.job_files, target.namespace.as_deref())?
    };
    let selected =
        |namespace: &str| if manifests.is_empty() { args.selection.scopes(namespace) } else { Ok(Vec::new()) };
    if selected("")?.iter().any(|scope| scope.name.is_none()) && !args.selection.has_selector() {
        return Err(Usage("name what to delete, or select it with -l".into()).into());
    }
    if let Some(nameless) = manifests.iter().find(|manifest| manifest.name().is_empty()) {
        bail!("{}: metadata.name: an object without a name cannot be deleted", nameless.place(None));
    }
    let client = target.connect()?;
    let mut scopes = Vec::new();
    for scope in selected(client.namespace())? {
        scopes.push(scope.resolve_to_change(&client).await?);
    }
    scopes.extend(manifests.iter().map(|it| Scope::one(it.kind(), it.namespace(&client), it.name())));
    // All are looked up first, so that one misspelled name deletes nothing.
    let mut doomed = Vec::new();
    for scope in &scopes {
        doomed.extend(
            scope.fetch::<Value>(&client).await?.into_iter().map(|object| (Scope::of(scope.kind, &object), object)),
        );
    }
    if doomed.is_empty() {
        crate::get::note_nothing(&scopes);
    }
    for (scope, object) in &doomed {
        // In the foreground a job stays until its processes are gone.
        let policy = if scope.kind == Kind::of::<Job>() { "Foreground" } else { "Background" };
        let options = json!({"propagationPolicy": policy, "preconditions": {"uid": object["metadata"]["uid"]}});
        match client.call::<Value>(Method::DELETE, &scope.path(), &options).await {
            Err(error) if error.code() != Some(404) => return Err(error.into()),
            _ => {}
        }
    }
    for (scope, object) in &doomed {
        if !args.no_wait {
            until_gone_or(&client, scope, object, |_| false, args.timeout).await?;
        }
        say!("{} {}", scope.title(), if args.no_wait { "deleting" } else { "deleted" })?;
        if scope.kind == Kind::of::<Volume>() {
            note!("Its data is kept. Only `drover volume delete` deletes that too.");
        }
    }
    Ok(())
}

async fn until_gone_or(
    client: &Client,
    scope: &Scope,
    object: &Value,
    is_done: fn(&Value) -> bool,
    timeout: Option<Duration>,
) -> Result<()> {
    let follow = async {
        let (mut events, mut is_listed) = (scope.watch(client), false);
        loop {
            match events.try_next().await? {
                Some(Event::Init) => is_listed = false,
                Some(Event::InitDone) if is_listed => {}
                Some(Event::InitApply(latest) | Event::Apply(latest)) => {
                    let latest: Value = typed(&latest)?;
                    if latest["metadata"]["uid"] != object["metadata"]["uid"] || is_done(&latest) {
                        return Ok(());
                    }
                    is_listed = true;
                }
                _ => return Ok(()),
            }
        }
    };
    let give_up = async {
        let explain = async {
            wait::expiry(Some(SILENCE)).await;
            note!("waiting for {0} to end; `drover describe {0}` shows what is left", scope.title());
            std::future::pending().await
        };
        tokio::select! {
            timeout = explain => timeout,
            timeout = wait::expiry(timeout) => timeout,
        }
    };
    tokio::select! {
        outcome = follow => outcome,
        timeout = give_up => bail!("{} has not ended within {timeout}", scope.title()),
    }
}
