//! Where a cluster is and how to get in: kubeconfigs for people, and join tokens for agents.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use drover_schemas::names::DEFAULT_NAMESPACE;
use drover_schemas::protocol::SERVER_NAME;
use kube::config::Kubeconfig;
use ring::rand::{SecureRandom, SystemRandom};
use serde_json::{Value, json};

use crate::{Error, ServerUrl, Trust, chain};

#[derive(Clone)]
pub struct Access {
    pub servers: Vec<ServerUrl>,
    pub trust: Trust,
    pub token: String,
    pub namespace: String,
}

impl Access {
    /// Reads the current context of a kubeconfig.
    pub fn from_kubeconfig(path: &Path) -> Result<Self, Error> {
        Self::read(path).map_err(|cause| Error::Malformed(format!("kubeconfig {}: {cause}", path.display())))
    }

    fn read(path: &Path) -> Result<Self, String> {
        use secrecy::ExposeSecret;
        let file = std::fs::read(path).map_err(|error| error.to_string())?;
        let text = drover_schemas::yaml::decode_text(&file)?;
        // The parser's own message quotes the file, and with it the token.
        let config = Kubeconfig::from_yaml(&text).map_err(|_| "it is not YAML in the shape of a kubeconfig")?;
        let current = config.current_context.ok_or("current-context is missing")?;
        let context = config.contexts.into_iter().find(|entry| entry.name == current).and_then(|entry| entry.context);
        let context = context.ok_or_else(|| format!("contexts has no entry {current:?}"))?;
        let cluster = config.clusters.into_iter().find(|entry| entry.name == context.cluster);
        let cluster = cluster.and_then(|entry| entry.cluster);
        let cluster = cluster.ok_or_else(|| format!("clusters has no entry {:?}", context.cluster))?;
        let user = config.auth_infos.into_iter().find(|entry| Some(&entry.name) == context.user.as_ref());
        let user = user.and_then(|entry| entry.auth_info).ok_or("users has no entry for the current context")?;

        let beside = |file: String| {
            let file = path.parent().unwrap_or(path).join(file);
            std::fs::read(&file).map_err(|error| chain(&crate::files::failed("read", &file)(error)))
        };
        let authority = match (cluster.certificate_authority_data, cluster.certificate_authority) {
            (Some(data), _) => BASE64_STANDARD.decode(data).map_err(|_| "certificate-authority-data is not base64")?,
            (None, Some(file)) => beside(file)?,
            (None, None) => return Err("the cluster has no certificate-authority-data".into()),
        };
        let token = match (user.token, user.token_file) {
            (Some(token), _) => token.expose_secret().to_owned(),
            (None, Some(file)) => String::from_utf8_lossy(&beside(file)?).trim().to_owned(),
            (None, None) => return Err("the user has no token".into()),
        };
        Ok(Self {
            servers: vec![cluster.server.ok_or("the cluster has no server")?.parse()?],
            trust: Trust::authority(&authority, cluster.tls_server_name)?,
            token,
            namespace: context.namespace.unwrap_or_else(|| DEFAULT_NAMESPACE.into()),
        })
    }

    /// A kubeconfig that needs no other file.
    pub fn kubeconfig(server: &ServerUrl, authority_pem: &str, user: &str, token: &str) -> Value {
        let cluster =
            json!({"server": server.to_string(), "certificate-authority-data": BASE64_STANDARD.encode(authority_pem)});
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "drover",
            "contexts": [{"name": "drover", "context": {"cluster": "drover", "user": user}}],
            "clusters": [{"name": "drover", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
        })
    }

    /// One that expects the name that every server's certificate has, and so works with any of their addresses.
    pub fn portable_kubeconfig(server: &ServerUrl, authority_pem: &str, user: &str, token: &str) -> Value {
        let mut config = Self::kubeconfig(server, authority_pem, user, token);
        config["clusters"][0]["cluster"]["tls-server-name"] = SERVER_NAME.into();
        config
    }
}

/// All that a new agent needs: whom to trust, and the secret that lets it join. Spelled `drover1:HASH:TOKEN`.
#[derive(Clone)]
pub struct JoinToken {
    /// The SHA-256 of the certificate of the cluster's authority.
    pub authority_hash: [u8; 32],
    pub token: String,
}

impl fmt::Display for JoinToken {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "drover1:{}:{}", hex::encode(self.authority_hash), self.token)
    }
}

impl FromStr for JoinToken {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text.trim().strip_prefix("drover1:").and_then(|rest| rest.split_once(':'));
        let token = parts.and_then(|(hash, token)| {
            let authority_hash = hex::decode(hash).ok()?.try_into().ok()?;
            let plain = !token.is_empty() && token.chars().all(|c| c.is_ascii_graphic());
            plain.then(|| Self { authority_hash, token: token.to_owned() })
        });
        token.ok_or_else(|| "it is not a join token; copy the file join-token from a server's data folder".into())
    }
}

/// 256 random bits, in hexadecimal.
pub fn random_secret() -> std::io::Result<String> {
    let mut bytes = [0; 32];
    SystemRandom::new().fill(&mut bytes).map_err(|_| std::io::Error::other("the system gives no random numbers"))?;
    Ok(hex::encode(bytes))
}
