//! What makes a cluster itself: one certificate authority and one set of tokens, shared by its servers through the store.

use std::sync::Arc;

use drover_client::{JoinToken, Trust, crypto_provider, random_secret};
use drover_schemas::names::{DEFAULT_NAMESPACE, SYSTEM_NAMESPACE};
use drover_schemas::protocol::SERVER_NAME;
use drover_schemas::{Kind, Namespace};
use http::StatusCode;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::auth::{self, Identity};
use crate::error::ApiError;
use crate::mutation::{Action, Intent};
use crate::storage::Storage;
use crate::writer::{Options, Writer};

const RECORD: &str = "cluster";

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Stored sealed, so that every server that has the cluster key can write the same kubeconfig and join token.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Cluster {
    pub authority_certificate: String,
    authority_key: String,
    pub administrator_token: String,
    join_token: String,
}

impl Cluster {
    /// Loads the cluster, or founds it. Each step is safe to repeat, and to race with other servers.
    pub async fn establish(storage: &Storage, writer: &Writer) -> Result<Self, ApiError> {
        if storage.cache.private(RECORD).is_none() {
            storage.swap_private(RECORD, None, &Self::found().map_err(ApiError::internal)?).await?;
            storage.catch_up().await?;
        }
        let unreadable = || ApiError::internal("the cluster's record in the store cannot be read");
        let (_, cluster): (_, Self) = storage.private(RECORD).ok_or_else(unreadable)?;
        futures::try_join!(
            auth::issue(storage, &cluster.administrator_token, Identity::Administrator),
            auth::issue(storage, &cluster.join_token, Identity::Joiner),
            ensure_namespace(writer, DEFAULT_NAMESPACE),
            ensure_namespace(writer, SYSTEM_NAMESPACE),
        )?;
        Ok(cluster)
    }

    fn found() -> Result<Self, Failure> {
        let key = KeyPair::generate()?;
        Ok(Self {
            authority_certificate: authority().self_signed(&key)?.pem(),
            authority_key: key.serialize_pem(),
            administrator_token: format!("admin.{}", random_secret()?),
            join_token: format!("join.{}", random_secret()?),
        })
    }

    pub fn join_token(&self) -> Result<JoinToken, Failure> {
        Ok(JoinToken { authority_hash: Trust::hash_of(&self.authority_der()?), token: self.join_token.clone() })
    }

    /// Issues this server's certificate, for loopback and `hosts`. Its key exists only in memory.
    pub fn tls(&self, hosts: impl IntoIterator<Item = String>) -> Result<Arc<ServerConfig>, Failure> {
        let always = [SERVER_NAME, "localhost", "127.0.0.1", "::1"].map(String::from);
        let mut params = CertificateParams::new(always.into_iter().chain(hosts).collect::<Vec<_>>())?;
        params.distinguished_name = named("Drover server");
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let issuer = Issuer::new(authority(), KeyPair::from_pem(&self.authority_key)?);
        // The authority is sent too, since a new agent knows only its hash.
        let chain = vec![params.signed_by(&key, &issuer)?.der().clone(), self.authority_der()?];
        let mut config = ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Arc::new(config))
    }

    fn authority_der(&self) -> Result<CertificateDer<'static>, Failure> {
        Ok(CertificateDer::from_pem_slice(self.authority_certificate.as_bytes())?)
    }
}

/// Certificates name their issuer as this does, so for an existing cluster it must never change.
fn authority() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = named("Drover cluster authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn named(common_name: &str) -> DistinguishedName {
    let mut name = DistinguishedName::new();
    name.push(DnType::CommonName, common_name);
    name
}

async fn ensure_namespace(writer: &Writer, name: &str) -> Result<(), ApiError> {
    let create = Action::Create(json!({"apiVersion": "v1", "kind": "Namespace"}));
    match writer.write(&Intent::new(Kind::of::<Namespace>(), "", name, create), Options::default()).await {
        Err(error) if error.code != StatusCode::CONFLICT => Err(error),
        _ => Ok(()),
    }
}
