//! What all resource types have in common.

use std::marker::PhantomData;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Serialize, Serializer};

use crate::{ObjectMeta, Problem, Time};

/// The rules of a kind that a schema cannot state.
pub(crate) trait Rules:
    k8s_openapi::Metadata<Ty = ObjectMeta> + Serialize + DeserializeOwned + JsonSchema
{
    /// Fills in what follows from the stored object, if there is one, and reports what is inconsistent.
    fn admit(&mut self, _stored: Option<&Self>, _now: Time, _problems: &mut Vec<Problem>) {}
}

/// Serializes as the `apiVersion` of `R`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ApiVersion<R>(PhantomData<R>);

impl<R: k8s_openapi::Resource> Serialize for ApiVersion<R> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(R::API_VERSION)
    }
}

/// Serializes as the `kind` of `R`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct KindName<R>(PhantomData<R>);

impl<R: k8s_openapi::Resource> Serialize for KindName<R> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(R::KIND)
    }
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Declares a kind, of `drover.dev/v1` unless another group is given.
macro_rules! resource {
    ($(#[$doc:meta])* $name:ident, $plural:literal, $scope:ident { $($fields:tt)* }) => {
        resource! { $(#[$doc])* $name, "drover.dev", "drover.dev/v1", $plural, $scope { $($fields)* } }
    };
    ($(#[$doc:meta])* $name:ident, $group:literal, $version:literal, $plural:literal, $scope:ident { $($fields:tt)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(rename_all = "camelCase")]
        pub struct $name {
            #[serde(skip_deserializing)]
            #[schemars(skip)]
            api_version: crate::resource::ApiVersion<$name>,
            #[serde(skip_deserializing)]
            #[schemars(skip)]
            kind: crate::resource::KindName<$name>,
            /// The object's name, labels and other standard metadata.
            pub metadata: crate::ObjectMeta,
            $($fields)*
        }

        impl k8s_openapi::Resource for $name {
            const API_VERSION: &'static str = $version;
            const GROUP: &'static str = $group;
            const KIND: &'static str = stringify!($name);
            const VERSION: &'static str = "v1";
            const URL_PATH_SEGMENT: &'static str = $plural;
            type Scope = k8s_openapi::$scope;
        }

        impl k8s_openapi::Metadata for $name {
            type Ty = crate::ObjectMeta;

            fn metadata(&self) -> &crate::ObjectMeta {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut crate::ObjectMeta {
                &mut self.metadata
            }
        }
    };
}
pub(crate) use resource;

/// Gives a kind its constructor, since its type fields are private.
macro_rules! constructor {
    ($name:ident, $spec:ty) => {
        impl $name {
            pub fn new(metadata: crate::ObjectMeta, spec: $spec) -> Self {
                Self { metadata, spec, ..Self::default() }
            }
        }
    };
}
pub(crate) use constructor;
