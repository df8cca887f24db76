//! The form in which a read or a watch shows objects: as they are, as Pods, or as the rows of a Table.

use drover_schemas::table::{age, text};
use drover_schemas::{Kind, Time, printable};
use http::HeaderMap;
use http::header::ACCEPT;
use serde_json::{Value, json};

use super::pods;
use super::query::{Included, Query};
use crate::cache::Object;
use crate::store::Version;

const META: &str = "meta.k8s.io/v1";

#[derive(Clone, Copy, Default)]
pub(super) struct Shape {
    as_pod: bool,
    table: Option<Included>,
}

impl Shape {
    /// The first of the client's choices counts, since either can be served.
    pub fn asked(headers: &HeaderMap, query: &Query, as_pod: bool) -> Self {
        let first = headers.get(ACCEPT).and_then(|accept| accept.to_str().ok()?.split(',').next()).unwrap_or_default();
        let has = |wanted: &str| first.split(';').any(|parameter| parameter.trim() == wanted);
        Self { as_pod, table: (has("as=Table") && has("v=v1")).then_some(query.include_object) }
    }

    /// Its `apiVersion` and `kind`.
    pub fn type_of(self, kind: &Kind) -> (&'static str, &'static str) {
        if self.as_pod { ("v1", "Pod") } else { (kind.api_version, kind.name) }
    }

    /// A list up to its first item. `]}` closes it.
    pub fn opening(self, kind: &Kind, metadata: Value) -> Vec<u8> {
        let (api_version, name) = self.type_of(kind);
        let Some(_) = self.table else {
            return format!(r#"{{"apiVersion":"{api_version}","kind":"{name}List","metadata":{metadata},"items":["#)
                .into();
        };
        let column = |name: &str, wide: bool| json!({"name": name, "type": "string", "format": if name == "Name" { "name" } else { "" }, "description": "", "priority": u8::from(wide)});
        let own =
            |wide: bool| kind.table.iter().filter(move |it| it.wide == wide).map(move |it| column(it.title, wide));
        let columns: Value = [column("Name", false)]
            .into_iter()
            .chain(own(false))
            .chain([column("Age", false)])
            .chain(own(true))
            .collect();
        format!(
            r#"{{"apiVersion":"{META}","kind":"Table","metadata":{metadata},"columnDefinitions":{columns},"rows":["#
        )
        .into()
    }

    /// What writing an object costs besides its output: a row is short, but all of the object is read for it.
    pub fn effort(self, object: &Object) -> usize {
        if self.as_pod || self.table.is_some() { object.size() } else { 0 }
    }

    pub fn write_item(self, object: &Object, version: Version, out: &mut Vec<u8>) {
        if !self.as_pod && self.table.is_none() {
            return object.write_json(version, out);
        }
        let mut stored: Value = object.parse().unwrap_or_default();
        stored["metadata"]["resourceVersion"] = version.to_string().into();
        let whole = || if self.as_pod { pods::of(&stored) } else { stored.clone() };
        let item = self.table.map_or_else(whole, |included| {
            let own =
                |wide: bool| object.kind.table.iter().filter(move |it| it.wide == wide).map(|it| (it.cell)(&stored));
            let cells = [text(&stored["metadata"]["name"])]
                .into_iter()
                .chain(own(false))
                .chain([age(&stored, Time::now())])
                .chain(own(true));
            let cells: Value =
                cells.map(|cell| if cell.is_empty() { "<none>".into() } else { printable(&cell) }).collect();
            let shown = match included {
                Included::None => Value::Null,
                Included::Metadata => {
                    json!({"apiVersion": META, "kind": "PartialObjectMetadata", "metadata": stored["metadata"]})
                }
                Included::Object => whole(),
            };
            json!({"cells": cells, "object": shown})
        });
        let _ = serde_json::to_writer(out, &item);
    }

    /// One object on its own. As a table, that is one of one row.
    pub fn write_one(self, object: &Object, version: Version, out: &mut Vec<u8>) {
        if self.table.is_some() {
            out.extend(self.opening(object.kind, json!({"resourceVersion": version.to_string()})));
        }
        self.write_item(object, version, out);
        out.extend(self.table.map_or(&b""[..], |_| b"]}"));
    }
}
