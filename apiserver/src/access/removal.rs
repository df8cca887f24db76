//! Collects the credentials of nodes that have been removed. Without one, only a join token gets an agent in.

use std::time::Duration;

use drover_schemas::{Kind, Node, Time};
use serde::{Deserialize, Serialize};

use super::join::{Credential, record, update};
use crate::error::ApiError;
use crate::storage::Storage;

/// The controllers remove the Node of a machine that is only down, and its join token may expire before it returns.
const RETURN_WITHIN: drover_schemas::Duration = drover_schemas::Duration::minutes(30 * 24 * 60);
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Kept with a credential while its Node does not exist.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Removal {
    at: Time,
    by_operator: bool,
}

#[derive(Debug, PartialEq)]
enum Step {
    Keep,
    Mark(Option<Removal>),
    /// What a reset has revoked stays on record, so that the leaked secret can never join again.
    Disable,
    Delete,
}

fn next_step(credential: &Credential, has_node: bool, gc_after: drover_schemas::Duration, now: Time) -> Step {
    let kept_for = |removal: Removal| if removal.by_operator { gc_after } else { gc_after.max(RETURN_WITHIN) };
    match credential.removal {
        _ if credential.hash.is_empty() => Step::Keep,
        None if has_node => Step::Keep,
        Some(_) if has_node => Step::Mark(None),
        None => Step::Mark(Some(Removal { at: now, by_operator: false })),
        Some(removal) if now < removal.at + kept_for(removal) => Step::Keep,
        Some(_) if credential.revoked.is_empty() => Step::Delete,
        Some(_) => Step::Disable,
    }
}

/// For a Node that an operator has deleted. If this fails, its credential is kept as long as that of any other.
pub(crate) async fn note_deletion(storage: &Storage, node: &str) {
    let removal = Some(Removal { at: Time::now(), by_operator: true });
    let mark = |known: Credential| Ok((!known.hash.is_empty()).then_some(Credential { removal, ..known }));
    if let Err(error) = update(storage, node, mark).await {
        tracing::warn!("cannot note that node {node} was deleted: {error}");
    }
}

/// Every server does this. Each write is a compare-and-swap, so they do not get in each other's way.
pub(crate) async fn collect_credentials(storage: &Storage, gc_after: drover_schemas::Duration) -> ! {
    loop {
        tokio::time::sleep((Duration::from(gc_after) / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
        if let Err(error) = sweep(storage, gc_after).await {
            tracing::debug!("cannot collect the credentials of removed nodes: {error}");
        }
    }
}

async fn sweep(storage: &Storage, gc_after: drover_schemas::Duration) -> Result<(), ApiError> {
    storage.catch_up().await?;
    for node in storage.cache.private_names(&record("")) {
        let name = record(&node);
        // It is read before the Node, so that a mark is never judged by an older view of that.
        let Some((version, known)) = storage.private::<Credential>(&name) else { continue };
        let has_node = storage.cache.get(Kind::of::<Node>(), "", &node).is_some();
        let changed = match next_step(&known, has_node, gc_after, Time::now()) {
            Step::Keep => continue,
            Step::Mark(removal) => Credential { removal, ..known },
            Step::Disable => Credential { hash: String::new(), removal: None, ..known },
            Step::Delete => {
                storage.remove_private(&name, version).await?;
                continue;
            }
        };
        storage.swap_private(&name, Some(version), &changed).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_credential_outlasts_its_node_by_a_month_unless_an_operator_deleted_that() {
        let after = |span: &str, by_operator: bool, has_node: bool, revoked: &str| {
            let removal = Removal { at: Time::default(), by_operator };
            let credential = json!({"identity": {}, "hash": "h", "revoked": revoked, "removal": removal});
            let now = removal.at + span.parse().unwrap();
            next_step(&serde_json::from_value(credential).unwrap(), has_node, "1h".parse().unwrap(), now)
        };
        assert_eq!(["59m", "1h"].map(|span| after(span, true, false, "")), [Step::Keep, Step::Delete]);
        assert_eq!(["29d", "30d"].map(|span| after(span, false, false, "")), [Step::Keep, Step::Delete]);
        assert_eq!(after("30d", true, true, ""), Step::Mark(None));
        assert_eq!(after("30d", true, false, "leaked"), Step::Disable);
    }
}
