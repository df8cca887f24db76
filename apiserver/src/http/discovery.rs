//! The documents from which Kubernetes clients learn what is served.

use axum::Json;
use axum::response::{IntoResponse, Response};
use drover_schemas::{KINDS, Kind};
use serde_json::{Value, json};

use super::{openapi, write};

#[derive(Debug)]
pub(super) enum Document {
    Version,
    CoreVersions,
    Groups,
    Resources(&'static str),
    OpenApiIndex,
    OpenApi(&'static str),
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
            let mut groups: Vec<Value> = KINDS.iter().filter_map(group).collect();
            groups.dedup();
            json!({"apiVersion": "v1", "kind": "APIGroupList", "groups": groups})
        }
        Document::Resources(api_version) => {
            let own = KINDS.iter().filter(|kind| kind.api_version == api_version).flat_map(resources);
            let resources: Value = own.chain(pods().into_iter().filter(|_| api_version == "v1")).collect();
            json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": api_version, "resources": resources})
        }
        Document::OpenApiIndex => openapi::index(),
        Document::OpenApi(api_version) => openapi::document(api_version),
    };
    Json(body).into_response()
}

fn group(kind: &Kind) -> Option<Value> {
    let (name, version) = kind.api_version.split_once('/')?;
    let version = json!({"groupVersion": kind.api_version, "version": version});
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
    [Some(main), status, scale].into_iter().flatten()
}
