//! A user's questions about themselves: `kubectl auth can-i` and `whoami`.

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use k8s_openapi::api::authorization::v1::{SelfSubjectAccessReviewSpec, SelfSubjectRulesReviewSpec};
use serde_json::{Value, json};

use super::body;
use super::request::Request;
use super::route::Route;
use crate::access::{Ask, Identity, Policy, User};
use crate::error::ApiError;

#[derive(Clone, Copy, Debug)]
pub(super) enum Review {
    Subject,
    Access,
    Rules,
}

impl Review {
    pub const ALL: [Self; 3] = [Self::Subject, Self::Access, Self::Rules];

    pub fn api_version(self) -> &'static str {
        if matches!(self, Self::Subject) { "authentication.k8s.io/v1" } else { "authorization.k8s.io/v1" }
    }

    pub fn kind(self) -> &'static str {
        match self {
            Self::Subject => "SelfSubjectReview",
            Self::Access => "SelfSubjectAccessReview",
            Self::Rules => "SelfSubjectRulesReview",
        }
    }

    pub fn plural(self) -> String {
        self.kind().to_lowercase() + "s"
    }
}

pub(super) async fn serve(request: &Request, review: Review, body: Body) -> Result<Response, ApiError> {
    let Request { api, identity, head, .. } = request;
    let Identity::User(user) = identity else { return Err(identity.refusal()) };
    let spec: Value = body::spec(&head.headers, body, review.kind()).await?;
    let unreadable = |error| ApiError::bad_request(format!("cannot read the spec of the {}: {error}", review.kind()));
    api.storage.catch_up().await?;
    let policy = api.gate.policy();
    let status = match review {
        Review::Subject => json!({"userInfo": {"username": user.name, "groups": user.groups}}),
        Review::Access => access(&policy, user, serde_json::from_value(spec.clone()).map_err(unreadable)?)?,
        Review::Rules => {
            let asked: SelfSubjectRulesReviewSpec = serde_json::from_value(spec.clone()).map_err(unreadable)?;
            let rules = json!(policy.rights(user).rules_in(&asked.namespace.unwrap_or_default()).collect::<Vec<_>>());
            json!({"resourceRules": rules, "nonResourceRules": [], "incomplete": false})
        }
    };
    let answer = json!({"apiVersion": review.api_version(), "kind": review.kind(), "metadata": {}, "spec": spec, "status": status});
    Ok((StatusCode::CREATED, Json(answer)).into_response())
}

fn access(policy: &Policy, user: &User, spec: SelfSubjectAccessReviewSpec) -> Result<Value, ApiError> {
    let text = |field: Option<String>| field.unwrap_or_default();
    match (spec.resource_attributes, spec.non_resource_attributes) {
        (Some(asked), None) => {
            let [verb, group, namespace, name] = [asked.verb, asked.group, asked.namespace, asked.name].map(text);
            let resource = format!("{}/{}", text(asked.resource), text(asked.subresource));
            let resource = resource.trim_end_matches('/');
            let ask = Ask { verb: &verb, group: &group, resource, namespace: &namespace, name: &name };
            Ok(json!({"allowed": policy.rights(user).check(ask).is_ok()}))
        }
        (None, Some(asked)) => {
            let route = Route::parse(&http::Method::GET, &text(asked.path));
            let is_open =
                matches!(route, Ok(Route::Discovery(_) | Route::Liveness | Route::Readiness | Route::Authority));
            Ok(json!({"allowed": is_open && text(asked.verb) == "get"}))
        }
        _ => Err(ApiError::bad_request("give one of spec.resourceAttributes and spec.nonResourceAttributes")),
    }
}
