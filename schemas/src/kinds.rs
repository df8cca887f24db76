//! The registry of kinds. The API server, the controllers' collector and the CLI are generic over its entries.

use std::fmt;
use std::sync::OnceLock;

use serde_json::Value;

use crate::names::{self, NameRule};
use crate::rbac::{ClusterRole, ClusterRoleBinding, Role, RoleBinding, ServiceAccount};
use crate::resource::Rules;
use crate::table::{self, Table};
use crate::validate::{Checker, MAX_PROBLEMS};
use crate::{
    Allocation, ConfigMap, Deployment, Event, FieldPath, Job, JobVersion, Lease, Namespace, Node, Problem,
    ResourceQuota, Secret, Service, Time, Token, Volume,
};

type Admit = fn(&Kind, &Value, Option<&Value>, Time) -> Result<Value, Vec<Problem>>;

pub struct Kind {
    pub api_version: &'static str,
    pub name: &'static str,
    pub plural: &'static str,
    pub short_names: &'static [&'static str],
    pub namespaced: bool,
    /// `status` is written through its subresource only.
    pub has_status: bool,
    /// It has the `scale` subresource.
    pub scalable: bool,
    /// It is encrypted in the store.
    pub sealed: bool,
    /// Only the controllers create it.
    pub managed: bool,
    /// The fields that selectors can test, besides the name and the namespace.
    pub selectable: &'static [&'static str],
    /// A field whose value many objects repeat. Stores and caches hold each distinct value once.
    pub shared_field: Option<&'static str>,
    pub table: Table,
    name_rule: NameRule,
    generate_schema: fn(&Kind) -> Value,
    admit_typed: Admit,
    checker: &'static OnceLock<Checker>,
}

/// An entry with the usual settings. A macro, because each kind needs a static of its own.
macro_rules! entry {
    ($type:ident { $($field:ident: $value:expr),* $(,)? }) => {{
        static CHECKER: OnceLock<Checker> = OnceLock::new();
        Kind { $($field: $value,)* ..Kind::usual::<$type>(&CHECKER) }
    }};
}

pub static KINDS: [Kind; 19] = [
    entry!(Job {
        has_status: true,
        scalable: true,
        selectable: &["spec.type", "status.phase"],
        name_rule: names::short_name,
        table: table::JOBS,
    }),
    entry!(JobVersion { short_names: &["version", "versions"], managed: true, table: table::JOB_VERSIONS }),
    entry!(Allocation {
        short_names: &["alloc", "allocs"],
        has_status: true,
        managed: true,
        selectable: &["spec.nodeName", "status.phase"],
        shared_field: Some("spec.group"),
        table: table::ALLOCATIONS,
    }),
    entry!(Deployment {
        short_names: &["deploy"],
        has_status: true,
        managed: true,
        selectable: &["status.phase"],
        table: table::DEPLOYMENTS,
    }),
    entry!(Service { short_names: &["svc"], managed: true, name_rule: names::short_name, table: table::SERVICES }),
    entry!(Volume {
        short_names: &["vol"],
        has_status: true,
        selectable: &["spec.type", "spec.pluginId", "status.phase"],
        table: table::VOLUMES,
    }),
    entry!(Node {
        short_names: &["no"],
        namespaced: false,
        has_status: true,
        name_rule: names::node_name,
        table: table::NODES,
    }),
    entry!(Token {
        namespaced: false,
        selectable: &["spec.namespace"],
        name_rule: names::short_name,
        table: table::TOKENS
    }),
    entry!(Namespace {
        short_names: &["ns"],
        namespaced: false,
        has_status: true,
        selectable: &["status.phase"],
        name_rule: names::short_name,
        table: table::NAMESPACES,
    }),
    entry!(ConfigMap { short_names: &["cm"], table: table::CONFIG_MAPS }),
    entry!(Secret { sealed: true, selectable: &["type"], table: table::SECRETS }),
    entry!(Event {
        short_names: &["ev"],
        selectable: &[
            "involvedObject.apiVersion",
            "involvedObject.kind",
            "involvedObject.name",
            "involvedObject.namespace",
            "involvedObject.uid",
            "reason",
            "type",
        ],
        table: table::EVENTS,
    }),
    entry!(ServiceAccount { short_names: &["sa"] }),
    entry!(ResourceQuota { short_names: &["quota"], has_status: true, table: table::QUOTAS }),
    entry!(Lease { table: table::LEASES }),
    entry!(Role { name_rule: names::role_name }),
    entry!(ClusterRole { namespaced: false, name_rule: names::role_name }),
    entry!(RoleBinding { name_rule: names::role_name, table: table::BINDINGS }),
    entry!(ClusterRoleBinding { namespaced: false, name_rule: names::role_name, table: table::BINDINGS }),
];

