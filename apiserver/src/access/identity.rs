//! Who can be behind a request.

use drover_schemas::TokenSpec;
use drover_schemas::rbac::account_user;

use crate::error::ApiError;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Identity {
    /// The controllers in this process. No token has this identity.
    Controllers,
    /// Another server, which passes on a request that it has authorized.
    Peer,
    /// Someone who can read this server's data folder.
    Host,
    /// The bearer of the join token of this name.
    Joiner(String),
    Node(String),
    User(User),
}

/// One whose rights come from roles.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct User {
    pub name: String,
    pub groups: Vec<String>,
    /// The ClusterRole that its token names, and the namespace in which it has it, or an empty one for all.
    pub own_role: Option<(String, String)>,
}

const EVERY_USER: &str = "system:authenticated";
const EVERY_ACCOUNT: &str = "system:serviceaccounts";

impl User {
    pub fn of_token(name: &str, spec: &TokenSpec) -> Self {
        let own_role = spec.role.clone().map(|role| (role, spec.namespace.clone().unwrap_or_default()));
        Self { name: name.into(), groups: vec![EVERY_USER.into()], own_role }
    }

    pub fn of_account(namespace: &str, name: &str) -> Self {
        let groups = vec![EVERY_ACCOUNT.into(), format!("{EVERY_ACCOUNT}:{namespace}"), EVERY_USER.into()];
        Self { name: account_user(namespace, name), groups, own_role: None }
    }
}

impl Identity {
    /// As the audit log and `kubectl auth whoami` give it. No two identities have one name.
    pub fn name(&self) -> String {
        match self {
            Self::Controllers => "system:controllers".into(),
            Self::Peer => "system:server".into(),
            Self::Host => "system:host".into(),
            Self::Joiner(token) => format!("system:join:{token}"),
            Self::Node(name) => format!("system:node:{name}"),
            Self::User(user) => user.name.clone(),
        }
    }

    /// For what no role can give it.
    pub fn refusal(&self) -> ApiError {
        ApiError::forbidden(match self {
            Self::Joiner(_) => "the join token is good for joining and nothing else".into(),
            Self::Node(name) => format!("node {name} may use only its own Node and its own allocations"),
            Self::Host => "the host's credential is good for drover rotate and nothing else".into(),
            Self::Peer => "a server's credential is good for passing on logs and exec, and nothing else".into(),
            Self::User(_) | Self::Controllers => "this route is for agents, or for a server's own host".to_owned(),
        })
    }
}
