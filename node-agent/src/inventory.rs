//! After a restore the server lacks the latest allocations. They are handed back instead of being stopped.

use drover_client::Error;
use drover_schemas::Allocation;
use drover_schemas::protocol::{Inventory, InventoryReply};
use http::Method;

use crate::credential::Credential;

const BYTES_AT_ONCE: usize = 1 << 20;

/// Returns whether the cluster waits for its agents. `has_more` asks it to go on waiting for this one.
pub(crate) async fn report(
    credential: &Credential,
    mut unlisted: Vec<Allocation>,
    has_more: bool,
) -> Result<bool, Error> {
    loop {
        let (mut part, mut bytes) = (Vec::new(), 0);
        while bytes < BYTES_AT_ONCE
            && let Some(allocation) = unlisted.pop()
        {
            bytes += serde_json::to_vec(&allocation)?.len();
            part.push(allocation);
        }
        let inventory = Inventory { unlisted: part, has_more: has_more || !unlisted.is_empty() };
        match credential.client.call(Method::POST, &credential.path("/inventory"), &inventory).await {
            Ok(InventoryReply { is_held }) if unlisted.is_empty() || !is_held => return Ok(is_held),
            Ok(_) => {}
            // A server of a release without snapshots.
            Err(error) if error.code() == Some(404) => return Ok(false),
            Err(error) => return Err(error),
        }
    }
}
