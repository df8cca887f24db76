//! Who is asking, and what they may do. Everything here is answered from the cache.

mod identity;
mod join;
mod node;
mod policy;
mod removal;
mod signed;
mod vet;

use std::sync::Arc;

use drover_schemas::protocol::Session;
use drover_schemas::rbac::ServiceAccount;
use drover_schemas::{Allocation, Kind, Time, Token, secret_hash};
use parking_lot::Mutex;

pub(crate) use self::identity::{Identity, User};
pub(crate) use self::join::{join, reset};
pub(crate) use self::node::{check_write as check_node_write, is_on_node, reads as node_reads};
pub(crate) use self::policy::{Ask, Policy};
pub(crate) use self::removal::{collect_credentials, note_deletion};
use self::signed::SessionClaims;
pub(crate) use self::signed::{Claims, Signer};
pub(crate) use self::vet::{Vetting, check_levels};
use crate::cache::Filter;
use crate::cluster::{Known, RECORD};
use crate::error::ApiError;
use crate::storage::Storage;

/// No Token's name starts with an underscore.
const HOST_ID: &str = "_host";

pub(crate) struct Gate {
    storage: Arc<Storage>,
    /// Valid on this server alone, until it stops. Whoever can read its data folder has it.
    pub host_token: String,
    policy: Mutex<Option<(u64, Arc<Policy>)>>,
    cluster: Mutex<Option<Arc<Known>>>,
}

impl Gate {
    pub fn new(storage: Arc<Storage>, host_secret: &str) -> Self {
        Self {
            storage,
            host_token: format!("{HOST_ID}.{host_secret}"),
            policy: Mutex::default(),
            cluster: Mutex::default(),
        }
    }

    pub fn cluster(&self) -> Result<Arc<Known>, ApiError> {
        let version = self.storage.cache.private(RECORD).map(|(version, _)| version);
        let mut known = self.cluster.lock();
        match known.as_ref().filter(|known| Some(known.version) == version) {
            Some(known) => Ok(known.clone()),
            None => Ok(known.insert(Known::load(&self.storage)?.into()).clone()),
        }
    }

    pub fn policy(&self) -> Arc<Policy> {
        let (cache, mut compiled) = (&self.storage.cache, self.policy.lock());
        let epoch = cache.access_epoch();
        if let Some((_, policy)) = compiled.as_ref().filter(|(at, _)| *at == epoch) {
            return policy.clone();
        }
        let kinds = Policy::KINDS.into_iter().filter_map(Kind::named);
        let objects = kinds.flat_map(|kind| cache.list(&Filter::of_kind(kind)).0);
        let policy = Policy::of(objects.filter_map(|object| object.parse().ok()));
        compiled.insert((epoch, policy.into())).1.clone()
    }

    pub async fn authenticate(&self, authorization: Option<&str>) -> Result<Identity, ApiError> {
        let token = bearer(authorization)?;
        if let Ok(identity) = self.identify(token) {
            return Ok(identity);
        }
        // Another server may have issued it a moment ago. The cause of a failure would name the store to a stranger.
        self.storage
            .catch_up()
            .await
            .map_err(|_| ApiError::unavailable("this server is out of touch with its store"))?;
        self.identify(token)
    }

    /// Without waiting for the store.
    pub fn authenticate_again(&self, authorization: Option<&str>) -> Result<Identity, ApiError> {
        self.identify(bearer(authorization)?)
    }

