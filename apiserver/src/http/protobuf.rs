//! The protobuf bodies that `kubectl create namespace`, `secret` and `configmap` send, as JSON objects.
//!
//! The numbers are those of Kubernetes' `generated.proto`. The fields that only a server sets are left out.

use std::collections::BTreeMap;

use drover_schemas::Kind;
use k8s_openapi::ByteString;
use prost::Message;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

pub(super) const MEDIA_TYPE: &str = "application/vnd.kubernetes.protobuf";
const MAGIC: &[u8] = b"k8s\0";

#[derive(Message)]
struct Envelope {
    #[prost(message, optional, tag = "1")]
    type_meta: Option<TypeMeta>,
    #[prost(bytes = "vec", tag = "2")]
    raw: Vec<u8>,
}

#[derive(Message)]
struct TypeMeta {
    #[prost(string, tag = "1")]
    api_version: String,
    #[prost(string, tag = "2")]
    kind: String,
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
struct Namespace {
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

type Reader = fn(&[u8]) -> Result<Value, prost::DecodeError>;

fn reader(kind: &Kind) -> Option<Reader> {
    match kind.name {
        "Namespace" => Some(|raw| Namespace::decode(raw).map(|it| json!(it))),
        "Secret" => Some(|raw| Secret::decode(raw).map(|it| json!(it))),
        "ConfigMap" => Some(|raw| ConfigMap::decode(raw).map(|it| json!(it))),
        _ => None,
    }
}

/// `None` for a kind that is not taken in this form.
pub(super) fn object(bytes: &[u8], kind: &Kind) -> Option<Result<Value, String>> {
    let read = reader(kind)?;
    let object = || {
        let envelope = Envelope::decode(bytes.strip_prefix(MAGIC).ok_or("it does not begin with k8s\\0")?)
            .map_err(|it| it.to_string())?;
        let mut object = read(&envelope.raw).map_err(|error| error.to_string())?;
        // Go sends a field that is not set as its empty value.
        drop_empty(&mut object["metadata"]);
        drop_empty(&mut object);
        let TypeMeta { api_version, kind } = envelope.type_meta.unwrap_or_default();
        (object["apiVersion"], object["kind"]) = (api_version.into(), kind.into());
        Ok(object)
    };
    Some(object())
}

fn drop_empty(object: &mut Value) {
    let empty = [json!(null), json!(""), json!({}), json!([])];
    object.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, field| !empty.contains(field)));
}
