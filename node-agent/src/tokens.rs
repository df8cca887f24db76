//! Gives each task that has an identity its token, and replaces that before it expires.

use std::sync::Arc;
use std::time::Duration;

use drover_client::{Access, Client, ServerUrl, retry_delay};
use drover_schemas::protocol::TaskToken;
use drover_schemas::{Allocation, Task};
use http::Method;
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::folder::{Folder, Rights};
use crate::runner::Host;
use crate::setup::SECRETS_DIR;
use crate::state::blocking;
use crate::supply::LastingToken;
use crate::supply::pins::Pins;

/// How long a token of this allocation may go unreplaced. `None` if no task has one.
pub(crate) fn half_life(allocation: &Allocation) -> Option<Duration> {
    let shortest = allocation.spec.group.tasks.iter().filter_map(|task| Some(task.identity.as_ref()?.ttl())).min()?;
    Some(Duration::from(shortest) / 2)
}

/// Returns once each task has a new token, and until then says each time why not.
pub(crate) async fn deliver(host: &Host, allocation: &Allocation, complain: impl Fn(String)) {
    for task in allocation.spec.group.tasks.iter().filter(|task| task.identity.is_some()) {
        let mut failures = 0;
        while let Err(cause) = deliver_one(host, allocation, task).await {
            complain(format!("task {} cannot get its token: {cause}", task.name));
            failures += 1;
            sleep(retry_delay(failures)).await;
        }
    }
}

/// A folder that is in memory is empty after a boot.
pub(crate) async fn restore(host: &Host, allocation: &Allocation, task: &Task, complain: impl Fn(String)) {
    let folder =
        host.dir.work(allocation.metadata.uid.as_deref().unwrap_or_default()).join(&task.name).join(SECRETS_DIR);
    let mut failures = 0;
    // The renewal is at work, and writes this file last.
    while task.identity.is_some() && !tokio::fs::try_exists(folder.join("kubeconfig")).await.unwrap_or(true) {
        complain("waiting for its token".into());
        failures += 1;
        sleep(retry_delay(failures)).await;
    }
}

/// Tokens end with the authority that was in use, so a new one makes them due at once.
pub(crate) async fn keep_fresh(host: Arc<Host>, allocation: Arc<Allocation>, half_life: Duration, is_due: bool) {
    let mut authorities = host.credential.authorities.subscribe();
    if is_due {
        authorities.mark_changed();
    }
    loop {
        let _ = timeout(half_life, authorities.changed()).await;
        deliver(&host, &allocation, |cause| tracing::debug!("{cause}")).await;
    }
}

async fn ask_for(host: &Host, allocation: &Allocation, task: &Task) -> Result<(TaskToken, ServerUrl), String> {
    let (client, metadata) = (&host.credential.client, &allocation.metadata);
    let [namespace, name] = [&metadata.namespace, &metadata.name].map(|it| it.as_deref().unwrap_or_default());
    let path = format!("/apis/drover.dev/v1/namespaces/{namespace}/allocations/{name}/token?task={}", task.name);
    let ask = async {
        let granted: TaskToken = client.fetch(Client::request(Method::POST, &path, None::<&()>)?).await?;
        Ok::<_, drover_client::Error>((granted, client.server().await?))
    };
    ask.await.map_err(|error| error.to_string())
}

pub(crate) async fn lasting(
    host: &Host,
    allocation: &Allocation,
    task: &Task,
    authority: String,
) -> Result<LastingToken, String> {
    let (granted, server) = ask_for(host, allocation, task).await?;
    let token = granted.lasting.ok_or("the server gives no token for the environment")?;
    Ok(LastingToken { token, server: server.to_string(), authority })
}

async fn deliver_one(host: &Host, allocation: &Allocation, task: &Task) -> Result<(), String> {
    let [namespace, uid] =
        [&allocation.metadata.namespace, &allocation.metadata.uid].map(|it| it.as_deref().unwrap_or_default());
    let (TaskToken { token, authority, .. }, server) = ask_for(host, allocation, task).await?;
    // Clients read a token's file again when it changes, which they do not do for the kubeconfig itself.
    let mut kubeconfig = Access::portable_kubeconfig(&server, &authority.certificate, &task.name, "");
    kubeconfig["users"][0]["user"] = json!({"tokenFile": "token"});
    kubeconfig["contexts"][0]["context"]["namespace"] = namespace.into();
    let mut files = Vec::from_iter(allocation.spec.group.is_like_nomad().then(|| ("nomad_token", token.clone())));
    files.extend([("token", token), ("ca.crt", authority.certificate), ("kubeconfig", format!("{kubeconfig:#}\n"))]);
    let (path, runs) = (host.dir.work(uid).join(&task.name).join(SECRETS_DIR), host.dir.runs(uid));
    let write = move || {
        let folder = Folder::open(&path)?;
        files.iter().try_for_each(|(name, content)| folder.write(name, Rights::READABLE, content.as_bytes()))?;
        let pins = Pins::of(&runs)?;
        files.iter().try_for_each(|(name, content)| pins.update(&path.join(name), content.as_bytes()))
    };
    blocking(write).await.flatten().map_err(|error| format!("cannot write to its folder {SECRETS_DIR}: {error}"))
}
