//! The messages, with the numbers of Kubernetes' `generated.proto`. The fields that only a server sets are left out.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use prost::{DecodeError, Message};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

type Reader = fn(&[u8]) -> Result<Value, DecodeError>;

pub(super) fn reader(kind: &str) -> Option<Reader> {
    fn read<M: Message + Default + Serialize>(raw: &[u8]) -> Result<Value, DecodeError> {
        M::decode(raw).map(|message| json!(message))
    }
    Some(match kind {
        "Namespace" | "SelfSubjectReview" => read::<Bare>,
        "Secret" => read::<Secret>,
        "ConfigMap" => read::<ConfigMap>,
        "ServiceAccount" => read::<ServiceAccount>,
        "Role" | "ClusterRole" => read::<Role>,
        "RoleBinding" | "ClusterRoleBinding" => read::<Binding>,
        "ResourceQuota" => read::<Quota>,
        "TokenRequest" => read::<TokenRequest>,
        "SelfSubjectAccessReview" => read::<AccessReview>,
        "SelfSubjectRulesReview" => read::<RulesReview>,
        _ => return None,
    })
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    #[prost(string, optional, tag = "1")]
    name: Option<String>,
    #[prost(string, optional, tag = "2")]
    generate_name: Option<String>,
    #[prost(string, optional, tag = "3")]
    namespace: Option<String>,
    #[prost(string, optional, tag = "5")]
    uid: Option<String>,
    #[prost(string, optional, tag = "6")]
    resource_version: Option<String>,
    #[prost(btree_map = "string, string", tag = "11")]
    labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "12")]
    annotations: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "13")]
    owner_references: Vec<Owner>,
    #[prost(string, repeated, tag = "14")]
    finalizers: Vec<String>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct Owner {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(string, tag = "3")]
    name: String,
    #[prost(string, tag = "4")]
    uid: String,
    #[prost(string, tag = "5")]
    api_version: String,
    #[prost(bool, optional, tag = "6")]
    controller: Option<bool>,
    #[prost(bool, optional, tag = "7")]
    block_owner_deletion: Option<bool>,
}

#[derive(Message, Serialize)]
struct Bare {
    #[prost(message, optional, tag = "1")]
    metadata: Option<Metadata>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct Secret {
    #[prost(message, optional, tag = "1")]
    metadata: Option<Metadata>,
    #[prost(btree_map = "string, bytes", tag = "2")]
    #[serde(serialize_with = "in_base64")]
    data: BTreeMap<String, Vec<u8>>,
    #[prost(string, optional, tag = "3")]
    r#type: Option<String>,
    #[prost(btree_map = "string, string", tag = "4")]
    string_data: BTreeMap<String, String>,
    #[prost(bool, optional, tag = "5")]
    immutable: Option<bool>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct ConfigMap {
    #[prost(message, optional, tag = "1")]
    metadata: Option<Metadata>,
    #[prost(btree_map = "string, string", tag = "2")]
    data: BTreeMap<String, String>,
    #[prost(btree_map = "string, bytes", tag = "3")]
    #[serde(serialize_with = "in_base64")]
    binary_data: BTreeMap<String, Vec<u8>>,
    #[prost(bool, optional, tag = "4")]
    immutable: Option<bool>,
}

fn in_base64<S: Serializer>(entries: &BTreeMap<String, Vec<u8>>, out: S) -> Result<S::Ok, S::Error> {
    out.collect_map(entries.iter().map(|(key, bytes)| (key, ByteString(bytes.clone()))))
}

/// A field that is not built. It is kept as an empty object, so that it is refused and not lost.
#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct Refused {}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct ServiceAccount {
    #[prost(message, optional, tag = "1")]
    metadata: Option<Metadata>,
    #[prost(message, repeated, tag = "2")]
    secrets: Vec<Refused>,
    #[prost(message, repeated, tag = "3")]
    image_pull_secrets: Vec<Refused>,
    #[prost(bool, optional, tag = "4")]
    automount_service_account_token: Option<bool>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct Role {
    #[prost(message, optional, tag = "1")]
    metadata: Option<Metadata>,
    #[prost(message, repeated, tag = "2")]
    rules: Vec<Rule>,
    #[prost(message, optional, tag = "3")]
    aggregation_rule: Option<Refused>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct Rule {
    #[prost(string, repeated, tag = "1")]
    verbs: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    api_groups: Vec<String>,
    #[prost(string, repeated, tag = "3")]
    resources: Vec<String>,
    #[prost(string, repeated, tag = "4")]
    resource_names: Vec<String>,
    #[prost(string, repeated, tag = "5")]
    #[serde(rename = "nonResourceURLs")]
    non_resource_urls: Vec<String>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct Binding {
    #[prost(message, optional, tag = "1")]
    metadata: Option<Metadata>,
    #[prost(message, repeated, tag = "2")]
    subjects: Vec<Subject>,
    #[prost(message, optional, tag = "3")]
    role_ref: Option<RoleRef>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct Subject {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(string, optional, tag = "2")]
    api_group: Option<String>,
    #[prost(string, tag = "3")]
    name: String,
    #[prost(string, optional, tag = "4")]
    namespace: Option<String>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct RoleRef {
    #[prost(string, tag = "1")]
    api_group: String,
    #[prost(string, tag = "2")]
    kind: String,
    #[prost(string, tag = "3")]
    name: String,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct Quota {
    #[prost(message, optional, tag = "1")]
    metadata: Option<Metadata>,
    #[prost(message, optional, tag = "2")]
    spec: Option<QuotaSpec>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct QuotaSpec {
    #[prost(btree_map = "string, message", tag = "1")]
    hard: BTreeMap<String, Quantity>,
    #[prost(string, repeated, tag = "2")]
    scopes: Vec<String>,
    #[prost(message, optional, tag = "3")]
    scope_selector: Option<Refused>,
}

#[derive(PartialEq, Message, Serialize)]
#[serde(transparent)]
struct Quantity {
    #[prost(string, tag = "1")]
    text: String,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct TokenRequest {
    #[prost(message, optional, tag = "2")]
    spec: Option<TokenRequestSpec>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct TokenRequestSpec {
    #[prost(string, repeated, tag = "1")]
    audiences: Vec<String>,
    #[prost(message, optional, tag = "3")]
    bound_object_ref: Option<Refused>,
    #[prost(int64, optional, tag = "4")]
    expiration_seconds: Option<i64>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct AccessReview {
    #[prost(message, optional, tag = "2")]
    spec: Option<AccessReviewSpec>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct AccessReviewSpec {
    #[prost(message, optional, tag = "1")]
    resource_attributes: Option<ResourceAttributes>,
    #[prost(message, optional, tag = "2")]
    non_resource_attributes: Option<PathAttributes>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct ResourceAttributes {
    #[prost(string, optional, tag = "1")]
    namespace: Option<String>,
    #[prost(string, optional, tag = "2")]
    verb: Option<String>,
    #[prost(string, optional, tag = "3")]
    group: Option<String>,
    #[prost(string, optional, tag = "5")]
    resource: Option<String>,
    #[prost(string, optional, tag = "6")]
    subresource: Option<String>,
    #[prost(string, optional, tag = "7")]
    name: Option<String>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct PathAttributes {
    #[prost(string, optional, tag = "1")]
    path: Option<String>,
    #[prost(string, optional, tag = "2")]
    verb: Option<String>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct RulesReview {
    #[prost(message, optional, tag = "2")]
    spec: Option<RulesReviewSpec>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct RulesReviewSpec {
    #[prost(string, optional, tag = "1")]
    namespace: Option<String>,
}
