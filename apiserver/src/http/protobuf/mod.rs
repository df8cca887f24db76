//! The protobuf bodies that `kubectl create` and `kubectl auth` send, as JSON objects.

mod messages;

use prost::Message;
use serde_json::{Value, json};

use crate::error::ApiError;

pub(super) const MEDIA_TYPE: &str = "application/vnd.kubernetes.protobuf";
const MAGIC: &[u8] = b"k8s\0";
/// An item of two bytes can become a JSON object of nearly a thousand.
const MOST_ITEMS: usize = 20_000;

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

/// `None` for a kind that is not taken in this form.
pub(super) fn object(bytes: &[u8], kind: &str) -> Option<Result<Value, ApiError>> {
    let read = messages::reader(kind)?;
    if count_items(bytes.strip_prefix(MAGIC).unwrap_or_default()) > MOST_ITEMS {
        return Some(Err(ApiError::past_limit(format!("the body has more than {MOST_ITEMS} items; send it as JSON"))));
    }
    let object = || {
        let envelope = Envelope::decode(bytes.strip_prefix(MAGIC).ok_or("it does not begin with k8s\\0")?)
            .map_err(|it| it.to_string())?;
        let mut object = read(&envelope.raw).map_err(|error| error.to_string())?;
        // Go sends a field that is not set as its empty value.
        let nothing = [json!(null), json!(""), json!([])];
        drop_fields(&mut object["spec"], &nothing);
        drop_fields(&mut object["metadata"], &nothing);
        drop_fields(&mut object["metadata"], &[json!({})]);
        object["rules"].as_array_mut().into_iter().flatten().for_each(|rule| drop_fields(rule, &nothing));
        for field in ["data", "binaryData", "stringData"] {
            if object[field] == json!({}) {
                object[field] = Value::Null;
            }
        }
        drop_fields(&mut object, &nothing);
        let TypeMeta { api_version, kind } = envelope.type_meta.unwrap_or_default();
        (object["apiVersion"], object["kind"]) = (api_version.into(), kind.into());
        Ok(object)
    };
    Some(object().map_err(|cause: String| ApiError::bad_request(format!("cannot read the body as protobuf: {cause}"))))
}

/// The entries of lists and maps, without building any. Those are fields of the object or of one of its fields, and an
/// entry of a map has two fields of its own.
fn count_items(envelope: &[u8]) -> usize {
    fields(envelope).flat_map(fields).map(|field| 1 + fields(field).count().saturating_sub(2)).sum()
}

/// The content of each field of a message, as far as that is well formed. A number has none.
fn fields(mut message: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let mut varint = || prost::decode_length_delimiter(&mut message).ok();
        let (length, is_content) = match varint()? & 7 {
            0 => varint().map(|_| (0, false))?,
            1 => (8, false),
            2 => (varint()?, true),
            5 => (4, false),
            _ => (0, false),
        };
        message.split_off(..length).map(|content| if is_content { content } else { &[] })
    })
}

fn drop_fields(object: &mut Value, with: &[Value]) {
    object.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, field| !with.contains(field)));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Fields of the numbers that the kinds use, nested in any way.
    fn message() -> impl Strategy<Value = Vec<u8>> {
        prop::collection::vec(0..128_u8, 0..3).prop_recursive(4, 24, 3, |inner| {
            let field = (1..6_u8, inner).prop_map(|(number, content)| {
                let mut field = vec![(number << 3) | 2];
                prost::encode_length_delimiter(content.len(), &mut field).unwrap();
                [field, content].concat()
            });
            prop::collection::vec(field, 0..3).prop_map(|fields| fields.concat())
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]
        #[test]
        fn any_message_is_an_object_or_a_bad_request(raw in message()) {
            let bytes = [MAGIC, &Envelope { type_meta: None, raw }.encode_to_vec()].concat();
            let kinds = drover_schemas::KINDS.iter().map(|kind| kind.name).chain(["TokenRequest", "SelfSubjectAccessReview"]);
            for outcome in kinds.filter_map(|kind| object(&bytes, kind)) {
                prop_assert!(outcome.map_or_else(|error| error.code == 400, |object| object.is_object()));
            }
        }
    }
}
