//! What makes a cluster itself: one certificate authority and its first tokens, shared by its servers through the store.

use drover_client::{JoinToken, random_secret};
use drover_schemas::names::{DEFAULT_NAMESPACE, SYSTEM_NAMESPACE};
use drover_schemas::rbac::{ADMINISTRATOR, ClusterRole, built_in_roles};
use drover_schemas::{Kind, Namespace, Token, TokenSpec, secret_hash};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::access::Signer;
use crate::authority::{Authority, Failure};
use crate::error::ApiError;
use crate::mutation::{Action, Intent, Part};
use crate::storage::Storage;
use crate::store::Version;
use crate::writer::Writer;

pub(crate) const RECORD: &str = "cluster";
const ADMIN: &str = "admin";
const JOIN: &str = "join";

/// Stored sealed, so that every server that has the cluster key can write the same kubeconfig and join token.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Cluster {
    #[serde(flatten)]
    pub authority: Authority,
    pub administrator_token: String,
    join_token: String,
    /// The two Tokens are made only once, so that one that is revoked stays so.
    #[serde(default)]
    has_tokens: bool,
    /// What a newer release keeps here.
    #[serde(flatten)]
    rest: serde_json::Map<String, Value>,
}

/// One version of the record, and what follows from it.
pub(crate) struct Known {
    pub version: Version,
    pub record: Cluster,
    pub authority_hash: [u8; 32],
    pub earlier_hashes: Vec<[u8; 32]>,
    pub signer: Signer,
}

impl Known {
    pub fn load(storage: &Storage) -> Result<Self, ApiError> {
        let unreadable = || ApiError::internal("the cluster's record in the store cannot be read");
        let (version, record): (_, Cluster) = storage.private(RECORD).ok_or_else(unreadable)?;
        Ok(Self {
            version,
            authority_hash: record.authority.hash().map_err(ApiError::internal)?,
            earlier_hashes: record.authority.earlier_hashes().map_err(ApiError::internal)?,
            signer: Signer::derived_from(&record.authority.key),
            record,
        })
    }

    pub fn join_token(&self) -> JoinToken {
        JoinToken { authority_hash: self.authority_hash, token: self.record.join_token.clone() }
    }
}

impl Cluster {
    /// Founds the cluster, or finds it. Each step is safe to repeat, and to race with other servers.
    pub async fn establish(writer: &Writer) -> Result<(), ApiError> {
        let storage = &writer.storage;
        if storage.cache.private(RECORD).is_none() {
            storage.swap_private(RECORD, None, &Self::found().map_err(ApiError::internal)?).await?;
            storage.catch_up().await?;
        }
        let cluster = Known::load(storage)?.record;
        let namespace = |name| (Kind::of::<Namespace>(), name, json!({"apiVersion": "v1", "kind": "Namespace"}));
        let mut wanted = vec![namespace(DEFAULT_NAMESPACE), namespace(SYSTEM_NAMESPACE)];
        if !cluster.has_tokens {
            let tokens = [(ADMIN, &cluster.administrator_token), (JOIN, &cluster.join_token)];
            wanted.extend(tokens.map(|(name, token)| (Kind::of::<Token>(), name, first_token(token))));
        }
        let create =
            async |(kind, name, object)| writer.ensure(&Intent::new(kind, "", name, Action::Create(object))).await;
        let define = async |role: ClusterRole| {
            writer
                .put(Kind::of::<ClusterRole>(), "", role.metadata.name.as_deref().unwrap_or_default(), json!(role))
                .await
        };
        futures::try_join!(
            futures::future::try_join_all(wanted.into_iter().map(create)),
            futures::future::try_join_all(built_in_roles().map(define)),
        )?;
        if !cluster.has_tokens {
            Self::update(storage, |cluster| Ok(Self { has_tokens: true, ..cluster })).await?;
        }
        Ok(())
    }

    fn found() -> Result<Self, Failure> {
        Ok(Self {
            authority: Authority::first()?,
            administrator_token: format!("{ADMIN}.{}", random_secret()?),
            join_token: format!("{JOIN}.{}", random_secret()?),
            has_tokens: false,
            rest: serde_json::Map::new(),
        })
    }

    pub async fn rotate_authority(storage: &Storage) -> Result<(), ApiError> {
        Self::update(storage, |cluster| Ok(Self { authority: cluster.authority.successor()?, ..cluster })).await
    }

    /// Works whatever has become of the Token `admin`.
    pub async fn replace_administrator_token(writer: &Writer) -> Result<(), ApiError> {
        let (tokens, token) =
            (Kind::of::<Token>(), format!("{ADMIN}.{}", random_secret().map_err(ApiError::internal)?));
        // A finalizer could keep it revoked for good.
        let release = Action::Patch(Part::Main, json!({"metadata": {"finalizers": null}}));
        let _ = writer.write(&Intent::new(tokens, "", ADMIN, release)).await;
        writer.put(tokens, "", ADMIN, first_token(&token)).await?;
        Self::update(&writer.storage, |cluster| Ok(Self { administrator_token: token.clone(), ..cluster })).await
    }

    async fn update(storage: &Storage, change: impl Fn(Self) -> Result<Self, Failure>) -> Result<(), ApiError> {
        loop {
            storage.catch_up().await?;
            let Known { version, record, .. } = Known::load(storage)?;
            if storage.swap_private(RECORD, Some(version), &change(record).map_err(ApiError::internal)?).await? {
                return Ok(());
            }
        }
    }
}

fn first_token(token: &str) -> Value {
    let (name, secret) = token.split_once('.').unwrap_or_default();
    let (join, secret_hash) = (name == JOIN, secret_hash(secret));
    let spec = TokenSpec { role: (!join).then(|| ADMINISTRATOR.into()), join, secret_hash, ..TokenSpec::default() };
    json!({"apiVersion": Kind::of::<Token>().api_version, "kind": "Token", "spec": spec})
}