    fn identify(&self, token: &str) -> Result<Identity, ApiError> {
        let invalid = || ApiError::unauthorized("the token is not valid in this cluster");
        // Hashes are compared, so the time that it takes tells nothing of a secret.
        let is = |known: &str| secret_hash(known) == secret_hash(token);
        let (id, secret) = token.rsplit_once('.').ok_or_else(invalid)?;
        match id.split_once('.').unwrap_or((id, "")) {
            (HOST_ID, _) => is(&self.host_token).then_some(Identity::Host).ok_or_else(invalid),
            (signed::PEER_ID, _) => {
                is(&self.cluster()?.signer.peer_token()).then_some(Identity::Peer).ok_or_else(invalid)
            }
            (signed::ACCOUNT_ID, _) => self.account(self.cluster()?.signer.verify(token).ok_or_else(invalid)?),
            (signed::SESSION_ID, _) => {
                let claims: SessionClaims =
                    self.cluster()?.signer.claims(signed::SESSION_ID, token).ok_or_else(invalid)?;
                check_expiry(claims.expires_at)?;
                self.bearer_of(&claims.token, |hash| secret_hash(hash) == claims.secret)
                    .unwrap_or_else(|| Err(invalid()))
            }
            (name, "") => self.bearer_of(name, |hash| hash == secret_hash(secret)).unwrap_or_else(|| Err(invalid())),
            (join::NODE_ID, node) => {
                join::is_secret_of(&self.storage, node, secret).then(|| Identity::Node(node.into())).ok_or_else(invalid)
            }
            _ => Err(invalid()),
        }
    }

    fn bearer_of(&self, name: &str, is_right: impl Fn(&str) -> bool) -> Option<Result<Identity, ApiError>> {
        let is_valid = |it: &Token| is_right(&it.spec.secret_hash) && it.metadata.deletion_timestamp.is_none();
        let Token { spec, .. } = self.storage.cache.typed("", name).filter(is_valid)?;
        let identity =
            if spec.join { Identity::Joiner(name.into()) } else { Identity::User(User::of_token(name, &spec)) };
        Some(spec.expires_at.map_or(Ok(()), check_expiry).map(|()| identity))
    }

    /// For a user's token that is known to be valid.
    pub fn session(&self, authorization: Option<&str>, until: Time) -> Result<Session, ApiError> {
        let (token, signer) = (bearer(authorization)?, &self.cluster()?.signer);
        // It is signed and ends by itself.
        if let Some(Claims { expires_at, .. }) = signer.verify(token) {
            return Ok(Session { token: token.into(), expires_at });
        }
        let name = token.split('.').next().unwrap_or_default();
        let stored = self.storage.cache.typed::<Token>("", name);
        let Token { spec, .. } = stored.ok_or_else(|| ApiError::forbidden("a session cannot make another"))?;
        let expires_at = spec.expires_at.map_or(until, |end| end.min(until));
        let claims = SessionClaims { token: name.into(), secret: secret_hash(&spec.secret_hash), expires_at };
        Ok(Session { token: signer.token(signed::SESSION_ID, &claims), expires_at })
    }

    fn account(&self, claims: Claims) -> Result<Identity, ApiError> {
        let (cache, Claims { namespace, account, expires_at, .. }) = (&self.storage.cache, &claims);
        check_expiry(*expires_at)?;
        let metadata = cache.typed::<ServiceAccount>(namespace, account).map(|account| account.metadata);
        if !metadata.is_some_and(|it| it.uid.as_ref() == Some(&claims.account_uid) && it.deletion_timestamp.is_none()) {
            return Err(ApiError::unauthorized("the token's service account has been deleted"));
        }
        let is_live = |(name, uid): &(String, String)| {
            let allocation = cache.typed::<Allocation>(namespace, name);
            allocation.is_some_and(|it| it.metadata.uid.as_ref() == Some(uid) && !it.status.phase.is_final())
        };
        if !claims.allocation.as_ref().is_none_or(is_live) {
            return Err(ApiError::unauthorized("the token's allocation has ended"));
        }
        Ok(Identity::User(User::of_account(namespace, account)))
    }
}

fn bearer(authorization: Option<&str>) -> Result<&str, ApiError> {
    let parts = authorization.and_then(|header| header.split_once(' '));
    let token = parts.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
    token.ok_or_else(|| ApiError::unauthorized("send a token in the header Authorization: Bearer TOKEN"))
}

fn check_expiry(end: Time) -> Result<(), ApiError> {
    if Time::now() < end { Ok(()) } else { Err(ApiError::unauthorized(format!("the token expired at {end}"))) }
}
