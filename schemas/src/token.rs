//! Tokens: the credentials of people, of tools, and of agents that have yet to join.

use ring::digest::{SHA256, digest};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resource::{Rules, constructor, is_default, resource};
use crate::{FieldPath, Problem, Time, names};

resource! {
    /// A credential, spelled `NAME.SECRET`. Its bearer is the user `NAME`. Deleting it revokes it.
    Token, "tokens", ClusterResourceScope {
        /// What it is good for, and until when.
        pub spec: TokenSpec,
    }
}
constructor!(Token, TokenSpec);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TokenSpec {
    /// The ClusterRole that its bearer has, besides what bindings give to the user of its name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    /// The namespace in which it has that role. Omitted, it has it in the whole cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// Makes it a join token, which buys a node's credential and nothing else.
    #[serde(default, skip_serializing_if = "is_default")]
    pub join: bool,
    /// When it stops being valid. Omitted, it never does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Time>,
    /// The SHA-256 of its secret, in hexadecimal. The secret itself is never stored.
    pub secret_hash: String,
}

/// What is stored of a secret.
pub fn secret_hash(secret: &str) -> String {
    hex::encode(digest(&SHA256, secret.as_bytes()))
}

impl Rules for Token {
    fn admit(&mut self, _: Option<&Self>, _: Time, problems: &mut Vec<Problem>) {
        let TokenSpec { role, namespace, join, secret_hash, .. } = &self.spec;
        let is_hash = secret_hash.len() == 64 && secret_hash.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f'));
        let require = |holds: bool, cause: &str| if holds { Ok(()) } else { Err(cause.to_owned()) };
        let outcomes = [
            ("role", role.as_deref().map_or(Ok(()), names::role_name)),
            ("role", require(role.is_none() || !join, "a join token has none")),
            ("namespace", namespace.as_deref().map_or(Ok(()), names::short_name)),
            ("namespace", require(namespace.is_none() || role.is_some(), "it limits a role, and there is none")),
            ("secretHash", require(is_hash, "expected 64 lower-case hexadecimal digits")),
        ];
        let path = FieldPath::of("spec");
        problems.extend(outcomes.into_iter().filter_map(|(field, it)| Some(path.field(field).problem(it.err()?))));
    }
}
