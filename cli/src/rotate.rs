//! `drover rotate`: its credential is a file in the server's data folder, so it works when every token is lost.

use std::time::Duration;

use anyhow::{Context, Result};
use drover_client::{Access, Client, Deadlines};
use drover_schemas::protocol::{HOST_KUBECONFIG, ROTATE_PATH};
use http::Method;

use crate::args::{RotateArgs, Rotated};

/// A new key has every Secret written again.
const ANSWER_WITHIN: Duration = Duration::from_secs(600);

pub(crate) async fn run(RotateArgs { what, data_dir }: RotateArgs) -> Result<()> {
    let dir = data_dir.display();
    let access = Access::from_kubeconfig(&data_dir.join(HOST_KUBECONFIG));
    let client = Client::new(access.with_context(|| format!("{dir} must be the data folder of a running server"))?)?;
    let (route, done, advice) = match what {
        Rotated::Key => (
            "key",
            "the cluster key is replaced",
            "Back the key file up again. Its earlier lines are needed only for earlier snapshots.".to_owned(),
        ),
        Rotated::Authority => (
            "authority",
            "the certificate authority is replaced",
            format!(
                "Agents follow by themselves. Hand out the new ca.crt and kubeconfig in {dir}, and take a new snapshot."
            ),
        ),
        Rotated::AdminToken => (
            "admin-token",
            "the administrator's token is replaced",
            format!("The old one is revoked. The new one is in admin-token and kubeconfig in {dir}."),
        ),
    };
    let mut request = Client::request(Method::POST, &format!("{ROTATE_PATH}/{route}"), None::<&()>)?;
    request.extensions_mut().insert(Deadlines { answer: Some(ANSWER_WITHIN), ..Deadlines::REQUEST });
    client.send(request).await?;
    say!("{done}")?;
    note!("{advice}");
    Ok(())
}
