//! The documents from which Kubernetes clients learn what is served.

use axum::Json;
use axum::response::{IntoResponse, Response};
use drover_schemas::{KINDS, Kind};
use serde_json::{Value, json};

use super::review::Review;
use super::{openapi, write};

#[derive(Clone, Copy, Debug)]
pub(super) enum Document {
    Version,
    CoreVersions,
    Groups,
    Resources(&'static str),
    OpenApiIndex,
    OpenApi(&'static str),
}

/// The groups and versions that are served, each once.
fn api_versions() -> Vec<&'static str> {
    let mut all: Vec<_> =
        KINDS.iter().map(|kind| kind.api_version).chain(Review::ALL.map(Review::api_version)).collect();
    all.dedup();
    all
}

/// Each with its path.
pub(super) fn documents() -> Vec<(String, Document)> {
    let fixed = [
        ("/version", Document::Version),
        ("/api", Document::CoreVersions),
        ("/apis", Document::Groups),
        ("/openapi/v3", Document::OpenApiIndex),
    ];
    let mut documents: Vec<_> = fixed.map(|(path, document)| (path.to_owned(), document)).into();
    for api_version in api_versions() {
        let root = format!("/{}/{api_version}", if api_version == "v1" { "api" } else { "apis" });
        if KINDS.iter().any(|kind| kind.api_version == api_version) {
            documents.push((format!("/openapi/v3{root}"), Document::OpenApi(api_version)));
        }
        documents.push((root, Document::Resources(api_version)));
    }
    documents
}

pub(super) fn serve(document: Document) -> Response {
    let body = match document {
        // The version is that of the Kubernetes API that it speaks, which is what clients compare with their own.
        Document::Version => json!({
            "major": "1",
            "minor": "34",
            "gitVersion": concat!("v1.34.0+drover-", env!("CARGO_PKG_VERSION")),
            "gitCommit": "",
            "gitTreeState": "",
            "buildDate": "",
            "goVersion": "",
            "compiler": "rustc",
            "platform": format!("linux/{}", std::env::consts::ARCH),
        }),
        Document::CoreVersions => json!({"kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": []}),
        Document::Groups => {
            let groups: Vec<Value> = api_versions().into_iter().filter_map(group).collect();
            json!({"apiVersion": "v1", "kind": "APIGroupList", "groups": groups})
        }
        Document::Resources(api_version) => {
            let own = KINDS.iter().filter(|kind| kind.api_version == api_version).flat_map(resources);
            let reviews = Review::ALL.into_iter().filter(|review| review.api_version() == api_version).map(|review| {
                json!({"name": review.plural(), "singularName": "", "namespaced": false, "kind": review.kind(), "verbs": ["create"]})
            });
            let resources: Value =
                own.chain(reviews).chain(pods().into_iter().filter(|_| api_version == "v1")).collect();
            json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": api_version, "resources": resources})
        }
        Document::OpenApiIndex => openapi::index(),
        Document::OpenApi(api_version) => openapi::document(api_version),
    };
    Json(body).into_response()
}

fn group(api_version: &str) -> Option<Value> {
    let (name, version) = api_version.split_once('/')?;
    let version = json!({"groupVersion": api_version, "version": version});
    Some(json!({"name": name, "versions": [version], "preferredVersion": version}))
}

fn pods() -> [Value; 3] {
    let entry = |name: &str, kind: &str, verbs: &[&str]| json!({"name": name, "singularName": "", "namespaced": true, "kind": kind, "verbs": verbs});
    let mut pods = entry("pods", "Pod", &["get", "list", "watch"]);
    (pods["singularName"], pods["shortNames"]) = (json!("pod"), json!(["po"]));
    [pods, entry("pods/log", "Pod", &["get"]), entry("pods/exec", "PodExecOptions", &["get"])]
}

fn resources(kind: &Kind) -> impl Iterator<Item = Value> {
    let entry = |suffix: &str, extra: Value| {
        let mut entry = json!({
            "name": format!("{}{suffix}", kind.plural),
            "singularName": "",
            "namespaced": kind.namespaced,
            "kind": kind.name,
            "verbs": ["get", "patch", "update"],
        });
        json_patch::merge(&mut entry, &extra);
        entry
    };
    let mut verbs = vec!["create", "delete", "get", "list", "patch", "update", "watch"];
    verbs.extend(write::deletes_collections(kind).then_some("deletecollection"));
    let categories = ["Job", "Deployment", "Allocation"].contains(&kind.name).then_some(["all"]);
    let main = entry(
        "",
        json!({"singularName": kind.singular(), "shortNames": kind.short_names, "verbs": verbs, "categories": categories}),
    );
    let status = kind.has_status.then(|| entry("/status", json!({})));
    let scale =
        kind.scalable.then(|| entry("/scale", json!({"group": "autoscaling", "version": "v1", "kind": "Scale"})));
    // `kubectl create role` takes only the resources that are listed.
    let actions: &[(&str, &str)] = match kind.name {
        "Job" => &[("/dispatch", "create"), ("/host", "use")],
        "Allocation" => &[("/log", "get"), ("/usage", "get"), ("/exec", "create")],
        "Node" => &[("/reset", "create")],
        "ServiceAccount" => &[("/token", "create")],
        _ => &[],
    };
    let actions: Vec<Value> = actions.iter().map(|(suffix, verb)| entry(suffix, json!({"verbs": [verb]}))).collect();
    [Some(main), status, scale].into_iter().flatten().chain(actions)
}
