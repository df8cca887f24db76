//! Stops a container when it is told to.

use std::time::Duration;

use bollard::models::ContainerInspectResponse;
use bollard::query_parameters::KillContainerOptions;
use drover_schemas::Signal;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::{Attempt, Failure, images};
use crate::driver::Order;
use crate::state::{blocking, file};

const KILL_AGAIN_AFTER: Duration = Duration::from_secs(1);

/// Carries out the orders for a running container until it has ended. An order is never left half done.
pub(super) async fn obey(
    docker: &bollard::Docker,
    run: &Attempt<'_>,
    container: &ContainerInspectResponse,
    orders: &mut watch::Receiver<Order>,
    until_exit: impl Future<Output = ()>,
) -> Result<(), Failure> {
    let mut until_exit = std::pin::pin!(until_exit);
    // False if it has just ended.
    let send = async |signal: String| match docker
        .kill_container(&run.name, Some(KillContainerOptions { signal }))
        .await
        .map_err(Failure::from)
    {
        Err(failure @ Failure::Unavailable(_)) => Err(failure),
        sent => Ok(sent.is_ok()),
    };
    let mut kill_at: Option<Instant> = None;
    orders.mark_changed();
    loop {
        tokio::select! {
            Ok(()) = orders.changed() => {
                let Order::Stop { signal, grace } = *orders.borrow_and_update() else { continue };
                let (marker, deadline) = (run.files.stopping(), Instant::now() + grace.into());
                if kill_at.is_none() {
                    let signal = match signal {
                        Some(signal) => signal.name(),
                        None => signal_of_image(docker, container).await?,
                    };
                    let is_first = blocking(move || !marker.exists() && file::write_durably(&marker, &()).is_ok()).await?;
                    // It has ended by itself, so its exit code is its own.
                    if !send(signal).await? && is_first {
                        let _ = std::fs::remove_file(run.files.stopping());
                    }
                }
                kill_at = Some(kill_at.map_or(deadline, |earlier| earlier.min(deadline)));
            }
            () = sleep_until(kill_at.unwrap_or_else(Instant::now)), if kill_at.is_some() => {
                send(Signal::Sigkill.name()).await?;
                kill_at = Some(Instant::now() + KILL_AGAIN_AFTER);
            }
            () = &mut until_exit => return Ok(()),
        }
    }
}

/// The image comes first, since the container keeps a `killSignal` that its job may have dropped since.
async fn signal_of_image(docker: &bollard::Docker, container: &ContainerInspectResponse) -> Result<String, Failure> {
    let signal = match images::find(docker, container.image.as_deref().unwrap_or_default()).await {
        Err(failure @ Failure::Unavailable(_)) => return Err(failure),
        Ok(Some(image)) => image.config.and_then(|config| config.stop_signal),
        _ => container.config.as_ref().and_then(|config| config.stop_signal.clone()),
    };
    Ok(signal.filter(|signal| !signal.is_empty()).unwrap_or_else(|| Signal::Sigterm.name()))
}