impl Kind {
    const fn usual<R: Rules>(checker: &'static OnceLock<Checker>) -> Self {
        Self {
            api_version: R::API_VERSION,
            name: R::KIND,
            plural: R::URL_PATH_SEGMENT,
            short_names: &[],
            namespaced: true,
            has_status: false,
            scalable: false,
            sealed: false,
            managed: false,
            selectable: &[],
            shared_field: None,
            table: table::PLAIN,
            name_rule: names::long_name,
            generate_schema: crate::schema::generate::<R>,
            admit_typed: admit_typed::<R>,
            checker,
        }
    }

    /// The entry of a Rust type.
    ///
    /// # Panics
    /// If the type is not one of this crate's kinds.
    pub fn of<R: k8s_openapi::Resource>() -> &'static Self {
        Self::named(R::KIND).expect("the type is a registered kind")
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        KINDS.iter().find(|kind| kind.name == name)
    }

    pub fn with_plural(plural: &str) -> Option<&'static Self> {
        KINDS.iter().find(|kind| kind.plural == plural)
    }

    /// The kind that a person means by `job`, `jobs`, `alloc` or `job.drover.dev`.
    pub fn typed_as(word: &str) -> Result<&'static Self, String> {
        let lower = word.to_lowercase();
        let (bare, group) = lower.split_once('.').map_or((&*lower, None), |(bare, group)| (bare, Some(group)));
        let meant = |kind: &&Self| {
            (kind.plural == bare || kind.name.eq_ignore_ascii_case(bare) || kind.short_names.contains(&bare))
                && group.is_none_or(|group| group == kind.group())
        };
        let plurals: Vec<&str> = KINDS.iter().map(|kind| kind.plural).collect();
        let unknown = || format!("unknown kind {word:?}; {}", crate::problem::suggestion(word, &plurals));
        KINDS.iter().find(meant).ok_or_else(unknown)
    }

    pub fn group(&self) -> &'static str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }

    pub fn singular(&self) -> String {
        self.name.to_lowercase()
    }

    /// The path under which this kind's group and version are served.
    pub fn api_root(&self) -> String {
        format!("/{}/{}", if self.group().is_empty() { "api" } else { "apis" }, self.api_version)
    }

    /// Without a namespace it covers all.
    pub fn collection_path(&self, namespace: Option<&str>) -> String {
        let home = namespace.filter(|_| self.namespaced).map(|name| format!("/namespaces/{name}")).unwrap_or_default();
        format!("{}{home}/{}", self.api_root(), self.plural)
    }

    pub fn schema(&self) -> &Value {
        self.checker().schema()
    }

    /// Checks an object against the schema and the rules, and returns it as it is stored: with its defaults, and
    /// with its fields in one order and spelling. A `null` counts as an omitted field.
    pub fn admit(&self, mut object: Value, stored: Option<&Value>, now: Time) -> Result<Value, Vec<Problem>> {
        self.checker().check(&mut object)?;
        (self.admit_typed)(self, &object, stored, now)
    }

    /// Drops the fields that the schema does not have, and names the first of them.
    pub fn drop_unknown_fields(&self, object: &mut Value) -> Vec<FieldPath> {
        self.checker().drop_unknown_fields(object)
    }

    /// Empties each list or map that will be refused for its type alone, so that it is not copied on the way there.
    pub fn empty_misplaced(&self, object: &mut Value) {
        crate::validate::empty_misplaced(object, self.schema());
    }

    fn checker(&self) -> &Checker {
        self.checker.get_or_init(|| Checker::new((self.generate_schema)(self)))
    }
}

fn admit_typed<R: Rules>(kind: &Kind, new: &Value, stored: Option<&Value>, now: Time) -> Result<Value, Vec<Problem>> {
    let unreadable = |error: serde_json::Error| vec![FieldPath::default().problem(error.to_string())];
    let mut object = R::deserialize(new).map_err(unreadable)?;
    let stored = stored.map(R::deserialize).transpose().map_err(unreadable)?;
    let mut problems = Vec::new();
    names::check_metadata(object.metadata(), kind.name_rule, &mut problems);
    // The controllers file objects under these labels.
    let key =
        if kind == Kind::of::<Job>() { Some(names::PARENT_LABEL) } else { kind.managed.then_some(names::JOB_LABEL) };
    if let Some((key, stored)) = key.zip(stored.as_ref())
        && names::label(stored.metadata(), key) != names::label(object.metadata(), key)
    {
        problems.push(FieldPath::of("metadata.labels").field(key).problem("cannot be changed"));
    }
    object.admit(stored.as_ref(), now, &mut problems);
    problems.truncate(MAX_PROBLEMS);
    if problems.is_empty() { serde_json::to_value(object).map_err(unreadable) } else { Err(problems) }
}

impl PartialEq for Kind {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Kind {}

impl std::hash::Hash for Kind {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl PartialOrd for Kind {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Kind {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.name.cmp(other.name)
    }
}

impl fmt::Debug for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name)
    }
}
